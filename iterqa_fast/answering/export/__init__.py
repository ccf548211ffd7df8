"""`iterqa export`: a run as an ONNX model, with what it needs to answer without this package."""

import json
import os
import re
from importlib import resources
from pathlib import Path

from iterqa_fast.answering.export.graph import to_onnx
from iterqa_fast.answering.reader import Reader, load
from iterqa_fast.data import tokenizer
from iterqa_fast.errors import InputError
from iterqa_fast.runs.outputs import check_output, write_output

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


def export(run: Path, out: Path, *, weights: str = "best", overwrite: bool = False) -> Path:
    """Writes the model of `run` and its companions into the folder `out`, and returns that."""
    sources = {Path(module).name: _standalone(module) for module in _MODULES}
    paths = [check_output(out / name, [run]) for name in (MODEL, WORD_IDS, RULES, *sources)]
    out = paths[0].parent
    if not overwrite and (taken := [path.name for path in paths if os.path.lexists(path)]):
        raise InputError(
            f"{out} already holds {', '.join(taken)}. Pass --overwrite to replace that, or choose "
            "another --out."
        )
    reader = load(run, device="cpu", weights=weights)
    contents = {
        MODEL: to_onnx(reader.model, len(reader.vectors.words)),
        WORD_IDS: json.dumps(reader.vectors.index).encode(),
        RULES: (json.dumps(_rules(reader), indent=2) + "\n").encode(),
        **sources,
    }
    for name, content in contents.items():
        write_output(out / name, content, [run])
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
