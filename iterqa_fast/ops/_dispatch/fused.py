"""How an op's call reaches its back end, and the autograd wiring that all ops share.

Eager calls go through an `autograd.Function`, which costs a fraction of a dispatched operator.
For `torch.compile`, tracers and dispatch modes, the same passes run as `torch.library` operators.
"""

from typing import Any

import torch
from torch import Tensor

from . import backends, compat, gate
from .checks import compute_dtype
from .operators import Operators
from .passes import Passes, Tensors
from .plans import Plan

_MOST_KEYS, _MOST_PLANS = 512, 8  # for each op, and for each key; a plan takes a few kilobytes

_plans: dict[str, dict[Any, list[tuple[gate.Pattern, Plan, bool]]]] = {}
"""Each op's, with the pattern of their tensors and whether they are trained."""


def forget_plans() -> None:
    """For tests that change what a back end can do."""
    for plans in _plans.values():
        plans.clear()


def _trains(inputs: Tensors) -> bool:
    return torch.is_grad_enabled() and any(getattr(x, "requires_grad", False) for x in inputs)


def _eager_function(passes: Passes) -> Any:
    output_count = passes.output_count

    def forward(ctx: Any, request: Any, *inputs: Any) -> Tensors:
        plan, constants, saved_for_caller = request
        results = plan.forward((*constants, *inputs))
        outputs, saved = results[:output_count], results[output_count:]
        saved_for_caller += saved
        # Numpy can write to the host's memory behind autograd's back, so constants are copied
        # there. On a GPU a copy would cost a launch, and autograd sees every change of a value.
        if inputs[0].is_cpu:
            ctx.call = plan, [x if x is None else gate.snapshot(x) for x in constants], 0
            ctx.save_for_backward(*inputs, *passes.kept(outputs, saved))
        else:
            ctx.call = plan, [x if x is None else x.detach() for x in constants], len(constants)
            ctx.save_for_backward(*constants, *inputs, *passes.kept(outputs, saved))
        ctx.set_materialize_grads(False)
        return tuple(outputs)

    @compat.not_compiled_alone
    def backward(ctx: Any, *grads: Tensor | None) -> Tensors:
        plan, constants, watched = ctx.call
        tensors, needed = ctx.saved_tensors[watched:], ctx.needs_input_grad[1:]
        if watched:
            gate.obstacle(constants)  # raises if their memory has gone
        d_inputs = None
        if not (torch.is_grad_enabled() or compat.is_traced()):
            d_inputs = plan.backward(constants, tensors, grads, needed)
        if d_inputs is None:
            plan.admit_again(tensors)
            inputs = tensors[: passes.input_count]
            d_inputs = passes.backward_by_reference(plan.spec(constants), inputs, grads, needed)
        return None, *d_inputs

    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    name = "Fused" + passes.name.title().replace("_", "")
    return compat.direct_apply(type(name, (torch.autograd.Function,), methods))


class FusedOp:
    """An op whose passes a back end computes."""

    def __init__(self, passes: Passes) -> None:
        self._passes = passes
        self._operators = Operators(passes)
        self._apply = _eager_function(passes)
        self._plans = _plans[passes.name] = {}

    def __call__(self, backend: str, spec: Any, inputs: Any, *, save: bool = False) -> Any:
        """Returns the outputs and the saved buffers, which exist in training or with `save`."""
        passes = self._passes
        if compat.is_traced():
            # A program that was exported without gradients may yet be trained.
            save = save or _trains(inputs) or torch.compiler.is_exporting()
            results, count = self._operators(backend, spec, inputs, save), passes.output_count
            return results[:count], passes.parts.saved(*results[count:])
        outputs, saved = self._eager(backend, passes.flattened(spec), inputs, save)
        return outputs, passes.parts.saved(*saved)

    def shortcut(self, flat_spec: tuple[Any, ...], inputs: Tensors) -> Any:
        """The outputs of a call that a kernel takes just as it is, or None.

        An op tries this before it checks anything. None stands for an error, a conversion or a
        fallback, which the op then sees to. `flat_spec` has each layout's fields in its place.
        """
        if compat.is_watched():
            return None
        result = self._eager(None, flat_spec, inputs, False)
        return result and result[0]

    @compat.not_compiled_alone
    def _eager(self, backend: str | None, flat_spec: Any, inputs: Any, save: bool) -> Any:
        passes = self._passes
        constants = passes.constants_of(flat_spec)
        present, places = gate.distinct((*constants, *inputs))
        modes = (backend, save, torch.is_grad_enabled(), backends.settings())
        key = (modes, passes.scalars_of(flat_spec), places, inputs[0].shape)
        for entry in self._plans.get(key, ()):
            if entry[0].matches(present):
                _, plan, trains = entry
                break
        else:
            trains = _trains(inputs)
            call = passes.unflattened(flat_spec), passes.parts.inputs(*inputs), save or trains
            new = Plan(passes, backend, *call) if backend else _plan_as_it_is(passes, *call)
            if new is None:
                return None
            self._remember(key, present, plan := new, trains)
        if not trains:
            results = plan.forward((*constants, *inputs))
            return results[: passes.output_count], results[passes.output_count :]
        saved: list[Any] = []
        return self._apply((plan, constants, saved), *inputs), saved

    def _remember(self, key: Any, tensors: list[Tensor], plan: Plan, trains: bool) -> None:
        """From a key's second call on, since most batches have sizes that never come again."""
        if (earlier := self._plans.get(key)) is None:
            if len(self._plans) >= _MOST_KEYS:
                self._plans.clear()
            self._plans[key] = []
        elif backends.is_settled(plan.backend, self._passes.name, plan.device):
            plan.is_kept = True
            self._plans[key] = [(gate.Pattern(tensors), plan, trains), *earlier[: _MOST_PLANS - 1]]


def _plan_as_it_is(passes: Passes, spec: Any, inputs: Any, save: bool) -> Plan | None:
    """A plan for the back end that the op would choose, if the call needs no conversion."""
    first = inputs[0]
    try:
        sizes = passes.sizes(spec, inputs)
        floats = (x for x in inputs if x is not None and x.dtype != torch.int8)
        if {compute_dtype(x) for x in floats} != {first.dtype}:
            return None
    except (AttributeError, IndexError):
        return None
    if not (backend := backends.candidate(passes.name, first.device, first.dtype, *sizes)):
        return None
    try:
        return Plan(passes, backend, spec, inputs, save)
    except (RuntimeError, TypeError, ValueError, IndexError):
        return None
