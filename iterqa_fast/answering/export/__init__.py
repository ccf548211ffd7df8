"""`iterqa export`: a run as an ONNX model, with what it needs to answer without this package."""

import io
import json
import os
import re
from contextlib import suppress
from importlib import resources
from pathlib import Path

import numpy as np

from iterqa_fast.answering.export.graph import to_onnx
from iterqa_fast.answering.reader import Reader, load
from iterqa_fast.data import WordVectors, tokenizer
from iterqa_fast.data.files import FilePath
from iterqa_fast.errors import InputError
from iterqa_fast.runs.config import uses_word_pieces
from iterqa_fast.runs.folder import RunFolder
from iterqa_fast.runs.outputs import Kind, check_output, write_output
from iterqa_fast.runs.rebuilding import Models

MODEL = "model.onnx"
WORD_IDS = "word_ids.json"
RULES = "reader.json"
PIECES = "pieces.npy"

# Copied beside the model, where they import each other by their bare names.
_MODULES = (
    "answering/export/answer.py",
    "answering/brackets.py",
    "data/folding.py",
    "data/tokenizer.py",
    "data/spelling.py",
    "data/word_pieces.py",
)
_PACKAGE_PREFIX = re.compile(r"(?<=^from )iterqa_fast\.\w+\.", re.MULTILINE)


def _is_of_an_export(path: Path) -> bool:
    with suppress(OSError):
        return b'"first_unknown_id"' in path.with_name(RULES).read_bytes()
    return False


_EXPORT = Kind("part of an earlier export", _is_of_an_export)


def export(
    run: FilePath,
    out: Path,
    *,
    model: Models = None,
    weights: str = "best",
    overwrite: bool = False,
) -> Path:
    """Writes the model of `run` and its companions into the folder `out`, and returns that."""
    sources = {Path(module).name: _standalone(module) for module in _MODULES}
    has_pieces = uses_word_pieces(RunFolder(run).read_config())
    names = [RULES, MODEL, WORD_IDS, *sources, *([PIECES] if has_pieces else [])]
    paths = [check_output(out / name, _EXPORT, [run]) for name in names]
    out = paths[0].parent
    if not overwrite and (taken := [path.name for path in paths if os.path.lexists(path)]):
        raise InputError(
            f"{out} already holds {', '.join(taken)}. Pass --overwrite to replace that, or choose "
            "another --out."
        )
    reader = load(run, model=model, device="cpu", weights=weights)
    words, width = reader.vectors.matrix.shape
    # The rules come first, because they are what marks the other files as an export's own.
    contents = {
        RULES: (json.dumps(_rules(reader), indent=2) + "\n").encode(),
        MODEL: to_onnx(reader.model, words, width if has_pieces else 0),
        WORD_IDS: json.dumps(reader.vectors.index).encode(),
        **sources,
        **_piece_files(reader.vectors),
    }
    for name, content in contents.items():
        write_output(out / name, content, _EXPORT, [run])
    return out


def _rules(reader: Reader) -> dict[str, object]:
    vectors = reader.vectors
    return {
        "tokenizer": vectors.tokenizer,
        "token_pattern": tokenizer.RULES[vectors.tokenizer].pattern.pattern,
        "first_unknown_id": len(vectors.words),
        "word_pieces": bool(vectors.pieces),
        "max_answer_tokens": reader.max_answer_tokens,
        "no_answer_id": vectors.no_answer_id,
        "no_answer_threshold": reader.no_answer_threshold if vectors.no_answer else None,
    }


def _piece_files(vectors: WordVectors) -> dict[str, bytes]:
    """A row for each word id: the pieces' before they are scaled, and then any marker's."""
    if vectors.pieces is None:
        return {}
    rows, file = vectors.pieces.rows, io.BytesIO()
    np.save(file, np.concatenate([rows, vectors.matrix[len(rows) :].numpy()]))
    return {PIECES: file.getvalue()}


def _standalone(module: str) -> bytes:
    source = resources.files("iterqa_fast").joinpath(module).read_text(encoding="utf-8")
    return _PACKAGE_PREFIX.sub("", source).encode()
