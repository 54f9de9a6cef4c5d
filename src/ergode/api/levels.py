"""The samples behind `expect`: a model's paths at each step size, reduced to moments."""

import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from ergode.api.payoffs import Ends, Payoff, stopping
from ergode.engine.cancellation import cancel_flag, run_cancellably
from ergode.engine.runner import Arrays, Runner
from ergode.integration.moments import Moments
from ergode.integration.multilevel import Levels, Term, merged
from ergode.paths.ensemble import Ensemble
from ergode.paths.fading import looks_closely
from ergode.paths.form import Form
from ergode.paths.kernels import cached
from ergode.paths.methods import METHODS
from ergode.paths.planning import Plan

_PATHS_FOR_CONTROLS, _PATHS_FOR_MIRRORING = 8192, 4096
_MIRRORED = (1.0, -1.0)
# Mirroring is taken up if it cuts the work to a share between these. Where pairs all but cancel, what is left
# may be a rare event, which the few paths that then seem enough would never meet.
_SAFE_TO_MIRROR, _WORTH_MIRRORING = 0.1, 0.8
_PATHS_FOR_COST, _LONG_RUN = 256, 512
# The halves of this many pairs are enough to choose a base. Those of dear pairs are all worth their moments.
_PAIRS_LOOKED_INTO, _DEAR = 2**15, 200
# Each term has this many paths to itself, so that all terms are independent.
_PATHS_PER_TERM = 2**48
_VALUES_PER_CHUNK, _STEPS_PER_CHUNK, _SMALLEST_CHUNK = 2**18, 2**24, 256
# Starting a path, recording it and evaluating the formula take about as long as this many Euler steps.
_COST_OF_A_PATH = 12
_COST_OF_A_STEP = {"euler": 1.0, "milstein": 1.2, "weak2": 2.0}
_MOST_STEPS = 2**35
# Fewer steps than this are over before another thread could take them up, or Ctrl-C be missed.
_BRIEF_STEPS = 2**19
# A GPU or a cluster is given the paths of many chunks at once.
_VALUES_PER_BATCH = 2**22


def _mean(mirrored: list[np.ndarray]) -> np.ndarray:
    return (mirrored[0] + mirrored[1]) / 2 if mirrored[1:] else mirrored[0]


def form_for_levels(form: Form, payoff: Payoff) -> Form:
    """Truncate the steps of roots, unless the payoff, a condition or another drift looks at their walls.

    Steps drawn from a root's law leave the levels almost uncoupled. Truncated ones keep them close, and the
    levels bound their bias, except in the law right beside the wall, which finer steps hardly improve.
    """
    drifts = [rate for name, rate in form.equations.drift.items() if name not in form.roots]
    if not form.roots or looks_closely([*payoff.roots, *form.watched, *drifts], form.roots):
        return form
    truncating = replace(form, truncates=True)
    return cached(form.equations.cache, truncating, lambda: truncating)


