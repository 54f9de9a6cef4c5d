"""Means and variances over paths, taken chunk by chunk and merged."""

import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ergode.engine.cuda.driver import DeviceArray, Gpu
from ergode.engine.expression import FLOAT, INT, cast
from ergode.engine.kernel import Kernel
from ergode.engine.lanes import Buffer, Variable, across, argument, span
from ergode.engine.runner import Arrays

# Enough threads to keep a GPU's memory busy, and few enough that the host soon adds up their sums.
_PARTIAL_SUMS = 2**15


@functools.cache
def _summing_kernel(dtype: np.dtype) -> Kernel:
    """Each lane sums one column over every so many paths, so that neighbours read neighbouring entries."""

    def describe() -> None:
        columns, lanes, values = argument("columns", INT), argument("lanes", INT), Buffer("values", dtype)
        with across(0, lanes) as lane:
            first, sums, squares = cast(values[lane % columns], FLOAT), Variable(0.0), Variable(0.0)
            with span(lane, argument("size", INT), lanes) as place:
                shifted = values[place] - first
                sums.value += shifted
                squares.value += shifted * shifted
            Buffer("sums")[lane], Buffer("sums")[lane + lanes] = sums.value, squares.value

    return Kernel(describe).on("cuda")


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
        return cls._from_sums(values.shape, flat[0], sums, squares)

    @classmethod
    def on_gpu(cls, gpu: Gpu, values: DeviceArray) -> "Moments":
        paths, columns = values.shape[0], math.prod(values.shape[1:])
        groups = min(max(_PARTIAL_SUMS // max(columns, 1), 1), paths)
        partial, lanes = gpu.empty((2, groups, columns), float), groups * columns
        sizes = {"columns": columns, "lanes": lanes, "size": paths * columns}
        if columns:
            _summing_kernel(values.dtype).launch({**sizes, "values": values, "sums": partial}, lanes)
        return cls._from_sums(
            values.shape, gpu.download(values[:1]).ravel(), *gpu.download(partial).sum(axis=1)
        )

    @classmethod
    def _from_sums(
        cls, shape: tuple[int, ...], first: np.ndarray, sums: np.ndarray, squares: np.ndarray
    ) -> "Moments":
        mean, squares = first + sums / shape[0], np.maximum(squares - sums * sums / shape[0], 0)
        return cls(shape[0], mean.reshape(shape[1:]), squares.reshape(shape[1:]))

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

    @classmethod
    def on_gpu(cls, gpu: Gpu, rows: Mapping[str, DeviceArray], times: np.ndarray) -> "Summary":
        """Only the stop times, one number for each path, come back to the host."""
        stops = cls.of({name: gpu.download(rows[name]) for name in rows.keys() & {"stop_times"}}, times)
        moments = {name: Moments.on_gpu(gpu, rows[name]) for name in ("counts", "reals")}
        return cls(moments | stops.moments, stops.stopped)

    def merged(self, other: "Summary") -> "Summary":
        moments = {name: each.merged(other.moments[name]) for name, each in self.moments.items()}
        return Summary(moments, self.stopped + other.stopped)
