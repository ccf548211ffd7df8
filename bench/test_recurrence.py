"""The bi-LSTM and bi-GRU layers, forward and backward."""

from typing import Any

import pytest
import torch

import iterqa_fast as iq
from iterqa_fast.ops._dispatch import backends, cells
from iterqa_kernels.cpu.library import has_fast_bfloat16

from .harness import DEVICE, ON_GPU, OURS, Case, Harness, Work, backend_of, cases, differentiated
from .peers import Packed, TwoCalls
from .workloads import AUTOCAST, GRU, STANDARD, WIDE, Size, random_rows, sweep

PEERS = {"two calls": TwoCalls, "packed": Packed}


def prepare(contender: str, size: Size) -> tuple[torch.nn.Module, torch.Tensor, torch.Tensor]:
    lengths, _ = size.lengths()
    x = random_rows(lengths, size.inputs, DEVICE, size.dtype)
    layer = getattr(iq.nn, f"Bi{size.cell.upper()}")(size.inputs, size.hidden).to(
        DEVICE, size.dtype
    )
    if contender in PEERS:
        with torch.random.fork_rng():
            layer = PEERS[contender](layer)
    return layer, x, lengths if contender == "packed" else lengths.to(DEVICE)


def forward_flops(size: Size) -> int:
    blocks = 3 if size.cell == "gru" else 4
    return int(size.lengths()[0].sum()) * 4 * blocks * size.hidden * (size.inputs + size.hidden)


def training(contender: str, size: Size) -> Case:
    layer, x, lengths = prepare(contender, size)
    seed = random_rows(lengths.cpu(), 2 * size.hidden, DEVICE, size.dtype)
    leaves = [x.requires_grad_(), *layer.parameters()]
    return differentiated(lambda: [layer(x, lengths)], leaves, [seed])._replace(
        flops=3 * forward_flops(size),
        capturable=contender != "packed",
        backend=backend_of(contender),
    )


def ours_for(size: Size) -> list[str]:
    """The back ends whose kernels take this hidden size."""
    call = (DEVICE, size.dtype, size.hidden, getattr(cells, size.cell.upper()).code)
    return [
        name for name in OURS if size.hidden <= 128 or not backends.refusal(name, size.cell, *call)
    ]


def training_cases(depth: str) -> list[Any]:
    def contenders(size: Size) -> list[str]:
        if size.threads:
            return [*OURS, "two calls"]
        # On a CPU, the backward pass of packed input takes time quadratic in the length.
        affordable = size.batch * (size.length or 300) ** 2 <= (1e8 if depth == "full" else 1e7)
        return [*ours_for(size), "two calls", *["packed"] * (ON_GPU or affordable)]

    sizes = [*sweep(STANDARD, depth, ON_GPU, hidden=(32, 100, 150)), WIDE]
    sizes += [STANDARD.but(cell="gru"), *sweep(GRU, depth, ON_GPU, hidden=(128,), light=False)]
    return cases(sizes if ON_GPU else [*sizes, STANDARD.but(threads=1)], contenders)


@pytest.mark.sweep(of=training_cases)
def test_training(
    benchmark: Any, measure: Harness, size: Size, contender: str, graphed: bool
) -> None:
    work = Work(f"bi-{size.cell.upper()}", training, "two calls")
    measure(benchmark, work, size, contender, graphed)


def under_autocast(contender: str, size: Size) -> Case:
    case = training(contender if contender in PEERS else "cpu", size)
    autocast = torch.autocast("cpu", torch.bfloat16, enabled=contender != "float32")
    return case._replace(run=autocast(case.run), results=autocast(case.results))


def autocast_cases(depth: str) -> list[Any]:
    """torch's LSTM fails under autocast on a processor for which oneDNN has no bfloat16."""
    stock = ["two calls"] * torch.ops.mkldnn._is_mkldnn_bf16_supported()
    return [] if ON_GPU else cases([AUTOCAST], lambda size: ["autocast", "float32", *stock])


@pytest.mark.sweep(of=autocast_cases)
def test_autocast(
    benchmark: Any, measure: Harness, size: Size, contender: str, graphed: bool
) -> None:
    """Without bfloat16 units, this shows what autocast's casts cost."""
    name = "with bfloat16 products" if has_fast_bfloat16() else "under autocast, in float32"
    work = Work(f"bi-LSTM {name}", under_autocast, "float32", ["autocast"], tolerance=2e-2)
    measure(benchmark, work, size, contender, graphed)
