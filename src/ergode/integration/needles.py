"""Find narrow spikes from their tails, where the form of the formula says nothing of them.

Far from its top, a spike adds too little to show among the values, but it is already steeper than all else.
"""

from dataclasses import replace

import numpy as np

from ergode.engine.expression import Expression, element, symbol, where
from ergode.engine.functions import any_of, total
from ergode.integration import peaks, sobol
from ergode.integration.integrand import Integrand
from ergode.integration.peaks import Peak

_PROBE_BITS = {"lanes": 13, "scalar": 15, "interpreter": 13}
_NUDGE, _PASSES = 1e-6, 3
_RAY, _RUNGS = 2.0 ** np.arange(-36, 0.1, 0.5), 2.0 ** np.arange(-1, 40, 0.5)
# A probe stands out if it beats either share of the others by the matching factor.
_ORDINARY, _MARGINS = np.array([15 / 16, 511 / 512]), np.log([4, 1.25])
# If fewer probes than this meet anything, there is no background.
_FEWEST_HITS = 16
_CLIMBED_AXES = 64
# In widths. It takes in the corners of a spike with upright sides.
_LEAST_RADIUS = 5.0
_BEYOND, _HIGHEST_BACKGROUND = np.geomspace(1, 4, 32), 0.15


def cut_out(integrand: Integrand, hints: list[Peak]) -> tuple[Integrand, list[Peak]]:
    """The integrand with a hole in place of each narrow peak that stands on a background, and those peaks.

    `hints` are more places to climb from. Points can miss a hole only if it weighs about as little as one of
    them, for which the error of a step function allows.
    """
    box, generator = integrand.box, np.random.default_rng(1)
    points = box.place(sobol.points(len(box), _PROBE_BITS[integrand.tier], generator))[0]
    heights = peaks.heights_at(integrand, points)
    nudges = _NUDGE * peaks.scales_at(box, points) * generator.choice([-1, 1], points.shape)
    with np.errstate(all="ignore"):
        slopes = np.log(abs(peaks.heights_at(integrand, points + nudges) - heights))
        slopes = np.where(slopes < np.inf, slopes, -np.inf)
    queues = [points[_outliers(each)] for each in (heights, heights + slopes, slopes)]
    queues.append(np.reshape([peak.centre for peak in hints], (-1, len(box))))
    radii = _search(integrand, queues, is_alone=len(heights[heights > -np.inf]) < _FEWEST_HITS)
    found = [_widened(integrand, peak) for peak in radii]
    name, nothing = "_ergode_holes", -np.inf if integrand.log else 0.0
    rows = [[peak.centre, 1 / (r * peak.widths)] for peak, r in zip(found, radii.values(), strict=True)]

    def is_in(hole: int) -> Expression:
        entries = [element(f"{name}[]", 2 * len(box) * hole + at) for at in range(2 * len(box))]
        offsets = ((symbol(x) - entries[at]) * entries[len(box) + at] for at, x in enumerate(box.names))
        return total(each * each for each in offsets) < 1

    inside = True if np.inf in radii.values() else any_of(map(is_in, range(len(found))))
    holed = integrand.with_components(where(inside, nothing, each) for each in integrand.components)
    return holed.with_array(name, rows), found


def _outliers(scores: np.ndarray) -> np.ndarray:
    """The indices of the scores that stand out, highest first."""
    places = (_ORDINARY * len(scores)).astype(int)
    chosen = np.flatnonzero(scores > (np.partition(scores, places)[places] + _MARGINS).min())
    return chosen[np.argsort(-scores[chosen])]


def _search(integrand: Integrand, queues: list[np.ndarray], is_alone: bool) -> dict[Peak, float]:
    """The spikes that parties of climbers reach, each with the radius of its foot."""
    found, radii = list[Peak](), dict[Peak, float]()
    first, party = 0, int(np.clip(_CLIMBED_AXES / len(integrand.box), 2, 16))
    # The probes on a spike that is known may well stand before the only one on the next.
    while first <= 4 * party * len(radii) and len(radii) <= peaks.MOST_PEAKS:
        if not len(starts := np.unique(np.vstack([each[first : first + party] for each in queues]), axis=0)):
            break
        known, found = set(found), peaks.joined(integrand, found, *_ascended(integrand, starts))
        for peak in found:
            is_new = peak not in known and peaks.is_narrow(integrand.box, peak, peaks.WORTH_A_LAYER)
            if is_new and (radius := np.inf if is_alone else _foot(integrand, peak)):
                radii[peak] = radius
        first += party
    return radii


