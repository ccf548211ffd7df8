import math
from itertools import combinations, pairwise

import numpy as np
import pytest

from iterqa_fast.answering import search
from iterqa_fast.answering.bm25 import Bm25
from iterqa_fast.data import tokenize
from iterqa_fast.errors import InputError
from tests.answering.helpers import scripted

QUESTION = "Where does Ada live?"
FILLER = "Nothing of note happens here. "
FACTS = ["Boris speaks Thai in Lima.", "Ada lives in Oslo.", "Chen plays the harp in Lima."]


@pytest.fixture(scope="module")
def reader():
    """On its own it is surer of Lima than of Oslo."""
    return scripted(" ".join([QUESTION, FILLER, *FACTS]), {"lima": 6.5, "oslo": 6})


def test_an_answer_is_weighed_by_its_passage(reader):
    assert reader.answer(QUESTION, FACTS[0]).score > reader.answer(QUESTION, FACTS[1]).score
    answers = reader.search(QUESTION + " In?", FACTS, 3)
    assert (answers[0].text, answers[0].document) == ("Oslo", 1)
    assert sum(answer.score for answer in answers) <= 1
    assert reader.search(QUESTION + " In?", reader.index(iter(FACTS)), 3) == answers


@pytest.mark.parametrize("gap", ["", "\n\n", "\r\n \r\n"])
def test_answers_are_slices_of_long_documents_and_do_not_overlap(reader, gap):
    part = FILLER * 30 + gap
    documents = ["", "\t " + part * 20 + FACTS[1] + " " + part * 9, part]
    answers = reader.search(QUESTION + " Here?", documents, 300)
    assert (answers[0].text, answers[0].document) == ("Oslo", 1)
    assert len(answers) == 300
    assert all(a.text == documents[a.document][a.start : a.end] != "" for a in answers)
    assert all(a.score >= b.score for a, b in pairwise(answers))
    for a, b in combinations(answers, 2):
        assert a.document != b.document or a.end <= b.start or b.end <= a.start


@pytest.mark.parametrize("text", [FILLER * 200, "word " * 1000, "字" * 1000, "a\n\n" * 1000])
def test_passages_are_bounded_and_leave_nothing_out(reader, text):
    hits = reader.index([text]).best_passages(text[:9], 1000)
    assert all(20 <= len(tokenize(hit.text).words) <= 256 for hit in hits)
    covered = {hit.start + offset for hit in hits for offset in range(len(hit.text))}
    assert set(tokenize(text).starts) <= covered


def test_windows_overlap_by_whole_sentences_and_a_heading_joins_its_paragraph(reader):
    hits = reader.index([FILLER * 200]).best_passages("Nothing", 1000)
    assert all(hit.text.startswith("Nothing") and hit.text.endswith(".") for hit in hits)
    assert all(a.start < b.start < a.start + len(a.text) for a, b in pairwise(hits))
    first, second = "One\n\n" + FILLER * 5, "Two\n\n" + FILLER * 5
    hits = reader.index([f"{first}\n\n{second}"]).best_passages("Nothing", 1000)
    assert [hit.text for hit in hits] == [first.strip(), second.strip()]


def test_an_answer_is_weighed_by_its_sentence(reader):
    text = " ".join(FACTS)
    assert reader.answer(QUESTION, text, max_answer_tokens=1).text == "Lima"
    assert reader.search(QUESTION, [text], max_answer_tokens=1)[0].text == "Oslo"


def test_an_answer_is_weighed_by_the_size_of_its_logits(reader):
    assert reader.answer("", "Oslo").score == reader.answer("", "Lima").score == 1
    assert [answer.text for answer in reader.search("Oslo Lima", ["Oslo", "Lima"])] == [
        "Lima",
        "Oslo",
    ]


def test_only_the_passages_that_bm25_picks_are_read(reader):
    documents = [FACTS[0]] * 50 + [FACTS[1]]
    assert {a.document for a in reader.search("Who lived, Ada?", documents, 9, passages=1)} == {50}


