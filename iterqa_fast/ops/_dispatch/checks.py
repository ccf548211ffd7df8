"""Argument checks, and the dtype in which an op computes."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from . import backends, compat

Integers = Tensor | Sequence[int] | np.ndarray


def check_positive(**values: Any) -> None:
    for name, value in values.items():
        if not isinstance(value, int | np.integer) or isinstance(value, bool) or value < 1:
            raise ValueError(f"{name} must be a positive integer; got {value!r}")


def check_probability(**values: Any) -> None:
    for name, value in values.items():
        is_number = isinstance(value, int | float | np.floating) and not isinstance(value, bool)
        if not is_number or not 0 <= value <= 1:
            raise ValueError(f"{name} must be a number from 0 to 1; got {value!r}")


def check_finite(**values: Any) -> None:
    for name, value in values.items():
        if not isinstance(value, int | float | np.number) or not -math.inf < value < math.inf:
            raise ValueError(f"{name} must be a finite number; got {value!r}")


def check_tensor(
    name: str, tensor: Any, shape: Sequence[int | str], like: Tensor | None = None
) -> None:
    """Check a floating-point tensor. A letter in `shape` stands for any size.

    It must share its device with `like` and, outside autocast, its dtype.
    """
    _check_shape(name, tensor, shape, like)
    if not tensor.is_floating_point():
        raise TypeError(f"{name} must have a floating-point dtype; got {tensor.dtype}")
    if like is None or tensor.dtype == like.dtype:
        return
    if compute_dtype(tensor) != compute_dtype(like):
        raise TypeError(
            f"{name} has dtype {tensor.dtype} but the input has {like.dtype}; "
            "convert one with .to(), or use torch.autocast"
        )


def check_state_pair(name: str, state: Any) -> None:
    if not isinstance(state, tuple | list):
        raise TypeError(f"{name} must be a pair of tensors (h0, c0); got {type(state).__name__}")
    if len(state) != 2 or not (isinstance(state[0], Tensor) and isinstance(state[1], Tensor)):
        kinds = ", ".join(type(part).__name__ for part in state)
        raise TypeError(f"{name} must be a pair of tensors (h0, c0); got ({kinds})")


def _check_shape(
    name: str, tensor: Any, shape: Sequence[int | str], like: Tensor | None = None
) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor; got {type(tensor).__name__}")
    if tensor.layout is not torch.strided:
        raise TypeError(f"{name} must be a dense tensor; got {tensor.layout}")
    sizes = tensor.shape
    misfits = [size for size, n in zip(sizes, shape) if type(n) is not str and size != n]
    if misfits or len(sizes) != len(shape):
        expected = ", ".join(map(str, shape))
        raise ValueError(f"{name} must have shape [{expected}]; got {list(sizes)}")
    if like is not None and tensor.device != like.device:
        raise ValueError(
            f"{name} is on device {tensor.device} but the input is on {like.device}; "
            "move one with .to()"
        )


def as_integers(name: str, values: Integers, count: int) -> Tensor:
    """An int64 tensor [count], on the device where the values are."""
    if isinstance(values, np.ndarray):
        values = values.copy()  # torch refuses negative strides
    if not isinstance(values, Tensor):
        try:
            values = torch.tensor(values, device="cpu")
        except (TypeError, ValueError, RuntimeError, OverflowError):
            raise TypeError(f"{name} must be {count} integers; got {values!r}") from None
    _check_shape(name, values, [count])
    if count and (values.is_floating_point() or values.is_complex() or values.dtype == torch.bool):
        raise TypeError(f"{name} must have an integer dtype; got {values.dtype}")
    return values.long()


def readable(tensor: Tensor) -> bool:
    """Whether looking at the values neither waits for a device nor spoils a recorded graph."""
    if not tensor.is_cpu or compat.is_making_a_graph():
        return False
    if compat.is_transformed():
        try:
            tensor.tolist()
        except RuntimeError:  # `vmap` and `functionalize` hide the values
            return False
    return type(tensor) is Tensor or type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__


def as_array(tensor: Tensor) -> np.ndarray:
    """The values of a `readable` tensor. Under a transform, `numpy()` refuses every tensor."""
    if not compat.is_transformed():
        return tensor.numpy()
    dtype = str(tensor.dtype).removeprefix("torch.")
    return np.array(tensor.tolist(), dtype).reshape(tensor.shape)


def counted_lengths(
    name: str, lengths: Integers, batch: int, steps: int, device: torch.device
) -> tuple[Tensor, int]:
    """int64 [batch] on `device`, and their sum if the host can read them, or else -1.

    Bad lengths on the host raise; kernels clamp the others.
    """
    lengths = as_integers(name, lengths, batch)
    if not readable(lengths):
        return moved(lengths, device), -1
    values = lengths.tolist()
    if values and not 0 <= min(values) <= max(values) <= steps:
        b = next(b for b, length in enumerate(values) if not 0 <= length <= steps)
        raise ValueError(
            f"{name} must lie between 0 and the padded length {steps}; "
            f"got {name}[{b}] = {values[b]}"
        )
    if device.type != "cpu":  # from a copy: the upload of pinned memory would read it later
        lengths = moved(lengths.clone(), device)
    return lengths, sum(values)


def moved(tensor: Tensor, device: torch.device) -> Tensor:
    """An upload does not wait; a download must."""
    return tensor.to(device, non_blocking=device.type == "cuda")


def as_mask(name: str, mask: Tensor | None, like: Tensor) -> Tensor | None:
    """A bool tensor over the first two dimensions of `like`."""
    if mask is None:
        return None
    _check_shape(name, mask, like.shape[:2], like)
    return mask.bool()


def compute_dtype(tensor: Tensor) -> torch.dtype:
    """The tensor's dtype, or the one to which autocast would take it."""
    device = tensor.device.type
    if device in ("cpu", "cuda") and torch.is_autocast_enabled(device):
        eligible = tensor.is_floating_point() and tensor.dtype != torch.float64
        return torch.get_autocast_dtype(device) if eligible else tensor.dtype
    return tensor.dtype


def cast(dtype: torch.dtype, *tensors: Tensor | None) -> list[Any]:
    return [t if t is None or t.dtype == dtype else t.to(dtype) for t in tensors]


def kernel_operands(
    backend: str,
    dtype: torch.dtype,
    activations: Sequence[Tensor | None],
    weights: Sequence[Tensor | None] = (),
) -> list[Any]:
    """Tensors in dtypes that the back end reads. Activations share one; a weight keeps its own."""
    readable = backends.DTYPES[backend]
    dtype = dtype if dtype in readable else torch.float32
    widened = [w if w is None or w.dtype in readable else w.float() for w in weights]
    return [*cast(dtype, *activations), *widened]


def foldable(x: Tensor) -> Tensor:
    """x [B, T, D] as a tensor whose rows are evenly spaced, so that neither pass has to copy it."""
    if torch.compiler.is_compiling():
        return x.contiguous()
    return x if x.is_contiguous() else x.flatten(0, 1).view(x.shape)
