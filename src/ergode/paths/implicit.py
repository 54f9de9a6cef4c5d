"""Schemes that are implicit in the drift, and so stable at any step however stiff it is."""

import numpy as np

from ergode.engine import graph
from ergode.engine.calculus import derivative
from ergode.engine.expression import Expression, where
from ergode.engine.functions import all_of, isfinite, minimum, multiply_add
from ergode.engine.lanes import Scratch, Variable, repeat, span
from ergode.formulas.equations import Equations
from ergode.paths.path import State
from ergode.paths.schemes import Step, shaken

_MOST_ITERATIONS = 100
_RELATIVE_TOLERANCE = 1e-10


def implicit(step: Step) -> State:
    """Backward Euler in the drift: weak order 1. It damps fast transients at once, and fast noise too."""
    return _solve(step, 1.0)


def trapezoidal(step: Step) -> State:
    """Weak order 2 for additive noise, and the exact stationary variance of a linear model at any step."""
    return _solve(step, 0.5)


def _solve(step: Step, weight: float) -> State:
    """Newton's method on y = known + weight * length * drift(y)."""
    step.centre_in_time()
    names, slopes = _jacobian(step.path.equations)
    start = step.state if weight == 1 else step.drifted(step.state, step.drift(), 1 - weight)
    known, reach = shaken(start, step.factors(), step.increments), weight * step.length
    fixed = {name: Variable(value) for name, value in known.items()}
    guess = {name: Variable(step.state[name] if name in names else value) for name, value in known.items()}
    system = _Banded(len(names), max((abs(row - column) for row, column in slopes), default=0))
    settled, iterations = Variable(not names), Variable(0)
    with repeat(lambda: ~settled.value & (iterations.value < _MOST_ITERATIONS), interruptible=False):
        point = {name: variable.value for name, variable in guess.items()}
        drift = step.drift(point)
        entries = (
            where(isfinite(each), -reach * each, 0.0) for each in step.evaluate(slopes.values(), point)
        )
        residuals = [multiply_add(reach, drift[name], fixed[name].value - point[name]) for name in names]
        changes = dict(
            zip(names, system.solve(dict(zip(slopes, entries, strict=True)), residuals), strict=True)
        )
        for name, change in changes.items():
            guess[name].value += change
        scales = {name: abs(point[name]) + abs(fixed[name].value) for name in names}
        settled.value = all_of(
            abs(changes[name]) <= _RELATIVE_TOLERANCE * scales[name] + 1e-300 for name in names
        )
        iterations.value += 1
    step.path.fail(~settled.value, "newton", step.length)
    return {name: variable.value for name, variable in guess.items()}


def _jacobian(equations: Equations) -> tuple[list[str], dict[tuple[int, int], Expression]]:
    """The drifting variables, in an order that keeps the band narrow, and the slopes by row and column."""
    from scipy import sparse

    names = list(equations.drift)
    if not names:
        return [], {}
    position = {name: at for at, name in enumerate(names)}
    pairs = [
        (row, column)
        for row in names
        for column in sorted(graph.symbols_in(equations.drift[row]) & position.keys())
    ]
    rows, columns = ([position[pair[side]] for pair in pairs] for side in (0, 1))
    pattern = sparse.csr_array((np.ones(len(pairs)), (rows, columns)), shape=(len(names), len(names)))
    names = [names[at] for at in sparse.csgraph.reverse_cuthill_mckee(pattern)]
    position = {name: at for at, name in enumerate(names)}
    return names, {
        (position[row], position[column]): derivative(equations.drift[row], column) for row, column in pairs
    }


class _Banded:
    """Gaussian elimination on the identity plus a banded matrix, with swaps that every lane runs."""

    def __init__(self, size: int, band: int) -> None:
        self._size, self._band = size, band
        # Swaps widen the upper band to twice its width. Rows overlap in memory where they are both empty.
        self._stride = min(size, 3 * band)
        self._cells = size * (self._stride + 1) + band
        self._matrix, self._sides = Scratch(self._cells), Scratch(size)

    def solve(self, entries: dict[tuple[int, int], Expression], sides: list[Expression]) -> list[Expression]:
        if not self._band:
            return [side / (1 + entries.get((row, row), 0.0)) for row, side in enumerate(sides)]
        with span(0, self._cells) as cell:
            self._matrix[cell] = 0.0
        for (row, column), entry in entries.items():
            self._matrix[row * self._stride + column] = entry
        for row, side in enumerate(sides):
            self._matrix[row * self._stride + row] += 1
            self._sides[row] = side
        with (
            span(0, self._size) as pivot,
            span(pivot + 1, minimum(pivot + self._band + 1, self._size)) as below,
        ):
            self._eliminate(pivot, below)
        self._substitute_back()
        return [self._sides[row] for row in range(self._size)]

    def _reach(self, row: Expression) -> Expression:
        return minimum(row + 2 * self._band + 1, self._size)

    def _eliminate(self, pivot: Expression, below: Expression) -> None:
        top, bottom = pivot * self._stride, below * self._stride
        first, second = self._matrix[top + pivot], self._matrix[bottom + pivot]
        swap = abs(second) > abs(first)
        ratio = where(second == 0, 0.0, where(swap, first, second) / where(swap, second, first))

        def combine(array: Scratch, upper: Expression, lower: Expression) -> None:
            one, other = array[upper], array[lower]
            array[upper] = where(swap, other, one)
            array[lower] = multiply_add(-ratio, where(swap, other, one), where(swap, one, other))

        combine(self._sides, pivot, below)
        with span(pivot, self._reach(pivot)) as column:
            combine(self._matrix, top + column, bottom + column)

    def _substitute_back(self) -> None:
        with span(self._size - 1, -1, -1) as row:
            rest = Variable(self._sides[row])
            with span(row + 1, self._reach(row)) as column:
                rest.value -= self._matrix[row * self._stride + column] * self._sides[column]
            self._sides[row] = rest.value / self._matrix[row * self._stride + row]
