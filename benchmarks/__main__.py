"""Time Ergode beside its rivals: `python -m benchmarks [--write] [SUITE[:JOB] | breadth[:AREA[.CASE]] ...]`.

A suite is a module in benchmarks/suites. Its docstring is its title and method, and each of its
functions named `job_*` yields rows. An area is a module of cases in benchmarks/breadth. Every job and case
runs in a new process, so that none inherits another's threads or compiled code. `--write` rewrites the page
in docs from a run of everything.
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

from benchmarks import breadth, suites, tables
from benchmarks.harness import load, run_job

PAGE = Path(__file__).resolve().parents[1] / "docs" / "benchmarks.md"


def modules_in(package):
    return [module.name for module in pkgutil.iter_modules(package.__path__)]


def heading(module, level):
    title, _, method = inspect.getdoc(module).partition("\n\n")
    return f"\n{'#' * level} {title.rstrip('.')}\n\n{method}"


def in_new_process(work, *arguments):
    """None stands for a failure, which the page shows while the other jobs still run."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        try:
            return pool.submit(work, *arguments).result()
        except Exception as error:
            traceback.print_exception(error)
            return None


def run_suite(suite, only):
    module = load(suite)
    yield f"{heading(module, 2)}\n\n{tables.JOB_HEADER}"
    for job in [only] if only else [name[4:] for name in vars(module) if name.startswith("job_")]:
        rows = in_new_process(run_job, suite, job)
        yield from [tables.failure(job)] if rows is None else map(tables.job_line, rows)


def run_breadth(selection):
    chosen_area, _, only = selection.partition(".")
    yield heading(breadth, 2)
    for area in [chosen_area] if chosen_area else modules_in(breadth):
        yield f"{heading(breadth.load_area(area), 3)}\n\n{tables.CASE_HEADER}"
        cases = breadth.cases_in(area)
        for name in [only] if only else cases:
            timings = in_new_process(breadth.measure, area, name)
            yield tables.failure(name) if timings is None else tables.case_line(cases[name], timings)


def run(selection):
    """Yield the lines of one section of the page."""
    suite, _, only = selection.partition(":")
    return run_breadth(only) if suite == "breadth" else run_suite(suite, only)


def introduction():
    vectors = [name for name in ("avx512f", "avx2", "neon") if binding.get_host_cpu_features().get(name)]
    return (
        "# Benchmarks\n\n`make benchmarks` writes this page. Ergode and its rival run in the same process, "
        "one after the other, through their public interfaces, in float64 and warm. Each figure is the best "
        "of several runs, and a job fails if the answers disagree. A ratio above 1 is in Ergode's "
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
    for selection in options.selections or [*modules_in(suites), "breadth"]:
        for line in run(selection):
            print(line, flush=True)
            lines.append(line)
    if options.write:
        PAGE.write_text("\n".join(lines) + "\n", encoding="utf-8")
    sys.exit(any(tables.FAILED in line for line in lines))


if __name__ == "__main__":
    main()
