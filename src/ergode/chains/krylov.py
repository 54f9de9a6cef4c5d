"""Stiff evolution by the shift-and-invert Arnoldi method (van den Eshof and Hochbruck, 2006).

M = (I - shift Q)^-1 is the transition matrix over an exponential wait, and exp(t Q) is a smooth function of
it however stiff Q is. Since GTH elimination applies M, a leak of 1e-17 across a barrier is not lost.
"""

from collections.abc import Callable, Iterator

import numpy as np
from scipy import linalg, special

from ergode.chains.elimination import Factors
from ergode.chains.matrices import Matrix
from ergode.chains.ordering import Plan

_TOLERANCE = 1e-10  # Of each window, summed over the states.
_MOST_VECTORS = 60
_CHECK_EVERY = 4
_WIDEST_WINDOW = 100  # The ratio of the last to the first time that one basis serves.
_MOST_TIMES = 2000


def krylov_laws(
    rates: Matrix,
    start: np.ndarray,
    times: np.ndarray,
    plan: Plan,
    errors: list[float],
    discrete: bool = False,
    step: Callable[[np.ndarray, float], np.ndarray] | None = None,
    shortest: float = 0.0,
) -> Iterator[np.ndarray]:
    """Yield the law at each time, from one basis for each window of times, whose error goes in `errors`.

    In discrete time every state must have a fair chance of staying put, so that no oscillation persists.
    A sharp front that travels allows only short windows: below `shortest`, `step(law, wait)` takes over.
    """
    law, now, done, reach, shift, resume = start, 0.0, 0, np.inf, np.inf, 0.0
    while done < len(times):
        if times[done] == now:
            done += 1
            yield law
            continue
        if step is not None and reach < shortest:
            # As the front spreads, windows may pay again.
            resume, reach = now + np.ceil(np.clip(now, 16 * shortest, 256 * shortest)), shortest
        if step is not None and now < resume:
            stop = min(resume, times[done])
            law, now = step(law, stop - now), stop
            continue
        waits = times[done : done + _MOST_TIMES] - now
        waits = waits[waits <= min(reach, _WIDEST_WINDOW * waits[0])]
        is_asked = len(waits) > 0
        waits = waits if is_asked else np.array([np.ceil(reach) if discrete else reach])
        ideal = np.sqrt(waits[0] * waits[-1]) / 10
        if not ideal / 3 < shift < 3 * ideal:
            shift = ideal
            factors = Factors(rates, np.full(len(law), 1 / shift), plan)
        basis, weights, error = _project(factors, shift, law, waits, discrete)
        errors.append(error)
        if len(weights) < len(waits):
            reach = waits[len(weights) - 1] if len(weights) else waits[0] / 4
            if now + reach == now or (discrete and reach < 0.3) or reach < 1e-60 * times[-1]:
                raise ValueError(f"The law could not be evolved accurately beyond t = {now:g}.")
        elif not is_asked or len(basis) < _MOST_VECTORS / 2:
            reach *= 2 if len(basis) < 0.7 * _MOST_VECTORS else 1.2
        for row in weights:
            law = np.maximum(row @ basis, 0.0)  # Only the error, under the tolerance, can be negative.
            law *= start.sum() / law.sum()
            now = times[done] if is_asked else now + waits[0]
            if is_asked:
                done += 1
                yield law


