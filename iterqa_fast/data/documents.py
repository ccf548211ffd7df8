"""Find the documents in files and folders, and read the text of each."""

import json
import mimetypes
import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import IO

from iterqa_fast.data import extraction
from iterqa_fast.data.files import FilePath, decode_or_guess, locate, open_binary
from iterqa_fast.errors import InputError, LimitError

MAX_DOCUMENT_CHARACTERS = 10_000_000
MAX_FILE_BYTES = 100_000_000

_EXTRACTORS: dict[str, Callable[[bytes, str], Iterable[str]]] = {
    ".pdf": extraction.from_pdf,
    ".docx": extraction.from_docx,
    **dict.fromkeys([".html", ".htm", ".xhtml"], extraction.from_html),
}
_COMPRESSED = (".gz", ".bz2", ".xz", ".zip")
_MOST_BYTES_A_CHARACTER = 4
_HEAD_BYTES = 4096


def find_documents(paths: Iterable[str], without: Iterable[FilePath] = ()) -> list[str]:
    """Each named file, and the files in and under each named folder, by name and each once.

    A folder's hidden files are left out, and so are the files in `without`.
    """
    seen = {os.path.realpath(os.path.expanduser(path)) for path in without}

    def walk(path: str) -> Iterator[str]:
        expanded = os.path.expanduser(path)
        if (real := os.path.realpath(expanded)) in seen:
            return
        seen.add(real)
        if not os.path.isdir(expanded):
            os.stat(locate(path)[0])  # A name with a typing error is refused, not passed over.
            yield path
            return
        for entry in sorted(os.scandir(expanded), key=lambda entry: entry.name):
            if not entry.name.startswith(".") and (entry.is_dir() or entry.is_file()):
                yield from walk(os.path.join(path, entry.name))

    try:
        return [file for path in paths for file in walk(path)]
    except OSError as error:
        raise InputError(f"{error.filename}: cannot read it: {error.strerror}.") from error


def read_document(path: str) -> tuple[str, list[str]]:
    """The text of a PDF, a docx file or an HTML page, by its suffix, and else of a text file.

    It comes with a notice if its encoding had to be guessed.
    A file past a limit is a `LimitError`, and any other that gives no text an `InputError`.
    """
    name = Path(Path(path).name.lower())
    suffix = name.with_suffix("").suffix if name.suffix in _COMPRESSED else name.suffix
    if mimetypes.types_map.get(suffix, "").startswith("image/"):
        raise InputError(f"{path} is a picture.")
    with open_binary(path) as stream:
        if suffix in _EXTRACTORS:
            content = stream.read(MAX_FILE_BYTES + 1)
            text, notices = _extract(_EXTRACTORS[suffix], content, path), list[str]()
        else:
            text, notices = read_text(stream, path, MAX_DOCUMENT_CHARACTERS)
    if not text.strip():
        raise InputError(f"{path} has no text.")
    return text, notices


def _extract(extractor: Callable[[bytes, str], Iterable[str]], content: bytes, path: str) -> str:
    if len(content) > MAX_FILE_BYTES:
        raise LimitError(f"{path} is past the limit of {MAX_FILE_BYTES:,} bytes. Split it.")
    pieces, size = [], 0
    try:
        for piece in extractor(content, path):
            pieces.append(piece)
            if (size := size + len(piece)) > MAX_DOCUMENT_CHARACTERS:
                raise _too_long(path, MAX_DOCUMENT_CHARACTERS)
    except (InputError, ImportError, MemoryError):
        raise
    except Exception as error:  # The libraries report a damaged file by many kinds of error.
        cause = str(error).removesuffix(".")
        raise InputError(f"{path} is damaged, locked or of another format ({cause}).") from error
    return "".join(pieces)


def read_text(stream: IO[bytes], name: str, most_characters: int) -> tuple[str, list[str]]:
    """Plain text, with its line ends as they are, and any notice about its encoding."""
    head = stream.read(_HEAD_BYTES)
    if not _is_plain_text(head):
        raise InputError(f"{name} is not plain text, and its name has no .html, .pdf or .docx.")
    most_bytes = _MOST_BYTES_A_CHARACTER * most_characters
    content = head + stream.read(most_bytes)
    if len(content) <= most_bytes:
        text, notices = decode_or_guess(content, name)
        if len(text) <= most_characters:
            return text, notices
    raise _too_long(name, most_characters)


def _is_plain_text(head: bytes) -> bool:
    """Text may have a stray zero byte, or be in an old encoding. A binary file has much of both."""
    text = head.decode(json.detect_encoding(head), errors="replace")
    zeros = text.count("\0")
    is_binary = zeros and zeros + text.count("\ufffd") > len(text) / 5
    return not (is_binary or text.startswith(("%PDF-", "{\\rtf")))


def _too_long(name: str, most_characters: int) -> LimitError:
    return LimitError(f"{name} is past the limit of {most_characters:,} characters. Split it.")
