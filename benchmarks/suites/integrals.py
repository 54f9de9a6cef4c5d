"""Integrals and expectations.

Ergode runs with its defaults and a tolerance, on an integrand written in NumPy. Each rival gets the same
integrand in its own batch form, with settings and a number of points found beforehand, for free, as the least
that reach the tolerance. Times are means over 8 seeds, and the answers give the root mean square of the true
relative errors. Multilevel `expect` runs once, and may choose antithetic paths. One level takes plain paths
and is told the fewest steps whose bias is half the tolerance, which `expect` has to find and confirm. It runs
a part of the paths, and its time is scaled to a sampling error of the whole tolerance. Coverage is the share
of 200 seeds whose 95% interval holds the true value.
"""

import math
import time

import numpy as np

import ergode as eg
from benchmarks.harness import Row, agree, best_time

SEEDS = 8


def peak_integral(sharpness, dimensions):
    return (math.sqrt(math.pi / sharpness) * math.erf(math.sqrt(sharpness) / 2)) ** dimensions


def race(job, exact, tolerance, ours, rival_name, rival, target=None):
    times, errors = [], []
    for call in (ours, rival):
        seconds, values = best_time(lambda call=call: [call(seed) for seed in range(SEEDS)], budget=1.0)
        times.append(seconds / SEEDS)
        errors.append(math.sqrt(np.mean((np.array(values) / exact - 1) ** 2)))
    if errors[0] > 2 * tolerance:
        raise AssertionError(f"{job}: the error is {errors[0]:.1e}")
    return Row(
        job, times[0], rival_name, times[1], target, check=f"error {errors[0]:.1e} against {errors[1]:.1e}"
    )


def by_vegas(batch, bounds, points, training_points, training_rounds, **settings):
    import gvar
    import vegas

    integrand = vegas.lbatchintegrand(batch)

    def run(seed):
        gvar.ranseed(seed + 1)
        integrator = vegas.Integrator(bounds, **settings)
        integrator(integrand, nitn=training_rounds, neval=training_points, alpha=0.7)
        return integrator(integrand, nitn=1, neval=points, adapt=False).mean

    return run


def by_scipy(batch, bounds, points):
    from scipy import integrate, stats

    def run(seed):
        sobol = stats.qmc.Sobol(len(bounds), seed=seed)
        lows, highs = zip(*bounds, strict=True)
        return integrate.qmc_quad(
            lambda x: batch(np.atleast_2d(x.T)), lows, highs, n_points=points // 8, qrng=sobol
        ).integral

    return run


def by_ergode(function, bounds, rtol):
    return lambda seed: eg.integrate(function, bounds, rtol=rtol, rng=seed).value


def squared_length(rows):
    return np.einsum("ij,ij->i", rows, rows)


def job_peak():
    for dimensions, tolerance, target, settings in (
        (8, 1e-4, 4, {"points": 2**19, "training_points": 30_000, "training_rounds": 20, "beta": 0}),
        (
            30,
            1e-3,
            None,
            {
                "points": 2**18,
                "training_points": 20_000,
                "training_rounds": 30,
                "nstrat": [1] * 30,
                "maxinc_axis": 200,
            },
        ),
    ):
        bounds = [(0, 1)] * dimensions
        ours = by_ergode(lambda x: np.exp(-25 * np.sum((x - 0.5) ** 2)), bounds, tolerance)
        rival = by_vegas(lambda x: np.exp(-25 * squared_length(x - 0.5)), bounds, **settings)
        job = f"Gaussian peak in {dimensions} dimensions, to {tolerance:g}"
        yield race(job, peak_integral(25, dimensions), tolerance, ours, "vegas, tuned", rival, target)


def job_ball():
    bounds = [(-1, 1)] * 5
    ours = by_ergode(lambda x: (np.sum(x**2) < 1) * 1.0, bounds, 1e-3)
    rival = by_scipy(lambda x: (squared_length(x) < 1) * 1.0, bounds, 2**19)
    yield race("Ball in 5 dimensions, to 0.001", 8 * math.pi**2 / 15, 1e-3, ours, "SciPy qmc_quad", rival, 4)


def job_waiting():
    seconds, _ = best_time(lambda: eg.integrate(lambda x: np.sqrt(1 - x**2), {"x": (0.2, 0.8)}, rng=1))
    yield Row("A small integral, warm", seconds * 1e3, limit=2, unit="ms")


def multilevel_race(job, model, payoff, atol, target=None, **options):
    model.expect(payoff, 1, atol=30 * atol, rng=0, **options)
    start = time.perf_counter()
    ours = model.expect(payoff, 1, atol=atol, rng=1, **options)
    seconds = time.perf_counter() - start
    steps = math.ceil(ours.details["steps"][-1] * min(2 * ours.bias / atol, 1))
    single = {"dt": 1 / steps, "method": ours.method.split()[-1], "paths": 2**28 // steps, "rng": 2}
    part_seconds, part = best_time(lambda: model.expect(payoff, 1, **single), repeats=1)
    check = agree("price", ours.value, part.value, 5 * part.stderr)
    rival = part_seconds * (part.stderr / atol) ** 2
    return Row(f"{job}, to {atol:g}", seconds, f"one level of {steps} steps", rival, target, check=check)


def job_multilevel():
    call = "exp(-0.05) * max(s - 100, 0)"
    stock = eg.Process({"s": 100.0}, drift={"s": "0.05*s"}, noise={"s": "0.5*s"})
    job = "Call on a stock of volatility 0.5"
    yield multilevel_race(f"{job}, by Milstein's scheme", stock, call, 0.004, 10, method="milstein")
    yield multilevel_race(f"{job}, by Euler's scheme", stock, call, 0.008, method="euler")
    heston = eg.Process(
        {"s": 100.0, "v": 0.04},
        drift={"s": "0.05*s", "v": "2*(0.04 - v)"},
        noise={"s": "sqrt(v)*s", "v": "0.5*sqrt(v)"},
        correlation={("s", "v"): -0.7},
        domain={"v": eg.NonNegative()},
    )
    yield multilevel_race("Call under Heston's model, by the default scheme", heston, call, 0.008)


def job_coverage():
    disc = {"x": (-1, 1), "y": (-1, 1)}
    cases = {
        "smooth": ("exp(sum(x))", [(0, 1)] * 4, (math.e - 1) ** 4),
        "peaked": ("exp(-100*sum((x - 0.5)^2))", [(0, 1)] * 4, peak_integral(100, 4)),
        "discontinuous": ("(y + 2) * (x^2 + y^2 < 1)", disc, 2 * math.pi),
        "singular at a bound": ("(x*y)^-0.4", {"x": (0, 1), "y": (0, 1)}, 1 / 0.36),
        "singular inside": ("abs(x - 0.3)^-0.3", {"x": (0, 1)}, (0.3**0.7 + 0.7**0.7) / 0.7),
    }
    for name, (formula, bounds, exact) in cases.items():
        intervals = (eg.integrate(formula, bounds, rng=seed).interval() for seed in range(200))
        covered = np.mean([low <= exact <= high for low, high in intervals])
        if not 0.91 <= covered <= 0.99:
            raise AssertionError(f"{name}: the intervals cover {covered:.1%} of the time")
        yield Row(f"Coverage, {name}: `{formula}`", 100 * covered, unit="%", check="between 91% and 99%")
