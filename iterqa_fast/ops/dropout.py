"""Dropout.

torch's is one fused kernel on a GPU, and serves there. On a CPU it draws its mask on one thread
and stores it as floats, so there a kernel hashes the mask in both passes instead.

This op has its own wiring, since `FusedOp` would keep the input, which backward does not need
and which a model may go on to change in place. A traced graph holds torch's dropout.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from iterqa_kernels.contract import DropoutCall

from ..reference import dropout as reference
from ._dispatch import backends, compat, gate
from ._dispatch.checks import check_probability


class _Mask(NamedTuple):
    rate: float
    seed: Tensor
    owners: Tensor | None
    order: list[int]  # the dimensions, outermost in memory first: the last holds the columns


def _new_mask(x: Tensor, rate: float, owners: Tensor | None = None) -> _Mask:
    """The seed comes from torch's generator, which `manual_seed` and checkpointing control."""
    order = list(range(x.dim()))
    if not x.is_contiguous():
        sizes, strides = x.shape, torch.empty_like(x, device="meta").stride()  # as torch's result
        order.sort(key=lambda dim: (sizes[dim] > 1, -strides[dim]))
    return _Mask(float(rate), x.new_empty(1, dtype=torch.int64).random_(), owners, order)


def _as_rows(x: Tensor, order: list[int]) -> Tensor:
    return x.permute(order).reshape(-1, x.shape[order[-1]])


def _by_reference(x: Tensor, mask: _Mask) -> Tensor:
    order = mask.order
    rows = reference.dropout(_as_rows(x, order), mask.rate, mask.seed, mask.owners)
    places = [order.index(dim) for dim in range(len(order))]
    return rows.reshape([x.shape[dim] for dim in order]).permute(places)


class _HashedDropout(torch.autograd.Function):
    @staticmethod
    @compat.not_compiled_alone
    def forward(ctx: Any, x: Tensor, mask: _Mask) -> Tensor:
        ctx.mask = mask
        y = torch.empty_permuted(x.shape, mask.order, dtype=torch.float32, device="cpu")
        out = _as_rows(y, mask.order)
        rows, owners = _as_rows(x, mask.order).float(), mask.owners
        owned = None if owners is None else (out.shape[:1], torch.int64)
        gate.admit(("x", "owners"), (rows, owners), ((out.shape, y.dtype), owned), y.device)
        owners = None if owners is None else gate.as_rows(owners)
        call = DropoutCall(mask.rate, mask.seed, owners, gate.as_rows(rows), out)
        backends.kernel("cpu", "dropout").forward(call)
        return y.to(x.dtype)

    @staticmethod
    @compat.not_compiled_alone
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None]:
        """The same op, so that it can be differentiated again."""
        if compat.is_traced() or compat.blind_transform() or gate.obstacle(grads):
            return _by_reference(grads[0], ctx.mask), None
        return _HashedDropout.apply(grads[0], ctx.mask), None


def _backend(x: Tensor, rate: float) -> str:
    """One of "cpu", "reference", and "stock", which is torch's dropout."""
    if compat.is_making_a_graph() or compat.blind_transform():
        return "stock"
    is_plain = type(x) in (Tensor, torch.nn.Parameter)  # torch's result keeps any other class
    if not (is_plain and x.is_cpu and x.is_floating_point() and 0 < rate < 1):
        return "stock"
    if x.is_nested or gate.obstacle([x]) or not (x.dim() and x.numel()):
        return "stock"
    return backends.choose("dropout", x.device, x.dtype)


def drop(x: Any, rate: Any, inplace: bool = False) -> Tensor:
    """`F.dropout` in training. Whatever the kernel cannot take is for torch to serve or refuse.

    So is a checkpointed call. Its two passes need one mask, and a compiler or a dispatch mode may
    be at work in only one of them.
    """
    backend = _backend(x, rate) if isinstance(rate, float) else "stock"
    if backend != "stock" and (compat.in_dispatch_mode() or compat.may_be_recomputed()):
        backend = "stock"
    backends.record("dropout", backend)
    if backend == "stock":
        return functional.dropout(x, rate, True, inplace)
    y = (_by_reference if backend == "reference" else _HashedDropout.apply)(x, _new_mask(x, rate))
    return x.copy_(y) if inplace else y


def dropout(x: Tensor, p: float, training: bool = True) -> Tensor:
    """Zero each element of x with probability p, and divide the others by 1 - p.

    x has any shape and strides. Outside training it is returned as it is. `torch.manual_seed`
    reproduces the masks, which on a CPU are not those of `torch.nn.functional.dropout`.
    """
    if not isinstance(x, Tensor):
        raise TypeError(f"x must be a tensor; got {type(x).__name__}")
    check_probability(p=p)
    if not (training and p):
        return x
    if not x.is_floating_point():
        raise TypeError(f"x must have a floating-point dtype; got {x.dtype}")
    return drop(x, float(p))


def dropout_rows(x: Tensor, rate: float, owners: Tensor | None = None, batch: int = 0) -> Tensor:
    """x [R, D] with dropout. Given each row's owner, [R] below `batch`, its rows share a mask.

    Stored runs resume with the masks that they began with: the kernel's for float32 under "auto",
    and otherwise torch's.
    """
    if not rate:
        return x
    if x.dtype == torch.float32 and _backend(x, rate) == "cpu" and backends.is_auto():
        return _HashedDropout.apply(x, _new_mask(x, rate, owners)._replace(order=[0, 1]))
    if owners is None:
        return functional.dropout(x, rate)
    masks = functional.dropout(x.new_ones(batch, x.shape[1]), rate)
    return x * masks.index_select(0, owners)
