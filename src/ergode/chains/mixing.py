"""The time that a chain takes to come near its stationary law, in total variation."""

from collections import deque
from collections.abc import Callable

import numpy as np

from ergode.chains.evolution import evolve_continuous, evolve_discrete, product, squared, transition_matrix
from ergode.chains.matrices import MOST_DENSE, Matrix, as_dense, exit_rates
from ergode.chains.structure import Classes, cycles
from ergode.engine.native import native_with

_TIE = 1e-13  # A periodic chain can stay at the very distance that was asked for.


def mixing_time(
    matrix: Matrix,
    classes: Classes,
    law: np.ndarray,
    start: np.ndarray | None,
    distance: float,
    discrete: bool,
) -> float:
    """From the law `start`, or else from the worst state."""
    (period,), phases = cycles(matrix, classes) if discrete else ((1,), np.zeros(0, int))
    distance += _TIE * (period > 1)

    def never_mixes(current: np.ndarray) -> bool:
        """Whatever a phase holds beyond its share goes round for ever."""
        if period == 1:
            return False
        return (np.bincount(phases, current[classes.recurrent]) - 1 / period).clip(0).sum() > distance

    if start is not None:
        return _time_from(matrix, law, start, distance, discrete, never_mixes)
    if 1 - 1 / period > distance:
        return np.inf
    if len(law) > MOST_DENSE:
        raise ValueError(f"The worst start is sought among at most {MOST_DENSE:,} states. Pass start=.")
    return _worst_time(matrix, law, distance, discrete)


def _worst_time(matrix: Matrix, law: np.ndarray, distance: float, discrete: bool) -> float:
    """When every start is within `distance` of the law in total variation: square, then bisect."""
    if 1 - law.min() <= distance:
        return 0.0
    step, transitions = 1.0, as_dense(matrix)
    if not discrete:
        step = 2.0**-30 / -transitions.diagonal().min()
        transitions = transition_matrix(transitions, step)
    ladder = deque([(step, transitions)], maxlen=40 if discrete else 24)
    while len(_unmixed(transitions, law, distance)):
        step, transitions = 2 * step, squared(transitions)
        if step == np.inf:
            return step
        ladder.append((step, transitions))
    reached, time = None, 0.0
    for step, transitions in reversed(ladder):
        further = transitions if reached is None else product(reached, transitions)
        if len(slow := _unmixed(further, law, distance)):  # A start that has mixed stays so, and is dropped.
            reached, time = further.take(slow, axis=0), time + step
    return float(time + ladder[0][0])


@native_with(fastmath={"reassoc"})
def _unmixed(laws: np.ndarray, law: np.ndarray, distance: float) -> np.ndarray:
    """The rows that are further than `distance` from the law."""
    rows, count = np.empty(len(laws), np.intp), 0
    for row in range(len(laws)):
        total = 0.0
        for state in range(len(law)):
            total += abs(laws[row, state] - law[state])
        rows[count] = row
        count += total > 2 * distance
    return rows[:count]


def _time_from(
    matrix: Matrix, law: np.ndarray, start: np.ndarray, distance: float, discrete: bool, never_mixes: Callable
) -> float:
    """Go on by ever longer waits, and then by finer ones."""
    evolve = evolve_discrete if discrete else evolve_continuous
    time, width, bracketed = 0.0, 8.0 if discrete else 8 / (exit_rates(matrix).max() or 1.0), False
    if np.abs(start - law).sum() / 2 <= distance:
        return time
    while not never_mixes(start):
        waits = np.arange(1, 9) * (width / 8)
        laws = evolve(matrix, start, waits)
        unmixed = int((np.abs(laws - law).sum(axis=1) / 2 > distance).sum())
        unmixed = min(unmixed, 7) if bracketed else unmixed
        if unmixed:
            time, start = time + waits[unmixed - 1], laws[unmixed - 1]
        bracketed = unmixed < 8
        if bracketed and waits[0] <= (max(1, 1e-12 * time) if discrete else 1e-7 * time):
            return float(time + waits[0])
        width = width / 8 if bracketed else width * 8
    return np.inf
