"""summary.json: the scores and the provenance of the weights that `load` takes."""

import platform
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from iterqa_fast.data import Corpus
from iterqa_fast.evaluation import evaluate
from iterqa_fast.training.decoding import predict
from iterqa_fast.training.folder import LATEST, SUMMARY, RunFolder
from iterqa_fast.training.ranks import Ranks

# What a set of weights scored: {"dev" or "holdout": {"f1", "exact_match", "questions"}}.
Scores = dict[str, dict[str, float]]


def score(model: nn.Module, corpora: Mapping[str, Corpus], ranks: Ranks) -> Scores:
    """Scores `model` on each corpus. Every question is answered by exactly one rank."""
    scores = {}
    for name, corpus in corpora.items():
        share = corpus.select(np.arange(ranks.rank, len(corpus), ranks.count)).to(ranks.device)
        parts = ranks.gather(predict(model, share))
        result = evaluate(corpus.examples, {key: part[key] for part in parts for key in part})
        scores[name] = {key: result[key] for key in ("f1", "exact_match", "questions")}
    return scores


def describe_scores(scores: Scores) -> str:
    return "; ".join(
        f"{name} F1 {values['f1']:.2f}, EM {values['exact_match']:.2f}"
        for name, values in scores.items()
    )


def describe_process(command: str, ranks: Ranks) -> dict[str, Any]:
    """How, and on what, this process runs."""
    return {
        "command": command,
        "hardware": _hardware(ranks.device),
        "threads": torch.get_num_threads(),
        "ranks": ranks.count,
        "torch": torch.__version__,
    }


def _hardware(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    with suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()


def write_summary(folder: RunFolder) -> dict[str, Any]:
    """Derives the summary from the records inside the weight files, and returns it."""
    config = folder.read_config()
    file = folder.weights_file()
    record = folder.read_record(file)
    latest = folder.read_record(LATEST) if folder.has(LATEST) else record
    dev = record["scores"].get("dev", {})
    summary = {
        "model": config["model"],
        "weights": file,
        "f1": dev.get("f1"),
        "exact_match": dev.get("exact_match"),
        "holdout": record["scores"].get("holdout"),
        "epochs": record["epochs"],
        "steps": record["step"],
        "seconds": record["seconds"],
        "seed": config.get("settings", {}).get("seed"),
        **record["processes"][0],
        "resumes": record["processes"][1:],
        "total_epochs": latest["epochs"],
        "total_seconds": latest["seconds"],
    }
    folder.write_json(SUMMARY, summary)
    return summary
