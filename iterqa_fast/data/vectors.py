"""Read word vectors from GloVe, word2vec or fastText text."""

import io
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain, islice
from typing import NamedTuple

import numpy as np
import torch

from iterqa_fast.data.files import FilePath, open_binary
from iterqa_fast.data.folding import fold
from iterqa_fast.data.tokenizer import FOLDED, RULES
from iterqa_fast.data.word_pieces import WordPieces
from iterqa_fast.errors import InputError

NO_ANSWER_WORD = "<no answer>"

_LINES_A_BLOCK = 2048
# Only these separate fields: published vocabularies hold no-break spaces and the like as words.
_SEPARATOR = re.compile(r"[ \t]+")
_UNDECODED = re.compile("[\udc80-\udcff]")  # what "surrogateescape" makes of a stray byte
_HEADER = re.compile(r"(\d{1,12})[ \t]+(\d{1,6})")


@dataclass(frozen=True, eq=False)
class WordVectors:
    """`matrix[i]` is the vector of `words[i]`; the matrix is float32 `[V, width]`.

    `tokenizer` names the rule by which texts are cut into words: see `tokenizer.RULES`.
    With `no_answer`, the last row is no word's but the marker's: a token that stands before every
    passage, and at which a model points to say that the passage has no answer.
    With `spelt`, a corpus also keeps each token's spelling, for a model that reads characters.
    `skipped_lines` counts the lines of their file whose word was white space or not text.
    With `pieces`, the words are word pieces, from which any other word gets a vector too.
    `projection` then made them from their table: see `piece_table`.
    """

    words: list[str]
    matrix: torch.Tensor
    tokenizer: str = FOLDED
    no_answer: bool = False
    spelt: bool = False
    skipped_lines: int = 0
    pieces: WordPieces | None = None
    projection: torch.Tensor | None = None

    @property
    def folds(self) -> bool:
        """Whether a word without a row takes that of its folded form. Pieces have no need to."""
        return self.tokenizer == FOLDED and not self.pieces

    @property
    def keeps_spellings(self) -> bool:
        """A model takes its tokens' vectors after their spellings, so pieces bring both."""
        return self.spelt or bool(self.pieces)

    @cached_property
    def index(self) -> dict[str, int]:
        """Word to row. "Paris" stands in for "paris", and "café" for "cafe", if that has no row."""
        if self.pieces:
            return {word: row for row, word in enumerate(self.words)}
        index = self._rows_by_lookup_form()
        if self.folds:
            for row, word in enumerate(self.words):
                index.setdefault(fold(word), row)
        return index

    def _rows_by_lookup_form(self) -> dict[str, int]:
        rows = {word: row for row, word in enumerate(self.words)}
        for row, word in enumerate(map(RULES[self.tokenizer].form, self.words)):
            rows.setdefault(word, row)
        return rows

    @property
    def no_answer_id(self) -> int | None:
        return len(self.words) - 1 if self.no_answer else None

    def with_marker(self, wanted: bool) -> "WordVectors":
        """These vectors with or without the marker, whose vector depends only on the width."""
        if wanted == self.no_answer:
            return self
        if not wanted:
            return replace(self, words=self.words[:-1], matrix=self.matrix[:-1], no_answer=False)
        # About as long as a GloVe vector, and pointing where no word does.
        marker = 0.5 - torch.arange(self.matrix.shape[1]) % 2
        matrix = torch.cat([self.matrix, marker[None].to(self.matrix)])
        return replace(self, words=[*self.words, NO_ANSWER_WORD], matrix=matrix, no_answer=True)

    def agrees_with(self, other: "WordVectors") -> bool:
        """Whether both give every word one vector. Two machines round a projection differently."""
        if self.words != other.words or self.matrix.shape != other.matrix.shape:
            return False
        if self.pieces and other.pieces:
            return self.matrix.allclose(other.matrix, atol=1e-3)
        return self.pieces is other.pieces and self.matrix.equal(other.matrix)

    def extended(self, other: "WordVectors") -> "WordVectors":
        """These vectors, followed by those of `other` whose words have none of their own."""
        own = self.with_marker(False)
        known, form = own._rows_by_lookup_form(), RULES[own.tokenizer].form
        rows = [row for row, word in enumerate(other.words) if form(word) not in known]
        words = own.words + [other.words[row] for row in rows]
        matrix = torch.cat([own.matrix, other.matrix[rows]])
        return replace(own, words=words, matrix=matrix).with_marker(self.no_answer)


class _Line(NamedTuple):
    number: int
    text: str
    indented: bool


