"""The result of an integral or an expectation, and labelled results made quickly."""

import functools
import html
import math
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    import xarray as xr

_ENDINGS = {
    "atol": "met atol",
    "rtol": "met rtol",
    "budget": "stopped at the budget",
    "doubt": "stopped in doubt",
    "exact": "exact",
}


def with_error(value: float, error: float) -> str:
    """A value and its error, both to the second significant digit of the error."""
    if not (math.isfinite(value) and 0 < error < math.inf):
        return f"{value:.{15 if error == 0 else 3}g} ± {error:g}"
    leading = math.floor(math.log10(max(abs(value), error)))
    last = max(int(f"{error:.1e}".partition("e")[2]) - 1, leading - 15)
    if -5 < leading < 7 and last <= 0:
        return f"{value:z.{-last}f} ± {error:.{-last}f}"
    digits, unit = max(leading - last, 0), 10.0 ** max(leading, -307)
    return f"({value / unit:z.{digits}f} ± {error / unit:.{digits}f})e{max(leading, -307):+03d}"


# Dimensions and values.
Labelled = tuple[Any, np.ndarray]


@dataclass(frozen=True, eq=False, repr=False)
class Estimate:
    """A number, or an array of them, with its standard error.

    `stopped` says why the work ended: "atol", "rtol", "budget", "doubt" or "exact". `converged` is false if
    a tolerance was missed or the error bar is in doubt, and `notes` then says why. `bias` bounds the
    systematic error, such as that of a step size; `stderr` includes it.
    """

    value: Any
    stderr: Any
    evaluations: int
    method: str
    stopped: str
    converged: bool = True
    bias: Any = 0.0
    degrees_of_freedom: float = math.inf
    seed: int | None = None
    notes: tuple[str, ...] = ()
    details: Mapping[str, Any] = field(default_factory=dict)
    points: "xr.Dataset | None" = None
    # Evaluations so far, value and standard error, after each round.
    rounds: Sequence[tuple[int, Any, Any]] = ()

    def interval(self, level: float = 0.95) -> tuple[Any, Any]:
        """The two ends of a confidence interval, from Student's t."""
        from scipy import special  # Slow to import.

        if not 0 < level < 1:
            raise ValueError(f"level must lie between 0 and 1, as 0.95 does, not {level!r}.")
        reach = float(special.stdtrit(min(self.degrees_of_freedom, 1e12), (1 + level) / 2)) * self.stderr
        with np.errstate(invalid="ignore"):
            return self.value - reach, self.value + reach

    @functools.cached_property
    def history(self) -> "xr.Dataset":
        """`value` and `stderr` after each round, along `evaluations`."""
        import xarray as xr  # Slow to import.

        rounds = self.rounds or [(self.evaluations, self.value, self.stderr)]
        counts, values, errors = map(np.array, zip(*rounds, strict=True))
        dimensions = ("evaluations", *component_dimensions(np.ndim(self.value)))
        variables = {"value": (dimensions, values), "stderr": (dimensions, errors)}
        return xr.Dataset(variables, {"evaluations": counts}, {"method": self.method})

    def __float__(self) -> float:
        if np.ndim(self.value):
            raise TypeError(f"This estimate has the shape {self.value.shape}. Index its `value`.")
        return self.value

    def __format__(self, specification: str) -> str:
        if not specification:
            return str(self)
        return f"{float(self):{specification}} ± {self.stderr:{specification}}"

    def __str__(self) -> str:
        if not np.ndim(self.value):
            return with_error(self.value, self.stderr)
        texts = np.frompyfunc(with_error, 2, 1)(self.value, self.stderr)
        return np.array2string(texts, separator=", ", formatter={"all": str})

    def __repr__(self) -> str:
        return f"Estimate({self}, {self.account})"

    @property
    def account(self) -> str:
        """How the estimate was reached, in a few words."""
        if self.stopped == "exact":
            return f"exact, by {self.method}"
        return f"{self.evaluations:,} evaluations by {self.method}, {_ENDINGS[self.stopped]}"

    def _repr_html_(self) -> str:
        rows = [("Estimate", str(self)), ("Work", self.account), *(("Note", note) for note in self.notes)]
        cells = "".join(f"<tr><th>{name}</th><td>{html.escape(text)}</td></tr>" for name, text in rows)
        return f"<table>{cells}</table>"


def is_xarray(value: Any, kind: str = "DataArray") -> bool:
    """Asks without importing xarray, which is slow."""
    return isinstance(value, getattr(sys.modules.get("xarray"), kind, ()))


def dataset(
    variables: Mapping[str, Labelled], coordinates: Mapping[str, Any], attrs: dict[str, Any]
) -> "xr.Dataset":
    """`xr.Dataset` of these. The caller gives up its arrays, which are not copied.

    The public constructor takes longer than a small simulation, so plain labels go through an internal one.
    A test compares the two.
    """
    import xarray as xr  # Slow to import.

    if (labels := _labels(coordinates)) is None:
        return xr.Dataset(variables, coordinates, attrs)
    parts: dict[Any, Any] = {name: xr.Variable(*each, fastpath=True) for name, each in variables.items()}
    return xr.Dataset._construct_direct(parts | labels[0], set(labels[0]), attrs=attrs, indexes=labels[1])


def data_array(
    name: str, variable: Labelled, coordinates: Mapping[str, Any], attrs: dict[str, Any]
) -> "xr.DataArray":
    """Likewise for one variable."""
    import xarray as xr

    if (labels := _labels(coordinates)) is None:
        return xr.DataArray(variable[1], coordinates, variable[0], name, attrs)
    own = xr.Variable(variable[0], variable[1], attrs, fastpath=True)
    return xr.DataArray(own, labels[0], name=name, indexes=labels[1], fastpath=True)


def _labels(coordinates: Mapping[str, Any]) -> tuple[dict[Any, Any], dict[Any, Any]] | None:
    """The coordinates and indexes as xarray holds them, or None if that takes its own conversions."""
    import pandas as pd
    import xarray as xr
    from xarray.indexes import PandasIndex

    arrays = (each[1] if isinstance(each, tuple) else each for each in coordinates.values())
    plain = all(
        type(each) in (pd.Index, pd.RangeIndex) or (isinstance(each, np.ndarray) and each.dtype.kind in "ifU")
        for each in arrays
    )
    if not (plain and hasattr(xr.Dataset, "_construct_direct")):
        return None
    parts: dict[Any, Any] = {}
    indexes = {}
    for name, each in coordinates.items():
        if isinstance(each, tuple):
            parts[name] = xr.Variable(each[0], each[1], fastpath=True)
        else:
            is_index = isinstance(each, pd.Index)
            index = each.rename(name) if is_index else pd.Index(each, name=name, copy=False)
            indexes[name] = PandasIndex(index, name, None if is_index else each.dtype, fastpath=True)
            parts |= indexes[name].create_variables()
    return parts, indexes


def component_dimensions(count: int) -> list[str]:
    """Names for the axes of an array-valued estimate."""
    return ["component"] if count == 1 else [f"component_{axis}" for axis in range(count)]


def shaped(values: np.ndarray, shape: tuple[int, ...]) -> Any:
    """Flat components in the formula's shape, or as a plain float."""
    return values.reshape(shape) if shape else values.item()
