"""A model's parameters: numbers, arrays and tables. Kernels take them as data."""

import functools
import reprlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from ergode.engine.expression import INT, Expression, cast, element, symbol, where
from ergode.engine.functions import minimum
from ergode.engine.lanes import Variable, argument, repeat
from ergode.errors import ModelError, choices
from ergode.formulas.stored import StoredArray

RESERVED = ("t", "time", "path")
_PIECE = ("origin", "level", "slope")


def brief(value: Any) -> str:
    """For a message: what the user gave, which may be of any size."""
    shown = reprlib.Repr()
    shown.maxstring = shown.maxother = 80
    shown.maxlevel = 2
    return shown.repr(value)


def check_name(name: Any, role: str, reserved: Iterable[str] = RESERVED) -> str:
    if not isinstance(name, str) or not name.isidentifier() or name in ("and", "or", "not", "if", "else"):
        raise ModelError(f"{brief(name)} cannot name a {role}. Use letters, digits and _, a letter first.")
    if name in reserved:
        raise ModelError(f"{name!r} is reserved, and cannot name a {role}. Choose another name.")
    return name


def refuse_masked(value: Any, label: str) -> None:
    rows = value if isinstance(value, list | tuple) else [value]
    if any(isinstance(row, np.ndarray) and np.any(getattr(row, "mask", False)) for row in rows):
        raise ModelError(
            f"{label} has masked entries, but formulas see all. Pass its .compressed() or .filled()."
        )


def _numbers(value: Any, label: str) -> np.ndarray:
    refuse_masked(value, label)
    try:
        given = np.asarray(value)
        if given.dtype.kind not in "biufO" or value is None:
            raise TypeError
        array = np.array(given, float, order="C")
    except (TypeError, ValueError, OverflowError):
        raise ModelError(
            f"{label} must be a number or a regular array of numbers, not {brief(value)}."
        ) from None
    array.flags.writeable = False
    return array


@dataclass(frozen=True, eq=False)
class Table:
    """A covariate: formulas see its value at `t`.

    `kind="linear"` joins the points by straight lines, and must cover the whole run. `kind="step"` holds
    each value until the next time, and the last one for ever.
    """

    times: Any
    values: Any
    kind: str = "linear"

    def __post_init__(self) -> None:
        times, values = _numbers(self.times, "A Table's times"), _numbers(self.values, "A Table's values")
        if self.kind not in ("linear", "step"):
            raise ModelError(f"A Table's kind is 'linear' or 'step', not {self.kind!r}.")
        if times.ndim != 1 or times.shape != values.shape or len(times) < 1 + (self.kind == "linear"):
            raise ModelError(
                f"A Table needs one value for each time, and two times to draw a line, "
                f"but the shapes are {times.shape} and {values.shape}."
            )
        if len(bad := np.flatnonzero(~np.isfinite(times) | ~np.isfinite(values))):
            raise ModelError(f"Row {bad[0]} of a Table is missing or infinite. Drop it or fill it in.")
        if len(bad := np.flatnonzero(np.diff(times) <= 0)):
            raise ModelError(
                f"A Table's times must increase, but row {bad[0] + 1} has {times[bad[0] + 1]:g}."
            )
        object.__setattr__(self, "times", times)
        object.__setattr__(self, "values", values)

    @functools.cached_property
    def pieces(self) -> np.ndarray:
        """For each row: its time, its value and the slope from there on."""
        slopes = np.zeros(len(self.times))
        if self.kind == "linear":
            slopes[:-1] = np.diff(self.values) / np.diff(self.times)
        return np.column_stack([self.times, self.values, slopes])


def _checked(name: str, value: Any) -> Any:
    if isinstance(value, Table) or (type(value) is float and value == value):
        return value
    for labels in getattr(value, "axes", ()):
        if labels.dtype.kind in "iu" and list(labels) != list(range(len(labels))):
            raise ModelError(
                f"The parameter {name!r} has whole numbers for labels, but formulas index it by position "
                "from 0. Pass its .to_numpy(), or for values over time an eg.Table."
            )
    array = _numbers(value, f"The parameter {name!r}")
    if np.isnan(array).any():
        raise ModelError(f"The parameter {name!r} {'holds' if array.ndim else 'is'} NaN. Give it a value.")
    return array if array.ndim else float(array)


