"""`evolve`, `stationary`, `first_passage` and `check` in discrete time."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import xarray as xr

from ergode.api import law_exits, law_labels
from ergode.api.laws import Grid, Laws, _warn_of
from ergode.checks import whole_number
from ergode.laws import discrete_passage
from ergode.laws.discrete import DiscreteModel
from ergode.laws.discrete_steps import Steps
from ergode.laws.request import Request
from ergode.laws.threads import one_blas_thread


class DiscreteLaws(Laws):
    def evolve(self, times: Any, grid: Grid = None, *, since: float = 0, **options: Any) -> xr.DataArray:
        """The law after each of these numbers of steps, as `(time, *variables)`.

        The variables are counts, and at most one continuous variable whose step has a density. The result and
        the options `tolerance`, `variables` and `start` are as for `Process.evolve`.
        """
        times, since = self._times(times), whole_number(since, "since", least=0)
        law = super().evolve(times, grid, since=since, **options)
        return law.assign_coords(time=times)

    def stationary(self, grid: Grid = None, **options: Any) -> xr.DataArray:
        """The law that a step leaves unchanged, if there is just one, as for `Process.stationary`."""
        kept = self._request(grid, None, options.get("variables")).model.kept
        if not grid and (model := DiscreteModel(self._system, kept)).is_autonomous:
            model.refuse_free_counts()
        return super().stationary(grid, **options)

    def first_passage(
        self,
        until: Any,
        times: Any = None,
        grid: Grid = None,
        *,
        tolerance: float | None = None,
        start: xr.DataArray | None = None,
    ) -> xr.Dataset:
        """The first step at which a condition holds, from the equation, as for `Process.first_passage`.

        Here `density(time)` is the chance of arriving at that very step. A start where it holds arrives at 0.
        """
        asked = np.empty(0) if times is None else self._times(times)
        exits = law_exits.read(until, self._condition, self._equation(self.variables))
        request = self._request(grid, tolerance, None, start=start, exits=list(exits.values()), until=until)
        if not isinstance(until, Mapping) and (halves := law_exits.sides(request.model, request.start)):
            exits, request = halves, replace(request, model=request.model.with_exits(list(halves.values())))
        with one_blas_thread():
            found = discrete_passage.first_passage(request, asked.astype(float))
        _warn_of(found.error, found.lost if grid else 0.0, request)
        return law_labels.labelled_passage(found, list(exits), None if times is None else asked, request)

    def check(self, times: Any, *arguments: Any, **options: Any) -> xr.Dataset:
        """Run paths and the equation, and report whether they agree, as `Process.check` does."""
        return super().check(self._times(times), *arguments, **options)

    def _request(self, *arguments: Any, **options: Any) -> Request:
        request = super()._request(*arguments, **options)
        model = DiscreteModel(self._system, request.model.kept, options.get("exits", ()))
        return replace(request, model=model, march=Steps)
