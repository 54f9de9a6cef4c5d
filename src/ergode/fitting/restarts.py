"""Look beyond the peak that is nearest to the start."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from ergode.fitting.free import Free
from ergode.fitting.likelihood import Function, Optimum, guarded, improve, maximize
from ergode.fitting.reversion import Reversion

# In logarithms or logits: the sd with which starts are scattered.
_SCATTER = 2.5
_MOST_STARTS = 8
# In units of log-likelihood: what another peak must gain. An alias of the first gains about nothing.
_MARGIN = 0.2


def best_climb(
    function: Function, free: Free, starts: Sequence[np.ndarray], margin: float, held: int | None = None
) -> np.ndarray:
    """Where the first start leads, unless another gains the `margin`. One axis may be `held` at first."""
    at, is_held = guarded(function), np.arange(len(free)) == held

    def climbed(start: np.ndarray) -> np.ndarray:
        if is_held.any():
            others = improve(lambda vector: function(np.where(is_held, start, vector)), free, start)
            start = np.where(is_held, start, others)
        return improve(function, free, start)

    with np.errstate(all="ignore"):
        own, *others = [climbed(each) for each in starts if each is starts[0] or at(each) > -np.inf]
        values = np.array([at(each) for each in others])
    if not others or values.max() < at(own) + margin:
        return own
    level = [each for each, value in zip(others, values, strict=True) if value > values.max() - _MARGIN]
    return min(level, key=lambda each: np.linalg.norm(free.unbounded(each) - free.unbounded(free.start)))


def _scattered(free: Free, count: int) -> np.ndarray:
    """Starts of other orders of magnitude, in opposite pairs. They are the same for every fit."""
    moves = _SCATTER * np.random.default_rng(0).standard_normal((count // 2, len(free)))
    moves = np.concatenate([moves, -moves])
    return np.where(
        free.bounded, free.natural(free.unbounded(free.start) + moves), free.start * np.exp(moves)
    )


def searched(
    function: Function, free: Free, reversion: Reversion, level: float, effort: float
) -> tuple[Optimum, pd.DataFrame]:
    """The maximum and its table. If the first peak is a poor one, up to `effort` other starts are tried."""
    optimum, seen = reversion.allowed_for(maximize(function, free), level), []

    def watched(vector: np.ndarray) -> float:
        if (value := function(vector)) > optimum.log_likelihood + _MARGIN:
            seen.append((value, vector))
        return value

    table = None if optimum.doubts else optimum.profiled_table(watched, level)
    # A short series leaves a mean open, and that is no sign of another peak.
    is_slow = np.any(optimum.allowances, axis=0)
    if table is not None and not seen and (np.isfinite(table.to_numpy()).all(axis=1) | is_slow).all():
        return optimum, table
    starts = [optimum.estimate, *_scattered(free, int(min(effort, _MOST_STARTS)))]
    starts += [max(seen, key=lambda each: each[0])[1]] if seen else []
    best = best_climb(function, free, starts, _MARGIN)
    if function(best) > optimum.log_likelihood + _MARGIN:
        optimum, table = reversion.allowed_for(maximize(function, free, best), level), None
    return optimum, optimum.profiled_table(function, level) if table is None else table
