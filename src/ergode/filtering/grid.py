"""Filter and smooth one continuous variable by quadrature, where particles do not reach far enough.

A grid keeps the tails of a law down to 1e-150, and particles only to one over their number.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ergode.distributions import Normal, distribution_of
from ergode.engine import graph
from ergode.engine.expression import Expression, cast, symbol
from ergode.filtering.linear import accumulated
from ergode.filtering.observations import Hidden, Rows, seen
from ergode.filtering.stages import transition_density
from ergode.filtering.structure import draws_in, linear_forms
from ergode.filtering.summaries import Summary
from ergode.formulas.discrete import DiscreteEquations
from ergode.formulas.equations import Equations

_FEWEST_CELLS, _MOST_CELLS, _MOST_WIDENINGS = 256, 2048, 6
# In entries of the transition matrix: how many may be worked out, and how many multiplied.
_MOST_DENSITIES, _MOST_PRODUCTS, _MOST_KEPT = 2e8, 4e9, 2e7
_MATRICES_KEPT = 4
# Less than the first is dropped, so that no product is subnormal. Mass near it means that it mattered.
_LEAST, _NEARLY_LEAST = 1e-150, 1e-130
# How far two grids may differ, in sds and in log-likelihood, and the mass that may be left out.
_TOLERANCE, _NEGLIGIBLE = 0.03, 1e-3
_REACH = 6.0

Matrix = Callable[[int], np.ndarray]


class Solution(NamedTuple):
    """`laws` are the filtered and the smoothed masses at the `points`, each `(row, point)`."""

    points: np.ndarray
    terms: np.ndarray
    laws: np.ndarray

    @property
    def moments(self) -> tuple[np.ndarray, np.ndarray]:
        offsets = self.points - self.points.mean()
        means = self.laws @ offsets
        return means + self.points.mean(), np.sqrt(abs(self.laws @ offsets**2 - means**2))

    def draws(self, count: int) -> np.ndarray:
        """Equally likely values at the last row."""
        return self.points[np.searchsorted(self.laws[0, -1].cumsum(), (np.arange(count) + 0.5) / count)]


def _density_of(name: str, formula: Expression) -> Expression | None:
    is_whole = any(distribution_of(draw).is_whole for draw in draws_in(formula))
    return None if is_whole else transition_density({name: formula}, [name])


def _move_density(equations: Equations, name: str) -> Expression | None:
    """Of "next NAME". For a linear diffusion, it takes the symbols that `_Grid._matrix` sets."""
    if isinstance(equations, DiscreteEquations):
        return _density_of(name, equations.step[name].expression) if name in equations.step else None
    if _linear_rates(equations, name) is None:
        return None
    return cast(Normal(symbol("the mean"), symbol("the sd")).logpdf(symbol(f"next {name}")))


def _linear_rates(equations: Equations, name: str) -> list[Expression] | None:
    """The slope and the level of the drift, and the variance, if those are constants."""
    if name not in equations.noise.factors:
        return None
    drift, factors = equations.drift.get(name, cast(0.0)), equations.noise.factors[name]
    if (forms := linear_forms([drift], lambda each: each is symbol(name))) is None:
        return None
    rates = [forms[0].get(key, cast(0.0)) for key in (symbol(name), None)]
    rates.append(equations.noise.covariance(factors, factors))
    return None if graph.symbols_in(*rates) & {"t", name} else rates


def has_grid(hidden: Hidden, rows: Rows) -> bool:
    equations = hidden.system.equations
    name, *others = equations.variables
    is_stepwise = not isinstance(equations, DiscreteEquations) or np.array_equal(rows.times, range(len(rows)))
    if others or not is_stepwise or hidden.reset or equations.jumps or equations.events or equations.walls:
        return False
    start = equations.start[name].expression
    has_start = not draws_in(start) or _density_of(name, start) is not None
    is_quick = equations.tier == hidden.observations.tier == "lanes"
    return is_quick and has_start and _move_density(equations, name) is not None


def _masses(logs: np.ndarray) -> np.ndarray:
    """A formula may fail at a point that no path reaches."""
    return np.exp(logs, out=np.zeros(logs.shape), where=(logs > np.log(_LEAST)) & (logs < np.inf))


class _Grid:
    def __init__(self, hidden: Hidden, rows: Rows) -> None:
        self._hidden, self._rows, self._equations = hidden, rows, hidden.system.equations
        (self._name,) = self._equations.variables
        self._move = cast(_move_density(self._equations, self._name))
        # Rows of one kind follow the same move.
        self._kinds = np.arange(len(rows)) if "t" in graph.symbols_in(self._move) else rows.gaps[1]

    def affords(self, cells: int) -> bool:
        kinds = np.count_nonzero(np.diff(self._kinds)) if self._kinds.max() >= _MATRICES_KEPT else 0
        rows = len(self._rows)
        is_quick = kinds * cells**2 <= _MOST_DENSITIES and rows * cells**2 <= _MOST_PRODUCTS
        return bool(is_quick) and cells <= _MOST_CELLS and rows * cells <= _MOST_KEPT

    def _matrix(self, points: np.ndarray, kind: int) -> np.ndarray:
        row, sources = int((self._kinds == kind).argmax()), points[:, None]
        before, now = self._rows.edges[row : row + 2]
        values, length = dict(self._hidden.parameters.at(before)), now - before
        if rates := _linear_rates(self._equations, self._name):
            slope, level, variance = map(
                float, graph.evaluate(rates, values | self._equations.noise.buffers(values))
            )
            values["the mean"] = sources * np.exp(slope * length) + level * accumulated(slope, length)
            values["the sd"] = np.sqrt(variance * accumulated(2 * slope, length))
        values |= {self._name: sources, f"next {self._name}": points}
        (logs,) = graph.evaluate([self._move], values)
        return _masses(np.broadcast_to(logs + np.log(points[1] - points[0]), (len(points),) * 2))

    def _start(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The points, shifted to meet a fixed start, and their masses at time 0."""
        formula, values = self._equations.start[self._name].expression, self._hidden.parameters.at(0.0)
        if (density := _density_of(self._name, formula)) is None:
            offsets = points - graph.evaluate([formula], values)[0]
            nearest = abs(offsets).argmin()
            return points - offsets[nearest], 1.0 * (np.arange(len(points)) == nearest)
        (logs,) = graph.evaluate([density], values | {f"next {self._name}": points})
        return points, _masses(logs + np.log(points[1] - points[0]))

    def _log_densities(self, points: np.ndarray) -> np.ndarray:
        observations, rows, each = self._hidden.observations, self._rows, np.arange(len(self._rows))[:, None]
        values = observations.values(self._hidden.parameters, rows, each) | {self._name: points}
        values |= {seen(name).payload: rows.columns[name][each] for name in observations.names}
        (logs,) = graph.evaluate([observations.log_density], values)
        return np.broadcast_to(np.where(logs < np.inf, logs, -np.inf), (len(rows), len(points)))

    def solve(self, low: float, high: float, cells: int) -> Solution | None:
        """None if the data lead where the grid holds no mass."""
        points, start = self._start(np.linspace(low, high, cells))
        of_kind = functools.lru_cache(_MATRICES_KEPT)(functools.partial(self._matrix, points))

        def matrix(row: int) -> np.ndarray:
            return of_kind(self._kinds[row])

        first = start @ matrix(0) if self._rows.times[0] > 0 else start
        terms, filtered, predicted = _forward(first, matrix, self._log_densities(points))
        if not np.isfinite(terms).all():
            return None
        smoothed = _backward(matrix, filtered, predicted)
        laws = np.array([filtered, smoothed])
        is_cut = (laws * (predicted < _NEARLY_LEAST)).sum(axis=2).max() > _NEGLIGIBLE
        return None if is_cut else Solution(points, terms, laws)


