"""Runs the CUDA library's entry points on a tensor's device and torch's current stream."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from .. import native


class Runtime:
    """The library, and the kind of device that it runs on."""

    device_type = "cuda"

    def __init__(self) -> None:
        self._refusal = functools.cache(self._ask)

    def library(self) -> native.Library | str:
        return native.load("cuda")

    def is_usable(self) -> bool:
        return torch.cuda.is_available()

    def current_index(self) -> int:
        return torch.cuda.current_device()

    def stream(self, index: int) -> int:
        return torch.cuda.current_stream(index).cuda_stream

    def bind(self, device: torch.device, *arguments: Any) -> Callable[[str], None]:
        """A function that calls `iq_<entry>` with one struct of the arguments, and does not wait.

        The struct is packed once, however many entry points take it. It holds addresses, so the
        caller keeps the tensors alive.
        """
        library = self.library()
        if isinstance(library, str):
            raise RuntimeError(f"the 'cuda' back end cannot run: {library}")
        index, current = device.index, self.current_index()
        if index is None:
            index = current
        packed = library.pack(arguments, device=index, stream=self.stream(index))
        if index == current:
            return lambda entry: library.call(entry, packed)

        def on_another_device(entry: str) -> None:
            with torch.cuda.device(index):
                library.call(entry, packed)

        return on_another_device

    def run(self, device: torch.device, entry: str, *arguments: Any) -> None:
        self.bind(device, *arguments)(entry)

    def refusal(self, op: str, device: torch.device, *sizes: int) -> str | None:
        if device.type != self.device_type:
            return f"it takes {self.device_type.upper()} tensors, and these are on {device}"
        if device.index is None and device.type == "cuda" and self.is_usable():
            device = torch.device("cuda", self.current_index())
        return self._refusal(op, device, *sizes)

    def _ask(self, op: str, device: torch.device, first: int, second: int = 0) -> str | None:
        if torch.version.hip:  # ROCm calls its devices "cuda" too
            return "its kernels are written for NVIDIA GPUs"
        library = self.library()
        if isinstance(library, str):
            return library
        entry = f"{op}_refusal"
        try:
            if not self.is_usable():
                library.run(entry, (first, second), device=device.index or 0)
                return "this build of torch cannot use the GPU"
            self.run(device, entry, first, second)
        except RuntimeError as error:
            return str(error).removeprefix(f"{entry} failed: ")
        return None


active = Runtime()
