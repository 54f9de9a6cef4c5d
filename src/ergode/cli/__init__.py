"""The command line. Commands import the library inside their functions, so that help appears at once."""

import atexit
import gc
import io
import os
import re
import sys
import threading
import warnings
from collections.abc import Mapping, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from typing import Any

import click

import ergode
from ergode.cli import (
    catalogue,
    chains,
    common,
    inference,
    integrate,
    laws,
    printing,
    rank,
    sample,
    simulate,
    text,
    walk,
)

_COMMANDS = (
    catalogue.models,
    simulate.simulate,
    laws.evolve,
    laws.stationary,
    laws.passage,
    inference.filter,
    inference.fit,
    chains.fit_chain,
    chains.chain,
    rank.rank,
    text.text,
    walk.walk,
    sample.sample,
    integrate.integrate,
)
_HELP = {"help_option_names": ["-h", "--help"], "max_content_width": 110, "show_default": True}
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
_SECONDS_WITHOUT_COLLECTION, _COLLECTION_THRESHOLDS = 1.5, (20_000, 100)
_LOG2_CYCLES_OF_SPINNING = "22"


@click.group(commands=_COMMANDS, context_settings=_HELP)
@click.version_option(ergode.__version__, message="%(version)s")
def app() -> None:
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
    name = arguments[0] if arguments and arguments[0] in app.commands else ""
    parameters = app.commands[name].params if name else ()
    options = {flag: each.opts[0] for each in parameters for flag in each.opts}
    options |= {flag: flag for each in parameters for flag in each.secondary_opts}
    common.command_line.set(arguments)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("default", UserWarning)
            warnings.showwarning = lambda message, *_, **__: printing.say(
                "warning", _in_options(str(message), options)
            )
            with app.make_context("ergode", list(arguments) or ["--help"]) as context:
                try:
                    app.invoke(context)
                finally:
                    sys.stdout.flush()
        return 0
    except common.Exit as ending:
        return ending.exit_code
    except KeyboardInterrupt:
        return common.INTERRUPTED
    except BrokenPipeError:
        return common.UNREAD
    except OSError as error:
        printing.say("error", error)
    except (ValueError, ImportError, MemoryError) as error:
        printing.say("error", _in_options(str(error), options) or "out of memory")
    except click.UsageError as error:
        printing.say(
            "error", f"{error.format_message().rstrip('.')} (see ergode {name}{' ' * bool(name)}--help)"
        )
        return common.BAD_COMMAND
    return common.FAILED


class _WithoutDask(PathFinder):
    """Where Dask is installed, older versions of xarray import it, which takes a quarter of a second."""

    @classmethod
    def find_spec(cls, fullname: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        return None if fullname in ("dask", "distributed") else super().find_spec(fullname, path, target)


def main() -> None:
    """The whole process, which may therefore change settings that `run` must leave to its caller."""
    statuses: list[int] = []
    atexit.register(_leave, statuses)  # Before any library's handler, and so run after them all.
    _postpone_collection()
    _set_environment()
    if not any(each.startswith(("--scheduler", "--executor")) for each in sys.argv):
        sys.meta_path[:] = [_WithoutDask if each is PathFinder else each for each in sys.meta_path]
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
    if status == common.INTERRUPTED:
        from ergode.engine.interrupts import finish_calls

        atexit.unregister(finish_calls)  # `_leave` is safe even while one is at work.
    statuses.append(status)
    sys.exit(status)


def _set_environment() -> None:
    """Defaults that suit a short process. The user's own settings come first."""
    caches = os.environ.get("XDG_CACHE_HOME") or os.environ.get("LOCALAPPDATA") or "~/.cache"
    os.environ.setdefault("ERGODE_CACHE_DIR", os.path.join(caches, "ergode"))
    # As NumPy and SciPy load, each of their idle threads would otherwise spin for a tenth of a second.
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", _LOG2_CYCLES_OF_SPINNING)


def _postpone_collection() -> None:
    gc.disable()
    gc.set_threshold(*_COLLECTION_THRESHOLDS)
    timer = threading.Timer(_SECONDS_WITHOUT_COLLECTION, gc.enable)
    timer.daemon = True
    timer.start()


def _leave(statuses: list[int]) -> None:
    """All is written and closed. Taking Python down object by object would only cost time."""
    for status in statuses:
        os._exit(status)
