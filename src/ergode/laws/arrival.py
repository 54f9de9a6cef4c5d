"""Where and when probability leaves a fixed set of cells, over all time."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from scipy import sparse

from ergode.laws.balance import SlowMixingError
from ergode.laws.generator import Generator
from ergode.laws.operator import Operator
from ergode.laws.starts import Held, settled

LEAST, _LINGERING = 1e-300, 5
_NOTICED_FAULT, _HARMLESS_SHARE = 1e-7, 2e-5


@dataclass(frozen=True)
class Arrival:
    """For each sink, the chance of ending there and the mean of the time on those paths times that chance.

    `trapped` can never leave, and `undecided` had not left when the solver gave up. `doubt` is the error of
    extrapolating to late times, and a tail that `is_heavy` makes the mean infinite. What is trapped
    `is_restless` if it goes on moving. `residual` is the mean wait that is left at a random moment.
    """

    chances: np.ndarray
    moments: np.ndarray
    occupancy: np.ndarray
    trapped: float = 0.0
    undecided: float = 0.0
    doubt: float = 0.0
    is_heavy: bool = False
    is_restless: bool = False
    residual: float = 0.0

    @property
    def lingers(self) -> bool:
        """Whether a few paths take far longer than the mean. It holds if one in 1e7 adds 0.1% to that."""
        return bool(self.residual > _LINGERING * self.occupancy.sum())


def solved_arrival(generator: Generator, start: Held, operator: Operator | None = None) -> Arrival:
    """For a generator that never changes: two linear systems, however long the wait."""
    operator, model = operator or generator.operator, generator.space.model
    start = settled(start, operator.fates)
    if operator.is_positive:
        solve, caught = _occupation(operator, start.masses)
    else:
        solve, caught = _signed_occupation(operator), np.zeros(operator.size, bool)
    try:
        times = solve(start.masses)
    except ValueError:
        if (operator.targets[:, None] == operator.size + np.arange(model.sinks)[model.exit_sinks]).any():
            raise
        # No exit can be reached, and the far ends are never reached either.
        nothing = np.zeros(operator.sinks)
        return Arrival(nothing, nothing, np.zeros(operator.size), trapped=1.0, is_restless=True)
    chances = operator.outflow(times) + np.pad(start.sunk, (0, operator.sinks - model.sinks))
    # The tail of a draw, such as a normal reset, may stray by less than the cells' own error.
    allowed = _HARMLESS_SHARE * chances[model.exit_sinks].sum() * bool(model.spatial)
    if chances[model.faults].max() > max(_NOTICED_FAULT, allowed):
        raise generator.fault(chances, times.reshape(-1, generator.space.size).sum(axis=0), np.inf)
    scale = np.abs(times).sum() or 1.0  # The square of a very long time would overflow.
    remaining, trapped = solve(times / scale), 0.0
    moments = operator.outflow(remaining) * scale
    if caught.any():
        trapped = float(start.masses[caught].sum() + times @ (operator.closed().chain @ caught.astype(float)))
    is_restless = trapped > 0 and bool(operator.exits[caught & (operator.fates < 0)].any())
    return Arrival(chances, moments, times, trapped, is_restless=is_restless, residual=remaining.sum())


def reflected_arrival(generator: Generator, start: Held, operator: Operator | None = None) -> Arrival:
    """With the far ends closed, since the least leak would outrun the way back from a deep well.

    In place of its chance, each end gets the share of the time that is spent beside it.
    """
    from ergode.chains import structure  # It brings in Numba.

    operator, model = operator or generator.operator, generator.space.model
    size, sources, targets = operator.size, operator.sources, operator.targets
    is_final = np.isin(np.arange(operator.sinks), np.arange(model.faults.start, model.sinks))
    is_open = structure.reachable(operator.chain, np.append(np.zeros(size, bool), is_final), backward=True)
    kept = is_open[targets] | ~is_open[sources]  # A cut makes dead ends, which are closed too.
    arrival = solved_arrival(generator, start, operator.only(kept))
    shares = arrival.occupancy[sources] / arrival.occupancy.sum() * (targets >= size) * ~kept
    beside = np.bincount(np.maximum(targets - size, 0), shares, operator.sinks)
    return replace(arrival, chances=arrival.chances + beside)


def _occupation(operator: Operator, start: np.ndarray) -> tuple[Callable, np.ndarray]:
    """A solver for the time spent in each state, and the mask of states from which no sink can be reached."""
    from ergode.chains import linear, matrices, structure  # They bring in Numba.

    rates, leaks = operator.closed().chain, operator.leaks
    if operator.is_open_line:
        return linear.LeakySystem(rates, leaks).solve_left, np.zeros(operator.size, bool)
    if (operator.exits[operator.fates < 0] > 0).all() and (solve := _without_returns(rates, operator.exits)):
        return solve, np.zeros(operator.size, bool)
    caught = ~structure.reachable(rates, leaks > 0, backward=True)
    live = ~caught & structure.reachable(rates, start != 0)
    inner, into_traps = matrices.restricted(rates, live)
    system = linear.LeakySystem(inner, into_traps + leaks[live]) if live.any() else None

    def eliminated(source: np.ndarray) -> np.ndarray:
        times = np.zeros(operator.size)
        if system is not None:
            times[live] = system.solve_left(source[live])
        return times

    return eliminated, caught


def _without_returns(rates: sparse.csr_array, exits: np.ndarray) -> Callable | None:
    """A solver by substitution, if no state can be visited twice, as in an epidemic."""
    from scipy.sparse import csgraph, linalg  # Slow to import.

    count, ranks = csgraph.connected_components(rates, connection="strong")
    sources = np.repeat(np.arange(len(exits)), np.diff(rates.indptr))
    if (ranks[sources] <= ranks[rates.indices]).any():  # SciPy numbers a class after those it leads to.
        return None
    exits, order, states = np.where(exits > 0, exits, 1.0), np.argsort(ranks), np.arange(count)
    entries = np.append(-rates.data / exits[sources], np.ones(count))
    matrix = sparse.csc_array(
        (entries, (np.append(ranks[rates.indices], states), np.append(ranks[sources], states)))
    )
    return lambda source: (
        linalg.spsolve_triangular(matrix, source[order], False, unit_diagonal=True)[ranks] / exits
    )


def _signed_occupation(operator: Operator) -> Callable:
    solve = operator.inverse(
        1e-15 * np.abs(operator.exits).min(), iterate_to=1e-9 if operator.pattern.is_hard else None
    )

    def checked(source: np.ndarray) -> np.ndarray:
        times = solve(source)
        if not np.abs(times * operator.exits).sum() < 1e12 * np.abs(source).sum() + 1e-300:
            raise SlowMixingError(
                "This passage is too rare to compute with noise that is correlated or missing in some "
                "variables. Use a nearer target, or a model in fewer variables."
            )
        return times

    return checked
