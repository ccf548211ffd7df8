"""What does not depend on the state, torch computes for all real tokens at once.

That part runs under torch's own autograd, on matrices with a row for each token.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from iterqa_kernels.scan.passes import Tokens

from ...reference.scan import stand_ins, with_padding
from .._dispatch.checks import as_array, moved, readable
from ..layout import Layout, grid
from .graph import Node, Step, mapped

_WITH_WEIGHTS = ("mm", "addmm", "embedding", "convolution")


def hoistable(step: Step) -> set[Node]:
    found: set[Node] = set()
    for node in step.nodes:
        is_free = node.name != "state" and found.issuperset(node.operands)
        if is_free and not _spreads(node, step.batch):
            found.add(node)
    return found


def _spreads(node: Node, batch: int) -> bool:
    """Whether each token meets a memory [N, D] here, so that all would take T × N × D."""
    if node.name in ("input", "context", "reshape", *_WITH_WEIGHTS):
        return False
    if node.name in ("bmm", "baddbmm") and any(x.name == "context" for x in node.operands):
        return True
    axes = sum(size > 1 for size in (node.shape[0] // batch, *node.shape[1:]))
    return axes > 1 and node.size > sum(x.size for x in node.operands if x.name != "context")


def needed_by(roots: Iterable[Node], nodes: Sequence[Node], among: set[Node]) -> list[Node]:
    """Those among some nodes that the roots reach through such nodes alone, in their order."""
    wanted = among.intersection(roots)
    for node in reversed(nodes):
        if node in wanted:
            wanted |= among.intersection(node.operands)
    return [node for node in nodes if node in wanted]


class Rows:
    """Takes padded tensors to rows and back.

    Where the host knows the lengths, there are rows for the real tokens alone.
    """

    def __init__(self, xs: Sequence[Tensor], lengths: Tensor | None, real: Tensor) -> None:
        self._xs, self._real, self._inputs = xs, real, dict[int, Tensor]()
        self._places: Tensor | None = None
        (batch, steps), device = real.shape, real.device
        if lengths is None:
            self.tokens = Tokens(grid(batch, steps), batch * steps, has_padding=False)
        elif readable(lengths):
            counts = as_array(lengths)
            places = np.flatnonzero(np.arange(steps) < counts[:, None])
            tables = torch.from_numpy(np.concatenate([places, counts, [0], counts.cumsum()]))
            self._places, own, starts = moved(tables, device).split([len(places), batch, batch + 1])
            self.tokens = Tokens(Layout(batch, steps, 1, 1, own, starts), len(places), False)
        else:
            self.tokens = Tokens(grid(batch, steps, lengths.clone()), batch * steps, True)

    def gathered(self, x: Tensor) -> Tensor:
        """[B, T, ...] -> [R, ...]."""
        if self.tokens.has_padding:
            [x] = with_padding([x], self._real, stand_ins([x], self._real))
        x = x.flatten(0, 1)
        return x if self._places is None else x.index_select(0, self._places)

    def scattered(self, rows: Tensor) -> Tensor:
        """[R, W] -> [B, T, W], with zeros as padding."""
        if self._places is not None:
            padded = rows.new_zeros(self._real.numel(), rows.shape[1])
            rows = padded.index_add_(0, self._places, rows)
        return rows.unflatten(0, self._real.shape)

    def compute(self, step: Step, roots: Sequence[Node]) -> list[Tensor]:
        """Each hoistable node as a matrix [R, W]."""
        known: dict[Node, Tensor] = {}
        calls: dict[int, Any] = {}  # an operator's results have the same arguments
        for node in needed_by(roots, step.nodes, set(step.nodes)):
            if node.operator is None:
                known[node] = self._without_operator(node, known)
                continue
            if id(node.arguments) not in calls:
                named = {k: mapped(x, Node, known.__getitem__) for k, x in node.arguments.items()}
                if "size" in named:
                    named["size"] = self._shape(node)
                calls[id(node.arguments)] = node.operator(**named)
            result = calls[id(node.arguments)]
            known[node] = result if isinstance(result, Tensor) else result[node.output]
        return [known[node].reshape(self.tokens.rows, node.size // step.batch) for node in roots]

    def _shape(self, node: Node) -> list[int]:
        """That of a node for all tokens. One that no operator takes may have no such shape."""
        batch, (first, *rest) = len(self._real), node.shape or (1,)
        if first % batch:
            return [self.tokens.rows, node.size // batch]
        return [first // batch * self.tokens.rows, *rest]

    def _without_operator(self, node: Node, known: dict[Node, Tensor]) -> Tensor:
        (batch, steps), shape = self._real.shape, self._shape(node)
        if node.name == "blank":
            return self._real.new_empty(shape, dtype=node.dtype)
        if node.name == "reshape":
            return known[node.operands[0]].reshape(shape)
        if node.name == "context":  # by way of a grid, whose gradient is summed in a fixed order
            each = node.arguments["self"].reshape(batch, 1, node.size // batch)
            return self.gathered(each.expand(-1, steps, -1)).reshape(shape)
        if node.output not in self._inputs:
            self._inputs[node.output] = self.gathered(self._xs[node.output])
        return self._inputs[node.output]
