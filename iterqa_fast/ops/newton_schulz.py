"""Muon's Newton-Schulz iteration, over all of a model's matrices at once.

In plain PyTorch each shape is a batch of its own, which on a GPU takes some twenty-five launches.
The kernel takes all the small matrices in fifteen, whatever their shapes.
"""

from collections import defaultdict
from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor

from iterqa_kernels import contract
from iterqa_kernels.contract import NewtonSchulzCall, NewtonSchulzMatrices, NewtonSchulzSpec

from ._dispatch import backends, gate, probes
from ._dispatch.op import Op, Signature


def _signature(
    backend: str, spec: NewtonSchulzSpec, inputs: NewtonSchulzMatrices, save: bool
) -> Signature:
    types = [((spec.elements,), inputs.matrices.dtype)]
    return Signature(types, types)


def _admit(spec: NewtonSchulzSpec, inputs: NewtonSchulzMatrices) -> None:
    types = [((len(spec.shapes), 3), torch.int64)]
    gate.admit(["shapes"], [spec.shapes], types, inputs.matrices.device)


def _probe(batch: probes.Batch) -> probes.Problem:
    def function(*matrices: Tensor) -> list[Tensor]:
        return NewtonSchulz(matrices)([x.detach() for x in matrices])

    shapes = (probes.INPUTS, probes.HIDDEN), (probes.HIDDEN, probes.WIDTH)
    return probes.Problem(function, batch.random(0.5, *shapes))


_op = Op("newton_schulz", NewtonSchulzCall, _signature, _admit, _probe)


def _plain(x: Tensor) -> Tensor:
    """Matrices of one shape, [K, height, width]."""
    x = x / torch.linalg.matrix_norm(x, keepdim=True).clamp(min=contract.LEAST_NORM)
    (a, b, c), is_wide = contract.QUINTIC, x.shape[1] <= x.shape[2]
    first_term = a * torch.eye(min(x.shape[1:]), dtype=x.dtype, device=x.device)
    for _ in range(contract.QUINTIC_ROUNDS):
        gram = x @ x.mT if is_wide else x.mT @ x
        factor = first_term.add(gram, alpha=b).baddbmm_(gram, gram, alpha=c)
        x = factor @ x if is_wide else x @ factor
    return x


def _is_small(shape: torch.Size) -> bool:
    return 0 < min(shape) <= contract.SHORT_SIDE_LIMIT and max(shape) <= contract.LONG_SIDE_LIMIT


def _spec(matrices: Sequence[Tensor]) -> NewtonSchulzSpec:
    *starts, elements = accumulate([x.numel() for x in matrices], initial=0)
    shapes = [[start, *x.shape] for start, x in zip(starts, matrices)]
    long, short = (max(side(x.shape) for x in matrices) for side in (max, min))
    return NewtonSchulzSpec(torch.tensor(shapes, device=matrices[0].device), elements, long, short)


class NewtonSchulz:
    """Maps matrices to new ones with the same singular vectors, and singular values near 1.

    It is made for matrices `like` these, whose shapes it uploads once: a CUDA graph cannot.
    """

    def __init__(self, like: Sequence[Tensor]) -> None:
        self._shapes = [x.shape for x in like]
        self._small = [k for k, shape in enumerate(self._shapes) if _is_small(shape)]
        self._spec = _spec([like[k] for k in self._small]) if self._small else None

    def __call__(self, matrices: Sequence[Tensor]) -> list[Tensor]:
        results = self._by_kernel([matrices[k] for k in self._small])
        alike = defaultdict(list)
        for k, shape in enumerate(self._shapes):
            if k not in results:
                alike[shape].append(k)
        for group in alike.values():
            results.update(zip(group, _plain(torch.stack([matrices[k] for k in group]))))
        return [results[k] for k in range(len(matrices))]

    def _by_kernel(self, small: list[Tensor]) -> dict[int, Tensor]:
        """The small matrices' results by their index, or none if no kernel serves."""
        if self._spec is None:
            return {}
        backend = backends.choose("newton_schulz", small[0].device, small[0].dtype, tensors=small)
        if backend == "reference":
            return {}
        (joined,) = _op(backend, self._spec, [torch.cat([x.flatten() for x in small])])
        parts = joined.split([x.numel() for x in small])
        return {k: part.view(self._shapes[k]) for k, part in zip(self._small, parts)}
