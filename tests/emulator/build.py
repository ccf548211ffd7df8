"""Compiles csrc/cuda with the host compiler, against the stand-in headers of this folder."""

import fcntl
import hashlib
import os
import platform
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

HERE = Path(__file__).parent
ROOT = HERE.parents[1]
CACHE = ROOT / "build" / "emulator"
COMPILER = "g++"
INCLUDES = [f"-I{path}" for path in (HERE / "include", ROOT / "csrc/include", ROOT / "csrc/cuda")]

_COMMON = [
    *("-std=c++17", "-O1", "-fPIC", "-fvisibility=hidden", "-fno-strict-aliasing"),
    *("-fcf-protection=none", "-Wall", "-Wno-unknown-pragmas", "-Wno-sign-compare"),
    *INCLUDES,
    *(["-mfma", "-mf16c"] if platform.machine() == "x86_64" else []),
]
_KERNELS = ["-x", "c++", "-fsanitize=alignment", "-fno-sanitize-recover=alignment"]


def _run(*arguments):
    result = subprocess.run([COMPILER, *map(str, arguments)], capture_output=True, text=True)
    if result.returncode:
        raise RuntimeError(f"the emulator's build failed:\n{result.stderr}")
    return result.stdout


def _object(source, flags):
    """The object file, named after a hash of its flags and of everything that it includes."""
    text = _run(*flags, "-E", source)
    digest = hashlib.sha256("\n".join([*flags, text]).encode()).hexdigest()[:16]
    target = CACHE / f"{source.stem}-{digest}.o"
    if not target.exists():
        _run(*flags, "-c", source, "-o", target.with_suffix(".partial"))
        target.with_suffix(".partial").rename(target)
    return target


def library():
    """The path of the emulated library, which is built if its sources have changed."""
    flags = [*_COMMON, *_KERNELS]
    sources = [*sorted(ROOT.glob("csrc/cuda/*.cu")), HERE / "faults.cu"]
    jobs = [(source, flags) for source in sources] + [(HERE / "scheduler.cpp", [*_COMMON, "-O2"])]
    CACHE.mkdir(parents=True, exist_ok=True)
    with open(CACHE / "lock", "w") as lock, ThreadPoolExecutor(os.cpu_count()) as pool:
        fcntl.flock(lock, fcntl.LOCK_EX)
        objects = list(pool.map(lambda job: _object(*job), jobs))
        digest = hashlib.sha256(" ".join(path.name for path in objects).encode()).hexdigest()[:16]
        target = CACHE / f"library-{digest}.so"
        if not target.exists():
            _run("-shared", *objects, "-o", target.with_suffix(".partial"))
            target.with_suffix(".partial").rename(target)
    return target
