"""The statements that kernels are written in.

A kernel is a plain function that describes the work of one lane. Python's own loops and conditions run
once, while it is described; `when` and `repeat` run in the compiled code. Lanes for which a condition
is false sit the block out: their variables, streams and memory do not change.
"""

import contextlib
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import numpy as np

from ergode.engine.expression import BOOL, FLOAT, INT, Expression, Kind, cast, node, where
from ergode.engine.program import recorder


def argument(name: str, kind: Kind = FLOAT) -> Expression:
    """A number that the caller passes to the kernel by this name."""
    if kind is BOOL:
        raise TypeError("Pass a flag as an INT.")
    return node("argument", (), kind, name)


def any_lane(condition: Any) -> Expression:
    """Whether the condition holds in some active lane. The answer is the same in all."""
    active = recorder().mask & cast(condition, BOOL)
    return node("any", (active,), BOOL, varying=False) if active.varying else active


class Variable:
    """A value that changes: one for each lane, or one for all if `uniform`."""

    def __init__(self, initial: Any, uniform: bool = False) -> None:
        self._kind, self._varying = cast(initial).kind, not uniform
        self._home = recorder().mask
        self._slot = recorder().statement("declare", kind=self._kind, varying=self._varying)
        self.value = initial

    @property
    def value(self) -> Expression:
        """The value at this point of the kernel; later assignments do not alter it."""
        return recorder().statement("get", self._slot, kind=self._kind, varying=self._varying)

    @value.setter
    def value(self, new: Any) -> None:
        if cast(new).kind > self._kind or cast(new).varying > self._varying:
            raise TypeError("The new value does not fit the variable's kind, or differs between lanes.")
        new = cast(new, self._kind)
        if self._varying and recorder().mask is not self._home:
            new = where(recorder().mask, new, self.value)
        recorder().statement("set", self._slot, new)

    def overwrite(self, new: Expression) -> None:
        """Assign in the lanes that sit out too. That spares a blend, if they only get what they have."""
        recorder().statement("set", self._slot, cast(new, self._kind))


class Buffer:
    """A contiguous array that the caller passes by this name, indexed as if flat and never checked."""

    def __init__(self, name: str, dtype: Any = np.float64) -> None:
        if np.dtype(dtype).kind not in "iu" and np.dtype(dtype) != np.float64:
            raise TypeError("A buffer holds float64 or integers.")
        self._payload = (name, np.dtype(dtype).name)
        self._kind = FLOAT if np.dtype(dtype).kind == "f" else INT

    def __getitem__(self, index: Any) -> Expression:
        index = cast(index, INT)
        mask = recorder().mask
        return recorder().statement(
            "load", mask, index, kind=self._kind, varying=index.varying, payload=self._payload
        )

    def __setitem__(self, index: Any, value: Any) -> None:
        index, value = cast(index, INT), cast(value, self._kind)
        recorder().statement("store", recorder().mask, index, value, payload=self._payload)

    def fill(self, start: Any, stop: Any, value: Any) -> None:
        """`self[start:stop] = value`, where each lane has a stretch of its own."""
        values = cast(start, INT), cast(stop, INT), cast(value, self._kind)
        recorder().statement("fill", recorder().mask, *values, payload=self._payload)

    def write(self, start: Any, values: Sequence[Any]) -> None:
        """`self[start:start + len(values)] = values`. Four values cost about as much as one."""
        entries = (cast(value, self._kind) for value in values)
        recorder().statement("write", recorder().mask, cast(start, INT), *entries, payload=self._payload)

    def accumulate(self, start: Any, value: Any) -> None:
        """Add every lane's value to `self[start + lane % 4]`. The sums depend on the width, of 4 or more."""
        values = cast(start, INT), cast(value, FLOAT)
        recorder().statement("accumulate", recorder().mask, *values, payload=self._payload)


