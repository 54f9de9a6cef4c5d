"""Estimate the rates of a continuous-time chain from subjects whose states were seen only at visits."""

from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from ergode.api.chain_base import Chain, first_law, unchecked
from ergode.api.chain_sequences import encode, read_long_table
from ergode.api.chain_states import label_at, mask_of
from ergode.api.fit import Fit
from ergode.chains import structure
from ergode.chains.matrices import as_sparse, off_diagonal, plus_diagonal, row_numbers, row_sums
from ergode.fitting.likelihood import checked_level
from ergode.fitting.panel import distinct_visits, fit_rates
from ergode.fitting.panel_likelihood import Links

_MOST_RATES = 2000


def fit_panel(chain: Chain, panel: Any, subject: Any, time: Any, state: Any, exact: Any, level: float) -> Fit:
    states, level = chain.states, checked_level(level)
    allowed = as_sparse(off_diagonal(chain.entries))
    allowed.sort_indices()
    if not 0 < allowed.nnz <= _MOST_RATES:
        raise ValueError(
            f"The chain has {allowed.nnz:,} nonzero rates, which are the ones to fit, but needs from 1 to "
            f"{_MOST_RATES:,}. Give a rough rate for each jump that can happen, and 0 for the others."
        )
    if isinstance(exact, bool):
        raise ValueError(
            "exact lists the states whose times of entry are known, such as death. If every jump was seen, "
            "use ContinuousChain.fit_paths."
        )
    start, end, length, rows = _read_moves(pd.DataFrame(panel), subject, time, state, states)
    is_exact = np.zeros(len(states), bool) if exact is None else mask_of(states, exact, "exact")
    visits = distinct_visits(start, end, is_exact, length, len(states))
    for origin in np.unique(visits.start):
        possible = structure.reachable(allowed, np.arange(len(states)) == origin)
        if not possible[visits.end[visits.start == origin]].all():
            move = ((start == origin) & ~possible[end]).argmax()
            raise ValueError(
                f"Row {label_at(rows, move)!r} shows state {label_at(states, end[move])!r} after "
                f"{label_at(states, origin)!r}, but no nonzero rates lead there. Correct the row, or give "
                "the chain a rate for that jump."
            )
    links = Links(row_numbers(allowed).astype(np.int64), allowed.indices.astype(np.int64), len(states))
    index = pd.MultiIndex([states, states], links[:2], names=["from", "to"])
    with np.errstate(all="ignore"):
        optimum = fit_rates(
            visits, links, allowed.data, [f"{source} -> {target}" for source, target in index]
        )
    rates = sparse.csr_array((optimum.estimate, links[:2]), shape=allowed.shape)
    rates.eliminate_zeros()
    rates = rates if sparse.issparse(chain.entries) else rates.toarray()
    model = unchecked(type(chain), plus_diagonal(rates, -row_sums(rates)), states, first_law(chain))
    attrs = {"level": level, "converged": optimum.converged, "exact": states[is_exact].tolist()}
    attrs["covariance"] = pd.DataFrame(optimum.covariance, index, index)
    params = optimum.table(level).set_axis(index)
    return Fit(model, params, optimum.log_likelihood, len(index), len(start), attrs)


def _read_moves(
    table: pd.DataFrame, subject: Any, time: Any, state: Any, states: pd.Index
) -> tuple[np.ndarray, np.ndarray, np.ndarray, pd.Index]:
    """The start, end, length and last row of each move. A visit with a blank state is passed over."""
    if time is None:
        raise ValueError("Rates need the times of the visits. Name their column with time=.")
    if subject is None and "subject" in table.columns:
        subject = "subject"
    values, starts, times = read_long_table(table, subject, time, state)
    codes = encode(values, states)[0].astype(np.int64)
    known = np.flatnonzero(codes >= 0)
    same = np.diff(np.searchsorted(starts, known, "right")) == 0
    before, after = known[:-1][same], known[1:][same]
    if times is None or not len(after):
        raise ValueError("No subject has two visits with a known state, so there is nothing to fit.")
    if not np.isfinite(times).all():
        raise ValueError(f"The column {time!r} holds an infinite time. Drop that row.")
    return codes[before], codes[after], times[after] - times[before], values.index[after]
