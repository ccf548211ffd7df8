"""The models' way in: padded ids -> word vectors in ragged rows.

In plain PyTorch this is some fifty small operators, which on a GPU are as many launches.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from iterqa_kernels.contract import EmbedCall, EmbedInputs, EmbedSpec, Layout

from ._dispatch import backends, probes
from ._dispatch.gate import TensorType
from ._dispatch.op import Op, Signature
from .layout import Ragged, ragged


class Texts(NamedTuple):
    """A batch's passages or its questions."""

    ids: Tensor  # [B, T] int32 or int64
    lengths: Tensor  # [B] int64
    capacity: int | None  # the number of rows, as `ragged` takes it


def _signature(backend: str, spec: EmbedSpec, inputs: EmbedInputs, save: bool) -> Signature:
    vectors, batch = inputs.vectors, inputs.p_ids.shape[0]
    lengths, starts = ((batch,), torch.int64), ((batch + 1,), torch.int64)
    given: list[TensorType] = [(vectors.shape, vectors.dtype)]
    filled: list[TensorType] = []
    for ids, rows in zip((inputs.p_ids, inputs.q_ids), spec):
        given += [((batch, ids.shape[1]), ids.dtype), lengths]
        filled += [((rows, vectors.shape[1]), vectors.dtype), lengths, starts]
        filled += [((rows,), torch.int64)]
    return Signature(given, filled)


def _probe(batch: probes.Batch) -> probes.Problem:
    size, m, n = batch.sizes
    ids = torch.arange(size * m, device=batch.p_lengths.device).view(size, m)
    passages = Texts(ids, batch.p_lengths, int(batch.p_lengths.sum()) + 7)
    questions = Texts(ids[:, :n], batch.q_lengths, int(batch.q_lengths.sum()) + 7)

    def function(vectors: Tensor) -> list[Any]:
        both = embed(vectors.detach(), passages, questions)
        return [x for rows, at in both for x in (rows, at.places, at.layout.starts)]

    return probes.Problem(function, batch.random(0.5, (size * m - 9, probes.WIDTH)))


_op = Op("embed", EmbedCall, _signature, lambda spec, inputs: None, _probe)


def _plain(vectors: Tensor, texts: Texts) -> tuple[Tensor, Ragged]:
    at = ragged(texts.lengths, texts.ids.shape[1], texts.capacity)
    ids = at.gather(texts.ids).clamp(max=vectors.shape[0] - 1)
    return torch.nn.functional.embedding(ids, vectors), at


def embed(vectors: Tensor, passages: Texts, questions: Texts) -> list[tuple[Tensor, Ragged]]:
    """For the passages and for the questions: their rows [R, E], and where these lie.

    An id past the last of the vectors [V, E] takes the last one. A spare row takes the first.
    """
    both = (passages, questions)
    inputs = EmbedInputs(vectors, passages.ids, passages.lengths, questions.ids, questions.lengths)
    backend = backends.choose("embed", vectors.device, vectors.dtype, tensors=inputs)
    if backend == "reference" or vectors.requires_grad or not passages.ids.shape[0]:
        return [_plain(vectors, texts) for texts in both]
    spec = EmbedSpec(*(t.ids.numel() if t.capacity is None else t.capacity for t in both))
    outputs = _op(backend, spec, inputs)
    return [
        (
            rows,
            Ragged(Layout(texts.ids.shape[0], texts.ids.shape[1], 1, 1, lengths, starts), places),
        )
        for texts, (rows, lengths, starts, places) in zip(both, (outputs[:4], outputs[4:]))
    ]
