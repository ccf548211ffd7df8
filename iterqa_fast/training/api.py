"""`iq.train`: what `iterqa train` does, from Python."""

import dataclasses
import os
import signal
from pathlib import Path
from typing import Any

import numpy as np
import torch

from iterqa_fast.answering import Reader
from iterqa_fast.data.files import FilePath
from iterqa_fast.models.blueprints import Model
from iterqa_fast.runs.settings import merge_changes, read_config
from iterqa_fast.training.inputs import Sources
from iterqa_fast.training.job import Job, run_job
from iterqa_fast.training.signals import Stopped
from iterqa_fast.training.trainer import Controls


def train(
    model: Model | None = None,
    *,
    train: FilePath | None = None,
    dev: FilePath | None = None,
    vectors: FilePath | None = None,
    out: FilePath | None = None,
    from_run: FilePath | None = None,
    config: FilePath | None = None,
    demo: bool = False,
    resume: bool = False,
    overwrite: bool = False,
    **settings: Any,
) -> Reader | None:
    """Trains a run in the folder `out`, and returns its reader.

    `model` is a built-in model's name, or a class of your own, as docs/own-model.md describes it.
    Every flag of `iterqa train` is a keyword here, with underscores for its hyphens. `--from` is
    `from_run`, and `--option` is `options`, a dict. Ctrl-C saves a checkpoint before it raises
    `KeyboardInterrupt`. Under torchrun, only the first rank gets a reader, and the others None.
    """
    settings = {name: _plain(value) for name, value in settings.items()}
    given = {"train": train, "dev": dev, "vectors": vectors, "out": out, "from_run": from_run}
    paths = {name: os.fspath(path) for name, path in (given | {"config": config}).items() if path}
    others = {"model": model, "demo": demo, "resume": resume, "overwrite": overwrite}
    shown = paths | {name: value for name, value in others.items() if value} | settings
    command = f"iq.train({', '.join(f'{name}={value!r}' for name, value in shown.items())})"

    names = [field.name for field in dataclasses.fields(Controls)]
    controls = Controls(**{name: settings.pop(name) for name in names if name in settings})
    job = Job(
        out=Path(out) if out else None,
        sources=Sources(demo, paths.get("train"), paths.get("dev"), paths.get("vectors")),
        parent=paths.get("from_run"),
        changes=merge_changes(read_config(config) if config else {}, {"model": model}, settings),
        controls=controls,
        resume=resume,
        overwrite=overwrite,
        command=command,
    )
    try:
        # Training seeds torch's generators, which belong to the caller.
        with torch.random.fork_rng(range(torch.cuda.device_count())), torch.enable_grad():
            return run_job(job)
    except Stopped as stop:
        # The run is saved, so the signal may now do what it would have done.
        signal.raise_signal(stop.signal)
        raise KeyboardInterrupt from None


def _plain(value: Any) -> Any:
    """`value` as a run records it: a device's name, Python's numbers for numpy's, and lists."""
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, torch.device):
        return str(value)
    return value.item() if isinstance(value, np.generic) else value
