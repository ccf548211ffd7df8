"""Calls to compile, in a process whose Triton does not interpret.

`python -m tests.triton_kernels.cases 90 lstm 50 float32` prints what each kernel of one takes.
"""

import os
import sys
from functools import partial

import torch

import iterqa_fast as iq
from bench.cells import CELLS
from iterqa_fast.ops import layout
from iterqa_fast.ops.attention import attention_rows
from iterqa_fast.ops.cells import GRU, LSTM
from iterqa_fast.ops.dropout import dropout_rows
from iterqa_fast.ops.embed import Texts, embed
from iterqa_fast.ops.interaction import interaction
from iterqa_fast.ops.layout import ragged
from iterqa_fast.ops.newton_schulz import NewtonSchulz
from iterqa_fast.ops.pair import Text, pair_up
from iterqa_fast.ops.recurrence import recurrence


def _empty(dtype, *shape):
    return torch.empty(shape, dtype=dtype, requires_grad=True)


def _differentiate(outputs):
    outputs = [y for y in outputs if y is not None]
    torch.autograd.backward(outputs, [torch.empty_like(y) for y in outputs])


def _ragged(batch, steps):
    return ragged(torch.full([batch], steps), steps).layout


def _weights(cell, dtype, inputs, hidden, directions):
    rows = cell.blocks * hidden
    shapes = [(rows, inputs), (rows, hidden), (rows,), (rows,)]
    return [[_empty(dtype, *shape) for shape in shapes] for _ in range(directions)]


def _ragged_layer(cell, hidden, dtype, batch, m, n):
    """As the models call it."""
    x, weights = _empty(dtype, batch * m, 4 * hidden), _weights(cell, dtype, 4 * hidden, hidden, 2)
    _differentiate(recurrence(cell, x, _ragged(batch, m), weights, final_states=False)[:1])


def _drop_in(cell, hidden, dtype, x, at):
    """As the drop-in layer calls it: with a state, and float32 weights as under autocast."""
    weights = _weights(cell, torch.float32, x.shape[-1], hidden, 2)
    state = [_empty(dtype, 2, at.batch, hidden) for _ in cell.state]
    with torch.autocast("cpu", dtype, enabled=dtype != torch.float32):
        y, final = recurrence(cell, x, at, weights, state)
    _differentiate([y, *final])


def _packed_layer(cell, hidden, dtype, batch, m, n):
    x = _empty(dtype, batch * m, 75)
    _drop_in(cell, hidden, dtype, x, layout.packed(torch.full([m], batch), batch * m, x.device))


def _compact_layer(cell, hidden, dtype, batch, m, n):
    """A grid with padding, and its lengths on the host."""
    x = _empty(dtype, batch, m + 1, 75)
    _drop_in(cell, hidden, dtype, x, layout.padded("lengths", [m] * batch, x))


def _inference(cell, hidden, dtype, batch, m, n):
    x, weights = _empty(dtype, batch, m, 100), _weights(cell, dtype, 100, hidden, 1)
    with torch.no_grad():
        recurrence(cell, x, layout.padded("lengths", [m] * batch, x), weights)


lstm, gru = partial(_ragged_layer, LSTM), partial(_ragged_layer, GRU)
packed_lstm, packed_gru = partial(_packed_layer, LSTM), partial(_packed_layer, GRU)
compact_lstm, compact_gru = partial(_compact_layer, LSTM), partial(_compact_layer, GRU)
lstm_inference, gru_inference = partial(_inference, LSTM), partial(_inference, GRU)


def coattention(width, dtype, batch, m, n):
    masks = [torch.ones(batch, steps, dtype=torch.bool) for steps in (m, n)]
    p, q = _empty(dtype, batch, m, width), _empty(dtype, batch, n, width)
    _differentiate(iq.ops.coattention(p, q, *masks))


def joined_attention(width, dtype, batch, m, n):
    """As the models call it, in one direction."""
    p, q = _empty(dtype, batch * m, width), _empty(dtype, batch * n, width)
    at = _ragged(batch, m), _ragged(batch, n)
    _differentiate(attention_rows(p, q, *at, both=False, join=True))


