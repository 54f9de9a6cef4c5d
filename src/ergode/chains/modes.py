"""The slowest modes of a large chain, by Arnoldi's method.

A decay is an eigenvalue of the negated generator, or 1 - one of the stochastic matrix.
"""

from collections.abc import Callable

import numpy as np
from scipy import sparse
from scipy.linalg import lapack
from scipy.sparse import linalg

from ergode.chains.linear import LeakySystem
from ergode.chains.matrices import (
    Matrix,
    as_sparse,
    entries,
    exit_rates,
    multiplier,
    off_diagonal,
    plus_diagonal,
    restricted,
    row_sums,
    scaled,
    transposed,
)
from ergode.chains.rewards import poisson_solver
from ergode.engine.interrupts import sparse_solver
from ergode.engine.native import native_with
from ergode.errors import warn

Operator = Callable[[np.ndarray], np.ndarray]

_STEPS_A_LEAP = 48
_MOST_LINKS_FOLLOWED = 4e9  # Several seconds' worth.
_BASIS, _FIRST_LOOK = 30, 12
_PERSISTENT_MODES = 16


class CrowdedError(ValueError):
    def __init__(self) -> None:
        super().__init__(
            "This chain's leading eigenvalues lie too close together to find its spectral gap. "
            "mixing_time(start=...) does not need them."
        )


def gaps_of(decays: np.ndarray, discrete: bool) -> np.ndarray:
    """Of each decay, without ever forming 1 - |1 - decay| by subtraction."""
    gaps = (2 * decays.real - np.abs(decays) ** 2) / (1 + np.abs(1 - decays)) if discrete else decays.real
    return np.maximum(gaps, 0.0)


def greatest_eigenvalues(
    apply: Operator, size: int, count: int, tolerance: float, restarts: int = 300, dtype: type = float
) -> np.ndarray:
    operator = linalg.LinearOperator((size, size), lambda vector: apply(vector.ravel()), dtype=dtype)
    if size <= 50:
        values = np.linalg.eigvals(operator @ np.eye(size))
        return values[np.argsort(-np.abs(values))[:count]]
    start = np.random.default_rng(0).random(size)
    try:
        return linalg.eigs(
            operator, count, v0=start, ncv=_BASIS, maxiter=restarts, tol=tolerance, return_eigenvectors=False
        )
    except linalg.ArpackNoConvergence:
        raise CrowdedError from None


def _inverse(negated: Matrix, shift: complex) -> Operator:
    system = plus_diagonal(negated, np.full(negated.shape[0], -shift)).tocsc()
    return sparse_solver(lambda: linalg.splu(system, "MMD_AT_PLUS_A", 0.01, options={"SymmetricMode": True}))


def least_decay(negated: Matrix, project: Operator = lambda vector: vector) -> complex:
    """The slowest of the decays near 0. Ever nearer shifts tell it from the crowd that a long drift gives."""
    shift: complex = -1e-9 * negated.diagonal().max()
    for _ in range(3):
        solve = _inverse(negated, shift)
        found = greatest_eigenvalues(
            lambda vector, solve=solve: project(solve(project(vector))),  # type: ignore[misc]
            negated.shape[0],
            1,
            1e-3,
            dtype=type(shift),
        )[0]
        decay = shift + 1 / found
        shift = decay - 0.01 / found
        shift = complex(shift) if shift.imag else float(shift.real)
    return decay


def isolated_gap(matrix: Matrix, discrete: bool) -> float | None:
    """The gap if a few plain steps reveal it, as they do where the slowest mode stands apart.

    Steps forward and backward must agree, since either alone can settle on a value that is due to rounding.
    """
    clock = 1.0 if discrete else -2 * matrix.diagonal().min()
    start = np.random.default_rng(0).random(matrix.shape[0])

    def gap_by(steps: Matrix) -> float:
        factor = _outermost(multiplier(steps), start, clock, 1 - discrete)
        # In continuous time, a mode that turns quickly could have a greater factor than a slower one.
        return (
            float(gaps_of(np.array(clock * (1 - factor)), discrete)) if discrete or not factor.imag else 0.0
        )

    gap = gap_by(matrix) if clock else 0.0
    return gap if gap > 1e-4 * clock and abs(gap_by(matrix.T) - gap) < 1e-7 * gap else None


