"""The errors and warnings that Ergode raises."""

import difflib
import sys
import warnings
from collections.abc import Iterable
from pathlib import Path
from types import FrameType

_MOST_NAMES_LISTED = 20


class ModelError(ValueError):
    """The description of a model is invalid."""


class SimulationError(ValueError):
    """A valid-looking model broke down in mid-run: NaN, overflow, a negative rate, an explosion."""


class AccuracyWarning(UserWarning):
    """A result was computed but is doubtful."""


class SpeedWarning(UserWarning):
    """A formula could not be compiled and runs in the interpreter."""


def warn(message: str, category: type[Warning] = AccuracyWarning) -> None:
    """Warn, pointing at the first line of the caller's that lies outside Ergode."""
    package = str(Path(__file__).parent)
    frame: FrameType | None = sys._getframe()
    level = 1
    while frame is not None and frame.f_code.co_filename.startswith(package):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)


def capitalised(text: str) -> str:
    """For the start of a sentence. Unlike `str.capitalize`, it leaves users' names as they are."""
    return text[:1].upper() + text[1:]


def choices(name: object, known: Iterable[object]) -> str:
    """The end of a message about an unknown name: the nearest known one, then the list."""
    names = [str(each) for each in known]
    close = difflib.get_close_matches(str(name), names[:10_000], n=1)
    listed = ", ".join(names[:_MOST_NAMES_LISTED]) or "none"
    if len(names) > _MOST_NAMES_LISTED:
        listed += f" and {len(names) - _MOST_NAMES_LISTED} more"
    hint = f"Did you mean {close[0]!r}? " if close else ""
    return f"{hint}Known: {listed}."
