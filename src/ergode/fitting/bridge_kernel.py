"""The kernel that weighs paths which are steered from one observation to the next.

Steps follow Durham and Gallant's modified bridge, extended to allow for the jumps that are still to come.
Each sample is four paths on the same random numbers: with whole steps and with half steps, to be
extrapolated, and the mirror image of each. A path is smooth in the parameters, and so is the likelihood.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ergode.distributions import Normal, distribution_of
from ergode.engine import graph
from ergode.engine.calculus import derivative, derivatives
from ergode.engine.expression import INT, Expression, cast, element, symbol, where
from ergode.engine.functions import all_of, clip, exp, isfinite, log, log1p, maximum, minimum, sqrt, total
from ergode.engine.lanes import Buffer, Variable, across, argument, span, when
from ergode.engine.streams import Stream
from ergode.fitting.coordinates import is_smooth
from ergode.fitting.transitions import Leap, Part
from ergode.fitting.triangles import Matrix, Vector, cholesky, determinant, dot, solve_lower, solve_upper
from ergode.formulas.parameters import Parameters

_HALF_LOG_TWO_PI = math.log(2 * math.pi) / 2
_AIMING_ROUNDS = 3
_HUGE = 1e300


def _softplus(value: Expression) -> Expression:
    return maximum(value, 0.0) + log1p(exp(-abs(value)))


class _Sizes:
    """A jump's changes in terms of scores: about standard normal, and without ends."""

    def __init__(self, leap: Leap) -> None:
        draws = [each for each in graph.walk(leap.changes) if each.operation == "draw"]
        self.scores = [f"score {number}" for number in range(len(draws))]
        drawn, densities = {}, []
        for draw, score in zip(draws, self.scores, strict=True):
            law = distribution_of(draw)
            # Sizes are proposed by normal scores, which would seldom reach into a heavier tail.
            is_open = any(
                cast(end).equals(side * math.inf) for end, side in zip(law.support(), (-1, 1), strict=True)
            )
            softness, widening = sqrt(law.var()) / 2, 2 if is_open and not isinstance(law, Normal) else 1
            value = plain = law.mean() + 2 * widening * softness * symbol(score)
            for end, side in zip(law.support(), (1, -1), strict=True):
                if not cast(end).equals(-side * math.inf):
                    value += side * softness * _softplus(side * (clip(end, -_HUGE, _HUGE) - plain) / softness)
            drawn[draw] = value
            densities.append(law.logpdf(value) + log(derivative(value, score)) + _HALF_LOG_TWO_PI)
        self.rate, self.log_density = leap.rate, total(densities)
        self.changes = graph.rewrite(leap.changes, drawn.get)
        self.slopes = [derivatives(self.changes, {score: 1.0}) for score in self.scores]


class Passenger:
    """Given the others, it changes by `slopes` times their changes, plus a drift and a noise of its own.

    The `trend` is for slopes that are taken halfway along a step.
    """

    def __init__(self, part: Part) -> None:
        others, (*ties, own) = part.steered, part.covariance[-1]
        root, self.name = cholesky(others.covariance), part.names[-1]
        self.slopes = [cast(each) for each in solve_upper(root, solve_lower(root, ties))]
        bends = (
            dot([derivative(slope, name) for name in others.names], row)
            for slope, row in zip(self.slopes, others.covariance, strict=True)
        )
        self.trend = part.drift[-1] - dot(self.slopes, others.drift) - total(bends) / 2
        self.variance = own - dot(self.slopes, ties)


def _oriented(matrix: Matrix, sides: Vector) -> Matrix:
    return [
        [each if i == j else dot([each], [sides[i] * sides[j]]) for j, each in enumerate(row)]
        for i, row in enumerate(matrix)
    ]


