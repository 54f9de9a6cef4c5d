"""Compile a described kernel and launch it."""

import functools
import struct
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import CancelledError
from typing import Any

import numpy as np

from ergode.engine.cpu.machine import MachineCode, register_lanes
from ergode.engine.cpu.translation import CANCELLED, FINISHED, HEADER_WORDS, Translation, translate
from ergode.engine.expression import FLOAT, INT
from ergode.engine.program import Program, record
from ergode.engine.runner import cancel_flag

# Lanes that an interpreted formula gets in one call, at most.
INTERPRETED_LANES = 8192
# Several registers a value hide the latency of short kernels; longer ones run out of registers instead.
_LONGEST_DOUBLED_PROGRAM = 2500
_WIDEST = 16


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


def compilations() -> int:
    """How many kernels this process has compiled."""
    return _compile.cache_info().misses


class Kernel:
    """`describe` runs once, now. The machine code for a width is made at its first launch."""

    def __init__(self, describe: Callable[[], object]) -> None:
        self.__setstate__({"program": record(describe)})

    def __getstate__(self) -> dict[str, Any]:
        return {"program": self.program}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.program: Program = state["program"]
        self._compiled: dict[int, tuple[Translation, MachineCode]] = {}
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
        # A few more than fit would take a second turn, with most lanes idle.
        return _WIDEST if count >= 4 * _WIDEST or 2 * lanes < count <= _WIDEST else 2 * lanes

    def compile(self, width: int) -> tuple[Translation, MachineCode]:
        if width not in self._compiled:
            with self._lock:  # Threads that arrive together would each compile it.
                self._compiled[width] = _compile(self.program, width)
        return self._compiled[width]

    def launch(self, arguments: Mapping[str, Any], count: int, width: int | None = None) -> None:
        """Run on this thread. `count` is how many lanes could be kept busy; unused arguments are fine."""
        width = width or self.width_for(count)
        translation, code = self.compile(width)
        words = pack(translation, arguments)
        instances = -(-min(max(count, 1), INTERPRETED_LANES) // width) if translation.suspends else 1
        frames, address = aligned_frames(instances, translation.frame_words)
        states, words_address = frames[:, 0].view(np.int64), words.ctypes.data
        while True:
            code.run(words_address, address, instances)
            reached = set(states.tolist())
            if CANCELLED in reached:
                raise CancelledError
            waiting = reached - {FINISHED}
            if not waiting:
                return
            for number in sorted(waiting):
                serve(translation.sites[number], frames, states == number, width, arguments)


def pack(translation: Translation, arguments: Mapping[str, Any]) -> np.ndarray:
    words = [cancel_flag().ctypes.data, 0]
    for name, description in translation.arguments:
        value = arguments[name]
        if description is FLOAT:
            words.append(struct.unpack("q", struct.pack("d", value))[0])
        elif description is INT:
            words.append(int(value))
        elif value.dtype == description and value.flags.c_contiguous:
            words.append(value.ctypes.data)
        else:
            raise TypeError(f"The buffer {name!r} must be a contiguous array of {description}.")
    return np.array(words, np.int64)


def aligned_frames(instances: int, words: int) -> tuple[np.ndarray, int]:
    memory = np.zeros(instances * words + 8)
    address = memory.ctypes.data
    skipped = -address % 64
    return memory[skipped // 8 :][: instances * words].reshape(instances, words), address + skipped


def serve(
    site: Any, frames: np.ndarray, waiting: np.ndarray, width: int, arguments: Mapping[str, Any]
) -> None:
    """Do what the instances that wait at one site ask for."""
    function = site.function
    rows = 1 + site.values + (function.outputs if function else 0)
    tables = frames[:, HEADER_WORDS : HEADER_WORDS + rows * width].reshape(-1, rows, width)
    active = (tables[:, 0] != 0) & waiting[:, None]
    count = np.count_nonzero(active)
    # Picking lanes by a mask costs several times a plain copy.
    lanes, shape = (..., active.shape) if count == active.size else (active, (count,))
    inputs = np.empty((site.values, count))
    for row in range(site.values):
        inputs[row].reshape(shape)[...] = tables[:, 1 + row][lanes]
    if function is None:
        instance, lane = np.argwhere(active)[0]
        raise Fault(site.reason, np.concatenate([inputs[:, 0], frames[instance, site.scratch][lane::width]]))
    outputs = function.compute(inputs, [arguments[name] for name in function.buffers])
    for row, values in enumerate(outputs, start=1 + site.values):
        tables[:, row][lanes] = values.reshape(shape)
