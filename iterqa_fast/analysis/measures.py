"""The numbers behind the pictures."""

from collections import Counter, defaultdict
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch

from iterqa_fast import ops
from iterqa_fast.answering import Reader
from iterqa_fast.answering.decoding import NO_ANSWER, Answer, find_answers, sorted_batches
from iterqa_fast.data import Corpus, Example, Tokens, tokenize
from iterqa_fast.data.batches import AnyBatch
from iterqa_fast.data.vectors import NO_ANSWER_WORD
from iterqa_fast.models.blueprints import Blueprint
from iterqa_fast.runs.config import settings_of
from iterqa_fast.training.inputs import cut_for_training

MIN_QUESTIONS = 5
_MOST_GRADIENT_BATCHES = 64
_FEWEST_GRADIENT_BATCHES = 8

Span = tuple[int, int]


@dataclass(frozen=True)
class Reading:
    """How a model read one example of M passage and N question tokens. Spans include their end."""

    example: Example
    passage: list[str]
    question: list[str]
    attention: dict[str, np.ndarray]  # each [M,N]
    probabilities: np.ndarray  # [2,M]: start, end
    answer: Answer
    predicted: Span | None
    gold: Span | None


class Shift(NamedTuple):
    """The attention that a question word gains, on average, from one round to the next."""

    word: str
    shift: float
    questions: int


@torch.inference_mode()
def read_example(model: Any, corpus: Corpus, index: int, **rules: Any) -> Reading:
    """Run `model` on one example of `corpus`. `rules` are those of `find_answers`."""
    example = corpus.examples[index]
    passage = tokenize(example.context, corpus.tokenizer)
    question = tokenize(example.question, corpus.tokenizer)
    marker = [NO_ANSWER_WORD] if corpus.no_answer else []
    batch = corpus.batch([index])
    answer = next(iter(find_answers(model, corpus.select([index]), **rules)[0]), NO_ANSWER)
    predicted = (0, 0) if marker else None
    if answer.text:
        first, last = passage.starts.index(answer.start), passage.ends.index(answer.end)
        predicted = (len(marker) + first, len(marker) + last)
    maps = model.attention_maps(*batch.inputs)
    return Reading(
        example=example,
        passage=marker + _as_written(example.context, passage),
        question=_as_written(example.question, question),
        attention={name: weights[0].float().cpu().numpy() for name, weights in maps.items()},
        probabilities=torch.cat(model(*batch.inputs)).float().softmax(-1).cpu().numpy(),
        answer=answer,
        predicted=predicted,
        gold=(int(batch.starts), int(batch.ends)) if batch.starts >= 0 else None,
    )


def _as_written(text: str, tokens: Tokens) -> list[str]:
    return [text[start:end] for start, end in zip(tokens.starts, tokens.ends)]


@torch.inference_mode()
def attention_shifts(model: Any, corpus: Corpus) -> dict[str, list[Shift]]:
    """For each pair of consecutive rounds, the question words from greatest gain to greatest loss.

    A word's attention is its weight summed over the passage. The shift is averaged over the word's
    occurrences, and words in fewer than `MIN_QUESTIONS` questions are left out.
    """
    totals: dict[str, defaultdict[str, float]] = defaultdict(lambda: defaultdict(float))
    occurrences: Counter[str] = Counter()
    questions: Counter[str] = Counter()
    for indices in sorted_batches(corpus):
        batch = corpus.batch(indices)
        texts = [
            tokenize(corpus.examples[index].question, corpus.tokenizer).words for index in indices
        ]
        for words in texts:
            occurrences.update(words)
            questions.update(set(words))
        real = _passage_mask(batch)[:, :, None]
        maps = model.attention_maps(*batch.inputs)
        received = {name: weights.where(real, 0).float().sum(1) for name, weights in maps.items()}
        for before, after in pairwise(received):
            total = totals[f"{before} to {after}"]
            for words, gains in zip(texts, (received[after] - received[before]).tolist()):
                for word, gain in zip(words, gains):
                    total[word] += gain
    frequent = [word for word in occurrences if questions[word] >= MIN_QUESTIONS]
    return {
        name: sorted(
            (Shift(word, total[word] / occurrences[word], questions[word]) for word in frequent),
            key=lambda row: -row.shift,
        )
        for name, total in totals.items()
    }


def initial_gradient_norms(reader: Reader, blueprint: Blueprint, corpus: Corpus) -> list[float]:
    """The gradient's norm on random batches, at the initial weights that the run's seed gives."""
    config = reader.config
    settings = settings_of(config)
    corpus = cut_for_training(corpus, settings, config["format_version"])
    if not len(corpus):
        return []
    size = min(settings.batch_size, len(corpus))
    count = np.clip(len(corpus) // size, _FEWEST_GRADIENT_BATCHES, _MOST_GRADIENT_BATCHES)
    norms = []
    with torch.random.fork_rng(range(torch.cuda.device_count())), torch.enable_grad():
        torch.manual_seed(settings.seed)
        model = blueprint.build(reader.vectors.matrix, config["options"])
        model.to(reader.device).train()
        for indices in torch.randint(len(corpus), (int(count), size)):
            batch = corpus.batch(indices)
            model.zero_grad()
            start_logits, end_logits = model(*batch.inputs)
            mask = _passage_mask(batch)
            ops.span_loss(start_logits, end_logits, batch.starts, batch.ends, mask).backward()
            gradients = [p.grad for p in model.parameters() if p.grad is not None]
            norms.append(float(torch.nn.utils.get_total_norm(gradients)))
    return norms


def _passage_mask(batch: AnyBatch) -> torch.Tensor:
    positions = torch.arange(batch.passage_ids.shape[1], device=batch.passage_ids.device)
    return positions < batch.passage_lengths[:, None]
