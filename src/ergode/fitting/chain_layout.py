"""The free values of a hidden chain, by name and as a vector."""

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy import sparse

from ergode.chains.matrices import Matrix, off_diagonal, plus_diagonal, row_sums
from ergode.engine.runner import Runner
from ergode.errors import choices
from ergode.filtering.chain import ChainModel, HiddenChain
from ergode.filtering.expectation import probability_tables
from ergode.filtering.observations import Rows, total_of
from ergode.fitting.free import Free
from ergode.formulas.parameters import Parameters

# An entry expected to be used fewer times than this is at its bound, 0, and is held there.
_UNUSED = 1e-4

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


class Layout:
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

    def on_first(self, count: int) -> "Layout":
        shorter = copy.copy(self)
        shorter.problem = replace(self.problem, rows=self.problem.rows.first(count))
        return shorter


def held_entries(layout: Layout, name: str, value: Any) -> np.ndarray:
    return (np.ravel(value) < layout.least_probability) & (name in layout.groups)


class Coordinates:
    """Values near a centre as a `Free` vector. Probabilities are ratios to the largest of their group.

    The probability that is the `lead`, by name and position, has its odds instead, which a profile can hold.
    """

    def __init__(
        self, layout: Layout, centre: Values, names: Sequence[str], lead: tuple[str, int] | None = None
    ) -> None:
        self._layout, self._centre, self._lead, self._moving, self._largest = layout, centre, lead, {}, {}
        labels = []
        for name in names:
            flat = np.ravel(centre[name])
            moving = ~held_entries(layout, name, flat)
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
            values[name] = normalised(flat, self._layout.groups.get(name)).reshape(np.shape(values[name]))
        return values

    def log_likelihood(self, vector: np.ndarray) -> float:
        return self._layout.log_likelihood(self.values(vector))


def normalised(flat: np.ndarray, groups: np.ndarray | None) -> np.ndarray:
    return flat if groups is None else flat / np.bincount(groups, flat)[groups]


def flattened(values: Values) -> np.ndarray:
    return np.concatenate([np.ravel(each) for each in values.values()])