def _ascended(integrand: Integrand, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """As `peaks.climbed`, after going up the steepest way to the first crest, however near that is."""
    scales, axes = peaks.scales_at(integrand.box, points), np.eye(points.shape[1])
    lengths = np.ones((len(points), 1))
    for _ in range(_PASSES):
        nudges = (np.minimum(_NUDGE, lengths / 100) * scales)[:, None] * axes
        up, down = (peaks.heights_at(integrand, points[:, None] + side * nudges) for side in (1, -1))
        with np.errstate(invalid="ignore"):
            slopes = np.nan_to_num(up - down, posinf=0, neginf=0)
        way = scales * slopes / np.maximum(abs(slopes).max(axis=1, keepdims=True), 1e-300)
        ray = peaks.heights_at(integrand, points + _RAY[:, None, None] * way)
        # Rounding ripples the first steps, so a crest counts once half of the rise is lost again.
        rims = np.maximum.accumulate(ray)
        is_past = np.logical_or.accumulate(ray < (rims + ray[0]) / 2 - 1e-13 * (1 + abs(rims)))
        best = np.where(is_past, -np.inf, ray).argmax(axis=0)
        points, lengths = points + _RAY[best, None] * way, _RAY[best, None]
    return peaks.climbed(integrand, points, lengths * scales / 4)


def _foot(integrand: Integrand, peak: Peak) -> float:
    """The widths from the centre at which the sides have levelled out, or 0 if they fall on and on."""
    sides = np.vstack([np.diag(peak.widths), -np.diag(peak.widths)])
    heights = peaks.heights_at(integrand, peak.centre + _RUNGS[:, None, None] * sides)
    with np.errstate(invalid="ignore"):
        falls = -np.diff(heights, axis=0)
        steepest = np.maximum.accumulate(falls)
        is_level = (abs(falls) < steepest / 4) & (steepest > 0.2) & (steepest < np.inf)
        # The floor of a valley, as between the arms of a curved ridge, is level for one rung only, and what
        # lies beyond it is no part of this peak.
        is_level[:-1] &= is_level[1:] | ~np.isfinite(falls[1:])
        is_level &= ~np.logical_or.accumulate((falls < -steepest / 4) & (steepest > 0.2))
    if not len(ways := np.flatnonzero(is_level.any(axis=0))):
        return 0.0
    radius = max(_RUNGS[is_level.argmax(axis=0)[ways].max()], _LEAST_RADIUS)
    # The crest of a wave has a foot too, but others as high stand beyond it.
    beyond = peaks.heights_at(integrand, peak.centre + radius * _BEYOND[:, None, None] * sides[ways])
    stands_out = np.exp(np.minimum(beyond - peak.height, 0)).mean() < _HIGHEST_BACKGROUND
    return radius if stands_out else 0.0


def _widened(integrand: Integrand, peak: Peak) -> Peak:
    """A peak that lies along a diagonal reaches further than cuts along the axes show."""
    steps = np.diag(peak.widths / 2)
    corners = [peak.centre + one * steps[:, None] + other * steps for one in (1, -1) for other in (1, -1)]
    with np.errstate(all="ignore"):
        bends = np.einsum("c,cij->ij", [-1, 1, 1, -1], peaks.heights_at(integrand, np.array(corners)))
        bends /= np.sqrt(np.outer(bends.diagonal(), bends.diagonal()))
    bends = np.where(np.isfinite(bends), bends, np.eye(len(steps)))
    values, vectors = np.linalg.eigh(bends)
    return replace(peak, widths=peak.widths * np.sqrt(vectors**2 @ (1 / values))) if values[0] > 0 else peak
