"""Recognise a linear Gaussian model in its formulas, and work out its matrices."""

import itertools
import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ergode.distributions import Normal, distribution_of
from ergode.engine import graph
from ergode.engine.expression import Expression, cast, symbol, where
from ergode.engine.runner import require_memory
from ergode.errors import ModelError
from ergode.filtering.observations import Observations, Rows
from ergode.filtering.structure import Linear, Prepared, linear_forms
from ergode.formulas.discrete import DiscreteEquations
from ergode.formulas.equations import Equations
from ergode.formulas.parameters import Parameters

# With steps this short against the fastest rate, so many terms of a Taylor series reach rounding.
_SHORT_STEP, _TAYLOR_TERMS = 0.125, 14


class Matrices(NamedTuple):
    """Row r follows the move `which[r]`, or none if that is -1. Any table may have one entry for all."""

    which: np.ndarray
    moves: np.ndarray
    shifts: np.ndarray
    spreads: np.ndarray
    slopes: np.ndarray
    offsets: np.ndarray
    noises: np.ndarray


class NotLinearError(ValueError):
    """The message says which part of the model is not linear and Gaussian."""


class _Part:
    """The coefficients of some unknowns in some formulas."""

    def __init__(self, forms: Sequence[Linear], unknowns: Sequence[Expression | None]) -> None:
        columns, self._shape = {key: at for at, key in enumerate(unknowns)}, (len(forms), len(unknowns))
        self._entries = {
            (row, columns[key]): each
            for row, form in enumerate(forms)
            for key, each in form.items()
            if key in columns
        }
        self.symbols = graph.symbols_in(*self._entries.values())
        # The entries of a matrix parameter are copied all at once: a row, a column and an index for each.
        copies: dict[str, list[tuple[int, int, int]]] = {}
        for place, each in list(self._entries.items()):
            if each.operation == "element" and each.arguments[0].is_constant:
                copies.setdefault(each.payload, []).append((*place, each.arguments[0].payload))
                del self._entries[place]
        self._copies = {name: np.transpose(places) for name, places in copies.items()}
        self._fixed = np.zeros((1, *self._shape))
        for place in [place for place, each in self._entries.items() if each.is_constant]:
            self._fixed[0, *place] = self._entries.pop(place).payload
        self._formulas = Prepared(list(self._entries.values()))

    def evaluate(self, values: Mapping[str, Any]) -> np.ndarray:
        """It must not be changed."""
        if not (self._entries or self._copies):
            return self._fixed
        count = max([getattr(values[name], "size", 1) for name in self.symbols], default=1)
        if count > 1:
            require_memory(24.0 * count * self._fixed.size, "Filter the rows in parts, with after=.")
        table = self._fixed.repeat(count, axis=0)
        for name, (rows, columns, indices) in self._copies.items():
            table[:, rows, columns] = values[name][indices]
        for (row, column), value in zip(self._entries, self._formulas(values), strict=True):
            table[:, row, column] = value
        return table


