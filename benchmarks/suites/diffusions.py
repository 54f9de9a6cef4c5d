"""Diffusions.

Euler-Maruyama, 100,000 paths of 1,000 steps on two threads, unless a row says otherwise. The Numba rival is
hand-written for each model: blocks of 500 paths, `fastmath`, and normals from NumPy's SFC64 ziggurat. Where
NumPy's vectorised functions might beat it, NumPy on two threads runs too, and the faster one is shown.
"""

import math
from concurrent.futures import ThreadPoolExecutor

import numba
import numpy as np
from scipy import special

import ergode as eg
from benchmarks.harness import Row, agree, best_time

PATHS, STEPS, BLOCK = 100_000, 1000, 500
DT = 1 / STEPS
ROOT = math.sqrt(DT)
RHO = -0.7


def in_two_threads(work, paths):
    def half(seed):
        return work(np.random.Generator(np.random.SFC64(seed)), paths // 2)

    with ThreadPoolExecutor(2) as pool:
        return np.concatenate(list(pool.map(half, range(2))))


def numba_rival(step, start, noises):
    """`step(x, y, z, w)` advances two variables with two normals; unused ones cost nothing."""
    step = numba.njit(step, fastmath=True, inline="always")

    @numba.njit(nogil=True, fastmath=True)
    def work(generator, paths):
        result, first, second = np.empty(paths), np.zeros(BLOCK), np.zeros(BLOCK)
        for block in range(0, paths, BLOCK):
            x, y = np.full(BLOCK, start[0]), np.full(BLOCK, start[1])
            for _ in range(STEPS):
                for path in range(BLOCK):
                    first[path] = generator.standard_normal()
                for path in range(BLOCK if noises == 2 else 0):
                    second[path] = generator.standard_normal()
                for path in range(BLOCK):
                    x[path], y[path] = step(x[path], y[path], first[path], second[path])
            result[block : block + BLOCK] = x
        return result

    return lambda: in_two_threads(work, PATHS)


def numpy_rival(step, start, paths=PATHS, variables=()):
    def work(generator, count):
        blocks = []
        for size in map(len, np.array_split(range(count), -(-count * math.prod(variables) // 12_500))):
            x, normals = np.full((*variables, size), start), np.empty((*variables, size))
            for _ in range(STEPS):
                x = step(x, generator.standard_normal(out=normals))
            blocks.append(x.reshape(-1, size)[0])
        return np.concatenate(blocks)

    return lambda: in_two_threads(work, paths)


def compare(job, model, rivals, target=None, paths=PATHS):
    ours, result = best_time(lambda: model.simulate(1.0, paths, rng=1, dt=DT, method="euler"))
    timings = {name: best_time(rival, repeats=3, budget=1.5) for name, rival in rivals.items()}
    name = min(timings, key=lambda each: timings[each][0])
    own, theirs = result[model.variables[0]].values.ravel() ** 2, timings[name][1] ** 2
    check = agree("E x²", own.mean(), theirs.mean(), 6.5 * own.std() / math.sqrt(paths))
    return Row(job, ours, name, timings[name][0], target, check=check)


def job_double_well():
    rivals = {
        "Numba": numba_rival(lambda x, y, z, w: (x + (x - x * x * x) * DT + 0.7 * ROOT * z, y), (0.0, 0.0), 1)
    }
    for form, drift in (("a function", lambda x: x - x**3), ("a string", "x - x^3")):
        model = eg.Process({"x": 0.0}, {"sigma": 0.7}, drift={"x": drift}, noise={"x": "sigma"})
        yield compare(f"Double well, as {form}", model, rivals, 3)


def job_heston():
    def step(x, v, z, w):
        positive = max(v, 0.0)
        spread = math.sqrt(positive) * ROOT
        shock = RHO * z + math.sqrt(1 - RHO**2) * w
        return x - 0.5 * positive * DT + spread * z, v + 2 * (0.04 - positive) * DT + 0.3 * spread * shock

    model = eg.Process(
        {"x": 0.0, "v": 0.04},
        {"kappa": 2.0, "theta": 0.04, "xi": 0.3, "rho": RHO},
        drift={"x": "-v/2", "v": "kappa*(theta - v)"},
        noise={"x": "sqrt(v)", "v": "xi*sqrt(v)"},
        correlation={("x", "v"): "rho"},
        domain={"v": eg.NonNegative()},
    )
    yield compare("Heston", model, {"Numba": numba_rival(step, (0.0, 0.04), 2)}, 3)


def job_sine_and_exponential():
    model = eg.Process(
        {"x": 0.0}, drift={"x": lambda x: -math.sin(x)}, noise={"x": lambda x: 0.5 * np.exp(-x * x / 2)}
    )

    def step(x, z):
        return x - np.sin(x) * DT + 0.5 * ROOT * np.exp(-0.5 * x * x) * z

    compiled = numba.njit(step, fastmath=True, inline="always")
    rivals = {
        "NumPy": numpy_rival(step, 0.0),
        "Numba": numba_rival(lambda x, y, z, w: (compiled(x, z), y), (0.0, 0.0), 1),
    }
    yield compare("With sin and exp", model, rivals, 5)


def job_other_models():
    def friction(x):
        if x > 0.2:
            return -1.0
        return -x if x > -1 else 3.0

    compiled = numba.njit(friction, inline="always")
    model = eg.Process({"x": 0.0}, drift={"x": friction}, noise={"x": 1.0})
    rival = numba_rival(lambda x, y, z, w: (x + compiled(x) * DT + ROOT * z, y), (0.0, 0.0), 1)
    yield compare("A drift with `if` statements", model, {"Numba": rival})

    def predation(x, y, z, w):
        eaten = x * y / (1 + x)
        return x + (x * (1 - x / 4) - eaten) * DT + 0.2 * x * ROOT * z, y + (
            eaten - 0.5 * y
        ) * DT + 0.1 * y * ROOT * w

    model = eg.Process(
        {"x": 1.0, "y": 1.0},
        let={"eaten": "x*y/(1 + x)"},
        drift={"x": "x*(1 - x/4) - eaten", "y": "eaten - 0.5*y"},
        noise={"x": "0.2*x", "y": "0.1*y"},
    )
    yield compare("Predator and prey", model, {"Numba": numba_rival(predation, (1.0, 1.0), 2)})


def job_many_variables():
    size, paths = 200, 512
    model = eg.Process(
        {f"x{i}": 0.0 for i in range(size)},
        drift={f"x{i}": f"x{(i + 1) % size} - x{i}^3" for i in range(size)},
        noise={f"x{i}": 0.5 for i in range(size)},
    )

    @numba.njit(nogil=True, fastmath=True)
    def work(generator, count):
        result, x, new = np.empty(count), np.empty(size + 1), np.empty(size)
        for path in range(count):
            x[:] = 0.0
            for _ in range(STEPS):
                for i in range(size):
                    new[i] = generator.standard_normal()
                for i in range(size):
                    new[i] = x[i] + (x[i + 1] - x[i] ** 3) * DT + 0.5 * ROOT * new[i]
                for i in range(size):
                    x[i] = new[i]
                x[size] = x[0]
            result[path] = x[0]
        return result

    yield compare(
        "A ring of 200 variables, 512 paths",
        model,
        {"Numba": lambda: in_two_threads(work, paths)},
        paths=paths,
    )


def job_one_path():
    steps = 10_000_000

    @numba.njit(fastmath=True)
    def by_hand(generator):
        x, saved = 0.0, np.empty(1000)
        for row in range(len(saved)):
            for _ in range(steps // len(saved)):
                x += (x - x * x * x) * DT + 0.7 * ROOT * generator.standard_normal()
            saved[row] = x
        return saved

    model = eg.Process({"x": 0.0}, drift={"x": "x - x^3"}, noise={"x": 0.7})
    ours, result = best_time(lambda: model.simulate(np.arange(1, 1001) * 10.0, rng=1, dt=DT))
    rival, saved = best_time(lambda: by_hand(np.random.Generator(np.random.SFC64(1))))
    check = agree("E x²", float((result.x**2).mean()), (saved**2).mean(), 0.15)
    yield Row("One path of 10,000,000 steps, one thread", ours, "Numba", rival, check=check)


def job_slower_tiers():
    def root_by_iteration(x):
        guess = 1.0 + x * x
        while guess * guess > 1.0001 * (1 + x * x):
            guess = 0.5 * (guess + (1 + x * x) / guess)
        return -x / guess

    compiled = numba.njit(root_by_iteration, fastmath=True)
    model = eg.Process({"x": 0.0}, drift={"x": root_by_iteration}, noise={"x": 1.0})
    rival = numba_rival(lambda x, y, z, w: (x + compiled(x) * DT + ROOT * z, y), (0.0, 0.0), 1)
    yield compare("A drift with a `while` loop (scalar tier)", model, {"Numba": rival})
    model = eg.Process({"x": 0.0}, drift={"x": lambda x: -special.j1(x)}, noise={"x": 1.0})
    rival = numpy_rival(lambda x, z: x - special.j1(x) * DT + ROOT * z, 0.0, 16_000)
    yield compare("A drift that calls scipy.special, 16,000 paths", model, {"NumPy": rival}, paths=16_000)
