"""Trains the built-in reader on SQuAD's answers and the teacher's labels. Run it again to resume.

torchrun --nproc-per-node 2 -m scripts.squad_reader.distil runs/labels runs/squad
"""

import argparse
import dataclasses
import shlex
import sys
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from iterqa_fast import ops
from iterqa_fast.data import Corpus
from iterqa_fast.data.batches import AnyBatch
from iterqa_fast.models.iterative_max import IterativeMax
from iterqa_fast.models.reader import PADDING_LOGIT
from iterqa_fast.reference.masking import length_mask
from iterqa_fast.runs.outputs import holds_run
from iterqa_fast.runs.settings import Settings
from iterqa_fast.training.job import Job, run_job
from iterqa_fast.training.ranks import Ranks
from iterqa_fast.training.signals import Stopped
from iterqa_fast.training.steps import PlainStep
from iterqa_fast.training.trainer import Controls
from scripts.squad_reader import recipe
from scripts.squad_reader.labels import HINT_SCALE, Labels

TEMPERATURE = 2
TEACHERS_SHARE = 0.7  # of the loss on the answer; the rest is the gold span's
HINT_WEIGHT = 5.0  # at first; it falls linearly to zero
HINTS_END = 0.8  # the share of the run at which it gets there
# Which of the labelled layers the student imitates after its encoder, and after each round.
TAUGHT_BY = (slice(0, 1), slice(1, 3), slice(3, 4))

FIRST_WINDOW = 48  # tokens
MARGIN = 8  # the least distance from the middle of an answer to the edge of its window


class Student(nn.Module):
    """A reader, and linear heads that guess the teacher's hints. Only the reader is kept."""

    def __init__(self, reader: IterativeMax, importance: Tensor) -> None:
        super().__init__()
        self.reader, self.importance = reader, importance
        width = 2 * reader.config.hidden_size
        sizes = [importance[layers].numel() for layers in TAUGHT_BY]
        self.heads = nn.ModuleList(nn.Linear(width, size) for size in sizes)

    def forward(self, batch: AnyBatch) -> tuple[Tensor, Tensor, list[Tensor]]:
        """The start and end logits, and the rows [R, 2H] that each round and the pointer got."""
        states: list[Tensor] = []
        reader = self.reader
        hooks = [
            r.register_forward_pre_hook(lambda _, x: states.append(x[0])) for r in reader.rounds
        ]
        hooks.append(
            reader.pointer.register_forward_pre_hook(lambda _, x: states.append(torch.cat(x[:2])))
        )
        start, end = reader(*batch.inputs)
        for hook in hooks:
            hook.remove()
        return start, end, states

    def hint_loss(self, states: list[Tensor], hints: Tensor) -> Tensor:
        """The weighted squared error of the heads, for hints [R, layers, directions]."""
        losses = []
        for head, state, layers in zip(self.heads, states, TAUGHT_BY, strict=True):
            errors = (head(state) - hints[:, layers].flatten(1) / HINT_SCALE).square().mean(0)
            losses.append((errors * self.importance[layers].flatten()).mean())
        return torch.stack(losses).sum()


class Distilling(PlainStep):
    """Steps on random windows round the answers, which widen to whole passages by the end.

    A step on short windows takes half the time, and early in a run it teaches as much.
    """

    def __init__(
        self, folder: Path, model: IterativeMax, corpus: Corpus, settings: Settings, ranks: Ranks
    ) -> None:
        self.labels = Labels(folder, corpus)
        if not self.labels.done.all():
            raise SystemExit(f"{folder} is incomplete. Run `label` on it again.")
        spread = torch.from_numpy(np.load(self.labels.directions)["variances"]).float().sqrt()
        self.progress = 0.0  # the share of the run that is done
        self.student = Student(model, spread / spread.mean(1, keepdim=True))
        super().__init__(self.student, corpus, settings, ranks)

    def __call__(self, step: int) -> float:
        self.progress = step / (self.settings.epochs * self.steps_per_epoch)
        return super().__call__(step)

    def _execute(self, position: int) -> None:
        indices = self._batches[position]
        indices = indices[indices >= 0]
        examples = self.corpus.select(indices)
        growth = self.settings.max_passage_tokens / FIRST_WINDOW
        windows, shifts = in_windows(examples, round(FIRST_WINDOW * growth ** (self.progress**2)))
        batch = windows.batch(range(len(indices)))
        firsts = self.labels.firsts[indices]
        passage_rows = ranges(firsts + shifts, windows.passage_lengths)
        question_rows = ranges(firsts + examples.passage_lengths, examples.question_lengths)

        start, end, states = self.student(batch)
        taught = torch.from_numpy(self.labels.logits[passage_rows]).float()
        loss = TEACHERS_SHARE * soft_loss(start, end, taught, batch.passage_lengths)
        loss += (1 - TEACHERS_SHARE) * ops.span_loss(start, end, batch.starts, batch.ends)
        if self.progress < HINTS_END:
            hints = torch.from_numpy(self.labels.hints[np.r_[passage_rows, question_rows]])
            weight = HINT_WEIGHT * (1 - self.progress / HINTS_END)
            loss += weight * self.student.hint_loss(states, hints)
        self._descend(loss)


def in_windows(examples: Corpus, width: int) -> tuple[Corpus, np.ndarray]:
    """The examples with a random window of each passage that holds its answer, and its start."""
    table = examples.table.numpy().copy()
    offsets, whole, _, _, starts, ends = table.T
    lengths = np.minimum(np.maximum(width, ends - starts + 1), whole)
    shifts = (starts + ends) // 2 - torch.randint(MARGIN, width - MARGIN, [len(table)]).numpy()
    shifts = shifts.clip(np.maximum(0, ends + 1 - lengths), np.minimum(starts, whole - lengths))
    offsets += shifts
    whole[:] = lengths
    starts -= shifts
    ends -= shifts
    return dataclasses.replace(examples, table=torch.from_numpy(table)), shifts


def ranges(firsts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    return np.concatenate([np.arange(first, first + n) for first, n in zip(firsts, lengths)])


def soft_loss(start: Tensor, end: Tensor, taught: Tensor, lengths: Tensor) -> Tensor:
    """The cross-entropy of logits [B, M] against the teacher's [Rp, 2], both softened."""
    padded = torch.full((*start.shape, 2), PADDING_LOGIT)
    padded[length_mask(lengths, start.shape[1])] = taught
    targets = (padded / TEMPERATURE).softmax(1).unbind(2)
    losses = [cross_entropy(x / TEMPERATURE, target) for x, target in zip((start, end), targets)]
    return TEMPERATURE**2 * (losses[0] + losses[1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("labels", type=Path, help="the folder that `label` filled")
    parser.add_argument("out", type=Path, help="the run folder to write")
    parser.add_argument("--train", help="SQuAD's training file, in place of the download")
    given = parser.parse_args()
    job = Job(
        given.out,
        recipe.sources(given.train),
        recipe.CHANGES,
        Controls(device="cpu"),
        resume=holds_run(given.out),
        command=shlex.join(["python", "-m", "scripts.squad_reader.distil", *sys.argv[1:]]),
        step=partial(Distilling, given.labels),
    )
    try:
        run_job(job)
    except Stopped as stop:
        sys.exit(128 + stop.signal)


if __name__ == "__main__":
    main()
