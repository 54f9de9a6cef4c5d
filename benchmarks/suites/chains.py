"""Finite Markov chains.

Ergode's times include building and checking the chain, except in simulation, where neither side's do.
QuantEcon holds the GIL, so it simulates in two processes that write to shared memory; with 1,000 states it
runs a tenth of the steps and is scaled. The random sparse chain has ten links a state, and power iteration
stops at the step whose true error is nearest Ergode's. On the slowly mixing chains, where it would need
millions of steps, the rival is sparse LU with its best ordering, and errors are the greatest relative ones
against the exact law.
"""

import functools
import itertools
import mmap
import multiprocessing
import time
from collections import deque

import numpy as np
from scipy import sparse
from scipy.sparse import linalg

import ergode as eg
from benchmarks.harness import Row, agree, best_time

STEPS = 100_000
_shared = {}


def dense_chain(size):
    weights = np.random.default_rng(0).random((size, size))
    return weights / weights.sum(axis=1, keepdims=True)


def sparse_chain(size):
    rng = np.random.default_rng(0)
    columns, weights = rng.integers(size, size=(size, 10), dtype=np.int32), rng.random((size, 10))
    columns[:, 0] = (np.arange(size) + 1) % size
    weights /= weights.sum(axis=1, keepdims=True)
    matrix = sparse.csr_matrix((weights.ravel(), columns.ravel(), np.arange(0, 10 * size + 1, 10)))
    matrix.sum_duplicates()
    return matrix


def double_well(shape, barrier):
    """A generator on a grid, and its exact stationary law."""
    axes = np.meshgrid(*[np.linspace(-1.5, 1.5, cells) for cells in shape], indexing="ij")
    energy = (barrier * (axes[0] ** 2 - 1) ** 2 + sum(axis**2 for axis in axes[1:])).ravel()
    paths = [sparse.eye_array(cells, k=1) + sparse.eye_array(cells, k=-1) for cells in reversed(shape)]
    rates = functools.reduce(sparse.kronsum, paths).tocoo()
    rates.data *= np.exp((energy[rates.row] - energy[rates.col]) / 2)
    return (rates - sparse.diags_array(rates.sum(axis=1))).tocsr(), np.exp(-energy) / np.exp(-energy).sum()


def once(call):
    start = time.perf_counter()
    result = call()
    return time.perf_counter() - start, result


def _simulate_rows(block):
    rows = _shared["chain"].simulate_indices(
        STEPS, init=0, num_reps=10, random_state=np.random.default_rng(block)
    )
    _shared["paths"][10 * block : 10 * block + 10] = rows


