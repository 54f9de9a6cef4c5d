"""The search for the step at which one scheme's bias is under the sampling error.

Steps are refined until two coupled runs no longer differ beyond doubt by more than the tolerance. What a
difference could still hide in the trial's own noise is removed by extrapolation, at the scheme's order, but
never by much: coarse steps can agree with each other and both be wrong.
"""

import contextlib

import numpy as np

from ergode.engine.runner import Runner
from ergode.paths import bias
from ergode.paths.choice import Choice
from ergode.paths.ensemble import Ensemble, Run
from ergode.paths.faults import PathError
from ergode.paths.form import Form
from ergode.paths.methods import CONTROLLED, METHODS
from ergode.paths.pace import pace_of
from ergode.paths.schedule import MOST_STEPS

FEWEST_PATHS_ASSUMED = 10_000

# The trials have a seed of their own, so that the choice does not depend on `rng`.
_SEED = 0x9E3779B97F4A7C15
_MOST_TRIAL_VALUES = 2**21
_STEPS_OF_A_CHEAP_TRIAL = 2_000_000
_INTERPRETER_SLOWDOWN = 1000
_FURTHEST_EXTRAPOLATION = 4
_MOST_DOUBT_FOR_FEW_PATHS = 12
# A prime, so as not to keep time with anything periodic.
_GUARD_STEPS, _GUARD_PATHS = 4099, 128
# Past the first, a search that makes no progress is given up; past the second, any search.
_STEPS_TO_SHOW_PROGRESS, _MOST_STEPS = 2**19, 2**27
# An unstable scheme overflows early, or at least no longer at steps this many times refined.
_STEPS_TO_A_LATE_FAULT, _LATE_FAULTS_OF_THE_MODEL = 2000, 3
_STEPS_SUGGESTING_STIFFNESS, _FIRST_MOST_STEPS = 2048, 20_000
# Error control starts near the accuracy that is asked of it, and ends at that of rounding.
_FIRST_DENSITY, _FIRST_DENSITY_IF_RANDOM, _DENSITY_AT_ROUNDING = 25, 12, 500
_DENSITY_OF_A_LATE_FAULT = 16
_COST_OF_ADAPTING, _COST_OF_GIVING_UP = 2.0, 1e30
_STEPS_WORTH_ANOTHER_KERNEL = 3e7
_MOST_STEPS_FOR_COUPLING = 2**20


