import warnings

import numpy as np
import pytest
import torch

import iterqa_fast as iq
from iterqa_fast.ops.dropout import dropout_rows
from tests.targets import NEEDS_GPU


def kept(rows, columns, rate, seed=0, **options):
    torch.manual_seed(seed)
    y = dropout_rows(torch.ones(rows, columns, requires_grad=True), rate, **options)
    assert "FusedDropout" in y.grad_fn.name()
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


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_what_is_not_finite_never_becomes_a_number(backend):
    x = torch.tensor([torch.nan, torch.inf]).repeat(40, 1).requires_grad_()
    with iq.use_backend(backend):
        y = iq.ops.dropout(x, 0.5)
    for each in (y, *torch.autograd.grad(y, x, x)):
        assert each[:, 0].isnan().all()
        assert 5 < each[:, 1].isnan().sum() == 40 - each[:, 1].isinf().sum() < 35


def seeded(function, *arguments):
    torch.manual_seed(7)
    return function(*arguments)


LAYOUTS = {
    "flat": lambda x: x.flatten(),
    "contiguous": lambda x: x,
    "time-major": lambda x: x.transpose(0, 1),
    "permuted": lambda x: x.permute(3, 0, 2, 1),
    "sliced": lambda x: x[:, 1:, :, ::2],
    "expanded": lambda x: x[..., :1].expand(x.shape),
    "one column": lambda x: x.reshape(-1, 1),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("arrange", LAYOUTS.values(), ids=LAYOUTS)
def test_the_kernel_equals_the_reference(arrange, dtype):
    x = arrange(torch.randn(5, 30, 3, 37).to(dtype)).requires_grad_()
    seed, results = torch.randn(x.shape).to(dtype), []
    for backend in ("cpu", "reference"):
        with iq.use_backend(backend), iq.ops.record_backends() as used:
            y = seeded(iq.ops.dropout, x, 0.3)
        assert used == {"dropout": {backend}}
        results.append([y, *torch.autograd.grad(y, x, seed)])
    torch.testing.assert_close(*results)
    assert (results[0][0] == 0).float().mean() == pytest.approx(0.3, abs=0.03)


@pytest.mark.parametrize("arrange", LAYOUTS.values(), ids=LAYOUTS)
def test_the_result_has_torchs_strides_and_the_mask_does_not_depend_on_them(arrange):
    x = arrange(torch.randn(2, 3, 4, 5, requires_grad=True))
    y = seeded(iq.ops.dropout, x, 0.5)
    assert y.stride() == torch.nn.functional.dropout(x).stride()
    assert y.detach_().equal(seeded(iq.ops.dropout, x.contiguous(), 0.5))


@pytest.mark.parametrize("order", [(0, 1, 2), (2, 0, 1)])
@pytest.mark.parametrize("shape", [(1, 3, 4), (2, 1, 4), (2, 3, 1), (1, 1, 4)])
def test_an_expanded_tensor_gets_torchs_strides(shape, order):
    x = torch.randn(shape).expand(2, 3, 4).permute(order)
    assert iq.ops.dropout(x, 0.5).stride() == torch.nn.functional.dropout(x).stride()


def test_a_subclass_stays_one_and_the_rate_may_be_numpys():
    class Tagged(torch.Tensor):
        pass

    y = iq.ops.dropout(torch.ones(200).as_subclass(Tagged), np.float32(0.5))
    assert (type(y), set(y.tolist())) == (Tagged, {0, 2})


def test_the_input_and_the_output_may_change_in_place():
    leaf = torch.ones(4, 50, requires_grad=True)
    x = leaf.clone().T
    y = iq.ops.dropout(x, 0.5)
    x.zero_()
    y.mul_(3).sum().backward()
    assert leaf.grad.T.equal(y)


def test_second_derivatives_and_vectorised_jacobians():
    def drop(x):
        return seeded(iq.ops.dropout, x, 0.5)

    x = torch.randn(4, 6).T.requires_grad_()
    gains = drop(torch.ones_like(x))
    (slope,) = torch.autograd.grad(drop(x).square().sum(), x, create_graph=True)
    torch.testing.assert_close(torch.autograd.grad(slope.sum(), x)[0], 2 * gains.square())
    jacobian = torch.autograd.functional.jacobian(drop, x, vectorize=True)
    torch.testing.assert_close(jacobian.reshape(24, 24), gains.flatten().diag())


@pytest.mark.parametrize("device", ["cpu", "meta", pytest.param("cuda", marks=NEEDS_GPU)])
@pytest.mark.parametrize("backend", ["auto", "cuda", "triton", "cpu"])
def test_torchs_serves_in_silence_where_the_kernel_does_not(backend, device):
    x = torch.ones(50, device=device, dtype=torch.float64 if device == "cpu" else torch.float32)
    with iq.use_backend(backend), warnings.catch_warnings(action="error"):
        with iq.ops.record_backends() as used:
            y = seeded(iq.nn.Dropout(0.5), x)
        assert x.is_meta or y.equal(seeded(torch.nn.functional.dropout, x, 0.5))
    assert used == {"dropout": {"stock"}}


def test_edges_and_errors():
    x = torch.ones(3, 5)
    assert iq.ops.dropout(x, 0.5, training=False) is iq.ops.dropout(x, 0) is x
    assert iq.nn.Dropout(0.5).eval()(x).equal(x)
    assert not iq.ops.dropout(x, 1.0).any()
    assert iq.ops.dropout(x[:0], 0.5).shape == (0, 5)
    assert iq.ops.dropout(x[0, 0], 0.5).item() in (0, 2)
    for rate in (-0.1, 1.5, torch.nan, "0.5"):
        with pytest.raises(ValueError, match="p must be a number from 0 to 1"):
            iq.ops.dropout(x, rate)
    for wrong in (x.long(), x.tolist()):
        with pytest.raises(TypeError, match="x must"):
            iq.ops.dropout(wrong, 0.5)
