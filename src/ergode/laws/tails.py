"""The arrivals that are still to come, from those by three times, each twice the last.

The result's `doubt` is large, or infinite, if they do not fit the form assumed.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

import numpy as np

from ergode.laws.arrival import Arrival

# Of the survival over a doubling of time: what leaves the mean infinite, and what hardly shows a fall.
_HEAVY, _FLAT = 0.499, 0.9
_LEAST_FALL = 1e-12


def with_tail(readings: Sequence[Arrival], exits: slice) -> Arrival:
    """Where survival falls as a power of time. The late few may carry much of the mean, or all."""
    first, second, last = readings
    survivals = np.maximum([first.undecided, second.undecided, last.undecided], 1e-300)
    earlier, ratio = survivals[1:] / survivals[:-1]
    if not max(earlier, ratio) < _FLAT:
        return replace(last, doubt=np.inf)
    chances = last.chances + (last.chances - second.chances) * _rest(ratio)
    doubt = survivals[1] * (1 - ratio) * abs(_rest(ratio) - _rest(earlier))
    if max(earlier, ratio) > _HEAVY:
        is_steady = min(earlier, ratio) > _HEAVY and 10 * abs(ratio - earlier) < ratio - _HEAVY
        return Arrival(
            chances, last.moments, last.occupancy, doubt=doubt if is_steady else np.inf, is_heavy=True
        )
    moments, its_doubt = _late_moments(second, last, earlier, ratio, exits)
    return Arrival(chances, moments, last.occupancy, doubt=doubt + its_doubt)


def with_survivors(readings: Sequence[Arrival], exits: slice, tolerance: float, is_over: bool) -> Arrival:
    """Where arrivals die away, and the rest never come. Any number of readings may be given.

    If they do so as a power of time, they are extrapolated from the last spans that show it clearly.
    Otherwise the survivors stay undecided, unless it `is_over`.
    """
    last = readings[-1]
    plain = replace(last, trapped=last.undecided, undecided=0.0) if is_over else last
    gains = np.diff([each.chances[exits].sum() for each in readings])
    clear = int(np.flatnonzero(gains[:-1] > tolerance * gains.sum()).max(initial=0))
    if clear < 3:
        return plain
    earlier, ratio = gains[clear : clear + 2] / np.maximum(gains[clear - 1 : clear + 1], 1e-300)
    if not 10 * abs(ratio - earlier) < ratio < _FLAT:
        return plain
    coming = (last.chances - readings[-2].chances) * _rest(ratio)
    if coming.sum() > last.undecided / 2:
        return plain
    doubt = last.doubt + abs(gains[-1] * (_rest(ratio) - _rest(earlier)))
    whole = Arrival(last.chances + coming, last.moments, last.occupancy, last.undecided - coming.sum())
    if ratio + 2 * abs(ratio - earlier) > _HEAVY:
        return replace(whole, doubt=doubt, is_heavy=True)
    moments, its_doubt = _late_moments(readings[clear + 1], readings[clear + 2], earlier, ratio, exits)
    return replace(whole, moments=moments, doubt=doubt + its_doubt)


def _late_moments(
    before: Arrival, after: Arrival, earlier: float, ratio: float, exits: slice
) -> tuple[np.ndarray, float]:
    """If arrivals keep shrinking by this `ratio` as times double, and the doubt from an `earlier` ratio."""
    gained = after.moments - before.moments
    moments = after.moments + gained * _rest(2 * ratio)
    change = abs(gained[exits].sum() * (_rest(2 * ratio) - _rest(2 * earlier)))
    return moments, change / max(moments[exits].sum(), 1e-300)


def with_repeats(readings: Sequence[Arrival], exits: slice, end: float) -> Arrival:
    """Where the start is forgotten, so that each period takes the same share of the survivors."""
    first, second, last = readings
    falls = [
        (after.chances - before.chances).sum() / before.undecided for before, after in pairwise(readings)
    ]
    if not min(falls) > _LEAST_FALL:
        return replace(last, doubt=np.inf)
    earlier, whole = _repeated(first, second, falls[0], end / 4), _repeated(second, last, falls[1], end / 2)
    pairs = (earlier.chances, whole.chances), (earlier.moments, whole.moments)
    change = sum(np.abs(old - new)[exits].sum() / max(new[exits].sum(), 1e-300) for old, new in pairs)
    # A slow change would go on through all the spans that are left.
    return replace(whole, doubt=change / min(falls[1], 1.0))


def _repeated(before: Arrival, after: Arrival, fall: float, length: float) -> Arrival:
    """With more spans of this length, in each of which the survivors `fall` by the same share."""
    gained, rest = after.chances - before.chances, (1 - fall) / fall
    moments = after.moments + (after.moments - before.moments + gained * length / fall) * rest
    return Arrival(after.chances + gained * rest, moments, after.occupancy)


def _rest(ratio: float) -> float:
    """The sum of the later terms of a geometric series, as a multiple of the latest."""
    return ratio / (1 - ratio)
