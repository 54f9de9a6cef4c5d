"""Compile a described kernel and launch it."""

import contextlib
import ctypes
import functools
import itertools
import struct
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import CancelledError
from typing import Any

import numpy as np

from ergode.engine.cancellation import cancel_flag
from ergode.engine.cpu.function import CANCELLED, FINISHED, HEADER_WORDS
from ergode.engine.cpu.machine import MachineCode, register_lanes
from ergode.engine.cpu.translation import Translation, translate
from ergode.engine.expression import FLOAT, INT
from ergode.engine.program import WRITES, Program, record

# Lanes that an interpreted formula gets in one call, at most.
INTERPRETED_LANES = 8192
# Several registers a value hide the latency of short kernels; longer ones run out of registers instead.
_LONGEST_DOUBLED_PROGRAM = 2500
_WIDEST = 16
# So do those whose lanes go their own ways, since each masked assignment keeps an old value and a mask alive.
_MOST_BLENDS_IN_FOUR_REGISTERS = 40
# Beyond this length, good machine code takes over a second to make, so a draft comes first.
_LONGEST_PROGRAM_WITHOUT_DRAFT = 25_000
# A draft serves for about half the time that good code would take to make.
_DRAFT_SECONDS_PER_INSTRUCTION = 3e-5
_SECONDS_BETWEEN_LOOKS = 0.05
_FIRST_WORDS = struct.Struct("qq")


class Fault(Exception):
    """A kernel met its `fail` statement. The caller turns this into a sentence."""

    def __init__(self, reason: Any, values: np.ndarray) -> None:
        super().__init__(reason, values)
        self.reason, self.values = reason, values


@functools.lru_cache(maxsize=256)
def _compile(program: Program, width: int) -> tuple[Translation, MachineCode]:
    # The program is the key, captured constants and all, so the cache cannot return stale code.
    translation = translate(program, width)
    return translation, MachineCode(translation.text)


class _Draft:
    """Quickly made code for a long program. It serves until the work has proved worth better code."""

    def __init__(self, program: Program, width: int) -> None:
        self._width, self._translation = width, translate(program, width)
        self._code = MachineCode(self._translation.text, draft=True)
        self._read = {each.payload for each in program if each.operation == "element"}
        self._read |= {each.payload[0] for each in program if each.operation in ("load", "accumulate")}
        self._written = {each.payload[0] for each in program if each.operation in WRITES}
        self._seconds_left = len(program) * _DRAFT_SECONDS_PER_INSTRUCTION

    def finishes(self, arguments: Mapping[str, Any], count: int) -> bool:
        """Launch if there is time left. A launch that runs out of it gives up, if it can start again."""
        if self._seconds_left <= 0:
            return False
        start, pairs = time.monotonic(), itertools.product(self._read, self._written)
        in_place = any(np.may_share_memory(arguments[read], arguments[written]) for read, written in pairs)
        try:
            with _flag_raised_at(np.inf if in_place else start + self._seconds_left) as flag:
                _run(self._translation, self._code, arguments, count, self._width, flag)
        except CancelledError:
            if cancel_flag()[0]:
                raise
            return False
        finally:
            self._seconds_left -= time.monotonic() - start
        return True


_draft = functools.lru_cache(maxsize=16)(_Draft)


@contextlib.contextmanager
def _flag_raised_at(deadline: float) -> Iterator[np.ndarray]:
    """A flag that is raised at that time, or soon after this thread's own."""
    own, flag, done = cancel_flag(), np.zeros(1, np.int64), threading.Event()

    def watch() -> None:
        while not (own[0] or time.monotonic() >= deadline or done.wait(_SECONDS_BETWEEN_LOOKS)):
            pass
        flag[0] = 1

    threading.Thread(target=watch, name="ergode-draft").start()
    try:
        yield flag
    finally:
        done.set()


def compilations() -> int:
    """How many kernels this process has compiled."""
    return _compile.cache_info().misses + _draft.cache_info().misses


