"""Filters.

The volatility model has 1,000 observations, and both sides resample systematically when the effective size
falls under a half. JAX, in 64-bit mode and compiled beforehand, gives only the likelihood; Ergode also gives
the mean and sd at every row. The hidden chain has 8 states and 1,000,000 Gaussian points; the likelihood
comes from `filter`, which returns every row's probabilities too. The jump process is an epidemic among 10,000
people, seen on 40 days; its rival is a hand-written Numba filter on two threads. The Kalman filter's rival is
a NumPy loop. These rows are all alike, so the covariance settles, and from then on Ergode updates only means.
"""

import warnings
from concurrent.futures import ThreadPoolExecutor

import numba
import numpy as np

import ergode as eg
from benchmarks.harness import Row, agree, best_time

MU, RHO, SIGMA = -1.0, 0.95, 0.2
PEOPLE, BETA, GAMMA, REPORTED = 10_000, 0.6, 0.2, 0.5


def jax_filter(returns, count):
    import jax
    import jax.numpy as jnp

    jax.config.update("jax_enable_x64", True)

    def resampled(key, x, weights):
        ends = jnp.ceil(count * jnp.cumsum(weights) - jax.random.uniform(key)).astype(jnp.int32)
        parents = jnp.cumsum(jnp.zeros(count, jnp.int32).at[ends].add(1, mode="drop"))
        return x[jnp.minimum(parents, count - 1)], jnp.full(count, -np.log(count))

    def row(carried, given):
        (x, logs), (key, y) = carried, given
        choosing, moving = jax.random.split(key)
        logs = logs - (np.log(2 * np.pi) + x + y * y * jnp.exp(-x)) / 2
        weights = jnp.exp(logs - logs.max())
        term, weights = logs.max() + jnp.log(weights.sum()), weights / weights.sum()
        uneven = weights @ weights > 2 / count
        x, logs = jax.lax.cond(uneven, lambda: resampled(choosing, x, weights), lambda: (x, logs - term))
        return (MU + RHO * (x - MU) + SIGMA * jax.random.normal(moving, (count,)), logs), term

    @jax.jit
    def run(key):
        keys = jax.random.split(key, len(returns) + 1)
        x = MU + SIGMA / np.sqrt(1 - RHO**2) * jax.random.normal(keys[0], (count,))
        return jax.lax.scan(row, (x, jnp.full(count, -np.log(count))), (keys[1:], returns))[1].sum()

    return lambda: float(run(jax.random.key(1)))


def job_volatility():
    model = eg.models.stochastic_volatility(MU, RHO, SIGMA)
    data = {"y": model.simulate(range(1000), rng=0)["y"].values[0]}
    for count, target in ((100_000, 5), (1000, 4)):
        ours, result = best_time(lambda count=count: model.filter(data, particles=count, rng=1), 20, 1.5)
        theirs, value = best_time(jax_filter(data["y"], count), 20, 1.5)
        check = agree("log-likelihood", float(result["log_likelihood"]), value, 100 / count**0.5)
        yield Row(
            f"Bootstrap filter, volatility, {count:,} particles", ours, "JAX", theirs, target, check=check
        )


def job_hidden_chain():
    from deeptime.markov import hmm

    weights = np.random.default_rng(0).random((8, 8))
    matrix, means = 0.8 * np.eye(8) + 0.2 * weights / weights.sum(axis=1, keepdims=True), np.arange(8.0)
    model = eg.models.gaussian_hmm(matrix, means, np.ones(8))
    y = model.simulate(range(1_000_000), rng=0)["y"].values[0]
    rival = hmm.HiddenMarkovModel(matrix, hmm.GaussianOutputModel(8, means, np.ones(8)), np.full(8, 1 / 8))
    ours, result = best_time(lambda: model.filter({"y": y}))
    theirs, value = best_time(lambda: rival.compute_observation_likelihood(y))
    check = agree("log-likelihood", float(result["log_likelihood"]), value, 1e-3)
    yield Row("Gaussian HMM, likelihood", ours, "deeptime", theirs, 2, check=check)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Neither has converged after one step.
        ours, fit = best_time(lambda: model.fit({"y": y}, method="em", iterations=1))
        estimator = hmm.MaximumLikelihoodHMM(rival, lagtime=1, reversible=False, maxit=1)
        theirs, fitted = best_time(lambda: estimator.fit_fetch([y]))
    check = agree("last mean", fit.model.params["mu"][-1], fitted.output_model.means[-1], 1e-8)
    yield Row("Gaussian HMM, one EM step", ours, "deeptime", theirs, 3, check=check)