class Parameters:
    """Immutable values by name. Two with the same `layout` can share compiled code."""

    def __init__(self, given: Mapping[str, Any], reserved: Iterable[str] = RESERVED) -> None:
        reserved = tuple(reserved)
        self._take(
            {check_name(name, "parameter", reserved): each for name, each in given.items()}, {}, frozenset()
        )

    def _take(self, given: Mapping[str, Any], earlier: Mapping[str, Any], integers: frozenset[str]) -> None:
        self.values = {**earlier, **{name: _checked(name, each) for name, each in given.items()}}
        self.integers = integers | {
            name
            for name, each in given.items()
            if type(each) is not float and np.asarray(each).dtype.kind in "iu"
        }
        self.numbers = {name: value for name, value in self.values.items() if type(value) is float}
        others = {name: value for name, value in self.values.items() if name not in self.numbers}
        self.tables = {name: value for name, value in others.items() if isinstance(value, Table)}
        self.arrays = {name: value for name, value in others.items() if isinstance(value, np.ndarray)}

    def updated(self, changes: Mapping[str, Any]) -> "Parameters":
        for name in changes.keys() - self.values.keys():
            raise ModelError(f"The model has no parameter {name!r}. {choices(name, self.values)}")
        updated = object.__new__(Parameters)
        updated._take(changes, self.values, self.integers)
        return updated

    @functools.cached_property
    def layout(self) -> tuple[Any, ...]:
        return tuple(
            (name, "table" if name in self.tables else getattr(each, "shape", ()))
            for name, each in self.values.items()
        )

    @functools.cached_property
    def whole(self) -> frozenset[str]:
        """The numbers and arrays that hold only whole numbers."""
        arrays = (name for name, array in self.arrays.items() if (array == np.rint(array)).all())
        return frozenset([*arrays, *(name for name, number in self.numbers.items() if number.is_integer())])

    def symbols(self) -> dict[str, Any]:
        """What formulas see. A table is its current straight piece, whose three symbols solvers supply."""
        seen: dict[str, Any] = {name: symbol(name) for name in self.numbers}
        seen |= {name: StoredArray(name, f"{name}[]", array.shape) for name, array in self.arrays.items()}
        for name in self.tables:
            origin, level, slope = (symbol(f"{name}.{part}") for part in _PIECE)
            seen[name] = level + slope * (symbol("t") - origin)
        return seen

    @functools.cached_property
    def buffers(self) -> dict[str, Any]:
        """The arguments of a kernel that uses `loads`, `load_pieces` or an array."""
        return {
            "parameters": np.array(list(self.numbers.values()), float),
            **{f"{name}[]": array.ravel() for name, array in self.arrays.items()},
            **{f"{name}[]": table.pieces.ravel() for name, table in self.tables.items()},
            **{f"{name}.rows": len(table.times) for name, table in self.tables.items()},
        }

    def loads(self) -> dict[str, Expression]:
        """In a kernel: the values to substitute for the symbols of numbers."""
        return {name: element("parameters", position) for position, name in enumerate(self.numbers)}

    def load_pieces(self, time: Any) -> dict[str, Expression]:
        """In a kernel: the values of the tables' symbols from `time` up to their next rows."""
        pieces: dict[str, Expression] = {}
        for name in self.tables:
            row = Variable(0, uniform=not cast(time).varying)
            reach = Variable(argument(f"{name}.rows", INT), uniform=True)
            with repeat(lambda reach=reach: reach.value > 1, interruptible=False):  # type: ignore[misc]
                half = reach.value >> 1
                ahead = minimum(row.value + half, argument(f"{name}.rows", INT) - 1)
                row.value = where(element(f"{name}[]", 3 * ahead) <= cast(time), ahead, row.value)
                reach.value -= half
            pieces |= {
                f"{name}.{part}": element(f"{name}[]", 3 * row.value + at) for at, part in enumerate(_PIECE)
            }
        return pieces

    def at(self, time: Any = 0.0) -> dict[str, Any]:
        """What `graph.evaluate` needs at a time, or an array of times: `t`, every symbol and buffer."""
        values = {**self.numbers, **self.buffers, "t": time}
        for name, table in self.tables.items():
            piece = table.pieces[np.maximum(np.searchsorted(table.times, time, "right") - 1, 0)]
            values |= {f"{name}.{part}": piece[..., at] for at, part in enumerate(_PIECE)}
        return values

    def knots(self, start: float, end: float) -> np.ndarray:
        """The times of the tables' rows in (start, end]. Every table must cover that stretch."""
        for name, table in self.tables.items():
            first, last = table.times[0], table.times[-1] if table.kind == "linear" else np.inf
            if first > start or last < end * (1 - 1e-12):
                raise ModelError(
                    f"The table {name!r} covers t = {first:g} to {last:g}, but the run needs {start:g} to "
                    f"{end:g}. Add rows to it, or shorten the run."
                )
        times = np.concatenate([[], *(table.times for table in self.tables.values())])
        return times[(times > start) & (times <= end)]
