"""Expectations to a tolerance, by Giles's multilevel Monte Carlo.

Each level has twice the steps of the one below. The mean at the top level is that at a base level, which is
cheap to sample, plus the mean differences between neighbouring levels, which vary little. The last
difference bounds the bias. An exact simulation is the case of one level and no bias.
"""

import abc
import functools
import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from ergode.errors import SimulationError
from ergode.integration.goal import Goal, shortfall
from ergode.integration.moments import Moments
from ergode.integration.tails import INFINITE_VARIANCE
from ergode.results import Estimate, shaped

_FIRST_PATHS, _FIRST_PAIRS = 8192, 1024
_PATHS_TO_JUDGE_A_TAIL = 2**21
_PATHS_TO_SEARCH = 2**25
# Beyond this factor either way, squares leave the range of floating point.
_MOST_EXTREME = 1e120
_BIAS_SHARE = 0.6
_MOST_GROWTH, _WAITING = 16, 16
_TINY = np.finfo(float).tiny
# An error this many times the tolerance leaves enough work to pay for a trial of antithetic paths.
_FAR_FROM_THE_GOAL = 6
# A failure this many levels above the first top is the model's own, and not a coarse step's.
_LEVELS_TO_A_REAL_FAULT = 3
_MOST_LEVELS_ADDED = 24


@dataclass(frozen=True)
class Term:
    """The formula at one level, or, if `paired`, its change from the level below on the same noise."""

    level: int
    paired: bool


def merged(parts: Iterable[tuple[Moments, ...]]) -> tuple[Moments, ...]:
    """The sums of samples of a term, some of which may lack its halves."""
    sums: tuple[Moments, ...] = ()
    for part in parts:
        sums = (*map(Moments.__add__, sums, part), *sums[len(part) :], *part[len(sums) :])
    return sums


class Levels(abc.ABC):
    """A model and a formula. `order` is that of the bias in the step, or None if there is but one level."""

    method: str
    shape: tuple[int, ...]
    order: float | None = None
    # A level that is known to be stable and fairly accurate.
    top = 0
    is_random = True
    # The most that one path can differ from the rest, where that is known, and otherwise 0.
    reach: float = 0.0
    paths_per_sample = 1
    # The default budget, in the units of `cost`.
    most_work = math.inf

    @abc.abstractmethod
    def sample(self, term: Term, first: int, count: int) -> tuple[Moments, ...]:
        """Moments of the samples from number `first` on. The first pairs add those of their two halves."""

    def cost(self, term: Term) -> float:
        return 1.0

    def try_mirroring(self, level: int) -> bool:
        """Switch to antithetic paths if a trial shows that they pay. Earlier samples then do not count."""
        return False

    def describe(self, base: int, top: int) -> dict[str, object]:
        return {}


