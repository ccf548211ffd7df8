"""A vector for any word, from the vectors of the pieces that it is cut into.

A run answers with the vectors that it was trained with, so this rule never changes. An exported
model takes a copy of this file with it, so it imports nothing of this package.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

PADDING, UNKNOWN = "[PAD]", "[UNK]"

_NORM = 5.0  # about that of a GloVe vector
# The releases of `tokenizers` treat much longer words differently.
_LETTERS_READ = 64


class WordPieces:
    """`rows[i]` is the vector of `pieces[i]`, float32. Those of `PADDING` and `UNKNOWN` are 0."""

    def __init__(self, pieces: list[str], rows: np.ndarray) -> None:
        self.pieces, self.rows = pieces, rows
        self._ids = {piece: row for row, piece in enumerate(pieces)}

    def vectors(self, words: Sequence[str]) -> np.ndarray:
        """`[len(words), width]`: the mean of each word's pieces, `scaled`.

        A word gets zeros only if no piece has its letters, as with an emoji.
        """
        if not words:
            return self.rows[:0]
        cuts = [self._cut(word) for word in words]
        firsts = np.cumsum([0, *map(len, cuts[:-1])])
        return scaled(np.add.reduceat(self.rows[[row for cut in cuts for row in cut]], firsts))

    def _cut(self, word: str) -> list[int]:
        if word in self._ids:
            return [self._ids[word]]
        if any("\ud800" <= letter <= "\udfff" for letter in word):  # The library takes only UTF-8.
            return [self._ids[UNKNOWN]]
        return self._cutter.encode(word[:_LETTERS_READ]).ids or [self._ids[UNKNOWN]]

    @cached_property
    def _cutter(self) -> Any:
        from tokenizers import Tokenizer, models, normalizers, pre_tokenizers

        cutter: Any = Tokenizer(models.WordPiece(self._ids, unk_token=UNKNOWN))
        cutter.normalizer = normalizers.BertNormalizer()
        cutter.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
        # Since tokenizers 1.0, only a compiled tokenizer encodes.
        return cutter.compile() if hasattr(cutter, "compile") else cutter

    def __reduce__(self) -> tuple[Any, ...]:
        return WordPieces, (self.pieces, self.rows)


def scaled(vectors: np.ndarray) -> np.ndarray:
    """Each row at the length that all words have. Zeros stay zeros."""
    lengths = np.linalg.norm(vectors, axis=1, keepdims=True)
    return vectors * (_NORM / np.where(lengths > 0, lengths, 1))
