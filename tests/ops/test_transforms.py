"""Under `torch.func` and forward-mode autograd, the layers give what their kernels give."""

import pytest
import torch
from torch import func, nn
from torch.autograd import forward_ad
from torch.testing import assert_close

import iterqa_fast as iq
from iterqa_fast.ops import FallbackWarning
from iterqa_fast.ops._dispatch import backends

pytestmark = pytest.mark.filterwarnings(
    "ignore::iterqa_fast.ops.FallbackWarning", "ignore::DeprecationWarning"
)

LENGTHS = torch.tensor([5, 2, 3])

USES = {  # a layer, and a call of it on x with its lengths n and its mask
    "bilstm": (lambda: iq.nn.BiLSTM(4, 3, 2), lambda m, x, n, _: m(x, n)),
    "bigru": (lambda: iq.nn.BiGRU(4, 3), lambda m, x, n, _: m(x, n)),
    "lstm": (lambda: iq.nn.LSTM(4, 3, 2, batch_first=True), lambda m, x, n, _: m(x, lengths=n)[0]),
    "gru": (lambda: iq.nn.GRU(4, 3, batch_first=True), lambda m, x, n, _: m(x, lengths=n)[1]),
    "match-lstm": (lambda: iq.nn.MatchLSTM(4, 3), lambda m, x, n, _: m(x, x.flip(2), n, n)),
    "bidaf": (lambda: iq.nn.BiDAFAttention(4), lambda m, x, _, real: m(x, x.flip(2), real, real)),
    "span loss": (
        lambda: nn.Linear(4, 2),
        lambda m, x, n, real: iq.ops.span_loss(*m(x).unbind(2), n - 2, n - 1, real),
    ),
}


class Loss(nn.Module):
    def __init__(self, use):
        super().__init__()
        build, self.call = USES[use]
        self.layer = build()

    def forward(self, x, lengths):
        return self.call(self.layer, x, lengths, torch.arange(5) < lengths[:, None]).square().sum()


@pytest.fixture(params=USES)
def loss(request):
    return Loss(request.param)


def gradients(loss, x, lengths):
    """By the kernels: that of x, and then those of the weights."""
    x = x.clone().requires_grad_()
    with iq.use_backend("cpu"):
        return torch.autograd.grad(loss(x, lengths), [x, *loss.parameters()])


def test_each_example_gets_its_own_gradients(loss):
    def of_one(weights, x, length):
        return func.functional_call(loss, weights, (x[None], length[None]))

    x = torch.randn(3, 5, 4)
    got = func.vmap(func.grad(of_one), (None, 0, 0))(dict(loss.named_parameters()), x, LENGTHS)
    for b in range(3):
        assert_close([d[b] for d in got.values()], gradients(loss, x[[b]], LENGTHS[[b]])[1:])


def test_derivatives_of_a_batch_in_both_modes(loss):
    x, direction = torch.randn(2, 3, 5, 4)
    want = gradients(loss, x, LENGTHS)[0]
    assert_close(func.grad(loss)(x, LENGTHS), want)
    slope = (want * direction).sum()
    assert_close(func.jvp(lambda x: loss(x, LENGTHS), (x,), (direction,))[1], slope)
    with forward_ad.dual_level():
        dual = loss(forward_ad.make_dual(x, direction), LENGTHS)
        assert_close(forward_ad.unpack_dual(dual).tangent, slope)


def test_mapped_and_functionalised_calls(loss):
    xs = torch.randn(2, 3, 5, 4)
    want = torch.stack([loss(x, LENGTHS) for x in xs])
    assert_close(func.vmap(loss, (0, None))(xs, LENGTHS), want)
    assert_close(func.functionalize(loss)(xs[0], LENGTHS), want[0])


@pytest.mark.parametrize(("use", "message"), [("bilstm", "lengths"), ("span loss", "ends")])
def test_a_value_that_can_be_read_is_still_checked(use, message):
    with pytest.raises(ValueError, match=rf"{message}\[0\] = "):
        func.grad(Loss(use))(torch.randn(3, 5, 4), LENGTHS + 1)


@pytest.mark.parametrize("use", ["bilstm", "lstm", "bidaf"])
def test_the_warning_names_the_reference(use, monkeypatch):
    monkeypatch.setattr(backends, "_announced", set())
    with pytest.warns(FallbackWarning, match="the plain reference .*torch.func"):
        func.grad(Loss(use))(torch.randn(3, 5, 4), LENGTHS)
