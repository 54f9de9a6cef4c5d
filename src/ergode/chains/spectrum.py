"""How fast a chain forgets: reversibility, spectral gap, mixing time and the variance of averages."""

from collections import deque
from collections.abc import Callable
from typing import Any

import numpy as np
from scipy.sparse import linalg

from ergode.chains.evolution import squared, transition_matrix
from ergode.chains.linear import LeakySystem
from ergode.chains.matrices import (
    Matrix,
    as_dense,
    off_diagonal,
    plus_diagonal,
    restricted,
    row_sums,
    scaled,
)
from ergode.chains.stationary import quick_law
from ergode.chains.structure import find_classes

MOST_DENSE = 2000
_RESOLVED = 1e-6  # A gap below this share of the fastest rate has lost too many digits to rounding.


def is_balanced(rates: Matrix, law: np.ndarray) -> bool:
    """Whether every transition has a reverse, and carries the same stationary flow as it."""
    flows = scaled(off_diagonal(rates), law)
    one_way = (rates > 0) != (rates > 0).T
    return bool(not one_way.sum() and (abs(flows - flows.T) - 1e-9 * (flows + flows.T)).max() <= 1e-280)


def _poisson_solver(rates: Matrix, law: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
    """Maps a reward to its total excess over the long-run mean, from each state."""
    others = np.arange(len(law)) != law.argmax()
    system = LeakySystem(*restricted(rates, others))

    def solve(reward: np.ndarray) -> np.ndarray:
        excess = np.zeros(len(law))
        excess[others] = system.solve_right((reward - law @ reward)[others])
        return excess - law @ excess

    return solve


def asymptotic_variance(rates: Matrix, law: np.ndarray, reward: np.ndarray, discrete: bool) -> float:
    """The limit of time x the variance of the reward's time average."""
    centred = reward - law @ reward
    return max(float(law @ (centred * (2 * _poisson_solver(rates, law)(centred) - discrete * centred))), 0.0)


def spectral_gap(matrix: Matrix, law: np.ndarray, discrete: bool) -> float:
    """1 - |second eigenvalue|, or the slowest rate of decay, of an aperiodic chain with one closed class."""
    size = len(law)
    if size == 1:
        return 1.0 if discrete else np.inf
    if size <= MOST_DENSE:
        decays = _all_decays(as_dense(off_diagonal(matrix)), law)
        gap = _gap(np.delete(decays, np.abs(decays).argmin()), discrete)
        if gap > _RESOLVED * np.abs(decays).max():
            return gap
        if not discrete or np.sort(np.abs(decays))[1] < 1e-2 or np.abs(decays - 2).min() < 1e-2:
            return _slow_gap(matrix, law, discrete)
        return gap
    if quick_law(matrix) is not None or (law.min() < 1e-280 and is_balanced(matrix, law)):
        return _outer_gap(matrix, law, discrete)
    return _slow_gap(matrix, law, discrete)


def _gap(decays: np.ndarray, discrete: bool) -> float:
    """From eigenvalues of the negated generator, without ever forming 1 - |1 - decay| by subtraction."""
    gaps = (2 * decays.real - np.abs(decays) ** 2) / (1 + np.abs(1 - decays)) if discrete else decays.real
    return max(float(gaps.min()), 0.0)


def _all_decays(rates: np.ndarray, law: np.ndarray) -> np.ndarray:
    """Class by class, and symmetrised where possible: a strong drift makes plain eigenvalues meaningless."""
    exits, decays = rates.sum(axis=1), []
    for members in find_classes(rates).members():
        block = rates[np.ix_(members, members)]
        is_tree = np.count_nonzero(block) == np.count_nonzero(block * block.T) == 2 * len(block) - 2
        if is_tree or (law[members].any() and is_balanced(block, law[members])):
            decays.append(np.linalg.eigvalsh(np.diag(exits[members]) - np.sqrt(block) * np.sqrt(block.T)))
        else:
            decays.append(np.linalg.eigvals(np.diag(exits[members]) - block))
    return np.concatenate(decays)


def _eigenvalues(
    apply: Callable[[np.ndarray], np.ndarray], size: int, count: int, **options: Any
) -> np.ndarray:
    operator = linalg.LinearOperator((size, size), lambda vector: apply(vector.ravel()), dtype=float)
    if size <= 50:
        values = np.linalg.eigvals(operator @ np.eye(size))
        return values[np.argsort(-np.abs(values))[:count]]
    try:
        start = np.random.default_rng(0).random(size)
        return linalg.eigs(operator, count, v0=start, maxiter=300, return_eigenvectors=False, **options)
    except linalg.ArpackNoConvergence:
        raise ValueError(
            "This chain's leading eigenvalues lie too close together to find its spectral gap. "
            "mixing_time(start=...) does not need them."
        ) from None


def _slow_gap(matrix: Matrix, law: np.ndarray, discrete: bool) -> float:
    """From the greatest eigenvalues of the inverse, which elimination applies to full relative accuracy."""
    # Two steps at a time bring an eigenvalue near -1 next to 1 as well.
    doubled = discrete and matrix.diagonal().min() < 0.01
    solve = _poisson_solver(matrix @ matrix if doubled else matrix, law)
    weights = np.sqrt(law) if law.all() else np.ones(len(law))
    count = 1 if is_balanced(matrix, law) else 3
    times = _eigenvalues(lambda vector: weights * solve(vector / weights), len(law), count, tol=1e-10)
    gap = _gap(1 / times[np.abs(times) > 1e-8 * np.abs(times).max()], discrete)
    return gap / (1 + np.sqrt(1 - gap)) if doubled else gap


def _outer_gap(matrix: Matrix, law: np.ndarray, discrete: bool) -> float:
    """By Arnoldi's method on the matrix itself, with the stationary mode taken out."""
    rates = off_diagonal(matrix)
    exits = row_sums(rates)
    left, right = law, np.ones(len(law))
    if is_balanced(rates, law):
        rates, left, right = rates**0.5 * rates.T**0.5, np.sqrt(law), np.sqrt(law)
    clock = 1.0 if discrete else 2 * exits.max()
    step = plus_diagonal(rates / clock, 1 - exits / clock)
    options = {"which": "LM" if discrete else "LR", "ncv": 40, "tol": 1e-5}
    values = _eigenvalues(lambda vector: step @ vector - right * (left @ vector), len(law), 4, **options)
    return _gap((1 - values) * clock, discrete)


def worst_mixing_time(matrix: Matrix, law: np.ndarray, distance: float, discrete: bool) -> float:
    """When every start is within `distance` of the law in total variation: square, then bisect."""

    def is_mixed(transitions: np.ndarray) -> bool:
        return bool(np.abs(transitions - law).sum(axis=1).max() / 2 <= distance)

    reached, time = np.eye(len(law)), 0.0
    if is_mixed(reached):
        return 0.0
    step, transitions = 1.0, as_dense(matrix)
    if not discrete:
        step = 2.0**-30 / -transitions.diagonal().min()
        transitions = transition_matrix(transitions, step)
    ladder = deque([(step, transitions)], maxlen=40 if discrete else 24)
    while not is_mixed(transitions):
        step, transitions = 2 * step, squared(transitions)
        if step == np.inf:
            return step
        ladder.append((step, transitions))
    for step, transitions in reversed(ladder):
        if not is_mixed(further := reached @ transitions):
            reached, time = further, time + step
    return time + ladder[0][0]


def mixing_time_from(
    evolve: Callable[[np.ndarray, np.ndarray], np.ndarray],
    start: np.ndarray,
    law: np.ndarray,
    distance: float,
    unit: float,
    discrete: bool,
) -> float:
    """The same from one start: `evolve(law, waits)` goes on by ever longer waits, and then by finer ones."""
    time, width, bracketed = 0.0, 8 * unit, False
    if np.abs(start - law).sum() / 2 <= distance:
        return time
    while True:
        waits = np.arange(1, 9) * (width / 8)
        laws = evolve(start, waits)
        unmixed = int((np.abs(laws - law).sum(axis=1) / 2 > distance).sum())
        unmixed = min(unmixed, 7) if bracketed else unmixed
        if unmixed:
            time, start = time + waits[unmixed - 1], laws[unmixed - 1]
        bracketed = unmixed < 8
        if bracketed and waits[0] <= (max(1, 1e-12 * time) if discrete else 1e-7 * time):
            return float(time + waits[0])
        width = width / 8 if bracketed else width * 8
