"""Arrays, lists and dicts in which a traced function looks up a variable, as in `rates[int(t)]`."""

import sys
from typing import Any

import numpy as np

from ergode.engine import arrays
from ergode.engine.expression import FLOAT, INT, Expression, cast, node, where
from ergode.engine.functions import clip, floor, isnan, minimum
from ergode.engine.sums import Captured
from ergode.formulas import failures
from ergode.formulas.stored import StoredArray, spelled_out

_MISSING = object()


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


def _varies(key: Any) -> bool:
    return any(map(_varies, key)) if isinstance(key, tuple) else isinstance(key, Expression)


def _matches(key: Any, known: Any) -> bool:
    if isinstance(key, tuple):
        return isinstance(known, tuple) and len(key) == len(known) and all(map(_matches, key, known))
    return bool(key == known)


class _Dict(dict[Any, Any]):
    def _known(self, key: Any) -> Any:
        """The key that an expression equals, with a branch for each."""
        return next((each for each in self if _matches(key, each)), _MISSING) if _varies(key) else key

    def __contains__(self, key: Any) -> bool:
        return super().__contains__(self._known(key))

    def get(self, key: Any, default: Any = None) -> Any:
        return super().get(self._known(key), default)

    def __getitem__(self, key: Any) -> Any:
        if (known := self._known(key)) is not _MISSING:
            return super().__getitem__(known)
        is_number = isinstance(key, Expression)
        message = "the dict has no key {:g}" if is_number else "the dict has no such key"
        failures.report([failures.Failure(cast(True), message, cast(key if is_number else 0, FLOAT))])
        return next(iter(self.values()))


def _stored(values: Any) -> StoredArray:
    return values if isinstance(values, StoredArray) else _Embedded(values)


def _count_below(knots: Any, x: Expression, inclusive: bool) -> Expression:
    """How many of the sorted knots are below x, by halving."""
    stored, count = _stored(knots), cast(0.0)
    for power in reversed(range(len(stored).bit_length())):
        ahead = minimum(count + 2**power, float(len(stored)))
        knot = stored.entry_at(ahead - 1)
        count = where((x < knot) if inclusive else (x <= knot), count, ahead)
    return count


def _piece(knots: Any, x: Expression, exact: bool = False) -> Expression:
    """Which stretch holds x, or is nearest to it. Unless `exact`, a knot may go to either side."""
    last = len(knots) - 1
    if (
        exact
        or isinstance(knots, StoredArray)
        or np.ptp(gaps := np.diff(np.asarray(knots))) >= 1e-11 * gaps[0]
    ):
        return clip(_count_below(knots, x, inclusive=True) - 1, 0.0, last - 1.0)
    return clip(where(isnan(x), 0.0, floor((x - knots[0]) / gaps.mean())), 0.0, last - 1.0)


def search_sorted(a: Any, v: Any, side: str = "left") -> Any:
    return arrays.elementwise(lambda x: _count_below(a, cast(x, FLOAT), side == "right"), v)


def interpolate(x: Any, xp: Any, fp: Any, left: Any = None, right: Any = None) -> Any:
    """`np.interp`, in a time that hardly grows with the table."""
    given = [np.asarray(each) for each in (xp, fp) if not isinstance(each, StoredArray)]
    if any(each.dtype.kind == "f" and not np.isfinite(each).all() for each in given):
        raise TypeError("a gap in the table would spread to the knot before it")
    if len(xp) <= arrays.MOST_COMPARED_KNOTS or any(map(arrays.is_symbolic, given)):
        return arrays.ARRAY_FUNCTIONS[np.interp](x, spelled_out(xp), spelled_out(fp), left, right)
    knots, levels, last = _stored(xp), _stored(fp), len(xp) - 1
    if not knots.shape == levels.shape == (last + 1,):
        raise TypeError("np.interp needs one value for each knot")
    left, right = levels[0] if left is None else left, levels[last] if right is None else right

    def at(point: Expression) -> Expression:
        row = _piece(xp, point := cast(point, FLOAT))
        start, end, low, high = (each.entry_at(row + step) for each in (knots, levels) for step in (0, 1))
        inside = low + (high - low) * ((point - start) / (end - start))
        beyond = where(point == knots[last], levels[last], right)
        return where(point < knots[0], left, where(point >= knots[last], beyond, inside))

    return arrays.elementwise(at, x)


def is_spline(value: Any) -> bool:
    """Whether this is a piecewise polynomial of SciPy's, such as a CubicSpline, with numbers for values."""
    kind = getattr(sys.modules.get("scipy.interpolate"), "PPoly", ())
    is_plain = isinstance(value, kind) and type(value).__module__.startswith("scipy.")
    return is_plain and value.c.ndim == 2 and value.x[0] < value.x[-1]


def spline_at(spline: Any, x: Any) -> Any:
    knots, (low, high) = _Embedded(spline.x), spline.x[[0, -1]]
    ends = np.polyval(spline.c, np.diff(spline.x))
    has_steps = not np.allclose(ends[:-1], spline.c[-1, 1:], rtol=0, atol=1e-12 * np.abs(ends).max())

    def at(point: Expression) -> Expression:
        point = cast(point, FLOAT)
        point = low + (point - low) % (high - low) if spline.extrapolate == "periodic" else point
        row = _piece(spline.x, point, has_steps)
        value, offset = cast(0.0), point - knots.entry_at(row)
        for coefficients in spline.c:
            value = value * offset + _Embedded(coefficients).entry_at(row)
        return value if spline.extrapolate else where((point < low) | (point > high), np.nan, value)

    return arrays.elementwise(at, x)


def indexable(value: Any, depth: int = 3) -> Any:
    """The same value, which also takes expressions as indices if it is an array, a list or a tuple."""
    kind = type(value)
    if kind is np.ndarray and value.dtype.kind in "biuf":
        return value.view(_Array)
    if kind is dict and depth:
        return _Dict({key: indexable(each, depth - 1) for key, each in value.items()})
    if kind in (list, tuple) and depth and len(value) <= arrays.MOST_TRACED_ENTRIES:
        return (_List if kind is list else _Tuple)(indexable(each, depth - 1) for each in value)
    return value
