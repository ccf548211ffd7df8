"""Runs on word pieces, with a tiny table in place of MiniLM's."""

import copy
import hashlib
import json
import os
import shutil
import socket
import string
import sys
import threading
import warnings
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from torch import nn

import iterqa_fast as iq
from iterqa_fast import cli
from iterqa_fast.data import Corpus, Example, load_corpus, piece_table, read_examples
from iterqa_fast.errors import CoverageWarning, InputError
from iterqa_fast.evaluation import evaluate
from iterqa_fast.runs.settings import Settings
from iterqa_fast.training.ranks import Ranks
from iterqa_fast.training.steps import PlainStep, StaticStep
from tests.answering.test_export import WITHOUT_THE_PACKAGE
from tests.commands import assert_same_tensors, iterqa, process, read_json, refusal, tensors
from tests.training.stock_reader import Dense
from tests.training.test_ranks import assert_equals_one_process, finish

LETTERS = string.ascii_lowercase + string.digits
PIECES = ["[PAD]", "[UNK]", *".,?'", *LETTERS, *(f"##{x}" for x in LETTERS), "the", "kiln", "who"]
TABLE = 1 + torch.randn(len(PIECES), piece_table.WIDTH, generator=torch.Generator().manual_seed(0))
WIDTH = 11
QUESTION, CONTEXT = "Who rebuilt the kilns?", "Zoë Quarrington rebuilt the kilns in 1,915."
REMEDY = "vocab.txt and model.safetensors.*all-MiniLM-L6-v2.*ITERQA_WORD_PIECES"


def checksums(folder):
    return {path.name: hashlib.sha256(path.read_bytes()).hexdigest() for path in folder.iterdir()}


@pytest.fixture(scope="module", autouse=True)
def table(tmp_path_factory):
    folder = tmp_path_factory.mktemp("table")
    (folder / piece_table.VOCABULARY).write_text("".join(f"{piece}\n" for piece in PIECES))
    save_file({piece_table.TENSOR: TABLE}, folder / piece_table.WEIGHTS)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(piece_table, "SHA256", checksums(folder))
        patch.setenv(piece_table.FOLDER_VARIABLE, str(folder))
        yield folder


@pytest.fixture(scope="module")
def flags(files):
    data = ["--train", files.train, "--dev", files.dev, "--holdout", 0.2, "--device", "cpu"]
    sizes = ["--piece-dimensions", WIDTH, "--hidden-size", 8, "--batch-size", 16, "--epochs", 1]
    return ["train", "--word-pieces", *data, *sizes]


@pytest.fixture(scope="module")
def run(flags, tmp_path_factory):
    run = tmp_path_factory.mktemp("pieces") / "run"
    assert "covering 100.0%" in iterqa(*flags, "--model", "iterative-max", "--out", run)
    return run


def test_a_word_is_the_scaled_mean_of_its_pieces_on_the_principal_components():
    vectors = piece_table.new_piece_vectors(WIDTH)
    centred = TABLE - TABLE.mean(0)
    axes = torch.linalg.svd(centred, full_matrices=False).Vh[:WIDTH]
    torch.testing.assert_close(
        (axes @ vectors.projection).abs(), torch.eye(WIDTH), atol=1e-3, rtol=0
    )

    cuts = [["kiln"], ["kiln", "##s"], ["z", "##o", "##e"], ["1", ",", "5"], ["a", *["##a"] * 63]]
    means = torch.stack([centred[[PIECES.index(x) for x in cut]].mean(0) for cut in cuts])
    expected = 5 * nn.functional.normalize(means @ vectors.projection)
    context = f"Kiln kilns Zoë 1,5 {'a' * 300} \U0001f600 \ud800"
    examples = [Example("", "", "kilns", context), Example("", "", "", "")]
    batch = Corpus.encode(examples, vectors.with_marker(True)).batch([0, 1])
    marker, *words, emoji, stray = batch.passage_vectors[0]
    torch.testing.assert_close(torch.stack(words), expected, atol=1e-4, rtol=0)
    assert marker.equal(vectors.with_marker(True).matrix[-1])
    assert not torch.cat([emoji, stray, *batch.passage_vectors[1, 1:]]).any()
    assert batch.question_ids[0, 0] == batch.passage_ids[0, 2] != batch.passage_ids[0, 1]


