"""A user's class goes through every command, and its mistakes are named before the first step."""

import json
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import onnx
import pytest
import torch
from torch import nn

import iterqa_fast as iq
from iterqa_fast.answering.export import export
from iterqa_fast.answering.export.graph import to_onnx
from iterqa_fast.data import Corpus, read_examples
from iterqa_fast.errors import InputError
from iterqa_fast.models.blueprints import find
from tests.answering.test_manual import BLOCK, page, run_command
from tests.commands import assert_same_tensors, attempt, iterqa, read_json, refusal, tensors
from tests.training import stock_reader
from tests.training.stock_reader import Dense, Mine

pytestmark = pytest.mark.filterwarnings("ignore::iterqa_fast.errors.CoverageWarning")

MINE, DENSE = (f"{stock_reader.__name__}:{name}" for name in ("Mine", "Dense"))
ASKING = ["--question", "Where does Ada live?", "--context", "Ada lives in Zzyzx."]


def data(files):
    return [f"--{name}={path}" for name, path in files._asdict().items()] + ["--device=cpu"]


@pytest.fixture(scope="module")
def runs(files, tmp_path_factory):
    folder = tmp_path_factory.mktemp("own")
    settings = {**files._asdict(), "epochs": 2, "holdout": 0.2, "device": "cpu"}
    iq.train(Mine, options={"width": 6}, out=folder / "mine", **settings)
    iq.train(DENSE, out=folder / "dense", **settings)
    return folder


@pytest.fixture
def elsewhere(tmp_path, monkeypatch):
    """The current folder, with my_reader.py in it."""
    shutil.copy(stock_reader.__file__, tmp_path / "my_reader.py")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    yield tmp_path
    sys.modules.pop("my_reader", None)


@pytest.mark.slow
def test_a_file_outside_the_checkout_goes_through_the_installed_command(files, elsewhere):
    def command(*arguments):
        program = Path(sysconfig.get_path("scripts"), "iterqa")
        words = [program, *map(str, arguments), "--model", "my_reader:Mine"]
        result = subprocess.run(words, capture_output=True, text=True, timeout=300)
        assert result.returncode == 0, result.stderr
        return result.stdout

    flags = ["train", *data(files), "--option", "width=5", "--epochs", 2]
    assert "lstm on cpu" in command(*flags, "--out", "whole")
    command(*flags, "--max-steps", 3, "--out", "parts")
    assert "Resuming after step 3" in command("train", "--resume", "--device=cpu", "--out", "parts")
    assert_same_tensors(tensors(Path("parts")), tensors(Path("whole")))

    command("predict", "parts", files.dev, "--out", "answers.json")
    answers = read_json(Path("answers.json"))
    for example in read_examples(files.dev)[0]:
        assert answers[example.id]
        assert answers[example.id] in example.context
    command("analyze", "parts", files.dev, "--out", "analysis")
    scores = read_json(Path("analysis/analysis.json"))["runs"]["parts"]["scores"]
    assert scores["f1"] == pytest.approx(read_json(Path("parts/summary.json"))["f1"])


def test_the_manuals_model_takes_the_manuals_commands(files, elsewhere, monkeypatch):
    monkeypatch.setattr("iterqa_fast.data.download.fetch", files._asdict().get)
    (_, source), (_, commands), *_ = BLOCK.findall(page("own-model.md"))
    Path("my_reader.py").write_text(source)
    printed = [run_command(line) for line in commands.splitlines()]
    assert "(score " in printed[-1]


def test_a_run_records_its_class_and_all_options_and_resumes_to_the_same_bits(
    runs, files, tmp_path
):
    config = read_json(runs / "mine/config.json")
    assert (config["model"], config["options"]) == (MINE, {"width": 6, "dropout": 0.1})
    flags = ["--model", MINE, "--option", "width=6", "--epochs", 2, "--holdout", 0.2]
    printed = iterqa("train", *data(files), *flags, "--max-steps", 2, "--out", tmp_path)
    assert "lstm on cpu" in printed
    resume = ["train", "--resume", "--device=cpu", "--out", tmp_path]
    assert "cannot change to 7" in refusal(*resume, "--model", MINE, "--option", "width=7")
    assert f"cannot change to '{DENSE}'" in refusal(*resume, "--model", DENSE)
    run_command(printed.partition("Continue with: ")[2].strip())
    assert_same_tensors(tensors(tmp_path), tensors(runs / "mine"))