def test_nothing_to_search_or_to_ask(reader):
    assert reader.search(QUESTION, []) == reader.search(QUESTION, ["", " \n"]) == []
    assert reader.search(QUESTION, ["."]) == reader.search("", FACTS) == []


def test_a_question_that_shares_no_word_has_no_answers(reader):
    assert reader.search("Where did Zed swim.", [*FACTS, "Where?"]) == []
    assert {answer.document for answer in reader.search("Ada?", FACTS, 50)} == {1}


@pytest.mark.parametrize(
    ("asked", "written"),
    [
        ("filter", "ﬁlter"),
        ("cafe", "café"),
        ("izmir", "İzmir"),
        ("observatory", "ob-\nservatory"),
        ("known", "well-\nknown"),
        ("sheds", "shed"),
        ("movie", "movies"),
        ("stopped", "stop"),
        ("tried", "tries"),
        ("수원", "수원에는"),
        ("배", "배는"),
        ("東京", "東京都"),
    ],
)
def test_a_word_is_found_however_it_is_written(reader, asked, written):
    for question, word in ((asked, written), (written, asked)):
        index = reader.index([*FACTS, "원 수 京 東", f"Then {word} came."])
        assert index.best_passages(f"{question}?", 1)[0].document == 4


@pytest.mark.parametrize(
    "obstacle",
    ["x" * 1_200_000, " " * 1_200_000, ("x" * 10_000 + " ") * 120],
    ids=["token", "gap", "tokens"],
)
def test_the_rest_of_a_document_with_a_huge_token_is_searched(reader, obstacle):
    text = f"{FACTS[0]} {obstacle} {FACTS[1]}"
    for question, place in (("Boris?", "Lima"), ("Ada?", "Oslo")):
        [answer] = reader.search(question, [text], 1)
        assert text[answer.start : answer.end] == place


def test_questions_are_searched_together_as_alone(reader, monkeypatch):
    monkeypatch.setattr(search, "_QUESTIONS_AT_ONCE", 2)
    questions = ["Lima?", "Zed?", "", "Zed?", QUESTION, "In?", "Chen?"]
    alone = [reader.search(question, FACTS) for question in questions]
    together = list(reader.search_each(questions, FACTS))
    assert [[vars(a) for a in found] for found in together] == [
        [vars(a) | {"score": pytest.approx(a.score, rel=1e-5)} for a in found] for found in alone
    ]


@pytest.mark.parametrize("k1", [1.5, 0])
def test_bm25_follows_its_formula(k1):
    texts, query = [[0, 0, 1], [], [1, 2, 2, 2, 3], [3]], [0, 2, 3, 3]

    def score(text, term):
        holders, repeats = sum(term in other for other in texts), text.count(term)
        rarity = math.log(1 + (4 - holders + 0.5) / (holders + 0.5))
        return repeats and rarity * repeats / (repeats + k1 * (0.25 + 0.75 * len(text) / (9 / 4)))

    expected = np.array([sum(score(text, term) for term in query) for text in texts])
    owners = np.repeat(range(4), [*map(len, texts)])
    bm25 = Bm25(np.concatenate(texts).astype(int), owners, 4, k1)
    assert bm25(query) == pytest.approx(expected / expected.max())


def test_bad_arguments_are_named(reader):
    with pytest.raises(TypeError, match="documents must be a list of strings, got one str"):
        reader.search(QUESTION, FACTS[0])
    with pytest.raises(TypeError, match="document must be a str, got bytes"):
        reader.index([b"Ada"])
    with pytest.raises(TypeError, match="question must be a str, got NoneType"):
        reader.search(None, FACTS)
    with pytest.raises(InputError, match="k must be"):
        reader.search(QUESTION, FACTS, 0)
    with pytest.raises(InputError, match="Document 1 has 10,000,001 characters"):
        reader.index(["", "a" * 10_000_001])
