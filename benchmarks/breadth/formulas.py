"""Formulas and model files

Describing a model is timed alone, and then with its first run, on constants that no earlier call has
compiled. The paths are 200 Euler steps of one variable. Numba's loops run on two threads, with `fastmath`,
already compiled unless the row says otherwise; NumPy's work on all paths at once.
"""

import functools
import itertools
import math
import tempfile
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

import ergode as eg
from benchmarks.breadth import Job, case
from benchmarks.harness import agree

STEPS, DT, SIGMA = 200, 0.01, 0.8
KICK = SIGMA * math.sqrt(DT)
fresh_constants = (1 + number * 1e-9 for number in itertools.count())


def chain_drifts(size, gain=1.0):
    return {f"x{i}": f"k*(x{(i + 1) % size} - x{i}) - {gain}*x{i}/(1 + x{i}**2)" for i in range(size)}


def chain_of(drifts):
    return eg.Process(dict.fromkeys(drifts, 0.5), {"k": 0.3}, drifts, dict.fromkeys(drifts, 0.1))


def exchanges(size):
    return [(f"A{i}", f"A{(3 * i + 1) % size}", f"A{(i + 1) % size}") for i in range(size)]


def network_of(size):
    texts = {f"{a} + {b} -> {b} + {c}": f"k{i}" for i, (a, b, c) in enumerate(exchanges(size))}
    return eg.reactions(texts, {f"A{i}": 10 for i in range(size)}, {f"k{i}": 0.01 for i in range(size)})


def same_count(ours, theirs):
    agree("variables", len(ours.variables), len(theirs), 0)


