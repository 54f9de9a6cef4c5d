"""The search for the step at which one scheme's bias is under the sampling error.

Steps are refined until two coupled runs no longer differ beyond doubt by more than the tolerance. What a
difference could still hide in the trial's own noise is removed by extrapolation, at the scheme's order, but
never by much: coarse steps can agree with each other and both be wrong.
"""

import contextlib
from dataclasses import replace

import numpy as np

from ergode.paths import bias
from ergode.paths.choice import Choice
from ergode.paths.faults import PathError
from ergode.paths.methods import CONTROLLED, METHODS
from ergode.paths.pace import pace_of
from ergode.paths.schedule import MOST_STEPS
from ergode.paths.trials import Trials

FEWEST_PATHS_ASSUMED = 10_000

_FURTHEST_EXTRAPOLATION = 4
# A prime, so as not to keep time with anything periodic.
_GUARD_STEPS, _GUARD_PATHS = 4099, 128
# Past the first, a search that makes no progress is given up; past the second, any search.
_STEPS_TO_SHOW_PROGRESS, _MOST_TRIAL_STEPS = 2**19, 2**27
# An unstable scheme overflows early, or at least no longer at steps this many times refined.
_STEPS_TO_A_LATE_FAULT, _DENSITY_OF_A_LATE_FAULT, _LATE_FAULTS_OF_THE_MODEL = 2000, 16, 3
_STEPS_SUGGESTING_STIFFNESS, _FIRST_EXTRA_STEPS = 2048, 20_000
# Error control starts near the accuracy that is asked of it, and ends at that of rounding.
_FIRST_DENSITY, _FIRST_DENSITY_IF_RANDOM, _DENSITY_AT_ROUNDING = 25, 12, 500
_COST_OF_ADAPTING, _COST_OF_CUTTING, _COST_OF_GIVING_UP = 1.7, 1.4, 1e30
# Truncated steps do not follow a root to its wall, and must not win by that alone.
_COST_OF_TRUNCATING = 32
_STEPS_WORTH_ANOTHER_SEARCH, _STEPS_WORTH_ANOTHER_KERNEL = 3e5, 3e7
_LANES = 8
_UNRELATED_TRIALS_IN_CHAOS, _STEPS_TO_SHOW_CHAOS = 4, 2**15
_MOST_STEPS_FOR_COUPLING = 2**20


