"""Fine-tuning, long documents, abstaining, and training from Python."""

import json
import shutil
import signal
from dataclasses import replace

import numpy as np
import pytest
import torch

import iterqa_fast as iq
from iterqa_fast.data import Example, GoldAnswer, read_examples
from iterqa_fast.errors import InputError
from iterqa_fast.training.trainer import Trainer
from tests.commands import (
    assert_same_tensors,
    contents,
    iterqa,
    metrics,
    read_json,
    refusal,
    tensors,
    write_rows,
)


def fine_tune(files, parent, out, *flags):
    return ("train", "--from", parent, "--train", files.train, "--out", out, *flags)


def test_fine_tuning_starts_from_the_runs_weights_and_leaves_it_alone(files, trained, tmp_path):
    before = contents(trained)
    flags = ["--max-steps", 1, "--learning-rate", 1e-6, "--dropout", 0.1]
    iterqa(*fine_tune(files, trained, tmp_path, *flags))
    reader, parent = iq.load(tmp_path), iq.load(trained)
    assert_same_tensors(reader.model.state_dict(), parent.model.state_dict(), 2e-6)
    assert reader.config["options"] == parent.config["options"] | {"dropout": 0.1}
    assert reader.vectors.words == parent.vectors.words
    assert contents(trained) == before


def test_fine_tuning_takes_in_new_words(files, trained, tmp_path):
    more = tmp_path / "more.txt"
    more.write_text("".join(f"{word}{' 0.25' * 20}\n" for word in ("ada", "aspirin")))
    output = iterqa(*fine_tune(files, trained, tmp_path / "run", "--vectors", more, "--epochs", 1))
    old, new = iq.load(trained).vectors, iq.load(tmp_path / "run").vectors
    assert new.words == [*old.words, "aspirin"]
    assert new.matrix.equal(torch.cat([old.matrix, torch.full((1, 20), 0.25)]))
    assert "disagrees with the run" in output
    more.write_text("aspirin 1 2 3\n")
    assert "width 20" in refusal(*fine_tune(files, trained, tmp_path / "other", "--vectors", more))


def test_fine_tuning_cannot_change_the_weights_shapes(files, trained, tmp_path):
    assert "hidden_size 8" in refusal(*fine_tune(files, trained, tmp_path, "--hidden-size", 9))
    assert "model 'iterative'" in refusal(*fine_tune(files, trained, tmp_path, "--model", "bidaf"))


def test_a_fine_tuned_run_resumes_from_its_parent_and_later_without_it(files, trained, tmp_path):
    parent, run = shutil.copytree(trained, tmp_path / "parent"), tmp_path / "run"
    flags = ["--no-answer", "--vectors", files.vectors, "--device", "cpu", "--max-steps"]
    iterqa(*fine_tune(files, parent, tmp_path / "straight", *flags, 4))
    run.mkdir()
    shutil.copy(tmp_path / "straight/config.json", run)
    iterqa("train", "--resume", "--out", run, "--device", "cpu", "--max-steps", 2)
    shutil.rmtree(parent)
    iterqa(*fine_tune(files, parent, run, *flags, 4, "--resume"))
    assert_same_tensors(tensors(run), tensors(tmp_path / "straight"))


def test_a_long_answer_at_the_end_of_a_long_document_is_learnt(files, trained, tmp_path):
    answer = "New" + " twenty" * 22 + " York"
    context = "Boris speaks Thai. " * 3000 + f"Ada lives in {answer}. Chen plays the harp."
    gold = [GoldAnswer(answer, context.index(answer))]
    examples = [Example(str(n), "", f"Where does Ada live? {n}", context, gold) for n in range(16)]
    data = {"train": write_rows(tmp_path / "long.jsonl", examples), "vectors": files.vectors}
    settings = {"hidden_size": 8, "max_passage_tokens": 40, "epochs": 15, "learning_rate": 0.03}
    reader = iq.train(**data, **settings, batch_size=8, out=tmp_path / "run")
    assert reader.answer("Where does Ada live?", context).text == answer
    assert reader.config["max_answer_tokens"] == 24
    assert iq.load(trained).config["max_answer_tokens"] == 15


def test_only_the_papers_presets_cut_a_long_question(files, trained, tmp_path):
    examples = read_examples(files.train)[0]
    examples[0] = replace(examples[0], question="so " * 39 + "where")
    data = ["--train", write_rows(tmp_path / "long.jsonl", examples), "--max-steps", 1]
    for number, (flags, cut) in enumerate(
        [([], True), (["--model", "iterative-plus"], False), (["--from", trained], False)]
    ):
        output = iterqa("train", *files.flags, *data, *flags, "--out", tmp_path / str(number))
        assert ("Questions cut to their first 30 tokens in training: 1." in output) == cut
        settings = read_json(tmp_path / f"{number}/config.json")["settings"]
        assert (settings["max_question_tokens"] < 40) == cut