def _forward(law: np.ndarray, matrix: Matrix, logs: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    terms, (filtered, predicted) = np.empty(len(logs)), np.empty((2, *logs.shape))
    for row, own in enumerate(logs):
        predicted[row] = law = np.einsum("i,ij->j", filtered[row - 1], matrix(row)) if row else law
        joint = np.log(law) + own
        masses = _masses(joint - joint.max())
        filtered[row], terms[row] = masses / masses.sum(), joint.max() + np.log(masses.sum())
    return terms, filtered, predicted


def _backward(matrix: Matrix, filtered: np.ndarray, predicted: np.ndarray) -> np.ndarray:
    smoothed = filtered.copy()
    for row in range(len(filtered) - 1, 0, -1):
        ratios = np.where(smoothed[row] > _LEAST, smoothed[row] / predicted[row], 0.0)
        smoothed[row - 1] *= np.einsum("ij,j->i", matrix(row), ratios)
    return smoothed


def _agree(fine: Solution, coarse: Solution) -> bool:
    (means, sds), others = fine.moments, coarse.moments
    # A fixed start has no spread, and a law that sits on one point for want of cells has a wrong term.
    limit = _TOLERANCE * np.maximum(sds, fine.points[1] - fine.points[0])
    is_near = all((abs(own - other) < limit).all() for own, other in zip((means, sds), others, strict=True))
    return is_near and abs((fine.terms - coarse.terms).cumsum()).max() < _TOLERANCE


def solved(hidden: Hidden, rows: Rows, means: np.ndarray, sds: np.ndarray) -> Solution | None:
    """Starting from rough moments. A grid is accepted if one twice as wide and twice as coarse agrees."""
    places = np.concatenate([means - _REACH * sds, means + _REACH * sds, [*hidden.system.start.values()]])
    grid, places, cells, widenings = _Grid(hidden, rows), places[np.isfinite(places)], _FEWEST_CELLS, 0
    if not len(places) or not np.ptp(places):
        return None
    middle, half = (places.max() + places.min()) / 2, np.ptp(places) / 2
    with np.errstate(all="ignore"):
        while grid.affords(cells) and widenings < _MOST_WIDENINGS:
            coarse = grid.solve(middle - 2 * half, middle + 2 * half, cells)
            if coarse and (coarse.laws @ (abs(coarse.points - middle) > half)).max() > _NEGLIGIBLE:
                held = coarse.points[(coarse.laws > _NEGLIGIBLE**3).any(axis=(0, 1))]
                low, high = min(held[0], middle - half), max(held[-1], middle + half)
                middle, half, widenings = (low + high) / 2, (high - low) / 2, widenings + 1
            elif (
                coarse and (fine := grid.solve(middle - half, middle + half, cells)) and _agree(fine, coarse)
            ):
                return fine
            else:
                cells *= 2
    return None


def summary(hidden: Hidden, rows: Rows, points: np.ndarray, laws: np.ndarray, levels: np.ndarray) -> Summary:
    """Of the variable, and then of the let values."""
    equations = hidden.system.equations
    formulas = [symbol(equations.variables[0]), *(term.expression for term in equations.lets.values())]
    tables = graph.evaluate(
        formulas, hidden.parameters.at(rows.times[:, None]) | {equations.variables[0]: points}
    )
    values = np.array(
        [np.broadcast_to(np.nan_to_num(1.0 * each, posinf=0, neginf=0), laws.shape) for each in tables]
    )
    means = (values * laws).sum(axis=2)
    quantiles = np.empty((*means.shape, len(levels)))
    for quantity, row in np.ndindex(means.shape) if len(levels) else ():
        held = np.flatnonzero(laws[row])
        order = held[np.argsort(values[quantity, row, held])]
        shares = laws[row, order].cumsum() - laws[row, order] / 2
        quantiles[quantity, row] = np.interp(levels, shares, values[quantity, row, order])
    return Summary(means, np.sqrt((np.square(values - means[..., None]) * laws).sum(axis=2)), quantiles)
