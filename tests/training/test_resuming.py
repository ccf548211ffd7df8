"""Nothing is lost to a signal, a kill, a full disk or a diverging loss."""

import resource
import shlex
import shutil
import signal

import pytest

import iterqa_fast as iq
from iterqa_fast.errors import InputError
from iterqa_fast.runs.folder import RunFolder
from tests.commands import (
    STEPS_PER_EPOCH,
    assert_same_tensors,
    contents,
    iterqa,
    metrics,
    process,
    read_json,
    refusal,
    tensors,
    wait_for,
    write_files,
)

# Everything that carries state or draws random numbers. The run is far too long to end by itself.
STATEFUL = ["--dropout", 0.2, "--average-decay", 0.9, "--warmup-steps", 3, "--epochs", 10_000]


def start(files, run, *flags):
    return ("train", *files.flags, *STATEFUL, "--log-every", 1, "--out", run, *flags)


def resume(run, steps):
    return (
        "train",
        "--resume",
        "--device",
        "cpu",
        "--log-every",
        1,
        "--max-steps",
        steps,
        "--out",
        run,
    )


def saved_step(run):
    return RunFolder(run).read_record("latest.safetensors")["step"]


def logged_lines(run):
    path = run / "metrics.jsonl"
    return path.read_text().count("\n") if path.exists() else 0


def assert_continues_as_if_uninterrupted(files, run):
    steps = saved_step(run) + STEPS_PER_EPOCH + 1
    iterqa(*resume(run, steps))
    straight = run.with_name("straight")
    iterqa(*start(files, straight, "--max-steps", steps))
    for name in ("latest", "best"):
        assert_same_tensors(tensors(run, name), tensors(straight, name))
    for kind in ("train", "epoch"):
        logs = [[row | {"seconds": 0} for row in metrics(r, kind)] for r in (run, straight)]
        assert logs[0] == logs[1]


@pytest.mark.parametrize("steps", [3, STEPS_PER_EPOCH, STEPS_PER_EPOCH + 2])
def test_max_steps_then_resume(files, tmp_path, steps):
    run = tmp_path / "run"
    assert "--resume" in iterqa(*start(files, run, "--max-steps", steps))
    assert saved_step(run) == steps
    before = read_json(run / "summary.json")["total_seconds"]
    assert_continues_as_if_uninterrupted(files, run)
    seconds = [row["seconds"] for row in metrics(run, "train")]
    assert seconds == sorted(seconds)
    summary = read_json(run / "summary.json")
    assert summary["total_seconds"] > before
    assert "--resume" not in summary["command"]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_and_stops(files, tmp_path, number):
    run = tmp_path / "run"
    with process("-m", "iterqa_fast", *start(files, run)) as child:
        wait_for(lambda: logged_lines(run) >= 2, child)
        child.send_signal(number)
        output = child.communicate(timeout=60)[0]
    assert child.returncode == 128 + number
    assert f"Stopped after step {saved_step(run)} and saved" in output
    assert saved_step(run) == metrics(run, "train")[-1]["step"]
    assert_continues_as_if_uninterrupted(files, run)


@pytest.mark.parametrize("minutes", [0, 3], ids=["saving every step", "saving every epoch"])
def test_kill_9(files, tmp_path, minutes):
    run = tmp_path / "run"
    with process("-m", "iterqa_fast", *start(files, run, "--checkpoint-minutes", minutes)) as child:
        wait_for(lambda: logged_lines(run) >= STEPS_PER_EPOCH + 4, child)
        assert "Another process is writing" in refusal(*resume(run, 1))
        child.kill()
    assert child.returncode == -signal.SIGKILL
    assert saved_step(run) >= STEPS_PER_EPOCH + (0 if minutes else 2)
    with (run / "metrics.jsonl").open("a") as log:
        log.write('{"kind": "tr')
    assert_continues_as_if_uninterrupted(files, run)


