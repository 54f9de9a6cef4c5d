"""Solving (diagonal - rates) x = b among a generator's states, in whichever form is the quickest.

Costs are rough seconds for factoring and a few tens of solutions. They serve only to choose between methods.
"""

import functools
from collections.abc import Callable

import numpy as np
from scipy import sparse
from scipy.linalg import lapack

from ergode.engine.interrupts import sparse_solver

Solver = Callable[[np.ndarray], np.ndarray]

_WIDEST_NARROW, _MOST_ENTRIES = 24, 60_000_000
_LONG, _MOST_REORDERED = 6000, 50_000
_MOST_ITERATIONS = 20_000


class Pattern:
    """The links among `size` states, whatever their rates. Links to states past the last are ignored."""

    def __init__(self, size: int, sources: np.ndarray, targets: np.ndarray) -> None:
        self.size, self._sources, self._targets = size, sources, targets
        self._is_inner = targets < size
        steps = targets - sources
        self._up, self._down = (int(each.max(initial=0, where=self._is_inner)) for each in (steps, -steps))
        self.band = max(self._up, self._down)
        self.is_narrow = self.band <= _WIDEST_NARROW
        # Pivoting fills as many diagonals as lie below the main one. Jumps often go only one way, and
        # factoring the transpose then takes quadratic time instead of cubic.
        self._is_turned = self._up > self._down and not self.is_narrow
        self._below, self._above = (self.band,) * 2 if self.is_narrow else sorted((self._up, self._down))

    @property
    def cost(self) -> float:
        return self._method[0]

    @property
    def is_hard(self) -> bool:
        """As in three dimensions, where the cost far outgrows the size."""
        return self._method[1] is Pattern._by_elimination and self.cost > 0.3 + 10 * self._least_cost

    def solver(self, rates: np.ndarray, diagonal: np.ndarray, iterate_to: float | None = None) -> Solver:
        """By factoring, or by iteration if given a tolerance for it."""
        if iterate_to is None or self.is_narrow:
            return self._method[1](self, rates, diagonal)
        return _iterated(self._matrix(rates, diagonal), iterate_to)

    @functools.cached_property
    def _method(self) -> tuple[float, Callable[["Pattern", np.ndarray, np.ndarray], Solver]]:
        size, below, above = self.size, self._below, self._above
        if self.is_narrow:
            return 2e-8 * size * (1 + self.band), Pattern._by_bands
        entries = size * min(2 * below + above + 1, size)
        cost = 2e-8 * entries + 3e-11 * size * below * above if entries <= _MOST_ENTRIES else np.inf
        if cost > self._least_cost and cost > (sparse_cost := self._sparse_cost()):
            return sparse_cost, Pattern._by_elimination
        return cost, Pattern._by_bands if entries < size**2 or 4 * below < size else Pattern._as_dense

    @property
    def _least_cost(self) -> float:
        return max(4e-6 * self.size, 3e-7 * len(self._sources))

    def _sparse_cost(self) -> float:
        """Elimination ends with a dense block, of the states that part the others into two halves."""
        sources, targets, middle = self._sources, self._targets, self.size // 2
        crossing = ((sources < middle) != (targets < middle)) & self._is_inner
        separator = len(np.unique(np.minimum(sources[crossing], targets[crossing])))
        if (
            separator > 300 and self.size <= _MOST_REORDERED
        ):  # Far links on a line part well in another order.
            from scipy.sparse.csgraph import reverse_cuthill_mckee  # Slow to import.

            matrix = self._matrix(np.ones(len(sources)), np.ones(self.size))
            ranks = np.argsort(reverse_cuthill_mckee(matrix))
            separator = min(
                separator, np.abs(ranks[sources[self._is_inner]] - ranks[targets[self._is_inner]]).max()
            )
        return self._least_cost + 2e-9 * float(separator) ** 3

    @functools.cached_property
    def _band_places(self) -> np.ndarray:
        """Where LAPACK keeps each link of a banded matrix. Links that are ignored go just past the end."""
        rows, columns = (self._sources, self._targets) if self._is_turned else (self._targets, self._sources)
        depth = 2 * self._below + self._above
        places = columns.astype(int) * depth + (self._below + self._above) + rows
        return np.where(self._is_inner, places, self.size * (depth + 1))

    def bands(self, rates: np.ndarray, diagonal: np.ndarray) -> np.ndarray:
        """The rates about this diagonal, in LAPACK's form with room for factoring."""
        rows = 2 * self._below + self._above + 1
        stored = np.bincount(self._band_places, rates, self.size * rows + 1).astype(float, copy=False)
        stored = stored[:-1].reshape(self.size, rows).T
        stored[self._below + self._above] = diagonal
        return stored

    def _by_bands(self, rates: np.ndarray, diagonal: np.ndarray) -> Solver:
        stored, widths = self.bands(-rates, diagonal), (self._below, self._above)
        if self.band == 1 and self.size > 2:
            *three, _ = lapack.dgttrf(stored[3, :-1], diagonal, stored[1, 1:])
            return lambda vector: lapack.dgttrs(*three, vector)[0]
        factors, pivots, _ = lapack.dgbtrf(stored, *widths, overwrite_ab=True)
        return lambda vector: lapack.dgbtrs(factors, *widths, vector, pivots, self._is_turned)[0]

    def _as_dense(self, rates: np.ndarray, diagonal: np.ndarray) -> Solver:
        size = self.size
        places = np.where(self._is_inner, self._sources.astype(int) * size + self._targets, size**2)
        dense = np.bincount(places, -rates, size**2 + 1)[:-1].reshape(size, size).T
        dense[np.diag_indices(size)] += diagonal
        factors, pivots, _ = lapack.dgetrf(dense, overwrite_a=True)
        return lambda vector: lapack.dgetrs(factors, pivots, vector)[0]

    def _by_elimination(self, rates: np.ndarray, diagonal: np.ndarray) -> Solver:
        from scipy.sparse.linalg import splu  # Slow to import, and not needed in one dimension.

        matrix, options = self._matrix(rates, diagonal), {"SymmetricMode": True}
        factor = functools.partial(splu, matrix, "MMD_AT_PLUS_A", diag_pivot_thresh=0.001, options=options)
        return sparse_solver(factor, is_long=self.size > _LONG)

    def _matrix(self, rates: np.ndarray, diagonal: np.ndarray) -> sparse.csc_array:
        inner, states = self._is_inner.nonzero()[0], np.arange(self.size)
        places = np.append(self._targets[inner], states), np.append(self._sources[inner], states)
        return sparse.csc_array((np.append(-rates[inner], diagonal), places), (self.size, self.size))


def _iterated(matrix: sparse.csc_array, tolerance: float) -> Solver:
    from scipy.sparse.linalg import bicgstab, gcrotmk

    scale = 1 / matrix.diagonal()
    scaled = sparse.csr_array(matrix * scale)

    def solve(vector: np.ndarray) -> np.ndarray:
        norm = np.linalg.norm(vector) or 1.0
        for method, most in ((bicgstab, _MOST_ITERATIONS), (gcrotmk, _MOST_ITERATIONS // 40)):
            with np.errstate(all="ignore"):
                result, failed = method(scaled, vector / norm, rtol=tolerance, maxiter=most)
                if not failed and np.linalg.norm(scaled @ result - vector / norm) < 100 * tolerance:
                    return result * scale * norm
        raise ValueError(
            f"The equation on {len(vector):,} states is too stiff to solve. Use simulate instead."
        )

    return solve
