"""Runs the CUDA library's entry points on a tensor's device and torch's current stream."""

import functools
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

    def index(self, device: torch.device) -> int:
        if device.index is not None:
            return device.index
        return torch.cuda.current_device() if torch.cuda.is_available() else 0

    def call(self, library: native.Library, index: int, entry: str, arguments: Any) -> None:
        with torch.cuda.device(index):
            stream = torch._C._cuda_getCurrentRawStream(index)
            library.run(entry, arguments, device=index, stream=stream)

    def run(self, device: torch.device, entry: str, *arguments: Any) -> None:
        """Call `iq_<entry>` with one struct of the arguments. It launches, and does not wait."""
        library = self.library()
        if isinstance(library, str):
            raise RuntimeError(f"the 'cuda' back end cannot run {entry}: {library}")
        self.call(library, self.index(device), entry, arguments)

    def refusal(self, op: str, device: torch.device, *sizes: int) -> str | None:
        if device.type != self.device_type:
            return f"it takes {self.device_type.upper()} tensors, and these are on {device}"
        return self._refusal(op, self.index(device), *sizes)

    def _ask(self, op: str, index: int, first: int, second: int = 0) -> str | None:
        library = self.library()
        if isinstance(library, str):
            return library
        entry = f"{op}_refusal"
        try:
            if self.device_type == "cuda" and not torch.cuda.is_available():
                library.run(entry, (first, second), device=index)
                return "this build of torch cannot use the GPU"
            self.call(library, index, entry, (first, second))
        except RuntimeError as error:
            return str(error).removeprefix(f"{entry} failed: ")
        return None


active = Runtime()
