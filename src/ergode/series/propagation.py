"""The mean and mean square of a diffusion's change over a finite time, from its backward equation.

Everything is held at a few dozen nodes, and is a parabola near each. That is exact for a linear drift, and it
lets the outermost nodes stand for all that lies beyond them, with no wall.
"""

from typing import NamedTuple

import numpy as np

_SIMPSON = np.array([1, 4, 2, 4, 2, 4, 2, 4, 1]) / 24
_DURATIONS = 4


class Grid(NamedTuple):
    """`taylor` takes a function's values at the nodes to itself, its slope and half its curvature there."""

    nodes: np.ndarray
    taylor: np.ndarray  # (3, nodes, nodes)


class Durations(NamedTuple):
    """A few that stand for all."""

    values: np.ndarray
    chances: np.ndarray


def grid_of(nodes: np.ndarray) -> Grid:
    rows = np.arange(len(nodes))[:, None]
    near = rows.clip(1, len(nodes) - 2) + np.arange(-1, 2)
    parabolas = np.linalg.inv((nodes[near] - nodes[rows])[..., None] ** np.arange(3))
    taylor = np.zeros((3, len(nodes), len(nodes)))
    taylor[:, rows, near] = parabolas.swapaxes(0, 1)
    return Grid(nodes, taylor)


def durations_of(sample: np.ndarray) -> Durations:
    """Gauss's quadrature for their own law."""
    polynomials = np.linalg.qr(np.vander(sample - sample.mean(), _DURATIONS, increasing=True))[0]
    values, vectors = np.linalg.eigh((polynomials.T * sample) @ polynomials)
    return Durations(values, vectors[0] ** 2)


def _exponential(matrix: np.ndarray) -> np.ndarray:
    """Taylor's series, squared. SciPy's would wake a second pool of threads, at many times the cost."""
    halvings = int(np.clip(np.frexp(abs(matrix).sum(axis=1).max())[1] + 1, 0, 60))
    small, identity = matrix * 0.5**halvings, np.eye(len(matrix))
    total = identity
    for order in range(8, 0, -1):
        total = identity + small @ total / order
    return np.linalg.matrix_power(total, 2**halvings)


def moments(grid: Grid, coefficients: np.ndarray, duration: float) -> tuple[np.ndarray, np.ndarray]:
    """Both moments from each node, and their slopes in the `coefficients`: drift and diffusion at each node.

    The slopes have the shape (moments, nodes, coefficients, nodes). A change in the generator acts for the
    whole step, between the paths that lead up to a time and the moments that follow it.
    """
    nodes, count = grid.nodes, len(grid.nodes)
    generator = np.einsum("cn,cnm->nm", coefficients, grid.taylor[1:])
    chances = np.empty((len(_SIMPSON), count, count))
    chances[0], chances[1] = np.eye(count), _exponential(generator * (duration / (len(_SIMPSON) - 1)))
    for part in range(2, len(_SIMPSON)):
        np.matmul(chances[part - 1], chances[1], out=chances[part])
    powers = chances @ np.column_stack([nodes, nodes**2])
    effects = grid.taylor[1:] @ powers[::-1, None] * (duration * _SIMPSON)[:, None, None, None]
    slopes = chances.T @ effects.transpose(2, 0, 3, 1).reshape(count, len(_SIMPSON), 4)
    slopes = slopes.reshape(count, count, 2, 2).transpose(2, 1, 3, 0)
    slopes[1] -= 2 * nodes[:, None, None] * slopes[0]
    mean, square = powers[-1].T
    return np.array([mean - nodes, square - nodes * (2 * mean - nodes)]), slopes
