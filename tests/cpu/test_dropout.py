import pytest
import torch

from iterqa_fast.ops.dropout import dropout_rows


def kept(rows, columns, rate, seed=0, **options):
    torch.manual_seed(seed)
    y = dropout_rows(torch.ones(rows, columns, requires_grad=True), rate, **options)
    assert "Hashed" in y.grad_fn.name()
    return y.detach() != 0


@pytest.mark.parametrize("rate", [0.15, 0.5, 0.9])
def test_masks_have_the_rate_and_no_pattern(rate):
    mask = kept(2000, 203, rate)
    z = (mask.double() - (1 - rate)) / (rate * (1 - rate)) ** 0.5
    other = (kept(2000, 203, rate, seed=1).double() - (1 - rate)) / (rate * (1 - rate)) ** 0.5
    for products in (z, z[1:] * z[:-1], z[:, 1:] * z[:, :-1], z[:, 16:] * z[:, :-16], z * other):
        assert abs(products.mean()) < 4 / products.numel() ** 0.5
    assert 0.8 < (z.sum(0) / 2000**0.5).std() < 1.2
    assert 0.9 < (z.sum(1) / 203**0.5).std() < 1.1


def test_backward_applies_the_mask_of_forward():
    x = torch.randn(37, 300).T.requires_grad_()
    y = dropout_rows(x, 0.25)
    y.sum().backward()
    torch.testing.assert_close(x.grad, (y != 0) / 0.75)
    torch.testing.assert_close(y, x * x.grad)


def test_the_seed_fixes_the_mask():
    assert kept(50, 50, 0.5).equal(kept(50, 50, 0.5))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=["kernel", "torch"])
def test_rows_of_one_owner_share_a_mask(dtype):
    y = dropout_rows(torch.ones(4, 99, dtype=dtype), 0.5, torch.tensor([0, 1, 0, 1]), 2)
    assert y[:2].equal(y[2:])
    assert not y[0].equal(y[1])


def test_rates_of_zero_and_one():
    x = torch.ones(3, 5)
    assert dropout_rows(x, 0) is x
    assert not dropout_rows(x, 1).any()
