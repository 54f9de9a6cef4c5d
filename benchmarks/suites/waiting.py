"""Waiting and memory.

The first rows time a whole new process, from its start to its result. The very first run has no Python
bytecode and no Numba cache, for Ergode or for any library.
"""

import os
import subprocess
import sys
import tempfile
import time

import numpy as np

import ergode as eg
from benchmarks.harness import Row, agree, best_time
from ergode.engine.kernel import compilations

WELL = 'eg.Process({"x": -1.0}, {"sigma": 0.7}, drift={"x": lambda x: x - x**3}, noise={"x": "sigma"})'
TIMES = np.linspace(0, 10, 11)


def timed(call):
    start = time.perf_counter()
    result = call()
    return time.perf_counter() - start, result


def python(*arguments, **variables):
    command = [sys.executable, *arguments]
    return subprocess.run(
        command, env=os.environ | variables, check=True, capture_output=True, text=True
    ).stdout


def job_new_process():
    script = f"import ergode as eg; {WELL}.simulate([1, 10], 1000)"
    with tempfile.TemporaryDirectory() as folder:
        empty = {"PYTHONPYCACHEPREFIX": folder, "NUMBA_CACHE_DIR": folder}
        yield Row("First result, very first run", timed(lambda: python("-c", script, **empty))[0], limit=8)
    yield Row("First result, later runs", best_time(lambda: python("-c", script), repeats=2)[0], limit=3)
    yield Row("`ergode --help`", best_time(lambda: python("-m", "ergode", "--help"), repeats=3)[0], limit=0.5)


def job_new_model():
    def small():
        jumps = [eg.Jump("0.5 + x^2", {"v": "Normal(0, 0.3)"})]
        model = eg.Process(
            {"x": 1.0, "v": 0.0}, {}, {"x": "v", "v": lambda x, v: -np.sin(x) - v}, {"v": 0.5}, jumps
        )
        return model.simulate(TIMES, 100)

    def large():
        names = [f"x{i}" for i in range(200)]
        drift = {name: f"sin({names[i - 1]} - {name}) - {name}" for i, name in enumerate(names)}
        noise = {name: f"0.3 + 0.1*{name}" for name in names}
        return eg.Process(dict.fromkeys(names, 0.1), drift=drift, noise=noise).simulate(1.0, 100)

    model = eg.Process({"x": -1.0}, {"sigma": 0.7}, drift={"x": "x - x^3"}, noise={"x": "sigma"})
    model.simulate(TIMES, 10), model.simulate(TIMES, 10, dt=0.01)
    yield Row("A new small model: read, compile, pilot and run", timed(small)[0], limit=1)
    yield Row("A new model of 200 variables, likewise", timed(large)[0], limit=3)
    yield Row("A tiny warm call", 1e3 * best_time(lambda: model.simulate(TIMES, 10))[0], limit=2, unit="ms")
    before, values = compilations(), iter(np.linspace(0.4, 0.9, 20))
    for job, options, limit in (("a given step", {"dt": 0.01}, 2), ("a new pilot", {}, None)):
        seconds = best_time(
            lambda options=options: model.with_params(sigma=next(values)).simulate(TIMES, 10, **options)
        )[0]
        yield Row(f"A tiny call with new parameters and {job}", 1e3 * seconds, limit=limit, unit="ms")
    yield Row("Kernels compiled for new parameters", compilations() - before, limit=0, unit="")


def job_memory():
    script = (
        f"import resource, ergode as eg; result = {WELL}.simulate([0.5, 1], 10**8, rng=1, dt=0.02, "
        "keep='summary'); "
        "print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024, float(result.x_stderr[-1] / "
        "result.x_sd[-1]))"
    )
    peak, ratio = map(float, python("-c", script).split())
    yield Row(
        "Peak memory, summary of 100,000,000 paths",
        peak,
        limit=500,
        unit="MB",
        check=agree("stderr/sd", ratio, 1e-4, 1e-9),
    )
