"""The parameters that a fit may move, as one vector, and coordinates in which it has no bounds."""

import math
from collections.abc import Iterable, Mapping
from itertools import product
from typing import Any

import numpy as np

from ergode.errors import choices


class Free:
    """`values` holds a model's parameters, `free` names those to fit, and `bounds` maps names to pairs.

    An array is free in all its entries, which are labelled "mu[0]", "mu[1]" and share its bounds.
    """

    def __init__(
        self, values: Mapping[str, Any], free: Iterable[str] | str, bounds: Mapping[str, Any] | None = None
    ) -> None:
        numeric = [name for name, value in values.items() if np.asarray(value).dtype.kind in "fiu"]
        self.names, bounds = list(dict.fromkeys([free] if isinstance(free, str) else free)), bounds or {}
        if not isinstance(bounds, Mapping):
            raise ValueError("bounds must map names to pairs, as in {'sigma': (0, None)}.")
        for name in (*self.names, *bounds):
            if name not in numeric:
                raise ValueError(f"The model has no parameter {name!r} to fit. {choices(name, numeric)}")
        if not self.names:
            raise ValueError(f"free must name at least one parameter among: {', '.join(numeric) or 'none'}.")
        self.shapes = {name: np.shape(values[name]) for name in self.names}
        entries = [
            (name, index) for name, shape in self.shapes.items() for index in product(*map(range, shape))
        ]
        self.labels = [name + (str(list(index)) if index else "") for name, index in entries]
        self.start = np.concatenate([np.ravel(values[name]) for name in self.names]).astype(float)
        self.low, self.high = np.array([_ends(name, bounds.get(name)) for name, _ in entries]).T
        self._has_low, self._has_high = np.isfinite(self.low), np.isfinite(self.high)
        self.bounded, self._has_both = self._has_low | self._has_high, self._has_low & self._has_high
        self._is_any_between = bool(self._has_both.any())
        self._end, self._sides = (
            np.where(self._has_low, self.low, self.high),
            np.where(self._has_low, 1.0, -1.0),
        )
        self.scale = np.where(self.start == 0, 1.0, np.abs(self.start))
        self._move_start_inside()

    def __len__(self) -> int:
        return len(self.labels)

    def _move_start_inside(self) -> None:
        for label, start, low, high in zip(self.labels, self.start, self.low, self.high, strict=True):
            if not (low <= start <= high and np.isfinite(start)):
                raise ValueError(
                    f"{label!r} starts at {start:g}, outside its bounds, {low:g} to {high:g}. "
                    "Give it another value with with_params."
                )
        nudge = 1e-2 * np.minimum(self.high - self.low, self.scale)
        self.start = self.start + nudge * (self.start == self.low) - nudge * (self.start == self.high)

    def values(self, vector: np.ndarray) -> dict[str, Any]:
        """The vector as keywords for `with_params`."""
        if len(self.labels) == len(self.names) and not any(self.shapes.values()):
            return dict(zip(self.names, vector.tolist(), strict=True))
        found, first = {}, 0
        for name, shape in self.shapes.items():
            size = math.prod(shape)
            found[name] = vector[first : first + size].reshape(shape) if shape else float(vector[first])
            first += size
        return found

    @property
    def bounds(self) -> dict[str, Any]:
        """As they were given, with infinite open ends."""
        ends = zip(self.labels, self.low, self.high, strict=True)
        return {label.partition("[")[0]: (low, high) for label, low, high in ends}

    def shown(self, vector: np.ndarray) -> str:
        return ", ".join(f"{label} = {value:.6g}" for label, value in zip(self.labels, vector, strict=True))

    def unbounded(self, vector: np.ndarray) -> np.ndarray:
        """A logit, a logarithm or an inverse sinh: in each, a step of 1 is large but not absurd."""
        with np.errstate(all="ignore"):
            above = np.where(self._has_low, np.log(vector - self.low), 0.0)
            below = np.where(self._has_high, np.log(self.high - vector), 0.0)
        return np.where(self.bounded, above - below, np.arcsinh(vector / self.scale))

    def natural(self, point: np.ndarray) -> np.ndarray:
        """The inverse of `unbounded`. The last axis runs over the parameters."""
        with np.errstate(all="ignore"):
            grown = np.exp(self._sides * point)
            inside = self._end + self._sides * grown
            if self._is_any_between:
                inside = np.where(self._has_both, self.low + (self.high - self.low) / (1 + 1 / grown), inside)
            return np.where(self.bounded, inside, self.scale * np.sinh(point))

    def slopes(self, point: np.ndarray) -> np.ndarray:
        """The derivative of `natural`."""
        with np.errstate(all="ignore"):
            between = (self.high - self.low) / (2 + 2 * np.cosh(point))
            inside = np.where(self._has_both, between, np.exp(self._sides * point))
            return np.where(self.bounded, inside, self.scale * np.cosh(point))

    def natural_covariance(self, point: np.ndarray, covariance: np.ndarray) -> np.ndarray:
        """A covariance in unbounded coordinates, to first order in natural ones."""
        with np.errstate(all="ignore"):
            return covariance * np.outer(slopes := self.slopes(point), slopes)


def _ends(name: str, pair: Any) -> tuple[float, float]:
    try:
        low, high = (None, None) if pair is None else pair
        ends = (-np.inf if low is None else float(low), np.inf if high is None else float(high))
        if ends[0] < ends[1]:
            return ends
    except (TypeError, ValueError):
        pass
    raise ValueError(f"The bounds of {name!r} must be (low, high), with None for an open end, not {pair!r}.")