class _Place:
    """The coefficients at a point. Beyond a wall they are those of its mirror image."""

    def __init__(self, kernel: "BridgeKernel", point: Vector, time: Expression, step: Expression) -> None:
        part, self._sizes, self._trends = kernel.part, kernel.sizes, kernel.trends
        self._values = {**kernel.parameters.loads(), **kernel.parameters.load_pieces(time), "t": time}
        self._values |= kernel.by_move | dict(zip(part.names, point, strict=True))
        self._sides, distances = [cast(1.0)] * len(point), {}
        for axis, name in enumerate(part.names):
            if (walls := part.walls.get(name)) is not None and not walls.confines:
                self._values[name] = where(point[axis] < 0, math.nan, point[axis])
            elif walls is not None:
                folded = walls.confine(symbol(name))
                side, distance = derivative(folded, name), minimum(folded - walls.low, walls.high - folded)
                away = where(folded - walls.low < walls.high - folded, 1.0, -1.0)
                self._values[name], side, *nearness = self.bind([folded, side, distance, away])
                if not walls.wraps:
                    self._sides[axis], distances[axis] = side, nearness
        self._ways_back = {axis: self._values[part.names[axis]] - point[axis] for axis in distances}
        covariance, sides = [self.bind(row) for row in part.covariance], list(self._sides)
        drift, slopes = self.bind(part.drift), [self.bind(row) for row in kernel.slopes]
        for axis, (distance, away) in distances.items():
            # A drift that flipped at once at the wall would make weights jump.
            # Beside the 0 of a square root it is infinite, and needs a wider layer to keep steps one to one.
            steepness = (0.7 if part.names[axis] in part.powers else 2) / sqrt(covariance[axis][axis] * step)
            near = minimum(distance * steepness, 1.0)
            share, rise = near * near * (3 - 2 * near), 6 * near * (1 - near) * steepness * away
            slopes[axis] = [dot([each], [share]) for each in slopes[axis]]
            slopes[axis][axis] += drift[axis] * rise
            drift[axis] *= share
            sides[axis] *= share
        self._shares = sides
        self.drift = [side * each for side, each in zip(self._sides, drift, strict=True)]
        self.slopes, self.covariance = _oriented(slopes, self._sides), _oriented(covariance, sides)
        self.rates = self.bind([each.rate for each in kernel.sizes])

    def bind(self, expressions: Sequence[Expression], scores: Vector = ()) -> list[Expression]:
        named = {f"score {number}": score for number, score in enumerate(scores)}
        return graph.substitute(expressions, self._values | named)

    def carry(self, slopes: Sequence[Expression], change: Vector) -> Expression:
        return dot(self.bind(slopes), [side * each for side, each in zip(self._sides, change, strict=True)])

    def bend(self, left: Expression) -> Vector:
        """The acceleration of the flow, damped where it would not last for the time that is left."""
        damping = 1 / (1 + total(dot(row, row) for row in self.slopes) * (left * left / 10))
        trends = self.bind(self._trends)
        return [
            dot([dot(row, self.drift) + dot([trend], [side])], [damping])
            for row, trend, side in zip(self.slopes, trends, self._shares, strict=True)
        ]

    def jump(self, sizes: _Sizes, scores: Vector) -> tuple[Vector, Matrix]:
        """The change, and its slope along each score. It leaves a mirror image, lest it flip at a wall."""
        change, *slopes = (self.bind(row, scores) for row in (sizes.changes, *sizes.slopes))
        for axis, way_back in self._ways_back.items():
            change[axis] = change[axis] if sizes.changes[axis].equals(0) else change[axis] + way_back
        return change, slopes

    def outlook(self, length: Expression, counts: Vector) -> tuple[Vector, Matrix]:
        """The rough mean and covariance of the change over this time and this many jumps of each kind."""
        mean = [each * length for each in self.drift]
        spread = [[dot([each], [length]) for each in row] for row in self.covariance]
        for sizes, count in zip(self._sizes, counts, strict=True):
            change, slopes = self.jump(sizes, [0.0] * len(sizes.scores))
            for i, row in enumerate(spread):
                mean[i] += count * change[i]
                row[:] = [each + count * total(s[i] * s[j] for s in slopes) for j, each in enumerate(row)]
        return mean, spread


def _conditioned(slopes: Matrix, spread: Matrix, residual: Vector) -> tuple[Vector, Matrix]:
    """The mean of standard normals that explain `residual` by `slopes`, and their precision's root."""
    root = cholesky(spread)
    columns, target = [solve_lower(root, slope) for slope in slopes], solve_lower(root, residual)
    precision = cholesky([[dot(a, b) + (a is b) for b in columns] for a in columns])
    pull = [dot(column, target) for column in columns]
    return solve_upper(precision, solve_lower(precision, pull)), precision


