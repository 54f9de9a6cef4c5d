"""Means and variances over paths, taken chunk by chunk and merged."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ergode.engine.runner import Arrays


class Moments(NamedTuple):
    """Over a first axis: the number of values, their mean and their summed squared deviations."""

    count: int  # type: ignore[assignment]
    mean: np.ndarray
    squares: np.ndarray

    @classmethod
    def of(cls, values: np.ndarray) -> "Moments":
        if not len(values):
            return cls(0, np.zeros(values.shape[1:]), np.zeros(values.shape[1:]))
        # Measured from the first path, values that are all alike have no spread at all, not even by rounding.
        flat = values.reshape(len(values), -1)
        if flat.shape[1] < 16:  # NumPy is slow over a short last axis.
            flat = np.asfortranarray(flat)
        shifted = np.subtract(flat, flat[0], dtype=float)
        sums, squares = shifted.sum(axis=0), np.einsum("ij,ij->j", shifted, shifted)
        mean, squares = flat[0] + sums / len(flat), np.maximum(squares - sums * sums / len(flat), 0)
        return cls(len(flat), mean.reshape(values.shape[1:]), squares.reshape(values.shape[1:]))

    def merged(self, other: "Moments") -> "Moments":
        count = self.count + other.count
        shift, share = other.mean - self.mean, other.count / max(count, 1)
        return Moments(
            count, self.mean + shift * share, self.squares + other.squares + shift**2 * (self.count * share)
        )

    def statistics(self) -> dict[str, np.ndarray]:
        missing = np.full_like(self.mean, np.nan)
        sd = np.sqrt(self.squares / (self.count - 1)) if self.count > 1 else missing
        return {
            "mean": self.mean if self.count else missing,
            "sd": sd,
            "stderr": sd / np.sqrt(max(self.count, 1)),
        }


@dataclass(frozen=True)
class Summary:
    """`moments` has the outputs of a kernel; `stopped` counts the paths that had stopped by each time."""

    moments: dict[str, Moments]
    stopped: np.ndarray

    @classmethod
    def of(cls, rows: Arrays, times: np.ndarray) -> "Summary":
        stop_times = rows.get("stop_times", np.empty(0))
        stop_times = stop_times[~np.isnan(stop_times)]
        moments = {
            name: Moments.of(stop_times if name == "stop_times" else values) for name, values in rows.items()
        }
        return cls(moments, np.bincount(np.searchsorted(times, stop_times), minlength=len(times)).cumsum())

    def merged(self, other: "Summary") -> "Summary":
        moments = {name: each.merged(other.moments[name]) for name, each in self.moments.items()}
        return Summary(moments, self.stopped + other.stopped)
