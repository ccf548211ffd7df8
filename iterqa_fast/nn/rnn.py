"""The LSTM and GRU layers."""

# mypy: disable-error-code="no-redef, empty-body, assignment"

from typing import Any

from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from ..ops import cells
from ..ops._dispatch import compat
from .bidirectional import Bidirectional
from .drop_in import DropIn


class LSTM(DropIn, nn.LSTM, stands_for=nn.LSTM):
    """`torch.nn.LSTM`, with its constructor, parameters, state dict and behaviour.

    `forward` also takes `lengths`, in place of sorting, packing and unpacking. Calls that no kernel
    serves go to the stock implementation, with one `FallbackWarning`.
    """

    _cell = cells.LSTM

    # For TorchScript, which wants a method's overloads in the class itself.
    @compat.scripted_overload
    def _scripted(
        self, input: Tensor, hx: tuple[Tensor, Tensor] | None = None
    ) -> tuple[Tensor, tuple[Tensor, Tensor]]: ...

    @compat.scripted_overload
    def _scripted(
        self, input: PackedSequence, hx: tuple[Tensor, Tensor] | None = None
    ) -> tuple[PackedSequence, tuple[Tensor, Tensor]]: ...

    def _scripted(self, input: Any, hx: Any = None) -> Any:
        state: list[Tensor] = []
        if hx is not None:
            state = [hx[0], hx[1]]
        if isinstance(input, PackedSequence):
            output, state = self._scripted_packed(input, state)
        else:
            output, state = self._scripted_dense(input, state)
        return output, (state[0], state[1])


class GRU(DropIn, nn.GRU, stands_for=nn.GRU):
    """The same for `torch.nn.GRU`."""

    _cell = cells.GRU

    @compat.scripted_overload
    def _scripted(self, input: Tensor, hx: Tensor | None = None) -> tuple[Tensor, Tensor]: ...

    @compat.scripted_overload
    def _scripted(
        self, input: PackedSequence, hx: Tensor | None = None
    ) -> tuple[PackedSequence, Tensor]: ...

    def _scripted(self, input: Any, hx: Any = None) -> Any:
        state: list[Tensor] = []
        if hx is not None:
            state = [hx]
        if isinstance(input, PackedSequence):
            output, state = self._scripted_packed(input, state)
        else:
            output, state = self._scripted_dense(input, state)
        return output, state[0]


class BiLSTM(Bidirectional):
    """`nn.LSTM(..., bidirectional=True, batch_first=True)` with lengths in place of packing.

    It has that module's parameters and state dict, and drops out between layers as it does. It is
    no subclass of it, so `torch.compile` accepts it.
    """

    _cell = cells.LSTM


class BiGRU(Bidirectional):
    """The same for `nn.GRU`."""

    _cell = cells.GRU
