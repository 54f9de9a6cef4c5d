"""MCMC.

Milliseconds for 1,000 effective draws: the time of a whole call over the least bulk effective size among the
unknowns, as arviz-stats measures it. Ergode runs `sample` with default settings, and its time includes
reading the formula, warm-up and the convergence checks. BlackJAX runs compiled, on two host devices. Its
NUTS adapts a dense mass matrix for 1,000 steps, which are timed. Its random walk is handed the posterior's
covariance and starts from posterior draws, neither of which is timed. The regressions and time series are
simulated, with the sizes and models of posteriordb's kidiq, arK and garch11. emcee calls the function once
for each walker, with its differential evolution move, and its first fifth is discarded.
"""

import os
import time
import warnings

import numpy as np
from arviz_stats.base import array_stats
from scipy import stats

import ergode as eg
from benchmarks.harness import Row, agree, best_time

POSITIVE = (0, None)
EFFECTS, ERRORS = np.array([28, 8, -3, 7, -1, 1, 18, 12.0]), np.array([15, 10, 16, 11, 9, 11, 10, 18.0])


def load_jax():
    os.environ["XLA_FLAGS"] = "--xla_force_host_platform_device_count=2"
    import jax

    jax.config.update("jax_enable_x64", True)
    return jax


def score(seconds, draws):
    """Milliseconds for 1,000 effective draws, and the first unknown's mean with its error."""
    sizes = array_stats.ess(np.moveaxis(draws, -1, 0))
    return 1e6 * seconds / sizes.min(), draws[..., 0].mean(), draws[..., 0].std() / sizes[0] ** 0.5


def row(job, ours, rival_name, theirs, target=None):
    check = agree("mean", ours[1], theirs[1], 5 * np.hypot(ours[2], theirs[2]))
    return Row(job, ours[0], rival_name, theirs[0], target, unit="ms", check=check)


def by_ergode(density, start, bounds=None):
    """The score, and the draws with each positive unknown as its logarithm, as the rivals see it."""
    seconds, result = best_time(lambda: eg.sample(density, start, bounds=bounds, rng=1), budget=0.5)
    posterior = result["posterior"]
    columns = [np.log(posterior[name]) if name in (bounds or ()) else posterior[name] for name in start]
    draws = np.concatenate([each.values.reshape(*each.shape[:2], -1) for each in columns], axis=2)
    return score(seconds, draws), draws.reshape(-1, draws.shape[2])


def by_blackjax(jax, one_chain, starts):
    keys = jax.random.split(jax.random.key(0), starts.shape[:-1])
    run = jax.pmap(jax.vmap(one_chain) if starts.ndim == 3 else one_chain)
    run, times = run.lower(keys, starts).compile(), []  # Compiled ahead, so that the first run counts too.
    while sum(times) < 0.5:
        began = time.perf_counter()
        draws = run(keys, starts).block_until_ready()
        times.append(time.perf_counter() - began)
    return score(min(times), np.asarray(draws).reshape(-1, *draws.shape[-2:]))


def positions(jax, algorithm, state, key, draws, thin=1):
    def step(state, key):
        return algorithm.step(key, state)[0], None

    def draw(state, key):
        state = (
            step(state, key)[0] if thin == 1 else jax.lax.scan(step, state, jax.random.split(key, thin))[0]
        )
        return state, state.position

    return jax.lax.scan(draw, state, jax.random.split(key, draws))[1]


def by_nuts(jax, density, points, draws):
    import blackjax

    def one_chain(key, start):
        quiet = blackjax.adaptation.base.get_filter_adapt_info_fn()
        tuning = blackjax.window_adaptation(blackjax.nuts, density, False, adaptation_info_fn=quiet)
        (state, settings), _ = tuning.run(key, start, 1000)
        return positions(jax, blackjax.nuts(density, **settings), state, jax.random.fold_in(key, 1), draws)

    return "BlackJAX NUTS", by_blackjax(jax, one_chain, points[[0, -1]])


def by_walk(jax, density, points, draws, chains=32):
    import blackjax

    size = points.shape[1]
    root = jax.numpy.array(np.linalg.cholesky(np.cov(points.T)) * 2.38 / size**0.5)
    walk = blackjax.additive_step_random_walk.normal_random_walk(density, root)
    starts = np.random.default_rng(0).choice(points, (2, chains))
    found = by_blackjax(
        jax, lambda key, start: positions(jax, walk, walk.init(start), key, draws, size), starts
    )
    return "BlackJAX random walk", found


def compare(job, ours, rivals, target=None):
    return row(job, ours, *min(rivals, key=lambda rival: rival[1][0]), target)


def gaussian(size):
    precision = np.linalg.inv(0.9 ** abs(np.subtract.outer(np.arange(size), np.arange(size))))
    return lambda x: -0.5 * x @ precision @ x


def job_gaussian():
    jax, density = load_jax(), gaussian(10)
    ours, points = by_ergode(density, {"x": np.zeros(10)})
    rivals = by_nuts(jax, density, points, 20_000), by_walk(jax, density, points, 1000)
    yield compare("10-d Gaussian, correlation 0.9", ours, rivals, 5)