class Search:
    """It starts from these steps in each segment, and ends with a `choice` or an `error`.

    It `struggles` once another scheme might do better. `_counts` are those of the coarse trial. Steps are
    shortened for at most `most_doubt` sampling errors of a bias that the trials cannot tell from noise.
    """

    def __init__(self, trials: Trials, steps: np.ndarray, most_doubt: float = np.inf) -> None:
        self._most_doubt, order = most_doubt, METHODS[trials.method].order
        assert order is not None
        self._trials, self._form, self._schedule = trials, trials.form, trials.schedule
        self._order, self._controlled = order(trials.form), trials.method in CONTROLLED
        density = _FIRST_DENSITY_IF_RANDOM if trials.system.is_random else _FIRST_DENSITY
        self._counts = np.append(steps, density if self._controlled else 1)
        self.choice: Choice | None = None
        self.error: PathError | None = None
        self.struggles = False
        self._judge = bias.Judge(self._form, max(trials.paths, FEWEST_PATHS_ASSUMED), trials.wanted)
        self._late_faults, self._regriddings, self._allowed = 0, 0, float(_FIRST_EXTRA_STEPS)
        self._unrelated_trials = 0
        self._excesses: list[float] = []
        self._targets: list[np.ndarray] = []

    @property
    def cost(self) -> float:
        if self.choice is not None and not (
            self.choice.settled or self._controlled or self._unrelated_trials
        ):
            return _COST_OF_GIVING_UP
        step = METHODS[self._trials.method].cost * (_COST_OF_ADAPTING if self._trials.adapts else 1)
        step += _COST_OF_CUTTING * self._cutting
        if self._form.misfits and not METHODS[self._trials.method].draws_roots:
            step *= _COST_OF_TRUNCATING
        return np.inf if self.error else self._work * step * (1 if self.choice else 2)

    @property
    def _cutting(self) -> float:
        """The share of steps that some lane cuts short. All the lanes wait while it draws fresh noise."""
        cuts = 0.0 if self._controlled else self._trials.extra * self._counts[-1]
        return min(_LANES * cuts / self._work, 1.0)

    @property
    def _work(self) -> float:
        return self._trials.work(self._counts)

    @property
    def _most_extra_steps(self) -> float:
        """A scheme that needs far more than it seemed to is stopped, so that others get their turn."""
        return self._allowed + 32 * self._counts[:-1].sum() + 2 * self._trials.extra * self._counts[-1]

    def advance(self) -> None:
        """Try one step size, and either settle or refine."""
        try:
            self._try()
        except PathError as error:
            (self._allow_more if error.kind == "effort" else self._retreat)(error)

    def _try(self) -> None:
        trials, size = self._trials, self._trials.size(self._counts)
        coarse = trials.observe(self._counts, size, self._most_extra_steps, coarse=True)
        if self._regrid():
            return
        fine = trials.observe(2 * self._counts, size, 3 * self._most_extra_steps)
        found = self._judge.compare(coarse, fine, self._work * trials.slowdown)
        if found is not None and self._is_chaotic(coarse, fine):
            self._settle(self._counts, settled=False)
        elif self._work > _MOST_TRIAL_STEPS:
            self._settle(2 * self._counts, settled=found is not None and found.least.max() <= 1)
        elif found is None:
            self._retreat(None)
        elif found.least.max() > 1:
            self._refine(found)
        elif trials.hides_growth(fine, 2 * self._counts):
            self._counts, self._targets = 4 * self._counts, []
        else:
            self._extrapolate(found)

    def _is_chaotic(self, coarse: np.ndarray, fine: np.ndarray) -> bool:
        """Whether variables without noise still go their own ways, at order 4 and after many refinements."""
        rows = self._form.rows_of(self._form.calm if self._trials.method == "weak2" else [])
        is_unrelated = bool(rows) and bias.are_unrelated(coarse[:, rows], fine[:, rows])
        self._unrelated_trials = (self._unrelated_trials + 1) * is_unrelated
        return self._unrelated_trials >= _UNRELATED_TRIALS_IN_CHAOS and self._work > _STEPS_TO_SHOW_CHAOS

    def _allow_more(self, error: PathError) -> None:
        """A path ran out of steps."""
        spent, share = self._most_extra_steps, max(error.time / self._schedule.stops[-1], 1e-100)
        self.struggles = self.struggles or not self._controlled or self._is_stiff(spent / 4)
        self._allowed = spent / min(max(share, 1 / 64), 0.5)
        self._trials.extra = self._allowed / self._counts[-1]
        if spent > _MOST_TRIAL_STEPS / 64 and spent / share > MOST_STEPS and self._form.until is None:
            self.error = error

    def _is_stiff(self, most: float) -> bool:
        """Whether steps are limited by something else than accuracy, and so get as far at any tolerance."""
        reached = [self._schedule.stops[-1]] * 2
        for position, counts in enumerate([self._counts, 2 * self._counts]):
            try:
                self._trials.observe(counts, self._trials.size(self._counts), most)
            except PathError as error:
                reached[position] = error.time
        return reached[1] > 0.7 * reached[0]

    def _regrid(self) -> bool:
        """Most steps must be whole: runs are coupled only at their ends, and differ only in their length."""
        steps, density = self._counts[:-1], self._counts[-1]
        factor = self._work / max(steps.sum() * self._trials.share, 1e-300) / 1.5
        if self._form.until is not None:  # A rare path may live far longer than any in the trial.
            factor = min(factor, _MOST_STEPS_FOR_COUPLING / steps.sum())
        if self._controlled or factor < 2 or self._regriddings == 2 or self._work < 2:
            return False
        self.struggles |= self._trials.extra * density > _STEPS_SUGGESTING_STIFFNESS
        self._counts, self._targets = np.append(np.ceil(steps * factor), density), []
        self._regriddings += 1
        self._trials.extra /= 2
        return True

    def _retreat(self, error: PathError | None) -> None:
        """A path broke down, or flew off in one run alone."""
        steps, lengths, density = self._counts[:-1], self._schedule.lengths, self._counts[-1]
        if error is not None:
            late = error.time * steps.sum() > _STEPS_TO_A_LATE_FAULT * self._schedule.stops[-1]
            self._late_faults += late or (self._trials.adapts and density >= _DENSITY_OF_A_LATE_FAULT)
            hopeless = steps.sum() > 2.0**38 or not self._form.equations.flowing
            if self._late_faults == _LATE_FAULTS_OF_THE_MODEL or hopeless:
                self.error, self.struggles = error, self.struggles or not self._trials.adapts
        self.struggles |= steps.sum() >= _STEPS_SUGGESTING_STIFFNESS and (error is None or error.unstable)
        # The longest steps are the likely cause. Those that are short already need not shrink.
        longest = (lengths / np.maximum(steps, 1)).max()
        self._counts = np.append(np.maximum(steps, np.ceil(4 * lengths / longest)), 2 * density)
        self._targets = []

    def _factors(self, ratios: np.ndarray) -> np.ndarray:
        """For each segment, how much finer it must be for every later checkpoint."""
        # Below order 1, the bias that is left exceeds the difference between the two runs.
        remaining = np.maximum.accumulate(ratios[::-1])[::-1] / min(2**self._order - 1, 1)
        checkpoints = np.searchsorted(self._schedule.times, self._schedule.stops)
        return (remaining ** (1 / self._order))[np.append(checkpoints, 0)]

    def _refine(self, found: bias.Bias) -> None:
        self._late_faults = 0
        self._excesses.append(found.least.max())
        stuck = len(self._excesses) > 3 and self._excesses[-1] > 0.7 * self._excesses[-3]
        at_rounding = self._controlled and self._order > 1 and self._counts[-1] > _DENSITY_AT_ROUNDING
        if at_rounding or (stuck and self._work > _STEPS_TO_SHOW_PROGRESS):
            self._settle(self._counts, settled=False)
            return
        self.struggles |= self._work > _FIRST_EXTRA_STEPS and not self._controlled
        factors = self._factors(found.least)
        if not self._controlled:
            # The density holds at all times, so an early bias raises it only where shorter steps help little.
            falls = len(self._excesses) > 1 and self._excesses[-1] < self._excesses[-2] / 2
            factors[-1] = max(min(factors[-1], 1 if falls else 2), factors[-2])
        self._counts, self._targets = self._counts * np.where(factors > 1, np.where(factors > 6, 4, 2), 1), []

    def _extrapolate(self, found: bias.Bias) -> None:
        doubt = np.minimum(found.most, self._most_doubt)
        target = np.ceil(2 * self._counts * np.maximum(self._factors(doubt), 0.5))
        furthest = 2 * self._counts * _FURTHEST_EXTRAPOLATION
        too_far = bool((target > furthest).any())
        # Where steps are truncated, the bias may fall more slowly than the order says. Doubt covers that.
        saves = (target > 2 * self._counts).any() and not self._form.has_truncated_steps
        if (too_far or saves) and self._trials.enlarge(self._counts, target, too_far):
            return
        # Where coupling does not improve, finer trials show no more, and an earlier one's target stands.
        self._targets.append(target)
        target = np.min(self._targets[1:] or self._targets, axis=0)
        if (target > furthest).any():
            self._counts = self._counts * np.where(target > furthest, 2, 1)
        elif pace_of(self._form).is_opaque and self._misses_a_feature(target):
            self._counts, self._targets = np.maximum(4 * self._counts, target), []
        else:
            self._settle(target, settled=True)

    def _misses_a_feature(self, target: np.ndarray) -> bool:
        """An untraced function may hide a barrier or a window, which far shorter steps would meet."""
        trials, steps = replace(self._trials), target[:-1]
        guard = _GUARD_STEPS if trials.slowdown == 1 else _GUARD_STEPS // 8 + 1
        if steps.sum() > guard / 2:
            return False
        fine = np.maximum(np.ceil(guard * self._schedule.lengths / self._schedule.stops[-1]), steps)
        size = min(trials.size(self._counts), _GUARD_PATHS)
        runs = trials.observe(target, size), trials.observe(np.append(fine, target[-1]), size)
        found = bias.Judge(self._form, FEWEST_PATHS_ASSUMED, trials.wanted).compare(
            *runs, guard * trials.slowdown
        )
        return found is None or found.least.max() > 3

    def _settle(self, counts: np.ndarray, settled: bool) -> None:
        # Two breaks that differ by rounding say nothing of the step, and other rows of a sweep lack the gap.
        self._counts, used = counts, self._schedule.lengths > 1e-12 * self._schedule.stops
        edges, density = np.append(0.0, self._schedule.stops[used]), float(counts[-1]) * self._trials.adapts
        limits = self._schedule.lengths[used] / counts[:-1][used]
        self.choice = Choice(
            self._trials.method, edges, limits, settled, density, self._trials.extra * density
        )

    def plainer(self) -> "Search | None":
        """A search from the steps found that cuts fewer of them, if that may save more than it costs.

        Equal steps are the quickest. They are safe if at this size no trial path needs shorter ones.
        """
        trials, counts = replace(self._trials), np.append(self._counts[:-1], 1)
        run = trials.paths * self._work * len(self._form.cells)
        if not (trials.adapts and self.choice and self.choice.settled) or self._controlled:
            return None
        if run > _STEPS_WORTH_ANOTHER_KERNEL and not pace_of(self._form).guards_rare_paths:
            with contextlib.suppress(PathError):
                trials.observe(counts, trials.size(self._counts), most=0)
                return Search(replace(trials, adapts=False), counts[:-1])
        if run > _STEPS_WORTH_ANOTHER_SEARCH and self._cutting > 0.5:
            return Search(replace(trials, extra=0.0), counts[:-1])
        return None