def test_a_cached_corpus_has_the_same_vectors(files):
    vectors = piece_table.new_piece_vectors(WIDTH)
    fresh = Corpus.encode(read_examples(files.dev)[0], vectors)
    for _ in range(2):
        assert_same_tensors(load_corpus(files.dev, vectors)[0].batch([3]), fresh.batch([3]))


def test_a_run_stores_the_projection_and_no_table(run, trained):
    assert {k: t.shape for k, t in tensors(run, "vectors").items()} == {"projection": (384, WIDTH)}
    assert not (run / "vocabulary.json").exists()
    assert "word_pieces" not in read_json(trained / "config.json")["settings"]


@pytest.mark.parametrize("name", iq.models.NAMES)
def test_a_model_reads_new_words_as_if_they_were_in_its_table(name):
    vectors = piece_table.new_piece_vectors(WIDTH)
    corpus = Corpus.encode([Example("", "", QUESTION, CONTEXT), Example("", "", "a", "b")], vectors)
    larger = torch.cat([vectors.matrix, torch.from_numpy(vectors.pieces.vectors(corpus.new_words))])
    small, large = (
        iq.models.build(name, m, hidden_size=4).eval() for m in (vectors.matrix, larger)
    )
    large.load_state_dict(small.state_dict())
    inputs = corpus.batch([0, 1]).inputs
    torch.testing.assert_close(small(*inputs), large(*inputs[:6]))
    torch.testing.assert_close(small.attention_maps(*inputs), large.attention_maps(*inputs[:6]))
    assert not small(*inputs)[0].allclose(small(*inputs[:6])[0])


def test_vectors_that_do_not_fit_the_ids_are_refused():
    vectors = piece_table.new_piece_vectors(WIDTH)
    model = iq.models.build("iterative", vectors.matrix, hidden_size=4)
    *inputs, p, q = (
        Corpus.encode([Example("", "", QUESTION, CONTEXT)] * 2, vectors).batch([0, 1]).inputs
    )
    with pytest.raises(ValueError, match=r"passage_vectors must have shape \[2, 8, 11\]"):
        model(*inputs, torch.cat([p, p], 1), q)
    with pytest.raises(TypeError, match="passage_vectors and question_vectors"):
        model(*inputs, p)


def test_steps_of_fixed_shapes_learn_the_same(files):
    vectors = piece_table.new_piece_vectors(WIDTH)
    corpus = load_corpus(files.train, vectors)[0].in_windows()
    learnt = []
    for kind in (PlainStep, StaticStep):
        torch.manual_seed(0)
        model = iq.models.build("iterative", vectors.matrix, hidden_size=4, dropout=0.0)
        take_step = kind(
            model, corpus, Settings("iterative", batch_size=7), Ranks(vectors.matrix.device)
        )
        for step in range(2):
            take_step(step)
        learnt.append(take_step.totals)
    assert learnt[0].all()
    torch.testing.assert_close(*learnt)


def test_it_resumes_to_the_same_bits(run, flags, files, tmp_path):
    iterqa(*flags, "--model", "iterative-max", "--max-steps", 2, "--out", tmp_path)
    resume = ["train", "--resume", "--device", "cpu", "--out", tmp_path]
    assert "Leave out --vectors" in refusal(*resume, "--vectors", files.vectors)
    assert "piece_dimensions 11" in refusal(*resume, "--piece-dimensions", 12)
    iterqa(*resume)
    assert_same_tensors(tensors(tmp_path), tensors(run))


