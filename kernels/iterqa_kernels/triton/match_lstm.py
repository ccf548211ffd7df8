"""Match-LSTM as a program for the kernels of scan.py, with both directions in one launch.

torch projects the passage and the question before the loop, and multiplies the gradients after it.
All of it is float32. `saved.gates` holds what each direction's program saves; `cells` is not used.
"""

import functools
import math

import torch
from torch import Tensor
from torch.nn import functional

from ..contract import Layout, MatchLstmCall
from ..scan import passes
from ..scan.values import Program, apply, greatest, linear, source, total, where
from . import scan
from .launch import device_refusal

MAX_HIDDEN = 256

_Z, _W_H, _VALUES, _KEYS, _W_SCORE, _MASK = range(6)  # the program's inputs


def refusal(device: torch.device, dtype: torch.dtype, hidden: int, question: int) -> str | None:
    if hidden > MAX_HIDDEN:
        return f"it takes hidden sizes up to {MAX_HIDDEN}; got {hidden}"
    return device_refusal(device)


def saved_width(hidden: int, question: int) -> int:
    """At most: h, c, z, the weighted values, the scores, and their maximum and sum."""
    return 11 * hidden + _padded(question) + 2


def _padded(question: int) -> int:
    """Rows and memories have different programs, so a question is never a single row."""
    return question + 2


@functools.lru_cache(256)
def _program(hidden: int, n: int) -> Program:
    """Its outputs are h and alpha."""
    h, c, mask = source("state", 0, hidden), source("state", 1, hidden), source("fixed", _MASK, n)
    values = source("fixed", _VALUES, n * 4 * hidden).view(n, 4 * hidden)
    keys = source("fixed", _KEYS, n * hidden).view(n, hidden)
    z = source("token", _Z, 5 * hidden) + linear(h, _W_H, 5 * hidden)
    energies = apply("tanh", keys + z.view(1, hidden, 4 * hidden))
    scores = total(energies * source("fixed", _W_SCORE, hidden), (n, 1)).view(1, n)
    top = apply("detach", greatest(where(mask, scores, -math.inf), (1, 1)))
    weights = apply("exp", where(mask, scores - top, -math.inf))
    alpha = weights / (total(weights, (1, 1)) + apply("eq", top, -math.inf))  # 0 without a question
    gates = z.view(1, 4 * hidden) + total(alpha.view(n, 1) * values, (1, 4 * hidden))
    i, f, g, o = (
        apply("tanh" if k == 2 else "sigmoid", gates.view(1, hidden, k * hidden)) for k in range(4)
    )
    next_c = f * c + i * g
    next_h = o * apply("tanh", next_c)
    return Program((h, c), (next_h, next_c), (next_h, alpha))


class _Text:
    """The passages or the questions, [R, I], with zeros as padding."""

    def __init__(self, layout: Layout, x: Tensor, steps: int) -> None:
        b, t = (torch.arange(size, device=x.device) for size in (layout.batch, steps))
        first, limit = b * layout.batch_stride, torch.full_like(b, layout.steps)
        if layout.starts is not None:
            first, limit = layout.starts[:-1], limit.minimum(layout.starts.diff())
        lengths = limit if layout.lengths is None else limit.minimum(layout.lengths)
        self.mask = t < lengths[:, None]  # [B, steps]
        # Padding goes to one spare row.
        self.rows = torch.where(self.mask, first[:, None] + t * layout.step_stride, len(x))
        is_real = self.mask.new_zeros(len(x) + 1).index_fill_(0, self.rows.flatten(), True)
        self.x = torch.where(is_real[:-1, None], x.float(), 0)


def _texts(call: MatchLstmCall) -> tuple[_Text, _Text]:
    (p_layout, q_layout), (p, q, *_) = call.spec, call.inputs
    return _Text(p_layout, p, p_layout.steps), _Text(q_layout, q, _padded(q_layout.steps))


def _jobs(call: MatchLstmCall, question: _Text, z: Tensor, v: Tensor) -> list[passes.Job]:
    (batch, n), hidden = question.mask.shape, call.inputs.w_h.shape[1]
    v, zeros, jobs = functional.pad(v, (0, 0, 0, 1))[question.rows], z.new_zeros(batch, hidden), []
    directions = z.chunk(2, 1), call.inputs.w_h.float().chunk(2), v.chunk(2, 2)
    for k, (own_z, w_h, own_v) in enumerate(zip(*directions)):
        values, keys = (x.flatten(1).contiguous() for x in own_v.split(4 * hidden, 2))
        w_score = call.inputs.w_score[k].float().expand(batch, -1)
        inputs = [own_z, w_h.T, values, keys, w_score, question.mask.float()]
        jobs.append(passes.Job(_program(hidden, n), bool(k), inputs, [zeros, zeros]))
    return jobs


def forward(call: MatchLstmCall) -> None:
    (passage, question), inputs, saved = _texts(call), call.inputs, call.saved
    with torch.autocast(inputs.p.device.type, enabled=False):
        z = functional.linear(passage.x, inputs.w_p.float(), inputs.bias.float())
        v = functional.linear(question.x, inputs.w_q.float())
    tokens, saves = passes.Tokens(call.spec.p_layout, len(z), True), saved.gates is not None
    for k, job in enumerate(passes.forward(scan.run, tokens, _jobs(call, question, z, v), saves)):
        h, alpha, *rows = job.outputs
        call.outputs.y.chunk(2, 1)[k].copy_(h)
        if saves:
            saved.alpha.tensor_split(2, 1)[k].copy_(alpha[:, : call.spec.q_layout.steps])
            saved.gates.chunk(2, 1)[k][:, : rows[0].shape[1]].copy_(rows[0])
    if saves:
        saved.v.copy_(v)


def backward(call: MatchLstmCall) -> None:
    (passage, question), inputs, saved = _texts(call), call.inputs, call.saved
    n, hidden, rows = question.mask.shape[1], inputs.w_h.shape[1], len(inputs.p)
    jobs = _jobs(call, question, saved.v.new_empty(0, 10 * hidden), saved.v)  # z is saved
    dy = saved.v.new_zeros(rows, 2 * hidden) if call.d_outputs.y is None else call.d_outputs.y
    needed = (True, call.d_inputs.w_h is not None, True, True, True, False)
    seeds = [
        passes.Seeds(own, d.float(), jobs[0].states, needed)
        for own, d in zip(saved.gates.chunk(2, 1), dy.chunk(2, 1))
    ]
    with torch.autocast(inputs.p.device.type, enabled=False):
        tokens = passes.Tokens(call.spec.p_layout, rows, True)
        found = passes.backward(scan.run, tokens, jobs, seeds)

        def both(*numbers: int) -> list[Tensor]:
            return [d for each in found for k in numbers if (d := each[k]) is not None]

        dz = torch.cat(both(_Z), 1)
        padded = torch.cat([d.unflatten(1, (n, -1)) for d in both(_VALUES, _KEYS)], 2)
        dv = dz.new_zeros(len(inputs.q) + 1, 10 * hidden)
        dv = dv.index_copy_(0, question.rows.flatten(), padded.flatten(0, 1))[:-1]
        gradients = (
            lambda: dz @ inputs.w_p.float(),
            lambda: dv @ inputs.w_q.float(),
            lambda: dz.T @ passage.x,
            lambda: dv.T @ question.x,
            lambda: torch.cat(both(_W_H), 1).T,
            lambda: dz.sum(0),
            lambda: torch.stack(both(_W_SCORE)).sum(1),
        )
        for d, gradient in zip(call.d_inputs, gradients):
            if d is not None:
                d.copy_(gradient())
