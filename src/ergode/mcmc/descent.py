"""Take annealed chains to the bottom of their valleys, by quasi-Newton (BFGS) steps on differences.

Moves of one entry at a time stall in a narrow valley that runs across the axes, as in most least squares.
"""

from dataclasses import replace

import numpy as np

from ergode.mcmc import scouting
from ergode.mcmc.driver import Chains
from ergode.mcmc.target import MOST_CORRELATED
from ergode.mcmc.unknowns import wholeness

# All are tried at once, so that a direction's own length matters little.
_LENGTHS = np.concatenate([[1.0, 0.5, 2.0], 4.0 ** np.arange(1, 13), 0.25 ** np.arange(1, 9)])
_ROUNDING, _LEAST_GAIN, _STALLS = 1e-13, 1e-4, 2


def descended(chains: Chains, state: np.ndarray, temperature: float) -> np.ndarray:
    """The chains have been quenched to `temperature`, and the lengths of their steps suit the differences."""
    size = chains.sampler.size
    rows = np.flatnonzero(~wholeness(chains.sampler.layout))
    if not 0 < len(rows) <= MOST_CORRELATED:
        return state
    units = np.maximum(scouting.step_lengths(chains, chains.state), 1e-10 * abs(state[size : 2 * size]))[
        rows
    ].T
    state, active = state.copy(), np.arange(state.shape[1])
    inverses = np.tile(np.eye(len(rows)), (len(active), 1, 1))
    slopes, moves, stalls = np.zeros_like(units), np.zeros_like(units), np.zeros(len(active), int)
    for _ in range(100 + 20 * len(rows)):
        here, own = state[:, active], units[active]
        slopes[active], before = _slopes(chains, here, rows, own), slopes[active]
        inverses[active] = _updated(inverses[active], moves[active], slopes[active] - before)
        ways = -np.einsum("cij,cj->ci", inverses[active], slopes[active])
        ways /= np.where(moves[active].any(axis=1), 1.0, abs(ways).max(axis=1) + 1e-300)[:, None]
        tried, energies = _moved(chains, here, rows, _LENGTHS[:, None, None] * ways * own)
        best, each = energies.argmin(axis=0), np.arange(len(active))
        gains = -here[2 * size + 1] - energies[best, each]
        state[:, active[gains > 0]] = tried[:, best, each][:, gains > 0]
        moves[active] = (_LENGTHS[best] * (gains > 0))[:, None] * ways
        least = _ROUNDING * abs(here[2 * size + 1]) + _LEAST_GAIN * temperature
        stalls[active] = np.where(gains > least, 0, stalls[active] + 1)
        inverses[stalls > 0], moves[stalls > 0] = np.eye(len(rows)), 0.0
        if not len(active := active[stalls[active] < _STALLS]):
            break
    return state


def _moved(
    chains: Chains, state: np.ndarray, rows: np.ndarray, moves: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The states `(row, move, chain)` after moves `(move, chain, entry)`, and their energies."""
    size, tried = chains.sampler.size, state[:, None].repeat(len(moves), axis=1)
    tried[size + rows] += moves.transpose(2, 0, 1)
    probe = replace(chains, fewest_lanes=chains.count)
    tried = scouting.evaluated(probe, tried.reshape(len(state), -1)).reshape(tried.shape)
    return tried, -tried[2 * size + 1]


def _slopes(chains: Chains, state: np.ndarray, rows: np.ndarray, units: np.ndarray) -> np.ndarray:
    """The rise in energy over a unit of each entry, as `(chain, entry)`; 0 beside a wall."""
    moves = np.eye(len(rows))[:, None] * units
    above, below = np.split(_moved(chains, state, rows, np.concatenate([moves, -moves]))[1], 2)
    with np.errstate(all="ignore"):
        return np.nan_to_num((above - below).T / 2, posinf=0.0, neginf=0.0)


def _updated(inverses: np.ndarray, moves: np.ndarray, changes: np.ndarray) -> np.ndarray:
    """Each inverse Hessian, wherever its move met a curvature that is positive."""
    with np.errstate(all="ignore"):
        bends = (moves * changes).sum(axis=1)[:, None, None]
        # The first move gives the scale of all directions.
        is_first = (inverses == np.eye(moves.shape[1])).all(axis=(1, 2), keepdims=True)
        old = inverses * np.where(is_first, bends / (changes * changes).sum(axis=1)[:, None, None], 1.0)
        step, image = moves[..., None], old @ changes[..., None]
        half = (step * (1 + changes[:, None] @ image / bends) / 2 - image) @ moves[:, None] / bends
        new = old + half + half.swapaxes(1, 2)
    return np.where((bends > 0) & np.isfinite(new).all(axis=(1, 2), keepdims=True), new, inverses)
