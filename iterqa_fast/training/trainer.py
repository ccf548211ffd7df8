"""The training loop: steps, logging, scoring and checkpoints."""

import dataclasses
import math
import time
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from iterqa_fast import ops
from iterqa_fast.answering.decoding import predict
from iterqa_fast.console import Terminal, clock
from iterqa_fast.data import Corpus
from iterqa_fast.errors import InputError
from iterqa_fast.runs.folder import RunFolder
from iterqa_fast.runs.layout import BEST, CONFIG, LATEST, TRAINER_PREFIX
from iterqa_fast.runs.metrics import MetricsLog
from iterqa_fast.runs.rebuilding import load_weights
from iterqa_fast.runs.record import Record
from iterqa_fast.runs.summary import write_summary
from iterqa_fast.training.scoring import describe_scores, score
from iterqa_fast.training.signals import StopRequest
from iterqa_fast.training.steps import PlainStep

# Several ranks must stop and save at the same step. They confer this often.
_STEPS_BETWEEN_VOTES = 10


@dataclass(frozen=True)
class Controls:
    """What may differ between a run's processes, because it does not change what is learnt."""

    max_steps: int | None = None
    checkpoint_minutes: float = 3.0
    log_every: int = 50
    tensorboard: bool = False
    graphs: bool = True
    device: str | None = None

    def __post_init__(self) -> None:
        steps = {"max_steps": 1 if self.max_steps is None else self.max_steps}
        for name, value in (steps | {"log_every": self.log_every}).items():
            if type(value) is not int or value < 1:
                raise InputError(f"{name} must be a whole number above 0, got {value!r}.")
        minutes = self.checkpoint_minutes
        if not (isinstance(minutes, int | float) and minutes >= 0):
            raise InputError(f"checkpoint_minutes must be 0 or more, got {minutes!r}.")


