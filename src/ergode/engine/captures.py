"""Arrays and tables that a log density closes over, made as fit for tracing as those passed as data."""

from typing import Any

import numpy as np

from ergode.engine import arrays
from ergode.engine.lazy import Known


class _Column(Known):
    """Stands in for a pandas Series. Where the two differ, the trace fails its check and is not used."""

    @property
    def values(self) -> Known:
        return self.view(Known)

    def to_numpy(self, dtype: Any = None) -> np.ndarray:
        return self.values if dtype is None else self.values.astype(getattr(dtype, "__wrapped__", dtype))


class _Table:
    """Stands in for a DataFrame."""

    def __init__(self, frame: Any) -> None:
        self._frame = frame

    def __getitem__(self, key: Any) -> Any:
        return stand_in(self._frame[key])

    def __getattr__(self, name: str) -> Any:
        return stand_in(getattr(self._frame, name))

    def __len__(self) -> int:
        return len(self._frame)

    def __matmul__(self, other: Any) -> Any:
        return self.values @ other


def stand_in(value: Any) -> Any:
    """What replaces a captured value while a log density is traced: itself, if nothing does."""
    if arrays.deferring.get() is None:
        return value
    kind = type(value)
    if kind is dict:
        return {key: each if type(each) is dict else stand_in(each) for key, each in value.items()}
    of_pandas = kind.__module__.partition(".")[0] == "pandas"
    if of_pandas and kind.__name__ == "DataFrame":
        return _Table(value)
    if kind is np.ndarray or (of_pandas and kind.__name__ == "Series"):
        numbers = np.asarray(value)
        if numbers.dtype.kind in "biuf":
            return numbers.view(_Column if of_pandas else Known)
    return value
