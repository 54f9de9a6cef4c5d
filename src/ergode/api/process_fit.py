"""Fit a process whose variables are observed directly, by the density of each move from row to row."""

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from ergode.api.model import Model
from ergode.engine.generator import Seed

if TYPE_CHECKING:
    from ergode.api.fit import Fit


class Fitting(Model):
    def fit(
        self,
        data: Any,
        free: Iterable[str] | str | None = None,
        bounds: Mapping[str, Sequence[float | None]] | None = None,
        method: str | None = None,
        rng: Seed = None,
        *,
        origin: Any = None,
        time_unit: Any = None,
        level: float = 0.95,
    ) -> "Fit":
        """Estimate parameters by maximum likelihood, from the variables observed without error.

        The search starts at the model's own values, and the likelihood is conditional on the first row.

        Parameters
        ----------
        data
            A column for each variable, with NaN at gaps: a DataFrame indexed by time, or a dict of arrays.
            A list of such tables, or several simulated paths, are independent series.
        free
            The parameters to estimate; by default all that the dynamics use.
        bounds
            Pairs by name, with None for an open end.
        method
            By default the exact density if there is one, and otherwise "bridge", which simulates it and
            refines it until the estimates settle. "exact" insists on it. "euler" takes one biased step.
        rng
            The seed of the bridges.
        origin, time_unit
            The index value that is time 0 and, for dates, the length of a unit of time.
        level
            That of the intervals.
        """
        from ergode.api.process_data import fit_process  # It needs SciPy, which simulating does not.

        return fit_process(
            self, data, free, bounds, method, rng, {"origin": origin, "time_unit": time_unit}, level
        )
