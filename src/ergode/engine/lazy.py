"""Arrays that are a rule for their entries. Sums over them become loops, and all else stays symbolic.

What has no such form spells out the entries, and goes on as an ordinary array of expressions.
"""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence, Sized
from typing import Any, TypeVar

import numpy as np

from ergode.engine import arrays, functions
from ergode.engine.arrays import SHORT
from ergode.engine.expression import BOOL, FLOAT, INT, Expression, cast, element, kind_of, node, where
from ergode.engine.lazy_functions import FUNCTIONS, MOVES
from ergode.engine.selections import Selection, has_unknown_ends, within
from ergode.engine.sums import Captured, sum_over

Index = tuple[Any, ...]
Items = TypeVar("Items", bound=Sized)

# A Python loop with more rounds than this is quicker to compile as a loop, by Numba.
_MOST_UNROLLED_ROUNDS = 1000
# Products in one round of an inner product, whose additions would otherwise wait for one another.
_STRIDE = 4


@contextlib.contextmanager
def looping() -> Iterator[None]:
    """Formulas traced in this block treat long arrays of numbers lazily."""
    token = arrays.deferring.set(LazyArray)
    try:
        yield
    finally:
        arrays.deferring.reset(token)


def unrollable(items: Items) -> Items:
    if arrays.deferring.get() and len(items) > _MOST_UNROLLED_ROUNDS:
        raise TypeError(f"A loop of {len(items)} rounds is too long to trace.")
    return items


def flat_index(index: Index, shape: tuple[int, ...]) -> Any:
    position: Any = 0
    for part, length in zip(index, shape, strict=True):
        position = position * length + part
    return position


def _is_fixed(index: Index) -> bool:
    return not any(isinstance(part, Expression) for part in index)


