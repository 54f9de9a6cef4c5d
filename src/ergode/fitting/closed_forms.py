"""Transition densities of one variable that are known but not Gaussian."""

import functools
import math

import numpy as np
from scipy import special

from ergode.distributions import Poisson
from ergode.filtering.linear import accumulated
from ergode.filtering.structure import Prepared
from ergode.fitting.transitions import Moves, Route, Setting

# From these values of hypot(order, argument), so many terms of Debye's series are right to about 1e-10.
_FAR, _FEW_TERMS = 80.0, 4
_NEAR, _MANY_TERMS = 16.0, 10
_MOST_JUMPS = 5000


def _lengths(moves: Moves) -> np.ndarray:
    """Just one, if they differ only by rounding."""
    is_even = len(moves.length) and np.ptp(moves.length) < 1e-9 * moves.length[0]
    return moves.length.mean() if is_even else moves.length


@functools.cache
def _debye(terms: int) -> np.ndarray:
    """Row j is the factor of order^2j, and column k that of hypot(order, argument)^-(k + 1)."""
    table, factors = np.zeros((terms + 1, 3 * terms)), np.ones(1)
    for term in range(1, terms + 1):
        powers = term - 1 + 2 * np.arange(term)
        own, raised = (factors * (powers / 2 + top / 8 / (powers + up)) for top, up in ((1, 1), (5, 3)))
        factors, rows = np.append(own, 0) - np.append(0, raised), np.arange(term + 1)
        table[rows, term - 1 + 2 * rows] = factors
    return table


def _powers(values: np.ndarray, count: int) -> np.ndarray:
    """From the first on, by doubling, since a call costs more than a short row."""
    powers, known = np.empty((count, len(values))), 1
    powers[0] = values
    while more := min(known, count - known):
        np.multiply(powers[:more], powers[known - 1], out=powers[known : known + more])
        known += more
    return powers


def log_scaled_bessel(order: float, argument: np.ndarray) -> np.ndarray:
    """log(exp(-z) I(order, z)) for an order above -1, also where the function itself underflows."""
    radius = np.sqrt(order * order + argument * argument)
    inverse, least = 1 / np.maximum(radius, _NEAR), radius.min(initial=np.inf)
    table = _debye(_FEW_TERMS if least >= _FAR else _MANY_TERMS)
    factors = order ** np.arange(0, 2 * len(table), 2) @ table
    series = np.einsum("i,ij->j", factors, _powers(inverse, len(factors)))
    result = order * order / (radius + argument) - order * np.arcsinh(order / argument)
    result += np.log((1 + series) * np.sqrt(inverse / (2 * np.pi)))
    if not least >= _NEAR:
        near = np.flatnonzero(radius < _NEAR)
        exact = special.ive(order, argument[near])
        result[near[exact > 0]] = np.log(exact[exact > 0])
    return result


class SquareRoot(Route):
    """dx = (level + slope x) dt + sqrt(variance x) dW, whose law is a noncentral chi-square."""

    def __init__(self, moves: Moves, coefficients: Prepared) -> None:
        self.rows, self._length, self._coefficients = moves.rows, _lengths(moves), coefficients
        self._start, self._end = np.sqrt(moves.start[0]), np.sqrt(moves.end[0])
        self._log_ratio = np.log(self._end / self._start)

    def log_densities(self, setting: Setting) -> np.ndarray:
        level, slope, variance = self._coefficients(setting.values())
        if not (level > 0 and variance > 0):
            return np.full(len(self.rows), np.nan)
        order, scale = 2 * level / variance - 1, 2 / variance / accumulated(slope, self._length)
        growth = slope / 2 * self._length
        kept = self._start * np.exp(growth)
        result = np.log(scale) - scale * (kept - self._end) ** 2 + order * (self._log_ratio - growth)
        return result + log_scaled_bessel(order, 2 * scale * kept * self._end)


class NormalJumps(Route):
    """Brownian motion with normal jumps at a constant rate, of the variable or of its logarithm.

    `coefficients` are the drift, the variance, the rate, and the mean and the variance of a jump.
    """

    def __init__(self, moves: Moves, coefficients: Prepared, logged: bool) -> None:
        self.rows, self._coefficients = moves.rows, coefficients
        start, end = moves.start[0], moves.end[0]
        self._change = np.log(end / start) if logged else end - start
        self._jacobian = (-np.log(abs(end)) if logged else 0.0) - math.log(2 * math.pi) / 2
        self._length = _lengths(moves)

    def log_densities(self, setting: Setting) -> np.ndarray:
        drift, variance, rate, jump_mean, jump_variance = self._coefficients(setting.values())
        expected, residual = rate * self._length, self._change - drift * self._length
        result = np.full(len(self.rows), -np.inf)
        if not (0 <= expected.max() < _MOST_JUMPS / 2 and variance + jump_variance > 0):
            return result * np.nan
        total, going, rising = np.zeros(len(result)), np.arange(len(result)), expected.max()
        length, previous = self._length, result.copy()
        # The terms rise and then fall, so each move stops once its own have become negligible.
        for count in range(int(variance == 0), _MOST_JUMPS):
            spread = variance * length + count * jump_variance
            term = special.xlogy(count, rate * length) - rate * length - math.lgamma(count + 1)
            term = term - np.log(spread) / 2 - (residual - count * jump_mean) ** 2 / (2 * spread)
            peak = np.maximum(result[going], term)
            total[going] = total[going] * np.exp(result[going] - peak) + np.exp(term - peak)
            result[going] = peak
            if count > rising + 2:
                kept = (term > peak - 25) | (term > previous)
                going, residual, term = going[kept], residual[kept], term[kept]
                length = length[kept] if length.ndim else length
                if not len(going):
                    break
            previous = term
        result += np.log(total) + self._jacobian
        # Without noise, standing still has a probability, which outranks any density.
        return result if variance else np.where(self._change == 0, -expected, result)


class Arrivals(Route):
    """One kind of jump. `coefficients` are its rate and its size."""

    def __init__(self, moves: Moves, coefficients: Prepared) -> None:
        self.rows, self._moves, self._coefficients = moves.rows, moves, coefficients

    def log_densities(self, setting: Setting) -> np.ndarray:
        rate, size = self._coefficients(setting.values())
        steps = (self._moves.end[0] - self._moves.start[0]) / size
        count = np.rint(steps)
        return np.where(abs(steps - count) < 1e-6, Poisson(rate * self._moves.length).logpdf(count), -np.inf)
