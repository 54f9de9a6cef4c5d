"""A scheme and the longest step that it may take at each time."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

# The work of a step, beside an explicit one. It is set high, so that only real stiffness brings these in.
IMPLICIT_COSTS = {"implicit": 12.0, "trapezoidal": 12.0}


@dataclass(frozen=True)
class Choice:
    """Between each two edges, steps are at most the limit. `settled` is false if the bias never got small."""

    method: str
    edges: np.ndarray
    limits: np.ndarray
    settled: bool = True

    def limits_on(self, edges: np.ndarray) -> np.ndarray:
        """The tightest limit within each of some other segments."""
        if len(self.limits) == 1:
            return np.full(len(edges) - 1, self.limits[0])
        grid = np.union1d(self.edges, edges)
        limits = self.limits[np.clip(np.searchsorted(self.edges, grid, "right") - 1, 0, len(self.limits) - 1)]
        return np.minimum.reduceat(limits[: max(len(grid) - 1, 1)], np.searchsorted(grid, edges[:-1]))

    @property
    def cost(self) -> float:
        return float((np.diff(self.edges) / self.limits).sum()) * IMPLICIT_COSTS.get(self.method, 1.0)


def tightest(choices: Sequence[Choice]) -> Choice:
    """One choice that satisfies them all: a single step size, unless that would waste most of the work."""
    edges = np.unique(np.concatenate([choice.edges for choice in choices]))
    limits = np.min([choice.limits_on(edges) for choice in choices], axis=0)
    graded = Choice(choices[0].method, edges, limits, all(choice.settled for choice in choices))
    even = Choice(graded.method, edges[[0, -1]], limits.min(keepdims=True), graded.settled)
    return even if even.cost <= 3 * graded.cost else graded
