"""A vector of reals for each lane, in registers while it is short and in memory beyond that."""

from collections.abc import Callable
from typing import Any

from ergode.engine.lanes import Scratch, Variable, span


class Cells:
    """Indexed by Python integers, by the index that `each` supplies, and by any expression if `stored`."""

    def __init__(self, size: int, stored: bool) -> None:
        self.size = size
        self.scratch = Scratch(size) if stored else None
        self._variables = [] if stored else [Variable(0.0) for _ in range(size)]

    def __getitem__(self, index: Any) -> Any:
        return self._variables[index].value if self.scratch is None else self.scratch[index]

    def __setitem__(self, index: Any, value: Any) -> None:
        if self.scratch is None:
            self._variables[index].value = value
        else:
            self.scratch[index] = value

    def each(self, body: Callable[[Any], object], start: int = 0, stop: int | None = None) -> None:
        """Call `body(index)`: if stored, once inside a loop, so that the code stays short."""
        stop = self.size if stop is None else stop
        if self.scratch is None:
            for position in range(start, stop):
                body(position)
        elif start < stop:
            with span(start, stop) as index:
                body(index)

    def assign(self, value: Callable[[Any], Any]) -> None:
        self.each(lambda index: self.__setitem__(index, value(index)))
