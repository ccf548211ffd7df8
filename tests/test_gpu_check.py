"""The GPU machine's script, on stages that need no GPU."""

import ast
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from scripts import gpu_check
from scripts.gpu_check import Phase, Stage
from tests.targets import HAS_GPU


def python(name, code, read=None):
    return Stage(name, [sys.executable, "-c", code, "{report}"], read)


def writes(text):
    return f"import sys; open(sys.argv[1], 'w').write({text!r})"


def test_it_carries_on_past_every_kind_of_failure(tmp_path):
    plan = [
        Phase(0.01, [python("hangs", "import time; time.sleep(600)")]),
        Phase(0.5, [python("fails", "exit('no luck')"), Stage("absent", [str(tmp_path / "x")])]),
        Phase(0.7, [python("silent", "", gpu_check.read_benchmarks)]),
        Phase(1.0, [python("passes", "print('fine')")]),
    ]
    assert not gpu_check.run_phases(plan, tmp_path / "out.json", 100)
    results = json.loads((tmp_path / "out.json").read_text())
    assert not results["ok"]
    assert {name: stage["problems"] for name, stage in results["stages"].items()} == {
        "hangs": ["stopped after 1 s"],
        "fails": ["exit status 1"],
        "absent": [f"{tmp_path / 'x'} did not start: No such file or directory"],
        "silent": ["it left no readable report"],
        "passes": [],
    }
    assert results["stages"]["fails"]["output"] == "no luck\n"
    assert gpu_check.run_phases(gpu_check.narrowed(plan, ["passes"]), tmp_path / "out.json", 100)


def test_a_skip_is_a_failure_unless_it_wants_a_second_gpu(tmp_path):
    (tmp_path / "test_sample.py").write_text(
        "import pytest\n"
        "def test_right(): pass\n"
        "def test_wrong(): assert 1 == 2\n"
        "def test_missing(): pytest.skip('needs a GPU')\n"
        "def test_second(): pytest.skip('needs two GPUs')\n"
    )
    command = gpu_check._pytest(str(tmp_path), "-c", os.devnull, "--junitxml={report}")
    stage = Stage("tests", command, gpu_check.read_tests, {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"})
    found = gpu_check.run_stage(stage, 100)
    assert found["problems"] == ["exit status 1", "1 failed", "1 skipped"]
    assert found["passed"] == 1
    assert "assert 1 == 2" in next(iter(found["failures"].values()))


LIST_TESTS = """
import json, sys, pytest

class Lister:
    def pytest_collection_finish(self, session):
        kinds = ("skip", "skipif", "xfail")  # a report shows an expected failure as a skip
        marks = [m for test in session.items for m in test.iter_markers() if m.name in kinds]
        files = {}
        for test in session.items:
            files.setdefault(str(test.path), []).append(test.originalname)
        fixtures = sorted({name for test in session.items for name in test.fixturenames})
        reasons = [m.kwargs.get("reason") for m in marks]
        with open(sys.argv[1], "w") as report:
            json.dump({"files": files, "fixtures": fixtures, "reasons": reasons}, report)

sys.exit(pytest.main(["--collect-only", "-qq", "-m", sys.argv[2]], [Lister()]))
"""


def is_test_or_fixture(part):
    marks = map(ast.unparse, getattr(part, "decorator_list", ()))
    is_fixture = any(mark.startswith("pytest.fixture") for mark in marks)
    return is_fixture or getattr(part, "name", "").startswith("test")


def skips_within(file, used):
    """The reason of each call that skips, in the tests and fixtures used or in any helper."""
    parts = ast.parse(Path(file).read_text(encoding="utf-8")).body
    others = [part for part in parts if is_test_or_fixture(part) and part.name not in used]
    nodes = [node for part in parts if part not in others for node in ast.walk(part)]
    names = ("pytest.skip", "pytest.xfail")
    calls = [x for x in nodes if isinstance(x, ast.Call) and ast.unparse(x.func) in names]
    return {ast.unparse(call.args[0]).strip("'") for call in calls}


@pytest.mark.slow
def test_only_the_hardware_can_make_a_selected_test_skip():
    command = [sys.executable, "-c", LIST_TESTS, "{report}", gpu_check.GPU_TESTS]
    found = gpu_check.run_stage(Stage("list", command, lambda x: json.loads(x.read_text())), 600)
    assert found["ok"], found["output"]
    shared = [gpu_check.ROOT / "tests" / name for name in ("conftest.py", "targets.py")]
    reasons = set(found["reasons"])
    for file, tests in (dict.fromkeys(shared, ()) | found["files"]).items():
        reasons |= skips_within(file, {*tests, *found["fixtures"]})
    lacking_a_back_end = {"needs a GPU", "Triton needs compute capability 8.0"}
    assert reasons == {*gpu_check.ALLOWED_SKIPS, *lacking_a_back_end}


@pytest.mark.parametrize(
    ("read", "report", "problem"),
    [
        (gpu_check.read_tests, "<testsuite/>", "no test passed"),
        (gpu_check.read_benchmarks, '{"benchmarks": []}', "nothing was timed"),
    ],
)
def test_an_empty_report_is_a_failure(read, report, problem):
    assert gpu_check.run_stage(python("empty", writes(report), read), 100)["problems"] == [problem]


def test_the_headline_comes_first_and_names_benchmarks_that_exist():
    stages = [stage for phase in gpu_check.phases() for stage in phase.stages]
    assert [stage.name for stage in stages[:2]] == ["build", "headline"]
    options = [part for part in stages[1].command if "{report}" not in part]
    listed = gpu_check.run_stage(Stage("list", [*options, "--collect-only"]), 100)["output"]
    chosen = [line for line in listed.splitlines() if "::" in line]
    tests = {line.split("::")[1].split("[")[0] for line in chosen}
    assert tests == {"test_training", "test_coattention", "test_step"}
    assert all("b32-tsquad" in line and "x50-float32" in line for line in chosen)


def test_the_headline_is_printed_in_milliseconds(capsys):
    rows = [
        {"group": "bi-LSTM", "extra_info": {"contender": name}, "stats": {"median": seconds}}
        for name, seconds in [("cuda", 0.00025), ("packed", 0.004)]
    ]
    stage = python("headline", writes(json.dumps({"benchmarks": rows})), gpu_check.read_headline)
    found = gpu_check.run_stage(stage, 100)
    assert found["milliseconds"] == {"bi-LSTM": {"cuda": 0.25, "packed": 4.0}}
    assert "bi-LSTM: cuda 0.25 ms; packed 4.0 ms" in capsys.readouterr().out


@pytest.mark.skipif(HAS_GPU, reason="needs a machine without a GPU")
def test_a_missing_back_end_is_a_failure(tmp_path):
    command = [sys.executable, gpu_check.__file__, "backends", "--out", tmp_path / "out.json"]
    assert subprocess.run(command, capture_output=True).returncode == 1
    output = json.loads((tmp_path / "out.json").read_text())["stages"]["backends"]["output"]
    assert "lstm on cuda is missing" in output
    assert "gru on triton is missing" in output
    assert "span_loss on triton is missing" in output
    assert "on cpu is missing" not in output
