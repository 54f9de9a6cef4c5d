"""Captured arrays and lists that a traced function indexes by a variable, as in `rates[int(t)]`."""

from typing import Any

import numpy as np

from ergode.engine import arrays
from ergode.engine.expression import FLOAT, INT, Expression, cast, node
from ergode.engine.sums import Captured
from ergode.formulas.stored import StoredArray


class _Embedded(StoredArray):
    """Numbers that become part of the kernel's code."""

    def __init__(self, values: Any) -> None:
        numbers = np.asarray(values)
        if numbers.dtype.kind not in "biuf" or not 0 < numbers.size <= arrays.MOST_TRACED_ENTRIES:
            raise TypeError("only a regular array of numbers, of modest size, can be indexed by a variable")
        super().__init__("the captured array", "", numbers.shape)
        self._contents = Captured(numbers.astype(float).tobytes(), FLOAT)
        self._logical = numbers.dtype == bool

    def _entry(self, offset: Any) -> Expression:
        place = cast(offset, INT)
        if place.is_constant:
            value = cast(self._contents.array[place.payload])
        else:
            value = node("captured", (place,), FLOAT, self._contents)
        return value != 0 if self._logical else value


class _Indexable:
    def __getitem__(self, key: Any) -> Any:
        if any(isinstance(part, Expression) for part in (key if isinstance(key, tuple) else [key])):
            return _Embedded(self)[key]
        found = super().__getitem__(key)  # type: ignore[misc]
        # A list stays the same object, since the function may write to it.
        return indexable(found) if isinstance(found, np.ndarray | tuple) else found


class _Array(_Indexable, np.ndarray):
    def __array_wrap__(self, result: Any, context: Any = None, return_scalar: bool = False) -> Any:
        return result.view(_Array) if result.ndim else result.view(np.ndarray)[()]


class _List(_Indexable, list[Any]):
    pass


class _Tuple(_Indexable, tuple[Any, ...]):
    pass


def indexable(value: Any, depth: int = 3) -> Any:
    """The same value, which also takes expressions as indices if it is an array, a list or a tuple."""
    kind = type(value)
    if kind is np.ndarray and value.dtype.kind in "biuf":
        return value.view(_Array)
    if kind is dict and depth:
        return {key: indexable(each, depth - 1) for key, each in value.items()}
    if kind in (list, tuple) and depth and len(value) <= arrays.MOST_TRACED_ENTRIES:
        return (_List if kind is list else _Tuple)(indexable(each, depth - 1) for each in value)
    return value
