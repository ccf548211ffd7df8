import pytest

from tests.training.helpers import iterqa, write_files


@pytest.fixture(scope="package")
def files(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ITERQA_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield write_files(tmp_path_factory.mktemp("data"))


@pytest.fixture(scope="package")
def runs(files, tmp_path_factory):
    """A folder of briefly trained runs: "iterative", "match-lstm" and "ensemble"."""
    folder = tmp_path_factory.mktemp("runs")
    members = [folder / "iterative", folder / "match-lstm"]
    for run in members:
        flags = ["--model", run.name, "--epochs", 1, "--holdout", 0.2]
        iterqa("train", *files.flags, *flags, "--out", run)
    iterqa("ensemble", *members, "--out", folder / "ensemble")
    return folder
