import pytest
import torch

import iterqa_fast as iq
from iterqa_fast.ops.attention import attention_rows
from iterqa_fast.ops.layout import ragged
from tests.targets import (
    assert_close,
    check,
    check_16_bit,
    evaluate,
    far_apart,
    padded,
    reference,
    relative_error,
    targets_of,
)

pytestmark = targets_of("attention")


def problem(p_lengths, q_lengths, width=10, steps=None, general=False):
    m, n = steps or (max(p_lengths), max(q_lengths))
    p, p_mask = padded(p_lengths, m, width, scale=width**-0.25)
    q, q_mask = padded(q_lengths, n, width, scale=width**-0.25)
    tensors = {"p": p, "q": q, "p_mask": p_mask, "q_mask": q_mask}
    if general:
        tensors["p_values"], tensors["p_bias"] = padded(p_lengths, m, 7)[0], padded(p_lengths, m)[0]
        tensors["q_values"], tensors["q_bias"] = (
            padded(q_lengths, n, 19)[0],
            padded(q_lengths, n)[0],
        )
    return tensors


def general(**inputs):
    return iq.ops.attention(**inputs, scale=0.7, row_max=True)


def attend(**inputs):
    return [iq.ops.attend(**inputs)]


@pytest.mark.parametrize("function", [iq.ops.coattention, attend])
@pytest.mark.parametrize(
    ("p_lengths", "q_lengths", "width"),
    [
        ([5, 2], [3, 4], 1),
        ([131, 40], [11, 30], 100),
        ([70, 3], [100, 65], 33),
        ([9, 20], [17, 2], 600),
    ],
)
def test_sizes(target, function, p_lengths, q_lengths, width):
    check(target, "attention", function, problem(p_lengths, q_lengths, width))


def test_long_texts_in_a_large_batch(target):
    if target.simulated:
        tensors = problem([330], [5], 8)
    else:
        p_lengths, q_lengths = torch.randint(1, 300, [2, 33]).tolist()
        tensors = problem([1000, *p_lengths], [300, *q_lengths], 100)
    check(target, "attention", iq.ops.coattention, tensors)


@pytest.mark.parametrize("lengths", [([7, 3], [2, 5]), ([70, 33], [35, 66])])
def test_values_biases_scale_and_row_maxima(target, lengths):
    check(target, "attention", general, problem(*lengths, general=True))


@pytest.mark.parametrize("output", [0, 1, 2])
def test_a_loss_on_one_output_alone(target, output):
    tensors = problem([7, 3], [2, 5], general=True)
    if output == 0:  # its gradient is zero only up to rounding
        del tensors["p_bias"]
    if output == 1:
        del tensors["q_bias"]
    check(target, "attention", lambda **inputs: [general(**inputs)[output]], tensors)


@pytest.mark.parametrize("trained", [["p"], ["q", "p_values"], ["q_values", "p_bias", "q_bias"]])
def test_frozen_inputs(target, trained):
    def partly(**inputs):
        return general(**{name: x if name in trained else x.detach() for name, x in inputs.items()})

    check(target, "attention", partly, problem([7, 3], [2, 5], general=True))


def test_one_direction_with_values_and_row_maxima(target):
    def one_direction(**inputs):
        return iq.ops.attention(**inputs, both=False, row_max=True)

    check(target, "attention", one_direction, problem([7, 3], [2, 5], general=True))


def test_a_question_of_one_token(target):
    check(target, "attention", general, problem([40, 3], [1, 1], general=True))


def test_self_attention(target):
    tensors = problem([20, 7], [20, 7])
    inputs = {"p": tensors["p"], "mask": tensors["p_mask"]}
    check(target, "attention", lambda p, mask: iq.ops.coattention(p, p, mask, mask), inputs)


def test_tied_maxima_send_their_gradient_to_the_first(target):
    tensors = problem([3], [40])
    tensors["q"][:] = tensors["q"][:, :1].clone()
    got = check(target, "attention", lambda **inputs: [general(**inputs)[2]], tensors)
    assert not got["d q"][0, 1:].any()


@pytest.mark.parametrize(
    ("p_lengths", "q_lengths", "steps"),
    [
        ([4, 4], [3, 0], (4, 3)),
        ([0, 2], [3, 3], (4, 3)),
        ([2], [0], (2, 0)),
        ([0], [2], (0, 2)),
        ([], [], (4, 3)),
    ],
)
def test_empty_texts_give_zeros(target, p_lengths, q_lengths, steps):
    got = check(target, "attention", general, problem(p_lengths, q_lengths, 10, steps, True))
    for b, lengths in enumerate(zip(p_lengths, q_lengths)):
        if 0 in lengths:
            assert not any(x[b].any() for x in got.values())


def test_padding_is_zero_and_never_matters(target):
    tensors = problem([5, 2], [1, 3], steps=(7, 4))
    got = check(target, "attention", iq.ops.coattention, tensors)
    for name, mask in [("output 0", "p"), ("d p", "p"), ("output 1", "q"), ("d q", "q")]:
        assert not got[name].cpu()[~tensors[f"{mask}_mask"]].any()
    alone = iq.ops.attention_weights(tensors["p"][1:, :2], tensors["q"][1:, :3])[0]
    assert relative_error(got["output 0"][1:, :2], alone @ tensors["q"][1:, :3]) < 2e-5


