"""Graded grids that can be refined smoothly, and the cell sizes that a law calls for."""

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import special

from ergode.laws.axes import Axis, End

SCORES = np.arange(-3, 3.1, 0.5)
_SHARES = special.ndtr(SCORES)
_LENGTHENINGS = np.exp((SCORES[1:] + SCORES[:-1]) ** 2 / 40) / np.diff(SCORES)
_GRADING = 0.5  # How fast the size of a block may grow with distance.
_FEWEST_BLOCKS, _FAR = 6, 8
FINEST = 1e-11  # Of a place. In a shorter block there, rounding would merge the cells.


@dataclass(frozen=True, eq=False)
class Sizes:
    """Near `places[k]`, a block of cells should be no longer than `lengths[k]`."""

    places: np.ndarray
    lengths: np.ndarray

    @classmethod
    def of(cls, places: Any, lengths: Any) -> "Sizes":
        zeros = np.zeros(np.broadcast(places, lengths).shape)
        return cls((places + zeros).ravel(), (lengths + zeros).ravel())

    @classmethod
    def resolving(cls, quantiles: np.ndarray, floor: float | np.ndarray) -> "Sizes":
        """For laws at successive times, given as rows of quantiles at the `SCORES`.

        A block is the law's local standard deviation, and longer where little probability lies.
        """
        lengths = np.maximum((quantiles[:, 1:] - quantiles[:, :-1]) * _LENGTHENINGS, floor)
        sizes = cls.of((quantiles[:, 1:] + quantiles[:, :-1]) / 2, lengths)
        # The law also passes through the places between two of the times.
        medians, cores = quantiles[:, len(SCORES) // 2], lengths[:, len(_LENGTHENINGS) // 2]
        cores = np.maximum(cores[:-1], cores[1:])
        if not (moves := np.abs(medians[1:] - medians[:-1]) > cores / 2).any():
            return sizes
        return sizes | cls.of(np.linspace(medians[:-1][moves], medians[1:][moves], 10), cores[moves])

    def __or__(self, other: "Sizes") -> "Sizes":
        if not len(other.places):
            return self
        return Sizes(np.append(self.places, other.places), np.append(self.lengths, other.lengths))

    def at(self, points: np.ndarray) -> np.ndarray:
        """The longest blocks that respect every size and the grading."""
        return (self.lengths + _GRADING * np.abs(points[:, None] - self.places)).min(axis=1, initial=np.inf)


def quantiles_of(edges: np.ndarray, masses: np.ndarray, shares: np.ndarray) -> np.ndarray:
    """For each row of masses that holds any probability, its quantiles."""
    totals = np.zeros((len(masses), len(edges)))
    np.maximum(masses, 0.0).cumsum(axis=1, out=totals[:, 1:])
    found = [np.interp(shares * row[-1], row, edges) for row in totals if row[-1] > 1e-6]
    return np.array(found).reshape(-1, len(shares))


def score_quantiles(edges: np.ndarray, masses: np.ndarray) -> np.ndarray:
    return quantiles_of(edges, masses, _SHARES)


def blocks(low: float, high: float, sizes: Sizes, anchors: np.ndarray) -> list[np.ndarray]:
    """The edges of blocks that follow the sizes, for each stretch into which the anchors cut low to high."""
    margin, places = 1e-9 * np.minimum(sizes.at(anchors), high - low), sizes.places
    # One threshold may be found in two ways, which differ by rounding.
    is_apart = (anchors > np.maximum(np.concatenate([[low], anchors[:-1]]), low) + margin) & (
        anchors < high - margin
    )
    stops = np.concatenate([[low], anchors[is_apart], [high]])
    if len(places) and high - low > _FAR * (extent := places.max() - places.min()) > 0:
        # Far ends are approached in stages, or the longest block would slow the grading all the way.
        stages = np.geomspace(extent, high - low, 30)
        places = np.concatenate([places, places.min() - stages, places.max() + stages])
    points = np.sort(np.concatenate([stops, places[(places > low) & (places < high)]]))
    lengths, before, after = np.minimum(sizes.at(points), 1e300), points[:-1], points[1:]
    peaks = (before + after) / 2 + (lengths[1:] - lengths[:-1]) / (2 * _GRADING)
    points = np.union1d(points, peaks[(peaks > before) & (peaks < after)])
    finest = FINEST * np.abs(points)
    lengths = np.minimum(np.maximum(sizes.at(points), finest), (high - low) / _FEWEST_BLOCKS)
    # With a length that is linear between the points, the count of blocks is a logarithm.
    growth, counts = np.log(lengths[1:] / lengths[:-1]), np.zeros(len(points))
    spanned = (points[1:] - points[:-1]) / (lengths[:-1] * special.exprel(growth))
    spanned.cumsum(out=counts[1:])
    marks = counts[points.searchsorted(stops)]
    numbers = (max(round(last - first), 1) for first, last in itertools.pairwise(marks.tolist()))
    firsts = [0, *itertools.accumulate(numbers)]
    wanted = np.interp(np.arange(firsts[-1] + 1), firsts, marks)
    piece = counts[1:-1].searchsorted(wanted, "right")
    advance = wanted - counts[piece]
    edges = points[piece] + lengths[piece] * advance * special.exprel(
        growth[piece] * advance / spanned[piece]
    )
    edges[firsts] = stops
    return [edges[first : last + 1] for first, last in itertools.pairwise(firsts)]


def covering(grids: list[np.ndarray], most: int) -> np.ndarray:
    """Edges that are as fine as any of these where it lies, and even if `most` cells allow that."""
    cuts = np.unique(np.concatenate(grids))
    widths = [
        np.concatenate([[np.inf], np.diff(each), [np.inf]])[np.searchsorted(each, cuts[1:])] for each in grids
    ]
    finest = np.minimum(np.min(widths, axis=0), np.ptp(cuts) / 20)
    if np.ptp(cuts) < 3 * most * finest.min():
        return np.linspace(cuts[0], cuts[-1], min(round(np.ptp(cuts) / finest.min()), most) + 1)
    counts = np.append(0, np.cumsum(np.diff(cuts) / finest))
    return np.interp(np.linspace(0, counts[-1], min(round(counts[-1]), most) + 1), counts, cuts)


def coarsened(edges: np.ndarray, least: float) -> np.ndarray:
    """With no cell much narrower than this."""
    counts = np.append(0, (np.diff(edges) / np.maximum(np.diff(edges), least)).cumsum())
    return np.interp(np.linspace(0, counts[-1], round(counts[-1]) + 1), counts, edges)


@functools.lru_cache
def _spline(cells: int) -> np.ndarray:
    """A cubic B-spline, with the blocks' edges for control points, is smooth and always rises."""
    part = np.arange(cells) / cells
    weights = [(1 - part) ** 3, 4 - 3 * part**2 * (2 - part), 1 + 3 * part * (1 + part - part**2), part**3]
    return np.array(weights) / 6


def subdivided(
    stretches: list[np.ndarray], cells: int, ends: tuple[End, End], breaks: Sequence[float] = ()
) -> Axis:
    """With this many cells to a block, whose widths vary smoothly, as extrapolation to zero width needs.

    Each of the `breaks` that ends a stretch lies midway between two nodes. A drift that jumps there would
    otherwise be misplaced by a share of a cell, which is an error of first order.
    """
    pieces = []
    for edges in stretches:
        controls = np.concatenate([[2 * edges[0] - edges[1]], edges, [2 * edges[-1] - edges[-2]]])
        offsets = controls[np.arange(len(edges) - 1)[:, None] + np.arange(4)] - edges[:-1, None]
        pieces += [edges[:1], (edges[:-1, None] + offsets.dot(_spline(cells))).ravel()[1:]]
    edges = np.concatenate([*pieces, stretches[-1][-1:]])
    centres = edges[:-1] + (edges[1:] - edges[:-1]) / 2
    for edge in edges.searchsorted(sorted({each[0] for each in stretches[1:]} & {*breaks})):
        gap = np.abs(centres[edge - 1 : edge + 1] - edges[edge]).min()
        centres[edge - 1 : edge + 1] = edges[edge] - gap, edges[edge] + gap
    # The rates treat a node as holding the probability up to halfway to its neighbours.
    return Axis(np.concatenate([edges[:1], (centres[1:] + centres[:-1]) / 2, edges[-1:]]), centres, ends)