@pytest.mark.filterwarnings("ignore::iterqa_fast.errors.CoverageWarning")
def test_every_way_of_answering_agrees(run, files, tmp_path):
    reader = iq.load(run, device="cpu")
    answer = reader.answer(QUESTION, CONTEXT)
    assert answer.text
    among = reader.answer_batch(["Why frobnicate?", QUESTION], ["Other words.", CONTEXT])[1]
    assert (among.text, among.score) == (answer.text, pytest.approx(answer.score, rel=1e-4))
    assert copy.deepcopy(reader).answer(QUESTION, CONTEXT) == answer
    assert answer.text in iterqa("ask", run, "--question", QUESTION, "--context", CONTEXT)
    assert reader.search(QUESTION, ["Nothing here.", CONTEXT])[0].document == 1
    int8 = iq.load(run, quantize=True).answer(QUESTION, CONTEXT)
    assert int8.score == pytest.approx(answer.score, rel=0.1)
    iterqa("predict", run, files.dev, "--out", tmp_path / "found.json")
    scores = evaluate(read_examples(files.dev)[0], read_json(tmp_path / "found.json"))
    assert scores["f1"] == pytest.approx(read_json(run / "summary.json")["f1"])
    with pytest.warns(CoverageWarning):
        reader.answer("Кто это?", "Печь была построена заново")


def test_a_text_with_few_whole_words_gets_a_notice(run):
    reader = iq.load(run, device="cpu")
    with pytest.warns(CoverageWarning, match="Only 17% .* English vocabulary"):
        reader.answer("Wer baute den Ofen?", "Marta baute ihn neu wieder auf.")
    with warnings.catch_warnings(action="error"):
        reader.answer(QUESTION, CONTEXT)
        reader.answer("Who?", "Zoë, the kiln. " * 9)


@pytest.mark.slow
def test_it_is_analysed(run, files, tmp_path):
    iterqa("analyze", run, files.dev, "--out", tmp_path)
    assert list(tmp_path.glob("*.png"))


def test_it_is_fine_tuned_to_abstain_and_exported(run, files, tmp_path):
    tuned, out = tmp_path / "tuned", tmp_path / "exported"
    tune = ["train", "--from", run, "--train", files.train, "--epochs", 1, "--out", tuned]
    assert "piece_dimensions 11" in refusal(*tune, "--piece-dimensions", 12)
    assert "Leave out --vectors" in refusal(*tune, "--vectors", files.vectors)
    iterqa(*tune, "--no-answer", "--holdout", 0.2)
    assert_same_tensors(tensors(tuned, "vectors"), tensors(run, "vectors"))

    iterqa("export", tuned, "--out", out)
    assert np.load(out / "pieces.npy").shape == (len(PIECES) + 1, WIDTH)
    pairs = [(QUESTION, CONTEXT), ("", CONTEXT)]
    with process("-c", WITHOUT_THE_PACKAGE, out, json.dumps(pairs)) as child:
        found = json.loads(child.communicate(timeout=60)[0].splitlines()[-1])
    reader = iq.load(tuned, device="cpu")
    expected = [reader(*pair) for pair in pairs]
    assert found == [x | {"score": pytest.approx(x["score"], rel=1e-3)} for x in expected]


class Given(nn.Module):
    """A user's model that has no table."""

    def __init__(self, word_vectors):
        super().__init__()
        self.query = nn.Linear(word_vectors.shape[1], 2 * word_vectors.shape[1])

    def forward(self, p, p_lengths, q, q_lengths, passage_vectors=None, question_vectors=None):
        query = self.query(question_vectors.sum(1)).unflatten(1, (-1, 2))
        return (passage_vectors @ query).unbind(2)


def test_a_users_model_takes_the_vectors_and_joins_an_ensemble(run, files, trained, tmp_path):
    own, joined = tmp_path / "own", tmp_path / "joined"
    settings = {"word_pieces": True, "piece_dimensions": WIDTH, "holdout": 0.2, "epochs": 1}
    with pytest.raises(InputError, match="passage_vectors=None"):
        iq.train(Dense, train=files.train, out=own, **settings)
    iq.train(Given, train=files.train, out=own, **settings)
    iterqa("ensemble", run, own, "--model", f"{__name__}:Given", "--out", joined)
    assert iq.load(joined, model=Given).answer(QUESTION, CONTEXT).text
    assert "different word vectors" in refusal("ensemble", run, trained, "--out", tmp_path / "no")


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface")
def test_two_ranks_equal_one_process(flags, tmp_path):
    flags = [*flags, "--dropout", 0, "--log-every", 1]
    finish(*flags, "--batch-size", 30, "--out", tmp_path / "two", module=__name__)
    assert_equals_one_process(tmp_path / "two", flags, 30)


