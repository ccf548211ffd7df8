"""Builds the two native libraries through ninja. They link neither torch nor Python.

A library whose compiler is missing is left out with a warning. ITERQA_BUILD=cpu (or cuda, or
none) builds only that one, and TORCH_CUDA_ARCH_LIST chooses the GPUs.
"""

import logging
import os
import platform
import re
import shlex
import shutil
import subprocess
from pathlib import Path

from setuptools import Extension, find_packages, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError

SOURCES = Path("csrc").resolve()
COMMON_FLAGS = f"-std=c++17 -O3 -I{shlex.quote(str(SOURCES / 'include'))}"
CPU_FLAGS = "-fPIC -fvisibility=hidden -fopenmp -ffp-contract=fast -fno-math-errno -Wall"
CUDA_FLAGS = "-Xcompiler -fPIC,-fvisibility=hidden --threads 0"

DEFAULT_ARCHITECTURES = "7.5 8.0 9.0+PTX"
NAMED_ARCHITECTURES = {  # as in torch.utils.cpp_extension, which a build cannot import
    "Kepler+Tesla": "3.7",
    "Kepler": "3.5+PTX",
    "Maxwell+Tegra": "5.3",
    "Maxwell": "5.0 5.2+PTX",
    "Pascal": "6.0 6.1+PTX",
    "Volta+Tegra": "7.2",
    "Volta": "7.0+PTX",
    "Turing": "7.5+PTX",
    "Ampere+Tegra": "8.7",
    "Ampere": "8.0 8.6+PTX",
    "Ada": "8.9+PTX",
    "Hopper": "9.0+PTX",
    "Blackwell+Tegra": "11.0",
    "Blackwell": "10.0 10.3 12.0 12.1+PTX",
}
OLDEST, AMPERE = 75, 80

# Plainest first: of an inline function that several objects define, the linker keeps the first.
# Elsewhere the baseline is the only set; on 64-bit Arm that is NEON.
INSTRUCTION_SETS = {"baseline": ""}
if platform.machine() == "x86_64":
    INSTRUCTION_SETS["avx2"] = "-mavx2 -mfma"
    INSTRUCTION_SETS["avx512"] = "-mavx512f -mavx512dq -mavx512vl -mavx512bw -mfma"

# An assembler may be older than its compiler, as on RHEL 9. A path that it lacks is left out.
OPTIONAL_INSTRUCTIONS = {
    "AVX_VNNI": "{vex} vpdpbusd %ymm0, %ymm1, %ymm2",
    "BFLOAT16": "vdpbf16ps %zmm0, %zmm1, %zmm2",
    "AMX": "tdpbusd %tmm0, %tmm1, %tmm2",
}

Objects = dict[str, tuple[Path, str]]  # object file -> source, flags


def assembles(compiler: str, instruction: str) -> bool:
    command = [*shlex.split(compiler), "-x", "c++", "-c", "-", "-o", os.devnull]
    source = f'asm("{instruction}");'
    done = subprocess.run(command, input=source, capture_output=True, text=True, check=False)
    return done.returncode == 0


def cpu_objects(compiler: str) -> Objects:
    """The entry points once, and every kernel once for each instruction set."""
    entry = SOURCES / "cpu" / "library.cpp"
    known = [name for name, line in OPTIONAL_INSTRUCTIONS.items() if assembles(compiler, line)]
    common = " ".join([CPU_FLAGS, *(f"-DIQ_ASSEMBLES_{name}" for name in known)])
    objects = {"library.o": (entry, common)}
    for isa, flags in INSTRUCTION_SETS.items():
        for source in sorted(set(SOURCES.glob("cpu/*.cpp")) - {entry}):
            objects[f"{source.stem}.{isa}.o"] = (source, f"{common} {flags} -DIQ_ISA={isa}")
    return objects


def requested_architectures() -> list[tuple[int, bool]]:
    """TORCH_CUDA_ARCH_LIST as pairs such as (86, whether to add PTX). "native" is the default."""
    listed = os.environ.get("TORCH_CUDA_ARCH_LIST", "")
    words = listed.replace(";", " ").split()
    if words in ([], ["native"]):
        words = DEFAULT_ARCHITECTURES.split()
    requested = []
    for word in " ".join(NAMED_ARCHITECTURES.get(word, word) for word in words).split():
        # No kernel needs what "9.0a" adds to "9.0".
        if not (parts := re.fullmatch(r"(\d+)\.(\d)[af]?(\+PTX)?", word)):
            raise CompileError(
                f"TORCH_CUDA_ARCH_LIST must look like '7.5;8.6+PTX' or 'Turing Ada'; got {word!r} "
                f"in {listed!r}, so the cuda kernels are left out"
            )
        requested.append((int(parts[1] + parts[2]), bool(parts[3])))
    return requested


