"""Sets of joint values of the counts."""

import functools

import numpy as np
import pandas as pd

_MIXER = np.uint64(0x9E3779B97F4A7C15)


def keys_of(values: np.ndarray) -> np.ndarray:
    """A 64-bit hash of each column. Among ten million sites, two collide with a chance of 3e-6."""
    keys = np.zeros(values.shape[1], np.uint64)
    for row in values:
        keys += (row + 0.0).view(np.uint64)  # Adding zero turns -0.0 into 0.0.
        for _ in range(2):
            keys ^= keys >> np.uint64(32)
            keys *= _MIXER
    return keys


class Sites:
    """Distinct columns of `values`, which has a row for each count. With no counts there is one site."""

    def __init__(self, values: np.ndarray) -> None:
        self.values = values

    @classmethod
    def among(cls, *values: np.ndarray) -> "Sites":
        """The distinct columns, sorted, which keeps neighbours close in memory."""
        joined = np.concatenate(values, axis=1)
        if not len(joined) or joined.shape[1] < 2:
            return cls(joined[:, :1])
        joined = joined[:, np.lexsort(joined[::-1])]
        return cls(joined[:, np.append(True, (joined[:, 1:] != joined[:, :-1]).any(axis=0))])

    def __len__(self) -> int:
        return self.values.shape[1]

    @functools.cached_property
    def keys(self) -> np.ndarray:
        return keys_of(self.values)

    @functools.cached_property
    def _index(self) -> pd.Index:
        return pd.Index(self.keys)

    def find(self, values: np.ndarray) -> np.ndarray:
        """The position of each column, or -1."""
        if not len(self) or not len(values):
            return np.full(values.shape[1], len(self) - 1)
        if len(values) == 1:
            places = np.minimum(np.searchsorted(self.values[0], values[0]), len(self) - 1)
            return np.where(self.values[0, places] == values[0], places, -1)
        return self._index.get_indexer(keys_of(values))

    def spread(self, masses: np.ndarray, onto: "Sites") -> np.ndarray:
        """Move the last axis of `masses` from these sites to others. Sites not among those are dropped."""
        if onto is self or np.array_equal(onto.values, self.values):
            return masses
        places = onto.find(self.values)
        moved = np.zeros((*masses.shape[:-1], len(onto)))
        moved[..., places[places >= 0]] = masses[..., places >= 0]
        return moved
