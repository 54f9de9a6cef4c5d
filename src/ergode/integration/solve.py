"""Integrate to a goal: take more points until the error is small and can be believed."""

import functools
import math
from dataclasses import replace
from typing import Any

import numpy as np

from ergode.engine.runner import Runner
from ergode.errors import SimulationError
from ergode.integration import ends, frames, training
from ergode.integration.goal import Goal, shortfall
from ergode.integration.integrand import Integrand
from ergode.integration.kernel import NOTHING, POINTS_KEPT, REPLICATES
from ergode.integration.maps import Map
from ergode.integration.sampler import Run, Sampler, floor_to_power_of_two
from ergode.integration.sobol import BITS
from ergode.integration.tails import INFINITE_VARIANCE
from ergode.integration.tally import FEWEST_HITS, Tally
from ergode.results import Estimate, shaped

METHODS = ("auto", "vegas", "sobol", "stratified", "plain", "importance")
FEWEST_EVALUATIONS = 2 * REPLICATES

_MOST_POINTS = REPLICATES * 2 ** (BITS - 1)
_FIRST_POINTS = 2**15
_SMALLEST_TRAINING_ROUND = 2**11
# The Python around the smallest training takes as long as this many instructions in a kernel.
_COST_OF_TRAINING = 2**28
# Bounded weights can look heavy-tailed in a small sample. They get this many points to show their bound.
_POINTS_TO_JUDGE_A_TAIL = 2**22
_MOST_POINTS_FOR_A_FRAME = 2**18
_LIGHT_TAIL, _SUSPECT_TAIL = 0.3, 0.42
# Growth toward an end, as a power of the distance, from which there is no variance, and no integral.
_NO_VARIANCE, _DIVERGENT = 0.495, 0.995
# Tapering tames more. A proposal may tame anything, so there only the weights can tell.
_UNTAMED_BY = {"auto": 0.87, "vegas": 0.87, "importance": 1.0}

_UNSEEN = (
    "None of {count:,} points hit {region}a place where {subject} is other than 0, so the error is unknown. "
    "Tighten the bounds, give a `proposal`, or use log=True if the integrand underflows."
)
_SPARSE = "Only {hits} of {count:,} points hit the integrand, too few for an error bar. Tighten the bounds."
_HEAVY = (
    "The integrand {cause}, and its variance seems infinite, so the error may be much larger than stated. "
    "Put any singular point on a bound, change variables, or give a `proposal` with heavier tails."
)
_OSCILLATES = (
    "Sampling needs the integral of the magnitude to be finite, which it is not for sin(x)/x, for example. "
    "If the integrand oscillates so, integrate by parts first. Otherwise check the formula and the bounds."
)
_STUCK = (
    "Part of the integral lies nearer to {place} than floating point can reach, so the tolerance cannot be "
    "met. Change variables so that the singular point is a lower bound of 0."
)


def default_budget(integrand: Integrand) -> int:
    """A few seconds' work for a simple formula."""
    return 2 * floor_to_power_of_two(
        2**31 * integrand.effort / (len(integrand.box) + len(integrand.components) + 2)
    )


