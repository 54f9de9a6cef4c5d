"""A walk held as a balanced tree of bounding boxes, in which a pivot costs about log N.

The idea is that of Clisby, "Efficient implementation of the pivot algorithm for self-avoiding walks"
(2010). Here the tree never changes shape: node n has children 2n and 2n + 1, and there is one leaf for
each site. A leaf holds the turn made before stepping to its site, so a pivot changes one leaf. Every node
holds, in the frame in which its stretch of the walk starts, how far it reaches in each of the six
directions, where it ends and the product of its turns.

To test a pivot, the siblings met on the way from its leaf to the root are placed in the pivot's frame,
nearest first, each against all that lies on the other side. Most pivots fail within a few levels.
"""

from typing import Any

import numpy as np

from ergode.walks.kernels import helper
from ergode.walks.lattice import IMAGE, INVERSE, PRODUCT, SOURCE

# Columns 0 to 5 of a node and of a placed part are its reach. Then, for a node:
END, TURN, NODE_COLUMNS = 6, 9, 10
# For a part: the sum of its box's sides, its two halves (0 until they are placed), and its own placing.
SIZE, NEAR, FAR, NODE, FRAME, START, PART_COLUMNS = 6, 7, 8, 9, 10, 11, 14

_DEEPEST = 64

# A position and the symmetry that turns a node's frame into the pivot's.
Place = tuple[Any, Any, Any, Any]
# The nodes; room for the parts placed in one test; and the pairs of parts that await comparison.
Tree = tuple[np.ndarray, np.ndarray, np.ndarray]


def _leaves() -> np.ndarray:
    heading = IMAGE[:, :1]
    reach = (heading == np.arange(6)).astype(np.int32) - (heading ^ 1 == np.arange(6))
    return np.column_stack([reach, reach[:, ::2], np.arange(len(IMAGE))]).astype(np.int32)


_LEAF = _leaves()


def new_tree(sites: int) -> Tree:
    # A test could place every node, but places a few hundred; the pages it never touches cost nothing.
    return (
        np.empty((2 * sites, NODE_COLUMNS), np.int32),
        np.empty((2 * sites + _DEEPEST, PART_COLUMNS), np.int32),
        np.empty((4 * _DEEPEST, 2), np.uint32),
    )


@helper
def leftmost_leaf(nodes: np.ndarray, node: int) -> int:
    while 2 * node < len(nodes):
        node *= 2
    return node


@helper
def leaf_of(nodes: np.ndarray, first_leaf: int, site: int) -> int:
    """The leaves fill the bottom level from `first_leaf`, and go on along the level above."""
    leaf = first_leaf + site
    return leaf if leaf < len(nodes) else leaf - len(nodes) // 2


@helper
def set_turn(nodes: np.ndarray, leaf: int, turn: int) -> None:
    for column in range(NODE_COLUMNS):
        nodes[np.uint64(leaf), column] = _LEAF[np.uint64(turn), column]


@helper
def _end_along(nodes: np.ndarray, node: int, direction: np.uint8) -> int:
    end = nodes[np.uint64(node), np.uint64(END + (direction >> 1))]
    return -end if direction & 1 else end


@helper
def _end_in(nodes: np.ndarray, node: int, frame: int) -> tuple[int, int, int]:
    source = SOURCE[np.uint64(frame)]
    return (
        _end_along(nodes, node, source[0]),
        _end_along(nodes, node, source[2]),
        _end_along(nodes, node, source[4]),
    )


@helper
def _after(nodes: np.ndarray, node: int, place: Place) -> Place:
    """Where a node ends if it starts at `place`."""
    x, y, z, frame = place
    dx, dy, dz = _end_in(nodes, node, frame)
    return (
        x + dx,
        y + dy,
        z + dz,
        np.int64(PRODUCT[np.uint64(frame), np.uint32(nodes[np.uint64(node), TURN])]),
    )


@helper
def _before(nodes: np.ndarray, node: int, place: Place) -> Place:
    """Where a node starts if it ends at `place`."""
    x, y, z, frame = place
    frame = np.int64(PRODUCT[np.uint64(frame), INVERSE[np.uint32(nodes[np.uint64(node), TURN])]])
    dx, dy, dz = _end_in(nodes, node, frame)
    return x - dx, y - dy, z - dz, frame


@helper
def _reach(nodes: np.ndarray, node: int, place: Place) -> tuple[int, int, int, int, int, int]:
    x, y, z, frame = place
    source, own = SOURCE[np.uint64(frame)], nodes[np.uint64(node)]
    return (
        own[source[0]] + x,
        own[source[1]] - x,
        own[source[2]] + y,
        own[source[3]] - y,
        own[source[4]] + z,
        own[source[5]] - z,
    )


@helper
def merge(nodes: np.ndarray, node: int) -> None:
    """Bring a node up to date with its children."""
    own, left = nodes[np.uint64(node)], nodes[np.uint64(2 * node)]
    joint = np.int64(left[END]), np.int64(left[END + 1]), np.int64(left[END + 2]), np.int64(left[TURN])
    reach = _reach(nodes, 2 * node + 1, joint)
    for direction in range(6):
        own[direction] = max(left[direction], reach[direction])
    own[END], own[END + 1], own[END + 2], own[TURN] = _after(nodes, 2 * node + 1, joint)


