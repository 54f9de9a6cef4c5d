"""`evolve`, `stationary`, `first_passage` and `check`: a process's answers from its equation."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import xarray as xr

from ergode.api import law_summary  # noqa: F401 (It registers the accessor.)
from ergode.api.simulation import Simulation
from ergode.checks import whole_number
from ergode.engine.generator import Seed
from ergode.formulas.system import System

if TYPE_CHECKING:
    from ergode.api.law_questions import Questions

Grid = Mapping[str, Sequence[float]] | None


class Laws(Simulation):
    _is_stepwise = False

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
        return self._questions(grid, tolerance).evolve(self._times(times), variables, start, since)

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
        return self._questions(grid, tolerance).stationary(variables)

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
        asked = None if times is None else self._times(times)
        return self._questions(grid, tolerance).first_passage(until, self._condition, asked, start)

    def check(
        self, times: Any, paths: int = 20_000, rng: Seed = None, *, grid: Grid = None, **options: Any
    ) -> xr.Dataset:
        """Run paths and the equation, and report whether they agree.

        `agree` is the verdict. For each `(time, variable)`, `distance` is the greatest difference between the
        two cumulative laws, and `limit` what chance and the solvers' errors explain. The means and standard
        deviations from both sides are beside them. Other options, such as `dt`, go to `simulate`.
        """
        times, paths = self._times(times), whole_number(paths, "paths", least=100)
        return self._questions(grid, None).check(times, lambda: self.simulate(times, paths, rng, **options))

    def _questions(self, grid: Grid, tolerance: float | None) -> "Questions":
        from ergode.api.law_questions import Questions  # It brings in SciPy, which paths do without.

        return Questions(self._system, self._is_stepwise, self.simulate, self._started, grid, tolerance)

    def _started(self, state: dict[str, Any]) -> Callable[..., xr.Dataset]:
        """`simulate`, from other starts."""
        description, parameters = replace(self._description, state=state), self._system.parameters
        changed = object.__new__(type(self))
        system = System(self._equations_type(description, parameters), parameters)
        vars(changed).update(vars(self), _description=description, _system=system)
        return changed.simulate
