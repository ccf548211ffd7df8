import contextlib
import os

import pytest
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # read when Triton is first imported

from tests.targets import TARGETS


@pytest.fixture(autouse=True)
def _seed():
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
        yield target
