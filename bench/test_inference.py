"""The bi-LSTM's inference, in float32 and in int8."""

import importlib.util
import warnings
from functools import partial
from typing import Any

import pytest
import torch
from torch import Tensor

import iterqa_fast as iq

from . import runtimes
from .harness import (
    BACKENDS,
    ON_GPU,
    Call,
    Measure,
    Work,
    cases,
    in_each_precision,
    random_input,
    real_tokens,
)
from .test_recurrence import layer_of, lengths_for
from .workloads import LSTM, Size, sweep

RUNTIMES = {
    "onnxruntime": runtimes.onnx_runtime,
    "onnxruntime int8": partial(runtimes.onnx_runtime, int8=True),
    "openvino": runtimes.openvino,
    "openvino default": partial(runtimes.openvino, exact=False),
}
HAS_OPENVINO = importlib.util.find_spec("openvino") is not None
INT8_TOLERANCE = 3e-2  # between two roundings of the same layer


def torch_int8(ours: iq.nn.BiLSTM) -> Any:
    """`quantize_dynamic`, for a batch without padding."""
    stock = torch.nn.LSTM(ours.input_size, ours.hidden_size, batch_first=True, bidirectional=True)
    stock.load_state_dict(ours.state_dict())
    with warnings.catch_warnings(action="ignore"):  # torch has deprecated it
        model = torch.ao.quantization.quantize_dynamic(torch.nn.Sequential(stock))
    return lambda x, lengths: model(x)[0]


def inference(contender: str, size: Size) -> list[Call]:
    layer: Any = layer_of(contender, size)
    with torch.random.fork_rng():  # so that every contender draws the same inputs
        if contender == "ours":
            iq.quantize(layer)
        elif contender == "torch int8":
            layer = torch_int8(layer)
        elif contender in RUNTIMES:
            layer = RUNTIMES[contender](layer)

    def call(lengths: Tensor) -> Call:
        x, given = random_input(lengths, size.inputs, size), lengths_for(contender, lengths)
        if contender in RUNTIMES:
            x, given = x.transpose(0, 1).contiguous(), given.int()

        def run() -> Tensor:
            with torch.inference_mode():
                return layer(x, given)

        return Call(run, lambda: [run().flatten(2)[real_tokens(lengths)]])

    return [call(passages) for passages, _ in size.batches()]


def float_cases(depth: str) -> list[Any]:
    def contenders(size: Size) -> list[str]:
        # On a batch of different lengths, OpenVINO's result is not the layer's.
        others = ["onnxruntime", *["openvino"] * (HAS_OPENVINO and not size.has_padding)]
        return [*BACKENDS, "two calls", "packed", *([] if ON_GPU else others)]

    one = LSTM.but(batch=1)
    sizes = [*in_each_precision(LSTM), one, one.but(length=11), *sweep(LSTM, depth)]
    sizes += [one.but(length=1)] * (depth != "quick")
    sizes += [one.but(inputs=400, hidden=200)] * (depth == "full" and not ON_GPU)
    return cases(sizes, contenders)


def int8_cases(depth: str) -> list[Any]:
    one, many = LSTM.but(batch=1), LSTM.but(batch=24, length=150)
    chosen = {
        "quick": [(one, 100)],
        "default": [(one, 100), (many, 200)],
        "full": [(size, hidden) for size in (one, many) for hidden in (50, 100, 200)],
    }
    sizes = [size.but(inputs=2 * hidden, hidden=hidden) for size, hidden in chosen[depth]]
    names = ["ours", "onnxruntime int8", "torch int8", *["openvino default"] * HAS_OPENVINO]
    return cases(sizes, lambda size: names, graphs=False)


@pytest.mark.sweep(of=float_cases)
def test_inference(measure: Measure, size: Size, contender: str) -> None:
    measure(Work("inference", "bi-LSTM inference", inference, "two calls"), size, contender)


@pytest.mark.skipif(ON_GPU, reason="int8 is for the CPU")
@pytest.mark.sweep(of=int8_cases)
def test_int8(measure: Measure, size: Size, contender: str) -> None:
    work = Work("inference", "int8 inference", inference, "two calls", ["ours"], INT8_TOLERANCE)
    measure(work, size, contender)
