"""Checks a call of `scan`, and gives each cell to the kernels or to the loop."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from iterqa_kernels.scan.passes import Job

from ...reference import scan as reference
from ...reference.masking import length_mask, masked_softmax
from ...reference.scan import Tensors
from .._dispatch import backends, compat, probes
from .._dispatch import context as dispatch
from .._dispatch.checks import Integers, as_integers, counted_lengths, moved
from . import autograd
from .graph import Node, UnfusableError
from .hoisting import Rows
from .lowering import Lowered, lower
from .recording import record

Cell = Callable[..., Any]
Result = tuple[Tensor, Any]


def scan(
    cell: Cell,
    xs: Any,
    state: Any,
    *context: Any,
    lengths: Integers | None = None,
    reverse: bool = False,
) -> Result:
    """Run `state = cell(x, state, *context)` over each sequence, in one fused kernel.

    A cell that cannot be fused runs in a plain loop, with a `FallbackWarning` that says why.

    Args:
        cell: a function or a module, such as `nn.LSTMCell`, that returns the next state.
        xs: a tensor [B, T, ...], or a tuple of them. The cell gets one position of each.
        state: the initial state, a tensor [B, H] or a tuple of them. It keeps its dtypes.
        context: what the cell gets unchanged at every step, such as a question [B, N, D].
        lengths: [B]. By default all tokens are real.
        reverse: whether to go from each sequence's last token to its first.

    Returns:
        y [B, T, H], which holds the state's first tensor and is zero at padding; and the state
        after each sequence's last step.
    """
    if not isinstance(reverse, bool):
        raise TypeError(f"reverse must be True or False; got {reverse!r}")
    return scan_cells([(cell, reverse)], xs, state, context, lengths)[0]


def scan_cells(cells: Sequence[tuple[Cell, bool]], *arguments: Any) -> list[Result]:
    """One or two cells, each with its `reverse`, on the same xs, state, context and lengths."""
    if compat.is_exported():
        call = _Call(*arguments)
        return [call.loop(cell, reverse) for cell, reverse in cells]
    if torch.compiler.is_compiling():  # a recording needs real tensors, so the graph breaks here
        return torch.compiler.disable(_scan_cells)(cells, *arguments)
    return _scan_cells(cells, *arguments)


@compat.not_compiled_alone
def _scan_cells(cells: Sequence[tuple[Cell, bool]], *arguments: Any) -> list[Result]:
    for cell, _ in cells:
        check_cell("cell", cell)
    call = _Call(*arguments)
    backend, results, lowered = call.backend(), {}, {}
    for k, (cell, reverse) in enumerate(cells):
        first: Tensors = ()
        if backend != "reference" and len(call.real):
            first, outcome = call.first_step(cell, reverse)
            if isinstance(outcome, UnfusableError):
                backends.fall_back("scan", "reference", f"the cell {outcome}", call.device)
            elif reason := _size_refusal(backend, outcome, call.device):
                backends.fall_back("scan", "reference", reason, call.device)
            else:
                lowered[k] = outcome, reverse
                continue
        dispatch.record("scan", "reference" if len(call.real) else backend)
        results[k] = call.loop(cell, reverse, first)
    if lowered:
        results |= zip(lowered, call.fused(backend, [*lowered.values()]))
        dispatch.record("scan", backend)
    return [results[k] for k in range(len(cells))]


def _size_refusal(backend: str, lowered: Lowered, device: torch.device) -> str | None:
    weights = sum(x.size for x in lowered.program.values() if x.name == "weight")
    return backends.refusal(backend, "scan", device, torch.float32, weights)


def check_cell(name: str, cell: Any) -> None:
    if isinstance(cell, type) or not callable(cell):
        raise TypeError(
            f"{name} must be a function or a module, such as nn.GRUCell(8, 4); got {cell!r}"
        )


def _tensors(name: str, given: Any) -> list[Tensor]:
    parts = [*given] if isinstance(given, tuple | list) else [given]
    if not parts or not all(isinstance(x, Tensor) for x in parts):
        raise TypeError(f"{name} must be a tensor or a tuple of tensors; got {_described(given)}")
    return parts


def _described(x: Any) -> str:
    if isinstance(x, tuple | list):
        return f"({', '.join(map(_described, x))})"
    return str(list(x.shape)) if isinstance(x, Tensor) else type(x).__name__


def _like(given: Any, parts: Tensors) -> Any:
    """The parts as a tensor, a tuple, a named tuple or a list: whichever the caller gave."""
    if isinstance(given, Tensor):
        return parts[0]
    return type(given)(*parts) if hasattr(given, "_fields") else type(given)(parts)


class _Call:
    """The arguments that the cells share, once they are checked."""

    def __init__(self, xs: Any, state: Any, context: Sequence[Any], lengths: Any) -> None:
        self._given_xs, self._given_state, self._context = xs, state, context
        self.xs, self.state = _tensors("xs", xs), _tensors("state", state)
        sizes, self.device = self.xs[0].shape[:2], self.xs[0].device
        if any(x.dim() < 2 or x.shape[:2] != sizes for x in self.xs):
            raise ValueError(
                f"xs must have shape [B, T, ...], with one B and T; got {_described(xs)}"
            )
        batch, self._steps = sizes
        if any(x.shape[:1] != (batch,) for x in self.state):
            raise ValueError(f"state must have shape [{batch}, H]; got {_described(state)}")
        if others := {x.device for x in self.xs + self.state} - {self.device}:
            raise ValueError(
                f"xs and state must be on one device; got {self.device} and {others.pop()}. "
                "Move one with .to()"
            )
        if lengths is not None:
            lengths = as_integers("lengths", lengths, batch)
            lengths = lengths.cpu() if self.device.type == "cpu" else lengths
            lengths, _ = counted_lengths("lengths", lengths, batch, self._steps, lengths.device)
        if not self._steps:  # a position of padding, so that each weight gets its gradient of zero
            self.xs = [functional.pad(x, (0, 0) * (x.dim() - 2) + (0, 1)) for x in self.xs]
            lengths = torch.zeros(batch, dtype=torch.int64, device="cpu")
        self._lengths, steps = lengths, self.xs[0].shape[1]
        if lengths is None:
            self.real = torch.ones(batch, steps, dtype=torch.bool, device=self.device)
        else:
            self.real = length_mask(moved(lengths.clone(), self.device), steps)

    def backend(self) -> str:
        dtypes = [x.dtype for x in self.state]
        dtype = next((d for d in dtypes if d.itemsize > 4 or not d.is_floating_point), dtypes[0])
        backend = backends.choose("scan", self.device, dtype, tensors=self.xs + self.state)
        if backend != "reference" and compat.is_traced():
            return backends.fall_back("scan", "reference", "a dispatch mode is on", self.device)
        return backend

    def _step(self, cell: Cell) -> reference.Step:
        given = self._given_state

        def step(inputs: Tensors, state: Tensors) -> Tensors:
            after = cell(_like(self._given_xs, inputs), _like(given, state), *self._context)
            parts = after if isinstance(after, tuple | list) else [after]
            if [getattr(x, "shape", None) for x in parts] != [x.shape for x in self.state]:
                raise ValueError(
                    f"the cell must return the next state, shaped as {_described(given)}; got "
                    f"{_described(after)}. If it returns (output, state), wrap it: "
                    "lambda x, state: cell(x, state)[1]"
                )
            return parts

        return step

    def _result(self, y: Tensor, final: Tensors) -> Result:
        return y if self._steps else y[:, :0], _like(self._given_state, final)

    def loop(self, cell: Cell, reverse: bool, first: Tensors = ()) -> Result:
        step = self._step(cell)
        return self._result(*reference.scan(step, self.xs, self.state, self.real, reverse, first))

    def first_step(self, cell: Cell, reverse: bool) -> tuple[Tensors, Lowered | UnfusableError]:
        """Takes it, and lowers it or says why not."""
        t, kind = -1 if reverse else 0, self.device.type
        padding = reference.stand_ins(self.xs, self.real)
        inputs = reference.with_padding([x[:, t] for x in self.xs], self.real[:, t], padding)
        state = reference.copied(self.state)
        after, recorded = record(self._step(cell), [cell, *self._context], inputs, state)
        if isinstance(recorded, UnfusableError):
            return after, recorded
        dtypes = {torch.float32, *[x.dtype for x in self.state]}
        dtypes |= {torch.get_autocast_dtype(kind)} if torch.is_autocast_enabled(kind) else set()
        try:
            with torch.autocast(kind, enabled=False):  # its casts are part of the recording
                return after, lower(recorded, dtypes, self.device)
        except UnfusableError as refusal:
            return after, refusal

    def fused(self, backend: str, cells: Sequence[tuple[Lowered, bool]]) -> list[Result]:
        rows, jobs, results = Rows(self.xs, self._lengths, self.real), [], []
        states = [x.reshape(len(x), -1).float() for x in self.state]
        with torch.autocast(self.device.type, enabled=False):
            for (step, program, inputs), reverse in cells:
                hoisted = iter(rows.compute(step, [x for x in inputs if isinstance(x, Node)]))
                tensors = [next(hoisted).float() if isinstance(x, Node) else x for x in inputs]
                jobs.append(Job(program, reverse, tensors, states))
            for y, *final in autograd.run(backend, rows.tokens, jobs):
                y = rows.scattered(y.to(self.state[0].dtype))
                final = [x.view(like.shape).to(like.dtype) for x, like in zip(final, self.state)]
                results.append(self._result(y.view(*y.shape[:2], *final[0].shape[1:]), final))
        return results


def _probe(batch: probes.Batch) -> probes.Problem:
    """A layer-normalised GRU that attends to a question."""

    def function(x: Tensor, q: Tensor, h0: Tensor, w_x: Tensor, w_h: Tensor) -> Sequence[Tensor]:
        def cell(x: Tensor, h: Tensor, q: Tensor, mask: Tensor) -> Tensor:
            weights = masked_softmax((q * h[:, None]).sum(2), mask, 1)
            seen = torch.bmm(weights[:, None], q)[:, 0]
            keep, new = functional.layer_norm(x @ w_x + h @ w_h, [2 * hidden]).chunk(2, 1)
            return torch.lerp((new + seen).tanh(), h, keep.sigmoid())

        return scan(cell, x, h0, q, batch.q_mask, lengths=batch.p_lengths)

    (size, m, n), width, hidden = batch.sizes, probes.INPUTS, probes.HIDDEN
    tensors = batch.random(0.3, (size, m, width), (size, n, hidden), (size, hidden))
    weights = batch.random(0.05, (width, 2 * hidden), (hidden, 2 * hidden))
    return probes.Problem(function, tensors + weights)


probes.PROBES["scan"] = _probe
