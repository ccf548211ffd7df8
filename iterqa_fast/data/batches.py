"""What a corpus hands to a model and its loss."""

from typing import NamedTuple

from torch import Tensor


class ModelInputs(NamedTuple):
    """A model's arguments, in order. All int64: ids `[B,M]` and `[B,N]`, lengths `[B]`."""

    passage_ids: Tensor
    passage_lengths: Tensor
    question_ids: Tensor
    question_lengths: Tensor


class Batch(NamedTuple):
    """A model's inputs, and the first and last token of each gold span, int64 `[B]`."""

    passage_ids: Tensor
    passage_lengths: Tensor
    question_ids: Tensor
    question_lengths: Tensor
    starts: Tensor
    ends: Tensor

    @property
    def inputs(self) -> ModelInputs:
        return ModelInputs(
            self.passage_ids, self.passage_lengths, self.question_ids, self.question_lengths
        )


class SpeltBatch(NamedTuple):
    """A `Batch`, and each token's spelling: uint8 `[B,M,LETTERS]` and `[B,N,LETTERS]`."""

    passage_ids: Tensor
    passage_lengths: Tensor
    question_ids: Tensor
    question_lengths: Tensor
    starts: Tensor
    ends: Tensor
    passage_spellings: Tensor
    question_spellings: Tensor

    @property
    def inputs(self) -> tuple[Tensor, ...]:
        return (*Batch(*self[:6]).inputs, self.passage_spellings, self.question_spellings)


class VectorBatch(NamedTuple):
    """A `SpeltBatch`, and each token's vector: float32 `[B,M,E]` and `[B,N,E]`, 0 at padding."""

    passage_ids: Tensor
    passage_lengths: Tensor
    question_ids: Tensor
    question_lengths: Tensor
    starts: Tensor
    ends: Tensor
    passage_spellings: Tensor
    question_spellings: Tensor
    passage_vectors: Tensor
    question_vectors: Tensor

    @property
    def inputs(self) -> tuple[Tensor, ...]:
        return (*self[:4], *self[6:])


AnyBatch = Batch | SpeltBatch | VectorBatch