@helper
def _place(nodes: np.ndarray, node: int, place: Place, part: np.ndarray) -> None:
    a, b, c, d, e, f = _reach(nodes, node, place)
    part[0], part[1], part[2], part[3], part[4], part[5] = a, b, c, d, e, f
    part[SIZE], part[NEAR], part[NODE] = a + b + c + d + e + f, 0, node
    part[START], part[START + 1], part[START + 2], part[FRAME] = place


@helper
def _enclose(parts: np.ndarray, near: int, far: int, both: int) -> None:
    size = 0
    for direction in range(6):
        reach = max(parts[np.uint64(near), direction], parts[np.uint64(far), direction])
        parts[np.uint64(both), direction] = reach
        size += reach
    part = parts[np.uint64(both)]
    part[SIZE], part[NEAR], part[FAR] = size, near, far


@helper
def _overlap(parts: np.ndarray, one: int, other: int) -> bool:
    a, b = parts[np.uint64(one)], parts[np.uint64(other)]
    return (a[0] + b[1]) | (a[1] + b[0]) | (a[2] + b[3]) | (a[3] + b[2]) | (a[4] + b[5]) | (a[5] + b[4]) >= 0


@helper
def _compare(tree: Tree, earlier: int, later: int, used: int) -> int:
    """Return 0 if two parts share a site, and otherwise how many rows of parts are now in use."""
    nodes, parts, pairs = tree
    pairs[0, 0], pairs[0, 1] = earlier, later
    waiting = np.int64(_overlap(parts, earlier, later))
    while waiting:
        waiting -= 1
        pair = pairs[np.uint64(waiting)]
        side = np.int64(parts[pair[1], SIZE] > parts[pair[0], SIZE])
        larger, other = parts[pair[side]], pair[1 - side]
        if larger[SIZE] == 0:
            return 0
        if larger[NEAR] == 0:
            left = 2 * larger[NODE]
            x, y, z = np.int64(larger[START]), np.int64(larger[START + 1]), np.int64(larger[START + 2])
            start = x, y, z, np.int64(larger[FRAME])
            _place(nodes, left, start, parts[np.uint64(used)])
            _place(nodes, left + 1, _after(nodes, left, start), parts[np.uint64(used + 1)])
            larger[NEAR], larger[FAR] = used + 1 - side, used + side
            used += 2
        for half in (larger[FAR], larger[NEAR]):
            pair = pairs[np.uint64(waiting)]
            pair[side], pair[1 - side] = half, other
            waiting += _overlap(parts, half, other)
    return used


@helper
def _sides_avoid(tree: Tree, root: int, leaf: int) -> bool:
    """Whether, below `root`, the sites before `leaf` avoid those from `leaf` on."""
    nodes, parts, _ = tree
    first = (np.int64(0), np.int64(0), np.int64(0), np.int64(0))
    _place(nodes, leaf, first, parts[1])
    last = _after(nodes, leaf, first)
    earlier, later, used = 0, 1, 2
    node = leaf
    while node != root:
        sibling, both = used, used + 1
        if node & 1:
            first = _before(nodes, node - 1, first)
            _place(nodes, node - 1, first, parts[np.uint64(sibling)])
            used = _compare(tree, sibling, later, used + 2)
            if earlier:
                _enclose(parts, earlier, sibling, both)
            earlier = both if earlier else sibling
        else:
            _place(nodes, node + 1, last, parts[np.uint64(sibling)])
            last = _after(nodes, node + 1, last)
            used = _compare(tree, earlier, sibling, used + 2) if earlier else used + 2
            _enclose(parts, later, sibling, both)
            later = both
        if used == 0:
            return False
        node >>= 1
    return True


@helper
def try_pivot(tree: Tree, root: int, leaf: int, symmetry: int) -> bool:
    """Apply a symmetry to the walk below `root` from `leaf` on, unless it would then meet itself."""
    nodes = tree[0]
    turn = np.int64(nodes[leaf, TURN])
    set_turn(nodes, leaf, np.int64(PRODUCT[symmetry, turn]))
    if not _sides_avoid(tree, root, leaf):
        set_turn(nodes, leaf, turn)
        return False
    while leaf != root:
        leaf >>= 1
        merge(nodes, leaf)
    return True


@helper
def squared_span(nodes: np.ndarray) -> int:
    """The squared distance between the ends of the walk."""
    first_leaf, total = leftmost_leaf(nodes, 1), 0
    for column in range(END, END + 3):
        total += (nodes[1, column] - nodes[first_leaf, column]) ** 2
    return total


@helper
def write_positions(nodes: np.ndarray, position: np.ndarray) -> None:
    first_leaf = leftmost_leaf(nodes, 1)
    # The first leaf's step leads to the origin and is no part of the walk.
    place = np.int64(0), np.int64(0), np.int64(0), np.int64(nodes[first_leaf, TURN])
    for site in range(len(position)):
        if site:
            place = _after(nodes, leaf_of(nodes, first_leaf, site), place)
        for axis in range(position.shape[1]):
            position[site, axis] = place[axis]
