"""A batch's passages above its questions in one matrix, with what each token knows of the other.

In plain PyTorch this is some sixty small operators, which on a GPU are as many launches.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from iterqa_kernels.contract import LONG_STEM, Layout, PairCall, PairInputs, PairSpec

from . import matches
from ._dispatch import backends, gate, probes
from ._dispatch.gate import TensorType
from ._dispatch.op import Op, Signature
from .layout import Ragged, ragged


class Text(NamedTuple):
    """The passages or the questions."""

    words: Tensor  # [Rp, E] or [Rq, E]
    at: Ragged
    ids: Tensor  # [B, T] int32 or int64
    spellings: Tensor | None = None  # [B, T, L] uint8


class Tokens(NamedTuple):
    """Both texts, in R = Rp + Rq rows. A spare row has zeros for its id, spelling and matches."""

    words: Tensor  # [R, E]
    layout: Layout  # of 2B sequences
    owners: Tensor  # [R]: each row's example
    ids: Tensor  # [R] int64
    spellings: Tensor | None  # [R, L] uint8
    matches: Tensor | None  # [R, F], in the words' dtype


def _signature(backend: str, spec: PairSpec, inputs: PairInputs, save: bool) -> Signature:
    p, q, p_ids, q_ids, spellings, _ = inputs
    batch, rows, width = spec.p_layout.batch, p.shape[0] + q.shape[0], p.shape[1]
    padded = [(batch, layout.steps) for layout in (spec.p_layout, spec.q_layout)]
    letters = 0 if spellings is None else spellings.shape[-1]
    features = matches.width(spec.word_matches, spec.spelling_matches)
    given: list[TensorType] = [((x.shape[0], width), p.dtype) for x in (p, q)]
    given += [(shape, ids.dtype) for shape, ids in zip(padded, (p_ids, q_ids))]
    given += [((*shape, letters), torch.uint8) if letters else None for shape in padded]
    filled: list[TensorType] = [((rows, width), p.dtype)]
    filled += [((count,), torch.int64) for count in (2 * batch, 2 * batch + 1, rows, rows)]
    filled.append(((rows, letters), torch.uint8) if letters else None)
    filled.append(((rows, features), p.dtype) if features else None)
    return Signature(given, filled)


def _admit(spec: PairSpec, inputs: PairInputs) -> None:
    gate.admit_texts(spec, inputs)
    spellings = inputs.p_spellings
    if spec.spelling_matches and (spellings is None or spellings.shape[-1] < LONG_STEM):
        raise RuntimeError(f"spelling matches need spellings of at least {LONG_STEM} letters")


def _probe(batch: probes.Batch) -> probes.Problem:
    size, m, n = batch.sizes
    numbers = torch.arange(size * m, device=batch.p_lengths.device).view(size, m)
    places = torch.arange(2 * LONG_STEM, device=numbers.device)
    is_capital = (numbers[:, :, None] + places) % 7 == 0
    letters = ord("a") + numbers[:, :, None] % 11 * places // 8 - 32 * is_capital
    texts = []
    for lengths, steps, words in ((batch.p_lengths, m, 13), (batch.q_lengths, n, 17)):
        at = ragged(lengths, steps, int(lengths.sum()) + 7)
        texts.append((at, numbers[:, -steps:] % words, letters[:, :steps].to(torch.uint8)))

    def function(*words: Tensor) -> list[Any]:
        p, q = (Text(rows.detach(), *rest) for rows, rest in zip(words, texts))
        rows, layout, *rest = pair_up(p, q, word_matches=True, spelling_matches=True)
        return [rows, layout.lengths, layout.starts, *rest]

    shapes = [(len(at.places), probes.WIDTH) for at, _, _ in texts]
    return probes.Problem(function, batch.random(0.5, *shapes))


_op = Op("pair", PairCall, _signature, _admit, _probe)


def _layout(p: Layout, q: Layout, lengths: Tensor, starts: Tensor) -> Layout:
    # The greater of the two, written so that a trace does not freeze which that is.
    steps = (p.steps + q.steps + abs(p.steps - q.steps)) // 2
    return Layout(2 * p.batch, steps, lengths=lengths, starts=starts)


def stacked(at_p: Ragged, at_q: Ragged) -> tuple[Layout, Tensor]:
    """The `layout` and the `owners` alone, in plain PyTorch."""
    p, q = at_p.layout, at_q.layout
    assert p.lengths is not None and p.starts is not None  # noqa: PT018
    assert q.lengths is not None and q.starts is not None  # noqa: PT018
    lengths = torch.cat([p.lengths, q.lengths])
    starts = torch.cat([p.starts, q.starts[1:] + at_p.places.shape[0]])
    return _layout(p, q, lengths, starts), torch.cat([at_p.owners(), at_q.owners()])


def _plain(p: Text, q: Text, word_matches: bool, spelling_matches: bool) -> Tokens:
    p_places = p.at.layout.batch * p.at.layout.steps + 1  # the last is that of its spare rows
    places = torch.cat([p.at.places, q.at.places + p_places])

    def gather(of_p: Tensor, of_q: Tensor) -> Tensor:
        """[B, M, K] and [B, N, K] -> [R, K]."""
        spare = of_q.new_zeros(1, of_q.shape[2])
        padded = torch.cat([of_p.flatten(0, 1), spare, of_q.flatten(0, 1), spare])
        return padded.index_select(0, places)

    ids, spellings, found = gather(p.ids[:, :, None], q.ids[:, :, None])[:, 0].long(), None, None
    if p.spellings is not None and q.spellings is not None:
        spellings = gather(p.spellings, q.spellings)
    if word_matches or spelling_matches:
        compared = spellings if spelling_matches else None
        found = gather(*matches.features(p.at, q.at, ids, compared, words=word_matches))
        found = found.to(p.words.dtype)
    return Tokens(torch.cat([p.words, q.words]), *stacked(p.at, q.at), ids, spellings, found)


def pair_up(p: Text, q: Text, *, word_matches: bool, spelling_matches: bool) -> Tokens:
    """The passages' rows above the questions', with the kinds of `matches` that are asked for."""
    inputs = PairInputs(p.words, q.words, p.ids, q.ids, p.spellings, q.spellings)
    backend = backends.choose("pair", p.words.device, p.words.dtype, tensors=inputs)
    trains = p.words.requires_grad or q.words.requires_grad
    if backend == "reference" or trains or not p.ids.shape[0]:
        return _plain(p, q, word_matches, spelling_matches)
    spec = PairSpec(p.at.layout, q.at.layout, word_matches, spelling_matches)
    words, lengths, starts, *rest = _op(backend, spec, inputs)
    return Tokens(words, _layout(p.at.layout, q.at.layout, lengths, starts), *rest)
