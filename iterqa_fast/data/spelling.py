"""Tokens as they were written, in a fixed number of bytes, for models that read characters.

A run answers with the spelling that it was trained with, so this never changes. An exported model
takes a copy of this file with it, so it imports only what is copied too.
"""

import numpy as np
from numpy.typing import ArrayLike

from iterqa_fast.data.folding import plain_letters
from iterqa_fast.data.tokenizer import FOLDED

LETTERS = 16
"""The characters that are kept of a token."""


def spell(text: str, starts: ArrayLike, ends: ArrayLike, rule: str = FOLDED) -> np.ndarray:
    """uint8 `[T, LETTERS]`: the first characters of each `text[start:end]`, and then zeros.

    An ASCII character is its own byte, and any other is 128 plus its code point's last seven bits.
    That keeps apart the letters of one alphabet, which lie side by side in Unicode. Under the rule
    of new runs, a token is first put into `plain_letters`.
    """
    starts, ends = np.asarray(starts, dtype=np.int64), np.asarray(ends, dtype=np.int64)
    spellings = _as_written(text, starts, ends)
    if rule == FOLDED:
        # Only the few tokens that can change are worth a call in Python.
        rows = np.flatnonzero((spellings > 127).any(1) | (spellings[:, 1:] == ord("-")).any(1))
        words = [plain_letters(text[start:end]) for start, end in zip(starts[rows], ends[rows])]
        bounds = np.cumsum([0, *map(len, words)])
        spellings[rows] = _as_written("".join(words), bounds[:-1], bounds[1:])
    return spellings


def _as_written(text: str, starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
    points = np.frombuffer(text.encode("utf-32-le", "surrogatepass"), dtype="<u4")
    letters = np.zeros(len(points) + LETTERS, dtype=np.uint8)
    letters[: len(points)] = points.astype(np.uint8) | (points > 127).view(np.uint8) << 7
    spellings = np.lib.stride_tricks.sliding_window_view(letters, LETTERS)[starts]
    spellings *= np.arange(LETTERS) < (ends - starts)[:, None]
    return spellings