def test_padding_gets_no_probability_and_an_empty_text_no_error(runs, files):
    reader = iq.load(runs / "mine", model=Mine, device="cpu")
    examples = read_examples(files.dev)[0]
    inputs = Corpus.encode(examples, reader.vectors).batch(range(len(examples))).inputs
    padding = torch.arange(inputs.passage_ids.shape[1]) >= inputs.passage_lengths[:, None]
    assert reader.model.module(*inputs)[0].softmax(1)[padding].sum() > 1
    assert not torch.stack(reader.model(*inputs)).softmax(2)[:, padding].any()

    questions, contexts = [e.question for e in examples], [e.context for e in examples]
    together = reader.answer_batch([*questions, "", "Who?"], [*contexts, "Ada", ""])
    assert [answer.text for answer in together[-2:]] == ["Ada", ""]
    alone = reader.answer(questions[0], contexts[0])
    assert (together[0].text, together[0].score) == (alone.text, pytest.approx(alone.score, 1e-3))
    assert reader.search(questions[0], contexts[:3], k=1)[0].text
    assert iq.load(runs / "mine", model=Mine, quantize=True).answer("Who?", "Ada").text == "Ada"


def test_a_run_imports_nothing_and_names_the_flag(runs, files, elsewhere):
    run = shutil.copytree(runs / "mine", elsewhere / "run")
    config = read_json(run / "config.json") | {"model": "my_reader:Mine"}
    (run / "config.json").write_text(json.dumps(config))
    for command in (
        ["ask", run, *ASKING],
        ["predict", run, files.dev, "--out", "out.json"],
        ["export", run, "--out", "out"],
        ["analyze", run, files.dev, "--out", "out"],
        ["ensemble", run, runs / "dense", "--model", DENSE, "--out", "out"],
        ["train", "--resume", "--out", run],
        ["train", "--from", run, *data(files), "--out", "out"],
    ):
        assert "add --model my_reader:Mine," in refusal(*command)
    assert "my_reader" not in sys.modules
    moved = iterqa("ask", run, *ASKING, "--model", MINE)
    assert moved == iterqa("ask", run, *ASKING, "--model", "my_reader:Mine")


def test_a_class_that_does_not_fit_the_run(runs, trained, elsewhere):
    source = Path("my_reader.py").read_text()
    Path("my_reader.py").write_text(source.replace("self.norm", "self.normal"))
    run = shutil.copytree(runs / "mine", elsewhere / "run")
    for command in (["ask", run, *ASKING], ["train", "--resume", "--out", run]):
        message = refusal(*command, "--model", "my_reader:Mine")
        assert "does not fit my_reader:Mine" in message
        assert "normal.weight" in message
    result = attempt("ask", run, *ASKING, "--model", DENSE)
    assert f"now runs as {DENSE}" in result.err
    assert "no option 'dropout'" in result.err
    assert "Leave it out" in refusal("ask", trained, *ASKING, "--model", MINE)


@pytest.mark.parametrize(("name", "model"), [("mine", Mine), ("dense", Dense)])
def test_fine_tuning_keeps_each_words_row_when_words_are_added(name, model, runs, files, tmp_path):
    parent = iq.load(runs / name, model=model, device="cpu")
    more = tmp_path / "more.txt"
    more.write_text("zzyzx" + " 0.5" * parent.vectors.matrix.shape[1] + "\n")
    settings = {"train": files.train, "vectors": more, "learning_rate": 1e-9, "max_steps": 1}
    child = iq.train(
        model, from_run=runs / name, no_answer=True, device="cpu", out=tmp_path / "run", **settings
    )
    old, new = (dict(reader.model.module.named_parameters()) for reader in (parent, child))
    table = old.pop("words.weight")
    expected = torch.cat([table[:-1], child.vectors.matrix[-2:], table[-1:]])
    assert_same_tensors(new, old | {"words.weight": expected}, 1e-6)


def test_an_ensemble_and_an_analysis_mix_classes_and_built_in_models(
    runs, trained, files, tmp_path
):
    members, classes = [runs / "mine", runs / "dense", trained], ["--model", DENSE, "--model", MINE]
    iterqa("ensemble", *members, *classes, "--out", tmp_path / "all")
    assert iq.load(tmp_path / "all", model=[Mine, Dense]).answer("Who?", "Ada").text == "Ada"
    assert f"add --model {DENSE}," in refusal("ask", tmp_path / "all", *ASKING, "--model", MINE)

    iterqa("analyze", *members[:2], files.dev, *classes, "--out", tmp_path / "analysis")
    pictures = {path.stem for path in (tmp_path / "analysis").glob("run*.png")}
    assert {"run1-probabilities", "run1-gradient-norms", "run2-attention2"} <= pictures
    assert "run1-attention1" not in pictures
    found = read_json(tmp_path / "analysis/analysis.json")["runs"]
    assert list(found["dense"]["attention_shift"]) == ["round 1 to round 2"]


