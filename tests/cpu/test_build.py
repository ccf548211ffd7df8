"""What setup.py makes of an assembler that is older than its compiler."""

import platform
import runpy
import shlex
import subprocess
from pathlib import Path
from unittest import mock

import pytest

ROOT = Path(__file__).parents[2]

# It stands before the real one, and refuses what binutils 2.35 does not know.
OLD_ASSEMBLER = """#!/bin/sh
for source; do :; done
if grep -q '{vex} vpdpbusd' "$source"; then echo 'unsupported instruction' >&2; exit 1; fi
exec as "$@"
"""


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the instruction is x86's")
def test_an_assembler_without_avx_vnni_costs_that_path_alone(tmp_path):
    (tmp_path / "as").write_text(OLD_ASSEMBLER)
    (tmp_path / "as").chmod(0o755)
    compiler = shlex.join(["g++", f"-B{tmp_path}"])
    with mock.patch("setuptools.setup"), mock.patch("setuptools.find_packages"):
        setup = runpy.run_path(str(ROOT / "setup.py"))
    source, flags = setup["cpu_objects"](compiler)["int8_matrix.avx2.o"]
    assert "-DIQ_ASSEMBLES_BFLOAT16" in flags

    def compiles(*more):
        command = shlex.split(f"{compiler} {setup['COMMON_FLAGS']} {flags} -O1 -c")
        return subprocess.run([*command, *more, source, "-o", tmp_path / "out.o"]).returncode == 0

    assert compiles()
    assert not compiles("-DIQ_ASSEMBLES_AVX_VNNI")
