"""A process's Wiener processes, their correlation, and the factor of each in each variable."""

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np

from ergode.engine import graph
from ergode.engine.calculus import derivatives
from ergode.engine.expression import Expression, cast, element
from ergode.engine.functions import total
from ergode.errors import ModelError, choices
from ergode.formulas.scope import Scope, Term

_ROUNDING = 1e-10


class Noise:
    """`factors[variable][k]` multiplies the increment of Wiener process number k.

    Correlations are data: expressions read them from the buffers that `buffers` returns.
    """

    def __init__(self, noise: Mapping[str, Any], correlation: Any, scope: Scope, constants: Scope) -> None:
        numbers: dict[Any, int] = {}
        self.terms: list[Term] = []
        self.factors: dict[str, dict[int, Expression]] = {}
        for variable, given in noise.items():
            for source, formula in given.items() if isinstance(given, Mapping) else [(variable, given)]:
                label = f"the noise of {variable!r}" + ("" if source == variable else f" from {source!r}")
                self.terms.append(scope.scalar(formula, label))
                number, factor = numbers.setdefault(source, len(numbers)), self.terms[-1].expression
                if not factor.equals(0):
                    self.factors.setdefault(variable, {})[number] = factor
        self.sources = list(numbers)
        self.pairs: dict[tuple[int, int], Any] = {}
        for (first, second), formula in _pairs_in(correlation):
            for name in {first, second} - numbers.keys():
                raise ModelError(
                    f"The correlation names {name!r}, which is no noise. {choices(name, numbers)}"
                )
            label = f"the correlation of {first!r} and {second!r}"
            value = formula if isinstance(formula, float) else constants.scalar(formula, label).expression
            self.pairs[numbers[first], numbers[second]] = value
        linked = (pair for pair, value in self.pairs.items() if not isinstance(value, float) or value != 0)
        self._linked = {ordered for a, b in linked if a != b for ordered in ((a, b), (b, a))}
        # The Wiener processes that the buffer "mixing" combines, in its order.
        self.mixed = sorted({first for first, _ in self._linked})

    def __len__(self) -> int:
        return len(self.sources) if self.factors else 0

    def correlation(self, first: int, second: int) -> Expression:
        if (first, second) in self._linked:
            return element("correlation", first * len(self.sources) + second)
        return cast(float(first == second))

    def covariation(self, factors: Mapping[int, Expression], source: int) -> Expression:
        """The covariance per unit time of a sum of noises with one Wiener process."""
        related = (each for each in factors if each == source or (each, source) in self._linked)
        return total(factors[each] * self.correlation(each, source) for each in related)

    def covariance(self, first: Mapping[int, Expression], second: Mapping[int, Expression]) -> Expression:
        """The covariance per unit time of two sums of noises; of two variables' factors, an entry of B."""
        shared = ((self.covariation(first, source), factor) for source, factor in second.items())
        return total(covariation * factor for covariation, factor in shared if not covariation.equals(0))

    @functools.cached_property
    def feedback(self) -> dict[tuple[str, int], list[str]]:
        """For each factor that depends on noisy variables, those variables."""
        found = {}
        for variable, factors in self.factors.items():
            for source, factor in factors.items():
                if noisy := sorted(graph.symbols_in(factor) & self.factors.keys()):
                    found[variable, source] = noisy
        return found

    def stratonovich_drift(self, variable: str) -> Expression:
        """What must be added to a Stratonovich drift to give the Ito one."""
        terms = []
        for source, factor in self.factors.get(variable, {}).items():
            movers = self.feedback.get((variable, source), [])
            terms += derivatives(
                [factor], {name: self.covariation(self.factors[name], source) for name in movers}
            )
        return total(terms) / 2

    def buffers(self, values: Mapping[str, Any]) -> dict[str, np.ndarray]:
        """The correlation matrix, and a triangular root of its part among `mixed`, for these parameters."""
        if not self.pairs:
            return {}
        matrix = np.eye(len(self.sources))
        given: dict[tuple[int, int], float] = {}
        for (first, second), value in self.pairs.items():
            number = value if isinstance(value, float) else float(graph.evaluate([value], values)[0])
            label = f"The correlation of {self.sources[first]!r} and {self.sources[second]!r} is {number:g}"
            if not abs(number) <= 1 + _ROUNDING or (first == second and abs(number - 1) > _ROUNDING):
                raise ModelError(f"{label}, but must be {'1' if first == second else 'from -1 to 1'}.")
            if abs(given.get((second, first), number) - number) > _ROUNDING:
                raise ModelError(
                    f"{label}, but {given[second, first]:g} the other way round. Make it symmetric."
                )
            matrix[first, second] = matrix[second, first] = given[first, second] = number
        return {
            "correlation": matrix.ravel(),
            "mixing": _root(matrix[np.ix_(self.mixed, self.mixed)]).ravel(),
        }


def _pairs_in(correlation: Any) -> list[tuple[Any, Any]]:
    if correlation is None:
        return []
    if hasattr(correlation, "columns"):
        if set(correlation.index) != set(correlation.columns):
            raise ModelError("A correlation table needs the same labels on its rows and its columns.")
        cells = zip(correlation.index, correlation.to_numpy(float).tolist(), strict=True)
        return [
            ((row, column), value)
            for row, values in cells
            for column, value in zip(correlation.columns, values, strict=True)
        ]
    if not isinstance(correlation, Mapping) or not all(
        isinstance(key, tuple) and len(key) == 2 for key in correlation
    ):
        raise ModelError("correlation must be a dict such as {('s', 'v'): -0.7}, or a labelled DataFrame.")
    return list(correlation.items())


def _root(matrix: np.ndarray) -> np.ndarray:
    """A lower triangular L with L L' = matrix, which may be singular, as at a correlation of 1."""
    try:
        return np.ascontiguousarray(np.linalg.cholesky(matrix))
    except np.linalg.LinAlgError:
        values, vectors = np.linalg.eigh(matrix)
    if values[0] < -_ROUNDING * len(matrix):
        raise ModelError(
            f"The correlations contradict each other: their matrix has the negative eigenvalue "
            f"{values[0]:.3g}. Check them, or shrink them toward 0."
        )
    return np.ascontiguousarray(np.linalg.qr((vectors * np.sqrt(np.maximum(values, 0))).T).R.T)
