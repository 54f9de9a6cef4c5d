"""Inside a kernel: solve with the identity less a multiple of the drift's Jacobian."""

import contextlib
from collections.abc import Callable, Collection
from typing import Any

import numpy as np

from ergode.engine import graph
from ergode.engine.calculus import derivative
from ergode.engine.cells import Cells
from ergode.engine.expression import Expression, where
from ergode.engine.functions import isfinite, minimum, multiply_add
from ergode.engine.lanes import Variable, span
from ergode.formulas.equations import Equations
from ergode.paths.path import State
from ergode.paths.schemes import Step

_MOST_UNROLLED = 4


def finite(slope: Expression) -> Expression:
    return where(isfinite(slope), slope, 0.0)


def jacobian(equations: Equations) -> dict[tuple[str, str], Expression]:
    """The slope of each drift by each drifting variable that it uses."""
    drift = equations.drift
    return {
        (name, other): derivative(each, other)
        for name, each in drift.items()
        for other in sorted(graph.symbols_in(each) & drift.keys())
    }


def _narrow_order(names: list[str], entries: Collection[tuple[str, str]]) -> list[str]:
    """The variables in an order that keeps the band narrow."""
    position = {name: at for at, name in enumerate(names)}
    rows, columns = ([position[entry[side]] for entry in entries] for side in (0, 1))
    if np.abs(np.subtract(rows, columns)).max(initial=0) <= 1:  # No order is better, and the import is slow.
        return names
    from scipy import sparse

    pattern = sparse.csr_array((np.ones(len(rows)), (rows, columns)), shape=(len(names), len(names)))
    return [names[at] for at in sparse.csgraph.reverse_cuthill_mckee(pattern)]


class Linearised:
    """Gaussian elimination within a band, with swaps that every lane runs. A small system is unrolled."""

    def __init__(self, equations: Equations) -> None:
        drift, slopes = equations.drift, jacobian(equations)
        self._size, self._looped = len(drift), len(drift) > _MOST_UNROLLED
        self._names = _narrow_order(list(drift), slopes) if self._looped else list(drift)
        position = {name: at for at, name in enumerate(self._names)}
        self._slopes = {(position[name], position[other]): each for (name, other), each in slopes.items()}
        self._band = max((abs(row - column) for row, column in self._slopes), default=0)
        # Swaps widen the upper band to twice its width. Rows overlap in memory where they are both empty.
        self._stride = min(self._size, 3 * self._band)
        # Below the diagonal, the matrix keeps each elimination's ratio, and `_swaps` whether it swapped.
        cells = self._size * (self._stride + 1) + self._band
        self._matrix, self._swaps = Cells(cells, self._looped), Cells(cells, self._looped)
        self._sides = Cells(self._size, self._looped)

    def _loop(self, start: Any, stop: Any, body: Callable[[Any], object]) -> None:
        with span(start, minimum(stop, self._size)) if self._looped else contextlib.nullcontext() as index:
            for each in [index] if self._looped else range(start, min(stop, self._size)):
                body(each)

    def _below_each_pivot(self, body: Callable[[Any, Any], object]) -> None:
        def column(pivot: Any) -> None:
            self._loop(pivot + 1, pivot + self._band + 1, lambda below: body(pivot, below))

        self._loop(0, self._size, column)

    def factorise(self, step: Step, point: State | None, reach: Expression) -> None:
        matrix, stride = self._matrix, self._stride
        matrix.assign(lambda _: 0.0)
        for (row, column), slope in zip(
            self._slopes, step.evaluate(self._slopes.values(), point), strict=True
        ):
            matrix[row * stride + column] = -reach * finite(slope)
        self._loop(
            0, self._size, lambda row: matrix.__setitem__(row * (stride + 1), matrix[row * (stride + 1)] + 1)
        )
        self._below_each_pivot(self._eliminate)
        self._loop(
            0, self._size, lambda row: matrix.__setitem__(row * (stride + 1), 1 / matrix[row * (stride + 1)])
        )

    def _eliminate(self, pivot: Any, below: Any) -> None:
        top, bottom = pivot * self._stride, below * self._stride
        first, second = self._matrix[top + pivot], self._matrix[bottom + pivot]
        swap = abs(second) > abs(first)
        ratio = where(second == 0, 0.0, where(swap, first, second) / where(swap, second, first))
        self._loop(
            pivot,
            pivot + 2 * self._band + 1,
            lambda column: _combine(self._matrix, top + column, bottom + column, swap, ratio),
        )
        self._matrix[bottom + pivot], self._swaps[bottom + pivot] = ratio, where(swap, 1.0, 0.0)

    def solve(self, sides: State) -> dict[str, Expression]:
        def replay(pivot: Any, below: Any) -> None:
            cell = below * self._stride + pivot
            _combine(self._sides, pivot, below, self._swaps[cell] != 0, self._matrix[cell])

        for row, name in enumerate(self._names):
            self._sides[row] = sides[name]
        self._below_each_pivot(replay)
        self._loop(0, self._size, lambda count: self._substitute(self._size - 1 - count))
        return {name: self._sides[row] for row, name in enumerate(self._names)}

    def _substitute(self, row: Any) -> None:
        rest, first = Variable(self._sides[row]), row * self._stride

        def subtract(column: Any) -> None:
            rest.value = multiply_add(-self._matrix[first + column], self._sides[column], rest.value)

        self._loop(row + 1, row + 2 * self._band + 1, subtract)
        self._sides[row] = rest.value * self._matrix[first + row]


def _combine(array: Cells, upper: Any, lower: Any, swap: Expression, ratio: Expression) -> None:
    one, other = array[upper], array[lower]
    array[upper] = where(swap, other, one)
    array[lower] = multiply_add(-ratio, where(swap, other, one), where(swap, one, other))
