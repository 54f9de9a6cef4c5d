"""Carrying a law through time on fixed cells, past breaks and events, on a set of sites that follows it."""

import copy
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from ergode.errors import SimulationError
from ergode.laws.crossings import crossings
from ergode.laws.exploration import Explorer, Limits
from ergode.laws.exponential import Stretch, is_too_stiff, propagate
from ergode.laws.generator import Generator
from ergode.laws.outcomes import TooLargeError
from ergode.laws.sites import Sites
from ergode.laws.space import Scheme, Space
from ergode.laws.starts import Held, after_event, settled
from ergode.laws.stepping import step_through
from ergode.laws.timeline import timeline_of

_PROBES = (np.arange(8) + 0.5) / 8
_STEADY_PROBES = np.array([0.382])  # Halfway between two crossings, a wave may just touch the next count.
_FIRST_STATES = 40
_MANY_SITES, _MANY_STEPPED = 20_000, 200
_LONG_LINE, _LONGEST_WAY = 2000, 10_000_000
_EFFORT_OF_STEP, _EFFORT_OF_AXIS, _PRODUCTS_TO_STEP = 200, 200, 20
_RIPPLES = 0.05
_PESSIMISM = 8  # A Runge-Kutta step estimates the error of a method one order lower than its own.


@dataclass(frozen=True)
class Accuracy:
    """`step` bounds the error of one step in time, and `loss` what one set of sites may lose."""

    step: float
    loss: float


