"""The exact likelihood of a linear Gaussian process, in any number of variables and with any gaps."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ergode.filtering.linear import accumulated, integrated
from ergode.filtering.observations import distinct_gaps
from ergode.filtering.structure import Prepared
from ergode.fitting.transitions import Record, Route, Setting

_MOST_POOLED_LENGTHS = 64
_LOG_TWO_PI = math.log(2 * math.pi)


class LinearGaussian(Route):
    """`coefficients` are each variable's slopes and then its level, and after those the covariances.

    In discrete time they give the next mean. Where `logged`, the equations are those of the logarithm.
    """

    def __init__(
        self, record: Record, coefficients: Prepared, logged: Sequence[bool], discrete: bool
    ) -> None:
        self._size, self._discrete, self._coefficients = len(logged), discrete, coefficients
        self._values = np.where(logged, np.log(abs(record.values.T)), record.values.T)
        seen, anchored = ~np.isnan(self._values), np.zeros(len(record.times), bool)
        anchored[record.complete] = True
        used = np.flatnonzero(seen.any(axis=1) | discrete)
        # Each row is predicted from the last complete one of its series, `depth` rows before.
        order = np.arange(len(used))
        anchor = np.append(-1, np.maximum.accumulate(np.where(anchored[used], order, -1))[:-1])
        order = order[(anchor >= 0) & (record.series[used[anchor]] == record.series[used])]
        self._after, self._before, depth = used[order], used[order - 1], order - anchor[order]
        self._informative = seen[self._after].any(axis=1)
        self.rows = self._after[self._informative]
        self._layers = np.split(np.argsort(depth, kind="stable"), np.cumsum(np.bincount(depth))[1:-1])
        self._constant = -np.nansum(_LOG_TWO_PI / 2 + self._values[self._after] * logged, axis=1)
        # A variable with a logarithm cannot reach 0, or pass it.
        crosses = record.values[:, self._after] * record.values[:, used[anchor[order]]] <= 0
        self._constant[crosses[np.array(logged)].any(axis=0)] = -np.inf
        lengths = record.times[self._after] - record.times[self._before]
        self._lengths, self._kind = distinct_gaps(lengths, record.times.max())
        self._counts = np.bincount(self._kind)
        self._is_complete, self._total_constant = bool(seen[self._after].all()), self._constant.sum()
        self._pooled = self._pool() if self._is_complete else None

    def _pool(self) -> np.ndarray | None:
        """For each length, a few rows with the same sums of squares as all its (start, 1, end)."""
        if not 0 < len(self._lengths) <= _MOST_POOLED_LENGTHS:
            return None
        table = np.column_stack(
            [self._values[self._before], np.ones(len(self._kind)), self._values[self._after]]
        )
        pooled = np.zeros((len(self._lengths), table.shape[1], table.shape[1]))
        for kind, rows in enumerate(pooled):
            triangle = np.linalg.qr(table[self._kind == kind], mode="r")
            rows[: len(triangle)] = triangle
        return pooled.mT

    def _laws(self, setting: Setting) -> tuple[np.ndarray, np.ndarray]:
        numbers, size = np.array(self._coefficients(setting.values())), self._size
        drift, covariance = (
            numbers[: -size * size].reshape(size, -1),
            numbers[-size * size :].reshape(size, -1),
        )
        if self._discrete:
            return drift[None], covariance[None]
        moves, shifts, spreads = integrated(drift[:, :-1], drift[:, -1], covariance, self._lengths)
        return np.concatenate([moves, shifts[..., None]], axis=2), spreads

    def log_likelihood(self, setting: Setting) -> float:
        if self._size == 1 and self._is_complete:
            return self._of_one_variable(*self._coefficients(setting.values()))
        if self._pooled is None:
            return super().log_likelihood(setting)
        mean, spread = self._laws(setting)
        root = np.linalg.cholesky(spread)
        noise = np.linalg.solve(root, self._pooled[:, -self._size :] - mean @ self._pooled[:, : -self._size])
        scales = (self._counts @ np.log(root.diagonal(0, 1, 2))).sum()
        return self._total_constant - np.vdot(noise, noise) / 2 - scales

    def _of_one_variable(self, slope: Any, level: Any, variance: Any) -> float:
        """Without matrices, whose overhead would be most of the cost."""
        length, count, rows = self._plain_rows
        if not self._discrete:
            level, variance = level * accumulated(slope, length), variance * accumulated(2 * slope, length)
            slope = np.exp(slope * length)
        squares = sum([(end - slope * start - level * one) ** 2 for start, one, end in rows])
        terms = squares / variance + count * np.log(variance)
        return self._total_constant - (terms.sum() if terms.ndim else terms) / 2

    @functools.cached_property
    def _plain_rows(self) -> tuple[Any, Any, Any]:
        """The length, the count and the rows (start, 1, end): numbers, or arrays if the lengths differ."""
        if self._pooled is None:
            return (
                self._lengths[self._kind],
                1,
                [(self._values[self._before, 0], 1.0, self._values[self._after, 0])],
            )
        if len(self._lengths) > 1:
            return self._lengths, self._counts, self._pooled.transpose(2, 1, 0)
        return self._lengths[0], float(self._counts[0]), self._pooled[0].T.tolist()

    def log_densities(self, setting: Setting) -> np.ndarray:
        """A Kalman filter without observation noise, on all the stretches between complete rows at once."""
        means, spreads = self._laws(setting)
        state, result = self._values.copy(), self._constant.copy()
        doubt = np.zeros((len(state), self._size, self._size))
        for depth, layer in enumerate(self._layers):
            before, after, kind = self._before[layer], self._after[layer], self._kind[layer]
            affine, spread, observed = means[kind], spreads[kind], self._values[after]
            kept = affine[:, :, :-1]
            mean = np.einsum("nij,nj->ni", kept, state[before]) + affine[:, :, -1]
            if depth:
                spread += kept @ doubt[before] @ kept.mT
            result[layer] += _observe(mean, spread, observed)
            state[after], doubt[after] = np.where(np.isnan(observed), mean, observed), spread
        return result[self._informative]


def _observe(mean: np.ndarray, spread: np.ndarray, observed: np.ndarray) -> np.ndarray:
    """Condition on one variable after another, in place. Gives the log density but for its constant."""
    result = np.zeros(len(mean))
    for axis, values in enumerate(observed.T):
        seen = ~np.isnan(values)
        variance = np.where(seen, spread[:, axis, axis], 1.0)
        residual = np.where(seen, values - mean[:, axis], 0.0)
        result -= (np.log(variance) + residual * residual / variance) / 2
        gain = spread[:, axis] * (seen / variance)[:, None]
        mean += gain * residual[:, None]
        spread -= gain[:, :, None] * spread[:, None, axis]
    return result
