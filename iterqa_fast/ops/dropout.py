"""Dropout.

torch's is one fused kernel on a GPU, and serves there. On a CPU it draws its mask on one thread
and stores it as floats, so there a kernel hashes the mask in both passes instead. The mask depends
on the random state and the shape alone, so a pass that is run again draws it again.

Where rows share a mask, torch has no one kernel for it, so on a GPU a Triton kernel hashes it too.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from iterqa_kernels.contract import DropoutCall, DropoutInputs, DropoutSpec

from ..reference import dropout as reference
from ._dispatch import backends, compat, context, gate, probes
from ._dispatch.checks import check_probability
from ._dispatch.op import Op, Signature


def _signature(backend: str, spec: DropoutSpec, inputs: DropoutInputs, save: bool) -> Signature:
    types = [((*inputs.x.shape,), inputs.x.dtype)]
    return Signature(types, types)


def _admit(spec: DropoutSpec, inputs: DropoutInputs) -> None:
    owners = None if spec.owners is None else ((inputs.x.shape[:-1].numel(),), torch.int64)
    gate.admit(spec._fields[1:], spec[1:], [((1,), torch.int64), owners], inputs.x.device)


def _reference(spec: DropoutSpec, inputs: DropoutInputs) -> list[Tensor]:
    return [reference.dropout(inputs.x, *spec)]


def _probe(batch: probes.Batch) -> probes.Problem:
    def function(x: Tensor) -> list[Tensor]:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            return [dropout(x, 0.2)]

    return probes.Problem(function, batch.random(0.5, (*batch.sizes[:2], probes.INPUTS)))


def _shared_probe(batch: probes.Batch) -> probes.Problem:
    size, m, _ = batch.sizes
    rows = torch.arange(size * m, device=batch.p_lengths.device)
    spec = DropoutSpec(0.2, rows.new_full([1], 2**61 + 1), rows // m)

    def function(x: Tensor) -> Any:
        backend = backends.choose("shared_dropout", x.device, x.dtype)
        run = _reference if backend == "reference" else partial(_shared_op, backend)
        return run(spec, DropoutInputs(x))

    return probes.Problem(function, batch.random(0.5, (size * m, probes.WIDTH)))


_op, _shared_op = (
    Op(name, DropoutCall, _signature, _admit, probe, _reference, is_own_backward=True)
    for name, probe in (("dropout", _probe), ("shared_dropout", _shared_probe))
)


def _backend(x: Any, rate: Any) -> str:
    """One of "cpu", "reference", and "stock": torch's, which serves or refuses all that is odd."""
    if compat.is_exported() or context.state.records_a_cell:
        return "stock"
    is_plain = type(x) in (Tensor, torch.nn.Parameter)  # torch's result keeps any other class
    if not (is_plain and x.is_cpu and x.layout is torch.strided and not x.is_nested):
        return "stock"
    if not (x.is_floating_point() and x.dim() and isinstance(rate, float) and 0 < rate < 1):
        return "stock"
    if compat.is_transformed() and x.dtype != torch.float64:
        return "reference"  # which draws the kernel's masks
    return backends.choose("dropout", x.device, x.dtype, tensors=[x])


def _seed(device: torch.device) -> Tensor:
    """From torch's generator, which `manual_seed`, checkpointing and CUDA graphs control."""
    return torch.randint(2**62, (1,), device=device)


def _hashed(backend: str, x: Tensor, rate: float, owners: Tensor | None = None) -> Tensor:
    spec = DropoutSpec(rate, _seed(x.device), owners)
    if backend == "reference":
        context.record("dropout", backend)
        return reference.dropout(x, *spec)
    (y,) = _op(backend, spec, [torch.atleast_2d(x).float()])
    if x.dim() > 1 and x.is_contiguous():
        return y.to(x.dtype)
    return torch.empty_like(x).copy_(y.view(x.shape))  # with the strides that torch gives


def drop(x: Any, rate: Any, inplace: bool = False) -> Tensor:
    """`F.dropout` in training."""
    backend = _backend(x, rate)
    if backend == "stock":
        context.record("dropout", backend)
        return functional.dropout(x, rate, True, inplace)
    y = _hashed(backend, x, rate)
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
    """x [..., D] with dropout. Given each row's owner, [R] below `batch`, its rows share a mask."""
    if not rate:
        return x
    if (backend := _backend(x, rate)) != "stock":
        return _hashed(backend, x, rate, owners)
    if owners is None:
        return functional.dropout(x, rate)
    backend = backends.choose("shared_dropout", x.device, x.dtype, tensors=[x])
    if backend == "reference" or rate == 1:
        masks = functional.dropout(x.new_ones(batch, x.shape[1]), rate)
        return x * masks.index_select(0, owners)
    y: Tensor = _shared_op(backend, DropoutSpec(float(rate), _seed(x.device), owners), [x])[0]
    return y