def _outermost(apply: Operator, start: np.ndarray, clock: float, shift: float) -> complex:
    """Apart from 1, the greatest eigenvalue of apply / clock + shift. It is 1 unless a few steps find it.

    ARPACK would go on to the end of its round, which doubles the cost where the eigenvalue stands apart.
    """
    basis, reduced = np.empty((_BASIS + 2, len(start))), np.zeros((_BASIS + 2, _BASIS + 1))
    # Whichever way the chain steps, keeping clear of a constant vector leaves out the eigenvalue 1.
    basis[0], vector, look = len(start) ** -0.5, start, _FIRST_LOOK
    for count in range(_BASIS + 1):
        length = _extend(basis, reduced, count, vector, 1 / clock)
        if count == look or (count and length < 1e-13):
            factor, last = _outermost_pair(reduced[1 : count + 1, 1 : count + 1], shift)
            if (residual := last * length) < 3e-8 * (1 - abs(factor)):
                return factor
            if length < 1e-13:
                break
            look += 2 if residual < 1e-5 else 6
        vector = apply(basis[count + 1])
    return 1.0


@native_with(fastmath={"reassoc", "contract"})
def _extend(basis: np.ndarray, reduced: np.ndarray, count: int, vector: np.ndarray, scale: float) -> float:
    """Append the direction of what is new in the scaled vector, and return its length."""
    new, square = basis[count + 1], 0.0
    for state in range(len(new)):
        new[state] = vector[state] * (scale if count else 1.0)
    for _ in range(2):
        for earlier in range(count + 1):
            known, overlap = basis[earlier], 0.0
            for state in range(len(new)):
                overlap += known[state] * new[state]
            for state in range(len(new)):
                new[state] -= overlap * known[state]
            reduced[earlier, count] += overlap
    for state in range(len(new)):
        square += new[state] * new[state]
    reduced[count + 1, count] = length = np.sqrt(square)
    new *= 1 / length if length else 0.0
    return length


def _outermost_pair(reduced: np.ndarray, shift: float) -> tuple[complex, float]:
    """The greatest shifted eigenvalue, and the size of the last entry of its unit eigenvector."""
    real, imaginary, _, vectors, failed = lapack.dgeev(reduced, compute_vl=False)
    # Of a conjugate pair this is the first, whose vector's two parts are in its column and the next.
    best = np.hypot(real + shift, imaginary).argmax()
    last = np.hypot(vectors[-1, best], vectors[-1, best + 1] if imaginary[best] else 0.0)
    return complex(real[best] + shift, imaginary[best]), np.inf if failed else last


def slow_gap(matrix: Matrix, law: np.ndarray, discrete: bool, reversible: bool) -> float:
    """From the greatest eigenvalues of the inverse, which elimination applies to full relative accuracy."""
    # Two steps at a time bring an eigenvalue near -1 next to 1 as well.
    doubled = discrete and matrix.diagonal().min() < 0.01 and reversible
    solve = poisson_solver(matrix @ matrix if doubled else matrix, law)
    weights = np.sqrt(law) if law.all() else np.ones(len(law))
    times = greatest_eigenvalues(
        lambda vector: weights * solve(vector / weights), len(law), 1 if reversible else 3, 1e-8
    )
    gap = float(gaps_of(1 / times[np.abs(times) > 1e-8 * np.abs(times).max()], discrete).min())
    return gap / (1 + np.sqrt(1 - gap)) if doubled else gap


def with_cycles(matrix: Matrix, negated: Matrix, law: np.ndarray, gap: float, discrete: bool) -> float:
    """The gap, lowered if some oscillation outlasts the modes that gave it, whose decays were near 0.

    `negated` has the chain's decays as its eigenvalues, on a scale that rounding does not upset.
    """
    held = law > 1e-200
    matrix, law = restricted(matrix, held)[0], law[held]
    generator = plus_diagonal(off_diagonal(matrix), -exit_rates(matrix))
    basis = _persistent_modes(matrix, law, gap, discrete)
    guesses = np.linalg.eigvals(-basis.T @ (scaled(generator, np.sqrt(law), 1 / np.sqrt(law)) @ basis))
    guesses = guesses[(guesses.imag > gap) | (discrete & (guesses.real > 1))]
    for guess in guesses[gaps_of(guesses, discrete).argsort()[:3]]:
        if gaps_of(guess, discrete) < 30 * gap:
            # Just outside the region that holds the spectrum, the nearest decays are the slowest.
            shift = (1 - (1 - guess) / abs(1 - guess) * (1 + gap)) if discrete else 1j * guess.imag - gap
            solve = _inverse(negated, complex(shift))
            decays = shift + 1 / greatest_eigenvalues(solve, len(held), 3, 1e-5, dtype=complex)
            gap = float(gaps_of(decays[np.abs(decays) > 4 * gap], discrete).min(initial=gap))
    return gap