class _Path:
    def __init__(self, kernel: "BridgeKernel", sign: float) -> None:
        self._kernel, self._sign = kernel, sign
        self._state = [Variable(each) for each in kernel.start]
        self._log_weight, self._jacobian = Variable(0.0), Variable(1.0)
        self._carried = [Variable(0.0) for _ in range(2 if kernel.passenger else 0)]

    def _place(self, time: Expression, step: Expression) -> tuple[_Place, Vector]:
        point = [each.value for each in self._state]
        remainder = [end - each for end, each in zip(self._kernel.end, point, strict=True)]
        return _Place(self._kernel, point, time, step), remainder

    def _move(self, change: Vector, log_weight: Expression) -> None:
        for variable, each in zip(self._state, change, strict=True):
            variable.value += each
        self._log_weight.value += log_weight

    def _advance(self, time: Expression, length: Expression, root: Matrix, change: Vector) -> None:
        """Weigh a step by its density, but for the noise's scale, and by the chance that no jump comes.

        The drift is taken halfway along the step. Taken at its start, it would make weights vary far more,
        but a drift that jumps has no slope to make up for the difference, and must be taken there.
        """
        share = 0.5 * self._kernel.is_smooth
        middle = [
            variable.value + dot([each], [share]) for variable, each in zip(self._state, change, strict=True)
        ]
        place, size = _Place(self._kernel, middle, time + length / 2, length), len(change)
        noise = solve_lower(root, [a - b * length for a, b in zip(change, place.drift, strict=True)])
        # The determinant of I - slopes*length/2, to second order.
        for axis in range(size * self._kernel.is_smooth):
            self._jacobian.value *= maximum(1 - place.slopes[axis][axis] * (length / 2), 0.0)
        loops = total(dot(place.slopes[i][:i], [row[i] for row in place.slopes]) for i in range(size))
        loss = total([*place.rates, dot([loops], [length / 4])])
        if (passenger := self._kernel.passenger) is not None:
            # Two points with the mean and the spread of the path over the step.
            spreads = [
                sqrt(each * each / 12 + dot(row, row) * (length / 6))
                for each, row in zip(change, root, strict=True)
            ]
            self._carried[0].value += place.carry(passenger.slopes, change)
            for sign in (1, -1):
                point = [each + sign * spread for each, spread in zip(middle, spreads, strict=True)]
                rates = _Place(self._kernel, point, time + length / 2, length).bind(
                    [passenger.trend, passenger.variance]
                )
                for moment, rate in zip(self._carried, rates, strict=True):
                    moment.value += rate * (length / 2)
        self._move(change, dot(noise, noise) * (-0.5 / length) - dot([loss], [length]))

    def step(self, time: Expression, length: Expression, steps: Expression, normals: Vector) -> None:
        """The first of so many equal steps to the end. The caller adds the normals' part of the weight."""
        place, remainder = self._place(time + length / 2, length)
        root, reach = cholesky(place.covariance), self._sign * sqrt(length) * sqrt(1 - 1 / steps)
        # A straight line would miss a curved flow by many standard deviations, if the noise is small.
        bends = place.bend(steps * length), self._kernel.last_bend
        lead = length * length * (steps - 1) / 6
        change = [
            each * (1 / steps) + reach * dot(row, normals) - dot([2 * here + there], [lead])
            for each, row, here, there in zip(remainder, root, *bends, strict=True)
        ]
        self._advance(time, length, root, change)

    def finish(self, time: Expression, length: Expression) -> Expression:
        """Take the last step, and give the log weight."""
        place, remainder = self._place(time + length / 2, length)
        root = cholesky(place.covariance)
        self._advance(time, length, root, remainder)
        if self._carried:
            miss, variance = self._kernel.ride - self._carried[0].value, self._carried[1].value
            self._log_weight.value -= (miss * miss / variance + log(variance)) / 2 + _HALF_LOG_TWO_PI
        return self._log_weight.value + log(self._jacobian.value / determinant(root))

    def step_before_jumps(
        self, time: Expression, length: Expression, counts: Vector, normals: Vector
    ) -> None:
        place, remainder = self._place(time + length / 2, length)
        mean, spread = place.outlook(self._kernel.horizon - time - length, counts)
        root, size = cholesky(place.covariance), len(remainder)
        slopes = [[row[j] * sqrt(length) if j < len(row) else cast(0.0) for row in root] for j in range(size)]
        residual = [remainder[i] - mean[i] - place.drift[i] * length for i in range(size)]
        noise, log_weight = self._drawn(*_conditioned(slopes, spread, residual), normals)
        change = [place.drift[i] * length + sqrt(length) * dot(root[i], noise) for i in range(size)]
        self._log_weight.value += log_weight
        self._advance(time, length, root, change)

    def _drawn(self, mean: Vector, precision: Matrix, normals: Vector) -> tuple[Vector, Expression]:
        drawn = [a + self._sign * b for a, b in zip(mean, solve_upper(precision, normals), strict=True)]
        return drawn, dot(normals, normals) / 2 - log(determinant(precision))

    def jump(self, kind: int, time: Expression, counts: Vector, normals: Vector) -> None:
        """Aim by a few rounds of Gauss and Newton's method, since a last jump must land close to the end.

        With more scores than it moves variables, those that land there lie on a curve, which a normal law
        would miss. So the spare scores are drawn one by one, and the others are aimed again after each.
        """
        sizes, left = self._kernel.sizes[kind], self._kernel.horizon - time
        place, remainder = self._place(time, left)
        scores, final = ([Variable(0.0) for _ in sizes.scores] for _ in range(2))
        needed = min(len(scores), sum(not each.equals(0) for each in sizes.changes))
        for free in range(len(scores), needed - 1, -1) if scores else ():
            first, log_weight = 0 if free == needed else free - 1, Variable(0.0)
            with span(0, _AIMING_ROUNDS):
                guess = [each.value for each in scores[:free]]
                change, slopes = place.jump(sizes, [*guess, *(each.value for each in final[free:])])
                landing = [each.value + move for each, move in zip(self._state, change, strict=True)]
                mean, spread = _Place(self._kernel, landing, time, left).outlook(left, counts)
                residual = [
                    remainder[i] - change[i] - mean[i] + dot([slope[i] for slope in slopes[:free]], guess)
                    for i in range(len(change))
                ]
                aim, precision = _conditioned(slopes[:free], spread, residual)
                corner = [row[first:] for row in precision[first:]]
                drawn, log_weight.value = self._drawn(aim[first:], corner, normals[first:free])
                for variable, value in zip((*scores[:free], *final[first:free]), (*aim, *drawn), strict=True):
                    variable.value = value
            self._log_weight.value += log_weight.value
        values = [each.value for each in final]
        log_density = place.bind([sizes.log_density], values)[0]
        self._move(place.jump(sizes, values)[0], log_density + log(place.rates[kind]))


