"""The forward pass of the layers that stand in for `torch.nn.LSTM` and `torch.nn.GRU`.

An input takes one way through: it is checked and laid out, a back end is chosen for the whole
stack, and the layers run.
"""

import warnings
from collections.abc import Callable
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from ..ops import crossover, layout, recurrence, stock
from ..ops._dispatch import backends, compat, context
from ..ops._dispatch.checks import Integers, check_state_pair, compute_dtype, foldable
from ..ops.cells import LSTM, Cell
from ..ops.dropout import drop
from ..ops.layout import Layout
from ..reference.recurrence import State
from .scripting import OVERLOADS, Scriptable
from .stand_in import StandIn
from .unpacking import BatchSizes

PROJECTION_REFUSAL = "there is no kernel for proj_size"

Layer = Callable[[int, Tensor, State | None], tuple[Tensor, State]]
"""(a layer's number, its input, its initial state) -> its output and its final state."""


class DropIn(StandIn, Scriptable):
    """Goes before the stock layer among a class's bases."""

    __overloads__ = OVERLOADS
    _cell: ClassVar[Cell]
    _has_stock_weights: ClassVar[bool] = True

    # `accelerate` sets these on a layer, and `restore` removes them.
    _swapped_by_accelerate = False
    _drops_with_kernel = False
    _stock_wins: dict[tuple[str, bool], bool] | None = None  # (device type, trains), from a trial

    @compat.not_compiled_alone  # `torch.compile` leaves recurrent modules out of its graphs
    def forward(self, input: Any, hx: Any = None, *, lengths: Integers | None = None) -> Any:
        """Returns the output and the final state, as the stock layer does.

        Args:
            input: [T, B, I], [B, T, I] with `batch_first`, [T, I], or a PackedSequence.
            hx: h_0, or an LSTM's (h_0, c_0), each [layers * directions, B, H]. Zeros by default.
            lengths: [B], from 0 to T, in any order. The output is zero past them, and the final
                state is that of each sequence's own end. Without them, padding is input.
        """
        pack = input if isinstance(input, PackedSequence) else None
        x = pack.data if pack else input
        if not isinstance(x, Tensor):
            raise TypeError(f"input must be a tensor or a PackedSequence; got {type(x).__name__}")
        torch_can_serve = lengths is None and self._has_stock_weights and not self._draws_masks(x)
        backend = "stock"
        if not (torch_can_serve and self._is_left_to_torch(x)):
            x, at, initial = (self._packed_call if pack else self._padded_call)(input, hx, lengths)
            # torch hands a pack of equal lengths to the kernels that it has for dense input.
            dense = len(x) == at.batch * at.steps if pack else lengths is None
            backend, layer = self._prepared(x, at, initial, dense)
        if backend == "stock" and torch_can_serve:
            context.record(self._cell.name, backend)
            return super().forward(input, hx)

        if at.lengths is None and x.is_cpu and torch.is_grad_enabled():
            # torch saves a time-major copy of such input, so `x += layer(x)[0]` trains.
            time_major = x.transpose(0, 1) if self.batch_first else x
            x = x if time_major.is_contiguous() else x.clone(memory_format=torch.contiguous_format)
        y, final = self._stacked(layer, x if pack else foldable(x), initial)
        if pack:
            _, sizes, order, inverse = pack
            sizes = sizes.as_subclass(BatchSizes) if y.requires_grad else sizes
            y, final = PackedSequence(y, sizes, order, inverse), _permuted(final, inverse)
        elif input.dim() == 2:
            y, final = y.squeeze(0 if self.batch_first else 1), tuple(s.squeeze(1) for s in final)
        return y, stock.as_torch_takes_it(final)

    def _draws_masks(self, x: Tensor) -> bool:
        """Whether the dropout between layers must be ours to call, whichever back end runs them.

        The stock layer draws other masks, and a FLOP counter may see only one pass of a checkpoint.
        """
        drops = self.training and self.dropout > 0 and self.num_layers > 1
        return drops and x.is_cpu and not compat.is_making_a_graph()

    def _is_left_to_torch(self, x: Tensor) -> bool:
        """Under a tool or a transform, a call that the stock layer could take is wholly its own."""
        if compat.is_read_by_a_tool():
            return context.requested() == "auto"
        reason = compat.blind_transform()
        if reason is None or context.requested() != "auto":
            return False
        backends.fall_back(self._cell.name, "stock", f"no kernel runs under {reason}", x.device)
        return True

    def _padded_call(
        self, x: Tensor, hx: Any, lengths: Integers | None
    ) -> tuple[Tensor, Layout, State | None]:
        """The checked input with a batch dimension, its layout, and its initial state."""
        if x.dim() == 3:
            initial = self._checked(x, hx, x.shape[0 if self.batch_first else 1])
        elif x.dim() == 2:
            initial = self._checked(x, hx)
            initial = initial and tuple(part.unsqueeze(1) for part in initial)
            x = x.unsqueeze(0 if self.batch_first else 1)
        else:
            raise ValueError(f"input must be 2D or 3D; got {x.dim()}D, {list(x.shape)}")
        at = layout.padded("lengths", lengths, x, batch_first=self.batch_first)
        if lengths is None and at.steps == 0:
            raise RuntimeError(f"the sequence length must be at least 1; got input {list(x.shape)}")
        return x, at, initial

    def _packed_call(
        self, pack: PackedSequence, hx: Any, lengths: Integers | None
    ) -> tuple[Tensor, Layout, State | None]:
        """The checked data, its layout, and its initial state in the pack's order."""
        x, batch_sizes, order, inverse = pack
        if lengths is not None:
            raise ValueError("a PackedSequence carries its own lengths; leave lengths out")
        if x.dim() != 2:
            raise RuntimeError(f"a PackedSequence's data must be 2D; got {list(x.shape)}")
        at = layout.packed(batch_sizes, x.shape[0], x.device)
        initial = self._checked(x, hx, at.batch)
        for name, indices in (("sorted_indices", order), ("unsorted_indices", inverse)):
            if indices is not None and indices.shape != (at.batch,):
                raise ValueError(
                    f"the PackedSequence holds {at.batch} sequences, "
                    f"but its {name} has shape {list(indices.shape)}"
                )
        return x, at, initial and _permuted(initial, order)

    def _prepared(
        self, x: Tensor, at: Layout, initial: State | None, dense: bool
    ) -> tuple[str, Layer]:
        """The back end of the whole stack, and the function that runs a layer on it."""
        cell, flat, directions = self._cell, compat.flat_weights(self), 1 + self.bidirectional
        _check_input(x, flat[0])
        size = len(flat) // (self.num_layers * directions)
        weights = [flat[first : first + size] for first in range(0, len(flat), size)]
        dtype, is_ragged_pack = compute_dtype(x), at.step_offsets is not None and not dense
        if x.is_cpu and (cell is not LSTM or is_ragged_pack or x.dtype not in compat.ONEDNN_DTYPES):
            for part in initial or (x,):  # as in torch's layer, where oneDNN does not run it
                dtype = torch.promote_types(dtype, part.dtype)
        if self.proj_size:
            backend = backends.fall_back(cell.name, "stock", PROJECTION_REFUSAL, x.device)
        elif context.requested() == "auto" and self._prefers_stock(x, at, dense, dtype):
            backend = "stock"
        else:
            backend = recurrence.choose(cell, x, at, weights, initial, dtype)

        def layer(k: int, x: Tensor, state: Any) -> Any:  # the compiler cannot evaluate `State`
            own = weights[k * directions : (k + 1) * directions]
            return recurrence.run(backend, cell, x, at, own, state, dtype)

        return backend, layer

    def _prefers_stock(self, x: Tensor, at: Layout, dense: bool, dtype: torch.dtype) -> bool:
        if compat.is_read_by_a_tool():  # `torch.export` keeps our operator for a call with lengths
            has_lengths = at.lengths is not None and at.step_offsets is None
            return not has_lengths or compat.in_onnx_export()
        # Checkpointing runs a training pass without gradients, then with. Both choose alike.
        trains = self.training or torch.is_grad_enabled()
        wins = self._stock_wins.get((x.device.type, trains)) if self._stock_wins else None
        if wins is None:
            layer = (self._cell, x.device, dtype, self.hidden_size)
            wins = crossover.stock_is_faster(*layer, at, dense, trains)
        return bool(wins) and not compat.is_transformed()

    def _stacked(self, layer: Layer, x: Tensor, initial: State | None) -> tuple[Any, State]:
        directions, finals = 1 + self.bidirectional, []
        for k in range(self.num_layers):
            if k and self.training and self.dropout:
                x = (drop if self._drops_with_kernel else nn.functional.dropout)(x, self.dropout)
            state = initial
            if initial and self.num_layers > 1:
                state = tuple(part[k * directions : (k + 1) * directions] for part in initial)
            x, final = layer(k, x, state)
            finals.append(final)
        return x, finals[0] if len(finals) == 1 else tuple(map(torch.cat, zip(*finals)))

    def _checked(self, x: Tensor, hx: Any, *batch: int) -> State | None:
        """The initial state as a tuple. The errors are the stock layer's, which callers match."""
        if x.shape[-1] != self.input_size:
            raise RuntimeError(
                "input.size(-1) must be equal to input_size. "
                f"Expected {self.input_size}, got {x.shape[-1]}"
            )
        if hx is None:
            return None
        if self._cell is LSTM:
            check_state_pair("hx", hx)
            state, places = tuple(hx), ["[0]", "[1]"]
        elif isinstance(hx, Tensor):
            state, places = (hx,), [""]
        else:
            raise TypeError(f"hx must be a tensor; got {type(hx).__name__}")
        widths = (self.proj_size or self.hidden_size, self.hidden_size)
        for part, place, width in zip(state, places, widths):
            shape = (self.num_layers * (1 + self.bidirectional), *batch, width)
            if part.shape != shape:
                order = "layers * directions, batch" if batch else "layers * directions"
                raise RuntimeError(
                    f"Expected hidden{place} size {shape}, got {list(part.shape)}; "
                    f"hx is [{order}, features], whatever batch_first says"
                )
            if x.device != part.device or compute_dtype(x) != compute_dtype(part):
                raise RuntimeError(
                    f"hx{place} is {part.dtype} on {part.device} but the input is {x.dtype} on "
                    f"{x.device}; convert one with .to()"
                )
        return state

    def __prepare_scriptable__(self) -> Self:
        if type(self) not in (nn.LSTM, nn.GRU):
            raise RuntimeError(
                f"TorchScript cannot compile {type(self).__name__}, as it cannot a subclass of "
                f"torch.nn.{self.mode}; load its state dict into a torch.nn.{self.mode}"
            )
        return self

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "qconfig" and value is not None and not self._swapped_by_accelerate:
            warnings.warn(
                f"a layer built as an iq.nn.{self.mode} is not quantised, since torch's quantised "
                "layer takes no lengths; use iq.quantize(model)",
                stacklevel=2,
            )
            value = None
        super().__setattr__(name, value)


def _permuted(state: State, order: Tensor | None) -> State:
    return state if order is None else tuple([part.index_select(1, order) for part in state])


def _check_input(x: Tensor, weight: Tensor) -> None:
    if x.device != weight.device:
        raise RuntimeError(
            f"the input is on {x.device} but the weights are on {weight.device}; "
            "move the input or the model with .to()"
        )
    if x.dtype != weight.dtype and compute_dtype(x) != compute_dtype(weight):
        raise ValueError(
            f"RNN input dtype ({x.dtype}) does not match weight dtype ({weight.dtype}). "
            f"Convert input: input.to({weight.dtype}), or convert model: model.to({x.dtype})"
        )
