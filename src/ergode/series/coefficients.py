"""Drift, diffusion and jump rate from observed paths, as the short-time limits that define them.

Steps are sorted into jumps and the rest, and binned by where they start. Each coefficient is averaged over
one step and over two, and the pair is extrapolated to a step of zero, which removes the bias of first
order in the sampling interval.
"""

import functools
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from ergode.engine.runner import Runner
from ergode.series import binning, relaxation, remainders, rests, standing, walls
from ergode.series.binning import Jumps, Steps
from ergode.series.remainders import Measured
from ergode.series.rests import Reading

FEWEST_STEPS = 20
_SCALE_GROUP = 400
_PIECE = 1 << 16
_MOST_PIECES = 32
_FIRST_COMPARED = 30_000
_SURE = 0.99
_TAIL = 1.5  # Half of a tail that falls as the 1.7th power lies within this multiple of its start.
_MOST_BINS = 40
_MOST_WHOLE_STATES = 100
_QUARTILE_RANGE = 1.349  # Of the standard normal law.

Estimate = tuple[np.ndarray, np.ndarray]


@dataclass(frozen=True)
class Coefficients:
    state: np.ndarray
    count: np.ndarray
    drift: Estimate
    diffusion: Estimate
    jump_rate: Estimate
    jump_from: np.ndarray
    jump_size: np.ndarray
    measurement_sd: float
    undone_share: float
    hidden_share: float
    has_wall: bool


def steps_of(values: np.ndarray, times: np.ndarray) -> Steps:
    change, duration = np.diff(values, axis=1), np.diff(times)
    seen, chained = ~np.isnan(change), np.zeros(change.shape, bool)
    chained[:, :-1] = seen[:, 1:]
    parts = values[:, :-1], change, np.tile(duration, (len(values), 1)) if len(values) > 1 else duration[None]
    if seen.all():
        return Steps(
            np.require(parts[0].ravel(), requirements="W"), change.ravel(), parts[2].ravel(), chained.ravel()
        )
    return Steps(*(each[seen] for each in (*parts, chained)))


def default_edges(start: np.ndarray, bins: int | None) -> np.ndarray:
    """One bin for each whole number where the states are few such, and otherwise equal bins."""
    low, high = start.min(), start.max()
    if low == high or (
        bins is None and high - low < _MOST_WHOLE_STATES and low % 1 == 0 and (start % 1 == 0).all()
    ):
        return np.arange(high - low + 2) + low - 0.5
    inner = np.quantile(start, [0.005, 0.995])
    if inner[0] < inner[1] and bins != 1:
        low, high = inner
    return np.linspace(low, high, (bins or min(max(int(len(start) ** (1 / 3) / 2), 1), _MOST_BINS)) + 1)


