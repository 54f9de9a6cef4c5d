"""The two halves of an EM step, for the observations of a hidden chain."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from ergode.distributions import Bernoulli, Categorical, Normal, Poisson, distribution_of
from ergode.engine import graph
from ergode.engine.expression import Expression
from ergode.filtering.chain import HiddenChain
from ergode.filtering.observations import Observations, Rows
from ergode.formulas.parameters import Parameters

# A variance this small beside the data's own is a state that has shrunk onto one value.
_COLLAPSED = 1e-13


def plain_draws(observations: Observations) -> dict[str, Expression] | None:
    """Each series' one draw, if all are normal or whole, and alike in every row."""
    found = {}
    for name, cases in observations.cases.items():
        case, *others = (case for case in cases if repr(case.offset.payload) != "nan")  # Those are failures.
        if others or case.draw is None or not (case.offset.equals(0) and case.scale.equals(1)):
            return None
        law = distribution_of(case.draw)
        if graph.symbols_in(case.draw) & {"t", *observations.covariates} or not (
            law.is_whole or isinstance(law, Normal)
        ):
            return None
        found[name] = case.draw
    return found


def probability_tables(observations: Observations) -> set[str]:
    """The array parameters that are used as the probabilities of a Categorical, and so must sum to 1."""
    draws = (case.draw for cases in observations.cases.values() for case in cases if case.draw is not None)
    leaves = [
        leaf for draw in draws if "probs" in distribution_of(draw).parameters for leaf in draw.arguments
    ]
    return {leaf.payload.removesuffix("[]") for leaf in leaves if leaf.operation == "element"}


def _leaves(draw: Expression, parameters: Parameters, states: int) -> np.ndarray:
    """The parameters of a law, `(parameter, state)`."""
    found = graph.evaluate(draw.arguments, {**parameters.at(0.0), "state": np.arange(states)})
    return np.array([np.broadcast_to(each, states) for each in found])


class Tally(NamedTuple):
    """A few values and their weights, each `(state, value)`, that stand for a whole series."""

    values: np.ndarray
    weights: np.ndarray

    def mean_of(self, values: np.ndarray) -> np.ndarray:
        return (self.weights * values).sum(axis=1) / np.maximum(self.weights.sum(axis=1), 1e-300)


class Expectation:
    """The expected log density of the observations, under smoothed `laws`."""

    def __init__(self, chain: HiddenChain, laws: np.ndarray) -> None:
        self._chain, self._weights = chain, laws
        self.draws = plain_draws(chain.observations) or {}
        self.tallies = {name: self._tally(name) for name in self.draws}
        rows = chain.rows
        if self.tallies:
            rows, self._weights = self._condensed()
        self._chain = replace(
            chain, rows=rows, transitions=replace(chain.transitions, first=np.ones(len(laws)))
        )

    def _tally(self, name: str) -> Tally:
        series, laws = self._chain.rows.columns[name], self._weights
        if (gaps := np.isnan(series)).any():
            series, laws = series[~gaps], laws[:, ~gaps]
        if distribution_of(self.draws[name]).is_whole or not len(series):
            values, places = np.unique(series, return_inverse=True)
            weights = np.array([np.bincount(places, law, len(values)) for law in laws])
            return Tally(np.broadcast_to(values, weights.shape), weights)
        # A normal's log density is quadratic, so two points with the right mean and variance are exact.
        centre = series.mean()

        def sums(first: int, last: int) -> np.ndarray:
            offsets = series[first:last] - centre
            return laws[:, first:last] @ np.array([np.ones(last - first), offsets, offsets**2]).T

        mass, moment, square = self._chain.summed(sums, len(series)).T
        mean = moment / np.maximum(mass, 1e-300)
        variance = square / np.maximum(mass, 1e-300) - mean**2
        sd = np.sqrt(np.where(variance > _COLLAPSED * square.sum() / len(series), variance, 0.0))
        return Tally((centre + mean)[:, None] + np.outer(sd, [-1, 1]), np.outer(mass, [0.5, 0.5]))

    def _condensed(self) -> tuple[Rows, np.ndarray]:
        parts = {}
        for name, (values, weights) in self.tallies.items():
            shared = distribution_of(self.draws[name]).is_whole
            spread = (
                (np.eye(len(values))[:, :, None] * weights).reshape(len(values), -1)
                if not shared
                else weights
            )
            parts[name] = values[0] if shared else values.ravel(), spread
        columns = {
            name: np.concatenate(
                [values if other == name else values * np.nan for other, (values, _) in parts.items()]
            )
            for name in parts
        }
        weights = np.concatenate([weights for _, weights in parts.values()], axis=1)
        times = np.zeros(weights.shape[1])
        return Rows(times, dict.fromkeys(self._chain.observations.covariates, times) | columns, str), weights

    def collapse(self, parameters: Parameters) -> tuple[str, int, float] | None:
        """A series, a state and a value, if the state explains only that, with an sd on its way to 0."""
        for name, (values, weights) in self.tallies.items():
            if isinstance(distribution_of(self.draws[name]), Normal) and values.size:
                sds = _leaves(self.draws[name], parameters, len(values))[1]
                single = (values[:, 0] == values[:, 1]) & (weights[:, 0] > 0)
                if (
                    shrunk := single & (sds <= _COLLAPSED**0.5 * (np.ptp(values) or np.abs(values).max()))
                ).any():
                    return name, int(shrunk.argmax()), float(values[shrunk.argmax(), 0])
        return None

    def __call__(self, parameters: Parameters) -> float:
        return expected_log(self._weights, replace(self._chain, parameters=parameters).log_densities())


