"""MRQA's "detected_answers": spans to learn from, apart from the "answers" that are scored."""

import re
from typing import Any

from iterqa_fast.data.examples import GoldAnswer
from iterqa_fast.data.fields import checked, field
from iterqa_fast.data.gold import offset
from iterqa_fast.errors import InputError


def detected_answers(fields: dict[str, Any], context: str, place: str) -> list[GoldAnswer]:
    """Each span as a text and an offset, which is then checked like any other."""
    place = f"{place}, detected_answers"
    answers = []
    for detected in checked(fields.get("detected_answers", []), list, place):
        text = field(detected, "text", str, place)
        for span in field(detected, "char_spans", list, place):
            if len(checked(span, list, place)) != 2:
                raise InputError(f"{place}: expected [first, last], but found {span!r:.40}.")
            first, last = (offset(end, place) for end in span)
            answers.append(GoldAnswer(_to_learn(text, context, first, last + 1), first))
    return answers


def _to_learn(text: str, context: str, start: int, end: int) -> str:
    """The span's own words, if they are `text` spelt otherwise or stand for it as an alias."""
    written = context[start:end] if start >= 0 else ""
    cuts_a_word = any(re.fullmatch(r"\w\w", context[at - 1 : at + 1]) for at in (start, end))
    if not written.strip() or cuts_a_word:
        return text
    is_alias = written != text and _letters(text) not in _letters(context)
    return written if is_alias or _letters(written) == _letters(text) else text


def _letters(text: str) -> str:
    return re.sub(r"\W", "", text.lower())
