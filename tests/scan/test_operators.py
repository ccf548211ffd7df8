"""Each operator that fuses, on the state, where it cannot be hoisted; then random programs."""

import random
import re
from pathlib import Path

import pytest
import torch
from torch.nn import functional as F

import iterqa_fast as iq
from iterqa_kernels.scan.operations import OPERATIONS
from tests.targets import assert_close, check, evaluate, padded, reference, targets_of

WIDTH, N = 6, 3

# (a, b) -> a row. These are smooth, or continuous with kinks.
CONTINUOUS = {
    "arithmetic": lambda a, b: 1 - (a * b + 2) / (b * b + 1) - torch.sub(-a, b, alpha=0.5),
    "addcmul": lambda a, b: torch.addcmul(a, a, b, value=0.3).addcdiv(a, b.exp(), value=-1),
    "powers": lambda a, b: a**2 - b**3 + (a * a + 1) ** -0.5 + 2**b + (b.square() + 1).reciprocal(),
    "roots": lambda a, b: (a * a + 1).sqrt() * (b * b + 1).rsqrt(),
    "logs": lambda a, b: (a * a + 0.5).log() + (b * b).log1p() + a.expm1() + b.erf(),
    "gates": lambda a, b: a.sigmoid() * b.tanh() + F.glu(torch.cat([a, b], 1)),
    "smooth units": lambda a, b: F.silu(a) + F.gelu(b) + F.gelu(a, approximate="tanh") + F.mish(b),
    "softplus": lambda a, b: F.softplus(30 * a) / 30 + F.softplus(b, 2) + F.logsigmoid(a),
    "relu": lambda a, b: a.relu() + F.leaky_relu(b, 0.2) + F.prelu(a, a.new_full([1], 0.3)),
    "elu": lambda a, b: F.elu(a, 0.7) + F.selu(b) + F.celu(a, 2),
    "hard units": lambda a, b: F.hardtanh(a) + F.relu6(4 * b) + F.hardsigmoid(3 * a),
    "hard swish": lambda a, b: F.hardswish(3 * a) * b,
    "logaddexp": torch.logaddexp,
    "clamp": lambda a, b: a.clamp(-1, 1) + b.clamp(min=0) + a.clamp_max(0.5) + b.clamp_min(-1),
    "abs": lambda a, b: a.abs() * b,
    "maximum": lambda a, b: torch.maximum(a, b) - 2 * torch.minimum(a, b),
    "lerp": lambda a, b: torch.lerp(a, b, 0.3) + a.lerp(b, a.sigmoid()),
    "detach": lambda a, b: a.detach() * b + a * b.data,
    "sums": lambda a, b: a.sum(1, keepdim=True) * b + b.mean(-1)[:, None],
    "moments": lambda a, b: (
        a.var(1, keepdim=True) + b * torch.var_mean(a, 1, correction=0)[1][:, None]
    ),
    "norms": lambda a, b: a.norm(dim=1, keepdim=True) * b + b.norm(1, 1, True) + F.normalize(b + 3),
    "amax": lambda a, b: a.amax(1, keepdim=True) * b + b.amin(1)[:, None],
    "max": lambda a, b: a.max(1, keepdim=True).values * b + b.min(1)[0][:, None],
    "softmax": lambda a, b: a.softmax(1) + b.log_softmax(-1) * a.logsumexp(1, keepdim=True),
    "layer norm": lambda a, b: F.layer_norm(a, [WIDTH], eps=0.1) + F.rms_norm(b, [WIDTH], eps=0.1),
    "groups": lambda a, b: F.layer_norm(a.view(-1, 2, 3), [3], eps=0.1).flatten(1) * b,
    "slices": lambda a, b: torch.cat([a[:, -2:], b[:, 1:3], a[:, 3:5]], 1) * a[:, 2, None],
    "strides": lambda a, b: torch.cat([a[:, 1::2], b[:, ::5], a[:, 4::3]], 1),
    "strided rows": lambda a, b: a.view(-1, 3, 2)[:, ::2].sum(1).sum(1, True) * b,
    "strided columns": lambda a, b: a.view(-1, 2, 3)[..., ::2].flatten(1)[:, 1:2] * b,
    "stack": lambda a, b: torch.stack([a, b], 2).view(-1, 2, WIDTH).softmax(1)[:, 1] * a,
    "transpose": lambda a, b: a.view(-1, 2, 3).transpose(1, 2).reshape(-1, WIDTH) * b,
    "outer": lambda a, b: (a[:, :, None] * b[:, None]).tanh().mT.amax(1) + b,
}
JUMPING = {
    "where": lambda a, b: torch.where(a > b, a, 2 * b) + a.masked_fill(b <= 0, 3),
    "logic": lambda a, b: a * ((a >= 0) & ~(b < 0) | (a == b)) + b * (a != 1).to(a.dtype),
    "steps": lambda a, b: a.sign() * b + F.threshold(a, 0.5, -2) + b * a.bool(),
}
IN_PLACE = {
    "in place": lambda a, b: (a + 1).mul_(b).add_(a, alpha=2).tanh_() + torch.zeros_like(a).add_(b),
}
OPERATORS = CONTINUOUS | JUMPING | IN_PLACE


def one_step(operator):
    def function(x, a, b):
        return iq.ops.scan(lambda x, state: (operator(*state) + x, state[1]), x, (a, b))[:1]

    return function


