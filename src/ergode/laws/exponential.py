"""The law over time under a constant generator, by Arnoldi's method.

Where factoring is cheap the basis comes from the resolvent, whose steps no stiffness limits. Otherwise it
comes from products, each orthogonalised against the last two only. Unlike the solvers of `chains`, both
accept negative rates, stop at a given tolerance, and report along the way.
"""

import functools
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from scipy import linalg, special
from scipy.linalg import blas, lapack

from ergode.laws.factoring import Solver
from ergode.laws.operator import Operator, Product

_IMPLICIT_SIZES = (14, 22, 32, 48)
_WIDEST_WINDOW = 40  # The ratio of the last to the first wait that one implicit basis serves.
_MOST_WAITS = 2048
_BASIS_ENTRIES = 4e7
_FEW_STATES, _FEW_DENSE, _FEW_JUMPS = 100, 200, 200
_ROUNDING = 1e-16
_ROUNDED_MASS, _LENIENCE = 1e-8, 100  # Rounding alone may change the total by more than a tight tolerance.
_ABOVE_UNDERFLOW = 1e-140  # Added to every state, since arithmetic on subnormal tails is many times slower.
_TRIFLING_COST, _PER_ORTHOGONALISED = 2e-3, 2e-6
_UNIFORM_ADVANTAGE, _UNIFORM_LEGS, _LEG_JUMPS = 2.2, 4, 400


@dataclass(frozen=True)
class Stretch:
    """The laws at `times` are the rows of `weights @ basis`. The next stretch may overwrite the basis."""

    times: np.ndarray
    weights: np.ndarray
    basis: np.ndarray
    products: int = 0

    @functools.cached_property
    def last(self) -> np.ndarray:
        return self.weights[-1] @ self.basis

    @classmethod
    def of(cls, time: float, law: np.ndarray, products: int = 0) -> "Stretch":
        return cls(np.array([time]), np.ones((1, 1)), law[None], products)


def is_too_stiff(operator: Operator, duration: float, tolerance: float) -> bool:
    """Whether rounding in the diagonal could pass for a slow leak across a barrier."""
    return operator.fastest * duration * _ROUNDING > 10 * tolerance


def propagate(
    operator: Operator, law: np.ndarray, now: float, times: np.ndarray, tolerance: float
) -> Iterator[Stretch]:
    """Advance through each of the later `times`, and through others between them."""
    duration = times[-1] - now
    is_small = len(law) <= _FEW_STATES and len(times) <= _MOST_WAITS and tolerance < 1e-9
    is_brief = (
        len(law) <= _FEW_DENSE and operator.fastest * duration < _FEW_JUMPS and len(times) <= _MOST_WAITS
    )
    if is_brief and tolerance < 1e-9 and operator.is_positive:
        return iter([_by_jumps(operator, law, now, times)])
    if operator.is_positive and (is_small or is_too_stiff(operator, duration, tolerance)):
        return _exact(operator, law, now, times)
    law = law + _ABOVE_UNDERFLOW
    if operator.pattern.cost < _TRIFLING_COST:
        return _implicit(operator, law, now, times, tolerance, np.inf, 0.0)
    return _raced(operator, law, now, times, tolerance)


def _raced(
    operator: Operator, law: np.ndarray, now: float, times: np.ndarray, tolerance: float
) -> Iterator[Stretch]:
    """Use products until they have cost as much as factoring would, then whichever proves the quicker."""
    window = operator.pattern.cost * 2 + 40 * operator.product_cost + _PER_ORTHOGONALISED * operator.size
    began, spent = now, 0.0
    for stretch in _explicit(operator, law, now, times, tolerance):
        yield stretch
        law, now, spent = stretch.last, stretch.times[-1], spent + stretch.products * operator.product_cost
        worthwhile = window * (now - began) / spent
        if spent > window / 2 and times[-1] - now > 3 * worthwhile:
            break
    else:
        return
    for stretch in _implicit(operator, law, now, times, tolerance, 6 * worthwhile, worthwhile):
        yield stretch
        law, now = stretch.last, stretch.times[-1]
    yield from _explicit(operator, law, now, times, tolerance)


def _exact(operator: Operator, law: np.ndarray, now: float, times: np.ndarray) -> Iterator[Stretch]:
    from ergode.chains.evolution import evolve_continuous  # Brings in Numba.

    for group in np.array_split(times, math.ceil(len(times) / _MOST_WAITS)):
        # Each is scaled up, since the squares of mere rounding would underflow.
        parts = (part for part in (np.maximum(law, 0.0), np.minimum(law, 0.0)) if part.any())
        laws = sum(
            part.sum() * evolve_continuous(operator.chain, part / part.sum(), group - now) for part in parts
        )
        yield Stretch(group, np.eye(len(group)), np.asarray(laws))
        law, now = np.asarray(laws)[-1], group[-1]


