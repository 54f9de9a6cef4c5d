"""Launch a path kernel over an ensemble, for one or many sets of parameters."""

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from ergode.engine.cuda import driver
from ergode.engine.kernel import INTERPRETED_LANES, Fault, Kernel
from ergode.engine.program import Program
from ergode.engine.runner import Arrays, Runner, require_memory
from ergode.engine.streams import keys
from ergode.formulas.system import System
from ergode.paths.faults import explain
from ergode.paths.form import Form
from ergode.paths.kernels import kernel_for
from ergode.paths.path import STREAMS
from ergode.paths.schedule import Schedule
from ergode.paths.summary import PARTS, WIDTH, Moments, Summary

_CHUNKS_PER_WORKER = 8
_SMALLEST_SPLIT_CHUNK = 256
_LARGEST_CHUNK = 2**15
# Handing a chunk to another thread costs about as much as this many steps.
_STEPS_WORTH_A_CHUNK = 200_000
_STEPS_WORTH_A_BATCH = 10 * _STEPS_WORTH_A_CHUNK
# Beyond one for each worker, chunks only even out the load, which is not worth more than this share of it.
_SHARE_FOR_BALANCE = 0.02
# A chunk that is only summarised stays within the processor's cache.
_VALUES_PER_SUMMARY_CHUNK = 2**20
# A chunk on a GPU takes 1 GiB at most. It is the same on every GPU, and so are the sums.
_VALUES_PER_GPU_CHUNK, _LARGEST_GPU_CHUNK = 2**27, 2**22
# Steps times the length of the kernel: a fraction of a second at worst.
_BRIEF = 10**9
_TELLING_PATHS = 256
_VALUES_WORTH_A_KERNEL = 2**22
# Memory that is never written to costs next to nothing.
_VALUES_LOGGED_ON_TRUST, _SPARE_ROWS = 2**26, 4096

Layout = Mapping[str, tuple[tuple[int, ...], type]]


def _allocate(layout: Layout, paths: int, empty: Callable[..., Any] = np.empty) -> dict[str, Any]:
    return {name: empty((paths, *shape), dtype) for name, (shape, dtype) in layout.items()}


@dataclass(frozen=True)
class Run:
    """One set of parameters: its schedule, and the steps in each segment if the method takes steps.

    With `adaptation` above 0, steps also adapt along each path. It is their density (see `paths.pace`) for
    each planned step, so scaling `steps` shortens them all alike.
    """

    system: System
    schedule: Schedule
    steps: np.ndarray | None = None
    arguments: Mapping[str, float] = field(default_factory=dict)
    adaptation: float = 0.0

    @property
    def by_segment(self) -> dict[str, np.ndarray]:
        """The arguments that the kernel indexes by segment. A filter passes them from each row's first on."""
        given = {**self.schedule.arguments, "steps": self.steps}
        return {name: each for name, each in given.items() if isinstance(each, np.ndarray)}

    def launch(self, form: Form, method: str, lanes: int) -> tuple[Kernel, dict[str, Any], int]:
        """The kernel, its arguments and its width. The caller adds "keys", "paths" and the outputs."""
        kernel, peculiar, width = kernel_for(form, method, self.system, lanes, self.adaptation > 0)
        starts = np.array([self.system.start.get(name, 0.0) for name in form.cells])
        arguments = {"starts": starts, "first_path": 0, "coarse": 0, "wiener_sign": 1.0}
        if self.steps is not None:
            density = self.adaptation and self.adaptation * self.steps.sum()
            arguments |= {"density": density, "most_steps": np.inf, "tally": np.zeros(2)}
        arguments |= {**self.system.buffers, **self.schedule.arguments, **self.by_segment}
        return kernel, {**arguments, **self.arguments, **peculiar}, width or kernel.width_for(lanes)


