import pytest
import torch

import iterqa_fast as iq
from iterqa_fast.ops.layout import ragged
from iterqa_fast.ops.match_lstm import match_lstm_rows
from tests.targets import (
    assert_close,
    check,
    check_16_bit,
    evaluate,
    far_apart,
    padded,
    reference,
    targets_of,
)

pytestmark = targets_of("match_lstm", slow="interpreted")


def problem(p_lengths, q_lengths, hidden=6, inputs=5, steps=None):
    m, n = steps or (max(p_lengths), max(q_lengths))
    return {
        "p": padded(p_lengths, m, inputs)[0],
        "q": padded(q_lengths, n, inputs)[0],
        "p_lengths": torch.tensor(p_lengths).long(),
        "q_lengths": torch.tensor(q_lengths).long(),
        "w_p": torch.randn(10 * hidden, inputs) / inputs**0.5,
        "w_q": torch.randn(10 * hidden, inputs) / inputs**0.5,
        "w_h": torch.randn(10 * hidden, hidden) / hidden**0.5,
        "bias": torch.randn(10 * hidden),
        "w_score": 2 * torch.randn(2, hidden) / hidden**0.5,
    }


def run(p, q, p_lengths, q_lengths, **weights):
    weights = list(weights.values())
    return iq.ops.match_lstm(p, q, p_lengths, q_lengths, weights, return_weights=True)


@pytest.mark.parametrize("hidden", [1, 17, 50, 100, 120, 128])
def test_hidden_sizes(target, hidden):
    check(target, "match_lstm", run, problem([3, 2], [2, 5], hidden))


@pytest.mark.parametrize(("hidden", "question"), [(20, 33), (128, 128)])
def test_long_questions(target, hidden, question):
    check(target, "match_lstm", run, problem([3], [question], hidden))


def test_long_passages_in_a_large_batch(target):
    if target.simulated:
        tensors = problem([19, 4], [11, 3], 24)
    else:
        p_lengths, q_lengths = torch.randint(0, 150, [20]), torch.randint(1, 31, [20])
        tensors = problem(p_lengths.tolist(), q_lengths.tolist(), 120, 240)
    check(target, "match_lstm", run, tensors)


@pytest.mark.parametrize(
    ("p_lengths", "q_lengths", "steps"),
    [
        ([3, 2, 0], [3, 0, 2], (5, 4)),
        ([0, 0], [0, 0], (2, 2)),
        ([2], [0], (2, 0)),
        ([0], [2], (0, 2)),
        ([], [], (3, 2)),
    ],
)
def test_empty_texts_and_padding(target, p_lengths, q_lengths, steps):
    got = check(target, "match_lstm", run, problem(p_lengths, q_lengths, steps=steps))
    for b, (m, n) in enumerate(zip(p_lengths, q_lengths)):
        assert not got["output 0"][b, m:].any()
        assert not got["d p"][b, m:].any()
        assert not got["d q"][b, n:].any()


def test_ragged(target):
    def on_ragged_rows(p, q, p_lengths, q_lengths, **weights):
        layouts = ragged(p_lengths, 4, 20).layout, ragged(q_lengths, 3, 15).layout
        return match_lstm_rows(p, q, *layouts, list(weights.values()), return_weights=True)

    rows = {"p": torch.randn(20, 5), "q": torch.randn(15, 5)}
    check(target, "match_lstm", on_ragged_rows, problem([4, 1], [2, 3]) | rows)


def test_strided_inputs_and_gradients(target):
    def strided(p, q, **rest):
        y = run(torch.cat([p, p], -1)[..., 3:8], q.mT.contiguous().mT, **rest)[0]
        return [torch.cat([y.new_ones(2, 4, 1), y], -1)]

    check(target, "match_lstm", strided, problem([4, 2], [2, 3]))
    check(target, "match_lstm", lambda **inputs: [run(**inputs)[0].sum()], problem([4, 2], [2, 3]))


@pytest.mark.parametrize("trained", [["p", "w_score"], ["q", "bias"], ["w_h"], ["w_p", "w_q"]])
def test_frozen_inputs(target, trained):
    def partly(**inputs):
        return run(**{name: x if name in trained else x.detach() for name, x in inputs.items()})

    check(target, "match_lstm", partly, problem([3, 2], [2, 3]))


def test_inference_and_a_second_backward_give_the_same_bits(target):
    tensors = [x.to(target.device) for x in problem([11, 2], [2, 3]).values()]
    with target.running("match_lstm"):
        inferred = iq.ops.match_lstm(*tensors[:4], tensors[4:])
        q = tensors[1].requires_grad_()
        y = iq.ops.match_lstm(*tensors[:4], tensors[4:])
        first, second = (torch.autograd.grad(y.sum(), q, retain_graph=True)[0] for _ in range(2))
    assert torch.equal(inferred, y)
    assert torch.equal(first, second)


def test_offsets_past_32_bits(target):
    def spread(p, **rest):
        rows = far_apart(p[0].detach(), p.device) if p.dtype == torch.float32 else p[0].detach()
        return run(rows[None], **rest)

    check(target, "match_lstm", spread, problem([3], [2]))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_16_bit(target, dtype):
    check_16_bit(target, "match_lstm", run, problem([8, 1, 5], [4, 1, 7], 40, 24), dtype)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast(target, dtype):
    def autocast(p, **rest):
        with torch.autocast(p.device.type, dtype):
            return run(p, **rest)

    tensors = problem([4, 2], [4, 3], 16)
    with target.running("match_lstm"):
        got = evaluate(autocast, tensors, device=target.device)
    assert got["output 0"].dtype == dtype
    assert_close(got, reference(run, tensors), 4 * torch.finfo(dtype).eps)
