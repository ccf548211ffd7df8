"""Bring the ways in which one word is written to one form.

There are three steps, and each includes those before it:

    plain_letters   "Caﬀés" -> "Caffés"   what a model spells
    lookup_form             -> "caffés"   the word whose vector is tried first
    fold                    -> "caffe"    what is searched, and tried where that has no vector

A run answers with the forms that it was trained with, so these never change. An exported model
takes a copy of this file with it, so it imports nothing of this package.
"""

import unicodedata

import regex

LONGEST_COMPOSED = 256
"""Composing sorts a letter's accents in quadratic time, and no real word is longer than this."""

LINE_END_HYPHEN = r"[-\u00ad\u2010][ \t]*(?:\r\n?|\n)[ \t]*"

_NO_LETTER = regex.compile(rf"{LINE_END_HYPHEN}|[\s\p{{Default_Ignorable_Code_Point}}]")
_PLAIN_MARKS = str.maketrans("\u2018\u2019\u02bc\u201c\u201d\u2010", "'''\"\"-")

# The accents of Latin, Greek and Cyrillic, and the vowel points and the filler that Hebrew and
# Arabic mostly leave out. The marks of other scripts are letters in their own right.
_ACCENT = regex.compile(r"(?V1)[\u0300-\u036f\u0640[\p{Mn}&&[\u0590-\u06ff]]]")
_WITHOUT_STROKES = str.maketrans(
    dict(zip("øłđħ\u0131\u2013\u2014\u2212", "oldhi---")) | {"æ": "ae", "œ": "oe"}
)


def plain_letters(word: str) -> str:
    """`word` without ligatures, wide forms, curly quotes, invisible marks or a line's hyphen."""
    if word.isascii() and "-" not in word:
        return word
    if len(word) <= LONGEST_COMPOSED:
        word = unicodedata.normalize("NFKC", word)
    return _NO_LETTER.sub("", word).translate(_PLAIN_MARKS) or word


def lookup_form(word: str) -> str:
    """`plain_letters` in lower case."""
    # Python would turn the Turkish capital into an "i" with a second dot.
    return plain_letters(word).replace("\u0130", "i").lower()


def fold(word: str) -> str:
    """`lookup_form` without accents, and without the ending of an English plural."""
    word = lookup_form(word)
    if not word.isascii() and len(word) <= LONGEST_COMPOSED:
        bare = _ACCENT.sub("", unicodedata.normalize("NFD", word.casefold()))
        word = unicodedata.normalize("NFC", bare).translate(_WITHOUT_STROKES) or word
    return _singular(word)


def _singular(word: str) -> str:
    if len(word) < 4 or word[-1] != "s" or word[-2] in "sui" or not word.isalpha():
        return word
    if word.endswith("ies") and len(word) > 4:
        return word[:-3] + "y"
    return word[:-2] if word.endswith(("sses", "xes", "ches", "shes")) else word[:-1]
