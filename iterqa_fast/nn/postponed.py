"""Fuses two steps inside one of torch's packing functions.

For a batch that is not sorted, `pack_padded_sequence` sorts it and then packs it, and
`pad_packed_sequence` pads it and then unsorts it. Nobody else sees the padded tensor between the
two steps. So the first step can return a `Postponed`, and the second can do both in one copy.
"""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from types import FrameType
from typing import Any

from torch import Tensor

from ..ops._dispatch import compat


@dataclass
class Postponed:
    """Stands for `make()`. Any use but `next_step(self, ...)` gets that tensor.

    `both_steps` takes the next step's other arguments. It may return None, to decline them.
    """

    make: Callable[[], Tensor]
    next_step: Callable[..., Any]
    both_steps: Callable[..., Any]

    @classmethod
    @compat.not_compiled_alone
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if args and not kwargs and isinstance(args[0], cls) and func is args[0].next_step:
            result = args[0].both_steps(*args[1:])
            if result is not None:
                return result
        args, kwargs = compat.tree_map_only(cls, lambda x: x.make(), (args, kwargs or {}))
        return func(*args, **kwargs)

    @compat.not_compiled_alone
    def __getattr__(self, name: str) -> Any:
        is_next = getattr(Tensor, name) is self.next_step
        return self._take_next_step if is_next else getattr(self.make(), name)

    @compat.not_compiled_alone
    def _take_next_step(self, *args: Any, **kwargs: Any) -> Any:
        return self.__torch_function__(self.next_step, (), (self, *args), kwargs)


def frame_of(function: Callable[..., Any]) -> FrameType | None:
    """That of the function, if it has called into this package and its steps may be fused.

    Under a checkpoint they may not: its second pass could take the other way, and save otherwise.
    """
    if compat.is_watched() or compat.has_saved_tensor_hooks():
        return None
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_globals.get("__package__") == __package__:
        frame = frame.f_back
    return frame if frame and frame.f_code is function.__code__ else None
