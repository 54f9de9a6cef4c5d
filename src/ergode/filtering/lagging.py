"""Whether particles fell behind a state that the data drove far into the tail of its law, as a shift does.

Their weights need not show it, since all can be about equally wrong. But then the rows are surprising for a
while, and a smaller filter falls further behind.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from ergode.filtering.particles import ParticleFilter

# In units of log-likelihood: the shortfall that a row is allowed, and what a stretch must add up beyond it.
_SLACK, _SURPRISE = 1.0, 12.0
_FIRST_ROWS, _SMALLER = 10, 10
# How far the two filters may differ within a stretch, besides so many sds of the noise in their weights.
_MOST_GAP, _SDS = 1.5, 3.0
# Two filters can lag alike by luck, so others follow while the gap exceeds so many of those sds.
_TRIES, _CALM = 3, 2.0


def _surprising(terms: np.ndarray) -> Iterator[slice]:
    """Stretches in which the terms fall short of their usual size, by Page's cumulative sums."""
    if not len(seen := terms[terms != 0]):
        return
    usual = max(np.median(seen), np.median(seen[:_FIRST_ROWS]))
    sums = np.where(terms != 0, usual - _SLACK - terms, 0.0).cumsum()
    excess = sums - np.minimum.accumulate(np.minimum(sums, 0.0))
    if excess.max() > _SURPRISE:
        ends = np.flatnonzero(np.diff(excess > 0, prepend=False, append=False)).reshape(-1, 2)
        yield from (slice(*pair) for pair in ends if excess[slice(*pair)].max() > _SURPRISE)


def smaller(run: ParticleFilter, number: int = 1, moments: bool = False) -> ParticleFilter:
    """A finished filter of the same rows, with fewer particles and other draws."""
    count, seed = max(run.settings.particles // _SMALLER, 1), run.settings.seed + number
    settings = replace(run.settings, particles=count, seed=seed, moments=moments, plan=run.plan, known=())
    (other := ParticleFilter(run.hidden, run.rows, settings)).run()
    return other


def lag_of(run: ParticleFilter) -> str | None:
    """What the user must be told of a finished run. Unknown constants have a check of their own."""
    if run.settings.known or run.renewal.names or not np.isfinite(run.terms[-1]):
        return None
    stretches = list(_surprising(run.terms))
    for number in range(1, _TRIES + 1) if stretches else ():
        other = smaller(run, number)
        gaps = np.array(
            [np.ptp(np.append(0.0, (run.terms - other.terms)[each].cumsum())) for each in stretches]
        )
        sds = np.sqrt([(1 / other.ess[each]).sum() for each in stretches])
        if (is_apart := gaps > _MOST_GAP + _SDS * sds).any():
            return (
                f"From {run.rows.name(int(stretches[is_apart.argmax()].start))} on, the data move faster "
                f"than {run.settings.particles:,} particles can follow, so the result is unreliable. Let the "
                "state have more noise, or jumps, or use a proposal."
            )
        if not (gaps > _CALM * sds).any():
            break
    return None
