"""Estimate chains from observed sequences and paths."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse, special

from ergode.api.chain_base import Chain, unchecked
from ergode.api.chain_sequences import Sequences, encode, read_long_table
from ergode.api.chain_states import as_index, label_at, positions_of
from ergode.api.fit import Fit
from ergode.chains import counting
from ergode.chains.matrices import (
    Matrix,
    as_sparse,
    off_diagonal,
    plus_diagonal,
    restricted,
    row_sums,
    scaled,
)
from ergode.checks import positive_number
from ergode.errors import warn

_MOST_PRIOR_ENTRIES = 30_000_000


class ChainFit(Fit):
    """A `Fit` that also has the `counts` of transitions, and the `unobserved` states, never seen to be left.

    `params` is indexed by `from` and `to`. Its intervals are Wilson's or, with a prior, the posterior's.
    """

    def __init__(
        self, model: Any, counts: Matrix, prior: Matrix | None, unobserved: list, **rest: Any
    ) -> None:
        super().__init__(model, self._estimates, self._likelihood, **rest)
        self.counts, self.unobserved, self._prior = counts, unobserved, prior

    def _likelihood(self) -> float:
        rows, columns = self.counts.nonzero()
        return self.counts[rows, columns] @ np.log(self.model._matrix[rows, columns])

    def _estimates(self) -> pd.DataFrame:
        weights = self.counts if self._prior is None else self.counts + self._prior
        totals, tail = row_sums(weights), (1 - self.attrs["level"]) / 2
        is_full = not sparse.issparse(weights) and self.attrs["order"] == 1
        rows, columns = (np.broadcast_to(totals[:, None], weights.shape) if is_full else weights).nonzero()
        seen, total = weights[rows, columns], totals[rows]
        estimate = seen / total
        if self._prior is None:
            square = special.ndtri(tail) ** 2
            reach = np.sqrt(square * (seen * (1 - estimate) + square / 4))
            low, high = ((seen + square / 2 + sign * reach) / (total + square) for sign in (-1, 1))
        else:
            low, high = (special.betaincinv(seen, total - seen, share) for share in (tail, 1 - tail))
        stderr = np.sqrt(estimate * (1 - estimate) / (total + (self._prior is not None)))
        bounds = np.fmin(low.clip(0), estimate), np.fmax(high.clip(None, 1), estimate)
        return _table(self.model.states, rows, columns, estimate, stderr, *bounds)


def _table(states: pd.Index, rows: np.ndarray, columns: np.ndarray, *values: np.ndarray) -> pd.DataFrame:
    index = pd.MultiIndex([states, states], [rows, columns], names=["from", "to"])
    return pd.DataFrame(dict(zip(("estimate", "stderr", "low", "high"), values, strict=True)), index)


def _checked_level(level: Any) -> float:
    if positive_number(level, "level") >= 1:
        raise ValueError(f"level must lie between 0 and 1, such as 0.95, not {level!r}.")
    return float(level)


@dataclass(frozen=True)
class _Counts:
    """Transitions among `states`, which are runs of `symbols`; `last` is the symbol that ends each."""

    matrix: Matrix
    totals: np.ndarray
    states: pd.Index
    symbols: pd.Index
    last: np.ndarray
    starts: np.ndarray


def fit_sequences(
    kind: type[Chain], data: Sequences, order: int, prior: Any, absorbing: Any, level: float
) -> ChainFit:
    attrs = {"order": order, "level": _checked_level(level)}
    has_prior = np.ndim(prior) > 0 or bool(prior)
    counts = _count_states(data) if order == 1 else _count_runs(data, order, every_run=has_prior)
    totals = counts.totals
    if not totals.any():
        raise ValueError(f"The data hold no {order + 1} observations in a row, so there is nothing to count.")
    closed = _absorbing_states(counts, absorbing)
    extra = scaled(_prior_counts(prior, counts, order), 1.0 * ~closed) if has_prior else None
    weights = counts.matrix if extra is None else counts.matrix + extra
    sums = totals if extra is None else row_sums(weights)
    if not sums.all():
        weights = _completed(weights, counts, sums == 0, closed)
        sums = row_sums(weights)
    model = unchecked(kind, scaled(weights, 1 / sums), counts.states, counts.starts / counts.starts.sum())
    return ChainFit(
        model,
        counts.matrix,
        extra,
        unobserved=counts.states[(totals == 0) & ~closed].tolist(),
        free_parameters=int(((totals > 0) & ~closed).sum()) * (len(counts.symbols) - 1),
        observations=int(totals.sum()),
        attrs=attrs,
    )


def _first_states(numbers: np.ndarray, starts: np.ndarray, size: int) -> np.ndarray:
    """How many sequences begin, after any gap, in each state."""
    if (numbers[starts] < 0).any():
        known = np.flatnonzero(numbers >= 0)
        places = np.unique(np.searchsorted(known, starts))
        starts = known[places[places < len(known)]]
    return np.bincount(numbers[starts], minlength=size)


def _count_states(data: Sequences) -> _Counts:
    labels = data.labels
    matrix = counting.count_pairs(data.codes[:-1], data.codes[1:], len(labels))
    starts = _first_states(data.codes, data.starts, len(labels))
    totals = row_sums(matrix)
    if data.has_unseen and not totals.all():
        seen = starts + totals + row_sums(matrix.T) > 0
        matrix, totals, labels, starts = restricted(matrix, seen)[0], totals[seen], labels[seen], starts[seen]
    return _Counts(matrix, totals, labels, labels, np.arange(len(labels)), starts)


def _count_runs(data: Sequences, order: int, every_run: bool) -> _Counts:
    codes, symbols = data.codes, data.labels
    if data.has_unseen:
        codes, seen = counting.number_pairs(np.zeros_like(codes), codes, len(symbols))
        symbols = symbols[seen]
    numbers, runs = counting.contexts(codes, len(symbols), min(order, len(codes) + 1))
    if every_run and len(runs):
        _require_small_prior(len(symbols), order)
        shape = (len(symbols),) * order
        numbers = np.append(np.ravel_multi_index(tuple(runs.T), shape), -1)[numbers]
        runs = np.indices(shape).reshape(order, -1).T
    states = as_index(map(tuple, symbols.to_numpy(object)[runs].tolist()))
    matrix = counting.count_pairs(numbers[:-1], numbers[1:], len(runs))
    return _Counts(
        matrix, row_sums(matrix), states, symbols, runs[:, -1], _first_states(numbers, data.starts, len(runs))
    )


def _absorbing_states(counts: _Counts, absorbing: Any) -> np.ndarray:
    if absorbing is None:
        return np.zeros(len(counts.states), bool)
    closed = np.isin(counts.last, positions_of(counts.symbols, absorbing, "absorbing"))
    rows, columns = counts.matrix.nonzero()
    left = closed[rows] & (counts.last[rows] != counts.last[columns])
    if left.any():
        name = label_at(counts.symbols, counts.last[rows[left.argmax()]])
        raise ValueError(f"{name!r} is listed as absorbing, but the data show it being left.")
    return closed


def _require_small_prior(symbols: int, order: int) -> None:
    if symbols ** (order + 1) > _MOST_PRIOR_ENTRIES:
        raise ValueError(
            f"A prior makes all {symbols:,}^{order + 1} transitions possible, and the limit is "
            f"{_MOST_PRIOR_ENTRIES:,}. Lower the order or leave out the prior."
        )


def _prior_counts(prior: Any, counts: _Counts, order: int) -> Matrix:
    size, symbols = len(counts.states), len(counts.symbols)
    _require_small_prior(symbols, order)
    if isinstance(prior, pd.DataFrame):
        prior = prior.reindex(index=counts.states, columns=counts.symbols)
    weights = np.asarray(prior)
    fits = weights.dtype.kind in "iuf" and weights.shape in ((), (size, symbols))
    if not fits or not (np.isfinite(weights) & (weights >= 0)).all():
        raise ValueError(f"prior must be a number of at least 0, or a table of {size} x {symbols} of them.")
    values, links = np.broadcast_to(1.0 * weights, (size, symbols)).ravel(), np.arange(size * symbols)
    matrix = sparse.csr_array(
        (values.copy(), links % size, np.arange(size + 1) * symbols), shape=(size, size)
    )
    return matrix if sparse.issparse(counts.matrix) else matrix.toarray()


def _completed(weights: Matrix, counts: _Counts, empty: np.ndarray, closed: np.ndarray) -> Matrix:
    """An empty row takes the counts of all runs that end as it does; if there are none, it stays put."""
    endings = sparse.csr_array((np.ones(len(empty)), (np.arange(len(empty)), counts.last)))
    borrowed = scaled(endings, 1.0 * (empty & ~closed)) @ (endings.T.tocsr() @ counts.matrix)
    stays = empty & (row_sums(borrowed) == 0)
    if (stuck := counts.states[stays & ~closed]).size:
        warn(
            f"The data never show what follows {', '.join(map(repr, stuck[:5].tolist()))}"
            f"{' and others' * (len(stuck) > 5)}, so the fitted chain stays there for ever. If that is "
            "right, say so with absorbing=; if not, pass prior= or more data."
        )
    return plus_diagonal(weights + borrowed, 1.0 * stays)


def fit_jumps(
    kind: type[Chain], table: Any, subject: Any, time: Any, state: Any, states: Any, level: float
) -> Fit:
    tail = (1 - _checked_level(level)) / 2
    if time is None:
        raise ValueError("Rates need the times of the jumps. Name their column with time=.")
    values, starts, times = read_long_table(pd.DataFrame(table), subject, time, state)
    codes, labels, _ = encode(values, states)
    # A blank state ends the stay before it, as the end of watching does.
    watched = codes[:-1] >= 0
    watched[starts[1:] - 1] = False
    if times is None or not watched.any():
        raise ValueError("No subject has two rows, so no time was spent under watch.")
    exposure = np.bincount(codes[:-1][watched], np.diff(times)[watched], len(labels))
    counts = off_diagonal(counting.count_pairs(np.where(watched, codes[:-1], -1), codes[1:], len(labels)))
    rates = scaled(counts, 1 / np.where(exposure > 0, exposure, 1.0))
    first = _first_states(codes, starts, len(labels))
    model = unchecked(kind, plus_diagonal(rates, -row_sums(rates)), labels, first / first.sum())
    rows, columns = counts.nonzero()
    jumps, at_risk = as_sparse(counts).data, exposure[rows]
    bounds = special.gammaincinv(jumps, tail) / at_risk, special.gammaincinv(jumps + 1, 1 - tail) / at_risk
    params = _table(labels, rows, columns, jumps / at_risk, np.sqrt(jumps) / at_risk, *bounds)
    attrs = {"level": level, "time_at_risk": pd.Series(exposure, labels)}
    return Fit(model, params, jumps @ (np.log(jumps / at_risk) - 1), len(jumps), int(watched.sum()), attrs)
