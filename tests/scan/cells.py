"""Cells in the manner of public code, each with habits of its own."""

import math
from collections import namedtuple

import torch
from torch import nn
from torch.nn import functional as F

from bench import cells


def weight(*shape):
    return nn.Parameter(torch.randn(shape) / math.sqrt(shape[0]))


class Cell(nn.Module):
    states, attends = 1, False

    def __init__(self, inputs, hidden):
        super().__init__()
        self.hidden = hidden
        self.build(inputs, hidden)

    def arguments(self, x, q, q_mask):
        state = tuple(torch.randn(len(x), self.hidden) / 2 for _ in range(self.states))
        return x, state if self.states > 1 else state[0], (q, q_mask) * self.attends


class Stack(Cell):
    """All three of torch's cells, with a residual connection."""

    states = 4

    def build(self, inputs, hidden):
        self.lstm, self.gru = nn.LSTMCell(inputs, hidden), nn.GRUCell(hidden, hidden, bias=False)
        self.rnn = nn.RNNCell(hidden, hidden, nonlinearity="relu")

    def forward(self, x, state):
        h, c = self.lstm(x, state[2:])
        middle = self.gru(h, state[1])
        return self.rnn(middle + h, state[0]), middle, h, c


class HandNormalised(Cell):
    """A layer norm from `mean` and `std`, products by `mm`, and a named tuple as the state."""

    states, State = 2, namedtuple("State", "h c")

    def build(self, inputs, hidden):
        self.w_x, self.w_h = weight(4 * hidden, inputs), weight(4 * hidden, hidden)
        self.gain, self.shift = weight(4 * hidden), weight(4 * hidden)

    def normalised(self, z):
        mean, deviation = z.mean(-1, keepdim=True), z.std(-1, keepdim=True, unbiased=False)
        return (z - mean) / (deviation + 1e-2) * self.gain + self.shift

    def forward(self, x, state):
        z = self.normalised(torch.mm(x, self.w_x.t())) + self.normalised(state[0].mm(self.w_h.t()))
        i, f, g, o = z.chunk(4, 1)
        c = torch.sigmoid(f + 1.0) * state[1] + torch.sigmoid(i) * torch.tanh(g)
        return self.State(torch.sigmoid(o) * torch.tanh(c), c)


class Peephole(Cell):
    """One product on the joined input, and gates that are changed in place."""

    states = 2

    def build(self, inputs, hidden):
        self.linear, self.peep = nn.Linear(inputs + hidden, 4 * hidden), weight(3, hidden)

    def forward(self, x, state):
        h, c = state
        i, f, g, o = self.linear(torch.cat((x, h), dim=-1)).view(len(x), 4, -1).unbind(1)
        kept = torch.addcmul(f, self.peep[1], c).sigmoid_() * c
        kept += (i + self.peep[0] * c).sigmoid_() * g.tanh()
        return (o + self.peep[2] * kept).sigmoid() * F.hardtanh(kept), kept


class Multiplicative(Cell):
    """mLSTM, with normalised weights."""

    states = 2

    def build(self, inputs, hidden):
        self.m_x, self.m_h = nn.Linear(inputs, hidden, False), nn.Linear(hidden, hidden, False)
        self.from_x = nn.Linear(inputs, 4 * hidden)
        self.from_m = nn.utils.parametrizations.weight_norm(nn.Linear(hidden, 4 * hidden))

    def forward(self, x, state):
        z = self.from_x(x) + self.from_m(self.m_x(x) * self.m_h(state[0]))
        gates, g = z.split([3 * self.hidden, self.hidden], 1)
        i, f, o = gates.sigmoid().split(self.hidden, 1)
        c = f * state[1] + i * g.tanh()
        return o * c.tanh(), c


class Independent(Cell):
    """IndRNN: no product in the loop."""

    def build(self, inputs, hidden):
        self.w, self.u, self.b = weight(hidden, inputs), weight(hidden), weight(hidden)

    def forward(self, x, h):
        return F.relu(F.linear(x, self.w, self.b) + self.u.clamp(-1, 1).mul(h), inplace=True)


class SimpleUnit(Cell):
    """SRU, whose gates are interleaved, and whose output feeds no later step."""

    states = 2

    def build(self, inputs, hidden):
        self.w, self.v = weight(inputs, 4 * hidden), weight(2, hidden)

    def forward(self, x, state):
        u, c = (x @ self.w).view(-1, self.hidden, 4), state[1]
        forget, reset = (torch.sigmoid(u[..., k + 1] + self.v[k] * c) for k in range(2))
        c = u[..., 0] + (c - u[..., 0]) * forget
        return torch.lerp(u[..., 3] * math.sqrt(3), c, reset), c


