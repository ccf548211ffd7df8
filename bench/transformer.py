"""Puts a run beside a fine-tuned DistilBERT: F1, time for one answer, and size.

pip install transformers onnx onnxruntime
python -m bench.transformer builtin:squad dev-v1.1.json

The figures are printed as JSON. The model is downloaded from Hugging Face.
"""

import argparse
import json
import random
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch

import iterqa_fast as iq
from iterqa_fast.data import piece_table, read_examples
from iterqa_fast.evaluation import evaluate
from iterqa_fast.runs.config import uses_word_pieces
from iterqa_fast.runs.folder import RunFolder
from iterqa_fast.runs.layout import VECTORS, VOCABULARY
from iterqa_fast.training.provenance import describe_process
from iterqa_fast.training.ranks import Ranks

MODEL = "distilbert/distilbert-base-cased-distilled-squad"
SAMPLE = 1000
INPUTS = ["input_ids", "attention_mask"]
MOST_PIECES, STRIDE, LONGEST_ANSWER = 384, 128, 30

Answerer = Callable[[str, str], str]


def export_transformer(folder: Path) -> dict[str, Path]:
    """ONNX files of the model by precision, since ONNX Runtime serves it faster than torch."""
    from onnxruntime.quantization import quantize_dynamic
    from transformers import AutoModelForQuestionAnswering

    files = {name: folder / f"{name}.onnx" for name in ("float32", "int8")}
    model = AutoModelForQuestionAnswering.from_pretrained(MODEL, attn_implementation="eager")
    torch.onnx.export(
        model.eval(),
        (torch.ones(2, 9, dtype=torch.int64), torch.ones(2, 9, dtype=torch.int64).triu()),
        files["float32"],
        input_names=INPUTS,
        dynamic_axes={name: {0: "batch", 1: "pieces"} for name in INPUTS},
        dynamo=False,
    )
    # Without VNNI, eight-bit weights would saturate the products.
    quantize_dynamic(files["float32"], files["int8"], per_channel=True, reduce_range=True)
    return files


def transformer(file: Path) -> Answerer:
    import onnxruntime
    from transformers import AutoTokenizer

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    # Its threads would otherwise go on spinning during the next contender's turn.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(file, options)
    tokenizer = AutoTokenizer.from_pretrained(MODEL).backend_tokenizer
    tokenizer.enable_truncation(MOST_PIECES, stride=STRIDE, strategy="only_second")

    def best_span(window: Any) -> tuple[float, int, int]:
        ids = np.array([window.ids])
        start, end = session.run(None, dict(zip(INPUTS, (ids, np.ones_like(ids)))))
        inside = np.array([text == 1 for text in window.sequence_ids])
        allowed = np.triu(np.tril(inside[:, None] & inside, LONGEST_ANSWER - 1))
        scores = np.where(allowed, start.T + end, -np.inf)
        first, last = np.unravel_index(scores.argmax(), scores.shape)
        return scores[first, last], window.offsets[first][0], window.offsets[last][1]

    def answer(question: str, context: str) -> str:
        window = tokenizer.encode(question, context)
        _, start, end = max(map(best_span, [window, *window.overflowing]))
        return context[start:end]

    return answer


def ours(run: str, quantize: bool) -> Answerer:
    reader = iq.load(run, device="cpu", quantize=quantize)
    return lambda question, context: reader.answer(question, context).text


def size_of(run: RunFolder) -> int:
    """The bytes that it takes to answer, with any table of word pieces as it is downloaded."""
    files = [run.file(run.weights_file()), run.file(VECTORS)]
    if uses_word_pieces(run.read_config()):
        files += map(piece_table.checked_file, piece_table.SHA256)
    else:
        files.append(run.file(VOCABULARY))
    return sum(file.stat().st_size for file in files)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("run")
    parser.add_argument("questions", type=Path)
    parser.add_argument("--sample", type=int, default=SAMPLE, help="questions to draw")
    given = parser.parse_args()
    examples = random.Random(0).sample(read_examples(given.questions)[0], given.sample)
    run_bytes = size_of(RunFolder(given.run))
    contenders = {
        "ours, float32": (ours(given.run, False), run_bytes),
        "ours, int8": (ours(given.run, True), run_bytes),
    }
    with tempfile.TemporaryDirectory() as folder:
        for precision, file in export_transformer(Path(folder)).items():
            contenders[f"DistilBERT, {precision}"] = (transformer(file), file.stat().st_size)

    texts: dict[str, dict[str, str]] = {name: {} for name in contenders}
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for first in range(0, len(examples), 50):  # In turns, so that all meet the same noise.
        for name, (answer, _) in contenders.items():
            for example in examples[first : first + 50]:
                began = time.perf_counter()
                texts[name][example.id] = answer(example.question, example.context)
                times[name].append(1000 * (time.perf_counter() - began))
    figures: dict[str, Any] = {"process": describe_process("", Ranks(torch.device("cpu")))}
    for name, (_, size) in contenders.items():
        scores = evaluate(examples, texts[name])
        figures[name] = {key: scores[key] for key in ("f1", "exact_match", "questions")} | {
            "median_ms": statistics.median(times[name]),
            "megabytes": size / 1e6,
        }
    print(json.dumps(figures, indent=2))


if __name__ == "__main__":
    main()
