"""Filters and fits.

Particle rivals are NumPy filters that give the same moments and resample by the same rule. The Kalman rivals
are NumPy loops, and the hidden chain's is hmmlearn. Fits are compared with SciPy's L-BFGS-B and a
finite-difference Hessian, on a likelihood written by hand. The posterior's rival is a random-walk sampler
that is given its start and its step.
"""

import warnings

import numpy as np

import ergode as eg
from benchmarks.breadth import Job, case
from benchmarks.harness import agree

RATE, NOISE, EFFORT = 0.8, 0.3, 10.0


def ricker():
    stock = eg.DiscreteProcess(
        {"x": eg.Normal(0, 0.5)}, {"x": "x + r*(1 - exp(x)) + s*Normal(0, 1)"}, {"r": RATE, "s": NOISE}
    )
    return eg.StateSpace(stock, {"y": f"Poisson({EFFORT}*exp(x))"})


def catches(rows):
    return ricker().simulate(range(rows), rng=0)["y"].values[0]


def grown(x, generator, rate=RATE):
    return x + rate * (1 - np.exp(x)) + NOISE * generator.standard_normal(len(x))


def numpy_filter(y, count, move=grown, each_row=None, seed=0):
    """The log-likelihood, the means and sds, and the last particles with their weights."""
    from scipy.special import gammaln

    generator, total, moments = np.random.default_rng(seed), -gammaln(y + 1).sum(), []
    x, weights = 0.5 * generator.standard_normal(count), np.full(count, 1 / count)
    for row, seen in enumerate(y):
        if weights @ weights > 2 / count:
            ends = np.ceil(count * weights.cumsum() - generator.random()).clip(0, count).astype(int)
            x, weights = x.repeat(np.diff(ends, prepend=0)), np.full(ends[-1], 1 / count)
        x = move(x, generator) if row else x
        logs = seen * (x + np.log(EFFORT)) - EFFORT * np.exp(x)
        weights = weights * np.exp(logs - (peak := logs.max()))
        total, weights = total + peak + np.log(mass := weights.sum()), weights / mass
        moments.append((mean := weights @ x, np.sqrt(weights @ (x - mean) ** 2)))
        if each_row:
            each_row(x, weights)
    return total, np.array(moments), x, weights


def likelihoods_agree(count):
    return lambda ours, theirs: agree(
        "log-likelihood", float(ours["log_likelihood"]), theirs[0], 80 / count**0.5
    )


@case("`filter`, Ricker stock, 100 rows", 500, 10_000, "particles", "NumPy")
def particle_filter(count):
    model, y = ricker(), catches(100)
    return Job(lambda: model.filter(y, count, 1), lambda: numpy_filter(y, count), likelihoods_agree(count))


@case("`filter` with quantiles, Ricker stock, 100 rows", 500, 5000, "particles", "NumPy")
def quantiles(count):
    model, y, levels = ricker(), catches(100), np.array([0.05, 0.5, 0.95])

    def of_row(x, weights):
        order = x.argsort()
        return x[order[weights[order].cumsum().searchsorted(levels)]]

    return Job(
        lambda: model.filter(y, count, 1, quantiles=levels),
        lambda: numpy_filter(y, count, each_row=of_row),
        likelihoods_agree(count),
    )


@case("`smooth`, Ricker stock, 50 rows", 500, 5000, "particles", "NumPy")
def particle_smoother(count):
    model, y, generator = ricker(), catches(50), np.random.default_rng(1)

    def backward():
        rows, means = [], []
        numpy_filter(y, count, each_row=lambda x, weights: rows.append((x, weights)))
        later = generator.choice(rows[-1][0], count, p=rows[-1][1])
        for x, weights in rows[-2::-1]:
            pool = x[weights.cumsum().searchsorted((np.arange(count) + 0.5) / count)]
            centres, chosen, best = pool + RATE * (1 - np.exp(pool)), np.zeros(count, int), -np.inf
            for _ in range(5):
                other = generator.integers(count, size=count)
                score = -(((later - centres[other]) / NOISE) ** 2) / 2
                accepted = score + generator.standard_exponential(count) > best
                chosen, best = np.where(accepted, other, chosen), np.where(accepted, score, best)
            means.append(((later := pool[chosen]).mean(), later.std()))
        return means[-1][0]

    def check(ours, theirs):
        agree("first mean", float(ours["x_mean"][0]), theirs, 0.02 + 3 / count**0.5)

    return Job(lambda: model.smooth(y, count, 1), backward, check)


@case("`forecast`, Ricker stock, 20 rows and 20 ahead", 500, 10_000, "particles", "NumPy")
def forecast(count):
    model, y, generator = ricker(), catches(20), np.random.default_rng(1)

    def ahead():
        *_, x, weights = numpy_filter(y, count)
        x = x[weights.cumsum().searchsorted((np.arange(count) + 0.5) / count)]
        for _ in range(20):
            both = np.array([x := grown(x, generator), generator.poisson(EFFORT * np.exp(x))])
            found = both.mean(axis=1), both.std(axis=1), np.quantile(both, [0.025, 0.975], axis=1)
        return found[0][1]

    def check(ours, theirs):
        agree("last mean", float(ours["y_mean"][-1]), theirs, 30 / count**0.5)

    return Job(lambda: model.forecast(y, range(20, 40), count, 1), ahead, check)


