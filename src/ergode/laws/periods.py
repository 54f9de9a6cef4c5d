"""Arrival under periodic forcing, from linear systems instead of a march through every period.

With the phase as one more variable, nothing depends on time. Chances and mean times are smooth in the phase
of the start, so a few phases will do, linked by the rates that differentiate a Fourier series.
"""

import math
from fractions import Fraction

import numpy as np

from ergode.engine import graph
from ergode.engine.calculus import derivative
from ergode.engine.expression import Expression, cast, symbol
from ergode.laws.arrival import Arrival
from ergode.laws.balance import SlowMixingError
from ergode.laws.generator import Generator
from ergode.laws.model import ARITHMETIC, Model
from ergode.laws.operator import Operator
from ergode.laws.space import Space
from ergode.laws.starts import Held, settled
from ergode.laws.timeline import timeline_of
from ergode.laws.windows import courses

_PHASES = [9, 15, 25, 41, 67]  # Odd, so that no wave stands still.
_ROUGH = 2e-3
_SCANNED_TIMES, _SCANNED_STATES = 4096, 16
_EVEN_PHASES, _LONGEST_REPEAT, _SLIP = 20, 400, 0.005
_MOST_HARMONICS, _MOST_LINKS = 8, 3_000_000


def smooth_period_of(model: Model) -> float | None:
    """If time enters only through sines and cosines, and nothing switches."""
    period = None if model.has_crossings else period_of(model, ("sin", "cos"))
    return period if period and not len(timeline_of(model).breaks(0.0, period)) else None


def period_of(model: Model, waves: tuple[str, ...] = ("sin", "cos", "remainder")) -> float | None:
    """If time enters only through such waves, and they share a period."""
    if model.events or model.system.parameters.tables:
        return None
    values, speeds = model.system.values(), []

    def hidden(each: Expression) -> Expression | None:
        if each.operation not in waves or "t" not in graph.symbols_in(each):
            return None
        timed = {part.operation for part in graph.walk(each.arguments) if "t" in graph.symbols_in(part)}
        if not timed <= ARITHMETIC:
            return None
        speed = derivative(each.arguments[0], "t")
        if each.operation == "remainder":
            speed = speed * (2 * math.pi) / each.arguments[1]
        if model.involves_state(speed) or not graph.symbols_in(speed) <= values.keys() - {"t"}:
            return None
        speeds.append(abs(float(graph.evaluate([speed], values)[0])))
        return symbol(f" wave {len(speeds)}")

    if "t" in graph.symbols_in(*graph.rewrite(model.formulas, hidden)) or not any(speeds):
        return None
    shares = np.array(speeds) / max(speeds)
    harmonics = math.lcm(*(Fraction(each).limit_denominator(_MOST_HARMONICS).denominator for each in shares))
    period, counts = 2 * math.pi * harmonics / max(speeds), shares * harmonics
    is_shared = harmonics <= _MOST_HARMONICS and np.allclose(counts, np.rint(counts), rtol=1e-12, atol=0)
    return (_in_whole_steps(period) if model.is_stepwise else period) if is_shared else None


def _in_whole_steps(period: float) -> int | None:
    """A number of steps that holds whole periods, or nearly so and enough phases that a slip is harmless."""
    if math.isclose(period, round(period), rel_tol=1e-12):
        return round(period)
    steps = np.arange(_EVEN_PHASES, _LONGEST_REPEAT)
    cycles = np.rint(steps / period).astype(int)
    is_near = (np.abs(steps / period - cycles) < _SLIP) & (np.gcd(steps, cycles) == 1)
    return int(steps[is_near][0]) if is_near.any() else None


