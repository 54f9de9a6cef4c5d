"""Inside a kernel: the increments of a process's Wiener processes."""

import itertools
from collections.abc import Sequence
from typing import Any

from ergode.engine.cells import Cells
from ergode.engine.expression import Expression, cast, element, where
from ergode.engine.functions import minimum, multiply_add
from ergode.engine.lanes import Scratch, Variable, span
from ergode.engine.streams import EarlyNormals, Stream
from ergode.formulas.noise import Noise

_MOST_IN_REGISTERS = 4
_MOST_MIXED_INLINE = 10
_ROWS_AT_ONCE = 8


class Wiener:
    """Vectors hold independent numbers, one for each Wiener process; `correlated` mixes them."""

    def __init__(self, noise: Noise) -> None:
        self._noise = noise
        # A loop of single steps is short enough for the processor to overlap one with the next.
        self.steps_at_once = 1 if len(noise) in (2, 4) else 2

    def vector(self) -> Cells:
        return Cells(len(self._noise), stored=len(self._noise) > _MOST_IN_REGISTERS)

    def fill(self, vectors: Sequence[Cells], stream: Stream | EarlyNormals) -> None:
        """With normals, in whole pairs. There must be a multiple of `steps_at_once` vectors."""

        def draw(index: Any) -> None:
            vectors[0][index], vectors[1][index] = stream.normal_pair()

        if self.steps_at_once == 2:
            vectors[0].each(draw)
            return
        for vector, index in itertools.product(vectors, range(0, len(self._noise), 2)):
            vector[index], vector[index + 1] = stream.normal_pair()

    def normals(self, stream: Stream | EarlyNormals) -> list[Cells]:
        """A vector for each of `steps_at_once` steps."""
        vectors = [self.vector() for _ in range(self.steps_at_once)]
        self.fill(vectors, stream)
        return vectors

    def signs(self, stream: Stream) -> Cells:
        """Plus or minus 1, evenly."""
        vector, bits = self.vector(), Variable(stream.bits())
        if vector.size > 64:
            vector.assign(lambda _: where(stream.bits() < 0, 1.0, -1.0))
        else:
            vector.assign(lambda index: where((bits.value << index) < 0, 1.0, -1.0))
        return vector

    def correlated(self, vector: Cells, scale: Any = 1.0) -> list[Expression]:
        mixed = self._noise.mixed if vector.size else []
        values = dict(zip(mixed, self._mix(vector, len(mixed)), strict=True))
        rest = iter(range(len(mixed), vector.size))
        return [(values[k] if k in values else vector[next(rest)]) * scale for k in range(vector.size)]

    def _mix(self, vector: Cells, size: int) -> list[Expression]:
        if size <= _MOST_MIXED_INLINE:
            inputs, rows = [vector[column] for column in range(size)], []
            for row in range(size):
                rows.append(cast(inputs[0] * element("mixing", row * size)))
                for column in range(1, row + 1):
                    rows[-1] = multiply_add(inputs[column], element("mixing", row * size + column), rows[-1])
            return rows
        result = Scratch(size + _ROWS_AT_ONCE)
        with span(0, size, _ROWS_AT_ONCE) as first:
            sums = [Variable(0.0) for _ in range(_ROWS_AT_ONCE)]
            starts = [
                Variable(minimum(first + row, size - 1) * size, uniform=True) for row in range(_ROWS_AT_ONCE)
            ]
            with span(0, minimum(first + _ROWS_AT_ONCE, size)) as index:
                for start, partial in zip(starts, sums, strict=True):
                    partial.value = multiply_add(
                        vector[index], element("mixing", start.value + index), partial.value
                    )
            for row, partial in enumerate(sums):
                result[first + row] = partial.value
        return [result[row] for row in range(size)]
