"""The benchmarks' own machinery. Nothing here depends on how long anything takes."""

import json
import subprocess
import sys
from unittest import mock

import pytest
import torch

import iterqa_fast as iq
from bench import (
    accuracy,
    contests,
    harness,
    readers,
    report,
    test_attention,
    test_cells,
    test_drop_in,
    test_inference,
    test_recurrence,
    test_spans,
    test_steps,
)
from bench.contests import TF32, Contest, Machine, Timing
from bench.summary import summary
from bench.workloads import LSTM, STANDARD, Size

SMALL = Size(batch=3, inputs=6, hidden=5, kind="lstm")
XEON = Machine("cpu", "Xeon", 2, "torch 2")


def check(build, peer, contender, size=SMALL, ours=harness.BACKENDS, tolerance=None):
    """Runs all of the harness but the timed calls."""
    benchmark = mock.Mock(extra_info={})
    work = harness.Work("training", "work", build, peer, ours, tolerance)
    harness.Harness().measure(benchmark, work, size, contender)
    return benchmark.pedantic


@pytest.mark.parametrize(
    ("build", "peer"),
    [
        (test_recurrence.training, "two calls"),
        (test_recurrence.training, "packed"),
        (test_inference.inference, "onnxruntime"),
        (test_attention.coattention, "sdpa"),
        (test_attention.match_lstm, "loop"),
        (test_spans.span_loss, "eager"),
        (test_spans.best_spans, "eager"),
    ],
)
def test_a_peer_computes_what_we_do(build, peer):
    assert check(build, peer, peer).called


@pytest.mark.parametrize(("size", "contender"), test_cells.training_cases("default"))
def test_each_loop_computes_what_scan_does(size, contender):
    small, ours = SMALL.but(kind=size.kind, length=4), [test_cells.OURS]
    assert check(test_cells.training, "hoisted loop", contender, small, ours).called


def test_the_table_of_cells_names_the_best_loop():
    times = {"plain loop": 80, "hoisted loop": 60, "compiled loop": 50, "iq.nn.LSTM": 8}
    peers = {name: Timing(ms, 1) for name, ms in times.items()}
    timed = Contest(XEON, "cells", "LSTMCell", STANDARD, {"cpu": Timing(10, 1)}, peers)
    assert "| 8.0× | 5.0×, compiled loop | 1.25× |" in report.page_blocks({"": [timed]})["cells"]


@pytest.mark.skipif(harness.ON_GPU, reason="autocast is timed on a CPU alone")
def test_every_contender_under_autocast_runs_on_this_processor():
    contenders = {case.values[1] for case in test_recurrence.autocast_cases("quick")}
    assert {"ours", "ours in float32"} <= contenders
    for name in contenders:
        build = test_recurrence.under_autocast
        assert check(build, "ours in float32", name, SMALL, ["ours"], 2e-2).called


@pytest.mark.parametrize("name", iq.models.NAMES)
def test_each_model_equals_its_stock_twin(name):
    assert check(test_steps.step, "two calls", "ours", SMALL.but(kind=name), ["ours"]).called


@pytest.mark.parametrize("contender", ["ours", test_drop_in.WITH_DROPOUT, "stock"])
def test_a_reader_is_timed_as_its_contender_says(contender):
    size = Size(batch=2, length=3, kind="packed-gru")
    with iq.ops.record_backends() as used:
        test_drop_in.reader_step(contender, size)[0].run()
    assert ("gru" in used) == (contender != "stock")
    if not harness.ON_GPU:
        assert ("dropout" in used) == (contender == test_drop_in.WITH_DROPOUT)


def test_a_wrong_result_is_not_timed():
    def build(contender, size):
        call, *_ = test_drop_in.layer(contender, size)
        if contender == "stock":
            return [call]
        return [call._replace(results=lambda: [1.001 * x for x in call.results()])]

    with pytest.raises(AssertionError, match="result 0 of ours"):
        check(build, "stock", "ours", SMALL.but(kind="packed"), ["ours"])


def test_timed_calls_go_through_every_batch_equally_often():
    seen = []

    def build(contender, size):
        return [harness.Call(lambda k=k: seen.append(k), list) for k in range(5)]

    (call,), options = check(build, "peer", "peer").call_args
    seen.clear()
    for _ in range(10):
        call()
    assert sorted(seen[:5]) == sorted(seen[5:]) == [0, 1, 2, 3, 4]
    assert options["rounds"] % 5 == 0


@pytest.mark.parametrize("batch", [1, 16, 32])
def test_lengths_differ_from_batch_to_batch(batch):
    assert len({int(passages.sum()) for passages, _ in Size(batch).batches()}) == 5


def test_padding_is_not_zero():
    assert harness.random_input(torch.tensor([1, 3]), 2, SMALL).all()
    assert readers.word_vectors().weight.any(1).all()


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


def contest(ours_ms, peers, size=LSTM, machine=XEON, work="bi-LSTM", ours="cpu"):
    mine = {ours: Timing(ours_ms, 10)} if ours_ms else {}
    theirs = {name: Timing(ms, 40) for name, ms in peers.items()}
    return Contest(machine, "training", work, size, mine, theirs)


def test_the_summary_lists_wins_losses_and_whatever_ran_alone():
    lines = summary(
        [
            contest(4, {"packed": 3.4}, LSTM.but(batch=1)),
            contest(10, {"packed": 99, "two calls": 42}),
            contest(7, {}, LSTM.but(batch=2)),
            contest(0, {"packed": 8}, LSTM.but(batch=3)),
        ]
    )
    assert lines[:2] == ["Xeon, 2 threads", "torch 2"]
    assert [" ".join(line.strip("- ").split()) for line in lines[5:]] == [
        "Wins: 1",
        "bi-LSTM, 32×SQuAD, 200×50 10.0 two calls 42.0 4.2×",
        "Losses: 1",
        "bi-LSTM, 1×SQuAD, 200×50 4.00 packed 3.40 0.85×",
        "Timed alone: 2",
        "bi-LSTM, 2×SQuAD, 200×50 7.00",
        "bi-LSTM, 3×SQuAD, 200×50 packed 8.00",
    ]


