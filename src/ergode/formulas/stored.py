"""Array parameters and data as formulas see them, and indexing by a value that is not known yet."""

import copy
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from ergode.engine import arrays, lazy
from ergode.engine.expression import BOOL, FLOAT, Expression, cast, element, kind_of, where
from ergode.engine.functions import floor, pick
from ergode.engine.selections import Selection, has_unknown_ends, within
from ergode.formulas import failures


def position_in(index: Any, length: int, name: str) -> Expression:
    """An index as a position that is always safe to read. One out of range is reported as a failure."""
    index = cast(index, FLOAT)
    if index.is_constant and index.payload.is_integer() and -length <= index.payload < length:
        return cast(index.payload % length)
    valid = (index >= -length) & (index < length) & (index == floor(index))
    message = (
        f"index {{:g}} is out of range for {name}, whose indices are the whole numbers 0 to {length - 1}"
    )
    if valid.equals(False):
        raise IndexError(message.format(index.payload))
    if not valid.is_constant:
        failures.report([failures.Failure(~valid, message, index)])
    return where(valid, where(index < 0, index + length, index), 0.0)


def _selection(values: np.ndarray, key: slice) -> Selection:
    if values.ndim != 1:
        raise TypeError("only a vector can have a slice whose ends vary")
    for end in (key.start, key.stop):
        if isinstance(end, Expression):
            failures.report(
                [failures.Failure(end != floor(end), "a slice ends at {:g}, which is not whole", end)]
            )
    return Selection(arrays.wrap(values), within(key, np.arange(len(values))))


def _is_unknown(key: Any) -> bool:
    return isinstance(key, StoredArray) or arrays.is_symbolic(key) or has_unknown_ends(key)


def _rows(values: Any, indices: Any, rest: list[Any]) -> Any:
    """`values[indices, *rest]`. As in NumPy, further arrays of indices go in step with the first."""
    indices = arrays.plain(indices)
    if any(kind_of(each) is BOOL for each in indices.flat):
        raise TypeError("a condition cannot pick entries; write where(condition, values, 0)")
    if indices.size * math.prod(values.shape[1 + len(rest) :]) > arrays.MOST_TRACED_ENTRIES:
        raise TypeError("the indices pick too many entries to trace one by one")
    others = [
        np.broadcast_to(arrays.plain(each), indices.shape) if np.ndim(each) else [each] * len(indices)
        for each in rest
    ]
    return arrays.wrap(
        arrays.plain([spelled_out(take(values, key)) for key in zip(indices, *others, strict=True)])
    )


def take(values: Any, key: Any) -> Any:
    """`values[key]` for any array of a formula, where the indices may be expressions."""
    if isinstance(values, StoredArray | lazy.LazyArray | lazy.Known):
        return values[key]
    if any(
        isinstance(each, lazy.LazyArray | lazy.Known) for each in (key if isinstance(key, tuple) else [key])
    ):
        return lazy.as_lazy(values)[key]
    if np.ndim(values) == 0:
        raise TypeError("a single number cannot be indexed")
    values, (first, *rest) = arrays.plain(values), key if isinstance(key, tuple) else (key,)
    if has_unknown_ends(first) and not rest:
        return _selection(values, first)
    if isinstance(first, slice):
        rows = [take(row, tuple(rest)) for row in values[first]] if rest else values[first]
        return arrays.wrap(arrays.plain(rows))
    if np.ndim(first):
        return _rows(values, first, rest)
    position = position_in(first, len(values), "the array")
    if position.is_constant:
        row = arrays.wrap(values[int(position.payload)])
    else:
        columns = values.reshape(len(values), -1).T
        picked = [pick(position, [cast(entry, FLOAT) for entry in column]) for column in columns]
        row = arrays.wrap(arrays.plain(picked).reshape(values.shape[1:]))
    return take(row, tuple(rest)) if rest else row