def _by_jumps(operator: Operator, law: np.ndarray, now: float, times: np.ndarray) -> Stretch:
    """Uniformisation, which keeps the digits of small probabilities."""
    clock, count = operator.fastest or 1 / (times[-1] - now), len(law)
    means = clock * (times - now)
    step = np.bincount(operator.targets * count + operator.sources, operator.rates / clock, count**2).astype(
        float
    )
    step[:: count + 1] += 1 - np.append(operator.exits, np.zeros(operator.sinks)) / clock
    step, basis = (
        step.reshape(count, count),
        np.empty((int(means[-1] + 9 * math.sqrt(means[-1])) + 20, count)),
    )
    basis[0] = law
    for before, after in itertools.pairwise(basis):
        np.dot(step, before, out=after)
    jumps = np.arange(len(basis))
    weights = np.exp(special.xlogy(jumps, means[:, None]) - means[:, None] - special.gammaln(jumps + 1))
    return Stretch(times, weights, basis)


def _stops(times: np.ndarray, now: float, reach: float) -> np.ndarray:
    """The times within reach, or else the farthest point within it."""
    first, last = times.searchsorted(now, "right"), times.searchsorted(now + reach, "right")
    if now + reach == now or reach < 1e-100 * times[-1]:
        raise ValueError(f"The law could not be evolved accurately beyond t = {now:g}. Use simulate instead.")
    return times[first : min(last, first + _MOST_WAITS)] if last > first else np.array([now + reach])


def _implicit(
    operator: Operator,
    law: np.ndarray,
    now: float,
    times: np.ndarray,
    tolerance: float,
    reach: float,
    least: float,
) -> Iterator[Stretch]:
    """In steps that start at `reach`. It gives up if they fall below `least`."""
    shift, began = np.inf, now
    while now < times[-1] and reach >= least:
        age = times[times.searchsorted(now, "right")] - began  # No feature of the law is much quicker.
        stops = _stops(times, now, min(reach, _WIDEST_WINDOW * age))
        waits = stops - now
        ideal = math.sqrt(max(waits[0], waits[-1] / _WIDEST_WINDOW) * waits[-1]) / 10
        if not ideal / 2 < shift < 2 * ideal:
            shift, solve = ideal, operator.resolvent(ideal)
        basis, weights = _project(solve, law, waits / shift, tolerance)
        if len(weights) < len(waits):
            reach = waits[len(weights) - 1] if len(weights) else waits[-1] / 3
        elif waits[-1] > reach / 3:
            reach *= 3 if len(basis) < _IMPLICIT_SIZES[-1] else 1.3
        if len(weights):
            yield Stretch(stops[: len(weights)], weights, basis)
            law, now = weights[-1].dot(basis), stops[len(weights) - 1]


def _project(solve: Solver, law: np.ndarray, waits: np.ndarray, tolerance: float) -> tuple[np.ndarray, ...]:
    """A basis, and the weights on it of the laws after as many of the first waits as have converged."""
    most = _IMPLICIT_SIZES[-1]
    basis, reduced, norm = np.empty((most + 1, len(law))), np.zeros((most + 1, most)), math.sqrt(law @ law)
    basis[0] = law / norm
    for count in range(1, most + 1):
        vector, known, column = solve(basis[count - 1]), basis[:count], reduced[:, count - 1]
        overlap, again = _remove(known, vector), _remove(known, vector)  # Once leaves too much rounding.
        np.add(overlap, again, column[:count])
        length = column[count] = math.sqrt(blas.ddot(vector, vector))
        exhausted = length < 1e-14
        if exhausted or count in _IMPLICIT_SIZES:
            with np.errstate(all="ignore"):
                weights = norm * _resolvent_weights(reduced[:count, :count], waits)
                leaks = (weights @ known.sum(axis=1) - law.sum()) / _LENIENCE
            converged = _converged(weights, known, leaks, tolerance, exhausted)
            if exhausted or converged == len(waits):
                break
        basis[count] = blas.dscal(1 / length, vector)
    return known, weights[:converged]


def _remove(rows: np.ndarray, vector: np.ndarray) -> np.ndarray:
    """Subtract from the vector its parts along orthonormal rows, and return their sizes."""
    overlap = rows.dot(vector)
    blas.dgemv(-1.0, rows.T, overlap, 1.0, vector, overwrite_y=True)
    return overlap


def _converged(
    weights: np.ndarray, basis: np.ndarray, leaks: np.ndarray, tolerance: float, exact: bool
) -> int:
    """How many of the first laws hardly use the last vectors, and keep their mass."""
    with np.errstate(all="ignore"):
        unused = 0.0 if exact else np.abs(weights[:, -2:]) @ np.abs(basis[-2:]).sum(axis=1)
        good = unused + np.abs(leaks) < tolerance
    return len(good) if good.all() else int(good.argmin())