def expected_log(weights: np.ndarray, logs: np.ndarray) -> float:
    """What has no weight counts for nothing, even if it is impossible."""
    return float((weights * np.where(weights > 0, logs, 0.0)).sum())


class ClosedForm:
    """The maximum of an `Expectation`, where each free entry is itself a mean, an sd or a probability.

    `exists` says whether that is so.
    """

    def __init__(
        self, observations: Observations, parameters: Parameters, names: Sequence[str], states: int
    ) -> None:
        self._names, self._states = names, states
        self._draws, self._shapes = (
            plain_draws(observations) or {},
            [np.shape(parameters.values[name]) for name in names],
        )
        size = sum(int(np.prod(shape)) for shape in self._shapes)
        # Giving each entry a telling value shows where it ends up.
        marks = np.pi + np.arange(size)
        marked = parameters.updated(self._unpacked(marks))
        self._places, roles, self.exists = {}, dict[int, Any](), bool(self._draws) or not names
        for name, draw in self._draws.items():
            law, leaves = type(distribution_of(draw)), _leaves(draw, marked, states)
            places = self._places[name] = np.where(np.isin(leaves, marks), np.searchsorted(marks, leaves), -1)
            self.exists &= bool(((places >= 0) | (leaves == _leaves(draw, parameters, states))).all())
            for (leaf, _), place in np.ndenumerate(places):
                role = law, leaf * (law is Normal)
                known = law in (Normal, Poisson, Bernoulli) or "probs" in distribution_of(draw).parameters
                self.exists &= place < 0 or (known and roles.setdefault(place, role) == role)
        self.exists &= len(roles) == size

    def _unpacked(self, vector: np.ndarray) -> dict[str, Any]:
        parts = np.split(vector, np.cumsum([int(np.prod(shape)) for shape in self._shapes]))
        return {
            name: part.reshape(shape)
            for name, part, shape in zip(self._names, parts, self._shapes, strict=False)
        }

    def maximum(
        self, tallies: Mapping[str, Tally], parameters: Parameters, limits: Mapping[str, tuple[float, float]]
    ) -> dict[str, Any]:
        """Means come first, and then the spreads about them. An entry that no data bear on stays as it is."""
        for spreads in (False, True) if self._names else ():
            old = np.concatenate([np.ravel(parameters.values[name]) for name in self._names])
            sums, masses = np.zeros(len(old) + 1), np.zeros(len(old) + 1)
            for name, draw in self._draws.items():
                for places, average, mass in self._averages(
                    name, tallies[name], _leaves(draw, parameters, self._states), spreads
                ):
                    np.add.at(sums, places, average * mass)
                    np.add.at(masses, places, mass)
            informed = masses[:-1] > 1e-200
            average = sums[:-1] / np.where(informed, masses[:-1], 1.0)
            new = self._unpacked(np.where(informed, np.sqrt(average) if spreads else average, old))
            parameters = parameters.updated({name: np.clip(new[name], *limits[name]) for name in new})
        return {name: parameters.values[name] for name in self._names}

    def _averages(
        self, name: str, tally: Tally, leaves: np.ndarray, spreads: bool
    ) -> list[tuple[np.ndarray, ...]]:
        """For some of a law's parameters, by state: their places, best values and weights."""
        law, places, mass = distribution_of(self._draws[name]), self._places[name], tally.weights.sum(axis=1)
        if isinstance(law, Normal) and spreads:
            return [(places[1], tally.mean_of((tally.values - leaves[0][:, None]) ** 2), mass)]
        if spreads:
            return []
        if isinstance(law, Categorical):
            return [(each, tally.mean_of(tally.values == value), mass) for value, each in enumerate(places)]
        precision = leaves[1] ** -2.0 if isinstance(law, Normal) else 1.0
        return [(places[0], tally.mean_of(tally.values), mass * precision)]