class StoredArray(np.lib.mixins.NDArrayOperatorsMixin):
    """An array that kernels read from a buffer, so that new values compile nothing.

    Indexing reads just the entries asked for. Any other use spells out all of them.
    """

    def __init__(self, name: str, buffer: str, shape: tuple[int, ...], offset: Any = 0.0) -> None:
        self.name, self.buffer, self.shape, self._offset = name, buffer, shape, offset
        self.size, self.ndim = math.prod(shape), len(shape)

    def __len__(self) -> int:
        return self.shape[0]

    def __iter__(self) -> Iterator[Any]:
        return iter(self.entries())

    def __getitem__(self, key: Any) -> Any:
        first, *rest = key if isinstance(key, tuple) else (key,)
        if not isinstance(first, Expression | int | float | np.number):
            if not any(map(_is_unknown, (first, *rest))):
                return self._entries_at(np.arange(self.size).reshape(self.shape)[key])
            return _rows(self, first, rest) if np.ndim(first) else take(self.entries(), key)
        offset = self._offset + position_in(first, len(self), self.name) * math.prod(self.shape[1:])
        row = self._row(offset) if self.ndim > 1 else self._entry(offset)
        return take(row, tuple(rest)) if rest else row

    def entry_at(self, position: Any) -> Expression:
        """An entry by its flat position, which must be in range in every lane."""
        return self._entry(self._offset + position)

    def _entry(self, offset: Any) -> Expression:
        return element(self.buffer, offset)

    def _row(self, offset: Any) -> "StoredArray":
        row = copy.copy(self)
        StoredArray.__init__(row, self.name, self.buffer, self.shape[1:], offset)
        return row

    def entries(self) -> Any:
        self._require_few(self.size)
        return self._entries_at(np.arange(self.size).reshape(self.shape))

    def _require_few(self, count: int) -> None:
        if count > arrays.MOST_TRACED_ENTRIES:
            raise TypeError(f"{count:,} entries of {self.name} are too many to trace one by one")

    def _entries_at(self, positions: np.ndarray) -> Any:
        self._require_few(positions.size)
        first = cast(self._offset)
        first = first.payload if first.is_constant else first  # Plain numbers add many times faster.
        flat = arrays.plain([self._entry(first + position) for position in positions.ravel().tolist()])
        return arrays.wrap(flat.reshape(positions.shape))

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return np.asarray(self.entries(), dtype)

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **options: Any) -> Any:
        if any(isinstance(each, StoredArray) for each in options.get("out", ())):
            raise TypeError(f"{self.name} is read-only")
        return getattr(ufunc, method)(*map(spelled_out, inputs), **options)

    def __array_function__(self, function: Any, _types: Any, arguments: Any, options: Any) -> Any:
        return function(
            *map(spelled_out, arguments), **{key: spelled_out(each) for key, each in options.items()}
        )

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self.entries(), name)


class FixedArray(StoredArray):
    """Data that traced formulas see as numbers, so that NumPy does once whatever involves data alone.

    Only a function that cannot be traced reads the buffer.
    """

    def __init__(self, name: str, buffer: str, numbers: np.ndarray) -> None:
        super().__init__(name, buffer, numbers.shape)
        self.numbers = numbers

    def _row(self, offset: Any) -> StoredArray:
        return StoredArray(self.name, self.buffer, self.shape[1:], offset)


def for_tracing(value: Any) -> Any:
    """A named value as a formula gets it, which may then write to it without harm."""
    if isinstance(value, FixedArray):
        return value.numbers.copy().view(lazy.Known)
    return value.copy() if isinstance(value, np.ndarray | lazy.LazyArray) else value


def spelled_out(value: Any) -> Any:
    """The value with every stored array in it as an array of expressions."""
    if isinstance(value, list | tuple):
        return type(value)(map(spelled_out, value))
    return value.entries() if isinstance(value, StoredArray) else value
