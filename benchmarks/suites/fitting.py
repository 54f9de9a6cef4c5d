"""Fitting models to directly observed data.

Each side finds the maximum likelihood estimates and their standard errors from the same start. The rival is
SciPy's L-BFGS-B on a vectorised log-likelihood, followed by a finite-difference Hessian. For panel data it
takes every transition matrix from one eigendecomposition, which is far faster than `expm`. For the double
well it solves the Fokker-Planck equation on 400 cells, also by eigendecomposition. Ergode's times include
reading the table.
"""

import functools

import numpy as np
import pandas as pd
from scipy import linalg, optimize, special

import ergode as eg
from benchmarks.harness import Row, agree, best_time


def by_scipy(log_likelihood, start):
    """The search is over the logarithms of the parameters."""

    def loss(point):
        return -log_likelihood(np.exp(point))

    with np.errstate(all="ignore"):
        found = optimize.minimize(loss, np.log(start), method="L-BFGS-B", options={"ftol": 1e-12})
    moves, hessian = 1e-3 * np.eye(len(start)), np.zeros((len(start), len(start)))
    sides = [loss(found.x + move) for move in moves]
    for i, j in zip(*np.tril_indices(len(start)), strict=True):
        hessian[i, j] = hessian[j, i] = loss(found.x + moves[i] + moves[j]) - sides[i] - sides[j] + found.fun
    return np.exp(found.x), np.exp(found.x) * np.sqrt(np.diag(np.linalg.inv(hessian / 1e-6)))


def compared(job, fit, log_likelihood, start, tolerance=0.02):
    ours, result = best_time(fit, budget=2.0)
    rival, (estimates, stderr) = best_time(lambda: by_scipy(log_likelihood, start), budget=1.0)
    apart = np.max(abs(result.params["estimate"] - estimates) / stderr)
    return Row(job, ours, "SciPy", rival, check=agree("standard errors apart", apart, 0, tolerance))


def panel_of(rates, subjects):
    rng, times = np.random.default_rng(0), np.arange(2000) / 100
    paths = eg.ContinuousChain(rates).simulate(times, paths=subjects, rng=0)["state"].values
    visits = np.cumsum(rng.integers(20, 300, (subjects, 6)), axis=1)
    states = np.take_along_axis(paths, visits, axis=1)
    return times[visits] + rng.uniform(0, 1e-3, visits.shape), states


def panel_likelihood(allowed, times, states, values):
    rates = np.zeros(allowed.shape)
    rates[allowed] = values
    roots, modes = np.linalg.eig(rates - np.diag(rates.sum(axis=1)))
    weights = modes[states[:, :-1].ravel()] * np.linalg.inv(modes).T[states[:, 1:].ravel()]
    return np.log(np.einsum("ij,ij->i", weights, np.exp(np.diff(times).reshape(-1, 1) * roots)).real).sum()


def job_panel():
    for size, subjects in ((4, 500), (8, 4000)):
        rates = 0.4 * np.eye(size, k=1) + 0.2 * np.eye(size, k=-1)
        times, states = panel_of(rates, subjects)
        table = pd.DataFrame(
            {"subject": np.repeat(range(subjects), 6), "time": times.ravel(), "state": states.ravel()}
        )
        yield compared(
            f"Panel fit, {size} states, {len(table):,} visits",
            functools.partial(eg.ContinuousChain(0.25 * (rates > 0)).fit, table, "subject"),
            functools.partial(panel_likelihood, rates > 0, times, states),
            np.full(2 * size - 2, 0.25),
        )


def cir_likelihood(x, values):
    kappa, theta, sigma = values
    scale, order = 2 * kappa / (sigma**2 * -np.expm1(-kappa / 12)), 2 * kappa * theta / sigma**2 - 1
    kept, reached = np.sqrt(scale * np.exp(-kappa / 12) * x[:-1]), np.sqrt(scale * x[1:])
    bessel = special.ive(order, 2 * kept * reached)
    return np.sum(np.log(scale * bessel) - (kept - reached) ** 2 + order * np.log(reached / kept))


def ou_likelihood(x, values):
    kappa, theta, sigma = values
    variance = sigma**2 * -np.expm1(-kappa / 6) / (2 * kappa)
    residual = x[1:] - theta - (x[:-1] - theta) * np.exp(-kappa / 12)
    return -(residual @ residual / variance + len(residual) * np.log(2 * np.pi * variance)) / 2


def job_exact():
    for name, family, likelihood, sizes in (
        ("CIR", eg.models.cir, cir_likelihood, (500, 20_000)),
        ("Ornstein-Uhlenbeck", eg.models.ornstein_uhlenbeck, ou_likelihood, (500, 1_000_000)),
    ):
        for size in sizes:
            x = family(0.3, 5.0, 0.8, 5.0).simulate(np.arange(size) / 12, rng=0)["x"][0].to_pandas()
            fit = functools.partial(family(1.0, 3.0, 1.0, 5.0).fit, x)
            rival = functools.partial(likelihood, x.to_numpy())
            yield compared(f"Fit {name}, {size:,} rows", fit, rival, [1.0, 3.0, 1.0], tolerance=0.05)


def well_likelihood(x, values):
    barrier, sigma = values
    grid, width = np.linspace(-2.4, 2.4, 400, retstep=True)
    half = barrier * (grid**2 - 1) ** 2 / sigma**2
    rate, rises = sigma**2 / (2 * width**2), np.exp(np.diff(half))
    diagonal = -rate * (np.append(1 / rises, 0) + np.append(0, rises))
    roots, modes = linalg.eigh_tridiagonal(diagonal, np.full(399, rate), select="i", select_range=(370, 399))
    cell, share = np.divmod((x - grid[0]) / width, 1)
    shapes = modes[cell.astype(int)] * (1 - share[:, None]) + modes[cell.astype(int) + 1] * share[:, None]
    ends = np.interp(x[[0, -1]], grid, half)
    return np.log(abs((shapes[1:] * shapes[:-1]) @ np.exp(roots / 2)) / width).sum() + ends[0] - ends[1]


def job_bridge():
    x = eg.models.double_well().simulate(np.arange(1000) / 2, rng=0)["x"][0].to_pandas()
    fit = functools.partial(eg.models.double_well(0.5, 1.0).fit, x, rng=0)
    rival = functools.partial(well_likelihood, x.to_numpy())
    yield compared("Fit a double well, 1,000 rows", fit, rival, [0.5, 1.0], tolerance=0.2)
