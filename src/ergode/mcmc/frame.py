"""What step functions work with inside a kernel: one chain's rows of numbers, its stream and its formulas."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self

from ergode.engine.expression import INT, Expression, cast
from ergode.engine.functions import multiply_add
from ergode.engine.lanes import Scratch, Variable, argument, span
from ergode.engine.streams import Stream
from ergode.engine.sums import Captured, Loop, Lowering
from ergode.mcmc.unknowns import Layout

UNROLLED = 12


def each(count: int, body: Callable[[Any], object]) -> None:
    """`for index in range(count): body(index)`, as a loop unless it is short."""
    if count <= UNROLLED:
        for index in range(count):
            body(index)
    else:
        with span(0, count) as position:
            body(position)


def flag(name: str) -> Expression:
    return argument(name, INT) != 0


@dataclass(frozen=True)
class Rows:
    """A stretch of a lane's own memory."""

    scratch: Scratch
    size: int
    offset: Any = 0

    @classmethod
    def new(cls, size: int) -> Self:
        return cls(Scratch(size + 1), size)  # Normals come in pairs, and the last may need the spare row.

    def part(self, offset: Any, size: int) -> "Rows":
        return Rows(self.scratch, size, self.offset + offset)

    def __getitem__(self, index: Any) -> Expression:
        return self.scratch[self.offset + index]

    def __setitem__(self, index: Any, value: Any) -> None:
        self.scratch[self.offset + index] = value

    def assign(self, value: Callable[[Any], Any]) -> None:
        each(self.size, lambda index: self.__setitem__(index, value(index)))

    def copy(self, source: "Rows") -> None:
        self.assign(source.__getitem__)

    def dot(self, other: "Rows") -> Expression:
        total = Variable(0.0)

        def add(index: Any) -> None:
            total.value = multiply_add(self[index], other[index], total.value)

        each(self.size, add)
        return total.value

    def fill_with_normals(self, stream: Stream) -> None:
        with span(0, self.size, 2) as index:
            self[index], self[index + 1] = stream.normal_pair()


@dataclass(frozen=True)
class Frame:
    """`state` lasts from one launch to the next, and begins with the values of the unknowns."""

    layout: Layout
    state: Rows
    stream: Stream
    captured: dict[Captured, str]
    # Whether the step may reach far beyond its tuned width, where a NaN is only overflow.
    leaping: Any = False

    def at(self, point: Rows) -> Lowering:
        """Computes formulas at the values that `point` holds now."""
        offsets = {unknown.key: unknown.offset for unknown in self.layout}
        return Lowering(
            lambda key, index: point[offsets[key] + index] if key in offsets else None, self.captured
        )


@dataclass(frozen=True)
class Entries:
    """One or more formulas for each entry of an array, as a loop and the values that it needs."""

    loop: Loop
    arguments: tuple[Expression, ...]

    def run(
        self, lowering: Lowering, body: Callable[[Any, Sequence[Expression]], object], prepare: Any = list
    ) -> None:
        """Call `body(index, values)` for each entry. `prepare` may rewrite the lowered arguments first."""
        arguments = [cast(each) for each in prepare([lowering(each) for each in self.arguments])]

        def once(inner: Lowering, index: Expression) -> None:
            body(index, [inner(term) for term in self.loop.terms])

        lowering.run(self.loop, arguments, once)

    def run_in_turn(
        self, lowering: Lowering, body: Callable[[Any, Sequence[Expression]], object], prepare: Any = list
    ) -> None:
        """`run` with nothing computed ahead, so that each entry sees what `body` wrote for earlier ones."""
        with span(0, self.loop.length, interruptible=True) as index:
            arguments = [cast(each) for each in prepare([lowering(each) for each in self.arguments])]
            inner = lowering.inside(arguments, index)
            body(index, [inner(term) for term in self.loop.terms])
