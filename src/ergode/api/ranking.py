"""Rank the nodes of a graph."""

import numbers
import re
from collections.abc import Iterator, Mapping, Set
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from ergode.api.chain_matrix import check_entries, link_matrix
from ergode.api.chain_sequences import encode
from ergode.api.chain_states import as_index, distinct_labels, is_label, label_at, weights_by_state
from ergode.chains.matrices import Matrix
from ergode.chains.ranking import pagerank_scores
from ergode.checks import positive_number
from ergode.errors import choices

_RULE = "A link's weight is finite and at least 0."
_END_NAMES = [("source", "target"), ("from", "to"), ("src", "dst"), ("loser", "winner")]
_NO_WEIGHT = re.compile(r"(^|[\W_])(id|index|unnamed|year|season|date|time|timestamp)($|[\W_])")


def pagerank(
    graph: Any,
    damping: float = 0.85,
    *,
    personalization: Any = None,
    nodes: Any = None,
    weight: Any = "weight",
    tolerance: float = 5e-10,
) -> pd.Series:
    """The share of time that a random surfer spends at each node.

    The surfer follows a link with probability `damping`, in proportion to its weight, and otherwise jumps;
    from a node without links it always jumps. `graph` is a matrix (row links to column), an edge table, a
    list of (source, target[, weight]) or a NetworkX graph. `weight` names the column or edge attribute, and
    None ignores weights. `nodes` labels a matrix, or lists an edge table's nodes with the isolated ones.
    `personalization`, a node or weights by node, is where jumps land.

    `attrs["error"]` bounds the errors summed over all nodes, and is at most `tolerance`.
    """
    if isinstance(damping, bool) or not isinstance(damping, numbers.Real) or not 0 <= float(damping) < 1:
        raise ValueError(
            f"damping must be at least 0 and below 1, not {damping!r}. "
            "For a surfer who never jumps, use MarkovChain(..., normalize=True).stationary()."
        )
    links, labels = _read_graph(graph, None if nodes is None else distinct_labels(nodes, "nodes"), weight)
    if not len(labels):
        raise ValueError("The graph has no nodes to rank.")
    jumps, tolerance = _jump_law(labels, personalization), positive_number(tolerance, "tolerance")
    if tolerance < 1e-14:
        raise ValueError(f"tolerance must be at least 1e-14, which is rounding, not {tolerance!r}.")
    scores, error = pagerank_scores(links, float(damping), jumps, tolerance)
    result = pd.Series(scores, labels.rename("node"), name="pagerank", copy=False)
    result.attrs.update(damping=float(damping), error=error)
    return result


def _jump_law(labels: pd.Index, given: Any) -> np.ndarray:
    if given is None:
        return np.full(len(labels), 1 / len(labels))
    if is_label(labels, given) or isinstance(given, str) or not np.iterable(given):
        given = {given: 1.0}
    weights = weights_by_state(labels, given, "personalization")
    if not weights.any():
        raise ValueError("personalization is 0 for every node. Give some node a positive weight.")
    return weights / weights.sum()


def _read_graph(graph: Any, nodes: pd.Index | None, weight: Any) -> tuple[Matrix, pd.Index]:
    if hasattr(graph, "is_directed") and hasattr(graph, "edges"):
        return _from_edges(
            _networkx_edges(graph, weight), as_index(graph) if nodes is None else nodes, weight
        )
    if isinstance(graph, Iterator | Set):  # NetworkX's views of edges are sets.
        graph = list(graph)
    if isinstance(graph, Mapping):
        raise ValueError(
            "For a dict of columns pass pandas.DataFrame(graph); for one of neighbours, a list of pairs."
        )
    if isinstance(graph, list | tuple) and _lists_edges(graph):
        if odd := next((edge for edge in graph if len(edge) != len(graph[0])), None):
            raise ValueError(f"The edges {graph[0]!r} and {odd!r} differ in length. Weight all or none.")
        return _from_edges(
            pd.DataFrame(graph, columns=["source", "target", weight][: len(graph[0])]), nodes, weight
        )
    if isinstance(graph, pd.DataFrame) and set(map(str, graph.index)) != set(map(str, graph.columns)):
        return _from_edges(graph, nodes, weight)
    links, labels = link_matrix(graph, nodes)
    check_entries(links, labels, "graph", _RULE)
    return (links if weight is not None else (links > 0).astype(float)), labels


