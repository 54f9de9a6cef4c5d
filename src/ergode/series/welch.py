"""Welch's spectrum of a stationary series of shape (paths, points), with its errors."""

import math

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy import fft

from ergode.series.stationary import FEWEST_POINTS

_SEGMENTS = 32
_CACHED_POINTS = 1 << 16
_NEIGHBOURS = 16  # Frequencies that share one measure of how much the stretches differ.


def default_segment(paths: int, points: int) -> int:
    """The longest segment that leaves enough of them to average."""
    return min(points, max(FEWEST_POINTS, 2 * math.isqrt(points), 2 * paths * points // (_SEGMENTS + paths)))


def spectrum(values: np.ndarray, step: float, segment: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Frequencies, Welch's one-sided density and its error. SciPy's own is slow with many segments."""
    window, deviations = np.sin(np.pi / segment * np.arange(segment)) ** 2, values - values.mean()
    stretches = sliding_window_view(deviations, segment, axis=1)[:, :: segment - segment // 2]
    (paths, segments), unit = stretches.shape[:2], abs(deviations[:, ::64]).max() or 1.0
    power, squares = _sums_of_powers(stretches, window / unit)  # Fourth powers of the values could overflow.
    count, normal = paths * segments, np.ones(len(power))
    normal[[0] if segment % 2 else [0, -1]] = 2  # Their transforms are real.
    # Hann windows that overlap by half have periodograms with correlation 1/36.
    share = np.sqrt(normal * _bursts(power, squares, normal, count) * (1 + (1 - 1 / segments) / 18) / count)
    density = power * (2 * step * unit**2 / (window @ window * count))
    # An average that is low by chance would have a low error too.
    return (
        fft.rfftfreq(segment, step),
        density,
        np.hypot(density * share * (1 + 2 * share**2), _blur(density, share)),
    )


def _sums_of_powers(stretches: np.ndarray, window: np.ndarray) -> np.ndarray:
    """Of the periodograms, and of their squares."""
    paths, segments, segment = stretches.shape
    across, sums = max(_CACHED_POINTS // segment, 1), np.zeros((2, segment // 2 + 1))
    down = max(across // segments, 1)
    for path, first in np.ndindex(-(-paths // down), -(-segments // across)):
        some = stretches[path * down : (path + 1) * down, first * across : (first + 1) * across]
        parts = fft.rfft(some * window).view(float)
        parts *= parts
        power = parts[..., ::2] + parts[..., 1::2]
        sums += np.einsum("psf->f", power), np.einsum("psf,psf->f", power, power)
    return sums


def _bursts(power: np.ndarray, squares: np.ndarray, normal: np.ndarray, count: int) -> np.ndarray:
    """How many times more the stretches differ than a normal series' do, as they do with rare events."""
    ratios = ((count + normal) * squares / (power**2 + np.finfo(float).tiny) - 1) / normal
    firsts = np.arange(0, max(len(power) - _NEIGHBOURS // 2, 1), _NEIGHBOURS)
    sizes = np.diff(firsts, append=len(power))
    return np.repeat(np.add.reduceat(ratios, firsts) / sizes, sizes).clip(1)


def _blur(density: np.ndarray, share: np.ndarray) -> np.ndarray:
    """How much the window lowers a peak and fills a trough: a share of the second difference, beyond chance.

    A peak as narrow as the window's own, whose neighbours are a quarter of it, may be of any height, and
    they owe all their power to it.
    """
    padded = np.concatenate([density[1:2], density, density[-2:-1]])
    bend = 2 * density - padded[:-2] - padded[2:]
    bend = np.sign(bend) * (abs(bend) - 1.5 * share * density).clip(0)
    sharpness, lost = bend.clip(0) / (density + np.finfo(float).tiny), bend.clip(0)
    spilt = np.convolve(lost, [0.25, 0, 0.25])[1:-1]
    # What spills into a frequency is at most all that it holds.
    filled = np.minimum(np.maximum(-bend / 3, spilt), density)
    return np.maximum(lost / 3 / (1 - 1.5 * sharpness).clip(0.25, 1), filled)
