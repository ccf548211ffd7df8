"""A batch's passages and questions as the rows of one matrix, for layers that both texts share."""

from torch import Tensor

from ..ops.attention import attention_rows
from ..ops.dropout import dropout_rows
from ..ops.layout import Layout, Ragged


class Pair:
    """The passages' rows, and below them the questions': R = Rp + Rq.

    Attributes:
        layout: of 2B sequences, so that one call of a recurrent layer reads both texts.
        owners: [R], each row's example.
    """

    def __init__(self, at_p: Ragged, at_q: Ragged, layout: Layout, owners: Tensor) -> None:
        self.at_p, self.at_q, self.layout, self.owners = at_p, at_q, layout, owners
        self._rows = [at_p.places.shape[0], at_q.places.shape[0]]

    def split(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """[R, D] -> [Rp, D] and [Rq, D]."""
        p, q = x.split(self._rows)
        return p, q

    def drop(self, x: Tensor, rate: float, per_text: bool) -> Tensor:
        """Dropout. With `per_text` a passage and its question share a mask, so they still match."""
        return dropout_rows(x, rate, self.owners if per_text else None, self.at_p.layout.batch)

    def attend(self, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """For each text's rows, the other's values, weighted by a softmax of the keys' products."""
        p_values, q_values = self.split(values)
        layouts = (self.at_p.layout, self.at_q.layout)
        found = attention_rows(*self.split(keys), *layouts, p_values=p_values, q_values=q_values)
        return found[:2]
