"""What training reads of a passage: windows, the marker, and questions asked of the wrong one."""

from dataclasses import replace

import pytest
import torch

from iterqa_fast.data import Corpus, Example, GoldAnswer
from iterqa_fast.data.demo import demo_task
from iterqa_fast.data.mismatches import with_unanswerable
from tests.data.samples import EXAMPLES, vectors_for

WORDS = [f"w{number}" for number in range(9000)]
DOCUMENT = " ".join(WORDS)


def asking_for(first, last, question="?"):
    text = " ".join(WORDS[first : last + 1])
    return Example(question, "", question, DOCUMENT, [GoldAnswer(text, DOCUMENT.index(text))])


@pytest.mark.parametrize("marker", [False, True])
def test_every_answer_that_fits_is_in_its_window(marker):
    spans = [(0, 0), (299, 300), (4000, 4299), (8990, 8995), (8999, 8999)]
    examples = [asking_for(*span, f"Why {n}?") for n in range(8) for span in spans]
    vectors = vectors_for(DOCUMENT).with_marker(marker)
    corpus = Corpus.encode([*examples, asking_for(4000, 4300)], vectors).in_windows(300, 30)
    assert corpus.examples == examples
    batch = corpus.batch(range(len(corpus)))
    assert set(batch.passage_lengths.tolist()) == {300 + marker}
    assert (batch.passage_ids[:, marker:].diff() == 1).all()
    assert (batch.passage_ids[:, 0] == len(WORDS)).tolist() == [marker] * len(corpus)
    for index, (start, end) in enumerate(zip(batch.starts.tolist(), batch.ends.tolist())):
        assert batch.passage_ids[index, [start, end]].tolist() == list(spans[index % len(spans)])
        assert corpus.span_text(index, start, end) == examples[index].answers[0].text
    assert len(set(batch.starts[1 :: len(spans)].tolist())) > 4


def test_short_passages_are_read_whole():
    corpus = Corpus.encode(EXAMPLES, vectors_for("the bell"))
    assert corpus.in_windows(2**63 - 1, 2**63 - 1).fingerprint() == corpus.fingerprint()


def test_the_marker_precedes_each_passage_and_answers_the_unanswerable():
    vectors = vectors_for("who rang a bell")
    examples = [
        Example("1", "", "Who?", "A bell", [GoldAnswer("bell", 2)]),
        Example("2", "", "Who rang?", "A bell", unanswerable=True),
        Example("3", "", "Who?", ""),
    ]
    corpus = Corpus.encode(examples, vectors.with_marker(True))
    batch = corpus.batch([0, 1, 2])
    assert batch.passage_ids.tolist() == [[4, 2, 3], [4, 2, 3], [4, 0, 0]]
    assert batch.passage_lengths.tolist() == [3, 3, 1]
    assert batch.starts.tolist() == batch.ends.tolist() == [2, 0, -1]
    assert [corpus.span_text(0, *span) for span in [(0, 0), (0, 2), (1, 2)]] == ["", "", "A bell"]
    assert corpus.in_windows(1, 9).batch([0, 1]).starts.tolist() == [1, 0]


def test_new_words_go_before_the_marker_and_change_no_known_one():
    known = vectors_for("Paris rome").with_marker(True)
    extended = known.extended(vectors_for("paris oslo ROME"))
    assert extended.words[: extended.no_answer_id] == ["Paris", "rome", "oslo"]
    torch.testing.assert_close(extended.matrix[[0, 1, 3]], known.matrix)
    assert extended.matrix[2].tolist() == [2, 3]


@pytest.mark.parametrize("one_passage_an_article", [False, True])
def test_a_wrong_passage_lacks_the_answer_and_is_from_the_same_article(one_passage_an_article):
    task = demo_task(240, 0)
    examples = task.train
    if not one_passage_an_article:
        examples = [replace(e, title=str(n // 60)) for n, e in enumerate(examples)]
    vectors = task.vectors.with_marker(True)
    corpus = Corpus.encode(examples, vectors)
    mixed = with_unanswerable(corpus)
    assert mixed.examples[:240] == examples
    assert len({example.id for example in mixed.examples}) == 360
    titles = {example.context: example.title for example in examples}
    for made, asked in zip(mixed.examples[240:], examples[::2]):
        assert (made.unanswerable, made.question) == (True, asked.question)
        assert asked.answers[0].text not in made.context
        assert (titles[made.context] == asked.title) != one_passage_an_article
    everything = range(len(mixed))
    encoded_afresh = Corpus.encode(mixed.examples, vectors)
    torch.testing.assert_close(mixed.batch(everything), encoded_afresh.batch(everything))
    assert with_unanswerable(mixed) is mixed


@pytest.mark.parametrize(("blanks", "total"), [(1, 100), (60, 100), (150, 150)])
def test_a_files_own_unanswerable_questions_are_topped_up(blanks, total):
    task = demo_task(200 + blanks, 0)
    blank = [replace(example, answers=(), unanswerable=True) for example in task.train[200:]]
    corpus = Corpus.encode(task.train[:200] + blank, task.vectors.with_marker(True))
    assert sum(example.unanswerable for example in with_unanswerable(corpus).examples) == total


def test_a_holdout_of_one_passage_borrows_questions_and_no_passage():
    task = demo_task(60, 0)
    vectors = task.vectors.with_marker(True)
    kept, held_out = Corpus.encode(task.train, vectors).split(0.1)
    mixed = with_unanswerable(held_out, kept)
    assert [example.unanswerable for example in mixed.examples] == [False] * 6 + [True] * 2
    assert {example.context for example in mixed.examples} == {held_out.examples[0].context}
    afresh = Corpus.encode(mixed.examples, vectors)
    torch.testing.assert_close(mixed.batch(range(8)), afresh.batch(range(8)))
