"""The interpreter catches each kind of fault, planted in a kernel of a few lines."""

import struct

import pytest
import torch

from . import interpreter, parser
from .errors import KernelError, RaceError, UnsupportedError

pytestmark = pytest.mark.ptx

# Each of a block's 64 threads takes the value of the same lane in the other warp.
SWAP = """
.extern .shared .align 16 .b8 staged[];
.visible .entry swap(.param .u64 source, .param .u64 target)
.maxntid 64, 1, 1
{
    .reg .pred %odd, %late;
    .reg .b32 %t, %block, %i, %parity, %own, %other, %value;
    .reg .b64 %from, %to;
    mov.u32 %t, %tid.x;
    mov.u32 %block, %ctaid.x;
    and.b32 %parity, %t, 1;
    setp.ne.u32 %odd, %parity, 0;
    setp.ge.u32 %late, %t, 32;
    mad.lo.u32 %i, %block, 64, %t;
    ld.param.u64 %from, [source];
    ld.param.u64 %to, [target];
    mad.wide.u32 %from, %i, 4, %from;
    mad.wide.u32 %to, %i, 4, %to;
    shl.b32 %own, %t, 2;
    xor.b32 %other, %own, 128;
    ld.global.f32 %value, [%from];
    st.shared.f32 [%own], %value;
    bar.sync 0;
    ld.shared.f32 %value, [%other];
    st.global.f32 [%to], %value;
    ret;
}
"""


def swap(old="", new=""):
    """Runs two blocks with one edit. The source leaves out its storage's last element."""
    assert old in SWAP
    (kernel,) = parser.kernels(SWAP.replace(old, new))
    tensors = [torch.arange(129.0)[:128], torch.zeros(128)]
    arguments = [struct.pack("Q", tensor.data_ptr()) for tensor in tensors]
    shape = (2, 1, 1), (64, 1, 1), 256
    interpreter.run(interpreter.Launch("swap", kernel, *shape, arguments, tensors))
    return tensors[1]


def test_the_sound_kernel_runs():
    assert torch.equal(swap(), torch.arange(128.0).view(2, 2, 32).flip(1).flatten())


@pytest.mark.parametrize(
    "line", ["st.shared.f32 [%own], %value;", "ld.global.f32 %value, [%from];"]
)
def test_what_was_never_written_is_nan(line):
    assert swap(line, "").isnan().all()


@pytest.mark.parametrize(
    ("old", "new", "race"),
    [
        ("bar.sync 0;", "", "a read of what another warp wrote"),
        ("bar.sync 0;", "bar.warp.sync -1;", "a read of what another warp wrote"),
        ("ret;", "st.shared.f32 [%own], %value;", "a write over what another warp read"),
        ("bar.sync 0;", "st.shared.f32 [%other], %t;", "a write over what another warp wrote"),
        ("ret;", "bar.sync 0; st.shared.b32 [0], %t;", "two threads write different values"),
        (
            "ret;",  # both warps read a word at once, and then the one that is noted last writes it
            "bar.sync 0; ld.shared.b32 %i, [0]; @%late st.shared.b32 [0], 1;",
            "a write over what another warp read",
        ),
        (
            "ret;",
            "ld.param.u64 %to, [target]; @%late ld.global.b32 %i, [%to];",
            "a read of what another warp wrote",
        ),
        (
            "ret;",
            "bar.sync 0; ld.param.u64 %to, [target]; ld.global.b32 %i, [%to];",
            "a read of what another block wrote",
        ),
    ],
)
def test_races(old, new, race):
    with pytest.raises(RaceError, match=race):
        swap(old, new)


def test_warps_may_write_the_same_value():
    swap("ret;", "bar.sync 0; st.shared.b32 [0], 1; st.shared.b32 [0], 1;")


@pytest.mark.parametrize(
    ("old", "new", "fault"),
    [
        ("[%to]", "[%to+4]", r"outside a tensor \[128\]"),
        ("[%to]", "[%to+-4]", r"outside a tensor \[128\]"),
        ("[%from]", "[%from+4]", r"outside a tensor \[128\]"),  # but inside its storage
        ("ld.param.u64 %to, [target]", "mov.u64 %to, 0", "outside every tensor"),
        ("[target]", "[target+8]", "outside the parameters"),
        ("[%other]", "[%other+4]", "outside 256 bytes of shared memory"),
        ("[%own]", "[%own+-4]", "outside 256 bytes of shared memory"),
        ("ld.global.f32 %value", "ld.global.v2.f32 {%value, %i}", "misaligned access of 8 bytes"),
        ("bar.sync 0;", "@%late bar.sync 0; @!%late bar.sync 0;", "part of a block"),
        ("bar.sync 0;", "@%late ret; bar.sync 0;", "part of a block"),
        ("ret;", "@%odd ret; shfl.sync.bfly.b32 %i, %t, 1, 31, -1;", "part of a warp"),
        ("ret;", "@%odd shfl.sync.bfly.b32 %i, %t, 1, 31, -1;", "part of a warp"),
        ("ret;", "@%late trap;", "a trap"),
        (".maxntid 64", ".maxntid 32", "not compiled for blocks of 64"),
        (".maxntid 64", ".reqntid 128", "not compiled for blocks of 64"),
    ],
)
def test_faults(old, new, fault):
    with pytest.raises(KernelError, match=fault):
        swap(old, new)


@pytest.mark.parametrize(
    "unreached",
    [
        "atom.global.add.f32 %value, [%to], %value;",
        "add.sat.s32 %i, %i, 1;",
        "add.f64 %to, %to, %to;",
        "mov.u32 %i, %clock;",
        ".local .b8 spilled[8];",
    ],
)
def test_what_is_unknown_is_an_error_even_where_no_thread_comes(unreached):
    with pytest.raises(UnsupportedError):
        swap("ret;", f"ret; {unreached}")