class PathLevels(Levels):
    """Level 0 is as coarse as the schedule allows, and `top` is at least as fine as the plan."""

    def __init__(
        self, form: Form, plan: Plan, payoff: Payoff, antithetic: bool | None, seed: int, runner: Runner
    ) -> None:
        self._form, self._run, self._payoff, self._seed, self._runner = (
            form,
            plan.runs[0],
            payoff,
            seed,
            runner,
        )
        self._signs = _MIRRORED if antithetic else (1.0,)
        self._may_mirror = antithetic is None and len(form.equations.noise) > 0
        self.method, self.shape, self.reach = plan.method, payoff.shape, payoff.reach
        self.is_random, self.paths_per_sample = self._run.system.is_random, len(self._signs)
        self._steps, order = self._run.steps, METHODS[plan.method].order
        if plan.automatic and self._steps is not None and order is not None and self._steps.any():
            self.order, self.top = order(form), max(math.ceil(math.log2(self._steps.mean())), 2)
            self._steps = np.ceil(self._steps / 2**self.top)
        self._share_lived = 1.0
        if form.until is not None and self._steps is not None and self._steps_at(self.top) > _LONG_RUN:
            # Paths that stop early cost little, however late the last time is.
            rows = self._rows(-2 * _PATHS_PER_TERM, _PATHS_FOR_COST, runner, self.top, False, 1.0)
            self._share_lived = (
                self._ends(rows)["t"].mean() / self._run.schedule.times[-1] + 1 / _PATHS_FOR_COST**2
            )
        slowness = {"lanes": 1, "scalar": 8, "interpreter": 64}[form.equations.tier]
        self.most_work = _MOST_STEPS / (slowness * len(form.cells)) / (1 if self.is_random else 64)
        is_foreseeable = slowness == 1 and not (form.equations.jumps or self._run.adaptation)
        self._brief_work = _BRIEF_STEPS / len(form.cells) * (is_foreseeable and self._share_lived == 1)
        if payoff.has_controls and self.is_random:
            rows = self._rows(-_PATHS_PER_TERM, _PATHS_FOR_CONTROLS, runner, self.top, False, 1.0)
            payoff.fit_controls(self._ends(rows), _PATHS_FOR_CONTROLS)

    def try_mirroring(self, level: int) -> bool:
        if not self._may_mirror:
            return False
        self._may_mirror, count = False, _PATHS_FOR_MIRRORING
        rows = (
            self._rows(-3 * _PATHS_PER_TERM, count, self._runner, level, False, sign) for sign in _MIRRORED
        )
        mirrored = [self._payoff(self._ends(each), count) for each in rows]
        pairs, plain = Moments.of(_mean(mirrored)), mirrored[0].var(axis=1) / 2
        pays = (_SAFE_TO_MIRROR * plain < pairs.variance) & (pairs.variance < _WORTH_MIRRORING * plain)
        if pairs.is_dominated or not pays.all():
            return False
        self._signs, self.paths_per_sample = _MIRRORED, len(_MIRRORED)
        return True

    def _steps_at(self, level: int) -> float:
        if self._steps is not None:
            return float(self._steps.sum()) * 2**level
        return float(self._run.schedule.times[-1]) if self.method == "iteration" else 1.0

    def cost(self, term: Term) -> float:
        steps = (
            self._share_lived
            * self._steps_at(term.level)
            * _COST_OF_A_STEP.get(self.method, 6.0 if self._steps is not None else 1.0)
        )
        # The coarse half of a pair draws as many normals as the fine one.
        return len(self._signs) * (_COST_OF_A_PATH + steps) * (1.9 if term.paired else 1.0)

    def describe(self, base: int, top: int) -> dict[str, object]:
        return (
            {}
            if self._steps is None
            else {"steps": [int(self._steps_at(level)) for level in range(base, top + 1)]}
        )

    def _origin(self, term: Term) -> int:
        return (2 * term.level + term.paired) * _PATHS_PER_TERM

    def _chunk_size(self, term: Term, count: int) -> int:
        width, cost = len(self._form.cells) + math.prod(self.shape), self.cost(term)
        most = min(_VALUES_PER_CHUNK / width, _STEPS_PER_CHUNK / cost, count / 8)
        least = _SMALLEST_CHUNK if self.method == "gillespie" else min(2**19 / cost, 2**15)
        return int(max(most, least, 16)) // 16 * 16

    def sample(self, term: Term, first: int, count: int) -> tuple[Moments, ...]:
        first += self._origin(term)
        chunk = self._chunk_size(term, count)
        # Once it has freed a block this large, glibc keeps the chunks' memory, whose pages otherwise cost
        # more to fault in again than short paths do to simulate. The block is never touched.
        np.empty(8 * _VALUES_PER_CHUNK)
        runner, quiet = self._runner, replace(self._runner, progress=False)
        if runner.is_remote or runner.device == "cuda":
            batch = chunk * max(_VALUES_PER_BATCH // (chunk * len(self._form.cells)), 1)
        elif count <= chunk and count * self.cost(term) < self._brief_work:
            whole = functools.partial(self._chunks, term, first, chunk, quiet)
            return run_cancellably(lambda start, stop: next(whole(start, stop)), cancel_flag(), 0, count)
        elif self._form.equations.tier == "interpreter" or count <= chunk:
            batch, quiet = chunk, replace(quiet, threads=1)
        else:
            work = functools.partial(self._chunks, term, first, chunk, quiet)
            return merged(runner.map(lambda start, stop: next(work(start, stop)), count, chunk))
        # The ensemble then shares out each batch itself. The chunks are the same, and so are the sums.
        return merged(
            moments
            for start in range(0, count, batch)
            for moments in self._chunks(term, first, chunk, quiet, start, min(start + batch, count))
        )

    def _chunks(
        self, term: Term, first: int, chunk: int, runner: Runner, start: int, stop: int
    ) -> Iterator[tuple[Moments, ...]]:
        rows = functools.cache(functools.partial(self._rows, first + start, stop - start, runner))
        for offset in range(0, stop - start, chunk):
            own = slice(offset, min(offset + chunk, stop - start))
            yield self._reduce(term, first + start + offset, rows, own)

    def _reduce(self, term: Term, first: int, rows: Callable[..., Arrays], own: slice) -> tuple[Moments, ...]:
        def values(level: int, coarse: bool) -> list[np.ndarray]:
            batches = (rows(level, coarse, sign) for sign in self._signs)
            ends = (self._ends({name: each[own] for name, each in batch.items()}) for batch in batches)
            return [self._payoff(each, own.stop - own.start) for each in ends]

        mirrored = values(term.level, False)
        fine = _mean(mirrored)
        if not term.paired:
            moments = Moments.of(fine)
            # Mirrored paths may cancel exactly, which must not pass for a formula that is always 0.
            return (replace(moments, size=abs(mirrored[0]).mean(axis=1)) if mirrored[1:] else moments,)
        coarse = _mean(values(term.level - 1, True))
        if first - self._origin(term) >= _PAIRS_LOOKED_INTO and self.cost(term) < _DEAR:
            return (Moments.of(fine - coarse),)
        return Moments.of(fine - coarse), Moments.of(fine), Moments.of(coarse)

    def _rows(self, first: int, count: int, runner: Runner, level: int, coarse: bool, sign: float) -> Arrays:
        run = self._run if self._steps is None else replace(self._run, steps=self._steps * 2**level)
        options = {"first_path": first, "coarse": coarse, "wiener_sign": sign}
        return Ensemble(self._form, self.method, [run], count, self._seed, **options).record(runner)

    def _ends(self, rows: Arrays) -> Ends:
        form, time = self._form, float(self._run.schedule.times[-1])
        stops = stopping(rows["stop_times"], time) if "stop_times" in rows else {"t": time}
        ends = self._run.system.values(stops["t"]) | stops
        for output, names in (("reals", form.reals), ("counts", form.counts)):
            ends |= {name: rows[output][:, row, 0] for row, name in enumerate(names)}
        return ends


class BatchLevels(Levels):
    """One exact level, from a function that simulates a batch of paths, given their number and a seed."""

    def __init__(self, simulate: Callable[[int, int], Ends], payoff: Payoff, method: str, seed: int) -> None:
        self._simulate, self._payoff, self._seed = simulate, payoff, seed
        self.method, self.shape, self.reach = method, payoff.shape, payoff.reach

    def sample(self, term: Term, first: int, count: int) -> tuple[Moments, ...]:
        def batch(start: int) -> tuple[Moments]:
            paths = min(4 * _VALUES_PER_CHUNK, first + count - start)
            return (
                Moments.of(self._payoff(self._simulate(paths, self._seed * _PATHS_PER_TERM + start), paths)),
            )

        return merged(map(batch, range(first, first + count, 4 * _VALUES_PER_CHUNK)))
