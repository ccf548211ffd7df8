"""One training step, three ways: plain, at static shapes, and replayed as a CUDA graph.

A step depends only on the weights, the optimiser's state and its own number, which fixes its
batch and its dropout masks. That is what lets a run resume bit for bit.
"""

import copy
import math
import warnings
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import numpy as np
import torch
from torch import Tensor, nn

from iterqa_fast import ops
from iterqa_fast.data import Corpus
from iterqa_fast.data.batches import AnyBatch
from iterqa_fast.models.adapter import Adapter
from iterqa_fast.ops._dispatch.precision import matmul_tf32
from iterqa_fast.runs.settings import Settings
from iterqa_fast.training.capturing import graph_obstacle
from iterqa_fast.training.optimizer import Optimizer
from iterqa_fast.training.ranks import Ranks, SharedGradients
from iterqa_kernels.contract import IGNORED

Capacity = tuple[int, int]

_FILLER = -1  # an index that completes a short batch
_AUTOCAST_TYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16}

# A batch's real tokens are rounded up to a multiple of 1/16 (passages) and 1/2 (questions) of its
# padded size. That bounds the number of graphs by 32; SQuAD needs about half a dozen.
_PASSAGE_BUCKETS = 16
_QUESTION_BUCKETS = 2

_STEPS_CUT_AT_ONCE = 32  # cutting takes some twenty small launches, whatever it cuts
_WARMUP_STEPS = 3


class PlainStep:
    """Cuts each batch to its own longest texts. The fastest way on a CPU.

    Attributes:
        totals: the sums of the loss and of the gradient norm since the caller last zeroed them.
            A NaN or an infinity stays in a sum, so nobody has to look after every step.
    """

    def __init__(self, model: nn.Module, corpus: Corpus, settings: Settings, ranks: Ranks) -> None:
        self.model = model
        self.optimizer = Optimizer(model, settings)
        self.corpus = corpus.to(ranks.device)
        self.settings = settings
        self.ranks = ranks
        self.batch_size = min(settings.batch_size, len(corpus))
        self.steps_per_epoch = math.ceil(len(corpus) / (self.batch_size * ranks.count))
        self.totals = torch.zeros(2, device=ranks.device)
        self._shared = SharedGradients(self.optimizer.parameters) if ranks.count > 1 else None
        self._epoch = -1
        self._generators = [torch.default_generator]
        if ranks.device.type == "cuda":
            self._generators.append(torch.cuda.default_generators[ranks.device.index])

    def __call__(self, step: int) -> float:
        """Takes update number `step`, counted from 0, and returns its learning rate."""
        epoch, position = divmod(step, self.steps_per_epoch)
        if epoch != self._epoch:
            self._plan_epoch(epoch)
        rate = self.settings.rate_at(step, self.settings.epochs * self.steps_per_epoch)
        self.optimizer.rate.fill_(rate)
        label = f"{self.settings.seed} {step} {self.ranks.rank}"
        with matmul_tf32(True) if self.settings.precision == "tf32" else nullcontext():
            self._prepare(position)
            for generator in self._generators:
                generator.manual_seed(zlib.crc32(label.encode()))
            self._execute(position)
        if self._shared is not None:
            self._shared.average(self._shares[position])
            self._update(self._shared.loss, self._shared.gradients)
        self.optimizer.average(step)
        return rate

    @contextmanager
    def undone(self) -> Iterator[None]:
        """Steps that are taken inside leave no trace, not even in a batch norm's statistics."""
        weights = copy.deepcopy(self.model.state_dict())
        state = {name: tensor.clone() for name, tensor in self.optimizer.state().items()}
        totals = self.totals.clone()
        yield
        self.model.load_state_dict(weights)
        self.optimizer.restore(state)
        self.totals.copy_(totals)

    def _plan_epoch(self, epoch: int) -> None:
        """Shuffles, and deals every batch out to the ranks: `_batches` is `[steps, B]`."""
        shape = (self.steps_per_epoch, self.ranks.count, self.batch_size)
        order = np.full(math.prod(shape), _FILLER)
        shuffler = np.random.default_rng([self.settings.seed, epoch])
        order[: len(self.corpus)] = shuffler.permutation(len(self.corpus))
        self._batches = order.reshape(shape)[:, self.ranks.rank].copy()
        # The ranks' shares of a short last batch differ. One without examples runs one at share 0.
        sizes = (order.reshape(shape) != _FILLER).sum(axis=2)
        self._shares = (sizes[:, self.ranks.rank] / sizes.sum(axis=1)).tolist()
        self._batches[:, 0] = self._batches[:, 0].clip(min=0)
        self._epoch = epoch

    def _prepare(self, position: int) -> None:
        """Whatever must come before the step's random numbers are seeded."""

    def _execute(self, position: int) -> None:
        indices = self._batches[position]
        self._learn(self.corpus.cut(indices[indices != _FILLER]), None)

    def _learn(self, batch: AnyBatch, capacity: Capacity | None) -> None:
        """All of a step that needs no other rank. This is what a graph captures."""
        batch = self.corpus.with_vectors(batch)
        dtype = _AUTOCAST_TYPES.get(self.settings.precision)
        # Autocast's cache would keep casts made outside a capture alive inside it.
        with torch.autocast(self.ranks.device.type, dtype, dtype is not None, cache_enabled=False):
            start_logits, end_logits = self.model(*batch.inputs, capacity=capacity)
        self._descend(ops.span_loss(start_logits, end_logits, batch.starts, batch.ends))

    def _descend(self, loss: Tensor) -> None:
        finish = self._update if self._shared is None else self._shared.collect
        finish(loss.detach(), self.optimizer.gradients(loss))

    def _update(self, loss: Tensor, gradients: list[Tensor]) -> None:
        torch._foreach_add_(self.totals.unbind(), [loss, self.optimizer.update(gradients)])


