"""SQuAD's exact match and F1, by the rules of version 1.1 or 2.0. Scores are percentages."""

import math
import re
import string
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from itertools import accumulate
from typing import Any

from iterqa_fast.data.examples import Example
from iterqa_fast.data.tokenizer import is_unspaced
from iterqa_fast.errors import InputError

QUESTION_TYPES = ("what", "who", "how many", "when", "which", "how", "where", "why", "other")

_QUESTION_WORD = re.compile(r"\b(how\s+(?:many|much)|what|whom?|whose|when|which|how|where|why)\b")
_SAME_TYPE = {"how much": "how many", "whom": "who", "whose": "who"}
_WITHOUT_PUNCTUATION = str.maketrans("", "", string.punctuation)
_ARTICLE = re.compile(r"\b(?:a|an|the)\b")

_NO_GOLD = "No question has a gold answer to score against: add their 'answers'."
_ALL_UNANSWERABLE = "All the questions are unanswerable, which only --v2 can score."


def _scored_words(answer: str) -> list[str]:
    """The words that count: lower case, without ASCII punctuation and English articles."""
    return _ARTICLE.sub(" ", answer.lower().translate(_WITHOUT_PUNCTUATION)).split()


def _overlap_f1(predicted: list[str], gold: list[str]) -> float:
    shared = (Counter(predicted) & Counter(gold)).total()
    return harmonic_mean(shared / len(predicted), shared / len(gold)) if shared else 0.0


def harmonic_mean(first: float, second: float) -> float:
    """The harmonic mean, and zero if either is zero."""
    return 2 * first * second / (first + second) if first and second else 0.0


def score_answer(prediction: str, golds: Iterable[str]) -> tuple[float, float]:
    """Exact match and F1, from 0 to 1, each against the gold answer that suits it best."""
    predicted = _scored_words(prediction)
    candidates = [_scored_words(gold) for gold in golds]
    return float(predicted in candidates), max(_overlap_f1(predicted, gold) for gold in candidates)


def score_answer_v2(prediction: str, golds: Iterable[str]) -> tuple[float, float]:
    """`score_answer` as in SQuAD 2.0: where no gold answer has words, the empty one is right."""
    if golds := [gold for gold in golds if _scored_words(gold)]:
        return score_answer(prediction, golds)
    right = float(not _scored_words(prediction))
    return right, right


def question_type(question: str) -> str:
    """One of `QUESTION_TYPES`, by the question's first question word."""
    match = _QUESTION_WORD.search(question.lower())
    word = " ".join(match[1].split()) if match else "other"
    return _SAME_TYPE.get(word, word)


def evaluate(examples: Iterable[Example], predictions: Mapping[str, str]) -> dict[str, Any]:
    """Score the examples that have gold answers. One without a prediction scores zero.

    Returns "exact_match", "f1", their harmonic mean as "score", the numbers of "questions" and of
    "missing" predictions, and "by_type": "exact_match", "f1" and "questions" for each type.
    If unanswerable questions were left out, "unanswerable_left_out" is their number.
    """
    scores = []
    by_type = defaultdict(list)
    missing = unanswerable = 0
    for example in examples:
        unanswerable += example.unanswerable
        if not example.answers:
            continue
        if example.id in predictions:
            score = score_answer(predictions[example.id], example.golds)
        else:
            score = (0.0, 0.0)
            missing += 1
        scores.append(score)
        by_type[question_type(example.question)].append(score)
    if not scores:
        raise InputError(_ALL_UNANSWERABLE if unanswerable else _NO_GOLD)
    overall = _averages(scores)
    return {
        **overall,
        "score": harmonic_mean(overall["exact_match"], overall["f1"]),
        "missing": missing,
        **({"unanswerable_left_out": unanswerable} if unanswerable else {}),
        "by_type": {kind: _averages(by_type[kind]) for kind in QUESTION_TYPES if kind in by_type},
    }


def evaluate_v2(examples: Iterable[Example], predictions: Mapping[str, str]) -> dict[str, Any]:
    """Score answerable and unanswerable examples together. One without a prediction scores zero.

    Returns the official keys "exact", "f1" and "total"; the same after "HasAns_" and "NoAns_", for
    each kind of question that occurs; and the number of "missing" predictions.
    """
    groups: dict[str, list[tuple[float, float]]] = {"": [], "HasAns_": [], "NoAns_": []}
    missing = 0
    for example in filter(_is_labelled, examples):
        if example.id in predictions:
            score = score_answer_v2(predictions[example.id], example.golds)
        else:
            score = (0.0, 0.0)
            missing += 1
        groups[""].append(score)
        groups["NoAns_" if example.unanswerable else "HasAns_"].append(score)
    if not groups[""]:
        raise InputError(_NO_GOLD)
    result: dict[str, Any] = {}
    for prefix, scores in groups.items():
        if scores:
            names = (prefix + name for name in ("exact", "f1", "total"))
            result.update(zip(names, _averages(scores).values()))
    return result | {"missing": missing}


def best_threshold(
    examples: Iterable[Example], texts: Mapping[str, str], margins: Mapping[str, float]
) -> float:
    """The margin under which abstaining gives the best SQuAD 2.0 F1. It is always finite.

    `texts` and `margins` have, for each id, the best span and its lead over giving no answer.
    """
    gains: defaultdict[float, float] = defaultdict(float)
    for example in filter(_is_labelled, examples):
        if math.isfinite(margin := margins[example.id]):
            golds = example.golds
            answered, silent = (score_answer_v2(text, golds)[1] for text in (texts[example.id], ""))
            gains[margin] += answered - silent
    if not gains:
        return 0.0
    # Lower the threshold past one margin after another, and stop halfway to the next.
    falling = sorted(gains, reverse=True)
    totals = list(accumulate((gains[margin] for margin in falling), initial=0.0))
    bounds = [falling[0] + 1, *falling, falling[-1] - 1]
    best = totals.index(max(totals))
    return (bounds[best] + bounds[best + 1]) / 2


def unspaced_share(examples: Iterable[Example]) -> float:
    """The share of gold answers in which spaces do not show the words that F1 counts."""
    golds = [gold for example in examples for gold in example.golds]
    return sum(map(is_unspaced, golds)) / max(len(golds), 1)


def _is_labelled(example: Example) -> bool:
    return example.unanswerable or bool(example.answers)


def _averages(scores: list[tuple[float, float]]) -> dict[str, float]:
    exact_matches, f1s = zip(*scores)
    return {
        "exact_match": 100.0 * sum(exact_matches) / len(scores),
        "f1": 100.0 * sum(f1s) / len(scores),
        "questions": len(scores),
    }