@case("`simulate`, Ricker stock and its catches, 100 rows", 1, 2000, "paths", "NumPy")
def synthetic_data(paths):
    model, generator = ricker(), np.random.default_rng(1)

    def by_hand():
        x = np.empty((100, paths))
        x[0] = 0.5 * generator.standard_normal(paths)
        for row in range(1, 100):
            x[row] = grown(x[row - 1], generator)
        return generator.poisson(EFFORT * np.exp(x))

    def check(ours, theirs):
        agree("mean catch", float(ours["y"].mean()), theirs.mean(), 4 / paths**0.5)

    return Job(lambda: model.simulate(range(100), paths, 1), by_hand, check)


@case("`log_likelihood`, a diffusion with 20 steps a row, 50 rows", 500, 2000, "particles", "NumPy")
def diffusion(count):
    stock = eg.Process({"x": eg.Normal(0, 0.5)}, drift={"x": f"{RATE}*(1 - exp(x))"}, noise={"x": NOISE})
    model, y = eg.StateSpace(stock, {"y": f"Poisson({EFFORT}*exp(x))"}), catches(50)

    def stepped(x, generator):
        for normals in generator.standard_normal((20, len(x))):
            x = x + RATE / 20 * (1 - np.exp(x)) + NOISE / 20**0.5 * normals
        return x

    def check(ours, theirs):
        agree("log-likelihood", ours, theirs[0], 80 / count**0.5)

    return Job(
        lambda: model.log_likelihood(y, count, 1, dt=0.05), lambda: numpy_filter(y, count, stepped), check
    )


@case("`fit` with priors, Ricker stock, 4 chains of 256 particles", 5, 40, "rows", "NumPy")
def posterior(rows):
    model, y, generator = ricker(), catches(rows), np.random.default_rng(1)
    options = {"priors": {"r": eg.Gamma(16, 20)}, "particles": 256, "draws": 100, "warmup": 50, "chains": 4}

    def ours():
        with warnings.catch_warnings(action="ignore", category=eg.AccuracyWarning):  # The chains are short.
            return model.fit(y, rng=1, **options)

    def chain():
        rate, value = RATE, -np.inf
        for seed in range(30):
            other = abs(rate + 2 / rows**0.5 * generator.standard_normal())
            found = numpy_filter(y, 256, lambda *given, other=other: grown(*given, other), seed=seed)[0]
            if (found := found + 15 * np.log(other) - 20 * other) + generator.standard_exponential() > value:
                rate, value = other, found
        return rate

    return Job(ours, chain, lambda fit, rate: agree("rate", fit.model.params["r"], rate, 0.6), share=30 / 600)


def numpy_kalman(move, spread, y):
    """The first variable is seen with a noise of 1. Gives the log-likelihood, and the moments by row."""
    mean, covariance, total, rows = np.zeros(len(move)), np.eye(len(move)), 0.0, []
    for seen in y:
        if seen == seen:
            variance, surprise = covariance[0, 0] + 1, seen - mean[0]
            gain = covariance[0] / variance
            total -= (np.log(2 * np.pi * variance) + surprise**2 / variance) / 2
            mean, covariance = mean + gain * surprise, covariance - np.outer(gain, covariance[0])
        rows.append((mean, covariance, move @ mean, move @ covariance @ move.T + spread))
        mean, covariance = rows[-1][2:]
    return total, rows


def lagged(size, rows):
    """An autoregression of this order, seen in noise on four days in five."""
    move, spread = np.eye(size, k=-1), np.diag(np.arange(size) == 0).astype(float)
    move[0] = 0.9 / size
    model = eg.models.linear_gaussian(move, np.eye(1, size), spread, 1)
    y = model.simulate(range(rows), rng=0)["y"].values[0]
    return model, move, spread, np.where(np.random.default_rng(0).random(rows) < 0.8, y, np.nan)


def kalman_job(size, rows):
    model, move, spread, y = lagged(size, rows)
    return Job(lambda: model.filter(y), lambda: numpy_kalman(move, spread, y), likelihoods_agree(1e16))


@case("Kalman `filter` with gaps, 3 variables", 10, 2000, "rows", "NumPy")
def kalman(rows):
    return kalman_job(3, rows)


@case("Kalman `filter` with gaps, 500 rows", 2, 6, "variables", "NumPy")
def wide_kalman(size):
    return kalman_job(size, 500)


@case("Kalman `smooth` with gaps, 12 variables", 10, 500, "rows", "NumPy")
def kalman_smoother(rows):
    model, move, spread, y = lagged(12, rows)

    def backward():
        *earlier, (later, doubt, _, _) = numpy_kalman(move, spread, y)[1]
        for mean, covariance, ahead, widened in earlier[::-1]:
            gain = np.linalg.solve(widened, move @ covariance).T
            later, doubt = mean + gain @ (later - ahead), covariance + gain @ (doubt - widened) @ gain.T
        return later[0]

    def check(ours, theirs):
        agree("first mean", float(ours["x0_mean"][0]), theirs, 1e-8)

    return Job(lambda: model.smooth(y), backward, check)


