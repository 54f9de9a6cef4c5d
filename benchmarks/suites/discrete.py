"""Discrete-time processes and exact transitions.

Each rival is NumPy with SFC64, with the paths shared among all cores. It keeps time along the first axis,
which is faster than `cumsum` or `lfilter` along the last, and it takes fair moves from raw random bits.
Both sides return int64 or float64. Where every step is kept, the row "only filling" shows what the result's
memory costs by itself, and so bounds the ratio that any code can reach. A mean and sd come from
`keep="summary"`.
"""

import functools
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from scipy import stats

import ergode as eg
from benchmarks.harness import Row, agree, best_time

PATHS, STEPS = 20_000, 1000
EVERY_STEP = np.arange(STEPS + 1)
CORES = os.cpu_count()
SHARE = PATHS // CORES


def on_all_cores(work):
    generators = [np.random.Generator(np.random.SFC64(core)) for core in range(CORES)]
    with ThreadPoolExecutor(CORES) as pool:
        return list(pool.map(work, generators))


def compared(job, ours, rival, summary, target=None):
    """`summary` takes a result, or one core's part of the rival's, to one number for each path."""
    seconds, result = best_time(ours, repeats=15, budget=1)
    mine = summary[0](result)
    del result
    rival_seconds, parts = best_time(lambda: on_all_cores(rival), repeats=15, budget=1)
    theirs = np.concatenate([summary[1](part) for part in parts])
    check = agree("mean", mine.mean(), theirs.mean(), 7 * stats.sem(mine))
    return Row(job, seconds, "NumPy", rival_seconds, target, check=check)


