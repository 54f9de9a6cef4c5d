"""The times at which a model changes abruptly, and how fast it changes between them."""

import functools

import numpy as np

from ergode.engine import graph
from ergode.formulas import timing
from ergode.laws.model import Model, Move


class Timeline:
    """`breaks` and `resolving_step` are remembered, since each finer grid asks again."""

    def __init__(self, model: Model) -> None:
        self._model, self._system = model, model.system
        for name in ("breaks", "resolving_step"):
            setattr(self, name, functools.lru_cache(getattr(self, name)))

    @property
    def last_change(self) -> float:
        """The time of the last event, or infinity if anything else depends on time."""
        is_timed = "t" in graph.symbols_in(*self._model.formulas, *self._model.cues)
        return np.inf if is_timed else float(np.concatenate([[0.0], *self._system.event_times]).max())

    def breaks(self, start: float, end: float) -> np.ndarray:
        """The times in [start, end] at which an event may fire or a formula switches."""
        if self._model.is_stepwise:
            self._system.parameters.knots(start, end)  # Refuses a table that is too short.
        if self._model.is_stepwise or self._model.is_autonomous:
            return np.empty(0)
        return timing.break_times(self._system, start, end, self._model.formulas)

    def resolving_step(self, start: float, end: float) -> float:
        """One that misses no feature in time, also of a jump's size or a threshold."""
        model = self._model
        if model.is_steady or model.is_stepwise:
            return np.inf
        also = [*(term.expression for _, term in model.equations.updates), *model.given_exits]
        return timing.resolving_step(self._system, self.breaks(start, end), end, also, start)

    def due(self, time: float) -> list[Move]:
        """The events that fire at a break, in order."""
        timed, triggered = [], []
        for number, move in self._model.events.items():
            event, times = self._model.equations.events[number], self._system.event_times[number]
            if event.condition is None:
                timed += [move] * bool((times == time).any())
                continue
            values = self._system.values(np.array([max(np.nextafter(time, -1), 0.0), time]))
            holds = np.broadcast_to(graph.evaluate([event.condition.value], values)[0], 2)
            triggered += [move] * bool(holds[1] and (event.at_start if time == 0 else not holds[0]))
        return timed + triggered


def timeline_of(model: Model) -> Timeline:
    return model.derived(Timeline)
