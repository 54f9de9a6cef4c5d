"""Checks of the arguments that many calls share."""

import numbers
from typing import Any

import numpy as np


def whole_number(value: Any, name: str, least: int = 1) -> int:
    """Accept 100000 and 1e5 alike."""
    whole = isinstance(value, numbers.Real) and not isinstance(value, bool) and float(value).is_integer()
    if not whole or value < least:
        raise ValueError(f"{name} must be a whole number of at least {least}, not {value!r}.")
    return int(value)


def positive_number(value: Any, name: str) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not 0 < float(value) < np.inf:
        raise ValueError(f"{name} must be a finite number above 0, not {value!r}.")
    return float(value)


def increasing_times(times: Any, name: str = "times") -> np.ndarray:
    """One time or an increasing sequence, counted from 0, as a new float array."""
    try:
        given = np.atleast_1d(np.asarray(times))
        if given.dtype.kind in "mMc":
            raise TypeError
        values = given.astype(float)
    except (TypeError, ValueError):
        raise ValueError(f"{name} must be a number or a sequence of numbers, in model time.") from None
    if values.ndim != 1 or not values.size:
        raise ValueError(f"{name} must be one time or a sequence of them, but has shape {values.shape}.")
    valid = (values >= 0) & (values < np.inf)
    if not valid.all():
        at = int(valid.argmin())
        raise ValueError(f"{name}[{at}] is {values[at]:g}. Times are finite and counted from 0.")
    rising = values[1:] > values[:-1]
    if not rising.all():
        at = int(rising.argmin()) + 1
        raise ValueError(
            f"{name} must increase, but {name}[{at}] = {values[at]:g} follows {values[at - 1]:g}. "
            "Sort them and drop repeats, as numpy.unique does."
        )
    return values
