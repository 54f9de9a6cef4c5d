"""Set a particle filter up, run it, and say what went wrong if it stops."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from ergode.engine.from_numba import Call, Calls, Moving, take_own_core, yield_address
from ergode.engine.kernel import INTERPRETED_LANES, Fault
from ergode.engine.runner import Runner, cancel_flag, require_memory
from ergode.errors import SimulationError
from ergode.filtering import loop
from ergode.filtering.loop import COUNT, FIRST, PADDING, PLACE, ROW, SEGMENT, SLOTS, STOPS, STREAM, WORKER
from ergode.filtering.observations import RENEW, RESAMPLE, Hidden, Rows, all_keys, key_for
from ergode.filtering.plans import sharpened
from ergode.filtering.renewal import MOST_THINNING, Renewal, is_renewable
from ergode.filtering.resampling import SCHEMES
from ergode.filtering.stages import Guide, Stages, summing
from ergode.paths import planning
from ergode.paths.faults import PathError, explain
from ergode.paths.kernels import cached
from ergode.paths.methods import METHODS

# A block's arrays stay in the first-level cache. Paths are dearer, so smaller blocks are worth sharing.
_BLOCK, _SMALLEST_BLOCK_OF_PATHS = 1024, 128
_VALUES_A_BATCH = 2**19
_STEPS_WORTH_A_THREAD = 2**20
_MOST_REFINEMENTS = 4


@dataclass(frozen=True)
class Jitter:
    """The parameters that particles carry, each with its ends and scale, and their steps by row."""

    ranges: Mapping[str, tuple[float, float, float]] = field(default_factory=dict)
    spreads: np.ndarray = field(default_factory=lambda: np.empty(0))


@dataclass(frozen=True)
class Settings:
    """Particles are resampled when their effective size is under the share `threshold` of their number.

    The starts of the `known` variables are given, not drawn. Without `moments`, only the likelihood is found.
    The `plan` of a filter with similar parameters spares this one its pilot. If it `conditions`, the step's
    noises are drawn given the row's data.
    """

    particles: int
    seed: int
    runner: Runner
    resampling: str = "systematic"
    threshold: float = 0.5
    dt: float | None = None
    scheme: str | None = None
    guide: Guide = field(default_factory=lambda: ({}, {}))
    conditions: bool = False
    jitter: Jitter = field(default_factory=Jitter)
    known: tuple[str, ...] = ()
    moments: bool = True
    renews: bool = True
    plan: planning.Plan | None = None


class ParticleFilter:
    """`given` has values for some quantities, and after earlier rows for all that are carried."""

    _room: loop.Room

    def __init__(
        self,
        hidden: Hidden,
        rows: Rows,
        settings: Settings,
        given: Mapping[str, Any] | None = None,
        log_weights: Any = 0.0,
    ) -> None:
        self.hidden, self.rows, self.settings = hidden, rows, settings
        system, moving, guide = hidden.system, tuple(settings.jitter.ranges), settings.guide
        proposals = [(part, name, each) for part in (0, 1) for name, each in guide[part].items()]
        variant = moving, settings.known, settings.conditions
        self.stages = stages = cached(
            hidden.observations.cache,
            (system.discrete, *variant, *((*place, id(each)) for *place, each in proposals)),
            lambda: Stages(system, hidden.observations, hidden.parameters, *variant, guide),
        )
        self.plan, self.keys = self._plan(), all_keys(settings.seed)
        self.renewal = Renewal(hidden, stages.form.cells, key_for(self.keys, RENEW))
        self._allocate()
        for name, value in {**system.start, **(given or {})}.items():
            self.swarm.values[0, stages.quantities.index(name), : settings.particles] = value
        self.swarm.log_weights[:] = log_weights
        self._refinements = 0
        self._connect()

    def _connect(self) -> None:
        self._calls = Calls(self._describe_calls(), loop.ENTRIES, len(self._room.failures))
        self._room = self._room._replace(frames=self._calls.frames)

    def _plan(self) -> planning.Plan | None:
        settings, rows = self.settings, self.rows
        if self.stages.is_discrete:
            if settings.dt is not None or settings.scheme is not None:
                raise ValueError("A process in discrete time is simulated exactly. Leave dt and scheme out.")
            return None
        times = rows.edges if rows.earlier else rows.times

        def planned(dt: float | None, scheme: str | None) -> planning.Plan:
            request = self.stages.own_form, [self.hidden.system], times, settings.particles
            return planning.plan(*request, dt, scheme, settings.runner)

        if (like := settings.plan) is not None and like.automatic:
            run, other = planned(like.dt, like.method).runs[0], like.runs[0]
            if len(run.schedule.stops) == len(other.schedule.stops):
                return replace(like, runs=[replace(other, system=run.system, schedule=run.schedule)])
        plan = planned(settings.dt, settings.scheme)
        if self.stages.moving and METHODS[plan.method].obstacle(self.stages.form):
            plan = planned(settings.dt, "euler")
        return sharpened(plan, self.stages.own_form, self.hidden, rows, settings.runner)

    def _block(self) -> int:
        if self.stages.is_interpreted:
            return INTERPRETED_LANES
        even = self.settings.particles // (8 * PADDING) * PADDING
        return _BLOCK if self.stages.is_discrete else min(max(even, _SMALLEST_BLOCK_OF_PATHS), _BLOCK)

    def _allocate(self) -> None:
        count, rows, form, block = self.settings.particles, len(self.rows), self.stages.form, self._block()
        quantities, blocks = len(self.stages.quantities), -(-count // block)
        require_memory(8.0 * count * (2 * quantities + 4), "Use fewer particles.")
        workers = 1 if self.stages.is_interpreted else min(self.settings.runner.workers, blocks)
        self._reset = np.array([name in self.hidden.reset for name in form.cells])
        self.swarm = loop.new_swarm(count, quantities, self._reset, block)
        self._tilts_of_steps = np.zeros(count if form.steering else 1)
        self.terms, self.ess = np.full(rows, np.nan), np.full(rows, np.nan)
        self.moments = np.full((2, quantities * self.settings.moments, rows), np.nan)
        self._room = loop.new_room(count, blocks, self.moments.shape[1], workers)
        self._room.control[loop.TASK] = loop.REVIEW if self.rows.earlier else loop.ADVANCE
        shape = workers, min(block, count) * (self.plan is not None)
        self._handover = loop.Handover(
            np.empty((*shape, len(form.cells))),
            np.empty((*shape, len(form.counts)), np.int64),
            np.empty((*shape, len(form.reals))),
            np.empty(0, np.int64),
        )

    def _describe_calls(self) -> list[Call | None]:
        stages, swarm, jitter = self.stages, self.swarm, self.settings.jitter
        lanes = min(swarm.block, self.settings.particles) if stages.is_interpreted else SLOTS
        arguments = {
            **self.hidden.system.buffers,
            **self.hidden.parameters.buffers,
            **self.rows.buffers,
            "keys": self.keys,
            "values": Moving(swarm.values, PLACE),
            "log_weights": Moving(swarm.log_weights, FIRST),
            "weights": Moving(swarm.weights, FIRST),
            "tilts": Moving(self._tilts_of_steps, FIRST),
            "parts": Moving(self._room.parts, WORKER, self._room.parts[0].size),
            "row": Moving(0, ROW),
            "first": Moving(0, FIRST),
            "count": Moving(0, COUNT),
            "stream": Moving(0, STREAM),
            "stride": swarm.values.shape[2],
            "quantities": self.moments.shape[1],
            "level": swarm.level,
            "edges": self.rows.edges,
            "spreads": jitter.spreads,
            "ranges": np.array(list(jitter.ranges.values()), float),
        }
        move = (
            Call(stages.step, arguments, lanes)
            if self.plan is None
            else self._path_call(self.plan, arguments)
        )
        return [
            None if stages.jitter is None else Call(stages.jitter, arguments, SLOTS),
            None if self.rows.earlier or stages.start is None else Call(stages.start, arguments, lanes),
            move,
            Call(stages.weigh, arguments, lanes, stages.weigh_width),
            Call(summing(), arguments, SLOTS),
        ]

    def _path_call(self, plan: planning.Plan, shared: Mapping[str, Any]) -> Call:
        """Each row runs the stretch of the schedule that leads up to it, and records only the last stop."""
        run, handover, lanes = plan.runs[0], self._handover, self._handover.starts.shape[1]
        ends = np.searchsorted(run.schedule.stops, run.schedule.times) + 1
        self._handover = handover._replace(segments=ends if self.rows.earlier else np.append(0, ends))
        longest = int(np.diff(self._handover.segments).max())
        kernel, arguments, width = run.launch(self.stages.form, plan.method, lanes)
        arguments |= {**shared, **{name: Moving(each, SEGMENT) for name, each in run.by_segment.items()}}
        for name in ("starts", "counts", "reals"):
            arguments[name] = Moving(getattr(handover, name), WORKER, getattr(handover, name)[0].size)
        arguments |= {"stops": Moving(0, STOPS), "paths": Moving(0, COUNT), "first_path": Moving(0, STREAM)}
        arguments["recorded"] = Moving(np.arange(longest + 1) // longest, STOPS, -1, longest)
        return Call(kernel, arguments | {"columns": 1}, lanes, width)

    @property
    def particles(self) -> dict[str, np.ndarray]:
        """The carried quantities at the latest row."""
        values = self.swarm.values[self._room.control[loop.SIDE], :, : self.settings.particles]
        return dict(zip(self.stages.form.cells, values, strict=False))

    @property
    def weights(self) -> np.ndarray:
        """Those of `particles`, which add up to 1."""
        with np.errstate(invalid="ignore"):
            weights = np.exp(self.swarm.log_weights - self.swarm.log_weights.max())
        return weights / weights.sum()

    def run(self, keep: bool = False) -> loop.Record:
        """Filter all rows. With `keep`, the record has their particles."""
        record = self._record(len(self.rows) * keep)
        self._filter(record, 0, len(self.rows))
        return record

    def batches(self) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
        """Filter all rows, yielding a few at a time: the first's number, their particles and weights.

        Each batch overwrites the last, since fresh memory would cost more than the filter.
        """
        count = max(_VALUES_A_BATCH // (self.settings.particles * (len(self.stages.quantities) + 2)), 2)
        record = self._record(min(count, len(self.rows)))
        for first in range(0, len(self.rows), count):
            self._filter(record, first, min(first + count, len(self.rows)))
            done = int(self._room.control[loop.NOW]) - first
            yield first, record.values[:done], record.weights[:done]
            if done < count:
                return

    def _record(self, kept: int) -> loop.Record:
        particles, quantities = self.settings.particles, len(self.stages.quantities)
        require_memory(kept * particles * (8.0 * quantities + 20), "Use fewer particles or rows.")
        values, weights = np.empty((kept, quantities, particles)), np.empty((kept, particles))
        return loop.Record(
            self.terms, self.ess, self.moments, values, weights, np.empty(weights.shape, np.int32)
        )

    def _filter(self, record: loop.Record, first: int, last: int) -> None:
        control = self._room.control
        while (row := control[loop.NOW]) < last and self.terms[row] != -np.inf:
            if control[loop.RESAMPLED] == loop.CHOSEN and self.swarm.thinning[0] >= self._most_thinning:
                self._renew()
            starting = bool(row + self.rows.earlier == 0 and self._reset.any())
            self._advance(record, first, 1 if starting else last, reset=not starting)

    @property
    def is_renewed(self) -> bool:
        return self.settings.renews and is_renewable(self.hidden)

    @property
    def _most_thinning(self) -> float:
        return MOST_THINNING if self.is_renewed else np.inf

    def _renew(self) -> None:
        swarm, control = self.swarm, self._room.control
        own, parents = (
            swarm.values[side, : swarm.carried, : len(swarm.ancestors)]
            for side in (control[loop.SIDE], 1 - control[loop.SIDE])
        )
        own[:] = parents.take(swarm.ancestors, axis=1)
        self.renewal.renew(own, self.rows.earlier + control[loop.NOW])
        control[loop.RESAMPLED], swarm.thinning[0] = loop.INHERITED, 0.0

    def _advance(self, record: loop.Record, kept_from: int, last: int, reset: bool) -> None:
        settings, room = self.settings, self._room
        rule = loop.Rule(
            SCHEMES.index(settings.resampling),
            settings.threshold * settings.particles,
            key_for(self.keys, RESAMPLE),
            self.rows.earlier,
            self._most_thinning,
        )
        # The blocks that finished before one failed are not run again.
        room.claims[:] = (room.claims == room.claims.max()) & (room.control[loop.DONE] > 0)
        room.control[[loop.PHASE, loop.UNTIL, loop.KEPT_FROM]] = 1, last, kept_from
        swarm = self.swarm._replace(reset=self._reset & reset)
        given = swarm, rule, record, self._handover, room

        def take_part(worker: int, _stop: int) -> None:
            take_own_core(worker, len(room.frames))
            # The table has bare addresses, and after Ctrl-C only this thread may keep their owner alive.
            loop.work(worker, self._calls.table, *given, cancel_flag(), yield_address())

        steps = settings.particles * (self.rows.edges[last] - self.rows.edges[kept_from])
        is_brief = self.plan is None and steps < _STEPS_WORTH_A_THREAD and not self.stages.is_interpreted
        if is_brief and len(room.frames) == 1:
            take_part(0, 1)
        else:  # On other threads, so that this one can answer Ctrl-C.
            list(Runner(settings.runner.threads, progress=False).map(take_part, len(room.frames), 1))
        for worker in np.flatnonzero(room.failures >= 0).tolist():
            try:
                self._calls.raise_failure(room.failures[worker], worker)
            except Fault as fault:
                self._refine_or_raise(self._explain(fault, int(room.control[loop.NOW])))
                return

    def _refine_or_raise(self, error: SimulationError) -> None:
        """One particle in a million can reach where the pilot's step is unstable."""
        curable = isinstance(error, PathError) and (error.unstable or error.kind == "step")
        if not (curable and self.plan and self.plan.automatic) or self._refinements == _MOST_REFINEMENTS:
            raise error from None
        self.plan, self._refinements, self._room.failures[:] = self.plan.refined(), self._refinements + 1, -1
        self._connect()

    def _explain(self, fault: Fault, row: int) -> SimulationError:
        hidden, form = self.hidden, replace(self.stages.form, resumes=False)
        if fault.reason == "density":
            state = dict(zip(form.cells, fault.values, strict=True))
            return hidden.observations.error(hidden.parameters, self.rows, row, state)
        if fault.reason == "proposal":
            return SimulationError(
                f"In {self.rows.name(row)}, the proposal has no finite density. Check its formula."
            )
        error = explain(fault, form, hidden.system)
        error.args = (f"On the way to {self.rows.name(row)}. {error}",)
        return error