def read_vectors(path: FilePath) -> WordVectors:
    """Read a file with a word and its numbers on each line. Of duplicates, the first counts."""
    with (
        open_binary(path) as stream,
        io.TextIOWrapper(stream, encoding="utf-8-sig", errors="surrogateescape") as text,
    ):
        lines = _filled_lines(text)
        top = list(islice(lines, _LINES_A_BLOCK))
        if not top:
            raise InputError(f"{path}: expected word vectors, but the file is empty.")
        if header := _HEADER.fullmatch(top[0].text):
            first, promised, width = top.pop(0), int(header[1]), int(header[2])
        else:
            first = next((line for line in top if not line.indented), top[0])
            promised, width = 0, _trailing_numbers(_SEPARATOR.split(first.text))
        if width == 0:
            _require_text(first, path)
            raise InputError(
                f"{path}, line {first.number}: expected a word and its numbers, separated by "
                f"spaces, but found {first.text[:40]!r}."
            )
        return _read_rows(chain(top, lines), width, promised, path)


def _filled_lines(text: Iterable[str]) -> Iterator[_Line]:
    for number, line in enumerate(text, start=1):
        if stripped := line.strip(" \t\n"):
            yield _Line(number, stripped, indented=line[0] in " \t")


def _require_text(line: _Line, path: FilePath) -> None:
    if _UNDECODED.search(line.text) or "\0" in line.text:
        raise InputError(
            f"{path}, line {line.number}: expected UTF-8 text. Save the vectors so, and not in a "
            "binary format. If the file is compressed, give it its suffix (.gz, .bz2, .xz or .zip)."
        )


def _read_rows(lines: Iterator[_Line], width: int, promised: int, path: FilePath) -> WordVectors:
    """Parse block by block into one growing buffer, so that memory stays near the matrix's size."""
    words: dict[str, None] = {}
    buffer = bytearray()
    total = skipped = 0
    while block := list(islice(lines, _LINES_A_BLOCK)):
        block_words, rows = _parse_regular(block, width) or _parse_each(block, width, path)
        fresh = []
        for position, word in enumerate(block_words):
            if not word or _UNDECODED.search(word):
                skipped += 1
            elif word not in words:
                words[word] = None
                fresh.append(position)
        buffer += rows[fresh].tobytes()
        total += len(block)
    if total < promised:
        raise InputError(
            f"{path}: its header announces {promised:,} vectors, but it holds {total:,}. "
            "Fetch the file again or, if it was shortened on purpose, delete the header line."
        )
    if not words:
        raise InputError(f"{path}: expected word vectors, but no line has a word in UTF-8.")
    matrix = torch.frombuffer(buffer, dtype=torch.float32).view(-1, width)
    return WordVectors(list(words), matrix, skipped_lines=skipped)


def _parse_regular(block: list[_Line], width: int) -> tuple[list[str], np.ndarray] | None:
    """The usual block, in one call to numpy; None if any line needs a closer look."""
    parts = [_SEPARATOR.split(line.text, maxsplit=1) for line in block]
    if any(len(part) < 2 or part[1].isspace() for part in parts):
        return None
    try:
        rows = np.loadtxt([part[1] for part in parts], dtype=np.float32, comments=None, ndmin=2)
    except ValueError:
        return None
    if rows.shape != (len(block), width) or not np.isfinite(rows).all():
        return None
    return [part[0] for part in parts], rows


def _parse_each(block: list[_Line], width: int, path: FilePath) -> tuple[list[str], np.ndarray]:
    """Line by line: allows words that contain spaces, and names a line that is wrong."""
    words = []
    rows = np.empty((len(block), width), dtype=np.float32)
    for position, line in enumerate(block):
        fields = _SEPARATOR.split(line.text)
        if line.indented and len(fields) == width:  # The word was white space.
            fields.insert(0, "")
        count = _trailing_numbers(fields)
        place = f"{path}, line {line.number}"
        if count != width:
            _require_text(line, path)
            raise InputError(
                f"{place}: expected a word and {width} numbers, as the file's first line implies, "
                f"but found {count} after {' '.join(fields[: len(fields) - count])[-40:]!r}. "
                "Correct or delete the line."
            )
        with np.errstate(over="ignore"):
            rows[position] = [float(field) for field in fields[-width:]]
        if not np.isfinite(rows[position]).all():
            raise InputError(
                f"{place}: the vector of {fields[0][:40]!r} holds a number that is not finite in "
                "float32. Correct or delete the line."
            )
        words.append(" ".join(fields[:-width]))
    return words, rows


def _trailing_numbers(fields: list[str]) -> int:
    """How many fields at the end are numbers. The first field is always a word."""
    for count, field in enumerate(reversed(fields[1:])):
        try:
            float(field)
        except ValueError:
            return count
    return len(fields) - 1
