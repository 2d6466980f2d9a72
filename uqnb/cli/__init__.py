"""The command line. Its imports are lazy, so that each command loads only what it uses."""

import sys
import warnings

import typer

from ..errors import UqnbError
from . import evaluation, notebooks

app = typer.Typer(
    help="Notebooks on evaluating language models.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.add_typer(evaluation.app)
app.add_typer(notebooks.app)


def main() -> None:
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    warnings.formatwarning = lambda message, *_, **__: f"uqnb: {message}\n"
    try:
        app(prog_name="uqnb")
    except UqnbError as error:
        sys.exit(f"uqnb: {error}")
    except OSError as error:  # such as a full disk
        sys.exit(f"uqnb: {error.filename or 'A file'} cannot be used: {error.strerror or error}.")
