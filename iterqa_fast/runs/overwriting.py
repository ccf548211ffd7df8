"""`--overwrite`: a new run grows in a hidden folder, and moves in once it has weights."""

import shutil
from pathlib import Path

from iterqa_fast.runs.layout import BEST, CONFIG, FILES, HOLDOUT, LATEST, event_files
from iterqa_fast.writing import DRAFTS, copy_permissions, is_private

_DRAFT = ".iterqa-new-run"


class NewRun:
    """The run that is to replace the one in `run`. Its files go into `path` meanwhile."""

    def __init__(self, run: Path) -> None:
        self.path = run / _DRAFT
        self.path.mkdir(mode=0o700)
        self._run = run
        # TensorBoard reopens its file by name, so the new run's cannot start elsewhere and move.
        self._old_events = event_files(run)

    def move_in(self) -> None:
        for path in self._old_events:
            path.unlink(missing_ok=True)
        _move_in(self._run)

    def abandon(self) -> None:
        """Leaves the old run as it was."""
        if not _has_weights(self.path):
            for path in event_files(self._run) - self._old_events:
                path.unlink()
        tidy_up(self._run)


def tidy_up(run: Path) -> None:
    """Completes or removes what a writer that was cut short left in `run`. It needs the lock."""
    if _has_weights(run / _DRAFT):
        _move_in(run)
    shutil.rmtree(run / _DRAFT, ignore_errors=True)
    for path in run.glob(DRAFTS):
        path.unlink()


def _has_weights(folder: Path) -> bool:
    return (folder / LATEST).exists() or (folder / BEST).exists()


def _move_in(run: Path) -> None:
    """Takes no space on the disk, and may be repeated from wherever it was interrupted."""
    draft = run / _DRAFT
    if (draft / CONFIG).exists():  # The config moves first, so until then every file is old.
        for name in FILES:
            old, new = run / name, draft / name
            if old.exists() and new.exists() and not (name == HOLDOUT and is_private(new)):
                copy_permissions(old, new)
            if name != CONFIG:
                old.unlink(missing_ok=True)
    for name in reversed(FILES):
        if (draft / name).exists():
            (draft / name).replace(run / name)
    shutil.rmtree(draft)
