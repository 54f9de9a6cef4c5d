"""The command line. Commands import the library inside their functions, so that help appears at once."""

import gc
import importlib
import importlib.machinery
import io
import os
import re
import sys
import warnings
from collections.abc import Mapping, Sequence
from typing import Annotated, Any

import typer

import ergode
from ergode.cli import common, printing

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
_KEYWORD = re.compile(r"(?<![\w'\"-])(\w+)=(True|False|\[[^]]*\]|'[^' ]+'|[\d-]+(?:\.\d+)?|(?=[\s.,;]|$))")
# Remedies that are Python, and no keyword with an option of its name.
_PHRASES = {
    r"\beg\.(?=[A-Z]\w+\(\d)": "",
    r"keep='summary'": "--summary",
    r"Sort the rows with sort_index(, and merge those of one time\.).*": r"Sort the rows\1",
    r"Pass (matrix|rates)\.T\b": "Transpose it",
    r"\bstationary_laws\(\) gives them all.*": "`ergode chain` gives them all.",
    r"use MarkovChain\(\.\.\., normalize=True\)[^ ]*": "use `ergode chain --normalize`.",
}
# The collector finds nothing among the objects that imports make, and by default looks at each many times.
_COLLECTION_THRESHOLDS = (20_000, 100)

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


def _in_options(message: str, options: Mapping[str, str]) -> str:
    """The library's remedies name keywords, such as normalize=True. Here they are options."""

    def option(match: re.Match[str]) -> str:
        name, value = match[1].replace("_", "-"), match[2]
        if not (flag := options.get(f"--{'no-' * (value == 'False')}{name}")):
            return f"{match[0]} (in Python)" if value in ("", "True", "False") else match[0]
        if value in ("", "True", "False", "[...]"):
            return flag
        return f"{flag} " + re.sub(r"'([\w-]+)'", r"\1", value.strip("[]"))

    for phrase, replacement in _PHRASES.items():
        message = re.sub(phrase, replacement, message)
    return _KEYWORD.sub(option, message)


def run(arguments: Sequence[str]) -> int:
    """Run a command line, and return its exit status."""
    program: Any = typer.main.get_command(app)
    name = arguments[0] if arguments and arguments[0] in program.commands else ""
    parameters = program.commands[name].params if name else ()
    options = {flag: each.opts[0] for each in parameters for flag in each.opts}
    options |= {flag: flag for each in parameters for flag in each.secondary_opts}
    common.command_line.set(arguments)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("default", UserWarning)
            warnings.showwarning = lambda message, *_, **__: printing.say(
                "warning", _in_options(str(message), options)
            )
            return program.main(list(arguments) or ["--help"], "ergode", standalone_mode=False) or 0
    except (KeyboardInterrupt, typer.Abort):
        return common.INTERRUPTED
    except OSError as error:
        printing.say("error", error)
    except (ValueError, ImportError, MemoryError) as error:
        printing.say("error", _in_options(str(error), options) or "out of memory")
    except Exception as error:
        if not hasattr(error, "format_message"):  # Typer does not export the class of its usage errors.
            raise
        printing.say(
            "error", f"{error.format_message().rstrip('.')} (see ergode {name}{' ' * bool(name)}--help)"
        )
        return common.BAD_COMMAND
    return common.FAILED


class _WithoutDask(importlib.machinery.PathFinder):
    """Finds modules as if Dask were not installed.

    Where it is, xarray spends a quarter of a second on importing it, only to ask whether an array is Dask's.
    """

    @classmethod
    def find_spec(cls, name: str, path: Any = None, target: Any = None) -> Any:
        return None if name in ("dask", "distributed") else super().find_spec(name, path, target)


def main() -> None:
    """The whole process, which may therefore change settings that `run` must leave to its caller."""
    gc.set_threshold(*_COLLECTION_THRESHOLDS)
    if not any(each.startswith(("--scheduler", "--executor")) for each in sys.argv):
        usual = importlib.machinery.PathFinder
        sys.meta_path[:] = [_WithoutDask if finder is usual else finder for finder in sys.meta_path]
    for name in ("stdout", "stderr"):
        if getattr(sys, name) is None:  # It was closed, as by >&-.
            setattr(sys, name, open(os.devnull, "w", encoding="utf-8"))  # noqa: SIM115
    if isinstance(sys.stdout, io.TextIOWrapper):  # Not every terminal can show every label.
        sys.stdout.reconfigure(errors="backslashreplace")
    status = run(sys.argv[1:])
    for stream in (sys.stdout, sys.stderr):
        try:
            stream.flush()
        except OSError:  # Python would try again as it exits, and complain.
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
    gc.freeze()  # Spares the last collections, which would take a fifth of a short command's time.
    sys.exit(status)
