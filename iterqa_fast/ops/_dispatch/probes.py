"""Runs an op's probe: the small problem of `iterqa doctor` and of the check at first use."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .context import use_backend

INPUTS, HIDDEN, WIDTH = 200, 50, 100
"""The same for all lengths, so that Triton compiles once to check and to time."""

WIDE = 160  # hidden units at which every GPU takes the CUDA back end's wide kernels


class Lengths(NamedTuple):
    passages: list[int]
    questions: list[int]


CHECKED = Lengths([37, 5, 18], [11, 1, 19])


class Batch:
    """What a probe builds its problem from: B passages of up to M tokens, questions of up to N."""

    def __init__(self, lengths: Lengths, device: torch.device, hidden: int = HIDDEN) -> None:
        self.hidden = hidden
        self.is_checked = lengths is CHECKED  # or else timed
        self.sizes = len(lengths.passages), max(lengths.passages), max(lengths.questions)
        self.p_lengths, self.q_lengths = (torch.tensor(side, device=device) for side in lengths)
        self.p_mask = torch.arange(self.sizes[1], device=device) < self.p_lengths[:, None]
        self.q_mask = torch.arange(self.sizes[2], device=device) < self.q_lengths[:, None]
        self._generator = torch.Generator().manual_seed(0)

    def random(self, scale: float, *shapes: tuple[int, ...]) -> list[Tensor]:
        options: Any = {"generator": self._generator, "dtype": torch.float32, "device": "cpu"}
        return [scale * torch.randn(shape, **options) for shape in shapes]


class Problem(NamedTuple):
    function: Callable[..., Sequence[Tensor]]  # the op, with its lengths fixed
    inputs: list[Tensor]  # float32, on the host
    sizes: tuple[int, ...] = ()  # what a back end's `refusal` is asked


Probe = Callable[[Batch], Problem]

PROBES: dict[str, Probe] = {}
"""Each op enters its own."""


def sizes(op: str) -> tuple[int, ...]:
    return PROBES[op](Batch(CHECKED, torch.device("cpu"))).sizes


def both_passes(
    op: str, lengths: Lengths, device: torch.device, dtype: torch.dtype, hidden: int = HIDDEN
) -> Callable[[], list[Tensor]]:
    """A function that runs forward and backward, and returns the outputs and the gradients."""
    problem = PROBES[op](Batch(lengths, device, hidden))
    leaves = [x.to(device, dtype).requires_grad_() for x in problem.inputs]

    def run() -> list[Tensor]:
        outputs = problem.function(*leaves)
        if not outputs[0].requires_grad:
            return list(outputs)
        return [*outputs, *torch.autograd.grad(outputs, leaves, [y.detach() for y in outputs])]

    return run


def error(op: str, backend: str, device: torch.device) -> float:
    """The worst tensor's largest difference from float64, over its largest magnitude."""
    exact, results = [], []
    for hidden in (HIDDEN, WIDE) if backend == "cuda" and op in ("lstm", "gru") else (HIDDEN,):
        with use_backend("reference"):
            exact += both_passes(op, CHECKED, torch.device("cpu"), torch.float64, hidden)()
        with use_backend(backend):
            results += both_passes(op, CHECKED, device, torch.float32, hidden)()
    errors = [
        (got.detach().cpu().double() - want.detach()).abs().max() / want.detach().abs().max()
        for got, want in zip(results, exact, strict=True)
    ]
    return float(torch.stack(errors).nan_to_num(torch.inf, torch.inf).max())
