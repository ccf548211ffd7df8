"""What the wiring needs to know of an op's two passes."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from operator import itemgetter
from typing import Any, NamedTuple, get_type_hints

import torch
from torch import Tensor

from iterqa_kernels.contract import Layout

from . import gate
from .gate import Form

Tensors = Sequence[Tensor | None]


class Parts(NamedTuple):
    """The op's structures in iterqa_kernels/contract.py."""

    spec: Any
    inputs: Any
    outputs: Any
    saved: Any


class Forms(NamedTuple):
    """What every buffer of one call must be, in the order of the op's structures."""

    inputs: Sequence[Form]
    outputs: Sequence[Form]
    saved: Sequence[Form]


@dataclass
class Passes:
    """An op, as the wiring knows it.

    A matrix [R, D] of the contract may come as [B, T, D], which spares autograd two views.

    Attributes:
        forms: `(backend, spec, inputs, save)` -> the call's `Forms`.
        admit_spec: `(spec, inputs)` -> the spec, once its tensors have passed the gate.
        reference: `(spec, inputs)` -> the outputs, in plain PyTorch. None without a gradient.
        sizes: `(spec, inputs)` -> what a back end's `refusal` takes. For `FusedOp.shortcut`.
    """

    name: str
    parts: Parts
    forms: Callable[[str, Any, Any, bool], Forms]
    admit_spec: Callable[[Any, Any], Any]
    reference: Callable[[Any, Any], Tensors] | None
    backward_reads_outputs: bool = False
    sizes: Callable[[Any, Any], tuple[int, ...]] = lambda spec, inputs: ()

    def __post_init__(self) -> None:
        spec, inputs, outputs, saved = self.parts
        self.input_count, self.output_count = len(inputs._fields), len(outputs._fields)
        self.no_gradients = [None] * (self.output_count + self.input_count)
        self._no_outputs = [None] * self.output_count

        # A flat spec has each layout's fields in its place. Its tensors are the call's constants.
        self._is_layout = [kind is Layout for kind in get_type_hints(spec).values()]
        self.spec_fields = _flat_fields(spec)
        is_scalar = [kind in (int, float, bool) for kind in self.spec_fields.values()]
        scalars = [k for k, scalar in enumerate(is_scalar) if scalar]
        constants = [k for k, scalar in enumerate(is_scalar) if not scalar]
        self.scalars_of, self.constants_of = _picker(scalars), _picker(constants)
        self._merge = _picker([(scalars + constants).index(k) for k in range(len(is_scalar))])

        self.names = (*inputs._fields, *outputs._fields, *saved._fields)
        self.names += tuple(f"the gradient of {name}" for name in outputs._fields)

    def flattened(self, spec: Any) -> list[Any]:
        flat: list[Any] = []
        for value, is_layout in zip(spec, self._is_layout):
            flat.extend(value if is_layout else [value])
        return flat

    def unflattened(self, flat: Sequence[Any]) -> Any:
        values, first, size = [], 0, len(Layout._fields)
        for is_layout in self._is_layout:
            values.append(Layout(*flat[first : first + size]) if is_layout else flat[first])
            first += size if is_layout else 1
        return self.parts.spec(*values)

    def split(self, spec: Any) -> tuple[Sequence[Any], Tensors]:
        """A spec's scalars and its constants."""
        flat = self.flattened(spec)
        return self.scalars_of(flat), self.constants_of(flat)

    def joined(self, scalars: Sequence[Any], constants: Tensors) -> Any:
        return self.unflattened(self._merge((*scalars, *constants)))

    def check_dtypes(self, readable: Collection[torch.dtype], forms: Forms) -> None:
        """Only an op without a gradient takes integers, and never as its first input."""
        for k, (name, form) in enumerate(zip(self.parts.inputs._fields, forms.inputs)):
            if form is None or form[1] in readable:
                continue
            if self.reference or k == 0 or form[1].is_floating_point:
                raise RuntimeError(gate.mismatch(name, f"one of {readable}", form[1]))

    def kept(self, outputs: Tensors, saved: Tensors) -> Tensors:
        """What backward takes from forward, besides the inputs."""
        return (*(outputs if self.backward_reads_outputs else self._no_outputs), *saved)

    def backward_by_reference(
        self, spec: Any, inputs: Tensors, d_outputs: Tensors, needed: Sequence[bool]
    ) -> Tensors:
        """The inputs' gradients in plain PyTorch, which can differentiate or batch them."""
        assert self.reference is not None
        assert inputs[0] is not None
        again, device = torch.is_grad_enabled(), inputs[0].device.type
        with torch.enable_grad(), torch.autocast(device, enabled=False):
            # Aliases, or an input that derives from another would get that one's share too.
            aliases: list[Any] = [x if x is None else x.view_as(x) for x in inputs]
            exact = [x if x is None else x.float() for x in aliases]
            outputs = self.reference(spec, self.parts.inputs(*exact))
        pairs = [(y, d) for y, d in zip(outputs, d_outputs) if d is not None and y is not None]
        pairs = [(y, d.to(y.dtype)) for y, d in pairs if y.requires_grad]
        if not pairs:
            return [None] * len(inputs)
        wanted = [x for x, need in zip(aliases, needed) if need]
        ys, seeds = zip(*pairs)
        found = iter(torch.autograd.grad(ys, wanted, seeds, create_graph=again, allow_unused=True))
        return [next(found) if need else None for need in needed]


def _flat_fields(fields: type, prefix: str = "") -> dict[str, Any]:
    """Each name with its type."""
    flat: dict[str, Any] = {}
    for name, kind in get_type_hints(fields).items():
        flat |= _flat_fields(kind, f"{name}_") if kind is Layout else {prefix + name: kind}
    return flat


def _picker(places: list[int]) -> Callable[[Sequence[Any]], tuple[Any, ...]]:
    if len(places) > 1:
        return itemgetter(*places)
    return lambda values: tuple(values[k] for k in places)
