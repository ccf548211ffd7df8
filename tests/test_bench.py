"""The benchmarks' own machinery. Nothing here depends on how long anything takes."""

import json
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch

from bench import (
    accuracy,
    harness,
    report,
    test_attention,
    test_drop_in,
    test_inference,
    test_recurrence,
    test_steps,
)
from bench.workloads import STANDARD, Size
from iterqa_fast import models

SMALL = Size(batch=3, inputs=6, hidden=5)
MARKS = "intro\n<!-- {0} results -->\nstale\n<!-- end of {0} results -->\noutro\n"


def check(work, contender, size=SMALL):
    benchmark = mock.Mock(extra_info={})
    harness.Harness()(benchmark, work, size, contender)
    return benchmark


@pytest.mark.parametrize(
    ("build", "peer"),
    [
        (test_recurrence.training, "two calls"),
        (test_recurrence.training, "packed"),
        (test_inference.inference, "onnxruntime"),
        (test_attention.coattention, "sdpa"),
        (test_attention.match_lstm, "loop"),
    ],
)
def test_a_peer_computes_what_we_do(build, peer):
    assert check(harness.Work("work", build, peer), peer).pedantic.called


@pytest.mark.skipif(harness.ON_GPU, reason="autocast is timed on a CPU alone")
def test_every_contender_under_autocast_runs_on_this_processor():
    work = harness.Work("work", test_recurrence.under_autocast, "float32", ["autocast"], 2e-2)
    contenders = {case.values[1] for case in test_recurrence.autocast_cases("quick")}
    assert {"autocast", "float32"} <= contenders
    assert all(check(work, name).pedantic.called for name in contenders)


@pytest.mark.parametrize("name", models.NAMES)
def test_each_model_equals_its_stock_twin(name):
    work = harness.Work("step", test_steps.step, "two calls", ["ours"])
    assert check(work, "ours", SMALL.but(model=name)).pedantic.called


def test_a_wrong_result_is_not_timed():
    def build(contender, size):
        case = test_drop_in.layer("packed", contender, size)
        if contender == "stock":
            return case
        return case._replace(results=lambda: [1.001 * x for x in case.results()])

    with pytest.raises(AssertionError, match="result 0 of accelerated"):
        check(harness.Work("work", build, "stock", ["accelerated"]), "accelerated")


def test_training_time_counts_the_threads_of_each_resume():
    summary = {"threads": 1, "ranks": 1, "resumes": [{"first_step": 3, "threads": 2, "ranks": 1}]}
    rows = [(2, "epoch", 60), (3, "train", 120), (4, "epoch", 180)]
    metrics = [{"step": n, "kind": kind, "seconds": t, "dev_f1": 10.0 * n} for n, kind, t in rows]
    assert accuracy.curve(summary, metrics) == [[1, 20], [4, 40]]


def test_peak_memory_counts_live_tensors():
    def run():
        kept = torch.empty(2**20, device=harness.DEVICE)
        for _ in range(3):
            torch.empty_like(kept)

    assert harness.peak_bytes(run) == 2 * 4 * 2**20


def test_the_standard_workload_has_squads_lengths():
    passages, questions = STANDARD.lengths()
    assert passages.float().mean() == pytest.approx(142, abs=1)
    assert passages.max() == 300
    assert questions.median() == 11


def test_the_report_shows_a_run_and_prints_what_falls_short(tmp_path, capsys, monkeypatch):
    monkeypatch.delenv("PYTEST_XDIST_WORKER", raising=False)  # it would switch benchmarks off
    results, page = tmp_path / "bench.json", tmp_path / "page.md"
    flags = ["--benchmark-only", "--quick", "-k", "coattention and turn0 and not sdpa"]
    command = [sys.executable, "-m", "pytest", "bench", *flags, "--benchmark-json", results]
    subprocess.run(command, cwd=Path(__file__).parents[1], check=True)
    data = json.loads(results.read_text())
    for entry in data["benchmarks"]:
        entry["stats"]["min"] = 0.004 if entry["extra_info"]["ours"] else 0.002
    results.write_text(json.dumps(data))
    page.write_text(MARKS.format(harness.DEVICE.type))

    report.main([str(results), "--page", str(page)])

    text = page.read_text(encoding="utf-8")
    assert "| Co-attention | eager | **0.500×** |" in text
    assert "Co-attention: 0.500×, limit 4×" in capsys.readouterr().out
    assert "0.50× (slower)" in text
    assert "stale" not in text
    assert text.startswith("intro")
    assert text.endswith("outro\n")
    assert page.with_name(f"speedup-{harness.DEVICE.type}.png").exists()
