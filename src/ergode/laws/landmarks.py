"""What a model's formulas alone say about where its law lives: scales, thresholds and wells."""

import functools
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from scipy import special

from ergode.engine import graph, operations
from ergode.engine.calculus import derivative
from ergode.engine.expression import FLOAT, Expression, cast, symbol
from ergode.engine.functions import total
from ergode.laws.axes import narrowed
from ergode.laws.law import Law
from ergode.laws.meshes import SCORES, score_quantiles
from ergode.laws.model import SMOOTH, Model
from ergode.laws.outcomes import Outcomes, draws_in, outcomes
from ergode.laws.refusals import fault_of
from ergode.laws.rest_points import rest_points, scattered

_OFFSETS = np.geomspace(1e-9, 1e12, 500)
_DECADES = np.geomspace(10, 1e16, 16)
MOST_POINTS, _MOST_REMEMBERED = 24, 64
_QUICK = 1e-3  # Seconds for a formula at a few points.
_SHORTENINGS, _MUCH = 0.25 ** np.arange(30), 8


class Landmarks:
    """`spread[name]` holds the quantiles of a variable at the start, and `centre` their medians.

    Formulas are tried at the centre, apart from any values that are `held`.
    """

    def __init__(self, model: Model, start: Law | None = None, held: Mapping[str, Any] | None = None) -> None:
        self.model, self.held = model, held or {}
        self.spread = _model_spread(model) if start is None else _given_spread(start)
        self.centre = {name: float(each[len(SCORES) // 2]) for name, each in self.spread.items()}
        self._thresholds = model.system.cache.setdefault("thresholds", {})
        for name in ("motion", "wells"):  # They follow from the model alone.
            setattr(self, name, functools.cache(getattr(self, name)))
        self.natural_walls: dict[int, list[float]] = {}  # Kept by `WallTests`.
        self.constants = {**model.system.values(), **self.centre, **self.held}

    def evaluate(self, expressions: Sequence[Expression], values: dict[str, Any]) -> list[Any]:
        """At the centre, apart from these values."""
        return graph.evaluate(expressions, {**self.constants, **values})

    @functools.cached_property
    def horizon(self) -> float:
        """How far from the centre the formulas can be tried.

        A function that loops, as to wrap an angle, takes ever longer further out, and cannot be interrupted.
        """
        names, formulas = self.model.spatial, [*self.model.equations.dynamics, *self.model.exits]
        calls = [each for each in graph.walk(formulas) if each.operation == "call" and not draws_in([each])]
        calls = [each for each in calls if graph.symbols_in(each) <= self.constants.keys()]

        def seconds(distance: float) -> float:
            offsets, began = np.kron(np.eye(len(names)), [-distance, distance]), time.thread_time()
            self.evaluate(calls, {name: self.centre[name] + offsets[row] for row, name in enumerate(names)})
            return time.thread_time() - began

        if not (calls and names):
            return np.inf
        limit = _QUICK + 10 * min(seconds(0.0), seconds(0.0))
        return next((each for each in _DECADES if all(seconds(each) > limit for _ in range(3))), np.inf)

    @functools.cached_property
    def _jacobian(self) -> list[Expression]:
        return [derivative(drift, name) for drift in self.model.drift for name in self.model.spatial]

    @property
    def slopes(self) -> np.ndarray:
        """The Jacobian of the drift at the centre."""
        count = len(self.model.spatial)
        return np.reshape(self.evaluate(self._jacobian, {}), (count, count))

    @functools.cached_property
    def relaxation(self) -> float:
        """The time in which the drift at the centre changes much, which may be infinite."""
        rate = np.abs(np.linalg.eigvals(np.nan_to_num(self.slopes, posinf=0, neginf=0))).max(initial=0.0)
        return 1 / rate if rate else np.inf

    def motion(self, number: int) -> tuple[float, float]:
        """The drift and the variance per unit time at the centre, the jumps' variance included."""
        model, name = self.model, self.model.spatial[number]
        drift, variance = self.evaluate([model.drift[number], model.covariance[number, number]], {})
        for jump in (each for each in model.jumps if name in each.results):
            found = outcomes([jump.results[name], jump.rate], self.constants, {}, 1)
            sizes = np.nan_to_num(found.values[0] - self.centre[name])
            # A geometric mean withstands heavy tails, but a jump that may be 0 would drag it to nothing.
            if share := (weights := found.weights * (sizes != 0)).sum():
                typical = np.exp(weights @ np.log(sizes**2 + 1e-300) / share)
                variance = variance + found.values[1][0] * share * typical
        return float(np.nan_to_num(drift, posinf=0, neginf=0)), abs(float(np.nan_to_num(variance, posinf=0)))

    def steady_for(self, number: int, wait: float) -> float:
        """This time, or less if the drift grows on the way, as it may from a start where it has no slope."""
        (drift, variance), name = self.motion(number), self.model.spatial[number]
        times = wait * _SHORTENINGS
        spreads = np.sqrt(variance * times)
        places = self.centre[name] + drift * times + np.array([[-1], [1]]) * spreads
        changes = np.abs(self.evaluate([self.model.drift[number]], {name: places})[0] - drift + 0 * places)
        is_steady = ~(changes * times > _MUCH * (abs(drift) * times + spreads)).any(axis=0)
        return float(times[is_steady.argmax()])

    def timescale(self, among: Callable[[np.ndarray], float] = np.min) -> float:
        """Some time in which something happens, such as reaching the nearest of an exit's thresholds."""
        rates = [1 / self.relaxation, *self.evaluate([total(jump.rate for jump in self.model.jumps)], {})]
        for number, name in enumerate(self.model.spatial):
            distances = np.abs(self.thresholds(name, self.model.exits) - self.centre[name])
            if distances.any():
                (drift, variance), distance = self.motion(number), among(distances[distances > 0])
                rates.append((abs(drift) + variance / distance) / distance)
        return 1 / (max(each for each in rates if np.isfinite(each)) or 1.0)

    def switches(self, name: str, condition: Expression, beside: Any = ()) -> tuple[np.ndarray, np.ndarray]:
        """Where along a variable a condition changes, nearest the centre, and whether it held below."""
        centre = self.centre[name]
        offsets = _OFFSETS[self.horizon >= _OFFSETS]
        offsets = np.concatenate([-offsets, [0.0], offsets])
        points = np.unique(np.concatenate([offsets * min(abs(centre) or 1.0, 1.0), centre + offsets, beside]))
        holds = np.broadcast_to(self.evaluate([condition], {name: points})[0], points.shape)
        found = np.flatnonzero(holds[1:] != holds[:-1])
        found = np.sort(found[np.argsort(np.abs(points[found] - centre))[:MOST_POINTS]])
        low, high, below = points[found], points[found + 1], holds[found]
        touches_zero = (low == 0) | (high == 0)
        low, high = narrowed(
            lambda at: self.evaluate([condition], {name: at})[0] != below[:, None], low, high, 9
        )
        rounded = np.array([float(f"{each:.14g}") for each in high])
        return np.where(touches_zero & ((low == 0) | (high == 0)), 0.0, rounded), below

    def thresholds(self, name: str, expressions: Sequence[Expression]) -> np.ndarray:
        """Where comparisons of this variable with constants switch."""
        key = (name, self.centre[name], frozenset(expressions))
        if key not in self._thresholds:
            if len(self._thresholds) > _MOST_REMEMBERED:
                self._thresholds.clear()
            self._thresholds[key] = self._find_thresholds(name, expressions)
        return self._thresholds[key]

    def _find_thresholds(self, name: str, expressions: Sequence[Expression]) -> np.ndarray:
        others = {*self.model.equations.variables, "t"} - {name}
        nodes = [
            each
            for each in graph.walk(expressions)
            if each.operation in operations.COMPARISONS
            or each.operation in ("absolute", "copysign", "output")
        ]
        found = np.empty(0)
        for each in nodes:
            names = graph.symbols_in(each)
            if (
                name in names
                and not names & others
                and all(part.operation != "draw" for part in graph.walk([each]))
            ):
                is_kink = each.operation in ("absolute", "copysign")
                signal = each.arguments[-1] if is_kink else each
                condition = signal if each.operation in operations.COMPARISONS else signal > 0
                levels = [part for part in each.arguments if name not in graph.symbols_in(part)]
                is_plain = signal is each and len(levels) == 1 and symbol(name) in {*each.arguments}
                beside = found if is_plain else np.append(found, self._turns(name, condition))
                points = self.evaluate(levels, {}) if is_plain else self.switches(name, condition, beside)[0]
                found = np.union1d(found, np.compress(np.isfinite(points), points))
        return found

    def _turns(self, name: str, comparison: Expression) -> np.ndarray:
        """Where its sides stop drawing together. A narrow range around that could slip through a scan."""
        gap = cast(comparison.arguments[0], FLOAT) - comparison.arguments[1]
        is_smooth = {each.operation for each in graph.walk([gap]) if each.arguments} <= SMOOTH
        slope = derivative(gap, name) if is_smooth else cast(0.0)
        return self.switches(name, slope > 0)[0] if name in graph.symbols_in(slope) else np.empty(0)

    def leaps(self, name: str, places: np.ndarray) -> Iterator[Outcomes]:
        """For each jump of a variable, where it lands from these places, weighted by its rate."""
        for jump in (each for each in self.model.jumps if name in each.results):
            found = outcomes([jump.results[name], jump.rate], self.constants, {name: places}, len(places))
            landed, rates = found.values
            # Another variable may yet turn on a jump that is off at the centre.
            others = graph.symbols_in(jump.rate) & {*self.model.equations.variables} - {name}
            kept = (rates > 0) | bool(others)
            yield Outcomes(found.origins[kept], (found.weights * rates)[kept], [landed[kept]])

    def wells(self, drift: tuple[Expression, ...] = ()) -> np.ndarray:
        """Stable rest points of this drift or the model's, as rows. A law's tail can hide one beyond it."""
        model, count, drift = self.model, len(self.model.spatial), drift or tuple(self.model.drift)
        if count == 1:
            points, below = self.switches(model.spatial[0], drift[0] > 0)
            return points[below][:, None]
        centre = np.array([self.centre[name] for name in model.spatial])
        starts, grain = scattered(centre, np.random.default_rng(0))
        formulas = [*drift, *(derivative(each, name) for each in drift for name in model.spatial)]

        def evaluate(rows: np.ndarray) -> list[Any]:
            return self.evaluate(formulas, dict(zip(model.spatial, rows, strict=True)))

        points, is_stable = rest_points(starts, evaluate, np.eye(count), self.horizon, grain)
        points = points[is_stable]
        return points[np.argsort(np.abs(points - centre).sum(axis=1))[:MOST_POINTS]]

    def heaps(self, wait: float) -> np.ndarray:
        """In one dimension, the rest points at which the flow outpaces the jumps, and has time to."""
        model, name = self.model, self.model.spatial[0]
        points = self.switches(name, model.drift[0] > 0)[0]
        slope, rate = self.evaluate(
            [self._jacobian[0], total(each.rate for each in model.jumps)], {name: points}
        )
        return points[np.abs(slope) + 0 * points > np.maximum(rate, _MUCH / 2 / wait)] if wait else points[:0]

    def layers(self, points: np.ndarray) -> np.ndarray:
        """In one dimension, the distance within which noise outweighs the drift; 0 where either is absent."""
        formulas = [self.model.drift[0], self.model.covariance[0, 0]]
        drift, variance = self.evaluate(formulas, {self.model.spatial[0]: points})
        with np.errstate(all="ignore"):
            return np.nan_to_num(variance / (2 * np.abs(drift)) + 0 * points, posinf=0.0)

    def well_widths(self, points: np.ndarray) -> np.ndarray:
        """In one dimension, the standard deviation in each well; 0 where there is no noise."""
        if not len(points):
            return points
        slope, variance = self.evaluate(
            [self._jacobian[0], self.model.covariance[0, 0]], {self.model.spatial[0]: points}
        )
        with np.errstate(all="ignore"):
            widths = np.broadcast_to(np.sqrt(variance / (2 * np.abs(slope))), points.shape)
        centre = self.centre[self.model.spatial[0]]
        return np.nan_to_num(
            np.minimum(widths, np.abs(points - centre) + np.where(np.isfinite(widths), widths, 0))
        )


def landmarks_of(model: Model, start: Law | None) -> Landmarks:
    return model.derived(Landmarks) if start is None else Landmarks(model, start)


def _model_spread(model: Model) -> dict[str, np.ndarray]:
    spread = {}
    for name, result in model.start.results.items():
        if name in model.system.start:
            spread[name] = np.full(len(SCORES), model.system.start[name])
            continue
        found = outcomes([result], model.system.values(), {}, 1, resolution=8)
        order = np.argsort(found.values[0])[: np.isfinite(found.values[0]).sum()]
        if found.weights[order].sum() < 1 - 1e-6:
            raise fault_of(model, model.start, {}, 0.0)
        places = np.searchsorted(np.cumsum(found.weights[order]), special.ndtr(SCORES))
        spread[name] = found.values[0][order[places]]
    return spread


def _given_spread(start: Law) -> dict[str, np.ndarray]:
    spread = {name: score_quantiles(edges, start.marginal(name))[0] for name, edges in start.edges.items()}
    heaviest = start.masses.reshape(-1, len(start.sites)).sum(axis=0).argmax()
    values = start.sites.values[:, heaviest]
    return spread | {
        name: np.full(len(SCORES), value) for name, value in zip(start.counted, values, strict=True)
    }
