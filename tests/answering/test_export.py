import json
import shutil
import sys

import onnx
import onnxruntime
import pytest
import torch

import iterqa_fast as iq
from iterqa_fast.answering.decoding import predict_with_margins
from iterqa_fast.answering.export import graph
from iterqa_fast.data import Corpus, read_examples
from iterqa_fast.models.ensemble import Ensemble
from iterqa_fast.runs.folder import RunFolder
from iterqa_fast.runs.layout import BEST
from iterqa_fast.runs.record import Record
from tests.commands import contents, iterqa, process, read_json, refusal
from tests.models.helpers import spelt, with_spellings

WORDS = 12
WITHOUT_THE_PACKAGE = """
import json, sys
sys.modules.update(iterqa_fast=None, torch=None)
sys.path.insert(0, sys.argv[1])
from answer import Reader
reader = Reader()
print(json.dumps([reader.answer(*pair) for pair in json.loads(sys.argv[2])]))
"""


def build(name, **options):
    vectors = torch.randn(WORDS, 6, generator=torch.Generator().manual_seed(0))
    if name == "ensemble":
        members = [build("iterative-max", self_attention=True), build("match-lstm")]
        return Ensemble(members).eval()
    model = iq.models.build(name, vectors, hidden_size=4, **options).eval()
    for parameter in model.parameters():
        parameter.data.normal_(std=0.5)
    return model


QUICK = ["iterative-plus", "bidaf", "ensemble"]  # Between them they have every kind of layer.
OTHERS = [
    pytest.param(name, marks=pytest.mark.slow) for name in iq.models.NAMES if name not in QUICK
]


@pytest.mark.parametrize("name", QUICK + OTHERS)
def test_every_model_exports_with_free_sizes(name):
    model = build(name)
    content = graph.to_onnx(model, WORDS)
    proto = onnx.load_from_string(content)
    onnx.checker.check_model(proto)
    assert "LSTM" in {node.op_type for node in proto.graph.node}
    inputs = with_spellings(
        torch.randint(WORDS + 3, (4, 40)),
        torch.tensor([31, 2, 38, 0]),
        torch.randint(WORDS + 3, (4, 9)),
        torch.tensor([0, 9, 4, 1]),
    )
    names = [given.name for given in proto.graph.input]
    assert names == [*graph.INPUTS, *(graph.SPELLINGS if model.reads_spellings else ())]
    feed = {name: tensor.numpy() for name, tensor in zip(names, inputs)}
    found = onnxruntime.InferenceSession(content).run(list(graph.OUTPUTS), feed)
    for logits, expected in zip(found, model(*inputs), strict=True):
        torch.testing.assert_close(torch.from_numpy(logits), expected, rtol=1e-4, atol=1e-4)


def test_an_export_tells_stems_apart_by_one_letter_in_a_question_longer_than_its_passage():
    model = build("iterative-max", rounds=1)
    passage, question = ["lives", "", "Mines"], ["mives", "", "lines", "mines", "hives"]
    ids, lengths = torch.tensor([[0, 1, 2, 3, 4]]), torch.tensor([[3], [5]])
    inputs = ids[:, 2:], lengths[0], ids, lengths[1], spelt(passage)[None], spelt(question)[None]
    feed = {name: x.numpy() for name, x in zip(graph.INPUTS | graph.SPELLINGS, inputs)}
    found = onnxruntime.InferenceSession(graph.to_onnx(model, WORDS)).run(None, feed)
    torch.testing.assert_close(tuple(map(torch.from_numpy, found)), model(*inputs))


def test_a_new_model_exports_its_gru_as_onnxs_own():
    model = build("baseline")
    model.decoder = iq.nn.BiGRU(16, 4, num_layers=2).eval()
    nodes = onnx.load_from_string(graph.to_onnx(model, WORDS)).graph.node
    assert [node.op_type for node in nodes].count("GRU") == 2


