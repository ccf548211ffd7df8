"""Rank the answers of several passages against each other."""

import heapq
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

import numpy as np
import torch
from torch import nn

from iterqa_fast.answering.decoding import score_passages
from iterqa_fast.answering.index import Hit
from iterqa_fast.answering.spans import Answer, ScoredPassage
from iterqa_fast.data import Corpus

PASSAGES_READ = 6
_QUESTIONS_AT_ONCE = 64

# What is added to a span's log-probability. The three weights were fitted on held-out training
# articles. By what objective, and for which reader, was not recorded.
_PASSAGE_WEIGHT = 13.0
_EVIDENCE_WEIGHT = 0.65
_SENTENCE_WEIGHT = 2.0


@dataclass(frozen=True)
class DocumentAnswer(Answer):
    """`text` is `documents[document][start:end]`. `score` compares across all the documents."""

    document: int


def search_passages(
    model: nn.Module,
    corpus: Corpus,
    hits: list[list[Hit]],
    k: int,
    *,
    max_answer_tokens: int,
    threshold: float,
) -> Iterator[list[DocumentAnswer]]:
    """The `k` best answers to each question. `corpus` has each with every one of its `hits`."""
    done = 0
    for first in range(0, len(hits), _QUESTIONS_AT_ONCE):
        group = hits[first : first + _QUESTIONS_AT_ONCE]
        part = corpus.select(range(done, done + sum(map(len, group))))
        done += len(part)
        scored = dict(score_passages(model, part, max_answer_tokens))
        passages = (scored[index] for index in range(len(part)))
        for own in group:
            yield _rank(list(islice(passages, len(own))), own, k, threshold)


def _rank(
    passages: list[ScoredPassage], hits: list[Hit], k: int, threshold: float
) -> list[DocumentAnswer]:
    """The `k` best answers to one question that do not overlap.

    A model's probabilities add up to one in every passage, however little it has to do with the
    question. So each is multiplied by its passage's share, which grows with the passage's BM25
    score and with the size of its logits, and is lowered if its sentence matches the question less.
    """
    strengths = [
        _PASSAGE_WEIGHT * hit.relevance + _EVIDENCE_WEIGHT * passage.evidence
        for passage, hit in zip(passages, hits)
    ]
    shares = torch.tensor(strengths, dtype=torch.float64).softmax(0).tolist()
    offers = [
        _in_document(passage, hit, share)
        for passage, hit, share in zip(passages, hits, shares)
        if passage.margin >= threshold
    ]
    answers: list[DocumentAnswer] = []
    for answer in heapq.merge(*offers, key=lambda answer: -answer.score):
        if not any(_overlap(answer, better) for better in answers):  # Windows share tokens.
            answers.append(answer)
            if len(answers) == k:
                break
    return answers


def _in_document(passage: ScoredPassage, hit: Hit, share: float) -> Iterator[DocumentAnswer]:
    sentences = np.searchsorted(hit.sentence_starts, passage.characters[:, 0], "right") - 1
    penalties = _SENTENCE_WEIGHT * (1 - hit.sentence_relevances)
    for found in passage.with_penalties(penalties[sentences]).places():
        start, end = hit.start + found.start, hit.start + found.end
        yield DocumentAnswer(found.text, start, end, share * found.score, hit.document)


def _overlap(first: DocumentAnswer, second: DocumentAnswer) -> bool:
    same = first.document == second.document
    return same and first.start < second.end and second.start < first.end
