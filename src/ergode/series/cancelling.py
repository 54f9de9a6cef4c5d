"""Count the jumps that cancel within a step, as a birth and a death do.

The chance of standing still misses them. But a step is a compound Poisson sum, whose expected number of terms
is minus the mean logarithm of its characteristic function.
"""

import numpy as np
from scipy import fft

_SIZES = 64  # Changes wrap around beyond this many units, in both of the rates that are compared.


def corrected(
    rate: np.ndarray, error: np.ndarray, units: np.ndarray, spacing: float, bins: np.ndarray, kept: np.ndarray
) -> tuple[np.ndarray, ...]:
    """The rate, its error and its possible bias in the `kept` bins, from what standing still gives.

    If a wave is too faint for so few steps, the rate is only a lower bound, and its bias has no limit.
    """
    table = np.bincount(bins * _SIZES + units.astype(int) % _SIZES, minlength=(bins.max() + 1) * _SIZES)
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
    doubt = np.where((power < 4 / count).any(axis=1), np.inf, 0.7 * number * varying)  # Of second order.
    return (number + varying) / spacing, np.sqrt(error**2 + (new - old).clip(0) / spacing**2), doubt / spacing
