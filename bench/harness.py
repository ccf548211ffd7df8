"""Checks a contender's result, measures its peak memory, then times it."""

import contextlib
import dataclasses
import itertools
import math
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import pytest
import torch
from torch import Tensor

import iterqa_fast as iq
from iterqa_fast.ops._dispatch import precision

from .contests import TF32
from .workloads import Size, mask_of

ON_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if ON_GPU else "cpu")
BACKENDS = ("cuda", "triton") if ON_GPU else ("cpu",)

_SECONDS = 0.1 if ON_GPU else 0.5  # of timed calls, at least
_SLOW_CALL = 0.1  # seconds; meeting a new shape adds nothing that shows in such a call
_PAUSE = 0.1  # seconds, for the threads of the last contender to stop spinning
_TOLERANCES = {torch.float32: 2e-4, torch.float16: 2e-2, torch.bfloat16: 1e-1}
_TF32_TOLERANCE = _TOLERANCES[torch.float16]  # it has as many bits


class Call(NamedTuple):
    """One contender, ready to work on one batch."""

    run: Callable[[], Any]
    results: Callable[[], Sequence[Tensor]]  # all contenders must agree on these


class Work(NamedTuple):
    """`build(contender, size)` gives a call for each batch, on the same numbers for everyone."""

    topic: str  # the table of docs/performance.md that shows it
    name: str
    build: Callable[[str, Size], Sequence[Call]]
    peer: str  # ours are checked against this one, and the peers against the first of ours
    ours: Sequence[str] = BACKENDS
    tolerance: float | None = None  # by default, that of the dtype


Measure = Callable[[Work, Size, str], None]


def in_each_precision(size: Size) -> list[Size]:
    """A GPU times 16 bits too."""
    names = ("float32", "bfloat16", "float16") if ON_GPU else ("float32",)
    return [size.but(precision=name) for name in names]


def cases(
    sizes: Sequence[Size], contenders: Callable[[Size], Sequence[str]], graphs: bool = True
) -> list[Any]:
    """Parameters (size, contender), with the rivals for each size next to each other."""
    graphed = (False, True) if ON_GPU and graphs else (False,)
    return [
        pytest.param(size, name, id=f"{size.id}-{name}")
        for size in dict.fromkeys(size.but(graphed=g) for size in sizes for g in graphed)
        for name in _with_tf32(contenders(size), size)
        if not (size.graphed and name.startswith("packed"))  # it waits for the host
    ]


def _with_tf32(contenders: Sequence[str], size: Size) -> list[str]:
    """On a GPU, each float32 peer that runs on cuDNN also competes under torch's default flags."""
    on_cudnn = [name for name in contenders if name in ("two calls", "packed", "stock")]
    differs = ON_GPU and size.dtype == torch.float32
    return [*contenders, *(name + TF32 for name in on_cudnn if differs)]


def _uses_tf32(contender: str) -> bool:
    return contender.endswith(TF32) or precision.matmul_uses_tf32()


@contextlib.contextmanager
def _settings_of(contender: str) -> Iterator[None]:
    """A contender that is named after a back end runs on it or raises."""
    backend = contender if contender in BACKENDS else "auto"
    with iq.use_backend(backend), precision.tf32(torch.backends.cudnn.rnn, _uses_tf32(contender)):
        yield


