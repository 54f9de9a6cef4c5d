"""All the rates among a space's states and into its sinks, at any time."""

from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np
from scipy import sparse

from ergode.engine import graph
from ergode.errors import SimulationError
from ergode.laws.flow import Flow
from ergode.laws.model import Model, Move
from ergode.laws.operator import Operator
from ergode.laws.outcomes import require_room
from ergode.laws.refusals import fault_of
from ergode.laws.repeats import Repeat, RepeatingOperator, thinned
from ergode.laws.sites import Sites
from ergode.laws.space import Landings, Links, Scheme, Space

_HASTE, _GREAT_HASTE = 2.0, 100.0
_FINER, _SCANNED_TIMES = 4, 4096
_FIRST_SOURCES, _OUTCOMES_AT_ONCE = 200, 100_000
_NO_LINKS = (np.empty(0, int), np.empty(0, int), np.empty(0))


def joined(parts: Sequence[Links]) -> Links:
    if len(parts) < 2:
        return parts[0] if parts else _NO_LINKS
    sources, targets, weights = map(np.concatenate, zip(*parts, strict=True))
    return sources, targets, weights


def _merged(links: Links, columns: int) -> Links:
    """With one link for each pair of states."""
    sources, targets, weights = links
    low, rows = sources.min(), np.ptp(sources) + 1
    if rows * columns < 8 * len(sources):
        table = np.bincount((sources - low) * columns + targets, weights, rows * columns).reshape(rows, -1)
        sources, targets = np.nonzero(table)
        return sources + low, targets, table[sources, targets]
    merged = sparse.csr_array((weights, (sources - low, targets)), (rows, columns)).tocoo()
    return merged.row + low, merged.col, merged.data


def _with_instants(space: Space, rates: list[np.ndarray], flow: Links) -> list[np.ndarray]:
    """The rates of the jumps, where an instant move replaces the others and those of the flow.

    The wait that it leaves shrinks with the cells. With noise that is as fast as the flow's own error.
    Without, the move must be far quicker, which only the implicit steps of one variable can afford.
    """
    model, (sources, _, speeds) = space.model, flow
    is_due = np.any([rate for jump, rate in zip(model.jumps, rates, strict=True) if jump.is_instant], axis=0)
    speeds[is_due[sources]] = 0.0
    every = np.concatenate(
        [speeds, *(rate for jump, rate in zip(model.jumps, rates, strict=True) if not jump.is_instant)]
    )
    haste = np.max(every, where=np.isfinite(every), initial=0.0) * (
        _GREAT_HASTE if model.noisy == [False] else _HASTE
    )
    return [
        rate * haste if jump.is_instant else np.where(is_due, 0.0, rate)
        for jump, rate in zip(model.jumps, rates, strict=True)
    ]


