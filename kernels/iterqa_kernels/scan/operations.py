"""The table of operations. A new one costs an entry here and a case in csrc/cpu/scan_operations.h.

A truth value is 0 or 1.
"""

import enum
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .values import Value, apply, linear, split, total, transposed, where


class Shapes(enum.Enum):
    POINTWISE = "the operands broadcast to the result"
    REDUCTION = "they broadcast to each other, and the result has one in place of an axis"
    OWN = "as the function in values.py that makes the operation says"


class Operation(NamedTuple):
    """
    Attributes:
        plain: the operation in PyTorch, on tensors [B, rows, columns]. That of a reduction also
            takes the axis.
        gradient: (the result's gradient, the result, *the operands) -> each operand's, or None.
            Unless the shapes are its own, they are then summed over the axes that were broadcast.
        triton: an expression of the operands' tiles. A reduction's `{total}` is its running one.
    """

    shapes: Shapes
    plain: Callable[..., Tensor]
    gradient: Callable[..., Sequence[Value | None]] | None
    triton: str


def _pointwise(
    plain: Callable[..., Tensor],
    gradient: Callable[..., Sequence[Value | None]] | None,
    triton: str,
) -> Operation:
    return Operation(Shapes.POINTWISE, plain, gradient, triton)


def _comparison(plain: Callable[..., Tensor], sign: str) -> Operation:
    return _pointwise(
        lambda a, b: plain(a, b).float(), None, f"tl.where({{}} {sign} {{}}, 1.0, 0.0)"
    )


def _of_maximum(g: Value, y: Value, a: Value, b: Value) -> list[Value]:
    share = where(apply("eq", a, b), g * 0.5, g)
    return [where(apply("lt", a, b), 0, share), where(apply("lt", b, a), 0, share)]


def _of_greatest(g: Value, y: Value, a: Value) -> list[Value]:
    ties = apply("eq", a, y)
    return [g / total(ties, y.shape) * ties]


def _of_linear(g: Value, y: Value, row: Value, weight: Value) -> list[Value | None]:
    """Backward gets each weight transposed. Its own gradient is a product after the loop."""
    return [linear(g, weight.parameter, row.size), None]


OPERATIONS = {
    "copy": _pointwise(torch.clone, lambda g, y, a: [g], "{}"),
    "detach": _pointwise(torch.detach, None, "{}"),
    "add": _pointwise(torch.add, lambda g, y, a, b: [g, g], "{} + {}"),
    "sub": _pointwise(torch.sub, lambda g, y, a, b: [g, -g], "{} - {}"),
    "mul": _pointwise(torch.mul, lambda g, y, a, b: [g * b, g * a], "{} * {}"),
    "div": _pointwise(torch.div, lambda g, y, a, b: [g / b, g * (y / -b)], "{} / {}"),
    "maximum": _pointwise(torch.maximum, _of_maximum, "maximum({}, {})"),
    "lt": _comparison(torch.lt, "<"),
    "le": _comparison(torch.le, "<="),
    "eq": _comparison(torch.eq, "=="),
    "where": _pointwise(
        lambda condition, a, b: torch.where(condition != 0, a, b),
        lambda g, y, condition, a, b: [None, where(condition, g, 0), where(condition, 0, g)],
        "tl.where({} != 0, {}, {})",
    ),
    "sigmoid": _pointwise(torch.sigmoid, lambda g, y, a: [apply("d_sigmoid", g, y)], "sigmoid({})"),
    "tanh": _pointwise(
        torch.tanh, lambda g, y, a: [apply("d_tanh", g, y)], "tanh({0}, sigmoid(2 * {0}))"
    ),
    "exp": _pointwise(torch.exp, lambda g, y, a: [g * y], "tl.exp({})"),
    "log": _pointwise(torch.log, lambda g, y, a: [g / a], "tl.log({})"),
    "log1p": _pointwise(torch.log1p, lambda g, y, a: [g / (a + 1)], "log1p({})"),
    "sqrt": _pointwise(torch.sqrt, lambda g, y, a: [g / (y * 2)], "tl.sqrt_rn({})"),
    "erf": _pointwise(
        torch.erf, lambda g, y, a: [g * apply("exp", a * -a) * (2 / torch.pi**0.5)], "tl.erf({})"
    ),
    # Only backward programs hold these two, which spare them two passes over each gate.
    "d_sigmoid": _pointwise(lambda g, y: g * y * (1 - y), None, "{0} * {1} * (1 - {1})"),
    "d_tanh": _pointwise(lambda g, y: g * (1 - y * y), None, "{0} * (1 - {1} * {1})"),
    "dot": Operation(
        Shapes.REDUCTION,
        lambda a, b, axis: (a * b).sum(axis, keepdim=True),
        lambda g, y, a, b: [g * b, g * a],
        "{total} + {} * {}",
    ),
    "greatest": Operation(
        Shapes.REDUCTION,
        lambda a, axis: a.amax(axis, keepdim=True),
        _of_greatest,
        "maximum({total}, {})",
    ),
    "linear": Operation(Shapes.OWN, torch.matmul, _of_linear, "{total} + {} * {}"),
    "transpose": Operation(Shapes.OWN, lambda a: a.mT, lambda g, y, a: [transposed(g)], "{}"),
    # A plan has no instruction for a join, nor for a view: they only say where values lie.
    "join": Operation(
        Shapes.OWN,
        lambda *parts: torch.cat([x.flatten(1) for x in parts], 1)[:, None],
        lambda g, y, *parts: split(g, parts),
        "",
    ),
}
