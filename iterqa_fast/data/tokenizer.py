"""Split text into look-up words that remember where they came from.

Offsets are taken from the original text before any word is changed, so a span of tokens is always
an exact slice of it, even where folding alters a word's length.

A run answers with the rule that it was trained with, so a rule never changes once it has a name.
An exported model takes a copy of this file with it, so it imports only what is copied too.
"""

import re
import unicodedata
from collections.abc import Callable, Mapping
from typing import NamedTuple

import regex

from iterqa_fast.data.folding import LINE_END_HYPHEN, LONGEST_COMPOSED, fold, lookup_form

FOLDED = "folded"
"""The rule of new runs. The other two are those of stored ones."""
UNICODE = "unicode"
FORMAT_1 = "format-1"

_MARK = r"[\p{M}--\p{Variation_Selector}]"
# Scripts without spaces between their words: Chinese, Japanese, Thai, Lao, Khmer, Burmese.
_UNSPACED = r"[\p{Han}\p{Ideographic}\p{Hiragana}\p{Word_Break=Katakana}\p{Line_Break=SA}]"
_JOINER = r"[\u00ad\u200c\u200d\u2060\p{Variation_Selector}]"
# Footnote marks, powers and fractions, which would fold into the digits of the word before them.
_RAISED_NUMBER = r"[\p{No}--\p{Decomposition_Type=Sub}]"


def _unicode_pattern(alone: str, *, inside_word: str = "", first: str = "") -> re.Pattern[str]:
    """Words of any letters but those in `alone`. The other two are further alternatives."""
    letter = rf"[[\p{{L}}\p{{N}}_]--{alone}]"
    tokens = [
        # A word or a number. It runs on across 1,000 and 3.14, soft hyphens and joiners.
        rf"{letter}(?:[{letter}{_MARK}]+"
        rf"|(?<=\d)[.,\u066b\u066c\uff0e]\d|{_JOINER}+[{letter}{_MARK}]{inside_word})*",
        rf"(?<=[{letter}{_MARK}])['\u2019][sS](?![{letter}{_MARK}])",
        rf"\p{{Word_Break=Katakana}}[\p{{Word_Break=Katakana}}{_MARK}]*",
        r"\p{Regional_Indicator}{2}",
        # Any other visible character, with its marks or the rest of its emoji.
        r"[^\s\p{Cc}\p{Default_Ignorable_Code_Point}]"
        rf"(?:[{_MARK}\p{{Emoji_Modifier}}]+|\ufe0f?\u200d\p{{Extended_Pictographic}})*",
    ]
    return regex.compile(f"(?V1){first}{'|'.join(tokens)}")


_FOLDED_TOKEN = _unicode_pattern(
    # Korean joins its particles to their nouns, so an answer may end at any syllable.
    alone=rf"[{_UNSPACED}\p{{Hangul}}{_RAISED_NUMBER}]",
    inside_word=rf"|(?<=[\p{{L}}\p{{M}}]){LINE_END_HYPHEN}\p{{Ll}}",
    # A decomposed Korean syllable, and narrow katakana with their voicing marks.
    first=r"[\u1100-\u115e][\u1161-\u11a7][\u11a8-\u11ff]?|[\uff66-\uff9f]+|",
)
# The same rule for ASCII text, which `re` cuts in half the time.
_ASCII_TOKEN = re.compile(
    rf"\w+(?:(?<=\d)[.,]\d\w*|(?<=[a-zA-Z]){LINE_END_HYPHEN}[a-z]\w*)*|(?<=\w)'[sS](?!\w)|[!-~]"
)

# Control codes, the soft hyphen, zero-width and direction marks, variation selectors, the BOM.
_INVISIBLE = r"\x00-\x1f\x7f-\x9f\xad\u200b-\u200f\u202a-\u202e\u2060-\u2069\ufe00-\ufe0f\ufeff"
_ACCENTS = r"\u0300-\u036f"
_FORMAT_1_TOKEN = re.compile(
    "|".join(
        [
            r"\d+(?:[.,]\d+)+(?!\w)",
            rf"\w[\w{_ACCENTS}]*(?:\xad\w[\w{_ACCENTS}]*)*",
            r"(?<=\w)['\u2019][sS](?!\w)",
            rf"[^\s{_INVISIBLE}]",
        ]
    )
)

_STRAIGHT_QUOTES = str.maketrans("\u2018\u2019\u201c\u201d", "''\"\"", "\xad")


def _unfolded_form(word: str) -> str:
    """The look-up form of the two older rules: lower case, composed accents, straight quotes."""
    if word.isascii():
        return word.lower()
    word = word.lower().translate(_STRAIGHT_QUOTES)
    return unicodedata.normalize("NFC", word) if len(word) <= LONGEST_COMPOSED else word


class Rule(NamedTuple):
    """Every match of `pattern` is a token, which is looked up as `form(token)`."""

    pattern: re.Pattern[str]
    form: Callable[[str], str]


RULES = {
    FOLDED: Rule(_FOLDED_TOKEN, lookup_form),
    UNICODE: Rule(_unicode_pattern(alone=_UNSPACED), _unfolded_form),
    FORMAT_1: Rule(_FORMAT_1_TOKEN, _unfolded_form),
}


class Tokens(NamedTuple):
    """Token `i` is looked up as `words[i]` and stands at `text[starts[i]:ends[i]]`."""

    words: list[str]
    starts: list[int]
    ends: list[int]


def is_unspaced(text: str) -> bool:
    """Whether `text` has characters of a script that puts no spaces between its words."""
    return regex.search(_UNSPACED, text) is not None


def tokenize(text: str, rule: str = FOLDED) -> Tokens:
    """Split `text` into words, numbers, `'s`, ideographs, Korean syllables and single marks."""
    pattern, form = RULES[rule]
    if rule == FOLDED and text.isascii():
        pattern = _ASCII_TOKEN
    matches = list(pattern.finditer(text))
    return Tokens(
        words=[form(match[0]) for match in matches],
        starts=[match.start() for match in matches],
        ends=[match.end() for match in matches],
    )


class WordIds(dict[str, int]):
    """The id of any look-up word, for texts that a model reads together.

    A word that `known` lacks takes the id of its folded form, if `folds`. Each word that is still
    `unknown` gets its own id from `first_unknown` upwards, so that two texts can share it.
    """

    def __init__(self, known: Mapping[str, int], first_unknown: int, *, folds: bool) -> None:
        self._known, self._first_unknown, self._folds = known, first_unknown, folds
        self.unknown: dict[str, int] = {}

    def __missing__(self, word: str) -> int:
        key = fold(word) if self._folds and word not in self._known else word
        if key in self._known:
            self[word] = self._known[key]
        else:
            self[word] = self.unknown.setdefault(key, self._first_unknown + len(self.unknown))
        return self[word]
