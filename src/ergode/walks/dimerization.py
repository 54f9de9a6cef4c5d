"""Exactly uniform short walks, by dimerization.

Two uniform walks that avoid each other when joined form a uniform walk; if they meet, both are drawn
again. The cost grows faster than any power of the length, but up to a few hundred steps it is less than
that of burning in a Markov chain.
"""

import functools

import numpy as np

from ergode.engine.generator import State
from ergode.engine.native import open_stream
from ergode.walks.kernels import below, helper, kernel
from ergode.walks.lattice import SPAN, all_walks, unpack

_LONGEST_PIECE = {2: 8, 3: 6}

# The walks that pieces are drawn from, and where those of each length start.
Pieces = tuple[np.ndarray, np.ndarray]


@functools.cache
def pieces_for(dim: int) -> Pieces:
    longest = _LONGEST_PIECE[dim]
    walks = [all_walks(steps, dim)[:, 1:] for steps in range(longest + 1)]
    table = np.concatenate([np.pad(each, [(0, 0), (0, longest - each.shape[1])]) for each in walks])
    return table, np.cumsum([0, *map(len, walks)])


@helper
def _halves_meet(sites: np.ndarray, start: int, joint: int, end: int) -> bool:
    # Most meetings are near the joint, and a return to the joint itself is ruled out already.
    for later in range(joint + 1, end + 1):
        site, met = sites[later], False
        for earlier in range(np.uint64(start), np.uint64(joint)):
            met |= sites[earlier] == site
        if met:
            return True
    return False


@helper
def dimerize(sites: np.ndarray, steps: int, pieces: Pieces, stream: State) -> State:
    """Put a uniform walk in sites[: steps + 1], packed."""
    table, first_row = pieces
    levels = 0
    while table.shape[1] << levels < steps:
        levels += 1
    sites[0] = 0
    done = 0
    while done < 1 << levels:
        start = done * steps >> levels
        length = ((done + 1) * steps >> levels) - start
        # Every walk has as many ways on that do not turn straight back, so refusing those adds no bias.
        back = sites[start - 1] - sites[start] if start else SPAN + 1  # No step is diagonal.
        while True:
            row, stream = below(first_row[length + 1] - first_row[length], stream)
            row += first_row[length]
            if table[row, 0] != back:
                break
        for step in range(length):
            sites[start + 1 + step] = sites[start] + table[row, step]
        done += 1
        half = 1
        while done & half == 0:
            first = done - 2 * half
            if _halves_meet(sites, first * steps >> levels, (done - half) * steps >> levels, start + length):
                done = first
                break
            half *= 2
    return stream


@kernel
def sample_short_walks(
    position: np.ndarray, sites: np.ndarray, pieces: Pieces, key: np.ndarray, first_path: int
) -> None:
    for path in range(len(position)):
        dimerize(sites, position.shape[1] - 1, pieces, open_stream(key, first_path + path))
        for time in range(position.shape[1]):
            x, y, z = unpack(sites[time])
            position[path, time, 0], position[path, time, 1] = x, y
            if position.shape[2] == 3:
                position[path, time, 2] = z
