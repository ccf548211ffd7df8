"""Stand-ins for the recurrent layers, which a trace would unroll to its example's length.

Everything else in a model is traced as the plain PyTorch of the reference back end. So a new model
exports as it is, and a new kind of recurrent layer needs one entry in `_STAND_INS`.
"""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from iterqa_fast.nn import BiGRU, BiLSTM, MatchLSTM
from iterqa_fast.nn.drop_in import DropIn
from iterqa_fast.ops._dispatch.context import use_backend
from iterqa_fast.ops.cells import GRU, LSTM, Cell
from iterqa_fast.ops.layout import Layout, Padder


class _OnnxRecurrence(torch.autograd.Function):
    """One node of ONNX's LSTM or GRU, in both directions: x [T, B, I] -> [T, 2, B, H]."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, w: Tensor, r: Tensor, b: Tensor, lengths: Tensor, op: str, hidden: int
    ) -> Tensor:
        return x.new_zeros(x.shape[0], 2, x.shape[1], hidden)  # A trace needs only the shape.

    @staticmethod
    def symbolic(graph: Any, *arguments: Any) -> Any:
        *inputs, op, hidden = arguments
        options = {"linear_before_reset_i": 1} if op == "GRU" else {}
        return graph.op(op, *inputs, hidden_size_i=hidden, direction_s="bidirectional", **options)


class _Recurrent:
    """A stack of bidirectional layers."""

    def __init__(self, original: Any, cell: Cell) -> None:
        self.op, self.hidden_size = cell.name.upper(), original.hidden_size
        self.layers = []

        def stacked(name: str) -> Tensor:
            both = torch.stack([getattr(original, name), getattr(original, f"{name}_reverse")])
            blocks = both.detach().unflatten(1, (cell.blocks, -1))
            return blocks[:, list(cell.onnx_order)].flatten(1, 2)

        for n in range(original.num_layers):
            biases = torch.cat([stacked(f"bias_ih_l{n}"), stacked(f"bias_hh_l{n}")], 1)
            weights = [stacked(f"weight_ih_l{n}"), stacked(f"weight_hh_l{n}"), biases]
            self.layers.append(weights)

    def on_rows(self, x: Tensor, layout: Layout) -> Tensor:
        padder = Padder(layout, x)
        x = padder.pad(x).transpose(0, 1)
        lengths = padder.lengths.clamp(min=1).int()  # Runtimes differ over an empty sequence.
        for weights in self.layers:
            y = _OnnxRecurrence.apply(x, *weights, lengths, self.op, self.hidden_size)
            x = torch.cat([y[:, 0], y[:, 1]], 2)
        return padder.unpad(x.transpose(0, 1))


def _match_steps(
    inputs: Tensor,
    real: Tensor,
    keys: Tensor,
    values: Tensor,
    q_real: Tensor,
    w_h: Tensor,
    w_score: Tensor,
) -> Tensor:
    """Match-LSTM's time loop, with its two directions side by side. Returns h [M, 2, B, H].

    It takes the passage's projection [M, 2, B, 5H] and mask [M, 2, B, 1], the question's keys
    [2, B, N, H], values [2, B, N, 4H] and mask [B, 1, N], w_h [2, H, 5H] and w_score [2, 1, H, 1].
    """
    hidden = w_h.shape[1]
    h = c = torch.zeros_like(inputs[0, :, :, :hidden])
    outputs = []
    for t in range(inputs.shape[0]):
        z = inputs[t] + h @ w_h
        scores = torch.tanh(keys + z[:, :, 4 * hidden :].unsqueeze(2)) @ w_score
        alpha = (scores.transpose(2, 3) - 1e30 * (1 - q_real)).softmax(3) * q_real
        gates = z[:, :, : 4 * hidden] + (alpha @ values)[:, :, 0]
        i, f = gates[:, :, :hidden], gates[:, :, hidden : 2 * hidden]
        g, o = gates[:, :, 2 * hidden : 3 * hidden], gates[:, :, 3 * hidden :]
        c = (f.sigmoid() * c + i.sigmoid() * g.tanh()) * real[t]
        h = o.sigmoid() * c.tanh()
        outputs.append(h)
    return torch.stack(outputs)


class _Matcher:
    """Match-LSTM, for which ONNX has no operator, as one of its loops."""

    def __init__(self, original: MatchLSTM) -> None:
        def by_direction(weight: Tensor) -> Tensor:
            return weight.detach().unflatten(0, (2, -1)).mT.contiguous()

        self.w_p, self.w_q = (
            by_direction(w)[:, None] for w in (original.weight_p, original.weight_q)
        )
        self.w_h = by_direction(original.weight_h)
        self.bias = original.bias.detach().view(2, 1, 1, -1)
        self.w_score = original.weight_score.detach().view(2, 1, -1, 1)
        self.gate_rows = 4 * original.hidden_size
        self.steps = torch.jit.script(_match_steps)

    def on_rows(
        self, p: Tensor, q: Tensor, p_layout: Layout, q_layout: Layout, return_weights: bool
    ) -> tuple[Tensor, None]:
        p_side, q_side = Padder(p_layout, p), Padder(q_layout, q)
        inputs = p_side.pad(p) @ self.w_p + self.bias
        real = p_side.mask.float()[:, :, None]
        question = q_side.pad(q) @ self.w_q
        h = self.steps(
            _in_step_order(inputs[0], inputs[1]),
            _in_step_order(real, real),
            question[:, :, :, self.gate_rows :],
            question[:, :, :, : self.gate_rows],
            q_side.mask.float()[:, None],
            self.w_h,
            self.w_score,
        )
        return p_side.unpad(torch.cat([h[:, 0], h[:, 1].flip(0)], 2).transpose(0, 1)), None


def _in_step_order(forward: Tensor, backward: Tensor) -> Tensor:
    """Two of [B, M, D] -> [M, 2, B, D], the second from its last token to its first."""
    return torch.stack([forward, backward.flip(1)]).permute(2, 0, 1, 3)


_STAND_INS: dict[type, Callable[[Any], Any]] = {
    BiLSTM: partial(_Recurrent, cell=LSTM),
    BiGRU: partial(_Recurrent, cell=GRU),
    MatchLSTM: _Matcher,
}


def traceable(model: nn.Module) -> nn.Module:
    """A copy of `model` whose recurrent layers become ONNX's operators. It serves only a trace."""
    model = copy.deepcopy(model).requires_grad_(False)
    for layer in model.modules():
        if stand_in := _STAND_INS.get(type(layer)):
            layer.on_rows = stand_in(layer).on_rows
        elif isinstance(layer, DropIn):  # Left to itself, it gives an exporter torch's operator.
            layer.forward = use_backend("auto")(layer.forward)  # type: ignore[method-assign]
    return model
