"""Where and when probability leaves under a generator that changes, by following the law to its end."""

import copy
from dataclasses import replace

import numpy as np
from numpy.polynomial import legendre

from ergode.laws.arrival import Arrival, solved_arrival
from ergode.laws.generator import Generator
from ergode.laws.marching import March
from ergode.laws.space import Scheme
from ergode.laws.windows import courses

_NODES, _WEIGHTS = legendre.leggauss(10)
_ENDS = np.array([-1, 1]) * (1 - 1e-6)  # Just inside, since the law may leap at a cut.
_TO_ENDS = legendre.legvander(_ENDS, 9) @ np.linalg.inv(legendre.legvander(_NODES, 9))
_STEPS_TO_RULE = 24  # One Gauss rule then spans less than a wave of the forcing.
_SPLITS, _MOST_SPLITTINGS = np.arange(1, 8) / 8, 6
_SPENT, _FINEST = 1e-7, 1e-6
_STEEP, _SAMPLED_STATES = 30, 32
_MANY_CROSSINGS = 2000


def marched_arrival(
    march: March, scheme: Scheme, tolerance: float, soonest: float, unit: float, certain: float, last: float
) -> Arrival:
    """Follow the law over doubling spans, past `certain`, at most to `last`.

    Arrivals may begin within a time `soonest`, and take some `unit`s. Once nothing can change the generator
    again, the rest is solved for at once, by this `scheme`.
    """
    model = march.held.space.model
    exits = slice(model.faults.stop, model.sinks)
    integral, end, arrived, quiet = np.zeros(model.sinks), _first_end(march, min(4 * unit, last)), 0.0, 0
    while True:
        march, integral = _integrated(march, _cuts(march, soonest, end), integral, max(tolerance, _FINEST))
        chances, remaining = march.held.sunk, abs(float(march.held.masses.sum()))
        if end > model.last_change and not len((generator := Generator(march.held.space, scheme, [end])).rim):
            rest = solved_arrival(generator, march.held)
            return replace(rest, moments=rest.moments + end * rest.chances - integral)
        quiet = quiet + 1 if abs(chances[exits].sum() - arrived) < _SPENT * arrived and end >= certain else 0
        arrived = chances[exits].sum()
        if remaining < _SPENT or quiet == 3 or end >= last or len(march.crossed) > _MANY_CROSSINGS:
            is_open = remaining >= _SPENT and not quiet
            trapped = remaining * (remaining >= _SPENT and not is_open)
            return Arrival(chances, end * chances - integral, march.held.masses, trapped, remaining * is_open)
        end = min(2 * end, last)


def _first_end(march: March, latest: float) -> float:
    """Earlier if a formula starts to soar: the law may be spent long before its rates overflow."""
    space, times = march.held.space, latest * 2.0 ** np.arange(-40, 1)
    sizes = np.maximum.accumulate(np.abs(courses(space, space.model.coefficients, times, _SAMPLED_STATES)))
    soars = ((sizes[1:] > _STEEP * sizes[:-1]) & (sizes[:-1] > 0)).any(axis=1)
    return float(times[1:][soars].min(initial=latest))


def _cuts(march: March, soonest: float, end: float) -> np.ndarray:
    model = march.held.space.model
    breaks = model.breaks(march.now, end)
    step = model.resolving_step(breaks, end)
    even = np.linspace(march.now, end, 3 + int((end - march.now) / step / _STEPS_TO_RULE))
    early = end / 2 ** np.arange(0 if march.now else 4 + np.log2(end / soonest))
    return np.unique(np.concatenate([even, early, breaks]))


def _integrated(
    march: March, cuts: np.ndarray, before: np.ndarray, tolerance: float
) -> tuple[March, np.ndarray]:
    """The march at the last cut, and the integral over time of what each sink holds, added to `before`.

    Where arrivals bunch within a panel, its nodes fail to predict its ends, and the span is marched again.
    """
    model = march.held.space.model
    exits = slice(model.faults.stop, model.sinks)
    for _ in range(_MOST_SPLITTINGS):
        trial, widths = copy.copy(march), np.diff(cuts)
        sunk = _sunk(trial, cuts[:-1, None] + widths[:, None] * (np.append(_NODES, _ENDS) + 1) / 2, cuts[-1])
        inner, outer = np.split(sunk, [len(_NODES)], axis=1)
        integral = before + widths @ (_WEIGHTS @ inner) / 2
        misses = widths * np.abs(_TO_ENDS @ inner - outer)[..., exits].sum(axis=(1, 2))
        moment = (cuts[-1] * trial.held.sunk - integral)[exits].sum()
        allowed = tolerance * (abs(moment) + 1e-3 * cuts[-1] * abs(trial.held.masses.sum()))
        if not misses.sum() > allowed:
            break
        is_rough = misses > allowed / len(misses)
        splits = cuts[:-1][is_rough, None] + widths[is_rough, None] * _SPLITS
        crossed = np.setdiff1d(trial.crossed[len(march.crossed) :], cuts)
        cuts = np.union1d(cuts, crossed if len(crossed) else splits)
    return trial, integral


def _sunk(march: March, moments: np.ndarray, end: float) -> np.ndarray:
    """What each sink holds at these moments, on the way to the end."""
    times, places = np.unique(np.append(moments, end), return_inverse=True)
    sinks = march.held.space.model.sinks
    rows = [
        stretch.weights @ stretch.basis[:, generator.space.size :][:, :sinks]
        for generator, stretch in march.through(times)
    ]
    return np.concatenate(rows)[places[:-1]].reshape(*moments.shape, sinks)