def test_a_gpu_shows_the_peer_in_tf32_too_within_100_columns():
    size, gpu = LSTM.but(precision="bfloat16", graphed=True), Machine("cuda", "H100", 0, "")
    peers = {"two calls": 0.04, "two calls" + TF32: 0.01}
    lines = summary([contest(0.02, peers, size, gpu, "bi-LSTM inference", "triton")])
    assert lines[0] == "H100"
    assert [line.split()[-1] for line in lines if "(triton)" in line] == ["2.0×", "0.50×"]
    assert max(map(len, lines)) <= 100


@pytest.fixture
def root(tmp_path):
    """A checkout in which nothing has been measured."""
    blocks = {report.README: ["speed"], report.PAGE: ["machines", "pictures", *report.TOPICS]}
    for page, names in blocks.items():
        marks = "".join(f"<!-- {name} -->\nstale\n<!-- /{name} -->\n" for name in names)
        (tmp_path / page).parent.mkdir(exist_ok=True)
        (tmp_path / page).write_text(f"intro\n{marks}outro\n")
    (tmp_path / report.DATA).parent.mkdir(parents=True)
    contests.save([], tmp_path / report.DATA)
    return tmp_path


def test_a_run_ends_with_the_summary_and_the_report_draws_it(root, monkeypatch):
    monkeypatch.delenv("PYTEST_XDIST_WORKER", raising=False)  # it would switch benchmarks off
    monkeypatch.setenv("COLUMNS", "80")
    run = root / "bench.json"
    flags = ["--benchmark-only", "--quick", "--threads", "1", "--benchmark-json", run]
    chosen = "test_coattention and float32 and not (compiled or graphed)"
    command = [sys.executable, "-m", "pytest", "-q", "bench", "-k", chosen, *flags]
    printed = subprocess.check_output(command, cwd=report.ROOT, encoding="utf-8")
    tables, closing = printed.split("iterqa_fast against its peers")
    assert "benchmark 'co-attention, 32×SQuAD, 200×50'" in tables
    assert "32×SQuAD, 200×50" in closing
    assert torch.__version__ in closing
    assert max(len(line) for line in printed.splitlines() if "Outliers" not in line) <= 100

    data = json.loads(run.read_text())
    for entry in data["benchmarks"]:
        entry["stats"]["median"] = 0.004 if entry["extra_info"]["ours"] else 0.002
    run.write_text(json.dumps(data))
    report.main([str(run)], root)
    page = (root / report.PAGE).read_text(encoding="utf-8")
    assert "32×SQuAD, 200×50 | eager | **0.50×** | 4.00 |" in page
    assert "stale" not in page
    assert page.startswith("intro")
    assert page.endswith("outro\n")


def test_a_run_replaces_only_the_rows_that_it_measured_whole(capsys):
    peers = {"packed": 9, "two calls": 8}
    stored = [
        contest(1, peers),
        contest(1, peers, machine=XEON._replace(threads=1)),
        contest(1, peers, machine=XEON._replace(hardware="EPYC")),
        contest(1, peers, LSTM.but(batch=1)),
    ]
    again = contest(2, peers, machine=XEON._replace(versions="torch 3"))
    partial = [contest(2, {"packed": 9}, LSTM.but(batch=1)), contest(2, {}, LSTM.but(batch=2))]
    assert report.merged(stored, [again, *partial]) == [again, *stored[1:]]
    assert "did not time two calls: bi-LSTM, 1×SQuAD" in capsys.readouterr().out


def test_the_pages_give_each_thread_count_and_every_loss(root):
    stored = [
        contest(10, {"two calls": 42}),
        contest(20, {"two calls": 60}, machine=XEON._replace(threads=1)),
        contest(1, {"two calls": 2}, LSTM.but(length=300)),
        contest(2, {"packed": 1}, LSTM.but(length=30)),
    ]
    contests.save(stored, root / report.DATA)
    report.main([], root)
    assert contests.load(root / report.DATA) == stored
    page, readme = ((root / p).read_text(encoding="utf-8") for p in (report.PAGE, report.README))
    assert "| bi-LSTM, 32×SQuAD, 200×50 | two calls | 3.0× | 4.2× | 10.0 | 25% |" in page
    assert "| bi-LSTM, 32×30, 200×50 | packed |  | **0.50×** |" in page
    assert "32×300" not in page  # the picture has it
    assert "(speedup-cpu.png)" in page
    assert (root / "docs" / "speedup-cpu.png").exists()
    assert "| `BiLSTM`, forward and backward | 3.0× | 4.2× |" in readme


@pytest.mark.parametrize("content", ["", "[]", '{"benchmarks": []}'])
def test_the_report_refuses_another_file_and_loses_nothing(root, content, capsys):
    stored = [contest(1, {"packed": 2})]
    contests.save(stored, root / report.DATA)
    (root / "other.json").write_text(content)
    with pytest.raises(SystemExit):
        report.main([str(root / "other.json")], root)
    assert "other.json is not what" in capsys.readouterr().err
    assert contests.load(root / report.DATA) == stored


def test_the_manual_shows_what_the_data_file_holds():
    """If this fails, run `python -m bench.report`."""
    for path, text in report.pages(contests.load(report.ROOT / report.DATA), report.ROOT).items():
        assert path.read_text(encoding="utf-8") == text
