"""The exact likelihood of a linear Gaussian process, in any number of variables and with any gaps."""

import math
from collections.abc import Sequence

import numpy as np

from ergode.engine.expression import Expression
from ergode.fitting.closed_forms import accumulated
from ergode.fitting.transitions import Constants, Record, Route, Setting

_TAYLOR_TERMS = 18
_MOST_POOLED_LENGTHS = 64
_LOG_TWO_PI = math.log(2 * math.pi)


def flow(drift: np.ndarray, covariance: np.ndarray, lengths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each length, the matrix that takes (x, 1) to the mean, and the covariance.

    `drift` takes (x, 1) to the rate of change. A series over a short time is doubled, which unlike Van
    Loan's block exponential never forms a growing mode of a stable process.
    """
    size, slopes = len(drift), drift[:, :-1]
    if size == 1:
        (slope, level), lengths = drift[0], lengths[:, None, None]
        mean = np.concatenate([np.exp(slope * lengths), level * accumulated(slope, lengths)], axis=2)
        return mean, covariance * accumulated(2 * slope, lengths)
    doublings = max(math.frexp(2 * np.abs(slopes).sum(axis=1).max() * lengths.max())[1], 0)
    step = lengths.max() / 2**doublings
    means, spreads = [np.eye(size, size + 1), drift * step], [0 * covariance, covariance * step]
    for order in range(2, _TAYLOR_TERMS):
        means.append(slopes @ means[-1] * (step / order))
        half = slopes @ spreads[-1] * (step / order)
        spreads.append(half + half.T)
    powers = np.vander(lengths / lengths.max(), _TAYLOR_TERMS, increasing=True)
    mean, spread = np.tensordot(powers, means, 1), np.tensordot(powers, spreads, 1)
    for _ in range(doublings):
        kept = mean[:, :, :-1]
        spread = spread + kept @ spread @ kept.mT
        mean = kept @ mean + mean * (np.arange(size + 1) == size)
    return mean, spread


class LinearGaussian(Route):
    """`drift` has a row for each variable: its slopes, then its level.

    In discrete time it gives the next mean. Where `logged`, the equations are those of the logarithm.
    """

    def __init__(
        self,
        record: Record,
        drift: Sequence[Sequence[Expression]],
        covariance: Sequence[Sequence[Expression]],
        logged: Sequence[bool],
        discrete: bool,
    ) -> None:
        self._size, self._discrete = len(drift), discrete
        self._coefficients = Constants([entry for row in (*drift, *covariance) for entry in row])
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
        self._group(record.times[self._after] - record.times[self._before])
        self._pooled = self._pool() if seen[self._after].all() else None

    def _group(self, lengths: np.ndarray) -> None:
        # Differences of evenly spaced times vary by rounding.
        self._kind = np.zeros(len(lengths), int)
        if len(lengths) and np.ptp(lengths) > 1e-9 * lengths[0]:
            _, self._kind = np.unique(np.round(np.log(lengths) * 1e9), return_inverse=True)
        self._counts = np.bincount(self._kind)
        self._lengths = np.bincount(self._kind, lengths) / self._counts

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
        self._total_constant = self._constant.sum()
        return pooled.mT

    def _laws(self, setting: Setting) -> tuple[np.ndarray, np.ndarray]:
        numbers, size = np.array(self._coefficients(setting)), self._size
        drift, covariance = (
            numbers[: -size * size].reshape(size, -1),
            numbers[-size * size :].reshape(size, -1),
        )
        return (drift[None], covariance[None]) if self._discrete else flow(drift, covariance, self._lengths)

    def log_likelihood(self, setting: Setting) -> float:
        if self._pooled is None:
            return super().log_likelihood(setting)
        mean, spread = self._laws(setting)

        residual = self._pooled[:, -self._size :] - mean @ self._pooled[:, : -self._size]
        if self._size == 1:  # LAPACK's overhead would be most of the cost.
            root = np.sqrt(spread)
            noise = residual / root
        else:
            root = np.linalg.cholesky(spread)
            noise = np.linalg.solve(root, residual)
        scales = (self._counts @ np.log(root.diagonal(0, 1, 2))).sum()
        return self._total_constant - np.vdot(noise, noise) / 2 - scales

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
