"""Clusters, stores and GPUs.

Two Dask workers on this machine, of one thread each, and a pool of two processes are set beside Ergode's
own two threads. Scheduler and client share the same two cores. The store's rival is the same run in memory,
written by xarray. The GPU rows appear only where there is one, with JAX on that GPU as the rival if it can
use it; they include copying the result to the host.
"""

import functools
import multiprocessing
import shutil
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

import ergode as eg
from benchmarks.harness import Row, agree, best_time
from ergode.engine.cuda.driver import gpu

WELL = eg.Process({"x": 0.0}, drift={"x": "x - x^3"}, noise={"x": 0.7})
SIR = eg.reactions({"S + I -> 2I": 1e-4, "I -> R": 0.01}, {"S": 999, "I": 1, "R": 0})
EULER = {"dt": 1e-3, "method": "euler"}


def well(paths, **where):
    return WELL.simulate(1, paths, 1, keep="summary", **EULER, **where)["x_sd"].item()


def epidemic(paths, **where):
    return SIR.simulate(250, paths, 1, keep="summary", **where)["R_mean"].item()


def integral(evaluations, **where):
    options = {"method": "sobol", "evaluations": evaluations, "rng": 1}
    return eg.integrate(lambda x: np.exp(-np.sum(x**2)), [(0, 1)] * 8, **options, **where).value


def beside_threads(name, executor):
    for job, run, size in [
        ("Double well, 8 million paths of 1,000 steps", well, 8_000_000),
        ("Integral in 8 dimensions, 2^32 points", integral, 2**32),
    ]:
        for where in ({"executor": executor}, {"threads": 2}):
            run(size // 64, **where)
        (ours, answer), (theirs, expected) = (
            once(run, size, **where) for where in ({"executor": executor}, {"threads": 2})
        )
        yield Row(
            f"{job}: {name}", ours, "two threads", theirs, 0.85, check=agree("value", answer, expected, 0)
        )


def once(run, size, **where):
    start = time.perf_counter()
    answer = run(size, **where)
    return time.perf_counter() - start, answer


def job_dask():
    from distributed import Client, LocalCluster

    local = {
        "host": "127.0.0.1",
        "dashboard_address": "127.0.0.1:0",
        "scheduler_kwargs": {"dashboard": False},
    }
    with LocalCluster(n_workers=2, threads_per_worker=1, **local) as cluster, Client(cluster) as client:
        yield from beside_threads("two Dask workers", client)


def job_processes():
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
        yield from beside_threads("two processes", pool)


def job_store():
    times = np.linspace(0, 1, 1001)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "run.zarr")

        def written(streamed):
            shutil.rmtree(path, ignore_errors=True)
            result = WELL.simulate(times, 50_000, 1, store=path if streamed else None, **EULER)
            if not streamed:
                result.to_zarr(path, consolidated=False)
            return float(result["x"][-1, -1])

        (ours, answer), (theirs, expected) = (
            best_time(lambda way=way: written(way)) for way in (True, False)
        )
    yield Row("400 MB of paths to Zarr", ours, "to_zarr", theirs, check=agree("x", answer, expected, 0))


def jax_well(paths):
    import jax

    jax.config.update("jax_enable_x64", True)

    def step(x, key):
        return x + (x - x**3) * 1e-3 + 0.7 * 1e-3**0.5 * jax.random.normal(key, x.shape), None

    scan = jax.jit(
        lambda key: jax.lax.scan(step, jax.numpy.zeros(paths), jax.random.split(key, 1000))[0].std()
    )
    return (lambda: float(scan(jax.random.key(1)))) if jax.default_backend() == "gpu" else None


def job_gpu():
    try:
        gpu()
    except ValueError:
        return
    for job, run, size in [
        ("Double well, 2^20 paths of 1,000 steps", well, 2**20),
        ("SIR epidemic, 2^20 paths", epidemic, 2**20),
        ("Integral in 8 dimensions, 2^28 points", integral, 2**28),
    ]:
        ours, answer = best_time(functools.partial(run, size, device="cuda"))
        theirs, expected = best_time(functools.partial(run, size), repeats=1)
        yield Row(f"{job}: GPU", ours, "all cores", theirs, check=agree("value", answer, expected, 1e-9))
        if run is well and (rival := jax_well(size)):
            theirs, expected = best_time(rival)
            yield Row(f"{job}: GPU", ours, "JAX scan", theirs, 4, check=agree("sd", answer, expected, 0.005))