def estimate(steps: Steps, edges: np.ndarray, threshold: float | None) -> Coefficients:
    """The coefficients in each bin that holds enough steps."""
    steps = relaxation.without_long_steps(rests.without_filled_gaps(steps) if threshold is None else steps)
    # The last edge is inside. One more bin at each end takes the steps outside, and those beside a wall.
    bins, count = _places(np.append(edges[:-1], np.nextafter(edges[-1], np.inf)), steps.start)
    reading = rests.read(steps, bins) if threshold is None else Reading.DIFFUSION
    only_jumps = threshold == 0 or reading is Reading.JUMPS
    jumps = _find_jumps(steps, 0.0 if only_jumps else threshold, reading)
    is_jump = jumps.weight != 0
    is_clear, undone, measurement_sd = _clear_of_walls(steps, is_jump, only_jumps)
    if has_wall := not is_clear.all():
        bins[~is_clear] = 0
        count = np.bincount(bins, minlength=len(count))
    jumped, kept = np.flatnonzero(is_jump & is_clear), np.flatnonzero(count[1:-1] >= FEWEST_STEPS) + 1
    doubts = _add_hidden_jumps(jumps, jumped) if threshold is None else np.zeros(len(jumped))
    hidden_share = 1 - len(jumped) / jumps.weight[jumped].sum(dtype=float) if len(jumped) else 0.0

    def measure(jumps: Jumps) -> Measured:
        found = _measure(steps, jumps, bins, count, kept, measurement_sd > 0)
        if measurement_sd and len(kept):
            remainders.allow_for_measurement(found, steps, measurement_sd)
        elif len(kept) and not only_jumps and relaxation.is_needed(found):
            relaxation.allow_for(found, steps, is_clear & (jumps.weight == 0), bins, kept)
        return found

    found = measure(jumps)
    if hidden_share:
        hidden, limits = jumps.weight[jumped] - 1, jumps.limit[jumped]
        parts = hidden * np.copysign(limits, jumps.size[jumped]) / 2, hidden * limits**2 / 3, doubts
        totals = np.array([np.bincount(bins[jumped], each, len(count))[kept] for each in parts])
        remainders.allow_for_hidden_jumps(found, hidden_share, totals)
    if threshold is None and _may_be_noise(jumps, jumped):
        remainders.allow_for_other_reading(found, measure(jumps._replace(weight=np.zeros_like(jumps.weight))))
    limit, error = found.limit, found.error
    if only_jumps:
        limit[2], error[2] = standing.jump_rate(steps, bins, kept)
    elif reading is not Reading.DIFFUSION and not rests.are_explained(steps, ~is_jump):
        error[2] = np.hypot(error[2], _rate_of_jumps_alone(steps, bins, kept, limit))
        if reading is Reading.EITHER:  # They would leave no drift and no diffusion.
            error[:2] = np.hypot(error[:2], limit[:2])
    return Coefficients(
        state=found.state,
        count=found.steps,
        drift=(limit[0], error[0]),
        diffusion=(np.maximum(limit[1], 0), error[1]),
        jump_rate=(np.maximum(limit[2], 0), error[2]),
        jump_from=steps.start[jumped],
        jump_size=jumps.size[jumped],
        measurement_sd=measurement_sd,
        undone_share=undone,
        hidden_share=hidden_share,
        has_wall=has_wall,
    )


def _clear_of_walls(steps: Steps, is_jump: np.ndarray, only_jumps: bool) -> tuple[np.ndarray, float, float]:
    """Which steps feel no wall, then their `_reversals`, since errors of measurement blur a wall."""
    is_clear = np.ones(len(is_jump), bool)
    if not only_jumps:
        is_clear[walls.beside_a_wall(steps)] = False
    undone, measurement_sd = _reversals(steps, is_clear & ~is_jump, steps.chained & is_clear)
    if measurement_sd:
        is_clear[walls.beside_a_blurred_wall(steps, measurement_sd)] = False
    return is_clear, undone, measurement_sd


def _measure(
    steps: Steps, jumps: Jumps, bins: np.ndarray, count: np.ndarray, kept: np.ndarray, is_noisy: bool
) -> Measured:
    """The limits in the `kept` bins, with the errors that chance gives them."""
    known = np.zeros((len(count), 3, 5))

    def add_up(stage: int) -> np.ndarray:
        return _in_pieces(functools.partial(binning.add_up, steps, jumps, bins, stage, known), len(bins))

    sums = add_up(0)
    state = sums[kept, 1, 0] / count[kept]
    known[:] = _limits(sums, is_noisy)
    sums[:, 1] = sums[:, 0]  # The diffusion is measured over the same times as the drift.
    sums[:, 1, ::3] = add_up(1)[:, 1, ::3]
    known[:] = _limits(sums, is_noisy)
    squares, times = add_up(2)[kept].T, np.maximum(sums[kept, :, 1], np.finfo(float).tiny).T
    error = np.maximum(np.sqrt(squares[0].clip(0)), np.sqrt(squares[1]) / times)
    # Seeing no jump at all still leaves room for a rate of about one in the time observed.
    error[2] = np.maximum(error[2], 1 / times[2])
    limit, once, weight = known[kept].T[:3]
    return Measured(state, count[kept], limit, error, once, weight[0] * times[0] - 1, times)


def _rate_of_jumps_alone(steps: Steps, bins: np.ndarray, kept: np.ndarray, limit: np.ndarray) -> np.ndarray:
    """How high the rate would be, were what is read as drift and noise really many small jumps."""
    if rests.is_whole(steps.change) and (unit := rests.unit_of(steps.change)):
        return np.maximum(abs(limit[0]) / unit, limit[1] / unit**2)  # No jumps are smaller than the unit.
    possible = np.hypot(*standing.jump_rate(steps, bins, kept))
    return np.where(rests.shares(steps.change, bins)[kept], possible, 0)


