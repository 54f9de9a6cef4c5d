"""A scheme, and the longest step that it may take at each time."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from ergode.paths.methods import METHODS


@dataclass(frozen=True)
class Choice:
    """Between each two edges, steps are at most the limit. `settled` is false if the bias never got small.

    With a `density`, steps also adapt along a path, which makes them `extra` more.
    """

    method: str
    edges: np.ndarray
    limits: np.ndarray
    settled: bool = True
    density: float = 0.0
    extra: float = 0.0

    def limits_on(self, edges: np.ndarray) -> np.ndarray:
        """The tightest limit within each of some other segments."""
        if len(self.limits) == 1:
            return np.full(len(edges) - 1, self.limits[0])
        grid = np.union1d(self.edges, edges)
        limits = self.limits[np.clip(np.searchsorted(self.edges, grid, "right") - 1, 0, len(self.limits) - 1)]
        return np.minimum.reduceat(limits[: max(len(grid) - 1, 1)], np.searchsorted(grid, edges[:-1]))

    @property
    def cost(self) -> float:
        steps = float(((self.edges[1:] - self.edges[:-1]) / self.limits).sum())
        return (steps + self.extra) * METHODS[self.method].cost


def tightest(choices: Sequence[Choice]) -> Choice:
    """One choice that satisfies them all: a single step size, unless that would waste much of the work."""
    graded = choices[0]
    if len(choices) > 1:
        edges = np.unique(np.concatenate([choice.edges for choice in choices]))
        limits = np.min([choice.limits_on(edges) for choice in choices], axis=0)
        density, extra = (max(getattr(each, name) for each in choices) for name in ("density", "extra"))
        graded = Choice(graded.method, edges, limits, all(each.settled for each in choices), density, extra)
    even = replace(graded, edges=graded.edges[[0, -1]], limits=graded.limits.min(keepdims=True))
    return even if even.cost <= 1.5 * graded.cost else graded
