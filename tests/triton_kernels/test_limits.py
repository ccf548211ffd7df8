"""What tests/ops leaves out: this back end's refusals, and the seams between its programs."""

import numpy as np
import pytest
import torch

import iterqa_fast as iq
from iterqa_fast.ops import layout
from iterqa_fast.ops._dispatch import backends, probes
from iterqa_fast.ops.attention import attention_rows
from tests.ops import test_attention
from tests.targets import TARGETS, check, check_16_bit

launch = pytest.importorskip("iterqa_kernels.triton.launch")

on_triton = pytest.mark.parametrize(
    "target",
    [pytest.param(t, marks=t.marks, id=t.id) for t in TARGETS if t.backend == "triton"],
    indirect=True,
)


@pytest.mark.parametrize(("op", "limit"), [("lstm", 128), ("gru", 128), ("attention", 1024)])
def test_sizes_past_the_limit_are_refused(op, limit):
    sizes = (limit + 1, *probes.sizes(op)[1:])
    reason = backends.refusal("triton", op, torch.device("cuda"), torch.float32, *sizes)
    assert f"up to {limit}; got {limit + 1}" in reason


@pytest.mark.parametrize(
    ("device", "available", "capability", "compiler", "reason"),
    [
        ("cpu", True, (9, 0), "gcc", "it takes CUDA tensors"),
        ("cuda", False, (9, 0), "gcc", "torch sees no GPU"),
        ("cuda", True, (7, 5), "gcc", "cuda has 7.5"),
        ("cuda", True, (8, 0), None, "install gcc"),
        ("cuda", True, (8, 0), "gcc", None),
    ],
)
def test_devices(monkeypatch, device, available, capability, compiler, reason):
    monkeypatch.setattr(launch, "INTERPRETED", False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: available)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    monkeypatch.setattr(launch.shutil, "which", lambda _: compiler)
    monkeypatch.delenv("CC", raising=False)
    found = launch.device_refusal.__wrapped__(torch.device(device))
    assert found is None if reason is None else reason in found


@on_triton
def test_joined_columns_across_two_programs(target):
    def joined(p, q):
        return attention_rows(p, q, layout.grid(1, 3), layout.grid(1, 2), scale=0.1, join=True)

    tensors = {"p": torch.randn(3, 260), "q": torch.randn(2, 260)}
    check_16_bit(target, "attention", joined, tensors, torch.bfloat16)


@on_triton
def test_a_split_whose_tiles_are_all_masked(target):
    tensors = test_attention.problem([40], [3], general=True)
    tensors["p_mask"][0, :32] = False
    check(target, "attention", test_attention.general, tensors)


@on_triton
def test_numpy_integers_as_limits(target):
    logits = torch.tensor([[0.0, 2.0, 1.0]], device=target.device)
    with target.running("best_spans"):
        starts, ends, _ = iq.ops.best_spans(logits, logits, None, np.int64(2), np.int32(2))
    assert (starts.tolist(), ends.tolist()) == ([[1, 1]], [[1, 2]])


@on_triton
def test_the_guard_zones_catch_a_stray_store(target, monkeypatch):
    kernel = backends.kernel("triton", "span_loss")
    honest = kernel.forward

    def one_too_far(call):
        loss = call.outputs.loss
        honest(call._replace(outputs=call.outputs._make([loss.as_strided([2], [1])[1:]])))

    monkeypatch.setattr(kernel, "forward", one_too_far)
    logits = torch.randn(1, 3, device=target.device)
    with pytest.raises(AssertionError, match="outside its buffer"), target.running("span_loss"):
        iq.ops.span_loss(logits, logits, [0], [1])
