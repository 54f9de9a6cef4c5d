"""A generator at one time, as a linear operator on the probabilities of the states and then the sinks."""

import functools
from collections.abc import Callable

import numpy as np
from scipy import sparse
from scipy.linalg import blas

from ergode.laws.factoring import Pattern, Solver
from ergode.laws.space import Links

Product = Callable[[np.ndarray, np.ndarray], object]

MANY_LINKS, _SHORTEST_RUN = 10_000, 6
_OF_THE_LINKS = ("size", "sinks", "fates", "sources", "targets", "pattern", "_runs")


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
    def _leaving(self) -> Links:
        outer = (self.targets >= self.size).nonzero()[0]
        return self.sources[outer], self.targets[outer] - self.size, self.rates[outer]

    def outflow(self, law: np.ndarray) -> np.ndarray:
        """The rate at which each sink fills."""
        sources, sinks, rates = self._leaving
        return np.bincount(sinks, rates * law[sources], self.sinks)

    @property
    def leaks(self) -> np.ndarray:
        """From each state, the rate into the sinks."""
        sources, _, rates = self._leaving
        return np.bincount(sources, rates, self.size).astype(float)

    def only(self, kept: np.ndarray) -> "Operator":
        """With these of its links."""
        links = self.sources[kept], self.targets[kept], self.rates[kept]
        return Operator(self.size, self.sinks, links, self.fates)

    def closed(self) -> "Operator":
        """Without the links into sinks, so that probability stays where it is instead."""
        inner = (self.targets < self.size).nonzero()[0]
        return Operator(
            self.size, 0, (self.sources[inner], self.targets[inner], self.rates[inner]), self.fates
        )

    @functools.cached_property
    def pattern(self) -> Pattern:
        return Pattern(self.size, self.sources, self.targets)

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
        if self.pattern.band != 1:
            return False
        links = np.bincount(self.sources, minlength=self.size)
        distinct = len(np.unique(self.sources * (self.size + self.sinks) + self.targets)) == len(self.sources)
        return distinct and bool((links[self.fates < 0] == 2).all())

    @property
    def product_cost(self) -> float:
        """Rough seconds, like the cost of factoring."""
        return 2e-5 + (1e-9 if self._runs is None else 3e-10) * len(self.rates) + 2e-9 * self.size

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
        return self.pattern.solver(self.rates, self.exits + leak, iterate_to)
