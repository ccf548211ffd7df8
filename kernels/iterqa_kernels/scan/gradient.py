"""Derives the program that walks a sequence backwards and computes the gradients.

Forward saves one row for each token: the states, and the results of products and reductions.
Backward recomputes everything else, so nothing of a memory's size is ever saved. Its states are the
gradients of forward's states, and the running sums for the fixed inputs.
"""

import functools
import operator
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from .operations import OPERATIONS, Shapes
from .values import SOURCES, Program, Value, broadcast, domain, join, make, source, split, total


class Gradient(NamedTuple):
    """The program's inputs are forward's with the weights transposed, the saved rows, and dy."""

    program: Program
    of_tokens: dict[int, Value]  # by the number of the input: an output, or a view of an input
    of_fixed: dict[int, int]  # which state sums it
    of_weights: list[tuple[int, Value, Value]]  # rows a and g, as in of_tokens; the gradient is aᵀg


@functools.lru_cache(256)
def saved_values(program: Program) -> tuple[Value, ...]:
    """Where a product is only added to, the sum is saved, so its terms need not be read again."""
    values, users = program.values(), defaultdict(list)
    for value in values:
        for operand in value.operands:
            users[operand].append(value)

    def with_addends(x: Value) -> Value:
        while [(user.name, user.shape) for user in users[x]] == [("add", x.shape)]:
            x = users[x][0]
        return x

    products = [with_addends(x) for x in values if x.name == "linear"]
    reductions = [x for x in values if x.name in ("dot", "greatest")]
    return tuple(dict.fromkeys([*program.states, *products, *reductions]))


class _Gradients:
    """Gathers the gradient of each value from those of its uses, and of its views' uses."""

    def __init__(self) -> None:
        self._pieces: defaultdict[Value, dict[tuple[int, int], Value]] = defaultdict(dict)

    def add(self, value: Value, gradient: Value) -> None:
        base, offset = value.origin
        pieces, span = self._pieces[base], (offset, offset + value.size)
        pieces[span] = gradient + pieces[span].view(*gradient.shape) if span in pieces else gradient

    def of(self, value: Value) -> Value | None:
        """Pieces that do not overlap are joined, with zeros between them."""
        rows: list[list[Value]] = []
        for (start, _), piece in sorted(self._pieces[value].items(), key=lambda item: item[0]):
            row = next((row for row in rows if _size(row) <= start), None)
            if row is None:
                rows.append(row := [])
            row += [*_zeros(start - _size(row)), piece]
        terms = [join([*row, *_zeros(value.size - _size(row))]).view(*value.shape) for row in rows]
        return functools.reduce(operator.add, terms) if terms else None


def _size(parts: Sequence[Value]) -> int:
    return sum(x.size for x in parts)


def _zeros(size: int) -> list[Value]:
    return [broadcast(0, (1, size))] if size else []


def _recomputed(program: Program, saved_input: int) -> dict[Value, Value]:
    """Each of forward's values as backward computes it."""
    saved = saved_values(program)
    known = dict(zip(saved, split(source("token", saved_input, _size(saved)), saved)))
    for x in program.values():
        if x not in known:
            operands = [known[operand] for operand in x.operands]
            if x.name == "view":
                known[x] = operands[0].view(*x.shape, x.parameter)
            else:
                known[x] = make(x.name, operands, x.shape, x.parameter)
    return known


def _varying(program: Program, needed: Sequence[bool]) -> set[Value]:
    """The values through which a gradient reaches a state, or an input that needs one."""
    found = set(program.states)
    for x in program.values():
        if x.name in SOURCES:
            varies = x.name not in ("state", "constant") and needed[x.parameter]
        else:
            has_gradient = x.name == "view" or OPERATIONS[x.name].gradient is not None
            varies = has_gradient and not found.isdisjoint(x.operands)
        if varies:
            found.add(x)
    return found


@functools.lru_cache(256)
def differentiate(program: Program, needed: tuple[bool, ...]) -> Gradient:
    """`needed` says which inputs need a gradient. The first output has one, and every state."""
    known, varying = _recomputed(program, len(needed)), _varying(program, needed)
    gradients, y = _Gradients(), program.outputs[0]
    gradients.add(y, source("token", len(needed) + 1, y.size))
    for state, update in zip(program.states, program.updates):
        gradients.add(update, state)  # which in the backward program stands for its gradient

    of_tokens, sums, of_weights = {}, {}, []
    for x in reversed(program.values()):
        if x not in varying or x.name == "state" or (g := gradients.of(x)) is None:
            continue
        if x.name == "token":
            of_tokens[x.parameter] = g
        elif x.name == "fixed":
            sums[x.parameter] = g
        else:
            shapes, _, rule, _ = OPERATIONS[x.name]
            assert rule is not None
            for operand, d in zip(x.operands, rule(g, known[x], *[known[a] for a in x.operands])):
                if d is not None and operand in varying:
                    if shapes is not Shapes.OWN:
                        d = total(broadcast(d, domain([x, *x.operands])), operand.shape)
                    gradients.add(operand, d)
            if x.name == "linear" and x.operands[1] in varying:
                of_weights.append((x.operands[1].parameter, known[x.operands[0]], g))

    states = list(program.states)
    updates = [gradients.of(state) or broadcast(0, state.shape) for state in states]
    of_fixed = {number: len(states) + k for k, number in enumerate(sums)}
    for g in sums.values():
        states.append(source("state", len(states), g.size))
        term = g.origin[0] if g.origin[0].size == g.size else g  # in the shape that it was made in
        updates.append(states[-1].view(*term.shape) + term)
    kept = [*of_tokens.values(), *[x for _, *factors in of_weights for x in factors]]
    outputs = dict.fromkeys(x for x in kept if x.origin[0].name != "token")
    backward = Program(tuple(states), tuple(updates), tuple(outputs))
    return Gradient(backward, of_tokens, of_fixed, of_weights)
