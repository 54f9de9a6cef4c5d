"""Fit a hidden chain: EM, then quasi-Newton steps on the gradient that EM's expectation gives exactly."""

import contextlib
import copy
import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse

from ergode.chains.matrices import Matrix, off_diagonal, plus_diagonal, row_sums
from ergode.engine.runner import Runner
from ergode.errors import choices, warn
from ergode.filtering.chain import ChainModel, HiddenChain
from ergode.filtering.expectation import ClosedForm, Expectation, expected_log, probability_tables
from ergode.filtering.observations import Rows, total_of
from ergode.fitting.free import Free
from ergode.fitting.likelihood import Optimum, assess, depth_of, improve, maximize
from ergode.fitting.partitions import matched, partitions
from ergode.formulas.parameters import Parameters

_MOST_STEPS_ALONE, _MOST_STEPS_FIRST = 2000, 100
_TOLERANCE = 1e-7
# An entry expected to be used fewer times than this is at its bound, 0, and is held there.
_UNUSED = 1e-4
# Profiles take work of the square of the free values times the densities, plus so many for each call.
_MOST_PROFILE_WORK, _DENSITIES_A_CALL = 2.5e7, 50_000
# Other starts are tried on so many rows, for at most so many steps, and must gain this much log-likelihood.
_TRIAL_ROWS, _TRIAL_STEPS, _MARGIN = 3000, 30, 1.0
# A trial is given up if it would not catch up in so many steps like its last.
_PATIENCE = 4
# The share of each row that all states get at a fresh start, since EM never leaves a probability of 0.
_BLUR = 1e-4

Values = dict[str, Any]


@dataclass(frozen=True)
class ChainProblem:
    """`free` and `bounds` are the user's. `implied` adds to those bounds the ones that the model implies."""

    model: ChainModel
    states: list[Any]
    rows: Rows
    runner: Runner
    free: Sequence[str] | None
    bounds: Mapping[str, Any]
    implied: Callable[[Sequence[str], Mapping[str, Any]], dict[str, Any]]


class ChainFit(NamedTuple):
    """`table` and `log_likelihood` may be functions, as `Fit` allows."""

    model: ChainModel
    table: Any
    log_likelihood: Any
    free_parameters: int
    attrs: dict[str, Any]


class _Layout:
    """The free values by name. The chain's own are its positive entries, as a vector.

    `groups` numbers the entries of each vector of probabilities by the sum that they belong to.
    """

    def __init__(self, problem: ChainProblem) -> None:
        self.problem, model = problem, problem.model
        self.discrete, parameters = model.discrete, model.parameters
        self.least_probability = _UNUSED / model.observations.count(problem.rows)
        self.own = "matrix" if self.discrete else "rates"
        known = [self.own, *(name for name in parameters.values if name not in parameters.tables)]
        self.names = list(dict.fromkeys(known if problem.free is None else problem.free))
        for name in (*self.names, *problem.bounds):
            if name not in known or known.count(name) > 1:
                raise ValueError(f"The model has no single parameter {name!r} to fit. {choices(name, known)}")
        if not self.names:
            raise ValueError(f"free must name at least one parameter among: {', '.join(known)}.")
        self.seen = [name for name in self.names if name != self.own]
        entries = sparse.coo_array(model.matrix if self.discrete else off_diagonal(model.matrix))
        self.sources, self.targets, positive = (
            each[entries.data > 0] for each in (*entries.coords, entries.data)
        )
        self.start = {name: positive if name == self.own else parameters.values[name] for name in self.names}
        self.groups = {self.own: self.sources} if self.discrete and self.own in self.names else {}
        for name in probability_tables(model.observations) & {*self.seen}:
            self.groups[name] = np.arange(self.start[name].size) // self.start[name].shape[-1]
        plain = [name for name in self.seen if name not in self.groups]
        self.bounds = problem.implied(plain, problem.bounds) | dict.fromkeys(self.groups, (0, 1))
        self.bounds.setdefault(self.own, (0, None))
        self.limits = {name: self._limits(name) for name in self.seen}

    def _limits(self, name: str) -> tuple[float, float]:
        free = Free(self.start, [name], {name: self.bounds[name]})
        return free.low[0], free.high[0]

    def labels(self, name: str) -> list[str]:
        if name != self.own:
            return Free(self.start, [name]).labels
        states = self.problem.states
        return [
            f"{name}[{states[source]}, {states[target]}]"
            for source, target in zip(self.sources, self.targets, strict=True)
        ]

    @property
    def all_labels(self) -> list[str]:
        return [label for name in self.names for label in self.labels(name)]

    def matrix(self, entries: np.ndarray) -> Matrix:
        old = self.problem.model.matrix
        if sparse.issparse(old):
            matrix = sparse.csr_array((entries, (self.sources, self.targets)), old.shape)
        else:
            matrix = np.zeros(old.shape)
            matrix[self.sources, self.targets] = entries
        return matrix if self.discrete else plus_diagonal(matrix, -row_sums(matrix))

    def parameters(self, values: Values) -> Parameters:
        return self.problem.model.parameters.updated({name: values[name] for name in self.seen})

    def model(self, values: Values) -> ChainModel:
        model = replace(self.problem.model, parameters=self.parameters(values))
        return replace(model, matrix=self.matrix(values[self.own])) if self.own in values else model

    def given(self, model: ChainModel) -> HiddenChain:
        return model.given(self.problem.rows, self.problem.runner)

    def log_likelihood(self, values: Values) -> float:
        return total_of(self.given(self.model(values)).filter().terms)

    def on_first(self, count: int) -> "_Layout":
        shorter = copy.copy(self)
        shorter.problem = replace(self.problem, rows=self.problem.rows.first(count))
        return shorter


