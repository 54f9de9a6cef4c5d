"""Steps that land beside an exit or an open end, where the usual sharing among nodes would be wrong."""

from collections.abc import Callable

import numpy as np

from ergode.laws.axes import Axis, End, narrowed
from ergode.laws.outcomes import Outcomes


def _split(
    found: Outcomes, row: int, chosen: np.ndarray, first: np.ndarray, second: np.ndarray, share: np.ndarray
) -> Outcomes:
    """Give the chosen outcomes two values in one row, the second with this share of their chance."""
    rows = np.append(np.arange(len(found.origins)), chosen)
    weights, values = found.weights[rows], [each[rows] for each in found.values]
    for part, value, factor in ((chosen, first, 1 - share), (slice(len(found.origins), None), second, share)):
        values[row][part] = value
        weights[part] *= factor
    return Outcomes(found.origins[rows], weights, values)


def spilling(found: Outcomes, row: int, sources: np.ndarray, axis: Axis) -> Outcomes:
    """Let steps that are much shorter than the outermost cell still leave by an open end."""
    for side in (each for each in (0, -1) if axis.ends[each] is End.OPEN):
        node, width = axis.nodes[side], 2 * (axis.edges[side] - axis.nodes[side])
        share = (found.values[row] - node) / width
        chosen = np.flatnonzero((sources[found.origins] == node) & (share > 0) & (share <= 0.5))
        found = _split(found, row, chosen, node, node + width, share[chosen])
    return found


def parts_of_cells(
    edges: np.ndarray,
    nodes: np.ndarray,
    may_cut: np.ndarray,
    exits: Callable[[np.ndarray, np.ndarray], np.ndarray],
) -> Outcomes:
    """The points to jump from: the nodes, but two for a cell from only part of which the jump `exits`.

    Otherwise the error would leap from grid to grid, and two might agree by luck. `edges` has a row for each
    node, and `exits` takes some of their numbers and a row of points for each.
    """
    every = np.arange(len(nodes))
    ended = exits(every, edges)
    chosen = np.flatnonzero((ended[:, 0] != ended[:, 1]) & may_cut)
    low, high = edges[chosen].T
    cut, _ = narrowed(lambda probes: exits(chosen, probes) == ended[chosen, 1:], low, high)
    whole = Outcomes(every, np.ones(len(nodes)), [nodes])
    return _split(whole, 0, chosen, (low + cut) / 2, (cut + high) / 2, (high - cut) / (high - low))


def short_of_exits(
    found: Outcomes, row: int, axis: Axis, ends: Callable[[np.ndarray], np.ndarray], signed: bool
) -> Outcomes:
    """Put what lands just short of an exit on the two nearest nodes that are short of it too.

    `ends` says whether an exit holds, for rows of values with a column for each outcome. The two weights keep
    the mean, except that one may be negative only if `signed`.
    """
    landed, nodes = found.values[row], axis.nodes
    near = nodes[np.clip(np.searchsorted(nodes, landed) + np.arange(-2, 2)[:, None], 0, len(nodes) - 1)]
    ended = ends(np.vstack([landed, near]))
    is_close = ~ended[0] & ended[1:].any(axis=0) & ~ended[1:].all(axis=0)
    chosen = np.flatnonzero(is_close & (axis.edges[0] <= landed) & (landed <= axis.edges[-1]))
    distances = np.where(ended[1:, chosen], np.inf, np.abs(near[:, chosen] - landed[chosen]))
    ranked = np.argsort(distances, axis=0)[:2]
    first, second = np.take_along_axis(near[:, chosen], ranked, axis=0)
    has_two = np.isfinite(np.take_along_axis(distances, ranked, axis=0)[1]) & (second != first)
    second[~has_two] = first[~has_two]
    share = has_two * (landed[chosen] - first) / np.where(has_two, second - first, 1.0)
    share = share if signed else np.maximum(share, 0.0)
    return _split(found, row, chosen, first, second, share)
