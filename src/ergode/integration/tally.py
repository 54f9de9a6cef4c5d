"""Totals over the points of a run, and the estimate and error that follow from them."""

import functools
import math
from dataclasses import dataclass

import numpy as np

from ergode.integration.kernel import REPLICATES
from ergode.integration.tails import tail_index

_PEAKS_KEPT = 768
# Fewer points than this cannot show how much the integrand varies.
FEWEST_HITS = 24
_ROUNDING = 4 * np.finfo(float).eps


@dataclass(frozen=True, eq=False)
class Tally:
    """Arrays begin with the component. Sums and peaks are in units of exp(`scale`).

    `peaks` holds the largest magnitudes among those that are the largest of their block.
    """

    count: int
    scale: np.ndarray
    sums: np.ndarray
    magnitude: np.ndarray
    hits: np.ndarray
    peaks: np.ndarray
    blocks: int

    @classmethod
    def of_lanes(cls, count: int, rows: np.ndarray, on_log_scale: bool) -> "Tally":
        """From the kernel's buffer "sums", (row, component, lane)."""
        sums, magnitudes, peaks, hits = rows
        scale = np.zeros(len(sums))
        if on_log_scale:
            scale = np.maximum(peaks.max(axis=1), np.finfo(float).min)
            peaks = np.exp(peaks - scale[:, None])
            sums = magnitudes = sums * peaks
        with np.errstate(over="ignore", invalid="ignore"):  # The run reports overflow.
            by_replicate, magnitude = (
                sums.reshape(len(sums), -1, REPLICATES).sum(axis=1),
                magnitudes.sum(axis=1),
            )
        return cls(
            count,
            scale,
            by_replicate,
            magnitude,
            hits.sum(axis=1),
            _largest(peaks),
            peaks.shape[1],
        )

    def __add__(self, other: "Tally") -> "Tally":
        scale = np.maximum(self.scale, other.scale)
        own, theirs = np.exp(self.scale - scale)[:, None], np.exp(other.scale - scale)[:, None]
        return Tally(
            self.count + other.count,
            scale,
            self.sums * own + other.sums * theirs,
            self.magnitude * own[:, 0] + other.magnitude * theirs[:, 0],
            self.hits + other.hits,
            _largest(np.concatenate([self.peaks * own, other.peaks * theirs], axis=1)),
            self.blocks + other.blocks,
        )

    @functools.cached_property
    def mean(self) -> np.ndarray:
        return self.sums.sum(axis=1) / self.count

    @functools.cached_property
    def fewest_hits(self) -> float:
        """Of the components that have any."""
        return float(self.hits.min(where=self.hits > 0, initial=math.inf))

    @property
    def size(self) -> np.ndarray:
        """The integral of the magnitude."""
        return self.magnitude / self.count

    @functools.cached_property
    def spread(self) -> np.ndarray:
        """The standard error of the mean, from the spread of the replicates."""
        counts = self.count // REPLICATES + (np.arange(REPLICATES) < self.count % REPLICATES)
        unit = np.where(self.magnitude > 0, self.magnitude, 1.0)  # Squares could overflow.
        residuals = (self.sums - self.mean[:, None] * counts) / unit[:, None]
        relative = np.sqrt((residuals**2).sum(axis=1) * (REPLICATES / (REPLICATES - 1)))
        return np.maximum(relative, _ROUNDING) * self.size

    @functools.cached_property
    def tail(self) -> np.ndarray:
        """The tail index of the weights, or 0 where the largest are too small to sway the error."""
        indices = np.zeros(len(self.peaks))
        top = self.peaks[:, -max(self.blocks // 3, 1) :]
        sway = (top[:, -1] - top[:, -REPLICATES:][:, 0]) / self.count
        for component in (sway > 0.25 * self.spread).nonzero()[0]:
            indices[component] = tail_index(top[component][top[component] > 0])
        return indices

    @functools.cached_property
    def heaviest_tail(self) -> float:
        return float(self.tail.max())

    def stderr(self, has_steps: bool) -> np.ndarray:
        """The spread, widened where it is known to run low."""
        # Under a heavy tail, most samples lack the rare large weights, and so look steadier than they are.
        error = self.spread
        if self.heaviest_tail > 0:
            error = error * (1 + 2 * self.tail.clip(0, 2) + 4 * (self.tail - 0.5).clip(0, 2))
        if has_steps:  # Replicates can agree by chance on how many points lie beyond a step.
            error = np.hypot(
                error, np.minimum(self.peaks[:, -1] / self.count, 4 * self.size / np.maximum(self.hits, 1))
            )
        return error

    @property
    def merit(self) -> float:
        """The worst relative error, by which two ways of sampling are compared."""
        seen = self.magnitude > 0
        return float((self.stderr(False)[seen] / self.size[seen]).max()) if seen.any() else math.inf


def _largest(peaks: np.ndarray) -> np.ndarray:
    return np.sort(peaks, axis=1)[:, -_PEAKS_KEPT:]
