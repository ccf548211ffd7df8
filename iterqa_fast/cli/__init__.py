"""The `iterqa` command: flags in, one call, and errors as messages."""

import gc
import io
import sys
import warnings

import torch
import typer
from rich.console import Console

from iterqa_fast.cli import answering, training
from iterqa_fast.console import Terminal
from iterqa_fast.errors import InputError

app = typer.Typer(
    help="Train and use question-answering models that run on fused kernels.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.command()(training.train)
app.command()(training.ensemble)
app.command()(answering.predict)
app.command()(answering.evaluate)
app.command(cls=answering.AskCommand)(answering.ask)
app.command()(answering.export)
app.command()(training.analyze)


@app.command()
def doctor() -> None:
    """Show which back end serves each op, and check and time it on this machine."""
    from iterqa_fast.doctor import run

    if not run(Console()):
        raise typer.Exit(1)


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
    except (MemoryError, RuntimeError) as error:
        # torch has no class for a failed allocation on the CPU.
        if isinstance(error, RuntimeError) and "DefaultCPUAllocator" not in str(error):
            raise
        _fail("The machine is out of memory. Use a smaller --batch-size, model or file.")


def _show_warning(message: Warning | str, *_place: object, **_stream: object) -> None:
    Terminal(stderr=True).say(f"Warning: {message}")


def _fail(message: str) -> None:
    Terminal(stderr=True).say(f"Error: {message}")
    sys.exit(1)
