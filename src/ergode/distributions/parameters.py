"""What a parameter may be, how it is stored, and the ranges that it may lie in."""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import numpy as np

from ergode.engine import arrays
from ergode.engine.expression import Expression

# Counts are carried as floats and returned as int64, whose range ends near 9.2e18.
LARGEST_MEAN_COUNT = 1e18


class Domain(NamedTuple):
    """`holds` takes numbers or an expression, and is false for NaN."""

    wording: str
    holds: Callable[[Any], Any]


REAL = Domain("a finite number", lambda x: abs(x) < np.inf)
POSITIVE = Domain("finite and above 0", lambda x: (x > 0) & (x < np.inf))
SPREAD = Domain("finite and at least 0", lambda x: (x >= 0) & (x < np.inf))
PROBABILITY = Domain("from 0 to 1", lambda x: (x >= 0) & (x <= 1))
CHANCE = Domain("above 0 and at most 1", lambda x: (x > 0) & (x <= 1))
MEAN_COUNT = Domain("from 0 to 1e18", lambda x: (x >= 0) & (x <= LARGEST_MEAN_COUNT))
TRIALS = Domain("a whole number from 0 to 2**53", lambda x: (x >= 0) & (x <= 2.0**53) & (np.floor(x) == x))


class Random:
    """Marks the distributions, which count as formulas where they stand for a parameter."""


def is_formula(value: Any) -> bool:
    """Whether a stored parameter still has to be resolved by a model. A tuple is a list of such."""
    return isinstance(value, str | tuple | Random) or callable(value)


def stored(value: Any, label: str) -> Any:
    """A parameter as a float, a read-only array, an expression, an array of them, or a formula."""
    if isinstance(value, int | float):
        return np.float64(value)
    if isinstance(value, Expression | arrays.Deferred | str | Random) or callable(value):
        return value
    if isinstance(value, list | tuple) and not all(isinstance(entry, int | float) for entry in value):
        return _stored_entries([stored(entry, label) for entry in value], label)
    array = np.asarray(value)
    if array.dtype.kind in "OU" and array.ndim:
        return stored(array.tolist(), label)
    if array.dtype.kind not in "biuf":
        raise ValueError(f"{label} must be a number, an array or a formula, not {value!r}.")
    array = array.astype(np.float64)
    array.flags.writeable = False
    return array[()]


def _stored_entries(entries: list[Any], label: str) -> Any:
    if any(map(is_formula, entries)):
        return tuple(entries)
    if len(set(map(shape_of, entries))) > 1:
        raise ValueError(f"{label} has rows of different lengths.")
    if any(map(arrays.is_symbolic, entries)):
        return arrays.wrap(np.array(entries, dtype=object))
    return stored(np.array(entries), label)


def shape_of(value: Any) -> tuple[int, ...]:
    return value.shape if isinstance(value, np.ndarray | arrays.Deferred) else ()


def mapped(function: Callable[[Any], Any], value: Any) -> Any:
    if isinstance(value, tuple):
        return [mapped(function, entry) for entry in value]
    return None if value is None else function(value)


def require(holds: Any, value: Any, label: str, wording: str, remedy: str = "") -> None:
    """Raise, naming the first entry of `value` at which `holds` is false."""
    if not holds.all():
        position = np.unravel_index(np.argmin(holds), holds.shape)
        place = f" at index {', '.join(map(str, position))}" if position else ""
        found = np.broadcast_to(value, holds.shape)[position]
        raise ValueError(f"{label} must be {wording}, not {shown(found)}{place}.{remedy}")


def fingerprint(value: Any) -> Hashable:
    """Equal for equal parameters. Expressions go by identity, since `==` on them builds a comparison."""
    if isinstance(value, Expression):
        return ("expression", id(value))
    if isinstance(value, tuple):
        return tuple(map(fingerprint, value))
    if isinstance(value, np.ndarray):
        entries = fingerprint(tuple(value.flat)) if value.dtype == object else (value + 0.0).tobytes()
        return (value.shape, entries)
    return value


def shown(value: Any) -> str:
    if isinstance(value, float):
        return repr(float(value)).removesuffix(".0")
    if isinstance(value, tuple):
        return f"[{', '.join(map(shown, value))}]"
    if isinstance(value, np.ndarray):
        text = np.array2string(np.asarray(value), separator=", ", threshold=20, formatter={"all": shown})
        return " ".join(text.split())
    return repr(value)
