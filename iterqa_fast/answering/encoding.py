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
    if notice := _coverage_notice(*corpus.count_tokens(), in_pieces=bool(vectors.pieces)):
        warnings.warn(notice, CoverageWarning, stacklevel=2)
    return corpus


def _coverage_notice(tokens: int, known: int, *, in_pieces: bool) -> str | None:
    """Word pieces give a vector to almost anything, so there only whole words count as known."""
    harmless = _HARMLESS_IN_PIECES if in_pieces else _HARMLESS_UNKNOWNS
    if tokens - known <= harmless or known / tokens >= _LEAST_COVERAGE:
        return None
    if in_pieces:
        return (
            f"Only {known / tokens:.0%} of these tokens are in the run's English vocabulary. If "
            "the text is in another language, the answers and their scores mean little. Train a "
            "run with --vectors for that language."
        )
    return (
        f"The run's word vectors cover only {known / tokens:.0%} of these tokens, so its answers "
        "and their scores mean little. Use a run whose --vectors suit this language and field."
    )
