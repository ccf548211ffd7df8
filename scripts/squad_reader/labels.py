"""The folder in which `label` keeps what the teacher made of each token, for `distil`."""

from pathlib import Path

import numpy as np
from numpy.lib.format import open_memmap

from iterqa_fast.data import Corpus

LAYERS = slice(2, 6)  # of DistilBERT's hidden states, whose first is the embedding
HINT_SHAPE = (4, 64)  # for each of those layers, this many directions
HINT_SCALE = 24  # A hint has variance 1, so a byte holds five standard deviations.


class Labels:
    """One row for each token of each example: its passage's, and then its question's.

    Attributes:
        firsts: [E + 1], each example's first row.
        logits: float16 [T, 2], the teacher's for the start and the end.
        hints: int8 [T, *HINT_SHAPE], its hidden states along the `directions`.
        done: bool [E], which examples have been labelled.
        directions: the file in which `label` keeps those.
    """

    def __init__(self, folder: Path, corpus: Corpus, *, create: bool = False) -> None:
        owner = folder / "corpus.sha256"
        if create and not folder.exists():
            folder.mkdir(parents=True)
            owner.write_text(corpus.fingerprint())
        if not owner.exists() or owner.read_text() != corpus.fingerprint():
            raise SystemExit(f"{folder} holds no labels of these questions. Name another folder.")

        def mapped(name: str, dtype: type, *shape: int) -> np.memmap:
            path = folder / f"{name}.npy"
            return open_memmap(path, "r+" if path.exists() else "w+", dtype, shape)

        self.firsts = np.cumsum([0, *(corpus.passage_lengths + corpus.question_lengths)])
        tokens = int(self.firsts[-1])
        self.logits = mapped("logits", np.float16, tokens, 2)
        self.hints = mapped("hints", np.int8, tokens, *HINT_SHAPE)
        self.done = mapped("done", np.bool_, len(corpus))
        self.directions = folder / "directions.npz"
