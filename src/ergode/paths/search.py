"""The search for the step at which one scheme's bias is under the sampling error.

Steps are refined until two coupled runs no longer differ beyond doubt by more than the tolerance. What a
difference could still hide in the trial's own noise is removed by extrapolation, at the scheme's order, but
never by much: coarse steps can agree with each other and both be wrong.
"""

import numpy as np

from ergode.engine import graph
from ergode.engine.expression import Expression, symbol
from ergode.engine.runner import Runner
from ergode.paths import bias
from ergode.paths.choice import IMPLICIT_COSTS, Choice
from ergode.paths.ensemble import Ensemble, Run
from ergode.paths.faults import PathError
from ergode.paths.form import Form
from ergode.paths.methods import METHODS, has_kinks

FEWEST_PATHS_ASSUMED = 10_000

# The trials have a seed of their own, so that the choice does not depend on `rng`.
_SEED = 0x9E3779B97F4A7C15
_MOST_TRIAL_VALUES = 2**21
_STEPS_OF_A_CHEAP_TRIAL = 2_000_000
_INTERPRETER_SLOWDOWN = 1000
_FURTHEST_EXTRAPOLATION = 4
# A prime, so as not to keep time with anything periodic.
_GUARD_STEPS, _GUARD_PATHS = 4099, 128
_POLYNOMIAL = frozenset({"add", "subtract", "multiply", "multiply_add", "negative", "sqrt"})
_MOST_DOUBT_FOR_FEW_PATHS = 12
# Past the first, a search that makes no progress is given up; past the second, any search.
_STEPS_TO_SHOW_PROGRESS, _MOST_STEPS = 2**19, 2**27
# An unstable scheme overflows early, or at least no longer at steps this many times refined.
_STEPS_TO_A_LATE_FAULT, _LATE_FAULTS_OF_THE_MODEL = 2000, 3
_STEPS_SUGGESTING_STIFFNESS = 2048
_COST_OF_GIVING_UP = 1e30


def may_stall(form: Form) -> bool:
    """Where a drift flips with no noise to blur it, a path can stall at one point for a step and its half.

    The trials then start finer, and compare steps that are no multiples of each other.
    """
    equations = form.equations
    bare = [drift for name, drift in equations.drift.items() if name not in equations.noise.factors]
    return has_kinks(equations, bare)


def may_hide_features(form: Form) -> bool:
    """Whether the formulas can change within a stretch of the state that a step passes over."""
    moving: set[Expression] = set(map(symbol, form.equations.flowing))
    for each in graph.walk(form.equations.dynamics):
        if any(part in moving for part in each.arguments):
            by_constant = each.operation == "divide" and each.arguments[1] not in moving
            if each.operation not in _POLYNOMIAL and not by_constant:
                return True
            moving.add(each)
    return bool(form.conditions)


