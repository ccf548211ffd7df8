"""SQuAD v1.1's exact match and F1, overall and by question type. Scores are percentages."""

import re
import string
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

from iterqa_fast.data.files import FilePath, read_json_values
from iterqa_fast.data.squad import Example
from iterqa_fast.errors import InputError

QUESTION_TYPES = ("what", "who", "how many", "when", "which", "how", "where", "why", "other")

_QUESTION_WORD = re.compile(r"\b(how\s+(?:many|much)|what|whom?|whose|when|which|how|where|why)\b")
_SAME_TYPE = {"how much": "how many", "whom": "who", "whose": "who"}
_WITHOUT_PUNCTUATION = str.maketrans("", "", string.punctuation)
_ARTICLE = re.compile(r"\b(?:a|an|the)\b")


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


def question_type(question: str) -> str:
    """One of `QUESTION_TYPES`, by the question's first question word."""
    match = _QUESTION_WORD.search(question.lower())
    word = " ".join(match[1].split()) if match else "other"
    return _SAME_TYPE.get(word, word)


def evaluate(examples: Iterable[Example], predictions: Mapping[str, str]) -> dict[str, Any]:
    """Score the examples that have gold answers. One without a prediction scores zero.

    Returns "exact_match", "f1", their harmonic mean as "score", the numbers of "questions" and of
    "missing" predictions, and "by_type": "exact_match", "f1" and "questions" for each type.
    """
    scores = []
    by_type = defaultdict(list)
    missing = 0
    for example in examples:
        if not example.answers:
            continue
        if example.id in predictions:
            score = score_answer(predictions[example.id], (text for text, _ in example.answers))
        else:
            score = (0.0, 0.0)
            missing += 1
        scores.append(score)
        by_type[question_type(example.question)].append(score)
    if not scores:
        raise InputError("No question has a gold answer to score against: add their 'answers'.")
    overall = _averages(scores)
    return {
        **overall,
        "score": harmonic_mean(overall["exact_match"], overall["f1"]),
        "missing": missing,
        "by_type": {kind: _averages(by_type[kind]) for kind in QUESTION_TYPES if kind in by_type},
    }


def _averages(scores: list[tuple[float, float]]) -> dict[str, float]:
    exact_matches, f1s = zip(*scores)
    return {
        "exact_match": 100.0 * sum(exact_matches) / len(scores),
        "f1": 100.0 * sum(f1s) / len(scores),
        "questions": len(scores),
    }


def read_predictions(path: FilePath) -> dict[str, str]:
    """Read one JSON object that maps each question's id to its answer text."""
    values = read_json_values(path)
    predictions = values[0][1]
    expected = f"{path}: expected one JSON object of the form {{id: answer text}}"
    if len(values) > 1:
        raise InputError(f"{expected}, but a second value begins on line {values[1][0]}.")
    if not isinstance(predictions, dict):
        raise InputError(f"{expected}, but found {predictions!r:.40}.")
    for identifier, answer in predictions.items():
        if not isinstance(answer, str):
            raise InputError(f"{expected}, but {identifier!r:.40} has {answer!r:.40}.")
    return predictions
