"""torch's operators, written with the operations of iterqa_kernels/scan/operations.py.

A rule takes the operator's arguments in their order. At a kink, its gradient is that of torch.
"""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import torch

from iterqa_kernels.scan.values import Operand, Shape, Value, apply, greatest, total, where

from .graph import UnfusableError

lt, le, eq, exp, log, tanh, sigmoid, sqrt, maximum = (
    functools.partial(apply, name)
    for name in ("lt", "le", "eq", "exp", "log", "tanh", "sigmoid", "sqrt", "maximum")
)


def _add(a: Operand, b: Operand, alpha: float = 1) -> Value:
    return apply("add", a, b * alpha)


def _sub(a: Operand, b: Operand, alpha: float = 1) -> Value:
    return apply("sub", a, b * alpha)


def _div(a: Operand, b: Operand, rounding_mode: str | None = None) -> Value:
    if rounding_mode:
        raise UnfusableError("calls div with a rounding mode on its state")
    return apply("div", a, b)


def _pow(x: Operand, exponent: Operand) -> Value:
    if isinstance(x, Value) and not isinstance(exponent, Value):
        if abs(exponent) in (0.5, 1, 2, 3, 4):
            factors = [x] * int(abs(exponent)) or [sqrt(x)]
            power = functools.reduce(operator.mul, factors)
            return power if exponent > 0 else 1 / power
    elif not isinstance(x, Value) and x > 0:
        return exp(exponent * math.log(x))
    raise UnfusableError("calls pow on its state, with an exponent other than ±0.5 and ±1 to ±4")


@functools.cache
def _clamp_passes_at_its_bound() -> bool:
    """The gradient there is one in torch 2.11, and zero in 2.14. A caller's hooks see nothing."""
    own_hooks = torch.autograd.graph.saved_tensors_hooks(torch.detach, torch.detach)
    with torch.inference_mode(False), torch.enable_grad(), own_hooks:
        x = torch.zeros((), device="cpu", requires_grad=True)
        return bool(torch.autograd.grad(x.clamp(min=0), x)[0])


def _clamp(x: Value, low: Operand | None = None, high: Operand | None = None) -> Value:
    if isinstance(low, Value) or isinstance(high, Value):
        raise UnfusableError("calls clamp on its state with tensors as bounds")
    below = lt if _clamp_passes_at_its_bound() else le
    x = x if low is None else where(below(x, low), low, x)
    return x if high is None else where(below(high, x), high, x)


def _hardtanh(x: Value, low: float, high: float) -> Value:
    return where(le(x, low), low, where(le(high, x), high, x))


def _sign(x: Value) -> Value:
    return lt(0, x) - lt(x, 0)


def _expm1(x: Value) -> Value:
    return tanh(x * 0.5) * (exp(x) + 1)


def _logaddexp(a: Value, b: Value) -> Value:
    gap = where(eq(a, b), 0, a - b)  # also between equal infinities
    return maximum(a, b) + apply("log1p", exp(gap * -_sign(gap)))


def _elu(x: Value, alpha: float, scale: float, input_scale: float) -> Value:
    is_positive = lt(0, x)
    return where(is_positive, x, _expm1(where(is_positive, 0, x) * input_scale) * alpha) * scale


def _softplus(x: Value, beta: float = 1, threshold: float = 20) -> Value:
    is_linear = lt(threshold, x * beta)
    return where(is_linear, x, apply("log1p", exp(where(is_linear, 0, x * beta))) * (1 / beta))


def _gelu(x: Value, approximate: str) -> Value:
    if approximate == "tanh":
        return x * sigmoid((x + x * x * x * 0.044715) * (2 * math.sqrt(2 / math.pi)))
    return x * 0.5 * (apply("erf", x * math.sqrt(0.5)) + 1)


def _leaky_relu(x: Value, slope: Operand) -> Value:
    return where(lt(0, x), x, x * slope)


def _nan_to_num(x: Value, nan: float | None, high: float | None, low: float | None) -> Value:
    most = torch.finfo(torch.float32).max
    x = where(eq(x, math.inf), most if high is None else high, x)
    x = where(eq(x, -math.inf), -most if low is None else low, x)
    return where(eq(x, x), x, nan or 0)


def _is_true(x: Operand) -> Value:
    return 1 - eq(x, 0)


LOGICAL: dict[str, Callable[..., Value]] = {
    "lt": lt,
    "le": le,
    "eq": eq,
    "gt": lambda a, b: lt(b, a),
    "ge": lambda a, b: le(b, a),
    "ne": lambda a, b: 1 - eq(a, b),
    "isnan": lambda x: 1 - eq(x, x),
    "_to_copy": lambda x, *options: _is_true(x),
    **dict.fromkeys(["logical_not", "bitwise_not"], lambda x: eq(x, 0)),
    **dict.fromkeys(["logical_and", "bitwise_and"], lambda a, b: _is_true(a) * _is_true(b)),
    **dict.fromkeys(["logical_or", "bitwise_or"], lambda a, b: 1 - eq(a, 0) * eq(b, 0)),
}
"""Pointwise operators with a result of dtype bool."""