def every_operator(a, b):
    return sum(operator(a, b) for operator in OPERATORS.values()) / len(OPERATORS)


def rows(batch):
    """Some are random. Others lie on the kinks, and hold ties."""
    a, b = (torch.randn(2 * batch, WIDTH) for _ in range(2))
    a[:batch], b[:batch] = (torch.randint(-2, 3, [batch, WIDTH]) / 2 for _ in range(2))
    return {"x": torch.randn(2 * batch, 1, WIDTH), "a": a, "b": b}


@targets_of("scan", but="interpreted")
@pytest.mark.parametrize("name", OPERATORS)
def test_an_operator_has_the_values_and_gradients_of_torch(target, name):
    inputs = rows(20)
    inputs["a"][0] = 0
    check(target, "scan", one_step(OPERATORS[name]), inputs)


@targets_of("scan")
def test_all_operators_at_once(target):
    check(target, "scan", one_step(every_operator), rows(1))


@targets_of("scan")
def test_infinities_and_nan_come_out_as_in_torch(target):
    def extremes(a):
        parts = a.exp(), a.log1p(), a.tanh(), a.sigmoid(), a.relu(), a.maximum(-a), a.softmax(1)
        parts += a.nan_to_num(), a.nan_to_num(1, 2, 3), a.isnan().float(), a.logsumexp(1, True)
        return torch.cat([*parts, a.amax(1, True), a.max(1, True)[0]], 1)

    a = torch.tensor([[88.5, 89, -torch.inf, 1e-9], [torch.inf, -1, 0, 3], [1, torch.nan, 2, -3]])
    state = extremes(a).to(target.device), a.to(target.device)
    with target.running("scan"):
        y, _ = iq.ops.scan(lambda x, s: (extremes(s[1]), s[1]), state[1][:, :1], state)
    torch.testing.assert_close(y[:, 0], state[0], rtol=2e-5, atol=1e-30, equal_nan=True)


def test_double_backward_of_every_operation(monkeypatch):
    monkeypatch.delitem(OPERATORS, "hard units")  # torch cannot

    def penalised(**inputs):
        (y,) = one_step(every_operator)(**inputs)
        return torch.autograd.grad(y.square().sum(), [inputs["a"], inputs["b"]], create_graph=True)

    inputs = {name: torch.randn_like(x) for name, x in rows(2).items()}
    with iq.use_backend("cpu"):
        assert_close(evaluate(penalised, inputs), reference(penalised, inputs))


def test_the_interpreter_has_a_case_for_each_operation_of_the_table():
    header = Path(__file__).parents[2] / "csrc" / "cpu" / "scan_operations.h"
    cases = re.findall(r'(?:IQ_POINTWISE\(|name == )"(\w+)"', header.read_text(encoding="utf-8"))
    assert sorted([*cases, "join"]) == sorted(OPERATIONS)


def random_program(seed):
    """Each operator takes any earlier rows: of the input, the state, the context or a weight."""
    choices = random.Random(seed)
    with_tensors = {
        "linear": lambda a, b, w, q: F.linear(a, w, w[0]),
        "einsum": lambda a, b, w, q: torch.einsum("bi,oi->bo", a, w),
        "joined linear": lambda a, b, w, q: torch.cat([a, b], 1) @ torch.cat([w, w.T]),
        "dot attention": lambda a, b, w, q: ((a[:, None] @ q.mT).softmax(2) @ q)[:, 0],
        "additive attention": lambda a, b, w, q: (
            ((q + a[:, None] + b[:, None]).tanh() @ w[1]).softmax(1)[..., None] * q
        ).sum(1),
    }
    plain = [lambda a, b, w, q, f=f: f(a, b) for f in CONTINUOUS.values()]
    operators = [*plain, *[*with_tensors.values()] * 4]
    steps = [
        (choices.choice(operators), choices.randrange(5 + k), choices.randrange(max(k, 1), 5 + k))
        for k in range(choices.randint(2, 8))
    ]
    kept = choices.randrange(5 + len(steps))
    reverse = choices.random() < 0.5

    def function(x, h, c, fixed, w, q, lengths):
        def cell(x, state, fixed, q):
            found = [fixed, w[2].expand_as(x), x, *state]
            for operator, a, b in steps:
                found.append((operator(found[a], found[b], w, q) / 2).tanh())
            return found[-1] + found[-2] * state[0] / 2, found[kept]

        y, final = iq.ops.scan(cell, x, (h, c), fixed, q, lengths=lengths, reverse=reverse)
        return [y, *final]

    batch = choices.choice([1, 2, 3, WIDTH])
    lengths = [choices.randint(0, 3) for _ in range(batch - 1)] + [2]
    shapes = dict.fromkeys(["h", "c", "fixed"], (batch, WIDTH))
    shapes |= {"w": (WIDTH, WIDTH), "q": (batch, choices.choice([1, N, WIDTH]), WIDTH)}
    inputs = {name: torch.randn(shape) for name, shape in shapes.items()}
    return function, inputs | {"x": padded(lengths, 4, WIDTH)[0], "lengths": torch.tensor(lengths)}


@targets_of("scan", slow="interpreted")
def test_random_programs(target):
    for seed in range(3 if target.simulated else 100 if target.device == "cpu" else 10):
        torch.manual_seed(seed)
        try:
            check(target, "scan", *random_program(seed))
        except Exception as error:
            error.add_note(f"seed {seed}")
            raise
