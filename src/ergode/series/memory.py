"""The error of a mean where correlations decay as a power of the lag, so that no sum of them is complete.

The spectrum of such a series rises as frequency^(-2 d) all the way down. That of a series with a slow part
rises too, but levels off. Whittle's likelihood tells the two apart, and the power law is then extrapolated.
"""

import math
from collections.abc import Callable

import numpy as np
from scipy import fft

_FEWEST_POINTS, _MOST_POINTS = 100, 12_000
_RISE = 2.0  # Standard errors of d among the lowest frequencies, below which no fit is tried.
_POWERS = np.append(np.arange(0, 0.46, 0.015), [0.6, 0.8, 1.0])  # d. The last is an exponential decay.
_OVER_FLAT, _OVER_EXPONENTIAL, _UNDER_BEST = 6.0, 3.0, 3.0  # What a power law needs, in log-likelihood.
# The leads in log-likelihood over two decays at which a power law starts to count, and counts in full.
# The narrow band is a second try, and leaves out the frequencies that would expose two decays.
_WIDE_LEADS, _NARROW_LEADS = (-2.0, 2.0), (0.0, 4.0)


def steps_by_power_law(scores: np.ndarray, steps: float) -> tuple[float, float]:
    """The size times the variance of the mean, and its relative error. Zeros unless the memory is long.

    `scores` is (paths, points), and `steps` is the same figure as the sum of correlations gives it.
    """
    (paths, points), block = scores.shape, -(-scores.size // _MOST_POINTS)
    count, independent = points // block, points / steps
    if count < _FEWEST_POINTS:
        return 0.0, 0.0
    sums = np.einsum("pcb->pc", scores[:, : count * block].reshape(paths, count, block))
    modes = fft.rfft(sums)[:, 1 : count // 5]
    periodogram = (modes.real**2 + modes.imag**2).sum(axis=0) / scores.size
    lowest = periodogram[: int(min(max(independent / 4, 16), 400))]
    logs = np.log(np.arange(1, len(lowest) + 1))
    if (
        not (logs.mean() - logs) @ lowest
        > _RISE * logs.std() * math.sqrt(len(lowest) / paths) * lowest.mean()
    ):
        return 0.0, 0.0
    # A power law that begins only beyond some faster decay shows in the lower frequencies alone.
    narrow = periodogram[: int(max(1.5 * independent, 40))]
    return (
        _power_law(periodogram, paths, steps, _WIDE_LEADS)
        or _power_law(narrow, paths, steps, _NARROW_LEADS)
        or (0.0, 0.0)
    )


def _power_law(
    periodogram: np.ndarray, paths: int, steps: float, leads: tuple[float, float]
) -> tuple[float, float] | None:
    """`steps` moved towards a power law's figure as far as the evidence goes, and the relative error."""
    likelihoods, levels = _fits(periodogram, paths, _power_laws)
    plain = likelihoods[:-3, 0, 0]
    best = int(plain.argmax())
    exponential = likelihoods[-1]
    rivals = plain[0] + _OVER_FLAT, exponential[:, 0].max() + _OVER_EXPONENTIAL, exponential.max()
    if plain[best] <= max(*rivals, likelihoods.max() - _UNDER_BEST):
        return None
    # Near a tie, all or nothing would make the error several times too large or too small.
    lead = plain[best] - _fits(periodogram, paths, _two_decays)[0].max()
    weight = np.interp(lead, leads, (0, 1))
    if not weight:
        return None
    power = _POWERS[best]
    # The integral of the spectrum against Fejér's kernel, over its value at the lowest frequency.
    factor = (2 * np.pi) ** (2 * power) * math.gamma(1 - 2 * power) * np.sinc(power) / (1 + 2 * power)
    slope = math.log(len(periodogram)) + 1 / (1 - 2 * power)  # Half that of the answer's logarithm in d.
    weighted = steps * (factor * levels[best, 0, 0] / steps) ** weight
    return weighted, slope / math.sqrt(paths * len(periodogram))


def _fits(periodogram: np.ndarray, paths: int, family: Callable) -> tuple[np.ndarray, np.ndarray]:
    """The log-likelihood and best level of each shape that `family` gives for the squared frequencies."""
    count = len(periodogram)
    edges = np.unique(np.geomspace(1, count + 1, 30).round().astype(int)) - 1
    shapes = family((edges[:-1] + 1) * edges[1:], count)
    levels = (1 / shapes) @ np.add.reduceat(periodogram, edges[:-1]) / count
    return -paths * (np.log(shapes) @ np.diff(edges) + count * np.log(levels)), levels


def _power_laws(squares: np.ndarray, count: int) -> np.ndarray:
    """(frequency² + corner²)^-d + floor, by d, corner and floor."""
    corners = np.append(0, np.geomspace(1, count, 16))
    shapes = (squares + corners[:, None, None] ** 2) ** -_POWERS[:, None, None, None]
    return shapes + np.append(0, np.geomspace(0.003, 1, 12))[:, None] * shapes[..., :1]


def _two_decays(squares: np.ndarray, count: int) -> np.ndarray:
    """A slow exponential decay beneath a fast one, which passes for a power law over a decade or two."""
    decays = 1 / (1 + squares / np.geomspace(2, 2 * count, 28)[:, None] ** 2)
    slow, fast = np.triu_indices(len(decays), 4)
    return decays[slow] + np.geomspace(0.003, 1, 20)[:, None, None] * decays[fast]
