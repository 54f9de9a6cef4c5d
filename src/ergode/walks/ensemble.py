"""Fill chunks of an ensemble of self-avoiding walks, choosing the method by their length."""

import numpy as np

from ergode.engine.runner import Arrays, cancel_flag
from ergode.walks.dimerization import pieces_for, sample_short_walks
from ergode.walks.pivot import sample_walk
from ergode.walks.short_pivot import MOST_SITES, new_board, sample_short_chain
from ergode.walks.tree import NODE_COLUMNS, new_tree

# The most sites at which dimerization costs less than joining two halves by pivots.
EXACT_SITES = {2: 257, 3: 512}
TREE_BYTES_PER_SITE = 2 * NODE_COLUMNS * 4


def blocks_for(sites: int, dim: int) -> int:
    """How many exact blocks a walk is assembled from: the fewest nodes in a level that are small enough."""
    if sites <= EXACT_SITES[dim]:
        return 1
    leaves_if_full = 1 << (sites - 1).bit_length()
    return leaves_if_full >> (EXACT_SITES[dim].bit_length() - 1)


def fill_walks(key: np.ndarray, blocks: int, thin: int, start: int, stop: int, rows: Arrays) -> None:
    position, squared_distance = rows["position"], rows["squared_distance"]
    _, sites, dim = position.shape
    scratch, pieces = np.empty(EXACT_SITES[dim], np.int32), pieces_for(dim)
    on_grid = bool(squared_distance.size) and sites <= MOST_SITES[dim]
    if blocks == 1 and (on_grid or not squared_distance.size):
        sample_short_walks(position, scratch, pieces, key, start)
    else:
        tree, draws = new_tree(sites), squared_distance[:, :0] if on_grid else squared_distance
        for row, path in enumerate(range(start, stop)):
            rows["accepted"][row] = sample_walk(
                position[row], draws[row], thin, tree, blocks, scratch, pieces, key, path, cancel_flag()
            )
    # After Ctrl-C a walk may be unwritten.
    if on_grid and not cancel_flag()[0]:
        board = new_board(dim)
        for row, path in enumerate(range(start, stop)):
            rows["accepted"][row] = sample_short_chain(
                position[row], squared_distance[row], thin, board, key, path, cancel_flag()
            )
