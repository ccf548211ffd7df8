"""A tiny call of each op, checked against the reference. Each takes a target, a dtype and sizes.

Padding holds NaN, and all that has a gradient runs forward and backward.
"""

import torch
from torch.nn.utils.rnn import pack_padded_sequence

import iterqa_fast as iq
from iterqa_fast.ops import layout
from iterqa_fast.ops.attention import attention_rows
from iterqa_fast.ops.embed import Texts, embed
from iterqa_fast.ops.layout import ragged
from tests import targets
from tests.ops import (
    test_attention,
    test_interaction,
    test_match_lstm,
    test_newton_schulz,
    test_pair,
    test_recurrence,
    test_shared_dropout,
    test_spans,
)
from tests.scan import test_operators
from tests.scan.cells import FUSED
from tests.scan.helpers import Problem

TF32_TOLERANCE = 4 * 2**-10  # it has the precision of float16


def _check(target, dtype, op, function, inputs):
    if dtype == torch.float32:
        targets.check(target, op, function, inputs)
    else:
        targets.check_16_bit(target, op, function, inputs, dtype)


def _packed(x, lengths, **rest):
    pack = pack_padded_sequence(x, lengths, batch_first=True)
    at = layout.packed(pack.batch_sizes, len(pack.data), x.device)
    return test_recurrence.run_rows(pack.data, at, **rest)


def _ragged(x, lengths, **rest):
    """As the models call it: with spare rows, and with lengths that the host does not read."""
    at = ragged(lengths, x.shape[1], int(lengths.sum()) + 3)
    rows = torch.cat([x.flatten(0, 1), x.new_ones(1, x.shape[2])])[at.places]
    return test_recurrence.run_rows(rows, at.layout, **rest)


def _layer(target, dtype, cell, hidden, form, lengths):
    """`form` is "padded", "packed", "ragged", or "one_direction", which halves the work."""
    function = {"packed": _packed, "ragged": _ragged}.get(form, test_recurrence.run)
    directions = 1 if form == "one_direction" else 2
    inputs = test_recurrence.problem(lengths, max(lengths), 8, hidden, directions, cell=cell)
    _check(target, dtype, cell, function, inputs)


def lstm(target, dtype, hidden, form="padded", lengths=(3, 2)):
    _layer(target, dtype, "lstm", hidden, form, lengths)


def gru(target, dtype, hidden, form="padded", lengths=(3, 2)):
    _layer(target, dtype, "gru", hidden, form, lengths)


def match_lstm(target, dtype, hidden, p_lengths=(3, 2), q_lengths=(2, 5)):
    inputs = test_match_lstm.problem(p_lengths, q_lengths, hidden, 8)
    _check(target, dtype, "match_lstm", test_match_lstm.run, inputs)


def cell(target, dtype, name, hidden):
    problem = Problem(FUSED[name], (2, 0, 3), 3, sizes=(8, hidden), n=11, reverse=True)
    _check(target, dtype, "scan", problem.function, problem.inputs)


def every_operator(target, dtype):
    function = test_operators.one_step(test_operators.every_operator)
    _check(target, dtype, "scan", function, test_operators.rows(1))


def coattention(target, dtype, width, p_lengths=(35, 4), q_lengths=(3, 9)):
    inputs = test_attention.problem(p_lengths, q_lengths, width)
    _check(target, dtype, "attention", iq.ops.coattention, inputs)


def coattention_in_tf32(target, dtype, width):
    inputs = test_attention.problem((35, 4), (3, 9), width)
    matmul = torch.backends.cuda.matmul
    before, matmul.fp32_precision = matmul.fp32_precision, "tf32"
    try:
        with target.running("attention"):
            got = targets.evaluate(iq.ops.coattention, inputs, dtype)
    finally:
        matmul.fp32_precision = before
    targets.assert_close(got, targets.reference(iq.ops.coattention, inputs), TF32_TOLERANCE)


def general_attention(target, dtype, width):
    """With values, biases, a scale, row maxima and an empty question."""
    inputs = test_attention.problem((35, 4, 2), (3, 18, 0), width, general=True)
    _check(target, dtype, "attention", test_attention.general, inputs)


def joined_attention(target, dtype, width):
    """As the models call it."""

    def joined(p, q):
        at_p, at_q = (
            ragged(torch.tensor([18, 0, 5]), 18, 26),
            ragged(torch.tensor([3, 2, 6]), 6, 12),
        )
        return attention_rows(p, q, at_p.layout, at_q.layout, scale=width**-0.5, join=True)

    inputs = {"p": torch.randn(26, width), "q": torch.randn(12, width)}
    _check(target, dtype, "attention", joined, inputs)


def span_loss(target, dtype, steps):
    inputs = test_spans.problem([steps, 2, 0], steps, [3, 0, 0], [steps - 1, 1, 0])
    _check(target, dtype, "span_loss", test_spans.loss, inputs)


def best_spans(target, dtype, steps):
    start, end = torch.randint(-50, 50, [2, steps]).float().tolist()
    test_spans.search(target, start, end, [t != 20 for t in range(steps)], 20, 3, dtype)


def embedding(target, dtype, width):
    vectors = torch.randn(7, width).to(dtype)
    passages = Texts(torch.randint(10, (3, 20)), torch.tensor([20, 0, 4]), 30)
    questions = Texts(torch.randint(10, (3, 3)).int(), torch.tensor([1, 3, 2]), 6)

    def laid_out():
        both = embed(vectors, passages, questions)
        return [x.tolist() for y, at in both for x in (y, at.places, at.layout.starts)]

    with target.running("embed"):
        got = laid_out()
    with iq.use_backend("reference"):
        assert got == laid_out()


def pairing(target, dtype, width):
    test_pair.check(target, *test_pair.texts([35, 0], [3, 2], width, dtype))


def word_matches(target, dtype):
    test_pair.test_the_matches_alone_need_no_words(target)


def interaction(target, dtype, width):
    _check(
        target, dtype, "interaction", test_interaction.run, test_interaction.problem(9, 4, width)
    )


def shared_dropout(target, dtype, width):
    test_shared_dropout.check(target, torch.randn(11, width).to(dtype), 0.15)


def newton_schulz(target, dtype, *shapes):
    test_newton_schulz.check(target, [torch.randn(shape).to(dtype) for shape in shapes])
