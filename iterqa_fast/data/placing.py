"""Decide where in its passage an answer stands, when the file gives no offset or a wrong one."""

from collections import Counter
from collections.abc import Sequence
from functools import cache

import numpy as np

from iterqa_fast.data.examples import Example, GoldAnswer
from iterqa_fast.data.offsets import CONVENTIONS, Convention, conventions_agree
from iterqa_fast.data.passage import Passage

LABELLING = 2
"""Raise this when the same file gives other labels, another holdout or other made questions."""

# An offset points at an occurrence this near. The error of a miscount grows along the passage.
_NEAR_CHARACTERS = 20
_NEAR_SHARE = 0.05

_MOST_VOTERS = 200


def place_answers(examples: Sequence[Example]) -> tuple[list[tuple[GoldAnswer, ...]], list[str]]:
    """Each example's answers at their places, and a notice if any were moved or have none."""
    passage_of = cache(Passage)
    voters = [
        (passage_of(example.context), answer)
        for example in examples
        if not conventions_agree(example.context)
        for answer in example.answers
        if answer.start >= 0
    ]
    conventions = _by_fit(voters[:: 1 + len(voters) // _MOST_VOTERS])
    counts: Counter[str] = Counter()
    placed = []
    for example in examples:
        passage, answers = passage_of(example.context), []
        for stated in example.answers:
            answer = place(stated, example.question, passage, conventions)
            if answer is None:
                counts["repeated" if len(passage.occurrences(stated.text)) else "absent"] += 1
            else:
                counts["moved"] += stated.start not in (-1, answer.start)
            answers.append(answer or GoldAnswer(stated.text, -1))
        placed.append(tuple(answers))
    return placed, _notice(counts)


def place(
    answer: GoldAnswer, question: str, passage: Passage, conventions: Sequence[Convention]
) -> GoldAnswer | None:
    """The answer as the passage spells it, at its place; None if nothing tells where that is.

    Only an exact offset, by the first of the `conventions`, can put an answer inside a token.
    """
    has_offset = answer.start >= 0
    start = passage.index(answer.start, conventions[0]) if has_offset else -1
    if has_offset and passage.text.startswith(answer.text, start):
        return GoldAnswer(answer.text, start)

    found = passage.occurrences(answer.text)
    if not len(found):
        return None
    if has_offset:
        starts = passage.first_characters(found)
        for convention in conventions:
            if (hits := starts == passage.index(answer.start, convention)).any():
                return passage.answer_at(found[hits.argmax()])
        distances = abs(starts - start)
        nearest = found[distances.argmin()]
        if distances.min() <= _NEAR_CHARACTERS + _NEAR_SHARE * min(start, len(passage.text)):
            return passage.answer_at(nearest)

    verbatim = [passage.text.startswith(answer.text, at) for at in passage.first_characters(found)]
    found = found[verbatim] if any(verbatim) else found
    if len(found) == 1:
        return passage.answer_at(found[0])
    closeness = passage.closeness(question, found)
    if closeness.any():
        return passage.answer_at(found[closeness.argmax()])
    return passage.answer_at(nearest) if has_offset else None


def _by_fit(voters: Sequence[tuple[Passage, GoldAnswer]]) -> list[Convention]:
    """The conventions, led by the one that a file's offsets fit best. One tool wrote them all."""
    votes: Counter[Convention] = Counter()
    for passage, answer in voters:
        starts = passage.first_characters(passage.occurrences(answer.text))
        for convention in CONVENTIONS:
            start = passage.index(answer.start, convention)
            votes[convention] += passage.text.startswith(answer.text, start)
            votes[convention] += int(np.any(starts == start))
    return sorted(CONVENTIONS, key=lambda convention: -votes[convention])


def _notice(counts: Counter[str]) -> list[str]:
    kinds = {
        "moved": "Answers moved from their 'answer_start' to an occurrence of their text",
        "absent": "Answers absent from their passage, skipped in training",
        "repeated": "Answers that need an 'answer_start', because they occur several times in a "
        "passage without a word of the question, skipped in training",
    }
    sentences = [f"{words}: {counts[kind]:,}." for kind, words in kinds.items() if counts[kind]]
    return [" ".join(sentences)] if sentences else []
