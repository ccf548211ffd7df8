import numpy as np
import pytest
import torch

import iterqa_fast as iq
from iterqa_fast.analysis import measures
from iterqa_fast.data import Corpus, Example, read_examples
from iterqa_fast.models.blueprints import Blueprint
from tests.commands import iterqa, metrics, write_rows
from tests.data.samples import vectors_for


class FirstThenLast:
    """Attends to the question's first token, then twice to its last. Padding holds NaN."""

    def attention_maps(self, passage_ids, passage_lengths, question_ids, question_lengths):
        padding = torch.arange(passage_ids.shape[1]) >= passage_lengths[:, None]
        maps = {}
        for name, chosen in ("a", 0 * question_lengths), ("b", question_lengths - 1):
            weights = torch.nn.functional.one_hot(chosen, question_ids.shape[1]).float()
            maps[name] = torch.where(padding[:, :, None], torch.nan, weights[:, None])
        return maps | {"c": maps["b"]}


def test_the_shift_is_summed_over_the_passage_and_averaged_over_occurrences():
    examples = [Example("", "", "Which year year", "word " * count) for count in range(1, 6)]
    examples += [Example("", "", "rare rare", "word")] * 4
    corpus = Corpus.encode(examples, vectors_for("year"))
    assert measures.attention_shifts(FirstThenLast(), corpus) == {
        "a to b": [("year", 15 / 10, 5), ("which", -15 / 5, 5)],
        "b to c": [("which", 0, 5), ("year", 0, 5)],
    }


@pytest.mark.parametrize("name", ["iterative", "match-lstm"])
def test_a_reading_agrees_with_the_runs_answer(files, runs, name):
    reader = iq.load(runs / name)
    examples, _ = read_examples(files.dev)
    corpus = Corpus.encode(examples, reader.vectors).to(reader.device)
    reading = measures.read_example(reader.model, corpus, 7)
    assert reading.answer == reader.answer(examples[7].question, examples[7].context)
    assert corpus.span_text(7, *reading.predicted) == reading.answer.text
    assert corpus.span_text(7, *reading.gold) == examples[7].answers[0].text
    start, end = reading.probabilities[(0, 1), reading.predicted]
    assert start * end == pytest.approx(reading.answer.score, rel=1e-4)
    assert len(reading.attention) == 2
    for weights in reading.attention.values():
        assert weights.shape == (len(reading.passage), len(reading.question))
        np.testing.assert_allclose(weights.sum(1), 1, rtol=1e-5)


def test_gradient_norms_are_those_of_the_runs_first_step(files, tmp_path):
    examples = read_examples(files.train)[0][:1]
    one = files._replace(train=write_rows(tmp_path / "one.jsonl", examples))
    iterqa("train", *one.flags, "--epochs", 2, "--seed", 5, "--out", tmp_path / "run")
    reader = iq.load(tmp_path / "run", device="cpu")
    state = torch.get_rng_state()
    corpus = Corpus.encode(examples, reader.vectors)
    norms = measures.initial_gradient_norms(reader, Blueprint("iterative"), corpus)
    assert torch.equal(torch.get_rng_state(), state)
    first_step = metrics(tmp_path / "run", "train")[0]
    assert first_step["step"] == 1
    assert norms == pytest.approx([first_step["grad_norm"]] * 8, rel=1e-4)


def test_the_marker_of_a_run_that_abstains_is_drawn_as_its_first_token(files, tmp_path):
    reader = iq.train(**files._asdict(), hidden_size=4, no_answer=True, max_steps=1, out=tmp_path)
    corpus = Corpus.encode(read_examples(files.dev)[0], reader.vectors).to(reader.device)
    reading = measures.read_example(reader.model, corpus, 0)
    assert reading.passage[0] == "<no answer>"
    assert len(reading.passage) == reading.probabilities.shape[1]
    for (first, last), text in [
        (reading.gold, reading.example.answers[0].text),
        (reading.predicted, reading.answer.text),
    ]:
        assert "".join(reading.passage[first : last + 1]) == text.replace(" ", "")
    assert measures.read_example(reader.model, corpus, 0, threshold=1e9).predicted == (0, 0)