class Harness:
    """Keeps the contenders' results for as long as they work on one size."""

    def __init__(self) -> None:
        self._subject: tuple[str, Size] | None = None
        self._results: dict[str, list[Tensor]] = {}

    def measure(self, benchmark: Any, work: Work, size: Size, contender: str) -> None:
        if self._subject != (work.name, size):
            self._subject, self._results = (work.name, size), {}
        runs = [call.run for call in self._build(work, size, contender)]
        self._check(work, size, contender)
        benchmark.name, benchmark.group = contender, f"{work.name}, {size}"
        with _settings_of(contender):
            benchmark.extra_info.update(
                topic=work.topic,
                work=work.name,
                size=dataclasses.asdict(size),
                contender=contender,
                ours=contender in work.ours,
                peak_bytes=peak_bytes(runs[0]),
            )
            _time(benchmark, [_captured(run) for run in runs] if size.graphed else runs)

    def _build(self, work: Work, size: Size, contender: str) -> Sequence[Call]:
        torch.manual_seed(0)
        calls = work.build(contender.removesuffix(TF32), size)
        if contender not in self._results:
            with _settings_of(contender):
                self._results[contender] = [x.detach().float() for x in calls[0].results()]
        return calls

    def _check(self, work: Work, size: Size, contender: str) -> None:
        judge = work.peer if contender in work.ours else work.ours[0]
        if judge not in self._results:
            self._build(work, size, judge)
        rounds = _uses_tf32(contender) and size.dtype == torch.float32
        tolerance = work.tolerance or (_TF32_TOLERANCE if rounds else _TOLERANCES[size.dtype])
        pairs = zip(self._results[contender], self._results[judge], strict=True)
        for k, (got, want) in enumerate(pairs):
            error = float((got - want).norm() / want.norm().clamp(min=1e-30))
            assert error < tolerance, f"result {k} of {contender} is {error:.1e} off {judge}'s"


def _time(benchmark: Any, runs: Sequence[Callable[[], Any]]) -> None:
    """Times each batch equally often, in turn. A first call says how many turns will fit."""
    in_turn = itertools.cycle(runs)

    def call() -> None:
        next(in_turn)()
        if ON_GPU:
            torch.cuda.synchronize()

    time.sleep(0 if ON_GPU else _PAUSE)
    began = time.perf_counter()
    call()
    once = time.perf_counter() - began
    rounds = len(runs) * math.ceil(_SECONDS / (len(runs) * once))
    benchmark.pedantic(call, rounds=rounds, warmup_rounds=len(runs) * (once < _SLOW_CALL))


def peak_bytes(run: Callable[[], Any]) -> int:
    """The most bytes that the tensors allocated during a call hold at once."""
    if ON_GPU:
        before = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        run()
        return torch.cuda.max_memory_allocated() - before
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        run()
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    live = peak = 0
    for event in sorted(events, key=lambda event: event.start_ns()):
        live += event.nbytes()
        peak = max(peak, live)
    return peak


def _captured(run: Callable[[], Any]) -> Callable[[], None]:
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(3):
            run()
    torch.cuda.current_stream().wait_stream(stream)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        run()
    return graph.replay


def random_input(lengths: Tensor, width: int, size: Size) -> Tensor:
    """[B, longest, width]. As in a model's activations, the padding is not zero."""
    return (0.5 * torch.randn(len(lengths), int(lengths.max()), width)).to(DEVICE, size.dtype)


def random_gradient(lengths: Tensor, width: int, size: Size) -> Tensor:
    """The same with zeros as padding, which is the gradient of an output that gets masked."""
    return random_input(lengths, width, size) * real_tokens(lengths)[..., None]


def real_tokens(lengths: Tensor) -> Tensor:
    """The mask [B, longest], on the device."""
    return mask_of(lengths, int(lengths.max())).to(DEVICE)


def differentiated(
    forward: Callable[[], Sequence[Tensor]], leaves: Sequence[Tensor], seeds: Sequence[Tensor]
) -> Call:
    """Forward, then backward from the outputs' gradients `seeds`.

    Outputs are compared wherever their seed is not zero.
    """

    def run() -> tuple[Sequence[Tensor], Sequence[Tensor]]:
        outputs = forward()
        return outputs, torch.autograd.grad(outputs, leaves, seeds)

    def results() -> list[Tensor]:
        outputs, gradients = run()
        return [*(y * (seed != 0) for y, seed in zip(outputs, seeds)), *gradients]

    return Call(run, results)
