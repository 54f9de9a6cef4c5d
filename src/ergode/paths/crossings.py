"""Inside a kernel: find where, within a step, a watched condition first turns true.

Given both ends of a step, the path between them is taken as a Brownian bridge. That gives the chance of an
unseen crossing (Gobet, "Weak approximation of killed diffusion using Euler schemes", 2000) and the law of
its time, both exactly when drift, noise and boundary are constant.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ergode.distributions.variates import either
from ergode.engine import graph, operations
from ergode.engine.calculus import derivative
from ergode.engine.expression import BOOL, FLOAT, Expression, cast, rebuild, where
from ergode.engine.functions import clip, horner, maximum, multiply_add, sqrt, total
from ergode.engine.lanes import Variable, repeat, when
from ergode.formulas.timing import clock_only
from ergode.paths.form import Form
from ergode.paths.path import DETAIL, Path

Point = Mapping[str, Any]

# A crossing less likely than exp(-37) is below the resolution of a uniform number.
REACH = 37.0
_PLAIN_ITERATIONS, _MOST_ITERATIONS = 2, 12
# Halfway to a distant boundary, the variance says little about a path that is still here.
_MOST_CHANGE = 4.0
_LEAST_NOISE = 1e-50


@dataclass(frozen=True, eq=False)
class Boundary:
    """A comparison inside condition number `watch`. It changes where `level` passes 0."""

    watch: int
    comparison: Expression
    level: Expression
    slopes: Mapping[str, Expression]


def _comparisons(condition: Expression) -> Iterable[Expression]:
    numbers = {part for each in graph.walk([condition]) for part in each.arguments if part.kind is not BOOL}
    return (each for each in graph.walk([condition], numbers) if each.operation in operations.COMPARISONS)


def boundaries(form: Form) -> tuple[list[Boundary], bool]:
    """The comparisons that can change between jumps and breaks, and whether each has a slope to follow."""
    moving, found, smooth = {*form.equations.flowing, "t"}, [], True
    scheduled = set(clock_only(form.watched, form.equations.variables))
    for watch, condition in enumerate(form.watched):
        for each in _comparisons(condition):
            names = sorted(graph.symbols_in(each) & moving)
            if each in scheduled or not names:
                continue
            level = cast(each.arguments[1], FLOAT) - each.arguments[0]
            slopes = {name: slope for name in names if not (slope := derivative(level, name)).equals(0)}
            if slopes and not any(
                side.operation == "output" and each.operation == "not_equal" for side in each.arguments
            ):
                found.append(Boundary(watch, each, level, slopes))
            else:
                smooth = False
    return found, smooth


def _replaced(condition: Expression, comparison: Expression, value: Expression) -> Expression:
    done: dict[Expression, Expression] = {comparison: value}
    for each in graph.walk([condition], {comparison}):
        done[each] = rebuild(each, tuple(done[part] for part in each.arguments))
    return done[condition]


def _decay(exponent: Expression) -> Expression:
    """exp(-exponent) up to REACH, to within 3e-12, in a third of the general function's work."""
    value = horner(exponent, [(-1 / 64) ** power / math.factorial(power) for power in range(7)])
    return (value**8) ** 8


