"""Five cells as people write them.

Each splits into `project`, which reads no state, and `step`, so that a loop can hoist the first.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional


class Arguments(NamedTuple):
    xs: Any
    state: Any
    context: tuple[Tensor, ...] = ()


class Cell(nn.Module):
    """By default with an LSTM's state, no context, and an input product that is `from_x`."""

    from_x: nn.Module

    def __init__(self, hidden: int) -> None:
        super().__init__()
        self.hidden = hidden

    def arguments(self, x: Tensor, q: Tensor, q_mask: Tensor) -> Arguments:
        """For passages x [B, T, I], and questions q [B, N, H] with their mask."""
        return Arguments(x, (self.zeros(x), self.zeros(x)))

    def zeros(self, x: Tensor) -> Tensor:
        return x.new_zeros(len(x), self.hidden)

    def project(self, x: Any) -> Any:
        """One position or all of them, as `step` takes it."""
        return self.from_x(x)

    def step(self, x: Any, state: Any, *context: Any) -> Any:
        raise NotImplementedError

    def forward(self, x: Any, state: Any, *context: Tensor) -> Any:
        return self.step(self.project(x), state, *context)


def _gru(from_x: Tensor, from_h: Tensor, h: Tensor) -> Tensor:
    (r_x, z_x, n_x), (r_h, z_h, n_h) = from_x.chunk(3, 1), from_h.chunk(3, 1)
    r, z = torch.sigmoid(r_x + r_h), torch.sigmoid(z_x + z_h)
    return (1 - z) * torch.tanh(n_x + r * n_h) + z * h


class StockLSTM(Cell):
    def __init__(self, inputs: int, hidden: int) -> None:
        super().__init__(hidden)
        self.cell = nn.LSTMCell(inputs, hidden)

    def forward(self, x: Tensor, state: Any, *context: Tensor) -> Any:
        return self.cell(x, state)

    def project(self, x: Tensor) -> Any:
        return functional.linear(x, self.cell.weight_ih, self.cell.bias_ih)

    def step(self, x: Tensor, state: Any, *context: Any) -> Any:
        gates = x + functional.linear(state[0], self.cell.weight_hh, self.cell.bias_hh)
        i, f, g, o = gates.chunk(4, 1)
        c = f.sigmoid() * state[1] + i.sigmoid() * g.tanh()
        return o.sigmoid() * c.tanh(), c


class LayerNormLSTM(Cell):
    def __init__(self, inputs: int, hidden: int) -> None:
        super().__init__(hidden)
        self.from_x, self.from_h = (
            nn.Sequential(nn.Linear(size, 4 * hidden, bias=False), nn.LayerNorm(4 * hidden))
            for size in (inputs, hidden)
        )
        self.norm = nn.LayerNorm(hidden)
        # With a gain of one it is chaotic, and no two float32 loops agree after 300 steps.
        nn.init.constant_(self.from_h.get_parameter("1.weight"), 0.5)

    def step(self, x: Tensor, state: Any, *context: Any) -> Any:
        i, f, g, o = (x + self.from_h(state[0])).chunk(4, 1)
        c = f.sigmoid() * state[1] + i.sigmoid() * g.tanh()
        return o.sigmoid() * self.norm(c).tanh(), c


class HighwayLSTM(Cell):
    """With recurrent dropout, whose mask is the context."""

    def __init__(self, inputs: int, hidden: int) -> None:
        super().__init__(hidden)
        self.from_x = nn.Linear(inputs, 6 * hidden, bias=False)
        self.from_h = nn.Linear(hidden, 5 * hidden)

    def arguments(self, x: Tensor, q: Tensor, q_mask: Tensor) -> Arguments:
        kept = functional.dropout(self.zeros(x) + 1, 0.2)
        return Arguments(x, (self.zeros(x), self.zeros(x)), (kept,))

    def step(self, x: Tensor, state: Any, *context: Any) -> Any:
        size, (kept,), from_h = self.hidden, context, self.from_h(state[0])
        i, f, g, o, carry = (
            x[:, k * size : (k + 1) * size] + from_h[:, k * size : (k + 1) * size] for k in range(5)
        )
        c, carry = f.sigmoid() * state[1] + i.sigmoid() * g.tanh(), carry.sigmoid()
        return (carry * o.sigmoid() * c.tanh() + (1 - carry) * x[:, 5 * size :]) * kept, c


class ZoneoutGRU(Cell):
    """Its inputs are x, whether an episode begins, and which units keep their values."""

    def __init__(self, inputs: int, hidden: int) -> None:
        super().__init__(hidden)
        self.from_x, self.from_h = nn.Linear(inputs, 3 * hidden), nn.Linear(hidden, 3 * hidden)

    def arguments(self, x: Tensor, q: Tensor, q_mask: Tensor) -> Arguments:
        resets = torch.rand(*x.shape[:2], device=x.device) < 0.05
        stays = torch.rand(*x.shape[:2], self.hidden, device=x.device) < 0.15
        return Arguments((x, resets, stays), self.zeros(x))

    def project(self, x: Any) -> Any:
        return self.from_x(x[0]), *x[1:]

    def step(self, x: Any, state: Tensor, *context: Any) -> Tensor:
        from_x, resets, stays = x
        h = state.masked_fill(resets[:, None], 0)
        return torch.where(stays, h, _gru(from_x, self.from_h(h), h))


class GatedAttention(Cell):
    """R-Net's: the token and what it attends to in the question pass a gate into a GRU."""

    def __init__(self, inputs: int, hidden: int) -> None:
        super().__init__(hidden)
        joined = inputs + hidden
        self.from_x, self.from_h = nn.Linear(inputs, hidden), nn.Linear(hidden, hidden, bias=False)
        self.score = nn.Linear(hidden, 1, bias=False)
        self.gate, self.cell = nn.Linear(joined, joined, bias=False), nn.GRUCell(joined, hidden)

    def arguments(self, x: Tensor, q: Tensor, q_mask: Tensor) -> Arguments:
        """Every loop has the keys made beforehand, so any numbers can stand for them."""
        keys = q.detach().flip(2).requires_grad_(q.requires_grad)
        return Arguments(x, self.zeros(x), (keys, q, q_mask))

    def project(self, x: Tensor) -> Any:
        return x, self.from_x(x)

    def step(self, x: Any, state: Tensor, *context: Any) -> Tensor:
        (token, query), (keys, q, mask) = x, context
        scores = self.score(torch.tanh(keys + (query + self.from_h(state)).unsqueeze(1)))
        weights = scores.squeeze(2).masked_fill(~mask, -torch.inf).softmax(1)
        joined = torch.cat([token, torch.bmm(weights.unsqueeze(1), q).squeeze(1)], 1)
        return self.cell(joined * torch.sigmoid(self.gate(joined)), state)


CELLS: dict[str, Any] = {
    "LSTMCell": StockLSTM,
    "layer-norm LSTM": LayerNormLSTM,
    "highway LSTM": HighwayLSTM,
    "zoneout GRU": ZoneoutGRU,
    "gated attention": GatedAttention,
}