def test_skipped_lines_of_vectors_are_counted(files, tmp_path):
    vectors = tmp_path / "vectors.txt"
    vectors.write_bytes(files.vectors.read_bytes() + b"caf\xc3" + b" 1" * 20)
    flags = ["--vectors", vectors, "--max-steps", 1, "--out", tmp_path / "run"]
    assert "not UTF-8, skipped: 1." in iterqa("train", *files.flags, *flags)


@pytest.fixture(scope="module")
def marked(files, tmp_path_factory):
    """A file that asks where people live, of passages that say so and of passages that do not."""
    names = ["Ada", "Boris", "Chen", "Dara", "Emil", "Farah", "Goran", "Hana", "Ivan", "Jun"]
    lines = ["title,question,context,answer"]
    for name in names:
        for city, language in [("Oslo", "Thai"), ("Lima", "Zulu"), ("Cairo", "Greek")]:
            asked = f"{name},Where does {name} live?"
            lines.append(f"{asked},{name} speaks {language}. {name} lives in {city}.,{city}")
            lines.append(f"{asked},{name} speaks {language}. {name} plays the harp.,")
    path = tmp_path_factory.mktemp("marked") / "questions.csv"
    path.write_text("\n".join(lines))
    return path


def test_a_reader_learns_to_abstain_from_a_files_unanswerable_questions(files, marked, tmp_path):
    flags = ["--train", marked, "--dev", marked, "--epochs", 10, "--learning-rate", 0.02]
    output = iterqa("train", *files.flags, *flags, "--no-answer", "--out", tmp_path)
    assert "54 train, 6 holdout, 60 dev" in output
    reader, summary = iq.load(tmp_path), read_json(tmp_path / "summary.json")
    assert reader.no_answer_threshold == summary["no_answer_threshold"] != 0
    assert (
        reader.answer("Where does Kofi live?", "Kofi speaks Thai. Kofi plays the harp.").text == ""
    )
    assert (
        reader.answer("Where does Kofi live?", "Kofi speaks Thai. Kofi lives in Lima.").text
        == "Lima"
    )


def test_the_threshold_comes_from_the_holdout_and_gives_the_logged_scores(files, trained, tmp_path):
    other_dev = [replace(e, question="Why?") for e in read_examples(files.dev)[0]]
    devs = {"a": files.dev, "b": write_rows(tmp_path / "other.jsonl", other_dev)}
    for name, dev in devs.items():
        flags = ["--no-answer", "--holdout", 0.3, "--dev", dev, "--epochs", 1]
        assert "made by asking of another" in iterqa(
            *fine_tune(files, trained, tmp_path / name, *flags)
        )
    first, second = (iq.load(tmp_path / name).no_answer_threshold for name in devs)
    assert first == second != 0

    joined = tmp_path / "joined"
    iterqa("ensemble", tmp_path / "a", tmp_path / "b", "--out", joined)
    holdout, answers = tmp_path / "a/holdout.jsonl", tmp_path / "answers.json"
    for run in (tmp_path / "a", joined):
        iterqa("predict", run, holdout, "--out", answers)
        scores = json.loads(iterqa("evaluate", "--v2", holdout, answers))
        assert (scores["HasAns_total"], scores["NoAns_total"]) == (28, 14)
        assert scores["f1"] == read_json(run / "summary.json")["holdout"]["f1"]
    assert "can abstain" in refusal("ensemble", trained, tmp_path / "a", "--out", tmp_path / "c")


def test_abstaining_needs_a_passage_without_the_answer(files, tmp_path):
    same = [Example(t, t, "Who?", f"Ada {t}", [GoldAnswer("Ada", 0)]) for t in "abc"]
    flags = ["--train", write_rows(tmp_path / "same.jsonl", same), "--no-answer"]
    assert "no other passage" in refusal("train", *files.flags, *flags, "--out", tmp_path)


def test_python_trains_what_the_command_trains(files, trained, tmp_path):
    before = torch.get_rng_state()
    settings = {"hidden_size": 8, "batch_size": 16, "epochs": 3, "holdout": np.float64(0.2)}
    with torch.no_grad():
        reader = iq.train(**files._asdict(), **settings, device=torch.device("cpu"), out=tmp_path)
    assert torch.get_rng_state().equal(before)
    assert_same_tensors(reader.model.state_dict(), tensors(trained, "best"))
    assert read_json(tmp_path / "summary.json")["command"].startswith("iq.train(train=")
    for wrong, message in [
        ({}, "already holds a run"),
        ({"epoch": 1}, "no setting 'epoch'"),
        ({"log_every": 0}, "log_every must be"),
    ]:
        with pytest.raises(InputError, match=message):
            iq.train(**files._asdict(), **wrong, out=tmp_path)


def test_ctrl_c_in_python_saves_and_then_interrupts(files, tmp_path, monkeypatch):
    step = Trainer._step
    monkeypatch.setattr(Trainer, "_step", lambda t: (step(t), signal.raise_signal(signal.SIGINT)))
    with pytest.raises(KeyboardInterrupt):
        iq.train(**files._asdict(), hidden_size=4, out=tmp_path)
    monkeypatch.undo()
    iq.train(out=tmp_path, resume=True, max_steps=2)
    assert [row["step"] for row in metrics(tmp_path, "train")] == [1, 2]
