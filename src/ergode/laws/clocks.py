"""Arrival under a generator that changes, by a clock that ticks at random.

Between ticks the generator stands still, so the states and the clock together are one chain that never
changes. It is solved without subtraction, and so keeps the rarest paths and the longest waits, which steps in
time would lose. It is exact if nothing depends on time, and otherwise errs in proportion to the ticks.
"""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ergode.laws.arrival import LEAST, Arrival
from ergode.laws.balance import SlowMixingError
from ergode.laws.generator import Generator, joined
from ergode.laws.horizons import Horizons, has_waves, signals_at
from ergode.laws.model import Model
from ergode.laws.operator import Operator
from ergode.laws.outcomes import TooLargeError
from ergode.laws.starts import Held
from ergode.laws.timeline import timeline_of

_FIRST_TICKS, _MOST_TICKS, _MOST_LINKS = 8, 1100, 1_500_000
_LOOKS, _MOST_BREAKS = 1024, 128
_EARLIEST, _LATEST, _HUGE = 1e-2, 1e12, 1e40
_HASTE, _SLIGHT = 1e12, 1e-4


class Stage(NamedTuple):
    """The rates while the clock stands at one place. An event's lead straight on, and it has no `ticking`."""

    operator: Operator
    ticking: float | None


class Clock:
    """After its last tick it starts again if the model has a period, and otherwise stays.

    It raises SlowMixingError for a model that it cannot follow.
    """

    def __init__(self, model: Model, horizons: Horizons, tolerance: float) -> None:
        self._model, self._horizons, self._tolerance, self._parts = model, horizons, tolerance, 1
        end = horizons.period or horizons.settled
        self._is_settled = end < np.inf
        if not self._is_settled and has_waves(model):
            raise SlowMixingError  # Long ticks would skip over them.
        self._looks = _looks(model, horizons, end)
        self._breaks = timeline_of(model).breaks(0.0, self._looks.max(initial=0.0))
        if len(self._looks) < _FIRST_TICKS or len(self._breaks) > _MOST_BREAKS:
            raise SlowMixingError
        self._progress = self._measured()
        even = np.linspace(0, self._progress[-1], _FIRST_TICKS + 1)
        self._marks = np.union1d(np.interp(even, self._progress, self._looks), self._breaks)

    def _measured(self) -> np.ndarray:
        """How far the clock has come at each look: half by time, and half by the changes in the formulas."""
        looks, table = self._looks, signals_at(self._model, self._looks)
        table /= np.maximum(np.abs(table).max(axis=1, keepdims=True), LEAST)
        is_gradual = np.diff(self._breaks.searchsorted(looks, "right")) == 0
        changes = np.append(0.0, np.cumsum(np.abs(np.diff(table)).max(axis=0) * is_gradual))
        ages = looks if self._horizons.period else np.log1p(looks / self._horizons.soonest)
        return ages / ages[-1] + changes / (changes[-1] or 1.0)

    def _ticks(self, parts: int) -> np.ndarray:
        progress = np.interp(self._marks, self._looks, self._progress)
        inner = progress[:-1, None] + np.diff(progress)[:, None] * np.arange(1, parts) / parts
        return np.union1d(self._marks, np.interp(inner, self._progress, self._looks))

    @property
    def probes(self) -> list[float]:
        return [*(self._marks[1:] + self._marks[:-1]) / 2, 2 * self._marks[-1]]

    def rough_arrival(self, solve: Callable[..., Arrival], generator: Generator, start: Held) -> Arrival:
        """Long ticks let too many paths slip through a deadly spell, so they shrink while that matters."""
        arrival = self._on(self._parts, solve, generator, start)
        while arrival.lingers and self._affords(2 * self._parts, generator):
            coarse, arrival = arrival, self._on(2 * self._parts, solve, generator, start)
            keeps_its_mean = arrival.occupancy.sum() > coarse.occupancy.sum() / 2
            if keeps_its_mean and arrival.residual > coarse.residual / 2:
                break
            self._parts *= 2
        return arrival

    def arrival(self, solve: Callable[..., Arrival], generator: Generator, start: Held) -> Arrival:
        """Extrapolated from ever more ticks."""
        exits, parts = self._model.exit_sinks, self._parts
        found = [self._on(parts, solve, generator, start)]
        best = replace(found[0], doubt=1.0)
        while best.doubt > self._tolerance / 2 and self._affords(2 * parts, generator):
            parts *= 2
            found.append(self._on(parts, solve, generator, start))
            latest = _extrapolated(found[-3:], exits)
            best = replace(latest, doubt=_distance(latest, best, exits))
        self._parts = max(parts // 4, self._parts)
        return best

    def _affords(self, parts: int, generator: Generator) -> bool:
        count = parts * len(self._marks)
        return count <= _MOST_TICKS and count * (generator.links + generator.space.size) <= _MOST_LINKS

    def _on(self, parts: int, solve: Callable[..., Arrival], generator: Generator, start: Held) -> Arrival:
        if not self._affords(parts, generator):
            raise TooLargeError
        stages = self._stages(self._ticks(parts), generator)
        masses = np.pad(start.masses, (0, (len(stages) - 1) * start.space.size))
        arrival = solve(generator, replace(start, masses=masses), _chained(stages))
        times = arrival.occupancy.reshape(len(stages), -1)
        if not self._is_settled and times[-1].sum() + arrival.trapped > _SLIGHT * times.sum():
            raise SlowMixingError
        return replace(arrival, occupancy=times.sum(axis=0))

    def _stages(self, ticks: np.ndarray, generator: Generator) -> list[Stage]:
        stages, haste = [], _HASTE / self._horizons.soonest
        operator, is_steady = None, self._model.is_steady and not self._model.has_crossings
        for begin, end in itertools.pairwise([*ticks, *([] if self._horizons.period else [np.inf])]):
            for event in timeline_of(self._model).due(begin) if begin in self._breaks else ():
                stages.append(Stage(generator.of_event(event, begin, haste), None))
            time = (begin + end) / 2 if end < np.inf else np.nextafter(begin, end)
            if operator is None or begin in self._breaks or not is_steady:
                operator = generator.assembled(time)
            stages.append(Stage(operator, 1 / (end - begin)))
        if not all(each.operator.is_positive for each in stages):
            raise SlowMixingError
        return stages


def _looks(model: Model, horizons: Horizons, end: float) -> np.ndarray:
    """Times that show the course of the formulas, short of any at which they soar or their tables end."""
    if horizons.period:
        return np.linspace(0, end, _LOOKS)
    end = max(min(end, _LATEST * horizons.certain, horizons.last), horizons.soonest)
    busy = min(end, horizons.certain)
    even = np.linspace(0, busy, 2 + int(busy / timeline_of(model).resolving_step(0.0, busy)))
    looks = np.union1d(even, np.geomspace(_EARLIEST * horizons.soonest, end, _LOOKS))
    is_sound = (np.abs(signals_at(model, looks)) < _HUGE).all(axis=0)
    return looks[np.logical_and.accumulate(is_sound)]


def _chained(stages: Sequence[Stage]) -> Operator:
    """The states of one stage after those of another. The last leads to the first."""
    size, count = stages[0].operator.size, len(stages)
    parts = []
    for number, (operator, ticking) in enumerate(stages):
        here, onward = number * size, (number + 1) % count * size
        offsets = np.where(operator.targets < size, onward if ticking is None else here, (count - 1) * size)
        parts.append((operator.sources + here, operator.targets + offsets, operator.rates))
        if ticking:
            alive = np.flatnonzero(operator.fates < 0)
            parts.append((alive + here, alive + onward, np.full(len(alive), ticking)))
    fates = np.concatenate([each.operator.fates for each in stages])
    return Operator(count * size, stages[0].operator.sinks, joined(parts), fates)


def _extrapolated(arrivals: Sequence[Arrival], exits: slice) -> Arrival:
    """To ticks of no length, from two or three arrivals, each with ticks half as long as the last."""
    weights = np.array([-1, 2] if len(arrivals) == 2 else [1 / 3, -2, 8 / 3])

    def limit(rows: list[np.ndarray]) -> np.ndarray:
        table, result = np.array(rows)[:, exits], rows[-1].copy()
        logarithms = weights @ np.log(np.maximum(table, LEAST))
        result[exits] = np.where(table.min(axis=0) > LEAST, np.exp(np.minimum(logarithms, 690)), table[-1])
        return result

    chances, moments = limit([each.chances for each in arrivals]), limit([each.moments for each in arrivals])
    return replace(arrivals[-1], chances=chances, moments=moments)


def _distance(first: Arrival, second: Arrival, exits: slice) -> float:
    pairs = (first.chances[exits], second.chances[exits]), (first.moments[exits], second.moments[exits])
    return float(max(np.abs(one - other).sum() / max(one.sum(), LEAST) for one, other in pairs))
