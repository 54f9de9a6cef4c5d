"""The kernel for tau-leaping: many jumps at once where counts are large, and one by one where they are not.

A leap draws two Poisson counts for each jump, the second from the rates at the random midpoint, which gives
weak order 2 (the weak trapezoidal method of Anderson, Koyama and Mattingly). Their means are corrected so
that the deterministic part follows the classical Runge-Kutta step, or its error would outgrow the noise.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from ergode.distributions.variates import poisson
from ergode.engine import graph
from ergode.engine.cells import Cells
from ergode.engine.expression import INT, Expression, cast, element, where
from ergode.engine.functions import all_of, any_of, ceil, clip, maximum, minimum, sqrt, total
from ergode.engine.lanes import Variable, argument, masked, repeat, span, when
from ergode.paths import gillespie, leap_ranges
from ergode.paths.driver import Driver
from ergode.paths.form import FIRST_INEXACT_COUNT, Form
from ergode.paths.jumps import Jumps, invalid, running_totals
from ergode.paths.leap_limits import LeapLimits
from ergode.paths.path import CHANCE, Path

MOST_JUMPS = 500

_FEWEST_PATHS_ASSUMED = 10_000
# A leap costs about as much as this many exact jumps.
_JUMPS_WORTH_A_LEAP = 50.0
_EXACT_JUMPS_BETWEEN_LOOKS = 64
# Critical jumps are proposed at this multiple of their rate, which leaves room for it to grow during a leap.
_HEADROOM = 2.0
# Where bounds limit a leap, it first tries this multiple of the last length that suited them.
_GROWTH = 1.5
# The bounds cover so many standard deviations of a leap's noise to each side. In the error of a rate's mean,
# the noise counts as a move of the second number of them.
_DEVIATIONS_COVERED, _DEVIATIONS_MOVED = 4.0, 2.0

ByJump = Mapping[int, Expression]


def obstacle(form: Form) -> str | None:
    """Why a model cannot be leapt, or None if it can."""
    if form.logs:
        return "a leap passes over the events that keep='events' asks for"
    if len(form.equations.jumps) > MOST_JUMPS:
        return f"it has more than {MOST_JUMPS} jumps"
    return gillespie.obstacle(form)


def arguments(paths: int, dt: float | None) -> dict[str, float]:
    """The bias allowed, in standard deviations, and the longest leap. With dt, neither depends on paths."""
    counted = max(paths if dt is None else 0, _FEWEST_PATHS_ASSUMED)
    return {"tolerance": counted**-0.5, "longest leap": dt or math.inf}


def _duration() -> Expression:
    return element("edges", argument("stops", INT)) - element("edges", 0)


class TauLeap(Driver):
    """Each round is one leap, which may end in a critical jump, or else a burst of exact jumps."""

    rounds = 2

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self._exact = gillespie.direct_method(path)
        self._exact.triggers = self.triggers
        self._jumps = Jumps(path, range(len(self.equations.jumps)))
        self._limits = LeapLimits(self.form)
        self._segment, self._certain_at = Variable(0), Variable(0.0)
        self._reach = Variable(math.inf)

    def begin(self) -> None:
        self._exact.begin()
        self._reach.value = math.inf
        self._certain_at.value = self.path.time.value

    def refresh(self) -> None:
        if self.equations.events:
            self._certain_at.value = self.path.time.value

    def enter(self, segment: Expression) -> None:
        self._segment.value = segment
        self.path.running.value = self.path.time.value < self._end

    @property
    def _end(self) -> Expression:
        return element("edges", self._segment.value + 1)

    def advance(self) -> None:
        path, leapt = self.path, Variable(False)
        if self._limits.changes:
            leap = _Leap(path, self._limits, self._jumps, self._end, self._certain_at.value, self._reach)
            with when(leap.is_worthwhile):
                leapt.value = leap.take()
                self.triggers.settle()
                path.running.value = ~path.stopped.value & (path.time.value < self._end)
        with when(~leapt.value & path.running.value):
            self._burst()

    def _burst(self) -> None:
        """Waits have no memory, so the exact method can take over at any time, and leave at any jump."""
        path, exact = self.path, self._exact
        exact.refresh()
        exact.enter(self._segment.value)
        done = Variable(0, uniform=True)
        with repeat(lambda: path.running.value & (done.value < _EXACT_JUMPS_BETWEEN_LOOKS), False):
            with span(0, exact.rounds), masked(path.running.value):
                exact.advance()
            exact.between_rounds()
            done.value += exact.rounds
        with masked(~path.running.value & ~path.stopped.value):
            path.time.value = self._end


class _Leap:
    """One leap from the present state. Its length must be settled before any count is drawn."""

    def __init__(
        self,
        path: Path,
        limits: LeapLimits,
        jumps: Jumps,
        end: Expression,
        certain_at: Expression,
        reach: Variable,
    ) -> None:
        self._path, self._limits, self._jumps, self._end = path, limits, jumps, end
        self._start, self._now = path.point(), path.time.value
        self._rates = self._bound(jumps.rates)
        self._leaps = dict(zip(limits.leaps, self._bound(list(limits.leaps.values())), strict=True))
        self._first = self._leapt(self._rates)
        flow = total(self._first.values())
        self._share = self._allowed_share(flow)
        # Noise that reaches a variable through another needs several leaps to build up rightly.
        longest = minimum(self._share / self._bound([limits.pace])[0], 0.5 * self._share * (end - certain_at))
        rest = end - self._now
        self._length = Variable(rest / maximum(ceil(rest / minimum(longest, argument("longest leap"))), 1.0))
        self._ceiling = Variable(_HEADROOM * total(self._critical(self._rates)))
        self._fit_to_bounds(flow, reach)
        crowd = flow * self._length.value / (1 + self._ceiling.value * self._length.value)
        self.is_worthwhile = (crowd > _JUMPS_WORTH_A_LEAP) & ~invalid(self._rates, total(self._rates))

    def _bound(self, expressions: Sequence[Expression], **changed: Any) -> list[Expression]:
        return graph.substitute(expressions, self._start | changed)

    def _leapt(self, rates: Sequence[Expression]) -> ByJump:
        return {number: where(leaps, rates[number], 0.0) for number, leaps in self._leaps.items()}

    def _critical(self, rates: Sequence[Expression]) -> list[Expression]:
        return [where(self._leaps.get(number, False), 0.0, rate) for number, rate in enumerate(rates)]

    def _allowed_share(self, flow: Expression) -> Expression:
        """The share s by which a gauge may move.

        Variances err by about s^2/6. Of n jumps in a run, n s^4/120 are wrong, against a noise of sqrt(n).
        """
        tolerance = argument("tolerance")
        return clip(sqrt(sqrt(10 * tolerance / sqrt(flow * _duration()))), 1e-3, 1.5 * sqrt(tolerance))

    def _time_after(self, length: Expression) -> Expression:
        """Just short of the segment's end at most, since a formula may switch there."""
        return maximum(minimum(self._now + length, self._end * (1 - 2.0**-52)), self._now)

    def _is_steady(self, first: Sequence[Expression], second: Sequence[Expression]) -> Expression:
        """Whether each rate changes only by a small share, or by too little to matter."""
        slight = 0.1 * argument("tolerance") / self._length.value
        return all_of(
            abs(a - b) <= self._share * (a + b) + slight for a, b in zip(first, second, strict=True)
        )

    def _is_accurate(self, errors: Sequence[Expression], rates: Sequence[Expression]) -> Expression:
        """Whether such errors in the rates, kept up for the whole run, stay within each count's noise.

        Steadiness is not enough: a small share of a large rate can be many standard deviations.
        """
        tolerance, run = argument("tolerance"), _duration()
        return all_of(
            ~leaps | (errors[number] * run <= tolerance * sqrt(1 + abs(rates[number]) * run))
            for number, leaps in self._leaps.items()
            if not errors[number].equals(0)
        )

    def _fit_to_bounds(self, flow: Expression, reach: Variable) -> None:
        """Shorten the leap until no rate can swing or bend in it, and no condition can turn."""
        ranges = leap_ranges.Ranges(self._path.form, self._jumps.rates, self._limits.movers)
        if not ranges.axes:
            return
        self._length.value = tried = minimum(self._length.value, reach.value)
        loose = Variable(True)
        with repeat(lambda: loose.value & (flow * self._length.value > _JUMPS_WORTH_A_LEAP), False):
            box = self._box(ranges.axes)
            least, most, low, high, errors = (
                self._bound(each, **box) for each in (*ranges.in_time, *ranges.in_all, ranges.errors)
            )
            highest = total(self._critical(high))
            self._ceiling.value = _HEADROOM * highest
            loose.value = self._bound([ranges.turns], **box)[0] | ~(
                self._is_steady([*self._leapt(least).values()], [*self._leapt(most).values()])
                & self._is_accurate(errors, least)
                & (highest <= 2 * total(self._critical(low)) + 1 / self._length.value)
            )
            self._length.value *= where(loose.value, 0.5, 1.0)
        length = self._length.value
        reach.value = maximum(_GROWTH * length, where(length < tried, 0.0, reach.value))

    def _box(self, axes: Sequence[str]) -> dict[str, Expression]:
        """The extent of each axis. A variable may turn round, so it moves at the first rates and the last."""
        length = self._length.value
        box = dict(zip(leap_ranges.extent("t"), (self._now, self._time_after(length), length), strict=True))
        last = self._leapt(self._stage(self._first, length))
        for name in (axis for axis in axes if axis != "t"):
            amounts = self._amounts(name).items()
            early, late = (total(each[n] * amount for n, amount in amounts) for each in (self._first, last))
            down, up = (extreme(extreme(early, late), 0.0) * length for extreme in (minimum, maximum))
            noise = sqrt(total(self._first[n] * amount**2 for n, amount in amounts) * length)
            least, most, move = leap_ranges.extent(name)
            box[least] = self._start[name] + (down - _DEVIATIONS_COVERED * noise)
            box[most] = self._start[name] + (up + _DEVIATIONS_COVERED * noise)
            box[move] = up - down + _DEVIATIONS_MOVED * noise
        return box

    def _moved(self, counts: ByJump) -> dict[str, Expression]:
        """The state after these numbers of jumps."""
        return {
            name: self._start[name] + total(counts[n] * amount for n, amount in self._amounts(name).items())
            for name in self._limits.movers
        }

    def _amounts(self, name: str) -> ByJump:
        amounts = self._limits.movers[name]
        return {number: self._path.constant(amount) for number, amount in amounts.items()}

    def _rates_after(self, counts: ByJump, length: Expression) -> list[Expression]:
        changed = {**self._moved(counts), "t": self._time_after(length)}
        return graph.substitute(self._jumps.rates, self._start | changed)

    def _stage(self, rates: ByJump, length: Expression) -> list[Expression]:
        return self._rates_after({number: rate * length for number, rate in rates.items()}, length)

    def _expected_rest(self) -> ByJump:
        """Shorten the leap until rates are steady along its mean. Return the late counts' means, less a term.

        That term is the length times the rates at the random midpoint, which is not drawn yet.
        """
        rests, loose = {number: Variable(0.0) for number in self._first}, Variable(True)
        with repeat(lambda: loose.value, False):
            length = self._length.value
            second = self._leapt(self._stage(self._first, length / 2))
            third = self._leapt(self._stage(second, length / 2))
            last = self._stage(third, length)
            for number, fourth in self._leapt(last).items():
                rests[number].value = (
                    third[number] - self._first[number] - 2 * second[number] + fourth / 2
                ) * (length / 3)
            loose.value = ~self._is_steady(self._rates, last) & (self._now + length > self._now)
            self._length.value *= where(loose.value, 0.5, 1.0)
        return {number: rest.value for number, rest in rests.items()}

    def _counts(self, means: ByJump) -> ByJump:
        """In a loop, since a Poisson sampler is too long to repeat for every jump."""
        cells, stream = Cells(len(means), stored=len(means) > 1), self._path.streams[CHANCE]
        for position, mean in enumerate(means.values()):
            cells[position] = where((mean > 0) & (mean < math.inf), mean, 0.0)
        cells.assign(lambda position: poisson(stream, cells[position]))
        return {number: cells[position] for position, number in enumerate(means)}

    def take(self) -> Expression:
        """Leap, and say whether that worked. The rare leap that would leave the domain does not."""
        path = self._path
        uniform, exponential = path.streams[CHANCE].uniform_and_exponential()
        wait = exponential / abs(self._ceiling.value)
        self._length.value = minimum(self._length.value, wait)
        rests, length = self._expected_rest(), self._length.value
        early = self._counts({number: rate * (length / 2) for number, rate in self._first.items()})
        middle = self._leapt(self._rates_after(early, length / 2))
        late = self._counts({number: middle[number] * length + rests[number] for number in rests})
        state = path.snapped(self._moved({number: early[number] + late[number] for number in early}))
        walls = {
            name: each.bound(path.constant) for name, each in path.equations.walls.items() if name in state
        }
        worked = ~any_of(each.excludes(state[name]) for name, each in walls.items())
        worked &= total(middle.values()) < math.inf
        path.fail((self._now + length == self._now) & (length < wait), "explosion")
        with masked(worked):
            path.write(path.confined(state))
            path.time.value = where(
                length >= self._end - self._now, self._end, minimum(self._now + length, self._end)
            )
            huge = (abs(state[name]) >= FIRST_INEXACT_COUNT for name in state if name in path.form.discrete)
            path.fail(any_of(huge), "huge count")
            with when(length == wait):
                self._propose(uniform * self._ceiling.value)
        return cast(worked)

    def _propose(self, target: Expression) -> None:
        """Make the critical jump whose present rate holds the target, if any does."""
        rates = self._critical(self._path.bind(self._jumps.rates))
        totals = running_totals(rates)
        self._path.fail(invalid(rates, totals[-1]), "rate")
        self._jumps.fire(totals, target)
