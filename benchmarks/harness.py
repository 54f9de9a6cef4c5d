"""Timing and the rows that suites report."""

import importlib
import time
from dataclasses import dataclass


@dataclass(frozen=True)
class Row:
    """One line of the benchmark page.

    With a rival, the ratio is rival / ours and `target` is the least ratio wanted. Without one,
    `limit` is the most that `ours` may be. `check` says how the answers were found to agree.
    """

    job: str
    ours: float
    rival_name: str = ""
    rival: float | None = None
    target: float | None = None
    limit: float | None = None
    unit: str = "s"
    check: str = ""


def best_time(call, repeats=5, budget=3.0):
    """Warm `call` up, then return its least time over a few runs, and its last result."""
    result = call()
    times = []
    while len(times) < repeats and sum(times) < budget:
        del result  # Otherwise each run would hold two results in memory.
        start = time.perf_counter()
        result = call()
        times.append(time.perf_counter() - start)
    return min(times), result


def agree(name, ours, theirs, tolerance):
    """Describe two answers, or stop the benchmark if they differ by more than `tolerance`."""
    if not abs(ours - theirs) <= tolerance:
        raise AssertionError(f"{name}: {ours} against {theirs}, beyond the tolerance {tolerance}")
    return f"{name} {ours:.4g} against {theirs:.4g}"


def load(suite):
    return importlib.import_module(f"benchmarks.suites.{suite}")


def run_job(suite, job):
    return list(getattr(load(suite), f"job_{job}")())
