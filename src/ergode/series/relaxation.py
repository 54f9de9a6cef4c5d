"""Remove the bias that extrapolation leaves when the state relaxes within a step.

A smooth diffusion is fitted to the steps. Its backward equation tells what the extrapolation would read in
each bin, and so how far that is from its own coefficients. The data are corrected by as much. They keep any
detail that the fit lacks, and their errors gain those of the fit.
"""

import numpy as np

from ergode.series import binning, propagation, smooth
from ergode.series.binning import Steps
from ergode.series.propagation import Durations, Grid
from ergode.series.remainders import Measured

_SLIGHT = 0.05  # A bias, in standard errors, that is not worth removing.
_SAMPLE, _TAIL = 2000, 0.002
_FEWEST_STEPS, _MOST_DURATIONS = 100, 20_000
_BREAK, _FAR = 8, 0.7  # A break is longer than so many usual steps, and than this share of a relaxation time.
_TINY = 1e-300
_ROUGH = 0.1  # The share of a correction that is in doubt, since no fit is exact.


def without_long_steps(steps: Steps) -> Steps:
    """A break, such as a night, in which the state relaxes far is a gap. Its time would swamp the rest."""
    some = steps.duration[:: len(steps.duration) // _SAMPLE | 1]
    if steps.duration.max() <= _BREAK * some.min():
        return steps
    is_short = steps.duration <= _BREAK * np.quantile(steps.duration, 0.4)
    diffusion = np.mean(steps.change[is_short] ** 2) / steps.duration[is_short].mean()
    # A linear drift relaxes in twice the variance over the diffusion.
    is_kept = is_short | (steps.duration * diffusion <= _FAR * 2 * steps.start.var())
    return Steps(*(each[is_kept] for each in steps._replace(chained=steps.chained & np.roll(is_kept, -1))))


def is_needed(found: Measured) -> bool:
    """The extrapolation removes a bias of first order, and leaves about its relative square."""
    limit, error, once = (each[:2] for each in (found.limit, found.error, found.once))
    if not np.isfinite(error).all():
        return False
    if np.mean(found.lever < 0.1) > 0.2:  # With no extrapolation, nothing shows how large the bias is.
        return bool(once[1].any())
    squares = once**2 + error**2
    squares[0] = squares[0].mean()  # A drift has zeros, where its bias has none.
    biases = ((limit - once) ** 2 - error**2 / 2) / (np.sqrt(squares) * error + _TINY)
    return bool(biases.mean(axis=1).max() > _SLIGHT)


def allow_for(found: Measured, steps: Steps, is_calm: np.ndarray, bins: np.ndarray, kept: np.ndarray) -> None:
    """Mend the limits and errors of the `kept` bins, from the steps that are neither jumps nor at a wall."""
    # The sample is random, since a stride could keep time with the series.
    sample = np.random.default_rng(0).integers(len(bins), size=_SAMPLE)
    starts = steps.start[sample[is_calm[sample]]]
    if min(len(starts), len(bins)) < _FEWEST_STEPS or not np.ptp(starts):
        return
    centre, spread, spacing = starts.mean(), starts.std(), steps.duration[sample].mean()
    grid = propagation.grid_of(_nodes((starts - centre) / spread, len(bins)))
    cells, average = _tabulated(steps, is_calm, bins, kept, grid, centre, spread)
    one, two = _spans(steps, sample, spacing)
    if (fit := smooth.fit(grid, cells, one)) is None:
        found.error[:2] = np.inf
        return
    once, twice = (_rates(grid, fit, average, each) for each in (one, two))
    units = np.array([spread, spread**2])[:, None, None] / spacing
    _correct(found, units * (average @ fit), units * (once + found.lever[:, None] * (once - twice)))


def _correct(found: Measured, true: np.ndarray, read: np.ndarray) -> None:
    """By the fit's own coefficients, less what the extrapolation would read. Each comes before its errors."""
    limit, error = found.limit[:2], found.error[:2]
    (true, own), (read, shared) = (
        (each[..., 0], np.linalg.norm(each[..., 1:], axis=2)) for each in (true, read)
    )
    # A variance that is low by chance has a low error too.
    error[1] *= np.clip(read[1] / (abs(limit[1]) + _TINY), 1, 1.5)
    # Two steps that the fit to one does not explain are not Markov, and leave a bias that it cannot know.
    bend = np.minimum(3 * abs(limit[1] - found.once[1]) / (found.once[1] + _TINY), 1)
    squares = np.divide(limit - read, error, out=np.zeros_like(error), where=error > 0) ** 2
    unexplained = (
        np.maximum(squares - 4, np.median(squares, axis=1)[:, None] - 0.5).clip(0) * (bend * error) ** 2
    )
    # The residuals of a fit are independent of it, and lack the variance that it took from the data.
    error[:] = np.sqrt((error**2 - shared**2).clip(0) + own**2 + unexplained + (_ROUGH * (true - read)) ** 2)
    limit += true - read


def _nodes(sample: np.ndarray, steps: int) -> np.ndarray:
    """Midway between even in the state and even in its rank. Their error falls as fast as that of chance."""
    states, counts = np.unique(sample, return_counts=True)
    ranks = (counts.cumsum() - counts / 2) / len(sample)
    low, high = np.interp([_TAIL, 1 - _TAIL], ranks, states)
    places = ranks + (states - low) / (high - low)
    count = int(np.clip(1.5 * steps**0.25, 16, 96))
    first, last = np.interp([low, high], states, places)
    return np.interp(np.linspace(first, last, count), places, states)


def _tabulated(
    steps: Steps,
    is_calm: np.ndarray,
    bins: np.ndarray,
    kept: np.ndarray,
    grid: Grid,
    centre: float,
    spread: float,
) -> tuple[smooth.Cells, np.ndarray]:
    """The cells, and what takes a function at the nodes to its mean in each kept bin."""
    nodes = centre + spread * grid.nodes
    index = binning.index_of((nodes[1:] + nodes[:-1]) / 2)
    starts, changes = binning.add_up_by_node(steps, is_calm, bins, kept[-1] + 2, index, nodes, 1 / spread)
    count, in_bins = starts[..., 0].sum(axis=0), starts[kept, :, 0].sum(axis=1)
    average = np.einsum("np,pnm->nm", starts.sum(axis=0), grid.taylor) / count.clip(1)[:, None]
    cells = smooth.Cells(count, average, _central(*changes.T / count.clip(1)))
    return cells, np.tensordot(starts[kept], grid.taylor, ([2, 1], [0, 1])) / in_bins.clip(1)[:, None]


def _central(mean: np.ndarray, second: np.ndarray, third: np.ndarray, fourth: np.ndarray) -> np.ndarray:
    """The mean, and the higher moments about it."""
    fourth = fourth - 4 * mean * third + 6 * mean**2 * second - 3 * mean**4
    third = third - 3 * mean * second + 2 * mean**3
    return np.column_stack([mean, (second - mean**2).clip(0), third, fourth])


def _spans(steps: Steps, sample: np.ndarray, spacing: float) -> tuple[Durations, Durations]:
    """Of one step and of two. If they vary, a few long ones count for much, and a sample would not do."""
    if np.ptp(steps.duration[sample]) < 1e-3 * spacing:
        return Durations(np.ones(1), np.ones(1)), Durations(np.full(1, 2.0), np.ones(1))
    one = steps.duration[:: len(steps.duration) // _MOST_DURATIONS | 1]
    two = (steps.duration + np.roll(steps.duration, -1))[steps.chained]
    two = two[:: len(two) // _MOST_DURATIONS | 1] if len(two) else 2 * one
    return propagation.durations_of(one / spacing), propagation.durations_of(two / spacing)


def _rates(grid: Grid, fit: np.ndarray, average: np.ndarray, durations: Durations) -> np.ndarray:
    """The mean change and its variance per unit time in each bin, were the fit true, and their errors."""
    values, chances = durations
    moments, slopes = zip(*(propagation.moments(grid, fit[..., 0], each) for each in values), strict=True)
    (means, squares), time = np.swapaxes(np.array(moments) @ average.T, 0, 1), chances @ values
    drift = chances @ means / time
    carried = values[:, None] * drift
    variance = chances @ (squares - carried * (2 * means - carried)) / time
    slope = np.einsum("d,dmncl->mncl", chances / time, slopes).reshape(2, len(grid.nodes), -1)
    errors = average @ (slope @ np.concatenate(fit[..., 1:]))
    errors[1] -= 2 * time * drift[:, None] * errors[0]
    return np.dstack([[drift, variance], errors])
