"""Long self-avoiding walks by pivot moves on the tree.

Burning in a straight rod takes tens of moves for every step. A walk is instead assembled near
equilibrium: exactly uniform blocks are joined in pairs up the tree, and each joint is burnt in by pivots
whose distance from it is log-uniform, since the joint disturbs the walk equally on every scale.
"""

import math

import numpy as np

from ergode.engine.generator import State
from ergode.engine.native import next_uniform, open_stream
from ergode.walks.dimerization import Pieces, dimerize
from ergode.walks.kernels import below, helper, kernel
from ergode.walks.lattice import FACING, INVERSE, PACKED_STEP, PRODUCT
from ergode.walks.tree import (
    Tree,
    leaf_of,
    leftmost_leaf,
    merge,
    set_turn,
    squared_span,
    try_pivot,
    write_positions,
)

# A new joint is about 6% too tight, and that shrinks by a factor e in about 0.2 log2(n)² n^(1/4) moves,
# for n sites: the logarithms count the scales, and the power makes up for falling acceptance.
_BURN_IN = 1.5


@helper
def _sites_below(nodes: np.ndarray, node: int) -> tuple[int, int]:
    """The first site of a node's stretch of the walk, and how many it has."""
    sites = len(nodes) // 2
    last = node
    while last < sites:
        last = 2 * last + 1
    first_leaf = leftmost_leaf(nodes, 1)
    first = (leftmost_leaf(nodes, node) - first_leaf) % sites
    return first, (last - first_leaf) % sites + 1 - first


@helper
def _plant(nodes: np.ndarray, block: int, sites: np.ndarray, pieces: Pieces, stream: State) -> State:
    """Give one node an exactly uniform walk."""
    first, count = _sites_below(nodes, block)
    first_leaf = leftmost_leaf(nodes, 1)
    stream = dimerize(sites, count - 1, pieces, stream)
    frame = FACING[0]
    for site in range(count):
        step = sites[site] - sites[site - 1] if site else 1
        direction = 0
        for candidate in range(6):
            direction += candidate * (PACKED_STEP[candidate] == step)
        turn = PRODUCT[INVERSE[frame], FACING[direction]]
        set_turn(nodes, leaf_of(nodes, first_leaf, first + site), np.int64(turn))
        frame = FACING[direction]
    for depth in range(int(math.log2(count)) + 1, -1, -1):
        for node in range(block << depth, min((block + 1) << depth, len(nodes) // 2)):
            merge(nodes, node)
    return stream


@helper
def _join(tree: Tree, node: int, symmetries: int, stream: State) -> State:
    """Make the walks of a node's children avoid each other, then burn the joint in."""
    nodes = tree[0]
    first_leaf = leftmost_leaf(nodes, 1)
    before = _sites_below(nodes, 2 * node)[1]
    joint, after = _sites_below(nodes, 2 * node + 1)
    logarithms = math.log(before + 1), math.log(after + 1)
    moves = int(_BURN_IN * math.log2(before + after) ** 2 * (before + after) ** 0.25)
    joined = False
    while moves:
        side = moves & 1
        if not joined:
            symmetry, stream = below(symmetries, stream)
            joined = try_pivot(tree, node, leaf_of(nodes, first_leaf, joint), symmetry)
            side, stream = below(2, stream)
        uniform, stream = next_uniform(stream)
        distance = min(int(math.exp(uniform * logarithms[side])), after if side else before)
        leaf = leaf_of(nodes, first_leaf, joint + distance - 1 if side else joint - distance)
        symmetry, stream = below(symmetries - 1, stream)
        try_pivot(tree, node if joined else 2 * node + side, leaf, symmetry + 1)
        moves -= joined
    return stream


@helper
def _pivot_anywhere(tree: Tree, symmetries: int, stream: State) -> tuple[bool, State]:
    nodes = tree[0]
    site, stream = below(len(nodes) // 2 - 1, stream)
    symmetry, stream = below(symmetries - 1, stream)
    return try_pivot(tree, 1, leaf_of(nodes, leftmost_leaf(nodes, 1), site + 1), symmetry + 1), stream


@kernel
def sample_walk(
    position: np.ndarray,
    squared_distance: np.ndarray,
    thin: int,
    tree: Tree,
    blocks: int,
    sites: np.ndarray,
    pieces: Pieces,
    key: np.ndarray,
    path: int,
    cancel: np.ndarray,
) -> int:
    """Assemble a walk from `blocks` exact ones, a power of 2, and write it into `position`.

    Then go on pivoting, note the squared distance every `thin` moves, and return how many were accepted.
    """
    nodes, stream = tree[0], open_stream(key, path)
    symmetries = 8 if position.shape[1] == 2 else 48
    for node in range(2 * blocks - 1, 0, -1):
        if cancel[0]:
            return 0
        if node >= blocks:
            stream = _plant(nodes, node, sites, pieces, stream)
        else:
            stream = _join(tree, node, symmetries, stream)
    write_positions(nodes, position)
    accepted = 0
    for draw in range(len(squared_distance)):
        for _ in range(thin):
            if cancel[0]:
                return 0
            moved, stream = _pivot_anywhere(tree, symmetries, stream)
            accepted += moved
        squared_distance[draw] = squared_span(nodes)
    return accepted
