"""Inputs that tell a token whether the other text has it too."""

import torch
from torch import Tensor

from .pair import Pair

WORD_MATCHES = 2
SPELLING_MATCHES = 3

_LONG_STEM, _SHORT_STEM = 5, 3


def features(pair: Pair, ids: Tensor, spellings: Tensor | None, *, words: bool) -> list[Tensor]:
    """Each row's id [R], and perhaps its spelling [R, L] -> float32 columns [R, ...].

    With `words`: whether the other text has the word, and the same over its count in the passage.
    With spellings: whether it has the word with the same capitals, a word with the same first five
    letters, and one with the same first three. Those are stems that need no knowledge of the
    language.
    """
    keys = [ids.long()] if words else []
    if spellings is not None:
        keys += _spelling_keys(ids.long(), spellings)
    p_keys, q_keys = pair.split(torch.stack(keys, 1))
    p_keys, q_keys = pair.at_p.scatter(p_keys.T, -1), pair.at_q.scatter(q_keys.T, -2)
    same = q_keys.unsqueeze(3) == p_keys.unsqueeze(2)  # [K, B, N, M], and false at padding
    columns = []
    if words:
        counts = pair.gather(*_passage_counts(same[0].float()))
        occurs = counts.clamp(max=1)
        columns += [occurs, occurs / counts.clamp(min=1)]
    if spellings is not None:
        spelt = same[-SPELLING_MATCHES:]
        columns.append(pair.gather(*(spelt.any(dim).permute(1, 2, 0) for dim in (2, 3))).float())
    return columns


def _passage_counts(same: Tensor) -> tuple[Tensor, Tensor]:
    """[B, N, M] -> [B, M, 1] and [B, N, 1]: how often the passage has each shared word."""
    q_counts = same.sum(2, keepdim=True)
    p_counts = (same * q_counts).sum(1) / same.sum(1).clamp(min=1)
    return p_counts.unsqueeze(2), q_counts


def _spelling_keys(ids: Tensor, spellings: Tensor) -> list[Tensor]:
    """For each kind of match, a number [R] that only matching tokens share."""
    letters = spellings[:, :_LONG_STEM].long()
    places = torch.pow(256, torch.arange(_LONG_STEM, device=ids.device))
    capitals = (letters.clamp(ord("A"), ord("Z")) == letters).long()
    stems = (letters.add(capitals, alpha=ord("a") - ord("A")) * places).cumsum(1)
    word = (ids[:, None] + 1) * 256**_LONG_STEM  # above every stem
    # A token without letters, such as the marker, has its word for a stem.
    stems = stems + (letters[:, :1] == 0) * word  # addcmul would be exported in float32
    as_written = (capitals * places).sum(1) + word[:, 0]
    return [as_written, stems[:, _LONG_STEM - 1], stems[:, _SHORT_STEM - 1]]
