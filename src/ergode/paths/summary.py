"""Means and variances over paths, taken chunk by chunk and merged."""

import functools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ergode.engine.cuda.driver import Gpu
from ergode.engine.expression import FLOAT, INT, Expression, cast, where
from ergode.engine.kernel import Kernel
from ergode.engine.lanes import Buffer, Variable, across, argument, masked, span, when

# Enough to keep the lanes or a GPU's memory busy, and few enough that NumPy soon adds them up.
_PARTIAL_SUMS, _PARTIAL_SUMS_ON_GPU = 64, 2**15
WIDTH, PARTS = 16, 4


@functools.cache
def _summing_kernel(dtype: np.dtype) -> Kernel:
    """Each lane sums one column over every so many paths, so that neighbours read neighbouring entries.

    Measured from the first path, values that are all alike have no spread at all, not even by rounding.
    """

    def describe() -> None:
        columns, lanes, values = argument("columns", INT), argument("lanes", INT), Buffer("values", dtype)
        with across(0, lanes) as lane:
            first, sums, squares = cast(values[lane % columns], FLOAT), Variable(0.0), Variable(0.0)
            size = argument("size", INT)
            with span(0, size, lanes) as offset, masked(lane + offset < size):
                shifted = values[lane + offset] - first
                sums.value += shifted
                squares.value += shifted * shifted
            Buffer("sums")[lane], Buffer("sums")[lane + lanes] = sums.value, squares.value

    return Kernel(describe)


class Totals:
    """Inside a kernel of `WIDTH` lanes in lock step: sums and sums of squares of the outputs, in parts."""

    def __init__(self) -> None:
        self.is_first_round, self.counts = Variable(True, uniform=True), Variable(True)

    def add(self, output: str, place: Expression, value: Expression) -> None:
        origins, totals = Buffer(f"origins of {output}"), Buffer(f"totals of {output}")
        with when(self.is_first_round.value, rare=True):
            origins[place] = value
        shifted = where(self.counts.value, value - origins[place], 0.0)
        totals.accumulate(2 * place * PARTS, shifted)
        totals.accumulate((2 * place + 1) * PARTS, shifted * shifted)


class Moments(NamedTuple):
    """Over a first axis: the number of values, their mean and their summed squared deviations."""

    count: int  # type: ignore[assignment]
    mean: np.ndarray
    squares: np.ndarray

    @classmethod
    def of(cls, values: Any, gpu: Gpu | None = None) -> "Moments":
        """With `gpu`, the values are there, and only sums come back."""
        count, shape, columns = values.shape[0], values.shape[1:], math.prod(values.shape[1:])
        if not count * columns:
            return cls(count, np.zeros(shape), np.zeros(shape))
        groups = min(max((_PARTIAL_SUMS_ON_GPU if gpu else _PARTIAL_SUMS) // columns, 1), count)
        fetch: Callable[[Any], np.ndarray] = gpu.download if gpu else np.asarray
        partial, lanes = (gpu or np).empty((2, groups, columns), float), groups * columns
        arguments = {"columns": columns, "lanes": lanes, "size": count * columns, "values": values}
        kernel = _summing_kernel(values.dtype).on("cuda" if gpu else "cpu")
        kernel.launch({**arguments, "sums": partial}, lanes, 1 if gpu else WIDTH)
        return cls.from_sums(count, fetch(values[:1])[0], *fetch(partial).sum(axis=1).reshape(2, *shape))

    @classmethod
    def from_sums(cls, count: int, origin: np.ndarray, sums: np.ndarray, squares: np.ndarray) -> "Moments":
        return cls(count, origin + sums / count, np.maximum(squares - sums * sums / count, 0))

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
    def of(cls, rows: Mapping[str, Any], times: np.ndarray, gpu: Gpu | None = None) -> "Summary":
        moments = {name: Moments.of(rows[name], gpu) for name in ("counts", "reals")}
        if "stop_times" not in rows:
            return cls(moments, np.zeros(0))
        stop_times = gpu.download(rows["stop_times"]) if gpu else rows["stop_times"]
        stop_times = stop_times[~np.isnan(stop_times)]
        stopped = np.bincount(np.searchsorted(times, stop_times), minlength=len(times)).cumsum()
        return cls(moments | {"stop_times": Moments.of(stop_times)}, stopped)

    def merged(self, other: "Summary") -> "Summary":
        moments = {name: each.merged(other.moments[name]) for name, each in self.moments.items()}
        return Summary(moments, self.stopped + other.stopped)
