"""Open a user's file, plain or compressed, and turn what goes wrong into one message."""

import io
import json
import lzma
import os
import re
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path, PurePosixPath
from typing import IO, Any

import fsspec

from iterqa_fast.errors import InputError

FilePath = str | os.PathLike[str]

_JSON_SPACE = json.decoder.WHITESPACE  # type: ignore[attr-defined]
# White space, a byte-order mark, and the zero bytes of UTF-16 may come first.
_JSON_START = re.compile(rb"[\s\0\xef\xbb\xbf\xfe\xff]*(?:[{\[]|\Z)")

# Text shrinks to a fifth or so, and flat rows that repeat their passage to a twentieth.
_MOST_EXPANSION = 100
_ALWAYS_UNPACKED_BYTES = 64 << 20
_CHUNK_BYTES = 1 << 20

# What spreadsheets save as. With all of its encodings on offer, chardet misreads short tables.
_ENCODINGS = (
    "utf-8",
    "mac-roman",
    "gb18030",
    *(f"cp{page}" for page in (874, 932, 949, 950, *range(1250, 1259))),
)


def locate(path: FilePath) -> tuple[Path, str]:
    """Split `archive.zip/member` into its two parts. Any other path has the member ""."""
    path = Path(os.path.expanduser(path))
    for parent in path.parents:
        if parent.suffix.lower() == ".zip" and os.path.isfile(parent):
            return parent, path.relative_to(parent).as_posix()
    return path, ""


def check_expansion(path: FilePath, packed: int, unpacked: int) -> None:
    """Refuses a small file that would fill the memory once it is unpacked."""
    if unpacked > max(_MOST_EXPANSION * packed, _ALWAYS_UNPACKED_BYTES):
        raise InputError(
            f"{path}: it unpacks to more than {_ALWAYS_UNPACKED_BYTES >> 20} MiB and "
            f"{_MOST_EXPANSION} times its size, which is the limit. If it is sound, pass its "
            "content as a plain file."
        )


class _Unpacking(io.RawIOBase):
    """Reads `unpacked`, and checks all along how far it has outgrown what it took from `packed`."""

    def __init__(self, unpacked: IO[bytes], packed: IO[bytes], path: FilePath) -> None:
        self._unpacked, self._packed, self._path = unpacked, packed, path
        self._start = packed.tell()
        self._size = 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        chunk = self._unpacked.read(min(len(buffer), _CHUNK_BYTES))
        self._size += len(chunk)
        check_expansion(self._path, self._packed.tell() - self._start, self._size)
        buffer[: len(chunk)] = chunk
        return len(chunk)


@contextmanager
def open_binary(path: FilePath) -> Iterator[IO[bytes]]:
    """Open `path`, unpacked as its suffix says. Errors in reading or decoding it name the file."""
    file, member = locate(path)
    try:
        with open(file, "rb") as raw, ExitStack() as stack, _decoding(path):
            if file.suffix.lower() == ".zip":
                stream = _open_member(stack.enter_context(zipfile.ZipFile(raw)), member, file)
            else:
                compression = fsspec.utils.infer_compression(file.name)
                stream = fsspec.compression.compr[compression](raw, mode="rb")
            if stream is not raw and raw.seekable():
                stream = io.BufferedReader(_Unpacking(stream, raw, path), _CHUNK_BYTES)
            yield stream
    except (OSError, EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile) as error:
        if isinstance(error, OSError) and error.strerror:
            raise InputError(f"{path}: cannot read it: {error.strerror}.") from error
        raise InputError(
            f"{path}: cannot unpack it ({error}). It is cut off, damaged, or not a {file.suffix} "
            "file: fetch it again or correct its suffix."
        ) from error


