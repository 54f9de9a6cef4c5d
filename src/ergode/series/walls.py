"""Find where a series meets a wall. Steps that start beside one show the wall, and not the coefficients."""

import numpy as np

from ergode.series.binning import Steps

_NEAREST, _FEWEST_AT_A_WALL = 24, 8
_FEWEST_AT_A_BLUR = 200


def beside_a_wall(steps: Steps) -> np.ndarray:
    """The indices of the steps that could reach a wall, alone or with the next.

    They are chosen by where they start, so leaving them out does not bias the others.
    """
    start, change = steps.start, steps.change[:: len(steps.start) // 2000 + 1]
    low, high, longest = start.min(), start.max(), 2 * abs(change).max()
    if low == high or (change % 1 == 0).all():  # The rates of a count at its least value are as real as any.
        return np.empty(0, int)
    lower, upper = np.flatnonzero(start < low + longest), np.flatnonzero(start > high - longest)
    sides = (lower, start[lower] - low), (upper, high - start[upper])
    return np.concatenate([_layer(steps, *side, high - low) for side in sides])


def beside_a_blurred_wall(steps: Steps, blur: float) -> np.ndarray:
    """Likewise where errors of measurement of size `blur` carry points about four times that past the wall.

    The density then levels off just inside the extreme, where that of a tail would still be rising.
    """
    low, high, found = steps.start.min(), steps.start.max(), [np.empty(0, int)]
    for distances in (steps.start - low, high - steps.start) if 30 * blur < high - low else ():
        outer, inner = np.histogram(distances, blur * np.array([4, 7, 10]))[0]
        if outer > max(0.7 * inner, _FEWEST_AT_A_BLUR):
            near = distances < 10 * blur
            noise = np.median(abs(steps.change[near]) / np.sqrt(steps.duration[near])) / 0.6745
            found.append(np.flatnonzero(distances < 4 * blur + _reach(noise, steps.duration, outer)))
    return np.concatenate(found)


def _reach(noise: float, durations: np.ndarray, points: int) -> np.ndarray:
    """Over two steps. The more points there are, the smaller is the bias that would show."""
    return noise * np.sqrt(durations * 1.6 * np.log(points))


def _layer(steps: Steps, near: np.ndarray, distances: np.ndarray, span: float) -> np.ndarray:
    """Those of `near` that feel the extreme, if points crowd up to it and do not thin out as a tail does."""
    close = np.arange(0, len(near), len(near) // 2000 + 1)
    for _ in range(2):  # The noise may differ at the wall, so it is measured again within its own reach.
        own = near[close]
        own = own[abs(steps.change[own]) < span / 2]  # The others may have gone round a circle.
        if len(own) < _NEAREST:
            return near[:0]
        own = own[:: len(own) // 500 + 1]
        # Beside a wall, the quartiles of the steps are about one standard deviation of the noise apart.
        ordered = np.sort(steps.change[own] / (roots := np.sqrt(steps.duration[own])))
        noise = ordered[3 * len(own) // 4] - ordered[len(own) // 4]
        close = np.flatnonzero(distances < (reach := noise * roots.mean()))
    touching, within = np.count_nonzero(distances[close] < reach / 4), len(close)
    # Long steps take in more of a tail. Before a wall that absorbs, a sixteenth of the points are so near.
    if touching < max(_FEWEST_AT_A_WALL + 100 * reach / span, within / 24):
        return near[:0]
    # Points also crowd where the noise dies away, as a price's does at 0, but nothing turns them back there.
    sizes = abs(steps.change[near[close]])
    inner, outer = (sizes[(sizes < span / 2) & (distances[close] < each)] for each in (reach / 4, reach))
    if touching > within / 8 and inner.sum() * len(outer) < 0.75 * outer.sum() * len(inner):
        return near[:0]
    return near[distances < _reach(noise, steps.duration[near], within)]
