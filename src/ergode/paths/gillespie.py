"""The kernel for pure jump processes: every jump at its exact time, by Gillespie's direct method."""

from collections.abc import Sequence

import numpy as np

from ergode.engine import graph, intervals
from ergode.engine.expression import FLOAT, INT, Expression, cast, element, symbol, where
from ergode.engine.functions import any_of, maximum, minimum, total
from ergode.engine.lanes import Variable, argument, masked, repeat, when
from ergode.engine.streams import EarlyWaits
from ergode.formulas.timing import switches_in
from ergode.paths.crossings import boundaries
from ergode.paths.driver import Driver
from ergode.paths.form import Form
from ergode.paths.jumps import Growth, Jumps, Log, invalid, running_totals
from ergode.paths.mass_action import constant_of, total_by_time_course
from ergode.paths.network import Network, RateTree
from ergode.paths.path import CHANCE, Path

# A window holds about this many proposals, and the run at least this many windows.
_PROPOSALS_PER_WINDOW = 4.0
_FEWEST_WINDOWS = 64
_WINDOWS_NEAR_A_DIP = 256


def obstacle(form: Form) -> str | None:
    """Why a model cannot be simulated jump by jump, or None if it can."""
    if form.equations.flowing:
        return f"{form.equations.flowing[0]!r} has a drift or a noise"
    edges, smooth = boundaries(form)
    if edges or not smooth:
        return "a condition mixes time with the state"
    try:
        _rate_bounds([jump.rate.expression for jump in form.equations.jumps], form.equations.variables)
    except intervals.UnboundedError:
        return "a rate depends on time in a way that cannot be bounded"
    return None


def _rate_bounds(rates: Sequence[Expression], variables: Sequence[str]) -> intervals.Bounds:
    """Bounds from `t` to "window end", or up to the next break if that comes first."""
    stairs = {each for each in switches_in(rates, variables) if each.kind is FLOAT}

    def held(each: Expression) -> Expression | None:
        # A stair such as floor(t) is constant between breaks, and so is whatever it picks from an array.
        if each not in stairs:
            return None
        intervals.bounds([each], "t", 0.0, 0.0)  # Its breaks are certain only if it can be bounded.
        return graph.substitute([each], {"t": symbol("now")})[0]

    everything = graph.rewrite([total_by_time_course(rates)], held)
    low, high = intervals.bounds(everything, "t", symbol("t"), symbol("window end"))[0]
    low, high = graph.substitute([low, high], {"now": symbol("t")})
    return low, high


class Gillespie(Driver):
    """For rates that change only at jumps and breaks. A path does not depend on the output times.

    The jumps in `network` are kept in a tree, which then counts as one more rate, after the others.
    """

    def __init__(self, path: Path, direct: Sequence[int], network: Network | None) -> None:
        super().__init__(path)
        self._jumps = Jumps(path, direct)
        self._tree = RateTree(path, network) if network else None
        self._totals = [Variable(0.0) for _ in direct]
        self._total, self._next, self._end = Variable(0.0), Variable(0.0), Variable(0.0)
        self._log, self._growth, self._chance = Log(path), Growth(path), EarlyWaits(path.streams[CHANCE])

    def begin(self) -> None:
        self._log.begin()
        self._growth.begin()
        self._chance.begin()

    def refresh(self) -> None:
        if self._tree:
            self._tree.rebuild()
        self._plan(self.path.streams[CHANCE].exponential())

    def enter(self, segment: Expression) -> None:
        self._end.value = element("edges", segment + 1)
        self.path.running.value = self._next.value <= self._end.value

    def at_rest(self) -> Expression:
        return self._next.value == np.inf

    def between_rounds(self) -> None:
        with masked(self.path.running.value):
            self._growth.count(float(self.rounds), self._total.value)

    def advance(self) -> None:
        path = self.path
        path.time.value = self._next.value
        uniform, exponential = self._chance.uniform_and_exponential()
        self._act(uniform)
        if self.form.conditions:
            fired = self.triggers.settle()
            if self._tree:
                with when(fired.value):
                    self._tree.rebuild()
        with masked(~path.stopped.value if self.form.until is not None else True):
            self._plan(exponential)
            path.running.value = self._next.value <= self._end.value

    def _act(self, uniform: Expression) -> None:
        self._fire(uniform * self._total.value, always=True)

    def _plan(self, exponential: Expression) -> None:
        self._measure()
        # A total of -0.0 must wait for plus infinity too.
        self._next.value = self.path.time.value + exponential / abs(self._total.value)

    def _measure(self) -> None:
        """Bring the running totals of the rates up to date."""
        path, constants = self.path, [constant_of(rate, self.form) for rate in self._jumps.rates]
        with when(any_of(each < 0 for each in path.bind(each for each in constants if each is not None))):
            path.fail(invalid(path.bind(self._jumps.rates), cast(0.0)), "rate")
        rates = path.bind(self._jumps.rates)
        totals = running_totals(rates)
        everything = total([*totals[-1:], *([self._tree.total()] if self._tree else [])])
        for variable, value in zip([*self._totals, self._total], [*totals, everything], strict=True):
            if self.equations.tier == "lanes":  # A lane that waits has kept its state, and so its rates.
                variable.overwrite(value)
            else:
                variable.value = value
        unproven = [rate for rate, constant in zip(rates, constants, strict=True) if constant is None]
        path.fail(invalid(unproven, everything), "rate")

    def _fire(self, target: Expression, always: bool) -> None:
        totals = [variable.value for variable in self._totals]
        if totals:
            self._jumps.fire(totals, target, always and not self._tree)
        if not self._tree:
            self._log.note(self._jumps.number(totals, target))
            return
        number, passed = Variable(self._jumps.number(totals, target)), total(totals[-1:])
        with when((target >= passed) & (target < self._total.value)):
            number.value = self._tree.fire(target - passed)
        with when(number.value >= 0):
            self._tree.update_after(cast(number.value, INT))
        self._log.note(number.value)


