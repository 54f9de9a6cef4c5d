"""Whether, where and when a chain arrives. Sets of states are boolean masks."""

from dataclasses import dataclass

import numpy as np
from scipy import sparse

from ergode.chains.evolution import evolve_continuous, evolve_discrete
from ergode.chains.linear import LeakySystem
from ergode.chains.matrices import Matrix, restricted, row_sums, scaled, with_extra_state
from ergode.chains.structure import Classes, reachable
from ergode.errors import warn

_RAREST = 1e-290  # Nearer to underflow, the sums that give a chance lose their terms.


@dataclass(frozen=True)
class Passage:
    """`mean` is infinite unless arrival is certain; `conditional_mean` is NaN if it is impossible."""

    probability: float
    mean: float
    conditional_mean: float


def _on_the_way(rates: Matrix, target: np.ndarray, avoid: np.ndarray | None = None) -> np.ndarray:
    """The states outside the target that can reach it, without entering `avoid`."""
    if avoid is not None:
        rates = scaled(rates, 1.0 * ~avoid)
        if sparse.issparse(rates):
            rates.eliminate_zeros()
    live = reachable(rates, target, backward=True)
    return live & ~target


def first_passage(rates: Matrix, start: np.ndarray, target: np.ndarray) -> Passage:
    """The passage into `target` from the law `start`."""
    live = _on_the_way(rates, target)
    lost = ~live & ~target
    inner, leak = restricted(rates, live)
    system = LeakySystem(inner, leak)
    times = system.solve_left(start[live])
    # Certainty is a matter of structure: a chance of 1e-400 of getting lost still makes the mean infinite.
    if not lost.any() or not (
        start[lost].any() or row_sums(rates, lost)[live][reachable(inner, start[live] > 0)].any()
    ):
        return Passage(1.0, float(times.sum()), float(times.sum()))
    arriving = row_sums(rates, target)[live]
    probability = min(float(start[target].sum() + times @ arriving), 1.0)
    if probability > _RAREST:
        return Passage(probability, np.inf, float(system.solve_left(times) @ arriving / probability))
    if start[live].any():
        warn(
            "Arrival is possible, but its chance is under 1e-290. That reads as 0, and its mean time as NaN."
        )
    return Passage(0.0, np.inf, np.nan)


def passage_curves(
    rates: Matrix, start: np.ndarray, target: np.ndarray, times: np.ndarray, discrete: bool = False
) -> tuple[np.ndarray, np.ndarray]:
    """The chance of not having arrived by each time, and the density (or chance) of arriving at it."""
    inner, arriving = restricted(rates, ~target)
    chain = with_extra_state(inner, arriving, np.zeros(len(arriving)), stay=float(discrete))
    law = np.append(start[~target], start[target].sum())
    observe = np.vstack([np.column_stack([np.ones(len(arriving)), arriving]), [0.0, 0.0]])
    if not discrete:
        survival, density = evolve_continuous(chain, law, times, observe).T
        return np.minimum(survival, 1.0), density
    steps = np.column_stack([np.maximum(times - 1, 0), times]).ravel()
    steps = steps[np.append(True, steps[1:] > np.maximum.accumulate(steps)[:-1])]
    survival, flux = evolve_discrete(chain, law, steps, observe).T
    places = np.searchsorted(steps, times)
    return np.minimum(survival[places], 1.0), np.where(times == 0, law[-1], flux[places - 1])


def arrival_probability(rates: Matrix, target: np.ndarray, avoid: np.ndarray | None = None) -> np.ndarray:
    """From each state, the chance of reaching `target`, before `avoid` if that is given."""
    live = _on_the_way(rates, target, avoid)
    chances = target.astype(float)
    chances[live] = LeakySystem(*restricted(rates, live)).solve_right(row_sums(rates, target)[live])
    return np.minimum(chances, 1.0)


def mean_times(rates: Matrix, target: np.ndarray) -> np.ndarray:
    """From each state, the mean time to reach `target`: infinite where that is not certain."""
    live = _on_the_way(rates, target)
    lost = ~live & ~target
    sure = live & ~_on_the_way(rates, lost, avoid=target) if lost.any() else live
    times = np.where(target, 0.0, np.inf)
    times[sure] = LeakySystem(*restricted(rates, sure)).solve_right(np.ones(sure.sum()))
    return times


def absorption(rates: Matrix, classes: Classes) -> tuple[np.ndarray, np.ndarray]:
    """From each state, the chance of ending in each closed class, and the mean time to enter one."""
    transient = ~classes.recurrent
    system = LeakySystem(*restricted(rates, transient))
    chances = (classes.labels == np.flatnonzero(classes.closed)[:, None]).astype(float)
    for ends in chances:
        ends[transient] = system.solve_right(row_sums(rates, ends)[transient])
    times = np.zeros(len(transient))
    times[transient] = system.solve_right(np.ones(transient.sum()))
    return np.minimum(chances.T, 1.0), times
