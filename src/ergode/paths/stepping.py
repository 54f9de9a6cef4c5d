"""The kernel for processes that move in steps: any mix of drift, noise, jumps and watched conditions."""

import math
from collections.abc import Callable

from ergode.engine import graph
from ergode.engine.calculus import derivative
from ergode.engine.cells import Cells
from ergode.engine.expression import INT, Expression, cast, element, where
from ergode.engine.functions import any_of, clip, isfinite, maximum, minimum, multiply_add, sqrt, total
from ergode.engine.lanes import Variable, any_lane, argument, masked, repeat, span, when
from ergode.formulas.equations import Equations
from ergode.formulas.parts import NonNegative
from ergode.paths.crossings import Crossing, boundaries
from ergode.paths.driver import Driver
from ergode.paths.jumps import Growth, Jumps, Log, invalid, running_totals
from ergode.paths.path import CHANCE, DETAIL, WIENER, Path, State
from ergode.paths.reflection import pushed_off_walls
from ergode.paths.schemes import INSET, Step
from ergode.paths.wiener import Wiener

Scheme = Callable[[Step], State]

_LARGEST_SPRINTING_MODEL = 60
_SPRINT_PAIRS = 6
_MOST_STALLS = 3


def regime_speeds(equations: Equations) -> list[Expression]:
    """The rates of relaxation and oscillation that depend on what only jumps and events change."""
    switches = {name for name, _ in equations.updates} - {*equations.flowing}
    uses = {name: graph.symbols_in(drift) for name, drift in equations.drift.items()}
    speeds = []
    for name, drift in equations.drift.items():
        for other in sorted(uses[name] & uses.keys()) if uses[name] & switches else ():
            if other == name:
                speeds.append(-derivative(drift, name))
            elif name in uses[other]:
                speeds.append(sqrt(abs(derivative(drift, other) * derivative(equations.drift[other], name))))
    return [speed for speed in speeds if graph.symbols_in(speed) & switches]


