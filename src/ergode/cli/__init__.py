"""The command line. Commands import the library inside their functions, so that help appears at once."""

import importlib
import io
import re
import sys
import warnings
from collections.abc import Collection, Sequence
from typing import Annotated, Any

import typer

import ergode
from ergode.cli import common

# Each command, and the module of this package that defines it.
_COMMANDS = {
    "models": "catalogue",
    "simulate": "simulate",
    "evolve": "laws",
    "stationary": "laws",
    "passage": "laws",
    "filter": "inference",
    "fit": "inference",
    "fit-chain": "chains",
    "chain": "chains",
    "rank": "rank",
    "text": "text",
    "walk": "walk",
    "sample": "sample",
    "integrate": "integrate",
}
# A formula may begin with a minus sign, and must not be taken for options.
_FORMULA_FIRST = {"ignore_unknown_options": True, "help_option_names": ["--help"]}
_BAD_INPUT, _BAD_COMMAND, _INTERRUPTED = 1, 2, 130
_KEYWORD = re.compile(
    r"(?<![\w'\"-])(\w+)=(True|False|\[\.\.\.\]|'[^' ]{1,3}'|[\d-]+(?:\.\d+)?|(?=[\s.,;]|$))"
)

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
for _name, _module in _COMMANDS.items():
    _function = getattr(importlib.import_module(f"{__name__}.{_module}"), _name.replace("-", "_"))
    _settings = _FORMULA_FIRST if _name in ("sample", "integrate") else None
    app.command(_name, context_settings=_settings)(common.with_groups(_function))


def _show_version(wanted: bool) -> None:
    if wanted:
        print(ergode.__version__)
        raise typer.Exit


@app.callback(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
def _program(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version.")
    ] = False,
) -> None:
    """Markov processes and Monte Carlo: describe a process once, then ask it anything."""


def _in_options(message: str, options: Collection[str]) -> str:
    """The library's remedies name keywords, such as normalize=True. Here they are options."""

    def option(match: re.Match[str]) -> str:
        name, value = match[1].replace("_", "-"), match[2]
        if (flag := f"--{'no-' * (value == 'False')}{name}") not in options:
            return match[0]
        return flag if value in ("", "True", "False", "[...]") else f"{flag} {value}"

    return _KEYWORD.sub(option, message)


def run(arguments: Sequence[str]) -> int:
    """The exit status: 1 after an error in the input, 2 after one in the command, and 130 after Ctrl-C."""
    program: Any = typer.main.get_command(app)
    name = arguments[0] if arguments and arguments[0] in program.commands else ""
    parameters = program.commands[name].params if name else ()
    options = {flag for each in parameters for flag in (*each.opts, *each.secondary_opts)}

    def say(kind: str, message: Any) -> None:
        line = _in_options(" ".join(str(message).split()), options)
        print(f"{kind}: {common.printable(line)}", file=sys.stderr)

    try:
        with warnings.catch_warnings(), common.remembering(arguments):
            warnings.simplefilter("default", UserWarning)
            warnings.showwarning = lambda message, *_, **__: say("warning", message)
            return program.main(list(arguments) or ["--help"], "ergode", standalone_mode=False) or 0
    except (KeyboardInterrupt, typer.Abort):
        return _INTERRUPTED
    except OSError as error:
        say("error", f"{error.strerror or error}{f': {error.filename}' if error.filename else ''}")
    except (ValueError, ImportError, MemoryError) as error:
        say("error", str(error) or "out of memory")
    except Exception as error:
        if not hasattr(error, "format_message"):  # Typer does not export the class of its usage errors.
            raise
        say("error", f"{error.format_message().rstrip('.')} (see ergode {name}{' ' * bool(name)}--help)")
        return _BAD_COMMAND
    return _BAD_INPUT


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # Not every terminal can show every label.
        sys.stdout.reconfigure(errors="backslashreplace")
    sys.exit(run(sys.argv[1:]))
