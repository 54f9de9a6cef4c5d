"""Sets of joint values of the counts."""

import functools

import numpy as np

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
        self.values = np.ascontiguousarray(values)

    @classmethod
    def among(cls, *values: np.ndarray) -> "Sites":
        """The distinct columns, sorted, which keeps neighbours close in memory."""
        joined = np.concatenate(values, axis=1)
        if not len(joined) or joined.shape[1] < 2:
            return cls(joined[:, :1])
        mixed = cls(joined)
        joined = mixed.values.take(
            np.lexsort(joined[::-1]) if mixed._strides is None else mixed._sorted[1], axis=1
        )
        return cls(joined.compress(np.append(True, (joined[:, 1:] != joined[:, :-1]).any(axis=0)), axis=1))

    def __len__(self) -> int:
        return self.values.shape[1]

    @property
    def centre(self) -> np.ndarray:
        return self.values.sum(axis=1) / len(self)

    @functools.cached_property
    def keys(self) -> np.ndarray:
        return keys_of(self.values)

    @functools.cached_property
    def _strides(self) -> np.ndarray | None:
        """For whole values, weights whose sums are exact and rise along sorted columns."""
        spans = np.ptp(self.values, axis=1) + 1
        strides = np.append(np.cumprod(spans[:0:-1])[::-1], 1.0)
        is_exact = (
            strides @ np.abs(self.values).max(axis=1) < 2**53 and (np.rint(self.values) == self.values).all()
        )
        return strides if is_exact or len(strides) == 1 else None

    def _ranks(self, values: np.ndarray) -> np.ndarray:
        return keys_of(values) if self._strides is None else self._strides @ values

    @functools.cached_property
    def _sorted(self) -> tuple[np.ndarray, np.ndarray]:
        ranks = self._ranks(self.values)
        order = np.argsort(ranks, kind="stable")
        return ranks[order], order

    def find(self, values: np.ndarray) -> np.ndarray:
        """The position of each column, or -1."""
        if not len(self) or not len(values):
            return np.full(values.shape[1], len(self) - 1)
        ranks, order = self._sorted
        places = order.take(np.searchsorted(ranks, self._ranks(values)), mode="clip")
        return np.where((self.values.take(places, axis=1) == values).all(axis=0), places, -1)

    def spread(self, masses: np.ndarray, onto: "Sites") -> np.ndarray:
        """Move the last axis of `masses` from these sites to others. Sites not among those are dropped."""
        if onto is self or not len(self.values) or np.array_equal(onto.values, self.values):
            return masses
        places = onto.find(self.values)
        moved = np.zeros((*masses.shape[:-1], len(onto)))
        moved[..., places[places >= 0]] = masses[..., places >= 0]
        return moved
