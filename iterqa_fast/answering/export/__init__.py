"""`iterqa export`: a run as an ONNX model, with what it needs to answer without this package."""

import json
import os
import re
from contextlib import suppress
from importlib import resources
from pathlib import Path

from iterqa_fast.answering.export.graph import to_onnx
from iterqa_fast.answering.reader import Reader, load
from iterqa_fast.data import tokenizer
from iterqa_fast.errors import InputError
from iterqa_fast.runs.outputs import Kind, check_output, write_output
from iterqa_fast.runs.rebuilding import Models

MODEL = "model.onnx"
WORD_IDS = "word_ids.json"
RULES = "reader.json"

# Copied beside the model, where they import each other by their bare names.
_MODULES = (
    "answering/export/answer.py",
    "answering/brackets.py",
    "data/folding.py",
    "data/tokenizer.py",
    "data/spelling.py",
)
_PACKAGE_PREFIX = re.compile(r"(?<=^from )iterqa_fast\.\w+\.", re.MULTILINE)


def _is_of_an_export(path: Path) -> bool:
    with suppress(OSError):
        return b'"first_unknown_id"' in path.with_name(RULES).read_bytes()
    return False


_EXPORT = Kind("part of an earlier export", _is_of_an_export)


def export(
    run: Path, out: Path, *, model: Models = None, weights: str = "best", overwrite: bool = False
) -> Path:
    """Writes the model of `run` and its companions into the folder `out`, and returns that."""
    sources = {Path(module).name: _standalone(module) for module in _MODULES}
    names = (RULES, MODEL, WORD_IDS, *sources)
    paths = [check_output(out / name, _EXPORT, [run]) for name in names]
    out = paths[0].parent
    if not overwrite and (taken := [path.name for path in paths if os.path.lexists(path)]):
        raise InputError(
            f"{out} already holds {', '.join(taken)}. Pass --overwrite to replace that, or choose "
            "another --out."
        )
    reader = load(run, model=model, device="cpu", weights=weights)
    # The rules come first, because they are what marks the other files as an export's own.
    contents = {
        RULES: (json.dumps(_rules(reader), indent=2) + "\n").encode(),
        MODEL: to_onnx(reader.model, len(reader.vectors.words)),
        WORD_IDS: json.dumps(reader.vectors.index).encode(),
        **sources,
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
        "max_answer_tokens": reader.max_answer_tokens,
        "no_answer_id": vectors.no_answer_id,
        "no_answer_threshold": reader.no_answer_threshold if vectors.no_answer else None,
    }


def _standalone(module: str) -> bytes:
    source = resources.files("iterqa_fast").joinpath(module).read_text(encoding="utf-8")
    return _PACKAGE_PREFIX.sub("", source).encode()