def general_attention(width, dtype, batch, m, n):
    """With every option."""
    p, p_values, q, q_values = (_empty(dtype, batch, steps, width) for steps in (m, m, n, n))
    biases = {"p_bias": _empty(dtype, batch, m), "q_bias": _empty(dtype, batch, n)}
    options = {"p_values": p_values, "q_values": q_values, "scale": 0.5, "row_max": True}
    _differentiate(iq.ops.attention(p, q, **biases, **options))


def match_lstm(hidden, dtype, batch, m, n):
    p, q = _empty(dtype, batch, m, hidden), _empty(dtype, batch, n, hidden)
    _differentiate([iq.nn.MatchLSTM(hidden, hidden).to(dtype)(p, q, [m] * batch, [n] * batch)])


def _any_cell(name, hidden, dtype, batch, m, n):
    cell, mask = CELLS[name](hidden, hidden), torch.ones(batch, n, dtype=torch.bool)
    x, q = _empty(dtype, batch, m, hidden), _empty(dtype, batch, n, hidden)
    xs, state, context = cell.arguments(x, q, mask)
    _differentiate(iq.ops.scan(cell, xs, state, *context, lengths=[m] * batch)[:1])


normalised_cell = partial(_any_cell, "layer-norm LSTM")
gated_cell = partial(_any_cell, "gated attention")


def spans(max_len, dtype, batch, m, n):
    logits = _empty(dtype, batch, m), _empty(dtype, batch, m)
    mask = torch.ones(batch, m, dtype=torch.bool)
    iq.ops.span_loss(*logits, [0] * batch, [0] * batch, mask).backward()
    iq.ops.best_spans(*logits, mask, max_len, top_k=n)


def embedding(width, dtype, batch, m, n):
    both = [Texts(torch.zeros(batch, t).long(), torch.full([batch], t), None) for t in (m, n)]
    embed(torch.empty(9, width, dtype=dtype), *both)


def pairing(width, dtype, batch, m, n):
    def text(steps):
        words, ids = (
            torch.empty(batch * steps, width, dtype=dtype),
            torch.empty(batch, steps).long(),
        )
        at = ragged(torch.full([batch], steps), steps)
        return Text(words, at, ids, torch.empty(batch, steps, 16, dtype=torch.uint8))

    pair_up(text(m), text(n), word_matches=True, spelling_matches=True)


def pointwise(width, dtype, batch, m, n):
    x, upper, lower = (_empty(dtype, batch * steps, width) for steps in (m + n, m, n))
    x = dropout_rows(x, 0.15, torch.zeros(len(x), dtype=torch.int64), batch)
    _differentiate([interaction(x, upper, lower)])


def orthogonalising(width, dtype, batch, m, n):
    matrices = [torch.empty(shape, dtype=dtype) for shape in batch * [(m, width), (width, n)]]
    NewtonSchulz(matrices)(matrices)


def compile_case(capability, case, size, precision, shapes=((3, 40, 9),)):
    """Launches a case at each (B, M, N). Returns its kernels' resources, and the launch count."""
    os.environ.pop("TRITON_INTERPRET", None)
    from tests.triton_kernels import stub_driver

    stub_driver.install(stub_driver.StubDriver(capability))
    torch.backends.cuda.matmul.fp32_precision = "tf32" if precision == "tf32" else "ieee"
    dtype = torch.float32 if precision == "tf32" else getattr(torch, precision)
    with iq.use_backend("triton"):
        for shape in shapes:
            globals()[case](size, dtype, *shape)
    kernels = [stub_driver.resources(kernel) for kernel in stub_driver.compiled_kernels()]
    return kernels, len(stub_driver.launched)


if __name__ == "__main__":
    capability, case, size, precision = sys.argv[1:]
    print(*compile_case(int(capability), case, int(size), precision)[0], sep="\n")
