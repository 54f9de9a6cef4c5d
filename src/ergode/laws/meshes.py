"""Graded grids that can be refined smoothly, and the cell sizes that a law calls for."""

from dataclasses import dataclass

import numpy as np
from scipy import special

from ergode.laws.axes import Axis, End

SCORES = np.arange(-3, 3.1, 0.5)
_GRADING = 0.5  # How fast the size of a block may grow with distance.
_FEWEST_BLOCKS = 6


@dataclass(frozen=True)
class Sizes:
    """Near `places[k]`, a block of cells should be no longer than `lengths[k]`."""

    places: np.ndarray
    lengths: np.ndarray

    @classmethod
    def of(cls, places: object, lengths: object) -> "Sizes":
        return cls(*(np.ravel(each).astype(float) for each in np.broadcast_arrays(places, lengths)))  # type: ignore[call-overload]

    @classmethod
    def resolving(cls, quantiles: np.ndarray, floor: float | np.ndarray) -> "Sizes":
        """For laws at successive times, given as rows of quantiles at the `SCORES`.

        A block is the law's local standard deviation, and longer where little probability lies.
        """
        middles = (SCORES[1:] + SCORES[:-1]) / 2
        lengths = np.maximum(np.diff(quantiles) / np.diff(SCORES) * np.exp(middles**2 / 10), floor)
        sizes = cls.of((quantiles[:, 1:] + quantiles[:, :-1]) / 2, lengths)
        # The law also passes through the places between two of the times.
        medians, cores = quantiles[:, len(SCORES) // 2], lengths[:, len(middles) // 2]
        between = np.linspace(medians[:-1], medians[1:], 10)
        return sizes | cls.of(between, np.maximum(cores[:-1], cores[1:]))

    def __or__(self, other: "Sizes") -> "Sizes":
        return Sizes(np.append(self.places, other.places), np.append(self.lengths, other.lengths))

    def at(self, points: np.ndarray) -> np.ndarray:
        """The longest blocks that respect every size and the grading."""
        return (self.lengths + _GRADING * np.abs(points[:, None] - self.places)).min(axis=1, initial=np.inf)


def quantiles_of(edges: np.ndarray, masses: np.ndarray, shares: np.ndarray) -> np.ndarray:
    """For each row of masses that holds any probability, its quantiles."""
    masses = np.maximum(masses, 0.0)
    totals = np.cumsum(np.pad(masses[masses.sum(axis=1) > 1e-6], ((0, 0), (1, 0))), axis=1)
    return np.array([np.interp(shares * row[-1], row, edges) for row in totals]).reshape(-1, len(shares))


def score_quantiles(edges: np.ndarray, masses: np.ndarray) -> np.ndarray:
    return quantiles_of(edges, masses, special.ndtr(SCORES))


def blocks(low: float, high: float, sizes: Sizes, anchors: np.ndarray) -> np.ndarray:
    """The edges of blocks from low to high that follow the sizes, and include the anchors."""
    margin = 1e-9 * sizes.at(anchors)
    stops = np.concatenate([[low], anchors[(anchors > low + margin) & (anchors < high - margin)], [high]])
    points = np.union1d(stops, np.clip(sizes.places, low, high))
    lengths = sizes.at(points)
    peaks = (points[1:] + points[:-1]) / 2 + np.nan_to_num(np.diff(np.minimum(lengths, 1e300))) / (
        2 * _GRADING
    )
    points = np.union1d(points, np.clip(peaks, points[:-1], points[1:]))
    finest = 1e-11 * np.abs(points)  # Below this, rounding would merge the cells.
    lengths = np.minimum(np.maximum(sizes.at(points), finest), (high - low) / _FEWEST_BLOCKS)
    # With a length that is linear between the points, the count of blocks is a logarithm.
    growth = np.log(lengths[1:] / lengths[:-1])
    counts = np.append(0, np.cumsum(np.diff(points) / (lengths[:-1] * special.exprel(growth))))
    marks = counts[np.searchsorted(points, stops)]
    numbers = np.maximum(np.rint(np.diff(marks)), 1).astype(int)
    wanted = np.interp(np.arange(numbers.sum()), np.append(0, np.cumsum(numbers)), marks)
    piece = np.searchsorted(counts, wanted, "right") - 1
    advance = wanted - counts[piece]
    share = advance / np.diff(counts)[piece]
    edges = np.append(points[piece] + lengths[piece] * advance * special.exprel(growth[piece] * share), high)
    edges[np.append(0, np.cumsum(numbers))] = stops
    return edges


def subdivided(edges: np.ndarray, cells: int, ends: tuple[End, End]) -> Axis:
    """Cut each block into cells whose widths vary smoothly, as extrapolation to zero width needs."""
    if len(edges) == 2:
        return Axis(np.linspace(*edges, cells + 1), ends)
    widths = np.diff(edges)
    slopes = 2 / (1 / widths[1:] + 1 / widths[:-1])
    slopes = np.concatenate([[(3 * widths[0] - slopes[0]) / 2], slopes, [(3 * widths[-1] - slopes[-1]) / 2]])
    part = np.arange(cells)[:, None] / cells
    rise = part**2 * (3 - 2 * part) * widths + part * (1 - part) * (
        (1 - part) * slopes[:-1] - part * slopes[1:]
    )
    return Axis(np.append((edges[:-1] + rise).T.ravel(), edges[-1]), ends)
