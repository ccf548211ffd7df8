import subprocess
from pathlib import Path

from bench.workloads import STANDARD

HERE = Path(__file__).parent
SOURCES = HERE.parents[1] / "csrc"


def test_the_standard_batch_keeps_up_to_16_threads_busy(tmp_path):
    program = tmp_path / "busy_share"
    flags = ["-std=c++17", "-DIQ_ISA=baseline", f"-I{SOURCES}/include", f"-I{SOURCES}/cpu"]
    subprocess.run(["c++", *flags, HERE / "busy_share.cpp", "-o", program], check=True)
    lengths = [str(length) for length in STANDARD.lengths()[0].tolist()]
    shares = {n: float(subprocess.check_output([program, str(n), *lengths])) for n in (2, 4, 8, 16)}
    assert all(0.85 < share <= 1 for share in shares.values()), shares
