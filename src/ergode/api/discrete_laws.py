"""What differs in discrete time about `evolve` and `first_passage`."""

from typing import Any

import xarray as xr

from ergode.api.laws import Grid, Laws
from ergode.checks import whole_number


class DiscreteLaws(Laws):
    _is_stepwise = True

    def evolve(self, times: Any, grid: Grid = None, *, since: float = 0, **options: Any) -> xr.DataArray:
        """The law after each of these numbers of steps, as `(time, *variables)`.

        The variables are counts, and at most one continuous variable whose step has a density. The result and
        the options `tolerance`, `variables` and `start` are as for `Process.evolve`.
        """
        return super().evolve(times, grid, since=whole_number(since, "since", least=0), **options)

    def first_passage(self, until: Any, times: Any = None, grid: Grid = None, **options: Any) -> xr.Dataset:
        """The first step at which a condition holds, from the equation, as for `Process.first_passage`.

        Here `density(time)` is the chance of arriving at that very step. A start where it holds arrives at 0.
        """
        return super().first_passage(until, times, grid, **options)
