"""The spectral gap, by whichever method suits the chain."""

import math
from fractions import Fraction

import numpy as np

from ergode.chains import modes, similar
from ergode.chains.linear import LeakySystem
from ergode.chains.matrices import (
    MOST_DENSE,
    Matrix,
    as_dense,
    as_sparse,
    exit_rates,
    off_diagonal,
    plus_diagonal,
    restricted,
    row_numbers,
    row_sums,
    scaled,
)
from ergode.chains.stationary import is_balanced, quick_law, stationary_law
from ergode.chains.structure import Classes, find_classes, period
from ergode.engine.interrupts import interruptibly
from ergode.errors import warn

_ALWAYS_DENSE = 250
_RESOLVED = 1e-6  # A gap below this share of the fastest rate has lost too many digits to rounding.
_STIFF = 500  # The ratio of exit rates beyond which steps at the fastest hardly move the slowest.
_GENTLE, _UNDERFLOW = 1e-9, 1e-250  # Of the least stationary probability.


def spectral_gap(matrix: Matrix, discrete: bool) -> float:
    """1 - |second eigenvalue|, or the slowest rate of decay. Here the diagonal counts."""
    if matrix.shape[0] > 100 and (gap := modes.isolated_gap(matrix, discrete)) is not None:
        return gap
    classes = find_classes(matrix)
    if classes.closed.sum() > 1 or (discrete and period(matrix, classes) > 1):
        return 0.0
    if not classes.closed.all():  # Links between classes do not affect the eigenvalues.
        within = spectral_gap(restricted(matrix, classes.recurrent)[0], discrete)
        return min(within, _transient_gap(matrix, classes))
    rest, restarts = similar.without_restarts(matrix, discrete)
    if not restarts:
        matrix, fastest = similar.merged(matrix)
        return min(_irreducible_gap(matrix, discrete), fastest)
    if not discrete:
        rates = off_diagonal(rest)
        return restarts + spectral_gap(plus_diagonal(rates, -row_sums(rates)), discrete)
    sums = row_sums(rest)
    return restarts + (1 - restarts) * spectral_gap(scaled(rest, 1 / sums), discrete) if sums.all() else 1.0


def _irreducible_gap(matrix: Matrix, discrete: bool) -> float:
    if matrix.shape[0] == 1:
        return 1.0 if discrete else np.inf
    law, exits = stationary_law(matrix), exit_rates(matrix)
    reversible = is_balanced(matrix, law)
    is_thin = reversible and len(law) > _ALWAYS_DENSE and as_sparse(matrix).nnz < 12 * len(law)
    if len(law) <= MOST_DENSE and not (is_thin and law.min() > _UNDERFLOW and quick_law(matrix) is None):
        return _dense_gap(matrix, law, discrete, reversible)
    if law.min() < _UNDERFLOW and (even := similar.balanced(matrix)) is not None:
        negated = plus_diagonal(-even[0], exits)
        gap = _drifting_gap(negated, law, even[1], discrete)
        if gap > _RESOLVED * exits.max():
            turns = discrete or not reversible
            return modes.with_cycles(as_sparse(matrix), negated, law, gap, discrete) if turns else gap
    elif exits.max() < _STIFF * exits.min() and quick_law(matrix) is not None:
        return modes.outer_gap(matrix, law, discrete, reversible)
    gap, root = modes.slow_gap(matrix, law, discrete, reversible), np.sqrt(np.maximum(law, _UNDERFLOW))
    if reversible:
        return gap
    matrix = as_sparse(matrix)
    negated = plus_diagonal(-scaled(off_diagonal(matrix), root, 1 / root), exits)
    return modes.with_cycles(matrix, negated, law, gap, discrete)


def _drifting_gap(negated: Matrix, law: np.ndarray, logs: np.ndarray, discrete: bool) -> float:
    right = np.exp(logs)
    left = law / np.maximum(right, _UNDERFLOW)
    decay = modes.least_decay(negated, lambda vector: vector - right * np.einsum("i,i", left, vector))
    return float(modes.gaps_of(np.array(decay), discrete))


