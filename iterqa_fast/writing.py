"""The one function through which this package writes a file."""

import os
import secrets
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

DRAFTS = ".iterqa-*.partial"
"""The names of files that are being written. Only a killed process leaves one behind."""


@contextmanager
def replacing(path: Path, *, private: bool = False) -> Iterator[BinaryIO]:
    """Yields a stream whose content becomes the file `path`, whole or not at all.

    The file keeps the permissions of the one that it replaces, unless it is `private`: then only
    the user can read it. Nobody else can read it on the way there either.
    """
    draft = path.with_name(DRAFTS.replace("*", secrets.token_hex(8)))
    inherits = not private and path.exists()
    mode = 0o600 if private or inherits else 0o666
    try:
        with open(draft, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as stream:
            yield stream
            stream.flush()
            os.fsync(stream.fileno())
        if inherits:
            copy_permissions(path, draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def copy_permissions(source: Path, target: Path) -> None:
    """Gives `target` the mode of `source`, and its group and owner as far as the system allows."""
    status = source.stat()
    if hasattr(os, "chown"):  # Windows has none.
        with suppress(OSError):
            os.chown(target, -1, status.st_gid)
            os.chown(target, status.st_uid, -1)
    with suppress(OSError):  # Some file systems have no modes.
        target.chmod(stat.S_IMODE(status.st_mode))


def is_private(path: Path) -> bool:
    """Whether the mode of `path` keeps some users from reading it."""
    return path.is_file() and not path.stat().st_mode & stat.S_IROTH