class StaticStep(PlainStep):
    """Cuts batches on the device at fixed widths, and never waits for it.

    The host knows every length, so it picks each batch's token capacity from a few buckets.
    """

    def __init__(self, model: nn.Module, corpus: Corpus, settings: Settings, ranks: Ranks) -> None:
        super().__init__(model, corpus, settings, ranks)
        self._widths = (
            int(corpus.passage_lengths.max(initial=1)),
            int(corpus.question_lengths.max(initial=1)),
        )
        # A step's batch arrives by one copy, at addresses that never change.
        sample = self.corpus.cut([0] * self.batch_size, self._widths)
        self._flat_batch = _joined(sample, 1)[0]
        parts = self._flat_batch.split([x.nbytes // self._flat_batch.itemsize for x in sample])
        views = (part.view(x.dtype).view_as(x) for part, x in zip(parts, sample))
        self._batch = type(sample)(*views)

    def _plan_epoch(self, epoch: int) -> None:
        super()._plan_epoch(epoch)
        self._device_batches = torch.from_numpy(self._batches).to(self.ranks.device)
        self._cut_positions = range(0)
        present = self._batches.clip(min=0)
        # A user's model computes on the padding too, so one graph serves all of its batches.
        buckets = (
            (1, 1) if isinstance(self.model, Adapter) else (_PASSAGE_BUCKETS, _QUESTION_BUCKETS)
        )
        passages = _bucket(self.corpus.passage_lengths[present], self._widths[0], buckets[0])
        questions = _bucket(self.corpus.question_lengths[present], self._widths[1], buckets[1])
        self.capacities: list[Capacity] = list(zip(passages, questions))

    def _prepare(self, position: int) -> None:
        if position not in self._cut_positions:
            self._cut_positions = range(position, position + _STEPS_CUT_AT_ONCE)
            self._cut_batches = self._cut(self._device_batches[position : self._cut_positions.stop])
        self._flat_batch.copy_(self._cut_batches[position - self._cut_positions.start])

    def _cut(self, indices: Tensor) -> Tensor:
        """Indices `[steps, B]` -> a row for each step, laid out as `_flat_batch`."""
        batch = self.corpus.cut(indices.flatten().clamp(min=0), self._widths)
        starts = batch.starts.masked_fill(indices.flatten() == _FILLER, IGNORED)
        return _joined(batch._replace(starts=starts), len(indices))

    def _execute(self, position: int) -> None:
        self._learn(self._batch, self.capacities[position])


class GraphedStep(StaticStep):
    """Replays forward, backward, clipping and Adam as one CUDA graph per capacity.

    Among several ranks a graph ends with the gradients, and the all-reduce and the update follow.

    All graphs share one memory pool. That is safe in any order of replay, because whatever
    outlives a step (weights, optimiser state, totals) was allocated outside the pool.
    """

    def __init__(self, model: nn.Module, corpus: Corpus, settings: Settings, ranks: Ranks) -> None:
        super().__init__(model, corpus, settings, ranks)
        self._graphs: dict[Capacity, torch.cuda.CUDAGraph] = {}
        self._stream = torch.cuda.Stream()
        self._pool = torch.cuda.graph_pool_handle()

    def _prepare(self, position: int) -> None:
        super()._prepare(position)
        capacity = self.capacities[position]
        if capacity not in self._graphs:
            self._graphs[capacity] = self._capture(capacity)

    def _execute(self, position: int) -> None:
        self._graphs[self.capacities[position]].replay()

    def _capture(self, capacity: Capacity) -> torch.cuda.CUDAGraph:
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            self._warm_up(capacity)
        torch.cuda.current_stream().wait_stream(self._stream)
        graph = torch.cuda.CUDAGraph()
        # In the default mode, a query by NCCL's watchdog thread would ruin the capture.
        with torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"):
            self._learn(self._batch, capacity)
        return graph

    def _warm_up(self, capacity: Capacity) -> None:
        """Compiles and loads the kernels, which a capture cannot, and then undoes the updates."""
        with self.undone():
            for _ in range(_WARMUP_STEPS):
                self._learn(self._batch, capacity)


def step_class(
    model: nn.Module, corpus: Corpus, device: torch.device, *, graphs: bool
) -> type[PlainStep]:
    """The fastest way to step here. To a user's model, static shapes are only more padding."""
    if device.type != "cuda":
        return PlainStep
    if not isinstance(model, Adapter):
        return GraphedStep if graphs else StaticStep
    if not graphs:
        return PlainStep
    batch = corpus.batch([0, len(corpus) - 1])
    if obstacle := graph_obstacle(model, [x.to(device) for x in batch.inputs]):
        warnings.warn(f"{model.name} trains without CUDA graphs: {obstacle}.", stacklevel=2)
        return PlainStep
    return GraphedStep


def _joined(batch: AnyBatch, steps: int) -> Tensor:
    """The examples of that many steps -> int64 `[steps, ...]`, with each step's bytes in a row."""
    return torch.cat([part.reshape(steps, -1).view(torch.int64) for part in batch], 1)


def _bucket(lengths: np.ndarray, width: int, buckets: int) -> list[int]:
    """For each row of `lengths` `[steps, B]`, the smallest of `buckets` sizes that holds it."""
    granule = math.ceil(lengths.shape[1] * width / buckets)
    return (np.ceil(lengths.sum(axis=1).clip(min=1) / granule).astype(int) * granule).tolist()
