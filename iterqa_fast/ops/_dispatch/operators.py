"""An op's passes as the operators `iterqa_fast::<op>` and `iterqa_fast::<op>_backward`.

Their arguments are flat: the inputs, the spec's values, the pass's own, and the back end's name.
"""

from collections.abc import Callable, Sequence
from typing import Any, get_type_hints

import torch
from torch import Tensor

from . import backends, compat
from .passes import Passes, Tensors
from .plans import Plan, allocate

_library = torch.library.Library("iterqa_fast", "DEF")
_SCHEMA_TYPES = {int: "SymInt", float: "float", bool: "bool"}


def _declare(fields: dict[str, Any]) -> list[str]:
    return [f"{_SCHEMA_TYPES.get(kind, 'Tensor?')} {name}" for name, kind in fields.items()]


def _define(name: str, arguments: str, count: int, run: Callable[..., Tensors]) -> Any:
    """`run(fake, *arguments)` returns `count` results, and only allocates them if `fake`."""

    def returned(results: Tensors) -> Any:
        return results if count > 1 else results[0]

    _library.define(f"{name}({arguments}, str backend) -> ({', '.join(['Tensor'] * count)})")
    _library.impl(name, lambda *flat: returned(run(False, *flat)), "CompositeExplicitAutograd")
    torch.library.register_fake(
        f"iterqa_fast::{name}", lambda *flat: returned(run(True, *flat)), lib=_library
    )
    return getattr(torch.ops.iterqa_fast, name).default


def _plan(passes: Passes, backend: str, spec: Any, inputs: Any, save: bool) -> Plan:
    """A recorded graph may be replayed on any device."""
    if backends.takes(backend, inputs[0].device):
        return Plan(passes, backend, spec, inputs, save)
    raise RuntimeError(
        f"this graph holds {passes.name} for the {backend!r} back end, which cannot take tensors "
        f"on {inputs[0].device}; trace it again on that device"
    )


class Operators:
    def __init__(self, passes: Passes) -> None:
        self._passes = passes
        name, parts = passes.name, passes.parts
        self._result_count = passes.output_count + len(parts.saved._fields)
        arguments = ", ".join(_declare(get_type_hints(parts.inputs) | passes.spec_fields))
        self.forward = _define(name, f"{arguments}, bool save", self._result_count, self._forward)
        if passes.reference:
            arguments += ", Tensor?[] results, Tensor?[] d_outputs, bool[] needed"
            self.backward = _define(
                f"{name}_backward", arguments, passes.input_count, self._backward
            )
            torch.library.register_autograd(
                self.forward, self._differentiate, setup_context=self._remember, lib=_library
            )

    def __call__(self, backend: str, spec: Any, inputs: Tensors, save: bool) -> Tensors:
        """Returns the outputs, then the saved buffers."""
        results = self.forward(*inputs, *self._passes.flattened(spec), save, backend)
        return results if self._result_count > 1 else (results,)

    def _unflatten(self, arguments: Sequence[Any]) -> tuple[Any, Any]:
        passes, count = self._passes, self._passes.input_count
        return passes.unflattened(arguments[count:]), passes.parts.inputs(*arguments[:count])

    @compat.not_compiled_alone
    def _forward(self, fake: bool, *flat: Any) -> Tensors:
        *arguments, save, backend = flat
        passes, (spec, inputs) = self._passes, self._unflatten(arguments)
        if fake:
            forms = passes.forms(backend, spec, inputs, save)
            return tuple(allocate(inputs[0], [*forms.outputs, *forms.saved]))
        plan = _plan(passes, backend, spec, inputs, save)
        return tuple(plan.forward((*passes.split(spec)[1], *inputs)))

    @compat.not_compiled_alone
    def _backward(self, fake: bool, *flat: Any) -> Tensors:
        *arguments, results, d_outputs, needed, backend = flat
        passes, (spec, inputs) = self._passes, self._unflatten(arguments)
        if fake:
            forms = passes.forms(backend, spec, inputs, True).inputs
            return tuple(allocate(inputs[0], [need and form for need, form in zip(needed, forms)]))
        plan = _plan(passes, backend, spec, inputs, True)
        constants = passes.split(spec)[1]
        d_inputs = plan.backward(constants, (*inputs, *results), d_outputs, tuple(needed))
        if d_inputs is None:
            raise TypeError(f"{passes.name}_backward needs plain tensors as its gradients")
        return tuple(d_inputs)

    def _remember(self, ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        results = (output,) if isinstance(output, Tensor) else output
        outputs, saved = results[: self._passes.output_count], results[self._passes.output_count :]
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*[t for t in saved if t is not None])
        # The same saves as an eager call's, since a checkpoint may take one way in each pass.
        count, on_host = self._passes.input_count, inputs[0].is_cpu
        ctx.rest = [x.clone() if on_host and isinstance(x, Tensor) else x for x in inputs[count:]]
        watched = [] if on_host else [x for x in ctx.rest if isinstance(x, Tensor)]
        ctx.watched = len(watched)
        ctx.save_for_backward(*watched, *inputs[:count], *self._passes.kept(outputs, saved))

    @compat.not_compiled_alone
    def _differentiate(self, ctx: Any, *grads: Tensor | None) -> Tensors:
        passes, tensors = self._passes, ctx.saved_tensors[ctx.watched :]
        flat = [*tensors[: passes.input_count], *ctx.rest]
        *arguments, _, backend = flat
        results, d_outputs = list(tensors[passes.input_count :]), list(grads[: passes.output_count])
        needed = list(ctx.needs_input_grad[: passes.input_count])
        if torch.is_grad_enabled():
            d_inputs = passes.backward_by_reference(*self._unflatten(arguments), d_outputs, needed)
        else:
            d_inputs = self.backward(*arguments, results, d_outputs, needed, backend)
        return (*d_inputs, *[None] * (len(flat) - passes.input_count))
