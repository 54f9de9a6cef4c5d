"""Pivot moves on a short walk, held as plain coordinates. Below a few hundred steps that beats the tree.

A grid gives the number of the site that was last put in each cell. It is never cleared: an entry counts only
if that site is still there. It wraps round, and is too wide for a walk to meet itself that way.
"""

import numpy as np

from ergode.engine.native import open_stream
from ergode.walks.dimerization import Pieces, write_short_walk
from ergode.walks.kernels import below, helper, kernel
from ergode.walks.lattice import IMAGE

MOST_SITES = 255

# A site is x + 2^16 y + 2^32 z. Only the low byte of each counts, so the walk may wander.
_BYTES = 0xFF_00FF_00FF
_STRIDES = np.array([1, -1, 2**16, -(2**16), 2**32, -(2**32)])
_TURNED = _STRIDES[IMAGE[:, ::2]]  # Where each symmetry sends each axis.
_CARRIES = 0x4000_4000_4000  # A multiple of 256 in each coordinate, which keeps it from borrowing.

# The sites, room for those of a trial, and the grid.
Board = tuple[np.ndarray, np.ndarray, np.ndarray]


def new_board(dim: int) -> Board:
    return np.empty(256, np.int64), np.empty(256, np.int64), np.empty(256**dim, np.uint8)


@helper
def _cell(site: int) -> np.uint64:
    return np.uint64(site & 0xFF | site >> 8 & 0xFF00 | site >> 16 & 0xFF0000)


@helper
def _arm(site: int, origin: int) -> tuple[int, int, int]:
    """The coordinates of a site from another, which is under 128 steps away."""
    arm = site - origin + _CARRIES + 0x80_0080_0080
    return (arm & 0xFF) - 128, (arm >> 16 & 0xFF) - 128, (arm >> 32 & 0xFF) - 128


@helper
def _try_pivot(board: Board, count: int, pivot: int, symmetry: int) -> bool:
    """Move the shorter end, testing outwards from the pivot so as to fail early."""
    sites, moved, grid = board
    way, length = (-1, pivot) if 2 * pivot < count else (1, count - 1 - pivot)
    low, high = (pivot, count) if way < 0 else (0, pivot)
    origin, turned = sites[np.uint64(pivot)], _TURNED[np.uint64(symmetry)]
    for offset in range(1, length + 1):
        x, y, z = _arm(sites[np.uint64(pivot + way * offset)], origin)
        moved[offset] = site = (origin + _CARRIES + x * turned[0] + y * turned[1] + z * turned[2]) & _BYTES
        other = grid[_cell(site)]
        if (sites[other] == site) & (other >= low) & (other < high):
            return False
    for offset in range(1, length + 1):
        sites[np.uint64(pivot + way * offset)] = moved[offset]
        grid[_cell(moved[offset])] = pivot + way * offset
    return True


@kernel
def sample_short_chain(
    position: np.ndarray,
    squared_distance: np.ndarray,
    thin: int,
    board: Board,
    scratch: np.ndarray,
    pieces: Pieces,
    key: np.ndarray,
    path: int,
    cancel: np.ndarray,
) -> int:
    """As `pivot.sample_walk`, for at most MOST_SITES sites."""
    stream = write_short_walk(position, scratch, pieces, open_stream(key, path))
    (count, dim), (sites, _, grid) = position.shape, board
    for place in range(count):
        site = _CARRIES
        for axis in range(dim):
            site += position[place, axis] << 16 * axis
        sites[place] = site & _BYTES
        grid[_cell(sites[place])] = place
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
