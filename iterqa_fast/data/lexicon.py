"""The vectors of one corpus's words, for a run whose words are not all in its model's table."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding

from iterqa_fast.data.vectors import WordVectors


class Lexicon(NamedTuple):
    """`vectors[i]` belongs to the word whose id is `ids[i]`. The ids ascend."""

    ids: Tensor
    vectors: Tensor

    @classmethod
    def of(cls, tokens: Tensor, new_words: list[str], vectors: WordVectors) -> "Lexicon | None":
        """For the ids `tokens`, in which `new_words` follow the known ones. None without pieces."""
        if vectors.pieces is None:
            return None
        known = len(vectors.words)
        used = np.zeros(known + len(new_words), dtype=bool)
        used[tokens.numpy()] = True
        if vectors.no_answer:
            used[known - 1] = True
        ids = np.flatnonzero(used)
        rows = [vectors.matrix.numpy()[ids[ids < known]], vectors.pieces.vectors(new_words)]
        return cls(torch.from_numpy(ids), torch.from_numpy(np.concatenate(rows)))

    def to(self, device: torch.device | str) -> "Lexicon":
        return Lexicon(self.ids.to(device), self.vectors.to(device))

    def look_up(self, ids: Tensor) -> Tensor:
        """Ids `[...]` -> vectors `[..., E]`, without waiting for the host."""
        return embedding(torch.searchsorted(self.ids, ids), self.vectors)

    def count_with_vector(self, ids: Tensor) -> int:
        """How many of `ids` have a vector other than zeros."""
        return int(self.vectors.any(1)[torch.searchsorted(self.ids, ids.long())].sum())
