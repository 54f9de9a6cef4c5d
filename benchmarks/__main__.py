"""Time Ergode beside its rivals: `python -m benchmarks [--write] [SUITE[:JOB] ...]`.

A suite is a module in benchmarks/suites. Its docstring is its title and method, and each of its
functions named `job_*` yields rows. Every job runs in a new process, so that none inherits another's
threads or compiled code. `--write` rewrites the page in docs from a run of everything.
"""

import argparse
import datetime
import inspect
import multiprocessing
import os
import pkgutil
import platform
import sys
import traceback
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from llvmlite import binding

from benchmarks import suites
from benchmarks.harness import load, run_job

PAGE = Path(__file__).resolve().parents[1] / "docs" / "benchmarks.md"
FAILED = "**failed**"
HEADER = "| Job | Ergode | Rival | Its figure | Ratio | Target | Answers |\n|---|---|---|---|---|---|---|"


def format_row(row):
    ours = f"{row.ours:.3g} {row.unit}"
    rival = ratio = target = ""
    if row.rival is not None:
        rival, ratio = f"{row.rival:.3g} {row.unit}", f"**{row.rival / row.ours:.1f}x**"
    if row.target is not None:
        target = f"{row.target:g}x" + ("" if row.rival / row.ours >= row.target else ", **missed**")
    if row.limit is not None:
        target = f"under {row.limit:g} {row.unit}" + ("" if row.ours <= row.limit else ", **missed**")
    return "| " + " | ".join([row.job, ours, row.rival_name, rival, ratio, target, row.check]) + " |"


def run_suite(selection):
    """Yield the lines of one suite's section."""
    suite, _, only = selection.partition(":")
    module = load(suite)
    title, _, method = inspect.getdoc(module).partition("\n\n")
    yield f"\n## {title.rstrip('.')}\n\n{method}\n\n{HEADER}"
    jobs = [only] if only else [name[4:] for name in vars(module) if name.startswith("job_")]
    for job in jobs:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            try:
                yield from map(format_row, pool.submit(run_job, suite, job).result())
            except Exception as error:  # The page shows it, and the other jobs still run.
                traceback.print_exception(error)
                yield f"| {job} | {FAILED} | | | | | {type(error).__name__} |"


def introduction():
    vectors = [name for name in ("avx512f", "avx2", "neon") if binding.get_host_cpu_features().get(name)]
    return (
        "# Benchmarks\n\n`make benchmarks` writes this page. Ergode and its rival run in the same process, "
        "one after the other, through their public interfaces, in float64 and warm. Each figure is the best "
        "of up to five runs, and a job fails if the answers disagree. A ratio above 1 is in Ergode's "
        f"favour.\n\nMeasured on {datetime.date.today()}: {os.cpu_count()} cores of "
        f"{binding.get_host_cpu_name()} ({', '.join(vectors)}), Python {platform.python_version()}."
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("selections", nargs="*", metavar="SUITE[:JOB]")
    parser.add_argument("--write", action="store_true")
    options = parser.parse_args()
    if options.write and options.selections:
        parser.error("--write needs a run of every suite")
    lines = [introduction()]
    for selection in options.selections or [suite.name for suite in pkgutil.iter_modules(suites.__path__)]:
        for line in run_suite(selection):
            print(line, flush=True)
            lines.append(line)
    if options.write:
        PAGE.write_text("\n".join(lines) + "\n", encoding="utf-8")
    sys.exit(any(FAILED in line for line in lines))


if __name__ == "__main__":
    main()
