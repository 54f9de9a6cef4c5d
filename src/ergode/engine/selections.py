"""Parts of a vector whose length depends on the unknowns, such as `y[:k]` and `y[z == 1]`."""

from typing import Any

import numpy as np

from ergode.engine.expression import Expression


class Selection(np.lib.mixins.NDArrayOperatorsMixin):
    """The entries of `values` at which `chosen` holds."""

    def __init__(self, values: Any, chosen: Any) -> None:
        self.values, self.chosen = values, chosen

    @property
    def size(self) -> Any:
        return np.sum(self.chosen)

    def sum(self) -> Any:
        return np.sum(np.where(self.chosen, self.values, 0.0))

    def mean(self) -> Any:
        return self.sum() / self.size

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        numbers = Expression | int | float | np.generic
        if (
            method != "__call__"
            or options
            or not all(each is self or isinstance(each, numbers) for each in inputs)
        ):
            return NotImplemented
        return Selection(ufunc(*(self.values if each is self else each for each in inputs)), self.chosen)

    def __array_function__(self, function: Any, _types: Any, arguments: Any, options: Any) -> Any:
        if function not in (np.sum, np.mean, np.size):
            return NotImplemented
        return (
            self.size if function is np.size else getattr(self, function.__name__)(*arguments[1:], **options)
        )

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        raise TypeError("An array whose length depends on the unknowns can only be summed.")


def has_unknown_ends(key: Any) -> bool:
    return isinstance(key, slice) and any(isinstance(end, Expression) for end in (key.start, key.stop))


def within(key: slice, places: Any) -> Any:
    """Which of the `places`, 0 to the length less one, a slice with unknown ends takes."""
    if key.step is not None:
        raise TypeError("A slice with unknown ends cannot be traced if it has a step.")
    start, stop = key.start if key.start is not None else 0, key.stop if key.stop is not None else len(places)
    start, stop = (end + (end < 0) * len(places) for end in (start, stop))
    return (places >= start) & (places < stop)
