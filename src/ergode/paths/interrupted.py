"""The kernels whose steps are cut short: by jumps, by watched conditions, or by the pace of the state."""

from collections.abc import Callable

import numpy as np

from ergode.engine import graph
from ergode.engine.cells import Cells
from ergode.engine.expression import INT, Expression, cast, where
from ergode.engine.functions import any_of, clip, maximum, minimum, multiply_add, sqrt, to_bits, total
from ergode.engine.lanes import Variable, argument, masked, span, when
from ergode.engine.streams import Stream
from ergode.paths.allowance import Allowance, Tally
from ergode.paths.crossings import Crossing, boundaries
from ergode.paths.driver import Driver
from ergode.paths.jumps import Growth, Jumps, Log, invalid, running_totals
from ergode.paths.pace import fastest, pace_of
from ergode.paths.path import CHANCE, DETAIL, Path, State
from ergode.paths.schemes import INSET, Step
from ergode.paths.stepping import Scheme, Segment, Stepper
from ergode.paths.wiener import Wiener

_MOST_STALLS = 3
_STEEPEST_HAZARD = 1e20
# Large and odd, to spread a step and a part of it over the numbers of streams.
_STEP_SPACING, _PART_SPACING = 0x2545F4914F6CDD1D, 0x5851F42D4C957F2D