class Kernel:
    """`describe` runs once, now. The machine code for a width is made at its first launch."""

    def __init__(self, describe: Callable[[], object]) -> None:
        self.__setstate__({"program": record(describe)})

    def __getstate__(self) -> dict[str, Any]:
        return {"program": self.program}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.program: Program = state["program"]
        self._compiled: dict[int, tuple[Translation, MachineCode]] = {}
        self._drafts: dict[int, _Draft] = {}
        self._elsewhere: Kernel | None = None
        self._lock = threading.Lock()

    def on(self, device: str) -> "Kernel":
        """The same program for "cpu" or "cuda"."""
        if device == "cpu":
            return self
        from ergode.engine.cuda.kernel import GpuKernel

        self._elsewhere = self._elsewhere or GpuKernel(self.program)
        return self._elsewhere

    def width_for(self, count: int) -> int:
        """The fastest width for `count` independent pieces of work. Every width gives the same bits."""
        if count == 1:
            return 1
        lanes = register_lanes()
        if count <= lanes or len(self.program) > _LONGEST_DOUBLED_PROGRAM:
            return lanes
        if self._blends > _MOST_BLENDS_IN_FOUR_REGISTERS:
            return 2 * lanes
        # A few more than fit would take a second turn, with most lanes idle.
        return _WIDEST if count >= 4 * _WIDEST or 2 * lanes < count <= _WIDEST else 2 * lanes

    @functools.cached_property
    def _blends(self) -> int:
        choices = {each.target for each in self.program if each.operation == "where" and each.varying}
        return sum(each.operation == "set" and each.operands[1] in choices for each in self.program)

    def is_ready(self, width: int) -> bool:
        """Whether a launch on the CPU would compile nothing."""
        return width in self._compiled

    def compile(self, width: int) -> tuple[Translation, MachineCode]:
        if width not in self._compiled:
            with self._lock:  # Threads that arrive together would each compile it.
                self._compiled[width] = _compile(self.program, width)
        return self._compiled[width]

    def launch(self, arguments: Mapping[str, Any], count: int, width: int | None = None) -> None:
        """Run on this thread. `count` is how many lanes could be kept busy; unused arguments are fine."""
        width = width or self.width_for(count)
        if len(self.program) > _LONGEST_PROGRAM_WITHOUT_DRAFT and width not in self._compiled:
            with self._lock:
                # Any width can run a single lane, as after a pilot, and that spares a second draft.
                drafted = next(iter(self._drafts), width) if count == 1 else width
                draft = self._drafts[drafted] = self._drafts.get(drafted) or _draft(self.program, drafted)
            if draft.finishes(arguments, count):
                return
        _run(*self.compile(width), arguments, count, width, cancel_flag())


def _run(
    translation: Translation,
    code: MachineCode,
    arguments: Mapping[str, Any],
    count: int,
    width: int,
    cancel: np.ndarray,
) -> None:
    words = bytearray(_FIRST_WORDS.pack(_address(cancel), 0) + pack(translation, arguments))
    instances = -(-min(max(count, 1), INTERPRETED_LANES) // width) if translation.suspends else 1
    frames, address = aligned_frames(instances, translation.frame_words)
    header, states = _address(words), frames[:, 0]
    while True:
        code.run(header, address, instances)
        waiting = set(states.tolist()) - {FINISHED}
        if not waiting:
            return
        if CANCELLED in waiting:
            raise CancelledError
        for number in sorted(waiting):
            serve(translation.sites[number], frames.view(float), states == number, width, arguments)


def _address(array: Any) -> int:
    try:  # A third of the time of NumPy's own way, but only for an array that can be written to.
        return ctypes.addressof(ctypes.c_char.from_buffer(array))
    except (TypeError, ValueError):
        return array.ctypes.data


def pack(translation: Translation, arguments: Mapping[str, Any]) -> bytes:
    """A word for each of the kernel's own arguments."""
    values = []
    for name, description in translation.arguments:
        value = arguments[name]
        if description is FLOAT:
            values.append(value)
        elif description is INT:
            values.append(int(value))
        elif value.dtype == description and value.flags.c_contiguous:
            values.append(_address(value))
        else:
            raise TypeError(f"The buffer {name!r} must be a contiguous array of {description}.")
    return struct.pack(translation.packing, *values)


def aligned_frames(instances: int, words: int) -> tuple[np.ndarray, int]:
    memory = bytearray(8 * instances * words + 64)
    address = _address(memory)
    skipped = -address % 64
    return np.ndarray((instances, words), np.int64, memory, skipped), address + skipped


def serve(
    site: Any, frames: np.ndarray, waiting: np.ndarray, width: int, arguments: Mapping[str, Any]
) -> None:
    """Do what the instances that wait at one site ask for."""
    function = site.function
    rows = 1 + site.values + (function.outputs if function else 0)
    tables = frames[:, HEADER_WORDS : HEADER_WORDS + rows * width].reshape(-1, rows, width).swapaxes(0, 1)
    # Frames lie far apart, so all that is read is gathered in one pass.
    given = tables[: 1 + site.values].reshape(1 + site.values, -1)
    active = np.logical_and(given[0], waiting.repeat(width))
    is_full = np.count_nonzero(active) == len(active)
    inputs = given[1:] if is_full else given[1:].compress(active, axis=1)
    if function is None:
        instance, lane = divmod(active.argmax(), width)
        raise Fault(site.reason, np.concatenate([inputs[:, 0], frames[instance, site.scratch][lane::width]]))
    outputs = function.compute(inputs, [arguments[name] for name in function.buffers])
    if is_full:
        tables[1 + site.values :] = outputs.reshape(len(outputs), -1, width)
    else:
        for row, values in enumerate(outputs, start=1 + site.values):
            tables[row][active.reshape(-1, width)] = values