def test_a_graph_that_fixed_a_size_is_caught():
    class Careless(torch.nn.Module):
        reads_spellings = False

        def forward(self, ids, lengths, question_ids, question_lengths):
            logits = ids + (lengths + question_lengths + question_ids.sum(1))[:, None]
            return logits / int(ids.shape[1]), logits.float()

    with pytest.raises(RuntimeError, match="differs from the model"):
        graph.to_onnx(Careless(), WORDS)


def check_standalone(run, out, pairs):
    iterqa("export", run, "--out", out)
    with process("-B", "-c", WITHOUT_THE_PACKAGE, out, json.dumps(pairs)) as child:
        printed = child.communicate(timeout=120)[0]
    assert child.returncode == 0, printed
    expected = iq.load(run)(*zip(*pairs))
    assert json.loads(printed) == [
        answer | {"score": pytest.approx(answer["score"], rel=1e-3)} for answer in expected
    ]
    return [answer["answer"] for answer in expected]


def test_an_export_answers_alone_as_its_run_does(trained, files, tmp_path):
    pairs = [(e.question, e.context) for e in read_examples(files.dev)[0]]
    pairs += [(q, c.replace(" in ", " (in ").replace(".", ").")) for q, c in pairs]
    pairs += [("", "Ada lives in Oslo"), ("Who?", ""), ("Is Zoë in Oslo?", "ZOË is in Oslo.")]
    pairs += [("Who lives in ＯＳＬＯ?", "Adas li-\nves in Ósló, and Chén in Limas.")]
    check_standalone(trained, tmp_path / "new/out", pairs)


def test_an_export_keeps_the_rule_of_a_stored_run(trained, tmp_path):
    folder = RunFolder(shutil.copytree(trained, tmp_path / "run"))
    folder.write_config(folder.read_config() | {"tokenizer": "unicode"})
    pair = ("Where does Ada live?", "Ada li-\nves in Ósló and in Lima.")
    check_standalone(folder.path, tmp_path / "out", [pair])
    assert iq.load(folder.path).answer(*pair) != iq.load(trained).answer(*pair)


@pytest.mark.parametrize("name", ["baseline", "iterative-max"])
def test_an_export_abstains_as_its_run_does(files, tmp_path, name):
    run = tmp_path / "run"
    iterqa("train", *files.flags, "--model", name, "--no-answer", "--epochs", 1, "--out", run)
    examples = read_examples(files.dev)[0]
    reader, folder = iq.load(run), RunFolder(run)
    _, margins = predict_with_margins(reader.model, Corpus.encode(examples, reader.vectors))
    middle = sum(sorted(margins.values())[9:11]) / 2
    record = Record(no_answer_threshold=middle)
    folder.write_tensors(BEST, folder.read_tensors(BEST), record)
    pairs = [(e.question, e.context) for e in examples]
    answers = check_standalone(run, tmp_path / "out", [*pairs, ("Ｗho?", "Ａda li-\nves in Ósló")])
    assert answers[:-1].count("") == 10
    for flags, empty in [([], 10), (["--no-abstain"], 0)]:
        iterqa("predict", run, files.dev, "--out", tmp_path / "p.json", *flags)
        assert list(read_json(tmp_path / "p.json").values()).count("") == empty


def test_export_refuses_and_loses_nothing(trained, tmp_path, monkeypatch):
    (tmp_path / "answer.py").write_text("mine")
    for flags in ([], ["--overwrite"]):
        message = refusal("export", trained, "--out", tmp_path, *flags)
        assert "answer.py exists and is not part of an earlier export" in message
    assert "Cannot write" in refusal("export", trained, "--out", tmp_path / "answer.py")
    assert "not a run folder" in refusal("export", tmp_path, "--out", tmp_path / "out")
    assert contents(tmp_path) == {"answer.py": b"mine"}
    export = ["export", trained, "--out", tmp_path / "out"]
    iterqa(*export)
    assert "already holds reader.json" in refusal(*export)
    iterqa(*export, "--overwrite")
    before = contents(tmp_path / "out")
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    assert "pip install onnx onnxruntime" in refusal(*export, "--overwrite")
    assert contents(tmp_path / "out") == before