def _project(
    factors: Factors, shift: float, law: np.ndarray, waits: np.ndarray, discrete: bool
) -> tuple[np.ndarray, np.ndarray, float]:
    """A basis, the weights on it of the laws after as many waits as have converged, and their worst error."""
    basis, reduced = np.empty((_MOST_VECTORS + 1, len(law))), np.zeros((_MOST_VECTORS + 1, _MOST_VECTORS))
    # Measured against the root of where the mass is going, a well that holds 1e-18 is well above rounding.
    soon = factors.solve_left(law) / shift
    scale = np.sqrt(law + soon + factors.solve_left(soon) / shift + 1e-30)
    norm = np.linalg.norm(law / scale)
    basis[0] = law / scale / norm
    lengths, masses = np.zeros((2, _MOST_VECTORS))
    previous = np.zeros((len(waits), 0))
    for count in range(1, _MOST_VECTORS + 1):
        lengths[count - 1], masses[count - 1] = np.abs(basis[count - 1]) @ scale, basis[count - 1] @ scale
        vector = factors.solve_left(basis[count - 1] * scale) / (shift * scale)
        for _ in range(2):
            overlap = basis[:count] @ vector
            vector -= overlap @ basis[:count]
            reduced[:count, count - 1] += overlap
        reduced[count, count - 1] = np.linalg.norm(vector)
        exhausted = reduced[count, count - 1] < 1e-100
        if exhausted or count % _CHECK_EVERY == 0:
            with np.errstate(all="ignore"):
                weights = norm * _exponentials(reduced[:count, :count], waits, shift, discrete)
                change = np.abs(weights - np.pad(previous, ((0, 0), (0, count - previous.shape[1]))))
                error = (
                    np.abs(weights @ masses[:count] - law.sum()) + (not exhausted) * change @ lengths[:count]
                )
            converged = np.logical_and.accumulate(error < _TOLERANCE * law.sum())
            if exhausted or converged[-1]:
                break
            previous = weights
        basis[count] = vector / reduced[count, count - 1]
    basis[:count] *= scale
    return basis[:count], weights[converged], float(error[converged].max(initial=0.0))


def _exponentials(reduced: np.ndarray, waits: np.ndarray, shift: float, discrete: bool) -> np.ndarray:
    """The first column of exp(wait G), or of (I + G)^wait, where G = (I - reduced^-1) / shift."""
    values, vectors = np.linalg.eig(reduced)
    if np.linalg.cond(vectors) < 1e4:
        exponents = (1 - 1 / values) / shift
        if discrete:
            exponents = special.log1p(np.where(exponents == -1, 1e-16 - 1, exponents).astype(complex))
        # The stiffest modes are rounded to either side of zero; they have decayed, not exploded.
        decays = np.where(exponents.real * shift < 1, np.exp(np.outer(waits, exponents)), 0.0)
        return ((decays * np.linalg.inv(vectors)[:, 0]) @ vectors.T).real
    return _defective_exponentials(reduced, waits, shift, discrete)


def _defective_exponentials(
    reduced: np.ndarray, waits: np.ndarray, shift: float, discrete: bool
) -> np.ndarray:
    """The same without eigenvectors. The stiffest modes are split off, or they would swamp the inverse."""
    form, vectors, kept = linalg.schur(reduced, sort=lambda real, imaginary: np.hypot(real, imaginary) > 1e-4)
    slow, column = form[:kept, :kept], vectors[0, :kept]
    if 0 < kept < len(form):
        coupling = linalg.solve_sylvester(slow, -form[kept:, kept:], form[:kept, kept:])
        column = column + coupling @ vectors[0, kept:]
    generator = (np.eye(kept) - np.linalg.inv(slow)) / shift
    columns, gap, advance = [], np.nan, generator
    for next_gap in np.diff(waits, prepend=0):
        if not abs(next_gap - gap) < 1e-12 * next_gap:
            gap, advance = (
                next_gap,
                _power(generator, int(next_gap)) if discrete else linalg.expm(next_gap * generator),
            )
        column = advance @ column
        columns.append(column)
    return np.array(columns) @ vectors[:, :kept].T


def _power(change: np.ndarray, steps: int) -> np.ndarray:
    """(I + change)^steps, adding the I last so that a small change keeps its digits."""
    total = np.zeros_like(change)
    while steps:
        if steps % 2:
            total = total + change + total @ change
        change, steps = 2 * change + change @ change, steps // 2
    return total + np.eye(len(change))
