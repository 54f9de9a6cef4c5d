"""What a model's formulas alone say about where its law lives: scales, walls, thresholds and wells."""

import functools
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from scipy import special

from ergode.engine import graph, operations
from ergode.engine.calculus import derivative
from ergode.engine.expression import FLOAT, Expression, cast, symbol
from ergode.engine.functions import total
from ergode.formulas import timing
from ergode.laws.axes import End, narrowed
from ergode.laws.law import Law
from ergode.laws.meshes import SCORES, Sizes, score_quantiles
from ergode.laws.model import SMOOTH, Model
from ergode.laws.outcomes import Outcomes, draws_in, outcomes

_OFFSETS = np.geomspace(1e-9, 1e12, 500)
_DECADES = np.geomspace(10, 1e16, 16)
_CLOSER = np.linspace(-3, 3, 257)
_MOST_POINTS, _MOST_REMEMBERED = 24, 64
_POLES = ("divide", "power", "tan")
_WAVES = ("sin", "cos", "remainder", "fmod", "floor", "ceil", "trunc", "rint", "floor_divide")
_RIPPLING = (*_WAVES, "exp", "tanh", "arctan", "erf", "sqrt", "hypot", "call")
_QUICK = 1e-3  # Seconds for a formula at a few points.
_SCANNED, _SCAN_GROUP, _BEND, _MOST_BLOCKS = 256, 32, 2.5, 1500
_MOST_STEPS = 6000
_ABRUPT, _HARMLESS_SHIFT = 0.15, 4e-4
_SHORTENINGS, _MUCH = 0.25 ** np.arange(30), 8
_POWERS = np.geomspace(1e-4, 4, 60)
_NEWTON_STARTS, _NEWTON_STEPS = 256, 40


