"""What a thread computes from its own registers. Approximations such as ex2 are nearly exact."""

import operator

import numpy as np

from ..formats import WIDTHS
from .table import opcode


def _flushed(values):
    return np.where(np.abs(values) < np.finfo(np.float32).tiny, values * 0, values)


def _elementwise(name, function, modifiers=""):
    """An instruction whose operands and result all have its one type."""

    @opcode(name, modifiers)
    def execute(threads, instruction, target, *sources):
        (kind,) = instruction.types
        values = [threads.read(source, kind) for source in sources]
        if "ftz" in instruction.modifiers:
            threads.write(target, kind, _flushed(function(*map(_flushed, values))))
        else:
            threads.write(target, kind, function(*values))


def _fused_multiply_add(a, b, c):
    return a.astype(np.float64) * b + c  # the product of two float32 is exact in float64


def _divide(a, b):
    """Integers round towards zero."""
    return a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b


_elementwise("add", operator.add, "rn ftz")
_elementwise("sub", operator.sub, "rn ftz")
_elementwise("mul", operator.mul, "rn ftz lo")
_elementwise("mad", lambda a, b, c: a * b + c, "lo")
_elementwise("fma", _fused_multiply_add, "rn ftz")
_elementwise("div", _divide, "rn full")
_elementwise("rem", np.fmod)
_elementwise("neg", operator.neg)
_elementwise("abs", operator.abs, "ftz")
_elementwise("min", np.fmin)  # NaN loses
_elementwise("max", np.fmax)
_elementwise("rcp", np.reciprocal, "approx ftz")
_elementwise("sqrt", np.sqrt, "approx ftz")
_elementwise("ex2", np.exp2, "approx ftz")
_elementwise("sqrt", np.sqrt, "rn")
_elementwise("and", operator.and_)
_elementwise("or", operator.or_)
_elementwise("xor", operator.xor)
_elementwise("not", operator.invert)


@opcode("mul", "wide")
@opcode("mad", "wide")
def multiply_wide(threads, instruction, target, a, b, addend=0):
    (kind,) = instruction.types
    wide = f"{kind[0]}{2 * WIDTHS[kind]}"
    total = threads.read(addend, wide)
    product = threads.read(a, kind).astype(total.dtype) * threads.read(b, kind)
    threads.write(target, wide, total + product)


@opcode("mul", "hi")
def multiply_high(threads, instruction, target, a, b):
    (kind,) = instruction.types
    product = threads.read(a, kind).astype(object) * threads.read(b, kind).astype(object)
    threads.write(target, kind, product >> WIDTHS[kind])


@opcode("shl")
@opcode("shr")
def shift(threads, instruction, target, source, amount):
    """As in numpy, an amount past the width shifts all bits out."""
    (kind,) = instruction.types
    values = threads.read(source, kind)
    amounts = np.minimum(threads.read(amount, "u32"), WIDTHS[kind]).astype(values.dtype)
    threads.write(
        target, kind, values << amounts if instruction.name == "shl" else values >> amounts
    )


@opcode("bfe")
def extract_bit_field(threads, instruction, target, source, start, length):
    """The field goes to the top and back down, which extends its sign if the type has one."""
    (kind,) = instruction.types
    values, width = threads.read(source, kind), WIDTHS[kind]
    start, length = (threads.read(x, "u8").astype(values.dtype) for x in (start, length))
    length = np.minimum(length, width - start)
    threads.write(target, kind, values << (width - start - length) >> (width - length))


@opcode("bfi")
def insert_bit_field(threads, instruction, target, field, source, start, length):
    (kind,) = instruction.types
    field, values = threads.read(field, kind), threads.read(source, kind)
    start, length = (threads.read(x, "u8").astype(values.dtype) for x in (start, length))
    mask = ((1 << length) - 1) << start
    threads.write(target, kind, (values & ~mask) | ((field << start) & mask))


@opcode("prmt")
def permute_bytes(threads, _, target, low, high, selector):
    """Each of four nibbles picks one of eight bytes. Its top bit asks for that byte's sign."""
    choices = threads.read_vector([low, high], "b32").view(np.int8)
    nibbles = threads.read(selector, "b32")[:, None] >> np.arange(0, 16, 4)
    picked = np.take_along_axis(choices, nibbles & 7, axis=1)
    threads.write(target, "b32", np.where(nibbles & 8, picked >> 7, picked).view(np.uint32)[:, 0])


def _either_is_nan(a, b):
    return (a != a) | (b != b)


_ORDERED = {name: getattr(operator, name) for name in ("eq", "lt", "le", "gt", "ge")}
_ORDERED["ne"] = lambda a, b: (a < b) | (a > b)


def _comparison(name, function):
    @opcode("setp", name)
    def execute(threads, instruction, target, a, b):
        (kind,) = instruction.types
        threads.write(target, "pred", function(threads.read(a, kind), threads.read(b, kind)))


for _name, _holds in _ORDERED.items():
    _comparison(_name, _holds)
    _comparison(f"{_name}u", lambda a, b, holds=_holds: holds(a, b) | _either_is_nan(a, b))
_comparison("nan", _either_is_nan)
_comparison("num", lambda a, b: ~_either_is_nan(a, b))


@opcode("selp")
def select(threads, instruction, target, a, b, condition):
    (kind,) = instruction.types
    chosen = np.where(threads.read(condition, "pred"), threads.read(a, kind), threads.read(b, kind))
    threads.write(target, kind, chosen)


@opcode("cvt", "rn")
def convert(threads, instruction, target, *sources):
    """A pair such as f16x2 has two sources, its upper half first."""
    to, kind = instruction.types
    threads.write(target, to, threads.read_vector(list(sources[::-1]), kind).ravel())
