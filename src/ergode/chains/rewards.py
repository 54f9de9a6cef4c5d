"""A reward's total excess over its long-run mean (Poisson's equation), and the variance of its averages."""

import functools
from collections.abc import Callable

import numpy as np

from ergode.chains.linear import LeakySystem
from ergode.chains.matrices import Matrix, row_sums


def poisson_solver(rates: Matrix, law: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
    """Maps a reward to its total excess over the long-run mean, from each state."""
    return functools.partial(_excess, LeakySystem(rates, _leak_at(law.argmax(), rates)), law)


def law_and_solver(rates: np.ndarray) -> tuple[np.ndarray, Callable[[np.ndarray], np.ndarray]] | None:
    """The law of an irreducible chain and its `poisson_solver` from one elimination, given a lucky guess.

    The chain leaks at one state. That must be a likely one, or the excess loses digits.
    """
    anchor = row_sums(rates.T).argmax()  # The state that gains most from an even start.
    leak = _leak_at(anchor, rates)
    system = LeakySystem(rates, leak)
    try:
        law = system.solve_left(leak)
    except ValueError:  # Beside the others, this state is too rare for floating point.
        return None
    law /= law.sum()
    return (law, functools.partial(_excess, system, law)) if law[anchor] > 0.01 * law.max() else None


def _leak_at(state: np.intp, rates: Matrix) -> np.ndarray:
    """A leak at one state changes no proportions in the time spent from it, and no differences of excess."""
    return (np.arange(rates.shape[0]) == state) * (rates.max() or 1.0)


def _excess(system: LeakySystem, law: np.ndarray, reward: np.ndarray) -> np.ndarray:
    excess = system.solve_right(reward - law @ reward)
    return excess - law @ excess


def asymptotic_variance(law: np.ndarray, solve: Callable, reward: np.ndarray, discrete: bool) -> float:
    """The limit of time x the variance of the reward's time average."""
    centred = reward - law @ reward
    return max(float(law @ (centred * (2 * solve(centred) - discrete * centred))), 0.0)