class _Step:
    """The E step at some values: the log-likelihood there, and `expected`, which touches it."""

    def __init__(self, layout: _Layout, values: Values) -> None:
        self._layout, self.values, self.model = layout, values, layout.model(values)
        chain = layout.given(self.model)
        posterior = chain.smooth()
        chain.observations.require_possible(posterior.terms, chain.rows)
        self.log_likelihood = total_of(posterior.terms)
        self._counts, self._first = np.asarray(posterior.counts), posterior.laws[:, 0].copy()
        self.seen = Expectation(chain, posterior.laws)
        self._links = chain.transitions.links
        self._known: dict[Any, float] = {}

    @property
    def uses(self) -> np.ndarray:
        """How often each of the chain's own entries is expected to have been taken."""
        pairs = sparse.csr_array((self._counts.sum(axis=0), *self._links[1::-1]), (len(self._first),) * 2)
        return pairs[self._layout.sources, self._layout.targets]

    def expected(self, values: Values) -> float:
        """A gradient moves one value at a time, so the part that it does not touch is remembered."""
        layout, total = self._layout, 0.0
        for part, names in ((self._of_moves, {layout.own} & values.keys()), (self._of_data, layout.seen)):
            key = tuple((name, np.asarray(values[name]).tobytes()) for name in names)
            if key and key not in self._known:
                self._known[key] = part(values)
            total += self._known.get(key, 0.0)
        return total

    def _of_data(self, values: Values) -> float:
        return self.seen(self._layout.parameters(values))

    def _of_moves(self, values: Values) -> float:
        moves = self._layout.given(
            replace(self.model, matrix=self._layout.matrix(values[self._layout.own]))
        ).transitions
        with np.errstate(divide="ignore"):
            return expected_log(self._counts, np.log(moves.links.values)) + expected_log(
                self._first, np.log(moves.first)
            )


def _held(layout: _Layout, name: str, value: Any) -> np.ndarray:
    return (np.ravel(value) < layout.least_probability) & (name in layout.groups)


class _Coordinates:
    """Values near a centre as a `Free` vector. Probabilities are ratios to the largest of their group.

    The probability that is the `lead`, by name and position, has its odds instead, which a profile can hold.
    """

    def __init__(
        self, layout: _Layout, centre: Values, names: Sequence[str], lead: tuple[str, int] | None = None
    ) -> None:
        self._layout, self._centre, self._lead, self._moving, self._largest = layout, centre, lead, {}, {}
        labels = []
        for name in names:
            flat = np.ravel(centre[name])
            moving = ~_held(layout, name, flat)
            if (groups := layout.groups.get(name)) is not None:
                order = np.lexsort((np.where(self._is_lead(name), -1, flat), groups))
                self._largest[name] = order[np.searchsorted(groups[order], groups, "right") - 1]
                moving &= self._largest[name] != np.arange(len(flat))
            if moving.any():
                self._moving[name] = moving
                labels += np.array(layout.labels(name))[moving].tolist()
        start = self.of(centre)
        bounds = {name: (0, None) if name in layout.groups else layout.bounds[name] for name in start}
        self.free = Free(start, list(start), bounds)
        self.free.labels = labels

    def _is_lead(self, name: str) -> np.ndarray:
        position = self._lead[1] if self._lead and self._lead[0] == name else -1
        return np.arange(np.size(self._centre[name])) == position

    def _beside_lead(self, name: str, ratios: np.ndarray) -> Any:
        """For the lead, the sum of the other ratios in its group. For any other entry, 1."""
        if not self._lead or self._lead[0] != name:
            return 1.0
        groups, is_lead = self._layout.groups[name], self._is_lead(name)
        return np.where(is_lead, ratios[(groups == groups[is_lead]) & ~is_lead].sum(), 1.0)

    def _ratios(self, name: str, values: Values) -> np.ndarray:
        flat = np.array(values[name], float).ravel()
        return flat / flat[self._largest[name]] if name in self._largest else flat

    def of(self, values: Values) -> Values:
        ratios = {name: self._ratios(name, values) for name in self._moving}
        return {
            name: (each / self._beside_lead(name, each))[self._moving[name]] for name, each in ratios.items()
        }

    def values(self, vector: np.ndarray) -> Values:
        values = dict(self._centre)
        for name, given in self.free.values(vector).items():
            flat = self._ratios(name, values)
            flat[self._moving[name]] = given
            flat *= self._beside_lead(name, flat)
            values[name] = _normalised(flat, self._layout.groups.get(name)).reshape(np.shape(values[name]))
        return values

    def log_likelihood(self, vector: np.ndarray) -> float:
        return self._layout.log_likelihood(self.values(vector))


