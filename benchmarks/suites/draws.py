"""Draws.

Two million draws on one thread: `sample` beside NumPy's `Generator` on SFC64, its fastest bit generator.
NumPy fills an existing array where it can, while `sample` always allocates its result. In the rows marked
"each its own", every draw has different parameters, as in tau-leaping and Gibbs sampling, and the time
includes checking them.
"""

import numpy as np
from scipy import stats

import ergode as eg
from benchmarks.harness import Row, agree, best_time

COUNT = 2_000_000


def compare(job, law, rival, target=None, rival_name="NumPy SFC64", count=COUNT):
    ours, drawn = best_time(lambda: law().sample(count, rng=1, threads=1), repeats=9, budget=0.5)
    theirs, expected = best_time(rival, budget=0.5)
    check = agree("mean", drawn.mean(), expected.mean(), 5 * expected.std() * np.sqrt(2 / count))
    return Row(job, ours / count * 1e9, rival_name, theirs / count * 1e9, target, unit="ns", check=check)


def generator():
    return np.random.Generator(np.random.SFC64(0))


def job_common():
    rng, out = generator(), np.empty(COUNT)
    yield compare("Normal", eg.Normal, lambda: rng.standard_normal(out=out), 4)
    yield compare("Exponential", eg.Exponential, lambda: rng.standard_exponential(out=out), 2)
    yield compare("Gamma(2.5)", lambda: eg.Gamma(2.5), lambda: rng.standard_gamma(2.5, out=out), 2)
    yield compare("Poisson(4)", lambda: eg.Poisson(4), lambda: rng.poisson(4, COUNT), 2)
    yield compare("Poisson(100)", lambda: eg.Poisson(100), lambda: rng.poisson(100, COUNT), 2)
    yield compare("Geometric(0.2)", lambda: eg.Geometric(0.2), lambda: rng.geometric(0.2, COUNT), 2)
    yield compare("Rayleigh", eg.Rayleigh, lambda: rng.rayleigh(1, COUNT), 2)


def job_others():
    rng, out = generator(), np.empty(COUNT)
    probs = rng.dirichlet(np.ones(1000))
    yield compare("Uniform", eg.Uniform, lambda: rng.random(out=out))
    yield compare("LogNormal", eg.LogNormal, lambda: rng.lognormal(0, 1, COUNT))
    yield compare("Gamma(0.3)", lambda: eg.Gamma(0.3), lambda: rng.standard_gamma(0.3, out=out))
    yield compare("Beta(2, 5)", lambda: eg.Beta(2, 5), lambda: rng.beta(2, 5, COUNT))
    yield compare("StudentT(5)", lambda: eg.StudentT(5), lambda: rng.standard_t(5, COUNT))
    yield compare("Binomial(20, 0.3)", lambda: eg.Binomial(20, 0.3), lambda: rng.binomial(20, 0.3, COUNT))
    yield compare(
        "Binomial(1000, 0.3)", lambda: eg.Binomial(1000, 0.3), lambda: rng.binomial(1000, 0.3, COUNT)
    )
    yield compare(
        "NegativeBinomial(6, 2)",
        lambda: eg.NegativeBinomial(6, 2),
        lambda: rng.negative_binomial(2, 0.25, COUNT),
    )
    yield compare(
        "Categorical, 1,000 values", lambda: eg.Categorical(probs), lambda: rng.choice(1000, COUNT, p=probs)
    )


def job_varying():
    rng = generator()
    means, shapes = 10 ** rng.uniform(-2, 3, COUNT), 10 ** rng.uniform(-0.5, 2, COUNT)
    trials, chances = rng.integers(0, 2000, COUNT), rng.uniform(0, 0.1, COUNT)
    yield compare("Poisson, each its own", lambda: eg.Poisson(means), lambda: rng.poisson(means))
    yield compare(
        "Binomial, each its own", lambda: eg.Binomial(trials, chances), lambda: rng.binomial(trials, chances)
    )
    yield compare("Gamma, each its own", lambda: eg.Gamma(shapes), lambda: rng.standard_gamma(shapes))


def job_truncated():
    rng, count = generator(), COUNT // 10
    yield compare(
        "Normal above 8",
        lambda: eg.Truncated(eg.Normal(), 8),
        lambda: stats.truncnorm.rvs(8, np.inf, size=count, random_state=rng),
        rival_name="SciPy truncnorm",
        count=count,
    )
    yield compare(
        "Gamma(2.5) above 30",
        lambda: eg.Truncated(eg.Gamma(2.5), 30),
        lambda: stats.gamma.isf(rng.random(count) * stats.gamma.sf(30, 2.5), 2.5),
        rival_name="SciPy, by inversion",
        count=count,
    )
