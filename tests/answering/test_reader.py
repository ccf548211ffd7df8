import shutil
import warnings

import numpy as np
import pytest
import torch

import iterqa_fast as iq
from iterqa_fast.answering import Answer, decoding
from iterqa_fast.data import Corpus, Example, corpus, read_examples, tokenize
from iterqa_fast.errors import CoverageWarning, InputError
from iterqa_fast.runs.folder import RunFolder
from tests.answering.helpers import scripted
from tests.commands import process

QUESTION = "Where does Ada live?"
CONTEXT = "Boris speaks Thai. Ada lives in New York. Chen plays the harp."


@pytest.fixture(scope="module")
def reader(trained):
    return iq.load(trained, device="cpu")


def test_top_answers_are_the_most_probable_spans(reader):
    batch = Corpus.encode([Example("", "", QUESTION, CONTEXT)], reader.vectors).batch([0])
    starts, ends = (logits[0].softmax(0).tolist() for logits in reader.model(*batch.inputs))
    tokens = tokenize(CONTEXT)
    spans = [
        (starts[i] * ends[j], tokens.starts[i], tokens.ends[j])
        for i in range(len(starts))
        for j in range(i, min(i + 3, len(starts)))
    ]
    expected = sorted(spans, reverse=True)[:6]
    answers = reader.top_answers(QUESTION, CONTEXT, 6, max_answer_tokens=3)
    assert [(a.start, a.end) for a in answers] == [span[1:] for span in expected]
    assert [a.score for a in answers] == pytest.approx([span[0] for span in expected], rel=1e-4)
    assert answers[0] == reader.answer(QUESTION, CONTEXT, max_answer_tokens=3)
    assert len(reader.top_answers(QUESTION, "two words", 10)) == 3


@pytest.mark.parametrize(
    "context", ["  Ada\r\nlives\u00a0in \u200bOslo", "İİİ 👩‍🚀 Ada ẞ lives in Lima", "zzz qqq", "."]
)
def test_an_answer_is_an_exact_slice(reader, context):
    answers = reader.top_answers(QUESTION, context, 20)
    assert answers
    for answer in answers:
        assert answer.text == context[answer.start : answer.end] == answer.text.strip() != ""


def test_a_batch_answers_like_single_calls(reader, files):
    pairs = [(e.question, e.context) for e in read_examples(files.dev)[0]] * 3
    pairs += [(QUESTION, ""), ("", CONTEXT), (QUESTION, CONTEXT * 5), (QUESTION, " \n")]
    together = reader.answer_batch(*zip(*pairs))
    alone = [reader.answer(*pair) for pair in pairs]
    assert [(a.start, a.end) for a in together] == [(a.start, a.end) for a in alone]
    assert [a.score for a in together] == pytest.approx([a.score for a in alone], rel=1e-4)
    assert together[-1] == together[-4] == Answer("", 0, 0, 0.0)
    assert reader.answer_batch([], []) == []


class Pointer(torch.nn.Module):
    """Starts at one word and ends at another, wherever they stand."""

    def __init__(self, vectors, start, end):
        super().__init__()
        self.words = vectors.index[start], vectors.index[end]

    def forward(self, passage_ids, *_):
        return tuple(weight * (passage_ids == word) for weight, word in zip((9.0, 8.0), self.words))


def test_separate_decoding_can_cross_and_joint_decoding_cannot(reader):
    encoded = Corpus.encode([Example("q", "", QUESTION, CONTEXT)], reader.vectors)
    ordered, crossed = (Pointer(reader.vectors, *w) for w in [("new", "york"), ("york", "new")])
    assert decoding.predict(ordered, encoded, decoding="separate") == {"q": "New York"}
    assert decoding.predict(crossed, encoded, decoding="separate") == {"q": ""}
    assert decoding.predict(crossed, encoded) == {"q": "York"}


def test_a_long_passage_is_searched_to_its_end(reader):
    context = "Boris speaks Thai. " * 3000 + "Ada lives in New York."
    assert 0 < reader.answer(QUESTION, context).score <= 1
    encoded = Corpus.encode([Example("q", "", QUESTION, context)], reader.vectors)
    assert decoding.predict(Pointer(reader.vectors, "new", "york"), encoded) == {"q": "New York"}


