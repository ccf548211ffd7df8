"""csrc/include/iterqa.h and iterqa_kernels/contract.py declare the same structures."""

import subprocess
from pathlib import Path
from typing import get_type_hints

from iterqa_kernels import contract

INCLUDE = Path(__file__).parents[2] / "csrc" / "include"
SCALARS = {int: "int64_t", bool: "int64_t", float: "double", contract.Layout: "IqLayout"}
BYTES = {"int64_t": 8, "double": 8, "IqTensor": 40, "IqLayout": 5 * 8 + 4 * 40}


def member(name):
    """C++ keeps the LSTM's weights as an array of two directions."""
    if name.startswith(("w_ih", "w_hh", "b_ih", "b_hh")):
        return f"weights[{int(name.endswith('_reverse'))}].{name[:4]}"
    return name


def claims(structure, fields, start="0"):
    offset = 0
    for name, kind in get_type_hints(fields).items():
        kind = SCALARS.get(kind, "IqTensor")
        yield f"offsetof({structure}, {member(name)}) == {start} + {offset}"
        yield f"std::is_same_v<decltype({structure}().{member(name)}), {kind}>"
        offset += BYTES[kind]
    yield f"sizeof({structure}) == {start} + {offset}"


def test_every_field_has_the_same_place_and_type():
    endings = ("Layout", "Spec", "Inputs", "Outputs", "Saved", "Logits")
    parts = {n: x for n, x in vars(contract).items() if isinstance(x, type) and n.endswith(endings)}
    only_in_triton = ("Embed", "Pair", "Interaction", "NewtonSchulz")
    parts = {name: x for name, x in parts.items() if not name.startswith(only_in_triton)}
    assert len(parts) > 15
    asserted = [claim for name, fields in parts.items() for claim in claims(f"Iq{name}", fields)]
    source = '#include <cstddef>\n#include <type_traits>\n#include "iterqa.h"\n'
    source += "".join(f"static_assert({claim});\n" for claim in asserted)
    command = ["c++", "-std=c++17", "-fsyntax-only", f"-I{INCLUDE}", "-xc++", "-"]
    compiled = subprocess.run(command, input=source, text=True, capture_output=True)
    assert compiled.returncode == 0, compiled.stderr
