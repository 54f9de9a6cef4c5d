"""Recognise modes that differ only in how a model's interchangeable parts are labelled, as a mixture's do.

They say the same of the data, and averaging over them would blur every part with the others.
"""

from dataclasses import replace

import numpy as np

from ergode.mcmc import scouting
from ergode.mcmc.driver import Chains
from ergode.mcmc.target import Whitened
from ergode.mcmc.unknowns import freed

# In additions. A cheaper density sums over no data: it is a shape that is wanted for its own sake.
_COST_OF_A_LIKELIHOOD, _COST_OF_AN_ENTRY = 500, 40
_COLD, _MOST_ROUNDS, _SWEEPS = 1e4, 30, 25
# Differences of logarithms: between summits of the same height, and for a mode too light to matter.
_SAME_HEIGHT, _LIGHT = 0.05, 7.0
# An entry takes another's place if it lands within this share of the way that it moved.
_MISS = 0.1
# Among many entries, some match by chance. Nearly all that move must trade values; the rest may be weights.
_TRADED_SHARE = 0.9


def one_labelling(chains: Chains, modes: np.ndarray) -> np.ndarray:
    """Of each set of relabelled modes `(row, mode)`, the one nearest to the start."""
    size, sampler, model = chains.sampler.size, chains.sampler, chains.model
    if size < 2 or modes.shape[1] < 2 or not sums_over_data(chains):
        return modes
    scales = scouting.scales_of(chains)[:, None]
    summits, doubts = _summits(chains, modes)
    places = chains.settings["centre"][:, None] + scales * summits[size : 2 * size]
    widths, heights = scales * scouting.step_lengths(chains, modes), summits[2 * size + 1]
    start = freed(sampler.layout, model.starts[:, :1], model.buffers)
    order = np.argsort(np.square(places - start).sum(axis=0))
    kept: list[int] = []
    exchanged = np.zeros((size, size), bool)
    for mode in order[heights[order] > heights.max() - _LIGHT].tolist():
        # One that lags on a ridge may belong to any labelling.
        is_new = doubts[mode] < _SAME_HEIGHT or heights[mode] + doubts[mode] > heights.max() - _SAME_HEIGHT
        for other in kept:
            if abs(heights[other] - heights[mode]) < _SAME_HEIGHT + doubts[other] + doubts[mode]:
                own = _exchanges(places[:, other], places[:, mode], widths[:, other])
                exchanged, is_new = exchanged | own, is_new and not own.any()
        if is_new and (not kept or scouting.are_parted(chains, summits[:, kept], summits[:, [mode]]).all()):
            kept.append(mode)
    gaps = abs(places[:, None, kept] - places[:, kept])[exchanged]
    # Beside a mode that is its own relabelling, the others would be left with too little weight.
    if not gaps.size or (gaps < _MISS * gaps.max(axis=1, keepdims=True)).all(axis=0).any():
        return modes
    return modes[:, sorted(kept)]


def are_relabelled(first: Chains, second: Chains) -> bool:
    """Whether warm NUTS chains cover copies of one mode, as far as their heights and centres show."""
    from scipy import optimize  # Slow to import.

    levels = np.array([scouting.levels(each, each.state) for each in (first, second)])
    noise = (first.sampler.size / first.count) ** 0.5
    if not sums_over_data(first) or np.ptp(levels.mean(axis=1)) > 4 * noise:
        return False
    widths = np.maximum(scouting.scales_of(first), scouting.scales_of(second))
    moved = abs(first.settings["centre"] - second.settings["centre"]) > 2 * widths
    old, new, widths = first.settings["centre"][moved], second.settings["centre"][moved], widths[moved]
    if (abs(old + new) < widths).all():  # A change of sign.
        return False
    misses = abs(new[:, None] - old) > widths / 2
    kept = np.count_nonzero(~misses[optimize.linear_sum_assignment(misses)])
    return bool(kept >= max(2, _TRADED_SHARE * len(old) - 2))


def sums_over_data(chains: Chains) -> bool:
    assert isinstance(chains.sampler, Whitened)
    tier, cost = chains.model.effort([chains.sampler.density.value])
    return tier != "lanes" or cost >= _COST_OF_A_LIKELIHOOD + _COST_OF_AN_ENTRY * chains.sampler.size


def _summits(chains: Chains, modes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The state at the top of each mode, and how much higher it might yet climb."""
    size, climbers = chains.sampler.size, replace(chains, state=modes.copy())
    for _ in range(_MOST_ROUNDS):
        before = climbers.state[2 * size + 1].copy()
        climbers.advance(1, _SWEEPS * size, warming=True, single=1, rate=0.7, strict=0, beta=_COLD)
        if (gains := abs(climbers.state[2 * size + 1] - before)).max() < _SAME_HEIGHT / 10:
            break
    return climbers.state, np.minimum(10 * gains, 1.0)


def _exchanges(first: np.ndarray, second: np.ndarray, widths: np.ndarray) -> np.ndarray:
    """Which entries take which one's place, in closed cycles. Others may follow in any way, as weights do."""
    moves = abs(second - first)[:, None]
    takes = (abs(second[:, None] - first) < _MISS * moves) & (moves > widths[:, None])
    return takes & np.linalg.matrix_power(takes | np.eye(len(takes), dtype=bool), len(takes)).T