class Search:
    """It ends with a `choice` or an `error`, and `struggles` once another scheme might do better.

    `paths` is 0 for a run of so few that the trials are sized by their own cost alone. `_counts` holds the
    coarse run's steps in each segment, and last their density where they adapt.
    """

    def __init__(self, form: Form, method: str, adapts: bool, run: Run, paths: int, runner: Runner) -> None:
        order = METHODS[method].order
        assert run.steps is not None and order is not None
        self._form, self._method, self._adapts, self._paths, self._runner = (
            form,
            method,
            adapts,
            paths,
            runner,
        )
        self._system, self._schedule, self._order = run.system, run.schedule, order(form)
        self._controlled = method in CONTROLLED
        first = _FIRST_DENSITY_IF_RANDOM if run.system.is_random else _FIRST_DENSITY
        self._counts = np.append(run.steps, first if self._controlled else 1)
        self.choice: Choice | None = None
        self.error: PathError | None = None
        self.struggles = False
        self._judge = bias.Judge(max(paths, FEWEST_PATHS_ASSUMED))
        self._slowdown = _INTERPRETER_SLOWDOWN if form.equations.tier == "interpreter" else 1
        self._lets = slice(len(form.reals) - len(form.equations.lets), len(form.reals))
        self._boost, self._late_faults, self._regriddings = 1, 0, 0
        # The share of the run that paths live, and the steps that adapting adds for each unit of density.
        self._share, self._extra, self._most_steps = 1.0, 0.0, _FIRST_MOST_STEPS
        self._interruptions = 0.0
        self._excesses: list[float] = []
        self._targets: list[np.ndarray] = []

    @property
    def cost(self) -> float:
        if self.choice is not None and not (self.choice.settled or self._controlled):
            return _COST_OF_GIVING_UP
        cost = self._work * METHODS[self._method].cost * (_COST_OF_ADAPTING if self._adapts else 1)
        return np.inf if self.error else cost if self.choice else 2 * cost

    @property
    def _whole_steps(self) -> float:
        """Fewer than planned if paths stop early."""
        return self._counts[:-1].sum() * self._share

    @property
    def _work(self) -> float:
        return max(self._whole_steps + self._extra * self._counts[-1] + self._interruptions, 1.0)

    def _trial_paths(self) -> int:
        if not self._system.is_random:
            return 1
        cheap = min(512, _STEPS_OF_A_CHEAP_TRIAL / (self._work * len(self._form.cells) * self._slowdown))
        values = len(self._schedule.times) * (len(self._form.reals) + len(self._form.counts))
        return int(max(min(max(cheap, self._paths / 128) * self._boost, _MOST_TRIAL_VALUES / values), 32))

    def _observe(self, counts: np.ndarray, paths: int, coarse: bool = False) -> np.ndarray:
        """Each path's results at the checkpoints. This also measures the work of a path."""
        steps, tally, times = counts[:-1], np.zeros((paths, 2)), self._schedule.times
        run = Run(self._system, self._schedule, steps, adaptation=counts[-1] / steps.sum() * self._adapts)
        most = self._most_steps * (1 if coarse else 3) + 32 * steps.sum()
        options = {"coarse": coarse, "most_steps": most, "tally": tally, "by path": ["tally"]}
        rows = Ensemble(self._form, self._method, [run], paths, _SEED, **options).record(self._runner)
        parts = [rows["reals"], rows["counts"]]
        if "stop_times" in rows:
            stop_times = rows["stop_times"][:, None, None]
            parts += [np.fmin(stop_times, times), stop_times <= times]
            self._share = parts[-2][..., -1].mean() / times[-1]
        self._extra, self._interruptions = tally.sum(axis=0) / (paths * counts[-1], paths)
        return np.concatenate(parts, axis=1, dtype=float)

    def advance(self) -> None:
        """Try one step size, and either settle or refine."""
        try:
            self._try()
        except PathError as error:
            if error.kind == "effort" and self._most_steps < MOST_STEPS:
                self._extra, self.struggles = self._most_steps / self._counts[-1], True
                self._most_steps *= 4
            else:
                self._retreat(error)

    def _try(self) -> None:
        paths = self._trial_paths()
        coarse = self._observe(self._counts, paths, coarse=True)
        if self._regrid():
            return
        fine = self._observe(2 * self._counts, paths)
        flowing = [self._form.reals.index(name) for name in self._form.equations.flowing]
        with np.errstate(all="ignore"):
            wild = bias.is_wild(coarse[:, flowing], fine[:, flowing])
            found = (
                None if wild else self._judge.compare(coarse, fine, self._work * self._slowdown, self._lets)
            )
        if self._work > _MOST_STEPS:
            self._settle(2 * self._counts, settled=found is not None and found.least.max() <= 1)
        elif found is None or not np.isfinite(found.most).all():
            self._retreat(None)
        elif found.least.max() > 1:
            self._refine(found)
        else:
            self._extrapolate(found)

    def without_adapting(self) -> "Search | None":
        """Equal steps are quicker. They are safe if at this size no trial path needs shorter ones."""
        worthwhile = self._paths * self._work * len(self._form.cells) > _STEPS_WORTH_ANOTHER_KERNEL
        if not self._adapts or self._controlled or not worthwhile or pace_of(self._form).guards_rare_paths:
            return None
        steps, extra = self._counts[:-1], self._extra
        with contextlib.suppress(PathError):
            self._observe(np.append(steps, 1), self._trial_paths())
        unused, self._extra = self._extra == 0, extra
        run = Run(self._system, self._schedule, steps)
        return Search(self._form, self._method, False, run, self._paths, self._runner) if unused else None

    def _regrid(self) -> bool:
        """Most steps must be whole: runs are coupled only at their ends, and differ only in their length."""
        steps = self._counts[:-1]
        factor = self._work / max(self._whole_steps, 1e-300) / 1.5
        if self._form.until is not None:  # A rare path may live far longer than any in the trial.
            factor = min(factor, _MOST_STEPS_FOR_COUPLING / steps.sum())
        if self._controlled or factor < 2 or self._regriddings == 2 or self._work < 2:
            return False
        self.struggles |= self._extra * self._counts[-1] > _STEPS_SUGGESTING_STIFFNESS
        self._counts = np.append(np.ceil(steps * factor), self._counts[-1])
        self._regriddings, self._extra, self._targets = self._regriddings + 1, self._extra / 2, []
        return True

    def _retreat(self, error: PathError | None) -> None:
        """A path broke down, or flew off in one run alone."""
        steps, lengths, density = self._counts[:-1], self._schedule.lengths, self._counts[-1]
        if error is not None:
            late = error.time * steps.sum() > _STEPS_TO_A_LATE_FAULT * self._schedule.stops[-1]
            self._late_faults += late or (self._adapts and density >= _DENSITY_OF_A_LATE_FAULT)
            hopeless = steps.sum() > 2.0**38 or not self._form.equations.flowing or error.kind == "effort"
            if self._late_faults == _LATE_FAULTS_OF_THE_MODEL or hopeless:
                self.error, self.struggles = error, self.struggles or not self._adapts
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
        self.struggles |= self._work > _FIRST_MOST_STEPS and not self._controlled
        factors = self._factors(found.least)
        self._counts, self._targets = self._counts * np.where(factors > 1, np.where(factors > 6, 4, 2), 1), []

    def _extrapolate(self, found: bias.Bias) -> None:
        # A few paths do not pay for a large trial, and a small one on chaos shows nothing but its noise.
        doubt = found.most if self._paths else np.minimum(found.most, _MOST_DOUBT_FOR_FEW_PATHS)
        target = np.ceil(2 * self._counts * np.maximum(self._factors(doubt), 0.5))
        furthest = 2 * self._counts * _FURTHEST_EXTRAPOLATION
        if (target > furthest).any() and self._enlarge_trial(target):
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
        guard, steps = _GUARD_STEPS if self._slowdown == 1 else _GUARD_STEPS // 8 + 1, target[:-1]
        if steps.sum() > guard / 2:
            return False
        fine = np.maximum(np.ceil(guard * self._schedule.lengths / self._schedule.stops[-1]), steps)
        paths = min(self._trial_paths(), _GUARD_PATHS)
        with np.errstate(all="ignore"):
            runs = self._observe(target, paths), self._observe(np.append(fine, target[-1]), paths)
            found = bias.Judge(FEWEST_PATHS_ASSUMED).compare(*runs, guard * self._slowdown, self._lets)
        return bool(found.least.max() > 3)

    def _enlarge_trial(self, target: np.ndarray) -> bool:
        """A larger trial has less noise to allow for. It is taken if it is quick, or small beside the run."""
        before = self._trial_paths()
        self._boost *= 4
        work, quick = self._trial_paths() * self._work, self._trial_paths() <= 2048
        run = self._paths * self._work * target.sum() / self._counts.sum()
        affordable = work < run / 100 or (quick and work < _STEPS_OF_A_CHEAP_TRIAL)
        if self._trial_paths() > before and affordable and self._slowdown == 1:
            return True
        self._boost //= 4
        return False

    def _settle(self, counts: np.ndarray, settled: bool) -> None:
        self._counts, used = counts, self._schedule.lengths > 0
        edges, density = np.append(0.0, self._schedule.stops[used]), float(counts[-1]) * self._adapts
        limits = self._schedule.lengths[used] / counts[:-1][used]
        self.choice = Choice(self._method, edges, limits, settled, density, self._extra * density)