class BridgeKernel:
    """For each move, the log of the mean weight with whole steps ("coarse") and with half steps ("fine").

    The weight is the density of the move together with having the jumps that "counts" lists.
    """

    by_move: dict[str, Expression]
    start: Vector
    end: Vector
    last_bend: Vector
    horizon: Expression
    # The passenger's change.
    ride: Expression

    def __init__(self, part: Part, parameters: Parameters, own_buffers: Sequence[str] = ()) -> None:
        """`own_buffers` are symbols that have a value for each move."""
        self.passenger, part = Passenger(part) if part.has_passenger else None, part.steered
        self.part, self.parameters, self.sizes = part, parameters, [_Sizes(leap) for leap in part.jumps]
        self.is_smooth = is_smooth(part.drift, part)
        self._own_buffers = own_buffers
        self.trends = derivatives(part.drift, {"t": 1.0})
        self.slopes = [
            [dot([derivative(each, name)], [1.0 * self.is_smooth]) for name in part.names]
            for each in part.drift
        ]

    def __call__(self) -> None:
        size, count = len(self.part.names), argument("count", INT)
        with across(argument("first", INT), argument("last", INT)) as move:
            self.start, self.end = (
                [Buffer(name)[move + i * count] for i in range(size)] for name in ("start", "end")
            )
            self.by_move = {name: Buffer(name)[move] for name in self._own_buffers}
            if self.passenger:
                first, last = (Buffer(name)[move + size * count] for name in ("start", "end"))
                self.by_move[self.passenger.name], self.ride = first, last - first
            time, length = Buffer("time")[move], Buffer("length")[move]
            self.horizon, self._stream = time + length, Stream(Buffer("rows", np.int64)[move])
            self.last_bend = _Place(self, self.end, self.horizon, length).bend(length)
            self.last_bend = [where(isfinite(each), each, 0.0) for each in self.last_bend]
            sums = [(Variable(-_HUGE), Variable(0.0)) for _ in range(2)]
            with span(0, argument("samples", INT), interruptible=True):
                for (peak, mass), log_weights in zip(sums, self._sample(time), strict=True):
                    log_weights = [where(each < math.inf, each, -math.inf) for each in log_weights]
                    highest = functools.reduce(maximum, log_weights, peak.value)
                    added = total(exp(each - highest) for each in log_weights)
                    mass.value, peak.value = mass.value * exp(peak.value - highest) + added, highest
            constant = where(self._is_valid(time, length), -log(2 * argument("samples", INT)), math.nan)
            for name, (peak, mass) in zip(("coarse", "fine"), sums, strict=True):
                Buffer(name)[move] = peak.value + log(mass.value) + constant

    def _is_valid(self, time: Expression, length: Expression) -> Expression:
        """A path that strays where the formulas fail has no weight, but at the data they must hold."""
        place = _Place(self, self.start, time + length / 2, length)
        densities = [place.bind([each.log_density], [0.0] * len(each.scores))[0] for each in self.sizes]
        checks = [determinant(cholesky(place.covariance)) > 0, *map(isfinite, place.drift)]
        checks += [~(each < 0) for each in place.bind(self.part.inflows)]
        return all_of([*checks, *(rate >= 0 for rate in place.rates), *(each == each for each in densities)])

    def normals(self, size: int) -> list[Vector]:
        """For two half steps, and for the whole step that they make."""
        first, second = zip(*(self._stream.normal_pair() for _ in range(size)), strict=True)
        return [first, second, [(a + b) * math.sqrt(0.5) for a, b in zip(first, second, strict=True)]]

    def _sample(self, time: Expression) -> list[list[Expression]]:
        coarse, fine = ([_Path(self, sign) for sign in (1.0, -1.0)] for _ in range(2))
        size, steps = len(self.part.names), argument("steps", INT)
        if self.sizes:
            time = self._make_jumps(coarse, fine, time)
        length, squares = (self.horizon - time) / steps, [Variable(0.0), Variable(0.0)]
        with span(0, steps) as step:
            now, left, (first, second, whole) = (
                time + step * length,
                1.0 * (steps - step),
                self.normals(size),
            )
            for path in fine:
                path.step(now, length / 2, 2 * left, first)
            squares[1].value += dot(first, first)
            with when(left > 1):
                for path, other in zip(fine, coarse, strict=True):
                    path.step(now + length / 2, length / 2, 2 * left - 1, second)
                    other.step(now, length, left, whole)
                squares[0].value += dot(whole, whole)
                squares[1].value += dot(second, second)
        # Over all steps, the scales of the proposals and of the model multiply out to this.
        constant = size * (log(self.horizon - time) / 2 + _HALF_LOG_TWO_PI)
        return [
            [path.finish(self.horizon - last, last) + square.value / 2 - constant for path in paths]
            for paths, last, square in zip((coarse, fine), (length, length / 2), squares, strict=True)
        ]

    def _make_jumps(self, coarse: list[_Path], fine: list[_Path], time: Any) -> Expression:
        """Jumps come at uniform times and in random order. Gives the time of the last."""
        clock, steps = Variable(time), argument("steps", INT)
        counts = [Variable(element("counts", kind)) for kind in range(len(self.sizes))]
        with span(argument("jumps", INT), 0, -1) as left:
            time, ahead = clock.value, [each.value for each in counts]
            wait = (self.horizon - time) * (1 - exp(-self._stream.exponential() / left))
            length = wait / steps
            with span(0, steps) as step:
                now, (first, second, whole) = time + step * length, self.normals(len(self.part.names))
                for path, other in zip(fine, coarse, strict=True):
                    path.step_before_jumps(now, length / 2, ahead, first)
                    path.step_before_jumps(now + length / 2, length / 2, ahead, second)
                    other.step_before_jumps(now, length, ahead, whole)
            clock.value = time + wait
            place, below = self._stream.uniform() * left, cast(0.0)
            for kind, sizes in enumerate(self.sizes):
                with when((place >= below) & (place < below + ahead[kind])):
                    counts[kind].value -= 1
                    normals = [self._stream.normal() for _ in sizes.scores]
                    for path in (*coarse, *fine):
                        path.jump(kind, time + wait, [each.value for each in counts], normals)
                below += ahead[kind]
        return clock.value
