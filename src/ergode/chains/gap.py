"""The spectral gap. A decay is an eigenvalue of the negated generator, or 1 - one of the matrix."""

from collections.abc import Callable

import numpy as np
from scipy import sparse
from scipy.sparse import linalg

from ergode.chains.linear import LeakySystem
from ergode.chains.matrices import (
    Matrix,
    as_dense,
    as_sparse,
    entries,
    exit_rates,
    off_diagonal,
    plus_diagonal,
    restricted,
    row_numbers,
    row_sums,
    scaled,
    transposed,
)
from ergode.chains.spectrum import MOST_DENSE, is_balanced, poisson_solver
from ergode.chains.stationary import quick_law
from ergode.chains.structure import find_classes
from ergode.errors import warn

Operator = Callable[[np.ndarray], np.ndarray]

_RESOLVED = 1e-6  # A gap below this share of the fastest rate has lost too many digits to rounding.
_STIFF = 500  # The ratio of exit rates beyond which steps at the fastest hardly move the slowest.
_STEPS_A_LEAP = 48
_MOST_LINKS_FOLLOWED = 4e9  # Several seconds' worth.
_BASIS = 30
_PERSISTENT_MODES = 16


class _CrowdedError(ValueError):
    def __init__(self) -> None:
        super().__init__(
            "This chain's leading eigenvalues lie too close together to find its spectral gap. "
            "mixing_time(start=...) does not need them."
        )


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
        if discrete and np.sort(np.abs(decays))[1] >= 1e-2 and np.abs(decays - 2).min() >= 1e-2:
            return gap
        slow = _slow_gap(matrix, law, discrete)
        # The inverse sees only small decays. A cycle that outlasts them shows in the plain eigenvalues.
        return gap if gap < slow - 1e-13 * np.abs(decays).max() else slow
    classes = find_classes(matrix)
    if not (closed := classes.recurrent).all():
        within = spectral_gap(restricted(matrix, closed)[0], law[closed], discrete)
        return min(within, _transient_gap(matrix, classes.labels, closed))
    exits, balanced = exit_rates(matrix), is_balanced(matrix, law)
    is_even = exits.max() < _STIFF * exits.min()
    if (is_even and quick_law(matrix) is not None) or (law.min() < 1e-280 and balanced):
        return _outer_gap(matrix, law, discrete, balanced)
    gap = _slow_gap(matrix, law, discrete)
    return gap if balanced else _with_cycles(as_sparse(matrix), law, gap, discrete)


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
    apply: Operator, size: int, count: int, tolerance: float, restarts: int = 300, dtype: type = float
) -> np.ndarray:
    """Those of greatest modulus."""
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
        raise _CrowdedError from None


def _transient_gap(matrix: Matrix, labels: np.ndarray, closed: np.ndarray) -> float:
    """The slowest decay of a transient class, which is real. Links between classes do not affect it."""
    inner = as_sparse(off_diagonal(matrix))
    between = inner.copy()
    is_inner = labels[row_numbers(inner)] == labels[inner.indices]
    inner.data *= is_inner
    between.data *= ~is_inner
    inner.eliminate_zeros()
    leak, alone = row_sums(between), np.bincount(labels)[labels] == 1
    gap, rest = float(leak[alone & ~closed].min(initial=np.inf)), ~alone & ~closed
    if not rest.any():
        return gap
    inner, leak = restricted(inner, rest)[0], leak[rest]
    exits, symmetric = row_sums(inner) + leak, inner**0.5 * inner.T**0.5
    decay = 1 / abs(_eigenvalues(LeakySystem(inner, leak).solve_right, len(leak), 1, 1e-8)[0])
    is_forest = inner.nnz == symmetric.nnz == 2 * (len(leak) - len(np.unique(labels[rest])))
    # A strong drift ruins the eigenvalues of the inverse, but not those of a symmetric twin.
    if is_forest and decay > _RESOLVED * exits.max():
        twin = linalg.splu(plus_diagonal(-symmetric, exits).tocsc())
        decay = 1 / abs(_eigenvalues(twin.solve, len(leak), 1, 1e-6)[0])
    return min(gap, decay)


def _slow_gap(matrix: Matrix, law: np.ndarray, discrete: bool) -> float:
    """From the greatest eigenvalues of the inverse, which elimination applies to full relative accuracy."""
    # Two steps at a time bring an eigenvalue near -1 next to 1 as well.
    balanced = is_balanced(matrix, law)
    doubled = discrete and matrix.diagonal().min() < 0.01 and (balanced or len(law) <= MOST_DENSE)
    solve = poisson_solver(matrix @ matrix if doubled else matrix, law)
    weights = np.sqrt(law) if law.all() else np.ones(len(law))
    times = _eigenvalues(
        lambda vector: weights * solve(vector / weights), len(law), 1 if balanced else 3, 1e-8
    )
    gap = _gap(1 / times[np.abs(times) > 1e-8 * np.abs(times).max()], discrete)
    return gap / (1 + np.sqrt(1 - gap)) if doubled else gap


def _with_cycles(matrix: Matrix, law: np.ndarray, gap: float, discrete: bool) -> float:
    """The gap, lowered if some oscillation outlasts the modes that gave it, whose decays were near 0."""
    held = law > 1e-200
    matrix, law = restricted(matrix, held)[0], law[held]
    generator = plus_diagonal(off_diagonal(matrix), -exit_rates(matrix))
    generator = scaled(generator, np.sqrt(law), 1 / np.sqrt(law))
    basis = _persistent_modes(matrix, law, gap, discrete)
    guesses = np.linalg.eigvals(-basis.T @ (generator @ basis))
    guesses = guesses[(guesses.imag >= 0) & (np.abs(guesses) > 4 * gap)]
    for guess in sorted(guesses, key=lambda each: _gap(np.array([each]), discrete))[:3]:
        if _gap(np.array([guess]), discrete) < 30 * gap:
            # Just outside the region that holds the spectrum, the nearest decays are the slowest.
            shift = (1 - (1 - guess) / abs(1 - guess) * (1 + gap)) if discrete else 1j * guess.imag - gap
            system = linalg.splu(plus_diagonal(-generator, np.full(len(law), -complex(shift))).tocsc())
            decays = shift + 1 / _eigenvalues(system.solve, len(law), 3, 1e-8, dtype=complex)
            if (turning := np.abs(decays) > 4 * gap).any():
                gap = min(gap, _gap(decays[turning], discrete))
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
        basis = np.linalg.qr(np.array([weights * system.solve_right(each / weights) for each in basis.T]).T)[
            0
        ]
    return np.linalg.qr(basis[: len(law)])[0]


def _outer_gap(matrix: Matrix, law: np.ndarray, discrete: bool, balanced: bool) -> float:
    """By Arnoldi's method on a leap of many steps, which spreads out eigenvalues of nearly one modulus."""
    rates = off_diagonal(matrix)
    exits = row_sums(rates)
    left, right = law, np.ones(len(law))
    if balanced:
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
            factors = _eigenvalues(
                lambda vector: leap(vector) * np.exp(-rough),
                len(law),
                2,
                1e-4 if balanced else 1e-5,
                leaps // _BASIS,
            )
            return gap_from(rough + np.log(np.abs(factors).max()))
        except _CrowdedError:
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
