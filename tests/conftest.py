import contextlib
import os

import pytest
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # read when Triton is first imported

from tests.targets import TARGETS


@pytest.fixture(autouse=True)
def _fresh_start():
    torch.manual_seed(0)


@pytest.fixture(params=[pytest.param(t, marks=t.marks, id=t.id) for t in TARGETS])
def target(request):
    """Each back end in turn. Ops run on it inside `target.running(op)`."""
    target = request.param
    with contextlib.ExitStack() as stack:
        if target.emulated:
            from tests import emulator

            stack.enter_context(emulator.activate())
        elif target.simulated:
            from tests.triton_kernels.interpreter import quickened

            stack.enter_context(quickened())
        elif target.device == "cuda":  # workers share the GPU, and some tests take 9 GB of it
            stack.callback(torch.cuda.empty_cache)
        yield target


@pytest.fixture(scope="session")
def files(tmp_path_factory):
    """Small files of questions and vectors, with a cache of their own."""
    from tests.commands import write_files

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ITERQA_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield write_files(tmp_path_factory.mktemp("data"))


@pytest.fixture(scope="session")
def trained(files, tmp_path_factory):
    """A finished run, which tests must not change."""
    from tests.commands import iterqa

    run = tmp_path_factory.mktemp("trained") / "run"
    iterqa("train", *files.flags, "--epochs", 3, "--holdout", 0.2, "--out", run)
    return run


@pytest.fixture
def real_pieces():
    """For slow tests of the built-in reader, which are skipped if its table cannot be had."""
    from iterqa_fast.data import piece_table
    from iterqa_fast.errors import InputError

    try:
        piece_table.new_piece_vectors(1)
    except InputError as error:
        if "Could not download" not in str(error):
            raise
        pytest.skip("needs a network, or a copy of the table of word pieces")


@pytest.fixture(params=["lstm", "gru"])
def cell(request):
    """Each recurrent cell in turn, by the name of its op."""
    return request.param
