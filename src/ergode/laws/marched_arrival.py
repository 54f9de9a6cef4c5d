"""Where and when probability leaves under a generator that changes, by following the law to its end."""

import copy
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np
from numpy.polynomial import legendre

from ergode.laws.arrival import Arrival
from ergode.laws.horizons import BRIEF_EFFORT, Horizons
from ergode.laws.marching import March
from ergode.laws.starts import Held
from ergode.laws.stepping import ABRUPT
from ergode.laws.tails import with_repeats, with_survivors, with_tail
from ergode.laws.timeline import timeline_of
from ergode.laws.windows import courses

_NODES, _WEIGHTS = legendre.leggauss(10)
_ENDS = np.array([-1, 1]) * (1 - 1e-6)  # Just inside, since the law may leap at a cut.
_TO_ENDS = legendre.legvander(_ENDS, 9) @ np.linalg.inv(legendre.legvander(_NODES, 9))
_STEPS_TO_RULE = 24  # One Gauss rule then spans less than a wave of the forcing.
_SPLITS, _MOST_SPLITTINGS = np.arange(1, 8) / 8, 6
_SPENT, _LEAST_FOLLOWED, _FINEST = 1e-7, 1e-10, 1e-6
_SLOW_FALL, _MOST_DOUBT, _AMPLE = 1 / 16, 0.01, 1e-5
_STEEP, _SAMPLED_STATES = 30, 32

# All the arrivals from a law, under the generator at a time, with the sinks of the model alone.
Finish = Callable[[Held, float], Arrival]


def marched_arrival(march: March, finish: Finish, tolerance: float, horizons: Horizons) -> Arrival:
    """Follow the law over doubling spans.

    Once nothing can change the generator again, the rest is solved for at once.
    """
    model, nothing = march.held.space.model, np.zeros(march.held.space.model.sinks)
    tolerance, first = max(tolerance, _FINEST), Arrival(nothing, nothing, march.held.masses, undecided=1.0)
    record = _Record([first] * 2, model.exit_sinks, tolerance, horizons)
    try:
        for latest, reading in _readings(march, finish, tolerance, horizons, first):
            record.add(reading, latest.now)
            if record.is_spent:
                break
            gives_up = horizons.are_passed(latest, record.quiet)
            if (whole := record.extrapolated()).doubt < record.allowed_doubt(latest, gives_up):
                return replace(whole, doubt=whole.doubt + reading.doubt)
            if gives_up or reading.undecided < _LEAST_FOLLOWED:
                break
    except ValueError:
        # Formulas may overflow at times that were tried only in case more should arrive.
        if not (record.quiet or record.end >= horizons.patient):
            raise
    return record.concluded()


@dataclass
class _Record:
    """The `readings` up to the time `end`, of which the last few, `quiet` in number, brought no arrivals."""

    readings: list[Arrival]
    exits: slice
    tolerance: float
    horizons: Horizons
    end: float = 0.0
    quiet: int = 0

    def add(self, reading: Arrival, end: float) -> None:
        arrived = self.readings[-1].chances[self.exits].sum()
        is_quiet = abs(reading.chances[self.exits].sum() - arrived) < _SPENT * arrived
        self.quiet = self.quiet + 1 if is_quiet and end >= self.horizons.certain else 0
        self.readings, self.end = [*self.readings, reading], end

    @property
    def is_spent(self) -> bool:
        """Whether the survivors are too few to matter even to the mean."""
        remaining, moments = self.readings[-1].undecided, np.abs(self.readings[-1].moments).sum()
        return bool(remaining < _SPENT and remaining * self.end <= self.tolerance / 10 * moments)

    @property
    def _repeats(self) -> bool:
        return self.horizons.period is not None and self.end >= 4 * self.horizons.period

    def extrapolated(self) -> Arrival:
        latest = self.readings[-3:]
        return with_repeats(latest, self.exits, self.end) if self._repeats else with_tail(latest, self.exits)

    def allowed_doubt(self, march: March, gives_up: bool) -> float:
        """None at all while it is cheap to go on, since a tail may yet change its form."""
        is_costly = march.effort > BRIEF_EFFORT and self.end >= self.horizons.certain
        is_enough = self._repeats or self.readings[-1].undecided < _SPENT or is_costly
        return _MOST_DOUBT if gives_up else self.tolerance * is_enough

    def concluded(self) -> Arrival:
        if self.readings[-1].undecided < _SPENT:
            return replace(self.readings[-1], undecided=0.0)
        return with_survivors(self.readings, self.exits, self.tolerance, bool(self.quiet))


