"""Look at the faces and corners of the box, and far out, where samples are too rare to tell what happens."""

import functools
import itertools
from dataclasses import dataclass

import numpy as np

from ergode.integration.integrand import Box, Integrand

_MOST_AXES_FOR_ALL_CORNERS = 4
_LEAST_GROWTH = 0.02
_DEPTHS = 5
_NUDGES = 1e-3 * np.sqrt(np.arange(24.0))
_WIDEST_MARGIN = 1e-7
_NEAREST_OVERFLOW = 20.0
# The logarithm of the factor by which an integrand must have fallen to count as gone.
_GONE = -70.0


@dataclass(frozen=True)
class Ends:
    """`growth` is (axis, end): above 0 where the integrand is singular, infinite axes being folded.

    The worst of them is `place`, with growth as the distance to the power -`exponent`. `unresolved` is the
    share of the integral that lies nearer to an end than floating point can reach.
    """

    growth: np.ndarray
    exponent: float = 0.0
    place: str = ""
    unresolved: float = 0.0


@functools.lru_cache(maxsize=16)
def _approaches(dimensions: int) -> tuple[np.ndarray, np.ndarray]:
    """For each approach and axis: -1 or 1 to go to that end or else 0, and the share at which to stay."""
    faces = np.concatenate([-np.eye(dimensions), np.eye(dimensions)])
    corners = [[-1] * dimensions, [1] * dimensions]
    if dimensions <= _MOST_AXES_FOR_ALL_CORNERS:
        corners = [
            list(each)
            for each in itertools.product((-1, 0, 1), repeat=dimensions)
            if np.count_nonzero(each) > 1
        ]
    sides = np.concatenate([faces, faces, np.reshape(corners, (-1, dimensions))])
    shares = np.tile(0.5 + 0.08 * np.sin(1 + 2.4 * np.arange(dimensions)), (len(sides), 1))
    shares[: len(faces)] /= 4  # Regions such as a simplex lie near the origin.
    return sides, shares


def _resolutions(box: Box, sides: np.ndarray) -> np.ndarray:
    """For each approach, the least distance from its end, as a share, that a point can have."""
    finite = box.open_ends == 0
    near = np.where(box.open_ends == 2, 0, np.spacing(abs(box.origins)) / abs(box.lengths))
    far = np.spacing(np.where(finite, abs(box.highs), 0)) / abs(box.lengths)
    near, far = np.maximum(near, np.where(finite, 1e-40, 1e-16)), np.maximum(far, 1e-16)
    return np.minimum(np.where(sides < 0, near, np.where(sides > 0, far, 0)).max(axis=1), 1e-6)


@dataclass(frozen=True)
class _Probes:
    """Points at each depth of each approach. `spans` is the logarithm of the ratio between depths."""

    sides: np.ndarray
    resolutions: np.ndarray
    spans: np.ndarray
    points: np.ndarray
    stretches: np.ndarray


@functools.lru_cache(maxsize=4)
def _probes(box: Box) -> _Probes:
    sides, shares = _approaches(len(box))
    resolutions = _resolutions(box, sides)
    # Two fixed distances, which see a spike of any depth, and three close to the limit of resolution.
    deepest = 100 * resolutions
    ratio = np.minimum(1e3, np.sqrt(1e-2 / deepest))
    fixed = np.maximum(1e-7, deepest)
    distances = np.array([fixed * ratio, fixed, deepest * ratio**2, deepest * ratio, deepest])[..., None]
    places = np.where(sides < 0, distances, np.where(sides > 0, 1 - distances, shares))
    spans = np.log(ratio) * np.count_nonzero(sides, axis=1)
    return _Probes(sides, resolutions, spans, *box.place(places.reshape(-1, len(box))))


