"""Python and C++ declare the same arguments for every entry point of the CUDA library.

tests/cpu/test_abi.py covers the calls themselves; this covers what the CUDA back end adds to them.
"""

import re
import subprocess
from typing import get_type_hints

import pytest

from iterqa_kernels import native
from iterqa_kernels.cuda import match_lstm, recurrence
from tests.cuda.cases import OPS, case, step
from tests.emulator import build
from tests.ops import test_recurrence

pytestmark = pytest.mark.emulated

SCRATCH = (recurrence.RecurrenceScratch, match_lstm.MatchSide, match_lstm.MatchScratch)


def compiler_errors(claims):
    source = '#include "match_lstm.cuh"\n#include "wide.cuh"\nusing namespace iq;\n'
    source += "".join(f"static_assert({claim});\n" for claim in claims)
    command = [build.COMPILER, "-std=c++17", "-fsyntax-only", *build.INCLUDES, "-xc++", "-"]
    return subprocess.run(command, input=source, text=True, capture_output=True).stderr


def test_every_field_of_the_scratch_has_the_same_place_and_type():
    claims = []
    for structure in SCRATCH:
        name, offset = structure.__name__, "0"
        for field, annotation in get_type_hints(structure).items():
            kind = annotation.__name__ if annotation in SCRATCH else "IqTensor"
            claims.append(f"offsetof({name}, {field}) == {offset}")
            claims.append(f"std::is_same_v<decltype({name}::{field}), {kind}>")
            offset += f" + sizeof({kind})"
        claims.append(f"sizeof({name}) == {offset}")
    assert compiler_errors(claims) == ""


def test_every_entry_point_gets_the_struct_that_it_declares(gpu, monkeypatch):
    sources = "".join(path.read_text() for path in build.ROOT.glob("csrc/cuda/*.cu"))
    declared = dict(re.findall(r"IQ_EXPORT Failure iq_(\w+)\(const (\w+)\*", sources))
    sizes, call = {}, native.Library.call

    def measured(library, entry, packed):
        sizes[entry] = len(packed)
        call(library, entry, packed)

    monkeypatch.setattr(native.Library, "call", measured)
    # This comes first, since its spread gets more than it declares: the workspace follows.
    step("cuda", "lstm", test_recurrence.run, test_recurrence.problem([1], 1, hidden=153))
    for op in OPS:
        function, inputs = case(op, (3, 2))
        step("cuda", op, function, inputs)
    assert sizes.keys() == declared.keys()
    claims = [f"sizeof({declared[entry]}) == {size}" for entry, size in sizes.items()]
    for arguments in ("RecurrenceArguments", "MatchArguments"):
        claims.append(f"offsetof({arguments}, scratch) == sizeof({arguments}::call)")
    assert compiler_errors(claims) == ""
