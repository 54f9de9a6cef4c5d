"""All the rates among a space's states and into its sinks, at any time."""

from collections.abc import Sequence

import numpy as np
from scipy import sparse

from ergode.engine import graph
from ergode.errors import SimulationError
from ergode.laws.flow import Flow
from ergode.laws.model import Move
from ergode.laws.operator import Operator
from ergode.laws.outcomes import draws_in
from ergode.laws.sites import Sites
from ergode.laws.space import Landings, Links, Scheme, Space


class Generator:
    """Serves the stretch between two breaks in which the `times` lie.

    `rim` holds the sites that are one jump beyond the space. Each is a sink, after those of the model.
    """

    def __init__(self, space: Space, scheme: Scheme, times: Sequence[float]) -> None:
        self.space, self._scheme, self._flow = space, scheme, Flow(space, scheme.signed)
        model = space.model
        landed = {}
        beyond = [np.empty((len(model.counted), 0))]
        for jump in model.jumps:
            shifting = model.varies(*jump.results.values(), *model.exits)
            for time in times if shifting else times[:1]:
                landings = self._landings(jump, time)
                counts = space.sites_of(landings)
                beyond.append(counts[:, (landings.sinks < 0) & (space.sites.find(counts) < 0)])
            if not shifting:
                landed[jump] = landings
        self.rim = Sites.among(*beyond)
        self.sinks = model.sinks + len(self.rim)
        self._kernels = {jump: self._kernel(jump, landings) for jump, landings in landed.items()}
        self._time, self._operator = times[0], self._assemble(times[0])

    def _landings(self, jump: Move, time: float) -> Landings:
        space = self.space
        sources = np.arange(space.size)
        if "t" not in graph.symbols_in(jump.rate):
            sources = sources[space.flat(space.evaluate([jump.rate], time)[0] > 0)]
        return space.landings(jump, sources, time, self._scheme.resolution)

    def _kernel(self, jump: Move, landings: Landings) -> Links:
        space = self.space
        sources, targets, weights = space.place(jump, landings, self._scheme.signed, self.rim, space)
        if not (space.axes and draws_in([*jump.results.values()])):
            return sources, targets, weights
        merged = sparse.csr_array(
            (weights, (sources, targets)), (space.size, space.size + self.sinks)
        ).tocoo()
        return merged.row, merged.col, merged.data

    def at(self, time: float) -> Operator:
        if time != self._time and not self.space.model.is_steady:
            self._time, self._operator = time, self._assemble(time)
        return self._operator

    def _assemble(self, time: float) -> Operator:
        space, model = self.space, self.space.model
        fates = space.flat(space.exit_at(space.coordinates, time) if model.exits else -1)
        parts = [(np.empty(0, int), np.empty(0, int), np.empty(0))]
        if model.is_flowing:
            links, broken = self._flow.links(time, (fates >= 0).reshape(space.shape) if model.exits else None)
            fates[broken & (fates < 0)] = model.faults.start
            parts.append(links)
        rates = space.evaluate([jump.rate for jump in model.jumps], time) if model.jumps else []
        for number, (jump, rate) in enumerate(zip(model.jumps, map(space.flat, rates), strict=True)):
            fates[~((rate >= 0) & (rate < np.inf)) & (fates < 0)] = model.faults.start + 1 + number
            sources, targets, weights = self._kernels.get(jump) or self._kernel(
                jump, self._landings(jump, time)
            )
            with np.errstate(invalid="ignore"):
                parts.append((sources, targets, weights * rate[sources]))
        sources, targets, weights = map(np.concatenate, zip(*parts, strict=True))
        kept = (weights != 0) & (sources != targets)
        ended = np.flatnonzero(fates >= 0)
        if not len(ended):
            return Operator(space.size, self.sinks, (sources[kept], targets[kept], weights[kept]), fates)
        kept &= fates[sources] < 0
        leads_to = np.arange(space.size + self.sinks)
        leads_to[ended] = space.size + fates[ended]
        # Probability is in such a state only if a moving exit overtook it. It then leaves as fast as any.
        haste = np.full(len(ended), np.abs(weights[kept]).max(initial=0.0) or 1.0)
        links = (
            np.append(sources[kept], ended),
            leads_to[np.append(targets[kept], ended)],
            np.append(weights[kept], haste),
        )
        return Operator(space.size, self.sinks, links, fates)

    def fault(self, sunk: np.ndarray, law: np.ndarray, time: float) -> SimulationError:
        """The error for the fault whose sink holds most, at the faulty state nearest to the law."""
        space, model, operator = self.space, self.space.model, self._operator
        number = int(np.argmax(sunk[model.faults]))
        sink = model.faults.start + number
        states = np.flatnonzero(operator.fates == sink)
        if not len(states):
            states = operator.sources[operator.targets == space.size + sink]
        places, peak = np.unravel_index(states, space.shape), np.unravel_index(law.argmax(), space.shape)
        nearest = states[np.argmin(sum(np.abs(place - top) for place, top in zip(places, peak, strict=True)))]
        return model.fault(model.moves[number - 1] if number else None, space.points(nearest), time)