def _limits(sums: np.ndarray, is_noisy: bool) -> np.ndarray:
    """Extrapolate the amounts per unit time over one step and over two to no time at all.

    Errors of measurement add as much to one step as to two, so with them the difference is taken instead.
    """
    shares = np.divide(1, sums[..., 1::3], out=np.zeros((len(sums), 3, 2)), where=sums[..., 1::3] > 0)
    rates, spans, shares = (sums[..., ::3] * shares).T, (sums[..., 2::3] * shares).T, shares.T
    gap, reach = spans[1] - spans[0], spans[0].copy()
    if is_noisy:
        reach[:2] = -spans[1, :2]
    lever = np.divide(reach, gap, out=np.zeros(gap.shape), where=gap > spans[0] / 4)
    # A step shows at most one jump, so their rate follows from the chance of none.
    chances, values = np.minimum(rates[:, 2] * spans[:, 2], _SURE), rates.copy()
    values[:, 2] = -np.log1p(-chances) / np.where(chances, spans[:, 2], 1)
    shares[:, 2] /= 1 - chances
    limit = values[0] + lever * (values[0] - values[1])
    return np.transpose([limit, rates[0], (1 + lever) * shares[0], rates[1], lever * shares[1]])


def _reversals(
    steps: Steps, is_calm: np.ndarray, is_chained: np.ndarray, count: int = _FIRST_COMPARED
) -> tuple[float, float]:
    """Why a step undoes part of the last: the share due to a drift, or the size of errors of measurement.

    One of the two is 0. Unlike such errors, a restoring drift undoes part of earlier steps too.
    """
    moves, chained = steps.change[:count] * is_calm[:count], is_chained[:count]
    moves -= moves.mean()
    moves /= (unit := max(moves.max(), -moves.min()) or 1.0)
    near = moves[1:] * moves[:-1] * chained[:-1]
    far = moves[2:] * moves[:-2] * (chained[1:-1] & chained[:-2])
    total = np.einsum("i,i", moves, moves) * chained.mean() or np.inf
    first, second = -near.sum() / total, -far.sum() / total
    doubt = 5 * np.sqrt(np.einsum("i,i", near, near)) / total
    linear = first * (1 - 2 * first)  # What `second` would be under a linear drift.
    if first > doubt and second < min(linear / 3 + doubt / 2, linear - doubt):
        # So may a curved one seem not to, but there the state alone accounts for the reversal.
        if -(_unexplained(moves, steps.start[:count])[1:] * moves[:-1]) @ chained[:-1] > first * total / 3:
            return 0.0, unit * np.sqrt(-near.sum() / chained.sum())
        return first - doubt, 0.0
    if first > 2 * second + doubt and count < len(is_calm):
        return _reversals(steps, is_calm, is_chained, 10 * count)
    return first - doubt, 0.0


def _unexplained(moves: np.ndarray, starts: np.ndarray) -> np.ndarray:
    """Less the mean move from similar starts."""
    groups, sizes = _places(np.linspace(starts.min(), starts.max(), int(len(starts) ** 0.4)), starts)
    return moves - (np.bincount(groups, moves, len(sizes)) / sizes.clip(1))[groups]


