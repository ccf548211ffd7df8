"""An op's way through the gate to its kernel, and the autograd wiring that all ops share.

Compilers and dispatch modes see the operators `iterqa_fast::<op>` and `iterqa_fast::<op>_backward`.
An eager call runs the same functions without the dispatcher, which costs more than a small kernel.
Either way a call's arguments are flat: the inputs, the spec's values with each layout's fields in
its place, the pass's own arguments, and the back end's name.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any, NamedTuple, get_args, get_type_hints

import torch
from torch import Tensor

from iterqa_kernels.contract import Call, Layout

from . import backends, compat, context, gate, probes
from .gate import TensorType
from .gradients import Tensors, by_reference

_library = torch.library.Library("iterqa_fast", "DEF")
_SCHEMA_TYPES = {int: "SymInt", float: "float", bool: "bool"}


class Signature(NamedTuple):
    """What every tensor of one call must be, in the order of the op's structures."""

    inputs: Sequence[TensorType]
    outputs: Sequence[TensorType]
    saved: Sequence[TensorType] = ()


@dataclass(eq=False)
class Op:
    """An op whose passes a back end computes.

    A matrix [R, D] of the contract may come as [..., D], which spares autograd two views.

    Attributes:
        call: its `Call[Spec, Inputs, Outputs, Saved]` in iterqa_kernels/contract.py.
        signature: `(backend, spec, inputs, save)` -> the call's `Signature`.
        admit_spec: `(spec, inputs)` raises unless a kernel may trust the spec.
        probe: a small problem, on which a back end is checked.
        reference: `(spec, inputs)` -> the outputs, in plain PyTorch. None without a gradient.
        is_own_backward: whether backward is the same op on the gradient, and so needs no input.
    """

    name: str
    call: Any
    signature: Callable[[str, Any, Any, bool], Signature]
    admit_spec: Callable[[Any, Any], None]
    probe: probes.Probe
    reference: Callable[[Any, Any], Tensors] | None = None
    backward_reads_outputs: bool = False
    is_own_backward: bool = False

    def __post_init__(self) -> None:
        probes.PROBES[self.name] = self.probe
        self._Spec, self._Inputs, self._Outputs, self._Saved = get_args(self.call)
        self._spec_types = tuple(get_type_hints(self._Spec).values())
        self._input_count = len(self._Inputs._fields)
        self._output_count = len(self._Outputs._fields)
        self._result_count = self._output_count + len(self._Saved._fields)

        shared = ", ".join(_declare(self._Inputs) + _declare(self._Spec))
        arguments = f"{shared}, bool save"
        self._operator = _define(self.name, arguments, self._result_count, self._forward)
        if self.reference is None:
            return
        if not self.is_own_backward:
            arguments = f"{shared}, Tensor?[] results, Tensor?[] d_outputs, bool[] needed"
            name, count = f"{self.name}_backward", self._input_count
            self._backward_operator = _define(name, arguments, count, self._backward)
        torch.library.register_autograd(
            self._operator, self._differentiate, setup_context=self._remember, lib=_library
        )
        # Compiled autograd takes a function as the backward pass, and no method.
        backward = compat.not_compiled_alone(lambda *args: self._differentiate(*args))
        methods = {"forward": self._forward_and_remember, "backward": staticmethod(backward)}
        name = "Fused" + self.name.title().replace("_", "")
        self._function: Any = type(name, (torch.autograd.Function,), methods)

    def __call__(self, backend: str, spec: Any, inputs: Tensors, *, save: bool = False) -> Any:
        """Returns the outputs, then the saved buffers, which exist in training or with `save`."""
        flat: list[Any] = [*inputs]
        for value in spec:
            flat += [*value] if isinstance(value, Layout) else [value]
        wanted = [x.requires_grad for x in inputs if x is not None]
        trains = torch.is_grad_enabled() and any(wanted)
        if compat.is_traced():
            # A program that was exported without gradients may yet be trained.
            save = save or trains or torch.compiler.is_exporting()
            results = self._operator(*flat, save, backend)
            return results if self._result_count > 1 else (results,)
        if trains:
            return self._function.apply(*flat, True, backend)
        return self._forward(*flat, save, backend)

    def _unflatten(self, values: Iterator[Any]) -> tuple[Any, Any]:
        """Takes the inputs and the spec from the flat values. Returns the spec and the inputs."""
        inputs = self._Inputs(*islice(values, self._input_count))
        spec, size = [], len(Layout._fields)
        for kind in self._spec_types:
            spec.append(Layout(*islice(values, size)) if kind is Layout else next(values))
        return self._Spec(*spec), inputs

    def _admit(self, backend: str, spec: Any, inputs: Any, types: Sequence[TensorType]) -> None:
        device, readable = inputs[0].device, backends.DTYPES[backend]
        if not backends.takes(backend, device):  # a recorded graph may be replayed anywhere
            raise RuntimeError(
                f"this graph holds {self.name} for the {backend!r} back end, which cannot take "
                f"tensors on {device}; trace it again on that device"
            )
        self.admit_spec(spec, inputs)
        gate.admit(inputs._fields, inputs, types, device)
        for name, x in zip(inputs._fields, inputs):
            # Only an op without a gradient takes integers, and never as its first input.
            if x is None or x.dtype in readable:
                continue
            if x.is_floating_point() or self.reference or x is inputs[0]:
                raise RuntimeError(f"{name} must be one of {readable}; got {x.dtype}")

    def _as_call(self, *flat: Any) -> Any:
        """A pass as its back end takes it: inputs, spec, outputs, saved, d_outputs, d_inputs."""
        values = iter(gate.as_rows(flat))
        parts = [*self._unflatten(values)]
        for kind in (self._Outputs, self._Saved, self._Outputs, self._Inputs):
            parts.append(kind(*islice(values, len(kind._fields))))
        return Call(*parts)

    @compat.not_compiled_alone
    def _forward(self, *arguments: Any, fake: bool = False) -> Tensors:
        *flat, save, backend = arguments
        spec, inputs = self._unflatten(iter(flat))
        types = self.signature(backend, spec, inputs, save)
        if fake:
            return _allocate(inputs[0], [*types.outputs, *types.saved])
        self._admit(backend, spec, inputs, types.inputs)
        results = _allocate(inputs[0], [*types.outputs, *types.saved])
        call = self._as_call(*flat, *results, *[None] * (self._output_count + self._input_count))
        backends.kernel(backend, self.name).forward(call)
        context.record(self.name, backend)
        return results

    @compat.not_compiled_alone
    def _backward(self, *arguments: Any, fake: bool = False) -> Tensors:
        *flat, results, d_outputs, needed, backend = arguments
        spec, inputs = self._unflatten(iter(flat))
        types = self.signature(backend, spec, inputs, True)
        wanted = [t if need else None for t, need in zip(types.inputs, needed)]
        d_inputs = _allocate(inputs[0], wanted)
        if fake:
            return d_inputs
        self._admit(backend, spec, inputs, types.inputs)
        names, count = self._Outputs._fields, self._output_count
        d_types = [None if d is None else t for t, d in zip(types.outputs, d_outputs)]
        gate.admit(
            [*names, *self._Saved._fields, *[f"the gradient of {name}" for name in names]],
            [*results, *d_outputs],
            [*self._kept([*types.outputs, *types.saved]), *d_types],
            inputs[0].device,
        )
        results = [*results[:count], *map(gate.as_allocated, results[count:])]
        call = self._as_call(*flat, *results, *d_outputs, *d_inputs)
        backends.kernel(backend, self.name).backward(call)
        return d_inputs

    def _kept(self, results: Sequence[Any]) -> list[Any]:
        """What backward takes from forward's outputs and saved buffers."""
        count = 0 if self.backward_reads_outputs else self._output_count
        return [*[None] * count, *results[count:]]

    @compat.not_compiled_alone
    def _forward_and_remember(self, ctx: Any, *arguments: Any) -> Tensors:
        results = self._forward(*arguments)
        self._remember(ctx, arguments, results)
        return results

    def _remember(self, ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        results, count = (output,) if isinstance(output, Tensor) else output, self._input_count
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*[x for x in results[self._output_count :] if x is not None])
        given = [None] * count if self.is_own_backward else inputs[:count]
        tensors, ctx.scalars, ctx.described = [*given], [None] * count, _describe(given)
        for value in inputs[count:]:
            tensor = value if isinstance(value, Tensor) else None
            ctx.scalars.append(value if tensor is None else None)
            # Numpy can write to the host's memory behind autograd's back, so a spec's tensors are
            # copied there. On a GPU a copy would cost a launch, and autograd sees every change.
            tensors.append(tensor.clone() if tensor is not None and tensor.is_cpu else tensor)
        ctx.save_for_backward(*tensors, *self._kept(results))

    @compat.not_compiled_alone
    def _differentiate(self, ctx: Any, *grads: Tensor | None) -> Tensors:
        tensors, count, traced = ctx.saved_tensors, self._input_count, compat.is_traced()
        if _describe(tensors[:count]) != ctx.described:
            raise RuntimeError(
                f"an input of {self.name} has another shape, dtype or device than it had. None may "
                "be converted, moved or replaced between a forward pass and its backward pass"
            )
        *flat, _, backend = [s if x is None else x for s, x in zip(ctx.scalars, tensors)]
        results, d_outputs = list(tensors[len(ctx.scalars) :]), list(grads[: self._output_count])
        needed = list(ctx.needs_input_grad[:count])
        is_readable = traced or not gate.obstacle(d_outputs)
        if is_readable and not (self.is_own_backward or torch.is_grad_enabled()):
            run = self._backward_operator if traced else self._backward
            d_inputs = run(*flat, results, d_outputs, needed, backend)
        elif self.is_own_backward and self.reference:
            run = partial(self, backend) if is_readable else self.reference
            spec = self._unflatten(iter(flat))[0]
            d_inputs = [None] if d_outputs[0] is None else run(spec, self._Inputs(*d_outputs))
        else:
            if not traced:
                gate.obstacle(tensors)  # raises if their memory has gone
            spec, inputs = self._unflatten(iter(flat))
            d_inputs = by_reference(partial(self._in_pytorch, spec), inputs, d_outputs, needed)
        return (*d_inputs, *[None] * (len(ctx.scalars) - count))

    def _in_pytorch(self, spec: Any, inputs: Tensors) -> Tensors:
        assert self.reference is not None
        return self.reference(spec, self._Inputs(*[x if x is None else x.float() for x in inputs]))


