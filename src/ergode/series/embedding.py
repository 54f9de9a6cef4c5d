"""The jump rates of a count, from the Markov process whose transitions best match those seen.

Several jumps in a step blur an abrupt change of rate, as at an empty queue, over all the states that the step
reaches. No extrapolation within one state undoes that, but a fit to all states at once does.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import linalg, special

from ergode.series.binning import Steps

_MOST_STATES = 100
_LONGEST, _FEW_STATES = 3, 12  # The longest jump that is tried, unless the states are so few.
_MOST_JUMPS = 40  # In a step.
_FEWEST_AT_A_WALL, _PADDING = 10, 3
# Neighbouring states' log rates differ by Student's t of this scale. Its tails let the data show a cliff.
_SCALE, _FREEDOM = 0.5, 3
_VAGUE = 0.01  # The precision of a rate about which the data say nothing.
_ITERATIONS, _SETTLED = 15, 0.02
_SURE, _SURELY_WRONG = 3, 5  # Standard errors.
_SLIGHT = 0.01  # A correlation with the last step that is too small to bias the rates.
_TRACE, _TINY = 1e-6, 1e-12


class Rates(NamedTuple):
    """In each bin, with NaN where it lies beyond the fit."""

    rate: np.ndarray
    error: np.ndarray
    is_sound: bool  # Whether the data look like a Markov process of small jumps.


@dataclass(frozen=True)
class _Model:
    """Jumps of some sizes from every state, in order of size, and what was seen of them."""

    counts: np.ndarray  # Of the steps from each state to each other.
    durations: np.ndarray  # A fair sample of the steps' own.
    sizes: list[int]

    @cached_property
    def jumps(self) -> np.ndarray:
        """The state that each leaves, and the one that it reaches."""
        states = range(len(self.counts))
        pairs = [(state, state + size) for size in self.sizes for state in states if state + size in states]
        return np.transpose(pairs)

    @cached_property
    def lengths(self) -> np.ndarray:
        return self.jumps[1] - self.jumps[0]

    def transitions(self, logs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The chances over one step, and their slopes in the log rates, as (jumps, from, to)."""
        (moves, chances), (sources, targets) = self._uniformised(logs), self.jumps
        identity = np.eye(len(moves))
        before, after = [identity], [chances[-1] * identity]
        for chance in chances[-2::-1]:  # Horner's rule, whose partial sums are what follows each tick.
            before.append(before[-1] @ moves)
            after.append(moves @ after[-1] + chance * identity)
        early, late = np.transpose(before[:-1], (2, 1, 0)), np.swapaxes(after[-2::-1], 0, 1)
        effects = (late[targets] - late[sources]) * moves[sources, targets][:, None, None]
        return after[-1] + _TINY, early[sources] @ effects

    def _uniformised(self, logs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The moves at each tick of a clock that outruns every rate, and the chances of so many ticks."""
        rates = np.zeros(self.counts.shape)
        rates[tuple(self.jumps)] = np.exp(logs)
        pace = rates.sum(axis=1).max()
        means = pace * self.durations[:, None]
        ticks = np.arange(means.max() + 5 * np.sqrt(means.max()) + 8)
        chances = np.exp(ticks * np.log(means) - means - special.gammaln(ticks + 1)).mean(axis=0)
        return rates / pace + np.diag(1 - rates.sum(axis=1) / pace), chances

    def scoring(self, logs: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The gradient and information of the log-likelihood, and the expected counts."""
        chances, slopes = self.transitions(logs)
        expected = self.counts.sum(axis=1, keepdims=True) * chances
        cells = (expected > 1e-3) | (self.counts > 0)
        slopes = slopes[:, cells] / chances[cells]
        # A step that the model all but rules out would otherwise throw the rates far off.
        information = (slopes * np.maximum(expected, self.counts / 10)[cells]) @ slopes.T
        return slopes @ (self.counts - expected)[cells], information, expected

    def prior(self, logs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The gradient and information of the belief that neighbouring states have similar rates."""
        differences = np.diff(np.eye(len(logs)), axis=0)[np.diff(self.lengths) == 0]
        stiffness = (_FREEDOM + 1) / (_FREEDOM * _SCALE**2 + (differences @ logs) ** 2)
        information = (differences.T * stiffness) @ differences
        return -information @ logs, information + _VAGUE * np.eye(len(logs))


class _Fit(NamedTuple):
    """The rates out of each state, allowing for jumps one unit longer than any that were fitted."""

    rates: np.ndarray
    covariance: np.ndarray
    needs_longer: bool
    matches: bool  # Whether it needs none, and shows no other misfit.


def jump_rate(steps: Steps, unit: float, bins: np.ndarray, kept: np.ndarray) -> Rates | None:
    """For changes that are multiples of `unit`. None if the states or the jumps are too many for a fit."""
    places = (steps.start - min(steps.start.min(), (steps.start + steps.change).min())) / unit
    starts, moves = np.rint(places).astype(int), np.rint(steps.change / unit).astype(int)
    guess = (moves**2).sum() / steps.duration.sum()
    # Of very many states, the lowest are fitted, since that is where a count has its wall.
    is_near = starts < (_MOST_STATES - abs(moves).max() if (starts + moves).max() > _MOST_STATES else np.inf)
    is_whole = np.bincount(bins, ~is_near)[kept] == 0
    # The longest steps would take most of the time, and say least.
    is_used = is_near & (steps.duration < min(_MOST_JUMPS / guess, 3 * steps.duration.mean()))
    is_enough = is_whole.any() and 2 * is_used.sum() > is_near.sum() and moves[is_used].any()
    if not is_enough or abs(places - starts).max() > 1e-3:
        return None
    counts, first = _table(starts[is_used], moves[is_used])
    longest = len(counts) - 1 if len(counts) <= _FEW_STATES else _LONGEST
    if _mean_squared_size(starts[is_used], moves[is_used], steps.duration[is_used]) > longest**2:
        return None  # The fit would be slow, and fail.
    fit = _simplest_fit(counts, _sample_of(steps.duration[is_used]), guess, longest)
    times = np.zeros((bins.max() + 1, len(counts)))
    np.add.at(times, (bins[is_used], starts[is_used] + first), steps.duration[is_used])
    shares = times[kept] / times[kept].sum(axis=1, keepdims=True).clip(_TINY * steps.duration.min())
    rate = np.where(is_whole & shares.any(axis=1), shares @ fit.rates, np.nan)
    # The logarithm of a rate is what has a normal error, so there is more room above than below.
    error = rate * np.expm1(np.minimum(np.sqrt(((shares @ fit.covariance) * shares).sum(axis=1)) / rate, 10))
    return Rates(rate, error, fit.matches and not _remembers(moves, starts, steps.chained))


def _mean_squared_size(starts: np.ndarray, moves: np.ndarray, durations: np.ndarray) -> float:
    """Of the jumps, as the fourth cumulant of a step over the second."""
    times = np.bincount(starts, durations)[starts] / durations
    squares = (moves - np.bincount(starts, moves)[starts] / times) ** 2
    variances = np.bincount(starts, squares)[starts] / times
    return (squares**2 - 3 * variances**2).sum() / (squares.sum() + _TINY)


def _table(starts: np.ndarray, moves: np.ndarray) -> tuple[np.ndarray, int]:
    """The counts of transitions, and how many unseen states come first. A thin tail goes on unseen."""
    ends = starts + moves
    size = max(starts.max(), ends.max()) + 1
    counts = np.bincount(starts * size + ends, minlength=size * size).reshape(size, size)
    padding = _PADDING * (np.maximum(counts.sum(axis=0), counts.sum(axis=1))[[0, -1]] < _FEWEST_AT_A_WALL)
    return np.pad(counts, padding), padding[0]


def _sample_of(durations: np.ndarray) -> np.ndarray:
    if np.ptp(durations) < 1e-6 * durations[0]:
        return durations[:1]
    return np.array([part.mean() for part in np.array_split(np.sort(durations), min(len(durations), 200))])


def _simplest_fit(counts: np.ndarray, durations: np.ndarray, guess: float, longest: int) -> _Fit:
    """With jumps of one unit, and longer ones only as far as the data call for them."""
    ways = [way for way, seen in ((-1, np.tril(counts, -1)), (1, np.triu(counts, 1))) if seen.any()]
    sizes: list[int] = []
    for size in range(1, longest + 1):
        sizes = sizes + [way * size for way in ways]
        model = _Model(counts, durations, sizes)
        logs = _most_probable(model, np.log(guess / len(sizes) / model.lengths**2))
        fit = _checked(model, logs, [way * (size + 1) for way in ways])
        if fit.matches or not (fit.needs_longer or len(counts) <= _FEW_STATES):
            break
    return fit


def _most_probable(model: _Model, logs: np.ndarray) -> np.ndarray:
    """The log rates, by Fisher's scoring."""
    highest = np.log(2 * _MOST_JUMPS / model.durations.max())
    for _ in range(_ITERATIONS):
        (gradient, information, _), (pull, stiffness) = model.scoring(logs), model.prior(logs)
        step = np.linalg.solve(information + stiffness, gradient + pull)
        logs = np.minimum(logs + step.clip(-1, 1), highest)
        if step @ (gradient + pull) < _SETTLED:
            break
    return logs


def _checked(model: _Model, logs: np.ndarray, longer: list[int]) -> _Fit:
    """Add a trace of `longer` jumps, and see how much of them the data want, and how much they could hide.

    Many jumps in a step look much like fewer and longer ones, and the error of a rate must allow for that.
    """
    wider, count = _Model(model.counts, model.durations, model.sizes + longer), len(logs)
    totals = np.bincount(model.jumps[0], np.exp(logs), len(model.counts)) + _TINY * np.exp(logs.max())
    logs = np.append(logs, np.log(_TRACE * totals[wider.jumps[0, count:]]))
    gradient, information, expected = wider.scoring(logs)
    # The unknowns are the fitted log rates, and one share for all the longer jumps of each size.
    unknowns = np.hstack([np.eye(len(logs), count), np.equal.outer(wider.lengths, longer) / _TRACE])
    pull, stiffness = model.prior(logs[:count])
    stiffness = linalg.block_diag(stiffness, np.eye(len(longer)))
    covariance = np.linalg.inv(unknowns.T @ information @ unknowns + stiffness)
    step = covariance @ (gradient @ unknowns + np.append(pull, np.zeros(len(longer))))
    surprise = (step / np.sqrt(covariance.diagonal()))[count:].max()
    slopes = (np.equal.outer(range(len(totals)), wider.jumps[0]) * np.exp(logs)) @ unknowns
    needs_longer = bool(surprise > _SURE)
    matches = bool(not needs_longer and _misfit(model.counts, expected) < _SURELY_WRONG)
    return _Fit(totals, slopes @ covariance @ slopes.T, needs_longer, matches)


def _misfit(counts: np.ndarray, expected: np.ndarray) -> float:
    """Pearson's statistic of how far the steps go, in standard errors."""
    starts, ends = np.indices(counts.shape)
    moves = (ends - starts + len(counts)).ravel()
    seen, wanted = np.bincount(moves, counts.ravel()), np.bincount(moves, expected.ravel())
    freedom = np.count_nonzero(wanted > 1)
    return (((seen - wanted) ** 2 / (wanted + 1)).sum() - freedom) / np.sqrt(2 * freedom)


def _remembers(moves: np.ndarray, starts: np.ndarray, chained: np.ndarray) -> bool:
    """Whether a step's direction or size depends on the last one's, given the state between them."""
    first = np.flatnonzero(chained)
    states = np.unique(starts[first + 1], return_inverse=True)[1]
    for measure in (moves, abs(moves)):
        before, after = (
            each - (np.bincount(states, each) / np.bincount(states))[states]
            for each in (measure[first], measure[first + 1])
        )
        doubt = max(_SURE * np.linalg.norm(before * after), _SLIGHT * (after @ after))
        if abs(before @ after) > doubt:
            return True
    return False
