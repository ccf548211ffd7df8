"""Starts a model at the weights of another run, whose vocabulary may be smaller."""

import torch
from torch import Tensor, nn

from iterqa_fast.data import WordVectors
from iterqa_fast.runs.folder import RunFolder
from iterqa_fast.runs.rebuilding import load_weights


def inherit_weights(model: nn.Module, vectors: WordVectors, parent: RunFolder) -> None:
    """Gives `model`, which was built on `vectors`, the best weights of `parent`."""
    file, before = parent.weights_file(), parent.read_vectors()
    tensors = parent.read_tensors(file)
    if growth := len(vectors.words) - len(before.words):
        for key, fresh in model.state_dict(keep_vars=True).items():
            old = tensors.get(key, fresh)
            has_a_row_for_each_word = old.dim() and len(old) >= len(before.words)
            if has_a_row_for_each_word and fresh.shape == (len(old) + growth, *old.shape[1:]):
                tensors[key] = _resized_table(old, fresh, before, vectors)
    load_weights(model, tensors, parent.path / file)


def _resized_table(old: Tensor, fresh: Tensor, before: WordVectors, now: WordVectors) -> Tensor:
    """`fresh`, with the rows that `old` has too. Only a user's model stores such a table.

    The rows are the known words, the new ones, any marker, and what the model has added.
    """
    table = fresh.detach().to("cpu", copy=True)
    known = len(before.words) - before.no_answer
    table[:known] = old[:known]
    last = len(old) - len(before.words) + (before.no_answer and now.no_answer)
    if last and fresh.requires_grad:
        table = torch.cat([table[:-last], old[-last:]])
    return table