class Minimal(Cell):
    """minGRU."""

    def build(self, inputs, hidden):
        self.both = nn.Linear(inputs, 2 * hidden)

    def forward(self, x, h):
        candidate, gate = self.both(x).chunk(2, dim=-1)
        positive = torch.where(candidate >= 0, candidate + 0.5, candidate.sigmoid())
        return torch.lerp(h, positive, gate.sigmoid())


class Exponential(Cell):
    """sLSTM, with its stabiliser."""

    states = 4

    def build(self, inputs, hidden):
        self.w, self.r = nn.Linear(inputs, 4 * hidden), nn.Linear(hidden, 4 * hidden, False)
        self.norm = nn.RMSNorm(hidden)

    def forward(self, x, state):
        h, c, n, m = state
        i, f, z, o = torch.chunk(self.w(x) + self.r(h), 4, dim=1)
        f = F.logsigmoid(f) + m
        m = torch.max(f, i)
        i, f = torch.exp(i - m), torch.exp(f - m)
        c, n = f * c + i * torch.tanh(z), f * n + i
        return self.norm(torch.sigmoid(o) * c / torch.maximum(n.abs(), torch.ones_like(n))), c, n, m


class FastWeights(Cell):
    """A matrix as part of the state."""

    def build(self, inputs, hidden):
        self.qkv = nn.Linear(inputs + hidden, 3 * hidden)

    def arguments(self, x, q, q_mask):
        return x, (q[:, 0], torch.randn(len(x), self.hidden, self.hidden)), ()

    def forward(self, x, state):
        q, k, v = self.qkv(torch.cat([x, state[0]], 1)).chunk(3, 1)
        memory = 0.9 * state[1] + torch.einsum("bi,bj->bij", v, F.normalize(k, dim=1))
        return torch.einsum("bij,bj->bi", memory, q).tanh(), memory


class Match(Cell):
    """Match-LSTM, with the token's term added to the keys before the state's."""

    states, attends = 2, True

    def build(self, inputs, hidden):
        self.w_q, self.w_p = nn.Linear(hidden, hidden, False), nn.Linear(inputs, hidden)
        self.w_r, self.v = nn.Linear(hidden, hidden, False), weight(hidden)
        self.cell = nn.LSTMCell(inputs + hidden, hidden)

    def forward(self, x, state, q, mask):
        g = (
            self.w_q(q)
            + self.w_p(x).unsqueeze(1).expand_as(q)
            + self.w_r(state[0][:, None].expand_as(q))
        )
        alpha = F.softmax(g.tanh() @ self.v - 1e30 * (1 - mask.to(g.dtype)), dim=-1)
        return self.cell(torch.cat([x, (alpha.unsqueeze(-1) * q).sum(1)], 1), state)


class Concatenating(Cell):
    """Additive attention as tutorials write it: the state is repeated beside each key."""

    attends = True

    def build(self, inputs, hidden):
        self.attention, self.v = nn.Linear(2 * hidden, hidden), nn.Linear(hidden, 1, False)
        self.cell = nn.GRUCell(inputs + hidden, hidden)

    def forward(self, x, h, q, mask):
        joined = torch.cat((h.unsqueeze(1).repeat(1, q.shape[1], 1), q), dim=2)
        scores = self.v(torch.tanh(self.attention(joined)))
        weights = scores.masked_fill_(mask.unsqueeze(2) == 0, -1e10).softmax(dim=1)
        return self.cell(torch.cat((x, torch.bmm(q.transpose(1, 2), weights).squeeze(2)), 1), h)


class DotProduct(Cell):
    """Luong's attention, and torch's own beside it."""

    attends = True

    def build(self, inputs, hidden):
        self.cell, self.out = nn.GRUCell(inputs, hidden), nn.Linear(3 * hidden, hidden)

    def forward(self, x, h, q, mask):
        h = self.cell(x, h)[:, None]
        scores = torch.matmul(h, q.transpose(1, 2)) / math.sqrt(self.hidden)
        weights = torch.where(mask[:, None], scores, float("-inf")).log_softmax(-1).exp()
        other = F.scaled_dot_product_attention(h.tanh(), q, q, attn_mask=mask[:, None])
        return F.gelu(self.out(torch.cat([h, weights @ q, other], -1))).squeeze(1)


class Delayed(Cell):
    """States that swap, stay, become the input, or become a constant."""

    states = 6

    def build(self, inputs, hidden):
        self.linear = nn.Linear(hidden, hidden)

    def forward(self, x, state):
        h, a, b, same, last, constant = state
        h = self.linear(a * same + last).tanh() + constant - h.detach() / 2
        return h, b, a, same, x[:, : self.hidden], torch.ones_like(h)


FUSED = cells.CELLS | {
    kind.__name__: kind
    for kind in (
        *(Stack, HandNormalised, Peephole, Multiplicative, Independent, SimpleUnit, Minimal),
        *(Exponential, FastWeights, Match, Concatenating, DotProduct, Delayed),
    )
}