@case("`smooth` with Viterbi's path, 4 Poisson regimes", 10, 20_000, "rows", "hmmlearn")
def regimes(rows):
    matrix, rates = 0.8 * np.eye(4) + 0.05, np.array([1.0, 4, 9, 16])
    chain = eg.MarkovChain(matrix, start=np.full(4, 0.25))
    model = eg.StateSpace(chain, {"y": "Poisson(rate[state])"}, {"rate": rates})
    y = model.simulate(range(rows), rng=0)["y"].values[0]

    def rival():
        from hmmlearn.hmm import PoissonHMM

        other = PoissonHMM(4, implementation="scaling")
        other.startprob_, other.transmat_, other.lambdas_ = np.full(4, 0.25), matrix, rates[:, None]
        return other.score_samples(y[:, None])[0], other.predict(y[:, None])

    return Job(lambda: model.smooth(y), rival, likelihoods_agree(1e14))


def fit_job(ours, log_likelihood, start):
    def rival():
        from benchmarks.suites.fitting import by_scipy

        return by_scipy(log_likelihood, start)

    def check(fit, theirs):
        agree("standard errors apart", np.max(abs(fit.params["estimate"] - theirs[0]) / theirs[1]), 0, 0.05)

    return Job(ours, rival, check)


@case("`StateSpace.fit`, an autoregression in noise", 50, 200, "rows", "SciPy")
def exact_fit(rows):
    hidden = eg.DiscreteProcess({"x": eg.Normal(0, 1)}, {"x": "Normal(rho*x, s)"}, {"rho": 0.8, "s": 1.5})
    model = eg.StateSpace(hidden, {"y": "Normal(x, 1)"})
    y = model.simulate(range(rows), rng=0)["y"].values[0]

    def log_likelihood(values):
        (rho, sd), mean, variance, found = values.tolist(), 0.0, 1.0, []
        for seen in y.tolist():
            found.append((seen - mean, variance + 1))
            gain = variance / (variance + 1)
            mean, variance = rho * (mean + gain * (seen - mean)), rho * rho * gain + sd * sd
        surprises, variances = np.transpose(found)
        return -np.sum(np.log(variances) + surprises**2 / variances) / 2

    return fit_job(lambda: model.fit(y), log_likelihood, [0.8, 1.5])


@case("`DiscreteProcess.fit`, Ricker stock with heavy tails", 50, 5000, "rows", "SciPy")
def step_fit(rows):
    model = eg.DiscreteProcess(
        {"x": 1.0}, {"x": "x*exp(r*(1 - x/k) + s*StudentT(5))"}, {"r": 1.2, "k": 1, "s": 0.2}
    )
    x = model.simulate(range(rows), rng=0)["x"].values[0]
    growth = np.diff(np.log(x))

    def log_likelihood(values):
        scores = (growth - values[0] * (1 - x[:-1] / values[1])) / values[2]
        return -3 * np.log1p(scores * scores / 5).sum() - len(scores) * np.log(values[2])

    return fit_job(lambda: model.fit(x), log_likelihood, [1.2, 1, 0.2])


@case("`Process.fit`, a queue with impatience by its master equation", 50, 500, "rows", "SciPy")
def count_fit(rows):
    jumps = [eg.Jump("arrive", {"n": 1}), eg.Jump("2*(n > 0) + leave*n", {"n": -1})]
    model, states = eg.Process({"n": 20}, {"arrive": 12.0, "leave": 0.5}, jumps=jumps), np.arange(60)
    n = model.simulate(range(rows), rng=0)["n"].values[0]

    def log_likelihood(values):
        from scipy.linalg import expm

        rates = values[0] * np.eye(60, k=1) + np.diag(2 + values[1] * states[1:], -1)
        return np.log(expm(rates - np.diag(rates.sum(axis=1)))[n[:-1], n[1:]]).sum()

    return fit_job(lambda: model.fit(n), log_likelihood, [12, 0.5])


@case("`ContinuousChain.fit`, a cycle of 5 states seen 6 times", 30, 500, "subjects", "SciPy")
def panel_fit(subjects):
    import pandas as pd

    rates, times = 0.5 * np.roll(np.eye(5), 1, axis=1), np.array([0, 1, 2.5, 3, 5, 6.2])
    chain = eg.ContinuousChain(rates)
    states = chain.simulate(times, subjects, 0)["state"].values
    columns = {
        "subject": np.arange(subjects).repeat(6),
        "time": np.tile(times, subjects),
        "state": states.ravel(),
    }
    table = pd.DataFrame(columns)

    def log_likelihood(values):
        from benchmarks.suites.fitting import panel_likelihood

        return panel_likelihood(rates > 0, np.tile(times, (subjects, 1)), states, values)

    return fit_job(lambda: chain.fit(table), log_likelihood, np.full(5, 0.5))
