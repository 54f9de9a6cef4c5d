"""Pivot moves on a short walk, held as plain coordinates. Below a few hundred steps that beats the tree.

A grid gives the number of the site that was last put in each cell. It is never cleared: an entry counts only
if that site is still there. It wraps round, and is too wide for a walk to meet itself that way.
"""

import numpy as np

from ergode.engine.native import open_stream
from ergode.walks.kernels import below, helper, kernel
from ergode.walks.lattice import IMAGE

MOST_SITES = {2: 511, 3: 255}  # The grid is one wider.

# A site is x + 2^16 y + 2^32 z. Only the low 9 bits of each count, so the walk may wander.
_LOW_BITS = 0x1FF_01FF_01FF
_STRIDES = np.array([1, -1, 2**16, -(2**16), 2**32, -(2**32)])
_TURNED = _STRIDES[IMAGE[:, ::2]]  # Where each symmetry sends each axis.
_CARRIES = 0x4000_4000_4000  # A multiple of 512 in each coordinate, which keeps it from borrowing.

# The sites, room for those of a trial, and the grid.
Board = tuple[np.ndarray, np.ndarray, np.ndarray]


def new_board(dim: int) -> Board:
    side = MOST_SITES[dim] + 1
    return (
        np.empty(side, np.int64),
        np.empty(side, np.int64),
        np.zeros(side**dim, np.min_scalar_type(side - 1)),
    )


@helper
def _cell(grid: np.ndarray, site: int) -> np.uint64:
    if len(grid) == 512**2:
        return np.uint64(site & 0x1FF | site >> 7 & 0x3FE00)
    return np.uint64(site & 0xFF | site >> 8 & 0xFF00 | site >> 16 & 0xFF0000)


@helper
def _arm(site: int, origin: int) -> tuple[int, int, int]:
    """The coordinates of a site from another, which is under 256 steps away."""
    arm = site - origin + _CARRIES + 0x100_0100_0100
    return (arm & 0x1FF) - 256, (arm >> 16 & 0x1FF) - 256, (arm >> 32 & 0x1FF) - 256


@helper
def _try_pivot(board: Board, count: int, pivot: int, symmetry: int) -> bool:
    """Move the shorter end, testing outwards from the pivot so as to fail early."""
    sites, moved, grid = board
    way, length = (-1, pivot) if 2 * pivot < count else (1, count - 1 - pivot)
    low, high = (pivot, count) if way < 0 else (0, pivot)
    origin, turned = sites[np.uint64(pivot)], _TURNED[np.uint64(symmetry)]
    for offset in range(1, length + 1):
        x, y, z = _arm(sites[np.uint64(pivot + way * offset)], origin)
        moved[offset] = site = (origin + _CARRIES + x * turned[0] + y * turned[1] + z * turned[2]) & _LOW_BITS
        other = grid[_cell(grid, site)]
        if (sites[other] == site) & (other >= low) & (other < high):
            return False
    for offset in range(1, length + 1):
        sites[np.uint64(pivot + way * offset)] = moved[offset]
        grid[_cell(grid, moved[offset])] = pivot + way * offset
    return True


@kernel
def sample_short_chain(
    position: np.ndarray,
    squared_distance: np.ndarray,
    thin: int,
    board: Board,
    key: np.ndarray,
    path: int,
    cancel: np.ndarray,
) -> int:
    """Pivot the walk in `position` as `pivot.sample_walk` does, for at most MOST_SITES sites."""
    stream = open_stream(key, path + 2**62)  # The path's own stream made the walk.
    (count, dim), (sites, _, grid) = position.shape, board
    for place in range(count):
        site = _CARRIES
        for axis in range(dim):
            site += position[place, axis] << 16 * axis
        sites[place] = site & _LOW_BITS
        grid[_cell(grid, sites[place])] = place
    accepted = 0
    for draw in range(len(squared_distance)):
        for _ in range(thin):
            if cancel[0]:
                return 0
            pivot, stream = below(count - 1, stream)
            symmetry, stream = below(7 if dim == 2 else 47, stream)
            accepted += _try_pivot(board, count, pivot, symmetry + 1)
        middle = sites[count // 2]
        (x, y, z), (a, b, c) = _arm(sites[0], middle), _arm(sites[count - 1], middle)
        squared_distance[draw] = (x - a) ** 2 + (y - b) ** 2 + (z - c) ** 2
    return accepted
