"""Find separate peaks by climbing.

A map that is trained on samples closes in on the first peak that they touch, and then never sees another.
The slopes of a peak reach much further than its weight does, so climbers find what samples miss.
"""

import functools
from dataclasses import dataclass, replace

import numpy as np

from ergode.integration.integrand import Box, Integrand
from ergode.integration.logarithms import log_size
from ergode.integration.maps import CONTROLS, Map

# Up to the first number, each peak can have a map of its own.
FEW_PEAKS, MOST_PEAKS = 24, 1000
_CLIMBERS, _FEW_CLIMBERS, _FEW_CLIMBS, _MOST_MOVES = 48, 4, 4, 40
# Of more peaks than this, a fruitless climb may well have missed one.
_PEAKS_SURE_IN_A_CLIMB = 4
_EVEN_FRACTIONS = np.linspace(0, 1, 10)[1:-1]
# From one peak of a lattice to another, even steps could all land on the peaks between.
_UNEVEN_FRACTIONS = _EVEN_FRACTIONS + (np.sqrt([2, 3, 5, 7, 11, 13, 17, 19]) % 1 - 0.5) / 9
_STRIDES = np.array([4, 1, 1 / 2, 1 / 4, 1 / 16, 1 / 64])[:, None, None]
_RUNGS, _TAIL_RUNGS = 2.0 ** np.arange(-44, 5), 4
_POWERS, NORMAL_POWER = np.geomspace(0.25, 16, 31), 1e6
# Differences of logarithms: what counts as a valley, as mild variation, and as too light a peak to matter.
_VALLEY, _MILD, _NEGLIGIBLE = 1.0, 4.0, 16.0
_FARTHEST_DECADE = 4
# With this many starts about as high as the best, they lie on the peaks and not just at their feet.
_FEWEST_ON_TOP = 16
_MOST_AXES_FOR_A_RIDGE, _ALONG_A_RIDGE = 64, 2.0 ** np.arange(-10, 4, 1 / 8)[:, None, None]
# Even points find a peak that fills this share of the box.
_BROAD = 1e-3
# They find one that fills this share too, but a map of its own is quicker.
WORTH_A_LAYER = 5e-3


@dataclass(frozen=True, eq=False)
class Peak:
    """`widths` are its standard deviations along the axes, and `height` is a logarithm.

    Along an axis, it falls as (1 + r^2 / (2 * power))^-power at r widths.
    """

    centre: np.ndarray
    widths: np.ndarray
    height: float
    power: float

    @functools.cached_property
    def log_mass(self) -> float:
        return self.height + float(np.log(np.sqrt(2 * np.pi) * self.widths).sum())


def chance(through: Map, box: Box, peak: Peak) -> float:
    """That a point drawn through the map lies within two widths of the peak, on every axis."""
    ends = box.shares(np.clip(peak.centre + np.outer([-2, 2], peak.widths), box.lows, box.highs))
    spans = [
        np.ptp(np.interp(pair, row, CONTROLS)) for pair, row in zip(ends.T, through.controls, strict=True)
    ]
    return float(np.prod(spans))


def is_narrow(box: Box, peak: Peak, share: float = _BROAD) -> bool:
    return chance(Map.flat(len(box)), box, peak) < share


def summit(integrand: Integrand) -> float:
    """The greatest height that a few climbers reach."""
    starts = _first_starts(integrand.box, integrand.effort)
    return float(
        climbed(integrand, starts[np.argsort(-heights_at(integrand, starts))[:_FEW_CLIMBERS]])[1].max()
    )


