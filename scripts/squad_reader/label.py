"""Has DistilBERT label every token of the training questions. Run it again to resume.

pip install transformers onnx onnxruntime
python -m scripts.squad_reader.label runs/labels
"""

import argparse
import functools
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnxruntime
import torch
from onnxruntime.quantization import quantize_dynamic
from torch import Tensor, nn
from transformers import AutoModelForQuestionAnswering, AutoTokenizer

from iterqa_fast.console import Terminal
from iterqa_fast.data import Corpus
from scripts.squad_reader import recipe
from scripts.squad_reader.labels import HINT_SCALE, HINT_SHAPE, LAYERS, Labels

TEACHER = "distilbert/distilbert-base-cased-distilled-squad"
MOST_PIECES = 512
SAMPLE = 256  # questions from which the directions are estimated
SOFTENING = 3  # or the teacher is so sure of its own training set that no gradient is left


class Pieces(NamedTuple):
    """The teacher's input [1, L], and for each of our tokens its first and its last piece there."""

    ids: np.ndarray
    firsts: np.ndarray
    lasts: np.ndarray


class Cutter:
    """Cuts our tokens into the teacher's pieces, so that its outputs line up with them."""

    def __init__(self, corpus: Corpus) -> None:
        self.corpus, self.tokenizer = corpus, AutoTokenizer.from_pretrained(TEACHER)
        self.cut = functools.cache(self._cut)

    def _cut(self, word: str) -> list[int]:
        return self.tokenizer.encode(word, add_special_tokens=False) or [
            self.tokenizer.unk_token_id
        ]

    def _words(self, text: str, offset: int, length: int) -> list[list[int]]:
        bounds = self.corpus.characters[offset : offset + length].tolist()
        return [self.cut(text[start:end]) for start, end in bounds]

    def __call__(self, index: int) -> Pieces:
        example, row = self.corpus.examples[index], self.corpus.table[index].tolist()
        p, q = self._words(example.context, *row[:2]), self._words(example.question, *row[2:4])
        first, separator = [self.tokenizer.cls_token_id], [self.tokenizer.sep_token_id]
        words = [first, *q, separator, *p, separator]
        if sum(map(len, words)) > MOST_PIECES:
            words = [word[:1] for word in words]
        bounds = np.cumsum([0, *map(len, words)])
        tokens = np.r_[len(q) + 2 : len(words) - 1, 1 : len(q) + 1]  # the passage's come first
        return Pieces(np.concatenate(words)[None], bounds[tokens], bounds[tokens + 1] - 1)


class Teacher(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        model = AutoModelForQuestionAnswering.from_pretrained(TEACHER, attn_implementation="eager")
        self.model = model

    def forward(self, ids: Tensor) -> tuple[Tensor, ...]:
        """The start and the end logits [1, L], and then the hidden states [1, L, 768]."""
        found = self.model(ids, output_hidden_states=True)
        return found.start_logits, found.end_logits, *found.hidden_states[LAYERS]


def find_directions(teacher: Teacher, cutter: Cutter) -> dict[str, Any]:
    """For each layer, the directions of its state whose variation moves the answer most.

    They are its principal components in the metric of the loss's gradients.
    """
    corpus, states, gradients = cutter.corpus, [], []
    for index in np.random.default_rng(0).choice(len(corpus), SAMPLE, replace=False):
        ids, firsts, lasts = cutter(index)
        _, length, _, _, gold_start, gold_end = corpus.table[index].tolist()
        start, end, *layers = teacher(torch.from_numpy(ids))
        likelihood = (start[0, firsts[:length]] / SOFTENING).log_softmax(0)[gold_start]
        likelihood = likelihood + (end[0, lasts[:length]] / SOFTENING).log_softmax(0)[gold_end]
        gradient = torch.stack(torch.autograd.grad(likelihood, layers))[:, 0, firsts]
        gradients.append(gradient / gradient.norm(dim=(1, 2), keepdim=True))
        states.append(torch.stack(layers).detach()[:, 0, firsts])
    x, g = torch.cat(states, 1), torch.cat(gradients, 1)  # [layers, tokens, 768]
    mean = x.mean(1, keepdim=True)
    x -= mean
    values, vectors = torch.linalg.eigh((g.mT @ g).double())
    metric = (vectors * values.clamp(min=0).sqrt()[:, None]) @ vectors.mT
    values, vectors = torch.linalg.eigh(metric @ ((x.mT @ x).double() / x.shape[1]) @ metric)
    values, vectors = (part.flip(-1)[..., : HINT_SHAPE[1]] for part in (values, vectors))
    axes = metric @ vectors / values.sqrt()[:, None]
    return {"mean": mean.numpy(), "axes": axes.float().numpy(), "variances": values.numpy()}


def in_int8(teacher: Teacher) -> onnxruntime.InferenceSession:
    """On a CPU with VNNI, this takes less than half of float32's time."""
    with tempfile.TemporaryDirectory() as folder:
        plain, quantized = Path(folder, "float32.onnx"), Path(folder, "int8.onnx")
        torch.onnx.export(
            teacher,
            (torch.ones(1, 9, dtype=torch.int64),),
            plain,
            input_names=["ids"],
            dynamic_axes={"ids": {1: "pieces"}},
            dynamo=False,
        )
        quantize_dynamic(plain, quantized, per_channel=True, op_types_to_quantize=["MatMul"])
        return onnxruntime.InferenceSession(quantized)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("out", type=Path, help="a new folder, which will take 3.4 GB")
    parser.add_argument("--train", help="SQuAD's training file, in place of the download")
    given = parser.parse_args()
    corpus = recipe.training_corpus(given.train)
    labels, cutter, teacher = (
        Labels(given.out, corpus, create=True),
        Cutter(corpus),
        Teacher().eval(),
    )
    if not labels.directions.exists():
        np.savez(labels.directions, **find_directions(teacher, cutter))
    mean, axes = (np.load(labels.directions)[name] for name in ("mean", "axes"))
    session = in_int8(teacher)
    with Terminal().counting("Labelled", len(corpus)) as progress:
        for index in np.flatnonzero(~labels.done):
            ids, firsts, lasts = cutter(index)
            start, end, *layers = session.run(None, {"ids": ids})
            hints = (np.stack([layer[0, firsts] for layer in layers]) - mean) @ axes
            rows = slice(*labels.firsts[index : index + 2])
            labels.logits[rows] = np.stack([start[0, firsts], end[0, lasts]], 1)
            labels.hints[rows] = np.rint(HINT_SCALE * hints).clip(-127, 127).swapaxes(0, 1)
            labels.done[index] = True
            progress(index + 1)


if __name__ == "__main__":
    main()