class Trainer:
    """Takes a run from its last checkpoint to its end, to `max_steps` or to a signal."""

    def __init__(
        self,
        model: nn.Module,
        take_step: PlainStep,
        scored: dict[str, Corpus],
        max_answer_tokens: int,
        folder: RunFolder,
        controls: Controls,
        terminal: Terminal,
    ) -> None:
        self.model = model
        self.take_step = take_step
        self.scored = scored
        self.max_answer_tokens = max_answer_tokens
        self.folder = folder
        self.controls = controls
        self.terminal = terminal
        self.ranks = take_step.ranks
        self.optimizer = take_step.optimizer
        self.epochs = take_step.settings.epochs
        self.record = Record()
        self.last_step = self.epochs * take_step.steps_per_epoch
        if controls.max_steps is not None:
            self.last_step = min(self.last_step, controls.max_steps)
        self._log: MetricsLog | None = None
        self._loss: float | None = None
        self._rate = 0.0
        self.backends: dict[str, set[str]] = {}

    def restore(self) -> None:
        """Continues from the latest checkpoint. Only the writing rank needs to see the folder."""
        saved = None
        if self.ranks.writes and self.folder.has(LATEST):
            saved = (self.folder.read_record(LATEST), self.folder.read_tensors(LATEST))
        saved = self.ranks.gather(saved)[0]
        if saved is None:
            return
        record, tensors = saved
        load_weights(self.model, tensors, self.folder.path / LATEST)
        state = self.optimizer.state()
        with self.folder.reading(LATEST):
            for name, live in state.items():
                if tensors[TRAINER_PREFIX + name].shape != live.shape:
                    raise ValueError(f"{name} does not fit the model in {CONFIG}")
            self.record = Record(**record)
        self.optimizer.restore({name: tensors[TRAINER_PREFIX + name] for name in state})
        self.terminal.say(f"Resuming after step {self.record.step:,}.")

    def rehearse(self) -> None:
        """Takes the next step, undoes it, and answers a question, all without touching the folder.

        A back end that cannot run, or a batch that does not fit into memory, fails here.
        """
        if self.record.step < self.last_step:
            with self.take_step.undone(), ops.record_backends() as self.backends:
                self.take_step(self.record.step)
        for corpus in self.scored.values():
            predict(self.model.eval(), corpus.select([0]).to(self.ranks.device))
        self.model.train()

    def run(self, process: dict[str, Any]) -> int:
        """Trains, and returns the number of the signal that stopped it, or 0."""
        record = self.record
        resumed = {"first_step": record.step} if record.processes else {}
        record.processes.append(process | resumed)
        self._first_step = self._logged_step = record.step
        self._started_at = self._timed_at = self._saved_at = time.monotonic()
        self._saved_record = dataclasses.replace(record) if record.step else None
        if self.ranks.writes:
            tensorboard = self.controls.tensorboard
            self._log = MetricsLog(self.folder, record.metrics_lines, tensorboard=tensorboard)
        try:
            with StopRequest() as request:
                return self._loop(request)
        finally:
            self.terminal.end_progress()
            if self._log is not None:
                self._log.close()

    def _loop(self, request: StopRequest) -> int:
        record = self.record
        self.model.train()
        signal = 0
        while not signal:
            # An earlier release's run may resume with fewer questions, and so past an epoch's end.
            finished = min(record.step // self.take_step.steps_per_epoch, self.epochs)
            while record.scored_epochs < finished:
                self._end_epoch()
            if record.step >= self.last_step:
                break
            self._step()
            signal, checkpoint_due = self._vote(request)
            if checkpoint_due:
                self._checkpoint()
        self._log_steps()
        if not (signal or record.scores or record.best_f1 is not None):
            # Stopped within the first epoch: these are the weights that `load` will take.
            self._score("partial", f"Step {record.step:,}")
        if record != self._saved_record:
            self._checkpoint()
        return signal

    def _step(self) -> None:
        record = self.record
        self._rate = self.take_step(record.step)
        record.step += 1
        record.scores = {}
        if record.step % self.controls.log_every == 0:
            self._log_steps()
        if self.terminal.wants_progress():
            self._show_progress()

    def _vote(self, request: StopRequest) -> tuple[int, bool]:
        """The signal that any rank has had, and whether a checkpoint is due."""
        if self.ranks.count > 1 and self.record.step % _STEPS_BETWEEN_VOTES:
            return 0, False
        due = time.monotonic() - self._saved_at >= 60 * self.controls.checkpoint_minutes
        signals, dues = zip(*self.ranks.gather((request.signal, due)))
        return max(signals), dues[0]

    def _show_progress(self) -> None:
        step, per_epoch = self.record.step, self.take_step.steps_per_epoch
        pace = (time.monotonic() - self._started_at) / (step - self._first_step)
        speed = len(self.take_step.corpus) / per_epoch / pace
        loss = "" if self._loss is None else f"loss {self._loss:.3f}, "
        self.terminal.progress(
            f"Epoch {math.ceil(step / per_epoch)}/{self.epochs}, step {step:,}: {loss}"
            f"{speed:,.0f} questions/s, {clock(pace * (self.last_step - step))} left",
            step / self.last_step,
        )

    def _log_steps(self) -> None:
        """Reads the sums since the last call. This is the loop's only wait for the device."""
        first, last = self._logged_step + 1, self.record.step
        if last < first:
            return
        losses, norms = zip(*self.ranks.gather(self.take_step.totals.tolist()))
        self.take_step.totals.zero_()
        count = (last - first + 1) * self.ranks.count
        loss, norm = sum(losses) / count, sum(norms) / count
        if not math.isfinite(loss + norm):
            what = "gradient" if math.isfinite(loss) else "loss"
            raise self._diverged(f"The {what} was not finite within steps {first:,} to {last:,}.")
        self._logged_step = last
        self._loss = loss
        self._add_metrics("train", {"loss": loss, "grad_norm": norm, "learning_rate": self._rate})

    def _diverged(self, cause: str) -> InputError:
        kept = "No checkpoint had been written yet."
        if self._saved_record is not None:
            kept = f"The checkpoint of step {self._saved_record.step:,} is intact."
        return InputError(
            f"{cause} {kept} Start again with a lower --learning-rate or in float32 --precision."
        )

    def _add_metrics(self, kind: str, values: dict[str, float]) -> None:
        record = self.record
        now = time.monotonic()
        record.seconds += now - self._timed_at
        record.epochs = round(record.step / self.take_step.steps_per_epoch, 4)
        self._timed_at = now
        if self._log is not None:
            row = {"epoch": record.epochs, "seconds": round(record.seconds, 3), **values}
            self._log.add(kind, record.step, row)
            record.metrics_lines = self._log.lines

    def _score(self, kind: str, label: str) -> None:
        self._require_finite_weights()
        self.ranks.share_buffers(self.model)
        with self.optimizer.averaged():
            scores, threshold = score(
                self.model.eval(), self.scored, self.ranks, self.max_answer_tokens
            )
        self.model.train()
        self.record.scores, self.record.no_answer_threshold = scores, threshold
        keys = ("f1", "exact_match")
        self._add_metrics(kind, {f"{n}_{key}": scores[n][key] for n in scores for key in keys})
        loss = "" if self._loss is None else f"loss {self._loss:.3f}"
        results = "; ".join(filter(None, [loss, describe_scores(scores)]))
        self.terminal.say(f"{label} after {clock(self.record.seconds)}: {results}")

    def _end_epoch(self) -> None:
        record = self.record
        self._log_steps()
        if self._saved_record is None:
            self._checkpoint()  # Best weights without a checkpoint could not be resumed.
        record.scored_epochs += 1
        self._score("epoch", f"Epoch {record.scored_epochs}/{self.epochs}")
        judge = record.scores.get("holdout") or record.scores.get("dev")
        if judge and (record.best_f1 is None or judge["f1"] >= record.best_f1):
            record.best_f1 = judge["f1"]
            # Before the checkpoint: after a kill between the two, resuming repeats this.
            self._save(BEST, {})
        self._checkpoint()

    def _checkpoint(self) -> None:
        self._log_steps()
        self._require_finite_weights()
        self._save(LATEST, {TRAINER_PREFIX + k: t for k, t in self.optimizer.state().items()})
        self._saved_record = dataclasses.replace(self.record)
        if self.ranks.writes:
            write_summary(self.folder)
        self._saved_at = time.monotonic()

    def _require_finite_weights(self) -> None:
        if not torch.stack([p.isfinite().all() for p in self.optimizer.parameters]).all():
            raise self._diverged(f"The weights were not finite after step {self.record.step:,}.")

    def _save(self, name: str, extra: dict[str, Tensor]) -> None:
        if self.ranks.writes:
            with self.optimizer.averaged():
                weights = {key: tensor.clone() for key, tensor in self.model.state_dict().items()}
            self.folder.write_tensors(name, weights | extra, self.record)