class InterruptedStepping(Driver):
    """Cuts a step short at each jump and crossing within it, and then goes on with the rest.

    A jump comes when the integral of the total rate uses up an exponential budget.
    """

    rounds, takes_marks = 3, True

    def __init__(self, path: Path, scheme: Scheme) -> None:
        super().__init__(path)
        self._stepper, self._segment = Stepper(path, scheme), Segment(uniform=False)
        self._jumps = Jumps(path, range(len(self.equations.jumps)))
        self._boundaries, self._tally = boundaries(self.form)[0], Tally(path)
        self._budget, self._log, self._growth = Variable(0.0), Log(path), Growth(path)
        # The increments up to the step's end, `_goal`.
        self._pending, self._goal = self._stepper.wiener.vector(), Variable(0.0)
        self._steps_drawn, self._stalls, self._luck = Variable(0), Variable(0), Variable(0.0)

    def begin(self) -> None:
        self._stepper.normals.begin()
        self._log.begin()
        self._tally.begin()
        if self._boundaries:
            self._luck.value = self.path.streams[DETAIL].uniform()
        if self.equations.jumps:
            self._budget.value = self.path.streams[CHANCE].exponential()
            self._growth.begin()

    def enter(self, segment: Expression) -> None:
        self._segment.enter(segment)
        self._steps_drawn.value, self.path.running.value = 0, self._segment.left > 0

    def advance(self) -> None:
        """Each lane takes two pieces, so one with many pieces to a step keeps no other waiting."""
        path = self.path
        with when(self._steps_drawn.value == 0):
            self._stepper.draw()
            self._steps_drawn.value = where(self._stepper.coarse, 1, 2)
            self._open(self._stepper.first)
        with span(0, 2), when(path.running.value & (self._steps_drawn.value > 0)):
            self._take_piece()
            with masked(path.time.value >= self._goal.value):
                path.running.value &= self._segment.left > 0
                self._steps_drawn.value -= 1
                with masked(self._steps_drawn.value > 0):
                    self._open(self._stepper.second)

    def between_rounds(self) -> None:
        self._tally.report()

    def _open(self, normals: Cells) -> None:
        self.path.steered(normals, self._segment.length.value)
        self._pending.assign(lambda index: normals[index] * self._segment.root.value)
        self._goal.value = self._segment.count_step()
        if self._boundaries:
            self._stalls.value = 0

    def _shorten_beforehand(self, piece: "_Piece") -> None:
        """Steps are equal, unless a subclass knows better."""

    def _take_piece(self) -> None:
        path, piece = (
            self.path,
            _Piece(self._stepper.wiener, self._stepper.attempt, self.path, self._pending, self._goal.value),
        )
        self._shorten_beforehand(piece)
        piece.take()
        jumping = Variable(self._cut_at_jump(piece) if self.equations.jumps else False)
        crossed, began = Variable(False), path.time.value
        if self._boundaries:
            self._check_rebounds(piece)
            with masked(self._stalls.value < _MOST_STALLS):
                crossed.value = self._cut_at_crossing(piece)
            # An event that leaves a noisy path on its boundary would fire for ever with no time passing.
            self._stalls.value += cast(
                crossed.value & (piece.time.value - began <= INSET * self._segment.length.value), INT
            )
        self._stepper.accept(piece.state(), piece.time.value)
        self._pending.assign(lambda index: self._pending[index] - piece.noise[index])
        if self.equations.jumps:
            with when(jumping.value & ~crossed.value, rare=True):
                self._jump()
        if self._boundaries:
            with when(crossed.value, rare=True):
                self._forget()
                self._tally.interrupted.value += bool(self.equations.conditions)
        self._settle()

    def _settle(self) -> None:
        self.triggers.settle()

    def _check_rebounds(self, piece: "_Piece") -> None:
        """A path that an event sends back from its boundary must not return unseen within the same step."""
        path, noisy = self.path, self.equations.noise.factors.keys()
        for watch, condition in enumerate(self.form.watched[: len(self.equations.conditions)]):
            names = graph.symbols_in(condition)
            if names.isdisjoint(noisy) and not names.isdisjoint(self.equations.drift):
                with when(~self.triggers.armed[watch].value):
                    step = Step(path, (piece.time.value - path.time.value) * 1e-6, [])
                    soon = step.evaluate([condition], step.drifted(step.state, step.drift()))[0]
                    later = step.evaluate([condition], piece.state())[0]
                    path.fail(~soon & later & step.evaluate([condition])[0], "rebound", watch)

    def _forget(self) -> None:
        """After a crossing, what was seen of the rest of the step is biased, and is not needed."""
        fresh = self._stepper.wiener.normals(self.path.streams[DETAIL])[0]
        spread = sqrt(maximum(self._goal.value - self.path.time.value, 0.0))
        self._pending.assign(lambda index: fresh[index] * spread)

    def _cut_at_jump(self, piece: "_Piece") -> Expression:
        path, start = self.path, self.path.point()
        length = piece.time.value - start["t"]
        rates = graph.substitute(self._jumps.rates, start | {"t": multiply_add(length, INSET, start["t"])})
        before = total(rates)
        end = start | path.confined(piece.state()) | {"t": multiply_add(length, 1 - INSET, start["t"])}
        after = total(graph.substitute(self._jumps.rates, end))
        if after is not before:
            # A rate may be infinite for an instant, as a Weibull hazard is at age 0.
            before = where((before == np.inf) & (after < np.inf), 2 * after, before)
            # The end is only a trial, and may lie where the path will never be.
            after = where(after >= 0, minimum(after, 1e300), 0.0)
        path.fail(invalid(rates, before), "rate", length * INSET)
        budget, hazard = self._budget.value, (before + after) * 0.5 * length
        jumping = hazard > budget
        piece.spending = (budget, before * length, (after - before) * length)
        self._budget.value = budget - hazard
        with when(jumping, rare=True):
            # A rate that is still 0 but huge at the end would otherwise let no time pass, for ever.
            linear, slope = piece.spending[1], minimum(piece.spending[2], _STEEPEST_HAZARD)
            share = 2 * budget / (linear + sqrt(maximum(linear * linear + 2 * slope * budget, 0.0)))
            piece.shorten(minimum(share, 1.0), path.streams[CHANCE])
            piece.take()
        piece.full_length = length
        return jumping

    def _cut_at_crossing(self, piece: "_Piece") -> Expression:
        path, start, crossed = self.path, self.path.point(), Variable(False)
        end = start | path.visible(piece.state()) | {"t": piece.time.value}
        crossing = Crossing(path, self._boundaries, self._luck, start, end)
        crossing.find(self.triggers.armed)
        with when(crossing.fraction.value <= 1, rare=True):
            shorter = _Piece(self._stepper.wiener, self._stepper.attempt, path, piece.noise, end["t"])
            shorter.shorten(crossing.fraction.value, path.streams[DETAIL])
            shorter.take()
            landed = crossing.land({**shorter.end, "t": shorter.time})
            # A level that leaps, as x % 1 does, can lead to a boundary that this step never met.
            middle, reach = (start["t"] + end["t"]) / 2, (end["t"] - start["t"]) * 0.6
            crossed.value = landed & (abs(shorter.time.value - middle) <= reach)
            with masked(crossed.value):  # Otherwise the end of the piece is judged, as for any condition.
                for name, variable in shorter.end.items():
                    piece.end[name].value = variable.value
                piece.time.value = clip(shorter.time.value, start["t"], end["t"])
                if self.equations.jumps:
                    budget, linear, slope = piece.spending
                    share = where(
                        piece.full_length > 0, (piece.time.value - start["t"]) / piece.full_length, 0.0
                    )
                    self._budget.value = maximum(budget - share * (linear + 0.5 * slope * share), 0.0)
        return crossed.value

    def _jump(self) -> None:
        path = self.path
        rates = path.bind(self._jumps.rates)
        totals = running_totals(rates)
        path.fail(invalid(rates, totals[-1]), "rate")
        uniform, self._budget.value = path.streams[CHANCE].uniform_and_exponential()
        self._jumps.fire(totals, uniform * totals[-1])
        self._log.note(self._jumps.number(totals, uniform * totals[-1]))
        self._growth.count(1.0, totals[-1])
        self._tally.interrupted.value += 1


