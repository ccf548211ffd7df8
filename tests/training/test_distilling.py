"""The scripts that make the built-in reader, with labels that give each token's place away."""

import sys

import numpy as np
import pytest
import torch

import iterqa_fast as iq
from iterqa_fast.data import read_examples
from iterqa_fast.evaluation import evaluate
from scripts.squad_reader import distil, pack, recipe
from scripts.squad_reader.labels import HINT_SHAPE, Labels
from tests.commands import read_json, tensors
from tests.training.test_word_pieces import table  # noqa: F401 (it stands in for MiniLM's)


@pytest.fixture
def labels(files, tmp_path, monkeypatch):
    """The logits point at the gold span, and each hint is a byte of its token's id."""
    small = {"epochs": 2, "holdout": 0.2, "options": {"hidden_size": 4, "word_width": 5}}
    monkeypatch.setattr(recipe, "CHANGES", recipe.CHANGES | small)
    corpus = recipe.training_corpus(str(files.train))
    labels = Labels(tmp_path / "labels", corpus, create=True)
    for index, first in enumerate(labels.firsts[:-1]):
        batch = corpus.batch([index])
        ids = torch.cat([batch.passage_ids[0], batch.question_ids[0]]).numpy()
        labels.hints[first : first + len(ids)] = ids[:, None, None] % 128
        labels.logits[[first + batch.starts.item(), first + batch.ends.item()], [0, 1]] = 9
    labels.done[:] = True
    np.savez(labels.directions, variances=np.ones(HINT_SHAPE))
    arguments = [tmp_path / "labels", tmp_path / "run", "--train", files.train]
    monkeypatch.setattr(sys, "argv", ["distil", *map(str, arguments)])
    return labels


@pytest.mark.usefixtures("labels")
@pytest.mark.filterwarnings("ignore::iterqa_fast.errors.CoverageWarning")
def test_labels_follow_the_windows_and_the_packed_run_answers(files, tmp_path, monkeypatch):
    forward, hint_loss = distil.Student.forward, distil.Student.hint_loss
    soft_loss, batches, hinted = distil.soft_loss, [], []

    def watched_forward(student, batch):
        batches.append(batch)
        return forward(student, batch)

    def watched_soft_loss(start, end, taught, lengths):
        best = torch.stack([rows.max(0).indices for rows in taught.split(lengths.tolist())])
        assert best.T.tolist() == [batches[-1].starts.tolist(), batches[-1].ends.tolist()]
        return soft_loss(start, end, taught, lengths)

    def watched_hint_loss(student, states, hints):
        p, p_lengths, q, q_lengths = batches[-1][:4]
        rows = [ids[:length] for ids, length in zip([*p, *q], [*p_lengths, *q_lengths])]
        assert hints[:, 0, 0].tolist() == (torch.cat(rows) % 128).tolist()
        hinted.append(len(batches))
        return hint_loss(student, states, hints)

    monkeypatch.setattr(distil.Student, "forward", watched_forward)
    monkeypatch.setattr(distil.Student, "hint_loss", watched_hint_loss)
    monkeypatch.setattr(distil, "soft_loss", watched_soft_loss)
    monkeypatch.setattr(distil, "FIRST_WINDOW", 6)
    monkeypatch.setattr(distil, "MARGIN", 1)
    distil.main()
    assert batches[0].passage_ids.shape[1] == 6 < batches[-1].passage_ids.shape[1]
    assert 0 < len(hinted) < len(batches)

    packed = tmp_path / "packed"
    pack.pack(tmp_path / "run", packed, str(files.dev))
    assert {x.dtype for x in tensors(packed, "best").values()} == {torch.float16, torch.int64}
    assert str(files.train) not in (packed / "config.json").read_text()
    dev, _ = read_examples(files.dev)
    answers = iq.load(packed).answer_batch([e.question for e in dev], [e.context for e in dev])
    f1 = evaluate(dev, {e.id: answer.text for e, answer in zip(dev, answers)})["f1"]
    assert f1 == pytest.approx(read_json(packed / "summary.json")["f1"])


def test_incomplete_labels_and_those_of_other_questions_are_refused(labels, files, tmp_path):
    labels.done[3] = False
    with pytest.raises(SystemExit, match="incomplete"):
        distil.main()
    with pytest.raises(SystemExit, match="no labels of these questions"):
        Labels(tmp_path / "labels", recipe.training_corpus(str(files.dev)))
