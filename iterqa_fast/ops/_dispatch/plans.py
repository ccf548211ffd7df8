"""A checked call, ready to run again on other tensors of the same `gate.Pattern`.

At small sizes a call costs what its Python costs, so the checks and the packing of arguments are
done once for a pattern. A plan holds no tensor and no address: weights are read on every call.
"""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from iterqa_kernels.contract import Call

from . import backends, gate
from .gate import Form
from .passes import Passes, Tensors


class _Launch:
    """One pass of a back end over tensors that the gate has admitted."""

    def __init__(self, module: Any, name: str, filled: Sequence[Form]) -> None:
        self._module, self._name, self._filled = module, name, filled

    def __call__(self, read: Tensors, like: Tensor, as_call: Callable[[list[Any]], Any]) -> Any:
        """Returns the buffers that were filled. `as_call` arranges both kinds, in that order."""
        function = getattr(self._module, self._name)
        filled = allocate(like, self._filled)
        function(as_call([x if x is None else gate.as_rows(x) for x in (*read, *filled)]))
        return filled


class Plan:
    """Making one raises unless the call passes the gate.

    A call's tensors are its constants, which are those of its spec, and then its inputs.
    """

    is_kept = False  # for later calls

    def __init__(self, passes: Passes, backend: str, spec: Any, inputs: Any, save: bool) -> None:
        self.passes, self.backend, self.device = passes, backend, inputs[0].device
        self._scalars, constants = passes.split(passes.admit_spec(spec, inputs))
        self.forms = forms = passes.forms(backend, spec, inputs, save)
        passes.check_dtypes(backends.dtypes(backend), forms)
        gate.admit(passes.parts.inputs._fields, inputs, forms.inputs, self.device)
        self.constant_count = len(constants)
        self._module = backends.kernel(backend, passes.name)
        filled = (*forms.outputs, *forms.saved)
        self._forward = _Launch(self._module, "forward", filled)
        self._backwards: dict[Any, tuple[gate.Pattern, _Launch]] = {}

    def spec(self, constants: Tensors) -> Any:
        return self.passes.joined(self._scalars, constants)

    def forward(self, tensors: Any) -> Any:
        """Returns the outputs, then the saved buffers."""
        results = self._forward(tensors, tensors[self.constant_count], self._as_call)
        backends.record_kernel(self.passes.name, self.backend)
        return results

    def backward(
        self, constants: Tensors, tensors: Any, d_outputs: Tensors, needed: Sequence[bool]
    ) -> Tensors | None:
        """The inputs' gradients, or None if no kernel can read those of the outputs.

        `tensors` are the inputs, then what `Passes.kept` names. All may have changed since the
        forward pass, whereas the caller vouches for the constants.
        """
        read = (*tensors, *d_outputs)
        present, places = gate.distinct(read)
        pattern, launch = self._backwards.get((places, needed), (None, None))
        if pattern is None or launch is None or not pattern.matches(present):
            if gate.obstacle(d_outputs):
                return None
            self.admit_again(tensors, d_outputs)
            wanted = [form if need else None for form, need in zip(self.forms.inputs, needed)]
            launch = _Launch(self._module, "backward", wanted)
            if self.is_kept:
                self._backwards[places, needed] = gate.Pattern(present), launch
        first = len(tensors) - len(self.forms.saved)  # kernels rely on how these were allocated
        read = (*tensors[:first], *map(gate.as_allocated, tensors[first:]), *d_outputs)
        d_inputs: Tensors = launch((*constants, *read), tensors[0], self._as_call)
        return d_inputs

    def admit_again(self, tensors: Tensors, d_outputs: Tensors = ()) -> None:
        """Raise unless the tensors of a backward pass are like those of the forward pass."""
        forms: Any = self.forms
        d_forms = [None if d is None else form for d, form in zip(d_outputs, forms.outputs)]
        kept: Any = self.passes.kept(forms.outputs, forms.saved)
        expected = (*forms.inputs, *kept, *d_forms)
        names = self.passes.names[: len(expected)]
        gate.admit(names, (*tensors, *d_outputs), expected, self.device)

    def _as_call(self, rows: list[Any]) -> Any:
        """The back end's view of a pass. A forward pass has no gradients to list."""
        passes, count = self.passes, self.constant_count
        _, inputs, outputs, saved = passes.parts
        parts, remaining = [], rows[count:] + passes.no_gradients
        for kind in (inputs, outputs, saved, outputs, inputs):
            size = len(kind._fields)
            parts.append(kind._make(remaining[:size]))
            del remaining[:size]
        return Call(self.spec(rows[:count]), *parts)


def allocate(like: Tensor, forms: Sequence[Any]) -> list[Any]:
    """An empty tensor on the device of `like` for each form, and None for the rest."""
    new_empty = like.new_empty
    return [new_empty(*form[0], dtype=form[1]) if form else None for form in forms]
