"""Sums that stay loops, so that the code for a likelihood does not grow with its data.

A "sum" node's arguments are the parts of its term that do not depend on the index, and its payload is a
`Loop` that holds the rest. A "captured" node reads an array of numbers that a formula closed over.
`graph.evaluate` knows both, and `Lowering` writes them into a kernel.
"""

import hashlib
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ergode.engine import graph
from ergode.engine.expression import (
    DTYPES,
    FLOAT,
    INT,
    Expression,
    Kind,
    cast,
    element,
    node,
    rebuild,
    symbol,
)
from ergode.engine.lanes import Variable, span

INDEX = "#"
_unique = itertools.count()
# Roughly, in additions.
_COSTS = {"constant": 0, "divide": 4, "sqrt": 4, "call": 2000, "power": 60, "gammaln": 80}
_COSTS |= dict.fromkeys(("exp", "expm1", "log", "log1p", "sin", "cos", "tanh", "erf", "erfc"), 25)


@dataclass(frozen=True)
class Captured:
    """A flat array, equal to any other with the same contents."""

    contents: bytes
    kind: Kind

    @property
    def array(self) -> np.ndarray:
        return np.frombuffer(self.contents, DTYPES[self.kind])

    @property
    def digest(self) -> str:
        return hashlib.sha256(self.contents).hexdigest()[:32]

    def evaluate(self, arguments: Sequence[Any], _values: Mapping[str, Any]) -> Any:
        return self.array[arguments[0]]

    def __repr__(self) -> str:
        return f"{len(self.array)} numbers, {self.digest}"


class Loop:
    """Terms in the symbol "#", which runs up to `length`, and in "#0", "#1", ... for the arguments."""

    def __init__(self, terms: Sequence[Expression], length: int) -> None:
        self.terms, self.length = tuple(terms), length
        self._identity = (length, *map(id, self.terms))

    def __hash__(self) -> int:
        return hash(self._identity)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Loop) and self._identity == other._identity

    def evaluate(self, arguments: Sequence[Any], values: Mapping[str, Any]) -> Any:
        """The sum of the first term. The index runs along a new last axis."""
        inner = {f"#{place}": np.asarray(value)[..., None] for place, value in enumerate(arguments)}
        terms = graph.evaluate(self.terms[:1], {**values, **inner, INDEX: np.arange(self.length)})[0]
        return np.broadcast_to(terms, (*np.shape(terms)[:-1], self.length)).sum(axis=-1)


def loop_over(
    length: int, terms: Callable[[Expression], Iterable[Any]]
) -> tuple[Loop, tuple[Expression, ...]]:
    """The loop that computes `terms(index)`, and the values that it needs from outside."""
    index = symbol(f"#index {next(_unique)}", INT)
    roots = [cast(term, FLOAT) for term in terms(index)]
    inside: dict[Expression, Expression] = {index: symbol(INDEX, INT)}
    outside: dict[Expression, Expression] = {}

    def seen_inside(each: Expression) -> Expression:
        if each in inside or each.is_constant:
            return inside.get(each, each)
        return outside.setdefault(each, symbol(f"#{len(outside)}", each.kind))

    for each in graph.walk(roots):
        if any(argument in inside for argument in each.arguments):
            inside[each] = rebuild(each, tuple(map(seen_inside, each.arguments)))
    return Loop([seen_inside(root) for root in roots], length), tuple(outside)


def sum_over(length: int, term: Callable[[Expression], Any]) -> Expression:
    loop, arguments = loop_over(length, lambda index: [term(index)])
    return node("sum", arguments, FLOAT, loop)


def cost(roots: Iterable[Expression]) -> int:
    """About how many additions take as long as these expressions."""
    return sum(
        each.payload.length * cost(each.payload.terms)
        if each.operation == "sum"
        else _COSTS.get(each.operation, 1)
        for each in graph.walk(roots)
    )


def reads(roots: Iterable[Expression], buffer: str) -> bool:
    """Whether these expressions, or the sums in them, take an entry of the buffer."""
    return any(
        reads(each.payload.terms, buffer)
        if each.operation == "sum"
        else each.operation == "element" and each.payload == buffer
        for each in graph.walk(roots)
    )


class Lowering:
    """Inside a kernel: turns expressions with sums into statements, and reads their unknowns at once.

    `read(name, index)` gives an entry of a named value, or None if that is one of the kernel's buffers.
    `captured` gathers the further buffers that the kernel must be given.
    """

    def __init__(
        self,
        read: Callable[[str, Any], Expression | None],
        captured: dict[Captured, str],
        symbols: Mapping[str, Expression] | None = None,
    ) -> None:
        self.read, self._captured, self._symbols = read, captured, symbols or {}
        self._done: dict[Expression, Expression] = {}

    def __call__(self, root: Any) -> Expression:
        root = cast(root)
        for each in graph.walk([root], self._done):
            self._done[each] = self._lowered(each, tuple(self._done[argument] for argument in each.arguments))
        return self._done[root]

    def _lowered(self, each: Expression, arguments: tuple[Expression, ...]) -> Expression:
        found = None
        if each.operation == "symbol":
            found = (
                self._symbols[each.payload] if each.payload in self._symbols else self.read(each.payload, 0)
            )
        elif each.operation == "element":
            found = self.read(each.payload, arguments[0])
        elif each.operation == "captured":
            name = self._captured.setdefault(each.payload, f"captured {len(self._captured)}")
            found = element(name, arguments[0], each.kind)
        elif each.operation == "sum":
            total = Variable(0.0)

            def add(inner: Lowering, _index: Expression) -> None:
                total.value += inner(each.payload.terms[0])

            self.run(each.payload, arguments, add)
            found = total.value
        return rebuild(each, arguments) if found is None else found

    def run(
        self, loop: Loop, arguments: Sequence[Expression], body: Callable[["Lowering", Expression], None]
    ) -> None:
        """Call `body(lowering, index)` inside a loop. The arguments are lowered already."""
        # Passing through a variable computes each before the loop, and not in every round.
        held = [Variable(each, not each.varying).value for each in arguments]
        with span(0, loop.length) as index:
            body(self.inside(held, index), index)

    def inside(self, arguments: Sequence[Expression], index: Expression) -> "Lowering":
        """For the terms of a loop, in one of its rounds."""
        symbols = {f"#{at}": each for at, each in enumerate(arguments)}
        return Lowering(self.read, self._captured, {**symbols, INDEX: index})
