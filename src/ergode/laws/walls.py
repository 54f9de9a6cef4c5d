"""The points that a continuous variable cannot cross, and how its paths behave beside them."""

import numpy as np

from ergode.engine import graph
from ergode.laws.axes import End
from ergode.laws.landmarks import Landmarks
from ergode.laws.outcomes import outcomes

_POLES = ("divide", "power", "tan")
_POWERS = np.geomspace(1e-4, 4, 60)
_FAR_AND_NEAR = np.outer([-1, 0, 1], 2.0 ** np.arange(-10, 15)).ravel()


class WallTests:
    """Along one variable. `inward` is 1 beside a lower wall, and -1 beside an upper."""

    def __init__(self, landmarks: Landmarks, number: int) -> None:
        self._landmarks, self._model, self._number = landmarks, landmarks.model, number
        self._name = self._model.spatial[number]
        self._centre, self._is_noisy = landmarks.centre[self._name], self._model.noisy[number]
        self._drift, self._variance = self._model.drift[number], self._model.covariance[number, number]

    def natural(self) -> list[float]:
        """The nearest point on each side that paths cannot cross, as the noise dies or the drift repels."""
        known = self._landmarks.natural_walls
        if self._number not in known:
            known[self._number] = self._find_natural()
        return known[self._number]

    def _find_natural(self) -> list[float]:
        model, name = self._model, self._name
        walls, centre = [-np.inf, np.inf], self._centre
        if model.is_carried:
            return walls
        if model.stops:
            first, last = self._landmarks.spread[name][[0, -1]]
            low, high = model.stops.get(0, -np.inf), model.stops.get(1, np.inf)
            return [low if low <= first else -np.inf, high if high >= last else np.inf]
        factors = model.equations.noise.factors.get(name, {}).values()
        for factor in [self._variance] if model.is_stepwise else factors:
            if name not in graph.symbols_in(factor):
                continue
            for point in (
                self._landmarks.switches(name, abs(factor) > 0)[0].tolist()
                + self._landmarks.switches(name, factor > 0)[0].tolist()
            ):
                drift, variance = self._beside(point)
                for side, sign in enumerate((1, -1)):
                    is_inward = sign * (centre - point) >= 0 and (sign * drift >= 0).all()
                    if is_inward and not variance.any() and sign * point > sign * walls[side]:
                        walls[side] = point
        if self._is_noisy and any(each.operation in _POLES for each in graph.walk([self._drift])):
            for point in self._landmarks.switches(name, self._drift > 0)[0]:
                side = int(point > centre)
                if point != centre and self.repels(point, 1 - 2 * side):
                    walls[side] = min(walls[1], point) if side else max(walls[0], point)
        for point in () if self._is_noisy else self._rests():
            for side, sign in enumerate((1, -1)):
                is_inward = sign * (centre - point) >= 0 and (sign * self._beside(point)[0] >= 0).all()
                if is_inward and sign * point > sign * walls[side] and self._holds(point, sign):
                    walls[side] = point
        for side, sign in enumerate((1, -1)):
            if np.isfinite(walls[side]) and not self._holds(walls[side], sign):
                walls[side] = -sign * np.inf
        return walls if walls[0] < walls[1] else [walls[0], np.inf]

    def _rests(self) -> list[float]:
        """Where a variable without noise may end: at 0, at an exit, or where a jump's rate turns negative."""
        name, rates = self._name, [each.rate for each in self._model.jumps if not each.is_instant]
        if graph.symbols_in(self._drift) & {*self._model.equations.variables, "t"} - {name}:
            return []
        signs = [rate >= 0 for rate in rates if name in graph.symbols_in(rate)]
        goals = [
            each
            for each in self._landmarks.thresholds(name, self._model.exits).tolist()
            if each != self._centre
        ]
        return [
            0.0,
            *goals,
            *(point for sign in signs for point in self._landmarks.switches(name, sign)[0].tolist()),
        ]

    def _holds(self, point: float, inward: int) -> bool:
        """Whether no jump or event is seen to cross a point."""
        name = self._name
        places = self._step_from(point, inward) * np.geomspace(1, 1e12, 13) + point
        low, high = self._model.system.ends.get(name, (-np.inf, np.inf))
        points = {name: np.clip(places, low, high)}
        for move in (each for each in self._model.moves if name in each.results):
            found = outcomes([move.results[name]], self._landmarks.constants, points, len(points[name]))
            if (inward * (found.values[0] - point) < 0).any():
                return False
        return True

    def escape_power(self, point: float, inward: int) -> float:
        """Near a rest point, the chance of lying within a distance goes as this power of it in the long run.

        It is 0 unless paths without noise grow away from the point, and NaN if other variables decide that.
        Beside the point the drift and the jumps multiply the distance. Its logarithm must rise on average,
        and the power is that for which the mean of `distance ** -power` holds still.
        """
        name, step = self._name, self._step_from(point, inward)
        if self._is_noisy or self._drifts_at(point).any() or not self._is_never_reached(point, inward):
            return 0.0
        rise = -_POWERS * self._beside(point + step)[0].min() / step
        for leaps in self._landmarks.leaps(name, np.array([point, point + step])):
            factors, is_beside = (leaps.values[0] - point) / step, leaps.origins == 1
            if factors[~is_beside].any():
                return 0.0
            with np.errstate(all="ignore"):
                rise += leaps.weights[is_beside] @ (factors[is_beside, None] ** -_POWERS - 1)
        return float(_POWERS[rise < 0].max(initial=0.0)) if self._moves_alone() else np.nan

    def hidden_wall(self, inward: int) -> float:
        """The nearest point that paths never reach, whatever the other variables do, or else infinity."""
        if self._is_noisy or self._moves_alone():
            return -inward * np.inf
        points = [0.0, *self._landmarks.switches(self._name, self._drift > 0)[0]]
        walls = [each for each in points if self._is_never_reached(each, inward)]
        return min(walls, key=lambda each: abs(each - self._centre), default=-inward * np.inf)

    def may_grow(self, point: float, inward: int) -> bool:
        return bool((inward * self._beside(point + self._step_from(point, inward))[0] > 0).any())

    def _is_never_reached(self, point: float, inward: int) -> bool:
        name, beside = self._name, np.array([point + self._step_from(point, inward)])
        is_inside = (inward * (self._landmarks.spread[name] - point) > 0).all()
        if not is_inside or (inward * self._drifts_at(point) < 0).any() or not self._holds(point, inward):
            return False
        return all((each.values[0] != point).all() for each in self._landmarks.leaps(name, beside))

    def _drifts_at(self, point: float) -> np.ndarray:
        """Over a wide range of the other variables."""
        random, centre = np.random.default_rng(0), self._landmarks.centre
        others = sorted(graph.symbols_in(self._drift) & centre.keys())
        values = {name: centre[name] + random.permutation(_FAR_AND_NEAR) for name in others}
        drifts = self._landmarks.evaluate([self._drift], {**values, self._name: point})[0]
        return np.append(np.nan_to_num(drifts), self._beside(point)[0])

    def _moves_alone(self) -> bool:
        """Whether no other variable bears on this one."""
        model, name = self._model, self._name
        jumps = [each for each in model.jumps if name in each.results]
        parts = (part for each in jumps for part in (each.rate, each.results[name]))
        others = {*model.equations.variables} - {name}
        return others.isdisjoint(graph.symbols_in(self._drift, *parts))

    def _beside(self, point: float) -> list[np.ndarray]:
        """The drift and the variance at one value of a variable, for a few values of the others."""
        moves = np.arange(3.0)
        values = {
            name: centre + moves * (1 + abs(centre) // 2) for name, centre in self._landmarks.centre.items()
        }
        values |= {self._name: np.full(3, point), "t": moves / 3}
        found = self._landmarks.evaluate([self._drift, self._variance], values)
        drift, variance = (np.broadcast_to(each, 3) for each in found)
        defined = np.isfinite(drift + variance) | (moves == 0)
        return [drift[defined], variance[defined]]

    def fades(self, point: float) -> bool:
        """Whether a noisy variable has neither noise nor drift at a point."""
        return self._is_noisy and bool(np.isfinite(point)) and not np.any(self._beside(point))

    def _step_from(self, point: float, inward: int) -> float:
        return inward * 1e-9 * (abs(self._centre - point) or abs(point) or 1e-3)

    def repels(self, point: float, inward: int) -> bool:
        """Feller's test: whether the drift beside a point outweighs the noise so that it is never reached."""
        step = self._step_from(point, inward)
        if not self._is_noisy:
            is_rest = point in self._rests() and self._holds(point, inward)
            return is_rest and bool((inward * self._beside(point + step)[0] >= 0).all())
        drift, variance = self._beside(point + step)
        return bool(((2.00001 * drift * step >= variance) & (variance > 0)).all())

    def kind(self, point: float, inward: int) -> End:
        step = self._step_from(point, inward)
        (drift, at), (_, near), (_, far) = (self._beside(point + each * step) for each in (0, 1, 1000))
        is_still = not at.any() and np.isfinite(drift).all() and near.max() > 1e-4 * far.max()
        return (
            End.STILL if is_still or not self._is_noisy or point in self._model.stops.values() else End.WALL
        )
