"""From a user's texts to a corpus, with the checks and the notice that come before answering."""

import warnings
from collections.abc import Iterable
from pathlib import Path

from iterqa_fast.answering.decoding import check_characters
from iterqa_fast.data import Corpus, Example, WordVectors
from iterqa_fast.errors import CoverageWarning

_LEAST_COVERAGE = 2 / 3
_HARMLESS_UNKNOWNS = 2  # A name or two can be most of a short text.
_HARMLESS_IN_PIECES = 8  # Rare words are what word pieces are for.


def texts(name: str, values: Iterable[str]) -> list[str]:
    """`values` as a list, if they are strings. `name` says what each one is."""
    if isinstance(values, str | bytes | Path | dict) or not isinstance(values, Iterable):
        raise TypeError(f"{name}s must be a list of strings, got one {type(values).__name__}.")
    listed = list(values)
    for text in listed:
        if not isinstance(text, str):
            raise TypeError(f"A {name} must be a str, got {type(text).__name__}.")
    return listed


def encode(examples: list[Example], vectors: WordVectors) -> Corpus:
    """`Corpus.encode`. It refuses a text that is too long, and warns if few words are known."""
    for example in examples:
        check_characters(example)
    corpus = Corpus.encode(examples, vectors)
    if notice := _coverage_notice(corpus):
        warnings.warn(notice, CoverageWarning, stacklevel=2)
    return corpus


def _coverage_notice(corpus: Corpus) -> str | None:
    tokens, known = corpus.count_tokens()
    if known >= _LEAST_COVERAGE * tokens:
        return None
    coverage = corpus.coverage
    if coverage < _LEAST_COVERAGE and round((1 - coverage) * tokens) > _HARMLESS_UNKNOWNS:
        return (
            f"The run's word vectors cover only {coverage:.0%} of these tokens, so its answers and "
            "their scores mean little. Use a run whose --vectors suit this language and field."
        )
    # Word pieces give a vector to almost anything, so only whole words show the language.
    if corpus.lexicon and tokens - known > _HARMLESS_IN_PIECES:
        return (
            f"Only {known / tokens:.0%} of these tokens are in the run's English vocabulary. If "
            "the text is in another language, the answers and their scores mean little. Train a "
            "run with --vectors for that language."
        )
    return None
