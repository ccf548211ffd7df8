"""A passage, indexed once for the search of all its answers. A span is a first and a last token."""

import re
import unicodedata
import zlib
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from iterqa_fast.data.examples import GoldAnswer
from iterqa_fast.data.offsets import AS_IN_PYTHON, Convention, conventions_agree, counted_offsets
from iterqa_fast.data.tokenizer import tokenize

# Folding changes what a short answer means: "No" is not "no", "US" not "us", and "2" not a square.
_LONGEST_SHORT_ANSWER = 3

# These were chosen on SQuAD's training set, with each article joined into one passage.
_STEM_LETTERS = 4
_HALVING_TOKENS = 30
_TOKENS_A_BREAK = 25
_BREAK = re.compile(r"[.!?]\s|[\n\u3002]")


class _Index(NamedTuple):
    """`words` has each token between two NULs, the first of which stands at its `word_offsets`."""

    words: str
    word_offsets: np.ndarray
    starts: np.ndarray
    ends: np.ndarray


class Passage:
    """Nothing is computed until it is asked for, so a right offset costs next to nothing."""

    def __init__(self, text: str) -> None:
        self.text = text
        self._counted: dict[Convention, np.ndarray] = {}

    def index(self, offset: int, convention: Convention) -> int:
        """The character at `offset`, if that was counted by `convention`."""
        offset = min(offset, 4 * len(self.text))
        if convention == AS_IN_PYTHON or conventions_agree(self.text):
            return offset
        if convention not in self._counted:
            self._counted[convention] = counted_offsets(self.text, convention)
        return int(self._counted[convention].searchsorted(np.int32(offset)))

    def occurrences(self, answer: str) -> np.ndarray:
        """`[K,2]`: the spans whose tokens are looked up as those of `answer` are."""
        index, words = self._index, tokenize(answer).words
        wanted = _joined(words)
        # Occurrences may overlap. The step keeps a long answer in a repetitive text linear.
        step = 1 + len(wanted) // 64
        offsets = []
        at = index.words.find(wanted) if words else -1
        while at >= 0:
            offsets.append(at)
            at = index.words.find(wanted, at + step)
        firsts = index.word_offsets.searchsorted(np.array(offsets, dtype=np.int32))
        spans = np.stack([firsts, firsts + len(words) - 1], axis=1)
        if len(answer.strip()) > _LONGEST_SHORT_ANSWER:
            return spans
        marked = _capitals_and_powers(answer)
        return spans[[_capitals_and_powers(self.answer_at(span).text) == marked for span in spans]]

    def first_characters(self, spans: np.ndarray) -> np.ndarray:
        return self._index.starts[spans[:, 0]].astype(np.int64)

    def answer_at(self, span: np.ndarray) -> GoldAnswer:
        start, end = int(self._index.starts[span[0]]), int(self._index.ends[span[1]])
        return GoldAnswer(self.text[start:end], start)

    def closeness(self, question: str, spans: np.ndarray) -> np.ndarray:
        """`[K]`: how near the question's words stand to each span; 0 if the passage has none.

        Each word counts by its rarity in the passage, and by the distance from the span to its
        nearest occurrence outside the span.
        """
        stems, tokens = self._tokens_by_stem
        positions = self._positions
        firsts, lasts = spans.T
        asked = np.unique(_stems(tokenize(question).words))
        total = np.zeros(len(spans))
        for low, high in zip(stems.searchsorted(asked), stems.searchsorted(asked, "right")):
            if low < high:
                found = tokens[low:high]
                where = np.concatenate([[-np.inf], positions[found], [np.inf]])
                before = positions[firsts] - where[found.searchsorted(firsts)]
                after = where[found.searchsorted(lasts, "right") + 1] - positions[lasts]
                rarity = np.log(1 + len(positions) / len(found))
                total += rarity / (1 + np.minimum(before, after) / _HALVING_TOKENS)
        return total

    @cached_property
    def _index(self) -> _Index:
        words, starts, ends = tokenize(self.text)
        sizes = np.array([0, *(len(word) + 1 for word in words)])
        arrays = (np.array(values, dtype=np.int32) for values in (sizes.cumsum(), starts, ends))
        return _Index(_joined(words), *arrays)

    @cached_property
    def _positions(self) -> np.ndarray:
        """Each token's number, plus a gap for every end of a sentence or a line before it."""
        breaks = np.array([match.start() for match in _BREAK.finditer(self.text)], dtype=np.int32)
        starts = self._index.starts
        return np.arange(len(starts)) + _TOKENS_A_BREAK * breaks.searchsorted(starts)

    @cached_property
    def _tokens_by_stem(self) -> tuple[np.ndarray, np.ndarray]:
        """The sorted stems, and the token of each."""
        words = self._index.words.split("\0")[1:-1]
        numbers = [number for number, word in enumerate(words) if word[:1].isalnum()]
        stems = _stems(words)
        order = stems.argsort(kind="stable")
        return stems[order], np.array(numbers, dtype=np.int64)[order]


def _joined(words: Sequence[str]) -> str:
    return "\0".join(["", *words, ""])


def _capitals_and_powers(text: str) -> int:
    return sum(unicodedata.category(character) in ("Lu", "No") for character in text)


def _stems(words: Sequence[str]) -> np.ndarray:
    """A number for the first letters of each word, without the punctuation marks."""
    stems = (word[:_STEM_LETTERS] for word in words if word[:1].isalnum())
    return np.array([zlib.crc32(stem.encode(errors="ignore")) for stem in stems], dtype=np.uint32)