def _allocate(like: Tensor, types: Sequence[TensorType]) -> Tensors:
    return tuple([t if t is None else like.new_empty(t[0], dtype=t[1]) for t in types])


def _describe(tensors: Tensors) -> list[Any]:
    return [x if x is None else (x.shape, x.dtype, x.device) for x in tensors]


def _declare(structure: type, prefix: str = "") -> list[str]:
    """A structure's fields as the arguments of a schema."""
    arguments = []
    for name, kind in get_type_hints(structure).items():
        if kind is Layout:
            arguments += _declare(Layout, f"{name}_")
        else:
            arguments.append(f"{_SCHEMA_TYPES.get(kind, 'Tensor?')} {prefix}{name}")
    return arguments


def _define(name: str, arguments: str, count: int, run: Callable[..., Tensors]) -> Any:
    """An operator with `count` results. `run(..., fake=True)` only allocates them."""

    @compat.not_compiled_alone
    def implementation(*flat: Any, fake: bool = False) -> Any:
        results = run(*flat, fake=fake)
        return results if count > 1 else results[0]

    _library.define(f"{name}({arguments}, str backend) -> ({', '.join(['Tensor'] * count)})")
    _library.impl(name, implementation, "CompositeExplicitAutograd")
    fake = partial(implementation, fake=True)
    torch.library.register_fake(f"iterqa_fast::{name}", fake, lib=_library)
    return getattr(torch.ops.iterqa_fast, name).default
