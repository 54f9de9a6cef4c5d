"""When a threshold that moves with time passes the values of counts.

Between these times the exits stand still. At each of them, whatever they overtake leaves at once.
"""

import numpy as np

from ergode.engine import graph
from ergode.engine.calculus import derivatives
from ergode.engine.expression import Expression
from ergode.formulas import timing
from ergode.laws.axes import narrowed
from ergode.laws.generator import landings_of
from ergode.laws.model import Model
from ergode.laws.sites import Sites
from ergode.laws.space import Space
from ergode.laws.timeline import timeline_of

_FEW_PROBES, _PROBES_TO_STEP, _ENTRIES_AT_ONCE = 64, 16, 1_000_000
_ROUNDS_TO_ROUNDING = 12


def crossings(space: Space, now: float, end: float, resolution: float) -> np.ndarray:
    """In order, each first moment of a new exit, or of none, at a site or one jump beyond. At most `end`."""
    model, sites = space.model, _watched(space, now, resolution)
    step = timing.resolving_step(model.system, timeline_of(model).breaks(now, end), end, model.exits, now)
    times = np.linspace(now, end, _FEW_PROBES + int(_PROBES_TO_STEP * (end - now) / step))
    times = np.union1d(times, _turns(model, times))
    parts = np.array_split(sites, 1 + sites.shape[1] * len(times) // _ENTRIES_AT_ONCE, axis=1)
    return np.unique(np.concatenate([_changes(model, model.exits, part, times) for part in parts]))


def _watched(space: Space, time: float, resolution: float) -> np.ndarray:
    jumps = (each for each in space.model.jumps if each.results.keys() & {*space.model.counted})
    landed = (space.sites_of(each) for jump in jumps for each in landings_of(space, jump, time, resolution))
    return Sites.among(
        space.sites.values, *(each[:, np.isfinite(each).all(axis=0)] for each in landed)
    ).values


def _turns(model: Model, times: np.ndarray) -> np.ndarray:
    """Where a threshold turns back, and so may only touch a count, as `7 + 2*sin(t)` touches 5."""
    signals = timing.clock_only(model.exits, model.equations.variables)
    known = [each for each in signals if all(part.operation != "call" for part in graph.walk([each]))]
    rising = [rate > 0 for rate in derivatives(known, {"t": 1.0})]
    return _changes(model, rising, np.zeros((len(model.counted), 1)), times) if rising else np.empty(0)


def _changes(model: Model, conditions: list[Expression], sites: np.ndarray, times: np.ndarray) -> np.ndarray:
    """The first moment after each change in a condition at a site, between two of the times."""

    def holding(sites: np.ndarray, times: np.ndarray) -> np.ndarray:
        values = {**model.system.values(times), **dict(zip(model.counted, sites[..., None], strict=True))}
        shape = sites.shape[1], times.shape[-1]
        return np.array([np.broadcast_to(each, shape) for each in graph.evaluate(conditions, values)])

    table = holding(sites, times)
    site, probe = np.nonzero((table[..., 1:] != table[..., :-1]).any(axis=0))
    before = table[:, site, probe, None]

    def has_changed(moments: np.ndarray) -> np.ndarray:
        return (holding(sites[:, site], moments) != before).any(axis=0)

    return narrowed(has_changed, times[probe], times[probe + 1], _ROUNDS_TO_ROUNDING)[1]
