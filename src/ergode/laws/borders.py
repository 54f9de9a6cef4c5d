"""Steps that land beside an exit, an event or an open end, where sharing among nodes would be wrong."""

from collections.abc import Callable

import numpy as np

from ergode.laws.axes import Axis, End, narrowed
from ergode.laws.outcomes import Outcomes


def _split(
    found: Outcomes, row: int, chosen: np.ndarray, first: np.ndarray, second: np.ndarray, share: np.ndarray
) -> Outcomes:
    """Give the chosen outcomes two values in one row, the second with this share of their chance."""
    if not len(chosen):
        return found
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
        outermost = np.flatnonzero((sources == node)[found.origins])
        share = (found.values[row][outermost] - node) / width
        is_short = (share > 0) & (share <= 0.5)
        found = _split(found, row, outermost[is_short], node, node + width, share[is_short])
    return found


def parts_of_cells(
    nodes: np.ndarray,
    rows: np.ndarray,
    edges: np.ndarray,
    switches: Callable[[np.ndarray, np.ndarray], np.ndarray],
) -> Outcomes:
    """The points to jump from: the nodes, but two for a cell within which the jump's fate changes.

    Otherwise the error would leap from grid to grid, and two might agree by luck. Only the nodes in `rows`
    may be cut, and `edges` has a pair for each. `switches` takes some rows and a row of points for each, and
    gives conditions along a new first axis.
    """
    states = switches(rows, edges)
    is_cut = (states[..., 0] != states[..., 1]).any(axis=0)
    chosen, (low, high), below = rows[is_cut], edges[is_cut].T, states[:, is_cut, :1]
    cut, _ = narrowed(lambda probes: (switches(chosen, probes) != below).any(axis=0), low, high)
    whole = Outcomes(np.arange(len(nodes)), np.ones(len(nodes)), [nodes])
    return _split(whole, 0, chosen, (low + cut) / 2, (cut + high) / 2, (high - cut) / (high - low))


def short_of_borders(
    found: Outcomes,
    row: int,
    suspects: np.ndarray,
    axis: Axis,
    crosses: Callable[[np.ndarray], np.ndarray],
    signed: bool,
) -> Outcomes:
    """Put what lands just short of an exit or an event on the two nearest nodes that are short of it too.

    `crosses` says which values lie beyond one, given rows of them with a column for each of the outcomes
    that are `suspects`. The two weights keep the mean, except that one may be negative only if `signed`.
    """
    landed, nodes = found.values[row][suspects], axis.nodes
    near = nodes.take(np.searchsorted(nodes, landed) + np.arange(-2, 2)[:, None], mode="clip")
    beyond = crosses(near)
    is_close = beyond.any(axis=0) & ~beyond.all(axis=0) & (axis.atom_at(landed) < 0)
    chosen = np.flatnonzero(is_close & (axis.edges[0] <= landed) & (landed <= axis.edges[-1]))
    distances = np.where(beyond[:, chosen], np.inf, np.abs(near[:, chosen] - landed[chosen]))
    ranked = np.argsort(distances, axis=0)[:2]
    first, second = np.take_along_axis(near[:, chosen], ranked, axis=0)
    has_two = np.isfinite(np.take_along_axis(distances, ranked, axis=0)[1]) & (second != first)
    second[~has_two] = first[~has_two]
    share = has_two * (landed[chosen] - first) / np.where(has_two, second - first, 1.0)
    share = share if signed else np.maximum(share, 0.0)
    return _split(found, row, suspects[chosen], first, second, share)
