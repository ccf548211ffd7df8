"""What setup.py makes of TORCH_CUDA_ARCH_LIST, and what becomes of other makers' GPUs."""

import runpy
import sys
from unittest import mock

import pytest
import torch
from setuptools.errors import CompileError

from iterqa_kernels import native
from iterqa_kernels.cuda.runtime import Runtime
from tests.cuda.binary import ROOT

AMPERE, TURING = "-gencode arch=compute_80,code=", "-gencode arch=compute_75,code="
DEFAULT = f"{TURING}[sm_75] {AMPERE}[compute_80,sm_80,sm_90]"


@pytest.fixture
def flags(monkeypatch):
    """The flags for a list, with a compiler that knows sm_70 to sm_90."""
    with mock.patch("setuptools.setup"), mock.patch("setuptools.find_packages"):
        architecture_flags = runpy.run_path(str(ROOT / "setup.py"))["architecture_flags"]

    def flags_for(listed):
        monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", listed)
        known = "sm_70 sm_75 sm_80 sm_86 sm_89 sm_90"
        return architecture_flags(f"{sys.executable} -S -c 'print(\"{known}\")'")

    return flags_for


@pytest.mark.parametrize(
    ("listed", "expected", "warning"),
    [
        ("", DEFAULT, ""),
        ("native", DEFAULT, ""),
        ("7.5", f"{TURING}[sm_75]", ""),
        ("Turing", f"{TURING}[compute_75,sm_75]", ""),
        (" 8.6; 9.0a  8.6;", f"{AMPERE}[sm_86,sm_90]", ""),
        ("Ampere;8.9", f"{AMPERE}[compute_80,sm_80,sm_86,sm_89]", ""),
        ("7.0;7.5 9.0+PTX", f"{TURING}[sm_75] {AMPERE}[compute_80,sm_90]", "7.0 is left out"),
        ("8.0 12.0", f"{AMPERE}[compute_80,sm_80]", "cannot build for 12.0"),
    ],
)
def test_lists_as_torch_takes_them(flags, caplog, listed, expected, warning):
    assert flags(listed) == expected
    assert warning in caplog.text
    assert len(caplog.records) == bool(warning)


@pytest.mark.parametrize(
    ("listed", "reason"),
    [("sm_80", "must look like .* got 'sm_80'"), ("Pascal", "no GPU from 7.5")],
)
def test_lists_that_cannot_be_built(flags, listed, reason):
    with pytest.raises(CompileError, match=reason):
        flags(listed)


@pytest.mark.parametrize(("hip", "reason"), [(None, "install nvcc"), ("7.0", "for NVIDIA GPUs")])
def test_only_an_nvidia_gpu_is_told_to_install_nvcc(monkeypatch, hip, reason):
    monkeypatch.setattr(torch.version, "hip", hip)
    monkeypatch.setattr(native, "load", lambda name: "install nvcc")
    assert Runtime().refusal("attention", torch.device("cuda", 0), 8).endswith(reason)
