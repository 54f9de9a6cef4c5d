"""A generator at one time, as a linear operator on the probabilities of the states and then the sinks."""

import functools
from collections.abc import Callable

import numpy as np
from scipy import sparse
from scipy.linalg import blas, lapack

from ergode.engine.interrupts import interruptibly
from ergode.laws.space import Links

Solver = Callable[[np.ndarray], np.ndarray]
Product = Callable[[np.ndarray, np.ndarray], object]

MANY_LINKS, _SHORTEST_RUN = 10_000, 6
_OF_THE_LINKS = (
    "size",
    "sinks",
    "fates",
    "sources",
    "targets",
    "factoring_cost",
    "_band",
    "_band_places",
    "_runs",
)
_WIDEST_BAND = 24
_LARGEST_DENSE = 6000
_MOST_ITERATIONS = 20_000


class Operator:
    """`fates` gives the sink to which each state belongs, or -1 for an ordinary state."""

    def __init__(self, size: int, sinks: int, links: Links, fates: np.ndarray) -> None:
        self.size, self.sinks, self.fates = size, sinks, fates
        self.sources, self.targets, self.rates = links
        self.exits = np.bincount(self.sources, self.rates, size).astype(float)

    def with_rates(self, rates: np.ndarray, exits: np.ndarray) -> "Operator":
        """On the same links. `exits` are the sums of the rates by source."""
        changed = object.__new__(Operator)
        vars(changed).update(self._of_the_links, rates=rates, exits=exits)
        return changed

    @functools.cached_property
    def _of_the_links(self) -> dict[str, object]:
        return {name: getattr(self, name) for name in _OF_THE_LINKS}

    @functools.cached_property
    def fastest(self) -> float:
        return float(np.abs(self.exits).max())

    @functools.cached_property
    def is_positive(self) -> bool:
        """Whether this is a Markov chain, to which the subtraction-free solvers apply."""
        return not (self.rates < 0).any()

    @functools.cached_property
    def chain(self) -> sparse.csr_array:
        """The rates among the states and the sinks, by rows."""
        return sparse.csr_array((self.rates, (self.sources, self.targets)), (self.size + self.sinks,) * 2)

    @functools.cached_property
    def forward(self) -> sparse.csr_array:
        """The rate of change of a law is `forward @ law`."""
        states, total = np.arange(self.size), self.size + self.sinks
        rows, columns = (
            np.concatenate([each, states], dtype=np.int32) for each in (self.targets, self.sources)
        )
        return sparse.csr_array((np.append(self.rates, -self.exits), (rows, columns)), (total, total))

    def product(self, scale: float, identity: float) -> Product:
        """Writes (identity + scale * forward) @ law into its second argument."""
        diagonal = identity - scale * np.append(self.exits, np.zeros(self.sinks))
        if self._runs is None:
            matrix = (
                scale * self.forward + identity * sparse.eye_array(len(diagonal))
                if identity
                else self.forward
            )
            return lambda law, out: np.copyto(out, matrix @ law)
        from ergode.laws.runs import multiply

        return functools.partial(multiply, *self._runs, self.rates, diagonal, scale)

    @functools.cached_property
    def _runs(self) -> tuple[np.ndarray, np.ndarray] | None:
        if len(self.rates) < MANY_LINKS:
            return None
        from ergode.laws.runs import runs_of  # It brings in Numba.

        runs = runs_of(self.sources, self.targets, self.size + self.sinks)
        return runs if len(self.rates) > _SHORTEST_RUN * len(runs[0]) else None

    @functools.cached_property
    def _staying(self) -> Links:
        inner = (self.targets < self.size).nonzero()[0]
        return self.sources[inner], self.targets[inner], self.rates[inner]

    @functools.cached_property
    def _leaving(self) -> Links:
        outer = (self.targets >= self.size).nonzero()[0]
        return self.sources[outer], self.targets[outer] - self.size, self.rates[outer]

    def outflow(self, law: np.ndarray) -> np.ndarray:
        """The rate at which each sink fills."""
        sources, sinks, rates = self._leaving
        return np.bincount(sinks, rates * law[sources], self.sinks)

    def rates_into(self, sink: int | None = None) -> np.ndarray:
        """From each state, the rate into this sink, or into any."""
        sources, sinks, rates = self._leaving
        return np.bincount(sources, rates * (sink is None or sinks == sink), self.size).astype(float)

    def closed(self) -> "Operator":
        """Without the links into sinks, so that probability stays where it is instead."""
        return Operator(self.size, 0, self._staying, self.fates)

    @functools.cached_property
    def _band(self) -> int:
        return int(np.abs(self.sources - self.targets).max(initial=0, where=self.targets < self.size))

    @functools.cached_property
    def _band_places(self) -> np.ndarray:
        """Where LAPACK keeps each link of a banded matrix. Links into sinks go to one place past the end."""
        places = (self.sources.astype(int) * 3 + 2) * self._band + self.targets
        return np.where(self.targets < self.size, places, self.size * (3 * self._band + 1))

    @property
    def is_banded(self) -> bool:
        return self._band <= _WIDEST_BAND

    def bands(self, scale: float, diagonal: np.ndarray) -> np.ndarray:
        """The scaled rates among the states about this diagonal, in LAPACK's form with room for factoring."""
        rows = 3 * self._band + 1
        stored = np.bincount(self._band_places, scale * self.rates, self.size * rows + 1).astype(
            float, copy=False
        )
        stored = stored[:-1].reshape(self.size, rows).T
        stored[2 * self._band] = diagonal
        return stored

    def rise(self, law: np.ndarray) -> np.ndarray:
        """The rate of change of a law, where there will be no second product."""
        if self._runs is not None:
            self.product(1.0, 0.0)(law, result := np.empty(len(law)))
            return result
        result = np.bincount(self.targets, self.rates * law[self.sources], len(law)).astype(float, copy=False)
        result[: self.size] -= self.exits * law[: self.size]
        return result

    @property
    def is_open_line(self) -> bool:
        """Whether the states form a line with moves both ways, so that each leads to a sink."""
        if self._band != 1:
            return False
        links = np.bincount(self.sources, minlength=self.size)
        distinct = len(np.unique(self.sources * (self.size + self.sinks) + self.targets)) == len(self.sources)
        return distinct and bool((links[self.fates < 0] == 2).all())

    @property
    def _is_dense(self) -> bool:
        return self.size <= _LARGEST_DENSE and len(self.rates) > 0.04 * self.size**2

    @property
    def product_cost(self) -> float:
        """Rough seconds, like `factoring_cost`. They serve only to choose between methods."""
        return 2e-5 + (1e-9 if self._runs is None else 3e-10) * len(self.rates) + 2e-9 * self.size

    @functools.cached_property
    def factoring_cost(self) -> float:
        if self._band <= _WIDEST_BAND:
            return 2e-8 * self.size * (1 + self._band)
        if self._is_dense:
            return 3e-11 * self.size**3
        sources, targets, middle = self.sources, self.targets, self.size // 2
        crossing = ((sources < middle) != (targets < middle)) & (targets < self.size)
        separator = len(np.unique(np.minimum(sources[crossing], targets[crossing])))
        return self._least_cost + 2e-9 * separator**3

    @property
    def _least_cost(self) -> float:
        return max(4e-6 * self.size, 3e-7 * len(self.rates))

    @property
    def is_hard_to_factor(self) -> bool:
        """As in three dimensions, where the cost far outgrows the size."""
        return not self._is_dense and self.factoring_cost > 0.3 + 10 * self._least_cost

    def resolvent(self, shift: float, iterate_to: float | None = None) -> Solver:
        """Applies (I - shift * forward)^-1, by factoring, or by iteration if given a tolerance for it."""
        solve, size = self.inverse(1 / shift, iterate_to), self.size

        def apply(vector: np.ndarray) -> np.ndarray:
            times = solve(vector[:size])
            sunk = blas.daxpy(vector[size:], self.outflow(times))
            return np.concatenate((blas.dscal(1 / shift, times), sunk))

        return apply

    def inverse(self, leak: float, iterate_to: float | None = None) -> Solver:
        """Applies (leak - forward)^-1 among the states alone."""
        size, band, diagonal = self.size, self._band, self.exits + leak
        if self.is_banded:
            stored = self.bands(-1.0, diagonal)
            if band == 1 and size > 2:
                *three, _ = lapack.dgttrf(stored[3, :-1], diagonal, stored[1, 1:])
                return lambda vector: lapack.dgttrs(*three, vector)[0]
            factors, pivots, _ = lapack.dgbtrf(stored, band, band, overwrite_ab=True)
            return lambda vector: lapack.dgbtrs(factors, band, band, vector, pivots)[0]
        sources, targets, rates = self._staying
        if self._is_dense and iterate_to is None:
            dense = np.bincount(sources * size + targets, -rates, size**2).reshape(size, size).T
            dense[np.diag_indices(size)] += diagonal
            factors, pivots, _ = lapack.dgetrf(dense, overwrite_a=True)
            return lambda vector: lapack.dgetrs(factors, pivots, vector)[0]
        states = np.arange(size)
        entries = np.append(-rates, diagonal), (np.append(targets, states), np.append(sources, states))
        matrix = sparse.csc_array(entries, (size, size))
        return _factored(matrix) if iterate_to is None else _iterated(matrix, iterate_to)


def _factored(matrix: sparse.csc_array) -> Solver:
    from scipy.sparse.linalg import splu  # Slow to import, and not needed in one dimension.

    options = {"SymmetricMode": True}
    factor = functools.partial(splu, matrix, "MMD_AT_PLUS_A", diag_pivot_thresh=0.001, options=options)
    return interruptibly(factor, is_long=matrix.shape[0] > _LARGEST_DENSE).solve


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
