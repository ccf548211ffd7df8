"""Turns the part of a recorded step that cannot be hoisted into a program.

One sequence's part of a node becomes a value with the same elements in the same order. Its shape in
torch, with the first axis divided by the batch size, may have any rank; but no more than two axes
may be longer than one where an operator tells them apart.
"""

import functools
import math
import operator
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from iterqa_kernels.scan import values
from iterqa_kernels.scan.values import Program, Shape, Value

from . import rules, separation
from .graph import Node, Step, UnfusableError
from .hoisting import hoistable, needed_by

Shaped = tuple[Value, Sequence[int]]


class Lowered(NamedTuple):
    step: Step
    program: Program
    inputs: list[Node | Tensor]  # a node is yet to be computed for all tokens


def lower(step: Step, dtypes: Collection[torch.dtype], device: torch.device) -> Lowered:
    """The program computes in float32 whatever the step computes in one of `dtypes`."""
    lowering = _Lowering(step._replace(nodes=[*step.nodes]), dtypes, device)
    # Views and biases cost the program next to nothing, and torch passes over all the tokens.
    in_loop = {x for x in step.nodes if x not in lowering.hoistable or _is_view(x)}
    in_loop |= {x for x in step.nodes if x.name == "addmm" and x.dtype == torch.float32}
    for node in needed_by(step.updates, step.nodes, in_loop):
        lowering.values[node] = lowering.lowered(node)
    updates = [x.view(1, x.size) for x in map(lowering.value, step.updates)]
    program = Program(tuple(map(lowering.lowered, step.states)), tuple(updates), (updates[0],))
    return Lowered(lowering.step, program, lowering.inputs)


def _is_view(node: Node) -> bool:
    is_slice = node.name in separation.SLICES and node.arguments.get("step", 1) == 1
    return is_slice or node.name == "reshape"


class _TooManyAxesError(Exception):
    pass


def _aligned(*operands: Shaped) -> list[Value]:
    """Values that broadcast as tensors of these shapes do."""
    rank = max(len(shape) for _, shape in operands)
    shapes = [(1,) * (rank - len(shape)) + tuple(shape) for _, shape in operands]
    axes = [sizes for sizes in zip(*shapes) if max(sizes) > 1]
    if len(axes) > 2:
        raise _TooManyAxesError
    rows, columns = [(1,) * len(shapes)] * (2 - len(axes)) + axes
    return [x.view(*shape) for (x, _), *shape in zip(operands, rows, columns)]


def _along(x: Value, shape: Sequence[int], axes: Collection[int]) -> tuple[Value, Shape]:
    """x as a matrix in which those axes are one, and its shape once that is reduced."""
    long = [axis in axes for axis, size in enumerate(shape) if size > 1]
    size = math.prod(shape[axis] for axis in axes)
    rest = x.size // size
    if long == sorted(long):
        return x.view(rest, size), (rest, 1)
    if long == sorted(long, reverse=True):
        return x.view(size, rest), (1, rest)
    raise _TooManyAxesError


def _start_of_slice(node: Node, length: int) -> int:
    arguments = node.arguments
    if "split_sizes" in arguments:
        return sum(arguments["split_sizes"][: node.output])
    if "start" in arguments:
        return slice(arguments["start"], None).indices(length)[0]
    return arguments.get("index", node.output * arguments.get("split_size", 1)) % length


