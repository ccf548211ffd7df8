"""Two real gloo ranks under torchrun, on the loopback interface."""

import json
import os
import signal
import socket
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch

from iterqa_fast.training.ranks import join_ranks
from iterqa_fast.training.steps import PlainStep
from tests.commands import (
    assert_same_tensors,
    iterqa,
    metrics,
    process,
    read_json,
    refusal,
    tensors,
    wait_for,
)
from tests.training.test_steps import Rehearsing, history, make_step

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface")


def torchrun(*arguments, module="iterqa_fast"):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node", 2]
    address = ["--master-addr", "127.0.0.1", "--master-port", port, "--local-addr", "127.0.0.1"]
    environment = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    return process(*launcher, *address, "-m", module, *arguments, environment=environment)


def finish(*arguments, **options):
    with torchrun(*arguments, **options) as child:
        output = child.communicate(timeout=180)[0]
    assert child.returncode == 0, output
    return output


def assert_equals_one_process(two, flags, batch_size):
    one = two.with_name("one")
    iterqa(*flags, "--batch-size", 2 * batch_size, "--out", one)
    assert_same_tensors(tensors(two), tensors(one), 1e-4)
    for kind, key in [("train", "loss"), ("epoch", "dev_f1")]:
        logs = [[row[key] for row in metrics(run, kind)] for run in (two, one)]
        assert logs[0] == pytest.approx(logs[1], abs=1e-4)


def test_two_ranks_equal_one_process_with_the_doubled_batch(files, tmp_path):
    # An epoch's last batch gives the ranks 30 and 10 questions.
    flags = ["train", *files.flags, "--epochs", 2, "--dropout", 0, "--log-every", 1]
    run = tmp_path / "two"
    output = finish(*flags, "--batch-size", 30, "--out", run)
    assert_equals_one_process(run, flags, 30)
    assert output.count("Epoch 2/2 after") == 1
    assert read_json(run / "summary.json")["ranks"] == 2
    assert "2 rank(s)" in refusal("train", "--resume", "--out", run)


@pytest.mark.slow
def test_two_ranks_score_a_users_model_as_it_is_saved(files, tmp_path):
    model = ["--model", "tests.training.stock_reader:Mine"]  # whose statistics differ among ranks
    data = [f"--{name}={path}" for name, path in files._asdict().items()]
    run, out = tmp_path / "two", tmp_path / "answers.json"
    finish("train", *data, *model, "--device=cpu", "--batch-size=10", "--epochs=1", "--out", run)
    iterqa("predict", run, files.dev, *model, "--device=cpu", "--out", out)
    scores = json.loads(iterqa("evaluate", files.dev, out))
    assert read_json(run / "summary.json")["f1"] == pytest.approx(scores["f1"])


def test_a_signal_to_one_rank_stops_both_and_they_resume(files, tmp_path):
    # An epoch's last batch leaves rank 1 without a question.
    flags = ["train", *files.flags, "--batch-size", 8, "--epochs", 10_000, "--log-every", 1]
    flags += ["--dropout", 0, "--learning-rate", 0.001]
    run = tmp_path / "two"
    with torchrun(*flags, "--out", run) as child:
        wait_for((run / "latest.safetensors").exists, child)
        workers = Path(f"/proc/{child.pid}/task/{child.pid}/children").read_text().split()
        os.kill(int(workers[-1]), signal.SIGTERM)
        child.communicate(timeout=60)
    stopped = metrics(run, "train")[-1]["step"]
    flags += ["--max-steps", stopped + 3]
    assert f"Resuming after step {stopped}." in finish(*flags, "--out", run, "--resume")
    assert_equals_one_process(run, flags, 8)


def test_ranks_that_warm_up_at_different_steps_stay_together(tmp_path):
    # An epoch's last batch gives the ranks 8 and 2 questions.
    finish(tmp_path, module=__name__)
    alone = make_step(PlainStep, batch_size=16)
    expected = {"history": history(alone), **alone.optimizer.state()}
    first, second = (torch.load(tmp_path / f"{rank}.pt") for rank in range(2))
    assert_same_tensors(first, second)
    assert_same_tensors(first, expected, 1e-4)


def rehearse_as_a_rank(folder):
    with join_ranks("cpu") as ranks:
        take_step = make_step(Rehearsing, place=(ranks.rank, ranks.count), batch_size=8)
        with mock.patch("torch.distributed.all_reduce", wraps=torch.distributed.all_reduce) as spy:
            results = {"history": history(take_step), **take_step.optimizer.state()}
        assert spy.call_count == len(results["history"])
        torch.save(results, Path(folder, f"{ranks.rank}.pt"))


if __name__ == "__main__":
    rehearse_as_a_rank(sys.argv[1])
