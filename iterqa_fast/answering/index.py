"""Documents cut into passages, and BM25 over those passages."""

import re
from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, pairwise
from typing import NamedTuple

import numpy as np

from iterqa_fast.answering.bm25 import Bm25, terms_of
from iterqa_fast.data import Tokens, tokenize
from iterqa_fast.data.documents import MAX_DOCUMENT_CHARACTERS
from iterqa_fast.errors import LimitError

# In tokens. Anything shorter than the first, such as a heading, joins the next paragraph.
_SHORTEST_PASSAGE = 20
_LONGEST_PASSAGE = 256
_WINDOW = 200
_OVERLAP = 40
# In characters, and for the gap between two tokens too. So no passage is past a reader's limit.
_LONGEST_TOKEN = 1_000

_PARAGRAPH_END = re.compile(r"\n[^\S\n]*\n|[\f\u2029]")
_SENTENCE_END = re.compile(r"[.!?][\"')\u201d]?\s|[\u3002\uff01\uff1f\u0964]")

# Passages seldom have these, so BM25 would take them for a question's most telling words.
_QUESTION_WORDS = frozenset(
    ["what", "which", "who", "whom", "whose", "when", "where", "why", "how", "many", "much"]
) | {"do", "does", "did"}


class Hit(NamedTuple):
    """A passage that BM25 found. A relevance runs from 0 to 1, which the index's best match has.

    Attributes:
        start: where `text` stands in its document.
        sentence_starts, sentence_relevances: each sentence's place in `text`, and its relevance.
    """

    document: int
    start: int
    text: str
    relevance: float
    sentence_starts: list[int]
    sentence_relevances: np.ndarray


class _Passage(NamedTuple):
    document: int
    start: int
    end: int
    first_sentence: int
    sentence_starts: list[int]


class Index:
    """Texts that are ready to be searched. `Reader.index` makes it.

    Words are matched by the rule of new runs, whichever reader goes on to read the passages.

    Attributes:
        documents: the texts, in the order that an answer's `document` counts in.
    """

    def __init__(self, documents: list[str]) -> None:
        for number, text in enumerate(documents):
            if len(text) > MAX_DOCUMENT_CHARACTERS:
                raise LimitError(
                    f"Document {number} has {len(text):,} characters, and the limit is "
                    f"{MAX_DOCUMENT_CHARACTERS:,}. Split it."
                )
        self.documents = documents
        self._passages: list[_Passage] = []
        self._term_numbers: dict[str, int] = {}
        numbers, sizes = array("i"), array("i")  # every sentence's terms, and how many they are
        for document, text in enumerate(documents):
            tokens = tokenize(text)
            terms = terms_of(text, tokens)
            for bounds in _passages(text, tokens):
                start, end = tokens.starts[bounds[0]], tokens.ends[bounds[-1] - 1]
                starts = [tokens.starts[first] - start for first in bounds[:-1]]
                self._passages.append(_Passage(document, start, end, len(sizes), starts))
                for first, stop in pairwise(bounds):
                    sentence = self._numbered(chain.from_iterable(terms[first:stop]))
                    numbers.extend(sentence)
                    sizes.append(len(sentence))
        in_sentence = _owners(sizes)
        in_passage = _owners([len(p.sentence_starts) for p in self._passages])[in_sentence]
        self._by_passage = Bm25(np.asarray(numbers), in_passage, len(self._passages))
        # In a sentence it counts only whether a word occurs, and how rare that word is.
        self._by_sentence = Bm25(np.asarray(numbers), in_sentence, len(sizes), k1=0)

    def _numbered(self, terms: Iterable[str]) -> list[int]:
        known = self._term_numbers
        return [known.setdefault(term, len(known)) for term in terms]

    def __len__(self) -> int:
        """The number of passages."""
        return len(self._passages)

    def best_passages(self, question: str, count: int) -> list[Hit]:
        """Up to `count` passages that share a term with `question`, by falling BM25 score."""
        tokens = tokenize(question)
        query = [
            self._term_numbers[term]
            for word, terms in zip(tokens.words, terms_of(question, tokens))
            for term in terms
            if word not in _QUESTION_WORDS and term in self._term_numbers
        ]
        of_passages, of_sentences = self._by_passage(query), self._by_sentence(query)
        hits = []
        for best in _highest(of_passages, count):
            document, start, end, first, starts = self._passages[best]
            text = self.documents[document][start:end]
            own = of_sentences[first : first + len(starts)].copy()
            hits.append(Hit(document, start, text, float(of_passages[best]), starts, own))
        return hits


def _owners(sizes: Sequence[int]) -> np.ndarray:
    """For groups of these sizes, laid end to end: the number of each item's group."""
    return np.arange(len(sizes), dtype=np.int32).repeat(sizes)


def _highest(scores: np.ndarray, count: int) -> np.ndarray:
    """Where the `count` highest scores above 0 are, best first; of equals, the earlier ones."""
    least = np.partition(scores, -count)[-count] if count < len(scores) else 0
    places = np.flatnonzero((scores >= least) & (scores > 0))
    return places[np.argsort(-scores[places], kind="stable")[:count]]


def _passages(text: str, tokens: Tokens) -> Iterator[list[int]]:
    """For each passage: the first token of each of its sentences, then the token after its last."""
    sentences = _tokens_after(_SENTENCE_END, text, tokens)
    paragraphs = _tokens_after(_PARAGRAPH_END, text, tokens)
    for stretch in _stretches(tokens):
        for paragraph in _paragraphs(*stretch, paragraphs):
            for first, stop in _windows(*paragraph, sentences):
                yield [first, *_between(sentences, first, stop), stop]


def _stretches(tokens: Tokens) -> Iterator[tuple[int, int]]:
    """The runs of tokens between huge ones, which are left out, and between huge gaps."""
    starts, ends = np.array(tokens.starts), np.array(tokens.ends)
    huge = set(np.flatnonzero(ends - starts > _LONGEST_TOKEN).tolist())
    gaps = np.flatnonzero(starts[1:] - ends[:-1] > _LONGEST_TOKEN) + 1
    cuts = {0, len(starts), *huge, *(token + 1 for token in huge), *gaps.tolist()}
    return (stretch for stretch in pairwise(sorted(cuts)) if stretch[0] not in huge)


def _paragraphs(first: int, stop: int, paragraphs: list[int]) -> Iterator[tuple[int, int]]:
    for token in _between(paragraphs, first, stop):
        if min(token - first, stop - token) >= _SHORTEST_PASSAGE:
            yield first, token
            first = token
    yield first, stop


def _between(tokens: list[int], first: int, stop: int) -> list[int]:
    return tokens[bisect_right(tokens, first) : bisect_left(tokens, stop)]


def _windows(first: int, stop: int, sentences: list[int]) -> Iterator[tuple[int, int]]:
    """A paragraph whole or, if it is long, in overlapping windows that avoid cutting sentences."""

    def sentence_before(token: int) -> int:
        place = bisect_right(sentences, token) - 1
        return sentences[place] if place >= 0 and token - sentences[place] < _OVERLAP else token

    while stop - first > _LONGEST_PASSAGE:
        end = sentence_before(first + _WINDOW)
        yield first, end
        first = sentence_before(end - _OVERLAP)
    yield first, stop


def _tokens_after(pattern: re.Pattern[str], text: str, tokens: Tokens) -> list[int]:
    return [bisect_left(tokens.starts, match.end()) for match in pattern.finditer(text)]
