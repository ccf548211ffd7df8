"""The names in a run folder. docs/runs.md describes each file."""

from pathlib import Path
from typing import Any

FORMAT_VERSION = 2

CONFIG = "config.json"
VOCABULARY = "vocabulary.json"
VECTORS = "vectors.safetensors"
BEST = "best.safetensors"
LATEST = "latest.safetensors"
HOLDOUT = "holdout.jsonl"
METRICS = "metrics.jsonl"
SUMMARY = "summary.json"
TENSORBOARD = "tensorboard"
LOCK = ".iterqa.lock"

# In the order of removal. Weights come first, so that an interrupted overwrite cannot pair them
# with another run's config, and the config last, so that what is left is still known for a run.
FILES = (BEST, LATEST, SUMMARY, METRICS, HOLDOUT, VECTORS, VOCABULARY, CONFIG)

# In LATEST, what only training needs. The other names are the model's state dict.
TRAINER_PREFIX = "trainer/"

# What config.json has as its "model" if the run joins other runs.
ENSEMBLE = "ensemble"


def event_files(run: Path) -> set[Path]:
    """What TensorBoard has written for `run`."""
    return set((run / TENSORBOARD).glob("events.out.tfevents.*"))


def is_run_config(config: Any) -> bool:
    """Whether iterqa wrote this config.json. Many programs use that name."""
    return (
        isinstance(config, dict)
        and {"format_version", "model"} <= config.keys()
        and ("options" in config or "members" in config)
    )
