"""Closing brackets, answers that do not overlap, and abstaining."""

import math
from dataclasses import replace
from itertools import combinations

import pytest
import torch

from iterqa_fast.answering import Answer, decoding
from iterqa_fast.data import Corpus, Example
from iterqa_fast.data.tokenizer import FORMAT_1
from iterqa_fast.data.vectors import NO_ANSWER_WORD
from tests.answering.helpers import scripted

LONG = "so " * 20


@pytest.mark.parametrize(
    ("context", "start", "ends", "expected"),
    [
        ("by Ada (born 1815) at", "ada", {"1815": 9, "ada": 8}, "Ada (born 1815)"),
        ("by Ada (born in 1815) at", "ada", {"born": 9, "ada": 8}, "Ada"),
        ("by Ada (born in 1815) at", "ada", {"born": 9, ")": 8}, "Ada (born in 1815)"),
        (f"by Ada (born {LONG}) at", "ada", {"born": 9, ")": 8}, "Ada"),
        ("by Ada (see [Oslo]) at", "ada", {"oslo": 9}, "Ada (see [Oslo])"),
        ('the song "Blue Moon" was', "song", {"moon": 9}, 'song "Blue Moon"'),
        ("the song “Blue Moon” was", "song", {"moon": 9}, "song “Blue Moon”"),
        ("the song 'Ada's Moon' was", "song", {"moon": 9}, "song 'Ada's Moon'"),
        ("das Lied „Der Mond“ war", "lied", {"mond": 9}, "Lied „Der Mond“"),
        ("他写了《论语》这本书", "写", {"语": 9}, "写了《论语》"),
        (f"by (Ada {LONG}) at", "(", {"ada": 9}, "Ada"),
        ('the "Blue Moon" song', "blue", {"song": 9}, '"Blue Moon" song'),
        ("50 in (1,260 mm of rain) a year", "rain", {"year": 9}, "a year"),
        ("the (old) or (new) way", "old", {"new": 9}, "(old) or (new)"),
        # What is no pair stays as the model chose it.
        ("by Ada (born 1815 at", "ada", {"1815": 9}, "Ada (born 1815"),
        ('a 12" disc and a 7" one', "12", {"disc": 9}, '12" disc'),
        ("the '90s rock of kings' men", "the", {"rock": 9}, "the '90s rock"),
        ("by Ada (born 1815) at", "born", {"1815": 9}, "born 1815"),
    ],
)
def test_an_answer_closes_what_it_opens(context, start, ends, expected):
    answer = scripted(context, {start: 20}, ends).answer("", context)
    assert answer.text == expected == context[answer.start : answer.end]


def test_a_run_of_format_1_only_closes():
    context = "the (old) or (new) way"
    reader = scripted(context, {"old": 9}, {"new": 9})
    reader.vectors = replace(reader.vectors, tokenizer=FORMAT_1)
    assert reader.answer("", context).text == "old) or (new)"


def test_spans_that_close_alike_come_once():
    context = "by Ada (born 1815) at"
    reader = scripted(context, {"ada": 20}, {"1815": 9, ")": 8, "ada": 7, "at": 6})
    found = [answer.text for answer in reader.top_answers("", context, 3)]
    assert found == ["Ada (born 1815)", "Ada", "Ada (born 1815) at"]


def test_top_answers_can_be_different_places():
    context = "in New York or Cape Town (Africa) or Oslo"
    starts = {"new": 9, "york": 8, "in": 7, "cape": 5, "oslo": 2}
    reader = scripted(context, starts, {"york": 9, "new": 8, "town": 5, "oslo": 2})
    cuts = [answer.text for answer in reader.top_answers("", context, 3)]
    places = [answer.text for answer in reader.top_answers("", context, 4, overlap=False)]
    assert sorted(cuts) == ["New", "New York", "York"]
    assert places == ["New York", "Cape Town", "in", "Oslo"]


@pytest.mark.parametrize("seed", range(10))
def test_places_never_overlap_even_once_closed(seed):
    context = 'a (b [c d] e) f "g h" (i) j k (l m n o p) q'
    reader = scripted(context, {})
    reader.model.logits.normal_(generator=torch.Generator().manual_seed(seed))
    answers = reader.top_answers("", context, 100, overlap=False, max_answer_tokens=4)
    assert answers[0] == reader.answer("", context, max_answer_tokens=4)
    assert [a.score for a in answers] == sorted((a.score for a in answers), reverse=True)
    assert all(a.end <= b.start or b.end <= a.start for a, b in combinations(answers, 2))
    assert set("abcdefghijklmnopq") <= set("".join(answer.text for answer in answers))


@pytest.fixture
def wary():
    """Its margin is 2 on Oslo and -2 on Lima."""
    return scripted("in Oslo Lima", {NO_ANSWER_WORD: 5, "oslo": 6, "lima": 4})


def test_a_reader_abstains_under_its_threshold(wary):
    def said(**options):
        contexts = ["in Oslo", "in Lima", ""]
        return [answer.text for answer in wary.answer_batch([""] * 3, contexts, **options)]

    assert said() == ["Oslo", "", ""]
    assert said(abstain=False) == ["Oslo", "Lima", ""]
    marker = math.exp(5) / (math.exp(5) + 1 + math.exp(4))
    first, second = wary.top_answers("", "in Lima", 2)
    assert (first, second.text) == (Answer("", 0, 0, pytest.approx(marker**2)), "Lima")
    assert wary.answer("", "") == Answer("", 0, 0, 0.0)
    assert [answer.text for answer in wary.search("Lima Oslo", ["Lima", "Oslo"])] == ["Oslo"]
    assert wary({"question": "", "context": "Lima"})["answer"] == ""
    assert wary("", "Lima", handle_impossible_answer=False)["answer"] == "Lima"
    wary.no_answer_threshold = 2.1
    assert said() == ["", "", ""]
    wary.no_answer_threshold = -2.1
    assert said() == ["Oslo", "Lima", ""]


def test_margins_are_given_with_the_best_spans(wary):
    examples = [Example(text, "", "", text) for text in ("in Oslo", "Lima", "")]
    texts, margins = decoding.predict_with_margins(
        wary.model, Corpus.encode(examples, wary.vectors)
    )
    assert texts == {"in Oslo": "Oslo", "Lima": "Lima", "": ""}
    assert margins == pytest.approx({"in Oslo": 2, "Lima": -2, "": -math.inf})
