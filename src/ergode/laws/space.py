"""The states, cells by sites, and where moves land among them."""

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ergode.engine import graph
from ergode.engine.expression import Expression
from ergode.engine.functions import any_of
from ergode.laws.axes import Axis
from ergode.laws.landing import outcomes_of
from ergode.laws.model import Model, Move
from ergode.laws.sites import Sites

# Sources, targets and weights. A target past the last state is a sink.
Links = tuple[np.ndarray, np.ndarray, np.ndarray]


@dataclass(frozen=True)
class Scheme:
    """A `signed` scheme is more accurate, but has negative rates. `resolution` is that of random changes.

    Given a `period`, the rates are fitted to the mean drift over it.
    """

    signed: bool
    resolution: float = 1.0
    period: float | None = None


@dataclass(frozen=True)
class Landings:
    """With chance `weights[k]`, `sources[k]` goes to the k-th of `values`, or to `sinks[k]` if not -1."""

    sources: np.ndarray
    weights: np.ndarray
    values: Mapping[str, np.ndarray]
    sinks: np.ndarray


class Space:
    """States are numbered as an array of the shape (*cells, sites)."""

    def __init__(self, model: Model, axes: Sequence[Axis], sites: Sites) -> None:
        self.model, self.axes, self.sites = model, axes, sites
        self.shape = (*map(len, axes), len(sites))
        self.size = math.prod(self.shape)
        # By axis, the distances to neighbours or to fixed exits, which the flow of any scheme may reuse.
        self.gaps: dict[int, dict[int, np.ndarray]] = {}

    def along(self, values: np.ndarray, axis: int) -> np.ndarray:
        return values.reshape(-1, *[1] * (len(self.axes) - axis))

    @functools.cached_property
    def coordinates(self) -> dict[str, np.ndarray]:
        """Each variable's values, shaped to broadcast over the states."""
        nodes = (self.along(axis.places, number) for number, axis in enumerate(self.axes))
        return dict(
            zip([*self.model.spatial, *self.model.counted], [*nodes, *self.sites.values], strict=True)
        )

    def points(self, states: Any) -> dict[str, np.ndarray]:
        *cells, sites = np.unravel_index(states, self.shape)
        nodes = (axis.places[cell] for axis, cell in zip(self.axes, cells, strict=True))
        return dict(zip(self.coordinates, [*nodes, *self.sites.values[:, sites]], strict=True))

    def evaluate(self, expressions: Sequence[Expression], time: Any) -> list[Any]:
        return graph.evaluate(expressions, {**self.model.system.values(time), **self.coordinates})

    def flat(self, values: Any) -> np.ndarray:
        result = np.empty(self.shape, np.asarray(values).dtype)
        result[...] = values
        return result.ravel()

    def exit_at(self, points: Mapping[str, np.ndarray], time: float) -> np.ndarray:
        """The sink of the first exit that holds at each point, or -1."""
        model = self.model
        sinks = np.full(np.broadcast_shapes(*(each.shape for each in points.values())), -1)
        holding = graph.evaluate(model.exits, {**model.system.values(time), **points}) if model.exits else []
        for number, holds in reversed(list(enumerate(holding))):
            sinks = np.where(holds, model.faults.stop + number, sinks)
        return sinks

    def fates(self, time: float) -> np.ndarray:
        return self.flat(self.exit_at(self.coordinates, time) if self.model.exits else -1)

    def ends_flow(self, points: Mapping[str, np.ndarray], time: float) -> np.ndarray:
        """Whether an exit holds at each point, or an event is due."""
        (ends,) = graph.evaluate(
            [any_of([*self.model.exits, self.model.crossing])], {**self.model.system.values(time), **points}
        )
        return ends | np.zeros(np.broadcast_shapes(*(each.shape for each in points.values())), bool)

    def landings(self, move: Move, sources: np.ndarray, time: float, resolution: float) -> Landings:
        model, points = self.model, self.points(sources)
        found = outcomes_of(model, move, time, points, resolution, self.axes)
        values = {name: each[found.origins] for name, each in points.items() if name not in move.results}
        values |= dict(zip(move.results, found.values, strict=True))
        sinks = self.exit_at(values, time)
        fault = model.faults.start + (model.moves.index(move) + 1 if move in model.moves else 0)
        for each in found.values:
            sinks[~np.isfinite(each)] = fault
        return Landings(sources[found.origins], found.weights, values, sinks)

    def sites_of(self, landings: Landings) -> np.ndarray:
        rows = [landings.values[name] for name in self.model.counted]
        return np.array(rows).reshape(len(rows), len(landings.sources))

    def place(self, move: Move, landings: Landings, signed: bool, rim: Sites, origin: "Space") -> Links:
        """Share landings from states of `origin` among these. Each site of the `rim` is one further sink."""
        model, sinks = self.model, landings.sinks.copy()
        counts = self.sites_of(landings)
        *cells, sites = np.unravel_index(landings.sources, origin.shape)
        if origin is not self or move.results.keys() & {*model.counted}:
            sites = self.sites.find(counts)
            outside = np.flatnonzero((sites < 0) & (sinks < 0))
            beyond = rim.find(counts[:, outside])
            sinks[outside] = np.where(beyond < 0, model.stray, model.sinks + beyond)
        targets, weights = sites[None], landings.weights[None]
        for number, (name, axis) in enumerate(zip(model.spatial, self.axes, strict=True)):
            stride = math.prod(self.shape[number + 1 :])
            if name not in move.results:
                targets = targets + stride * cells[number]
                continue
            values = np.nan_to_num(landings.values[name])
            sinks[(values < axis.edges[0]) & (sinks < 0)] = 2 * number
            sinks[(values > axis.edges[-1]) & (sinks < 0)] = 2 * number + 1
            reached, shares = axis.shares(values, signed)
            targets = (targets[:, None] + stride * reached).reshape(len(targets) * len(reached), -1)
            weights = (weights[:, None] * shares).reshape(targets.shape)
        targets = np.where(sinks < 0, targets, self.size + sinks)
        return np.tile(landings.sources, len(targets)), targets.ravel(), weights.ravel()