def test_settings_that_do_not_fit_are_refused(flags, files, trained, tmp_path):
    out = ["--out", tmp_path / "run"]
    assert "Leave out --vectors" in refusal(*flags, "--vectors", files.vectors, *out)
    assert "1 to 384" in refusal(*flags, "--piece-dimensions", 385, *out)
    assert "Pass both" in refusal("train", *files.flags, "--piece-dimensions", 5, *out)
    assert "word_pieces False" in refusal(*flags, "--from", trained, *out)


@pytest.mark.parametrize("rows", [384, 383])
def test_another_projection_is_noticed(run, tmp_path, rows):
    copied = shutil.copytree(run, tmp_path / "run")
    save_file({"projection": torch.ones(rows, WIDTH)}, copied / "vectors.safetensors")
    with pytest.raises(InputError, match=r"vectors\.safetensors is damaged"):
        iq.load(copied)


@pytest.mark.parametrize("name", [piece_table.VOCABULARY, piece_table.WEIGHTS])
def test_a_folder_with_another_file_or_none_is_refused(run, table, tmp_path, monkeypatch, name):
    folder = shutil.copytree(table, tmp_path / "table")
    monkeypatch.setenv(piece_table.FOLDER_VARIABLE, str(folder))
    (folder / name).write_bytes((table / name).read_bytes()[:-2])
    with pytest.raises(InputError, match=f"{name}.*SHA-256.*{REMEDY}"):
        iq.load(run)
    (folder / name).unlink()
    with pytest.raises(InputError, match=f"Cannot read.*{name}.*{REMEDY}"):
        iq.load(run)


@pytest.fixture
def hub_at(monkeypatch, tmp_path):
    """Makes a loopback port the only hub. The library reads its variables when it is imported."""

    def forget_the_library():
        for name in [name for name in sys.modules if name.startswith("huggingface_hub")]:
            del sys.modules[name]

    def hub_at(port):
        for name in [name for name in os.environ if name.startswith(("HF_", "HUGGING"))]:
            monkeypatch.delenv(name)
        monkeypatch.delenv(piece_table.FOLDER_VARIABLE)
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{port}")
        monkeypatch.setenv("HF_HOME", str(tmp_path / "hub"))
        monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        forget_the_library()

    yield hub_at
    forget_the_library()


def test_the_table_is_downloaded_once(run, table, hub_at, tmp_path):
    requests = []

    class Hub(BaseHTTPRequestHandler):
        def do_HEAD(self):
            requests.append(self.path)
            content = (table / Path(self.path).name).read_bytes()
            self.send_response(200)
            self.send_header("X-Repo-Commit", piece_table.REVISION)
            self.send_header("ETag", hashlib.sha256(content).hexdigest())
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            return content

        def do_GET(self):
            self.wfile.write(self.do_HEAD())

    expected = iq.load(run).answer(QUESTION, CONTEXT)
    with HTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        hub_at(server.server_port)
        assert iq.load(run).answer(QUESTION, CONTEXT) == expected
        pinned = f"/{piece_table.REPOSITORY}/resolve/{piece_table.REVISION}/"
        assert set(requests) == {pinned + name for name in piece_table.SHA256}
        requests.clear()
        iq.load(run)
        assert not requests

        [cached] = (tmp_path / "hub").rglob(piece_table.VOCABULARY)
        cached.write_text("damaged")
        with pytest.raises(InputError, match=r"SHA-256.*Delete") as error:
            iq.load(run)
        Path(str(error.value).split("Delete ")[1].split(" to download")[0]).unlink()
        assert iq.load(run).answer(QUESTION, CONTEXT) == expected
        server.shutdown()


def test_offline_it_says_what_to_fetch_and_where_to_put_it(run, hub_at):
    with socket.socket() as not_listening:
        not_listening.bind(("127.0.0.1", 0))
        hub_at(not_listening.getsockname()[1])
        with pytest.raises(InputError, match=f"Could not download.*{REMEDY}"):
            iq.load(run)


if __name__ == "__main__":  # as a rank
    piece_table.SHA256 = checksums(Path(os.environ[piece_table.FOLDER_VARIABLE]))
    cli.main()