class LazyArray(arrays.Deferred, np.lib.mixins.NDArrayOperatorsMixin):
    """`at(index)` gives an entry. The index is a tuple of integers or INT expressions, all in range."""

    dtype = np.dtype(float)

    def __init__(self, shape: Sequence[int], rule: Callable[[Index], Any]) -> None:
        self.shape, self.size, self.ndim = tuple(shape), math.prod(shape), len(shape)
        known: dict[Any, tuple[Index, Any]] = {}

        def at(index: Index) -> Any:
            # By identity, since `==` on expressions builds a comparison. Keeping the index keeps that valid.
            key = tuple((id(part),) if isinstance(part, Expression) else part for part in index)
            if key not in known:
                known[key] = index, rule(index)
            return known[key][1]

        self.at = at

    def at_flat(self, position: Any) -> Any:
        index: list[Any] = []
        for length in self.shape[:0:-1]:
            position, index = position // length, [position % length, *index]
        return self.at((position, *index) if self.shape else ())

    def entries(self) -> Any:
        if self.size > arrays.MOST_TRACED_ENTRIES:
            raise TypeError(f"An array of {self.size} entries is too long to spell out.")
        result = np.empty(self.shape, object)
        for index in np.ndindex(self.shape):
            result[index] = self.at(index)
        return arrays.wrap(result)

    def copy(self) -> LazyArray:
        return LazyArray(self.shape, self.at)

    def broadcast(self, shape: tuple[int, ...]) -> LazyArray:
        own, at = self.shape, self.at
        if np.broadcast_shapes(own, shape) != shape:
            raise ValueError(f"the shape {own} does not broadcast to {shape}")
        skipped = len(shape) - len(own)
        return LazyArray(
            shape,
            lambda index: at(tuple(0 if n == 1 else i for i, n in zip(index[skipped:], own, strict=True))),
        )

    @classmethod
    def mapped(cls, function: Callable[..., Any], *values: Any) -> Any:
        operands = [as_lazy(value) for value in values]
        shape = np.broadcast_shapes(*(each.shape for each in operands))
        rules = [each.at if each.shape == shape else each.broadcast(shape).at for each in operands]
        result = LazyArray(shape, lambda index: function(*(rule(index) for rule in rules)))
        # An entry may be made several times, for different indices, and a draw must be made only once.
        if not result.size or getattr(result.at((0,) * len(shape)), "operation", None) == "draw":
            return arrays.each_entry(function, *values)
        return result

    @classmethod
    def product(cls, left: Any, right: Any) -> Any:
        left, right = as_lazy(left), as_lazy(right)
        if not (1 <= left.ndim <= 2 and 1 <= right.ndim <= 2):
            raise TypeError("Only products of vectors and matrices can be traced.")
        if left.shape[-1] != len(right):
            raise ValueError(f"the shapes {left.shape} and {right.shape} do not fit in a matrix product")
        length, split, row, column = len(right), left.ndim - 1, left.at, right.at

        def entry(index: Index) -> Expression:
            def over(places: Sequence[Any]) -> Expression:
                lefts = [row((*index[:split], place)) for place in places]
                return arrays.inner(lefts, [column((place, *index[split:])) for place in places])

            if length <= SHORT:
                return over(range(length))
            rounds = length // _STRIDE
            looped = sum_over(rounds, lambda at: over([at * _STRIDE + step for step in range(_STRIDE)]))
            return looped + over(range(rounds * _STRIDE, length))

        return _array_or_entry(left.shape[:-1] + right.shape[1:], entry)

    def reduced(self, name: str, axis: Any = None, keepdims: bool = False) -> Any:
        """The reduction by the ufunc of this name."""
        axes = np.lib.array_utils.normalize_axis_tuple(range(self.ndim) if axis is None else axis, self.ndim)
        result: Any = self
        unrolled = 1
        for each in sorted(axes, reverse=True):
            unrolled *= self.shape[each]
            result = result._along(name, each, looped=unrolled > SHORT // 2)
        if keepdims:
            return as_lazy(result).rearranged(lambda values: np.expand_dims(values, axes))
        return result

    def _along(self, name: str, axis: int, looped: bool) -> Any:
        length, at = self.shape[axis], self.at

        def entry(index: Index) -> Any:
            def term(place: Any) -> Any:
                return at((*index[:axis], place, *index[axis:]))

            if looped and name == "add":
                return sum_over(length, term)
            if looped and name == "logical_or":
                return sum_over(length, lambda place: cast(term(place), BOOL)) > 0
            if looped and name == "logical_and":
                return sum_over(length, lambda place: cast(term(place), BOOL)) == length
            return arrays.combine(name, [term(place) for place in unrollable(range(length))])

        return _array_or_entry(self.shape[:axis] + self.shape[axis + 1 :], entry)

    def rearranged(self, move: Callable[[np.ndarray], Any]) -> Any:
        """Any NumPy operation that only moves entries: it is applied to their indices."""
        grids = np.indices(self.shape, sparse=True)
        moved = [np.asarray(move(np.broadcast_to(grid, self.shape))) for grid in grids]
        shape, at = (moved[0] if moved else move(np.zeros(()))).shape, self.at
        rules = [_index_rule(each) for each in moved]
        return _array_or_entry(shape, lambda index: at(tuple(rule(index) for rule in rules)))

    def __getitem__(self, key: Any) -> Any:
        parts = tuple(map(_whole_if_known, key if isinstance(key, tuple) else (key,)))
        if self.ndim == len(parts) == 1 and has_unknown_ends(key):
            return Selection(self.copy(), within(key, as_lazy(np.arange(len(self)))))
        if self.ndim == len(parts) == 1 and _is_unknown_mask(key, self.shape):
            return Selection(self.copy(), as_lazy(key).copy())
        if any(map(arrays.is_symbolic, parts)):
            return self._at_unknown(parts)
        if len(parts) == self.ndim and all(map(_is_position, parts, self.shape)):
            return self.at(parts)
        return self.rearranged(lambda values: values[parts])

    def _at_unknown(self, parts: Index) -> Any:
        """Leading indices that are expressions. One out of range gives NaN."""
        if len(parts) > self.ndim or any(
            part is None or isinstance(part, slice | type(...)) for part in parts
        ):
            raise TypeError("An unknown index cannot be traced beside a slice.")
        shape = np.broadcast_shapes(*(as_lazy(part).shape for part in parts))
        rules, lengths, at = [as_lazy(part).broadcast(shape).at for part in parts], self.shape, self.at
        if any(kind_of(rule((0,) * len(shape))) is BOOL for rule in rules):
            raise TypeError("A mask that depends on the unknowns cannot be traced.")

        def entry(index: Index) -> Expression:
            valid, places = cast(True), []
            for rule, length in zip(rules, lengths, strict=False):
                place = cast(rule(index[: len(shape)]), FLOAT)
                fits = (place >= -length) & (place < length) & (place == functions.floor(place))
                valid &= fits
                places.append(cast(where(fits, where(place < 0, place + length, place), 0.0), INT))
            return where(valid, cast(at((*places, *index[len(shape) :])), FLOAT), np.nan)

        return _array_or_entry(shape + lengths[len(parts) :], entry)

    def __setitem__(self, key: Any, value: Any) -> None:
        entries = self.entries()
        entries[key] = value
        self.at = as_lazy(entries).at

    def __len__(self) -> int:
        return self.shape[0]

    def __iter__(self) -> Iterator[Any]:
        return (self[place] for place in unrollable(range(len(self))))

    def __bool__(self) -> bool:
        return bool(self.entries())

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return np.asarray(self.entries(), dtype)

    def __array_ufunc__(
        self, ufunc: np.ufunc, method: str, *inputs: Any, out: Any = None, **options: Any
    ) -> Any:
        name = ufunc.__name__
        if any(hasattr(each, "as_draw") for each in inputs):
            return NotImplemented
        if method == "__call__" and not options and name == "matmul":
            result = self.product(*inputs)
        elif method == "__call__" and not options and name in arrays.ELEMENTWISE:
            result = arrays.elementwise(arrays.ELEMENTWISE[name], *inputs)
        elif method == "reduce" and name in arrays.ELEMENTWISE and options.pop("dtype", None) is None:
            result = self.reduced(name, **{"axis": 0, **options})
        elif method == "outer":
            result = ufunc(as_lazy(inputs[0])[(..., *[None] * np.ndim(inputs[1]))], inputs[1], **options)
        else:
            result = getattr(ufunc, method)(*map(_spelled, inputs), **options)
        if out is not None and isinstance(out[0], LazyArray):
            out[0].at = as_lazy(result).broadcast(out[0].shape).at
        elif out is not None:
            out[0][...] = _spelled(result)
        return result if out is None else out[0]

    def __array_function__(self, function: Any, _types: Any, arguments: Any, options: Any) -> Any:
        if function in MOVES and isinstance(arguments[0], LazyArray):
            return arguments[0].rearranged(lambda values: function(values, *arguments[1:], **options))
        if function in _FUNCTIONS:
            return _FUNCTIONS[function](*arguments, **options)
        return function(*map(_spelled, arguments), **{key: _spelled(each) for key, each in options.items()})

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(name)
        if name == "T":
            return self.rearranged(np.transpose)
        if name in ("reshape", "ravel", "flatten", "transpose", "squeeze", "swapaxes"):
            return lambda *given, **options: self.rearranged(
                lambda each: getattr(each, name)(*given, **options)
            )
        if name == "astype":
            return functools.partial(_converted, self)
        if getattr(np, name, None) in _FUNCTIONS:
            return functools.partial(getattr(np, name), self)
        return getattr(self.entries(), name)


class Known(np.ndarray):
    """An array of numbers that also takes unknown indices, and whole ones that are stored as reals."""

    def __getitem__(self, key: Any) -> Any:
        parts = tuple(map(_whole_if_known, key if isinstance(key, tuple) else (key,)))
        if any(map(arrays.is_symbolic, parts)) or has_unknown_ends(key):
            return as_lazy(self)[key]
        return super().__getitem__(parts)

    def __iter__(self) -> Iterator[Any]:
        return iter(unrollable(np.asarray(self)))

    def __array_wrap__(self, result: Any, context: Any = None, return_scalar: bool = False) -> Any:
        return result.view(Known) if result.ndim else result.view(np.ndarray)[()]


def as_lazy(value: Any) -> LazyArray:
    if isinstance(value, LazyArray):
        return value
    if isinstance(value, Expression | int | float | np.generic):
        return LazyArray((), lambda _: value)
    array = np.array(value)
    if not arrays.holds_expressions(array):
        return _numbers(array.astype(float) if array.dtype == object else array, FLOAT)
    return LazyArray(
        array.shape,
        lambda index: (
            array[index]
            if _is_fixed(index)
            else functions.pick(flat_index(index, array.shape), [cast(each, FLOAT) for each in array.flat])
        ),
    )


def in_buffer(name: str, shape: tuple[int, ...]) -> LazyArray:
    return LazyArray(shape, lambda index: element(name, flat_index(index, shape)))


def _numbers(array: np.ndarray, kind: Any) -> LazyArray:
    if array.dtype.kind not in "biuf":
        raise TypeError(f"An array of {array.dtype} cannot be traced.")
    captured = functools.cache(
        lambda: Captured(array.astype(float if kind is FLOAT else np.int64).tobytes(), kind)
    )

    def entry(index: Index) -> Any:
        if _is_fixed(index):
            return array[index].item()
        value = node("captured", (cast(flat_index(index, array.shape), INT),), kind, captured())
        return value != 0 if array.dtype == bool else value

    return LazyArray(array.shape, entry)


def _index_rule(places: np.ndarray) -> Callable[[Index], Any]:
    """An array of indices as arithmetic where it is evenly spaced, and otherwise as a table."""
    steps = [np.diff(places, axis=axis) for axis in range(places.ndim)]
    if not places.size or any(step.size and (step != step.flat[0]).any() for step in steps):
        return _numbers(places, INT).at
    first, slopes = int(places.flat[0]), [int(step.flat[0]) if step.size else 0 for step in steps]
    return lambda index: sum(
        (part * slope for part, slope in zip(index, slopes, strict=True) if slope), first
    )


def _is_position(part: Any, length: int) -> bool:
    return type(part) is int and 0 <= part < length


def _is_unknown_mask(key: Any, shape: tuple[int, ...]) -> bool:
    return arrays.is_symbolic(key) and np.shape(key) == shape and kind_of(as_lazy(key).at((0,))) is BOOL


def _whole_if_known(part: Any) -> Any:
    if isinstance(part, Expression) and part.is_constant and part.kind is not BOOL:
        part = part.payload
    numbers = isinstance(part, float | np.floating | np.integer) or (
        isinstance(part, np.ndarray) and part.dtype == float
    )
    if numbers and np.all(part == np.floor(part)):
        return np.asarray(part).astype(np.int64) if np.ndim(part) else int(part)
    return part


def _array_or_entry(shape: tuple[int, ...], rule: Callable[[Index], Any]) -> Any:
    return LazyArray(shape, rule) if shape else cast(rule(()))


def _spelled(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return type(value)(map(_spelled, value))
    return value.entries() if isinstance(value, LazyArray) else value


def _converted(values: LazyArray, dtype: Any) -> Any:
    kind = np.dtype(dtype).kind
    return values != 0 if kind == "b" else +values if kind == "f" else np.trunc(values)


def _stack(layers: Sequence[Any], axis: int = 0) -> Any:
    shape = as_lazy(layers[0]).shape
    rules = [as_lazy(layer).broadcast(shape).at for layer in layers]

    def entry(index: Index) -> Any:
        if isinstance(index[0], Expression):
            return functions.pick(index[0], [cast(rule(index[1:]), FLOAT) for rule in rules])
        return rules[index[0]](index[1:])

    return LazyArray((len(rules), *shape), entry).rearranged(lambda each: np.moveaxis(each, 0, axis))


_FUNCTIONS = FUNCTIONS | {np.dot: LazyArray.product, np.stack: _stack}