class PacedStepping(InterruptedStepping):
    """Also cuts a step wherever the state calls for shorter ones, to 1/"density" of the local time scale.

    The parts take their increments from the Brownian bridge, so runs stay coupled at the ends of whole steps.
    """

    def __init__(self, path: Path, scheme: Scheme, implicit: bool = False) -> None:
        super().__init__(path, scheme)
        density = maximum(argument("density"), 1.0)
        self._pace = pace_of(self.form)
        self._speeds = self._pace.speed(density, implicit), self._pace.speed_at_targets(density)
        self._allowance = Allowance(path, density, least=1e-13)
        self._part = Variable(0)

    def begin(self) -> None:
        super().begin()
        self._allowance.begin()

    def _open(self, normals: Cells) -> None:
        super()._open(normals)
        self._allowance.ease()
        self._part.value = to_bits(self._goal.value) * _STEP_SPACING

    def _stream_of_the_part(self) -> Stream:
        """One more cut then leaves the later ones as they were, so the rows of a sweep stay close."""
        self._part.value += _PART_SPACING
        return Stream(self.path.number.value + argument("first_path", INT) + self._part.value, DETAIL)

    def _speed(self, length: Expression) -> Expression:
        """The shapes of targets take long to work out, and matter only to a step that can reach one."""
        plain, *reaches = self.path.bind([self._speeds[0], *(reach for reach, _ in self._pace.targets)])
        speed = Variable(plain)
        if reaches:
            with when(any_of(~(reach * length <= 1) for reach in reaches)):
                speed.value = fastest([plain, *self.path.bind(self._speeds[1:])])
        return speed.value

    def _shorten_beforehand(self, piece: "_Piece") -> None:
        length = piece.time.value - self.path.time.value
        speed = self._speed(length)
        with when(speed * length > 1):
            allowed = self._allowance.allowed(1 / speed, self._segment.length.value, 1 / 16)[0]
            with masked(allowed < length):
                piece.shorten(allowed / length, self._stream_of_the_part())
                self._tally.shortened.value += 1

    def _settle(self) -> None:
        self._allowance.settle(self.triggers)


class _Piece:
    """A trial step from the path's present time to `time`: the increments `noise` lead to the state `end`."""

    # The budget at its start, and the hazard up to a share s of `full_length`: s*linear + s*s*slope/2.
    spending: tuple[Expression, Expression, Expression]
    full_length: Expression

    def __init__(
        self, wiener: Wiener, attempt: Callable[..., State], path: Path, noise: Cells, time: Expression
    ) -> None:
        self._wiener, self._attempt, self._path = wiener, attempt, path
        self.time, self.noise = Variable(time), wiener.vector()
        self.noise.assign(lambda index: noise[index])
        self.end = {name: Variable(0.0) for name in path.equations.flowing}

    def state(self) -> State:
        return {name: variable.value for name, variable in self.end.items()}

    def take(self) -> None:
        state = self._attempt(self.time.value - self._path.time.value, self._wiener.correlated(self.noise))
        for name, value in state.items():
            self.end[name].value = value

    def shorten(self, fraction: Expression, stream: Stream) -> None:
        """Keep the first part, with its share of the increments drawn from the Brownian bridge."""
        start = self._path.time.value
        length = self.time.value - start
        normals = self._wiener.normals(stream)[0]
        spread = sqrt(fraction * (1 - fraction) * length)
        self.noise.assign(lambda index: multiply_add(spread, normals[index], fraction * self.noise[index]))
        self.time.value = minimum(multiply_add(fraction, length, start), self.time.value)
