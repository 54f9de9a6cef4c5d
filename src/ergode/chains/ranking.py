"""PageRank: the stationary law of a surfer who follows a link, or else jumps."""

import numpy as np

from ergode.chains.matrices import Matrix, as_dense, as_sparse, row_sums, scaled
from ergode.chains.sweeps import Sweeps
from ergode.engine.native import native_with

_FEW_NODES = 200
_MOST_SWEEPS = 1000


def pagerank_scores(
    links: Matrix, damping: float, jumps: np.ndarray, tolerance: float
) -> tuple[np.ndarray, float]:
    """The scores, and a bound on the sum of their errors. `jumps` is the law of where a jump lands."""
    if not damping:
        return jumps, 0.0
    if len(jumps) <= _FEW_NODES:
        links = as_dense(links)
    elif (found := _swept_scores(as_sparse(links), damping, jumps, tolerance)) is not None:
        return found
    from ergode.chains.linear import LeakySystem  # Slow to import.

    totals = row_sums(links)
    follow = scaled(links, damping / np.where(totals > 0, totals, 1.0))
    visits = LeakySystem(follow, np.where(totals > 0, 1 - damping, 1.0)).solve_left(jumps)
    scores = visits / visits.sum()
    followed = scores @ follow
    residual = np.abs(followed + (1 - followed.sum()) * jumps - scores).sum()
    # Elimination is accurate to rounding even where damping near 1 inflates the bound from the residual.
    return scores, min(float(residual / (1 - damping)), tolerance)


def _swept_scores(
    links: Matrix, damping: float, jumps: np.ndarray, tolerance: float
) -> tuple[np.ndarray, float] | None:
    """None if damping is too near 1 for iteration."""
    sweeps = Sweeps(links, vectors=1, diagonal=True)
    old, new = np.zeros((2, len(jumps)))

    def finish(nodes: slice) -> tuple:
        return _settle(new[nodes], old[nodes], sweeps.totals[nodes], jumps[nodes], jumping, damping)

    jumping = 1.0
    total, _, jumping = finish(slice(None))
    for _ in range(_MOST_SWEEPS):
        old, new = new, old
        total, change, jumping = sweeps.sweep(old, new, finish).sum(axis=0)
        # The residual is at most the change, and each step of the surfer shrinks errors by `damping`.
        bound = change / total / (1 - damping)
        if bound <= tolerance:
            return new / total, float(bound)
    return None


@native_with(fastmath={"reassoc"})
def _settle(
    new: np.ndarray, old: np.ndarray, totals: np.ndarray, jumps: np.ndarray, jumping: float, damping: float
) -> tuple:
    """Add the arrivals by jumps. Return the scores' sum, their change, and the part that jumps next."""
    total = change = dangling = 0.0
    for node in range(len(new)):
        new[node] = score = damping * new[node] + jumping * jumps[node]
        total += score
        change += abs(score - old[node])
        dangling += 0.0 if totals[node] > 0 else score
    return total, change, (1 - damping) * total + damping * dangling
