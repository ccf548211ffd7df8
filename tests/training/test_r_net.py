"""The R-Net example and its benchmark."""

import pytest
import torch

import iterqa_fast as iq
from bench import r_net as benchmark
from examples.r_net import RNet
from tests.commands import iterqa, metrics, refusal

pytestmark = pytest.mark.filterwarnings("error::iterqa_fast.ops.FallbackWarning")


def test_it_learns_on_the_fused_loop_and_answers(files, tmp_path):
    model = ["--model", "examples.r_net:RNet"]
    flags = ["--epochs", 4, "--learning-rate", 0.02, "--out", tmp_path]
    assert "scan on cpu" in iterqa("train", *files.flags, *model, *flags)
    first, *_, last = (row["loss"] for row in metrics(tmp_path, "train"))
    assert last < 0.9 * first
    assert iq.load(tmp_path, model=RNet).answer("Who?", "Ada").text == "Ada"
    assert "iq.nn.Recurrent" in refusal("export", tmp_path, *model, "--out", tmp_path / "onnx")


def test_the_python_loop_takes_the_same_weights_to_the_same_logits_and_gradients():
    vectors = torch.randn(9, 5)
    fused, looped = (RNet(vectors, 6, dropout=0.0, loop=loop) for loop in (False, True))
    looped.load_state_dict(fused.state_dict())
    passages, questions = torch.randint(10, (3, 7)), torch.randint(10, (3, 4))
    inputs = (passages, torch.tensor([7, 1, 4]), questions, torch.tensor([2, 4, 1]))
    seed, results = torch.randn(2, 3, 7), []
    for model in (fused, looped):
        logits = torch.stack(model(*inputs))
        results.append((logits, torch.autograd.grad(logits, list(model.parameters()), seed)))
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-5)


@pytest.mark.slow
def test_the_benchmark_prints_both_times(capsys):
    benchmark.main(["--batch-size=1", "--rounds=1", "--device=cpu"])
    _, fused, looped = capsys.readouterr().out.splitlines()
    assert fused.endswith("ms with iq.nn.Recurrent (back end: cpu)")
    assert looped.endswith("ms with a Python loop")
