"""A rival for chains that mix badly: steps of one entry at a time, with lengths of every order.

Where each entry has its own indicator, spike or tail, no joint step changes one without upsetting the rest.
"""

from dataclasses import replace

import numpy as np

from ergode.mcmc import convergence, scouting, stopping
from ergode.mcmc.driver import Chains
from ergode.mcmc.shaping import coordinates_of

# The standard deviation of the logarithm of a step's length.
_SPREAD = 2.5
_TUNING_SWEEPS, _DRAWS, _SWEEPS_A_DRAW = 200, 200, (2, 8, 32, 128, 512)
# A race ends once each chain of one side is worth so many draws. The rival must lead by this factor.
_WORTH, _LEAD = 15, 1.5


def winner_over(warm: Chains, scaled: Chains) -> tuple[Chains, int] | None:
    """Entrywise chains and the steps that their draws need, if they mix clearly faster than `warm`.

    `scaled` are the Metropolis chains that those began as, which know their scales and no correlations.
    """
    rival, size = _started(warm, scaled), scaled.sampler.size
    holder = replace(warm, state=warm.state.copy())
    for thin in (size * sweeps for sweeps in _SWEEPS_A_DRAW):
        if _DRAWS * thin > stopping.budget(scaled) / 8:
            break
        theirs, own = _worth(holder, max(round(thin * rival.cost / holder.cost), 1)), _worth(rival, thin)
        if max(theirs, own) > _WORTH:
            rival.state = rival.state[:, : warm.count]
            return (rival, max(round(thin * _DRAWS / own / 4), size)) if own > _LEAD * theirs else None
    return None


def _started(warm: Chains, scaled: Chains) -> Chains:
    """Where the warm chains are, and in each of their frames, so that a mode that traps them will show."""
    size = scaled.sampler.size
    frames = warm.settings.get("means", np.empty(0)).reshape(-1, size).T
    state = scaled.state[:, np.zeros(warm.count + frames.shape[1], int)]
    state[size : 2 * size] = np.hstack([coordinates_of(scaled, warm.state[:size]), frames])
    settings = scaled.settings | {"single": 1, "spread": _SPREAD}
    rival = replace(scaled, state=scouting.evaluated(scaled, state), settings=settings, drawn=warm.drawn)
    rival.advance(1, _TUNING_SWEEPS * size, warming=True, rate=0.3, strict=0)
    lengths = scouting.step_lengths(rival, rival.state)
    lengths[:] = np.exp(np.log(lengths).mean(axis=1, keepdims=True))
    return rival


def _worth(chains: Chains, thin: int) -> float:
    """The effective size of a chain, for the worst entry that moves at all."""
    draws = chains.advance(_DRAWS, thin, strict=0)[:, : chains.sampler.size].transpose(1, 2, 0)
    found = convergence.diagnose(draws)
    moves = ~np.isnan(found.r_hat)
    return float(found.least[moves].min()) / chains.count if moves.any() else 0.0
