"""Expectation and maximisation for a hidden chain."""

from dataclasses import replace
from typing import Any

import numpy as np
from scipy import sparse

from ergode.filtering.expectation import ClosedForm, Expectation, expected_log
from ergode.filtering.observations import total_of
from ergode.fitting.chain_layout import Coordinates, Layout, Values, flattened, normalised
from ergode.fitting.likelihood import improve

_TOLERANCE = 1e-7
# A trial is given up if it would not catch up in so many steps like its last.
_PATIENCE = 4


class Step:
    """The E step at some values: the log-likelihood there, and `expected`, which touches it."""

    def __init__(self, layout: Layout, values: Values) -> None:
        self._layout, self.values, self.model = layout, values, layout.model(values)
        chain = layout.given(self.model)
        posterior = chain.smooth()
        chain.observations.require_possible(posterior.terms, chain.rows)
        self.log_likelihood = total_of(posterior.terms)
        self._counts, self._first = np.asarray(posterior.counts), posterior.laws[:, 0].copy()
        self.seen = Expectation(chain, posterior.laws)
        self._links = chain.transitions.links
        self._known: dict[Any, float] = {}

    @property
    def uses(self) -> np.ndarray:
        """How often each of the chain's own entries is expected to have been taken."""
        pairs = sparse.csr_array((self._counts.sum(axis=0), *self._links[1::-1]), (len(self._first),) * 2)
        return pairs[self._layout.sources, self._layout.targets]

    def expected(self, values: Values) -> float:
        """A gradient moves one value at a time, so the part that it does not touch is remembered."""
        layout, total = self._layout, 0.0
        for part, names in ((self._of_moves, {layout.own} & values.keys()), (self._of_data, layout.seen)):
            key = tuple((name, np.asarray(values[name]).tobytes()) for name in names)
            if key and key not in self._known:
                self._known[key] = part(values)
            total += self._known.get(key, 0.0)
        return total

    def _of_data(self, values: Values) -> float:
        return self.seen(self._layout.parameters(values))

    def _of_moves(self, values: Values) -> float:
        moves = self._layout.given(
            replace(self.model, matrix=self._layout.matrix(values[self._layout.own]))
        ).transitions
        with np.errstate(divide="ignore"):
            return expected_log(self._counts, np.log(moves.links.values)) + expected_log(
                self._first, np.log(moves.first)
            )


def _maximised(layout: Layout, step: Step, closed: ClosedForm) -> Values:
    values, rest = dict(step.values), list(layout.names)
    if layout.own in layout.groups:
        uses = step.uses
        visited = np.bincount(layout.sources, uses)[layout.sources] > 1e-200
        values[layout.own] = normalised(np.where(visited, uses, values[layout.own]), layout.sources)
        rest.remove(layout.own)
    if closed.exists:
        values |= closed.maximum(step.seen.tallies, step.model.parameters, layout.limits)
        rest = [name for name in rest if name not in layout.seen]
    if rest:
        near = Coordinates(layout, values, rest)
        values = near.values(
            improve(lambda vector: step.expected(near.values(vector)), near.free, near.free.start)
        )
    return values


def run_em(
    layout: Layout, closed: ClosedForm, values: Values, most: int, goal: float | None = None
) -> tuple[Values, str | None, list[float]]:
    """The values reached, an entry that has not settled if there is one, and each step's log-likelihood.

    It stops early if it has passed the `goal`, or is too slow to.
    """
    history = list[float]()
    for _ in range(most):
        step = Step(layout, values)
        history.append(step.log_likelihood)
        gain = history[-1] - history[-2] if len(history) > 1 else np.inf
        is_decided = goal is not None and not 0 < goal - history[-1] < _PATIENCE * gain
        if is_decided or gain < max(_TOLERANCE, 1e-13 * abs(history[-1])):
            return values, None, history
        values = _maximised(layout, step, closed)
        require_spread(layout, step, values)
    if not history:
        return values, None, history
    before, after = flattened(step.values), flattened(values)
    changes = np.abs(after - before) / (np.abs(after) + np.abs(before) + 1e-3)
    return values, layout.all_labels[changes.argmax()], history


def require_spread(layout: Layout, step: Step, values: Values) -> None:
    if collapse := step.seen.collapse(layout.parameters(values)):
        name, state, value = collapse
        label = layout.problem.states[state]
        raise ValueError(
            f"The likelihood has no maximum: state {label!r} has shrunk onto the value {name} = {value:.6g}. "
            "Use fewer states or a law for counts, or give its sd a lower bound."
        )
