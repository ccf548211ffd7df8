"""The speed that the project holds itself to. The report says which targets were met."""

from collections.abc import Callable
from typing import NamedTuple

from .contests import Results
from .workloads import BIDAF, EXAMPLE, ITERATIVE, MATCH, ONE_PASSAGE, STANDARD, WIDE, Size

Figure = Callable[[Results], float]  # raises KeyError if it was not measured


class Target(NamedTuple):
    label: str
    against: str
    figure: Figure
    bar: float
    aim: float | None = None
    unit: str = "×"  # a ratio must reach its bar, and a time stay under it

    def met(self, figure: float) -> bool:
        return figure >= self.bar if self.unit == "×" else figure < self.bar


def speedup(work: str, size: Size, peer: str | None = None, graphed: bool = False) -> Figure:
    return lambda results: results.find(work, size, graphed).speedup(peer)


def memory(work: str, size: Size) -> Figure:
    return lambda results: results.find(work, size).memory_ratio()


def thread_scaling(results: Results) -> float:
    one, all_ = (results.find("bi-LSTM", STANDARD.but(threads=n)).our_best for n in (1, None))
    return one.seconds / all_.seconds


def graphed_step_ms(results: Results) -> float:
    return 1e3 * results.find("iterative step", ITERATIVE, graphed=True).our_best.seconds


STOCK = "fastest exact stock PyTorch"
ONNX = "ONNX Runtime"

TARGETS = {
    "cpu": [
        Target("bi-LSTM 200 × 50", STOCK, speedup("bi-LSTM", STANDARD), 3, 3.7),
        Target("bi-LSTM 240 × 120", STOCK, speedup("bi-LSTM", WIDE), 2.5, 2.8),
        Target("bi-LSTM 200 × 50", "itself on one thread", thread_scaling, 1.7),
        Target("Co-attention", "eager", speedup("co-attention", STANDARD, "eager"), 4, 8),
        Target("Match-LSTM", "a PyTorch loop", speedup("Match-LSTM", MATCH), 4),
        Target("Match-LSTM, less memory", "a PyTorch loop", memory("Match-LSTM", MATCH), 3),
        Target("`iterative` step", STOCK, speedup("iterative step", ITERATIVE), 3.5, 5),
        Target("`iterative` step, less memory", STOCK, memory("iterative step", ITERATIVE), 2, 3),
        Target("`bidaf` step", STOCK, speedup("bidaf step", BIDAF), 2, 2.3),
        Target(
            "The example's step, accelerated",
            "itself before",
            speedup("example step, packed", EXAMPLE),
            4,
        ),
        Target(
            "bi-LSTM inference, batch 32",
            ONNX,
            speedup("bi-LSTM inference", STANDARD, "onnxruntime"),
            1.8,
            2.3,
        ),
        Target(
            "bi-LSTM inference, batch 1",
            ONNX,
            speedup("bi-LSTM inference", ONE_PASSAGE, "onnxruntime"),
            1.1,
            1.5,
        ),
        Target(
            "One answer from 140 tokens, tokenising included",
            "",
            lambda results: 1e3 * results.alone["one answer"].seconds,
            7,
            unit=" ms",
        ),
        Target(
            "A second run on SQuAD-sized files, to its first step",
            "",
            lambda results: results.alone["first step"].seconds,
            5,
            unit=" s",
        ),
    ],
    "cuda": [
        Target("bi-LSTM 200 × 50", "packed cuDNN", speedup("bi-LSTM", STANDARD, "packed"), 10),
        Target("bi-LSTM 200 × 50, graphed", STOCK, speedup("bi-LSTM", STANDARD, None, True), 3),
        Target("Co-attention, graphed", STOCK, speedup("co-attention", STANDARD, None, True), 3),
        Target("Co-attention", "eager", speedup("co-attention", STANDARD, "eager"), 2),
        Target("Match-LSTM, graphed", "a loop", speedup("Match-LSTM", MATCH, None, True), 10),
        Target("`iterative` step, graphed", "", graphed_step_ms, 1.2, unit=" ms"),
    ],
}