class _Table:
    """Formulas as `slopes @ variables + offset + loadings @ standard normals`."""

    def __init__(self, formulas: Sequence[Expression], names: Sequence[str], label: str) -> None:
        normals: list[Expression] = []

        def spelled_out(each: Expression) -> Expression | None:
            if each.operation != "draw":
                return None
            if not isinstance(distribution_of(each), Normal):
                raise NotLinearError(f"{label} is not Gaussian")
            normals.append(symbol(f"normal {len(normals)}"))
            mean, sd = each.arguments
            return mean + where(sd >= 0, sd, np.nan) * normals[-1]

        plain = graph.rewrite(formulas, spelled_out)
        forms = linear_forms(plain, {*map(symbol, names), *normals}.__contains__)
        if forms is None:
            raise NotLinearError(f"{label} is not linear in the state, with a noise of fixed size")
        self._parts = [
            _Part(forms, [*map(symbol, names)]),
            _Part(forms, [None]),
            _Part(forms, normals),
        ]
        self.symbols = set[str]().union(*(part.symbols for part in self._parts))

    def evaluate(self, values: Mapping[str, Any]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Slopes, offsets and loadings. The first axis of each runs over the rows, unless all are alike."""
        slopes, offsets, loadings = self._parts
        return slopes.evaluate(values), offsets.evaluate(values)[..., 0], loadings.evaluate(values)


class LinearModel:
    """Raises NotLinearError unless the start, the dynamics and the observations are linear and Gaussian."""

    def __init__(self, equations: Equations, observations: Observations, reset: Collection[str]) -> None:
        if equations.jumps or equations.events or equations.walls:
            raise NotLinearError("it has jumps, events or a domain")
        self._equations, self._observations, names = equations, observations, equations.names
        self._kept = np.array([name not in reset for name in names]) if reset else None
        self._start = _Table([equations.start[name].expression for name in names], [], "the start")
        self._seen = _Table(
            [term.expression for term in observations.terms.values()], names, "an observation"
        )
        self._discrete = isinstance(equations, DiscreteEquations)
        if isinstance(equations, DiscreteEquations):
            steps = [
                equations.step[name].expression if name in equations.step else symbol(name) for name in names
            ]
            self._move = _Table(steps, names, "a step")
            return
        self._move = _Table([equations.drift.get(name, cast(0.0)) for name in names], names, "the drift")
        factors = [equations.noise.factors.get(name, {}) for name in names]
        diffusion = [equations.noise.covariance(*pair) for pair in itertools.product(factors, repeat=2)]
        self._diffusion = Prepared(diffusion)
        if "t" in self._move.symbols or graph.symbols_in(*diffusion) & {"t", *names}:
            raise NotLinearError("the drift changes with time, or the noise with time or the state")

    def start(self, parameters: Parameters) -> tuple[np.ndarray, np.ndarray]:
        """The mean and the covariance at time 0."""
        _, mean, loadings = self._start.evaluate(parameters.at(0.0))
        return mean[0], loadings[0].dot(loadings[0].T)

    def matrices(self, parameters: Parameters, rows: Rows) -> Matrices:
        """They hold NaN where a formula fails, which `require_finite` explains."""
        moves = (self._steps if self._discrete else self._flows)(parameters, rows)
        slopes, offsets, loadings = self._seen.evaluate(self._observations.values(parameters, rows))
        return Matrices(*map(np.ascontiguousarray, (*moves, slopes, offsets, np.vecdot(loadings, loadings))))

    def _steps(self, parameters: Parameters, rows: Rows) -> list[np.ndarray]:
        is_timed = "t" in self._move.symbols
        slopes, offsets, loadings = self._move.evaluate(parameters.at(self._times(rows) if is_timed else 0.0))
        if is_timed:
            require_memory(32.0 * len(rows) * slopes[0].size, "Filter the rows in parts, with after=.")
        which = np.arange(len(rows)) if is_timed else np.zeros(len(rows), np.int64)
        which[0] -= not rows.earlier
        return [which, slopes if self._kept is None else slopes * self._kept, offsets, loadings @ loadings.mT]

    def _times(self, rows: Rows) -> np.ndarray:
        """At which the formulas of the moves are read."""
        return np.maximum(rows.times - 1, 0.0) if self._discrete else np.zeros(1)

    def _rates(self, parameters: Parameters) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        values = parameters.at(0.0) | self._equations.noise.buffers(parameters.at(0.0))
        slopes, offsets, _ = self._move.evaluate(values)
        return slopes, offsets, np.reshape(self._diffusion(values), slopes.shape)

    def _flows(self, parameters: Parameters, rows: Rows) -> list[np.ndarray]:
        (slopes,), (offsets,), (diffusion,) = self._rates(parameters)
        gaps, which = rows.gaps[0], rows.gaps[1].copy()
        require_memory(48.0 * len(gaps) * (len(slopes) + 1) ** 2, "Filter the rows in parts, with after=.")
        # The last move is for the first row of all, before which nothing is reset.
        gaps = np.append(gaps, gaps[which[0]])
        which[0] = which[0] if rows.earlier else len(gaps) - 1
        moves, shifts, spreads = integrated(slopes, offsets, diffusion, gaps)
        if self._kept is not None:
            moves[:-1] *= self._kept
        return [which, moves, shifts, spreads]

    def require_finite(self, parameters: Parameters, rows: Rows) -> None:
        """Raise what is wrong with the start or the dynamics, if anything is."""
        equations, times = self._equations, self._times(rows)
        moves = self._move.evaluate(parameters.at(times)) if self._discrete else self._rates(parameters)
        terms = [term for _, term in equations.updates] if self._discrete else equations.flow_terms
        starts = self._start.evaluate(parameters.at(0.0)), equations.start.values(), np.zeros(1)
        for tables, sources, when in (starts, (moves, terms, times)):
            for table in (each for each in tables if not np.isfinite(each).all()):
                time = when[np.argwhere(~np.isfinite(table))[0, 0]]
                values = {**dict.fromkeys(equations.names, 1.0), **parameters.at(time)}
                cause = next(
                    filter(None, (term.complaint(values) for term in sources)), "a formula overflows"
                )
                raise ModelError(f"At t = {time:g}: {cause}. Check the formula and the parameters.")


def accumulated(slope: float, length: np.ndarray) -> np.ndarray:
    """The integral of exp(slope s) from 0 to `length`."""
    return np.expm1(slope * length) / slope if slope else length


def integrated(
    slopes: np.ndarray, offset: np.ndarray, diffusion: np.ndarray, gaps: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The exact move over each gap: a series for a short step, doubled, which survives stiffness.

    It takes x to `move @ x + shift`, and adds a noise of the covariance `spread`.
    """
    if len(slopes) == 1:
        slope, gaps = slopes[0, 0], gaps[:, None, None]
        with np.errstate(all="ignore"):
            return (
                np.exp(slope * gaps),
                offset * accumulated(slope, gaps[:, 0]),
                diffusion * accumulated(2 * slope, gaps),
            )
    reach = np.abs(slopes).sum(axis=1).max() * gaps.max()
    doublings = max(math.frexp(reach / _SHORT_STEP)[1], 0)
    longest = math.ldexp(gaps.max(), -doublings)
    shares = (gaps / (gaps.max() or 1.0))[:, None] ** np.arange(1, _TAYLOR_TERMS + 1)
    terms = [(slopes * longest, offset * longest, diffusion * longest)]
    for order in range(2, _TAYLOR_TERMS + 1):
        change, shift, spread = (slopes @ each * (longest / order) for each in terms[-1])
        terms.append((change, shift, spread + spread.T))
    # The move is kept as its difference from the identity, lest a slow rate be lost beside a fast one.
    change, shift, spread = (np.tensordot(shares, np.array(each), 1) for each in zip(*terms, strict=True))
    identity = np.eye(len(slopes))
    with np.errstate(all="ignore"):
        for _ in range(doublings):
            move = identity + change
            spread = spread + move @ spread @ move.swapaxes(1, 2)
            shift = shift + (move @ shift[..., None])[..., 0]
            change = 2 * change + change @ change
    return identity + change, shift, spread
