"""Each row beside the context that it attended to, and their product.

In plain PyTorch the two passes take seven launches, which move twice the memory.
"""

import torch
from torch import Tensor

from iterqa_kernels.contract import InteractionCall, InteractionInputs, Nothing

from ._dispatch import backends, probes
from ._dispatch.checks import compute_dtype, kernel_operands
from ._dispatch.op import Op, Signature


def _signature(backend: str, spec: Nothing, inputs: InteractionInputs, save: bool) -> Signature:
    (rows, width), dtype = inputs.x.shape, inputs.x.dtype
    split = rows if inputs.lower is None else inputs.upper.shape[0]
    lower = None if inputs.lower is None else ((rows - split, width), dtype)
    given = [((rows, width), dtype), ((split, width), dtype), lower]
    return Signature(given, [((rows, 3 * width), dtype)])


def _plain(spec: Nothing, inputs: InteractionInputs) -> list[Tensor]:
    x, upper, lower = inputs
    context = upper if lower is None else torch.cat([upper, lower])
    return [torch.cat([x, context, x * context], 1)]


def _probe(batch: probes.Batch) -> probes.Problem:
    size, m, n = batch.sizes
    shapes = [(size * steps, probes.WIDTH) for steps in (m + n, m, n)]
    return probes.Problem(lambda *inputs: [interaction(*inputs)], batch.random(0.5, *shapes))


_op = Op("interaction", InteractionCall, _signature, lambda spec, inputs: None, _probe, _plain)


def interaction(x: Tensor, upper: Tensor, lower: Tensor | None = None) -> Tensor:
    """x [R, D] -> [x; c; x ∘ c], [R, 3D]. The context c [R, D] is `upper` above `lower`."""
    inputs, dtype = InteractionInputs(x, upper, lower), compute_dtype(x)
    backend = backends.choose("interaction", x.device, dtype, tensors=inputs)
    if backend == "reference":
        return _plain(Nothing(), inputs)[0]
    y: Tensor = _op(backend, Nothing(), kernel_operands(backend, dtype, inputs))[0]
    return y
