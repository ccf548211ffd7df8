"""Fused PyTorch kernels for recurrent-attention question answering."""

from typing import TYPE_CHECKING, Any

from . import models, nn, ops
from . import pickles as _pickles
from .nn.accelerate.quantize import quantize
from .nn.accelerate.swap import accelerate, restore
from .ops._dispatch.context import use_backend

if TYPE_CHECKING:
    from .answering import load
    from .training.api import train

__all__ = [
    "accelerate",
    "load",
    "models",
    "nn",
    "ops",
    "quantize",
    "restore",
    "train",
    "use_backend",
]

_pickles.register_former_modules()


def __getattr__(name: str) -> Any:
    if name == "load":  # on first use, so that the layers import without the answering code
        from .answering import load

        return load
    if name == "train":
        from .training.api import train

        return train
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