@dataclass(frozen=True)
class _Work:
    """What a worker needs, which leaves out the model itself. Rows count paths, set after set."""

    kernel: Kernel
    width: int
    arguments: Sequence[Mapping[str, Any]]
    paths: int
    layout: Layout

    def fill(self, start: int, stop: int, rows: Arrays, **whole: np.ndarray) -> None:
        for number in range(start // self.paths, (stop - 1) // self.paths + 1):
            first, last = max(start, number * self.paths), min(stop, (number + 1) * self.paths)
            given, offset = self.arguments[number], first - number * self.paths
            own: dict[str, Any] = {name: array[first - start : last - start] for name, array in rows.items()}
            own |= {name: given[name][offset:] for name in given["by path"]}
            own |= {"paths": last - first, "first_path": given["first_path"] + offset}
            self._launch({**given, **own, **whole}, number)

    def _launch(self, arguments: dict[str, Any], run: int) -> None:
        try:
            self.kernel.launch({**arguments, "sprints": 1}, arguments["paths"], self.width)
        except Fault as fault:
            first = fault
            try:
                if fault.reason[0] in ("step", "falls"):
                    self.kernel.launch({**arguments, "sprints": 0}, arguments["paths"], self.width)
            except Fault as exact:
                first = exact
            first.add_note(str(run))
            raise first from None

    def _bounds(self, chunk: int, index: int) -> tuple[int, int]:
        """The rows of chunk number `index`, where each run begins a new chunk."""
        number, position = divmod(index, -(-self.paths // chunk))
        start = number * self.paths + position * chunk
        return start, min(start + chunk, (number + 1) * self.paths)

    def block(self, chunk: int, skipped: int, index: int, _stop: int) -> Arrays:
        start, stop = self._bounds(chunk, skipped + index)
        rows = _allocate(self.layout, stop - start)
        self.fill(start, stop, rows)
        return rows

    def summarise(self, chunk: int, times: np.ndarray, index: int) -> Summary:
        return Summary.of(self.block(chunk, 0, index, index + 1), times)

    def summaries(self, chunk: int, times: np.ndarray, start: int, stop: int) -> list[Summary]:
        return [self.summarise(chunk, times, index) for index in range(start, stop)]


class _SummingWork(_Work):
    def summarise(self, chunk: int, times: np.ndarray, index: int) -> Summary:
        start, stop = self._bounds(chunk, index)
        origins = {name: np.empty(shape) for name, (shape, _) in self.layout.items()}
        totals = {name: np.zeros((*each.shape, 2, PARTS)) for name, each in origins.items()}
        room = {f"origins of {name}": each for name, each in origins.items()}
        self.fill(start, stop, {}, **room, **{f"totals of {name}": each for name, each in totals.items()})
        sums = {name: np.einsum("...ij->i...", each) for name, each in totals.items()}
        moments = {name: Moments.from_sums(stop - start, origins[name], *sums[name]) for name in origins}
        return Summary(moments, np.zeros(0))


class _GpuWork(_Work):
    def _filled(self, gpu: driver.Gpu, start: int, stop: int) -> dict[str, driver.DeviceArray]:
        rows = _allocate(self.layout, stop - start, gpu.empty)
        super().fill(start, stop, rows)
        return rows

    def fill(self, start: int, stop: int, rows: Arrays, **_: np.ndarray) -> None:
        with driver.gpu().session() as gpu:
            for name, array in self._filled(gpu, start, stop).items():
                gpu.download(array, rows[name])

    def summarise(self, chunk: int, times: np.ndarray, index: int) -> Summary:
        with driver.gpu().session() as gpu:
            return Summary.of(self._filled(gpu, *self._bounds(chunk, index)), times, gpu)


class Ensemble:
    """`paths` paths for each run, on the same streams.

    `options` replace the kernel's arguments, such as "first_path", "coarse" and "wiener_sign". If the form
    resumes, they hold "starts", with a row for each path in the order of `form.cells`.
    """

    def __init__(
        self, form: Form, method: str, runs: Sequence[Run], paths: int, seed: int, **options: Any
    ) -> None:
        self.form, self.method, self.runs, self.paths = form, method, runs, paths
        self.times = runs[0].schedule.times
        self._interpreted = form.tier == "interpreter"
        by_path = ["starts"] if form.resumes else []
        self._options = {"by path": by_path, **options, "keys": keys(seed, STREAMS)}
        self.layout: dict[str, tuple[tuple[int, ...], type]] = {
            "counts": ((len(form.counts), len(self.times)), np.int64),
            "reals": ((len(form.reals), len(self.times)), np.float64),
            **({} if form.until is None else {"stop_times": ((), np.float64)}),
        }

    @property
    def values(self) -> int:
        """How many numbers a path leaves."""
        return sum(math.prod(shape) for shape, _ in self.layout.values())

    def _work(self, chunk: int, device: str, sums: bool = False) -> _Work:
        form, arguments = replace(self.form, sums=True) if sums else self.form, []
        for run in self.runs:
            kernel, given, width = run.launch(form, self.method, min(chunk, self.paths))
            arguments.append(given | self._options)
        if device == "cuda":
            return _GpuWork(kernel.on(device), 1, arguments, self.paths, self.layout)
        if sums:
            return _SummingWork(kernel, WIDTH, arguments, self.paths, self.layout)
        return _Work(kernel, width, arguments, self.paths, self.layout)

    def _gpu_chunk(self) -> int:
        return min(max(_VALUES_PER_GPU_CHUNK // self.values, 1), _LARGEST_GPU_CHUNK)

    def _steps_in_a_path(self) -> float:
        """Over all the variables. With jumps, or steps that adapt, there is no knowing."""
        steps = self.runs[0].steps
        if (
            self.form.equations.jumps
            or self.runs[0].adaptation
            or (steps is None and self.form.until is not None)
        ):
            return math.inf
        if steps is None:
            steps = np.array(self.times[-1] if self.method == "iteration" else len(self.times))
        return max(steps.sum() * len(self.form.cells), 1)

    def _is_brief(self, work: _Work) -> bool:
        """Whether the work is sure to end soon. Compiling, events and a user's own code may not."""
        steps = self._steps_in_a_path() / len(self.form.cells) * self.paths * len(self.runs)
        is_known = self.form.tier == "lanes" and not self.form.equations.conditions
        return is_known and work.kernel.is_ready(work.width) and steps * len(work.kernel.program) < _BRIEF

    def _chunk(self, runner: Runner) -> int:
        if runner.device == "cuda":
            return self._gpu_chunk()
        if self._interpreted:
            return min(max(-(-self.paths // runner.workers), INTERPRETED_LANES // 2), INTERPRETED_LANES)
        share, steps = self.paths * len(self.runs) / runner.workers, self._steps_in_a_path()
        fewest = max(_SMALLEST_SPLIT_CHUNK, _STEPS_WORTH_A_CHUNK / steps / _SHARE_FOR_BALANCE)
        chunk = max(share / min(max(share // fewest, 1), _CHUNKS_PER_WORKER), _STEPS_WORTH_A_CHUNK / steps)
        return min(math.ceil(chunk / 16) * 16 if chunk > 16 else math.ceil(chunk), _LARGEST_CHUNK)

    @contextlib.contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except Fault as fault:
            number = int(fault.__notes__[-1])
            error = explain(fault, self.form, self.runs[number].system)
            error.row = number
            if len(self.runs) > 1:
                error.args = (f"In row {number} of the sweep: {error}",)
            raise error from None

    def record(self, runner: Runner) -> dict[str, np.ndarray]:
        """The arrays of `layout`, with a first axis over the paths of one run after another."""
        total = self.paths * len(self.runs)
        require_memory(8.0 * total * self.values, "Use keep='summary', fewer paths or fewer times.")
        outputs = _allocate(self.layout, total)
        chunk = self._chunk(runner)
        work = self._work(chunk, runner.device)
        with self._explaining():
            runner.fill(work.fill, outputs, chunk, self._is_brief(work))
        return outputs

    def _sums_in_kernel(self) -> bool:
        """Where steps are cheap, writing values down only to add them up would take most of the time."""
        in_lock_step = self.method in ("exact", "iteration") and self.form.until is None
        is_large = self.paths * self.values >= _VALUES_WORTH_A_KERNEL and self.paths >= 64 * WIDTH
        return in_lock_step and is_large and not self._interpreted

    def _summary_chunk(self, sums: bool) -> int:
        by_work = max(self.paths / 16, _STEPS_WORTH_A_CHUNK / self._steps_in_a_path())
        by_room = math.inf if sums else _VALUES_PER_SUMMARY_CHUNK / self.values
        chunk = int(max(min(by_room, by_work, _LARGEST_CHUNK), 64)) // 16 * 16
        return min(INTERPRETED_LANES, max(chunk, 2**22 // self.values)) if self._interpreted else chunk

    def summarise(self, runner: Runner) -> list[Summary]:
        """One summary for each run. The chunks are fixed, so the sums do not depend on the workers."""
        require_memory(8.0 * self.values * (32 * runner.workers + 4 * len(self.runs)), "Use fewer times.")
        sums = runner.device == "cpu" and self._sums_in_kernel()
        chunk = self._gpu_chunk() if runner.device == "cuda" else self._summary_chunk(sums)
        chunks = -(-self.paths // chunk)
        summaries: list[Summary] = []
        work = self._work(chunk, runner.device, sums)
        summarise = functools.partial(work.summaries, chunk, self.times)
        # The small rows of a sweep go to a worker several at a time.
        together = min(_STEPS_WORTH_A_BATCH / self._steps_in_a_path(), _LARGEST_CHUNK) / min(
            chunk, self.paths
        )
        batch = max(int(min(together, len(self.runs) / (_CHUNKS_PER_WORKER * runner.workers))), 1)
        with self._explaining():
            batches = runner.map(summarise, chunks * len(self.runs), batch, self._is_brief(work))
            for index, part in enumerate(itertools.chain.from_iterable(batches)):
                summaries.append(summaries.pop().merged(part) if index % chunks else part)
        return summaries

    def blocks(self, runner: Runner, block: int, skipped: int) -> Iterator[Arrays]:
        """What `record` gives, for `block` paths of one run at a time, without the first few blocks."""
        work = functools.partial(self._work(block, runner.device).block, block, skipped)
        with self._explaining():
            yield from runner.map(work, -(-self.paths // block) * len(self.runs) - skipped, 1)

    def inputs(self, block: int) -> tuple[Program, list[Mapping[str, Any]]]:
        """All that the blocks depend on. A function that cannot be looked into is known by what it does."""
        work = self._work(block, "cpu")
        given = list(work.arguments)
        if any(each.operation == "call" for each in work.kernel.program):
            with self._explaining():
                given.append(work.block(_TELLING_PATHS, 0, 0, 1))
        return work.kernel.program, given

    def log(self, runner: Runner) -> dict[str, np.ndarray]:
        """The column "path" and those of `form.log_columns`, with a row for every jump, path after path.

        The paths are run twice, first only to count, unless there is just one and it fits the room it gets.
        """
        self.layout["jump_counts"] = ((), np.int64)
        self._options["by path"] = [*self._options["by path"], "log_starts"]
        alone = self.paths == 1 and runner.device == "cpu" and not runner.is_remote
        # Fresh memory costs as much as the run. Room of the size that served before is handed out again.
        cache, key = self.runs[0].system.cache, (Ensemble.log, self.form, self.times[-1])
        room = min(cache.get(key, math.inf), _VALUES_LOGGED_ON_TRUST // len(self.form.log_columns)) * alone
        # glibc returns freed columns to the system, and faulting them in again can take longer than the run.
        # Freeing one block as large as them all, never touched, raises its threshold for doing so.
        np.empty((1 + len(self.form.log_columns), room))
        columns, counts = self._logged(runner, room, np.zeros(self.paths, np.int64))
        rows = int(counts.sum())
        if alone and rows >= cache.get(key, 0):
            cache[key] = rows + rows // 8 + _SPARE_ROWS
        if rows <= room:
            for column in columns.values() if room > 2 * rows else ():
                column.resize(rows, refcheck=False)
            return {"path": np.zeros(rows, np.int64), **{name: each[:rows] for name, each in columns.items()}}
        del columns
        require_memory(8.0 * rows * (1 + len(self.form.log_columns)), "Use fewer paths or a shorter run.")
        # Other processes could not write to the log.
        columns = self._logged(replace(runner, executor=None), rows, np.cumsum(counts) - counts)[0]
        return {"path": np.repeat(np.arange(self.paths), counts), **columns}

    def _logged(self, runner: Runner, rows: int, starts: np.ndarray) -> tuple[dict[str, Any], np.ndarray]:
        columns = _allocate({name: ((), dtype) for name, dtype in self.form.log_columns.items()}, rows)
        self._options |= {f"log of {name}": column for name, column in columns.items()}
        self._options |= {"log_rows": rows, "log_starts": starts}
        return columns, self.record(runner)["jump_counts"]
