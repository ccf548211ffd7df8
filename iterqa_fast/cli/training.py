"""The commands that make and study runs: train, ensemble and analyze."""

import shlex
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from iterqa_fast.cli.options import Classes, Device, option_in, running
from iterqa_fast.console import Terminal
from iterqa_fast.errors import InputError
from iterqa_fast.runs import settings
from iterqa_fast.runs.builtin import SQUAD
from iterqa_fast.training.ensembling import build_ensemble
from iterqa_fast.training.inputs import Sources
from iterqa_fast.training.job import Job, run_job
from iterqa_fast.training.signals import Stopped
from iterqa_fast.training.trainer import Controls


def _data(text: str) -> Any:
    return option_in("Data", text, metavar="FILE")


def _model(text: str, **details: Any) -> Any:
    return option_in("Model", text, **details)


def _learning(text: str) -> Any:
    return option_in("Learning (defaults come from the model's preset)", text)


Overwrite = Annotated[bool, running("Replace the run in --out.", "--overwrite")]


def train(
    context: typer.Context,
    out: Annotated[Path | None, typer.Option(help="The run folder to write.")] = None,
    config: Annotated[Path | None, typer.Option(help="Settings as TOML; flags win.")] = None,
    demo: Annotated[bool, option_in("Data", "Learn a small synthetic task.", "--demo")] = False,
    train: Annotated[str | None, _data("Questions to learn from. Default: SQuAD's.")] = None,
    dev: Annotated[str | None, _data("Questions to score after each epoch.")] = None,
    vectors: Annotated[
        str | None, _data("Word vectors, or new words for --from. Default: GloVe 100d.")
    ] = None,
    word_pieces: Annotated[
        bool | None,
        option_in("Data", "Make every word's vector from MiniLM's word pieces.", "--word-pieces"),
    ] = None,
    piece_dimensions: Annotated[
        int | None, option_in("Data", "The width of those vectors. Default: 100.")
    ] = None,
    model: Annotated[
        str | None,
        _model(
            "iterative (default), iterative-plus, iterative-max, single-attention, baseline, "
            "match-lstm, bidaf, or MODULE:CLASS for your own."
        ),
    ] = None,
    parent: Annotated[
        str | None,
        option_in("Model", f"A run to fine-tune, such as {SQUAD}.", "--from", metavar="RUN"),
    ] = None,
    no_answer: Annotated[
        bool | None, option_in("Model", "Learn to abstain where there is no answer.", "--no-answer")
    ] = None,
    hidden_size: Annotated[int | None, _model("LSTM units per direction.")] = None,
    dropout: Annotated[float | None, _model("Dropout probability.")] = None,
    rounds: Annotated[int | None, _model("Rounds of attention in the iterative models.")] = None,
    option: Annotated[list[str] | None, _model("Any model option.", metavar="NAME=VALUE")] = None,
    epochs: Annotated[int | None, _learning("Passes over the training questions.")] = None,
    batch_size: Annotated[int | None, _learning("Questions per step and rank.")] = None,
    optimizer: Annotated[str | None, _learning("adam, or muon for the matrices.")] = None,
    learning_rate: Annotated[float | None, _learning("The peak rate.")] = None,
    schedule: Annotated[str | None, _learning("constant, stepwise or linear.")] = None,
    decay_rate: Annotated[float | None, _learning("stepwise: the factor.")] = None,
    decay_steps: Annotated[int | None, _learning("stepwise: steps between decays.")] = None,
    flat_share: Annotated[float | None, _learning("linear: share at the peak rate.")] = None,
    warmup_steps: Annotated[int | None, _learning("Steps in which the rate rises.")] = None,
    clip_norm: Annotated[float | None, _learning("Largest gradient norm; 0 is off.")] = None,
    weight_decay: Annotated[float | None, _learning("Decoupled weight decay.")] = None,
    average_decay: Annotated[float | None, _learning("Weight averaging; 0 is off.")] = None,
    max_passage_tokens: Annotated[
        int | None, _learning("Passage tokens in a training window.")
    ] = None,
    max_question_tokens: Annotated[int | None, _learning("Question tokens to train on.")] = None,
    holdout: Annotated[float | None, _learning("Share of articles to choose weights on.")] = None,
    seed: Annotated[int | None, _learning("Seeds weights, order and dropout.")] = None,
    precision: Annotated[str | None, _learning("float32, tf32, bfloat16 or float16.")] = None,
    resume: Annotated[bool, running("Continue the run in --out.", "--resume")] = False,
    overwrite: Overwrite = False,
    max_steps: Annotated[int | None, running("Stop at this step of the run.", min=1)] = None,
    checkpoint_minutes: Annotated[
        float, running("Time between checkpoints.", min=0)
    ] = Controls.checkpoint_minutes,
    log_every: Annotated[int, running("Steps per line of metrics.", min=1)] = Controls.log_every,
    tensorboard: Annotated[bool, running("Also log to RUN/tensorboard.", "--tensorboard")] = False,
    graphs: Annotated[bool, running("On a GPU, replay the step as a CUDA graph.")] = True,
    device: Device = None,
) -> None:
    """Train a model and save it as a run folder."""
    changes = settings.merge_changes(
        settings.read_config(config) if config else {},
        {"options": dict(map(settings.parse_option, option or []))},
        {name: context.params.get(name) for name in settings.NAMES},
    )
    sources = Sources(demo, train, dev, vectors)
    controls = Controls(max_steps, checkpoint_minutes, log_every, tensorboard, graphs, device)
    try:
        run_job(Job(out, sources, changes, controls, parent, resume, overwrite, _command()))
    except Stopped as stop:
        raise typer.Exit(128 + stop.signal) from None


def ensemble(
    runs: Annotated[list[Path], typer.Argument(help="Two or more runs trained with --holdout.")],
    out: Annotated[Path, typer.Option(help="The run folder to write.")],
    dev: Annotated[str | None, _data("Questions to score. Default: the first run's.")] = None,
    model: Classes = None,
    overwrite: Overwrite = False,
    device: Device = None,
) -> None:
    """Join trained runs into one, weighted on the articles that they held out."""
    build_ensemble(
        runs, out, classes=model, dev=dev, device=device, overwrite=overwrite, command=_command()
    )


def analyze(
    paths: Annotated[list[str], typer.Argument(metavar="RUN... FILE", help="Runs and questions.")],
    out: Annotated[Path, typer.Option(help="The folder for the pictures and their page.")],
    example: Annotated[str | None, typer.Option(help="The id of the question to draw.")] = None,
    model: Classes = None,
    device: Device = None,
) -> None:
    """Draw both papers' analyses of one or more runs."""
    *runs, file = paths
    if not runs:
        raise InputError("Expected one or more run folders, then a file of questions.")
    from iterqa_fast import analysis  # here, because it loads matplotlib

    page = analysis.analyze(runs, file, out, model=model, example_id=example, device=device)
    Terminal().say(f"Wrote {page}")


def _command() -> str:
    return shlex.join(["iterqa", *sys.argv[1:]])
