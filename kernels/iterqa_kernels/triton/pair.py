"""Lays a batch's passages above its questions, and compares their tokens, in one launch.

A program owns every fourth tile of one text of one example. It copies the tile's words, ids and
spellings to their rows. Then it walks the other text for the match features, and the passage for
their counts. It compares the padded inputs, so it waits for no other program, and it stores no
[M, N] table. iterqa_fast/ops/matches.py defines the features.

Limits: none on the sizes.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..contract import LONG_STEM, SHORT_STEM, WORD_MATCHES, Layout, PairCall
from .launch import Const, device_refusal, launch, power_of_two
from .tiles import SWEEP_ROWS, SWEEPERS, Matrix, Tokens, copy_rows, locate, matrix, narrow, tokens

_COMPARED = tl.constexpr(32)  # tokens of the other text at a time
_LONG_STEM, _SHORT_STEM_BITS = tl.constexpr(LONG_STEM), tl.constexpr(256**SHORT_STEM - 1)
_WORD_MATCHES = tl.constexpr(WORD_MATCHES)
_CAPITAL_A, _CAPITAL_Z, _SMALL_A = (tl.constexpr(ord(letter)) for letter in "AZa")


class Text(NamedTuple):
    """The passages or the questions."""

    layout: Layout
    words: Matrix
    ids: Any
    ids_stride: int
    spellings: Any
    spellings_stride: int
    rows_above: int  # in the outputs
    sequences_above: int


class Outputs(NamedTuple):
    words: Matrix
    lengths: Any
    starts: Any
    owners: Any
    ids: Any
    spellings: Any
    matches: Any
    letters: int  # in a row of `spellings`
    letter_tile: Const
    features: int  # in a row of `matches`
    word_matches: bool
    spelling_matches: bool


class Spellings(NamedTuple):
    """A tile's keys, or its counts, for each kind of spelling match."""

    as_written: Any
    long_stem: Any
    short_stem: Any


@triton.jit
def _ids(text: Text, b: tl.tensor, tile: Tokens) -> tl.tensor:
    return tl.load(text.ids + b * text.ids_stride + tile.t, tile.real, 0).to(tl.int64)


@triton.jit
def _first_letters(text: Text, b: tl.tensor, tile: Tokens) -> tl.tensor:
    return text.spellings + (b * text.layout.steps + tile.t) * text.spellings_stride


@triton.jit
def _spelling_keys(text: Text, b: tl.tensor, tile: Tokens) -> Spellings:
    """Numbers that only matching tokens share."""
    word = (_ids(text, b, tile) + 1) << (8 * _LONG_STEM)  # above every stem
    capitals, stem = 0 * word, 0 * word
    for k in tl.static_range(_LONG_STEM):
        letter = tl.load(_first_letters(text, b, tile) + k, tile.real, 0).to(tl.int64)
        is_capital = (letter >= _CAPITAL_A) & (letter <= _CAPITAL_Z)
        capitals += is_capital.to(tl.int64) << (8 * k)
        stem += tl.where(is_capital, letter - _CAPITAL_A + _SMALL_A, letter) << (8 * k)
    stand_in = tl.where((stem & 0xFF) == 0, word, 0)  # for the stem of a token without letters
    return Spellings(word + capitals, stand_in + stem, stand_in + (stem & _SHORT_STEM_BITS))


@triton.jit
def _equals(keys: tl.tensor, others: tl.tensor, real: tl.tensor) -> tl.tensor:
    """For each key, how many of the real others equal it."""
    return tl.sum(((keys[:, None] == others[None, :]) & real[None, :]).to(tl.int32), 1)


@triton.jit
def _count_words(ids: tl.tensor, text: Text, b: tl.tensor) -> tl.tensor:
    """How often example b's text has each of these words."""
    sequence = locate(text.layout, b)
    counts, start = tl.zeros((SWEEP_ROWS,), tl.int32), 0 * sequence.length
    while start < sequence.length:
        tile = tokens(text.layout, sequence, start, _COMPARED)
        counts += _equals(ids, _ids(text, b, tile), tile.real)
        start += _COMPARED
    return counts


@triton.jit
def _count_spellings(keys: Spellings, text: Text, b: tl.tensor) -> Spellings:
    """The same for each kind of key."""
    sequence = locate(text.layout, b)
    as_written, start = tl.zeros((SWEEP_ROWS,), tl.int32), 0 * sequence.length
    long_stem, short_stem = as_written, as_written
    while start < sequence.length:
        tile = tokens(text.layout, sequence, start, _COMPARED)
        others = _spelling_keys(text, b, tile)
        as_written += _equals(keys.as_written, others.as_written, tile.real)
        long_stem += _equals(keys.long_stem, others.long_stem, tile.real)
        short_stem += _equals(keys.short_stem, others.short_stem, tile.real)
        start += _COMPARED
    return Spellings(as_written, long_stem, short_stem)


