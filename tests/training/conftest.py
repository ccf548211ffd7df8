import pytest

from tests.training.helpers import iterqa, write_files


@pytest.fixture(scope="session")
def files(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ITERQA_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield write_files(tmp_path_factory.mktemp("data"))


@pytest.fixture(scope="session")
def trained(files, tmp_path_factory):
    """A finished run, which tests must not change."""
    run = tmp_path_factory.mktemp("trained") / "run"
    iterqa("train", *files.flags, "--epochs", 3, "--holdout", 0.2, "--out", run)
    return run
