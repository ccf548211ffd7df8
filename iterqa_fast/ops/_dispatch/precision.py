"""torch's TF32 switches, through `fp32_precision`: once that is set, `allow_tf32` raises."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch


def matmul_uses_tf32() -> bool:
    return bool(torch.backends.cuda.matmul.fp32_precision == "tf32")


def cudnn_uses_tf32() -> bool:
    """Whether torch's own recurrent layers may round their float32 operands on a GPU."""
    cudnn: Any = torch.backends.cudnn
    return bool(cudnn.enabled and cudnn.rnn.fp32_precision == "tf32")


def matmul_tf32(enabled: bool) -> contextlib.AbstractContextManager[None]:
    return tf32(torch.backends.cuda.matmul, enabled)


@contextlib.contextmanager
def tf32(switch: Any, enabled: bool) -> Iterator[None]:
    """Allow or forbid TF32 during a block, for the whole process, by one of `torch.backends`."""
    before = switch.fp32_precision
    switch.fp32_precision = "tf32" if enabled else "ieee"
    try:
        yield
    finally:
        switch.fp32_precision = "none"  # which inherits, as it may have done before
        if switch.fp32_precision != before:
            switch.fp32_precision = before
