"""The command line. Commands import the library inside their functions, so that help appears at once."""

import importlib.util
import sys
import warnings
from typing import Annotated, Any

import typer

import ergode

# Each command, and the module of this package that defines it.
_COMMANDS = {
    "simulate": "simulate",
    "evolve": "laws",
    "stationary": "laws",
    "passage": "laws",
    "integrate": "integrate",
}

app = typer.Typer(
    no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None
)
for _name, _module in _COMMANDS.items():
    if importlib.util.find_spec(f"{__name__}.{_module}"):
        app.command(_name)(getattr(importlib.import_module(f"{__name__}.{_module}"), _name.replace("-", "_")))


def _show_version(wanted: bool) -> None:
    if wanted:
        print(ergode.__version__)
        raise typer.Exit


@app.callback()
def _program(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version.")
    ] = False,
) -> None:
    """Markov processes and Monte Carlo: describe a process once, then ask it anything."""


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    print(f"warning: {message}", file=sys.stderr)


def main() -> None:
    """Exit with 1 after an error in the input, with 2 after one in the command, and with 130 after Ctrl-C."""
    warnings.showwarning = _show_warning
    try:
        app()
    except OSError as error:
        sys.exit(f"error: {error.strerror or error}{f': {error.filename}' if error.filename else ''}")
    except (ValueError, ImportError, MemoryError) as error:
        sys.exit(f"error: {' '.join(str(error).split()) or 'out of memory'}")
