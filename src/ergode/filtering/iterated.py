"""Iterated filtering: particles carry the parameters, which jitter less with each pass over the data.

This is IF2 of Ionides, Nguyen, Atchade, Stoev and King (2015).
"""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from ergode.filtering.observations import RESAMPLE, Hidden, Rows, key_for
from ergode.filtering.particles import Jitter, ParticleFilter, Settings
from ergode.filtering.resampling import resample

# How far a parameter wanders in the first pass and in the last, on a logarithmic scale or one like it.
_FIRST_REACH, _LAST_REACH = 0.7, 0.05


def iterate(
    hidden: Hidden,
    rows: Rows,
    settings: Settings,
    ranges: Mapping[str, tuple[float, float, float]],
    passes: int,
) -> dict[str, float]:
    """The median of the last swarm. `ranges` has each free number's low end, high end and scale."""
    swarm = {name: np.full(settings.particles, hidden.parameters.numbers[name]) for name in ranges}
    shares = np.full(len(rows), len(rows) ** -0.5)
    shares[0] = 0.5  # The only jitter that a parameter of the start can profit from.
    for number, reach in enumerate(np.geomspace(_FIRST_REACH, _LAST_REACH, passes)):
        own = replace(
            settings, seed=settings.seed + number, moments=False, jitter=Jitter(ranges, reach * shares)
        )
        run = ParticleFilter(hidden, rows, own, swarm)
        run.run()
        if np.isfinite(run.terms[-1]):
            chosen = resample(run.weights, key_for(run.keys, RESAMPLE), -1)
            swarm = {name: run.particles[name][chosen] for name in ranges}
    return {name: float(np.median(values)) for name, values in swarm.items()}