class March:
    """`held` is the law at `now`, after any event then. `error` adds up the tolerances of the steps.

    `crossed` are the times at which the exits have changed among the counts. `effort` grows with the work
    done, but alike on all grids.
    """

    def __init__(self, held: Held, now: float, scheme: Scheme, accuracy: Accuracy, limits: Limits) -> None:
        self.held, self.now, self.error, self.effort = held, now, 0.0, 0
        self._scheme, self._accuracy, self._limits, self._model = scheme, accuracy, limits, held.space.model
        self.crossed: tuple[float, ...] = ()
        self._latest: Generator | None = None
        self._began, self._longest, self._centre = False, np.inf, held.space.sites.centre

    def through(self, times: np.ndarray) -> Iterator[tuple[Generator, Stretch]]:
        """The laws at these times, none earlier than now, over the generator's states and then its sinks."""
        model = self._model
        breaks = timeline_of(model).breaks(self.now, times[-1])
        self._longest = timeline_of(model).resolving_step(self.now, times[-1])
        for end in sorted({self.now, *breaks[breaks > self.now], times[-1]}):
            is_break = end in breaks and (end > self.now or not self._began)
            if end > self.now:
                inside = times[(times > self.now) & ((times < end) if is_break else (times <= end))]
                yield from (self._cross if model.has_crossings else self._advance)(end, inside)
                if not is_break:
                    continue
            for event in timeline_of(model).due(end) if is_break else ():
                self.held = after_event(self.held, event, end, self._scheme)
            self._began = True
            if end in times:
                yield self._standing(end)

    @property
    def is_rippled(self) -> bool:
        """Whether signed rates fail, because noise has faded until the law is narrower than the cells."""
        masses, is_signed = self.held.masses, self._scheme.signed and all(self._model.noisy)
        return is_signed and masses[masses < 0].sum() < -_RIPPLES * abs(masses.sum()) - self._accuracy.step

    def unsigned(self) -> "March":
        changed = copy.copy(self)
        changed._scheme = replace(self._scheme, signed=False)
        return changed

    def _standing(self, time: float) -> tuple[Generator, Stretch]:
        generator = self._generator([time])
        return generator, Stretch.of(time, self._vector(generator, time))

    def _generator(self, times: list[float]) -> Generator:
        if not (self._latest and self._latest.space is self.held.space and self._model.is_autonomous):
            self._latest = Generator(self.held.space, self._scheme, times)
        return self._latest

    def _vector(self, generator: Generator, time: float) -> np.ndarray:
        before, self.held = self.held, settled(self.held, generator.at(time).fates)
        self._check(generator, before.masses)
        return np.concatenate([self.held.masses, self.held.sunk, np.zeros(len(generator.rim))])

    def _check(self, generator: Generator, masses: np.ndarray) -> None:
        if self.held.sunk[self._model.faults].max() > 20 * self._accuracy.loss:
            raise generator.fault(self.held.sunk, masses, self.now)

    def _cross(self, end: float, asked: np.ndarray) -> Iterator[tuple[Generator, Stretch]]:
        """Advance from one crossing to the next. New sites bring crossings of their own."""
        sites, ahead = None, np.empty(0)
        while self.now < end:
            if self.held.space.sites is not sites:
                sites = self.held.space.sites
                ahead = np.append(crossings(self.held.space, self.now, end, self._scheme.resolution), np.inf)
            crossing = ahead[ahead.searchsorted(self.now, "right")]
            stop = min(end, np.nextafter(crossing, 0))
            if self.now < stop:
                yield from self._advance(stop, asked[(asked > self.now) & (asked <= stop)])
            elif crossing <= end:
                self.now, self.crossed = crossing, (*self.crossed, crossing)
                self.held = settled(self.held, self.held.space.fates(crossing))
                if crossing in asked:
                    yield self._standing(crossing)

    def _advance(self, end: float, asked: np.ndarray) -> Iterator[tuple[Generator, Stretch]]:
        """If the model has crossings, this stops short of the end as soon as the sites change."""
        model, began, sites = self._model, self.now, self.held.space.sites
        probes = list(began + (end - began) * (_STEADY_PROBES if model.is_steady else _PROBES))
        explorer = Explorer(model, self.held.space.axes, probes, self._limits, is_thrifty=True)
        if model.counted and not self.held.space.axes and self.held.space.size < _FIRST_STATES:
            is_plain = len(model.counted) == 1 and not model.is_stepwise
            self._regrow(explorer.around(self.held.space.sites, _FIRST_STATES * (1 if is_plain else 3)))
        goals, listed = np.concatenate([asked[asked < end], [end]]), np.concatenate([asked, [np.inf]])
        while self.now < end and (self.held.space.sites is sites or not model.has_crossings):
            generator, since = self._generator(probes), self.now
            space, open_rim = generator.space, explorer.allows(generator.rim.values)
            for stretch in self._stretches(generator, probes[0], goals[goals > self.now]):
                self._spend(1 + stretch.products // _PRODUCTS_TO_STEP)
                rim = stretch.basis[:, space.size + model.sinks :] * open_rim
                spilling = np.abs(stretch.weights @ rim.sum(axis=1)) > self._accuracy.loss
                good = int(spilling.argmax()) if spilling.any() else len(spilling)
                if good:
                    vector = (
                        stretch.last if good == len(spilling) else stretch.weights[good - 1] @ stretch.basis
                    )
                    self._accept(generator, stretch.times[good - 1], vector)
                    times = stretch.times[:good]
                    if (is_asked := listed[asked.searchsorted(times)] == times).any():
                        yield (
                            generator,
                            Stretch(times[is_asked], stretch.weights[:good][is_asked], stretch.basis),
                        )
                if good < len(spilling):
                    failed = stretch.last
                    self._refuse_long_way(explorer, generator, failed, end)
                    self._widen(explorer, generator, failed, open_rim, prune=self.now > since)
                    break

    def _spend(self, steps: int) -> None:
        space = self.held.space
        self.effort += steps * (_EFFORT_OF_STEP + len(space.sites) * _EFFORT_OF_AXIS ** len(space.axes))

    def _stretches(self, generator: Generator, time: float, goals: np.ndarray) -> Iterator[Stretch]:
        if self._model.is_steady:
            vector, operator = self._vector(generator, time), generator.at(time)
            if self._scheme.signed and is_too_stiff(operator, goals[-1] - self.now, self._accuracy.step):
                positive = Generator(generator.space, replace(self._scheme, signed=False), [time]).at(time)
                operator = positive if positive.is_positive and all(self._model.noisy) else operator
            return propagate(operator, vector, self.now, goals, self._accuracy.step)
        vector = self._vector(generator, self.now)
        return step_through(generator, vector, self.now, goals, self._stepping_tolerance, self._longest)

    @property
    def _stepping_tolerance(self) -> float:
        return min(_PESSIMISM * self._accuracy.step * (1 if self._model.spatial else 100), 1e-3)

    def _accept(self, generator: Generator, time: float, vector: np.ndarray) -> None:
        space, model, before = generator.space, self._model, self.held.masses
        sunk = vector[space.size : space.size + model.sinks].copy()
        sunk[model.stray] += vector[space.size + model.sinks :].sum()
        self.held, self.now = Held(space, vector[: space.size], sunk), time
        self.error = self.error + self._accuracy.step if model.is_steady else self._stepping_tolerance / 2
        self._check(generator, before)

    def _widen(
        self, explorer: Explorer, generator: Generator, failed: np.ndarray, open_rim: np.ndarray, prune: bool
    ) -> None:
        """Add sites where a step spilt over the rim, and drop those that the law has left behind."""
        space, loss = generator.space, self._accuracy.loss
        spilt = np.abs(failed[space.size + self._model.sinks :]) * open_rim
        sites = space.sites
        if len(sites) > _MANY_SITES and not prune:
            self._refuse_explosion(explorer, generator.rim.values[:, spilt.argmax()])
        if len(sites) > _MANY_SITES and prune:
            weights = (
                (np.abs(self.held.masses) + np.abs(failed[: space.size])).reshape(-1, len(sites)).sum(axis=0)
            )
            order = np.argsort(weights)
            kept = np.sort(order[np.cumsum(weights[order]) > loss / 500])
            sites = Sites(sites.values[:, kept]) if len(kept) < 0.7 * len(sites) else sites
        seeds = generator.rim.values[:, spilt > 1e-2 * loss / len(spilt)]
        is_stepped = not (self._model.is_steady or space.axes) and explorer.is_line
        if len(sites) >= (_MANY_STEPPED if is_stepped else _MANY_SITES):
            wanted = len(sites) // 2
        else:  # Under changing rates, each site that is faster than needed shortens the steps.
            wanted = len(sites) * (3 if space.size < 2000 and not is_stepped else 1)
        self._regrow(explorer.grow(sites, seeds, wanted + 1))

    def _refuse_long_way(
        self, explorer: Explorer, generator: Generator, failed: np.ndarray, end: float
    ) -> None:
        """Along a line, the work grows with the distance that the law travels, which can be foreseen."""
        space, model = generator.space, self._model
        if len(space.sites) < _LONG_LINE or self._limits or model.exits or not model.is_steady:
            return
        edge = generator.rim.values[:, np.abs(failed[space.size + model.sinks :]).argmax()]
        masses = np.abs(self.held.masses).reshape(-1, len(space.sites)).sum(axis=0)
        reached = space.sites.values[:, masses >= min(self._accuracy.loss, masses.max())]
        front = reached[:, np.argmax((edge - self._centre) @ reached)]  # The sites may run far ahead of it.
        left = _LONGEST_WAY - np.linalg.norm(front - self._centre)
        if not explorer.is_line or left <= 0:
            return
        distances, outward = np.geomspace(1, left + 1, 400), (edge - front) / np.linalg.norm(edge - front)
        speeds = explorer.outlook(front - outward, front, distances) * distances
        if (speeds > 0).all() and np.diff(distances) @ (1 / speeds[1:]) < end - self.now:
            self._refuse_explosion(explorer, edge)
            raise TooLargeError(
                f"By t = {end:g} the law travels over more than {_LONGEST_WAY:,} states, which is too far to "
                "follow. Use simulate, ask for earlier times, or treat the count as a continuous variable."
            )

    def _refuse_explosion(self, explorer: Explorer, edge: np.ndarray) -> None:
        growth = explorer.outlook(self._centre, edge)
        if growth[0] > 0 and (growth[1:] > 2 * growth[:-1]).all():
            raise SimulationError(
                f"The process explodes: after t = {self.now:g}, probability reaches infinity, because "
                "its rates grow faster than its counts. Check the rates, or ask for earlier times."
            )

    def _regrow(self, sites: Sites) -> None:
        old, sunk = self.held.space, self.held.sunk.copy()
        if np.array_equal(sites.values, old.sites.values):
            return
        masses = old.sites.spread(self.held.masses.reshape(old.shape), sites).ravel()
        sunk[self._model.stray] += self.held.masses.sum() - masses.sum()
        self.held = Held(Space(self._model, old.axes, sites), masses, sunk)
