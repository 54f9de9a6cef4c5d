"""The cells along one continuous variable."""

import enum
import functools
from dataclasses import dataclass

import numpy as np
from scipy import sparse

_REBINNING_POINTS = 6


class End(enum.Enum):
    """What lies at an end of an axis."""

    OPEN = "more of the line, so what leaves is lost"
    WALL = "a reflecting wall"
    STILL = "a wall at which the noise dies out like a square root, and on which the last node sits"
    WRAP = "the other end"


@dataclass(frozen=True, eq=False)
class Axis:
    """Each cell's probability sits on its node, which is its centre except beside a STILL end."""

    edges: np.ndarray
    centres: np.ndarray
    ends: tuple[End, End]

    @classmethod
    def between(cls, edges: np.ndarray, ends: tuple[End, End]) -> "Axis":
        return cls(edges, edges[:-1] + np.diff(edges) / 2, ends)

    def __len__(self) -> int:
        return len(self.edges) - 1

    @property
    def wraps(self) -> bool:
        return self.ends[0] is End.WRAP

    @functools.cached_property
    def nodes(self) -> np.ndarray:
        nodes = self.centres.copy()
        for side in (0, -1):
            if self.ends[side] is End.STILL:
                nodes[side] = self.edges[side]
        return nodes

    @functools.cached_property
    def padded_nodes(self) -> np.ndarray:
        """With two more beyond each end: mirror images, or the nodes from the other end."""
        centres, (low, high) = self.centres, self.edges[[0, -1]]
        first, last = centres[np.arange(2) % len(self)], centres[np.arange(-2, 0) % len(self)]
        if self.wraps:
            return np.concatenate([last - (high - low), self.nodes, first + (high - low)])
        return np.concatenate([2 * low - first[::-1], self.nodes, 2 * high - last[::-1]])

    def shares(self, points: np.ndarray, signed: bool) -> tuple[np.ndarray, np.ndarray]:
        """The cells that stand for each point, and their weights, both (stencil, points).

        Two positive weights keep the mean. Four signed ones keep three moments, and so add no spread.
        """
        nodes = self.padded_nodes if self.wraps else self.nodes
        width = min(4 if signed else 2, len(nodes))
        points = np.clip(points, nodes[0], nodes[-1])
        first = np.clip(np.searchsorted(nodes, points) - width // 2, 0, len(nodes) - width)
        cells = first + np.arange(width)[:, None]
        weights = _lagrange(nodes[cells], points)
        return ((cells - 2) % len(self) if self.wraps else cells), weights


def _lagrange(nodes: np.ndarray, points: np.ndarray) -> np.ndarray:
    """The weight of each row of `nodes` in the polynomial through them, at `points`."""
    weights, offsets = np.ones(nodes.shape), points - nodes
    for turn in range(1, len(nodes)):
        others = (np.arange(len(nodes)) + turn) % len(nodes)
        weights *= offsets[others] / (nodes - nodes[others])
    return weights


class Rebinning:
    """Takes probabilities from one set of cells to another, conserving them where the two overlap.

    The cumulative probability is interpolated by quintics, or by straight lines if not `smooth`.
    """

    def __init__(self, source: np.ndarray, target: np.ndarray, smooth: bool = True) -> None:
        self._cells = len(target) - 1
        ratio = (len(source) - 1) // self._cells
        self._nested = (len(source) - 1) == ratio * self._cells and bool(
            (np.abs(source[::ratio] - target) <= 1e-9 * np.diff(target).min()).all()
        )
        if not self._nested:
            self._matrix = self._build(source, target, min(_REBINNING_POINTS if smooth else 2, len(source)))

    def _build(self, source: np.ndarray, target: np.ndarray, width: int) -> sparse.csr_array:
        cuts = np.union1d(source, target)
        cuts = cuts[(cuts >= max(source[0], target[0])) & (cuts <= min(source[-1], target[-1]))]
        cells, rows = (np.searchsorted(edges, cuts[:-1], "right") - 1 for edges in (source, target))
        window = np.clip(cells + 1 - width // 2, 0, len(source) - width) + np.arange(width)[:, None]
        rise = _lagrange(source[window], cuts[1:]) - _lagrange(source[window], cuts[:-1])
        weights = np.cumsum(rise[:0:-1], axis=0)[::-1]
        pointers = np.searchsorted(rows, np.arange(len(target))) * (width - 1)
        shape = (self._cells, len(source) - 1)
        matrix = sparse.csr_array((weights.T.ravel(), window[:-1].T.ravel(), pointers), shape=shape)
        matrix.sum_duplicates()
        return matrix

    def __call__(self, masses: np.ndarray, axis: int) -> np.ndarray:
        if self._nested:
            return masses.reshape(*masses.shape[:axis], self._cells, -1, *masses.shape[axis + 1 :]).sum(
                axis + 1
            )
        turned = np.moveaxis(masses, axis, 0)
        moved = self._matrix @ turned.reshape(len(turned), -1)
        return np.moveaxis(moved.reshape(-1, *turned.shape[1:]), 0, axis)
