"""Call lane kernels from Numba, and share work among threads there, without returning to Python.

For loops whose rounds last microseconds. The caller keeps a vector of integers, its position, and each
argument of a kernel may move in step with one entry of it.
"""

import contextlib
import ctypes
import functools
import os
import sys
from array import array
from collections.abc import Mapping, Sequence
from concurrent.futures import CancelledError
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from ergode.engine.cpu.function import CANCELLED, FINISHED, FIRST_ARGUMENT, HEADER_WORDS
from ergode.engine.cpu.machine import SIGNATURE
from ergode.engine.kernel import Kernel, aligned_frames, pack, serve
from ergode.engine.native import native_with

# Counting references to shared arrays would have the threads fight over the counts. It compiles slowly too.
without_allocation = native_with(_nrt=False, forceinline=True)


class Moving(NamedTuple):
    """With `shift = offset + scale*position[entry]`: the number `base + shift`, or `base[shift:]`."""

    base: Any
    entry: int
    scale: int = 1
    offset: int = 0

    @property
    def unit(self) -> int:
        return self.base.itemsize if isinstance(self.base, np.ndarray) else 1

    def at(self, position: Sequence[int]) -> Any:
        shift = self.offset + self.scale * position[self.entry]
        return self.base.reshape(-1)[shift:] if isinstance(self.base, np.ndarray) else self.base + shift


class Call(NamedTuple):
    """The arguments of `Kernel.launch`, some of which may be `Moving`."""

    kernel: Kernel
    arguments: Mapping[str, Any]
    lanes: int
    width: int | None = None


class Calls:
    """`table` describes the calls to `run_call`, and `frames` has a row for each worker. None does nothing.

    A kernel with interpreted formulas is launched by Python, through a callback, and allows only one worker.
    """

    def __init__(self, calls: Sequence[Call | None], entries: int, workers: int) -> None:
        self._calls, self._entries = calls, entries
        self._callbacks: list[Any] = []
        self._error: BaseException | None = None
        self._words = HEADER_WORDS
        rows = [[(0, 0, 0)] if call is None else self._describe(call) for call in calls]
        # For each call its address and length, and from `FIRST_ARGUMENT` on each word with how it moves.
        self.table = np.zeros((len(calls), max(map(len, rows)), 3), np.int64)
        for number, row in enumerate(rows):
            self.table[number, : len(row)] = row
        self.frames = aligned_frames(workers, self._words + -(-self.table.shape[1] // 8) * 8)[0]

    def _describe(self, call: Call) -> list[tuple[int, int, int]]:
        translation, code = call.kernel.compile(call.width or call.kernel.width_for(call.lanes))
        function: Any = code.run
        if translation.suspends:
            function = SIGNATURE(functools.partial(self._launch, call))
            self._callbacks.append(function)
            words = [(0, entry, 1) for entry in range(self._entries)]
        else:
            self._words = max(self._words, translation.frame_words)
            given = [(name, call.arguments[name]) for name, _ in translation.arguments]
            moving = {name: each if isinstance(each, Moving) else Moving(each, 0, 0) for name, each in given}
            packed = array("q", pack(translation, {name: each.base for name, each in moving.items()}))
            words = [
                (word + each.offset * each.unit, each.entry, each.scale * each.unit)
                for word, each in zip(packed, moving.values(), strict=True)
            ]
        address = ctypes.c_void_p.from_buffer(function).value or 0
        return [(address, FIRST_ARGUMENT + len(words), 0), (0, 0, 0), *words]

    def _launch(self, call: Call, words: int, frame: int, _instances: int) -> None:
        position = (ctypes.c_int64 * (FIRST_ARGUMENT + self._entries)).from_address(words)[FIRST_ARGUMENT:]
        arguments = {
            name: each.at(position) if isinstance(each, Moving) else each
            for name, each in call.arguments.items()
        }
        try:
            call.kernel.launch(arguments, call.lanes, call.width)
            ctypes.c_int64.from_address(frame).value = FINISHED
        except BaseException as error:  # It cannot pass through machine code.
            self._error = error

    def raise_failure(self, number: int, worker: int) -> None:
        """Raise what `Kernel.launch` would have, after `run_call` returned false for this call and worker."""
        call, state = self._calls[number], self.frames[worker, 0]
        if self._error is not None:
            raise self._error
        if call is None or state == CANCELLED:
            raise CancelledError
        width = call.width or call.kernel.width_for(call.lanes)
        site = call.kernel.compile(width)[0].sites[state]
        serve(site, self.frames[worker : worker + 1].view(float), np.array([True]), width, {})


@functools.cache
def yield_address() -> int:
    """The system's function that lets other threads run, for `call_address`."""
    if sys.platform == "win32":
        return ctypes.cast(ctypes.windll.kernel32.SwitchToThread, ctypes.c_void_p).value or 0
    return ctypes.cast(ctypes.CDLL(None).sched_yield, ctypes.c_void_p).value or 0


def take_own_core(worker: int, workers: int) -> None:
    """If there is a worker for each core, move this thread to its own, without tying it there.

    Linux can leave threads that keep yielding to each other on one core for seconds, while another idles.
    """
    if workers > 1 and hasattr(os, "sched_setaffinity") and len(cores := os.sched_getaffinity(0)) == workers:
        with contextlib.suppress(OSError):
            os.sched_setaffinity(0, [sorted(cores)[worker]])
            os.sched_setaffinity(0, cores)


@intrinsic
def call_address(_context: Any, address: Any, arguments: Any) -> Any:
    """Call machine code with a tuple of 64-bit integers or addresses, and ignore its result."""

    def generate(_context: Any, builder: Any, _signature: Any, values: Any) -> None:
        kind = ir.FunctionType(ir.VoidType(), [ir.IntType(64)] * len(arguments))
        given = [builder.extract_value(values[1], at) for at in range(len(arguments))]
        builder.call(builder.inttoptr(values[0], kind.as_pointer()), given)

    return types.void(address, arguments), generate


def _on_an_entry(operate: Any) -> Any:
    """An intrinsic `(array, index, value)` on a contiguous int64 vector. It gives the entry's old value."""

    def operation(_context: Any, array: Any, index: Any, value: Any) -> Any:
        def generate(context: Any, builder: Any, _signature: Any, values: Any) -> Any:
            entry = builder.gep(context.make_array(array)(context, builder, values[0]).data, [values[1]])
            return operate(builder, entry, values[2])

        return types.int64(array, types.int64, types.int64), generate

    return intrinsic(operation)


atomic_add = _on_an_entry(lambda builder, entry, value: builder.atomic_rmw("add", entry, value, "seq_cst"))
atomic_max = _on_an_entry(lambda builder, entry, value: builder.atomic_rmw("max", entry, value, "seq_cst"))
# Takes a third argument like the others, and ignores it.
atomic_read = _on_an_entry(lambda builder, entry, _: builder.load_atomic(entry, "acquire", 8))


@without_allocation
def run_call(table: np.ndarray, number: int, position: np.ndarray, frame: np.ndarray, cancel: int) -> bool:
    """Whether the call finished. `cancel` is the address of the thread's `cancel_flag`."""
    if table[number, 0, 0] == 0:
        return True
    words = len(frame) - table.shape[1]
    frame[0], frame[words], frame[words + 1] = 0, cancel, 0
    for at in range(FIRST_ARGUMENT, table[number, 0, 1]):
        frame[words + at] = table[number, at, 0] + table[number, at, 2] * position[table[number, at, 1]]
    address = np.int64(frame.ctypes.data)
    call_address(table[number, 0, 0], (address + 8 * words, address, np.int64(1)))
    return frame[0] == FINISHED
