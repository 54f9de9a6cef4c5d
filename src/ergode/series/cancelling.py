"""Count the jumps that cancel within a step, as a birth and a death do.

The chance of standing still misses them. But a step is a compound Poisson sum, whose expected number of terms
is minus the mean logarithm of its characteristic function.
"""

import numpy as np
from scipy import fft

from ergode.series.binning import Steps

_SIZES = 64  # Changes wrap around beyond this many units, in both of the rates that are compared.


def corrected(
    rate: np.ndarray, error: np.ndarray, steps: Steps, bins: np.ndarray, kept: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The rate and its error in the `kept` bins, from those that standing still gives."""
    spacing, units = steps.duration[0], _units(steps.change)
    if units is None or np.ptp(steps.duration) > 1e-6 * spacing:
        return rate, error
    table = np.bincount(bins * _SIZES + units % _SIZES, minlength=(bins.max() + 1) * _SIZES)
    table = table.reshape(-1, _SIZES)[kept]
    count = table.sum(axis=1, keepdims=True)
    waves = fft.fft(chances := table / count)
    power = abs(waves) ** 2 + (1 - abs(waves) ** 2) / count  # This offsets the bias of a noisy logarithm.
    once, twice = (np.maximum((waves**n).mean(axis=1, keepdims=True).real, 1 / count) for n in (1, 2))
    number = np.maximum(-np.log(power).mean(axis=1), -2 * np.log(once[:, 0])) / 2
    # What remains, had the steps been independent, is the effect of a rate that varies with the state.
    varying = rate * spacing + (2 * np.log(once) - np.log(twice) / 2)[:, 0]
    new, old = (
        (chances * fft.ifft(each).real ** 2).sum(axis=1) / count[:, 0]
        for each in (waves / power, 2 / once - waves.conj() / twice)
    )
    # Two biases remain: one of second order, and one from waves that are too faint for so few steps.
    doubt = number * np.hypot(0.7 * varying, (power < 4 / count).mean(axis=1) / 2)
    return (number + varying) / spacing, np.sqrt(error**2 + ((new - old).clip(0) + doubt**2) / spacing**2)


def _units(change: np.ndarray) -> np.ndarray | None:
    """The changes as whole multiples of the least. None if they are not, or are all of one sign."""
    if not change.min() < 0 < change.max():
        return None
    sizes = abs(change)
    if sizes.max() > 1e9 * (least := sizes.min(where=sizes > 0, initial=np.inf)):
        return None
    whole = np.rint(units := change / least)
    return whole.astype(int) if abs(units - whole).max() < 1e-6 else None
