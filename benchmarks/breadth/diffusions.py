"""Simulating diffusions and flows.

With a `dt`, the rival is Euler's scheme at that step, hand-written in Numba with `fastmath` and SFC64
normals, on two threads once there is enough work. It returns a bare array, without labels.
Without noise, the rival is SciPy's `solve_ivp` at a relative tolerance of 1e-8, with compiled formulas.
Where Ergode chooses the step, each call has new parameters, so that it includes the pilot.
"""

import functools
import math
from concurrent.futures import ThreadPoolExecutor

import numpy as np

import ergode as eg
from benchmarks.breadth import Job, case
from benchmarks.harness import agree

DT, ROOT, STEPS, BLOCK = 0.01, 0.1, 500, 256
END = DT * STEPS


@functools.cache
def compiled(function):
    import numba

    return numba.njit(function, nogil=True, fastmath=True, inline="always")


def on_threads(work, paths, *arguments):
    """`work(generator, paths, ...)` gives an array with a first axis over its paths."""

    def part(seed, count):
        return work(np.random.Generator(np.random.SFC64(seed)), count, *arguments)

    if paths < 500:
        return part(0, paths)
    with ThreadPoolExecutor(2) as pool:
        return np.concatenate(list(pool.map(part, (0, 1), (paths // 2, paths - paths // 2))))


@functools.cache
def in_blocks(step):
    """`step(x, y, t, z)` advances two variables with one normal. The loop over paths vectorises."""
    step = compiled(step)

    def work(generator, paths, start, every):
        saved, normals = np.empty((paths, STEPS // every)), np.empty(BLOCK)
        for first in range(0, paths, BLOCK):
            size = min(BLOCK, paths - first)
            x, y = np.full(size, start), np.zeros(size)
            for count in range(STEPS):
                for path in range(size):
                    normals[path] = generator.standard_normal()
                for path in range(size):
                    x[path], y[path] = step(x[path], y[path], count * DT, normals[path])
                if (count + 1) % every == 0:
                    saved[first : first + size, count // every] = x
        return saved

    return compiled(work)


def means_agree(name, pick=lambda values: values):
    def check(ours, theirs):
        ours = pick(ours[name].values).ravel()
        theirs = pick(theirs).ravel()
        error = math.sqrt(ours.var() / len(ours) + theirs.var() / len(theirs))
        agree(f"mean {name}", ours.mean(), theirs.mean(), 6 * error + 0.02 * abs(theirs.mean()))

    return check


def stepped(model, step, start, paths, every=STEPS):
    times = np.arange(every, STEPS + 1, every) * DT
    return Job(
        lambda: model.simulate(times, paths, rng=1, dt=DT),
        lambda: on_threads(in_blocks(step), paths, start, every),
        means_agree("x", lambda values: values[:, -1]),
    )


def duffing_step(x, v, t, z):
    return x + v * DT, v + (x - x * x * x - 0.3 * v + 0.4 * math.cos(1.2 * t)) * DT + 0.2 * ROOT * z


@case("Strings: a forced Duffing oscillator, 500 steps", tiny=10, usual=20_000, unit="paths", rival="Numba")
def strings(paths):
    drift = {"x": "v", "v": "x - x^3 - 0.3*v + 0.4*cos(1.2*t)"}
    return stepped(eg.Process({"x": 0.5, "v": 0.0}, {}, drift, {"v": 0.2}), duffing_step, 0.5, paths)


def ratchet(x):
    phase = x - math.floor(x)
    if phase < 0.2:
        return -4.0
    return 1.0 if phase < 0.9 else 2.0


def ratchet_step(x, y, t, z):
    phase = x - math.floor(x)
    return x + (-4.0 if phase < 0.2 else 1.0 if phase < 0.9 else 2.0) * DT + ROOT * z, y


@case("A function with branches: a ratchet", tiny=10, usual=20_000, unit="paths", rival="Numba")
def branches(paths):
    return stepped(eg.Process({"x": 0.5}, drift={"x": ratchet}, noise={"x": 1}), ratchet_step, 0.5, paths)


CENTRES = np.linspace(-2.0, 3.0, 8)


def wells_step(x, y, t, z):
    force = 0.0
    for centre in CENTRES:
        force += (centre - x) / (1 + (x - centre) ** 2) ** 2
    return x + force * DT + 0.5 * ROOT * z, y


@case("Array code: eight wells", tiny=10, usual=10_000, unit="paths", rival="Numba")
def arrays(paths):
    drift = {"x": lambda x, centres: np.sum((centres - x) / (1 + (x - centres) ** 2) ** 2)}
    return stepped(eg.Process({"x": 0.0}, {"centres": CENTRES}, drift, {"x": 0.5}), wells_step, 0.0, paths)


def logistic_step(x, y, t, z):
    return x + x * (1 - x) * DT + 0.3 * x * ROOT * z, y


def logistic():
    return eg.Process({"x": 0.2}, {"r": 1.0}, {"x": "r*x*(1 - x)"}, {"x": "0.3*x"})


@case("Every one of 500 steps saved: logistic growth", tiny=10, usual=4000, unit="paths", rival="Numba")
def saved_times(paths):
    return stepped(logistic(), logistic_step, 0.2, paths, every=1)


def one_logistic_path(generator, steps):
    x, saved = 0.2, np.empty(100)
    for row in range(100):
        for _ in range(steps // 100):
            x += x * (1 - x) * DT + 0.3 * x * ROOT * generator.standard_normal()
        saved[row] = x
    return saved


@case("One path", tiny=1000, usual=2_000_000, unit="steps", rival="Numba")
def one_path(steps):
    model, times = logistic(), np.arange(1, 101) * (steps // 100 * DT)
    return Job(
        lambda: model.simulate(times, rng=1, dt=DT),
        lambda: compiled(one_logistic_path)(np.random.Generator(np.random.SFC64(1)), steps),
        lambda ours, theirs: agree("late mean", float(ours.x[0, 50:].mean()), theirs[50:].mean(), 0.5),
    )


def lorenz_96(generator, paths, size):
    ends, x, new = np.empty(paths), np.empty(size + 3), np.empty(size)
    for path in range(paths):
        x[:] = 1.0
        for _ in range(STEPS):
            for i in range(size):
                new[i] = generator.standard_normal()
            for i in range(size):
                new[i] = x[i + 2] + ((x[i + 3] - x[i]) * x[i + 1] - x[i + 2] + 2) * DT + ROOT * new[i]
            for i in range(size):
                x[i + 2] = new[i]
            x[0], x[1], x[size + 2] = x[size], x[size + 1], x[2]
        ends[path] = x[2]
    return ends


@case("Lorenz 96 with noise, 25 paths for each variable", tiny=4, usual=20, unit="variables", rival="Numba")
def variables(size):
    names, paths = [f"x{i}" for i in range(size)], min(25 * size, 1000)
    drift = {
        x: f"({names[(i + 1) % size]} - {names[i - 2]})*{names[i - 1]} - {x} + 2" for i, x in enumerate(names)
    }
    model = eg.Process(dict.fromkeys(names, 1.0), drift=drift, noise=dict.fromkeys(names, 1))
    return Job(
        lambda: model.simulate(END, paths, rng=1, dt=DT),
        lambda: on_threads(compiled(lorenz_96), paths, size),
        means_agree("x0"),
    )


def path_by_path(model, work, paths, name="x", **options):
    return Job(
        lambda: model.simulate(END, paths, rng=1, dt=DT, **options),
        lambda: on_threads(compiled(work), paths),
        means_agree(name, lambda values: np.nan_to_num(values, nan=END)),
    )


def spiking_prices(generator, paths):
    ends = np.empty(paths)
    for path in range(paths):
        x, budget = 0.0, generator.standard_exponential()
        for _ in range(STEPS):
            budget -= (0.5 + 0.2 * x * x) * DT
            x += -2 * x * DT + 0.4 * ROOT * generator.standard_normal()
            if budget < 0:
                x += generator.standard_exponential() / 2
                budget += generator.standard_exponential()
        ends[path] = x
    return ends


@case("Jumps at a rate that follows a diffusion", tiny=10, usual=20_000, unit="paths", rival="Numba")
def jumps(paths):
    spike = eg.Jump("0.5 + 0.2*x^2", {"x": eg.Exponential(2)})
    return path_by_path(eg.Process({"x": 0.0}, {}, {"x": "-2*x"}, {"x": 0.4}, [spike]), spiking_prices, paths)


def firing_counts(generator, paths):
    counts = np.zeros(paths)
    for path in range(paths):
        x = 0.0
        for _ in range(STEPS):
            new = x + (1.2 - x) * DT + 0.5 * ROOT * generator.standard_normal()
            exponent = 2 * (1 - x) * (1 - new) / (0.25 * DT)
            if exponent < 37 and exponent < generator.standard_exponential():
                new, counts[path] = 0.0, counts[path] + 1
            x = new
    return counts


@case(
    "Events: a neuron that resets, with the bridge test", tiny=10, usual=20_000, unit="paths", rival="Numba"
)
def events(paths):
    reset = eg.Event({"x": 0, "n": "n + 1"}, when="x >= 1")
    model = eg.Process({"x": 0.0, "n": 0}, {}, {"x": "1.2 - x"}, {"x": 0.5}, events=[reset])
    return path_by_path(model, firing_counts, paths, "n")


def decision_times(generator, paths):
    times = np.full(paths, np.nan)
    for path in range(paths):
        x = 0.0
        for count in range(STEPS):
            new = x + (0.4 + 0.3 * x) * DT + 0.7 * ROOT * generator.standard_normal()
            exponent = 2 * min((1 - x) * (1 - new), (1 + x) * (1 + new)) / (0.49 * DT)
            if exponent < 37 and exponent < generator.standard_exponential():
                times[path] = (count + 0.5) * DT
                break
            x = new
    return times


@case("`until`: a decision between two bounds, likewise", tiny=10, usual=50_000, unit="paths", rival="Numba")
def until(paths):
    model = eg.Process({"x": 0.0}, {}, {"x": "0.4 + 0.3*x"}, {"x": 0.7})
    return path_by_path(model, decision_times, paths, "stop_time", until="abs(x) >= 1")


def settling(generator, paths):
    ends = np.empty(paths)
    for path in range(paths):
        x = 1.0
        for _ in range(STEPS):
            new = x - (0.5 + x) * DT + ROOT * generator.standard_normal()
            if 2 * x * new < 37 * DT:
                spread = math.sqrt((x - new) ** 2 + 2 * DT * generator.standard_exponential())
                new += max((spread - x - new) / 2, 0.0)
            x = new
        ends[path] = x
    return ends


@case("A reflecting wall, by the bridge's lowest point", tiny=10, usual=20_000, unit="paths", rival="Numba")
def walls(paths):
    model = eg.Process({"x": 1.0}, {}, {"x": "-0.5 - x"}, {"x": 1}, domain={"x": eg.Reflecting(0, None)})
    return path_by_path(model, settling, paths)


def logistic_means(generator, rows, rates):
    means, x, normals = np.empty((rows, 10)), np.empty(BLOCK), np.empty(BLOCK)
    for row in range(rows):
        x[:] = 0.2
        for count in range(STEPS):
            for path in range(BLOCK):
                normals[path] = generator.standard_normal()
            for path in range(BLOCK):
                x[path] += x[path] * (rates[row] * (1 - x[path]) * DT + 0.3 * ROOT * normals[path])
            if count % 50 == 49:
                means[row, count // 50] = x.mean()
    return means


@case("`sweep` with `keep='summary'`, 256 paths a row", tiny=2, usual=100, unit="rows", rival="Numba")
def sweep(rows):
    model, rates, times = logistic(), np.linspace(0.5, 2, rows), np.arange(1, 11) * END / 10

    def rival():
        def part(half):
            return compiled(logistic_means)(np.random.Generator(np.random.SFC64(1)), len(half), half)

        with ThreadPoolExecutor(2) as pool:
            return np.concatenate(list((pool.map if rows > 2 else map)(part, np.array_split(rates, 2))))

    return Job(
        lambda: model.simulate(times, BLOCK, rng=1, dt=DT, keep="summary", sweep={"r": rates}),
        rival,
        lambda ours, theirs: agree("mean", float(ours.x_mean.mean()), theirs.mean(), 0.06),
    )


def gene_step(x, y, t, z):
    return x + (0.3 + 3 * x * x / (2 + x * x) - x) * DT + 0.2 * x * ROOT * z, y


def nudged():
    """Values that differ too little to matter, but are new to the pilot."""
    return (1 + 1e-12 * count for count in range(10**9))


@case(
    "The default step and its pilot: a gene, beside `dt=0.01`",
    tiny=10,
    usual=20_000,
    unit="paths",
    rival="Numba",
)
def default_step(paths):
    model = eg.Process({"x": 0.5}, {"k": 1.0}, {"x": "0.3 + 3*x^2/(2 + x^2) - k*x"}, {"x": "0.2*x"})
    given, values = stepped(model, gene_step, 0.5, paths), nudged()
    return Job(
        lambda: model.with_params(k=next(values)).simulate(END, paths, rng=1), given.rival, given.check
    )


def flow(model, rates, method, end):
    times, values = np.linspace(0, end, 21), nudged()
    start = model.simulate(0).to_dataarray().values.ravel()

    def rival():
        from scipy.integrate import solve_ivp

        return solve_ivp(compiled(rates), (0, end), start, method, times, rtol=1e-8, atol=1e-10).y[0]

    return Job(
        lambda: model.with_params(k=next(values)).simulate(times),
        rival,
        lambda ours, theirs: agree("largest error", abs(ours.x[0].values / theirs - 1).max(), 0, 2e-3),
    )


def brusselator(t, state):
    x, y = state
    return np.array([1 + x * x * y - 4 * x, 3 * x - x * x * y])


@case("No noise: the Brusselator", tiny=5, usual=200, unit="time units", rival="LSODA")
def smooth_flow(end):
    model = eg.Process({"x": 1.5, "y": 3.0}, {"k": 1.0}, {"x": "k + x^2*y - 4*x", "y": "3*x - x^2*y"})
    return flow(model, brusselator, "LSODA", end)


def oregonator(t, state):
    x, y, z = state
    return np.array([77.27 * (y + x * (1 - 8.375e-6 * x - y)), (z - (1 + x) * y) / 77.27, 0.161 * (x - z)])


@case("No noise, stiff: the Oregonator", tiny=1, usual=360, unit="time units", rival="LSODA")
def stiff_flow(end):
    drift = {"x": "77.27*(y + x*(k - 8.375e-6*x - y))", "y": "(z - (1 + x)*y)/77.27", "z": "0.161*(x - z)"}
    return flow(eg.Process({"x": 1.0, "y": 2.0, "z": 3.0}, {"k": 1.0}, drift), oregonator, "LSODA", end)