class Stepping(Driver):
    """Takes the number of equal steps that the buffer "steps" gives for each segment.

    Normals come in pairs, for two steps. With the argument "coarse", one step uses both, so a run with half
    the steps follows the same Wiener paths. A "wiener_sign" of -1 mirrors them.
    """

    def __init__(self, path: Path, scheme: Scheme) -> None:
        super().__init__(path)
        self._scheme, self._wiener = scheme, Wiener(path.equations.noise)
        self._origin, self._end, self._length, self._root, self._taken, self._steps = (
            Variable(0.0) for _ in range(6)
        )
        # With one noise there is little else to do while waiting for normals, so they are drawn early.
        self._ahead = [self._wiener.vector() for _ in range(2 * (len(self.equations.noise) == 1))]
        small = sum(1 for _ in graph.walk(self.equations.dynamics)) <= _LARGEST_SPRINTING_MODEL
        # A user's loop might never end on a NaN, and a resumed run may be impossible to repeat.
        self._sprints = small and self.equations.tier == "lanes" and not self.form.resumes

    def enter(self, segment: Expression) -> None:
        origin, end, steps = (
            element("edges", segment),
            element("edges", segment + 1),
            element("steps", segment),
        )
        self._origin.value, self._end.value, self._steps.value, self._taken.value = origin, end, steps, 0.0
        self._length.value = length = (end - origin) / steps
        self._root.value = sqrt(length) * argument("wiener_sign")
        self.path.running.value = steps > 0

    def begin(self) -> None:
        if self._ahead:
            self._ahead[0][0], self._ahead[1][0] = self.path.streams[WIENER].normal_pair()

    def _normals(self) -> tuple[Cells, Cells]:
        first, second = self._wiener.normal_pairs(self.path.streams[WIENER])
        for fresh, early in zip((first, second), self._ahead, strict=False):
            fresh[0], early[0] = early[0], fresh[0]
        return first, second

    def advance(self) -> None:
        coarse = argument("coarse", INT) != 0
        if self._sprints:
            self._sprint(~coarse & (argument("sprints", INT) != 0))
        first, second = self._normals()
        with when(coarse):
            first.assign(lambda index: (first[index] + second[index]) * math.sqrt(0.5))
        with span(0, where(coarse, 1, 2)), when(self.path.running.value):
            self._step(first)
            first.assign(lambda index: second[index])

    def _sprint(self, allowed: Expression) -> None:
        """While every lane is far from its stop, take the same steps with one check after several.

        A fault is then found late, so the caller runs again without sprints to see where it began.
        """
        path = self.path
        with repeat(lambda: allowed & ~any_lane(self._steps.value - self._taken.value <= 2 * _SPRINT_PAIRS)):
            with span(0, _SPRINT_PAIRS):
                for normals in self._normals():
                    self._taken.value += 1
                    step = Step(path, self._length.value, self._wiener.correlated(normals, self._root.value))
                    self._accept(self._scheme(step), self._time_reached())
            after = Step(path, self._length.value, [])
            self._check(after, after.state)

    def _time_reached(self) -> Expression:
        return multiply_add(self._taken.value, self._length.value, self._origin.value)

    def _step(self, normals: Cells) -> None:
        self._taken.value += 1
        self.path.running.value = more = self._taken.value < self._steps.value
        self._cover(normals, where(more, self._time_reached(), self._end.value))

    def _cover(self, normals: Cells, end: Expression) -> None:
        """Take the path to the time `end`."""
        self._accept(
            self._attempt(self._length.value, self._wiener.correlated(normals, self._root.value)), end
        )

    def _attempt(self, length: Expression, increments: list[Expression]) -> State:
        step = Step(self.path, length, increments)
        state = self._scheme(step)
        self._check(step, state)
        return state

    def _check(self, step: Step, reached: State) -> None:
        self._check_clipped(step)
        self.path.fail(~isfinite(total(reached.values())), "step", step.length)

    def _check_clipped(self, step: Step) -> None:
        """Counting a variable as 0 is right only if its drift and noise really keep it from falling."""
        declared = [name for name in self.form.clipped if self.equations.walls[name].kind is NonNegative]
        if not declared:
            return
        with when(any_of(step.state[name] < 0 for name in declared)):
            drift, factors = step.drift(), step.factors()
            for name in declared:
                falls = any_of(
                    [
                        drift.get(name, cast(0.0)) < 0,
                        *(abs(each) > 0 for each in factors.get(name, {}).values()),
                    ]
                )
                self.path.fail((step.state[name] < 0) & falls, "falls", 0.0, {name: step.state[name]})

    def _held_back(self, name: str, value: Expression) -> Expression:
        """A value beyond a reflecting wall may drift back in, but no further out."""
        walls, before = self.equations.walls[name].bound(self.path.constant), self.path.read([name])[name]
        if not walls.confines:
            return value
        return where(
            before < walls.low,
            maximum(value, before),
            where(before > walls.high, minimum(value, before), value),
        )

    def _accept(self, state: State, time: Expression) -> None:
        state = pushed_off_walls(self.path, state, time - self.path.time.value)
        latent = {name: self._held_back(name, state[name]) for name in self.form.clipped}
        self.path.write(self.path.confined(state) | latent)
        self.path.time.value = time


