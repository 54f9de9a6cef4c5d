"""The law of a chain over time, by the cheapest of squaring, stepping and a rational Krylov method.

Squaring and stepping add only non-negative terms, so small probabilities keep their relative accuracy.
Times are non-negative and increasing. With `observe`, a (states, k) array, each law is multiplied by it at
once, so that the laws need not all be stored. To a list given as `errors`, each stage of the work adds an
estimate of the error that it leaves in a law, summed over the states.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Iterable, Iterator

import numpy as np
from scipy import sparse
from scipy.linalg import blas

from ergode.chains.elimination import plan_for
from ergode.chains.krylov import krylov_laws
from ergode.chains.linear import long_run_law
from ergode.chains.matrices import (
    Matrix,
    as_dense,
    entries,
    multiplier,
    off_diagonal,
    plus_diagonal,
    row_sums,
)
from ergode.chains.ordering import Plan
from ergode.engine.blas import one_blas_thread
from ergode.engine.interrupts import interruptibly
from ergode.engine.native import native_with

_ALWAYS_SQUARED = 100
_LONG_PRODUCT, _MOST_SQUARED = 1500, 6000
# BLAS would share the products of matrices of these sizes among threads, which take longer to wake.
_ON_ONE_THREAD, _FEW_TIMES = range(65, 200), 1000
_MOST_STORED = 50_000_000
_TAYLOR_TERMS = 16
_LONGEST_LEG = 4096
_FAIR_CHANCE = 0.01
_ROUNDING = float(np.finfo(float).eps)

# Rough seconds, used only to choose between methods.
_PER_FLOP, _PER_ENTRY, _PER_CALL, _PER_WINDOW = 2e-11, 1e-9, 1e-5, 0.03
_QUICK, _PATIENCE, _HOPELESS = 0.02, 5.0, 1e4


def evolve_discrete(
    matrix: Matrix,
    start: np.ndarray,
    steps: np.ndarray,
    observe: np.ndarray | None = None,
    errors: list[float] | None = None,
) -> np.ndarray:
    """start @ matrix**step for each step, as rows. Here the diagonal counts."""
    size, errors = len(start), [] if errors is None else errors
    stepping, squaring = steps[-1] * _step_cost(matrix), _squaring_cost(size, steps[-1], len(steps))
    damped, stride = _damped(matrix) if steps[-1] > 1000 * len(steps) else (None, 1)
    plan = None if damped is None else _krylov_plan(damped, len(steps), min(stepping, squaring))
    if plan is None and (size <= _ALWAYS_SQUARED or squaring < stepping):
        errors.append(_squaring_error(size, steps[-1]))
        with _threads_for(size, len(steps)):
            if steps[-1] < 4 * len(steps):
                return _all_powers(start, as_dense(matrix), int(steps[-1]) + 1, observe)[steps.astype(int)]
            laws = _apply_powers(np.tile(start, (len(steps), 1)), as_dense(matrix), steps)
        return laws if observe is None else laws @ observe

    def leap(law: np.ndarray, waits: np.ndarray, plan: Plan) -> Iterator[np.ndarray]:
        strides, odd = np.divmod(waits, stride)
        even = _leaps(damped, errors, True, law, strides.astype(float), plan)
        return (law @ matrix if more else law for law, more in zip(even, odd, strict=True))

    return _collect(_stepped_laws(matrix, start, steps, False, plan, leap, errors), len(steps), size, observe)


def evolve_continuous(
    rates: Matrix,
    start: np.ndarray,
    times: np.ndarray,
    observe: np.ndarray | None = None,
    errors: list[float] | None = None,
) -> np.ndarray:
    """start @ exp(time Q) for each time, as rows. For a chain that leaks, add an absorbing state."""
    rates, size, times = off_diagonal(rates), len(start), np.asarray(times, float)
    exits, errors = row_sums(rates), [] if errors is None else errors
    # Uniformisation: jump at one constant rate, often to the same state. The margin prevents periodicity.
    clock = 1.02 * exits.max() or 1.0
    if float(clock) * float(times[-1]) > 1e300:
        raise ValueError(f"Time {times[-1]:g} is over 1e300 jumps away. Ask for the stationary law instead.")
    matrix, jumps = plus_diagonal(rates / clock, 1 - exits / clock), clock * times
    stepping = _poisson_reach(np.diff(jumps, prepend=0)).sum() * _step_cost(rates)
    is_even = _is_even(times) and len(times) * size < _MOST_STORED
    squaring = _squaring_cost(size, 2**_TAYLOR_TERMS * (1 + jumps[-1]), len(times) // (16 if is_even else 1))
    plan = _krylov_plan(rates, len(times), min(stepping, squaring))
    if plan is None and (size <= _ALWAYS_SQUARED or squaring < stepping):
        errors.append(_squaring_error(size, jumps[-1]))
        with _threads_for(size, len(times)):
            if is_even:
                first = _squared_laws(as_dense(matrix), start, jumps[:1])[0] if times[0] else start
                step = transition_matrix(rates, np.ptp(times) / (len(times) - 1))
                return _all_powers(first, step, len(times), observe)
            laws = _squared_laws(as_dense(matrix), start, jumps)
        return laws if observe is None else laws @ observe
    leap = functools.partial(_leaps, matrix, errors, False)
    return _collect(_stepped_laws(matrix, start, jumps, True, plan, leap, errors), len(times), size, observe)


def _threads_for(size: int, count: int) -> contextlib.AbstractContextManager[None]:
    return one_blas_thread() if size in _ON_ONE_THREAD and count <= _FEW_TIMES else contextlib.nullcontext()


def _is_even(times: np.ndarray) -> bool:
    """Whether there are many times, evenly spaced but for rounding."""
    even = np.linspace(times[0], times[-1], len(times)) if len(times) > 30 else None
    return even is not None and bool((abs(times - even) <= 4 * _ROUNDING * times).all())


def _squaring_error(size: int, steps: float) -> float:
    """Each product rounds every entry about once, and nothing cancels."""
    return _ROUNDING * math.sqrt(size) * (2 + math.log2(1 + float(steps)))


def transition_matrix(rates: Matrix, time: float) -> np.ndarray:
    """exp(time Q), which is dense."""
    if rates.shape[0] > _MOST_SQUARED:
        raise ValueError(f"A transition matrix is dense, and is built for at most {_MOST_SQUARED:,} states.")
    rates = as_dense(off_diagonal(rates))
    exits = rates.sum(axis=1)
    clock = exits.max() or 1.0
    # Many small steps also give a small relative error to states that are many jumps apart.
    squarings = max(math.frexp(clock * time)[1] + 2, min(len(rates).bit_length(), 8))
    matrix = _short_exponential(
        plus_diagonal(rates, clock - exits) / clock, math.ldexp(clock * time, -squarings)
    )
    for _ in range(squarings):
        matrix = squared(matrix)
    return matrix


def _krylov_plan(rates: Matrix, count: int, otherwise: float) -> Plan | None:
    """A plan of elimination, if the Krylov method for `count` times takes fewer seconds than `otherwise`."""
    size = rates.shape[0]
    if size <= _ALWAYS_SQUARED or otherwise < _QUICK + 100 * _step_cost(rates):
        return None
    plan = plan_for(rates)
    if plan is None:
        return None
    cost = 2 * plan.work * _PER_FLOP + 100 * (2 * plan.area + 50 * size) * _PER_ENTRY
    return plan if cost + count * (3 * _PER_CALL + 10 * size * _PER_ENTRY) < otherwise else None


def _leaps(
    matrix: Matrix, errors: list[float], discrete: bool, law: np.ndarray, waits: np.ndarray, plan: Plan
) -> Iterator[np.ndarray]:
    """By the Krylov method, but by steps wherever its windows are too short to pay."""

    def step(law: np.ndarray, wait: float) -> np.ndarray:
        for leg in np.diff([*np.arange(0, wait, _LONGEST_LEG), wait]):
            law = _advance(matrix.T, law, leg, not discrete)
            errors.append(_ROUNDING * (leg + 16))
        return law

    window = _PER_WINDOW + 60 * (2 * plan.area + 120 * len(law)) * _PER_ENTRY
    return krylov_laws(matrix, law, waits, plan, errors, discrete, step, window / _step_cost(matrix))


def _damped(matrix: Matrix) -> tuple[Matrix | None, int]:
    """The matrix of one step or of two, and which, if that gives each state a fair chance of staying put."""
    if sparse.issparse(matrix):
        if matrix.diagonal().min() > _FAIR_CHANCE:
            return matrix, 1
        is_thin = np.diff(matrix.indptr)[matrix.indices].sum() < 20 * matrix.nnz
        if is_thin and row_sums(matrix * matrix.T).min() > _FAIR_CHANCE:
            return matrix @ matrix, 2
    return None, 1


def _step_cost(matrix: Matrix) -> float:
    return _PER_CALL + entries(matrix) * _PER_ENTRY


def _squaring_cost(size: int, power: float, count: int) -> float:
    return (
        2 * size**2 * (size + count) * math.log2(power + 2) * _PER_FLOP if size <= _MOST_SQUARED else np.inf
    )


def _collect(laws: Iterable[np.ndarray], count: int, size: int, observe: np.ndarray | None) -> np.ndarray:
    result = np.empty((count, size if observe is None else observe.shape[1]))
    for row, law in zip(result, laws, strict=True):
        row[:] = law if observe is None else law @ observe
    return result


def product(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Of two matrices, by SciPy's BLAS. Elimination uses that, and its threads would spin beside NumPy's."""
    if len(left) > _LONG_PRODUCT and right.size > _LONG_PRODUCT**2:
        return interruptibly(lambda: left @ right)  # Only NumPy's releases the GIL.
    return blas.dgemm(1.0, right.T, left.T).T


