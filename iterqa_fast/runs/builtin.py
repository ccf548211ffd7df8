"""The trained run that comes with the package. docs/reader.md is its model card."""

import os
from pathlib import Path

from iterqa_fast.data.files import FilePath
from iterqa_fast.errors import InputError

SQUAD = "builtin:squad"

PACKAGE = Path(__file__).resolve().parents[1]
FOLDERS = {SQUAD: PACKAGE / "builtin" / "squad"}


def run_path(run: FilePath) -> Path:
    """The folder of a run, which a user gives by its path or by a built-in name."""
    return FOLDERS.get(os.fspath(run)) or Path(os.path.expanduser(run))


def lasting_name(run: FilePath) -> str:
    """What finds `run` from any working directory, and after the package has moved."""
    return name if (name := os.fspath(run)) in FOLDERS else os.path.abspath(run_path(run))


def require_outside_package(path: Path) -> None:
    """Raises if writing `path` would change the installed package."""
    if Path(os.path.realpath(path)).is_relative_to(PACKAGE):
        raise InputError(
            f"{path} is inside the installed package, which nothing may change. Choose another "
            f"--out. To fine-tune the built-in reader, pass --from {SQUAD}."
        )