def _normalised(flat: np.ndarray, groups: np.ndarray | None) -> np.ndarray:
    return flat if groups is None else flat / np.bincount(groups, flat)[groups]


def _maximised(layout: _Layout, step: _Step, closed: ClosedForm) -> Values:
    values, rest = dict(step.values), list(layout.names)
    if layout.own in layout.groups:
        uses = step.uses
        visited = np.bincount(layout.sources, uses)[layout.sources] > 1e-200
        values[layout.own] = _normalised(np.where(visited, uses, values[layout.own]), layout.sources)
        rest.remove(layout.own)
    if closed.exists:
        values |= closed.maximum(step.seen.tallies, step.model.parameters, layout.limits)
        rest = [name for name in rest if name not in layout.seen]
    if rest:
        near = _Coordinates(layout, values, rest)
        values = near.values(
            improve(lambda vector: step.expected(near.values(vector)), near.free, near.free.start)
        )
    return values


def _em(
    layout: _Layout, closed: ClosedForm, values: Values, most: int, goal: float | None = None
) -> tuple[Values, str | None, list[float]]:
    """The values reached, an entry that has not settled if there is one, and each step's log-likelihood.

    It stops early if it has passed the `goal`, or is too slow to.
    """
    history = list[float]()
    for _ in range(most):
        step = _Step(layout, values)
        history.append(step.log_likelihood)
        gain = history[-1] - history[-2] if len(history) > 1 else np.inf
        is_decided = goal is not None and not 0 < goal - history[-1] < _PATIENCE * gain
        if is_decided or gain < max(_TOLERANCE, 1e-13 * abs(history[-1])):
            return values, None, history
        values = _maximised(layout, step, closed)
        _require_spread(layout, step, values)
    if not history:
        return values, None, history
    before, after = _flat(step.values), _flat(values)
    changes = np.abs(after - before) / (np.abs(after) + np.abs(before) + 1e-3)
    return values, layout.all_labels[changes.argmax()], history


def _flat(values: Values) -> np.ndarray:
    return np.concatenate([np.ravel(each) for each in values.values()])


def _require_spread(layout: _Layout, step: _Step, values: Values) -> None:
    if collapse := step.seen.collapse(layout.parameters(values)):
        name, state, value = collapse
        label = layout.problem.states[state]
        raise ValueError(
            f"The likelihood has no maximum: state {label!r} has shrunk onto the value {name} = {value:.6g}. "
            "Use fewer states or a law for counts, or give its sd a lower bound."
        )


def _examined(layout: _Layout, values: Values, search: Callable[..., Optimum]) -> "_Peak":
    near = _Coordinates(layout, values, layout.names)

    def tangent(vector: np.ndarray) -> Callable[[np.ndarray], float]:
        step = _Step(layout, near.values(vector))
        _require_spread(layout, step, step.values)
        return lambda other: step.expected(near.values(other))

    return _Peak(layout, near, search(near.log_likelihood, near.free, near.free.start, tangent))


class _Peak:
    """Where a search in the coordinates `near` ended."""

    def __init__(self, layout: _Layout, near: _Coordinates, optimum: Optimum) -> None:
        self._layout, self._near, self.optimum = layout, near, optimum
        self.values = near.values(optimum.estimate)

    def _seen_in(self, free: Free, view: Callable[[Values], Values]) -> Optimum:
        """The same peak in other coordinates."""
        estimate, covariance = self.optimum.estimate, self.optimum.covariance

        def flat(vector: np.ndarray) -> np.ndarray:
            return _flat(view(self._near.values(vector)))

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
        held = _flat({name: _held(layout, name, each) for name, each in values.items()})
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
        near = _Coordinates(layout, self.values, layout.names, (name, position) if is_probability else None)
        own = np.array(near.free.labels) == layout.labels(name)[position]
        ends = self._seen_in(near.free, near.of).ends(near.log_likelihood, level, among=own)[:, own].ravel()
        return 1 - 1 / (1 + ends) if is_probability else ends

    def _twin(self, name: str, position: int) -> int | None:
        """An earlier probability that is 1 minus this one."""
        if (groups := self._layout.groups.get(name)) is None:
            return None
        members = np.flatnonzero((groups == groups[position]) & ~_held(self._layout, name, self.values[name]))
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


