"""Flags that several commands share, and the panels of their help."""

from typing import Annotated, Any

import typer


def option_in(panel: str, text: str, *names: str, **details: Any) -> Any:
    return typer.Option(*names, help=text, rich_help_panel=panel, **details)


def running(text: str, *names: str, **details: Any) -> Any:
    return option_in("Running", text, *names, **details)


Device = Annotated[str | None, running("cpu, cuda or cuda:N. Default: the GPU, if there is one.")]
Classes = Annotated[
    list[str] | None,
    typer.Option(
        "--model", metavar="MODULE:CLASS", help="The class of a run of your own model. Repeatable."
    ),
]