class Integration:
    """One call. `run` holds the points that make the estimate, and `kept` their buffers if asked for.

    `controls` are those of the map to begin with.
    """

    run: Run

    def __init__(
        self,
        integrand: Integrand,
        goal: Goal,
        method: str,
        seed: int,
        runner: Runner,
        keep: bool,
        turns: int = 3,
        controls: np.ndarray | None = None,
    ) -> None:
        self._integrand, self._goal, self._method, self._seed = integrand, goal, method, seed
        self._sampler = Sampler(integrand, seed, runner)
        self._adapts = method in ("auto", "vegas")
        self._ends = ends.examine(integrand)
        self.map = Map.against(self._ends.growth * self._adapts)
        if controls is not None:
            self.map = Map(controls, self.map.tapered)
        self._keep = (POINTS_KEPT, dict) if keep else (NOTHING, None)
        self.kept: list[dict[str, Any]] = []
        self._rounds: list[tuple[int, Any, Any]] = []
        self._suspected = False
        self._turns_left = 0 if keep or not 2 <= len(integrand.box) <= frames.MOST_AXES else turns
        self._budget = min(goal.budget, _MOST_POINTS)
        if self._ends.exponent >= _DIVERGENT:
            self._budget = min(self._budget, _POINTS_TO_JUDGE_A_TAIL // 16)

    def solve(self) -> Estimate:
        first = min(max(int(_FIRST_POINTS * self._integrand.effort), 2**12), self._budget)
        if not self._goal.has_tolerance and not self._adapts:
            first = min(first, 2**8)  # Small first rounds give the history something to show.
        if self._adapts and self._budget >= 16 * _SMALLEST_TRAINING_ROUND:
            if found := self._adapt(min(first, floor_to_power_of_two(self._budget / 8))):
                return found
        else:
            self._start(floor_to_power_of_two(first))
        self._refine(self._budget)
        return self._estimate()

    @property
    def _left(self) -> int:
        return self._budget - self._sampler.spent

    @property
    def _least_growth(self) -> float:
        """To divide the error by k takes at least k to this power times the points."""
        if self._method in ("plain", "importance"):
            return 2.0
        return 1.5 if self._integrand.has_steps and len(self._integrand.box) > 2 else 0.8

    @property
    def _unresolved(self) -> float:
        """The share of the integral that lies too near an end for floating point."""
        if not self._sampler.margins.any():
            return self._ends.unresolved
        shares = self._sampler.margins / abs(self._integrand.box.lengths)[:, None]
        return max(self._ends.unresolved, (shares ** np.maximum(1 - self._ends.growth, 1e-3)).max())

    def _start(self, count: int) -> None:
        if self._method in ("plain", "importance", "stratified"):
            if self._method == "stratified" and not self._goal.has_tolerance:
                count = floor_to_power_of_two(self._left)
            self.run = self._sampler.random(count // REPLICATES if self._method == "stratified" else 1)
        else:
            self.run = self._sampler.sobol(self.map)
        self.kept = []
        self._extend(count)

    def _extend(self, count: int) -> None:
        self.kept += self.run.extend(count, *self._keep)
        tally = self.run.tally
        self._suspected = tally.heaviest_tail > (_LIGHT_TAIL if self._suspected else _SUSPECT_TAIL)
        value, error, self._bias = self._reading(tally)
        self._rounds.append((self._sampler.spent, value, error))
        goal = self._goal
        allowed = goal.allowed_in_logarithm(value) if self._integrand.log else goal.allowed(value, tally.size)
        self._shortfall = shortfall(error, allowed)
        # More points cannot shrink the part of the integral that floating point does not reach.
        self._is_stuck = self._shortfall > 1 and self._unresolved > 4 * tally.merit

    def _reading(self, tally: Tally) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The value, its error and the bound on its bias, as the user gets them."""
        value, bias = tally.mean, tally.size * self._unresolved
        error = np.hypot(tally.stderr(self._integrand.has_steps or self._replicates_tie(tally)), bias)
        if self._integrand.log:
            with np.errstate(all="ignore"):
                value, error, bias = np.log(value) + tally.scale, error / value, np.nan_to_num(bias / value)
        hopeless = self._unseen(tally) | (self._ends.exponent >= _DIVERGENT)
        return value, np.where(hopeless, np.inf, error), bias

    def _replicates_tie(self, tally: Tally) -> bool:
        """Whether a function that cannot be looked into behaves as a step function does."""
        return self._integrand.tier != "lanes" and bool(
            ((tally.sums[:, 1:] == tally.sums[:, :1]) & (tally.sums[:, 1:] != 0)).any()
        )

    def _unseen(self, tally: Tally) -> np.ndarray:
        """The components that were 0 at every point, and might not be elsewhere."""
        unseen = tally.hits == 0
        if not unseen.any() or (self._integrand.tier != "lanes" and not unseen.all()):
            return np.zeros(len(unseen), bool)
        return unseen & ~self._integrand.vanishes

    def _is_sparse(self) -> bool:
        return self.run.tally.fewest_hits < min(FEWEST_HITS, self.run.count)

    def _is_done(self) -> bool:
        count, tail = self.run.count, self.run.tally.heaviest_tail
        undecided = self._suspected and count < _POINTS_TO_JUDGE_A_TAIL * self._integrand.effort
        # With unbounded weights, a small sample that meets the goal is likely one that lacks the largest.
        undecided |= tail > 0 and count * self._integrand.cost < _COST_OF_TRAINING / 8
        return (
            (self._shortfall <= 1 or self._is_stuck)
            and not undecided
            and not self._is_sparse()
            and self._goal.has_tolerance
        )

    def _refine(self, most: int) -> None:
        """Take more points, until done or the run has `most`."""
        while not self._is_done():
            count, independent = self.run.count, self._method in ("plain", "importance")
            if self._goal.has_tolerance:
                factor = min(self._shortfall, 1e3) ** self._least_growth
            else:  # Rounds then serve only the history, and workers stand idle at the end of each.
                factor = 8 if count * self._integrand.cost > _COST_OF_TRAINING / 2 else 2
            wanted = min(count * floor_to_power_of_two(min(max(factor, 2), 16)), most)
            if self._method == "stratified":  # A finer grid cannot reuse the points of a coarser one.
                wanted = floor_to_power_of_two(min(2 * wanted, self._left))
            else:
                wanted = min(wanted, count + self._left)
                wanted = wanted if independent else floor_to_power_of_two(wanted)
            if wanted <= count:
                return
            (self._start if self._method == "stratified" else self._extend)(wanted)

    def _adapt(self, count: int) -> Estimate | None:
        """Alternate between sampling and training, each on a growing scale, while much work remains.

        If the job is better finished in other variables, return that result.
        """
        self._start(count)
        trained, obliged = self.map, self._method == "vegas"
        while (obliged or not self._is_done()) and self._left >= 6 * self.run.count:
            tally, count = self.run.tally, self.run.count
            if not tally.hits.any():
                self._refine(4 * count)
            elif (most := self._untrained_finish()) and not obliged:
                self._refine(most)
            else:
                size = max(count // 16, _SMALLEST_TRAINING_ROUND, min(256 * len(self._integrand.box), count))
                hit_rate = tally.hits.max() / count if trained is self.map else 1.0
                trained = training.train(self._sampler, trained, size, hit_rate, self._left // 4)
                self._choose(trained, obliged)
                self._refine(8 * count)
                obliged = False
                if self._may_turn() and (found := self._turned(trained)):
                    return found
            if self.run.count == count and not self._is_done():
                break
        return None

    def _untrained_finish(self) -> int:
        """The points that should finish the job, if they cost less than training would, or else 0."""
        count = self.run.count
        most = floor_to_power_of_two(max(8 * count, _COST_OF_TRAINING / self._integrand.cost))
        if self._suspected or self._is_sparse() or self._shortfall > (most / count) ** 0.55:
            return 0
        return most

    def _choose(self, trained: Map, obliged: bool) -> None:
        """Race a map against the present one. The winner starts afresh, since winning is partly luck."""
        if trained is self.map:
            return
        held, trial = self.run.tally, self._sampler.sobol(trained)
        trial.extend(held.count)
        if obliged or _is_better(trial.tally, held):
            self.map = trained
        self._start(held.count)

    def _may_turn(self) -> bool:
        much_remains = self._shortfall > 4 or self._suspected
        smooth_ends = not self._ends.growth.any()
        return self._turns_left > 0 and much_remains and smooth_ends and self._left >= 16 * self.run.count

    def _turned(self, trained: Map) -> Estimate | None:
        """Try the variables in which the weight is uncorrelated, and finish in them if they do far better."""
        self._turns_left -= 1
        held = self.run.tally

        def attempt(integrand: Integrand, goal: Goal) -> Integration:
            seed = int(self._sampler.generator.integers(2**63))
            return Integration(integrand, goal, "auto", seed, self._sampler.runner, keep=False, turns=0)

        try:
            count = min(held.count // 4, _MOST_POINTS_FOR_A_FRAME)
            if (integrand := frames.turned(self._sampler, trained, count)) is None:
                return None
            trial = attempt(integrand, Goal(0.0, 0.0, 2 * held.count))
            self._sampler.spent += trial.solve().evaluations
            if not _is_better(trial.run.tally, held, margin=2):
                return None
            found = attempt(integrand, replace(self._goal, budget=self._left)).solve()
        except SimulationError:  # If the NaN matters, it will come again, in the user's own variables.
            return None
        before = self._estimate()
        return replace(
            found,
            evaluations=before.evaluations + found.evaluations,
            method="vegas",
            seed=self._seed,
            details={**found.details, "training": before.evaluations + found.details["training"]},
            rounds=[
                *before.rounds,
                *((before.evaluations + spent, value, error) for spent, value, error in found.rounds),
            ],
        )

    def _doubt(self, value: np.ndarray, error: np.ndarray) -> str | None:
        """The gravest reason not to trust the result."""
        tally, exponent, place = self.run.tally, self._ends.exponent, self._ends.place
        if exponent >= _DIVERGENT:
            remedy = _OSCILLATES if place.endswith("inf") else "Check the formula and the bounds."
            return f"The integral seems to diverge at {place}. {remedy}"
        if self._unseen(tally).any():
            region = "" if self._integrand.region is None else "the region, or "
            subject = "a component of the integrand" if tally.hits.any() else "the integrand"
            return _UNSEEN.format(count=tally.count, region=region, subject=subject)
        if self._is_sparse():
            return _SPARSE.format(hits=int(tally.fewest_hits), count=tally.count)
        if exponent >= _UNTAMED_BY.get(self._method, _NO_VARIANCE):
            return _HEAVY.format(
                cause=f"falls slowly toward {place}" if place.endswith("inf") else f"is singular at {place}"
            )
        if tally.heaviest_tail > INFINITE_VARIANCE:
            return _HEAVY.format(cause="has rare, huge weights")
        if self._is_stuck:
            return _STUCK.format(place=place)
        if self._goal.has_tolerance and self._shortfall > 1:
            looks_zero = not self._integrand.log and bool((abs(value) < 3 * error).any())
            return self._goal.missed(self._sampler.spent, self._shortfall, looks_zero)
        return None

    def _estimate(self) -> Estimate:
        _, value, error = self._rounds[-1]
        doubt, shape = self._doubt(value, error), functools.partial(shaped, shape=self._integrand.shape)
        stopped = "budget"
        if self._is_done() or self._ends.exponent >= _DIVERGENT:
            stopped = "doubt" if doubt else self._goal.met_by(error)
        method = ("sobol" if self.map.is_flat else "vegas") if self._adapts else self._method
        return Estimate(
            shape(value),
            shape(error),
            self._sampler.spent,
            method,
            stopped,
            converged=doubt is None,
            bias=shape(self._bias),
            degrees_of_freedom=REPLICATES - 1,
            seed=self._seed,
            notes=tuple(filter(None, [doubt, *self._remarks()])),
            details={
                "tier": self._integrand.tier,
                "training": self._sampler.spent - self.run.count,
                "log": self._integrand.log,
            },
            rounds=[(spent, shape(value), shape(error)) for spent, value, error in self._rounds],
        )

    def _remarks(self) -> list[str]:
        remarks = []
        if self._adapts and _NO_VARIANCE <= self._ends.exponent < _UNTAMED_BY[self._method]:
            remarks.append(f"Crowding points toward {self._ends.place} made an infinite variance finite.")
        if math.isfinite(self._sampler.horizon):
            remarks.append(
                f"Overflow beyond {self._sampler.horizon:.3g}, where the integrand has died, counts as 0."
            )
        return remarks


def _is_better(trial: Tally, held: Tally, margin: float = 1) -> bool:
    """A run that missed part of the integrand looks steady, so finding more counts before a small error."""
    with np.errstate(all="ignore"):
        gain = np.log(trial.size / held.size) + (trial.scale - held.scale)
        noise = 5 * np.hypot(np.nan_to_num(trial.spread / trial.size), np.nan_to_num(held.spread / held.size))
    # The magnitude has kinks that the integrand lacks, so it is known less well than the value.
    if (differs := abs(gain) > noise + 0.02).any():
        return bool(gain[differs].sum() > 0)
    return margin * trial.merit < held.merit
