"""Reversibility, and the variance of a chain's averages over time."""

from collections.abc import Callable

import numpy as np

from ergode.chains.linear import LeakySystem
from ergode.chains.matrices import Matrix, off_diagonal, restricted, scaled

MOST_DENSE = 2000


def is_balanced(rates: Matrix, law: np.ndarray) -> bool:
    """Whether every transition has a reverse, and carries the same stationary flow as it."""
    flows = scaled(off_diagonal(rates), law)
    one_way = (rates > 0) != (rates > 0).T
    return bool(not one_way.sum() and (abs(flows - flows.T) - 1e-9 * (flows + flows.T)).max() <= 1e-280)


def poisson_solver(rates: Matrix, law: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
    """Maps a reward to its total excess over the long-run mean, from each state."""
    others = np.arange(len(law)) != law.argmax()
    return _excess_by(LeakySystem(*restricted(rates, others)), others, law)


def law_and_solver(rates: np.ndarray) -> tuple[np.ndarray, Callable[[np.ndarray], np.ndarray]] | None:
    """The law of an irreducible chain and its `poisson_solver` from one elimination, given a lucky guess.

    Both come from the times between visits to one state. It must be likely, or the excess loses digits.
    """
    anchor = rates.sum(axis=0).argmax()  # The state that gains most from an even start.
    others, law = np.arange(len(rates)) != anchor, np.ones(len(rates))
    system = LeakySystem(*restricted(rates, others))
    try:
        law[others] = system.solve_left(rates[anchor, others])
    except ValueError:  # Beside the others, this state is too rare for floating point.
        return None
    law /= law.sum()
    return (law, _excess_by(system, others, law)) if law[anchor] > 0.01 * law.max() else None


def _excess_by(
    system: LeakySystem, others: np.ndarray, law: np.ndarray
) -> Callable[[np.ndarray], np.ndarray]:
    def solve(reward: np.ndarray) -> np.ndarray:
        excess = np.zeros(len(law))
        excess[others] = system.solve_right((reward - law @ reward)[others])
        return excess - law @ excess

    return solve


def asymptotic_variance(law: np.ndarray, solve: Callable, reward: np.ndarray, discrete: bool) -> float:
    """The limit of time x the variance of the reward's time average."""
    centred = reward - law @ reward
    return max(float(law @ (centred * (2 * solve(centred) - discrete * centred))), 0.0)
