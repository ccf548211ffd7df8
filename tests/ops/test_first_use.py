"""Under "auto", a GPU back end is checked before it is trusted. The emulator plays the GPU."""

import warnings

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import iterqa_fast as iq
from iterqa_fast import doctor
from iterqa_fast.ops import FallbackWarning
from iterqa_fast.ops._dispatch import backends, first_use, precision, probes
from tests import emulator
from tests.targets import assert_close, evaluate, reference

pytestmark = pytest.mark.emulated

X = torch.randn(2, 3, 4)


@pytest.fixture(autouse=True)
def checks(monkeypatch):
    """The CPU is a GPU whose first choice is the CUDA kernels. Yields the checks that have run."""
    done, error = [], probes.error
    monkeypatch.setitem(backends._DEVICE_TYPES, "cuda", "cpu")
    monkeypatch.setattr(backends, "_announced", set())
    monkeypatch.setattr(first_use, "_faults", {})
    monkeypatch.setattr(probes, "CHECKED", probes.Lengths([3, 1], [2, 3]))
    monkeypatch.setattr(probes, "error", lambda *call: done.append(call[:2]) or error(*call))
    monkeypatch.delenv("ITERQA_BACKEND", raising=False)
    with emulator.activate():
        yield done


def attend(x):
    return [iq.ops.attend(x, x)]


def served():
    with iq.ops.record_backends() as used:
        assert_close(evaluate(attend, {"x": X}), reference(attend, {"x": X}))
    return used["attention"] - {"reference"} or {"reference"}


def plant(monkeypatch, name, fault, backend="cuda"):
    kernel = backends.kernel(backend, "attention")
    honest = getattr(kernel, name)

    def faulty(call):
        honest(call)
        fault(call)

    monkeypatch.setattr(kernel, name, faulty)


def fail(error):
    def fault(call):
        raise error

    return fault


def test_a_sound_back_end_is_checked_once_and_leaves_no_trace(checks):
    state = torch.get_rng_state()
    with warnings.catch_warnings(action="error"):
        assert [served(), served()] == [{"cuda"}] * 2
    assert checks == [("attention", "cuda")]
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize(
    ("name", "fault", "cause"),
    [
        ("forward", lambda call: call.outputs.c_p.mul_(1.001), "wrong result"),
        ("backward", lambda call: call.d_inputs.q[0].fill_(torch.nan), "wrong result"),
        ("forward", fail(RuntimeError("too many resources requested")), "too many resources"),
        ("backward", fail(OSError("Python.h: No such file")), "Python.h"),
    ],
)
def test_a_fault_gives_one_warning_and_the_next_back_end_serves(name, fault, cause, monkeypatch):
    plant(monkeypatch, name, fault)
    with pytest.warns(FallbackWarning, match=f"cuda back end is not used .*{cause}") as caught:
        assert [served(), served()] == [{"cpu"}] * 2
    assert len(caught) == 1


def test_the_check_of_a_recurrence_covers_the_wide_kernels(cell, monkeypatch):
    kernel = backends.kernel("cuda", cell)
    honest = kernel.forward

    def faulty_if_wide(call):
        honest(call)
        if kernel.is_wide(X.device, call.inputs.w_hh.shape[1], call.spec.cell):
            call.outputs.y.mul_(1.001)

    assert probes.error(cell, "cuda", X.device) < 2e-5
    monkeypatch.setattr(kernel, "forward", faulty_if_wide)
    assert "wrong result" in first_use.fault("cuda", cell, X.device)


def test_without_another_back_end_the_reference_serves_after_the_same_one_warning(monkeypatch):
    monkeypatch.setitem(backends.KERNELS, "attention", ("cuda",))
    plant(monkeypatch, "forward", fail(RuntimeError("no kernel image")))
    with pytest.warns(FallbackWarning, match="no kernel image") as caught:
        assert served() == {"reference"}
    assert len(caught) == 1


def test_a_launch_that_the_device_really_refuses(monkeypatch):
    with emulator.activate(device=7) as gpu:
        monkeypatch.setattr(backends.kernel("cuda", "attention"), "refusal", lambda *call: None)
        with pytest.warns(FallbackWarning, match="attention_forward failed"):
            assert served() == {"cpu"}
        assert gpu.launches == 0


def test_a_fault_that_ruins_the_context_raises_and_names_the_variable(monkeypatch):
    def ruin(call):
        monkeypatch.setattr(first_use, "_wait_for", fail(RuntimeError("illegal memory access")))
        raise RuntimeError("illegal memory access")

    plant(monkeypatch, "forward", ruin)
    with pytest.raises(RuntimeError, match=r"illegal memory access.*ITERQA_BACKEND=reference"):
        served()


def test_a_full_device_condemns_nothing(monkeypatch):
    with monkeypatch.context() as patch:
        plant(patch, "forward", fail(torch.OutOfMemoryError("full")))
        with pytest.raises(torch.OutOfMemoryError):
            served()
    assert served() == {"cuda"}


def test_a_capture_puts_the_check_off_and_a_named_back_end_has_none(checks, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(first_use, "_is_capturing", lambda device: True)
        assert (served(), checks) == ({"cuda"}, [])
    with iq.use_backend("cuda"):
        assert (served(), checks) == ({"cuda"}, [])
    assert (served(), len(checks)) == ({"cuda"}, 1)


@pytest.mark.parametrize(
    "mode", [torch.inference_mode, lambda: torch.autocast("cpu"), lambda: torch.device("meta")]
)
def test_the_callers_modes_do_not_reach_the_check(mode, checks):
    with warnings.catch_warnings(action="error"), mode():
        attend(X)
    assert (len(checks), served()) == (1, {"cuda"})


@pytest.mark.parametrize("wrapper", ["checkpoint", "compile"])
def test_the_check_disturbs_neither_a_checkpoint_nor_a_compilation(wrapper, checks):
    def checkpointed(x):
        return checkpoint(attend, x, use_reentrant=False)

    torch.compiler.reset()
    compiled = torch.compile(attend, fullgraph=True, backend="aot_eager")
    with iq.ops.record_backends() as used, torch._dynamo.config.patch(error_on_recompile=True):
        got = [evaluate(compiled if wrapper == "compile" else checkpointed, {"x": X}) for _ in "ab"]
    assert (used, len(checks)) == ({"attention": {"cuda"}}, 1)
    assert_close(got[0], reference(attend, {"x": X}))


@pytest.mark.parametrize("requested", ["auto", "cuda"])
def test_a_t4_gives_the_span_ops_to_the_reference_in_silence(requested, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (7, 5))
    with warnings.catch_warnings(action="error"), iq.use_backend(requested):
        for op in ("span_loss", "best_spans"):
            assert backends.choose(op, torch.device("cuda"), torch.float32) == "reference"
    assert "too old for Triton" in doctor._examine("span_loss", "triton", served=False).status


@pytest.mark.parametrize("switch", [torch.backends, torch.backends.cuda.matmul], ids=["all", "own"])
def test_the_precision_switch_works_once_fp32_precision_is_set(switch):
    switch.fp32_precision = "tf32"
    try:
        with precision.matmul_tf32(False):
            assert not precision.matmul_uses_tf32()
        assert precision.matmul_uses_tf32()
        assert served() == {"cuda"}
    finally:
        switch.fp32_precision = "none"
    assert not precision.matmul_uses_tf32()
