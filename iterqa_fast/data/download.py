"""Fetch SQuAD v1.1 and GloVe once, and check them against their published files' checksums."""

import sys
from pathlib import Path
from typing import NamedTuple

from rich.console import Console
from rich.progress import DownloadColumn, Progress

from iterqa_fast.data.cache import cache_folder
from iterqa_fast.errors import InputError

_TIMEOUT_SECONDS = 30


class Source(NamedTuple):
    """A file on the web. `member` names the file that is wanted from a zip archive."""

    url: str
    sha256: str
    megabytes: int
    member: str = ""


SOURCES = {
    "train": Source(
        "https://rajpurkar.github.io/SQuAD-explorer/dataset/train-v1.1.json",
        "3527663986b8295af4f7fcdff1ba1ff3f72d07d61a20f487cb238a6ef92fd955",
        megabytes=30,
    ),
    "dev": Source(
        "https://rajpurkar.github.io/SQuAD-explorer/dataset/dev-v1.1.json",
        "95aa6a52d5d6a735563366753ca50492a658031da74f301ac5238b03966972c9",
        megabytes=5,
    ),
    "vectors": Source(
        "https://downloads.cs.stanford.edu/nlp/data/glove.6B.zip",
        "617afb2fe6cbd085c235baf7a465b96f4112bd7f7ccb2b2cbd649fed9cbcf2fb",
        megabytes=862,
        member="glove.6B.100d.txt",
    ),
}

_REMEDY = "Pass your own files with --train, --dev and --vectors, or try --demo, which needs none."


class _Meter:
    """A rich progress bar, behind the part of tqdm's interface that pooch calls."""

    def __init__(self, progress: Progress) -> None:
        self.total = 0
        self._progress = progress
        self._task = progress.add_task("")

    def update(self, size: int) -> None:
        self._progress.update(self._task, advance=size, total=self.total or None)

    def reset(self) -> None:
        self._progress.reset(self._task)

    def close(self) -> None:
        self._progress.stop()


def fetch(name: str) -> Path:
    """The path to read "train", "dev" or "vectors" from, downloading it if it is not there yet.

    A file gets its final name only after its checksum has matched, so it is not checked again.
    """
    source = SOURCES[name]
    file = cache_folder() / "downloads" / source.url.rsplit("/", 1)[-1]
    if not file.is_file():
        _download(source, file)
    return file / source.member


def _download(source: Source, file: Path) -> None:
    try:
        import pooch
    except ImportError as error:
        raise InputError(f"Downloading needs pooch (pip install pooch). {_REMEDY}") from error
    print(f"Downloading {source.url} ({source.megabytes} MB) to {file.parent}", file=sys.stderr)
    pooch.get_logger().setLevel("WARNING")
    columns = (*Progress.get_default_columns(), DownloadColumn())
    try:
        cache_folder().mkdir(mode=0o700, parents=True, exist_ok=True)
        with Progress(*columns, console=Console(stderr=True), transient=True) as progress:
            pooch.retrieve(
                source.url,
                known_hash=f"sha256:{source.sha256}",
                fname=file.name,
                path=file.parent,
                downloader=pooch.HTTPDownloader(
                    progressbar=_Meter(progress), timeout=_TIMEOUT_SECONDS
                ),
            )
    except OSError as error:
        cause = error.strerror or type(error).__name__
        if (response := getattr(error, "response", None)) is not None:
            cause = f"HTTP status {response.status_code}"
        raise InputError(
            f"Could not download {source.url} to {file.parent} ({cause}). {_REMEDY}"
        ) from error
    except ValueError as error:
        raise InputError(
            f"The download from {source.url} does not have the expected SHA-256 and was "
            f"discarded. Try again later. {_REMEDY}"
        ) from error
