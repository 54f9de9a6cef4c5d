"""The peak of a hidden chain's likelihood, by quasi-Newton steps on EM's gradient, and its intervals."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import pandas as pd

from ergode.fitting.chain_em import Step, require_spread
from ergode.fitting.chain_layout import Coordinates, Layout, Values, flattened, held_entries
from ergode.fitting.free import Free
from ergode.fitting.likelihood import Optimum, assess, depth_of

# Profiles take work of the square of the free values times the densities, plus so many for each call.
_MOST_PROFILE_WORK, _DENSITIES_A_CALL = 2.5e7, 50_000


def examined(layout: Layout, values: Values, search: Callable[..., Optimum]) -> "Peak":
    near = Coordinates(layout, values, layout.names)

    def tangent(vector: np.ndarray) -> Callable[[np.ndarray], float]:
        step = Step(layout, near.values(vector))
        require_spread(layout, step, step.values)
        return lambda other: step.expected(near.values(other))

    return Peak(layout, near, search(near.log_likelihood, near.free, near.free.start, tangent))


class Peak:
    """Where a search in the coordinates `near` ended."""

    def __init__(self, layout: Layout, near: Coordinates, optimum: Optimum) -> None:
        self._layout, self._near, self.optimum = layout, near, optimum
        self.values = near.values(optimum.estimate)

    def _seen_in(self, free: Free, view: Callable[[Values], Values]) -> Optimum:
        """The same peak in other coordinates."""
        estimate, covariance = self.optimum.estimate, self.optimum.covariance

        def flat(vector: np.ndarray) -> np.ndarray:
            return flattened(view(self._near.values(vector)))

        moves = np.diag(1e-6 * np.where(estimate, np.abs(estimate), 1.0))
        slopes = np.array(
            [(flat(estimate + move) - flat(estimate - move)) / (2 * move.max()) for move in moves]
        )
        found = slopes.T @ np.nan_to_num(covariance) @ slopes
        # A probability at 0 has no standard error, but leaves the others in its row theirs.
        lost = np.array(self.optimum.free.labels)[np.isnan(covariance.diagonal())]
        unknown = (found.diagonal() == 0) | np.isin(free.labels, lost)
        found[unknown], found[:, unknown] = np.nan, np.nan
        return replace(self.optimum, free=free, estimate=flat(estimate), covariance=found)

    def _by_curvature(self, level: float) -> pd.DataFrame:
        layout, values = self._layout, self.values
        entries = Free(values, layout.names, {name: layout.bounds[name] for name in layout.names})
        entries.labels = layout.all_labels
        optimum = self._seen_in(entries, dict)
        held = flattened({name: held_entries(layout, name, each) for name, each in values.items()})
        variances, estimate = np.where(held, np.nan, optimum.covariance.diagonal()), optimum.estimate
        table = replace(optimum, covariance=np.diag(variances)).table(level)
        # An interval in logarithms says next to nothing of an entry that cannot be told from 0.
        ends = estimate + depth_of(level) * np.sqrt(variances) * np.array([[-1], [1]])
        near = (ends[0] < entries.low) | (ends[1] > entries.high)
        table.loc[near, ["low", "high"]] = ends.clip(entries.low, entries.high).T[near]
        return table

    def _profile(self, name: str, position: int, level: float) -> np.ndarray:
        """The ends of one entry's interval."""
        layout, is_probability = self._layout, name in self._layout.groups
        near = Coordinates(layout, self.values, layout.names, (name, position) if is_probability else None)
        own = np.array(near.free.labels) == layout.labels(name)[position]
        ends = self._seen_in(near.free, near.of).ends(near.log_likelihood, level, among=own)[:, own].ravel()
        return 1 - 1 / (1 + ends) if is_probability else ends

    def _twin(self, name: str, position: int) -> int | None:
        """An earlier probability that is 1 minus this one."""
        if (groups := self._layout.groups.get(name)) is None:
            return None
        members = np.flatnonzero(
            (groups == groups[position]) & ~held_entries(self._layout, name, self.values[name])
        )
        return int(members[0]) if len(members) == 2 and members[0] < position else None

    @property
    def _is_worth_profiles(self) -> bool:
        problem = self._layout.problem
        densities = len(problem.rows) * len(problem.states) + _DENSITIES_A_CALL
        return self.optimum.converged and len(self._near.free) ** 2 * densities <= _MOST_PROFILE_WORK

    def table(self, level: float) -> pd.DataFrame:
        """With profile intervals where they are affordable. The curvature's are too short on few rows."""
        table = self._by_curvature(level)
        if not self._is_worth_profiles:
            return table
        ends, is_known = table[["low", "high"]].to_numpy(copy=True), table["stderr"].notna().to_numpy()
        entries = [(name, at) for name in self._layout.names for at in range(np.size(self.values[name]))]
        for row in np.flatnonzero(is_known).tolist():
            name, position = entries[row]
            twin = self._twin(name, position)
            if twin is not None and is_known[other := row - position + twin]:
                ends[row] = 1 - ends[other, ::-1]
            elif len(found := self._profile(name, position, level)) and not np.isnan(found).any():
                ends[row] = found
        return table.assign(low=ends[:, 0], high=ends[:, 1])


def assessed_table(layout: Layout, values: Values, level: float) -> pd.DataFrame:
    peak = examined(layout, values, assess)
    peak.optimum.announced()
    return peak.table(level)
