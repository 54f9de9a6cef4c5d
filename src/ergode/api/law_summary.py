"""Moments and marginals of a law, as the accessor `law.ergode`."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import xarray as xr

from ergode.errors import choices


def edges_of(law: xr.DataArray, name: str) -> np.ndarray:
    """The edges of a continuous variable's cells: from their widths, or else midway between the centres."""
    centres = law[name].values.astype(float)
    if f"{name}_width" in law.coords:
        halves = law[f"{name}_width"].values / 2
        if np.allclose(np.diff(centres), halves[1:] + halves[:-1], rtol=1e-3, atol=0):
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
        widths = {f"{name}_width" for name in self._dims}
        others = (
            name for name, each in law.coords.items() if {*each.dims} & {*self._dims} and name not in widths
        )
        self.variables = list(dict.fromkeys([*self._dims, *map(str, others)]))

    def is_continuous(self, name: str) -> bool:
        return f"{name}_width" in self._law.coords or self._law[name].dtype.kind == "f"

    def _named(self, name: str | None) -> str:
        if name is None and len(self.variables) == 1:
            return self.variables[0]
        if name not in self.variables:
            subject = (
                "Name one of the law's variables." if name is None else f"The law has no variable {name!r}."
            )
            raise ValueError(f"{subject} {choices(name, self.variables)}")
        return name

    def _integrated(self, law: xr.DataArray, over: Sequence[str]) -> xr.DataArray:
        widths = [
            xr.DataArray(np.diff(edges_of(self._law, name)), dims=name)
            for name in over
            if self.is_continuous(name)
        ]
        return xr.dot(law, *widths, dim=list(over)) if widths else law.sum(over, skipna=False)

    def total(self) -> xr.DataArray:
        """The probability on the whole grid, which falls short of 1 by what has been lost."""
        return self._integrated(self._law, self._dims)

    def marginal(self, *names: str) -> xr.DataArray:
        """The joint law of these variables alone."""
        names = tuple(map(self._named, names))
        if {*names} <= {*self._dims}:
            law = self._integrated(self._law, [each for each in self._dims if each not in names])
        else:  # A count that a conservation law fixes is a coordinate over the other counts.
            spanned = {*names, *(dim for name in names for dim in self._law[name].dims)}
            law = self._integrated(self._law, [each for each in self._dims if each not in spanned])
            law = law.groupby([name for name in names if not self.is_continuous(name)]).sum().fillna(0.0)
        kind = "density" if any(map(self.is_continuous, names)) else "probability"
        return law.transpose(..., *names).rename(kind).assign_attrs(self._law.attrs)

    def expect(self, function: Callable[..., Any]) -> xr.DataArray:
        """The mean of a function whose arguments are named after variables, such as `lambda x: x**4`."""
        names = [self._named(name) for name in inspect.signature(function).parameters]
        law = self._spanning(names)
        values = function(*(law[name] for name in names))
        return self._integrated(law * values, [each for each in self._dims if each in law.dims]).rename(None)

    def _spanning(self, names: Sequence[str]) -> xr.DataArray:
        spanned = {dim for name in names for dim in self._law[name].dims}
        return self._integrated(self._law, [each for each in self._dims if each not in spanned])

    def _product_moment(self, names: Sequence[str], centred: bool) -> xr.DataArray:
        law = self._spanning(names)
        over = [each for each in self._dims if each in law.dims]
        weighted = law = law / self._integrated(law, over)
        for name in names:
            weighted = weighted * (law[name] - (self._integrated(law * law[name], over) if centred else 0))
        return self._integrated(weighted, over).rename(None)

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