def _dense_gap(matrix: Matrix, law: np.ndarray, discrete: bool, reversible: bool) -> float:
    """From all the eigenvalues."""
    rates = as_dense(off_diagonal(matrix))
    exits = np.diag(rates.sum(axis=1))
    if reversible:
        decays = np.linalg.eigvalsh(exits - np.sqrt(rates) * np.sqrt(rates.T))
    else:
        even = similar.balanced(rates) if law.min() < _GENTLE else None
        negated = exits - (rates if even is None else as_dense(even[0]))
        decays = interruptibly(lambda: np.linalg.eigvals(negated), negated.size > _ALWAYS_DENSE**2)
    decays, fastest = np.delete(decays, np.abs(decays).argmin()), exits.max()
    gaps = modes.gaps_of(decays, discrete)
    gap = float(gaps.min())
    if gap > _RESOLVED * fastest:
        if not reversible:
            _warn_if_sensitive(negated, decays[gaps.argmin()], gap)
        return gap
    if discrete and (stride := _common_period(1 - decays[gaps < _RESOLVED], len(law))) > 1:
        # Over a whole turn, an oscillation that hardly fades becomes a decay near 0, where digits are kept.
        turn = np.linalg.matrix_power(as_dense(matrix), stride)
        return float(-np.expm1(np.log1p(-spectral_gap(turn, discrete)) / stride))
    slow = modes.slow_gap(matrix, law, discrete, reversible)
    # The inverse sees only small decays. A cycle that outlasts them shows in the plain eigenvalues.
    return gap if gap < slow - 2e-13 * fastest else slow


def _common_period(factors: np.ndarray, size: int) -> int:
    """The fewest steps that bring these eigenvalues round to the real axis. 1 if any is no root of unity."""
    turns = np.angle(factors) / (2 * np.pi)
    fractions = [Fraction(turn).limit_denominator(size) for turn in turns]
    is_near = np.allclose(turns, np.array(fractions, float), 0, 1e-4 / size)
    steps = math.lcm(*(each.denominator for each in fractions))
    return steps if is_near and steps * _RESOLVED < 1 else 1


def _warn_if_sensitive(negated: np.ndarray, decay: complex, gap: float) -> None:
    """If rounding the entries could move the decay by a thousandth of the gap."""
    probe, point = np.cos(np.arange(len(negated)) ** 2), np.real_if_close(decay - 1e-3 * gap, tol=1e-300)
    image = np.linalg.solve(negated - point * np.eye(len(negated)), probe)
    if not np.abs(image).max() * negated.max() < 1e13:
        warn(
            "Changes as small as rounding in this chain's entries move its eigenvalues, so the spectral "
            f"gap, {gap:.3g}, may be too small and says little about it. Use mixing_time()."
        )


def _transient_gap(matrix: Matrix, classes: Classes) -> float:
    """The slowest decay of a transient class, which is real."""
    inner, labels = as_sparse(off_diagonal(matrix)), classes.labels
    between = inner.copy()
    is_inner = labels[row_numbers(inner)] == labels[inner.indices]
    inner.data *= is_inner
    between.data *= ~is_inner
    inner.eliminate_zeros()
    leak, alone = row_sums(between), np.bincount(labels)[labels] == 1
    gap, rest = float(leak[alone & ~classes.recurrent].min(initial=np.inf)), ~alone & ~classes.recurrent
    if not rest.any():
        return gap
    inner, leak = restricted(inner, rest)[0], leak[rest]
    exits = row_sums(inner) + leak
    if len(leak) > 8 and (even := similar.balanced(inner)) is not None:
        decay = modes.least_decay(plus_diagonal(-even[0], exits)).real
        if decay > _RESOLVED * exits.max():
            return min(gap, decay)
    times = modes.greatest_eigenvalues(LeakySystem(inner, leak).solve_right, len(leak), 1, 1e-8)
    return min(gap, 1 / abs(times[0]))
