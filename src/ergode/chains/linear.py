"""The linear systems of a chain that leaks away: times spent and rewards gathered."""

from collections.abc import Callable

import numpy as np

from ergode.chains.elimination import Factors, plan_for
from ergode.chains.matrices import Matrix, restricted, scaled, transposed, with_extra_state
from ergode.chains.stationary import class_laws, irreducible_law, is_affordable, is_local, quick_law
from ergode.chains.structure import find_classes, reachable

_ALWAYS_ELIMINATED = 3000


class LeakySystem:
    """A = diag(exit rates + leak) - rates, where every state can reach one that leaks.

    For a right-hand side of one sign, each component of a solution has a small relative error. Where
    elimination is too costly, each solve becomes the stationary law of a chain that restarts after leaking.
    """

    def __init__(self, rates: Matrix, leak: np.ndarray) -> None:
        self._rates, self._leak = rates, leak
        self._factors: Factors | None = None
        self._weights: np.ndarray | None = None
        if len(leak) > _ALWAYS_ELIMINATED and (2 * np.count_nonzero(leak) > len(leak) or not is_local(rates)):
            law = quick_law(with_extra_state(rates, leak, np.ones(len(leak))))
            if law is not None:
                self._weights = law[:-1] / law[-1]
                return
        plan = plan_for(rates) if len(leak) else None
        if plan is not None and is_affordable(plan, rates):
            self._factors = Factors(rates, leak, plan)

    def solve_left(self, source: np.ndarray) -> np.ndarray:
        """x with x A = source: the time spent in each state, starting from the law `source`."""
        if self._factors is not None:
            return self._factors.solve_left(source)
        return _by_sign(lambda part: _times_spent(self._rates, self._leak, part), source)

    def solve_right(self, reward: np.ndarray) -> np.ndarray:
        """x with A x = reward: the reward gathered, starting from each state."""
        if self._factors is not None:
            return self._factors.solve_right(reward)
        if self._weights is None:
            self._weights = self.solve_left(np.ones(len(reward)))
        # In reversed time, a reward is a source.
        weights = self._weights
        backward = scaled(transposed(self._rates), 1 / weights, weights)
        return _by_sign(lambda part: _times_spent(backward, 1 / weights, weights * part), reward) / weights


def _by_sign(solve: Callable[[np.ndarray], np.ndarray], known: np.ndarray) -> np.ndarray:
    result = np.zeros(len(known))
    for sign in (1, -1):
        part = np.maximum(sign * known, 0.0)
        if part.any():
            result += sign * solve(part)
    return result


def _times_spent(rates: Matrix, leak: np.ndarray, source: np.ndarray) -> np.ndarray:
    visited = reachable(rates, source > 0)
    law = irreducible_law(with_extra_state(restricted(rates, visited)[0], leak[visited], source[visited]))
    times = np.zeros(len(source))
    times[visited] = law[:-1] / law[-1]
    return times


def long_run_law(rates: Matrix, start: np.ndarray) -> np.ndarray:
    """The share of all time that is spent in each state, from the law `start`."""
    classes = find_classes(rates)
    laws = class_laws(rates, classes)
    if classes.closed.sum() == 1:
        return laws
    transient = ~classes.recurrent
    times = np.zeros(len(start))
    times[transient] = LeakySystem(*restricted(rates, transient)).solve_left(start[transient])
    return laws * np.bincount(classes.labels, start + times @ rates)[classes.labels]