class Crossing:
    """The way from `start` to `end`. `find` sets `fraction` to how far on the first crossing is, if any.

    `luck` is uniform between 0 and 1. An unseen crossing comes if it lies beyond the chance of none, and
    otherwise it is stretched to be uniform again. One number thus serves many steps, and runs of any step.
    """

    def __init__(
        self, path: Path, edges: Sequence[Boundary], luck: Variable, start: Point, end: Point
    ) -> None:
        self._path, self._edges, self._luck, self._start, self._end = path, edges, luck, start, end
        self._moving = [*path.equations.flowing, "t"]
        self.fraction, self._which = Variable(float("inf")), Variable(-1)

    def find(self, armed: Sequence[Variable]) -> None:
        for position, boundary in enumerate(self._edges):
            is_armed = armed[boundary.watch].value
            with when(is_armed & self._meets(boundary, is_armed), rare=True):
                self._luck.value = self._path.streams[DETAIL].uniform()
                self._locate(position, boundary)

    def _loadings(self, boundary: Boundary) -> dict[int, Expression]:
        """The factor of each Wiener process in the level."""
        loadings: dict[int, Expression] = {}
        for name, slope in boundary.slopes.items():
            for source, factor in self._path.equations.noise.factors.get(name, {}).items():
                loadings[source] = loadings.get(source, 0.0) + slope * factor
        return loadings

    def _spread(self, boundary: Boundary) -> tuple[Expression, dict[str, Expression]]:
        """The level's variance per unit time, and its covariance with each variable."""
        noise, loadings = self._path.equations.noise, self._loadings(boundary)
        formulas = [noise.covariance(loadings, row) for row in (loadings, *noise.factors.values())]
        variance, *covariances = graph.substitute(formulas, self._start)
        return where(variance > 0, variance, 0.0), dict(zip(noise.factors, covariances, strict=True))

    def _direction(self, boundary: Boundary) -> dict[str, Expression]:
        """Where a miss of the boundary is made up: along the noise, or without any, along the step."""
        variance, covariances = self._spread(boundary)
        return {
            name: where(variance > 0, covariances.get(name, 0.0), self._end[name] - self._start[name])
            for name in self._moving
        }

    def _toward(self, boundary: Boundary, point: Point, margin: Any = 0.0) -> dict[str, Any]:
        """One step of Newton's method toward the level `margin`."""
        direction = self._direction(boundary)
        level, *slopes = graph.substitute([boundary.level, *boundary.slopes.values()], point)
        rate = total(slope * direction[name] for name, slope in zip(boundary.slopes, slopes, strict=True))
        moved = {
            name: point[name] + (margin - level) * (each / rate)
            for name, each in direction.items()
            if not each.equals(0)
        }
        return {**point, **moved}

    def _ends(self, boundary: Boundary) -> tuple[Expression, Expression, Expression]:
        """The level at the start and at the end, and its variance between them."""
        before, after = (graph.substitute([boundary.level], point)[0] for point in (self._start, self._end))
        length = self._end["t"] - self._start["t"]
        if boundary.slopes.keys().isdisjoint(self._path.form.roots) or not self._is_flat(boundary):
            return before, after, self._variance(boundary, before, after) * length
        return *self._in_units_of_noise(boundary, before, after), length

    def _is_flat(self, boundary: Boundary) -> bool:
        return graph.symbols_in(*boundary.slopes.values()).isdisjoint(self._moving)

    def _variance_formula(self, boundary: Boundary) -> Expression:
        loadings = self._loadings(boundary)
        return self._path.equations.noise.covariance(loadings, loadings)

    def _in_units_of_noise(
        self, boundary: Boundary, before: Expression, after: Expression
    ) -> tuple[Expression, Expression]:
        """Each level over the mean noise between it and the boundary: for a square root, Lamperti's map."""
        points = (self._start, self._end, self._toward(boundary, self._start))
        found = (graph.substitute([self._variance_formula(boundary)], point)[0] for point in points)
        first, last, there = (sqrt(where(each > 0, each, 0.0)) for each in found)
        early, late = (maximum(each + there, _LEAST_NOISE) for each in (first, last))
        return 2 * before / early, 2 * after / late

    def _lies_on_a_wall(self, boundary: Boundary) -> Expression:
        return graph.substitute([self._path.form.lies_on_a_wall(boundary.level)], self._start)[0]

    def _variance(self, boundary: Boundary, before: Expression, after: Expression) -> Expression:
        """A crossing path feels the noise all the way to a flat boundary, so that is taken halfway there."""
        noise = self._path.equations.noise
        formula, at_start = self._variance_formula(boundary), self._spread(boundary)[0]
        if (
            graph.symbols_in(formula).isdisjoint(noise.factors)
            or not self._is_flat(boundary)
            or any(each.operation == "call" for each in graph.walk([formula]))
        ):
            return at_start
        halfway = self._toward(boundary, self._start, (before + where(before * after > 0, after, before)) / 4)
        there = graph.substitute([formula], halfway)[0]
        return where(there > 0, clip(there, at_start / _MOST_CHANGE, at_start * _MOST_CHANGE), at_start)

    def _meets(self, boundary: Boundary, armed: Expression) -> Expression:
        before, after, variance = self._ends(boundary)
        held, holds = (
            graph.substitute([boundary.comparison], point)[0] for point in (self._start, self._end)
        )
        passed = (held ^ holds) | (before * after < 0)
        if variance.equals(0):
            return passed
        is_near = ~self._lies_on_a_wall(boundary) & (before * after < REACH / 2 * variance)
        with when(armed & ~passed & is_near):
            self._luck.value /= 1 - _decay(2 * before * after / variance)
        return passed | ~(self._luck.value < 1)

    def _locate(self, position: int, boundary: Boundary) -> None:
        before, after, variance = self._ends(boundary)
        fraction = self._time_of_crossing(abs(before), abs(after), variance, self._lies_on_a_wall(boundary))
        between = {
            name: multiply_add(fraction, self._end[name] - self._start[name], self._start[name])
            for name in self._moving
        }
        # The other halves of an `and` or an `or` are judged at the point of crossing.
        held = graph.substitute([boundary.comparison], self._start)[0]
        condition = _replaced(self._path.form.watched[boundary.watch], boundary.comparison, ~held)
        matters = graph.substitute([condition], self._toward(boundary, {**self._start, **between}))[0]
        sooner = matters & (fraction < self.fraction.value)
        self.fraction.value = where(sooner, fraction, self.fraction.value)
        self._which.value = where(sooner, position, self._which.value)

    def _time_of_crossing(
        self, near: Expression, far: Expression, variance: Expression, absorbed: Expression
    ) -> Expression:
        """f/(1 - f) is inverse Gaussian; drawn as by Michael, Schucany and Haas (1976).

        The end of an `absorbed` step tells only that it met the wall, which adds a degree of freedom.
        """
        if variance.equals(0):
            return where(near > 0, near / (near + far), 0.0)
        stream = self._path.streams[DETAIL]
        square = either(absorbed, lambda: 2 * stream.exponential(), lambda: stream.normal() ** 2)
        spread = square * variance / (2 * near)
        root = far + spread + sqrt(spread * (spread + 2 * far))
        early = stream.uniform() * (root + far) <= root
        return where(
            near > 0, where(early, near / (near + root), near * root / (near * root + far * far)), 0.0
        )

    def land(self, point: Mapping[str, Variable]) -> Expression:
        """Move the variables and the time onto the boundary, and say whether its condition then holds."""
        landed = Variable(False)
        for position, boundary in enumerate(self._edges):
            with when(self._which.value == position):
                self._land_on(boundary, point, landed)
        return landed.value

    def _land_on(self, boundary: Boundary, point: Mapping[str, Variable], landed: Variable) -> None:
        before = graph.substitute([boundary.level], self._start)[0]
        held = graph.substitute([boundary.comparison], self._start)[0]
        side = where(before == 0, where(held, -1.0, 1.0), where(before < 0, 1.0, -1.0))
        condition, margin, iterations = self._path.form.watched[boundary.watch], Variable(0.0), Variable(0)
        with repeat(
            lambda: (
                (~landed.value | (iterations.value < _PLAIN_ITERATIONS))
                & (iterations.value < _MOST_ITERATIONS)
            ),
            interruptible=False,
        ):
            here = {**self._start, **{name: variable.value for name, variable in point.items()}}
            there = self._toward(boundary, here, margin.value)
            for name, variable in point.items():
                variable.value = there[name]
            holds, level, left, right = graph.substitute(
                [condition, boundary.level, *boundary.comparison.arguments], there
            )
            slopes = graph.substitute(boundary.slopes.values(), there)
            # Rounding, or a strict inequality, can leave the point just short. Then it aims a little beyond.
            size = total(
                [
                    abs(left),
                    abs(right),
                    abs(before),
                    *(abs(slope * there[name]) for name, slope in zip(boundary.slopes, slopes, strict=True)),
                ]
            )
            close = abs(level) <= 1e-9 * size
            landed.value = holds & close
            nudge = maximum(8 * abs(margin.value), 2e-16 * size + 1e-300)
            margin.value = where(close & ~holds, side * nudge, margin.value)
            iterations.value += 1
