"""A recorded step."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch


class UnfusableError(Exception):
    """The loop has to run this cell. The message completes "the cell ..."."""


@dataclass(eq=False)
class Node:
    """A tensor in which each sequence owns an equal run of consecutive elements.

    Its name is that of an operator without an underscore at the end, or one of these:

        input, state   an argument of the step; `output` says which
        context        the tensor in its arguments, which is the same at every step
        blank          memory that is about to be overwritten
        reshape        the same elements in the same order, by whichever operator

    An argument that stays a tensor is the same at every step, and for all sequences.
    """

    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    arguments: dict[str, Any] = field(default_factory=dict)  # in the operator's order
    operator: Callable[..., Any] | None = None
    output: int = 0  # which of the operator's results

    def __post_init__(self) -> None:
        self.operands = nodes_among(self.arguments.values())
        self.size = math.prod(self.shape)

    def reshaped(self, shape: tuple[int, ...]) -> "Node":
        base = self.operands[0] if self.name == "reshape" else self
        return Node("reshape", shape, self.dtype, {"self": base})


class Step(NamedTuple):
    batch: int
    nodes: list[Node]  # each after its operands
    states: list[Node]
    updates: list[Node]


def nodes_among(arguments: Iterable[Any]) -> list[Node]:
    """Those in lists included."""
    return [x for a in arguments for x in (a if type(a) is list else [a]) if type(x) is Node]


def mapped(value: Any, kind: type, function: Callable[[Any], Any]) -> Any:
    """An argument with the function applied to it, or to its items, where they are of a type."""
    if type(value) is list:
        return [function(x) if isinstance(x, kind) else x for x in value]
    return function(value) if isinstance(value, kind) else value
