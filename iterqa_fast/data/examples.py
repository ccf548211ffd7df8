"""A question about a passage, and its right answers."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple


class GoldAnswer(NamedTuple):
    """A right answer and its first character in the passage: -1 if it does not occur there."""

    text: str
    start: int


@dataclass(frozen=True, slots=True)
class Example:
    """One question about one passage. `title` may be empty.

    `answers` is empty if nobody gave any, and if the passage has none: then it is `unanswerable`.
    `accepted` has the texts to score against, where they differ from those in the passage.
    """

    id: str
    title: str
    question: str
    context: str
    answers: Sequence[GoldAnswer] = ()
    unanswerable: bool = False
    accepted: Sequence[str] = ()

    @property
    def golds(self) -> list[str]:
        """The texts that a prediction is scored against."""
        return list(self.accepted) or [text for text, _ in self.answers]
