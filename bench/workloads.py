"""The sizes that are timed, and random batches with SQuAD's lengths."""

import dataclasses
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

_OFFSETS = (0.5, 0.1, 0.7, 0.3, 0.9)
"""For each timed batch, where its lengths lie within their equal shares of the distribution."""

_SHORT_DTYPES = {"float32": "", "bfloat16": "bf16", "float16": "fp16"}


@dataclass(frozen=True)
class Size:
    """By default, the standard workload."""

    batch: int = 32
    length: int | None = None  # the same for all passages; by default SQuAD's mix
    inputs: int = 200
    hidden: int = 50
    precision: str = "float32"
    kind: str = ""  # which cell, model or form of input, for a benchmark that has several
    graphed: bool = False  # replayed from a CUDA graph

    def but(self, **changes: Any) -> "Size":
        return dataclasses.replace(self, **changes)

    @property
    def dtype(self) -> torch.dtype:
        return getattr(torch, self.precision)

    @property
    def has_padding(self) -> bool:
        return self.batch > 1 and self.length is None

    @property
    def id(self) -> str:
        """What `pytest -k` selects by."""
        shape = f"b{self.batch}-t{self.length or 'squad'}-{self.inputs}x{self.hidden}"
        return "-".join(filter(None, (self.kind, shape, self.precision, "graphed" * self.graphed)))

    def __str__(self) -> str:
        parts = (
            f"{self.batch}×{self.length or 'SQuAD'}",
            f"{self.inputs}×{self.hidden}" if self.hidden else "",
            _SHORT_DTYPES[self.precision],
            "graphed" * self.graphed,
        )
        return ", ".join(filter(None, parts))

    def lengths(self, index: int = 0) -> tuple[Tensor, Tensor]:
        """The passages' and the questions' in one batch, on the host. The first is typical."""
        passages = _log_normal(self.batch, _OFFSETS[index], 131, 0.41, cap=300, seed=2 * index)
        questions = _log_normal(self.batch, _OFFSETS[index], 11, 0.3, cap=30, seed=2 * index + 1)
        return torch.full([self.batch], self.length) if self.length else passages, questions

    def batches(self) -> list[tuple[Tensor, Tensor]]:
        """The lengths of the batches that timed calls go through in turn."""
        return [self.lengths(index) for index in range(len(_OFFSETS))]


def _log_normal(
    count: int, offset: float, median: float, sigma: float, cap: int, seed: int
) -> Tensor:
    """Evenly spaced quantiles in a random order: a batch with no luck in the draw."""
    order = torch.randperm(count, generator=torch.Generator().manual_seed(seed))
    normal = torch.special.ndtri((order + offset) / count)
    return (median * (sigma * normal).exp()).round().clamp(1, cap).long()


def mask_of(lengths: Tensor, steps: int) -> Tensor:
    return torch.arange(steps, device=lengths.device) < lengths[:, None]


STANDARD = Size()
LSTM = Size(kind="lstm")
GRU = Size(inputs=160, hidden=80, kind="gru")
MATCH = Size(batch=20, inputs=240, hidden=120)
ANY_CELL = Size(hidden=100)
ITERATIVE = Size(inputs=100, kind="iterative")
READER = Size(batch=16, inputs=300, hidden=0)  # each stock reader has its own hidden size


def sweep(base: Size, depth: str, plotted: bool = False) -> list[Size]:
    """`base`, and the sizes that differ from it in length or in batch size.

    `depth` is "quick", "default" or "full". By default only the work that is `plotted` has others.
    """
    lengths, batches = [], []
    if depth == "full":
        lengths, batches = [30, 100, 300, 1000, 3000], [1, 2, 4, 8, 16, 32, 64, 128, 256]
    elif depth == "default" and plotted:
        lengths, batches = [30, 100, 300], [1, 8, 64]
    return [base, *(base.but(length=n) for n in lengths), *(base.but(batch=n) for n in batches)]
