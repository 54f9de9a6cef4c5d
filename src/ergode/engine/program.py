"""A kernel as a flat list of instructions, which knows neither its width nor its device.

This is the seam between kernels and targets. Masks are already explicit here, so a target only has to
translate each instruction and the plain `if` and `loop` brackets.
"""

import contextlib
import gc
import itertools
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, NamedTuple

from ergode.engine.expression import BOOL, Expression, Kind, cast, node
from ergode.engine.graph import walk


class Instruction(NamedTuple):
    """`target = operation(*operands)`, where operands are the targets of earlier instructions."""

    target: int
    operation: str
    operands: tuple[int, ...]
    kind: Kind
    varying: bool
    payload: Any


Program = tuple[Instruction, ...]
# The operations that change a buffer.
WRITES = ("store", "fill", "write", "accumulate")

_current: ContextVar["Recorder"] = ContextVar("recorder")


class Recorder:
    """Collects statements in order, and places each expression just before its first use."""

    def __init__(self) -> None:
        self.mask = cast(True)
        self._prologue: list[Instruction] = []
        self._body: list[Instruction] = []
        self._targets = itertools.count()
        self._placed: dict[Expression, int] = {}
        self._fixed: set[Expression] = set()
        self._scopes: list[list[Expression]] = [[]]

    def statement(
        self, operation: str, *values: Any, kind: Kind = BOOL, varying: bool = False, payload: Any = None
    ) -> Expression:
        """Record something whose order matters, and return its result."""
        operands = tuple(self.place(cast(value)) for value in values)
        target = next(self._targets)
        self._body.append(Instruction(target, operation, operands, kind, varying, payload))
        result = node("result", (), kind, (self, target), varying)
        self._placed[result] = target
        self._scopes[-1].append(result)
        return result

    @contextlib.contextmanager
    def scope(self, mask: Expression) -> Iterator[None]:
        """A stretch of code under `mask`, whose values are out of reach after it."""
        outer, self.mask = self.mask, mask
        self._scopes.append([])
        yield
        for each in self._scopes.pop():
            del self._placed[each]
        self.mask = outer

    @contextlib.contextmanager
    def loop(self, interruptible: bool) -> Iterator[None]:
        """The brackets of a loop."""
        mask, start = self.place(self.mask), len(self._body)
        self.statement("loop")
        yield
        self.statement("end_loop", payload=interruptible)
        if self.mask.varying:
            self._body[start:] = _unmasked(self._body[start:], mask, self._targets)

    def place(self, root: Expression) -> int:
        """Compute an expression here, unless it is at hand already."""
        for each in walk([root], self._placed):
            if each.operation in ("result", "symbol", "draw"):
                raise TypeError(f"{each!r} has no value here: unbound, or read inside a finished block.")
            operands = tuple(self._placed[argument] for argument in each.arguments)
            if each.operation == "call":
                operands = (self.place(self.mask), *operands)
            # Whatever depends only on the kernel's arguments is computed once, at its start.
            fixed = not each.varying and all(argument in self._fixed for argument in each.arguments)
            target = self._placed[each] = next(self._targets)
            # As text, 0.0 differs from -0.0 and NaN equals itself, so programs can be compared.
            payload = repr(each.payload) if each.is_constant else each.payload
            instruction = Instruction(target, each.operation, operands, each.kind, each.varying, payload)
            if fixed:
                self._fixed.add(each)
                self._prologue.append(instruction)
            else:
                self._scopes[-1].append(each)
                self._body.append(instruction)
        return self._placed[root]

    def finish(self) -> Program:
        # Results refer to the recorder; dropping them frees the graph without waiting for the collector.
        self._placed, self._scopes = {}, []
        return (*self._prologue, *self._body)


def _unmasked(loop: list[Instruction], mask: int, targets: Iterator[int]) -> list[Instruction]:
    """A loop in which the lanes outside `mask` run along, and get their variables back at its end.

    That spares a blend at each assignment. Stores, calls, faults and looks across lanes keep their masks.
    """
    # These reads have no mask, so a lane that ran along could take them out of range.
    if any(each.operation in ("element", "captured") and each.varying for each in loop):
        return loop
    own = {each.target: each for each in loop}
    variables: dict[int, Instruction] = {}
    body = []
    for each in loop:
        if each.operation == "set" and each.operands[0] not in own:
            slot, new = each.operands[0], own.get(each.operands[1])
            if new is not None and new.operation == "where" and new.operands[0] == mask:
                variables[slot], each = new, each._replace(operands=(slot, new.operands[1]))
        body.append(each)
    before, after = [], []
    for slot, choice in variables.items():
        saved, reached = (Instruction(next(targets), "get", (slot,), choice.kind, True, None) for _ in "12")
        kept = choice._replace(target=next(targets), operands=(mask, reached.target, saved.target))
        before.append(saved)
        after += [reached, kept, Instruction(next(targets), "set", (slot, kept.target), BOOL, False, None)]
    return [*before, *body, *after]


def recorder() -> Recorder:
    return _current.get()


def record(describe: Callable[[], object]) -> Program:
    """Run a kernel's Python function once, and return what it asked for."""
    token, collecting = _current.set(Recorder()), gc.isenabled()
    gc.disable()  # A long kernel's nodes all stay alive, and searching them would add half to the time.
    try:
        describe()
        return recorder().finish()
    finally:
        _current.reset(token)
        if collecting:
            gc.enable()
