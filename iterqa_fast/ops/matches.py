"""Inputs that tell a token whether the other text has it too, in plain PyTorch."""

import torch
from torch import Tensor

from iterqa_kernels.contract import LONG_STEM, SHORT_STEM, SPELLING_MATCHES, WORD_MATCHES

from .layout import Ragged


def width(words: bool, spellings: bool) -> int:
    """F, the number of features with these kinds of match."""
    return WORD_MATCHES * words + SPELLING_MATCHES * spellings


def features(
    at_p: Ragged, at_q: Ragged, ids: Tensor, spellings: Tensor | None, *, words: bool
) -> tuple[Tensor, Tensor]:
    """Both texts' ids [R], and perhaps their spellings [R, L] -> float32 [B, M, F] and [B, N, F].

    With `words`: whether the other text has the word, and the same over its count in the passage.
    With spellings: whether it has the word with the same capitals, a word with the same first five
    letters, and one with the same first three. Those are stems that need no knowledge of the
    language.
    """
    keys = [ids] if words else []
    if spellings is not None:
        keys += _spelling_keys(ids, spellings)
    p_keys, q_keys = torch.stack(keys, 1).split([at_p.places.shape[0], at_q.places.shape[0]])
    p_keys, q_keys = at_p.scatter(p_keys.T, -1), at_q.scatter(q_keys.T, -2)
    same = q_keys.unsqueeze(3) == p_keys.unsqueeze(2)  # [K, B, N, M], and false at padding
    of_p: list[Tensor] = []
    of_q: list[Tensor] = []
    if words:
        for columns, counts in zip((of_p, of_q), _passage_counts(same[0].float())):
            occurs = counts.clamp(max=1)
            columns += [occurs, occurs / counts.clamp(min=1)]
    if spellings is not None:
        for columns, other in ((of_p, 2), (of_q, 3)):
            columns.append(same[-SPELLING_MATCHES:].any(other).permute(1, 2, 0).float())
    return torch.cat(of_p, 2), torch.cat(of_q, 2)


def _passage_counts(same: Tensor) -> tuple[Tensor, Tensor]:
    """[B, N, M] -> [B, M, 1] and [B, N, 1]: how often the passage has each shared word."""
    q_counts = same.sum(2, keepdim=True)
    p_counts = (same * q_counts).sum(1) / same.sum(1).clamp(min=1)
    return p_counts.unsqueeze(2), q_counts


def _spelling_keys(ids: Tensor, spellings: Tensor) -> list[Tensor]:
    """For each kind of match, a number [R] that only matching tokens share."""
    letters = spellings[:, :LONG_STEM].long()
    places = torch.pow(256, torch.arange(LONG_STEM, device=ids.device))
    capitals = (letters.clamp(ord("A"), ord("Z")) == letters).long()
    stems = (letters.add(capitals, alpha=ord("a") - ord("A")) * places).cumsum(1)
    word = (ids[:, None] + 1) * 256**LONG_STEM  # above every stem
    # A token without letters, such as the marker, has its word for a stem.
    stems = stems + (letters[:, :1] == 0) * word  # addcmul would be exported in float32
    as_written = (capitals * places).sum(1) + word[:, 0]
    return [as_written, stems[:, LONG_STEM - 1], stems[:, SHORT_STEM - 1]]
