"""What extrapolation from one step and two leaves in the coefficients, beyond the errors of chance.

Each function mends the limits where the bias is known, and widens the errors by what is not.
"""

from typing import NamedTuple

import numpy as np
from scipy import special

from ergode.series.binning import Steps

TRUSTED_HIDDEN_SHARE = 0.4  # Beyond it, the extrapolation of the sizes of jumps reads low.
_FAINTEST = 8  # Over the root of the number of steps: a memory that cannot be told from none.
# The relative remainder in the drift and the diffusion, over the departure from a linear drift's rates.
_CURVED = np.array([[1.0], [2.0]])
_LOCAL = 1.5  # The relative remainder in a bin, over the change that its own proportion makes in the factor.
_MIXING = 0.25  # The share of its start that a step forgets, once it reaches far enough to mix the bins.


class Measured(NamedTuple):
    """In each bin. From `limit` on, each has a row for the drift, the diffusion and the jump rate."""

    state: np.ndarray
    steps: np.ndarray
    limit: np.ndarray
    error: np.ndarray
    once: np.ndarray  # The rates over one step, and over two.
    twice: np.ndarray
    time: np.ndarray


def allow_for_relaxation(found: Measured) -> None:
    """For a series that visibly relaxes within a step.

    Under a linear drift the rates fall with the span in one proportion in every bin, which gives the whole
    remainder. How far a bin departs from that proportion shows how much of its own is still unknown. Long
    steps carry each departure into the other bins too.
    """
    limit, error, once, twice = (each[:2] for each in (found.limit, found.error, found.once, found.twice))

    def mean(values: np.ndarray) -> np.ndarray:
        return values @ found.steps[:, None] / found.steps.sum()

    squares, products = mean(once**2), mean(once * twice)
    if not squares[1]:
        return
    # A drift that is all noise has no proportion of its own, and takes the diffusion's.
    chance, own = 9 * mean(error**2), products[1] / squares[1]
    ratios = (products + chance * own) / (squares := squares + chance + np.finfo(float).tiny)
    faintest = min(_FAINTEST / np.sqrt(found.steps.sum()), 0.1)
    memory = np.clip(2 * ratios - 1, faintest, 1 - 1e-6)
    factor = _correction(memory)
    # Chance gives the departures about a quarter of the variance of the limits.
    departures = mean((twice - ratios * once) ** 2 - error**2 / 3).clip(0) / squares
    # The power is fitted to wells of several shapes, where bias far from a steep drift sets in abruptly.
    shared = _CURVED * np.sqrt(departures.max()) * min((1 - memory[1, 0]) / _MIXING, 1) ** 4
    local = _LOCAL * (_correction(_local_memory(found, ratios[1, 0]).clip(faintest, 2)) - factor[1])
    unknown = np.hypot(shared, local) * np.sqrt((limit**2 + mean(limit**2)) / 2)
    doubt = np.hypot((factor - 1) * limit / 3, unknown)
    # Once a step forgets its start, any faster process would look the same.
    error[:] = np.where(memory > faintest, np.hypot(factor * error, doubt), np.inf)
    limit *= factor


def _correction(memory: np.ndarray) -> np.ndarray:
    """The true rate over the extrapolated one, under a linear drift whose steps keep `memory` of it."""
    return 2 / (special.exprel(np.log(memory)) * (3 - memory))


def _local_memory(found: Measured, common_ratio: float) -> np.ndarray:
    """By each bin's own diffusion, since a drift has zeros. Bins of few steps lean on the common ratio."""
    once, twice, chance = found.once[1], found.twice[1], 9 * found.error[1] ** 2 + np.finfo(float).tiny
    return 2 * (once * twice + chance * common_ratio) / (once**2 + chance) - 1


def allow_for_measurement(found: Measured, steps: Steps, measurement_sd: float) -> None:
    """With errors of measurement the limits rest on the second step, which leaves a bias of first order.

    By its middle the mean has relaxed for a step and a half, and the variance twice as far. The errors also
    blur the state on which all is conditioned.
    """
    spread = steps.start.var()
    relaxed = np.average(found.limit[1], weights=found.steps) * steps.duration.mean() / (2 * spread)
    shares = np.expm1(np.array([[1.5], [3.0]]) * np.clip(relaxed, 0, 1) + min(measurement_sd**2 / spread, 1))
    found.error[:2] = np.hypot(found.error[:2], shares * found.limit[:2])


def allow_for_hidden_jumps(found: Measured, share: float, doubt: np.ndarray, noise: np.ndarray) -> None:
    """`share` of the jumps are inferred and not seen. `doubt` is in their number, and `noise` their squares.

    They pass for diffusion. And the more there are, the further the law of their sizes is extrapolated.
    """
    rate = np.hypot(doubt / found.time[2], 4 * max(share - TRUSTED_HIDDEN_SHARE, 0) * found.limit[2])
    found.error[1:] = np.hypot(found.error[1:], [noise / found.time[1], rate])
