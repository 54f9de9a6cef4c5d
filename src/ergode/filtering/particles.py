"""Set a particle filter up, run it, and say what went wrong if it stops."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from ergode.engine.from_numba import Call, Calls, Moving, take_own_core, yield_address
from ergode.engine.kernel import INTERPRETED_LANES, Fault
from ergode.engine.runner import Runner, cancel_flag, require_memory
from ergode.errors import SimulationError
from ergode.filtering import loop
from ergode.filtering.loop import COUNT, FIRST, LINE, PLACE, ROW, SEGMENT, SLOTS, STOPS, STREAM, WORKER
from ergode.filtering.observations import RESAMPLE, Observations, Rows, all_keys
from ergode.filtering.resampling import SCHEMES
from ergode.filtering.stages import Guide, Stages, summing
from ergode.formulas.parameters import Parameters
from ergode.formulas.scope import tier_of
from ergode.formulas.system import System
from ergode.paths import planning
from ergode.paths.faults import explain
from ergode.paths.kernels import cached
from ergode.paths.methods import METHODS

# A block's arrays stay in the first-level cache. Paths are dearer, so smaller blocks are worth sharing.
_BLOCK, _SMALLEST_BLOCK_OF_PATHS = 1024, 128
_VALUES_A_BATCH = 2**22
_STEPS_WORTH_A_THREAD = 2**20


@dataclass(frozen=True)
class Hidden:
    """A process and how it is seen. `parameters` has those of both."""

    system: System
    observations: Observations
    parameters: Parameters
    reset: Sequence[str]


@dataclass(frozen=True)
class Jitter:
    """The parameters that particles carry, each with its ends and scale, and their steps by row."""

    ranges: Mapping[str, tuple[float, float, float]] = field(default_factory=dict)
    spreads: np.ndarray = field(default_factory=lambda: np.empty(0))


@dataclass(frozen=True)
class Settings:
    """Particles are resampled when their effective size is under the share `threshold` of their number."""

    particles: int
    seed: int
    runner: Runner
    resampling: str = "systematic"
    threshold: float = 0.5
    dt: float | None = None
    scheme: str | None = None
    guide: Guide = field(default_factory=lambda: ({}, {}))
    jitter: Jitter = field(default_factory=Jitter)


def _aligned(*shape: int) -> np.ndarray:
    memory = np.zeros(int(np.prod(shape)) + LINE)
    return memory[-memory.ctypes.data % 64 // 8 :][: len(memory) - LINE].reshape(shape)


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
        proposals = [(part, name, term.expression) for part in (0, 1) for name, term in guide[part].items()]
        self.stages = stages = cached(
            hidden.observations.cache,
            (system.discrete, moving, *((part, name, id(formula)) for part, name, formula in proposals)),
            lambda: Stages(system, hidden.observations, hidden.parameters, moving, guide),
        )
        tiers = system.equations.tier, hidden.observations.tier, tier_of(each for *_, each in proposals)
        self._interpreted, self.plan = "interpreter" in tiers, self._plan()
        self._allocate()
        for name, value in {**system.start, **(given or {})}.items():
            self.swarm.values[0, stages.quantities.index(name), : settings.particles] = value
        self.swarm.log_weights[:] = log_weights
        self._calls = Calls(self._describe_calls(), loop.ENTRIES, len(self._room.failures))
        self._room = self._room._replace(frames=self._calls.frames)

    def _plan(self) -> planning.Plan | None:
        settings, rows = self.settings, self.rows
        self.hidden.parameters.knots(rows.origin, float(rows.times[-1]))
        if self.stages.is_discrete:
            if settings.dt is not None or settings.scheme is not None:
                raise ValueError("A process in discrete time is simulated exactly. Leave dt and scheme out.")
            return None
        times = rows.edges if rows.earlier else rows.times
        request = self.stages.own_form, [self.hidden.system], times, settings.particles, settings.dt
        plan = planning.plan(*request, settings.scheme, settings.runner)
        if self.stages.moving and METHODS[plan.method].obstacle(self.stages.form):
            return planning.plan(*request, "euler", settings.runner)
        return plan

    def _allocate(self) -> None:
        count, rows, stages = self.settings.particles, len(self.rows), self.stages
        quantities, cells = len(stages.quantities), stages.form.cells
        require_memory(8.0 * count * (2 * quantities + 4), "Use fewer particles.")
        block = (
            _BLOCK if stages.is_discrete else min(max(count // 256 * 32, _SMALLEST_BLOCK_OF_PATHS), _BLOCK)
        )
        block = INTERPRETED_LANES if self._interpreted else block
        blocks = -(-count // block)
        workers = 1 if self._interpreted else min(self.settings.runner.workers, blocks)
        self._reset = np.array([name in self.hidden.reset for name in cells])
        padded = -(-count // SLOTS) * SLOTS
        log_weights = _aligned(padded)
        log_weights[count:] = -np.inf
        self.swarm = loop.Swarm(
            _aligned(2, quantities, padded),
            log_weights[:count],
            _aligned(padded)[:count],
            np.empty(count, np.int32),
            np.array([np.log(count)]),
            len(cells),
            self._reset,
            block,
        )
        self.terms, self.ess = np.full(rows, np.nan), np.full(rows, np.nan)
        self.moments = np.full((2, quantities, rows), np.nan)
        self._room = loop.Room(
            np.zeros(3 * LINE, np.int64),
            np.zeros(LINE * blocks, np.int64),
            np.full(workers, -1),
            np.zeros((workers, 2 * LINE), np.int64),
            np.empty((0, 0), np.int64),
            _aligned(workers, 3 + 2 * quantities, SLOTS),
            np.empty((blocks, 3 + 2 * quantities)),
            np.empty(blocks),
            np.zeros(blocks + 1),
            np.empty(count),
        )
        self._room.control[loop.TASK] = loop.REVIEW if self.rows.earlier else loop.ADVANCE
        shape = workers, min(block, count) * (self.plan is not None)
        self._handover = loop.Handover(
            np.empty((*shape, len(cells))),
            np.empty((*shape, len(stages.form.counts)), np.int64),
            np.empty((*shape, len(stages.form.reals))),
            np.empty(0, np.int64),
        )

    def _describe_calls(self) -> list[Call | None]:
        stages, swarm, jitter = self.stages, self.swarm, self.settings.jitter
        lanes = min(swarm.block, self.settings.particles) if self._interpreted else SLOTS
        arguments = {
            **self.hidden.system.buffers,
            **self.hidden.parameters.buffers,
            **self.rows.buffers,
            "keys": all_keys(self.settings.seed),
            "values": Moving(swarm.values, PLACE),
            "log_weights": Moving(swarm.log_weights, FIRST),
            "weights": Moving(swarm.weights, FIRST),
            "parts": Moving(self._room.parts, WORKER, self._room.parts[0].size),
            "row": Moving(0, ROW),
            "first": Moving(0, FIRST),
            "count": Moving(0, COUNT),
            "stream": Moving(0, STREAM),
            "stride": swarm.values.shape[2],
            "quantities": len(stages.quantities),
            "slots": swarm.block if self._interpreted else SLOTS,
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
            Call(stages.weigh, arguments, lanes),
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

    def run(self, keep: bool = False, weighted: bool = True, count: int | None = None) -> loop.Record:
        """Filter the next `count` rows, or all. With `keep`, the record has their particles."""
        control, particles = self._room.control, self.settings.particles
        first = int(control[loop.NOW])
        last = min(first + (count or len(self.rows)), len(self.rows))
        kept, quantities = (last - first) * keep, len(self.stages.quantities)
        require_memory(
            kept * particles * (8.0 * quantities + 12 * weighted), "Use fewer particles, paths or rows."
        )
        record = loop.Record(
            self.terms,
            self.ess,
            self.moments,
            np.empty((kept, quantities, particles)),
            np.empty((kept * weighted, particles)),
            np.empty((kept * weighted, particles), np.int32),
        )
        if first == 0 and not self.rows.earlier and self._reset.any():
            self._advance(record, 0, 1, reset=False)
        if control[loop.NOW] < last and self.terms[control[loop.NOW]] != -np.inf:
            self._advance(record, first, last, reset=True)
        return record

    def batches(self) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
        """Filter all rows, yielding a few at a time: the first's number, their particles and log weights."""
        count = max(_VALUES_A_BATCH // (self.settings.particles * (len(self.stages.quantities) + 2)), 1)
        for first in range(0, len(self.rows), count):
            record = self.run(keep=True, count=count)
            done = int(self._room.control[loop.NOW]) - first
            yield first, record.values[:done], record.log_weights[:done]
            if done < len(record.values):
                return

    def _advance(self, record: loop.Record, kept_from: int, last: int, reset: bool) -> None:
        settings, room = self.settings, self._room
        key = all_keys(settings.seed).view(np.uint64)[4 * RESAMPLE :][:4]
        least = settings.threshold * settings.particles
        rule = loop.Rule(SCHEMES.index(settings.resampling), least, key, self.rows.earlier)
        room.claims[:] = 0
        room.control[[loop.PHASE, loop.UNTIL, loop.KEPT_FROM]] = 1, last, kept_from
        given = (
            self._calls.table,
            self.swarm._replace(reset=self._reset & reset),
            rule,
            record,
            self._handover,
            room,
        )

        def take_part(worker: int, _stop: int) -> None:
            take_own_core(worker, len(room.frames))
            loop.work(worker, *given, cancel_flag(), yield_address())

        steps = settings.particles * (self.rows.edges[last] - self.rows.edges[kept_from])
        if (
            self.plan is None
            and len(room.frames) == 1
            and steps < _STEPS_WORTH_A_THREAD
            and not self._interpreted
        ):
            take_part(0, 1)
        else:  # On other threads, so that this one can answer Ctrl-C.
            list(Runner(settings.runner.threads, progress=False).map(take_part, len(room.frames), 1))
        for worker in np.flatnonzero(room.failures >= 0).tolist():
            try:
                self._calls.raise_failure(room.failures[worker], worker)
            except Fault as fault:
                raise self._explain(fault, int(room.control[loop.NOW])) from None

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
