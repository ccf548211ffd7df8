"""The one place that decides what a command may write or remove.

A command replaces only a file of the kind that it writes. It never replaces a file that it reads,
a file of any run but the one that it is training, or anything in the installed package. Every check
can be made before work begins.
"""

import bz2
import gzip
import json
import lzma
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

from iterqa_fast.data.files import FilePath, locate
from iterqa_fast.errors import InputError
from iterqa_fast.runs.builtin import require_outside_package
from iterqa_fast.runs.layout import CONFIG, FILES, event_files, is_run_config
from iterqa_fast.writing import replacing

_COMPRESSORS: dict[str, Callable[[bytes], bytes]] = {
    ".gz": partial(gzip.compress, mtime=0),
    ".bz2": bz2.compress,
    ".xz": lzma.compress,
}


class Kind(NamedTuple):
    """What a command writes: a `name` such as "a file of predictions", and how to know one."""

    name: str
    includes: Callable[[Path], bool]


def check_output(path: FilePath, kind: Kind, inputs: Iterable[FilePath] = ()) -> Path:
    """Returns `path` with `~` expanded, or raises if writing it would destroy someone's work.

    Args:
        path: a file that a command is about to write or remove.
        kind: what a file that is already there must be, unless it is empty.
        inputs: what the command reads: files, members of zip archives, and run folders.
    """
    path = Path(os.path.expanduser(path))
    require_outside_package(path)
    if os.path.isdir(path):
        raise InputError(f"Cannot write {path}: it is a folder. Name a file in --out.")
    target = Path(os.path.realpath(path))
    runs = [target.parent, target.parent.parent]  # the second for RUN/tensorboard
    for source in inputs:
        file = locate(source)[0]
        if os.path.isdir(file):
            runs.append(file)
        elif _same_file(target, file):
            raise InputError(f"{path} is an input of this command. Choose another --out.")
    for run in filter(holds_run, runs):
        # The name is the run's even while the file is missing: it would be read as part of the run.
        reserved = target.name in FILES and _same_folder(target.parent, run)
        if reserved or any(_same_file(target, own) for own in _files_of(run)):
            raise InputError(f"{path} is a file of the run in {run}. Choose another --out.")
    with explaining(path):
        if path.is_file() and path.stat().st_size and not kind.includes(path):
            raise InputError(
                f"{path} exists and is not {kind.name}. Choose another --out, or remove that file."
            )
        if path.is_file() and not os.access(path, os.W_OK):
            raise InputError(f"{path} is read-only. Choose another --out, or remove that file.")
    return path


def write_output(
    path: FilePath, content: bytes, kind: Kind, inputs: Iterable[FilePath] = ()
) -> Path:
    """Writes what `check_output` allows, compressed if the suffix is .gz, .bz2 or .xz."""
    path = check_output(path, kind, inputs)
    content = _COMPRESSORS.get(path.suffix.lower(), bytes)(content)
    with explaining(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        # A link stays a link, and what it leads to is replaced.
        target = Path(os.path.realpath(path))
        with path.open("wb") if _is_stream(path) else replacing(target) as stream:
            stream.write(content)
    return path


def remove_output(path: FilePath, kind: Kind, inputs: Iterable[FilePath] = ()) -> None:
    """Removes a file that the same command wrote earlier, if `check_output` allows it."""
    path = check_output(path, kind, inputs)
    with explaining(path):
        path.unlink(missing_ok=True)


def check_new_run(folder: Path, inputs: Iterable[FilePath], *, overwrite: bool) -> None:
    """Raises unless a new run may start in `folder`, in place of any that is there."""
    if not holds_run(folder):
        if taken := [name for name in FILES if os.path.lexists(folder / name)]:
            raise InputError(
                f"{folder} is not a run folder, yet holds a file called {taken[-1]}, which a run "
                "would replace. Choose another --out, or move that file away."
            )
        return
    for source in inputs:
        file = locate(source)[0]
        if _same_folder(file, folder) or any(_same_file(file, own) for own in _files_of(folder)):
            raise InputError(
                f"{source} is an input of this command, and a new run in {folder} would delete it. "
                "Choose another --out."
            )
    if not overwrite:
        raise InputError(
            f"{folder} already holds a run. Pass --overwrite to replace it, or another --out; "
            "`iterqa train --resume` continues a run."
        )


def holds_run(folder: Path) -> bool:
    """Whether `folder` has a config.json that iterqa wrote."""
    with suppress(OSError, ValueError, RecursionError):
        return (folder / CONFIG).is_file() and is_run_config(
            json.loads((folder / CONFIG).read_bytes())
        )
    return False


@contextmanager
def explaining(path: Path) -> Iterator[None]:
    """Turns the system's refusal to write `path` into advice."""
    try:
        yield
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}. Choose another --out.") from error


def _files_of(run: Path) -> list[Path]:
    return [*event_files(run), *(run / name for name in FILES)]


def _is_stream(path: Path) -> bool:
    """Whether `path` is a pipe, a device, or /dev/stdout wherever that leads."""
    return path.exists() and (not path.is_file() or str(path.parent) in ("/dev", "/dev/fd"))


def _same_file(first: Path, second: Path) -> bool:
    """Whether both lead to one regular file. A terminal may well be both input and output."""
    return os.path.isfile(first) and os.path.isfile(second) and first.samefile(second)


def _same_folder(first: Path, second: Path) -> bool:
    return os.path.isdir(first) and os.path.isdir(second) and first.samefile(second)
