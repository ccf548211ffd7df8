"""The commands that use a trained run: ask, predict, evaluate and export."""

import json
from collections.abc import Sequence
from itertools import takewhile
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from iterqa_fast.answering import Answer, load
from iterqa_fast.answering.asking import print_answers, read_documents, read_passage
from iterqa_fast.answering.export import export as export_run
from iterqa_fast.answering.predictions import score_predictions, write_predictions
from iterqa_fast.cli.options import Classes, Device
from iterqa_fast.console import Terminal
from iterqa_fast.data.documents import find_documents
from iterqa_fast.errors import InputError
from iterqa_fast.runs.builtin import SQUAD, run_path
from iterqa_fast.runs.outputs import holds_run

Run = Annotated[str, typer.Argument(help=f"A run folder, or {SQUAD}.")]
Questions = Annotated[
    str, typer.Argument(metavar="FILE", help="Questions: JSON, JSON Lines or a table.")
]
Weights = Annotated[str, typer.Option(help="best or latest.")]
AnswerTokens = Annotated[
    int | None, typer.Option(help="The longest answer, in tokens. Default: the run's.")
]
Abstain = Annotated[
    bool, typer.Option(help="Let a run that was trained with --no-answer give the empty text.")
]
Quantize = Annotated[
    bool, typer.Option("--quantize", help="Run the LSTMs in int8, which is faster on a CPU.")
]
Documents = Annotated[
    list[str] | None,
    typer.Option(metavar="PATH...", help="Folders and text, HTML, PDF or docx files to search."),
]
# An option takes one value, so the rest of `--documents a b c` arrives here.
MoreDocuments = Annotated[list[str] | None, typer.Argument(hidden=True, metavar="")]


def predict(
    run: Run,
    file: Questions,
    out: Annotated[Path, typer.Option(help="A .csv or .tsv table, or JSON: {id: answer}.")],
    documents: Documents = None,
    more_documents: MoreDocuments = None,
    decoding: Annotated[str, typer.Option(help="joint, or separate start and end.")] = "joint",
    max_answer_tokens: AnswerTokens = None,
    abstain: Abstain = True,
    model: Classes = None,
    weights: Weights = "best",
    device: Device = None,
    quantize: Quantize = False,
) -> None:
    """Answer every question in a file, from its passage or from many documents."""
    paths = _document_paths(documents, more_documents)
    reader = load(run, model=model, device=device, weights=weights, quantize=quantize)
    write_predictions(
        reader,
        run,
        file,
        out,
        documents=paths,
        decoding=decoding,
        max_answer_tokens=max_answer_tokens,
        abstain=abstain,
    )


def evaluate(
    file: Questions,
    predictions: Annotated[str, typer.Argument(help="A file that `iterqa predict` wrote.")],
    v2: Annotated[
        bool, typer.Option("--v2", help="Score as SQuAD 2.0, with the unanswerable questions.")
    ] = False,
) -> None:
    """Print SQuAD's scores as JSON."""
    print(json.dumps(score_predictions(file, predictions, v2=v2), indent=2))


class AskCommand(TyperCommand):
    """Lets `ask` leave out its run, although the rest of `--documents a b c` are arguments too."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        before = list(takewhile(lambda arg: not arg.startswith("--documents"), args))
        rest = super().parse_args(ctx, args)
        run, more = ctx.params["run"], ctx.params["more_documents"] or []
        if run not in (SQUAD, *before) and not holds_run(run_path(run)):
            ctx.params.update(run=SQUAD, more_documents=[run, *more])
        return rest


def ask(
    question: Annotated[str, typer.Option(help="What to ask.")],
    run: Run = SQUAD,
    context: Annotated[
        str | None, typer.Option(help="The passage, or - to read it from stdin.")
    ] = None,
    documents: Documents = None,
    more_documents: MoreDocuments = None,
    top_k: Annotated[int, typer.Option(help="How many answers to show.")] = 1,
    overlap: Annotated[bool, typer.Option(help="Let answers from --context overlap.")] = True,
    as_json: Annotated[bool, typer.Option("--json", help="Print a JSON list.")] = False,
    max_answer_tokens: AnswerTokens = None,
    abstain: Abstain = True,
    model: Classes = None,
    weights: Weights = "best",
    device: Device = None,
    quantize: Quantize = False,
) -> None:
    """Answer one question from a passage, or from many documents."""
    paths = _document_paths(documents, more_documents)
    if (context is None) == (documents is None):
        raise InputError("Expected either --context TEXT or --documents PATH..., and not both.")
    files = find_documents(paths)
    reader = load(run, model=model, device=device, weights=weights, quantize=quantize)
    rules: dict[str, Any] = {"max_answer_tokens": max_answer_tokens, "abstain": abstain}
    answers: Sequence[Answer]
    if context is None:
        texts = read_documents(files, Terminal(stderr=True))
        answers = reader.search(question, texts, top_k, **rules)
    else:
        passage = read_passage() if context == "-" else context
        answers = reader.top_answers(question, passage, top_k, overlap=overlap, **rules)
    abstains = abstain and reader.vectors.no_answer
    print_answers(answers, files if paths else None, as_json=as_json, abstains=abstains)


def _document_paths(documents: list[str] | None, more: list[str] | None) -> list[str]:
    if more and not documents:
        raise InputError(
            f"Unexpected argument {more[0]!r}. Put a text with spaces in quotes, and files after "
            "--documents."
        )
    return [*(documents or []), *(more or [])]


def export(
    run: Run,
    out: Annotated[Path, typer.Option(help="The folder for model.onnx and its companions.")],
    model: Classes = None,
    weights: Weights = "best",
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace an export.")] = False,
) -> None:
    """Write a run as an ONNX model that answers without this package."""
    folder = export_run(run, out, model=model, weights=weights, overwrite=overwrite)
    Terminal().say(f"Wrote {folder / 'model.onnx'}. {folder / 'answer.py'} shows how to run it.")