def _assessed_table(layout: _Layout, values: Values, level: float) -> pd.DataFrame:
    peak = _examined(layout, values, assess)
    peak.optimum.announced()
    return peak.table(level)


def _fitted_to(layout: _Layout, closed: ClosedForm, chain: HiddenChain, shares: np.ndarray) -> Values:
    """The start, with each state's law fitted to the share of the rows that suits its starting law best."""
    seen = Expectation(chain, matched(shares, chain.log_densities()) + _BLUR)
    if closed.exists:
        return layout.start | closed.maximum(seen.tallies, chain.parameters, layout.limits)
    near = _Coordinates(layout, layout.start, layout.seen)
    return near.values(
        improve(lambda vector: seen(layout.parameters(near.values(vector))), near.free, near.free.start)
    )


def _better_start(layout: _Layout, closed: ClosedForm, values: Values, margin: float) -> Values | None:
    """Values that beat these on the first rows."""
    layout = layout.on_first(_TRIAL_ROWS)
    chain, reached = layout.given(layout.model(layout.start)), layout.given(layout.model(values)).smooth()
    series = np.array([chain.rows.columns[name] for name in chain.observations.names])
    goal, best = total_of(reached.terms) + margin, None
    for shares in partitions(series, reached.laws):
        with contextlib.suppress(ValueError):  # A state may shrink onto one value.
            found, _, history = _em(
                layout, closed, _fitted_to(layout, closed, chain, shares), _TRIAL_STEPS, goal
            )
            if history[-1] > goal:
                goal, best = history[-1], found
    return best


def _highest(layout: _Layout, closed: ClosedForm, most: int) -> tuple["_Peak", list[float]]:
    """The peak above the start, or a higher one that other starts find, and the history of its EM."""

    def climbed(start: Values) -> tuple[_Peak, list[float]]:
        values, _, history = _em(layout, closed, start, most)
        return _examined(layout, values, maximize), history

    try:
        peak, history = climbed(layout.start)
    except ValueError:
        if not layout.seen or (start := _better_start(layout, closed, layout.start, _MARGIN)) is None:
            raise
        peak, history = climbed(start)
    # On a part of the rows, each free value gains about a half by chance.
    margin = _MARGIN + len(peak.optimum.free) * (len(layout.problem.rows) > _TRIAL_ROWS)
    with contextlib.suppress(ValueError):
        while layout.seen and (start := _better_start(layout, closed, peak.values, margin)):
            other, steps = climbed(start)
            if other.optimum.log_likelihood < peak.optimum.log_likelihood + _MARGIN:
                break
            peak, history = other, steps
    return peak, history


def fit_chain(problem: ChainProblem, alone: bool, iterations: int | None, level: float) -> ChainFit:
    """By EM `alone`, or with quasi-Newton steps after it."""
    layout, model = _Layout(problem), problem.model
    closed = ClosedForm(model.observations, model.parameters, layout.seen, len(problem.states))
    is_quick = closed.exists and (layout.discrete or layout.own not in layout.names)
    most = iterations or (_MOST_STEPS_ALONE if alone else _MOST_STEPS_FIRST * is_quick)
    count = sum(map(np.size, layout.start.values())) - sum(
        len(np.unique(groups)) + np.count_nonzero(layout.start[name] == 0)
        for name, groups in layout.groups.items()
    )

    def attrs(method: str, history: list[float], converged: bool) -> dict[str, Any]:
        steps = {"iterations": len(history), "history": history}
        return {"method": method, "level": level, **steps, "converged": converged}

    if not alone:
        peak, history = _highest(layout, closed, most)
        table, optimum = functools.partial(peak.table, level), peak.optimum.announced()
        found = attrs("exact", history, optimum.converged)
        return ChainFit(layout.model(peak.values), table, optimum.log_likelihood, int(count), found)
    values, moving, history = _em(layout, closed, layout.start, most)
    if moving is not None:
        warn(
            f"EM did not converge in {most} step{'s' * (most > 1)}: {moving!r} was still moving. Allow more "
            "iterations, or leave method out to finish by quasi-Newton steps."
        )
    lazy_table = functools.partial(_assessed_table, layout, values, level)
    log_likelihood = history[-1] if moving is None else functools.partial(layout.log_likelihood, values)
    return ChainFit(
        layout.model(values), lazy_table, log_likelihood, int(count), attrs("em", history, moving is None)
    )
