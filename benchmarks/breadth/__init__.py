"""Every call, at three sizes.

These models appear nowhere above. Each call is timed warm at a tiny size, a usual one and ten times that,
with its ratio to the rival in brackets and losses in bold. "Cold" is the tiny call in a new process that has
imported NumPy alone, so it includes Ergode's imports, building the model and compiling it. "Peak" is the
memory of that whole process after the largest call, inputs included, as Linux reports it.
"""

import importlib
import re
import resource
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from benchmarks.harness import best_time

BUDGET = 0.2


@dataclass(frozen=True)
class Job:
    """One size of a case. `check(our result, the rival's)` raises if they disagree: see `harness.agree`.

    A rival too slow for the whole job may do the part `share` of it, and its time is scaled.
    """

    ours: Callable
    rival: Callable | None = None
    check: Callable | None = None
    share: float = 1.0


@dataclass(frozen=True)
class Case:
    title: str
    tiny: int
    usual: int
    unit: str
    rival_name: str
    prepare: Callable

    @property
    def sizes(self):
        return self.tiny, self.usual, 10 * self.usual


@dataclass(frozen=True)
class Timings:
    """In seconds, with one entry of `ours` and `rival` for each size."""

    cold: float
    ours: list
    rival: list
    megabytes: float


def case(title, tiny, usual, unit, rival=""):
    """Make a case of a function that takes a size and returns a `Job`.

    A module of this package is an area, and its docstring is its heading and says what the rivals do. It
    imports only NumPy and `ergode` at its top, and a rival's library inside the rival, so that the cold time
    and the memory are Ergode's own. Making the job counts towards the cold time, and not the warm ones.

        @case("`simulate`, logistic growth", tiny=10, usual=10_000, unit="paths", rival="NumPy")
        def logistic(paths):
            model = eg.Process(...)
            return Job(lambda: model.simulate(1, paths), lambda: by_hand(paths), means_agree)
    """
    return lambda prepare: Case(title, tiny, usual, unit, rival, prepare)


def load_area(area):
    return importlib.import_module(f"benchmarks.breadth.{area}")


def cases_in(area):
    return {name: each for name, each in vars(load_area(area)).items() if isinstance(each, Case)}


def peak_megabytes():
    """Of this process or of a command that it ran, whichever was larger."""
    # For this process, `getrusage` would count the peak of the one that started it too.
    own = int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])
    return max(own, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss) * 1024 / 1e6


def warm_time(call):
    seconds, result = best_time(call, repeats=20, budget=BUDGET)
    if BUDGET / 2 < seconds < 2 * BUDGET:  # That was one run, and may have waited for the system's memory.
        del result
        again, result = best_time(call, repeats=1)
        seconds = min(seconds, again)
    return seconds, result


def rival_time(job, our_result):
    if job.rival is None:
        return None
    seconds, result = warm_time(job.rival)
    job.check(our_result, result)
    return seconds / job.share


def measure(area, name):
    """Call this in a new process. The rivals run last, so that the peak memory is not theirs."""
    chosen = cases_in(area)[name]
    start = time.perf_counter()
    jobs = [chosen.prepare(chosen.tiny)]
    jobs[0].ours()
    cold = time.perf_counter() - start
    jobs += [chosen.prepare(size) for size in chosen.sizes[1:]]
    ours, results = zip(*[warm_time(job.ours) for job in jobs], strict=True)
    megabytes = peak_megabytes()
    return Timings(cold, list(ours), list(map(rival_time, jobs, results)), megabytes)
