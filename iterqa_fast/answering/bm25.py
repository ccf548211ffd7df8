"""What a search matches, and BM25 over it.

This is not the `bm25s` library, because importing that starts JAX wherever JAX is installed, and
JAX then reserves most of the GPU's memory.
"""

import re
from functools import lru_cache

import numpy as np

from iterqa_fast.data import Tokens
from iterqa_fast.data.folding import LINE_END_HYPHEN, fold
from iterqa_fast.data.tokenizer import is_unspaced

_STEM_LETTERS = 5
# Without these, "live", "lived" and "living" agree, though they are too short to be cut.
_ENGLISH_ENDING = re.compile(r"(?<=...)(?:ing|ed?)$")
_DOUBLED_END = re.compile(r"(?<=..)(.)\1$")
_FINAL_Y = re.compile(r"(?<=..)y$")
_HANGUL = re.compile("[\uac00-\ud7a3]")
_BREAK = re.compile(LINE_END_HYPHEN)

_LENGTH_WEIGHT = 0.75  # BM25's b


def terms_of(text: str, tokens: Tokens) -> list[tuple[str, ...]]:
    """For each token of `text`, the terms by which it is found. A mark has none."""
    terms = []
    before, before_end = "", -1
    for word, start, end in zip(*tokens):
        own = _word_terms(word)
        is_syllable = len(own) == 1
        if is_syllable and before and start == before_end:
            own += (before + word,)  # Two in a row are often a word.
        elif end - start > len(word) and len(parts := _BREAK.split(text[start:end])) > 1:
            # The hyphen at a line's end may be a real one, as in "well-known".
            own += tuple(term for part in parts for term in _word_terms(part))
        before, before_end = word if is_syllable else "", end
        terms.append(own)
    return terms


@lru_cache(maxsize=1 << 16)
def _word_terms(word: str) -> tuple[str, ...]:
    """The folded word, and its first letters as a stem. A syllable or an ideograph has no stem."""
    word = fold(word)
    if not word[0].isalnum():
        return ()
    if not word.isascii() and (_HANGUL.match(word) or is_unspaced(word)):
        return (word,)
    stem = word
    if word.isalpha():
        stem = _DOUBLED_END.sub(r"\1", _ENGLISH_ENDING.sub("", word))  # stopped, stop
        stem = _FINAL_Y.sub("i", stem)[:_STEM_LETTERS]  # tried, try
    return word, stem + "*"


class Bm25:
    """Lucene's BM25 over `count` texts, in which term `terms[i]` occurs in text `texts[i]`.

    Terms are numbered from 0 without gaps. With `k1=0` a term counts once however often it occurs.
    """

    def __init__(self, terms: np.ndarray, texts: np.ndarray, count: int, k1: float = 1.5) -> None:
        lengths = np.bincount(texts, minlength=count) * (count / max(len(terms), 1))
        pairs, repeats = np.unique(terms.astype(np.int64) * count + texts, return_counts=True)
        terms, texts = np.divmod(pairs, count)
        holders = np.bincount(terms)
        rarity = np.log1p((count - holders + 0.5) / (holders + 0.5))
        damping = k1 * (1 - _LENGTH_WEIGHT + _LENGTH_WEIGHT * lengths)
        self._count = count
        # Term t is in the texts `_texts[_bounds[t]:_bounds[t + 1]]`, with these weights.
        self._bounds = np.concatenate([[0], holders.cumsum()])
        self._texts = texts.astype(np.int32)
        self._weights = (rarity[terms] * repeats / (repeats + damping[texts])).astype(np.float32)

    def __call__(self, query: list[int]) -> np.ndarray:
        """Each text's score, as a share of the best. It is 0 for a text with none of the terms."""
        scores = np.zeros(self._count, dtype=np.float32)
        for term in query:
            own = slice(self._bounds[term], self._bounds[term + 1])
            scores[self._texts[own]] += self._weights[own]
        return scores / (scores.max(initial=0) or 1)
