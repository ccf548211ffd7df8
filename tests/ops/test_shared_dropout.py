import pytest
import torch

import iterqa_fast as iq
from iterqa_fast.ops._dispatch import probes
from iterqa_fast.ops.dropout import dropout_rows
from iterqa_fast.reference import dropout as reference
from tests.targets import targets_of

pytestmark = targets_of("shared_dropout")


def check(target, x, rate):
    """Both passes against the reference in float64, with the seed that the call draws."""
    x, d_y = x.to(target.device).requires_grad_(), torch.randn_like(x, device=target.device)
    owners = torch.randint(4, (len(x),), device=x.device)
    torch.manual_seed(3)
    with target.running("shared_dropout"):
        y = dropout_rows(x, rate, owners, 4)
        (d_x,) = torch.autograd.grad(y, x, d_y)
    torch.manual_seed(3)
    seed = torch.randint(2**62, (1,), device=x.device)
    for got, given in ((y, x), (d_x, d_y)):
        want = reference.dropout(given.double(), rate, seed, owners).to(x.dtype)
        torch.testing.assert_close(got, want, equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("rate", [0.15, 0.9])
def test_the_masks_are_the_references(target, rate, dtype):
    check(target, torch.randn(11, 133).to(dtype)[:, 2:], rate)


def test_what_is_not_finite_never_becomes_a_number(target):
    check(target, torch.tensor([torch.nan, torch.inf]).repeat(3, 9), 0.5)


def test_each_call_draws_new_masks_and_a_rate_of_one_drops_all(target):
    x, owners = torch.ones(2, 99, device=target.device), torch.zeros(2, device=target.device).long()
    with iq.use_backend(target.backend):
        first, second, none = (dropout_rows(x, rate, owners, 1) for rate in (0.5, 0.5, 1.0))
    assert first[0].equal(first[1])
    assert not first.equal(second)
    assert not none.any()


def test_the_probe_passes(target):
    assert probes.error("shared_dropout", target.backend, torch.device(target.device)) < 1e-6
