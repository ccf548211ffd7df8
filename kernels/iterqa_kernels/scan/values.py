"""The values of a program. Each is a small float32 matrix that belongs to one sequence.

Most are rows [1, W]. A memory to attend to is [N, D], and an axis of one broadcasts. Values are
immutable, and equal ones are the same object, so a program is its own key in a cache and computes
nothing twice.
"""

import functools
import threading
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

Shape = tuple[int, int]

SOURCES = ("token", "fixed", "weight", "state", "constant")
"""Values without operands.

The parameter of the first three numbers an input, which is [R, W] with a row for each token, [B, W]
with one for each sequence, or a weight [K, M]. That of a state numbers it among the states.
"""


@dataclass(frozen=True, eq=False, repr=False)
class Value:
    name: str  # a source, or an operation of the table
    operands: tuple["Value", ...]
    shape: Shape
    parameter: Any  # a source's number, a constant's value or a view's offset

    @property
    def size(self) -> int:
        return self.shape[0] * self.shape[1]

    @property
    def origin(self) -> tuple["Value", int]:
        """The value that holds this one's elements, and where they start in it."""
        return (self.operands[0], self.parameter) if self.name == "view" else (self, 0)

    def view(self, rows: int, columns: int, offset: int = 0) -> "Value":
        """Consecutive elements, from an offset on, in another shape."""
        base, start = self.origin
        assert offset >= 0
        assert offset + rows * columns <= self.size
        if base.shape == (rows, columns):
            return base
        return make("view", [base], (rows, columns), start + offset)

    def __add__(self, other: "Operand") -> "Value":
        return apply("add", self, other)

    def __sub__(self, other: "Operand") -> "Value":
        return apply("sub", self, other)

    def __rsub__(self, other: float) -> "Value":
        return apply("sub", other, self)

    def __mul__(self, other: "Operand") -> "Value":
        return self if as_value(other) is ONE else apply("mul", self, other)

    def __truediv__(self, other: "Operand") -> "Value":
        return apply("div", self, other)

    def __rtruediv__(self, other: float) -> "Value":
        return apply("div", other, self)

    def __neg__(self) -> "Value":
        return self * -1

    __radd__, __rmul__ = __add__, __mul__


Operand = Value | float


class Program(NamedTuple):
    states: tuple[Value, ...]  # as a step finds them
    updates: tuple[Value, ...]  # as it leaves them
    outputs: tuple[Value, ...]  # what it writes for its token

    def values(self) -> tuple[Value, ...]:
        """All that a step computes, each after its operands."""
        return _ordered((*self.outputs, *self.updates))


_made: weakref.WeakValueDictionary[Any, Value] = weakref.WeakValueDictionary()
_making = threading.Lock()


def make(name: str, operands: Sequence[Value], shape: Shape, parameter: Any = 0) -> Value:
    key = (name, *operands, shape, repr(parameter))  # as text, NaN equals itself
    with _making:
        value = _made.get(key)
        if value is None:
            value = _made[key] = Value(name, tuple(operands), shape, parameter)
    return value


def source(name: str, number: int, size: int) -> Value:
    return make(name, [], (1, size), number)


def as_value(x: Operand) -> Value:
    return x if isinstance(x, Value) else make("constant", [], (1, 1), float(x))


ONE = as_value(1)


def domain(values: Sequence[Value]) -> Shape:
    """The shape to which they broadcast."""
    return max(x.shape[0] for x in values), max(x.shape[1] for x in values)


def apply(name: str, *operands: Operand) -> Value:
    """A pointwise operation. Columns are computed as rows, which fill a vector's lanes."""
    values = [as_value(x) for x in operands]
    rows, columns = domain(values)
    if rows > columns == 1:
        return apply(name, *[x.view(1, x.size) for x in values]).view(rows, 1)
    return make(name, values, (rows, columns))


def where(condition: Value, chosen: Operand, otherwise: Operand) -> Value:
    return apply("where", condition, chosen, otherwise)


def broadcast(x: Operand, shape: Shape) -> Value:
    x = as_value(x)
    if x.shape == shape:
        return x
    return make("copy", [x], shape if shape[1] > 1 else (1, shape[0])).view(*shape)


def total(x: Value, shape: Shape) -> Value:
    """The sum over each axis that is one in `shape`. A product is summed without being formed."""
    return _reduced("dot", x, x.operands if x.name == "mul" else [x, ONE], shape)


def greatest(x: Value, shape: Shape) -> Value:
    return _reduced("greatest", x, [x], shape)


def _reduced(name: str, x: Value, operands: Sequence[Value], shape: Shape) -> Value:
    """An operation reduces one axis, and never that of a column."""
    rows = x.shape[0]
    if shape == x.shape:
        return x
    if shape == (1, 1) and rows > 1:
        each_row = _reduced(name, x, operands, (rows, 1)).view(1, rows)
        return total(each_row, shape) if name == "dot" else greatest(each_row, shape)
    return make(name, operands, shape)


def linear(row: Value, weight: int, columns: int) -> Value:
    """The product of a row [1, K] with the input [K, columns] of that number."""
    matrix = make("weight", [], (row.size, columns), weight)
    return make("linear", [row.view(1, row.size), matrix], (1, columns))


def transposed(x: Value) -> Value:
    rows, columns = x.shape
    return x.view(columns, rows) if 1 in x.shape else make("transpose", [x], (columns, rows))


def join(parts: Sequence[Value]) -> Value:
    """One row of all their elements."""
    size = sum(x.size for x in parts)
    return parts[0].view(1, size) if len(parts) == 1 else make("join", parts, (1, size))


def split(x: Value, like: Sequence[Value]) -> list[Value]:
    """The inverse of `join(like)`."""
    parts, offset = [], 0
    for part in like:
        parts.append(x.view(*part.shape, offset))
        offset += part.size
    return parts


@functools.lru_cache(256)
def _ordered(roots: tuple[Value, ...]) -> tuple[Value, ...]:
    """The roots and all that they depend on, depth first."""
    done: dict[Value, None] = {}
    pending = [*roots][::-1]
    while pending:
        if missing := [x for x in pending[-1].operands if x not in done]:
            pending += reversed(missing)
        else:
            done[pending.pop()] = None
    return tuple(done)