def signs(generator, shape):
    count = np.prod(shape)
    bits = np.unpackbits(generator.bit_generator.random_raw(count // 64 + 1).view(np.uint8), count=count)
    values = bits.view(np.int8).reshape(shape)
    values += values
    values -= 1
    return values


def lattice_moves(generator, dim):
    """As (time, axis, path)."""
    if dim == 1:
        return signs(generator, (STEPS, 1, SHARE))
    if dim == 2:  # Two walks along the diagonals make one along the axes.
        first, second = signs(generator, (2, STEPS, SHARE))
        return np.stack([first + second, first - second], axis=1) >> 1
    axes = generator.integers(dim, size=(STEPS, 1, SHARE), dtype=np.int8)
    return (axes == np.arange(dim, dtype=np.int8)[:, None]) * signs(generator, (STEPS, 1, SHARE))


def accumulated(moves):
    position = np.empty((STEPS + 1, *moves.shape[1:]), np.int64)
    position[0] = 0
    for step, move in enumerate(moves):
        np.add(position[step], move, out=position[step + 1])
    return position


SQUARED_DISTANCE = (
    lambda paths: sum(each.values[:, -1] ** 2 for each in paths.values()),
    lambda position: (position[-1].reshape(-1, SHARE) ** 2).sum(axis=0),
)


def every_step(model, times=EVERY_STEP):
    return functools.partial(model.simulate, times, PATHS, rng=1)


def job_walks():
    size = f"{PATHS:,} paths of {STEPS:,} steps"
    for dim in (1, 2, 3):
        yield compared(
            f"Lattice walk in {dim}-D, {size}, all kept",
            every_step(eg.models.lattice_walk(dim)),
            lambda generator, dim=dim: accumulated(lattice_moves(generator, dim)),
            SQUARED_DISTANCE,
            target=4,
        )
    yield compared(
        f"Biased walk, {size}, all kept",
        every_step(eg.models.biased_walk(0.6)),
        lambda generator: accumulated((generator.random((STEPS, SHARE)) < 0.6).view(np.int8) * 2 - 1),
        SQUARED_DISTANCE,
        target=4,
    )
    filling, _ = best_time(
        lambda: on_all_cores(lambda _: np.ones((STEPS + 1, SHARE), np.int64)), repeats=15, budget=1
    )
    yield Row(f"Only filling one variable, {size}", filling)


def spread_at_each_step(generator, dim):
    """Sums and sums of squares. Positions are float64, for which a dot product is fastest."""
    position, found = np.zeros((dim, SHARE)), np.empty((STEPS, 2, dim))
    for step, move in enumerate(lattice_moves(generator, dim)):
        position += move
        found[step] = position.sum(axis=1), np.vecdot(position, position)
    return found[-1, 1].sum() / SHARE


def job_summaries():
    for dim in (1, 2, 3):
        model = eg.models.lattice_walk(dim)
        seconds, summary = best_time(functools.partial(every_step(model), keep="summary"), 15, 1)
        rival = functools.partial(on_all_cores, functools.partial(spread_at_each_step, dim=dim))
        rival_seconds, parts = best_time(rival, 15, 1)
        mine = sum(summary[f"{name}_sd"].values[-1] ** 2 for name in model.variables)
        check = agree("mean", mine, np.mean(parts), 0.07 * STEPS)
        job = f"Lattice walk in {dim}-D, likewise, mean and sd at every step"
        yield Row(job, seconds, "NumPy", rival_seconds, 4, check=check)


def exit_times(generator, paths=100_000 // CORES, wall=30, block=30):
    """Steps in blocks, during which a walker at a wall stays there, and drops those that are done."""
    position, found = np.zeros(paths, np.int8), []
    elapsed = 0
    while len(position):
        taken = np.zeros(len(position), np.int8)
        for move in signs(generator, (block, len(position))):
            inside = (np.abs(position) < wall).view(np.int8)
            position += move * inside
            taken += inside
        done = np.abs(position) == wall
        found.append(taken[done].astype(float) + elapsed)
        position, elapsed = position[~done], elapsed + block
    return np.concatenate(found)


def job_exits():
    model = eg.models.lattice_walk()
    yield compared(
        "Lattice walk until it leaves (-30, 30), 100,000 paths",
        lambda: model.simulate(10**9, 100_000, rng=1, until="abs(x) >= 30"),
        exit_times,
        (lambda paths: paths["stop_time"].values, lambda times: times),
        target=4,
    )


def autoregression(generator, phi=0.9, sigma=1.0):
    x = generator.standard_normal((STEPS + 1, SHARE))
    x[0] = 0
    for step in range(STEPS):
        if sigma != 1:
            x[step + 1] *= sigma
        x[step + 1] += phi * x[step]
    return x


def last_of_autoregression(generator):
    x, shocks = np.zeros((2, 1, SHARE))
    for _ in range(STEPS):
        x *= 0.9
        x += generator.standard_normal(out=shocks)
    return x


def job_autoregression():
    model, job = eg.models.autoregressive(0.9), f"AR(1), {PATHS:,} paths of {STEPS:,} steps"
    yield compared(f"{job}, all kept", every_step(model), autoregression, SQUARED_DISTANCE, 4)
    yield compared(
        f"{job}, the last kept", every_step(model, STEPS), last_of_autoregression, SQUARED_DISTANCE, 4
    )


def geometric_brownian(generator):
    s = generator.normal(0.03 / STEPS, 0.2 / STEPS**0.5, (STEPS + 1, SHARE))
    s[0] = 0
    for step in range(STEPS):
        s[step + 1] += s[step]
    return np.exp(s, out=s)


def cir(generator):
    x, scale = np.full((STEPS + 1, SHARE), 0.04), -0.005 * np.expm1(-0.5 / STEPS)
    for step in range(STEPS):
        x[step + 1] = scale * generator.noncentral_chisquare(8, x[step] * (np.exp(-0.5 / STEPS) / scale))
    return x


def job_transitions():
    decay = np.exp(-1 / STEPS)
    rivals = {
        "Ornstein-Uhlenbeck": (
            eg.models.ornstein_uhlenbeck(),
            functools.partial(autoregression, phi=decay, sigma=np.sqrt((1 - decay**2) / 2)),
        ),
        "Geometric Brownian": (eg.models.geometric_brownian(), geometric_brownian),
        "CIR": (eg.models.cir(), cir),
    }
    for name, (model, rival) in rivals.items():
        job = f"{name}, exactly, {PATHS:,} paths at {STEPS:,} times"
        yield compared(job, every_step(model, EVERY_STEP / STEPS), rival, SQUARED_DISTANCE)
