"""Moments and marginals of a law, as the accessor `law.ergode`."""

import inspect
from collections.abc import Callable, Container, Sequence
from typing import Any

import numpy as np
import xarray as xr

from ergode.errors import choices

_LARGE = 100_000


def width_name(name: str, variables: Container[str]) -> str:
    """The coordinate for the widths of a variable's cells, which gives way to a variable of that name."""
    label = f"{name}_width"
    while label in variables:
        label += "_"
    return label


def _widths(law: xr.DataArray, name: str) -> str | None:
    """The name of that coordinate, if the law has it."""
    for label in map(str, law.coords):
        if label.rstrip("_") == f"{name}_width" and label not in law.dims:
            each = law.coords.variables[label]
            if each.dims == (name,) and each.dtype.kind == "f":
                return label
    return None


def edges_of(law: xr.DataArray, name: str) -> np.ndarray:
    """The edges of a continuous variable's cells: from their widths, or else midway between the centres."""
    centres = law.coords.variables[name].values.astype(float)
    if label := _widths(law, name):
        halves = law.coords.variables[label].values / 2
        if (np.abs(np.diff(centres) / (halves[1:] + halves[:-1]) - 1) <= 1e-3).all():
            return np.append(centres - halves, centres[-1] + halves[-1])
    if centres.size < 2:
        raise ValueError(f"The coordinate {name!r} needs at least two points to describe cells.")
    middles = (centres[1:] + centres[:-1]) / 2
    return np.concatenate([[2 * centres[0] - middles[0]], middles, [2 * centres[-1] - middles[-1]]])


@xr.register_dataarray_accessor("ergode")
class LawSummary:
    """Each answer keeps the law's `time`. A name may be left out if the law has only one variable."""

    def __init__(self, law: xr.DataArray) -> None:
        self._law = law
        self._dims = [str(name) for name in law.dims if name != "time"]
        self._coordinates, widths = law.coords.variables, {_widths(law, name) for name in self._dims}
        others = (
            name
            for name, each in self._coordinates.items()
            if {*each.dims} & {*self._dims} and name not in widths
        )
        self.variables = list(dict.fromkeys([*self._dims, *map(str, others)]))

    def is_continuous(self, name: str) -> bool:
        return bool(_widths(self._law, name)) or self._coordinates[name].dtype.kind == "f"

    def _named(self, name: str | None) -> str:
        if name is None and len(self.variables) == 1:
            return self.variables[0]
        if name not in self.variables:
            subject = (
                "Name one of the law's variables." if name is None else f"The law has no variable {name!r}."
            )
            raise ValueError(f"{subject} {choices(name, self.variables)}")
        return name

    def _masses(self, names: Sequence[str]) -> xr.Variable:
        """The probability of each cell of the dimensions that these variables span."""
        spanned = [dim for dim in self._dims if any(dim in self._coordinates[name].dims for name in names)]
        dims = list(self._law.dims)
        operands: list[Any] = [self._law.values, range(len(dims))]
        for dim in filter(self.is_continuous, self._dims):
            operands += [np.diff(edges_of(self._law, dim)), [dims.index(dim)]]
        kept = [dim for dim in dims if dim == "time" or dim in spanned]
        sums = np.einsum(*operands, [dims.index(dim) for dim in kept], optimize=self._law.size > _LARGE)
        return xr.Variable(kept, sums)

    def _labelled(self, values: xr.Variable, name: str | None = None) -> xr.DataArray:
        coordinates = {key: each for key, each in self._coordinates.items() if {*each.dims} <= {*values.dims}}
        return xr.DataArray(values, coordinates, name=name)

    def _summed(self, values: xr.Variable) -> xr.Variable:
        return values.reduce(np.sum, [dim for dim in values.dims if dim != "time"])

    def total(self) -> xr.DataArray:
        """The probability on the whole grid, which falls short of 1 by what has been lost."""
        return self._labelled(self._masses([]))

    def marginal(self, *names: str) -> xr.DataArray:
        """The joint law of these variables alone."""
        names = tuple(map(self._named, names))
        values = self._masses(names)
        for name in filter(self.is_continuous, names):
            values = values / xr.Variable(name, np.diff(edges_of(self._law, name)))
        law = self._labelled(values)
        if not {*names} <= {*self._dims}:  # A count that a conservation law fixes lies over the other counts.
            law = law.groupby([name for name in names if not self.is_continuous(name)]).sum().fillna(0.0)
        kind = "density" if any(map(self.is_continuous, names)) else "probability"
        return law.transpose(..., *names).rename(kind).assign_attrs(self._law.attrs)

    def expect(self, function: Callable[..., Any]) -> xr.DataArray:
        """The mean of a function whose arguments are named after variables, such as `lambda x: x**4`."""
        names = [self._named(name) for name in inspect.signature(function).parameters]
        values = function(*(self._law[name] for name in names))
        weighted = self._labelled(self._masses(names)) * values
        return weighted.sum([each for each in self._dims if each in weighted.dims], skipna=False).rename(None)

    def _product_moment(self, names: Sequence[str], centred: bool) -> xr.DataArray:
        masses = self._masses(names)
        weighted = masses = masses / self._summed(masses)
        for name in names:
            values = self._coordinates[name].to_base_variable()
            weighted = weighted * (values - self._summed(masses * values) if centred else values)
        return self._labelled(self._summed(weighted))

    def mean(self, name: str | None = None) -> xr.DataArray:
        return self._product_moment([self._named(name)], centred=False)

    def cov(self, first: str, second: str) -> xr.DataArray:
        return self._product_moment([self._named(first), self._named(second)], centred=True)

    def var(self, name: str | None = None) -> xr.DataArray:
        return self.cov(self._named(name), self._named(name))

    def sd(self, name: str | None = None) -> xr.DataArray:
        return self.var(name) ** 0.5

    def quantile(self, share: float, name: str | None = None) -> xr.DataArray:
        """The value below which this share of the probability lies."""
        if not 0 <= share <= 1:
            raise ValueError(f"share must be a probability from 0 to 1, not {share!r}.")
        name = self._named(name)
        law, is_continuous = self.marginal(name), self.is_continuous(name)
        points = edges_of(law, name) if is_continuous else law[name].values

        def of_one(values: np.ndarray) -> float:
            totals = np.cumsum(values * np.diff(points) if is_continuous else values)
            if is_continuous:
                return float(np.interp(share * totals[-1], np.append(0, totals), points))
            return float(points[np.searchsorted(totals, share * totals[-1])])

        return xr.apply_ufunc(of_one, law, input_core_dims=[[name]], vectorize=True, keep_attrs=False).rename(
            name
        )

    def moments(self) -> xr.Dataset:
        """`x_mean` and `x_sd` for every variable, named as in a summary of paths."""
        statistics = {"mean": self.mean, "sd": self.sd}
        return xr.Dataset(
            {f"{name}_{kind}": each(name) for name in self.variables for kind, each in statistics.items()}
        )
