"""Builds the layouts that tell a kernel where each token lies, and converts between them."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from iterqa_kernels.contract import Layout

from ..reference.masking import length_mask
from ._dispatch.checks import Integers, as_array, counted_lengths, moved, readable


def grid(
    batch: int, steps: int, lengths: Tensor | None = None, *, mask: Tensor | None = None
) -> Layout:
    """The rows of a padded, batch-first tensor whose first two dimensions are flattened."""
    return Layout(batch, steps, steps, 1, lengths, mask=None if mask is None else mask.flatten())


def padded(name: str, lengths: Integers | None, x: Tensor, *, batch_first: bool = True) -> Layout:
    """The grid of x [B, T, D], or [T, B, D], with a caller's lengths, which are checked."""
    batch, steps = x.shape[:2] if batch_first else (x.shape[1], x.shape[0])
    strides = (steps, 1) if batch_first else (1, batch)
    if lengths is None:
        return Layout(batch, steps, *strides)
    lengths, tokens = counted_lengths(name, lengths, batch, steps, x.device)
    return Layout(batch, steps, *strides, lengths, tokens=tokens)


def packed(batch_sizes: Tensor, rows: int, device: torch.device) -> Layout:
    """The rows of a PackedSequence, in its sorted order. Costs one upload."""
    if batch_sizes.dtype != torch.int64:
        raise TypeError(f"batch_sizes must be int64; got {batch_sizes.dtype}")
    sizes = as_array(batch_sizes)
    if sizes.ndim != 1 or not len(sizes) or sizes[-1] < 0 or (sizes[1:] > sizes[:-1]).any():
        raise ValueError(f"batch_sizes must be positive and never grow; got {batch_sizes}")
    if sizes.sum() != rows:
        raise ValueError(
            f"the PackedSequence's batch_sizes add up to {sizes.sum()} but its data has {rows} "
            "rows; was it packed with a length greater than the padded length?"
        )
    batch = int(sizes[0])
    lengths = (-sizes).searchsorted(-np.arange(batch))
    both = moved(torch.from_numpy(np.concatenate([lengths, sizes.cumsum() - sizes])), device)
    return Layout(batch, len(sizes), lengths=both[:batch], step_offsets=both[batch:])


class Padder:
    """Takes rows in any layout to the padded, batch-first form of the reference, and back.

    Each way is a view or a scatter, whose backward pass is a gather. That of indexing would sort.
    """

    def __init__(self, layout: Layout, rows: Tensor) -> None:
        batch, steps, device = layout.batch, layout.steps, rows.device
        self._layout, self._shape = layout, rows.shape[:-1]
        lengths = layout.lengths
        if lengths is None:
            lengths = torch.full([batch], steps, dtype=torch.int64, device=device)
        self.lengths = lengths.clamp(0, steps)
        self.mask = length_mask(self.lengths, steps)
        self._is_grid = layout.starts is None and layout.step_offsets is None
        if not self._is_grid:
            b, t = torch.arange(batch, device=device), torch.arange(steps, device=device)
            first = b if layout.starts is None else layout.starts[:-1]
            offsets = t if layout.step_offsets is None else layout.step_offsets
            # Padding goes to one spare row either way, which is dropped.
            count = rows.shape[0]
            self._rows = torch.where(self.mask, first[:, None] + offsets, count).flatten()
            places = torch.arange(batch * steps, device=device)
            spare = torch.full([count + 1], batch * steps, dtype=places.dtype, device=device)
            self._places = spare.index_copy(0, self._rows, places)[:-1]
        if layout.mask is not None:  # as numbers, since ONNX Runtime cannot select among bools
            self.mask = self.pad(layout.mask[:, None].int())[..., 0].bool()

    def pad(self, rows: Tensor) -> Tensor:
        """[R, D] -> [B, T, D], with zeros as padding. A grid's rows may have two dimensions."""
        batch, steps, width = self._layout.batch, self._layout.steps, rows.shape[-1]
        if not self._is_grid:
            padded = _scattered(rows, self._places, batch * steps).view(batch, steps, width)
        elif self._layout.step_stride == 1:
            padded = rows.reshape(batch, steps, width)
        else:
            padded = rows.reshape(steps, batch, width).transpose(0, 1)
        return padded.masked_fill(~self.mask[..., None], 0)

    def unpad(self, padded: Tensor) -> Tensor:
        """[B, T, D] -> rows shaped as those that the padder was made for, zero at padding."""
        padded = padded.masked_fill(~self.mask[..., None], 0)
        if not self._is_grid:
            return _scattered(padded.flatten(0, 1), self._rows, self._shape[0])
        rows = padded if self._layout.step_stride == 1 else padded.transpose(0, 1)
        return rows.contiguous().view(*self._shape, padded.shape[2])


def _scattered(rows: Tensor, places: Tensor, count: int) -> Tensor:
    return rows.new_zeros(count + 1, rows.shape[1]).index_copy(0, places, rows)[:-1]


class Ragged(NamedTuple):
    """Sequences laid end to end, with the way back to their padded form."""

    layout: Layout
    places: Tensor  # [R]: each row's b * steps + t; batch * steps for a spare row

    def owners(self) -> Tensor:
        """[R]: each row's sequence, or any sequence for a spare row."""
        return (self.places // max(self.layout.steps, 1)).clamp(max=self.layout.batch - 1)

    def gather(self, padded: Tensor) -> Tensor:
        """[B, T] -> [R]. Spare rows get zero."""
        return torch.nn.functional.pad(padded.flatten(), (0, 1))[self.places]

    def scatter(self, rows: Tensor, fill: float) -> Tensor:
        """[K, R] -> [K, B, T], with `fill` as padding."""
        count, batch, steps = rows.shape[0], self.layout.batch, self.layout.steps
        padded = rows.new_full((count, batch * steps + 1), fill).index_copy_(1, self.places, rows)
        return padded[:, :-1].view(count, batch, steps)


def ragged(lengths: Tensor, steps: int, capacity: int | None = None) -> Ragged:
    """Lay sequences end to end in `capacity` rows, which must hold all their tokens.

    By default there is no spare row if the lengths are on the host, and room for every padded
    position if they are not. Spare rows are shared out evenly, since their owners zero them.
    """
    batch = lengths.shape[0]
    lengths = lengths.clamp(0, steps)
    starts = torch.nn.functional.pad(lengths.cumsum(0), (1, 0))
    exact = capacity is None and torch.jit.is_tracing()  # ONNX has NonZero, but no searchsorted.
    if readable(lengths):
        tokens = int(starts[-1])
        if capacity is not None and capacity < tokens:
            raise ValueError(f"capacity must hold the batch's {tokens} tokens; got {capacity}")
        exact = capacity in (None, tokens)
    if exact:
        places = length_mask(lengths, steps).flatten().nonzero()[:, 0]
        return Ragged(Layout(batch, steps, lengths=lengths, starts=starts), places)
    capacity = batch * steps if capacity is None else capacity
    spare = (capacity - starts[-1]).clamp(min=0)
    shares = torch.arange(batch + 1, device=lengths.device) * spare // max(batch, 1)
    starts = (starts + shares).clamp(max=capacity)
    rows = torch.arange(capacity, device=lengths.device)
    owners = torch.searchsorted(starts, rows, right=True) - 1
    t = rows - starts[owners]
    places = torch.where(t < lengths[owners], owners * steps + t, batch * steps)
    return Ragged(Layout(batch, steps, lengths=lengths, starts=starts), places)
