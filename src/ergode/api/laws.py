"""`evolve`, `stationary`, `first_passage` and `check`: a process's answers from its equation."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import xarray as xr

from ergode.api import law_check, law_exits, law_inputs, law_labels
from ergode.api.simulation import Simulation
from ergode.checks import increasing_times, positive_number, whole_number
from ergode.engine.expression import Expression
from ergode.engine.generator import Seed
from ergode.errors import warn
from ergode.laws import evolution, passage, stationary
from ergode.laws.frames import following
from ergode.laws.lattices import lattice_of
from ergode.laws.model import Model
from ergode.laws.request import Request
from ergode.laws.threads import one_blas_thread
from ergode.paths.kernels import cached

Grid = Mapping[str, Sequence[float]] | None

_NOTABLE_ERROR = 1e-5


class Laws(Simulation):
    def evolve(
        self,
        times: Any,
        grid: Grid = None,
        *,
        tolerance: float | None = None,
        variables: str | Sequence[str] | None = None,
        start: xr.DataArray | None = None,
        since: float = 0.0,
    ) -> xr.DataArray:
        """The law at each time, from the master or Fokker-Planck equation, as `(time, *variables)`.

        It is a density along continuous variables, averaged over cells whose centres are the coordinates, and
        a probability along discrete ones. `attrs` holds an `error` estimate and the `lost_mass`. The accessor
        `law.ergode` gives moments and marginals.

        Parameters
        ----------
        times
            One time or an increasing sequence, counted from 0.
        grid
            `{"x": (low, high, cells)}` for any of the variables, or `(low, high)` for a count. Left out, it
            is chosen to hold and resolve the law.
        tolerance
            The error allowed, as the integral of its absolute value at the worst time: by default 1e-3, or
            1e-7 if every variable is discrete.
        variables
            Return only the joint law of these.
        start, since
            A law to start from, such as an earlier result, and the time at which it holds.
        """
        times = increasing_times(times)
        if not 0 <= since <= times[0]:
            raise ValueError(f"since must lie from 0 to the first time, {times[0]:g}, not at {since!r}.")
        request = self._request(grid, tolerance, variables, start=start, since=float(since))
        with one_blas_thread():
            law = evolution.evolve(request, times)
        _warn_of(law.error, law.lost, request)
        return law_labels.labelled(law, request, times)

    def stationary(
        self,
        grid: Grid = None,
        *,
        tolerance: float | None = None,
        variables: str | Sequence[str] | None = None,
    ) -> xr.DataArray:
        """The law that the process settles into, labelled as by `evolve` but without `time`.

        If there is none, or there are several, the error says why.
        """
        request = self._request(grid, tolerance, variables)
        with one_blas_thread():
            law = stationary.stationary(request)
        _warn_of(law.error, law.lost, request)
        return law_labels.labelled(law, request, None)

    def first_passage(
        self,
        until: Any,
        times: Any = None,
        grid: Grid = None,
        *,
        tolerance: float | None = None,
        start: xr.DataArray | None = None,
    ) -> xr.Dataset:
        """When a condition first holds, from the equation, however rare that is.

        The result has `probability` (of ever arriving), `mean` (infinite unless that is 1) and
        `conditional_mean`, and by way out `exit_probability(exit)` and `exit_mean(exit)`. `times` adds
        `survival(time)`, `density(time)` and `exit_density(time, exit)`.

        Parameters
        ----------
        until
            A condition such as "x >= 1" or "abs(x) >= 1", or a dict of them by the names of the exits.
        times, grid, start
            As for `evolve`.
        tolerance
            The relative error allowed in the probability and the mean, and the absolute one in the curves.
        """
        asked = np.empty(0) if times is None else increasing_times(times)
        exits = law_exits.read(until, self._condition, self._equation(self.variables))
        request = self._request(grid, tolerance, None, start=start, exits=list(exits.values()), until=until)
        if not isinstance(until, Mapping) and (halves := law_exits.sides(request.model, request.start)):
            exits, request = halves, replace(request, model=request.model.with_exits(list(halves.values())))
        with one_blas_thread():
            found = passage.first_passage(request, asked)
        _warn_of(found.error, found.lost if grid else 0.0, request)
        return law_labels.labelled_passage(found, list(exits), None if times is None else asked, request)

    def check(
        self, times: Any, paths: int = 20_000, rng: Seed = None, *, grid: Grid = None, **options: Any
    ) -> xr.Dataset:
        """Run paths and the equation, and report whether they agree.

        `agree` is the verdict. For each `(time, variable)`, `distance` is the greatest difference between the
        two cumulative laws, and `limit` what chance and the solvers' errors explain. The means and standard
        deviations from both sides are beside them. Other options, such as `dt`, go to `simulate`.
        """
        times, paths = increasing_times(times), whole_number(paths, "paths", least=100)
        laws = {}
        for group in filter(
            None, [self.discrete, *((name,) for name in self.variables if name not in self.discrete)]
        ):
            request = self._request(grid, None, group)
            with one_blas_thread():
                law = evolution.evolve(request, times)
            _warn_of(law.error, law.lost, request)
            for name in group:
                marginal = law.reduced(law.edges, [name] if name in self.discrete else [])
                laws[name] = law_labels.labelled(marginal, replace(request, variables=[name]), times)
        return law_check.compare(
            [laws[name] for name in self.variables], self.simulate(times, paths, rng, **options)
        )

    def _equation(self, wanted: Sequence[str]) -> Model:
        return cached(self._system.cache, ("equation", *wanted), lambda: Model(self._system, wanted))

    def _request(
        self,
        grid: Grid,
        tolerance: float | None,
        variables: Any,
        start: Any = None,
        since: float = 0.0,
        exits: Sequence[Expression] = (),
        until: Any = None,
    ) -> Request:
        whole = self._equation(self.variables)
        cells, limits = law_inputs.read_grid(grid, whole)
        if exits and start is None:  # A lattice is followed exactly, and needs no cells.
            cells = {name: each for name, each in cells.items() if not lattice_of(self._system, name)}
        names = [] if exits else law_inputs.read_variables(variables, whole)
        wanted = [*names, *cells, *limits] if start is None else self.variables
        model = Model(self._system, wanted, exits) if exits else self._equation(wanted)
        model.require_supported()
        law = None if start is None else law_inputs.read_start(start, model)
        tolerance = None if tolerance is None else positive_number(tolerance, "tolerance")
        scout = functools.partial(law_inputs.scout, self, model, until, law)
        return Request(
            model if grid else following(model), names, scout, cells, limits, tolerance, law, since
        )


def _warn_of(error: float, lost: float, request: Request) -> None:
    allowed = request.given_tolerance or max(request.tolerance, _NOTABLE_ERROR)
    if lost > allowed and (request.grid or request.limits):
        warn(
            f"A probability of {lost:.3g} leaves the given grid, and is missing from the result. "
            "Widen the grid, or leave it out to have one chosen."
        )
    elif not error <= 2 * allowed:
        warn(
            f"The estimated error is {error:.2g}, above the tolerance of {allowed:g}, and a better answer "
            "would cost too much. Ask for fewer variables or later times, raise tolerance, or use simulate."
        )
