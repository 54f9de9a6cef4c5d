"""The last tier: call a user's function as it is, on arrays where that agrees with single calls."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ergode.distributions import Distribution
from ergode.engine.opaque import Opaque
from ergode.formulas.branches import parameters_of
from ergode.formulas.scipy_laws import converted
from ergode.formulas.stored import StoredArray
from ergode.formulas.tracing import call_by_name

# Below this many points, checking an array call would cost what it saves.
_FEWEST_FOR_ARRAYS = 8


class Argument(NamedTuple):
    """Where one argument is found: in a buffer, or in the inputs from `row` on."""

    name: str
    shape: tuple[int, ...]
    whole: bool
    row: int
    buffer: int | None


def pieces_of(result: Any) -> list[Any]:
    """The numbers that a result consists of: a distribution's parameters, or the result itself."""
    return parameters_of(result) if isinstance(result, Distribution) else [result]


def flatten(result: Any) -> np.ndarray:
    if isinstance(result, float | int):  # NumPy would keep a very large integer as an object.
        return np.array([float(result)])
    return np.concatenate([np.ravel(piece).astype(float, casting="same_kind") for piece in pieces_of(result)])


class PythonFunction(Opaque):
    tier = "interpreter"

    def __init__(
        self,
        function: Callable[..., Any],
        arguments: Mapping[str, Any],
        positional: int,
        whole: Collection[str],
    ) -> None:
        self.function, self.positional = function, positional
        self.arguments: list[Argument] = []
        self.inputs: list[Any] = []
        buffers: list[str] = []
        for name, value in arguments.items():
            stored = isinstance(value, StoredArray)
            shape = getattr(value, "shape", ())
            self.arguments.append(
                Argument(name, shape, name in whole, len(self.inputs), len(buffers) if stored else None)
            )
            if stored:
                buffers.append(value.buffer)
            else:
                self.inputs.extend(value.flat if shape else [value])
        super().__init__(1, buffers)
        self.family: type | None = None
        self._takes_arrays = True
        self._takes_numbers = 0 < positional == len(arguments) and not any(
            each.shape for each in self.arguments
        )
        self._calls = 0

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "inputs": []}  # Workers need the function, not the graph around it.

    def call(self, point: Any, buffers: Sequence[np.ndarray]) -> Any:
        """The function's own result at one point, or at many along a last axis."""
        values = {}
        for name, shape, whole, row, buffer in self.arguments:
            if buffer is not None:
                value = buffers[buffer].reshape(shape)
            elif shape:
                value = np.array(point[row : row + math.prod(shape)]).reshape(*shape, *np.shape(point[0]))
            else:
                value = point[row]
            values[name] = _as_integers(value) if whole else value
        return converted(call_by_name(self.function, values, self.positional))

    def _at_point(self, point: list[float], buffers: Sequence[np.ndarray]) -> Any:
        try:
            result = self.call(point, buffers)
            if self.outputs == 1 and isinstance(result, float | int):
                return float(result)
            if isinstance(result, Distribution) and type(result) is not self.family:
                return math.nan
            return flatten(result).reshape(self.outputs) if self.outputs > 1 else flatten(result).item()
        except Exception:  # Whoever meets the NaN calls again, to tell the user what was raised.
            return math.nan

    @np.errstate(all="ignore")
    def compute(self, inputs: np.ndarray, buffers: Sequence[np.ndarray]) -> np.ndarray:
        if self._takes_arrays and len(inputs) and inputs.shape[1] >= _FEWEST_FOR_ARRAYS:
            together = self._on_arrays(inputs, buffers)
            if together is not None:
                return together
            self._takes_arrays = False
        return self._one_by_one(inputs, buffers)

    def _one_by_one(self, inputs: np.ndarray, buffers: Sequence[np.ndarray]) -> np.ndarray:
        is_simple = self._takes_numbers and self.outputs == 1 and self.family is None
        if is_simple and (quick := self._in_turn(inputs)) is not None:
            return quick[None]
        results = np.empty((inputs.shape[1], self.outputs))
        for position, point in enumerate(inputs.T.tolist()):
            results[position] = self._at_point(point, buffers)
        return results.T

    def _in_turn(self, inputs: np.ndarray) -> np.ndarray | None:
        """The quick way for a function from numbers to a number. Any trouble is left to `_at_point`."""
        rows = zip(self.arguments, inputs.tolist(), strict=True)
        columns = [map(_as_integers, row) if each.whole else row for each, row in rows]
        try:
            results = np.array(list(map(self.function, *columns)))
        except Exception:
            return None
        return (
            results.astype(float, copy=False) if results.ndim == 1 and results.dtype.kind in "biuf" else None
        )

    def _on_arrays(self, inputs: np.ndarray, buffers: Sequence[np.ndarray]) -> np.ndarray | None:
        points = inputs.shape[1]
        try:
            result = self.call(inputs.copy(), buffers)
            if isinstance(result, Distribution):
                result = [np.broadcast_to(piece, points) for piece in pieces_of(result)]
            together = np.asarray(result).astype(float, casting="same_kind").reshape(self.outputs, points)
        except Exception:
            return None
        # Checked at every call: `x - x.mean()` agrees for as long as all paths are at their start.
        self._calls += 1
        varied = inputs[self._calls % len(inputs)]
        # Arrays of integers wrap where Python's own do not, and first at the largest count.
        counts = (inputs[each.row] for each in self.arguments if each.whole and each.buffer is None)
        largest = {int(abs(row).argmax()) for row in counts}
        positions = list({varied.argmin(), varied.argmax(), self._calls % points, *largest})
        alone = self._one_by_one(inputs.take(positions, axis=1), buffers)
        found = together.take(positions, axis=1)
        agree = found.tolist() == alone.tolist() or np.allclose(found, alone, 1e-10, atol=0, equal_nan=True)
        return together if agree else None

    def complaint(self, point: list[float], buffers: Sequence[np.ndarray]) -> str | None:
        """What goes wrong in plain Python at this point, if anything."""
        try:
            with np.errstate(all="ignore"):
                result = self.call(point, buffers)
                size = flatten(result).size if result is not None else 0
        except Exception as error:
            return f"it raised {type(error).__name__}: {error}"
        if size != self.outputs or (isinstance(result, Distribution) and type(result) is not self.family):
            return f"it returned {result!r}, which is not of the kind or shape that it returns elsewhere"
        return None


def _as_integers(value: Any) -> Any:
    """Counts and indices arrive as integers, if that is what they still are."""
    if isinstance(value, float):
        return int(value) if value.is_integer() else value
    return value.astype(np.int64) if (value == np.rint(value)).all() and np.isfinite(value).all() else value