@numba.njit(nogil=True, fastmath=True)
def _one_day(susceptible, infected, cases, generator):
    for particle in range(len(cases)):
        s, i, new, time = susceptible[particle], infected[particle], 0, 0.0
        while i > 0:
            infection = BETA / PEOPLE * s * i
            total = infection + GAMMA * i
            time += generator.standard_exponential() / total
            if time > 1:
                break
            caught = generator.random() * total < infection
            s, i, new = s - caught, i + 2 * caught - 1, new + caught
        susceptible[particle], infected[particle], cases[particle] = s, i, new


def numba_filter(reports, count, pool):
    from scipy.special import gammaln

    generators = [np.random.Generator(np.random.SFC64(seed)) for seed in range(2)]
    state, total = np.zeros((3, count), np.int64), 0.0
    state[0], state[1] = PEOPLE - 20, 20
    for seen in reports:
        list(
            pool.map(
                lambda half, generator: _one_day(*half, generator), np.split(state, 2, axis=1), generators
            )
        )
        mean = REPORTED * state[2] + 0.1
        weights = np.exp(seen * np.log(mean) - mean - gammaln(seen + 1)).cumsum()
        total += np.log(weights[-1] / count)
        points = (np.arange(count) + generators[0].random()) * (weights[-1] / count)
        state = state.take(weights.searchsorted(points), axis=1)
    return total


def job_jumps():
    epidemic = eg.Process(
        state={"S": PEOPLE - 20, "I": 20, "cases": 0},
        params={"beta": BETA / PEOPLE, "gamma": GAMMA},
        jumps=[eg.Jump("beta*S*I", {"S": -1, "I": 1, "cases": 1}), eg.Jump("gamma*I", {"I": -1})],
    )
    model = eg.StateSpace(epidemic, {"y": f"Poisson({REPORTED}*cases + 0.1)"}, reset=["cases"])
    data = model.simulate(np.arange(1, 41), rng=0)
    ours, result = best_time(lambda: model.filter(data, particles=5000, rng=1))
    with ThreadPoolExecutor(2) as pool:
        theirs, value = best_time(lambda: numba_filter(data["y"].values[0], 5000, pool))
    check = agree("log-likelihood", float(result["log_likelihood"]), value, 1.0)
    yield Row(
        "Bootstrap filter, epidemic by exact jumps, 5,000 particles", ours, "Numba", theirs, check=check
    )


def numpy_kalman(move, slopes, y):
    mean, covariance, total, identity = np.zeros(len(move)), np.eye(len(move)), 0.0, np.eye(len(move))
    for row in y:
        surprise, across = row - slopes @ mean, covariance @ slopes.T
        variance = slopes @ across + np.eye(len(row))
        inverse = np.linalg.inv(variance)
        total -= (np.log(np.linalg.det(2 * np.pi * variance)) + surprise @ inverse @ surprise) / 2
        mean = move @ (mean + across @ inverse @ surprise)
        covariance = move @ (covariance - across @ inverse @ across.T) @ move.T + identity
        covariance = (covariance + covariance.T) / 2
    return total


def job_kalman():
    generator = np.random.default_rng(0)
    for size, series in ((4, 2), (30, 10)):
        move = 0.9 * np.linalg.qr(generator.normal(size=(size, size)))[0]
        slopes, y = generator.normal(size=(series, size)), generator.normal(size=(10_000, series))
        model = eg.models.linear_gaussian(move, slopes, np.eye(size), np.eye(series))
        data = dict(zip(model.observed, y.T, strict=True))
        ours, result = best_time(lambda model=model, data=data: model.filter(data))
        theirs, value = best_time(lambda move=move, slopes=slopes, y=y: numpy_kalman(move, slopes, y), 2)
        check = agree("log-likelihood", float(result["log_likelihood"]), value, 1e-4)
        yield Row(f"Kalman filter, {size} variables, 10,000 rows", ours, "NumPy", theirs, check=check)
