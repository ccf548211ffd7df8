"""Builds the two native libraries through ninja. They link neither torch nor Python.

A library whose compiler is missing is left out with a warning. ITERQA_BUILD=cpu (or cuda, or
none) builds only that one.
"""

import os
import platform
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
CUDA_FLAGS = (
    "-Xcompiler -fPIC,-fvisibility=hidden --threads 0 "
    "-gencode arch=compute_80,code=sm_80 -gencode arch=compute_90,code=[sm_90,compute_90]"
)

# Plainest first: of an inline function that several objects define, the linker keeps the first.
# Elsewhere the baseline is the only set; on 64-bit Arm that is NEON.
INSTRUCTION_SETS = {"baseline": ""}
if platform.machine() == "x86_64":
    INSTRUCTION_SETS["avx2"] = "-mavx2 -mfma"
    INSTRUCTION_SETS["avx512"] = "-mavx512f -mavx512dq -mavx512vl -mavx512bw -mfma"

Objects = dict[str, tuple[Path, str]]  # object file -> source, flags


def cpu_objects() -> Objects:
    """The entry points once, and every kernel once for each instruction set."""
    entry = SOURCES / "cpu" / "library.cpp"
    objects = {"library.o": (entry, CPU_FLAGS)}
    for isa, flags in INSTRUCTION_SETS.items():
        for source in sorted(set(SOURCES.glob("cpu/*.cpp")) - {entry}):
            objects[f"{source.stem}.{isa}.o"] = (source, f"{CPU_FLAGS} {flags} -DIQ_ISA={isa}")
    return objects


def cuda_objects() -> Objects:
    return {
        f"{source.stem}.o": (source, CUDA_FLAGS) for source in sorted(SOURCES.glob("cuda/*.cu"))
    }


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
        (folder / "build.ninja").write_text(ninja_file(compiler, objects(), link_flags))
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
    package_data={"iterqa_fast": ["py.typed"], "iterqa_kernels": ["py.typed"]},
    include_package_data=False,
    ext_modules=[
        Extension(f"iterqa_kernels.libiterqa_{name}", sources=[], optional=True)
        for name in LIBRARIES
        if os.environ.get("ITERQA_BUILD", name) == name
    ],
    cmdclass={"build_ext": BuildWithNinja, "bdist_wheel": WheelForAnyPython},
)
