from collections import defaultdict

import torch

from iterqa_fast.data import Corpus
from iterqa_fast.data.demo import demo_task


def test_passages_are_short_and_fully_covered_and_hold_their_answers():
    train, dev, vectors = demo_task(1000, 50)
    assert (len(train), len(dev)) == (1000, 50)
    assert len({example.id for example in train + dev}) == 1050
    assert not {example.context for example in train} & {example.context for example in dev}
    corpus = Corpus.encode(train + dev, vectors)
    assert corpus.coverage == 1
    assert 30 <= corpus.passage_lengths.min() <= corpus.passage_lengths.max() <= 50
    batch = corpus.batch(range(len(corpus)))
    for index, (start, end) in enumerate(zip(batch.starts.tolist(), batch.ends.tolist())):
        assert corpus.span_text(index, start, end) == corpus.examples[index].answers[0].text


def test_the_passage_alone_does_not_tell_the_answer():
    answers = defaultdict(list)
    for example in demo_task(600, 0).train:
        answers[example.context] += example.answers
    assert all(len(set(found)) == len(found) == 6 for found in answers.values())


def test_the_task_is_the_same_whatever_the_seed():
    first = demo_task(12, 6)
    torch.manual_seed(123)
    second = demo_task(12, 6)
    assert first[:2] == second[:2]
    assert torch.equal(first.vectors.matrix, second.vectors.matrix)
