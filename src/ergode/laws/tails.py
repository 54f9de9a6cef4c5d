"""The arrivals that are still to come, where survival falls as a power of time.

They are few, but may be so late as to carry much of the mean, or make it infinite.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ergode.laws.arrival import Arrival

# Of the survival over a doubling of time: what leaves the mean infinite, and what hardly shows a fall.
_HEAVY, _FLAT = 0.499, 0.9


def with_tail(readings: Sequence[Arrival], exits: slice) -> Arrival:
    """From the arrivals by three times, each twice the last. `doubt` is infinite if they fit no power."""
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
    gained = last.moments - second.moments
    moments = last.moments + gained * _rest(2 * ratio)
    doubt += abs(gained[exits].sum() * (_rest(2 * ratio) - _rest(2 * earlier))) / max(
        moments[exits].sum(), 1e-300
    )
    return Arrival(chances, moments, last.occupancy, doubt=doubt)


def _rest(ratio: float) -> float:
    """The sum of the later terms of a geometric series, as a multiple of the latest."""
    return ratio / (1 - ratio)