def test_a_model_exports_unless_a_trace_freezes_it(runs, tmp_path):
    class Looping(Dense):
        def forward(self, *inputs, passage_spellings, question_spellings):
            start, end = super().forward(*inputs, passage_spellings)
            return torch.stack([start[:, t] for t in range(start.shape[1])], 1), end

    iterqa("export", runs / "dense", "--model", DENSE, "--out", tmp_path / "dense")
    assert "GRU" in {node.op_type for node in onnx.load(tmp_path / "dense/model.onnx").graph.node}
    with pytest.raises(InputError, match="cannot export"), pytest.warns(match="now runs as"):
        export(runs / "dense", tmp_path / "looping", model=Looping)
    assert not (tmp_path / "looping").exists()


class FromOurLayers(nn.Module):
    def __init__(self, word_vectors):
        super().__init__()
        self.words = nn.Embedding(len(word_vectors) + 1, 4)
        self.lstm = iq.nn.LSTM(4, 2, batch_first=True, bidirectional=True)
        self.decoder = iq.nn.BiGRU(4, 1)

    def forward(self, p_ids, p_lengths, q_ids, q_lengths):
        p, _ = self.lstm(self.words(p_ids), lengths=p_lengths)
        q_mask = torch.arange(q_ids.shape[1]) < q_lengths[:, None]
        return self.decoder(iq.ops.attend(p, self.words(q_ids), None, q_mask), p_lengths).unbind(2)


def test_a_model_of_our_layers_exports():
    model = find(FromOurLayers).build(torch.zeros(12, 1), {}).eval()
    nodes = onnx.load_from_string(to_onnx(model, 12)).graph.node  # which checks other lengths
    assert {"LSTM", "GRU", "Softmax"} <= {node.op_type for node in nodes}


MISTAKES = """
class Needy(Mine):
    def __init__(self, word_vectors, depth): ...
class Stacked(Mine):
    def forward(self, *inputs): return torch.stack(super().forward(*inputs), 2)
class Short(Mine):
    def forward(self, *inputs): return [x[:, 1:] for x in super().forward(*inputs)]
class NoLengths(Mine):
    def forward(self, passage_ids, question_ids): ...
class Frozen(Dense):
    def __init__(self, word_vectors):
        super().__init__(word_vectors)
        self.requires_grad_(False)
class Infinite(Mine):
    def __init__(self, word_vectors):
        super().__init__(word_vectors)
        self.register_buffer("mask", torch.tensor(-torch.inf))
class Raising(Mine):
    def __init__(self, word_vectors): raise ValueError("of my own")
class NoUnknownWord(Mine):
    def __init__(self, word_vectors):
        super().__init__(word_vectors)
        self.words = nn.Embedding.from_pretrained(word_vectors)
"""


@pytest.fixture
def mistakes(elsewhere):
    with open("my_reader.py", "a") as file:
        file.write(MISTAKES)
    Path("broken.py").write_text("import absent_library\n")


@pytest.mark.usefixtures("mistakes")
@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("absent.reader:Mine", "no module 'absent.reader'"),
        ("my_reader.py:Mine", "Leave out the .py"),
        ("./my_reader.py", "such as my_reader:Mine"),
        ("my_reader:Yours", "no torch.nn.Module class 'Yours'; it has Mine, Dense"),
        ("my_reader:pack_padded_sequence", "no torch.nn.Module class"),
        ("my_reader:Mine --option depth=3", "no option 'depth'; it has width, dropout"),
        ("my_reader:Mine --option width=2020-01-01", "records its options as JSON"),
        ("my_reader:Needy", "'depth'"),
        ("my_reader:Stacked", "It returned float32 [3, "),
        ("my_reader:Short", "the shape of passage_ids"),
        ("my_reader:NoLengths", "must take (passage_ids, passage_lengths,"),
        ("my_reader:Frozen", "no parameter that requires a gradient"),
        ("my_reader:Infinite", "persistent=False"),
    ],
)
def test_a_mistake_is_one_message_and_leaves_no_folder(words, message, files):
    assert message in refusal("train", *data(files), "--model", *words.split(), "--out", "run")
    assert not Path("run").exists()


@pytest.mark.usefixtures("mistakes")
@pytest.mark.parametrize(
    ("model", "kind", "message"),
    [
        ("broken:Mine", ModuleNotFoundError, "absent_library"),
        ("my_reader:Raising", ValueError, "of my own"),
        ("my_reader:NoUnknownWord", IndexError, "one row more than word_vectors"),
    ],
)
def test_the_users_own_exception_keeps_its_traceback(model, kind, message, files):
    with pytest.raises(kind, match=message) as caught:
        attempt("train", *data(files), "--model", model, "--out", "run")
    assert f"{model.partition(':')[0]}.py" in [Path(entry.path).name for entry in caught.traceback]
    assert not Path("run").exists()


def test_an_instance_is_not_a_class(tmp_path):
    with pytest.raises(InputError, match="the class Linear itself"):
        iq.train(nn.Linear(1, 1), demo=True, out=tmp_path)
