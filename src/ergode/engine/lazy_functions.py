"""NumPy's functions on lazy arrays, written with the arrays' own reductions and moves."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ergode.engine import arrays


def _reduction(name: str) -> Callable[..., Any]:
    return lambda values, axis=None, keepdims=False: values.reduced(name, axis, keepdims)


def _mean(values: Any, axis: Any = None, keepdims: bool = False) -> Any:
    sums = values.reduced("add", axis, keepdims)
    return sums / (values.size // getattr(sums, "size", 1))


def _variance(values: Any, axis: Any = None, ddof: int = 0) -> Any:
    sums = np.sum((values - _mean(values, axis, keepdims=True)) ** 2, axis)
    return sums / (values.size // getattr(sums, "size", 1) - ddof)


def _norm(values: Any, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Any:
    if ord is not None:
        return np.linalg.norm(values.entries(), ord, axis, keepdims)
    return np.sqrt((values * values).reduced("add", axis, keepdims))


def _differences(values: Any, n: int = 1, axis: int = -1) -> Any:
    moved = np.moveaxis(values, axis, 0)
    for _ in range(n):
        moved = moved[1:] - moved[:-1]
    return np.moveaxis(moved, 0, axis)


# These only move entries.
MOVES = frozenset(
    {
        np.reshape,
        np.ravel,
        np.transpose,
        np.moveaxis,
        np.swapaxes,
        np.expand_dims,
        np.squeeze,
        np.roll,
        np.flip,
    }
    | {np.broadcast_to, np.tile, np.repeat, np.take, np.diagonal, np.atleast_1d, np.atleast_2d}
)
FUNCTIONS: dict[Any, Callable[..., Any]] = {
    np.sum: _reduction("add"),
    np.prod: _reduction("multiply"),
    np.max: _reduction("maximum"),
    np.min: _reduction("minimum"),
    np.any: _reduction("logical_or"),
    np.all: _reduction("logical_and"),
    np.mean: _mean,
    np.var: _variance,
    np.std: lambda *arguments, **options: np.sqrt(_variance(*arguments, **options)),
    np.outer: lambda left, right: np.multiply.outer(np.ravel(left), np.ravel(right)),
    np.linalg.norm: _norm,
    np.diff: _differences,
    np.where: arrays.ARRAY_FUNCTIONS[np.where],
    np.clip: arrays.ARRAY_FUNCTIONS[np.clip],
    np.shape: lambda values: values.shape,
    np.ndim: lambda values: values.ndim,
    np.size: lambda values, axis=None: values.size if axis is None else values.shape[axis],
}
