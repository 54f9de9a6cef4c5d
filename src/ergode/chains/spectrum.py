"""How fast a chain forgets: reversibility, mixing time and the variance of averages."""

from collections import deque
from collections.abc import Callable

import numpy as np

from ergode.chains.evolution import squared, transition_matrix
from ergode.chains.linear import LeakySystem
from ergode.chains.matrices import Matrix, as_dense, off_diagonal, restricted, scaled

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


def worst_mixing_time(matrix: Matrix, law: np.ndarray, distance: float, discrete: bool) -> float:
    """When every start is within `distance` of the law in total variation: square, then bisect."""

    def unmixed(laws: np.ndarray) -> np.ndarray:
        return np.abs(laws - law).sum(axis=1) / 2 > distance

    if 1 - law.min() <= distance:
        return 0.0
    step, transitions = 1.0, as_dense(matrix)
    if not discrete:
        step = 2.0**-30 / -transitions.diagonal().min()
        transitions = transition_matrix(transitions, step)
    ladder = deque([(step, transitions)], maxlen=40 if discrete else 24)
    while unmixed(transitions).any():
        step, transitions = 2 * step, squared(transitions)
        if step == np.inf:
            return step
        ladder.append((step, transitions))
    reached, time = None, 0.0
    for step, transitions in reversed(ladder):
        further = transitions if reached is None else reached @ transitions
        if (slow := unmixed(further)).any():  # A start that has mixed stays so, and is dropped.
            reached, time = further[slow], time + step
    return time + ladder[0][0]


def mixing_time_from(
    evolve: Callable[[np.ndarray, np.ndarray], np.ndarray],
    start: np.ndarray,
    law: np.ndarray,
    distance: float,
    unit: float,
    discrete: bool,
) -> float:
    """The same from one start: `evolve(law, waits)` goes on by ever longer waits, and then by finer ones."""
    time, width, bracketed = 0.0, 8 * unit, False
    if np.abs(start - law).sum() / 2 <= distance:
        return time
    while True:
        waits = np.arange(1, 9) * (width / 8)
        laws = evolve(start, waits)
        unmixed = int((np.abs(laws - law).sum(axis=1) / 2 > distance).sum())
        unmixed = min(unmixed, 7) if bracketed else unmixed
        if unmixed:
            time, start = time + waits[unmixed - 1], laws[unmixed - 1]
        bracketed = unmixed < 8
        if bracketed and waits[0] <= (max(1, 1e-12 * time) if discrete else 1e-7 * time):
            return float(time + waits[0])
        width = width / 8 if bracketed else width * 8
