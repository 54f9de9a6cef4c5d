"""Running moments of independent samples, which merge without cancellation."""

import functools
from dataclasses import dataclass

import numpy as np

from ergode.integration.tails import tail_index

_PEAKS_KEPT = 1024
_FEWEST_TO_JUDGE = 256
_PLATEAU = 12


@dataclass(frozen=True, eq=False)
class Moments:
    """One entry for each component. `peaks` are the largest deviations among the largest of each block."""

    count: int
    mean: np.ndarray
    squares: np.ndarray
    size: np.ndarray
    peaks: np.ndarray

    @classmethod
    def of(cls, samples: np.ndarray) -> "Moments":
        """From (component, sample)."""
        # A centre that is exact for a constant keeps its variance at exactly 0.
        first, count = samples[:, :1], samples.shape[1]
        centre = first + (samples[:, :_PEAKS_KEPT] - first).mean(axis=1, keepdims=True)
        work = samples - centre
        shift = work.sum(axis=1) / count
        with np.errstate(over="ignore", invalid="ignore"):  # Values that large are refused later.
            squares = np.maximum(np.einsum("ij,ij->i", work, work) - count * shift**2, 0.0)
        blocks = min(count, 2 * _PEAKS_KEPT)
        peaks = np.abs(work, out=work)[:, : count - count % blocks].reshape(len(work), -1, blocks).max(axis=1)
        size = np.abs(samples, out=work).sum(axis=1) / count
        return cls(count, centre[:, 0] + shift, squares, size, np.sort(peaks)[:, -_PEAKS_KEPT:])

    def __add__(self, other: "Moments") -> "Moments":
        count, gap = self.count + other.count, other.mean - self.mean
        share = other.count / count
        return Moments(
            count,
            self.mean + share * gap,
            self.squares + other.squares + self.count * share * gap**2,
            self.size + share * (other.size - self.size),
            np.sort(np.concatenate([self.peaks, other.peaks], axis=1))[:, -_PEAKS_KEPT:],
        )

    @property
    def variance(self) -> np.ndarray:
        return self.squares / max(self.count - 1, 1)

    @property
    def is_dominated(self) -> bool:
        """Whether a handful of samples make up the variance, which then cannot be known well."""
        return self.count > _FEWEST_TO_JUDGE and bool(
            (20 * self.peaks[:, -1] ** 2 > self.squares)[self.squares > 0].any()
        )

    @functools.cached_property
    def tail(self) -> float:
        """The largest tail index, among the components whose extremes sway the variance."""
        sways = 500 * self.peaks[:, -1] ** 2 > self.squares
        if self.count > _FEWEST_TO_JUDGE:  # So many at one height are a rare event's, and not a long tail's.
            sways &= self.peaks[:, -_PLATEAU] < 0.9 * self.peaks[:, -1]
        return max((tail_index(peaks[-self.count // 16 :]) for peaks in self.peaks[sways]), default=0.0)
