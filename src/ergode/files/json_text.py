"""Values as strict JSON. Commands print it, so it avoids pandas and xarray, which are slow to import."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import orjson

_VALUES_A_PIECE = 1 << 18


def plain(value: Any) -> Any:
    """An attribute or a label in the types of JSON."""
    if hasattr(value, "items"):  # A mapping or a Series.
        return {str(key): plain(each) for key, each in value.items()}
    if hasattr(value, "dims"):  # A DataArray.
        value = value.values
    if hasattr(value, "tolist") and getattr(value, "dtype", np.dtype(object)).kind not in "mM":
        value = value.tolist()
    if isinstance(value, list | tuple | range):
        return [plain(each) for each in value]
    return value if value is None or isinstance(value, str | int | float) else str(value)


def pieces(value: Any) -> Iterator[bytes]:
    """JSON text, a little at a time, so that memory does not grow with the arrays in it."""
    if isinstance(value, Mapping):
        yield b"{"
        for position, (name, each) in enumerate(value.items()):
            yield b"," * (position > 0) + orjson.dumps(str(name)) + b":"
            yield from pieces(each)
        yield b"}"
    elif isinstance(value, np.ndarray) and value.size > _VALUES_A_PIECE:
        rows = _VALUES_A_PIECE // (value.size // len(value))
        for start in range(0, len(value), max(rows, 1)):
            yield b"," if start else b"["
            yield from [_dumped(value[start : start + rows])[1:-1]] if rows else pieces(value[start])
        yield b"]"
    else:
        yield _dumped(value)


def _dumped(value: Any) -> bytes:
    if isinstance(value, np.ndarray) and value.dtype.kind in "mM":
        value = value.astype(str if value.dtype.kind == "M" else np.int64)
    if (
        isinstance(value, np.ndarray)
        and value.dtype.kind in "biuf"
        and value.ndim
        and not np.isinf(value).any()
    ):
        return orjson.dumps(np.ascontiguousarray(value), option=orjson.OPT_SERIALIZE_NUMPY)
    return orjson.dumps(_strict(plain(value)))


def _strict(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _strict(each) for name, each in value.items()}
    if isinstance(value, list):
        return [_strict(each) for each in value]
    if isinstance(value, float):
        return f"{'-' * (value < 0)}Infinity" if math.isinf(value) else value
    return orjson.Fragment(str(value)) if type(value) is int else value  # A seed may pass 64 bits.