@contextmanager
def _decoding(path: FilePath) -> Iterator[None]:
    try:
        yield
    except UnicodeDecodeError as error:
        raise InputError(
            f"{path}: expected UTF-8 text, but found the byte 0x{error.object[error.start]:02x}"
            f"{_after(error)}. Save it as UTF-8 (in a spreadsheet, as CSV UTF-8) or, if it is "
            "compressed, give it its suffix (.gz, .bz2, .xz or .zip)."
        ) from error


def read_bytes(path: FilePath) -> bytes:
    """The whole content of `path`, unpacked."""
    with open_binary(path) as stream:
        return stream.read()


def decode(content: bytes, path: FilePath, encoding: str | None = None) -> str:
    """`content` as text: by default UTF-8, or UTF-16 as Windows writes it."""
    with _decoding(path):
        return content.decode(encoding or json.detect_encoding(content))


def decode_or_guess(content: bytes, path: FilePath) -> tuple[str, list[str]]:
    """The text and, if its encoding had to be guessed, a notice by which to check the guess."""
    with suppress(InputError):
        return decode(content, path), []
    try:
        import chardet
    except ImportError as error:
        raise InputError(f"{path} is not UTF-8. Save it so, or pip install chardet") from error
    guess = chardet.detect(content, max_bytes=len(content), include_encodings=_ENCODINGS)
    text = decode(content, path, guess["encoding"])
    sample = re.search(r"\w{0,20}[^\0-\x7f]\w{0,20}", text)
    return text, [
        f"It is not UTF-8, and was read as {guess['encoding']}. If it does not say "
        f"{sample[0] if sample else text[:20]!r}, save it as UTF-8."
    ]


def begins_as_json(content: bytes) -> bool:
    """Whether `content` opens an object or a list, or is blank."""
    return _JSON_START.match(content) is not None


def parse_json_values(text: str, path: FilePath) -> list[tuple[int, Any]]:
    """Every top-level value with its line number: one for JSON, one a line for JSON Lines."""
    decoder = json.JSONDecoder(strict=False)
    values = []
    line, previous, end = 1, 0, 0
    while (start := _JSON_SPACE.match(text, end).end()) < len(text):
        line += text.count("\n", previous, start)
        previous = start
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            raise InputError(_describe_bad_json(path, error)) from error
        except (RecursionError, ValueError) as error:
            raise InputError(f"{path}, line {line}: cannot read this JSON: {error}.") from error
        values.append((line, value))
    if not values:
        raise InputError(f"{path}: expected JSON or JSON Lines, but the file is empty.")
    return values


def _describe_bad_json(path: FilePath, error: json.JSONDecodeError) -> str:
    place = f"{path}, line {error.lineno}, column {error.colno}"
    rest = error.doc[error.pos :].strip()
    if not rest or error.msg.startswith("Unterminated"):
        return f"{place}: the JSON stops before it is complete. The file seems to be cut off."
    return f"{place}: expected JSON or JSON Lines, but found {rest[:30]!r} ({error.msg})."


def _after(error: UnicodeDecodeError) -> str:
    """The text just before an undecodable byte, for the user to search for."""
    before = error.object[max(error.start - 30, 0) : error.start].decode(errors="ignore")
    return f" after {before!r}" if before else ""


def _open_member(archive: zipfile.ZipFile, member: str, file: Path) -> IO[bytes]:
    """The member that the user named, or the only one that is not a system's hidden file."""
    names = [
        entry.filename
        for entry in archive.infolist()
        if not entry.is_dir() and not PurePosixPath(entry.filename).name.startswith(".")
    ]
    if not names:
        raise InputError(f"{file}: the archive holds no file.")
    if not member and len(names) == 1:
        member = names[0]
    if member not in names:
        problem = f"has no member {member!r}" if member else "holds several files"
        raise InputError(
            f"{file} {problem}. Name one of {names[:10]}, as in {str(file / names[0])!r}."
        )
    try:
        return archive.open(member)
    except RuntimeError as error:
        raise InputError(
            f"{file}: the archive is encrypted, or packed by a method that Python lacks. "
            "Unpack it and pass the file inside."
        ) from error
