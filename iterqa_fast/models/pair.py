"""A batch's passages and questions as the rows of one matrix, for layers that both texts share."""

import torch
from torch import Tensor

from ..ops.attention import attention_rows
from ..ops.dropout import dropout_rows
from ..ops.embed import Texts
from ..ops.layout import Layout, Ragged


class Pair:
    """The passages' rows, and below them the questions': R = Rp + Rq.

    Attributes:
        layout: of 2B sequences, so that one call of a recurrent layer reads both texts.
        owners: [R], each row's example.
    """

    def __init__(self, at_p: Ragged, at_q: Ragged) -> None:
        self.at_p, self.at_q = at_p, at_q
        self._rows = [at_p.places.shape[0], at_q.places.shape[0]]
        p, q = at_p.layout, at_q.layout
        assert p.lengths is not None and p.starts is not None  # noqa: PT018
        assert q.lengths is not None and q.starts is not None  # noqa: PT018
        lengths = torch.cat([p.lengths, q.lengths])
        starts = torch.cat([p.starts, q.starts[1:] + self._rows[0]])
        # The greater of the two, written so that a trace does not freeze which that is.
        steps = (p.steps + q.steps + abs(p.steps - q.steps)) // 2
        self.layout = Layout(2 * p.batch, steps, lengths=lengths, starts=starts)
        self.owners = torch.cat([at_p.owners(), at_q.owners()])
        self._places = torch.cat([at_p.places, at_q.places + p.batch * p.steps])

    def gather(self, p: Tensor, q: Tensor) -> Tensor:
        """[B, M, K] and [B, N, K] -> [R, K]. A spare row gets zeros, or some token's values."""
        tokens = torch.cat([p.flatten(0, 1), q.flatten(0, 1), q.new_zeros(1, q.shape[2])])
        return tokens.index_select(0, self._places)

    def ids(self, p: Texts, q: Texts) -> Tensor:
        """[R]: each row's word."""
        return self.gather(p.ids[:, :, None], q.ids[:, :, None])[:, 0]

    def split(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """[R, D] -> [Rp, D] and [Rq, D]."""
        p, q = x.split(self._rows)
        return p, q

    def drop(self, x: Tensor, rate: float, per_text: bool) -> Tensor:
        """Dropout. With `per_text` a passage and its question share a mask, so they still match."""
        return dropout_rows(x, rate, self.owners if per_text else None, self.at_p.layout.batch)

    def attend(self, keys: Tensor, values: Tensor) -> Tensor:
        """For each row, the other text's values, weighted by a softmax of the keys' products."""
        p_values, q_values = self.split(values)
        layouts = (self.at_p.layout, self.at_q.layout)
        found = attention_rows(*self.split(keys), *layouts, p_values=p_values, q_values=q_values)
        return torch.cat(found[:2])
