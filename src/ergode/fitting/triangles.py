"""Linear algebra on a few rows of expressions, spelled out so that it can run in lanes."""

from collections.abc import Sequence
from typing import Any

from ergode.engine.expression import Expression
from ergode.engine.functions import sqrt, total

Vector = Sequence[Any]
Matrix = Sequence[Sequence[Any]]


def dot(first: Vector, second: Vector) -> Expression:
    """Terms with a factor that is the constant 0 are left out, as are the entries beyond the shorter."""
    pairs = zip(first, second, strict=False)
    return total(a * b for a, b in pairs if not (_is_zero(a) or _is_zero(b)))


def _is_zero(value: Any) -> bool:
    return value.equals(0) if isinstance(value, Expression) else value == 0


def cholesky(matrix: Matrix) -> list[list[Expression]]:
    """The rows of the lower triangular root, each up to the diagonal."""
    root: list[list[Expression]] = []
    for index, given in enumerate(matrix):
        row = solve_lower(root, given[:index])
        root.append([*row, sqrt(given[index] - dot(row, row))])
    return root


def solve_lower(root: Matrix, vector: Vector) -> list[Expression]:
    solution: list[Expression] = []
    for row, value in zip(root, vector, strict=True):
        rest = value - dot(row, solution)
        solution.append(rest if rest.equals(0) else rest * (1 / row[-1]))
    return solution


def solve_upper(root: Matrix, vector: Vector) -> list[Expression]:
    """Solve with the transpose of the root."""
    size = len(root)
    flipped = [[root[size - 1 - j][size - 1 - i] for j in range(i + 1)] for i in range(size)]
    return solve_lower(flipped, vector[::-1])[::-1]


def determinant(root: Matrix) -> Expression:
    product = root[0][-1]
    for row in root[1:]:
        product = product * row[-1]
    return product
