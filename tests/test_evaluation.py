import math
from dataclasses import replace

import pytest

from iterqa_fast.answering.prediction_files import read_predictions
from iterqa_fast.data import Example, GoldAnswer
from iterqa_fast.errors import InputError
from iterqa_fast.evaluation import (
    best_threshold,
    evaluate,
    evaluate_v2,
    question_type,
    score_answer,
)
from tests.data.samples import EXAMPLES, save


@pytest.mark.parametrize(
    ("prediction", "golds", "exact_match", "f1"),
    [
        ("The  Ferry!", ["ferry"], 1, 1),
        ("", ["."], 1, 0),
        ("", ["ferry"], 0, 0),
        ("1914-1918", ["1914–1918"], 0, 0),
        ("well-known", ["wellknown"], 1, 1),
        ("red red boat", ["red ship"], 0, 0.4),
        ("boat red", ["red boat"], 0, 1),
        ("red boat", ["ship", "big red boat", "red"], 0, 0.8),
        ("theatre", ["atre"], 0, 0),
    ],
)
def test_scores_follow_squad_v1_1(prediction, golds, exact_match, f1):
    assert score_answer(prediction, golds) == pytest.approx((exact_match, f1))


@pytest.mark.parametrize(
    ("question", "kind"),
    [
        ("In what year, and why?", "what"),
        ("HOW  MUCH is it?", "how many"),
        ("How manyfold?", "how"),
        ("To whom?", "who"),
        ("Whose is it?", "who"),
        ("Name the whole show somewhere.", "other"),
    ],
)
def test_question_types(question, kind):
    assert question_type(question) == kind


def test_a_missing_prediction_counts_as_zero_and_a_spare_one_not_at_all():
    scores = evaluate(EXAMPLES, {"1": "Norway", "2": "crates", "spare": "bell"})
    assert scores.pop("by_type") == {
        "what": {"exact_match": 0, "f1": 0, "questions": 1},
        "how many": {"exact_match": 0, "f1": pytest.approx(200 / 3), "questions": 1},
        "where": {"exact_match": 100, "f1": 100, "questions": 1},
    }
    assert scores == pytest.approx(
        {"exact_match": 100 / 3, "f1": 500 / 9, "score": 125 / 3, "questions": 3, "missing": 1}
    )


def test_a_missing_prediction_is_not_an_empty_one():
    assert evaluate([replace(EXAMPLES[0], answers=[(".", 29)])], {})["exact_match"] == 0


def test_an_answer_that_is_absent_from_its_passage_stays_in_the_denominator():
    absent = replace(EXAMPLES[1], answers=[("Sweden", -1)])
    assert evaluate([EXAMPLES[0], absent], {"1": "Norway", "2": "Norway"})["f1"] == 50


def test_questions_without_answers_cannot_be_scored():
    with pytest.raises(InputError, match="gold answer"):
        evaluate([replace(EXAMPLES[0], answers=())], {"1": "Norway"})


def test_predictions_may_be_compressed_and_have_a_bom(tmp_path):
    assert read_predictions(save(tmp_path, '{"1": "é"}', ".gz", "utf-8-sig")) == {"1": "é"}


@pytest.mark.parametrize(
    ("content", "cause"),
    [('["a"]', r"found \['a'\]"), ('{"1": null}', "'1' has None"), ("{}\n{}", "line 2")],
)
def test_other_json_is_no_predictions_file(tmp_path, content, cause):
    with pytest.raises(InputError, match=f"input: expected one JSON object.*{cause}"):
        read_predictions(save(tmp_path, content))


def v2_examples(golds):
    return [
        Example(key, "", "What?", "", [GoldAnswer(text, 0) for text in texts], not texts)
        for key, texts in golds.items()
    ]


def test_v2_scores_both_kinds_of_question():
    golds = {"a": ["red boat"], "b": ["ferry", "."], "c": ["the"], "d": [], "e": [], "f": []}
    examples = [*v2_examples(golds), Example("unlabelled", "", "What?", "")]
    predictions = {"a": "boat", "b": "", "c": "", "d": "", "e": "boat"}
    assert evaluate_v2(examples, predictions) == pytest.approx(
        {"exact": 100 * 2 / 6, "f1": 100 * (8 / 3) / 6, "total": 6, "missing": 1}
        | {"HasAns_exact": 100 / 3, "HasAns_f1": 100 * (5 / 3) / 3, "HasAns_total": 3}
        | {"NoAns_exact": 100 / 3, "NoAns_f1": 100 / 3, "NoAns_total": 3}
    )
    assert "NoAns_f1" not in evaluate_v2(examples[:3], predictions)
    assert evaluate(examples, predictions)["unanswerable_left_out"] == 3
    with pytest.raises(InputError, match="only --v2"):
        evaluate(examples[3:], predictions)


@pytest.mark.parametrize(
    ("margins", "expected"),
    [
        ([3, 2, 0, -1], 1),
        ([5, 3, 5, 1], 2),
        ([0, 0, 4, 4], 4.5),
        ([1, 0, -math.inf, -math.inf], -0.5),
        ([-math.inf] * 4, 0),
    ],
)
def test_the_best_threshold_parts_right_answers_from_wrong_ones(margins, expected):
    examples = v2_examples({"a": ["boat"], "b": ["boat"], "c": [], "d": []})
    texts = dict.fromkeys("abcd", "boat")
    assert best_threshold(examples, texts, dict(zip("abcd", margins))) == expected
