"""VEGAS-style maps of the unit interval, one for each axis, that crowd points where the integrand matters.

A map is a quadratic spline, so its derivative is continuous. With the usual straight pieces, the weighted
integrand would jump at every knot, and Sobol points would lose most of their advantage.
"""

import functools
from dataclasses import dataclass

import numpy as np

BIN_BITS = 7
BINS = 2**BIN_BITS
# A bin's start, slope and bend.
COLUMNS = 3

# Control points lie at both ends and in the middle of each bin.
CONTROLS = np.concatenate([[0], (np.arange(BINS) + 0.5) / BINS, [1]])
_PIECES = 2
# Gaussian filters over the bins, by frequency, from none at all to one that leaves only the mean.
_FILTERS = np.exp(
    -0.5 * np.outer([0.6, 1.2, 2.5, 5, 10, 20, 40, 1e4], np.arange(BINS + 1) * np.pi / BINS) ** 2
)
_LEAST_SHARE = 1e-4
_STEEPEST = 0.7


@dataclass(frozen=True, eq=False)
class Map:
    """`controls` is (axis, control point), and `tapered` is (axis, end)."""

    controls: np.ndarray
    tapered: np.ndarray

    @classmethod
    @functools.lru_cache(maxsize=16)
    def flat(cls, axes: int) -> "Map":
        return cls(np.tile(CONTROLS, (axes, 1)), np.zeros((axes, 2), bool))

    @classmethod
    def against(cls, exponents: np.ndarray) -> "Map":
        """The map that cancels growth toward each (axis, end) as the distance to the power -exponent."""
        if not exponents.any():
            return cls.flat(len(exponents))
        low, high = 1 / (1 - np.minimum(exponents, _STEEPEST).T[..., None])
        rising, falling = CONTROLS**low, (1 - CONTROLS) ** high
        return cls(np.where(low * high > 1, rising / (rising + falling), CONTROLS), exponents > 0)

    @functools.cached_property
    def table(self) -> np.ndarray:
        """(axis, column, bin). At t along a bin, the map is start + slope*t + bend*t*t."""
        slopes = np.diff(self.controls)
        slopes[:, [0, -1]] *= 2
        starts = (self.controls[:, :-2] + self.controls[:, 1:-1]) / 2
        starts[:, 0] = 0
        return np.stack([starts, slopes[:, :-1], np.diff(slopes) / 2], axis=1)

    @functools.cached_property
    def is_bent(self) -> np.ndarray:
        return (self.controls != CONTROLS).any(axis=1)

    @functools.cached_property
    def is_flat(self) -> bool:
        return not self.buffers["mapped"].any()

    @functools.cached_property
    def buffers(self) -> dict[str, np.ndarray]:
        mapped = self.is_bent | self.tapered.any(axis=1)
        return {
            "map": self.table,
            "mapped": mapped.astype(np.int64),
            "tapered": self.tapered.astype(np.int64),
        }

    def refined(self, halves: np.ndarray) -> "Map":
        """The map that evens out squared weights, given their sums as (half of the sample, axis, bin)."""
        smooth, informative = _smoothed(halves)
        masses = np.repeat(np.sqrt(np.maximum(smooth, _LEAST_SHARE)), _PIECES, axis=1)
        start, slope, bend = self.table.transpose(1, 0, 2)[..., None]
        along = np.arange(_PIECES) / _PIECES
        edges = np.ones((len(masses), BINS * _PIECES + 1))
        edges[:, :-1] = (start + along * (slope + along * bend)).reshape(len(masses), -1)
        totals = np.zeros_like(edges)
        np.cumsum(_graded(masses, edges), axis=1, out=totals[:, 1:])
        controls = self.controls.copy()
        for axis in np.flatnonzero(informative):
            controls[axis, 1:-1] = np.interp(CONTROLS[1:-1] * totals[axis, -1], totals[axis], edges[axis])
        return Map(controls, self.tapered)


def _smoothed(halves: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each axis's histogram, of mean 1, under the filter with which each half best predicts the other.

    Noise in a map costs variance on every axis, so one that shows no structure is best left alone.
    """
    first, second = np.fft.rfft(np.concatenate([halves, halves[..., ::-1]], axis=-1))
    shared, own = (first * second.conj()).real, abs(first) ** 2 + abs(second) ** 2
    losses = np.einsum("ak,fk->af", own, _FILTERS**2) - 4 * np.einsum("ak,fk->af", shared, _FILTERS)
    # Structure must stand clear of the noise, or among many axes some would always seem to have it.
    losses[:, -1] -= 3 * (own - 2 * shared)[:, 1:9].mean(axis=1)
    best = losses.argmin(axis=1)
    smooth = np.fft.irfft((first + second) * _FILTERS[best])[:, :BINS]
    return smooth / smooth.mean(axis=1, keepdims=True), best < len(_FILTERS) - 1


def _graded(masses: np.ndarray, edges: np.ndarray) -> np.ndarray:
    """Add mass until bins widen only gradually away from the crowded places.

    Otherwise the fringe of a peak or a region would share a vast bin with empty space, and its rare, huge
    weights would spoil the error bar. The added points are wasted on every axis, so many axes get fewer.
    """
    growth = max(0.7, len(masses) / 8)
    widths = np.maximum(np.diff(edges), 1e-300)
    spacing = widths / masses * (masses.sum(axis=1, keepdims=True) / BINS)
    reach = growth * (edges[:, 1:] - widths / 2)
    rightward = reach + np.minimum.accumulate(spacing - reach, axis=1)
    leftward = np.minimum.accumulate((spacing + reach)[:, ::-1], axis=1)[:, ::-1] - reach
    limit = np.maximum(np.minimum(rightward, leftward), growth * widths / 2)  # Rounding could make it 0.
    return widths / np.minimum(spacing, limit)