class _Lowering:
    def __init__(self, step: Step, dtypes: Collection[torch.dtype], device: torch.device) -> None:
        self.step, self._dtypes, self._device = step, dtypes, device
        self.hoistable = hoistable(step)
        self.values: dict[Node, Value] = {}
        self.inputs: list[Node | Tensor] = []
        self._fixed: dict[tuple[int, int], tuple[Tensor, Value]] = {}

    def value(self, x: Node | Tensor) -> Value:
        if isinstance(x, Tensor):
            return self._fixed_value(x, 1)
        if x.name == "context":
            return self._fixed_value(x.arguments["self"], self.step.batch)
        if x not in self.values:
            self.values[x] = values.source("token", self._input(x), x.size // self.step.batch)
        return self.values[x]

    def _input(self, x: Node | Tensor) -> int:
        self.inputs.append(x)
        return len(self.inputs) - 1

    def _fixed_value(self, x: Tensor, owners: int) -> Value:
        """What all sequences share has a row for each too, so autograd sums their gradients."""
        if (id(x), owners) not in self._fixed:
            rows = x.to(self._device, torch.float32).reshape(owners, -1).contiguous()
            number = self._input(rows.expand(self.step.batch, -1))
            self._fixed[id(x), owners] = x, values.source("fixed", number, rows.shape[1])
        return self._fixed[id(x), owners][1]

    def _shape(self, x: Node | Tensor) -> tuple[int, ...]:
        return x.shape if isinstance(x, Tensor) else (x.shape[0] // self.step.batch, *x.shape[1:])

    def _shaped(self, x: Node | Tensor) -> Shaped:
        return self.value(x), self._shape(x)

    def lowered(self, node: Node) -> Value:
        try:
            result = self._moved(node) or self._computed(node)
        except _TooManyAxesError:
            raise UnfusableError(f"calls {node.name} on over two axes of a sequence") from None
        if node.name == "blank":
            raise UnfusableError("draws a mask of the size N × D at each step")
        if result is None:
            raise UnfusableError(
                f"calls {node.name} in {node.dtype}, which no kernel does in a loop"
            )
        return result

    def _moved(self, node: Node) -> Value | None:
        """An operator that only moves elements, if it is one."""
        name, arguments = node.name, node.arguments
        if name == "state":
            return values.source("state", node.output, node.size // self.step.batch)
        if name == "reshape":
            return self.value(arguments["self"])
        if name in separation.SLICES:
            x, shape = self._shaped(arguments["self"])
            (axis,) = separation.axes(name, arguments, len(shape))
            start, size = _start_of_slice(node, shape[axis]), node.size // self.step.batch
            return _sliced(x, shape, axis, start, size, arguments.get("step", 1))
        if name in separation.JOINS:
            (axis,) = separation.axes(name, arguments, len(node.operands[0].shape))
            rows = math.prod(self._shape(node)[:axis])
            parts = [x.view(rows, x.size // rows) for x in map(self.value, node.operands)]
            joined = values.join([*map(values.transposed, parts)])
            return values.transposed(joined.view(joined.size // rows, rows))
        if name in separation.REPEATS:
            x, shape = self._shaped(arguments["self"])
            if all(old in (1, new) for old, new in zip(shape, self._shape(node))):
                return self._broadcast((x, shape), node)
        if name in ("transpose", "permute"):
            return values.transposed(*_aligned(self._shaped(arguments["self"])))
        return None

    def _broadcast(self, x: Shaped, node: Node) -> Value:
        like = values.source("token", 0, node.size // self.step.batch)
        spread, whole = _aligned(x, (like, self._shape(node)))
        return values.broadcast(spread, whole.shape)

    def _computed(self, node: Node) -> Value | None:
        name, arguments = node.name, list(node.arguments.values())
        if node.dtype == torch.bool:
            return self._pointwise(rules.LOGICAL[name], node) if name in rules.LOGICAL else None
        if node.dtype not in self._dtypes:
            return None
        if name in rules.POINTWISE:
            return self._pointwise(rules.POINTWISE[name], node)
        if name in rules.ALONG_AXES:
            return self._along_axes(node)
        if name == "native_layer_norm" and node.output == 0:
            return self._layer_norm(*arguments)
        if name == "glu":
            x, shape = self._shaped(arguments[0])
            (axis,) = separation.axes(name, node.arguments, len(shape))
            a, b = (_sliced(x, shape, axis, k * shape[axis] // 2, x.size // 2) for k in range(2))
            return a * rules.sigmoid(b)
        if name in ("mm", "mv"):
            rows, weight = arguments
            weight = weight[0] if weight.dim() > 2 else weight.reshape(len(weight), -1)
            return self._product(rows, weight)
        if name == "bmm":
            return self._batched_product(*arguments)
        if name in ("addmm", "baddbmm"):
            bias, a, b, beta, alpha = arguments
            product = self._product(a, b) if name == "addmm" else self._batched_product(a, b)
            product, bias = _aligned((product, self._shape(node)), self._shaped(bias))
            return product * alpha + bias * beta if beta else product * alpha
        return None

    def _pointwise(self, rule: Any, node: Node) -> Value:
        tensors = {k: x for k, x in node.arguments.items() if isinstance(x, Node | Tensor)}
        aligned = _aligned(*map(self._shaped, tensors.values()))
        result = rule(*(node.arguments | dict(zip(tensors, aligned))).values())
        return values.broadcast(result, values.domain(aligned))

    def _along_axes(self, node: Node) -> Value:
        x, shape = self._shaped(node.arguments["self"])
        x, reduced = _along(x, shape, separation.axes(node.name, node.arguments, len(shape)))
        others = [value for key, value in node.arguments.items() if key not in ("self", "dim")]
        if node.name in ("max", "min"):
            rows, columns = (size // kept for size, kept in zip(x.shape, reduced))
            positions = torch.arange(rows * columns, device=self._device)
            others = [self.value(positions).view(rows, columns)]
        result = rules.ALONG_AXES[node.name](x, reduced, *others)
        return result if isinstance(result, Value) else result[node.output]

    def _layer_norm(self, node: Node, normalized: Any, weight: Any, bias: Any, eps: float) -> Value:
        x, size = self.value(node), math.prod(normalized)
        rows = x.size // size
        x = rules.layer_norm(x.view(rows, size), (rows, 1), eps)
        x = x if weight is None else x * self.value(weight)
        return x if bias is None else x + self.value(bias)

    def _product(self, node: Node, weight: Tensor) -> Value:
        """Rows times a weight [K, M]. Joined rows go part by part, since some need no loop."""
        (depth, columns), rows = weight.shape, self._shape(node)[0]
        joined = node.operands[0] if node.name == "reshape" else node
        parts, rank = [node], len(joined.shape)
        is_joined = joined.name == "cat" and joined.shape[-1] == depth
        if is_joined and separation.axes("cat", joined.arguments, rank) == [rank - 1]:
            parts = joined.operands
        elif joined.name in separation.REPEATS and joined.shape[-1] == depth:
            parts = [joined]
        weights = weight.split([x.shape[-1] for x in parts]) if parts[1:] else [weight]
        terms = map(self._partial_product, parts, weights)
        return values.broadcast(functools.reduce(operator.add, terms), (rows, columns))

    def _partial_product(self, node: Node, weight: Tensor) -> Value:
        (depth, columns), batch = weight.shape, self.step.batch
        single = node.operands[0] if node.name in separation.REPEATS else node
        if (single.size, single.shape[-1]) == (batch * depth, depth):  # one row, many times over
            node = single
        rows = node.size // (batch * depth)
        if node.name == "context":
            product = node.arguments["self"].to(weight.dtype) @ weight
            return self._fixed_value(product, batch).view(rows, columns)
        if node in self.hoistable:
            matrix = node.reshaped((batch * rows, depth))
            arguments = {"x": matrix, "weight": weight}
            hoisted = Node("mm", (batch * rows, columns), weight.dtype, arguments, _times)
            self.step.nodes.extend([matrix, hoisted])
            return self.value(hoisted).view(rows, columns)
        x = self.value(node).view(rows, depth)
        if 1 in weight.shape:
            return values.total(x * self.value(weight), (rows, columns))
        if rows > 1:
            raise UnfusableError("calls mm on several rows of a sequence, which change each step")
        return values.linear(x, self._input(weight.float()), columns)

    def _batched_product(self, a: Node, b: Node) -> Value:
        """A transposed memory is taken as it lies."""
        (count, rows, depth), columns = self._shape(a), b.shape[2]
        x = y = None
        shapes: list[tuple[int, ...]]
        if rows == 1 and (y := self._untransposed(b)):
            shapes, axis = [(count, 1, depth), (count, columns, depth)], 2
        elif columns == 1 and (x := self._untransposed(a)):
            shapes, axis = [(count, depth, rows), (count, depth, 1)], 1
        else:
            shapes, axis = [(count, rows, depth, 1), (count, 1, depth, columns)], 2
        x, y = _aligned((x or self.value(a), shapes[0]), (y or self.value(b), shapes[1]))
        return values.total(*_along(x * y, [*map(max, *shapes)], [axis]))

    def _untransposed(self, node: Node) -> Value | None:
        if node.name != "context" or node.arguments["self"].stride(1) != 1:
            return None
        return self._fixed_value(node.arguments["self"].mT, self.step.batch)


def _times(x: Tensor, weight: Tensor) -> Tensor:
    return x.to(weight.dtype) @ weight


def _sliced(
    x: Value, shape: Sequence[int], axis: int, start: int, size: int, step: int = 1
) -> Value:
    """So many elements of x, from `start` on along an axis."""
    rows, inner = math.prod(shape[:axis]), math.prod(shape[axis + 1 :])
    columns = values.transposed(x.view(rows, x.size // rows))
    each = inner * rows  # the elements at one index
    if step > 1:  # the first of every `step` indices, with zeros to complete the last group
        groups = (size // each, step * each)
        padded = values.join([columns, values.broadcast(0, (1, step * each))])
        columns, start = _sliced(padded.view(*groups, start * each), groups, 1, 0, size), 0
    return values.transposed(columns.view(size // rows, rows, start * each))
