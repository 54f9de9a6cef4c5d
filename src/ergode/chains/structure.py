"""What follows from which transitions are possible: classes, reachability and period."""

import math
from dataclasses import dataclass

import numpy as np
from scipy import sparse  # Its csgraph is slow to import, and loads on first use.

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

    @property
    def leaders(self) -> np.ndarray:
        """The first state of each class."""
        return np.maximum.accumulate(self.labels).searchsorted(np.arange(len(self.closed)))

    def members(self) -> list[np.ndarray]:
        return np.split(np.argsort(self.labels, kind="stable"), np.cumsum(np.bincount(self.labels))[:-1])


def find_classes(rates: Matrix) -> Classes:
    if sparse.issparse(rates):
        return _sparse_classes(rates)
    if rates[0, 1:].all() and rates[1:, 0].all():
        return Classes(np.zeros(len(rates), int), np.ones(1, bool))
    links, places = _contracted(rates > 0)
    classes = _small_classes(links) if len(links) <= _SMALL else _sparse_classes(as_sparse(links))
    return Classes(classes.labels[places], classes.closed)


def _sparse_classes(rates: Matrix) -> Classes:
    size = rates.shape[0]
    count, labels = sparse.csgraph.connected_components(rates, connection="strong")
    closed = np.ones(count, bool)
    if count > 1:
        leaders = np.full(count, size)
        np.minimum.at(leaders, labels, np.arange(size))
        labels = np.argsort(np.argsort(leaders))[labels]
        sources = np.repeat(labels, np.diff(rates.indptr))
        closed[sources[sources != labels[rates.indices]]] = False
    return Classes(labels, closed)


def _small_classes(links: np.ndarray) -> Classes:
    reach = links + np.eye(len(links))
    for _ in range(len(links).bit_length()):
        reach = np.sign(reach @ reach)
    leaders = (reach * reach.T).argmax(axis=1)
    leads = leaders == np.arange(len(links))
    return Classes(leads.cumsum()[leaders] - 1, (reach <= reach.T).all(axis=1)[leads])


def _contracted(links: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The links after merging a hub with the states linked to it both ways, and each state's place."""
    hub = links.sum(axis=1, dtype=np.int32).argmax()
    merged = links[hub] & links[:, hub]
    merged[hub] = True
    first, kept = merged.argmax(), ~merged
    kept[first] = True
    links[first] = links[merged].any(axis=0)
    links = links[kept]
    links[:, first] = (links & merged).any(axis=1)
    return links[:, kept], np.where(merged, first, kept.cumsum() - 1)


def reachable(rates: Matrix, sources: np.ndarray, backward: bool = False) -> np.ndarray:
    """The mask of states that the mask `sources` leads to or, going backward, that lead to it."""
    found, size = sources.copy(), len(sources)
    if not sparse.issparse(rates):
        links = rates.T if backward else rates
        while sources.any() and not found.all():
            sources = (links[sources] > 0).any(axis=0) & ~found
            found |= sources
        return found
    graph = with_extra_state(transposed(rates) if backward else rates, np.zeros(size), sources.astype(float))
    found[sparse.csgraph.breadth_first_order(graph, size, return_predecessors=False)[1:]] = True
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
    depth = sparse.csgraph.dijkstra(matrix, indices=leaders, unweighted=True, min_only=True).astype(np.int64)
    rows, periods = row_numbers(matrix), np.zeros(len(leaders), np.int64)
    np.gcd.at(periods, labels[rows], depth[rows] + 1 - depth[matrix.indices])
    return periods, depth % periods[labels]
