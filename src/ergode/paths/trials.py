"""The pilot's small ensembles of one scheme, and what they show of the work that a path takes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ergode.engine.runner import Runner
from ergode.formulas.system import System
from ergode.paths.ensemble import Ensemble, Run
from ergode.paths.faults import PathError
from ergode.paths.form import Form
from ergode.paths.implicit import damps_growth
from ergode.paths.schedule import Schedule

STEPS_OF_A_CHEAP_TRIAL = 2_000_000

# The trials have a seed of their own, so that the choice does not depend on `rng`.
_SEED = 0x9E3779B97F4A7C15
_MOST_VALUES = 2**21
# A pair of trials costs three times the coarse one, and saves up to half of the run.
_SHARE_OF_THE_RUN = 1 / 30
_INTERPRETER_SLOWDOWN = 1000
_PATHS_PROBED, _PATHS_SCREENED = 5, 8
# Beyond this many, eigenvalues take longer than the trial.
_FEW_VARIABLES = 40


def _results(rows: Mapping[str, np.ndarray], times: np.ndarray) -> np.ndarray:
    """As (path, quantity, time). With `until`, the last two are the time lived and whether it ended."""
    parts = [rows["reals"], rows["counts"]]
    if "stop_times" in rows:
        stop_times = rows["stop_times"][:, None, None]
        parts += [np.fmin(stop_times, times), stop_times <= times]
    return np.concatenate(parts, axis=1, dtype=float)


def sensitivities(form: Form, method: str, runs: Sequence[Run], runner: Runner) -> np.ndarray:
    """For each run, how far steps twice as long move a few of its paths, beside their spread."""
    paths, found = _PATHS_SCREENED if runs[0].system.is_random else 1, []
    for factor in (1, 2):
        scaled = [
            replace(run, steps=factor * np.ceil(run.steps / 2)) for run in runs if run.steps is not None
        ]
        ensemble = Ensemble(form, method, scaled, paths, _SEED, coarse=factor == 1)
        try:
            results = _results(ensemble.record(runner), ensemble.times)
        except PathError as error:
            return np.arange(len(runs)) == error.row
        found.append(results.reshape(len(runs), paths, *results.shape[1:]))
    coarse, fine = found
    with np.errstate(all="ignore"):
        scale = fine.std(axis=1) + 1e-4 * abs(fine).max(axis=(1, 3))[..., None]
        return np.nan_to_num(abs((coarse - fine).mean(axis=1)) / scale, posinf=0.0).max(axis=(1, 2))


@dataclass
class Trials:
    """`paths` are those of the real run, or 0 for so few that trials are sized by their own cost alone.

    `wanted` says which of the schedule's times are outputs of the real run.
    A trial's `counts` are its steps in each segment and, last, their density where they adapt.
    """

    form: Form
    method: str
    adapts: bool
    system: System
    schedule: Schedule
    wanted: np.ndarray
    paths: int
    runner: Runner
    boost: int = 1
    # From the latest trial: the share of the run that a path lives, the steps that adapting adds for each
    # unit of density, and the jumps and crossings.
    share: float = 1.0
    extra: float = 0.0
    interruptions: float = 0.0

    @property
    def slowdown(self) -> int:
        return _INTERPRETER_SLOWDOWN if self.form.tier == "interpreter" else 1

    def work(self, counts: np.ndarray) -> float:
        """The steps that a path takes."""
        return max(counts[:-1].sum() * self.share + self.extra * counts[-1] + self.interruptions, 1.0)

    def size(self, counts: np.ndarray) -> int:
        if not self.system.is_random:
            return 1
        cheap = min(512, STEPS_OF_A_CHEAP_TRIAL / (self.work(counts) * len(self.form.cells) * self.slowdown))
        values = len(self.schedule.times) * (len(self.form.reals) + len(self.form.counts))
        return int(max(min(max(cheap, self.paths / 128) * self.boost, _MOST_VALUES / values), 32))

    def observe(self, counts: np.ndarray, size: int, most: float = 1e300, coarse: bool = False) -> np.ndarray:
        """The results as (path, quantity, time). A path that needs over `most` extra steps is a fault."""
        steps, tally, times = counts[:-1], np.zeros((size, 2)), self.schedule.times
        run = Run(self.system, self.schedule, steps, adaptation=counts[-1] / steps.sum() * self.adapts)
        options = {"coarse": coarse, "most_steps": most, "tally": tally, "by path": ["tally"]}
        rows = Ensemble(self.form, self.method, [run], size, _SEED, **options).record(self.runner)
        results = _results(rows, times)
        if "stop_times" in rows:
            self.share = results[:, -2, -1].mean() / times[-1]
        self.extra, self.interruptions = tally.sum(axis=0) / (size * counts[-1], size)
        return results

    def hides_growth(self, observed: np.ndarray, counts: np.ndarray) -> bool:
        """Whether the scheme held most paths at a point that the model would leave."""
        if self.method != "implicit":
            return False
        form, schedule, names = self.form, self.schedule, [*self.form.reals, *self.form.counts]
        lengths = (schedule.lengths / np.maximum(counts[:-1], 1))[np.isin(schedule.stops, schedule.times)]
        probed = observed[: _PATHS_PROBED if len(names) <= _FEW_VARIABLES else 1, : len(names)]
        states = (dict(zip(names, each, strict=True)) for each in probed.T)
        return any(
            damps_growth(form.equations, self.system.values(time) | state, length, schedule.times[-1])
            for time, state, length in zip(schedule.times, states, lengths, strict=True)
        )

    def enlarge(self, counts: np.ndarray, target: np.ndarray, needed: bool) -> bool:
        """A larger trial has less noise to allow for. It is taken if it is likely to save more than it costs,
        or if it is `needed` and quick.
        """
        before = self.size(counts)
        self.boost *= 4
        size = self.size(counts)
        work, run = size * self.work(counts), self.paths * self.work(target)
        affordable = work < run * _SHARE_OF_THE_RUN or (
            needed and size <= 2048 and work < STEPS_OF_A_CHEAP_TRIAL
        )
        if size > before and affordable and self.slowdown == 1:
            return True
        self.boost //= 4
        return False
