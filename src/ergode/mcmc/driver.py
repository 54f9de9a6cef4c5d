"""Run any sampler's steps: chains on lanes and threads, with their streams, storage and faults."""

import abc
import functools
import math
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple

import numpy as np

from ergode.engine.expression import INT, Expression
from ergode.engine.kernel import Fault, Kernel
from ergode.engine.lanes import Buffer, Scratch, across, argument, span, when
from ergode.engine.runner import Runner, require_memory
from ergode.engine.streams import Stream, keys
from ergode.engine.sums import Captured
from ergode.errors import SimulationError, capitalised
from ergode.mcmc.frame import Entries, Frame, Rows, each, flag
from ergode.mcmc.model import Model
from ergode.mcmc.unknowns import Layout, shown, size_of

# A draw's stream is numbered by its chain, in this many bits, and above them by its place in the chain.
CHAIN_BITS = 24
_CHUNK = 8
# Less work than this, in additions, is over before a thread, or a cluster, could take it up.
_LEAST_SHARED_WORK, _LEAST_SENT_WORK = 5e6, 2e8
_WORK_IN_A_PART, _PARTS = 1e10, 50
_keys = functools.lru_cache(maxsize=16)(keys)


def middle(rows: np.ndarray) -> np.ndarray:
    """The median over chains, as a column. On so few numbers, NumPy's takes ten times as long."""
    ordered, count = np.sort(rows), rows.shape[-1]
    return (ordered[..., (count - 1) // 2, None] + ordered[..., count // 2, None]) / 2


class Trouble(NamedTuple):
    """Why a kernel stopped. It reports the point, which completes the message."""

    label: str
    fault: str = "is NaN or infinite"
    remedy: str = "Make sure that impossible points give a log density of -inf, or exclude them with bounds=."


@dataclass(frozen=True)
class Sampler(abc.ABC):
    """A kind of step for one model. Equal samplers share compiled code, so settings are not kept here.

    A chain's state is a column of `rows` numbers that begins with the values of the unknowns.
    """

    layout: Layout
    # Reported for each draw.
    statistics: ClassVar[tuple[str, ...]] = ()

    @property
    def size(self) -> int:
        return size_of(self.layout)

    @property
    @abc.abstractmethod
    def rows(self) -> int: ...

    @property
    def lasting(self) -> int:
        """How many of the rows a run needs if it is to be continued."""
        return self.rows

    @property
    def watched(self) -> range:
        """The rows that warm-up records in place of the unknowns."""
        return range(self.size)

    @abc.abstractmethod
    def step(self, frame: Frame, count: Expression) -> None:
        """In a kernel: make step number `count`."""

    @abc.abstractmethod
    def report(self, frame: Frame) -> list[Expression]:
        """In a kernel: the statistics of the steps since the last report."""

    @abc.abstractmethod
    def tune(self, chains: "Chains") -> None:
        """Between rounds of warm-up: pool what the chains have learnt."""


def _describe(sampler: Sampler, derived: tuple[Entries, ...], captured: dict[Captured, str]) -> None:
    chains, thin, size = argument("chains", INT), argument("thin", INT), sampler.size
    saved, trace = Buffer("state"), Buffer("trace")
    with across(argument("first", INT), argument("last", INT)) as chain:
        frame = Frame(sampler.layout, Rows(Scratch(sampler.rows), sampler.rows), Stream(), captured)
        with span(0, sampler.rows) as row:
            frame.state[row] = saved[chain + row * chains]
        with span(0, argument("draws", INT), interruptible=True) as draw:
            number = argument("drawn", INT) + draw
            # A stream for each draw makes a run the same however it is cut into launches.
            frame.stream.restart(chain + (number << CHAIN_BITS))
            with span(0, thin, interruptible=True) as step:
                sampler.step(frame, number * thin + step)

            def keep(row: Any, value: Any) -> None:
                trace[chain + (draw * argument("columns", INT) + row) * chains] = value

            statistics = sampler.report(frame)
            with when(flag("warming")):
                each(len(sampler.watched), lambda row: keep(row, frame.state[sampler.watched.start + row]))
            for place, value in enumerate(statistics):
                keep(argument("columns", INT) - len(statistics) + place, value)
            with when(~flag("warming")):
                each(size, lambda row: keep(row, frame.state[row]))
                lowering, offset = frame.at(frame.state), size
                for entries in derived:
                    entries.run(lowering, lambda index, values, at=offset: keep(at + index, values[0]))  # type: ignore[misc]
                    offset += entries.loop.length
        with span(0, sampler.rows) as row:
            saved[chain + row * chains] = frame.state[row]


@functools.lru_cache(maxsize=32)
def _kernel(sampler: Sampler, derived: tuple[Entries, ...]) -> tuple[Kernel, dict[str, np.ndarray]]:
    captured: dict[Captured, str] = {}
    kernel = Kernel(lambda: _describe(sampler, derived, captured))
    return kernel, {name: numbers.array for numbers, name in captured.items()}


def _advance_apart(
    kernel: Kernel, arguments: dict[str, Any], first: int, last: int
) -> tuple[np.ndarray, np.ndarray]:
    """In another process: the new state and the trace of some of the chains."""
    state = arguments["state"].copy()  # The chunk may have to be run again.
    trace = np.empty((arguments["draws"], arguments["columns"], arguments["chains"]))
    kernel.launch({**arguments, "state": state, "trace": trace, "first": first, "last": last}, last - first)
    return state[:, first:last], trace[:, :, first:last]


@dataclass
class Chains:
    """Chains in mid-run. `state` is `(row, chain)`, `settings` are the kernel's, `cost` is a step's."""

    model: Model
    sampler: Sampler
    state: np.ndarray
    settings: dict[str, Any]
    seed: int
    runner: Runner
    tier: str
    cost: float
    drawn: int = 0
    # Scouts dwindle, and idle lanes cost them less than compiling the kernel at every narrower width.
    fewest_lanes: int = 1

    @property
    def derived(self) -> tuple[Layout, tuple[Entries, ...]]:
        return self.model.derived

    @property
    def count(self) -> int:
        return self.state.shape[1]

    def advance(self, draws: int, thin: int = 1, warming: bool = False, **changes: Any) -> np.ndarray:
        """Make `draws * thin` steps, and return `(draw, column, chain)`: unknowns, let values, statistics."""
        columns = len(self.sampler.watched) if warming else self.sampler.size + size_of(self.derived[0])
        columns += len(self.sampler.statistics)
        require_memory(8.0 * draws * columns * self.count, "Ask for fewer draws, with a larger thin.")
        trace = np.empty((draws, columns, self.count))
        kernel, captured = _kernel(self.sampler, self.derived[1])
        self.state = np.ascontiguousarray(self.state)
        arguments = {**self.model.buffers, **captured, **self.settings, **changes}
        arguments |= {"state": self.state, "keys": _keys(self.seed), "chains": self.count, "columns": columns}
        arguments |= {"thin": thin, "warming": warming}
        work = thin * self.count * self.cost
        try:
            for start, stop in [(0, draws)] if warming else self.stretches(draws, work):
                stretch = {"trace": trace[start:], "draws": stop - start, "drawn": self.drawn + start}
                self._share(kernel, arguments | stretch, work * (stop - start))
        except Fault as fault:
            assert isinstance(fault.reason, Trouble)
            raise SimulationError(self.explain(fault.reason, fault.values[: self.sampler.size])) from None
        self.drawn += draws
        return trace

    @property
    def in_python(self) -> bool:
        return self.tier in ("interpreter", "noisy")

    def stretches(self, draws: int, work: float) -> Iterable[tuple[int, int]]:
        """A long run in parts, between which the progress bar moves."""
        length = math.ceil(draws / _PARTS if self.in_python else _WORK_IN_A_PART / work)
        if length >= draws:
            return [(0, draws)]
        return Runner(progress=self.runner.progress).map(lambda start, stop: (start, stop), draws, length)

    def _share(self, kernel: Kernel, arguments: dict[str, Any], work: float) -> None:
        def launch(first: int, last: int) -> None:
            kernel.launch({**arguments, "first": first, "last": last}, max(last - first, self.fewest_lanes))

        runner = self.runner
        if runner.executor is None:
            # Python code runs on the caller's thread, where others would only queue for the interpreter.
            alone = runner.threads is None if self.in_python else work < _LEAST_SHARED_WORK
        else:  # Warm-up has many short rounds, which would spend their time in the post.
            alone = arguments["warming"] and not self.in_python and work < _LEAST_SENT_WORK
        if alone:
            launch(0, self.count)
            return
        runner = replace(runner, progress=False)
        unit = 1 if self.in_python else _CHUNK if self.count > _CHUNK else _CHUNK // 2
        chunk = -(-self.count // (runner.workers * unit)) * unit
        if not runner.is_remote:
            deque(runner.map(launch, self.count, chunk), maxlen=0)
            return
        trace = arguments["trace"][: arguments["draws"]]
        work_apart = functools.partial(_advance_apart, kernel, arguments | {"trace": None})
        for index, columns in enumerate(runner.map(work_apart, self.count, chunk)):
            own = slice(index * chunk, (index + 1) * chunk)
            self.state[:, own], trace[:, :, own] = columns

    def explain(self, trouble: Trouble, point: np.ndarray) -> str:
        label, place = trouble.label, shown(self.sampler.layout, point)
        cause = self.model.complaint(label, point)
        ending = f": {cause}" if cause else ""
        return f"{capitalised(label)} {trouble.fault} at {place}{ending}. {trouble.remedy}"