@triton.jit
def _store_feature(pointers: tl.tensor, tile: Tokens, holds: tl.tensor, value: tl.tensor) -> None:
    values = tl.where(tile.real & holds, value, 0.0)
    tl.store(pointers, narrow(values, pointers.dtype.element_ty), tile.owned)


@triton.jit
def _compare(
    text: Text, other: Text, passage: Text, b: tl.tensor, tile: Tokens, out: Outputs
) -> None:
    column = out.matches + (text.rows_above + tile.rows) * out.features
    if out.word_matches:
        ids = _ids(text, b, tile)
        is_shared = _count_words(ids, other, b) > 0
        rarity = 1 / _count_words(ids, passage, b).to(tl.float32)
        _store_feature(column, tile, is_shared, 1.0)
        _store_feature(column + 1, tile, is_shared, rarity)
        column += _WORD_MATCHES
    if out.spelling_matches:
        counts = _count_spellings(_spelling_keys(text, b, tile), other, b)
        _store_feature(column, tile, counts.as_written > 0, 1.0)
        _store_feature(column + 1, tile, counts.long_stem > 0, 1.0)
        _store_feature(column + 2, tile, counts.short_stem > 0, 1.0)


@triton.jit
def _copy(text: Text, b: tl.tensor, tile: Tokens, out: Outputs) -> None:
    rows = text.rows_above + tile.rows
    copy_rows(text.words, tile.rows, tile.owned, out.words, rows, tile.owned)
    tl.store(out.owners + rows, tl.where(tile.real, b, text.layout.batch - 1), tile.owned)
    tl.store(out.ids + rows, _ids(text, b, tile), tile.owned)
    if out.spellings is not None:
        k = tl.arange(0, out.letter_tile)[None, :]
        sources = _first_letters(text, b, tile)[:, None] + k
        letters = tl.load(sources, tile.real[:, None] & (k < out.letters), 0)
        targets = out.spellings + rows[:, None] * out.letters + k
        tl.store(targets, letters, tile.owned[:, None] & (k < out.letters))


@triton.jit
def _sweep(text: Text, other: Text, passage: Text, sweeper: tl.tensor, out: Outputs) -> None:
    b = tl.program_id(0).to(tl.int64)
    sequence = locate(text.layout, b)
    if sweeper == 0:
        number, first = text.sequences_above + b, text.rows_above + sequence.first
        tl.store(out.lengths + number, sequence.length.to(tl.int64))
        tl.store(out.starts + number + 1, first + sequence.extent)
        tl.store(out.starts + number, first, number == 0)
    start = sweeper * SWEEP_ROWS
    while start < sequence.extent:
        tile = tokens(text.layout, sequence, start, SWEEP_ROWS)
        _copy(text, b, tile, out)
        if out.matches is not None:
            _compare(text, other, passage, b, tile, out)
        start += SWEEPERS * SWEEP_ROWS


@triton.jit
def pair_kernel(passages: Text, questions: Text, out: Outputs) -> None:
    """Grid: (B, 2 * SWEEPERS)."""
    if tl.program_id(1) < SWEEPERS:
        _sweep(passages, questions, passages, tl.program_id(1), out)
    else:
        _sweep(questions, passages, passages, tl.program_id(1) - SWEEPERS, out)


def refusal(device: torch.device, dtype: torch.dtype) -> str | None:
    return device_refusal(device)


def _text(
    layout: Layout, words: Tensor, ids: Tensor, spellings: Tensor | None, *above: int
) -> Text:
    stride = 0 if spellings is None else spellings.stride(0)
    return Text(layout, matrix(words), ids, ids.stride(0), spellings, stride, *above)


def forward(call: PairCall) -> None:
    (p_layout, q_layout, *asked), given, filled = call.spec, call.inputs, call.outputs
    passages = _text(p_layout, given.p, given.p_ids, given.p_spellings, 0, 0)
    above = len(given.p), p_layout.batch
    questions = _text(q_layout, given.q, given.q_ids, given.q_spellings, *above)
    letters, features = (0 if x is None else x.shape[1] for x in (filled.spellings, filled.matches))
    sizes = letters, power_of_two(letters, 1), features
    out = Outputs(matrix(filled.words), *filled[1:], *sizes, *asked)
    launch(pair_kernel, (p_layout.batch, 2 * SWEEPERS.value), given.p, passages, questions, out)
