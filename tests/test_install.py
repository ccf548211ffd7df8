"""Builds an sdist, a wheel from it, and installs them into environments outside the checkout."""

import os
import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

OFFLINE = ("--no-index", "--no-deps", "--no-build-isolation", "--no-cache-dir")


def run(*command, cwd, **variables):
    environment = {k: v for k, v in os.environ.items() if k != "PYTHONPATH"} | variables
    done = subprocess.run(
        command,
        cwd=cwd,
        env=environment,
        text=True,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
    )
    assert done.returncode == 0, done.stdout
    return done.stdout


def installed(package, folder, **variables):
    """The `iterqa` command of a new environment, and what pip said while installing it.

    The environment borrows this one's packages, but not its editable install of the checkout.
    """
    venv.create(folder / "venv")
    python = folder / "venv" / "bin" / "python"
    packages = next(folder.glob("venv/lib/python*/site-packages"))
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    pip = (python, "-m", "pip", "install", "--verbose", "--ignore-installed", *OFFLINE)
    said = run(*pip, package, cwd=folder, **variables)
    where = "import iterqa_fast as a, iterqa_kernels as b; print(a.__file__, b.__file__)"
    assert run(python, "-c", where, cwd=folder).count(str(packages)) == 2
    return python.with_name("iterqa"), said


@pytest.fixture(scope="module")
def sdist(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sdist")
    build = f"import setuptools.build_meta as b; b.build_sdist({str(folder)!r})"
    run(sys.executable, "-c", build, cwd=Path(__file__).parents[1])
    return next(folder.glob("*.tar.gz"))


@pytest.fixture(scope="module")
def wheel(sdist, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    run(sys.executable, "-m", "pip", "wheel", *OFFLINE, sdist, cwd=folder)
    return next(folder.glob("iterqa_fast-*-py3-none-*.whl"))


@pytest.mark.usefixtures("real_pieces")
def test_the_wheel_answers_from_a_folder_without_training(wheel, tmp_path):
    iterqa, _ = installed(wheel, tmp_path)
    (tmp_path / "notes").mkdir()
    (tmp_path / "notes" / "kiln.txt").write_text("After the fire, Marta Quill rebuilt the kiln.")
    (tmp_path / "notes" / "mill.txt").write_text("Tobias Wren rebuilt the mill in 1903.")
    asked = ["--question", "Who rebuilt the kiln?", "--documents", "notes"]
    assert "Marta Quill  (score" in run(iterqa, "ask", *asked, cwd=tmp_path)


def test_the_wheel_has_its_libraries_and_learns_the_demo(wheel, tmp_path):
    names = zipfile.ZipFile(wheel).namelist()
    assert "iterqa_fast/builtin/squad/best.safetensors" in names
    assert "iterqa_kernels/libiterqa_cpu.so" in names
    assert ("iterqa_kernels/libiterqa_cuda.so" in names) == bool(shutil.which("nvcc"))

    iterqa, _ = installed(wheel, tmp_path)
    assert "lstm on cpu" in run(iterqa, "train", "--demo", "--device", "cpu", cwd=tmp_path)


def test_without_any_compiler_it_installs_trains_and_says_what_is_missing(sdist, tmp_path):
    iterqa, said = installed(sdist, tmp_path, CXX="no-such-c++", NVCC="no-such-nvcc")
    assert "the cpu kernels are left out" in said
    assert "the cuda kernels are left out" in said

    said = run(iterqa, "train", "--demo", "--device", "cpu", "--max-steps", "2", cwd=tmp_path)
    assert "install a C++ compiler" in " ".join(said.split())
    assert "lstm on stock" in said