def _lists_edges(rows: list | tuple) -> bool:
    """Tuples are edges. Lists are too, unless they form a square matrix of numbers."""
    if not rows or not isinstance(rows[0], list | tuple) or len(rows[0]) not in (2, 3):
        return False
    return isinstance(rows[0], tuple) or len(rows) != len(rows[0]) or isinstance(rows[0][0], str)


def _networkx_edges(graph: Any, weight: Any) -> pd.DataFrame:
    edges = list(graph.edges(data=weight, default=1.0))
    if not graph.is_directed():
        edges += [(target, source, value) for source, target, value in edges if source != target]
    return pd.DataFrame(edges, columns=["source", "target", weight], dtype=object)


def _from_edges(table: pd.DataFrame, nodes: pd.Index | None, weight: Any) -> tuple[Matrix, pd.Index]:
    """Repeated edges add up."""
    columns = {str(name).strip().lower(): place for place, name in enumerate(table.columns)}
    if len(columns) < 2:
        raise ValueError("An edge table needs the columns source and target, and may have weight.")
    ends = _end_columns(table, columns)
    both = pd.concat([table.iloc[:, end] for end in ends], ignore_index=True)
    codes, labels, _ = encode(both, nodes)
    sources, targets = codes.astype(np.int32).reshape(2, -1)
    if (blank := (sources < 0) | (targets < 0)).any():
        raise ValueError(
            f"Row {label_at(table.index, blank.argmax())!r} of the edges lacks a source or target."
        )
    weights = _weights(table, weight, columns, ends)
    return sparse.csr_array((weights, (sources, targets)), shape=(len(labels),) * 2), labels


def _end_columns(table: pd.DataFrame, columns: dict[str, int]) -> list[int]:
    """Those named as the ends are, as "from" or "FromNodeId" is, or else the first two."""
    for pair in _END_NAMES:
        if set(pair) <= set(columns):
            return [columns[end] for end in pair]
    words = [re.findall("[a-z]+", re.sub("(?<=[a-z])(?=[A-Z])", " ", str(name)).lower()) for name in table]
    for pair in _END_NAMES:
        found = [[place for place, each in enumerate(words) if end in each] for end in pair]
        if all(found) and found[0][0] != found[1][0]:
            return [places[0] for places in found]
    is_text = [not pd.api.types.is_numeric_dtype(kind) for kind in table.dtypes]
    if is_text[0] != is_text[1] and sum(is_text) > 1:
        raise ValueError(
            f"The first two of the columns {', '.join(map(str, table.columns))} do not look like the two "
            "ends of a link. Rename those that are to source and target."
        )
    return [0, 1]


def _weights(table: pd.DataFrame, weight: Any, columns: dict[str, int], ends: list[int]) -> np.ndarray:
    place = None if weight is None else columns.get(str(weight).strip().lower())
    if place is None and weight not in (None, "weight"):
        raise ValueError(f"weight={weight!r} is not a column. {choices(weight, table.columns)}")
    if place is None and weight is not None and len(columns) == 3:
        (other,) = {0, 1, 2} - set(ends)
        is_record = _NO_WEIGHT.search(str(table.columns[other]).lower())
        place = other if table.iloc[:, other].dtype.kind in "iuf" and not is_record else None
    if place is None:
        return np.ones(len(table))
    weights = pd.to_numeric(table.iloc[:, place], errors="coerce").to_numpy(float, na_value=np.nan)
    if not (valid := (weights >= 0) & (weights < np.inf)).all():
        source, target, value = (table.iloc[[valid.argmin()], at].tolist()[0] for at in (*ends, place))
        raise ValueError(f"The link from {source!r} to {target!r} has the weight {value!r}. {_RULE}")
    return weights
