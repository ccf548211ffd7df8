import unicodedata

import pytest
from hypothesis import given
from hypothesis import strategies as st

from iterqa_fast.data import folding, tokenize, tokenizer
from iterqa_fast.data.folding import lookup_form
from iterqa_fast.data.tokenizer import FOLDED, FORMAT_1, RULES, UNICODE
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
@pytest.mark.parametrize("rule", RULES)
def test_words(text, words, rule):
    assert tokenize(text, rule).words == words


@pytest.mark.parametrize(
    ("text", "words", "in_format_1"),
    [
        ("paid $2.75bn for", "paid $ 2.75bn for", "paid $ 2 . 75bn for"),
        ("3.5mm, 1,200km.", "3.5mm , 1,200km .", "3 . 5mm , 1 , 200km ."),
        ("हिन्दी भाषा", "हिन्दी भाषा", "ह ि न ् द ी भ ा ष ा"),
        ("北京是首都。", "北 京 是 首 都 。", "北京是首都 。"),
        ("東京タワーは333m", "東 京 タワー は 333m", "東京タワーは333m"),
        ("ง่าย", "ง่ า ย", "ง ่ าย"),
        ("می\u200cروم", "می\u200cروم", "می روم"),
        ("👩\u200d🚀👍🏽🇫🇷🇩🇪", "👩\u200d🚀 👍🏽 🇫🇷 🇩🇪", "👩 🚀 👍 🏽 🇫 🇷 🇩 🇪"),
    ],
)
def test_text_is_cut_where_people_would_except_by_the_old_rule(text, words, in_format_1):
    assert tokenize(text, UNICODE).words == words.split()
    assert tokenize(text).words == words.replace("\u200c", "").replace("\u200d", "").split()
    assert tokenize(text, FORMAT_1).words == in_format_1.split()


@pytest.mark.parametrize("rule", RULES)
def test_a_heap_of_accents_is_never_sorted(rule, monkeypatch):
    """Sorting them, as composing does, takes quadratic time."""
    monkeypatch.setattr(tokenizer, "unicodedata", None)
    monkeypatch.setattr(folding, "unicodedata", None)
    text = "a" + "\u0301\u0316" * 50_000
    assert tokenize(text, rule) == ([text], [0], [len(text)])
    assert folding.fold(text) == text


@pytest.mark.parametrize(
    ("text", "words", "in_unicode"),
    [
        ("ﬁlter ＡＢ１ CO₂ İzmir", "filter ab1 co2 izmir", "ﬁlter ａｂ１ co₂ i\u0307zmir"),
        ("ob-\nserve ob- \r\n serve", "observe observe", "ob - serve ob - serve"),
        ("ré\xad\nsumé", "résumé", "ré sumé"),
        ("Jean-\nPaul 1914-\n18 a-\n\nb", "jean - paul 1914 - 18 a - b", None),
        ("10² cancer¹", "10 2 cancer 1", "10² cancer¹"),
        ("3월 부산에서", "3 월 부 산 에 서", "3월 부산에서"),
        (unicodedata.normalize("NFD", "부산"), "부 산", "부산"),
    ],
)
def test_only_the_rule_of_new_runs_folds(text, words, in_unicode):
    assert tokenize(text).words == words.split()
    assert tokenize(text, UNICODE).words == (in_unicode or words).split()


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


@seeded
@given(st.text("a1sS_.,' -\r\n", max_size=30) | st.text(st.characters(codec="ascii"), max_size=30))
def test_the_short_cut_for_ascii_follows_the_rule(text):
    _, starts, ends = tokenize(text)
    assert list(zip(starts, ends)) == [
        match.span() for match in RULES[FOLDED].pattern.finditer(text)
    ]