def architecture_flags(compiler: str) -> str:
    """nvcc's flags for those of the requested GPUs that can be built, with a warning for the rest.

    The source differs only before and from Ampere, so nvcc's slow front end runs at most twice,
    however many GPUs there are. The PTX is that of the two, which any newer GPU can run.
    """
    command = [*shlex.split(compiler), "--list-gpu-code"]
    known = subprocess.run(command, capture_output=True, text=True, check=False).stdout.split()
    codes: dict[int, set[str]] = {}
    for number, with_ptx in requested_architectures():
        name, virtual = f"{number // 10}.{number % 10}", AMPERE if number >= AMPERE else OLDEST
        if number < OLDEST:
            logging.warning(f"the cuda kernels need compute capability 7.5; {name} is left out")
        elif f"sm_{number}" not in known:
            logging.warning(f"{compiler} cannot build for {name}, so that GPU gets only PTX")
            codes.setdefault(virtual, set()).add(f"compute_{virtual}")
        else:
            codes.setdefault(virtual, set()).add(f"sm_{number}")
            codes[virtual] |= {f"compute_{virtual}"} if with_ptx else set()
    if not codes:
        raise CompileError(
            "TORCH_CUDA_ARCH_LIST names no GPU from 7.5 on, so the cuda kernels are left out"
        )
    return " ".join(
        f"-gencode arch=compute_{virtual},code=[{','.join(sorted(codes[virtual]))}]"
        for virtual in sorted(codes)
    )


def cuda_objects(compiler: str) -> Objects:
    flags = f"{CUDA_FLAGS} {architecture_flags(compiler)}"
    return {f"{source.stem}.o": (source, flags) for source in sorted(SOURCES.glob("cuda/*.cu"))}


LIBRARIES = {  # name -> compiler, objects, linker flags
    "cpu": (os.environ.get("CXX", "c++"), cpu_objects, "-fopenmp"),
    "cuda": (os.environ.get("NVCC", "nvcc"), cuda_objects, "-cudart static"),
}


def ninja_file(compiler: str, objects: Objects, link_flags: str) -> str:
    lines = [
        "rule compile",
        f"  command = {compiler} {COMMON_FLAGS} $flags -MD -MF $out.d -c $in -o $out",
        "  description = compiling $out",
        "  depfile = $out.d",
        "  deps = gcc",
        "rule link",
        f"  command = {compiler} -shared $in {link_flags} -o $out",
        "  description = linking",
        f"build library.so: link {' '.join(objects)}",
    ]
    for name, (source, flags) in objects.items():
        escaped = str(source).replace("$", "$$").replace(" ", "$ ").replace(":", "$:")
        lines += [f"build {name}: compile {escaped}", f"  flags = {flags}"]
    return "\n".join(lines) + "\n"


class BuildWithNinja(build_ext):
    def get_ext_filename(self, fullname: str) -> str:
        return os.path.join(*fullname.split(".")) + ".so"

    def build_extension(self, ext: Extension) -> None:
        name = ext.name.rpartition("_")[2]
        compiler, objects, link_flags = LIBRARIES[name]
        if not shutil.which(shlex.split(compiler)[0]):
            raise CompileError(f"{compiler} was not found, so the {name} kernels are left out")
        folder = Path(self.build_temp, name)
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "build.ninja").write_text(ninja_file(compiler, objects(compiler), link_flags))
        if subprocess.run(["ninja", "-C", folder], check=False).returncode:
            raise CompileError(f"{compiler} failed, so the {name} kernels are left out")
        target = Path(self.get_ext_fullpath(ext.name))
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(folder / "library.so", target)


class WheelForAnyPython(bdist_wheel):
    def get_tag(self) -> tuple[str, str, str]:
        return "py3", "none", super().get_tag()[2]


setup(
    packages=[*find_packages(include=["iterqa_fast*"]), *find_packages("kernels")],
    package_dir={"iterqa_kernels": "kernels/iterqa_kernels"},
    package_data={"iterqa_fast": ["py.typed", "builtin/*/*"], "iterqa_kernels": ["py.typed"]},
    include_package_data=False,
    ext_modules=[
        Extension(f"iterqa_kernels.libiterqa_{name}", sources=[], optional=True)
        for name in LIBRARIES
        if os.environ.get("ITERQA_BUILD", name) == name
    ],
    cmdclass={"build_ext": BuildWithNinja, "bdist_wheel": WheelForAnyPython},
)