class Expectation:
    """One call. Without `multilevel`, the top level alone makes the estimate."""

    def __init__(self, levels: Levels, goal: Goal, multilevel: bool = True) -> None:
        self._levels, self._goal, self._multilevel = levels, goal, multilevel
        self._found: dict[Term, tuple[Moments, ...]] = {}
        self._base = self._top = levels.top
        self._lowest = 0
        self._paths, self._work = 0, 0.0
        self._rounds: list[tuple[int, np.ndarray, np.ndarray]] = []

    def solve(self, seed: int) -> Estimate:
        while True:
            try:
                self._survey()
                if not self._advance():
                    return self._estimate(seed)
            except SimulationError:
                if not self._abandon_failed_level():
                    raise

    def _abandon_failed_level(self) -> bool:
        """A step that is too coarse can blow up, or leave the formula's domain, where finer ones do not."""
        self._lowest = self._failing.level + (not self._failing.paired)
        self._top = max(self._top, self._lowest + 1)
        return self._levels.order is not None and self._lowest <= self._levels.top + _LEVELS_TO_A_REAL_FAULT

    def _count(self, term: Term) -> int:
        return self._found[term][0].count if term in self._found else 0

    def _fill(self, term: Term, count: float) -> None:
        if (more := int(count) - self._count(term)) > 0:
            self._failing = term
            found = self._levels.sample(term, self._count(term), more)
            self._found[term] = merged([self._found.get(term, ()), found])
            self._paths += more * self._paths_in(term)
            self._work += more * self._levels.cost(term)

    def _paths_in(self, term: Term) -> int:
        return self._levels.paths_per_sample * (1 + term.paired)

    def _first(self, term: Term) -> float:
        if not self._levels.is_random:
            return 1
        share = 1 if self._levels.order is None else 32
        cap = min(
            self._goal.budget / self._paths_in(term) / share,
            self._levels.most_work / self._levels.cost(term) / 256,
        )
        return max(min(_FIRST_PAIRS if term.paired else _FIRST_PATHS, cap), 16)

    @property
    def _terms(self) -> list[Term]:
        return [Term(self._base, False), *(Term(level + 1, True) for level in range(self._base, self._top))]

    def _survey(self) -> None:
        """Choose the base: go down for as long as splitting a level in two makes it cheaper."""
        if self._levels.order is not None:
            self._base = self._top
            for level in range(self._top, self._lowest, -1):
                pair = Term(level, True)
                # A long run can afford to know its choice better.
                affordable = min(self._work / 500 / self._levels.cost(pair), 32 * _FIRST_PAIRS)
                self._fill(pair, max(self._first(pair), affordable * (affordable > 2 * self._count(pair))))
                split = self._effort(pair) + self._effort(Term(level - 1, False))
                # Where it is close, keep the samples that a base already has.
                reluctance = (
                    1.15 if self._count(Term(level, False)) > self._count(Term(level - 1, False)) else 0.9
                )
                if (
                    self._multilevel
                    and level == self._base
                    and split * reluctance < self._effort(Term(level, False))
                ):
                    self._base -= 1
                elif level < self._top:
                    break
        self._fill(self._terms[0], self._first(self._terms[0]))

    def _moments(self, term: Term) -> Moments:
        """The best that is known of a term, if need be from the halves of the pairs beside it."""
        sources = (
            [(term, 0)]
            if term.paired
            else [(term, 0), (Term(term.level, True), 1), (Term(term.level + 1, True), 2)]
        )
        return max(
            (self._found[each][part] for each, part in sources if each in self._found),
            key=lambda each: each.count,
        )

    def _variance(self, term: Term) -> np.ndarray:
        moments = self._moments(term)
        if not term.paired:
            return moments.variance
        # Across a barrier or in a rare event, levels differ on few paths but by much. Allow for one more.
        usual = self._usual()
        typical = (usual.variance + usual.mean**2) / np.where(usual.size > 0, usual.size, 1.0)
        unseen = np.minimum(typical, usual.peaks[:, -1]) ** 2 / moments.count
        return moments.variance + np.minimum(unseen, 2 * usual.variance)

    def _usual(self) -> Moments:
        """The largest sample of the formula itself, at whatever level."""
        samples = (found[term.paired] for term, found in self._found.items() if term.level >= self._lowest)
        return max(samples, key=lambda each: each.count)

    def _effort(self, term: Term) -> float:
        """The square root of the work that a term needs, up to a factor that all terms share."""
        usual = self._usual().variance
        relative = self._variance(term)[usual > 0] / usual[usual > 0]
        return math.sqrt(relative.max(initial=0.0) * self._levels.cost(term))

    def _bias(self) -> tuple[np.ndarray, np.ndarray]:
        """A bound on the bias of the top level, and the part of it that is mere sampling noise."""
        if self._levels.order is None:
            return np.zeros(1), np.zeros(1)
        ratio, last, before = (
            2 ** min(self._levels.order, 1),
            Term(self._top, True),
            Term(self._top - 1, True),
        )
        size, noise = abs(self._moments(last).mean), np.sqrt(self._variance(last) / self._count(last))
        if before in self._found and before.level > self._lowest:  # One difference can be small by chance.
            certain = abs(self._moments(before).mean) - 2 * np.sqrt(
                self._variance(before) / self._count(before)
            )
            size = np.maximum(size, certain / 2 ** (self._levels.order + 1))
        return np.hypot(size, noise) / (ratio - 1), noise / (ratio - 1)

    @property
    def _lent(self) -> int:
        """The number of the lowest pairs, if their coarse halves are all known, and so add to the base."""
        if self._base == self._top:
            return 0
        change, _, coarse = self._found[self._terms[1]]
        return coarse.count if coarse.count == change.count else 0

    def _reading(self) -> tuple[np.ndarray, np.ndarray]:
        """The value and the variance that sampling gives it."""
        found, covariance = [self._found[term][0] for term in self._terms], 0.0
        if self._lent:
            change, fine, coarse = self._found[self._terms[1]]
            found[0], covariance = found[0] + coarse, (fine.variance - coarse.variance - change.variance) / 2
        value = functools.reduce(np.add, (each.mean for each in found))
        variances = [self._variance(term) / self._count(term) for term in self._terms[1:]]
        own = (
            np.maximum(found[0].variance + 2 * covariance, 0) * (1 + 1.5 * max(found[0].tail - 0.25, 0)) ** 2
        )
        variance = sum(variances, own / found[0].count)
        if self._levels.is_random:  # No spread so far shows only that any other outcome is rare.
            unseen = 1.5 * (self._levels.reach or found[0].size) / found[0].count
            variance = np.where(found[0].squares > 0, variance, variance + unseen**2)
        return value, variance

    def _allowed(self, value: np.ndarray) -> np.ndarray:
        base = self._base_sample
        if self._goal.has_tolerance:
            return self._goal.allowed(value, base.size)
        return np.maximum(1.2 * np.sqrt(base.variance / self._goal.budget), base.size / self._goal.budget)

    @property
    def _base_sample(self) -> Moments:
        return self._found[self._terms[0]][0]

    def _advance(self) -> bool:
        """Take stock, and take more samples or add a level. False if there is nothing more to do."""
        _require_moderate(self._base_sample.size)
        (value, variance), (bias, noise) = self._reading(), self._bias()
        allowed, error, base = self._allowed(value), np.sqrt(variance + bias**2), self._base_sample
        # A component that was 0 on every path has no scale, unless it is a condition.
        blank = (base.size == 0) & self._levels.is_random
        error = np.where(blank & (self._levels.reach == 0), np.inf, error)
        self._rounds.append((self._paths, value, error))
        self._shortfall, heavy = shortfall(error, allowed), base.tail > INFINITE_VARIANCE
        if not self._goal.has_tolerance and self._levels.order is None:
            return self._spend({self._terms[0]: 2 * base.count})
        blank &= error > allowed
        searching = blank.any() and base.count < _PATHS_TO_SEARCH and self._work < self._levels.most_work / 64
        if searching or ((heavy or base.is_dominated) and base.count < _PATHS_TO_JUDGE_A_TAIL):
            return self._spend({self._terms[0]: 4 * base.count})
        if (blank | (error <= allowed)).all() or (heavy and base.count > 4 * _PATHS_TO_JUDGE_A_TAIL):
            return False
        much_remains = self._goal.has_tolerance and shortfall(np.sqrt(variance), allowed) > _FAR_FROM_THE_GOAL
        if (
            much_remains
            and 64 * self._paths < self._goal.budget
            and not base.is_dominated
            and self._mirrors()
        ):
            return True
        allowed = np.where(blank, np.inf, allowed)
        # A first value that happens to lie near 0 must not call for endless levels.
        return self._improve(np.maximum(allowed, self._goal.rtol * np.sqrt(variance)), variance, bias, noise)

    def _mirrors(self) -> bool:
        self._failing = self._terms[0]
        if mirrors := self._levels.try_mirroring(self._base):
            self._found.clear()
        return mirrors

    def _improve(
        self, allowed: np.ndarray, variance: np.ndarray, bias: np.ndarray, noise: np.ndarray
    ) -> bool:
        room = _BIAS_SHARE * allowed
        if ((bias > room) & ((bias > 2.5 * noise) | (noise < 0.5 * room))).any():
            return self._add_level()
        if not (bias > room).any():
            return self._spend(self._allocation(np.maximum(allowed**2 - bias**2, _TINY), variance))
        # Until the bias is known to fit, the levels may yet change, so most of the sampling waits.
        wanted, last = (
            self._allocation(np.maximum(_WAITING * allowed**2, _TINY), variance),
            Term(self._top, True),
        )
        growth = min(max(shortfall(noise, 0.6 * room) ** 2, 1.5), 4)
        wanted[last] = max(wanted.get(last, 0), growth * self._count(last))
        return self._spend(wanted)

    def _allocation(self, target: np.ndarray, variance: np.ndarray) -> dict[Term, float]:
        """The numbers of samples that bring the variance to the target at the least cost."""
        terms = self._terms
        counts = np.array([self._count(term) for term in terms], float)
        counts[0] += self._lent
        costs = np.array([self._levels.cost(term) for term in terms])[:, None]
        variances = np.array([self._variance(term) for term in terms])
        variances[0] = np.maximum(variance - (variances[1:] / counts[1:, None]).sum(axis=0), 0) * counts[0]
        best, short = np.full(len(terms), np.inf), np.ones(len(terms), bool)
        for _ in range(2):  # A term that has more than its share leaves room for the others.
            room = np.maximum(target - (variances / counts[:, None])[~short].sum(axis=0), _TINY)
            with np.errstate(over="ignore", invalid="ignore"):
                ideal = np.sqrt(variances / costs) * np.sqrt(variances * costs)[short].sum(axis=0) / room
            best = np.minimum(best, 1.02 * np.nan_to_num(ideal).max(axis=1) + 1)
            short = best > counts
        # Come near first, since the levels and the variances may yet change.
        best = np.minimum(np.where(best > 3 * counts, best / 2, best), _MOST_GROWTH * counts)
        best = np.where(best > counts, np.maximum(best, 1.03 * counts), counts)
        best[0] -= self._lent
        return dict(zip(terms, best.tolist(), strict=True))

    def _share_affordable(self, more: dict[Term, float]) -> float:
        paths = sum(count * self._paths_in(term) for term, count in more.items())
        work = sum(count * self._levels.cost(term) for term, count in more.items())
        limited = self._goal.has_tolerance or self._levels.order is None
        by_paths = (self._goal.budget - self._paths) / paths if limited else 1.0
        return min(1.0, by_paths, (self._levels.most_work - self._work) / work)

    def _spend(self, wanted: dict[Term, float]) -> bool:
        more = {
            term: count - self._count(term)
            for term, count in wanted.items()
            if count >= self._count(term) + 1
        }
        if not more or not self._levels.is_random:
            return False
        share, before = self._share_affordable(more), self._paths
        for term, count in more.items():
            self._fill(term, self._count(term) + share * count + 1e-6)
        return self._paths > before

    def _add_level(self) -> bool:
        pair = Term(self._top + 1, True)
        if (
            self._top >= self._levels.top + _MOST_LEVELS_ADDED
            or self._share_affordable({pair: 9 * self._first(pair)}) < 1
        ):
            return False
        self._top += 1
        return True

    def _doubt(self, value: np.ndarray, error: np.ndarray) -> str | None:
        """The gravest reason not to trust the result."""
        base = self._base_sample
        if self._levels.is_random and self._shortfall > 1 and (base.size == 0).any():
            return (
                f"The formula was 0 on all {base.count:,} paths, so its mean is not known to the tolerance. "
                "If the event is rare, use first_passage or evolve, which do not sample."
            )
        if base.tail > INFINITE_VARIANCE:
            return (
                "The formula has rare, huge values, and its variance seems infinite, so the error may be "
                "much larger than stated. Bound the formula, or take its logarithm."
            )
        if self._goal.has_tolerance and self._shortfall > 1:
            return self._goal.missed(self._paths, self._shortfall, bool((abs(value) < 3 * error).any()))
        if base.is_dominated and 3 * error.max() > abs(value).max():
            return f"A handful of the {base.count:,} paths decide the result. Allow more paths."
        return None

    def _estimate(self, seed: int) -> Estimate:
        _, value, error = self._rounds[-1]
        doubt, shape = self._doubt(value, error), functools.partial(shaped, shape=self._levels.shape)
        stopped = "budget"
        if (self._goal.has_tolerance and self._shortfall <= 1) or self._base_sample.tail > INFINITE_VARIANCE:
            stopped = "doubt" if doubt else self._goal.met_by(error)
        return Estimate(
            shape(value),
            shape(error),
            self._paths,
            f"multilevel {self._levels.method}" if self._base < self._top else self._levels.method,
            stopped,
            converged=doubt is None,
            bias=shape(self._bias()[0] + np.zeros_like(value)),
            degrees_of_freedom=self._count(self._terms[0]) - 1 or math.inf,
            seed=seed,
            notes=(doubt,) if doubt else (),
            details={
                "samples": [self._count(term) for term in self._terms],
                **self._levels.describe(self._base, self._top),
            },
            rounds=[(paths, shape(value), shape(error)) for paths, value, error in self._rounds],
        )


def _require_moderate(sizes: np.ndarray) -> None:
    for size in sizes[(sizes > _MOST_EXTREME) | ((sizes > 0) & (sizes < 1 / _MOST_EXTREME))]:
        raise ValueError(f"The formula's values are near {size:.0e}, too extreme for a variance. Rescale it.")