class Cycle:
    """Solves on as many phases as the tolerance needs, or raises SlowMixingError to ask for a march."""

    def __init__(self, period: float, tolerance: float) -> None:
        self.period, self._tolerance, self._counts = period, tolerance, list[int]()
        self.probes = list(period * np.arange(_PHASES[1]) / _PHASES[1])

    def arrival(self, generator: Generator, start: Held, is_rough: bool) -> Arrival:
        """A mean that `is_rough` serves only to tell whether it is finite."""
        model, allowed = start.space.model, self._tolerance / 10
        self._counts = self._counts or self._enough_phases(start.space)
        exits, coarse = model.exit_sinks, self._on(self._counts[0], generator, start)
        while len(self._counts) > 1:
            fine = self._on(self._counts[1], generator, start)
            chances, moments = fine.chances[exits], fine.moments[exits]
            if (
                np.abs(chances - coarse.chances[exits]).sum() <= allowed * chances.sum()
                and np.abs(moments - coarse.moments[exits]).sum()
                <= (_ROUGH if is_rough else allowed) * moments.sum()
            ):
                return fine
            self._counts, coarse = self._counts[1:], fine
        raise SlowMixingError

    def _enough_phases(self, space: Space) -> list[int]:
        """Two sets of phases would agree if both missed a short pulse, or a spell of negative rates."""
        times = self.period * np.arange(_SCANNED_TIMES) / _SCANNED_TIMES
        waves = np.abs(np.fft.rfft(courses(space, space.model.coefficients, times, _SCANNED_STATES), axis=0))
        highest = np.nonzero(waves > self._tolerance / 10 * waves.max(axis=0))[0].max(initial=0)
        formulas = [cast(0.0), *(jump.rate for jump in space.model.jumps)]
        is_negative = courses(space, formulas, times, _SCANNED_STATES) < 0
        if 2 * highest > _PHASES[-1] or (is_negative != is_negative[0]).any():
            raise SlowMixingError
        return _PHASES[np.searchsorted(_PHASES[1:], 2 * highest) :]

    def _on(self, count: int, generator: Generator, start: Held) -> Arrival:
        is_fixed = generator.keeps_its_exits and not generator.moving
        if not is_fixed or count * (generator.links + count * start.space.size) > _MOST_LINKS:
            raise SlowMixingError
        operator = _with_phases(
            [generator.at(self.period * each / count) for each in range(count)], self.period
        )
        start, model = settled(start, operator.fates[::count]), start.space.model
        solve, sunk = operator.inverse(0.0), np.pad(start.sunk, (0, operator.sinks - model.sinks))
        if not start.masses.any():
            return Arrival(sunk, 0 * sunk, start.masses)
        # Over a long wait, rounding acts as a leak. Scaling undoes that, or else two sets of phases disagree.
        times = solve(np.kron(start.masses, np.eye(count)[0]))
        times *= start.masses.sum() / operator.outflow(times).sum()
        chances, moments = operator.outflow(times) + sunk, operator.outflow(solve(times))
        if chances[model.faults].any():
            raise SlowMixingError
        return Arrival(chances, moments * (times.sum() / moments.sum()), times.reshape(-1, count).sum(axis=1))


def _with_phases(operators: list[Operator], period: float) -> Operator:
    """Each state becomes one for each phase, numbered side by side."""
    from ergode.chains import structure  # It brings in Numba.

    first, count = operators[0], len(operators)
    size, parts = first.size * count, []
    for phase, each in enumerate(operators):
        targets = np.where(
            each.targets < first.size, each.targets * count + phase, each.targets - first.size + size
        )
        parts.append((each.sources * count + phase, targets, each.rates))
    phases, shifts = np.arange(count)[:, None], np.arange(1, count)
    origins = np.flatnonzero(first.fates < 0)[:, None, None] * count
    rates = -((-1.0) ** shifts) * np.pi / period / np.sin(np.pi * shifts / count)
    turns = np.broadcast_arrays(origins + phases, origins + (phases + shifts) % count, rates)
    sources, targets, rates = (np.concatenate(each, axis=None) for each in zip(*parts, turns, strict=True))
    whole = Operator(size, first.sinks, (sources, targets, rates), np.repeat(first.fates, count))
    can_leave = structure.reachable(whole.closed().chain, whole.leaks > 0, backward=True)
    if (
        whole.pattern.is_hard
        or not can_leave.all()
        or any((each.fates != first.fates).any() for each in operators)
    ):
        raise SlowMixingError
    return whole