def test_a_write_that_fails_half_way_leaves_the_checkpoint(files, tmp_path):
    run = tmp_path / "run"
    iterqa(*start(files, run, "--max-steps", 3))
    checkpoint = (run / "latest.safetensors").read_bytes()
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    # As on a full disk, the kernel accepts the first part of the file and refuses the rest.
    program = (
        "import resource; from iterqa_fast.cli import main; "
        f"resource.setrlimit(resource.RLIMIT_FSIZE, ({len(checkpoint) // 2}, {limits[1]})); main()"
    )
    with process("-B", "-c", program, *resume(run, 5)) as child:
        output = child.communicate(timeout=120)[0]
    assert child.returncode == 1
    assert "Cannot write" in output
    assert "--resume" in output
    assert "Traceback" not in output
    assert (run / "latest.safetensors").read_bytes() == checkpoint
    assert not list(run.glob(".*"))
    assert_continues_as_if_uninterrupted(files, run)


def test_a_run_that_died_before_its_first_checkpoint_resumes_from_the_start(files, tmp_path):
    run = tmp_path / "run"
    iterqa(*start(files, run, "--max-steps", 3))
    expected = tensors(run)
    for path in run.iterdir():
        if path.name != "config.json":
            path.unlink()
    iterqa(*resume(run, 3))
    assert_same_tensors(tensors(run), expected)
    assert iq.load(run).answer("Who?", "Ada").text == "Ada"


def test_a_diverging_run_stops_and_keeps_its_last_good_checkpoint(files, tmp_path):
    # Each step multiplies the weights by about -1e12, so a few steps overflow them.
    flags = [*files.flags, "--learning-rate", 1e-3, "--weight-decay", 1e15, "--out", tmp_path]
    iterqa("train", *flags, "--max-steps", 1)
    checkpoint = (tmp_path / "latest.safetensors").read_bytes()
    message = refusal("train", *flags, "--resume")
    assert "not finite" in message
    assert "step 1 is intact" in message
    assert (tmp_path / "latest.safetensors").read_bytes() == checkpoint
    assert "NaN" not in (tmp_path / "metrics.jsonl").read_text()


def test_resume_refuses_other_settings_and_other_data(files, trained, tmp_path):
    run = shutil.copytree(trained, tmp_path / "run")
    other = write_files(tmp_path, train_size=90, width=10)
    for flags, message in [
        (["--learning-rate", 0.5], "learning_rate"),
        (["--hidden-size", 9], "hidden_size 8"),
        (["--model", "bidaf"], "model 'iterative'"),
        (["--train", other.train], "--train data differs"),
        (["--vectors", other.vectors], "--vectors data differs"),
        (["--epochs", 1], "already done 3 epochs"),
        (["--overwrite"], "only one"),
    ]:
        assert message in refusal("train", "--resume", "--out", run, *flags)
    assert contents(run) == contents(trained)
    assert "no run to resume" in refusal("train", "--resume", "--out", tmp_path / "typo")
    assert not (tmp_path / "typo").exists()


def test_a_finished_run_resumes_only_for_more_epochs_and_finds_moved_data(files, trained, tmp_path):
    run = shutil.copytree(trained, tmp_path / "run")
    iterqa("train", "--resume", "--out", run)
    assert contents(run) == contents(trained)
    moved = shutil.copy(files.train, tmp_path / "moved.jsonl")
    iterqa("train", "--resume", "--out", run, "--epochs", 4, "--train", moved)
    assert [row["epoch"] for row in metrics(run, "epoch")] == [1, 2, 3, 4]


def test_resuming_never_starts_again_over_the_best_weights(trained, tmp_path):
    run = shutil.copytree(trained, tmp_path / "run")
    (run / "latest.safetensors").unlink()
    before = contents(run)
    assert f"--from {run}" in refusal("train", "--resume", "--out", run)
    assert contents(run) == before


def test_a_run_that_dies_right_after_its_first_best_weights_resumes(files, tmp_path, monkeypatch):
    run, write = tmp_path / "run", RunFolder.write

    def write_then_die(folder, name, content, **options):
        write(folder, name, content, **options)
        if name == "best.safetensors":
            raise InputError("The process ends here.")

    with monkeypatch.context() as patch:
        patch.setattr(RunFolder, "write", write_then_die)
        assert "ends here" in refusal(*start(files, run))
    assert_continues_as_if_uninterrupted(files, run)


def test_the_printed_command_can_be_pasted(files, tmp_path):
    run = tmp_path / "Ada's $run (1)"
    output = iterqa("train", *files.flags, "--epochs", 1, "--max-steps", 1, "--out", run)
    program, *arguments = shlex.split(output.partition("Continue with: ")[2])
    assert program == "iterqa"
    iterqa(*arguments)
    assert saved_step(run) == STEPS_PER_EPOCH
