"""Stationary laws, by whichever method suits the chain."""

import numpy as np
from scipy import sparse

from ergode.chains.elimination import Factors, eliminated_law, plan_for
from ergode.chains.iteration import iterated_law
from ergode.chains.matrices import Matrix, entries, off_diagonal, restricted, scaled, usual_reach
from ergode.chains.multilevel import aggregated_law
from ergode.chains.ordering import Plan
from ergode.chains.structure import Classes, find_classes

_FEW_STATES = 400
_FEWEST_MOVES_ACROSS = 40
_SMALL_CLASS = 16


class SeveralLawsError(ValueError):
    """The chain has more than one closed class, and so more than one stationary law."""

    def __init__(self, classes: Classes) -> None:
        super().__init__(f"The chain has {classes.closed.sum()} closed classes, each with a stationary law.")
        self.classes = classes


def stationary_law(rates: Matrix) -> np.ndarray:
    """The one stationary law, zero on transient states; SeveralLawsError if there are more."""
    for method in (_birth_death_law, quick_law):
        if (law := method(rates)) is not None:
            return law
    classes = find_classes(rates)
    if classes.closed.sum() > 1:
        raise SeveralLawsError(classes)
    return _thorough_law(rates) if len(classes.closed) == 1 else class_laws(rates, classes)


def class_laws(rates: Matrix, classes: Classes) -> np.ndarray:
    """One vector that holds, on each closed class, that class's stationary law."""
    sizes = np.bincount(classes.labels)
    small = classes.closed & (sizes <= _SMALL_CLASS)
    laws = np.zeros(len(classes.labels))
    if small.sum() > 1:
        within = small[classes.labels]
        laws[within] = _small_class_laws(restricted(rates, within)[0], classes.labels[within])
    order, stops = np.argsort(classes.labels, kind="stable"), np.cumsum(sizes)
    for label in np.flatnonzero(classes.closed & ~small if small.sum() > 1 else classes.closed):
        members = order[stops[label] - sizes[label] : stops[label]]
        laws[members] = irreducible_law(_closed_part(rates, members))
    return laws


def irreducible_law(rates: Matrix) -> np.ndarray:
    law = quick_law(rates)
    return _thorough_law(rates) if law is None else law


def quick_law(rates: Matrix) -> np.ndarray | None:
    """The stationary law if the chain is large, has one, and is quick to mix; otherwise None."""
    return iterated_law(rates) if rates.shape[0] > _FEW_STATES and not is_local(rates) else None


def _birth_death_law(rates: Matrix) -> np.ndarray | None:
    """By detailed balance, if a sparse chain moves to both neighbours and nowhere else."""
    if not sparse.issparse(rates) or not 4 < rates.nnz < 3 * rates.shape[0]:
        return None
    up, down = rates.diagonal(1), rates.diagonal(-1)
    if not (up.all() and down.all()) or rates.nnz > 2 * len(up) + np.count_nonzero(rates.diagonal()):
        return None
    # Powers of two are kept apart, since the law's range can exceed a float's.
    (up, high), (down, low) = np.frexp(up), np.frexp(down)
    ratios = np.append(1.0, up / down)
    powers = np.cumsum(np.log2(ratios)).round().astype(np.int64)
    values = np.cumprod(np.ldexp(ratios, -np.diff(powers, prepend=0).astype(np.int32)))
    powers[1:] += np.cumsum(high - low, dtype=np.int64)
    law = np.ldexp(values, (powers - powers.max()).clip(-2000).astype(np.int32))
    return law / law.sum()


def is_balanced(rates: Matrix, law: np.ndarray) -> bool:
    """Whether every transition has a reverse, and carries the same stationary flow as it."""
    flows = scaled(off_diagonal(rates), law)
    one_way = (rates > 0) != (rates > 0).T
    return bool(not one_way.sum() and (abs(flows - flows.T) - 1e-9 * (flows + flows.T)).max() <= 1e-280)


def is_local(rates: Matrix) -> bool:
    """A cheap guess that crossing the chain takes too many moves for iteration, as on a line or a grid."""
    return sparse.issparse(rates) and _FEWEST_MOVES_ACROSS * usual_reach(rates) < rates.shape[0]


def is_affordable(plan: Plan | None, rates: Matrix) -> bool:
    """Whether elimination would cost less than the cycles of aggregation."""
    return plan is not None and plan.work < 2e10 + 1e5 * entries(rates)


def _thorough_law(rates: Matrix) -> np.ndarray:
    plan = plan_for(rates)
    law = None if is_affordable(plan, rates) else aggregated_law(rates)
    if law is not None:
        return law
    if plan is None:
        raise ValueError(
            f"This chain of {rates.shape[0]:,} states is too richly connected to eliminate in the free "
            "memory, and mixes too slowly for iteration to give an answer that can be verified. "
            "Use fewer states, or simulate it."
        )
    return eliminated_law(rates, plan)


def _closed_part(rates: Matrix, members: np.ndarray) -> Matrix:
    """The rates within a closed class, in time that does not grow with the rest of the chain."""
    if not sparse.issparse(rates) or 100 * len(members) > rates.shape[0]:
        return restricted(rates, np.bincount(members, minlength=rates.shape[0]) > 0)[0]
    rows = rates[members]
    columns = np.searchsorted(members, rows.indices).astype(rows.indices.dtype)
    return sparse.csr_array((rows.data, columns, rows.indptr), shape=(len(members),) * 2)


def _small_class_laws(rates: Matrix, labels: np.ndarray) -> np.ndarray:
    """All at once, as the times spent between two visits to the first state of each class."""
    others = np.ones(len(labels), bool)
    others[np.unique(labels, return_index=True)[1]] = False
    times = np.ones(len(labels))
    if others.any():
        inner, leak = restricted(rates, others)
        plan = plan_for(inner)
        assert plan is not None
        times[others] = Factors(inner, leak, plan).solve_left((~others @ rates)[others])
    return times / np.bincount(labels, times)[labels]
