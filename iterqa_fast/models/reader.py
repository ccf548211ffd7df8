"""What all models share: the frozen embedding, and the way in and out.

Between the embedding and the logits a batch is ragged: one row for each real token.
"""

import warnings

import torch
from torch import Tensor, nn

from ..ops import matches
from ..ops._dispatch import compat
from ..ops._dispatch.checks import Integers, check_tensor, counted_lengths
from ..ops.attention import attention_rows, weights_of_rows
from ..ops.dropout import dropout_rows
from ..ops.embed import Texts, embed
from ..ops.layout import Ragged
from ..ops.pair import Text, pair_up
from .config import Config
from .pair import Pair
from .rich_inputs import LETTERS, RichInputs

PADDING_LOGIT = -1e30
"""Finite, yet of no weight in a softmax."""

Maps = dict[str, Tensor] | None
"""Where a model leaves its passage-to-question weights, when they are wanted."""


class SpanModel(nn.Module):
    """A model that points at an answer. An id of V or more is an unknown word: a zero vector."""

    vectors: Tensor

    def __init__(self, word_vectors: Tensor, config: Config) -> None:
        super().__init__()
        check_tensor("word_vectors", word_vectors, ["V", "E"])
        self.config = config
        words, width = word_vectors.shape
        self.input_size = width + matches.width(config.match_features, False)
        if config.rich_inputs:
            self.inputs = RichInputs(config, words, width)
            self.input_size = self.inputs.width
        vectors = nn.functional.pad(word_vectors.detach().float(), (0, 0, 0, 1))
        self.register_buffer("vectors", vectors, persistent=False)

    @property
    def reads_spellings(self) -> bool:
        """Whether the model needs its tokens as they were written."""
        return self.config.reads_spellings

    def read(self, p: Tensor, q: Tensor, at_p: Ragged, at_q: Ragged, maps: Maps) -> Tensor:
        """The passages' and the questions' rows -> start and end logits [Rp, 2]."""
        raise NotImplementedError

    def read_pair(self, x: Tensor, pair: Pair, maps: Maps) -> Tensor:
        """The same for the rows of both texts in one matrix."""
        return self.read(*pair.split(x), pair.at_p, pair.at_q, maps)

    def forward(
        self,
        passage_ids: Tensor,
        passage_lengths: Integers,
        question_ids: Tensor,
        question_lengths: Integers,
        passage_spellings: Tensor | None = None,
        question_spellings: Tensor | None = None,
        *vectors: Tensor,
        capacity: tuple[int, int] | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Ids [B, M] and [B, N], lengths [B] -> start and end logits [B, M], -1e30 at padding.

        The spellings, uint8 [B, M, 16] and [B, N, 16], are for a model that reads characters.
        `vectors`, [B, M, E] and [B, N, E], stand in for those that the ids would look up.
        `capacity` fixes the number of passage and of question rows, and with it every shape, as
        a CUDA graph needs. Each must hold the batch's real tokens.
        """
        inputs = (passage_ids, passage_lengths, question_ids, question_lengths)
        spellings = (passage_spellings, question_spellings)
        logits, at_p = self._logits(*inputs, *spellings, vectors, capacity, None)
        logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
        start, end = at_p.scatter(logits.T, PADDING_LOGIT)
        return start, end

    def attention_maps(
        self,
        passage_ids: Tensor,
        passage_lengths: Integers,
        question_ids: Tensor,
        question_lengths: Integers,
        passage_spellings: Tensor | None = None,
        question_spellings: Tensor | None = None,
        *vectors: Tensor,
    ) -> dict[str, Tensor]:
        """Each round's passage-to-question weights [B, M, N], by name and in order."""
        maps: dict[str, Tensor] = {}
        inputs = (passage_ids, passage_lengths, question_ids, question_lengths)
        self._logits(*inputs, passage_spellings, question_spellings, vectors, None, maps)
        return maps

    def choose_tuned_words(self, frequencies: Tensor) -> None:
        """Makes `tuned_words` train the most frequent words, given a count [V] for each."""
        if self.config.rich_inputs and self.inputs.tuned is not None:
            self.inputs.tuned.choose(frequencies)

    def drop(self, x: Tensor, at: Ragged) -> Tensor:
        rate = self.config.dropout
        if not (self.training and rate):
            return x
        owners = at.owners() if self.config.dropout_per_text else None
        return dropout_rows(x, rate, owners, at.layout.batch)

    def _logits(
        self,
        p_ids: Tensor,
        p_lengths: Integers,
        q_ids: Tensor,
        q_lengths: Integers,
        p_spellings: Tensor | None,
        q_spellings: Tensor | None,
        vectors: tuple[Tensor, ...],
        capacity: tuple[int, int] | None,
        maps: Maps,
    ) -> tuple[Tensor, Ragged]:
        """The logits [Rp, 2], and where their rows lie."""
        p_rows, q_rows = capacity or (None, None)
        passages = self._checked("passage", p_ids, p_lengths, p_rows)
        questions = self._checked("question", q_ids, q_lengths, q_rows)
        if p_ids.shape[0] != q_ids.shape[0]:
            raise ValueError(f"got {p_ids.shape[0]} passages but {q_ids.shape[0]} questions")
        (p, at_p), (q, at_q) = embed(self.vectors, passages, questions)
        if vectors:
            self._check_vectors(vectors, p_ids, q_ids)
            p, q = (_rows(x, at).to(p.dtype) for x, at in zip(vectors, (at_p, at_q)))
        config = self.config
        kinds = {"word_matches": config.match_features, "spelling_matches": config.spelling_matches}
        if config.rich_inputs:
            p_text, q_text = Text(p, at_p, p_ids), Text(q, at_q, q_ids)
            if config.reads_spellings:
                p_text = Text(p, at_p, p_ids, _checked_spellings("passage", p_spellings, p_ids))
                q_text = Text(q, at_q, q_ids, _checked_spellings("question", q_spellings, q_ids))
            tokens = pair_up(p_text, q_text, **kinds)
            pair = Pair(at_p, at_q, tokens.layout, tokens.owners)
            x = self.inputs(tokens, pair, fixed_shapes=passages.capacity is not None)
            return self.read_pair(x, pair, maps), at_p
        p, q = self.drop(p, at_p), self.drop(q, at_q)
        if config.match_features:  # The texts stay apart, so none of their columns are joined.
            tokens = pair_up(Text(p[:, :0], at_p, p_ids), Text(q[:, :0], at_q, q_ids), **kinds)
            assert tokens.matches is not None
            p_found, q_found = tokens.matches.split([p.shape[0], q.shape[0]])
            p, q = torch.cat([p, p_found], 1), torch.cat([q, q_found], 1)
        return self.read(p, q, at_p, at_q, maps), at_p

    def _checked(self, text: str, ids: Tensor, lengths: Integers, rows: int | None) -> Texts:
        if not isinstance(ids, Tensor) or ids.dtype not in (torch.int32, torch.int64):
            got = ids.dtype if isinstance(ids, Tensor) else type(ids).__name__
            raise TypeError(f"{text}_ids must be an int64 or int32 tensor; got {got}")
        if ids.dim() != 2:
            raise ValueError(f"{text}_ids must have shape [B, T]; got {list(ids.shape)}")
        if ids.device != self.vectors.device:
            raise ValueError(
                f"{text}_ids is on {ids.device} but the model on {self.vectors.device}"
            )
        batch, steps = ids.shape
        lengths, tokens = counted_lengths(f"{text}_lengths", lengths, batch, steps, ids.device)
        if rows is None and ids.is_cuda and tokens >= 0:  # they came from the host: no spare rows
            rows = tokens
        return Texts(ids, lengths, rows)

    def _check_vectors(self, vectors: tuple[Tensor, ...], p_ids: Tensor, q_ids: Tensor) -> None:
        if len(vectors) != 2:
            raise TypeError(f"expected passage_vectors and question_vectors; got {len(vectors)}")
        for text, given, ids in zip(("passage", "question"), vectors, (p_ids, q_ids)):
            check_tensor(f"{text}_vectors", given, (*ids.shape, self.vectors.shape[1]))


def _rows(vectors: Tensor, at: Ragged) -> Tensor:
    """[B, T, E] -> [R, E], with zeros in spare rows. Unlike `at.gather`, it copies no padding."""
    padded = vectors.flatten(0, 1)
    spare = at.places == padded.shape[0]
    return padded.index_select(0, at.places.masked_fill(spare, 0)).masked_fill_(spare[:, None], 0)


def _checked_spellings(text: str, spellings: Tensor | None, ids: Tensor) -> Tensor:
    name, shape = f"{text}_spellings", (*ids.shape, LETTERS)
    if spellings is None:
        if not compat.is_traced():
            warnings.warn(
                f"This model reads characters, but got no {name}, so it sees words without "
                "letters. Make them with iterqa_fast.data.spell.",
                stacklevel=2,
            )
        return ids.new_zeros(shape, dtype=torch.uint8)
    if not isinstance(spellings, Tensor) or spellings.dtype != torch.uint8:
        got = spellings.dtype if isinstance(spellings, Tensor) else type(spellings).__name__
        raise TypeError(f"{name} must be a uint8 tensor; got {got}")
    if spellings.shape != shape or spellings.device != ids.device:
        raise ValueError(
            f"{name} must have shape {list(shape)} on {ids.device}; "
            f"got {list(spellings.shape)} on {spellings.device}"
        )
    return spellings


def attend_and_join(
    p: Tensor, q: Tensor, at_p: Ragged, at_q: Ragged, maps: Maps, *, both: bool = False
) -> tuple[Tensor, Tensor]:
    """[P; C_P] and, with `both`, [Q; C_Q], for the unscaled scores P Qᵀ."""
    keys = (p, q, at_p.layout, at_q.layout)
    if maps is not None:
        maps[f"round {len(maps) + 1}"] = weights_of_rows(*keys)[0]
    return attention_rows(*keys, both=both, join=True)[:2]