def examine(integrand: Integrand) -> Ends:
    box, probes = integrand.box, _probes(integrand.box)
    sides, resolutions = probes.sides, probes.resolutions
    with np.errstate(invalid="ignore"):
        sizes = (_envelope(integrand, probes.points, sides) + probes.stretches).reshape(_DEPTHS, -1)
        growth = (sizes[1:] - sizes[:-1])[[0, 2, 3]] / probes.spans
    shallow, deep, deeper = np.where(np.isfinite(growth), growth, 0.0)
    exponents = np.minimum(deep, deeper)
    grows = (exponents > _LEAST_GROWTH / 2) | (shallow > _LEAST_GROWTH)
    singular = np.zeros((len(box), 2))
    if not grows.any():
        return Ends(singular)
    steady = np.where(np.isfinite(growth[1:]).all(axis=0), exponents, shallow)
    found: list[np.ndarray] = []
    for approach in sorted(np.flatnonzero(grows), key=lambda each: np.count_nonzero(sides[each])):
        ends = np.column_stack([sides[approach] < 0, sides[approach] > 0])
        if all((earlier & ~ends).any() for earlier in found):  # A singular face explains its corners.
            found.append(ends)
            singular[ends] = max(min(steady[approach], shallow[approach]), 1e-9)
    worst = int(exponents.argmax())
    unresolved = (resolutions ** (1 - np.minimum(exponents, 1)))[exponents > _LEAST_GROWTH].max(initial=0.0)
    return Ends(singular, float(exponents[worst]), _name(box, sides[worst]), float(unresolved))


def _envelope(integrand: Integrand, points: np.ndarray, sides: np.ndarray) -> np.ndarray:
    """The logarithm of the size. Far out, it is the greatest nearby, since the integrand may oscillate."""
    box = integrand.box
    if len(box) > _MOST_AXES_FOR_ALL_CORNERS or box.is_bounded:
        return integrand.log_size(points)
    is_far = np.tile((box.open_ends == 2) & (sides != 0) | (box.open_ends == 1) & (sides > 0), (_DEPTHS, 1))
    nearby = points + _NUDGES[:, None, None] * np.where(is_far, points - box.origins, 0.0)
    return integrand.log_size(nearby.reshape(-1, len(box))).reshape(len(_NUDGES), -1).max(axis=0)


def _name(box: Box, sides: np.ndarray) -> str:
    ends = np.where(sides * box.lengths < 0, box.lows, box.highs)
    return ", ".join(f"{box.names[axis]} = {ends[axis]:g}" for axis in np.flatnonzero(sides)[:4])


def overflow_horizon(integrand: Integrand, point: np.ndarray) -> float | None:
    """If the NaN at this point comes from overflow far out, the distance beyond which NaN counts as 0.

    exp(x) * exp(-x*x) is infinity times 0 from x = 710 on. That is harmless only if the integrand has
    died away on the way there.
    """
    box = integrand.box
    offsets = np.where(box.open_ends > 0, point - box.origins, 0.0)
    distance = abs(offsets).max()
    if not distance > _NEAREST_OVERFLOW:
        return None
    distances = np.geomspace(1e-2, distance, 400)
    sizes = integrand.log_size(
        np.where(box.open_ends > 0, box.origins + np.outer(distances / distance, offsets), point)
    )
    broken = ~(sizes < np.inf)
    first = int(broken.argmax())
    if first < 1 or distances[first] < _NEAREST_OVERFLOW or sizes[first - 1] > sizes[:first].max() + _GONE:
        return None
    return float(distances[first - 1])


def rounding_margins(box: Box, point: np.ndarray) -> np.ndarray:
    """If a point is a hair from finite ends, the (axis, end) distances to keep from them; otherwise zeros.

    There a formula such as x / (exp(x) - 1) divides by 0 through rounding alone.
    """
    distances = np.column_stack([point - box.lows, box.highs - point])
    lengths = abs(box.lengths)[:, None]
    return np.where(distances < _WIDEST_MARGIN * lengths, np.maximum(4 * distances, 1e-15 * lengths), 0.0)
