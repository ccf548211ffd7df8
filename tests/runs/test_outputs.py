"""No command replaces or removes what is not its own."""

import errno
import json
import os
import shutil
import stat
import sys
import zipfile
from pathlib import Path

import pytest

import iterqa_fast as iq
from iterqa_fast.data.files import read_bytes
from iterqa_fast.errors import InputError
from iterqa_fast.runs.outputs import Kind, remove_output, write_output
from tests.commands import contents, iterqa, metrics, refusal

ANY = Kind("any file", lambda _: True)


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.fixture
def run(trained, tmp_path):
    return shutil.copytree(trained, tmp_path / "run")


def test_an_input_is_never_an_output_however_it_is_spelt(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    file = tmp_path / "questions.zip"
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr("dev.json", "[]")
    (tmp_path / "soft").symlink_to(file)
    os.link(file, tmp_path / "hard")
    before = file.read_bytes()
    for source in (file, "~/questions.zip", file / "dev.json"):
        for name in ("questions.zip", "soft", "hard", "absent/../questions.zip"):
            with pytest.raises(InputError, match="is an input of this command"):
                write_output(f"~/{name}", b"", ANY, [source])
    with pytest.raises(InputError, match="is an input of this command"):
        remove_output(file, ANY, [file])
    assert file.read_bytes() == before


def test_a_file_of_any_run_is_never_an_output(run, tmp_path):
    (tmp_path / "link").symlink_to(run / "best.safetensors")
    (run / "latest.safetensors").unlink()
    before = contents(run)
    for path in [*run.iterdir(), run / "latest.safetensors", tmp_path / "link"]:
        with pytest.raises(InputError, match="is a file of the run"):
            write_output(path, b"", ANY)
    assert contents(run) == before
    assert write_output(run / "predictions.json", b"{}", ANY, [run]).read_bytes() == b"{}"
    assert write_output(tmp_path / "config.json", b"{}", ANY, [run]).read_bytes() == b"{}"


@pytest.mark.parametrize("suffix", [".gz", ".BZ2", ".xz"])
def test_an_output_is_compressed_as_its_name_says(tmp_path, suffix):
    path = write_output(tmp_path / f"new/answers.json{suffix}", b"Ada " * 100, ANY)
    assert path.stat().st_size < 100
    assert read_bytes(path) == b"Ada " * 100


def fill_the_disk(monkeypatch, after):
    """Lets `after` more files reach the disk."""
    allowed = iter(range(after))

    def fsync(_):
        if next(allowed, None) is None:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", fsync)


@pytest.mark.parametrize("kept", [0o600, 0o664])
def test_an_output_behind_a_link_is_replaced_whole_and_keeps_its_mode(tmp_path, monkeypatch, kept):
    file, link = tmp_path / "file", tmp_path / "link"
    file.write_bytes(b"first")
    file.chmod(kept)
    link.symlink_to(file)
    write_output(link, b"second", ANY)
    fill_the_disk(monkeypatch, after=0)
    with pytest.raises(InputError, match="No space left"):
        write_output(link, b"third", ANY)
    assert contents(tmp_path) == {"file": b"second", "link": b"second"}
    assert (link.is_symlink(), mode(file)) == (True, kept)


def test_a_read_only_file_is_not_replaced(tmp_path, monkeypatch):
    file = write_output(tmp_path / "file", b"first", ANY)
    monkeypatch.setattr(os, "access", lambda *_: False)  # No mode would stop root.
    with pytest.raises(InputError, match="is read-only"):
        write_output(file, b"second", ANY)


def test_an_open_descriptor_is_written_to(tmp_path):
    with (tmp_path / "redirected").open("w+b") as stream:
        write_output(f"/dev/fd/{stream.fileno()}", b"Ada", ANY)
        assert stream.read() == b"Ada"


def test_a_private_training_file_stays_private(files, run, tmp_path, monkeypatch):
    cache = tmp_path / "cache/parsed"
    cache.mkdir(parents=True)
    cache.chmod(0o755)  # as earlier releases left it
    monkeypatch.setenv("ITERQA_CACHE", str(cache.parent))
    train = Path(shutil.copy(files.train, tmp_path))
    train.chmod(0o600)
    (run / "latest.safetensors").chmod(0o640)
    flags = ["--train", train, "--holdout", 0.2, "--max-steps", 1, "--overwrite", "--out", run]
    iterqa("train", *files.flags, *flags)
    assert mode(cache) == 0o700
    assert {mode(path) for path in [*cache.iterdir(), run / "holdout.jsonl"]} == {0o600}
    assert mode(run / "latest.safetensors") == 0o640


# The config, the vocabulary, the vectors, the log and the checkpoint are written in this order.
@pytest.mark.parametrize("written", [0, 2, 4])
def test_overwriting_on_a_full_disk_leaves_the_old_run(files, trained, run, monkeypatch, written):
    fill_the_disk(monkeypatch, after=written)
    message = refusal("train", *files.flags, "--max-steps", 1, "--overwrite", "--out", run)
    assert "No space left" in message
    assert contents(run) == contents(trained)


def test_an_ensemble_that_cannot_be_saved_leaves_the_old_run(trained, run, tmp_path, monkeypatch):
    members = [trained, shutil.copytree(trained, tmp_path / "twin")]
    fill_the_disk(monkeypatch, after=3)
    assert "best.safetensors: No" in refusal("ensemble", *members, "--overwrite", "--out", run)
    assert contents(run) == contents(trained)


@pytest.mark.parametrize("moved", [0, 2])
def test_an_overwrite_that_dies_while_it_moves_in_is_completed(files, run, monkeypatch, moved):
    replace, allowed = Path.replace, iter(range(moved))

    def replace_or_fail(path, target):
        if target.parent == run and next(allowed, None) is None:
            raise OSError(errno.EIO, os.strerror(errno.EIO))
        return replace(path, target)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", replace_or_fail)
        refusal("train", *files.flags, "--max-steps", 1, "--overwrite", "--out", run)
    assert "after step 1." in iterqa("train", "--resume", "--max-steps", 2, "--out", run)
    assert not list(run.glob(".*"))
    assert iq.load(run).answer("Who?", "Ada").text == "Ada"


def test_overwriting_replaces_the_events_of_tensorboard(files, run):
    pytest.importorskip("tensorboard")
    old = run / "tensorboard/events.out.tfevents.0"
    old.parent.mkdir()
    old.touch()
    iterqa("train", *files.flags, "--max-steps", 1, "--tensorboard", "--overwrite", "--out", run)
    [new] = old.parent.iterdir()
    assert b"train/loss" in new.read_bytes()


def test_a_run_is_replaced_only_on_request(files, trained, run):
    flags = ["train", *files.flags, "--max-steps", 1, "--out", run]
    assert "--overwrite" in refusal(*flags)
    assert contents(run) == contents(trained)
    (run / "notes.txt").write_text("mine")
    iterqa(*flags, "--overwrite")
    assert (run / "notes.txt").read_text() == "mine"
    assert not {"best.safetensors", "holdout.jsonl"} & set(contents(run))
    assert [row["step"] for row in metrics(run, "train")] == [1]


@pytest.mark.parametrize(
    ("flags", "variables", "message"),
    [
        (["--dev", "absent.json"], {}, "absent.json"),
        (["--hidden-size", 0], {}, "hidden_size"),
        (["--train", "holdout.jsonl"], {}, "would delete it"),
        (["--dev", "holdout.jsonl"], {}, "would delete it"),
        (["--from", "."], {}, "would delete it"),
        (["--tensorboard"], {}, "pip install tensorboard"),
        ([], {"ITERQA_BACKEND": "cuda"}, "cuda"),
        ([], {"ITERQA_CPU_ISA": "avx9"}, "ITERQA_CPU_ISA must be"),
    ],
)
def test_overwriting_deletes_nothing_for_a_run_that_cannot_start(
    files, trained, run, monkeypatch, flags, variables, message
):
    monkeypatch.chdir(run)
    monkeypatch.setitem(sys.modules, "torch.utils.tensorboard", None)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert message in refusal("train", *files.flags, *flags, "--overwrite", "--out", run)
    assert contents(run) == contents(trained)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("config.json", {"model": "bert", "format_version": 1}),
        ("config.json", []),
        ("metrics.jsonl", {"loss": 1}),
    ],
)
def test_another_programs_files_are_not_a_run(files, trained, run, tmp_path, name, content):
    other = tmp_path / "other"
    other.mkdir()
    (other / name).write_text(json.dumps(content))
    before = contents(other)
    for command in (["train", *files.flags], ["ensemble", trained, run]):
        assert f"a file called {name}" in refusal(*command, "--overwrite", "--out", other)
    assert contents(other) == before