def find(integrand: Integrand, most: int = FEW_PEAKS, lone: bool = False) -> list[Peak]:
    """The peaks that matter, heaviest first. If no valley parts the integrand, none, unless `lone`.

    The search ends once it has over `most`.
    """
    integrand, starts, heights = _footholds(integrand)
    if len(starts) < 2 or (integrand.box.is_bounded and not lone and _is_mild(heights)):
        return []
    best = heights.argmax()
    ways = _ways(integrand, starts, heights, starts[best], heights[best], _EVEN_FRACTIONS)
    parted, may_hide = _have_valleys(ways), _may_hide_valleys(integrand.box, ways)
    if not (parted.any() or may_hide):
        highest = starts[np.argsort(-heights)[:_FEW_CLIMBERS]]
        return joined(integrand, [], *climbed(integrand, highest)) if lone else []
    numbers_used = _first_starts(integrand.box, integrand.effort).size
    generator = np.random.Generator(np.random.PCG64(0).advance(numbers_used))
    # Those beyond a valley go first, but the others may lead elsewhere too.
    order = np.argsort(generator.random(len(starts)) * np.where(parted, 1, 4))
    queue, peaks = starts[np.append(best, order)], list[Peak]()
    for first in range(0, min(len(queue), _FEW_CLIMBS * _CLIMBERS), _CLIMBERS):
        known = len(peaks)
        peaks = joined(integrand, peaks, *climbed(integrand, queue[first : first + _CLIMBERS]))
        if may_hide and peaks and not known:
            peaks = joined(integrand, peaks, *climbed(integrand, _beyond(integrand, peaks[0])))
        if len(peaks) < 2 and not parted.any():
            return peaks if lone else []
        if len(peaks) == known or len(peaks) > most:
            break
    # The more peaks there are, the more climbers it takes to be sure of the last.
    fruitless = 0
    while _PEAKS_SURE_IN_A_CLIMB < (known := len(peaks)) <= most and fruitless < 2:
        starts = _starts(integrand.box, generator, 8 * known)
        peaks = joined(integrand, peaks, *climbed(integrand, starts[heights_at(integrand, starts) > -np.inf]))
        fruitless = 0 if len(peaks) > known else fruitless + 1
    return peaks


def _footholds(integrand: Integrand) -> tuple[Integrand, np.ndarray, np.ndarray]:
    """What to climb, the starts at which it is not 0, and their heights. Most may be lost to underflow."""
    box = integrand.box
    starts = drawn = _first_starts(box, integrand.effort)
    heights = heights_at(integrand, starts)
    if not integrand.log and np.count_nonzero(heights > -np.inf) < _CLIMBERS:
        integrand = replace(integrand.with_components(map(log_size, integrand.components)), log=True)
        heights = heights_at(integrand, starts)
    # A function that cannot be looked into has no such logarithm. It likely matters most near the middle.
    for share in (1 / 2, 1 / 4) if integrand.tier != "lanes" and box.is_bounded else ():
        if np.count_nonzero(heights > -np.inf) < _CLIMBERS:
            inner = share * drawn + (1 - share) * (box.lows + box.lengths / 2)
            starts, heights = np.vstack([starts, inner]), np.append(heights, heights_at(integrand, inner))
    return integrand, starts[heights > -np.inf], heights[heights > -np.inf]


def _beyond(integrand: Integrand, peak: Peak) -> np.ndarray:
    """Starts at the crests that follow a peak along its ridge, and along the line through the origin.

    Even starts on many axes all lie at much the same distance from the middle, so they can miss a basin as
    large as this peak's. A twin is most often at the other end of a ridge, or is its mirror image.
    """
    ways = [-2 * peak.centre]
    if len(peak.centre) <= _MOST_AXES_FOR_A_RIDGE:
        ridge = _ridge(integrand, peak)
        ways += [ridge, -ridge]
    points = peak.centre + _ALONG_A_RIDGE * np.array(ways)
    heights = heights_at(integrand, points)
    is_crest = (heights[1:-1] >= heights[2:]) & (heights[1:-1] > heights[:-2])
    return points[1:-1][is_crest][:_CLIMBERS]


def _ridge(integrand: Integrand, peak: Peak) -> np.ndarray:
    """The direction in which the peak falls most slowly, as long as the box is wide."""
    steps = np.diag(peak.widths / 4)
    sides = heights_at(integrand, peak.centre + steps)
    corners = heights_at(integrand, peak.centre + steps + steps[:, None])
    with np.errstate(invalid="ignore"):
        bends = np.nan_to_num(corners - sides - sides[:, None] + peak.height, posinf=0, neginf=0)
    direction = np.linalg.eigh(bends)[1][:, -1] * peak.widths
    return direction / abs(direction / scales_at(integrand.box, peak.centre)).max()


