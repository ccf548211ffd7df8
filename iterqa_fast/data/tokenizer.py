"""Split text into look-up words that remember where they came from.

Offsets are taken from the original text before any word is changed, so a span of tokens is always
an exact slice of it, even where lower-casing alters a word's length.
"""

import re
import unicodedata
from typing import NamedTuple

# Control codes, the soft hyphen, zero-width and direction marks, variation selectors, the BOM.
_INVISIBLE = r"\x00-\x1f\x7f-\x9f\xad\u200b-\u200f\u202a-\u202e\u2060-\u2069\ufe00-\ufe0f\ufeff"
_ACCENTS = r"\u0300-\u036f"
_TOKEN = re.compile(
    rf"""
      \d+(?:[.,]\d+)+(?!\w)                # 1,000 and 3.14
    | \w[\w{_ACCENTS}]*                    # a word, with any accents that are stored apart
      (?:\xad\w[\w{_ACCENTS}]*)*           # and across soft hyphens
    | (?<=\w)['\u2019][sS](?!\w)           # 's
    | [^\s{_INVISIBLE}]                    # any other visible character
    """,
    re.VERBOSE,
)
_PLAIN_FORMS = str.maketrans(
    {"\u2018": "'", "\u2019": "'", "\u201c": '"', "\u201d": '"', "\xad": None}
)


class Tokens(NamedTuple):
    """Token `i` is looked up as `words[i]` and stands at `text[starts[i]:ends[i]]`."""

    words: list[str]
    starts: list[int]
    ends: list[int]


def lookup_form(word: str) -> str:
    """The form under which a word is found: lower case, composed accents, straight quotes."""
    if word.isascii():
        return word.lower()
    return unicodedata.normalize("NFC", word.lower().translate(_PLAIN_FORMS))


def tokenize(text: str) -> Tokens:
    """Split `text` into words, numbers, `'s` and single marks."""
    matches = list(_TOKEN.finditer(text))
    return Tokens(
        words=[lookup_form(match[0]) for match in matches],
        starts=[match.start() for match in matches],
        ends=[match.end() for match in matches],
    )