class Scratch:
    """An array of fixed size that each lane has to itself. It starts with arbitrary contents."""

    def __init__(self, size: int, kind: Kind = FLOAT) -> None:
        if kind is BOOL:
            raise TypeError("Keep flags in a Scratch of INT.")
        self._kind = kind
        self._home = recorder().mask
        self._slot = recorder().statement("scratch", kind=kind, payload=max(size, 1))

    def __getitem__(self, index: Any) -> Expression:
        values = (recorder().mask, self._slot, cast(index, INT))
        return recorder().statement("scratch_load", *values, kind=self._kind, varying=True)

    def __setitem__(self, index: Any, value: Any) -> None:
        index, value, mask = cast(index, INT), cast(value, self._kind), recorder().mask
        if not index.varying and mask is not self._home:
            value = where(mask, value, self[index])
        recorder().statement("scratch_store", mask, self._slot, index, value)


@contextlib.contextmanager
def masked(condition: Any) -> Iterator[None]:
    """`when` without the branch that skips the block: for short blocks that most rounds need."""
    with recorder().scope(recorder().mask & cast(condition, BOOL)):
        yield


@contextlib.contextmanager
def when(condition: Any, rare: bool = False) -> Iterator[None]:
    """Run the block in the lanes where the condition holds, and skip it if there are none.

    If it is `rare`, the code around it has first call on the registers.
    """
    condition, mask = cast(condition, BOOL), recorder().mask
    recorder().statement("if", any_lane(condition) if condition.varying else condition, payload=rare)
    with recorder().scope(mask & condition if condition.varying else mask):
        yield
    recorder().statement("end_if")


@contextlib.contextmanager
def repeat(condition: Callable[[], Any], interruptible: bool = True) -> Iterator[None]:
    """Repeat the block in each lane until its condition is first false."""
    running = Variable(True)
    with recorder().loop(interruptible), recorder().scope(recorder().mask):
        # A lane that has left the loop must not draw, write or fail in its condition.
        mask = recorder().mask
        recorder().mask = mask & running.value
        going = cast(condition(), BOOL)
        recorder().mask = mask
        if going.varying:
            running.value = going = running.value & going
        recorder().statement("break_unless", any_lane(going) if going.varying else going)
        with recorder().scope(mask & going if going.varying else mask):
            yield


@contextlib.contextmanager
def span(start: Any, stop: Any, step: Any = 1, interruptible: bool = False) -> Iterator[Expression]:
    """`for index in range(start, stop, step)`, with a step above 0, or a number below 0."""
    start, stop = cast(start, INT), cast(stop, INT)
    recorder().place(stop)  # Or else it would be worked out again in each turn.
    index = Variable(start, uniform=not start.varying)
    falling = isinstance(step, int) and step < 0
    with repeat(lambda: index.value > stop if falling else index.value < stop, interruptible):
        current = index.value
        yield current
        index.value = current + step


@contextlib.contextmanager
def across(start: Any, stop: Any) -> Iterator[Expression]:
    """Share `range(start, stop)` among the lanes, neighbours side by side.

    A buffer indexed by the result, or by it plus a uniform offset, is read and written as one vector.
    """
    lanes, count = node("lane_count", (), INT), cast(stop - start, INT)
    # For a count that the width divides, the compiler then drops the mask.
    always_full = count.is_constant and count % lanes == 0
    with span(node("first_lane", (), INT) + start, stop, lanes, True) as first:
        index = node("ramp", (first,), INT, varying=True)
        with masked((index < stop) | always_full):
            yield index


def claim() -> Expression:
    """Give each active lane the next of 0, 1, 2, ..., so that a lane that has finished takes new work."""
    return recorder().statement("claim", recorder().mask, kind=INT, varying=True)


def fail(condition: Any, reason: Hashable, *values: Any) -> None:
    """If the condition holds in an active lane, stop and raise `Fault` with that lane's values.

    A Scratch of reals may come last among them, and is then reported whole.
    """
    condition = cast(condition, BOOL)
    if not condition.equals(False):
        with when(recorder().mask & condition):  # A uniform condition may hold while no lane is active.
            reported = (each._slot if isinstance(each, Scratch) else cast(each, FLOAT) for each in values)
            recorder().statement("fail", recorder().mask, *reported, payload=reason)