class InterruptedStepping(Stepping):
    """Cuts a step short at each jump and crossing within it, and then goes on with the rest.

    A jump comes when the integral of the total rate uses up an exponential budget.
    """

    rounds = 2

    def __init__(self, path: Path, scheme: Scheme) -> None:
        super().__init__(path, scheme)
        self._sprints = False
        self._jumps = Jumps(path, range(len(self.equations.jumps)))
        self._boundaries = boundaries(self.form)[0]
        self._budget, self._log, self._growth = Variable(0.0), Log(path), Growth(path)

    def begin(self) -> None:
        super().begin()
        self._log.begin()
        if self.equations.jumps:
            self._budget.value = self.path.streams[CHANCE].exponential()
            self._growth.begin()

    def _cover(self, normals: Cells, end: Expression) -> None:
        path, pending, going = self.path, self._wiener.vector(), Variable(True)
        pending.assign(lambda index: normals[index] * self._root.value)
        stalls = Variable(0)
        with repeat(lambda: going.value):
            piece = _Piece(self, pending, end)
            jumping = Variable(self._cut_at_jump(piece) if self.equations.jumps else False)
            crossed, began = Variable(False), path.time.value
            if self._boundaries:
                self._check_rebounds(piece)
                with masked(stalls.value < _MOST_STALLS):
                    crossed.value = self._cut_at_crossing(piece)
                # An event that leaves a noisy path on its boundary would fire for ever with no time passing.
                stalls.value += cast(piece.time.value - began <= INSET * self._length.value, INT)
            self._accept(piece.state(), piece.time.value)
            going.value = jumping.value | crossed.value
            if self.equations.jumps:
                with when(jumping.value & ~crossed.value):
                    pending.assign(lambda index: pending[index] - piece.noise[index])
                    self._jump()
            with when(crossed.value):
                self._forget(pending, end)
            fired = self.triggers.settle()
            self._check_stability(going.value | fired.value)
            going.value &= ~path.stopped.value & (path.time.value < end)

    def _check_stability(self, changed: Expression) -> None:
        """A jump or an event that no trial met may have switched to a regime too fast for the step."""
        speeds = [] if self.form.resumes else regime_speeds(self.equations)
        if speeds:
            with when(changed):
                limit = argument("stability_limit") / self._length.value
                self.path.fail(any_of(speed > limit for speed in self.path.bind(speeds)), "regime")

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

    def _forget(self, pending: Cells, end: Expression) -> None:
        """After a crossing, what was seen of the rest of the step is biased, and is not needed."""
        fresh = self._wiener.normal_pairs(self.path.streams[DETAIL])[0]
        pending.assign(lambda index: fresh[index] * sqrt(maximum(end - self.path.time.value, 0.0)))

    def _cut_at_jump(self, piece: "_Piece") -> Expression:
        path, start = self.path, self.path.point()
        length = piece.time.value - start["t"]
        rates = graph.substitute(self._jumps.rates, start | {"t": multiply_add(length, INSET, start["t"])})
        before = total(rates)
        path.fail(invalid(rates, before), "rate", length * INSET)
        end = start | path.confined(piece.state()) | {"t": multiply_add(length, 1 - INSET, start["t"])}
        after = total(graph.substitute(self._jumps.rates, end))
        # The end is only a trial, and may lie where the path will never be.
        after = before if after is before else where(after >= 0, minimum(after, 1e300), 0.0)
        budget, hazard = self._budget.value, (before + after) * 0.5 * length
        jumping = hazard > budget
        piece.spending = (budget, before * length, (after - before) * length)
        self._budget.value = budget - hazard
        with when(jumping):
            linear, slope = piece.spending[1:]
            piece.shorten(
                minimum(
                    2 * budget / (linear + sqrt(maximum(linear * linear + 2 * slope * budget, 0.0))), 1.0
                ),
                CHANCE,
            )
        piece.full_length = length
        return jumping

    def _cut_at_crossing(self, piece: "_Piece") -> Expression:
        path, start, crossed = self.path, self.path.point(), Variable(False)
        end = start | path.visible(piece.state()) | {"t": piece.time.value}
        crossing = Crossing(path, self._boundaries, self.triggers.armed, start, end)
        with when(crossing.fraction.value <= 1):
            shorter = _Piece(self, piece.noise, end["t"], attempt=False)
            shorter.shorten(crossing.fraction.value, DETAIL)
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


class _Piece:
    """A trial step from the path's present time to `time`: the increments `noise` lead to the state `end`."""

    # The budget at its start, and the hazard up to a share s of `full_length`: s*linear + s*s*slope/2.
    spending: tuple[Expression, Expression, Expression]
    full_length: Expression

    def __init__(
        self, stepping: InterruptedStepping, noise: Cells, time: Expression, attempt: bool = True
    ) -> None:
        self._stepping, self._path = stepping, stepping.path
        self.time, self.noise = Variable(time), stepping._wiener.vector()
        self.noise.assign(lambda index: noise[index])
        self.end = {name: Variable(0.0) for name in stepping.equations.flowing}
        if attempt:
            self._take(time - self._path.time.value)

    def state(self) -> State:
        return {name: variable.value for name, variable in self.end.items()}

    def _take(self, length: Expression) -> None:
        state = self._stepping._attempt(length, self._stepping._wiener.correlated(self.noise))
        for name, value in state.items():
            self.end[name].value = value

    def shorten(self, fraction: Expression, purpose: int) -> None:
        """Keep the first part, with its share of the increments drawn from the Brownian bridge."""
        start = self._path.time.value
        length = self.time.value - start
        normals = self._stepping._wiener.normal_pairs(self._path.streams[purpose])[0]
        spread = sqrt(fraction * (1 - fraction) * length)
        self.noise.assign(lambda index: multiply_add(spread, normals[index], fraction * self.noise[index]))
        self.time.value = minimum(multiply_add(fraction, length, start), self.time.value)
        self._take(fraction * length)