class Search:
    """`steps` are those of the coarse run, in each segment. The search ends with a `choice` or an `error`.

    `paths` is 0 for a run of so few that the trials are sized by their own cost alone.
    """

    def __init__(self, form: Form, method: str, run: Run, paths: int, runner: Runner) -> None:
        order = METHODS[method].order
        assert run.steps is not None and order is not None
        self.form, self.method, self.paths, self.runner = form, method, paths, runner
        self.system, self.schedule, self.steps, self.order = run.system, run.schedule, run.steps, order(form)
        self.choice: Choice | None = None
        self.error: PathError | None = None
        self.stiff = False
        self._boost, self._late_faults, self._may_stall = 1, 0, may_stall(form)
        self._judge = bias.Judge(max(paths, FEWEST_PATHS_ASSUMED))
        self._slowdown = _INTERPRETER_SLOWDOWN if form.equations.tier == "interpreter" else 1
        self._lets = slice(len(form.reals) - len(form.equations.lets), len(form.reals))
        self._share = 1.0
        self._excesses: list[float] = []
        self._targets: list[np.ndarray] = []

    @property
    def cost(self) -> float:
        if self.choice is not None:
            return self.choice.cost if self.choice.settled else _COST_OF_GIVING_UP
        return np.inf if self.error else 2 * self.steps.sum() * IMPLICIT_COSTS.get(self.method, 1.0)

    @property
    def _work(self) -> float:
        """The steps that a path takes, which are fewer than planned if all stop early."""
        return max(self.steps.sum() * self._share, 1.0)

    def _trial_paths(self) -> int:
        if not self.system.is_random:
            return 1
        cheap = min(512, _STEPS_OF_A_CHEAP_TRIAL / (self._work * len(self.form.cells) * self._slowdown))
        room = _MOST_TRIAL_VALUES / (
            len(self.schedule.times) * (len(self.form.reals) + len(self.form.counts))
        )
        return int(max(min(max(cheap, self.paths / 128) * self._boost, room), 32))

    def _observe(self, steps: np.ndarray, paths: int, coarse: bool = False) -> np.ndarray:
        run = Run(self.system, self.schedule, steps)
        rows = Ensemble(self.form, self.method, [run], paths, _SEED, coarse=coarse).record(self.runner)
        parts = [rows["reals"], rows["counts"]]
        if "stop_times" in rows:
            stop_times, times = rows["stop_times"][:, None, None], self.schedule.times
            parts += [np.fmin(stop_times, times), stop_times <= times]
            self._share = parts[-2].max() / times[-1]
        return np.concatenate(parts, axis=1, dtype=float)

    def advance(self) -> None:
        """Try one step size, and either settle or refine."""
        try:
            self._try()
        except PathError as error:
            self._retreat(error)

    def _try(self) -> None:
        paths = self._trial_paths()
        coarse = self._observe(self.steps, paths, coarse=True)
        fine = self._observe(2 * self.steps + (self.steps > 0) * self._may_stall, paths)
        flowing = [self.form.reals.index(name) for name in self.form.equations.flowing]
        with np.errstate(all="ignore"):
            found = self._judge.compare(coarse, fine, self._work * self._slowdown, self._lets)
            wild = bias.is_wild(coarse[:, flowing], fine[:, flowing]) or not np.isfinite(found.most).all()
        if self._work > _MOST_STEPS:
            self._settle(2 * self.steps, settled=False)
        elif wild:
            self._retreat(None)
        elif found.least.max() > 1:
            self._refine(found)
        else:
            self._extrapolate(found)

    def _retreat(self, error: PathError | None) -> None:
        total = self.steps.sum()
        self.stiff = total >= _STEPS_SUGGESTING_STIFFNESS and (error is None or error.unstable)
        if error is not None:
            self._late_faults += error.time * total > _STEPS_TO_A_LATE_FAULT * self.schedule.stops[-1]
            if (
                self._late_faults == _LATE_FAULTS_OF_THE_MODEL
                or total > 2.0**38
                or not self.form.equations.flowing
            ):
                self.error = error
        # The longest steps are the likely cause. Those that are short already need not shrink.
        longest = (self.schedule.lengths / np.maximum(self.steps, 1)).max()
        self.steps, self._targets = np.maximum(self.steps, np.ceil(4 * self.schedule.lengths / longest)), []

    def _factors(self, ratios: np.ndarray) -> np.ndarray:
        """For each segment, how much finer it must be for every later checkpoint."""
        # Below order 1, the bias that is left exceeds the difference between the two runs.
        remaining = np.maximum.accumulate(ratios[::-1])[::-1] / min(2**self.order - 1, 1)
        return (remaining ** (1 / self.order))[np.searchsorted(self.schedule.times, self.schedule.stops)]

    def _refine(self, found: bias.Bias) -> None:
        self._late_faults = 0
        self._excesses.append(found.least.max())
        stuck = len(self._excesses) > 3 and self._excesses[-1] > 0.7 * self._excesses[-3]
        if stuck and self._work > _STEPS_TO_SHOW_PROGRESS:
            self._settle(self.steps, settled=False)
            return
        factors = self._factors(found.least)
        self.steps, self._targets = self.steps * np.where(factors > 1, np.where(factors > 6, 4, 2), 1), []

    def _extrapolate(self, found: bias.Bias) -> None:
        # A few paths do not pay for a large trial, and a small one on chaos shows nothing but its noise.
        doubt = found.most if self.paths else np.minimum(found.most, _MOST_DOUBT_FOR_FEW_PATHS)
        target = np.ceil(2 * self.steps * np.maximum(self._factors(doubt), 0.5))
        if (target > 2 * self.steps * _FURTHEST_EXTRAPOLATION).any() and self._enlarge_trial(target):
            return
        # Where coupling does not improve, finer trials show no more, and an earlier one's target stands.
        self._targets.append(target)
        target = np.min(self._targets[1:] or self._targets, axis=0)
        far = target > 2 * self.steps * _FURTHEST_EXTRAPOLATION
        if far.any():
            self.steps = self.steps * np.where(far, 2, 1)
        elif self._misses_a_feature(target):
            self.steps, self._targets = np.maximum(4 * self.steps, target), []
        else:
            self._settle(target, settled=True)

    def _misses_a_feature(self, target: np.ndarray) -> bool:
        """Long steps of any length can pass over a barrier or a window. A few far shorter ones would not."""
        guard = _GUARD_STEPS if self._slowdown == 1 else _GUARD_STEPS // 8 + 1
        if target.sum() > (8 * guard if self._slowdown == 1 else guard / 2) or not may_hide_features(
            self.form
        ):
            return False
        fine = np.maximum(
            np.ceil(guard * self.schedule.lengths / self.schedule.stops[-1]),
            target * (13 if self._slowdown == 1 else 1),
        )
        paths = min(self._trial_paths(), _GUARD_PATHS if fine.sum() < 4 * guard else 32)
        with np.errstate(all="ignore"):
            runs = self._observe(target, paths), self._observe(fine, paths)
            found = bias.Judge(FEWEST_PATHS_ASSUMED).compare(*runs, guard * self._slowdown, self._lets)
        return bool(found.least.max() > 3)

    def _enlarge_trial(self, target: np.ndarray) -> bool:
        """A larger trial has less noise to allow for. It is taken if it is quick, or small beside the run."""
        before = self._trial_paths()
        self._boost *= 4
        work, quick = self._trial_paths() * self._work, self._trial_paths() <= 2048
        affordable = work < self.paths * target.sum() * self._share / 100 or (
            quick and work < _STEPS_OF_A_CHEAP_TRIAL
        )
        if self._trial_paths() > before and affordable and self._slowdown == 1:
            return True
        self._boost //= 4
        return False

    def _settle(self, steps: np.ndarray, settled: bool) -> None:
        used = self.schedule.lengths > 0
        edges = np.append(0.0, self.schedule.stops[used])
        self.choice = Choice(self.method, edges, self.schedule.lengths[used] / steps[used], settled)