def _in_pieces(work: Callable[[int, int], Any], count: int) -> Any:
    """The sum of `work(first, last)` over pieces that do not depend on the number of threads."""
    if count < _PIECE:
        return work(0, count)
    pieces = min(1 << (count // _PIECE).bit_length(), _MOST_PIECES)
    return sum(Runner(progress=False).map(work, count, count // pieces + 1))


def _places(knots: np.ndarray, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each value how many knots are at most it, and how often each such number comes."""
    index, places = binning.index_of(knots), np.empty(len(values), np.int32)

    def find(first: int, last: int) -> np.ndarray:
        return binning.find_places(index, values[first:last], places[first:last])

    return places, _in_pieces(find, len(values))


def _find_jumps(steps: Steps, threshold: float | None, reading: Reading) -> Jumps:
    count = len(steps.change)
    if threshold is not None:
        jumped = abs(steps.change) > threshold
        return Jumps(steps.change, jumped.astype(np.float32), np.full(count, float(threshold)))
    # Pauses would make the noise look fainter than it is, and its larger moves like jumps.
    is_paused = reading in (Reading.RESTING, Reading.EITHER) and rests.unit_of(steps.change) is None
    moving = Steps(*(each[steps.change != 0] for each in steps)) if is_paused else steps
    centres, speeds, scales = _local_noise(moving)
    # The largest of n normal draws is about sqrt(2 log n).
    lines, widths = [np.append(centres[0], centres)], np.diff(centres)
    for values in (speeds, max(5.0, np.sqrt(2 * np.log(count))) * scales):
        lines += [np.append(values[0], values), np.r_[0, np.diff(values) / np.where(widths, widths, 1), 0]]
    jumps = Jumps(np.empty(count), np.zeros(count, np.float32), np.empty(count))
    arguments = steps, binning.index_of(centres), np.column_stack(lines), jumps
    _in_pieces(functools.partial(binning.find_jumps, *arguments), count)
    return jumps


def _local_noise(steps: Steps) -> np.ndarray:
    """The middle state, the drift and the noise, robust to jumps, in groups of neighbouring starts."""
    count = len(steps.start)
    # The groups are smaller towards the ends, where the starts are far apart.
    doubling = _SCALE_GROUP * 2 ** np.arange(max(int(np.log2(count / _SCALE_GROUP / 16)), 0))
    even = np.linspace(0, count, min(max(count // _SCALE_GROUP, 1), 32) + 1).astype(int)[1:-1]
    outer = doubling[doubling < count / 64]
    ranks = np.sort(np.concatenate([outer, even, count - outer]))
    # A sample places the cuts. It is random, since a stride could keep time with the series.
    stride = min(1 + count // 16_000, 16)
    sample = steps.start[np.sort(np.random.default_rng(0).integers(count, size=count // stride))]
    cuts = np.sort(sample if stride > 1 else steps.start)[ranks // stride]
    groups, sizes = _places(cuts, steps.start)
    strides = 1 + sizes // (5 * _SCALE_GROUP)
    stops = np.cumsum(-(-sizes // strides))
    taken = np.empty((3, stops[-1] + 1))
    binning.gather(steps, groups, strides, np.append(0, stops[:-1]), taken)
    (start, change, duration), bounds = taken[:, :-1], np.unique(np.append(0, stops))
    low, speeds, high = _quartiles(change / duration, bounds)
    if np.ptp(duration) < 1e-6 * duration[0]:  # The same order then holds for the noise, which spares a sort.
        spread = (high - low) * np.sqrt(duration[0])
    else:
        noise = (change - np.repeat(speeds, np.diff(bounds)) * duration) / np.sqrt(duration)
        spread = np.ptp(_quartiles(noise, bounds), axis=0)
    thinned = np.diff(bounds).min() // 100 + 1  # A hundred states are enough to place a group.
    return np.array(
        [_quartiles(start[::thinned].copy(), -(-bounds // thinned))[1], speeds, spread / _QUARTILE_RANGE]
    )


def _quartiles(values: np.ndarray, bounds: np.ndarray) -> np.ndarray:
    """Of each run between the bounds, which is sorted in place. np.quantile costs several times as much."""
    for low, high in itertools.pairwise(bounds.tolist()):
        values[low:high].sort()
    places, parts = np.divmod(np.outer([1, 2, 3], np.diff(bounds) - 1), 4)
    below, above = values[bounds[:-1] + places], values[bounds[:-1] + places + (parts > 0)]
    return below + (above - below) * parts / 4


def _may_be_noise(jumps: Jumps, jumped: np.ndarray) -> bool:
    """Whether they crowd up to their limit, as the tail of noise does that is not normal.

    Student's is such, and so is that of a long step, which may cross from one well to another.
    """
    return bool(2 * np.count_nonzero(abs(jumps.size[jumped]) < _TAIL * jumps.limit[jumped]) > len(jumped))


def _add_hidden_jumps(jumps: Jumps, jumped: np.ndarray) -> np.ndarray:
    """Let the jumps just above the limit stand for those below it, which the noise hides.

    The density of sizes in the next two bands of equal width is extrapolated inwards as an even quadratic.
    The quadratic term is returned, as a doubt. Sizes that thin out towards the limit hide nothing.
    """
    with np.errstate(divide="ignore"):
        size = abs(jumps.size[jumped]) / jumps.limit[jumped]
    first, second = size < 2, (size >= 2) & (size < 3)
    near = first.sum()
    if near < 10 or (size < 1.25).sum() < near / 4 - np.sqrt(near):
        return np.zeros(len(jumped))
    doubt = 0.5 * first - 0.5 * second
    jumps.weight[jumped] += first + doubt
    return doubt
