"""What the commands show on the terminal: messages and progress."""

import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

_CONTROL_CODE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_SECONDS_BETWEEN_FRAMES = 0.25
_SECONDS_BETWEEN_LINES = 15.0


def printable(text: str) -> str:
    """`text` with control codes spelt out, so that it cannot steer a terminal."""
    return _CONTROL_CODE.sub(lambda match: ascii(match[0])[1:-1], text)


def clock(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))


class Terminal:
    """Messages, and a progress bar that becomes an occasional line when output is not a terminal.

    The bar has no thread of its own, which would compete with a step of a few milliseconds.
    """

    def __init__(self, *, quiet: bool = False, stderr: bool = False) -> None:
        self._console = Console(quiet=quiet, stderr=stderr)
        self._bar = Progress(
            BarColumn(bar_width=12),
            TextColumn("{task.description}"),
            console=self._console,
            auto_refresh=False,
            transient=True,
        )
        self._task = self._bar.add_task("")
        self._shown_at = time.monotonic()
        self._animated = self._console.is_interactive

    def say(self, text: str) -> None:
        self._console.out(printable(text), highlight=False)

    def wants_progress(self) -> bool:
        pause = _SECONDS_BETWEEN_FRAMES if self._animated else _SECONDS_BETWEEN_LINES
        return time.monotonic() - self._shown_at >= pause

    def progress(self, text: str, share: float) -> None:
        self._shown_at = time.monotonic()
        if self._animated:
            self._bar.update(self._task, description=text, completed=share, total=1, refresh=True)
            self._bar.start()
        else:
            self.say(text)

    @contextmanager
    def counting(self, verb: str, total: int) -> Iterator[Callable[[int], None]]:
        """Yields a function to call with how many of `total` things are done."""
        began = time.monotonic()

        def show(done: int) -> None:
            if self.wants_progress():
                elapsed = clock(time.monotonic() - began)
                self.progress(f"{verb} {done:,} of {total:,} in {elapsed}", done / total)

        try:
            yield show
        finally:
            self.end_progress()

    def end_progress(self) -> None:
        if self._animated:
            self._bar.stop()