@case("`Process`, from strings", tiny=2, usual=200, unit="variables", rival="SymPy's `sympify`")
def from_strings(size):
    drifts = chain_drifts(size)
    part = list(drifts.values())[:100]

    def by_sympy():
        import sympy

        sympy.core.cache.clear_cache()
        return [sympy.sympify(text) for text in part] * (size // len(part))

    return Job(lambda: chain_of(drifts), by_sympy, same_count, len(part) / size)


@case("`Process`, from functions", tiny=2, usual=200, unit="variables")
def from_functions(size):
    drifts = {
        name: eval(f"lambda k, {name}, x{(i + 1) % size}: {text}")
        for i, (name, text) in enumerate(chain_drifts(size).items())
    }
    return Job(lambda: chain_of(drifts))


@case("`reactions`, and a first run", tiny=2, usual=200, unit="reactions")
def first_network(size):
    return Job(lambda: network_of(size).simulate(0.1, 2, rng=1))


@case("A new diffusion, and a first run", tiny=2, usual=100, unit="variables")
def first_diffusion(size):
    return Job(lambda: chain_of(chain_drifts(size, next(fresh_constants))).simulate(0.1, 2, rng=1, dt=DT))


@case("`with_params`", tiny=2, usual=200, unit="reactions")
def with_params(size):
    network = network_of(size)
    return Job(lambda: network.with_params(k0=0.02))


@case("`model_text`, then `read_model`", tiny=2, usual=200, unit="reactions")
def model_file(size):
    network, folder = network_of(size), tempfile.TemporaryDirectory()

    def there_and_back():
        (path := Path(folder.name, "model.toml")).write_text(eg.model_text(network))
        return eg.read_model(path)

    return Job(there_and_back)


SPECIES = '<species id="{}" compartment="cell" initialAmount="10"/>'
REACTION = """<reaction id="r{0}" reversible="false">
<listOfReactants><speciesReference species="{0}"/></listOfReactants>
<listOfProducts><speciesReference species="{2}"/></listOfProducts>
<kineticLaw><math xmlns="http://www.w3.org/1998/Math/MathML">
<apply><times/><cn>0.01</cn><ci>{0}</ci><ci>{1}</ci></apply></math></kineticLaw></reaction>"""
SBML = """<?xml version="1.0" encoding="UTF-8"?>
<sbml xmlns="http://www.sbml.org/sbml/level2/version4" level="2" version="4"><model>
<listOfCompartments><compartment id="cell" size="1"/></listOfCompartments>
<listOfSpecies>{}</listOfSpecies><listOfReactions>{}</listOfReactions></model></sbml>"""


@case("`read_model`, SBML", tiny=2, usual=200, unit="reactions")
def sbml(size):
    folder, listed = tempfile.TemporaryDirectory(), exchanges(size)
    species, reactions = ("".join(part.format(*each) for each in listed) for part in (SPECIES, REACTION))
    Path(folder.name, "model.xml").write_text(SBML.format(species, reactions))
    return Job(lambda: eg.read_model(Path(folder.name, "model.xml")))


def spreads_agree(ours, theirs):
    squares = [np.ravel(each) ** 2 for each in (ours["x"], theirs)]
    error = math.sqrt(sum((each.var() + 1) / len(each) for each in squares))
    agree("E x²", squares[0].mean(), squares[1].mean(), 5 * error)


def pulled(drift, paths, rival, share=1.0, **params):
    with warnings.catch_warnings(action="ignore", category=eg.SpeedWarning):
        model = eg.Process({"x": 0.5}, params, {"x": drift}, {"x": SIGMA})
    return Job(
        lambda: model.simulate(STEPS * DT, paths, rng=1, dt=DT, method="euler"), rival, spreads_agree, share
    )


def by_numpy(drift, paths):
    generator, x = np.random.Generator(np.random.SFC64(1)), np.full(paths, 0.5)
    for step in range(STEPS):
        x += drift(x, step * DT) * DT + KICK * generator.standard_normal(paths)
    return x


@functools.cache
def compiled_loop(drift):
    import numba

    drift = numba.njit(drift, fastmath=True, forceinline=True)

    @numba.njit(nogil=True, fastmath=True)
    def work(generator, paths):
        x = np.full(paths, 0.5)
        for first in range(0, paths, 64):  # Neighbouring paths hide each other's latency.
            for step in range(STEPS):
                for path in range(first, min(first + 64, paths)):
                    x[path] += drift(x[path], step * DT) * DT + KICK * generator.standard_normal()
        return x

    return work


def by_numba(drift, paths):
    def part(seed, count):
        return compiled_loop(drift)(np.random.Generator(np.random.SFC64(seed)), count)

    if paths < 100:
        return part(0, paths)
    with ThreadPoolExecutor(2) as pool:
        return np.concatenate(list(pool.map(part, range(2), [paths // 2] * 2)))


def stick_and_slip(x, t):
    if abs(x) < 0.2:
        return -5 * x
    return (-1.0, -0.5)[int(x > 0)] * x / abs(x) + 0.1 * t


def kepler(x, t):
    angle, change = x, 1.0
    while abs(change) > 1e-6:
        change = (angle - 0.4 * math.sin(angle) - x) / (1 - 0.4 * math.cos(angle))
        angle -= change
    return -angle


KNOTS = np.sinh(np.linspace(-3, 3, 1000))
FORCES = -KNOTS - np.sin(3 * KNOTS)


def measured_force(x, t):
    return np.interp(x, KNOTS, FORCES)


@case("A drift with branches", tiny=10, usual=10_000, unit="paths", rival="Numba")
def branches(paths):
    return pulled(stick_and_slip, paths, lambda: by_numba(stick_and_slip, paths))


@case(
    "A drift that solves Kepler's equation in a `while` loop",
    tiny=10,
    usual=2000,
    unit="paths",
    rival="Numba",
)
def loop(paths):
    return pulled(kepler, paths, lambda: by_numba(kepler, paths))


@case("A drift by `np.interp` in 1,000 uneven knots", tiny=10, usual=2000, unit="paths", rival="NumPy")
def interpolated(paths):
    return pulled(measured_force, paths, lambda: by_numpy(measured_force, paths))


@case("A drift that calls `scipy.special.dawsn`", tiny=10, usual=2000, unit="paths", rival="NumPy")
def special_function(paths):
    from scipy import special

    def drift(x, t):
        return -special.dawsn(x)

    return pulled(drift, paths, lambda: by_numpy(drift, paths))


@case("A drift by SciPy's `CubicSpline`", tiny=10, usual=2000, unit="paths", rival="NumPy")
def spline(paths):
    from scipy.interpolate import CubicSpline

    force = CubicSpline(KNOTS[::20], FORCES[::20])

    def drift(x, t):
        return force(x)

    return pulled(drift, paths, lambda: by_numpy(drift, paths))


@case("A drift by `BSpline` (interpreter, on arrays)", tiny=10, usual=2000, unit="paths", rival="NumPy")
def on_arrays(paths):
    from scipy.interpolate import make_interp_spline

    force = make_interp_spline(KNOTS[::20], FORCES[::20])

    def drift(x, t):
        return force(x)

    return pulled(drift, paths, lambda: by_numpy(drift, paths))


@case("A drift with `try` (interpreter, one by one)", tiny=2, usual=200, unit="paths", rival="Python")
def one_by_one(paths):
    def drift(x, t):
        try:
            return -math.log(x) - x
        except ValueError:
            return 3.0

    return pulled(
        drift, paths, lambda: by_numpy(lambda x, t: np.array([drift(each, t) for each in x.tolist()]), paths)
    )


@case("A drift from a `Table` and an array parameter", tiny=10, usual=10_000, unit="paths", rival="NumPy")
def table_and_array(paths):
    times, wells = np.linspace(0, STEPS * DT, 51), np.linspace(0.5, 2, 40)
    levels = np.sin(5 * times)

    def drift(x, t):
        return np.interp(t, times, levels) - wells[np.floor(10 * x).astype(int) % 40] * x

    text, params = "level - wells[floor(10*x) % 40]*x", {"level": eg.Table(times, levels), "wells": wells}
    return pulled(text, paths, lambda: by_numpy(drift, paths), **params)
