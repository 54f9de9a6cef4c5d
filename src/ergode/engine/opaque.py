"""Functions that the engine can call but not look into."""

import abc
import uuid
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from ergode.engine.expression import FLOAT, Expression, cast, node


class Opaque(abc.ABC):
    """A pure function from real numbers, and whole read-only buffers, to `outputs` real numbers.

    It reports any failure as NaN.
    """

    def __init__(self, outputs: int, buffers: Sequence[str]) -> None:
        self.outputs, self.buffers = outputs, tuple(buffers)
        self._identity: Hashable = uuid.uuid4()  # Unlike an address, this survives the trip to a worker.

    @property
    def address(self) -> int | None:
        """Machine code for `function(table, columns, buffers)`, or None if only Python can run it.

        The table is float64 with one column for each lane. Its rows are a flag that is not 0 for the
        lanes that matter, then the inputs, then room for the outputs.
        """
        return None

    @abc.abstractmethod
    def compute(self, inputs: np.ndarray, buffers: Sequence[np.ndarray]) -> np.ndarray:
        """Map `(inputs, points)` to `(outputs, points)`."""

    def evaluate(self, inputs: Sequence[Any], values: Mapping[str, Any]) -> np.ndarray:
        """`compute` on arrays that broadcast."""
        shape = np.broadcast_shapes(*map(np.shape, inputs))
        table = np.empty((len(inputs), *shape))
        for row, given in enumerate(inputs):
            table[row] = given
        buffers = [values[name] for name in self.buffers]
        return self.compute(table.reshape(len(inputs), int(np.prod(shape))), buffers).reshape(
            self.outputs, *shape
        )

    def __call__(self, *inputs: Any) -> list[Expression]:
        call = node("call", tuple(cast(value, FLOAT) for value in inputs), FLOAT, self, varying=True)
        return [node("output", (call,), FLOAT, position) for position in range(self.outputs)]

    def __hash__(self) -> int:
        return hash(self._identity)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Opaque) and self._identity == other._identity
