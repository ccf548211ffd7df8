import math

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import iterqa_fast as iq
from tests.targets import check, check_16_bit, padded, targets_of

pytestmark = targets_of("span_loss")


def problem(lengths, steps, starts, ends):
    start_logits, mask = padded(lengths, steps, scale=3)
    return {
        "start_logits": start_logits,
        "end_logits": padded(lengths, steps, scale=3)[0],
        "starts": torch.tensor(starts).long(),
        "ends": torch.tensor(ends).long(),
        "mask": mask,
    }


def loss(**inputs):
    return [iq.ops.span_loss(**inputs)]


@pytest.mark.parametrize(
    "case",
    [
        ([5, 2], 7, [1, 0], [4, 1]),
        ([3000, 1, 131], 3000, [2900, 0, 5], [2999, 0, 130]),
        ([4, 4, 0], 4, [1, -100, 0], [2, 77, 0]),
        ([3], 3, [-100], [-100]),
        ([], 3, [], []),
        ([0], 0, [0], [0]),
    ],
)
def test_loss(target, case):
    check(target, "span_loss", loss, problem(*case))


def test_loss_of_strided_logits_far_from_zero_without_a_mask(target):
    def strided(logits):
        return [iq.ops.span_loss(logits[..., 0], logits[..., 1], [1, 2], [3, 2])]

    check(target, "span_loss", strided, {"logits": torch.randn(2, 4, 2) - 100000})


def test_loss_with_one_side_frozen(target):
    def partly(end_logits, **rest):
        return loss(end_logits=end_logits.detach(), **rest)

    check(target, "span_loss", partly, problem([5, 2], 7, [1, 0], [4, 1]))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_loss_in_16_bit(target, dtype):
    check_16_bit(target, "span_loss", loss, problem([40, 1], 40, [3, 0], [9, 0]), dtype)


def brute_force(start, end, mask, max_len, top_k):
    spans = [
        (-(start[i] + end[j]), i, j)
        for i in range(len(start))
        for j in range(i, min(i + max_len, len(start)))
        if mask[i] and mask[j] and start[i] + end[j] > -math.inf
    ]
    best = [(i, j, -negated) for negated, i, j in sorted(spans)[:top_k]]
    return best + [(-1, -1, -math.inf)] * (top_k - len(best))


def search(target, start, end, mask, max_len, top_k, dtype=torch.float32):
    """Checks the target and the reference against brute force."""
    logits = torch.tensor([[start], [end]], dtype=dtype, device=target.device)
    real = torch.tensor([mask], dtype=torch.bool, device=target.device)
    arguments = (*logits.masked_fill(~real, torch.nan), real, max_len, top_k)
    for backend in (target.running("best_spans"), iq.use_backend("reference")):
        with backend:
            found = iq.ops.best_spans(*arguments)
        spans = list(zip(*(x[0].tolist() for x in found)))
        assert spans == brute_force(start, end, mask, max_len, top_k)


def test_the_start_never_follows_the_end(target):
    logits = torch.tensor([[[0.0, 1, 2, 3, 9]] * 2, [[0, 5, 8, 0, 4], [0, 5, 9, 0, 0]]])
    with target.running("best_spans"):
        found = iq.ops.best_spans(*logits.to(target.device))
    assert [x.tolist() for x in found] == [[[4], [2]], [[4], [2]], [[13.0], [11.0]]]


logit = st.sampled_from([-math.inf, -2.0, 0.0, 1.0, 1.5])


@settings(
    max_examples=30,
    derandomize=True,
    deadline=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
@given(
    tokens=st.lists(st.tuples(logit, logit, st.sampled_from([True, True, False])), max_size=20),
    max_len=st.integers(1, 25),
    top_k=st.integers(1, 6),
    dtype=st.sampled_from([torch.float32, torch.bfloat16, torch.float16]),
)
def test_search_equals_brute_force_on_ties_caps_and_padding(target, tokens, max_len, top_k, dtype):
    start, end, mask = ([token[k] for token in tokens] for k in range(3))
    search(target, start, end, mask, max_len, top_k, dtype)


@pytest.mark.parametrize(("steps", "max_len"), [(2500, 15), (150, 1000)])
def test_search_in_a_long_passage(target, steps, max_len):
    start, end = torch.randint(-200, 200, [2, steps]).float().tolist()
    search(target, start, end, [True] * steps, max_len, 3)


def test_search_passes_over_nan_and_long_padding(target):
    start, end = torch.randint(-200, 200, [2, 90]).float().tolist()
    start[3] = start[32] = end[7] = end[16] = math.nan
    search(target, start, end, [t < 49 and t != 20 for t in range(90)], 5, 40)
