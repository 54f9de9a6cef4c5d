"""What follows from which transitions are possible: classes, reachability and period."""

import math
from dataclasses import dataclass

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph

from ergode.chains.matrices import Matrix, as_sparse, restricted, row_numbers, transposed, with_extra_state

_SMALL = 48  # Up to here, a few dense products cost less than SciPy's checks of its input.


@dataclass(frozen=True)
class Classes:
    """Each state's communicating class, numbered in order of first state, and which classes are closed."""

    labels: np.ndarray
    closed: np.ndarray

    @property
    def recurrent(self) -> np.ndarray:
        return self.closed[self.labels]

    def members(self) -> list[np.ndarray]:
        return np.split(np.argsort(self.labels, kind="stable"), np.cumsum(np.bincount(self.labels))[:-1])


def find_classes(rates: Matrix) -> Classes:
    size = rates.shape[0]
    if not sparse.issparse(rates):
        if rates[0, 1:].all() and rates[1:, 0].all():
            return Classes(np.zeros(size, int), np.ones(1, bool))
        if size <= _SMALL:
            return _small_classes(rates)
        rates = _fewer_links(rates > 0)
    count, labels = csgraph.connected_components(rates, connection="strong")
    closed = np.ones(count, bool)
    if count > 1:
        leaders = np.full(count, size)
        np.minimum.at(leaders, labels, np.arange(size))
        labels = np.argsort(np.argsort(leaders))[labels]
        sources = np.repeat(labels, np.diff(rates.indptr))
        closed[sources[sources != labels[rates.indices]]] = False
    return Classes(labels, closed)


def _small_classes(rates: np.ndarray) -> Classes:
    reach = (rates > 0) + np.eye(len(rates))
    for _ in range(len(rates).bit_length()):
        reach = np.sign(reach @ reach)
    leaders, labels = np.unique((reach * reach.T).argmax(axis=1), return_inverse=True)
    return Classes(labels, np.all(reach <= reach.T, axis=1)[leaders])


def _fewer_links(links: np.ndarray) -> Matrix:
    """A sparse graph with the same classes. States linked both ways to one hub need no other links."""
    hub = int(links.sum(axis=1, dtype=np.int32).argmax())
    spokes = links[hub] & links[:, hub]
    spokes[hub] = False
    links[spokes] &= ~spokes
    rows, columns = np.divmod(np.flatnonzero(links), len(links))
    pointers = np.searchsorted(rows, np.arange(len(links) + 1))
    return sparse.csr_array((np.ones(len(rows)), columns, pointers), shape=links.shape)


def reachable(rates: Matrix, sources: np.ndarray, backward: bool = False) -> np.ndarray:
    """The mask of states that the mask `sources` leads to or, going backward, that lead to it."""
    found, size = sources.copy(), len(sources)
    if not sparse.issparse(rates):
        links = (rates > 0).T if backward else rates > 0
        while sources.any() and not found.all():
            sources = np.any(links[sources], axis=0) & ~found
            found |= sources
        return found
    graph = with_extra_state(transposed(rates) if backward else rates, np.zeros(size), sources.astype(float))
    found[csgraph.breadth_first_order(graph, size, return_predecessors=False)[1:]] = True
    return found


def period(matrix: Matrix, classes: Classes) -> int:
    """The least common multiple of the periods of the closed classes. Here the diagonal counts."""
    return math.lcm(*np.unique(cycles(matrix, classes)[0]).tolist())


def cycles(matrix: Matrix, classes: Classes) -> tuple[np.ndarray, np.ndarray]:
    """The period of each closed class, and the phase of each recurrent state, which a step raises by 1."""
    labels = (np.cumsum(classes.closed) - 1)[classes.labels[classes.recurrent]]
    if np.bincount(labels, matrix.diagonal()[classes.recurrent]).all():
        return np.ones(classes.closed.sum(), int), np.zeros(len(labels), int)
    matrix = as_sparse(restricted(matrix, classes.recurrent)[0])
    leaders = np.unique(labels, return_index=True)[1]
    depth = csgraph.dijkstra(matrix, indices=leaders, unweighted=True, min_only=True).astype(np.int64)
    rows, periods = row_numbers(matrix), np.zeros(len(leaders), np.int64)
    np.gcd.at(periods, labels[rows], depth[rows] + 1 - depth[matrix.indices])
    return periods, depth % periods[labels]
