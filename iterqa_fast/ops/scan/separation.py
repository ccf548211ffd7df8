"""Which operators keep sequences apart. One that is not known to do so is never fused.

The test is that slice i of the result, along the first axis, depends on slice i of some arguments
and on the whole of the others. Then it holds for any number of slices.
"""

from collections.abc import Sequence
from typing import Any

DRAWS = {
    "bernoulli",
    "uniform",
    "normal",
    "exponential",
    "rand",
    "randn",
    "rand_like",
    "randn_like",
}
"""Random operators whose elements are independent."""

SLICES = {"slice", "select", "unbind"} | {
    f"{prefix}split{suffix}" for prefix in ("", "unsafe_") for suffix in ("", "_with_sizes")
}
JOINS = {"cat", "stack"}
REPEATS = {"expand", "repeat"}
REARRANGEMENTS = {
    *("view", "_unsafe_view", "reshape", "_reshape_alias", "squeeze", "unsqueeze", "alias"),
    *("clone", "permute", "transpose", "t", *SLICES, *JOINS, *REPEATS),
}
"""Where they keep the number of elements, they at most permute the axes."""

# Beside those that torch tags as pointwise.
_POINTWISE = DRAWS | {
    *("_to_copy", "copy", "fill", "zero", "detach", "masked_fill", "floor_divide"),
    *("lt", "le", "gt", "ge", "eq", "ne", "threshold", "hardtanh", "hardsigmoid", "hardswish"),
    *("leaky_relu", "elu", "celu", "gelu", "silu", "mish", "log_sigmoid_forward", "_prelu_kernel"),
}
_ALONG_AXES = {
    *(*SLICES, *JOINS, "transpose", "flip", "roll", "glu", "cumsum", "cumprod"),
    *("_softmax", "_log_softmax", "logsumexp", "linalg_vector_norm", "norm"),
    *("sum", "mean", "var", "std", "var_mean", "std_mean", "prod", "any", "all"),
    *("amax", "amin", "max", "min", "argmax", "argmin"),
}
_BY_ROWS = {  # operator -> the arguments that it takes a slice at a time
    "mm": ["self"],
    "mv": ["self"],
    "addmm": ["mat1"],
    "bmm": ["self", "mat2"],
    "baddbmm": ["batch1", "batch2"],
    "convolution": ["input"],
}


def axes(name: str, arguments: dict[str, Any], rank: int) -> list[int]:
    """Those along which an operator works on an argument of that rank. None stands for all."""
    named = [arguments[key] for key in ("dim", "dims", "dim0", "dim1") if key in arguments]
    listed = [n for x in named if x is not None for n in ([x] if isinstance(x, int) else x)]
    return [n % max(rank + (name == "stack"), 1) for n in listed] or list(range(rank))


def order_of_axes(name: str, arguments: dict[str, Any], rank: int) -> list[int]:
    """Where one of the rearrangements takes its result's axes from."""
    if name == "permute":
        return axes(name, arguments, rank)
    if name == "t":
        return list(range(rank))[::-1]
    if name == "transpose" and rank:
        a, b = axes(name, arguments, rank)
        return [{a: b, b: a}.get(axis, axis) for axis in range(rank)]
    return list(range(rank))


def sliced_arguments(
    name: str, is_pointwise: bool, arguments: dict[str, Any], shape: Sequence[int]
) -> list[str] | None:
    """The arguments whose slices make those of a result of that shape; None if there are none."""

    def is_aligned(key: str) -> bool:
        own: Sequence[int] = getattr(arguments[key], "shape", ())
        return len(own) == len(shape) and own[0] == shape[0]

    if is_pointwise or name in _POINTWISE:
        return [*filter(is_aligned, arguments)]
    if name in _BY_ROWS:
        return _BY_ROWS[name] + ["self"] * (name in ("addmm", "baddbmm") and is_aligned("self"))
    if name in REPEATS:
        return ["self"] if is_aligned("self") else None
    if name == "permute":
        return ["self"] if axes(name, arguments, len(shape))[0] == 0 else None
    if name == "embedding":
        return None if arguments["scale_grad_by_freq"] else ["indices"]
    if name == "native_layer_norm":
        return ["input"] if len(arguments["normalized_shape"]) < len(shape) else None
    if name in _ALONG_AXES:
        key = "tensors" if name in JOINS else "self"
        rank = len((arguments[key][0] if name in JOINS else arguments[key]).shape)
        return None if 0 in axes(name, arguments, rank) else [key]
    return None