def _resolvent_weights(reduced: np.ndarray, waits: np.ndarray) -> np.ndarray:
    """The first column of exp(wait (I - reduced^-1)) for each wait."""
    values, vectors = np.linalg.eig(reduced)
    *_, amounts, is_singular = lapack.zgesv(vectors, np.eye(1, len(reduced))[0])
    if is_singular or np.abs(amounts).sum() > 1e4:  # Drift makes the eigenvectors nearly parallel.
        return _stepped_weights(np.eye(len(reduced)) - np.linalg.inv(reduced), waits)
    exponents = 1 - 1 / values
    # The stiffest modes are rounded to either side of zero; they have decayed, not exploded.
    alive = (exponents.real < 1) & (exponents.real * waits[0] > -40)
    return np.exp(waits[:, None] * exponents[alive]).dot((vectors * amounts).T[alive]).real


def _stepped_weights(generator: np.ndarray, waits: np.ndarray) -> np.ndarray:
    weights, column, gap = np.full((len(waits), len(generator)), np.nan), np.eye(len(generator))[0], np.nan
    with np.errstate(all="ignore"):
        for row, next_gap in zip(weights, np.diff(waits, prepend=0), strict=True):
            if not abs(next_gap - gap) < 1e-11 * next_gap:
                gap, advance = next_gap, linalg.expm(next_gap * generator)
            row[:] = column = advance @ column
    return weights


def _explicit(
    operator: Operator, law: np.ndarray, now: float, times: np.ndarray, tolerance: float
) -> Iterator[Stretch]:
    most = int(np.clip(_BASIS_ENTRIES / len(law), 30, 64))
    reach = most**2 / (10 * operator.fastest + 1e-300)
    product, room = operator.product(1.0, 0.0), np.empty((most + 1, len(law)))
    lenience = min(1 + _ROUNDED_MASS / tolerance, _LENIENCE)  # The steps are many, and their leaks add up.
    uniform_step = functools.cache(lambda: operator.product(1 / operator.fastest, 1.0))
    while now < times[-1]:
        jumps = 2 * operator.fastest * (times[-1] - now)
        basis, reduced, exact = _products(product, operator.fastest, law, room[: int(17 + 2 * jumps)])
        sums = basis @ np.ones(len(law))
        norm, reach = math.sqrt(law @ law), np.inf if exact else reach
        while True:
            stops = _stops(times, now, reach)
            if len(stops) < _MOST_WAITS and stops[-1] < now + reach < times[-1]:
                stops = np.append(stops, now + reach)
            weights = norm * _stepped_weights(reduced, stops - now)
            with np.errstate(all="ignore"):
                leaks = (weights @ sums - law.sum()) / lenience
            converged = _converged(weights, basis, leaks, tolerance, exact)
            reach = min(reach, stops[-1] - now) * (1.25 if converged == len(stops) else 0.75)
            if converged > len(stops) / 2:
                break
        stretch = Stretch(stops[:converged], weights[:converged], basis, len(basis))
        yield stretch
        law, now = stretch.last, stops[converged - 1]
        is_drifting = reach * operator.fastest < _UNIFORM_ADVANTAGE * len(basis) and operator.is_positive
        for _ in range(_UNIFORM_LEGS if is_drifting else 0):
            if now == times[-1] or (times[times > now][0] - now) * operator.fastest < _LEG_JUMPS / 4:
                break
            stop = _stops(times, now, _LEG_JUMPS / operator.fastest)[0]
            law, products = _uniformised(uniform_step(), law, operator.fastest * (stop - now), tolerance)
            now = stop
            yield Stretch.of(now, law, products // 3)


def _uniformised(step: Product, law: np.ndarray, mean: float, tolerance: float) -> tuple[np.ndarray, int]:
    """Where the law drifts, Arnoldi's method also needs a product for each jump, and costs more besides."""
    weights = np.exp(np.cumsum(np.log(mean / np.arange(1, mean + 10 * math.sqrt(mean)))) - mean)
    weights = weights[np.cumsum(weights[::-1])[::-1] > tolerance / 10]
    total, law, spare = law * math.exp(-mean), law.copy(), np.empty(len(law))
    for weight in weights:
        step(law, spare)
        law, spare = spare, law
        if weight > 1e-4 * tolerance:
            total = blas.daxpy(law, total, a=weight)
    return total, len(weights)


def _products(
    product: Product, fastest: float, law: np.ndarray, basis: np.ndarray
) -> tuple[np.ndarray, np.ndarray, bool]:
    """Fill all but the last row of `basis`, unless fewer rows are exact."""
    size = len(basis) - 1
    reduced = np.zeros((size + 1, size))
    np.multiply(law, 1 / math.sqrt(law @ law), out=basis[0])
    for count in range(1, size + 1):
        vector = basis[count]
        product(basis[count - 1], vector)
        for row in range(max(count - 2, 0), count):
            reduced[row, count - 1] = overlap = blas.ddot(basis[row], vector)
            blas.daxpy(basis[row], vector, a=-overlap)
        length = reduced[count, count - 1] = math.sqrt(blas.ddot(vector, vector))
        if length <= _ROUNDING * fastest:
            return basis[:count], reduced[:count, :count], True
        blas.dscal(1 / length, vector)
    return basis[:size], reduced[:size], False