POINTWISE: dict[str, Callable[..., Value]] = {
    **{
        name: functools.partial(apply, name)
        for name in ("detach", "sigmoid", "tanh", "exp", "log", "log1p", "sqrt", "erf")
    },
    "_to_copy": lambda x, *options: x,
    "copy": lambda blank, x, non_blocking: x,
    "add": _add,
    "sub": _sub,
    "rsub": lambda a, b, alpha: _sub(b, a, alpha),
    "mul": operator.mul,
    "div": _div,
    "neg": operator.neg,
    "reciprocal": lambda x: 1 / x,
    "rsqrt": lambda x: 1 / sqrt(x),
    "pow": _pow,
    "expm1": _expm1,
    "logaddexp": _logaddexp,
    "addcmul": lambda x, a, b, value: x + a * b * value,
    "addcdiv": lambda x, a, b, value: x + a / b * value,
    "lerp": lambda a, b, w: where(lt(w, 0.5), a + (b - a) * w, b - (b - a) * (1 - w)),
    "where": where,
    "masked_fill": lambda x, mask, value: where(mask, value, x),
    "nan_to_num": _nan_to_num,
    "maximum": maximum,
    "minimum": lambda a, b: -maximum(-a, -b),
    "clamp": _clamp,
    "clamp_min": _clamp,
    "clamp_max": lambda x, high: _clamp(x, None, high),
    "sign": _sign,
    "abs": lambda x: x * _sign(x),
    "relu": lambda x: where(le(x, 0), 0, x),
    "threshold": lambda x, threshold, value: where(le(x, threshold), value, x),
    "leaky_relu": _leaky_relu,
    "_prelu_kernel": _leaky_relu,
    "hardtanh": _hardtanh,
    "hardsigmoid": lambda x: _hardtanh(x, -3, 3) / 6 + 0.5,
    "hardswish": lambda x: x * (_hardtanh(x, -3, 3) / 6 + 0.5),
    "elu": _elu,
    "celu": lambda x, alpha: _elu(x, alpha, 1, 1 / alpha),
    "gelu": _gelu,
    "silu": lambda x: x * sigmoid(x),
    "mish": lambda x: x * tanh(_softplus(x)),
    "softplus": _softplus,
    "log_sigmoid_forward": lambda x: -_softplus(-x),
}
"""Pointwise operators with a floating-point result."""


def _count(x: Value, reduced: Shape) -> int:
    return x.size // math.prod(reduced)


def _mean(x: Value, reduced: Shape, *options: Any) -> Value:
    return total(x, reduced) / _count(x, reduced)


def _var(x: Value, reduced: Shape, correction: float | None = None, *options: Any) -> Value:
    centred = x - _mean(x, reduced)
    degrees = _count(x, reduced) - (1 if correction is None else correction)
    return total(centred * centred, reduced) / max(degrees, 0)


def _root(x: Value) -> Value:
    """A square root whose gradient at zero is zero, as that of a norm is."""
    return where(eq(x, 0), 0, sqrt(where(eq(x, 0), 1, x)))


def _norm(x: Value, reduced: Shape, order: float | None, *options: Any) -> Value:
    if order not in (None, 1, 2):
        raise UnfusableError(f"takes a norm of order {order} of its state")
    return total(x * _sign(x), reduced) if order == 1 else _root(total(x * x, reduced))


def _max(x: Value, reduced: Shape, positions: Value) -> Value:
    """Unlike `amax`, it gives all the gradient to the first of several greatest elements."""
    top = apply("detach", greatest(x, reduced))
    first = greatest(where(eq(x, top), -positions, -math.inf), reduced)
    return where(eq(top, top), total(where(eq(-positions, first), x, 0), reduced), top)


def _shifted(x: Value, reduced: Shape) -> Value:
    return x - apply("detach", greatest(x, reduced))


def _softmax(x: Value, reduced: Shape, *options: Any) -> Value:
    weights = exp(_shifted(x, reduced))
    return weights / total(weights, reduced)


def _log_softmax(x: Value, reduced: Shape, *options: Any) -> Value:
    return _shifted(x, reduced) - log(total(exp(_shifted(x, reduced)), reduced))


def _logsumexp(x: Value, reduced: Shape, *options: Any) -> Value:
    top = _nan_to_num(apply("detach", greatest(x, reduced)), 0, 0, 0)
    return top + log(total(exp(x - top), reduced))


def layer_norm(x: Value, reduced: Shape, eps: float) -> Value:
    return (x - _mean(x, reduced)) * (1 / sqrt(_var(x, reduced, 0) + eps))


ALONG_AXES: dict[str, Callable[..., Value | tuple[Value, Value]]] = {
    "sum": lambda x, reduced, *options: total(x, reduced),
    "mean": _mean,
    "var": _var,
    "std": lambda *arguments: _root(_var(*arguments)),
    "var_mean": lambda *arguments: (_var(*arguments), _mean(*arguments)),
    "std_mean": lambda *arguments: (_root(_var(*arguments)), _mean(*arguments)),
    "norm": _norm,
    "linalg_vector_norm": _norm,
    "amax": lambda x, reduced, *options: greatest(x, reduced),
    "amin": lambda x, reduced, *options: -greatest(-x, reduced),
    "max": _max,
    "min": lambda x, reduced, positions: -_max(-x, reduced, positions),
    "_softmax": _softmax,
    "_log_softmax": _log_softmax,
    "logsumexp": _logsumexp,
}
"""They take x, the shape that it has once the axes are reduced, and the other arguments."""