def simulation_row(size, rival_paths, target):
    import quantecon

    matrix = dense_chain(size)
    _shared["chain"] = quantecon.MarkovChain(matrix)
    _shared["chain"].simulate_indices(10, init=0, num_reps=2, random_state=np.random.default_rng(0))
    _shared["paths"] = np.frombuffer(mmap.mmap(-1, rival_paths * STEPS * 8), np.int64).reshape(-1, STEPS)
    with multiprocessing.get_context("fork").Pool(2) as pool:
        rival, _ = best_time(lambda: pool.map(_simulate_rows, range(rival_paths // 10)), repeats=3, budget=1)
    chain, times = eg.MarkovChain(matrix), np.arange(STEPS)
    ours, paths = best_time(lambda: chain.simulate(times, paths=1000, rng=1))
    check = agree("mean state", paths["state"].values.mean(), _shared["paths"].mean(), size * 5e-4)
    name = f"Simulate 1e8 steps, {size:,} states"
    return Row(name, ours, "QuantEcon, 2 processes", rival * 1000 / rival_paths, target, check=check)


def job_simulate_small():
    yield simulation_row(3, 1000, 6)


def job_simulate_large():
    yield simulation_row(1000, 100, 10)


def job_dense():
    import quantecon

    matrix = dense_chain(2000)
    quantecon.MarkovChain(dense_chain(3)).stationary_distributions  # noqa: B018 (compiles it)
    split = matrix.copy()
    split[:1000, 1000:] *= 1e-12
    split[1000:, :1000] *= 3e-12
    split /= split.sum(axis=1, keepdims=True)
    for name, given, target in (("", matrix, 12), (", two halves joined by 1e-12", split, None)):
        ours, law = best_time(lambda given=given: eg.MarkovChain(given).stationary().values)
        rival, exact = once(lambda given=given: quantecon.MarkovChain(given).stationary_distributions[0])
        check = agree("relative difference", np.abs(law / exact - 1).max(), 0, 1e-12)
        yield Row(f"Stationary law, dense 2,000{name}", ours, "QuantEcon (GTH)", rival, target, check=check)


def power_iteration(matrix, damping, tolerance):
    """Each law in turn, until one moves by less than the tolerance."""
    backward, size = matrix.T, matrix.shape[0]
    law = np.full(size, 1 / size)
    while True:
        law, before = backward @ law, law
        if damping < 1:
            law = damping * law + (1 - damping) / size
        yield law
        if np.abs(law - before).sum() < tolerance:
            return


def power_row(name, call, matrix, damping):
    def after(steps):
        return deque(itertools.islice(power_iteration(matrix, damping, 1e-14), steps), maxlen=1)[0]

    ours, law = best_time(call)
    exact = after(None)
    error = np.abs(law.values - exact).sum()
    agree("L1 error", error, 0, 1e-10)
    errors = np.array([np.abs(each - exact).sum() for each in power_iteration(matrix, damping, 1e-14)])
    steps = np.abs(np.log(errors[:-1] / error)).argmin() + 1
    rival, _ = best_time(lambda: after(steps), repeats=3)
    check = f"L1 error {error:.0e} against {errors[steps - 1]:.0e}"
    return Row(name, ours, "SciPy power iteration", rival, 2, check=check)


def job_sparse():
    matrix = sparse_chain(10**6)
    yield power_row("Stationary law, sparse 1e6", lambda: eg.MarkovChain(matrix).stationary(), matrix, 1)
    yield power_row("PageRank, 1e6 nodes, 1e7 links", lambda: eg.pagerank(matrix), matrix, 0.85)


def by_sparse_lu(rates):
    system = linalg.splu(
        rates[1:, 1:].T, "MMD_AT_PLUS_A", diag_pivot_thresh=0, options={"SymmetricMode": True}
    )
    law = np.append(1, system.solve(-rates[[0], 1:].toarray()[0]))
    return law / law.sum()


def job_slow():
    for name, shape, barrier in (
        ("path of 1e6 states, 40 kT barrier", (10**6,), 40),
        ("700 x 700 grid, 4 kT barrier", (700, 700), 4),
        ("35 x 35 x 35 grid, 4 kT barrier", (35, 35, 35), 4),
    ):
        rates, exact = double_well(shape, barrier)
        ours, law = best_time(lambda rates=rates: eg.ContinuousChain(rates).stationary().values, repeats=1)
        rival, theirs = once(lambda rates=rates: by_sparse_lu(rates))
        errors = [np.abs(each / exact - 1).max() for each in (law, theirs)]
        agree("error", errors[0], 0, 1e-9)
        check = f"error {errors[0]:.0e} against {errors[1]:.0e}"
        yield Row(f"Stationary law, {name}", ours, "SciPy sparse LU", rival, check=check)


def job_count():
    for size in (3, 1000):
        path = np.random.default_rng(0).integers(size, size=10**7, dtype=np.int32)
        ours, fit = best_time(functools.partial(eg.MarkovChain.fit, path))
        rival, counts = best_time(lambda x=path, n=size: np.bincount(x[:-1] * n + x[1:], minlength=n * n))
        check = agree("counts that differ", np.count_nonzero(fit.counts.ravel() != counts), 0, 0)
        yield Row(f"Fit 1e7 transitions, {size:,} states", ours, "numpy.bincount", rival, 2, check=check)