def _persistent_modes(matrix: Matrix, law: np.ndarray, gap: float, discrete: bool) -> np.ndarray:
    """An orthonormal basis, weighted by the root of the law, for modes that fade about as slowly as `gap`.

    Going forward and then backward in time undoes a mode's turning but not its fading. So whatever their
    frequencies, these are the slowest modes of a reversible chain, and inverse iteration finds them.
    """
    backward = scaled(transposed(matrix), 1 / law, law)
    if discrete:
        both = sparse.block_array([[None, matrix], [backward, None]], format="csr")
    else:
        both = as_sparse(off_diagonal(matrix + backward) / 2)
    system = LeakySystem(sparse.csr_array(both), np.full(both.shape[0], gap))
    weights = np.sqrt(np.resize(law, both.shape[0]))
    basis = np.random.default_rng(0).standard_normal((len(weights), _PERSISTENT_MODES))
    for _ in range(4):
        images = [weights * system.solve_right(each / weights) for each in basis.T]
        basis = np.linalg.qr(np.transpose(images)).Q
    return np.linalg.qr(basis[: len(law)]).Q


def outer_gap(matrix: Matrix, law: np.ndarray, discrete: bool, reversible: bool) -> float:
    """By Arnoldi's method on a leap of many steps, which spreads out eigenvalues of nearly one modulus."""
    rates = off_diagonal(matrix)
    exits = row_sums(rates)
    left, right = law, np.ones(len(law))
    if reversible:
        rates, left, right = rates**0.5 * rates.T**0.5, np.sqrt(law), np.sqrt(law)
    clock = min(2 * exits.max(), 1.0 if discrete else np.inf)
    step = plus_diagonal(rates / clock, 1 - exits / clock)
    duration = np.ceil(_STEPS_A_LEAP / clock) if discrete else _STEPS_A_LEAP / clock
    chances = _chances_of_steps(duration, clock, discrete)

    def leap(vector: np.ndarray) -> np.ndarray:
        total = np.zeros(len(vector))
        for chance in chances:
            # Not by BLAS, whose threads would spin all through the sparse product.
            vector = vector - right * np.einsum("i,i", left, vector)
            if chance:
                total += chance * vector
            vector = step @ vector
        return total

    def gap_from(log_factor: float) -> float:
        return float(-np.expm1(log_factor / duration) if discrete else -log_factor / duration)

    leaps = max(int(_MOST_LINKS_FOLLOWED / (len(chances) * (entries(step) + 4 * len(law)))), 6)
    rough = _log_growth(leap, len(law), 2)
    if rough < -600:
        return gap_from(rough)
    if leaps > 2 * _BASIS:
        try:
            factors = greatest_eigenvalues(
                lambda vector: leap(vector) * np.exp(-rough),
                len(law),
                2,
                1e-4 if reversible else 1e-5,
                leaps // _BASIS,
            )
            return gap_from(rough + np.log(np.abs(factors).max()))
        except CrowdedError:
            leaps //= 4
    warn(
        "Many of this chain's eigenvalues share nearly one modulus, or it is too large to tell them apart. "
        "The spectral gap comes from how fast a disturbance fades, and may be about 1% too large."
    )
    return gap_from(_log_growth(leap, len(law), leaps))


def _chances_of_steps(duration: float, clock: float, discrete: bool) -> np.ndarray:
    """Of 0, 1, 2, ... ticks of the clock within the duration: a binomial law, or a Poisson law."""
    if discrete and clock == 1:
        return np.eye(_STEPS_A_LEAP + 1)[-1]
    counts = np.arange(min(2.5 * _STEPS_A_LEAP, duration if discrete else np.inf))
    odds = (duration - counts) / (1 - clock) if discrete else duration
    logs = np.append(0, np.cumsum(np.log(odds * clock / (counts + 1))))
    chances = np.exp(logs - logs.max())
    return chances / chances.sum()


def _log_growth(apply: Operator, size: int, count: int) -> float:
    """The mean logarithm of the factor by which a random vector grows, over the later of so many products."""
    vector, logs = np.random.default_rng(1).standard_normal(size), []
    for _ in range(count):
        vector = apply(vector)
        if not (length := np.abs(vector).max()):
            return -np.inf
        length *= np.linalg.norm(vector / length)
        vector /= length
        logs.append(np.log(length))
    return float(np.mean(logs[count // 2 :]))
