import subprocess
import sys
import threading
import warnings

import pytest
import torch
from torch._subclasses import FakeTensorMode

import iterqa_fast as iq
from iterqa_fast.errors import InputError
from iterqa_fast.ops import FallbackWarning
from iterqa_fast.ops._dispatch import backends

X = torch.randn(2, 3, 4)


@pytest.fixture(autouse=True)
def _defaults(monkeypatch):
    monkeypatch.setattr(backends, "_announced", set())
    monkeypatch.delenv("ITERQA_BACKEND", raising=False)


def served(x=X):
    with iq.ops.record_backends() as used:
        iq.ops.attend(x, x)
    (backend,) = used["attention"]
    return backend


def test_auto_takes_the_kernel_in_silence():
    with warnings.catch_warnings(action="error"):
        assert served() == "cpu"


def test_blocks_nest_outrank_the_environment_and_end_on_an_error(monkeypatch):
    monkeypatch.setenv("ITERQA_BACKEND", "reference")
    with iq.use_backend("auto"):
        with pytest.raises(ValueError, match="shape"), iq.use_backend("reference"):
            served(X[0])
        assert served() == "cpu"
    assert served() == "reference"


def test_a_block_belongs_to_its_thread():
    seen = []
    with iq.use_backend("reference"), iq.ops.record_backends() as used:
        thread = threading.Thread(target=lambda: seen.append(served()))
        thread.start()
        thread.join()
    assert (seen, used) == (["cpu"], {})


def test_backward_stays_with_the_back_end_of_its_forward():
    x = X.clone().requires_grad_()
    (want,) = torch.autograd.grad(iq.ops.attend(x, x).sum(), x)
    loss = iq.ops.attend(x, x).sum()
    with iq.use_backend("cuda"):
        assert torch.equal(torch.autograd.grad(loss, x)[0], want)


def test_unknown_names(monkeypatch):
    with pytest.raises(InputError, match=r"auto, cuda, .*; got 'gpu'"), iq.use_backend("gpu"):
        pass
    monkeypatch.setenv("ITERQA_BACKEND", "fast")
    with pytest.raises(InputError, match=r"ITERQA_BACKEND must be one of .*; got 'fast'"):
        served()


def test_a_named_back_end_runs_or_says_why_not():
    with iq.use_backend("cpu"), pytest.raises(RuntimeError, match=r"'cpu' .* not torch.float64"):
        served(X.double())
    with iq.use_backend("cpu"), pytest.raises(RuntimeError, match="'cpu' back end cannot run"):
        served(X.to("meta"))
    with iq.use_backend("cuda"), pytest.raises(RuntimeError, match="'cuda' back end cannot run"):
        served()
    with iq.use_backend("triton"), pytest.raises(RuntimeError, match="up to 256; got 257"):
        iq.nn.MatchLSTM(4, 257)(X, X, [3, 3], [3, 3])


@pytest.mark.parametrize("layer", [iq.nn.BiLSTM(4, 3).double(), iq.nn.LSTM(4, 3, proj_size=2)])
def test_a_refusal_is_one_line_for_the_user_with_a_remedy(layer, monkeypatch):
    monkeypatch.setenv("ITERQA_BACKEND", "cpu")
    with pytest.raises(InputError, match=r"^the 'cpu' back end .* give 'auto' .*$") as caught:
        layer(X.to(layer.weight_ih_l0))
    assert isinstance(caught.value, RuntimeError)


def test_each_cause_of_a_fallback_is_announced_once():
    with pytest.warns(FallbackWarning) as caught:
        used = {served(x) for x in (X.double(), X.to("meta"), X[:1].double(), X.to("meta"))}
    assert used == {"reference"}
    first, second = (str(warning.message) for warning in caught)
    assert "attention falls back to the plain reference" in first
    assert "float64" in first
    assert "no kernels for meta tensors" in second


def test_a_reason_that_names_each_batchs_length_is_announced_once(monkeypatch):
    def refusal(device, dtype, hidden, question):
        return f"{question} tokens are too many"

    monkeypatch.setattr(backends.kernel("cpu", "match_lstm"), "refusal", refusal)
    layer, questions = iq.nn.MatchLSTM(4, 2), [torch.randn(2, n, 4) for n in (200, 201)]
    with pytest.warns(FallbackWarning, match="200 tokens") as caught:
        outputs = [layer(X, q, [3, 3], [1, 2]) for q in questions]
    assert (len(outputs), len(caught)) == (2, 1)


def test_a_back_end_that_does_not_load_is_a_reason(monkeypatch):
    def kernel(backend, op):
        raise ImportError("no such library")

    monkeypatch.setattr(backends, "kernel", kernel)
    with pytest.warns(FallbackWarning, match="does not load: no such library"):
        assert served() == "reference"


def test_asking_for_the_reference_is_silent():
    with warnings.catch_warnings(action="error"), iq.use_backend("reference"):
        assert served(X.double()) == "reference"


def test_tensors_without_memory_never_reach_a_kernel():
    with FakeTensorMode(), iq.ops.record_backends() as used:
        x = torch.empty(2, 3, 4, requires_grad=True)
        iq.nn.BiLSTM(4, 5)(iq.ops.attend(x, x), [3, 1]).sum().backward()
    assert (x.grad.shape, used) == ((2, 3, 4), {})


def test_the_layers_import_and_run_without_the_heavy_modules():
    heavy = ["triton", "matplotlib", "typer", "torch._dynamo", "iterqa_fast.cli"]
    heavy += ["iterqa_fast.training", "iterqa_fast.data"]
    script = (
        "import sys, torch, iterqa_fast.nn\n"
        "iterqa_fast.nn.LSTM(4, 3)(torch.ones(5, 2, 4), lengths=[5, 1])[0].sum().backward()\n"
        f"print([name for name in {heavy} if name in sys.modules])"
    )
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (result.stdout, result.returncode) == ("[]\n", 0), result.stderr
