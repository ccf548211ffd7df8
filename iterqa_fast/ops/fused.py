"""The autograd wiring that all ops share.

Eager calls go through an `autograd.Function`, which costs a third of a dispatched operator.
Under `torch.compile`, and for fake tensors, the same steps run as the operators
`iterqa_fast::<op>` and `iterqa_fast::<op>_backward`.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, Generic, get_type_hints

import torch
from torch import Tensor

from iterqa_kernels.calls import Call, Inputs, Layout, Outputs, Saved, Spec

from . import backends
from .checks import is_symbolic

_library = torch.library.Library("iterqa_fast", "DEF")
_SCHEMA_TYPES = {int: "SymInt", float: "float", bool: "bool"}
_NOT_TENSORS = {type(None), str, *_SCHEMA_TYPES}  # a quicker test than `isinstance` with Tensor
_LAYOUT_SIZE = len(Layout._fields)

Tensors = Sequence[Tensor | None]


def _dense(tensor: Any) -> Any:
    """A tensor as kernels take it: its last dimension dense, its rows anywhere."""
    if type(tensor) in _NOT_TENSORS or not isinstance(tensor, Tensor) or tensor.stride()[-1] == 1:
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


def _declare(fields: type, prefix: str = "") -> Iterator[str]:
    for name, kind in get_type_hints(fields).items():
        if kind is Layout:
            yield from _declare(Layout, f"{name}_")
        else:
            yield f"{_SCHEMA_TYPES.get(kind, 'Tensor?')} {prefix}{name}"


def _flatten(spec: Any) -> list[Any]:
    flat: list[Any] = []
    for value in spec:
        flat.extend(value if isinstance(value, Layout) else [value])
    return flat


def _blank(fields: Any) -> Any:
    return fields._make([None] * len(fields._fields))


class FusedOp(Generic[Spec, Inputs, Outputs, Saved]):
    """An op whose passes a back end computes.

    `allocate(spec, inputs, save)` returns the empty outputs and saved buffers. Autograd and the
    operators see flat arguments: the inputs, the spec's values, `save`, and the back end's name.
    """

    def __init__(
        self,
        name: str,
        parts: tuple[type[Spec], type[Inputs], type[Outputs], type[Saved]],
        allocate: Callable[[Spec, Inputs, bool], tuple[Outputs, Saved]],
        *,
        differentiable: bool = True,
        backward_reads_outputs: bool = False,
    ) -> None:
        self.name = name
        self._allocate = allocate
        self._backward_reads_outputs = backward_reads_outputs
        kinds: Any = parts
        self._spec, self._inputs, self._outputs, self._saved = kinds
        self._is_layout = [kind is Layout for kind in get_type_hints(self._spec).values()]
        self._no_inputs, self._no_outputs = _blank(self._inputs), _blank(self._outputs)
        self._input_count, self._output_count = len(self._no_inputs), len(self._no_outputs)
        self._result_count = self._output_count + len(self._saved._fields)

        arguments = ", ".join([*_declare(self._inputs), *_declare(self._spec)])
        self.operator = self._define(
            name, f"{arguments}, bool save", self._result_count, self._forward
        )
        if differentiable:
            rest = "Tensor?[] results, Tensor?[] d_outputs, bool[] needed"
            self._backward_operator = self._define(
                f"{name}_backward", f"{arguments}, {rest}", self._input_count, self._backward
            )
            torch.library.register_autograd(
                self.operator,
                lambda ctx, *grads: self._differentiate(ctx, grads, self._backward_operator),
                setup_context=self._remember,
                lib=_library,
            )
            self._function = self._make_function()

    def __call__(
        self, backend: str, spec: Spec, inputs: Inputs, *, save: bool = False
    ) -> tuple[Outputs, Saved]:
        """Run the op. The saved buffers exist when a gradient may be needed, or with `save`."""
        tensors: Any = inputs
        trains = torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors)
        flat = (*tensors, *_flatten(spec), save or trains, backend)
        if torch.compiler.is_compiling() or is_symbolic(tensors[0]):
            results = self.operator(*flat)
            results = results if self._result_count > 1 else (results,)
        elif trains:
            results = self._function.apply(*flat)
        else:
            results = self._forward(*flat)
        count = self._output_count
        return self._outputs(*results[:count]), self._saved(*results[count:])

    def _define(self, name: str, arguments: str, count: int, run: Callable[..., Tensors]) -> Any:
        def returned(results: Tensors) -> Any:
            return results if count > 1 else results[0]

        _library.define(f"{name}({arguments}, str backend) -> ({', '.join(['Tensor'] * count)})")
        _library.impl(name, lambda *flat: returned(run(*flat)), "CompositeExplicitAutograd")
        torch.library.register_fake(
            f"iterqa_fast::{name}", lambda *flat: returned(run(*flat[:-1], None)), lib=_library
        )
        return getattr(torch.ops.iterqa_fast, name).default

    def _make_function(self) -> Any:
        def forward(ctx: Any, *flat: Any) -> Tensors:
            results = self._forward(*flat)
            self._remember(ctx, flat, results)
            return results

        def backward(ctx: Any, *grads: Tensor | None) -> Tensors:
            return self._differentiate(ctx, grads, self._backward)

        methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
        name = "Fused" + self.name.title().replace("_", "")
        return type(name, (torch.autograd.Function,), methods)

    def _unflatten(self, arguments: Sequence[Any]) -> tuple[Any, Any]:
        values = [*map(_dense, arguments)]
        spec, at = [], self._input_count
        for is_layout in self._is_layout:
            spec.append(Layout(*values[at : at + _LAYOUT_SIZE]) if is_layout else values[at])
            at += _LAYOUT_SIZE if is_layout else 1
        return self._spec(*spec), self._inputs(*values[: self._input_count])

    def _forward(self, *flat: Any) -> Tensors:
        """The outputs, then the saved buffers. Without a back end they are only allocated."""
        *arguments, save, backend = flat
        spec, inputs = self._unflatten(arguments)
        results: Any = self._allocate(spec, inputs, save)
        outputs, saved = results
        if backend:
            call = Call(spec, inputs, outputs, saved, self._no_outputs, self._no_inputs)
            backends.kernel(backend, self.name).forward(call)
            backends.record(self.name, backend)
        return (*outputs, *saved)

    def _backward(self, *flat: Any) -> Tensors:
        *arguments, results, d_outputs, needed, backend = flat
        spec, inputs = self._unflatten(arguments)
        d_inputs = self._inputs._make(
            [x.new_empty(x.shape) if need else None for x, need in zip(inputs, needed)]
        )
        if backend:
            results = [_dense(result) for result in results]
            outputs = self._outputs._make(results[: self._output_count])
            saved = self._saved._make(results[self._output_count :])
            d_outputs = self._outputs._make(map(_dense, d_outputs))
            call = Call(spec, inputs, outputs, saved, d_outputs, d_inputs)
            backends.kernel(backend, self.name).backward(call)
        return tuple(d_inputs)

    def _remember(self, ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        results = (output,) if isinstance(output, Tensor) else output
        outputs, saved = results[: self._output_count], results[self._output_count :]
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*[t for t in saved if t is not None])
        tensors = [
            value if type(value) not in _NOT_TENSORS and isinstance(value, Tensor) else None
            for value in inputs
        ]
        ctx.constants = [value if t is None else None for value, t in zip(inputs, tensors)]
        ctx.save_for_backward(
            *tensors,
            *(outputs if self._backward_reads_outputs else self._no_outputs),
            *saved,
        )

    def _differentiate(self, ctx: Any, grads: Tensors, run: Callable[..., Tensors]) -> Tensors:
        if torch.is_grad_enabled():
            raise RuntimeError(
                f"the fused {self.name} has no double backward (create_graph=True); "
                "run its forward pass under iq.use_backend('reference')"
            )
        tensors = ctx.saved_tensors
        flat = [value if t is None else t for value, t in zip(ctx.constants, tensors)]
        *arguments, _, backend = flat
        results, d_outputs = list(tensors[len(flat) :]), list(grads[: self._output_count])
        needed = list(ctx.needs_input_grad[: self._input_count])
        d_inputs = run(*arguments, results, d_outputs, needed, backend)
        return (*d_inputs, *[None] * (len(flat) - self._input_count))
