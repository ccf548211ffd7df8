"""What is particular to the SIMD kernels: instruction sets, threads and the floating-point mode."""

import subprocess
import sys
import threading

import pytest
import torch

import iterqa_fast as iq
from iterqa_kernels.cpu import library
from tests.ops.test_recurrence import problem, run
from tests.targets import assert_close, evaluate, reference

LENGTHS = torch.tensor([61, 0, 7, 50, 1, 33, 18, 49, 12])
QUESTIONS = torch.tensor([3, 5, 0, 17, 1, 9, 2, 20, 4])


def everything(hidden):
    """A function that runs every CPU kernel that has a gradient, and its inputs."""
    lstm, matcher = iq.nn.BiLSTM(19, hidden), iq.nn.MatchLSTM(2 * hidden, hidden)
    masks = [torch.arange(max(n)) < n[:, None] for n in (LENGTHS, QUESTIONS)]
    gold = torch.where(LENGTHS > 0, LENGTHS // 2, -100)

    def function(p, q, **weights):
        w = list(weights.values())
        p, q = (iq.ops.lstm(x, [w[:4], w[4:8]], n)[0] for x, n in ((p, LENGTHS), (q, QUESTIONS)))
        r = iq.ops.match_lstm(*iq.ops.coattention(p, q, *masks), LENGTHS, QUESTIONS, w[8:])
        return p, r, iq.ops.span_loss(r[..., 0], p[..., -1], gold, gold, masks[0])

    texts = {"p": torch.randn(9, 61, 19), "q": torch.randn(9, 20, 19)}
    return function, texts | dict(lstm.named_parameters()) | dict(matcher.named_parameters())


def on_cpu(function, inputs):
    with iq.use_backend("cpu"):
        return evaluate(function, inputs)


@pytest.mark.parametrize("hidden", [3, 16, 37])
@pytest.mark.parametrize("name", library.instruction_sets())
def test_every_instruction_set_is_right(name, hidden, monkeypatch):
    monkeypatch.setenv("ITERQA_CPU_ISA", name)
    function, inputs = everything(hidden)
    assert_close(on_cpu(function, inputs), reference(function, inputs))


@pytest.mark.skipif(len(library.instruction_sets()) < 2, reason="there is only one set")
def test_the_variable_really_selects_another_build(monkeypatch):
    function, inputs = everything(16)
    best = on_cpu(function, inputs)
    monkeypatch.setenv("ITERQA_CPU_ISA", "baseline")  # it rounds differently, having no FMA
    assert not on_cpu(function, inputs)["output 0"].equal(best["output 0"])


def test_an_unknown_instruction_set_is_named(monkeypatch):
    monkeypatch.setenv("ITERQA_CPU_ISA", "mmx")
    with pytest.raises(ValueError, match=r"ITERQA_CPU_ISA must be one of .*'mmx'"):
        iq.nn.BiLSTM(2, 2)(torch.zeros(1, 1, 2))


@pytest.mark.parametrize("threads", [2, 3, 16])
def test_the_bits_do_not_depend_on_the_threads(threads, set_threads):
    function, inputs = everything(21)
    set_threads(1)
    alone = on_cpu(function, inputs)
    set_threads(threads)
    together = on_cpu(function, inputs)
    assert [name for name in alone if not alone[name].equal(together[name])] == []


@pytest.mark.parametrize("state", [True, False])
@pytest.mark.parametrize(
    ("lengths", "directions", "hidden"), [([53], 1, 90), ([5], 2, 130), ([9, 0, 51], 2, 250)]
)
def test_threads_that_share_a_wide_layer_give_the_bits_of_one(
    cell, lengths, directions, hidden, state, set_threads
):
    inputs = problem(lengths, max(lengths), 7, hidden, directions, state, cell=cell)
    set_threads(1)
    alone = on_cpu(run, inputs)
    assert_close(alone, reference(run, inputs))
    for threads in (2, 3, 5):
        set_threads(threads)
        together = on_cpu(run, inputs)
        assert [name for name in alone if not alone[name].equal(together[name])] == []


@pytest.mark.parametrize("limit", ["OMP_THREAD_LIMIT=1", "OMP_MAX_ACTIVE_LEVELS=0"])
def test_no_thread_waits_for_one_that_never_starts(limit):
    code = "import torch, iterqa_fast as iq; torch.set_num_threads(2); "
    code += "iq.nn.LSTM(4, 200)(torch.ones(20, 1, 4))"
    subprocess.run(["env", limit, sys.executable, "-c", code], check=True, timeout=120)


def test_two_python_threads_may_run_at_once():
    function, inputs = everything(8)
    want, got = on_cpu(function, inputs), []
    workers = [threading.Thread(target=lambda: got.append(on_cpu(function, inputs))) for _ in "ab"]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
    assert len(got) == 2
    for results in got:
        assert_close(results, want, 1e-12)


def test_denormals_are_flushed_inside_a_kernel_alone():
    tiny = torch.full((1, 1, 4), 1e-40)
    assert not iq.ops.attend(tiny, tiny).any()
    on_cpu(*everything(8))
    assert (torch.full([1 << 20], 1e-40) * 2).ne(0).all()  # enough for all of torch's threads