def squared(matrix: np.ndarray) -> np.ndarray:
    """The square of a stochastic matrix. Rounding in the row sums would double with each squaring."""
    square = product(matrix, matrix)
    _normalise(square)
    return square


@native_with(fastmath={"reassoc"})
def _normalise(matrix: np.ndarray) -> None:
    for row in range(len(matrix)):
        total = 0.0
        for column in range(len(matrix)):
            total += matrix[row, column]
        scale = 1 / total
        for column in range(len(matrix)):
            matrix[row, column] *= scale


def _all_powers(start: np.ndarray, matrix: np.ndarray, count: int, observe: np.ndarray | None) -> np.ndarray:
    """The laws after 0, 1, 2, ... steps. While a squaring costs less, it halves the steps to be taken."""
    size = len(start)
    if count * (size**2 + 15_000) > 0.8 * size**3 + 500_000:
        both = None if observe is None else np.hstack([observe, product(matrix, observe)])
        pairs = _all_powers(start, squared(matrix), (count + 1) // 2, both)
        pairs = np.hstack([pairs, product(pairs, matrix)]) if observe is None else pairs
        return pairs.reshape(2 * len(pairs), -1)[:count]
    laws, move = np.empty((count, size)), multiplier(matrix.T)
    laws[0] = law = start
    for step in range(1, count):
        laws[step] = law = move(law)
    if start.any():  # Rounding in the sums of the matrix's rows adds up over the steps.
        laws *= (start.sum() / row_sums(laws))[:, None]
    return laws if observe is None else product(laws, observe)


def _apply_powers(laws: np.ndarray, matrix: np.ndarray, powers: np.ndarray) -> np.ndarray:
    """Multiply each row of `laws` by its own whole power of `matrix`."""
    while True:
        powers, odd = powers // 2, powers % 2 == 1
        laws[odd] = product(laws[odd], matrix)
        if not powers.any():
            return laws
        matrix = squared(matrix)


def _short_exponential(matrix: np.ndarray, jumps: float) -> np.ndarray:
    """The transition matrix over a Poisson number of steps of `matrix`, with a mean of at most 1/4."""
    # Four terms at a time take 6 products in place of 16 (Paterson and Stockmeyer).
    square = product(matrix, matrix)
    powers, fourth = (
        np.array([np.eye(len(matrix)), matrix, square, product(square, matrix)]),
        product(square, square),
    )
    weights = math.exp(-jumps) * np.cumprod([1.0, *jumps / np.arange(1, _TAYLOR_TERMS + 1)])
    result = weights[-1] * fourth
    for first in range(_TAYLOR_TERMS - 4, -1, -4):
        result += product(weights[None, first : first + 4], powers.reshape(4, -1)).reshape(matrix.shape)
        result = product(fourth, result) if first else result
    return result


def _squared_laws(matrix: np.ndarray, start: np.ndarray, jumps: np.ndarray) -> np.ndarray:
    quarters, rest = np.divmod(jumps, 0.25)
    terms = [start]
    for term in range(1, _TAYLOR_TERMS + 1):
        terms.append(blas.dgemv(1 / term, matrix.T, terms[-1]))
    laws = (np.exp(-rest)[:, None] * rest[:, None] ** np.arange(len(terms))) @ np.array(terms)
    return _apply_powers(laws, _short_exponential(matrix, 0.25), quarters)


def _poisson_reach(mean: np.ndarray) -> np.ndarray:
    """A count beyond which under 1e-17 of a Poisson law lies."""
    return mean + 9 * np.sqrt(mean) + np.minimum(12, 6 + 100 * mean)


def _poisson_weights(mean: float) -> np.ndarray:
    counts, mode = np.arange(1.0, int(_poisson_reach(np.array(mean))) + 2), int(mean)
    below, above = np.cumprod(counts[:mode][::-1] / mean)[::-1], np.cumprod(mean / counts[mode:])
    weights = np.concatenate([below, [1.0], above])
    return weights / weights.sum()


def _advance(backward: Matrix, law: np.ndarray, steps: float, poisson: bool) -> np.ndarray:
    step = multiplier(backward)
    if not poisson:
        for _ in range(int(steps)):
            law = step(law)
        return law
    weights = _poisson_weights(steps)
    total = weights[0] * law
    for weight in weights[1:]:
        law = step(law)
        if weight > 1e-40:
            total += weight * law
    return total


def _stepped_laws(
    matrix: Matrix,
    start: np.ndarray,
    steps: np.ndarray,
    poisson: bool,
    plan: Plan | None,
    leap: Callable,
    errors: list[float],
) -> Iterator[np.ndarray]:
    """Take steps until the law reaches its limit or, given a plan, `leap(law, waits, plan)` is worth it.

    Chains that are costly to eliminate tend to mix quickly, so steps get a share of that cost first.
    """
    backward, cost = matrix.T, _step_cost(matrix)
    elimination = np.inf if plan is None else plan.work * _PER_FLOP
    budget = elimination if elimination > _PATIENCE else 0.0
    law, now, limit, settled = start, 0, None, False
    for index, goal in enumerate(steps):
        while now < goal and not settled:
            if now * cost >= budget:
                errors.append(_squaring_error(len(law), steps[-1]))
                yield from leap(law, steps[index:] - now, plan)
                return
            stop = min(goal, now + min(now // 2 + 64, _LONGEST_LEG))
            taken = float(stop - now)
            law, before, now = _advance(backward, law, taken, poisson), law, stop
            errors.append(_ROUNDING * (taken + 16))
            remaining = (steps[-1] - now) * cost
            if remaining > max(_QUICK, 4 * now * cost) and np.abs(law - before).sum() < 1e-12:
                limit = long_run_law(matrix, start) if limit is None else limit
                settled = bool((np.abs(law - limit) <= 1e-9 * limit + 1e-300).all())
                errors.append(settled * float(np.abs(law - limit).sum()))
            if plan is None and not settled and remaining > _HOPELESS and now * cost > _PATIENCE:
                raise ValueError(
                    f"Evolving this chain of {len(law):,} states that far takes {steps[-1]:.3g} steps, "
                    "which is hours of work. Ask for an earlier time, or for the stationary law."
                )
        yield law