def landings_of(space: Space, jump: Move, time: float, resolution: float) -> Iterator[Landings]:
    """For a few sources at a time if there are draws, whose outcomes could fill the memory."""
    sources = np.arange(space.size)
    if "t" not in graph.symbols_in(jump.rate):
        sources = sources[space.flat(space.evaluate([jump.rate], time)[0] > 0)]
    done, count = 0, _FIRST_SOURCES if jump.is_random else len(sources)
    while done < len(sources):
        landings = space.landings(jump, sources[done : done + count], time, resolution)
        yield landings
        done, count = done + count, max(_OUTCOMES_AT_ONCE * count // (len(landings.sources) + 1), 32)


def _is_fixed(model: Model, jump: Move, is_lasting: bool) -> bool:
    """Whether it lands alike at all the times served."""
    if is_lasting:
        return "t" not in graph.symbols_in(*jump.results.values(), *model.exits)
    return model.is_steady or not model.varies(*jump.results.values(), *model.sliding_exits)


class Generator:
    """Serves the stretch between two breaks in which the `times` lie, or all time if it `is_lasting`.

    `rim` holds the sites that are one jump beyond the space. Each is a sink, after those of the model.
    """

    def __init__(
        self, space: Space, scheme: Scheme, times: Sequence[float], is_lasting: bool = False
    ) -> None:
        self.space, self._scheme, self._flow = space, scheme, Flow(space, scheme.signed, scheme.period)
        model = space.model
        landed, beyond = {}, [np.empty((len(model.counted), 0))]
        fixed = [each for each in model.jumps if _is_fixed(model, each, is_lasting)]
        moves = model.moves if is_lasting else model.jumps
        for jump in (each for each in moves if each.results.keys() & {*model.counted}):
            for time in times[:1] if jump in fixed else times:
                landed[jump] = list(landings_of(space, jump, time, scheme.resolution))
                for landings in landed[jump]:
                    counts = space.sites_of(landings)
                    beyond.append(counts[:, (landings.sinks < 0) & (space.sites.find(counts) < 0)])
        self.rim = Sites.among(*beyond)
        self.sinks = model.sinks + len(self.rim)
        self._repeats = {
            jump: self._repeat(jump, thin, times[0]) for jump in fixed if (thin := thinned(space, jump))
        }
        self._kernels = {jump: each.links for jump, each in self._repeats.items()} | {
            jump: self._kernel(jump, times[0], landed.get(jump))
            for jump in fixed
            if jump not in self._repeats
        }
        self.keeps_its_exits = not model.varies(*model.sliding_exits, model.crossing)
        self.moving = [each for each in model.jumps if each not in fixed]
        self._time, self._operator = times[0], self.assembled(times[0])
        # From when and until when a quicker way to the operator holds, and that way.
        self.interpolated: tuple[float, float, Callable[[float], Operator]] | None = None

    def _kernel(self, jump: Move, time: float, landed: list[Landings] | None = None) -> Links:
        batches = landed or landings_of(self.space, jump, time, self._scheme.resolution)
        return self._placed(self.space, jump, batches)

    def _placed(self, space: Space, jump: Move, batches: Iterable[Landings]) -> Links:
        parts, count = [], 0
        for landings in batches:
            links = space.place(jump, landings, self._scheme.signed, self.rim, space)
            parts.append(_merged(links, space.size + self.sinks) if space.axes and jump.is_random else links)
            require_room(count := count + len(parts[-1][0]))
        return joined(parts)

    def _repeat(self, jump: Move, thin: Space, time: float) -> Repeat:
        resolution = _FINER * self._scheme.resolution  # The repeats do not fill each other's gaps.
        return Repeat(
            self.space, thin, self._placed(thin, jump, landings_of(thin, jump, time, resolution)), self.sinks
        )

    @property
    def links(self) -> int:
        return len(self._operator.rates)

    @property
    def operator(self) -> Operator:
        """At the first of the times, until another is asked for."""
        return self._operator

    def at(self, time: float) -> Operator:
        if self.interpolated and self.interpolated[0] <= time < self.interpolated[1]:
            return self.interpolated[2](time)
        if time != self._time and not self.space.model.is_steady:
            self._time, self._operator = time, self.assembled(time)
        return self._operator

    def assembled(self, time: float, keeps_zeros: bool = False) -> Operator:
        space, model = self.space, self.space.model
        fates, parts, repeats = space.fates(time), [], {}
        if model.is_flowing:
            links, broken = self._flow.links(time)
            fates[broken & (fates < 0)] = model.faults.start
            parts.append(links)
        rates = [
            *map(space.flat, space.evaluate([jump.rate for jump in model.jumps], time) if model.jumps else [])
        ]
        if any(jump.is_instant for jump in model.jumps):
            rates = _with_instants(space, rates, parts[0])
        for number, (jump, rate) in enumerate(zip(model.jumps, rates, strict=True)):
            fates[~((rate >= 0) & (rate < np.inf)) & (fates < 0)] = model.faults.start + 1 + number
            sources, targets, weights = self._kernels.get(jump) or self._kernel(jump, time)
            if jump in self._repeats and self._repeats[jump].is_small:
                repeats[len(parts)] = self._repeats[jump], rate
            with np.errstate(invalid="ignore"):
                parts.append((sources, targets, weights * rate[sources]))
        whole = self._with_fates(joined(parts), fates, keeps_zeros)
        if not repeats or not model.is_steady or (fates >= 0).any():
            return whole
        rest = joined([part for number, part in enumerate(parts) if number not in repeats])
        return RepeatingOperator(whole, self._with_fates(rest, fates, keeps_zeros), [*repeats.values()])

    def of_event(self, event: Move, time: float, rate: float) -> Operator:
        """Its links lead from the states before the event to those after it."""
        sources, targets, weights = self._kernel(event, time)
        return Operator(self.space.size, self.sinks, (sources, targets, rate * weights), self.space.flat(-1))

    def _with_fates(self, links: Links, fates: np.ndarray, keeps_zeros: bool) -> Operator:
        """Links into a state that belongs to a sink lead to that sink."""
        space, (sources, targets, weights) = self.space, links
        kept = (sources != targets) & (keeps_zeros or weights != 0)
        ended = (fates >= 0).nonzero()[0]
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
        sink, move = model.faults.start + number, model.moves[number - 1] if number else None
        if move and not model.is_steady:  # The rate may be sound again by now.
            times, likeliest = np.linspace(0, time, _SCANNED_TIMES), space.points(law.argmax())
            rates = graph.evaluate([move.rate], {**model.system.values(times), **likeliest})[0] + 0 * times
            if len(unsound := times[~(rates >= 0)]):
                return fault_of(model, move, likeliest, unsound[0])
        states = np.flatnonzero(operator.fates == sink)
        if not len(states):
            states = operator.sources[operator.targets == space.size + sink]
        states = states if len(states) else np.arange(space.size)
        places, peak = np.unravel_index(states, space.shape), np.unravel_index(law.argmax(), space.shape)
        nearest = states[np.argmin(sum(np.abs(place - top) for place, top in zip(places, peak, strict=True)))]
        return fault_of(model, move, space.points(nearest), time)