class Thinning(Gillespie):
    """For rates that change with time: propose at a rate that bounds theirs over a window, and thin.

    Interval arithmetic gives the bound, so no peak can hide between the points at which rates are looked at.
    See Lewis and Shedler, "Simulation of nonhomogeneous Poisson processes by thinning" (1979).
    """

    def __init__(self, path: Path, direct: Sequence[int], network: Network | None) -> None:
        super().__init__(path, direct, network)
        self._refused, self._singular = Variable(False), Variable(False)
        self._horizon = element("edges", argument("stops", INT))
        self._widest = (self._horizon - element("edges", 0)) / _FEWEST_WINDOWS
        self._bounds = _rate_bounds(self._jumps.rates, self.equations.variables)
        self._window, self._ceiling, self._proposing = Variable(0.0), Variable(0.0), Variable(False)

    def begin(self) -> None:
        super().begin()
        self._window.value, self._refused.value = self._widest, False

    def at_rest(self) -> Expression:
        return cast(False)

    def _act(self, uniform: Expression) -> None:
        with masked(~self._singular.value):
            self._measure()
        target = where(self._proposing.value, uniform * self._ceiling.value, np.inf)
        self._refused.value = ~(target < self._total.value)
        self._fire(target, always=False)

    def _check_integrable(self, instant: Expression) -> None:
        """An instant of infinite rate is stepped over if, as with 1/sqrt(t), it adds up to nothing."""
        rate, now = total(self._jumps.rates), self.path.time.value
        ends = (self.path.point(graph.symbols_in(rate), time) for time in (now, now + instant))
        slight = any_of(graph.substitute([rate], end)[0] * instant <= 1e-3 for end in ends)
        self.path.fail(~slight & (now < self._horizon), "explosion")

    def _plan(self, exponential: Expression) -> None:
        now, loose = self.path.time.value, Variable(True)
        narrowest = maximum(now * 4e-16, 1e-300)
        with repeat(lambda: loose.value, interruptible=False):
            window = maximum(self._window.value, narrowest)
            point = self.path.point(graph.symbols_in(*self._bounds)) | {"window end": now + window}
            rest = self._tree.total() if self._tree else 0.0
            low, high = (bound + rest for bound in graph.substitute(self._bounds, point))
            useful = (high * window <= 4 * _PROPOSALS_PER_WINDOW) | ((high <= 2 * low) & (high < np.inf))
            # Rates are checked only where they are looked at, so near a dip below 0 the windows are short.
            dips = (low < 0) & (window > self._widest / _WINDOWS_NEAR_A_DIP)
            loose.value = (~useful | dips) & (window > narrowest)
            self._singular.value = high == np.inf
            with when(~loose.value & self._singular.value):
                self._check_integrable(narrowest)
            self._window.value = where(loose.value, window / 4, window)
            self._ceiling.value = where((high > 0) & (high < np.inf), high, 0.0)
        wait, window = exponential / self._ceiling.value, self._window.value
        self._proposing.value = wait <= window
        # Without this, proposals closer together than time can tell apart could be refused for ever.
        self._next.value = now + maximum(
            minimum(wait, window), where(self._refused.value, narrowest / 2, 0.0)
        )
        self._window.value = minimum(
            minimum(2 * window, _PROPOSALS_PER_WINDOW / self._ceiling.value), self._widest
        )


def direct_method(
    path: Path, direct: Sequence[int] | None = None, network: Network | None = None
) -> Gillespie:
    """The driver that suits the rates, for the given jumps or for all."""
    direct = range(len(path.equations.jumps)) if direct is None else direct
    return (Thinning if "t" in graph.symbols_in(*path.equations.dynamics) else Gillespie)(
        path, direct, network
    )