def test_huge_scores(target):
    p = torch.ones(1, 1, 1, device=target.device)
    q = torch.tensor([[[-100000.0], [-100001.0], [0.0]]], device=target.device)
    mask = torch.tensor([[1, 1, 0]], device=target.device)
    values = torch.eye(3, device=target.device)[None].requires_grad_()
    want = torch.tensor([0.7310586, 0.2689414, 0.0])
    with target.running("attention"):
        rows = iq.ops.attention(p, q, None, mask, q_values=values)[0]
        columns = iq.ops.attention(q, p, mask, None, p_values=values)[1]
        for weights in (rows, columns):
            recomputed = torch.autograd.grad(weights[0, 0, 0], values)[0][0, :, 0]
            assert_close({0: weights[0, 0], 1: recomputed}, {0: want, 1: want})


def test_rows_far_below_the_largest_score_keep_their_weights(target):
    tensors = problem([6], [4], general=True)
    tensors["p_bias"][0, 0] = 90.0
    tensors["p_bias"][0, 1] = -30.0
    check(target, "attention", general, tensors)


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.int64, torch.float32, None])
def test_masks_with_holes(target, dtype):
    tensors = problem([40, 40], [9, 9])
    masks = [] if dtype is None else [torch.rand(2, 40) < 0.6, torch.rand(2, 9) < 0.6]
    for name, mask in zip("pq", masks):
        tensors[name][~mask] = torch.nan

    def masked(p, q):
        return iq.ops.coattention(p, q, *[mask.to(p.device, dtype) for mask in masks])

    check(target, "attention", masked, {"p": tensors["p"], "q": tensors["q"]})


@pytest.mark.parametrize("both", [False, True])
@pytest.mark.parametrize("spare", [0, 150])
def test_ragged_rows_joined(target, both, spare):
    def joined(p, q):
        at_p = ragged(torch.tensor([37, 0, 5], device=p.device), 37, len(p))
        at_q = ragged(torch.tensor([3, 2, 6], device=p.device), 6, len(q))
        return attention_rows(p, q, at_p.layout, at_q.layout, both=both, join=True)

    tensors = {"p": torch.randn(42 + spare, 9), "q": torch.randn(11 + spare, 9)}
    check(target, "attention", joined, tensors)


def test_strided_inputs_and_gradients(target):
    def strided(p, q, **masks):
        p, q = torch.cat([p, p], -1)[..., 3:13], q.mT.contiguous().mT
        c_p, c_q = iq.ops.coattention(p, q, **masks)
        return torch.cat([c_p.new_ones(2, 5, 1), c_p], -1), c_q.sum()

    check(target, "attention", strided, problem([5, 2], [3, 4]))


def test_inference_and_a_second_backward_give_the_same_bits(target):
    tensors = {name: x.to(target.device) for name, x in problem([70, 2], [3, 4]).items()}
    with target.running("attention"):
        inferred = iq.ops.coattention(**tensors)
        p = tensors["p"].requires_grad_()
        trained = iq.ops.coattention(**tensors)
        loss = sum(y.square().sum() for y in trained)
        first, second = (torch.autograd.grad(loss, p, retain_graph=True)[0] for _ in range(2))
    assert all(map(torch.equal, (*inferred, first), (*trained, second)))


def test_offsets_past_32_bits(target):
    def spread(p, q, **masks):
        rows = far_apart(p[0].detach(), p.device) if p.dtype == torch.float32 else p[0].detach()
        return iq.ops.coattention(rows[None], q)

    check(target, "attention", spread, problem([3], [4]))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_16_bit(target, dtype):
    check_16_bit(target, "attention", iq.ops.coattention, problem([70, 9], [11, 20], 100), dtype)
    got = check_16_bit(target, "attention", general, problem([4, 1], [4, 1], general=True), dtype)
    assert not got["d q_values"][1, 1:].any()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast(target, dtype):
    def autocast(p, **rest):
        with torch.autocast(p.device.type, dtype):
            return iq.ops.coattention(p, **rest)

    tensors = problem([6, 2], [3, 4])
    with target.running("attention"):
        got = evaluate(autocast, tensors, device=target.device)
    assert got["output 0"].dtype == dtype
    assert_close(got, reference(iq.ops.coattention, tensors), 4 * torch.finfo(dtype).eps)


@pytest.mark.parametrize(("side", "token"), [("p", 1), ("q", 0), ("q", 2)])
def test_a_nan_at_a_real_token_reaches_the_row_maxima(target, side, token):
    tensors = {name: x.to(target.device) for name, x in problem([4, 3], [3, 2]).items()}
    tensors[side][0, token, 5] = torch.nan
    with target.running("attention"):
        maxima = iq.ops.attention(**tensors, row_max=True)[2]
    assert maxima[0].isnan().tolist() == [side == "q" or t == token for t in range(4)]
    assert maxima[1].isfinite().all()


@pytest.mark.parametrize(("passage", "question", "width"), [(9, 5, 16), (70, 19, 100)])
def test_one_large_value_leaves_the_questions_gradient_exact(target, passage, question, width):
    tensors = problem([passage], [question], width)
    tensors["p"][0, 3, 2] = 1e4
    exact = reference(iq.ops.coattention, tensors)["d q"]
    eager = reference(iq.ops.coattention, tensors, torch.float32)["d q"]
    with target.running("attention"):
        got = evaluate(iq.ops.coattention, tensors, device=target.device)["d q"]
    assert relative_error(got, exact) < max(4 * relative_error(eager, exact), 2e-5)
