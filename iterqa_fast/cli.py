"""The `iterqa` command: flags in, one call, and errors as messages."""

import gc
import io
import json
import shlex
import sys
import warnings
from pathlib import Path
from typing import Annotated, Any

import torch
import typer
from rich.console import Console

from iterqa_fast.errors import InputError
from iterqa_fast.training import job, load, settings
from iterqa_fast.training.decoding import MAX_ANSWER_TOKENS
from iterqa_fast.training.ensembling import build_ensemble
from iterqa_fast.training.inputs import Sources
from iterqa_fast.training.predictions import (
    print_answers,
    read_stdin,
    score_predictions,
    write_predictions,
)
from iterqa_fast.training.report import Report
from iterqa_fast.training.trainer import Controls

app = typer.Typer(
    help="Train and use question-answering models that run on fused kernels.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)


def _option(panel: str, text: str, *names: str, **details: Any) -> Any:
    return typer.Option(*names, help=text, rich_help_panel=panel, **details)


def _data(text: str) -> Any:
    return _option("Data", text, metavar="FILE")


def _model(text: str, **details: Any) -> Any:
    return _option("Model", text, **details)


def _learning(text: str) -> Any:
    return _option("Learning (defaults come from the model's preset)", text)


def _running(text: str, *names: str, **details: Any) -> Any:
    return _option("Running", text, *names, **details)


Run = Annotated[Path, typer.Argument(help="A run folder.")]
Questions = Annotated[str, typer.Argument(metavar="FILE", help="Questions, as JSON or JSON Lines.")]
Device = Annotated[str | None, _running("cpu, cuda or cuda:N. Default: the GPU, if there is one.")]
Overwrite = Annotated[bool, _running("Replace the run in --out.", "--overwrite")]
Weights = Annotated[str, typer.Option(help="best or latest.")]
AnswerTokens = Annotated[int, typer.Option(help="The longest answer, in tokens.")]


@app.command()
def train(
    context: typer.Context,
    out: Annotated[Path | None, typer.Option(help="The run folder to write.")] = None,
    config: Annotated[Path | None, typer.Option(help="Settings as TOML; flags win.")] = None,
    demo: Annotated[bool, _option("Data", "Learn a small synthetic task.", "--demo")] = False,
    train: Annotated[str | None, _data("Questions to learn from. Default: SQuAD's.")] = None,
    dev: Annotated[str | None, _data("Questions to score after each epoch.")] = None,
    vectors: Annotated[str | None, _data("Word vectors. Default: GloVe 100d.")] = None,
    model: Annotated[
        str | None,
        _model(
            "iterative (default), iterative-plus, single-attention, baseline, match-lstm, bidaf."
        ),
    ] = None,
    hidden_size: Annotated[int | None, _model("LSTM units per direction.")] = None,
    dropout: Annotated[float | None, _model("Dropout probability.")] = None,
    rounds: Annotated[int | None, _model("Rounds of attention in the iterative models.")] = None,
    option: Annotated[list[str] | None, _model("Any model option.", metavar="NAME=VALUE")] = None,
    epochs: Annotated[int | None, _learning("Passes over the training questions.")] = None,
    batch_size: Annotated[int | None, _learning("Questions per step and rank.")] = None,
    learning_rate: Annotated[float | None, _learning("Adam's peak rate.")] = None,
    schedule: Annotated[str | None, _learning("constant, stepwise or linear.")] = None,
    decay_rate: Annotated[float | None, _learning("stepwise: the factor.")] = None,
    decay_steps: Annotated[int | None, _learning("stepwise: steps between decays.")] = None,
    flat_share: Annotated[float | None, _learning("linear: share at the peak rate.")] = None,
    warmup_steps: Annotated[int | None, _learning("Steps in which the rate rises.")] = None,
    clip_norm: Annotated[float | None, _learning("Largest gradient norm; 0 is off.")] = None,
    weight_decay: Annotated[float | None, _learning("Decoupled weight decay.")] = None,
    average_decay: Annotated[float | None, _learning("Weight averaging; 0 is off.")] = None,
    max_passage_tokens: Annotated[int | None, _learning("Passage tokens to train on.")] = None,
    max_question_tokens: Annotated[int | None, _learning("Question tokens to train on.")] = None,
    holdout: Annotated[float | None, _learning("Share of articles to choose weights on.")] = None,
    seed: Annotated[int | None, _learning("Seeds weights, order and dropout.")] = None,
    precision: Annotated[str | None, _learning("float32, tf32, bfloat16 or float16.")] = None,
    resume: Annotated[bool, _running("Continue the run in --out.", "--resume")] = False,
    overwrite: Overwrite = False,
    max_steps: Annotated[int | None, _running("Stop at this step of the run.", min=1)] = None,
    checkpoint_minutes: Annotated[
        float, _running("Time between checkpoints.", min=0)
    ] = Controls.checkpoint_minutes,
    log_every: Annotated[int, _running("Steps per line of metrics.", min=1)] = Controls.log_every,
    tensorboard: Annotated[bool, _running("Also log to RUN/tensorboard.", "--tensorboard")] = False,
    graphs: Annotated[bool, _running("On a GPU, replay the step as a CUDA graph.")] = True,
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
    if signal := job.train(job.Job(out, sources, changes, controls, resume, overwrite, _command())):
        raise typer.Exit(128 + signal)


@app.command()
def ensemble(
    runs: Annotated[list[Path], typer.Argument(help="Two or more runs trained with --holdout.")],
    out: Annotated[Path, typer.Option(help="The run folder to write.")],
    dev: Annotated[str | None, _data("Questions to score. Default: the first run's.")] = None,
    overwrite: Overwrite = False,
    device: Device = None,
) -> None:
    """Join trained runs into one, weighted on the articles that they held out."""
    build_ensemble(runs, out, dev=dev, device=device, overwrite=overwrite, command=_command())


@app.command()
def predict(
    run: Run,
    file: Questions,
    out: Annotated[Path, typer.Option(help="The JSON file to write: {id: answer text}.")],
    decoding: Annotated[str, typer.Option(help="joint, or separate start and end.")] = "joint",
    max_answer_tokens: AnswerTokens = MAX_ANSWER_TOKENS,
    weights: Weights = "best",
    device: Device = None,
) -> None:
    """Answer every question in a file."""
    reader = load(run, device=device, weights=weights)
    write_predictions(reader, file, out, decoding=decoding, max_answer_tokens=max_answer_tokens)


@app.command()
def evaluate(
    file: Questions,
    predictions: Annotated[str, typer.Argument(help="A JSON file: {id: answer text}.")],
) -> None:
    """Print SQuAD v1.1's scores as JSON, overall and by question type."""
    print(json.dumps(score_predictions(file, predictions), indent=2))


@app.command()
def ask(
    run: Run,
    question: Annotated[str, typer.Option(help="What to ask.")],
    context: Annotated[str, typer.Option(help="The passage, or - to read it from stdin.")],
    top_k: Annotated[int, typer.Option(help="How many answers to show.")] = 1,
    as_json: Annotated[bool, typer.Option("--json", help="Print a JSON list.")] = False,
    max_answer_tokens: AnswerTokens = MAX_ANSWER_TOKENS,
    weights: Weights = "best",
    device: Device = None,
) -> None:
    """Answer one question about one passage."""
    reader = load(run, device=device, weights=weights)
    passage = read_stdin() if context == "-" else context
    answers = reader.top_answers(question, passage, top_k, max_answer_tokens=max_answer_tokens)
    print_answers(answers, as_json=as_json)


@app.command()
def analyze(
    paths: Annotated[list[str], typer.Argument(metavar="RUN... FILE", help="Runs and questions.")],
    out: Annotated[Path, typer.Option(help="The folder for the pictures and their page.")],
    example: Annotated[str | None, typer.Option(help="The id of the question to draw.")] = None,
    device: Device = None,
) -> None:
    """Draw both papers' analyses of one or more runs."""
    *runs, file = paths
    if not runs:
        raise InputError("Expected one or more run folders, then a file of questions.")
    from iterqa_fast import analysis  # here, because it loads matplotlib

    page = analysis.analyze(runs, file, out, example_id=example, device=device)
    Report().say(f"Wrote {page}")


@app.command()
def doctor() -> None:
    """Show which back end serves each op, and check and time it on this machine."""
    from iterqa_fast.doctor import run

    if not run(Console()):
        raise typer.Exit(1)


def _command() -> str:
    return shlex.join(["iterqa", *sys.argv[1:]])


def main() -> None:
    """Runs the command line. A fault that the user can correct is one message, and status 1."""
    gc.freeze()  # or each full collection walks all of torch: half a second while a corpus loads
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            app(prog_name="iterqa")
    except InputError as error:
        _fail(str(error))
    except torch.OutOfMemoryError:
        _fail("The GPU is out of memory. Use a smaller --batch-size or model, or --device cpu.")


def _show_warning(message: Warning | str, *_place: object, **_stream: object) -> None:
    Report(stderr=True).say(f"Warning: {message}")


def _fail(message: str) -> None:
    Report(stderr=True).say(f"Error: {message}")
    sys.exit(1)
