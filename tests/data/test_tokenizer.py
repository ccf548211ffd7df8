import unicodedata

import pytest
from hypothesis import given

from iterqa_fast.data import tokenize
from iterqa_fast.data.tokenizer import lookup_form
from tests.data.samples import seeded, texts


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("Ada's well-known cat.", ["ada", "'s", "well", "-", "known", "cat", "."]),
        ("$1,200.50 in 1990, 2nd", ["$", "1,200.50", "in", "1990", ",", "2nd"]),
        ("“Ada’s”", ['"', "ada", "'s", '"']),
        ("'so'", ["'", "so", "'"]),
        ("  a\r\nb\xa0c\u200bd", ["a", "b", "c", "d"]),
        ("cafe\u0301 hy\xadphen", ["café", "hyphen"]),
        ("up👍\ufe0f!", ["up", "👍", "!"]),
        (" \ufeff\u200b\n", []),
    ],
)
def test_words(text, words):
    assert tokenize(text).words == words


def test_offsets_survive_letters_that_grow_when_lower_cased():
    text = "İİİ is in İzmir"
    assert len(text.lower()) > len(text)
    _, starts, ends = tokenize(text)
    assert [text[start:end] for start, end in zip(starts, ends)] == text.split()


@seeded
@given(texts)
def test_tokens_are_ordered_slices_that_leave_out_only_the_invisible(text):
    tokens = tokenize(text)
    between = ""
    position = 0
    for word, start, end in zip(*tokens, strict=True):
        assert position <= start < end <= len(text)
        assert word == lookup_form(text[start:end])
        assert word.split() == [word]
        between += text[position:start]
        position = end
    for character in between + text[position:]:
        assert character.isspace() or unicodedata.category(character) in {"Cc", "Cf", "Cn", "Mn"}


@seeded
@given(texts)
def test_leading_space_only_shifts_the_offsets(text):
    words, starts, ends = tokenize(text)
    assert tokenize("\r\n " + text) == (words, [s + 3 for s in starts], [e + 3 for e in ends])
