"""Self-avoiding walks, Gaussian processes and statistics of paths.

The pivot rival is Madras and Sokal's, compiled with Numba: it moves the shorter end, tests outwards from
the pivot so as to fail early, and stamps its hash table instead of clearing it. It starts from one of
Ergode's walks, while Ergode's time includes making that walk. Both run one chain on each core; the rival's
time is scaled from fewer moves. Each exponent is the slope of log distance against log length between two
lengths.
"""

import itertools
import os
from concurrent.futures import ThreadPoolExecutor

import numba
import numpy as np
from scipy import fft, stats

import ergode as eg
from benchmarks.harness import Row, agree, best_time
from ergode.api import statistics

TABLE_ROOM = 8  # Fuller tables make the rival slower.
CORES = os.cpu_count()
LATTICES = {2: "square", 3: "cubic"}


def symmetries(dim):
    """All but the identity, as 3 x 3 matrices."""
    matrices = []
    for axes in itertools.permutations(range(dim)):
        for signs in itertools.product((1, -1), repeat=dim):
            matrices.append(np.eye(3, dtype=np.int64))
            matrices[-1][:dim, :dim] = np.eye(dim)[list(axes)] * signs
    return np.array(matrices[1:])


@numba.njit(inline="always")
def visited(table, stamp, key, enter):
    """Look a site up in an open-addressed table, where entries with an older stamp count as empty."""
    mask, entry = np.uint64(len(table) - 1), np.uint64(key) << np.uint64(16) | stamp
    slot = (entry * np.uint64(0x9E3779B97F4A7C15)) >> np.uint64(40) & mask
    while table[slot] & np.uint64(0xFFFF) == stamp:
        if table[slot] == entry:
            return True
        slot = (slot + np.uint64(1)) & mask
    if enter:
        table[slot] = entry
    return False


@numba.njit(nogil=True)
def hash_pivot(walk, matrices, pivots, choices, table):
    """The walk is x + 2^16 y + 2^32 z at each site, and the matrices' columns are packed likewise."""
    sites, moved = len(walk), np.empty_like(walk)
    accepted = 0
    for move, pivot in enumerate(pivots):
        stamp = np.uint64(move % 0xFFFF + 1)
        if stamp == 1:
            table[:] = 0
        a, b, c = matrices[choices[move], 0], matrices[choices[move], 1], matrices[choices[move], 2]
        way, short = (-1, pivot) if 2 * pivot < sites else (1, sites - 1 - pivot)
        for offset in range(1, sites - short):
            if visited(table, stamp, walk[pivot - way * offset], offset <= short):
                break
            if offset <= short:
                arm = walk[pivot + way * offset] - walk[pivot] + 0x8000_8000_8000
                x, y, z = (arm & 0xFFFF) - 0x8000, (arm >> 16 & 0xFFFF) - 0x8000, (arm >> 32) - 0x8000
                moved[offset] = walk[pivot] + a * x + b * y + c * z
                if visited(table, stamp, moved[offset], True):
                    break
        else:
            accepted += 1
            for offset in range(1, short + 1):
                walk[pivot + way * offset] = moved[offset]
    return accepted / len(pivots)


def pivot_row(steps, dim, moves, rival_moves, target):
    ours, walks = best_time(
        lambda: eg.self_avoiding_walk(steps, dim, CORES, rng=1, draws=moves // 100, thin=100), budget=1
    )
    packing = 1 << 16 * np.arange(3)
    starts, matrices = walks["position"].values @ packing[:dim], packing @ symmetries(dim)

    def chain(index):
        pivots, choices = np.random.default_rng(index).integers(
            [[steps + 1], [len(matrices)]], size=(2, rival_moves)
        )
        table = np.empty(TABLE_ROOM << steps.bit_length(), np.uint64)
        return hash_pivot(starts[index].copy(), matrices, pivots, choices, table)

    with ThreadPoolExecutor(CORES) as pool:
        rival, acceptance = best_time(lambda: list(pool.map(chain, range(CORES))), budget=1)
    return Row(
        f"One pivot move, {steps:,} steps, {LATTICES[dim]}",
        ours / moves * 1e6,
        "hash-table pivot, Numba",
        rival / rival_moves * 1e6,
        target,
        unit="µs",
        check=agree("acceptance", walks["acceptance"].mean().item(), np.mean(acceptance), 0.02),
    )


def job_pivot():
    for dim in LATTICES:
        yield pivot_row(100_000, dim, 1_000_000, 5000, 10)
    yield pivot_row(100, 2, 500_000, 500_000, None)


def job_exponents():
    short, long = 2000, 64_000
    for dim, exact in [(2, 0.75), (3, 0.5876)]:
        means = [
            statistics.mean(
                eg.self_avoiding_walk(steps, dim, 2, steps, draws=20_000, thin=50)["squared_distance"]
            )
            for steps in (short, long)
        ]
        span = 2 * np.log(long / short)
        exponent = float(np.log(means[1]["mean"] / means[0]["mean"]) / span)
        stderr = np.hypot(*(float(each["stderr"] / each["mean"]) for each in means)) / span
        yield Row(
            f"Error in the exponent, {LATTICES[dim]}, {short:,} to {long:,} steps",
            abs(exponent - exact),
            limit=0.005,
            unit="",
            check=f"{agree('exponent', exponent, exact, 0.005)}, standard error {stderr:.4f}",
        )


def job_walks():
    for steps, dim, paths in [
        (20, 2, 100_000),
        (100, 2, 10_000),
        (1000, 2, 1000),
        (10**6, 2, 1),
        (10**6, 3, 1),
    ]:
        seconds, _ = best_time(
            lambda s=steps, d=dim, p=paths: eg.self_avoiding_walk(s, d, p, rng=1), budget=0.5
        )
        yield Row(f"Independent walks: {paths:,} of {steps:,} steps, {LATTICES[dim]}", seconds)
    seconds, counts = best_time(lambda: eg.count_self_avoiding_walks(22), budget=0.5)
    check = agree("walks", counts["walks"][-1].item(), 6_444_560_484, 0)
    yield Row("Count all walks of 22 steps, square", seconds, check=check)


def davies_harte(points, paths, hurst):
    """Fractional noise as it is usually written, with both parts of each complex transform put to use."""
    lag = np.arange(points + 1.0)
    row = ((lag + 1) ** (2 * hurst) + abs(lag - 1) ** (2 * hurst)) / 2 - lag ** (2 * hurst)
    amplitude = np.sqrt(fft.fft(np.r_[row, row[-2:0:-1]]).real)
    draws = np.random.Generator(np.random.SFC64(1)).standard_normal((paths // 2, 4 * points)).view(complex)
    both = fft.fft(draws * amplitude, norm="ortho", workers=-1)[:, :points]
    return np.concatenate([both.real, both.imag])


def job_gaussian():
    points, paths = 4096, 2000
    ours, noise = best_time(
        lambda: eg.gaussian_process(times=np.arange(points), hurst=0.7, paths=paths, rng=1), budget=1
    )
    rival, theirs = best_time(lambda: davies_harte(points, paths, 0.7), budget=1)
    squares = [each.sum(axis=1) ** 2 / points**1.4 for each in (noise["x"].values, theirs)]
    check = agree("scaled variance of sums", *np.mean(squares, axis=1), 7 * stats.sem(squares[0]))
    yield Row(f"Fractional noise, {paths:,} paths of {points:,}", ours, "NumPy and SciPy", rival, check=check)
