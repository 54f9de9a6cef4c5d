"""The cells along one continuous variable."""

import enum
import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from scipy import sparse

ROUNDING, NO_GATES = 1e-12, (-np.inf, np.inf)
_SECTIONS = np.linspace(0, 1, 65)
_REBINNING_POINTS = 6
_LATER = np.triu(np.ones((_REBINNING_POINTS,) * 2), 1)


class End(enum.Enum):
    """What lies at an end of an axis."""

    OPEN = "more of the line, so what leaves is lost"
    WALL = "a reflecting wall"
    STILL = "a wall with the last node on it: the noise dies out there like a square root, or there is none"
    WRAP = "the other end"


@dataclass(frozen=True, eq=False)
class Axis:
    """Each cell's probability sits on its node, which is its centre except beside a STILL end.

    If the law `is_smooth`, the signed scheme is of fourth order. A node then holds the density there times
    the width, which differs from the probability of its cell by a term of second order.

    `atoms` are points that hold probability of their own. As states, they come after the cells.
    `gates` are walls that lie inside it, since an exit opens them at times or in places.
    """

    edges: np.ndarray
    centres: np.ndarray
    ends: tuple[End, End]
    is_smooth: bool = False
    atoms: np.ndarray = field(default_factory=lambda: np.empty(0))
    gates: tuple[float, float] = NO_GATES

    @classmethod
    def between(cls, edges: np.ndarray, ends: tuple[End, End]) -> "Axis":
        return cls(edges, edges[:-1] + (edges[1:] - edges[:-1]) / 2, ends)

    def smooth(self) -> "Axis":
        """For a smooth law, with each edge midway between two nodes along the curve through their places."""
        edges, centres = self.edges.copy(), self.centres
        edges[2:-2] = (9 * (centres[1:-2] + centres[2:-1]) - centres[:-3] - centres[3:]) / 16
        return Axis(edges, centres, self.ends, is_smooth=True)

    def to_cells(self, masses: np.ndarray, axis: int, inverse: bool = False) -> np.ndarray:
        """The probability of each cell from what its node holds, or the `inverse`."""
        if not self.is_smooth:
            return masses
        return masses + self._curvature(masses, axis) * (-1 / 24 if inverse else 1 / 24)

    def filtered(self, masses: np.ndarray, axis: int) -> np.ndarray:
        """Without the ripples of a cell's size, which a drift cannot carry. The first five moments stay."""
        powers = [masses]
        for _ in range(5):
            powers.append(self._curvature(powers[-1], axis) / -4)
        return masses - 10 * powers[3] + 15 * powers[4] - 6 * powers[5]

    def _curvature(self, masses: np.ndarray, axis: int) -> np.ndarray:
        """Second differences, which add up to 0."""
        turned = masses.swapaxes(0, axis)
        before, after = (turned[-1:], turned[:1]) if self.wraps else (turned[:1], turned[-1:])
        padded = np.concatenate([before, turned, after])
        rises = padded[1:] - padded[:-1]
        return (rises[1:] - rises[:-1]).swapaxes(0, axis)

    def __len__(self) -> int:
        return len(self.centres) + len(self.atoms)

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
    def places(self) -> np.ndarray:
        """Of the cells and then the atoms."""
        return np.append(self.nodes, self.atoms)

    def atom_at(self, points: np.ndarray) -> np.ndarray:
        """The number of the state, or -1 for a point that is no atom."""
        if not len(self.atoms):
            return np.full(len(points), -1)
        after = np.minimum(self.atoms.searchsorted(points), len(self.atoms) - 1)
        before = np.maximum(after - 1, 0)
        nearest = np.where(points - self.atoms[before] < self.atoms[after] - points, before, after)
        is_near = np.abs(self.atoms[nearest] - points) <= ROUNDING * np.ptp(self.edges)
        return np.where(is_near, len(self.centres) + nearest, -1)

    @functools.cached_property
    def padded_nodes(self) -> np.ndarray:
        """With two more beyond each end: mirror images, or the nodes from the other end."""
        centres, low, high = self.centres, self.edges[0], self.edges[-1]
        first, last = centres.take([0, 1], mode="wrap"), centres.take([-2, -1], mode="wrap")
        if self.wraps:
            return np.concatenate([last - (high - low), self.nodes, first + (high - low)])
        return np.concatenate([2 * low - first[::-1], self.nodes, 2 * high - last[::-1]])

    def shares(self, points: np.ndarray, signed: bool) -> tuple[np.ndarray, np.ndarray]:
        """The cells that stand for each point, and their weights, both (stencil, points).

        Two positive weights keep the mean. Four signed ones keep three moments, and so add no spread.
        """
        nodes = self.padded_nodes if self.wraps else self.nodes
        width = min(4 if signed else 2, len(nodes))
        inside = np.minimum(np.maximum(points, nodes[0]), nodes[-1])
        first = nodes[width // 2 : len(nodes) - (width + 1) // 2].searchsorted(inside)
        cells, weights = first + np.arange(width)[:, None], _lagrange(nodes, first, width, inside)
        cells = (cells - 2) % len(self.centres) if self.wraps else cells
        if len(self.atoms):
            exact = np.flatnonzero((atoms := self.atom_at(points)) >= 0)
            cells[:, exact], weights[:, exact] = atoms[exact], 1 / width
        return cells, weights

    def binned(self, points: np.ndarray, masses: np.ndarray) -> np.ndarray:
        """Probabilities at points, along the second axis, shared among the cells so that the mean is kept."""
        cells, weights = self.shares(points, signed=False)
        found = np.zeros((len(self.centres), len(masses), masses.shape[2]))
        np.add.at(found, cells, weights[..., None, None] * masses.swapaxes(0, 1))
        return found.swapaxes(0, 1)


def narrowed(
    holds: Callable[[np.ndarray], Any], short: np.ndarray, beyond: np.ndarray, rounds: int = 3
) -> tuple[np.ndarray, np.ndarray]:
    """Close in from both sides on where a condition first holds. It gets a row of points for each pair."""
    rows = np.arange(len(short))
    for _ in range(rounds if len(short) else 0):
        probes = short[:, None] + (beyond - short)[:, None] * _SECTIONS
        probes[:, -1] = beyond
        held = holds(probes) & (_SECTIONS > 0) | (_SECTIONS == 1)
        first = held.argmax(axis=1)
        short, beyond = probes[rows, first - 1], probes[rows, first]
    return short, beyond


def _lagrange(nodes: np.ndarray, first: np.ndarray, width: int, points: np.ndarray) -> np.ndarray:
    """The weight of each of `width` nodes from the `first`, in the polynomial through them, at `points`."""
    windows = nodes[np.arange(len(nodes) - width + 1) + np.arange(width)[:, None]]
    gaps = windows[:, None] - windows + np.eye(width)[..., None]
    weights, offsets = (1 / gaps.prod(axis=1)).take(first, axis=1), points - windows.take(first, axis=1)
    for row, offset in enumerate(offsets):
        weights[:row] *= offset
        weights[row + 1 :] *= offset
    return weights


class Rebinning:
    """Takes probabilities from one set of cells to another, conserving them where the two overlap.

    The cumulative probability is interpolated by quintics, or by straight lines if not `smooth`.
    """

    def __init__(self, source: np.ndarray, target: np.ndarray, smooth: bool = True) -> None:
        self._cells = len(target) - 1
        ratio = (len(source) - 1) // self._cells
        self._nested = (len(source) - 1) == ratio * self._cells and bool(
            np.abs(source[::ratio] - target).max() <= 1e-9 * (target[1:] - target[:-1]).min()
        )
        if not self._nested:
            self._build(source, target, min(_REBINNING_POINTS if smooth else 2, len(source)))

    def _build(self, source: np.ndarray, target: np.ndarray, width: int) -> None:
        """The weights of a few cells in the rise of the cumulative law, from the edge before each target."""
        points = np.minimum(np.maximum(target, source[0]), source[-1])
        cells = source[1:-1].searchsorted(points, "right")
        first = np.minimum(np.maximum(cells + (1 - width // 2), 0), len(source) - width)
        window = first + np.arange(width - 1)[:, None]
        weights = _LATER[: width - 1, :width].dot(_lagrange(source, first, width, points)) - (window < cells)
        self._cuts, self._window, self._weights = cells, window, weights

    def __call__(self, masses: np.ndarray, axis: int) -> np.ndarray:
        if self._nested:
            return masses.reshape(*masses.shape[:axis], self._cells, -1, *masses.shape[axis + 1 :]).sum(
                axis + 1
            )
        turned = masses.swapaxes(axis, 0)
        flat = turned.reshape(len(turned), -1)
        whole = np.add.reduceat(flat, self._cuts)[:-1]  # Not from running totals, which would lose the tails.
        whole[self._cuts[1:] == self._cuts[:-1]] = 0.0
        if flat.shape[1] == 1:  # Making a matrix would cost more than using it.
            rises = np.einsum("ij,ij->j", self._weights, flat.take(self._window))[:, None]
        else:
            pointers = np.arange(0, self._window.size + 1, len(self._window))
            entries = self._weights.T.ravel(), self._window.T.ravel(), pointers
            rises = sparse.csr_array(entries, (len(self._cuts), len(flat))) @ flat
        moved = np.add(whole, rises[1:] - rises[:-1], out=whole)
        return moved.reshape(-1, *turned.shape[1:]).swapaxes(0, axis)