def test_long_passages_do_not_inflate_a_batch(reader):
    contexts = ["a " * 9000, *["a " * 200] * 100, *["a"] * 100]
    encoded = Corpus.encode([Example("", "", "", text) for text in contexts], reader.vectors)
    batches = list(decoding.sorted_batches(encoded))
    assert sorted(np.concatenate(batches)) == list(range(len(contexts)))
    assert max(encoded.batch(batch).passage_ids.numel() for batch in batches) == 9000


def test_texts_past_the_limits_are_refused_before_the_work(reader, monkeypatch):
    monkeypatch.setattr(reader, "model", None)
    with pytest.raises(InputError, match="passage has 100,001 tokens, and the limit is 100,000"):
        reader.answer(QUESTION, "a " * 100_001)
    with pytest.raises(InputError, match="question has 1,001 tokens"):
        reader.answer("a " * 1_001, CONTEXT)
    monkeypatch.setattr(corpus, "tokenize", None)
    with pytest.raises(InputError, match="1,000,002 characters"):
        reader.answer(QUESTION, "a " * 500_001)


def test_bad_arguments_are_named(reader, trained):
    with pytest.raises(TypeError, match="context must be a str, got NoneType"):
        reader.answer(QUESTION, None)
    with pytest.raises(TypeError, match="contexts must be a list"):
        reader.answer_batch([QUESTION], CONTEXT)
    with pytest.raises(InputError, match="one context for each question, got 1 for 2"):
        reader.answer_batch([QUESTION] * 2, [CONTEXT])
    with pytest.raises(InputError, match="k must be"):
        reader.top_answers(QUESTION, CONTEXT, 0)
    with pytest.raises(InputError, match="device must be"):
        iq.load(trained, device="gpu")
    with pytest.raises(InputError, match="weights must be"):
        iq.load(trained, weights="worst")


def test_loading_leaves_the_random_state_alone(trained):
    before = torch.get_rng_state()
    iq.load(trained)
    assert torch.get_rng_state().equal(before)


def test_answering_imports_no_command_line_plots_triton_or_jax(trained, tmp_path):
    """JAX would reserve most of a GPU's memory. An empty module stands in for it."""
    (tmp_path / "jax.py").touch()
    program = (
        "import sys; sys.path.append(sys.argv[2]); import iterqa_fast as iq; "
        "reader = iq.load(sys.argv[1], device='cpu'); assert reader.search('Ada?', ['Ada']); "
        "print('loaded:', sorted({'typer', 'matplotlib', 'triton', 'jax'} & set(sys.modules)))"
    )
    with process("-c", program, trained, tmp_path) as child:
        assert "loaded: []" in child.communicate(timeout=120)[0]


def test_the_longest_answer_is_the_runs_unless_given():
    context = "from " + "a " * 20 + "to"
    reader = scripted(context, {"from": 9}, {"to": 9})
    assert reader.answer("", context).text != context
    reader.config["max_answer_tokens"] = 22
    assert reader.answer("", context).text == context
    assert reader.answer("", context, max_answer_tokens=21).text != context


def test_text_that_the_vectors_barely_cover_gets_a_notice(reader):
    foreign = "Wo wohnt Ada", "Ada wohnt seit Jahren dort"
    for call in (reader.answer, reader, lambda question, text: reader.search(question, [text])):
        with pytest.warns(CoverageWarning, match="cover only 25%"):
            call(*foreign)
    with warnings.catch_warnings(action="error"):
        reader.answer(QUESTION, CONTEXT)
        reader.answer("Who?", "Zoë Kim")


@pytest.mark.parametrize("name", iq.models.NAMES)
def test_torchs_default_dtype_changes_no_answer(trained, tmp_path, name):
    folder = RunFolder(shutil.copytree(trained, tmp_path / "run"))
    options = {"hidden_size": 4}
    folder.write_config(folder.read_config() | {"model": name, "options": options})
    model = iq.models.build(name, folder.read_vectors().matrix, **options)
    folder.write_tensors("best.safetensors", model.state_dict())

    def answers():
        reader = iq.load(folder.path, device="cpu")
        return reader.top_answers(QUESTION, CONTEXT), reader.search(QUESTION, [CONTEXT])

    usual = answers()
    torch.set_default_dtype(torch.float64)
    try:
        assert answers() == usual
    finally:
        torch.set_default_dtype(torch.float32)


def test_dir_shows_the_whole_api():
    assert set(iq.__all__) <= set(dir(iq))
    assert all(getattr(iq, name) for name in iq.__all__)
