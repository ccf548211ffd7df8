"""The sizes that are timed, and random batches with SQuAD's lengths."""

import dataclasses
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

DEFAULT_FLAGS = ", default flags"
"""Ends the name of a peer whose cuDNN may use TF32, as it may unless a user says otherwise."""


@dataclass(frozen=True)
class Size:
    """By default, the standard workload."""

    batch: int = 32
    length: int | None = None  # the same for all passages; by default SQuAD's mix
    inputs: int = 200
    hidden: int = 50
    dtype: torch.dtype = torch.float32
    threads: int | None = None  # by default, torch's choice
    model: str = ""
    cell: str = "lstm"

    def but(self, **changes: object) -> "Size":
        return dataclasses.replace(self, **changes)  # type: ignore[arg-type]

    def __str__(self) -> str:
        shape = f"b{self.batch}-t{self.length or 'squad'}-{self.inputs}x{self.hidden}"
        parts = (
            self.model,
            "gru" * (self.cell == "gru"),
            shape,
            self.as_json()["dtype"],
            self.threads and f"j{self.threads}",
        )
        return "-".join(filter(None, parts))

    def as_json(self) -> dict[str, Any]:
        return vars(self) | {"dtype": str(self.dtype).removeprefix("torch.")}

    def lengths(self) -> tuple[Tensor, Tensor]:
        """The passages' and the questions', on the host."""
        questions = _log_normal(self.batch, median=11, sigma=0.3, cap=30, seed=1)
        if self.length:
            return torch.full([self.batch], self.length), questions
        return _log_normal(self.batch, median=131, sigma=0.41, cap=300, seed=0), questions


def _log_normal(count: int, median: float, sigma: float, cap: int, seed: int) -> Tensor:
    """Evenly spaced quantiles in a random order: a typical batch, with no luck in the draw."""
    order = torch.randperm(count, generator=torch.Generator().manual_seed(seed))
    normal = torch.special.ndtri((order + 0.5) / count)
    return (median * (sigma * normal).exp()).round().clamp(1, cap).long()


def mask_of(lengths: Tensor, steps: int) -> Tensor:
    return torch.arange(steps, device=lengths.device) < lengths[:, None]


def random_rows(lengths: Tensor, width: int, device: torch.device, dtype: torch.dtype) -> Tensor:
    """[B, longest, width], with zeros as padding."""
    steps = int(lengths.max())
    x = 0.5 * torch.randn(len(lengths), steps, width) * mask_of(lengths, steps)[..., None]
    return x.to(device, dtype)


STANDARD = Size()
WIDE = Size(inputs=240, hidden=120)
AUTOCAST = Size(inputs=256, hidden=128)
GRU = Size(inputs=160, hidden=80, cell="gru")
MATCH = WIDE.but(batch=20)
EXAMPLE = Size(inputs=100, hidden=100)
ONE_PASSAGE = Size(batch=1, length=140)
ITERATIVE = Size(inputs=100, model="iterative")
BIDAF = Size(batch=20, inputs=100, hidden=120, model="bidaf")
READER = Size(batch=16, inputs=300, hidden=0)  # each stock reader has its own hidden size
SERVED = [Size(batch, 150, 2 * hidden, hidden) for batch in (1, 24) for hidden in (50, 100, 200)]
TARGETED = (STANDARD, WIDE, AUTOCAST, GRU, MATCH, EXAMPLE, ONE_PASSAGE, ITERATIVE, BIDAF, *SERVED)


def sweep(
    base: Size, depth: str, on_gpu: bool, hidden: tuple[int, ...] = (), light: bool = True
) -> list[Size]:
    """Sizes that differ from `base` in one thing. `depth` is "quick", "default" or "full".

    Work that is not `light` takes its peers seconds, so only "full" has large sizes of it.
    """
    sizes = [base]
    if on_gpu:
        sizes += [base.but(dtype=dtype) for dtype in (torch.bfloat16, torch.float16)]
    if depth == "quick":
        return sizes
    if depth == "full":
        lengths, batches = [30, 100, 300, 1000, 3000], [1, 2, 4, 8, 16, 32, 64, 128, 256]
    elif light:
        lengths, batches = [30, 300, 3000], [1, 8, 256]
    else:
        lengths, batches = [30], [1]
    sizes += [base.but(length=length) for length in lengths]
    sizes += [base.but(batch=batch) for batch in batches]
    sizes += [base.but(inputs=2 * width, hidden=width) for width in hidden]
    return list(dict.fromkeys(sizes))
