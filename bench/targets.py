"""The headline figures, and the speed that the project holds itself to in each."""

from collections.abc import Callable
from typing import NamedTuple

from .contests import Results
from .workloads import (
    AUTOCAST,
    BIDAF,
    DEFAULT_FLAGS,
    EXAMPLE,
    GRU,
    ITERATIVE,
    MATCH,
    ONE_PASSAGE,
    READER,
    SERVED,
    STANDARD,
    WIDE,
    Size,
)

Figure = Callable[[Results], float]  # raises KeyError if it was not measured


class Target(NamedTuple):
    label: str
    against: str
    figure: Figure
    limit: float | None = None
    unit: str = "×"
    is_cost: bool = False  # a cost must stay under its limit, and anything else reach it

    def met(self, figure: float) -> bool:
        return self.limit is None or (
            figure <= self.limit if self.is_cost else figure >= self.limit
        )


def speedup(work: str, size: Size, peer: str | None = None, graphed: bool = False) -> Figure:
    return lambda results: results.find(work, size, graphed).speedup(peer)


def memory(work: str, size: Size) -> Figure:
    return lambda results: results.find(work, size).memory_ratio()


def thread_scaling(results: Results) -> float:
    one, all_ = (results.find("bi-LSTM", STANDARD.but(threads=n)).our_best for n in (1, None))
    return one.seconds / all_.seconds


def graphed_step_ms(results: Results) -> float:
    return 1e3 * results.find("iterative step", ITERATIVE, graphed=True).our_best.seconds


def attention_share(results: Results) -> float:
    ours, matmul = results.find("co-attention", STANDARD).our_best, results.alone["matmul"]
    return 100 * (ours.flops / ours.seconds) / (matmul.flops / matmul.seconds)


def int8_speedups(results: Results) -> list[float]:
    work = "bi-LSTM inference in int8"
    return [results.find(work, size).speedup("onnxruntime int8") for size in SERVED]


def reader(label: str, name: str, limit: float) -> Target:
    figure = speedup(f"reader step, {name}", READER)
    return Target(f"A reader's step after `accelerate`: {label}", "itself before", figure, limit)


def call_cost(layer: str, limit: float) -> Target:
    def figure(results: Results) -> float:
        return results.figures[f"one-token {layer}"]

    return Target(
        f"Time of a one-token {layer} call", "a tiny `nn.Linear`", figure, limit, "×", True
    )


def wait(label: str, work: str, limit: float, unit: str) -> Target:
    def figure(results: Results) -> float:
        return results.alone[work].seconds * (1e3 if unit == " ms" else 1)

    return Target(label, "", figure, limit, unit, is_cost=True)


STOCK = "fastest exact stock PyTorch"
ONNX = "ONNX Runtime"
ONNX_INT8 = "ONNX Runtime in int8"

TARGETS = {
    "cpu": [
        Target("bi-LSTM 200 × 50", STOCK, speedup("bi-LSTM", STANDARD), 3),
        Target("bi-LSTM 240 × 120", STOCK, speedup("bi-LSTM", WIDE), 2.5),
        Target("bi-LSTM 200 × 50", "itself on one thread", thread_scaling, 1.7),
        Target(
            "bi-LSTM 256 × 128, bfloat16 products",
            "itself in float32",
            speedup("bi-LSTM with bfloat16 products", AUTOCAST, "float32"),
            1.5,
        ),
        Target("bi-GRU 160 × 80", STOCK, speedup("bi-GRU", GRU), 7),
        Target("Co-attention", "eager", speedup("co-attention", STANDARD, "eager"), 4),
        Target("Co-attention's products", "the rate of `torch.mm`", attention_share, 65, "%"),
        Target("Match-LSTM", "a PyTorch loop", speedup("Match-LSTM", MATCH), 4),
        Target("Match-LSTM, less memory", "a PyTorch loop", memory("Match-LSTM", MATCH), 3),
        Target("`iterative` step", STOCK, speedup("iterative step", ITERATIVE), 3.5),
        Target("`iterative` step, less memory", STOCK, memory("iterative step", ITERATIVE), 2),
        Target("`bidaf` step", STOCK, speedup("bidaf step", BIDAF), 2),
        reader("dense LSTMs", "dense-lstm", 2.3),
        reader("dense GRUs", "dense-gru", 3),
        reader("packed LSTMs", "packed-lstm", 7),
        reader("packed GRUs", "packed-gru", 6.5),
        Target(
            "The example's step after `accelerate`",
            "itself before",
            speedup("example step, packed", EXAMPLE),
            4,
        ),
        Target(
            "bi-LSTM inference, batch 32",
            ONNX,
            speedup("bi-LSTM inference", STANDARD, "onnxruntime"),
            1.8,
        ),
        Target(
            "bi-LSTM inference, batch 1",
            ONNX,
            speedup("bi-LSTM inference", ONE_PASSAGE, "onnxruntime"),
            1.4,
        ),
        Target(
            "int8 inference, least of six sizes", ONNX_INT8, lambda r: min(int8_speedups(r)), 1.2
        ),
        Target("int8 inference, most of six sizes", ONNX_INT8, lambda r: max(int8_speedups(r))),
        call_cost("BiLSTM", 2.5),
        call_cost("co-attention", 2),
        wait(
            "One answer from 140 tokens, tokenising included", "one answer of iterative", 7, " ms"
        ),
        wait("The same from `iterative-max`", "one answer of iterative-max", 12, " ms"),
        wait("A second run on SQuAD-sized files, to its first step", "first step", 5, " s"),
    ],
    "cuda": [
        Target("bi-LSTM 200 × 50", "packed cuDNN", speedup("bi-LSTM", STANDARD, "packed"), 10),
        Target("bi-LSTM 200 × 50, graphed", STOCK, speedup("bi-LSTM", STANDARD, None, True), 3),
        Target("bi-GRU 160 × 80", "packed cuDNN", speedup("bi-GRU", GRU, "packed"), 10),
        Target("bi-GRU 160 × 80, graphed", STOCK, speedup("bi-GRU", GRU, None, True), 3),
        Target(
            "bi-LSTM 200 × 50, graphed",
            "cuDNN under torch's default flags",
            speedup("bi-LSTM", STANDARD, "two calls" + DEFAULT_FLAGS, True),
            1,
        ),
        Target("Co-attention, graphed", STOCK, speedup("co-attention", STANDARD, None, True), 3),
        Target("Co-attention", "eager", speedup("co-attention", STANDARD, "eager"), 2),
        Target("Match-LSTM, graphed", "a loop", speedup("Match-LSTM", MATCH, None, True), 10),
        Target("`iterative` step, graphed", "", graphed_step_ms, 1.2, " ms", is_cost=True),
    ],
}
