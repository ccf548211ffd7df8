"""Reads the kernels of a PTX module.

An operand is a `Register`, an `Address`, a list for {a, b} and for a|b, or an int. An int is a
literal's bits, a label's place in the code, or a variable's offset in its state space.
"""

import functools
import re
from typing import NamedTuple

from .errors import UnsupportedError
from .formats import WIDTHS

_NOISE = re.compile(r"//.*|^\s*\.(loc|file|pragma)\s.*", re.MULTILINE)
_ENTRY = re.compile(r"\.entry (?P<name>\w+)\((?P<parameters>.*?)\)(?P<bounds>.*?)\{", re.DOTALL)
_PARAMETER = re.compile(r"\.(?P<kind>[a-z]\d+) .*?(?P<name>\w+)(\[(?P<count>\d+)\])?\s*$")
_STATEMENT = re.compile(r"(?P<label>[\w$]+):\s|(?P<text>[@.\w][^;]*);")
_DECLARATION = re.compile(r"\.reg\s*\.(?P<kind>\w+)\s+(?P<names>.*)")
_INSTRUCTION = re.compile(r"(@(?P<negated>!?)(?P<guard>\S+)\s+)?(?P<opcode>\S+)(?P<operands>.*)")
_OPERAND = re.compile(r"\{.*?\}|\[.*?\]|[^\s,]+")


class Register(NamedTuple):
    name: str
    width: int


class Address(NamedTuple):
    base: Register | int
    offset: int


class Instruction(NamedTuple):
    """`@!%p ld.global.v2.f32 ...` has the name ld, the modifiers global and v2, and a type f32."""

    name: str
    modifiers: frozenset[str]
    types: tuple[str, ...]
    operands: list
    guard: Register | None
    negated: bool
    text: str


class Parameter(NamedTuple):
    name: str
    offset: int
    size: int


SPECIAL_REGISTERS = {
    name: Register(name, 32)
    for name in (f"%{kind}.{axis}" for kind in ("tid", "ntid", "ctaid", "nctaid") for axis in "xyz")
}
_SINK = Register("_", 64)  # takes a result that nothing reads


class Kernel:
    def __init__(self, entry, body, shared_arrays):
        self.name = entry["name"]
        self.parameters = _parameters(entry["parameters"])
        bounds = dict(re.findall(r"\.(maxntid|reqntid) (\d+)", entry["bounds"]))
        self.max_threads = int(bounds.get("reqntid") or bounds.get("maxntid") or 1024)
        self.min_threads = int(bounds.get("reqntid", 1))
        self._body, self._shared_arrays = body, shared_arrays

    @functools.cached_property
    def instructions(self):
        symbols = SPECIAL_REGISTERS | {"_": _SINK} | dict.fromkeys(self._shared_arrays, 0)
        symbols |= {parameter.name: parameter.offset for parameter in self.parameters}
        statements, place = [], 0
        for label, text in _STATEMENT.findall(self._body):
            if label:
                symbols[label] = place
            else:
                statements.append(" ".join(text.split()))
                place += not text.startswith(".")
        instructions = []
        for text in statements:
            if text.startswith("."):
                symbols |= _declared_registers(text)
            else:
                instructions.append(_instruction(text, symbols))
        return instructions


def kernels(module):
    """A module's kernels. Each reads its own instructions when it is first asked for them."""
    module = _NOISE.sub("", module)
    # All of these start at the block's dynamic shared memory. No kernel has any other.
    shared_arrays = set(re.findall(r"\.extern \.shared .* (\w+)\[\]", module))
    return [
        Kernel(entry, _up_to_closing_brace(module, entry.end()), shared_arrays)
        for entry in _ENTRY.finditer(module)
    ]


def _up_to_closing_brace(text, start):
    depth = 1
    for brace in re.compile("[{}]").finditer(text, start):
        depth += 1 if brace[0] == "{" else -1
        if depth == 0:
            return text[start : brace.start()]
    raise ValueError("a kernel's body is not closed")


def _parameters(declarations):
    """Each starts at a multiple of 8 bytes. A kernel knows them by name, so the gaps are unseen."""
    parameters, offset = [], 0
    for declaration in declarations.split(".param")[1:]:
        found = _PARAMETER.search(declaration.replace(",", ""))
        size = WIDTHS[found["kind"]] // 8 * int(found["count"] or 1)
        parameters.append(Parameter(found["name"], offset, size))
        offset += size + -size % 8
    return parameters


def _declared_registers(text):
    """`.reg .b32 %r<2>` declares %r0 and %r1, and `.reg .b16 low, high` those two."""
    if not (found := _DECLARATION.fullmatch(text)) or found["kind"] not in WIDTHS:
        raise UnsupportedError(f"unknown directive: {text}")
    names = found["names"].replace(",", " ").split()
    if numbered := re.fullmatch(r"(\S+)<(\d+)>", found["names"]):
        names = [f"{numbered[1]}{number}" for number in range(int(numbered[2]))]
    width = WIDTHS[found["kind"]]
    return {name: Register(name, width) for name in names}


@functools.cache
def _opcode(text):
    name, *suffixes = text.replace("shared::cta", "shared").split(".")
    types = tuple(suffix for suffix in suffixes if suffix in WIDTHS)
    return name, frozenset(suffixes) - set(types), types


def _instruction(text, symbols):
    found = _INSTRUCTION.fullmatch(text)
    operands = [_operand(operand, symbols) for operand in _OPERAND.findall(found["operands"])]
    guard = found["guard"] and symbols[found["guard"]]
    return Instruction(*_opcode(found["opcode"]), operands, guard, bool(found["negated"]), text)


def _operand(text, symbols):
    if text in symbols:
        return symbols[text]
    if text.startswith("["):
        base, _, offset = text.strip("[]").partition("+")
        return Address(_operand(base.strip(), symbols), int(offset or 0))
    if text.startswith("{") or "|" in text:
        return [_operand(part, symbols) for part in re.findall(r"[^\s{},|]+", text)]
    if re.fullmatch(r"0[fF][0-9a-fA-F]{8}", text):
        return int(text[2:], 16)
    if re.fullmatch(r"-?(0x[0-9a-fA-F]+|\d+)U?", text):
        return int(text.removesuffix("U"), 0)
    raise UnsupportedError(f"unknown operand: {text}")