class Landmarks:
    """`spread[name]` holds the quantiles of a variable at the start, and `centre` their medians."""

    def __init__(self, model: Model, start: Law | None) -> None:
        self.model = model
        self.spread = _model_spread(model) if start is None else _given_spread(start)
        self.centre = {name: float(each[len(SCORES) // 2]) for name, each in self.spread.items()}
        self._thresholds = model.system.cache.setdefault("thresholds", {})
        for name in ("motion", "natural_walls", "wells"):  # They follow from the model alone.
            setattr(self, name, functools.cache(getattr(self, name)))
        self._constants = {**model.system.values(), **self.centre}

    def evaluate(self, expressions: Sequence[Expression], values: dict[str, Any]) -> list[Any]:
        """At the centre, apart from these values."""
        return graph.evaluate(expressions, {**self._constants, **values})

    @functools.cached_property
    def horizon(self) -> float:
        """How far from the centre the formulas can be tried.

        A function that loops, as to wrap an angle, takes ever longer further out, and cannot be interrupted.
        """
        names, formulas = self.model.spatial, [*self.model.equations.dynamics, *self.model.exits]
        calls = [each for each in graph.walk(formulas) if each.operation == "call" and not draws_in([each])]
        calls = [each for each in calls if graph.symbols_in(each) <= self._constants.keys()]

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
            found = outcomes([jump.results[name], jump.rate], self._constants, {}, 1)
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

    def has_ripples(self, number: int) -> bool:
        """Whether the drift has a function in it that can turn within much less than the law's width."""
        name, parts = self.model.spatial[number], graph.walk([self.model.drift[number]])
        return self.model.noisy[number] and any(
            each.operation in _RIPPLING and name in graph.symbols_in(each) for each in parts
        )

    def has_far_ripples(self, number: int) -> bool:
        """Whether the drift is periodic in part, and no growing noise drowns that far from the start."""
        model, name = self.model, self.model.spatial[number]
        if self.horizon < np.inf:
            return True
        waves = (each for each in graph.walk([model.drift[number]]) if each.operation in _WAVES)
        places = self.centre[name] + np.array([0.0, -1e6, 1e6])
        near, *far = self.evaluate([model.covariance[number, number]], {name: places})[0] + 0 * places
        return name in graph.symbols_in(*waves) and not min(far) > 1e6 * near

    def ripples(self, number: int, low: float, high: float) -> Sizes:
        """The blocks that such a drift needs: over one of them, the potential is not far from a parabola."""
        places, spacing = np.linspace(low, high, _SCANNED * _SCAN_GROUP + 2, retstep=True)
        rises, bends = (each.reshape(_SCANNED, -1) for each in self._differences(number, places))
        with np.errstate(all="ignore"):
            lengths = np.maximum(_BEND * spacing * np.cbrt(1 / (spacing * bends.max(axis=1))), 4 * spacing)
        middles = places[_SCAN_GROUP // 2 : -1 : _SCAN_GROUP]
        order = np.argsort(np.abs(middles - self.centre[self.model.spatial[number]]))
        order = order[np.cumsum(_SCAN_GROUP * spacing / lengths[order]) < _MOST_BLOCKS]
        order = order[lengths[order] < (high - low) / 12]
        abrupt = order[bends.max(axis=1)[order] > _ABRUPT * rises.max(axis=1)[order]]
        sizes = Sizes.of(middles[order], lengths[order])
        if not 0 < len(abrupt) <= _MOST_POINTS:  # More are ripples that the scan itself is too coarse for.
            return sizes
        return sizes | self._ledges(
            number, places[1 + _SCAN_GROUP * abrupt + bends[abrupt].argmax(axis=1)], spacing
        )

    def steps(self, number: int, low: float, high: float) -> np.ndarray:
        """Where such a drift jumps, as a saw does, unless too often to follow or too little to matter."""
        name, most = self.model.spatial[number], _MOST_BLOCKS if self.model.jumps else _MOST_STEPS
        as_time = graph.substitute([self.model.drift[number]], {name: symbol("t"), "t": symbol(name)})
        if not (stairs := timing.switches_in(as_time, self.model.equations.variables)):
            return np.empty(0)

        def levels(at: np.ndarray) -> np.ndarray:
            return np.nan_to_num(np.array(self.evaluate(stairs, {"t": at}), float))

        places = np.linspace(low, high, 4 * most)
        found = np.flatnonzero(np.diff(levels(places)).any(axis=0))
        bump = self._differences(number, places)[0].max() * (high - low) / max(len(found), 1)
        if len(found) > most or bump < _HARMLESS_SHIFT / 4:
            return np.empty(0)
        below = levels(places[found, None])
        return narrowed(lambda at: (levels(at) != below).any(axis=0), places[found], places[found + 1], 8)[1]

    def _ledges(self, number: int, places: np.ndarray, within: float) -> Sizes:
        """The blocks near places where the drift nearly jumps. Nodes that miss that misplace it by a cell."""
        probes = places[:, None] + within * _CLOSER
        rises, bends = self._differences(number, probes)
        with np.errstate(all="ignore"):
            widths = (probes[:, 1] - probes[:, 0]) * rises.max(axis=1) / bends.max(axis=1)
            lengths = np.fmax(8 * widths, _HARMLESS_SHIFT / rises.sum(axis=1))
        return Sizes.of(probes[np.arange(len(places)), 1 + bends.argmax(axis=1)], lengths)

    def _differences(self, number: int, places: np.ndarray) -> list[np.ndarray]:
        """The sizes of the drift's first and second differences at the inner places, over the variance."""
        formulas = [self.model.drift[number], self.model.covariance[number, number]]
        drift, variance = self.evaluate(formulas, {self.model.spatial[number]: places})
        with np.errstate(all="ignore"):
            rises, variance = np.diff(drift), (variance + 0 * places)[..., 1:-1]
            found = np.abs(rises[..., 1:]) / variance, np.abs(np.diff(rises)) / variance
        return [np.where(each < np.inf, each, 0.0) for each in found]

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
        found = np.sort(found[np.argsort(np.abs(points[found] - centre))[:_MOST_POINTS]])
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

    def natural_walls(self, number: int) -> list[float]:
        """The nearest point on each side that paths cannot cross, as the noise dies or the drift repels."""
        model, name = self.model, self.model.spatial[number]
        walls, centre = [-np.inf, np.inf], self.centre[name]
        if model.is_carried:
            return walls
        for factor in model.equations.noise.factors.get(name, {}).values():
            if name not in graph.symbols_in(factor):
                continue
            for point in (
                self.switches(name, abs(factor) > 0)[0].tolist() + self.switches(name, factor > 0)[0].tolist()
            ):
                drift, variance = self._beside(number, point)
                for side, sign in enumerate((1, -1)):
                    is_inward = sign * (centre - point) >= 0 and (sign * drift >= 0).all()
                    if is_inward and not variance.any() and sign * point > sign * walls[side]:
                        walls[side] = point
        if model.noisy[number] and any(
            each.operation in _POLES for each in graph.walk([model.drift[number]])
        ):
            for point in self.switches(name, model.drift[number] > 0)[0]:
                side = int(point > centre)
                if point != centre and self.repels(number, point, 1 - 2 * side):
                    walls[side] = min(walls[1], point) if side else max(walls[0], point)
        for point in () if model.noisy[number] else self._rests(number):
            for side, sign in enumerate((1, -1)):
                is_inward = (
                    sign * (centre - point) >= 0 and (sign * self._beside(number, point)[0] >= 0).all()
                )
                if is_inward and sign * point > sign * walls[side] and self._holds(number, point, sign):
                    walls[side] = point
        for side, sign in enumerate((1, -1)):
            if np.isfinite(walls[side]) and not self._holds(number, walls[side], sign):
                walls[side] = -sign * np.inf
        return walls if walls[0] < walls[1] else [walls[0], np.inf]

    def _rests(self, number: int) -> list[float]:
        """Where a variable without noise may end: at 0, at an exit, or where a jump's rate turns negative."""
        name, rates = (
            self.model.spatial[number],
            [each.rate for each in self.model.jumps if not each.is_instant],
        )
        if graph.symbols_in(self.model.drift[number]) & {*self.model.equations.variables, "t"} - {name}:
            return []
        signs = [rate >= 0 for rate in rates if name in graph.symbols_in(rate)]
        goals = [
            each for each in self.thresholds(name, self.model.exits).tolist() if each != self.centre[name]
        ]
        return [0.0, *goals, *(point for sign in signs for point in self.switches(name, sign)[0].tolist())]

    def _holds(self, number: int, point: float, inward: int) -> bool:
        """Whether no jump or event is seen to cross a point."""
        name = self.model.spatial[number]
        places = self._step_from(number, point, inward) * np.geomspace(1, 1e12, 13) + point
        low, high = self.model.system.ends.get(name, (-np.inf, np.inf))
        points = {name: np.clip(places, low, high)}
        for move in (each for each in self.model.moves if name in each.results):
            found = outcomes([move.results[name]], self._constants, points, len(points[name]))
            if (inward * (found.values[0] - point) < 0).any():
                return False
        return True

    def leaps(self, name: str, places: np.ndarray) -> Iterator[Outcomes]:
        """For each jump of a variable, where it lands from these places, weighted by its rate."""
        for jump in (each for each in self.model.jumps if name in each.results):
            found = outcomes([jump.results[name], jump.rate], self._constants, {name: places}, len(places))
            landed, rates = found.values
            # Another variable may yet turn on a jump that is off at the centre.
            others = graph.symbols_in(jump.rate) & {*self.model.equations.variables} - {name}
            kept = (rates > 0) | bool(others)
            yield Outcomes(found.origins[kept], (found.weights * rates)[kept], [landed[kept]])

    def escape_power(self, number: int, point: float, inward: int) -> float:
        """Near a rest point, the chance of lying within a distance goes as this power of it in the long run.

        It is 0 unless paths without noise grow away from the point.
        Beside the point the drift and the jumps multiply the distance. Its logarithm must rise on average,
        and the power is that for which the mean of `distance ** -power` holds still.
        """
        name, step = self.model.spatial[number], self._step_from(number, point, inward)
        is_inside = (inward * (self.spread[name] - point) > 0).all()
        if not (is_inside and self._moves_alone(number)) or self._beside(number, point)[0].any():
            return 0.0
        rise = -_POWERS * self._beside(number, point + step)[0].min() / step
        for leaps in self.leaps(name, np.array([point, point + step])):
            factors, is_beside = (leaps.values[0] - point) / step, leaps.origins == 1
            if factors[~is_beside].any():
                return 0.0
            with np.errstate(all="ignore"):
                rise += leaps.weights[is_beside] @ (factors[is_beside, None] ** -_POWERS - 1)
        return float(_POWERS[rise < 0].max(initial=0.0))

    def _moves_alone(self, number: int) -> bool:
        """Whether neither noise nor any other variable bears on this one."""
        model, name = self.model, self.model.spatial[number]
        jumps = [each for each in model.jumps if name in each.results]
        parts = (part for each in jumps for part in (each.rate, each.results[name]))
        others = {*model.equations.variables} - {name}
        return not (model.noisy[number] or others & graph.symbols_in(model.drift[number], *parts))

    def _beside(self, number: int, point: float) -> list[np.ndarray]:
        """The drift and the variance at one value of a variable, for a few values of the others."""
        model, moves = self.model, np.arange(3.0)
        values = {name: centre + moves * (1 + abs(centre) // 2) for name, centre in self.centre.items()}
        values |= {model.spatial[number]: np.full(3, point), "t": moves / 3}
        found = self.evaluate([model.drift[number], model.covariance[number, number]], values)
        drift, variance = (np.broadcast_to(each, 3) for each in found)
        defined = np.isfinite(drift + variance) | (moves == 0)
        return [drift[defined], variance[defined]]

    def fades(self, number: int, point: float) -> bool:
        """Whether a noisy variable has neither noise nor drift at a point."""
        return (
            self.model.noisy[number] and bool(np.isfinite(point)) and not np.any(self._beside(number, point))
        )

    def _step_from(self, number: int, point: float, inward: int) -> float:
        return inward * 1e-9 * (abs(self.centre[self.model.spatial[number]] - point) or abs(point) or 1e-3)

    def repels(self, number: int, point: float, inward: int) -> bool:
        """Feller's test: whether the drift beside a point outweighs the noise so that it is never reached."""
        step = self._step_from(number, point, inward)
        if not self.model.noisy[number]:
            is_rest = point in self._rests(number) and self._holds(number, point, inward)
            return is_rest and bool((inward * self._beside(number, point + step)[0] >= 0).all())
        drift, variance = self._beside(number, point + step)
        return bool(((2.00001 * drift * step >= variance) & (variance > 0)).all())

    def wall_kind(self, number: int, point: float, inward: int) -> End:
        step = self._step_from(number, point, inward)
        (drift, at), (_, near), (_, far) = (
            self._beside(number, point + each * step) for each in (0, 1, 1000)
        )
        is_still = not at.any() and np.isfinite(drift).all() and near.max() > 1e-4 * far.max()
        return End.STILL if is_still or not self.model.noisy[number] else End.WALL

    def wells(self) -> np.ndarray:
        """Stable rest points of the drift, as rows. A law's tail can hide that another lies beyond it."""
        model, count = self.model, len(self.model.spatial)
        if count == 1:
            points, below = self.switches(model.spatial[0], model.drift[0] > 0)
            return points[below][:, None]
        random, centre = np.random.default_rng(0), np.array([self.centre[name] for name in model.spatial])
        radii = np.exp(random.uniform(-3, 5, (_NEWTON_STARTS, 1))) * np.where(
            centre == 0, 1.0, np.abs(centre)
        )
        points = centre + radii * random.standard_normal((_NEWTON_STARTS, count))
        for _ in range(_NEWTON_STEPS):
            found = self.evaluate(
                [*model.drift, *self._jacobian], dict(zip(model.spatial, points.T, strict=True))
            )
            table = np.column_stack([np.broadcast_to(each, len(points)) for each in found])
            with np.errstate(all="ignore"):
                matrices = table[:, count:].reshape(-1, count, count)
                usable = (np.abs(table) < 1e100).all(axis=1) & (np.abs(np.linalg.det(matrices)) > 0)
            steps = np.linalg.solve(matrices[usable], table[usable, :count, None])[..., 0]
            points, matrices = points[usable] - steps, matrices[usable]
            points = np.clip(points, centre - self.horizon, centre + self.horizon)
            resting = (np.abs(steps) <= 1e-9 * (np.abs(points) + radii.min(axis=0))).all(axis=1)
            if resting.all():
                break
        points = points[resting][(np.linalg.eigvals(matrices[resting]).real < 0).all(axis=1)]
        distinct = np.unique(np.round(points / radii.min(axis=0), 4), axis=0, return_index=True)[1]
        points = points[distinct]
        return points[np.argsort(np.abs(points - centre).sum(axis=1))[:_MOST_POINTS]]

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
    if start is not None:
        return Landmarks(model, start)
    if model.landmarks is None:
        model.landmarks = Landmarks(model, None)
    return model.landmarks


def _model_spread(model: Model) -> dict[str, np.ndarray]:
    spread = {}
    for name, result in model.start.results.items():
        if name in model.system.start:
            spread[name] = np.full(len(SCORES), model.system.start[name])
            continue
        found = outcomes([result], model.system.values(), {}, 1, resolution=8)
        order = np.argsort(found.values[0])[: np.isfinite(found.values[0]).sum()]
        if found.weights[order].sum() < 1 - 1e-6:
            raise model.fault(model.start, {}, 0.0)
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