def _readings(
    march: March, finish: Finish, tolerance: float, horizons: Horizons, reading: Arrival
) -> Iterator[tuple[March, Arrival]]:
    """The arrivals by the end of each span, added to the first `reading`. The others are `undecided`."""
    model, end, scale = march.held.space.model, _first_end(march, horizons), 1.0
    while True:
        if model.is_stepwise:
            integral, doubt = _sunk(march, np.arange(march.now, end), end).sum(axis=0), 0.0
        else:
            cuts = _cuts(march, horizons.soonest, end)
            earlier, moments = march, reading.moments / scale
            march, integral, doubt = _integrated(march, cuts, moments, tolerance)
            if earlier.now and march.is_rippled:
                march, integral, doubt = _integrated(earlier.unsigned(), cuts, moments, tolerance)
        held, before = march.held, reading.undecided
        span = Arrival(held.sunk, 0 * held.sunk, held.masses, undecided=abs(float(held.masses.sum())))
        # Fewer survivors may be only the error of stepping, which a long wait would magnify.
        if (survivors := scale * span.undecided) > _SPENT and horizons.are_settled(held.space, end):
            span = finish(held, max(end, horizons.settled + 2 * model.is_stepwise))
        if not np.isfinite(span.chances).all():
            raise ValueError(ABRUPT.format(end))
        moments = span.moments + end * span.chances - integral
        totals = reading.chances + scale * span.chances, reading.moments + scale * moments
        left = scale * span.trapped, scale * span.undecided
        doubt, residual = reading.doubt + doubt, span.residual * (survivors > _AMPLE)
        reading = Arrival(
            *totals, span.occupancy, *left, doubt, is_restless=span.is_restless, residual=residual
        )
        yield march, reading
        if not span.undecided:
            return
        # Errors of stepping are absolute, so a survival that falls slowly is followed as if it were 1.
        share = span.undecided if reading.undecided > _SLOW_FALL * before else 1.0
        march.held, scale = Held(held.space, held.masses / share, 0 * held.sunk), scale * share
        end = min(2 * end, horizons.last)


def _first_end(march: March, horizons: Horizons) -> float:
    """Earlier if a formula starts to soar: the law may be spent long before its rates overflow."""
    space, latest = march.held.space, min(4 * horizons.unit, horizons.last)
    if space.model.is_stepwise:
        return horizons.period or np.ceil(latest)
    if horizons.period:  # Later spans then hold whole periods.
        return horizons.period * 2.0 ** min(np.floor(np.log2(latest / horizons.period)), 0)
    times = latest * 2.0 ** np.arange(-40, 1)
    sizes = np.maximum.accumulate(np.abs(courses(space, space.model.coefficients, times, _SAMPLED_STATES)))
    soars = ((sizes[1:] > _STEEP * sizes[:-1]) & (sizes[:-1] > 0)).any(axis=1)
    return float(times[1:][soars].min(initial=latest))


def _cuts(march: March, soonest: float, end: float) -> np.ndarray:
    model = march.held.space.model
    breaks = timeline_of(model).breaks(march.now, end)
    step = timeline_of(model).resolving_step(march.now, end)
    even = np.linspace(march.now, end, 3 + int((end - march.now) / step / _STEPS_TO_RULE))
    early = end / 2 ** np.arange(0 if march.now else 4 + np.log2(end / soonest))
    return np.unique(np.concatenate([even, early, breaks]))


def _integrated(
    march: March, cuts: np.ndarray, before: np.ndarray, tolerance: float
) -> tuple[March, np.ndarray, float]:
    """The march at the last cut, the integral over time of what each sink holds, and any error left in that.

    Where arrivals bunch within a panel, its nodes fail to predict its ends, and the span is marched again.
    The tolerance is relative to their moments, with those from `before`.
    """
    model = march.held.space.model
    exits = model.exit_sinks
    for _ in range(_MOST_SPLITTINGS):
        trial, widths = copy.copy(march), np.diff(cuts)
        sunk = _sunk(trial, cuts[:-1, None] + widths[:, None] * (np.append(_NODES, _ENDS) + 1) / 2, cuts[-1])
        inner, outer = np.split(sunk, [len(_NODES)], axis=1)
        integral = widths @ (_WEIGHTS @ inner) / 2
        misses = widths * np.abs(_TO_ENDS @ inner - outer)[..., exits].sum(axis=(1, 2))
        moment = (before + cuts[-1] * trial.held.sunk - integral)[exits].sum()
        allowed = tolerance * (abs(moment) + 1e-3 * cuts[-1] * abs(trial.held.masses.sum()))
        if not misses.sum() > allowed:
            return trial, integral, 0.0
        is_rough = misses > allowed / len(misses)
        splits = cuts[:-1][is_rough, None] + widths[is_rough, None] * _SPLITS
        crossed = np.setdiff1d(trial.crossed[len(march.crossed) :], cuts)
        cuts = np.union1d(cuts, crossed if len(crossed) else splits)
    return trial, integral, misses.sum() / allowed * tolerance


def _sunk(march: March, moments: np.ndarray, end: float) -> np.ndarray:
    """What each sink holds at these moments, on the way to the end."""
    times, places = np.unique(np.append(moments, end), return_inverse=True)
    sinks = march.held.space.model.sinks
    rows = [
        stretch.weights @ stretch.basis[:, generator.space.size :][:, :sinks]
        for generator, stretch in march.through(times)
    ]
    return np.concatenate(rows)[places[:-1]].reshape(*moments.shape, sinks)
