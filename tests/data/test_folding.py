"""The ways in which one word is written, as a model sees them."""

import pytest
import torch
from hypothesis import given

from iterqa_fast.data import Corpus, Example, GoldAnswer, WordVectors, tokenize
from iterqa_fast.data.folding import fold
from iterqa_fast.data.tokenizer import UNICODE
from tests.data.samples import seeded, texts

SAME_LETTERS = [
    ("filter", "ﬁlter"),
    ("Office", "Oﬃce"),
    ("ABC1", "ＡＢＣ１"),
    ("observatory", "ob-\nservatory"),
    ("observatory", "ob\xadserva-\r\n  tory"),
    ("café", "cafe\u0301"),
    ("ガス", "ｶﾞｽ"),
]
SAME_WORD = [
    ("cafe", "café"),
    ("izmir", "İzmir"),
    ("diyarbakir", "Diyarbakır"),
    ("lodz", "Łódź"),
    ("strasse", "Straße"),
    ("οδος", "Οδός"),
    ("كتب", "كَتَبَ"),
    ("shed", "sheds"),
    ("box", "boxes"),
    ("city", "Cities"),
    ("class", "classes"),
]


def read(words, question, passage, **rules):
    vectors = WordVectors(words, torch.zeros(len(words), 2), spelt=True, **rules)
    return Corpus.encode([Example("", "", question, passage)], vectors).batch([0])


@pytest.mark.parametrize(("typed", "printed"), SAME_LETTERS)
@pytest.mark.parametrize("known", [False, True])
def test_a_model_cannot_tell_printed_letters_from_typed_ones(typed, printed, known):
    words = ["the", typed] if known else ["the"]
    expected = read(words, f"{typed}?", f"The {typed} .")
    torch.testing.assert_close(read(words, f"{typed}?", f"The {printed} ."), expected)


@pytest.mark.parametrize(("plain", "other"), SAME_LETTERS + SAME_WORD)
def test_a_word_without_a_vector_takes_that_of_its_folded_form(plain, other):
    for words in (["the", plain], ["the", other], ["the"]):
        batch = read(words, plain, other)
        assert batch.question_ids.tolist() == batch.passage_ids.tolist() == [[1]]


def test_a_word_with_a_vector_keeps_it():
    words = ["cafés", "café", "cafe"]
    assert read(words, "", "cafe Café cafés cafes").passage_ids.tolist() == [[2, 1, 0, 2]]
    vectors = WordVectors(words[:1], torch.zeros(1, 2))
    assert vectors.extended(WordVectors(words, torch.zeros(3, 2))).words == words


@pytest.mark.parametrize(
    "words", ["is i", "class clas", "1990s 1990", "किला केला", "が か", "सं स", "산 사"]
)
def test_different_words_stay_apart(words):
    assert len(set(map(fold, words.split()))) == 2


def test_a_stored_run_folds_nothing():
    batch = read(["filter", "cafe"], "filter", "ﬁlter café", tokenizer=UNICODE)
    assert batch.passage_ids.tolist() == [[2, 3]]
    assert bytes(batch.passage_spellings[0, 0, :6].tolist()) == b"\x81lter\0"


@pytest.mark.parametrize("answer", ["부산", "새벽", "떠났"])
def test_a_korean_answer_ends_before_its_particle(answer):
    context = "배는 새벽에 부산에서 떠났다."
    gold = [GoldAnswer(answer, context.index(answer))]
    example = Example("", "", "어디?", context, gold)
    corpus = Corpus.encode([example], WordVectors(["a"], torch.zeros(1, 2)))
    batch = corpus.batch([0])
    assert corpus.span_text(0, int(batch.starts), int(batch.ends)) == answer


@seeded
@given(texts)
def test_no_token_folds_to_nothing(text):
    assert all(map(fold, tokenize(text).words))