def _is_mild(heights: np.ndarray) -> bool:
    ordered = np.sort(heights)
    return ordered[-1] - ordered[len(ordered) // 2] < _MILD


def _may_hide_valleys(box: Box, ways: np.ndarray) -> bool:
    """Whether climbers should look, although no way to the best start shows a valley.

    From far below a saddle, the way over it is uphill throughout. That cannot deceive on one axis, where
    the ways cover everything, nor if they are all parabolas, as those of a single Gaussian are.
    """
    heights = ways[0]
    if len(box) == 1 or np.count_nonzero(heights > heights.max() - _MILD / 2) >= _FEWEST_ON_TOP:
        return False
    with np.errstate(invalid="ignore"):
        is_parabola = abs(np.diff(ways, 3, axis=0)) <= 1e-9 * (1 + abs(ways).max(axis=0))
        is_arch = np.diff(ways, 2, axis=0) <= 1e-9
    return not (is_parabola.all() and is_arch.all())


def heights_at(integrand: Integrand, points: np.ndarray) -> np.ndarray:
    """The logarithm of the magnitude: -inf outside the box, and wherever it is no finite number."""
    box, flat = integrand.box, points.reshape(-1, points.shape[-1])
    within = (flat > box.lows) & (flat < box.highs)
    if len(flat) and within.all():
        heights = integrand.log_size(flat)
    else:
        heights, inside = np.full(len(flat), -np.inf), within.all(axis=1)
        if inside.any():
            heights[inside] = integrand.log_size(flat[inside])
    return np.where(heights < np.inf, heights, -np.inf).reshape(points.shape[:-1])


@functools.lru_cache(maxsize=16)
def _first_starts(box: Box, effort: float) -> np.ndarray:
    return _starts(box, np.random.default_rng(0), max(int(1024 * effort**0.5 / len(box)), 96))


def _starts(box: Box, generator: np.random.Generator, count: int) -> np.ndarray:
    """Even over finite axes. Along infinite ones, they are on every scale up to the farthest."""
    shares = generator.random((count, len(box)))
    if box.is_bounded:
        return box.lows + box.lengths * shares
    scales = 10 ** np.linspace(0, _FARTHEST_DECADE, count)[:, None]
    offsets = np.where(box.open_ends == 2, 2 * shares - 1, shares) * np.where(box.open_ends > 0, scales, 1)
    return box.origins + box.lengths * offsets


def scales_at(box: Box, points: np.ndarray) -> np.ndarray:
    return np.where(box.open_ends > 0, 1 + abs(points - box.origins), box.lengths)


def _are_parted(
    integrand: Integrand, points: np.ndarray, heights: np.ndarray, other: np.ndarray, height: float
) -> np.ndarray:
    """Whether a valley lies on the straight way from each point to the other."""
    return _have_valleys(_ways(integrand, points, heights, other, height, _UNEVEN_FRACTIONS))


def _ways(
    integrand: Integrand,
    points: np.ndarray,
    heights: np.ndarray,
    other: np.ndarray,
    height: float,
    fractions: np.ndarray,
) -> np.ndarray:
    """The heights on the way from each point to the other, (step, point)."""
    between = heights_at(integrand, points + fractions[:, None, None] * (other - points))
    return np.vstack([heights, between, np.full(len(points), height)])


def _have_valleys(ways: np.ndarray) -> np.ndarray:
    rims = np.minimum(np.maximum.accumulate(ways), np.maximum.accumulate(ways[::-1])[::-1])
    return np.count_nonzero(ways < rims - _VALLEY - 1e-9 * abs(rims), axis=0) > 0


def climbed(
    integrand: Integrand, starts: np.ndarray, reaches: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Where climbers come to rest, and how high. Each move is Newton's on every axis, with a line search."""
    box, points, heights = integrand.box, starts.copy(), heights_at(integrand, starts)
    if reaches is None:  # They differ, or all might be a multiple of a period, and see no slope.
        reaches = scales_at(box, points) / (40 + 20 * ((1 + np.arange(len(points))[:, None]) * 2**0.5 % 1))
    earlier, stalls, axes = np.array([points, points]), np.zeros(len(points), int), np.eye(len(box))
    for _ in range(_MOST_MOVES):
        if not len(active := np.flatnonzero(stalls < 3)):
            break
        here, height, reach = points[active], heights[active], reaches[active]
        up, down = (heights_at(integrand, here[:, None] + side * reach[:, None] * axes) for side in (1, -1))
        with np.errstate(all="ignore"):
            bend = 2 * height[:, None] - up - down
            uphill = np.sign(np.nan_to_num(up - down))
            at_wall = np.where(np.maximum(up, down) > height[:, None], uphill, -uphill / 2)
            newton = np.where(bend > 0, (up - down) / (2 * bend), 4 * uphill)
            move = reach * np.where(bend < np.inf, newton, at_wall)
            reaches[active] = reach * np.where(bend > 0, np.clip(bend**-0.5, 1 / 4, 4), 2)
        # Carrying on from two moves back cuts across the zigzag along a diagonal ridge.
        trials = here + np.concatenate([_STRIDES * move, _STRIDES[:3] * (here - earlier[0, active])])
        trials = np.clip(trials, box.buffers["least"], box.buffers["greatest"])
        found = heights_at(integrand, trials)
        gain = np.maximum(found.max(axis=0) - height, 0)
        earlier[:, active] = earlier[1, active], here
        points[active] = np.where(gain[:, None] > 0, trials[found.argmax(axis=0), range(len(active))], here)
        heights[active] = np.maximum(found.max(axis=0), height)
        stalls[active] = np.where(gain < 0.01, stalls[active] + 1, 0)
    return points, heights


def joined(integrand: Integrand, known: list[Peak], points: np.ndarray, heights: np.ndarray) -> list[Peak]:
    """The known peaks, and one more for each group of resting places that valleys part from the rest."""
    peaks, done = list(known), 0
    for peak in known:  # This spares most of the search for valleys.
        apart = (abs(points - peak.centre) > peak.widths / 2).any(axis=1)
        points, heights = points[apart], heights[apart]
    while len(points):
        if done < len(known):
            centre, height = known[done].centre, known[done].height
            done += 1
        else:
            centre, height = points[heights.argmax()], heights.max()
            peaks += filter(None, [_measured(integrand, centre, height)])
        parted = _are_parted(integrand, points, heights, centre, height)
        points, heights = points[parted], heights[parted]
    peaks.sort(key=lambda peak: -peak.log_mass)
    return [peak for peak in peaks if peak.log_mass > peaks[0].log_mass - _NEGLIGIBLE]


def _measured(integrand: Integrand, centre: np.ndarray, height: float) -> Peak | None:
    """The peak here, from how far its sides hold up. None for a plateau, a slope or a singular point."""
    distances = _RUNGS[:, None] * scales_at(integrand.box, centre)
    steps = distances[..., None] * np.eye(len(centre))
    drops = height - heights_at(integrand, centre + np.array([steps, -steps]))
    fallen = np.logical_or.accumulate(drops > 0.5, axis=1)
    edge = fallen.argmax(axis=1)
    drop = np.take_along_axis(drops, edge[:, None], axis=1)[:, 0]
    ends = fallen[:, -1].all() and edge.max(axis=0).all()
    if not ends or (drops[~fallen] < -0.1).any() or np.isinf(drop).all():
        return None
    sides = np.take_along_axis(distances, edge, axis=0) / np.sqrt(2 * np.clip(drop, 0.5, 2))
    widths, out = sides.mean(axis=0), np.minimum(edge + _TAIL_RUNGS, len(_RUNGS) - 1)
    radii = np.take_along_axis(distances, out, axis=0) / widths
    fitting = _POWERS[:, None, None] * np.log1p(radii**2 / (2 * _POWERS[:, None, None]))
    too_light = (fitting > np.take_along_axis(drops, out[:, None], axis=1)[:, 0]).any(axis=(1, 2))
    return Peak(centre, widths, height, _POWERS[too_light.argmax()] if too_light.any() else NORMAL_POWER)