def job_schools():
    jax = load_jax()

    def density(mu, tau, z, xp=np):
        misfit = (EFFECTS - mu - tau * z) / ERRORS
        return -mu * mu / 50 - xp.log1p(tau * tau / 25) - (z @ z + misfit @ misfit) / 2

    def flat(x):
        return density(x[0], jax.numpy.exp(x[1]), x[2:], jax.numpy) + x[1]

    ours, points = by_ergode(density, {"mu": 0, "tau": 1, "z": np.zeros(8)}, {"tau": POSITIVE})
    yield compare(
        "Eight schools", ours, (by_nuts(jax, flat, points, 20_000), by_walk(jax, flat, points, 1000)), 5
    )


def regression(job, design, y, prior_sd):
    jax = load_jax()

    def density(beta, sigma, xp=np):
        prior = -beta @ beta / (2 * prior_sd**2) - xp.log1p((sigma / 2.5) ** 2)
        return prior - len(y) * xp.log(sigma) - xp.sum((y - design @ beta) ** 2) / (2 * sigma**2)

    def flat(x):
        return density(x[:-1], jax.numpy.exp(x[-1]), jax.numpy) + x[-1]

    ours, points = by_ergode(density, {"beta": np.zeros(design.shape[1]), "sigma": 1}, {"sigma": POSITIVE})
    return compare(job, ours, (by_nuts(jax, flat, points, 10_000), by_walk(jax, flat, points, 500)))


def job_regressions():
    rng = np.random.default_rng(0)
    design = np.column_stack([np.ones(434), rng.normal(100, 15, 434)])
    yield regression("kidiq: regression, 434 rows", design, rng.normal(design @ [26, 0.6], 18), 1e6)
    y = np.random.default_rng(0).normal(0, 0.15, 200)
    for t in range(5, 200):
        y[t] += y[t - 5 : t] @ [-0.3, 0, 0.1, 0.45, 0.7]
    design = np.column_stack([np.ones(195), *(y[5 - lag : -lag] for lag in range(1, 6))])
    yield regression("arK: 5 lags, 200 steps", design, y[5:], 10)


def job_garch():
    jax, y, variance = load_jax(), np.random.default_rng(0).normal(size=200), 0.25
    for t in range(200):
        y[t] = 5 + y[t] * variance**0.5
        variance = 1.5 + 0.55 * (y[t] - 5) ** 2 + 0.3 * variance

    def density(mu, base, shock, memory):
        variance, total = 0.25, 0.0
        for value in y:
            total -= (np.log(variance) + (value - mu) ** 2 / variance) / 2
            variance = base + shock * (value - mu) ** 2 + memory * variance
        return total if shock + memory < 1 else -np.inf

    def flat(x):
        base, shock, memory = jax.numpy.exp(x[1:])
        squares = (y - x[0]) ** 2
        variances = jax.lax.scan(
            lambda old, square: (base + shock * square + memory * old, old), 0.25, squares
        )[1]
        total = x[1:].sum() - jax.numpy.sum(jax.numpy.log(variances) + squares / variances) / 2
        return jax.numpy.where(shock + memory < 1, total, -np.inf)

    start = {"mu": 0, "base": 1, "shock": 0.3, "memory": 0.3}
    ours, points = by_ergode(density, start, dict.fromkeys(("base", "shock", "memory"), POSITIVE))
    yield compare(
        "garch: 200 steps", ours, (by_nuts(jax, flat, points, 3000), by_walk(jax, flat, points, 1000, 16))
    )


def job_logistic():
    jax, rng = load_jax(), np.random.default_rng(0)
    design = rng.normal(size=(10_000, 10))
    y = 1.0 * (rng.logistic(design @ np.linspace(-1, 1, 10)) > 0)

    def density(beta, xp=np):
        odds = design @ beta
        return xp.sum(y * odds - xp.logaddexp(0, odds)) - beta @ beta / 200

    ours, points = by_ergode(density, {"beta": np.zeros(10)})
    rival = by_nuts(jax, lambda x: density(x, jax.numpy), points, 1500)
    yield compare("Logistic regression, 10,000 rows", ours, [rival])


def job_wide():
    jax, density = load_jax(), gaussian(100)
    ours, points = by_ergode(density, {"x": np.zeros(100)})
    yield compare("100-d Gaussian, correlation 0.9", ours, [by_nuts(jax, density, points, 3000)])


def beside_emcee(job, family):
    import emcee

    y = family.rvs(1, 2, size=100, random_state=0)

    def density(location, log_scale):
        return family.logpdf(y, location, np.exp(log_scale)).sum()

    with warnings.catch_warnings(action="ignore", category=eg.SpeedWarning):
        ours = by_ergode(density, {"location": 0, "log_scale": 0})[0]
    ensemble = emcee.EnsembleSampler(16, 2, lambda x: density(*x), moves=emcee.moves.DEMove())
    began = time.perf_counter()
    ensemble.run_mcmc(np.random.default_rng(0).normal(size=(16, 2)), 1500)
    theirs = score(time.perf_counter() - began, ensemble.get_chain(discard=300).swapaxes(0, 1))
    return row(job, ours, "emcee", theirs, 1)


def job_scipy():
    yield beside_emcee("Calls `scipy.stats.norm`, which is traced", stats.norm)
    yield beside_emcee("Calls `scipy.stats.gumbel_r`, in the interpreter", stats.gumbel_r)
