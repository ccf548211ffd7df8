"""The forward pass of the layers that stand in for `torch.nn.LSTM` and `torch.nn.GRU`.

An input takes one way through: it is checked and laid out, a back end is chosen for the whole
stack, and the layers run.
"""

import warnings
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from ..ops._dispatch import backends, compat, crossover, layout, stock
from ..ops._dispatch.cells import LSTM, Cell
from ..ops._dispatch.checks import Integers, check_state_pair, compute_dtype, foldable
from ..ops._dispatch.layout import Layout
from ..ops.dropout import drop
from ..ops.recurrence import choose, recurrence
from ..reference.recurrence import State, Weights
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

    def forward(self, input: Any, hx: Any = None, *, lengths: Integers | None = None) -> Any:
        """Returns the output and the final state, as the stock layer does.

        Args:
            input: [T, B, I], [B, T, I] with `batch_first`, [T, I], or a PackedSequence.
            hx: h_0, or an LSTM's (h_0, c_0), each [layers * directions, B, H]. Zeros by default.
            lengths: [B], from 0 to T, in any order. The output is zero past them, and the final
                state is that of each sequence's own end. Without them, padding is input.
        """
        if not torch.compiler.is_compiling() and compat.frame_compiler():
            # `torch.compile` leaves recurrent modules out of its graphs, but not what they call.
            return _uncompiled_forward(self, input, hx, lengths=lengths)
        if lengths is None and self._has_stock_weights and self._is_left_to_torch(input):
            backends.record(self._cell.name, "stock")
            return super().forward(input, hx)
        output: Any
        if isinstance(input, PackedSequence):
            if lengths is not None:
                raise ValueError("a PackedSequence carries its own lengths; leave lengths out")
            output, state = self._forward_packed(input, hx)
        elif not isinstance(input, Tensor):
            kind = type(input).__name__
            raise TypeError(f"input must be a tensor or a PackedSequence; got {kind}")
        elif input.dim() == 3:
            batch = input.shape[0 if self.batch_first else 1]
            output, state = self._forward_padded(input, self._checked(input, hx, batch), lengths)
        elif input.dim() == 2:
            batch_dim, initial = 0 if self.batch_first else 1, self._checked(input, hx)
            initial = initial and tuple(part.unsqueeze(1) for part in initial)
            output, state = self._forward_padded(input.unsqueeze(batch_dim), initial, lengths)
            output, state = output.squeeze(batch_dim), tuple(part.squeeze(1) for part in state)
        else:
            raise ValueError(f"input must be 2D or 3D; got {input.dim()}D, {list(input.shape)}")
        return output, stock.as_torch_takes_it(state)

    def _is_left_to_torch(self, input: Any) -> bool:
        """Under a tool or a transform, a call that the stock layer could take is wholly its own."""
        if compat.is_read_by_a_tool():
            return backends.is_auto()
        if not (compat.is_transformed() and backends.is_auto()):
            return False
        reason = f"no kernel runs under {compat.blind_transform()}"
        x = input.data if isinstance(input, PackedSequence) else input
        backends.fall_back(self._cell.name, "stock", reason, x.device)
        return True

    def _forward_padded(
        self, x: Tensor, initial: State | None, lengths: Integers | None
    ) -> tuple[Tensor, State]:
        at = layout.padded("lengths", lengths, x, batch_first=self.batch_first)
        if lengths is None and at.steps == 0:
            raise RuntimeError(f"the sequence length must be at least 1; got input {list(x.shape)}")
        result = self._fused(x, at, initial, dense=lengths is None)
        if result is not None:
            return result
        if at.lengths is None:
            return self._stock(x, initial)
        return self._stock_with_lengths(x, initial, at.lengths)

    def _stock_saves_a_copy(self, x: Tensor) -> bool:
        """On a CPU, torch's backward pass keeps its input in time-major order."""
        time_major = x.transpose(0, 1) if self.batch_first else x
        return x.is_cpu and not time_major.is_contiguous()

    def _forward_packed(self, pack: PackedSequence, hx: Any) -> tuple[PackedSequence, State]:
        x, batch_sizes, order, inverse = pack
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
        # torch hands a pack of equal lengths to the kernels that it has for dense input.
        dense = x.shape[0] == at.batch * at.steps
        result = self._fused(x, at, initial and _permuted(initial, order), dense=dense)
        if result is None:
            return self._stock(pack, initial)
        y, state = result
        if y.requires_grad:
            batch_sizes = batch_sizes.as_subclass(BatchSizes)
        return PackedSequence(y, batch_sizes, order, inverse), _permuted(state, inverse)

    def _fused(
        self, x: Tensor, at: Layout, initial: State | None, *, dense: bool
    ) -> tuple[Tensor, State] | None:
        """All layers over x [..., I], or None if the call is one for the stock layer."""
        cell, directions = self._cell, 2 if self.bidirectional else 1
        dtype = self._result_dtype(x, at, dense)
        weights = compat.attributes(self, self._all_weights)
        backend = self._backend(x, dtype, at, dense, weights, initial)
        if backend == "stock":
            backends.record(cell.name, backend)
            return None
        if at.lengths is None and torch.is_grad_enabled() and self._stock_saves_a_copy(x):
            x = x.clone(memory_format=torch.contiguous_format)  # so `x += layer(x)[0]` trains

        def layer(k: int, x: Tensor, state: Any) -> Any:  # the compiler cannot evaluate `State`
            own = weights[k * directions : (k + 1) * directions]
            return recurrence(cell, x, at, own, state, dtype=dtype)

        if backend == "reference" and backends.is_auto():  # for an exporter or a transform
            with backends.use_backend(backend):
                return self._stacked(layer, x, initial)
        return self._stacked(layer, x, initial)

    def _stacked(self, layer: Layer, x: Tensor, initial: State | None) -> tuple[Tensor, State]:
        x = foldable(x) if x.dim() == 3 else x
        directions, finals = 2 if self.bidirectional else 1, []
        for k in range(self.num_layers):
            if k and self.training and self.dropout:
                x = (drop if self._drops_with_kernel else nn.functional.dropout)(x, self.dropout)
            state = initial
            if initial and self.num_layers > 1:
                state = tuple(part[k * directions : (k + 1) * directions] for part in initial)
            x, final = layer(k, x, state)
            finals.append(final)
        return x, finals[0] if len(finals) == 1 else tuple(map(torch.cat, zip(*finals)))

    def _result_dtype(self, x: Tensor, at: Layout, dense: bool) -> torch.dtype:
        """On a CPU, autocast narrows torch's results only for an LSTM on dense input."""
        is_ragged_pack = at.step_offsets is not None and not dense
        return (
            x.dtype if x.is_cpu and (self._cell is not LSTM or is_ragged_pack) else compute_dtype(x)
        )

    def _backend(
        self,
        x: Tensor,
        dtype: torch.dtype,
        at: Layout,
        dense: bool,
        weights: Sequence[Weights],
        initial: State | None,
    ) -> str:
        cell, hidden = self._cell, self.hidden_size
        if self.proj_size:
            backends.fall_back(cell.name, "stock", PROJECTION_REFUSAL, x.device)
            return "stock"
        if backends.is_auto():
            if at.lengths is not None and compat.is_read_by_a_tool() and compat.in_onnx_export():
                return "stock" if torch.jit.is_tracing() else "reference"  # only a trace can pack
            # Checkpointing runs a training pass without gradients, then with. Both choose alike.
            trains = self.training or torch.is_grad_enabled()
            stock_wins = self._stock_wins.get((x.device.type, trains)) if self._stock_wins else None
            if stock_wins is None and dtype == torch.float32:
                stock_wins = crossover.stock_is_faster(cell, x.device, hidden, at, dense, trains)
            if stock_wins and not compat.is_transformed():
                return "stock"
        return choose(cell, x, dtype, hidden, at, weights, initial)

    def _stock(self, input: Any, initial: State | None) -> tuple[Any, State]:
        output, final = super().forward(input, initial and stock.as_torch_takes_it(initial))
        return output, final if isinstance(final, tuple) else (final,)

    def _stock_with_lengths(
        self, x: Tensor, initial: State | None, lengths: Tensor
    ) -> tuple[Tensor, State]:
        state = initial or tuple(x.new_zeros(shape) for shape in self._state_shapes(len(lengths)))
        x = x if self.batch_first else x.transpose(0, 1)
        if x.numel() == 0:
            y = x[..., :1].expand(-1, -1, state[0].shape[2] * (2 if self.bidirectional else 1))
        else:
            y, state = stock.through_packing(self._stock, x, lengths, state)
        return (y if self.batch_first else y.transpose(0, 1)).contiguous(), state

    def _state_shapes(self, *batch: int) -> list[tuple[int, ...]]:
        widths = (self.proj_size or self.hidden_size, self.hidden_size)
        return [(len(self._all_weights), *batch, n) for n in widths[: len(self._cell.state)]]

    def _checked(self, x: Tensor, hx: Any, *batch: int) -> State | None:
        """The initial state as a tuple. The errors are the stock layer's, which callers match."""
        weight = self._parameters.get("weight_ih_l0")  # a computed one is checked by the op
        if weight is not None and x.device != weight.device:
            raise RuntimeError(
                f"the input is on {x.device} but the weights are on {weight.device}; "
                "move the input or the model with .to()"
            )
        if weight is not None and not _computes_with(x, weight):
            raise ValueError(
                f"RNN input dtype ({x.dtype}) does not match weight dtype ({weight.dtype}). "
                f"Convert input: input.to({weight.dtype}), or convert model: model.to({x.dtype})"
            )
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
        for part, place, shape in zip(state, places, self._state_shapes(*batch)):
            if part.shape != shape:
                order = "layers * directions, batch" if batch else "layers * directions"
                raise RuntimeError(
                    f"Expected hidden{place} size {shape}, got {list(part.shape)}; "
                    f"hx is [{order}, features], whatever batch_first says"
                )
            if not _computes_with(x, part):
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


_uncompiled_forward = compat.outside_compiled_graphs(DropIn.forward)


def _permuted(state: State, order: Tensor | None) -> State:
    return state if order is None else tuple(part.index_select(1, order) for part in state)


def _computes_with(x: Tensor, other: Tensor) -> bool:
    if x.device != other.device:
        return False
    return x.dtype == other.dtype or compute_dtype(x) == compute_dtype(other)
