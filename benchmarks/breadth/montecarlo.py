"""Sampling, integrals and expectations.

A sampler's rival makes a short run, whose time is scaled to as many effective draws as Ergode's has. That
spares it most of its warm-up at the tiny size. emcee has a vectorised density and its differential evolution
move. The NumPy rivals run many chains or points at once, are tuned beforehand, and make no checks of
convergence. Those of `expect` are told a step size and a number of paths that meet the tolerance.
"""

import itertools
import math
import warnings

import numpy as np

import ergode as eg
from benchmarks.breadth import Job, case
from benchmarks.harness import agree

POSITIVE = (0, None)


def quietly(call, *arguments, **options):
    """Tiny runs are too short to converge, and say so."""
    with warnings.catch_warnings(action="ignore"):
        return call(*arguments, rng=1, **options)


def means_agree(name, tolerance):
    return lambda ours, theirs: agree("mean", ours["posterior"][name].values.mean(), theirs.mean(), tolerance)


def values_agree(tolerance):
    return lambda ours, theirs: agree("value", ours.value, theirs, tolerance)


def least_size(draws):
    return eg.diagnostics.effective_size(draws).min()


class Race(Job):
    """Samplers, whose rival's share is that of the effective draws. It is known once both have run."""

    def __init__(self, ours, rival, name, tolerance):
        def check(result, draws):
            means_agree(name, tolerance)(result, draws[..., 0])
            vars(self)["share"] = least_size(draws) / least_size(result)

        super().__init__(ours, rival, check)


def by_emcee(density, centre, steps):
    import emcee

    start = centre + 0.01 * np.random.default_rng(0).normal(size=(64, len(centre)))
    ensemble = emcee.EnsembleSampler(*start.shape, density, moves=emcee.moves.DEMove(), vectorize=True)
    ensemble.random_state = np.random.RandomState(0).get_state()
    ensemble.run_mcmc(start, steps)
    return ensemble.get_chain(discard=steps // 4).swapaxes(0, 1)


@case("`sample`, a skewed law, with a short warm-up", tiny=20, usual=5000, unit="draws", rival="emcee")
def skewed(draws):
    options = {"bounds": {"x": POSITIVE}, "draws": draws, "warmup": 100}
    return Race(
        lambda: quietly(eg.sample, "3*log(x) - x^1.5", {"x": 1}, **options),
        lambda: np.exp(by_emcee(lambda u: 4 * u[:, 0] - np.exp(1.5 * u[:, 0]), [0.5], 300)),
        "x",
        0.3,
    )


@case("`sample`, Poisson regression on 4 columns", tiny=10, usual=1000, unit="rows", rival="emcee")
def counts(rows):
    rng = np.random.default_rng(0)
    design = rng.normal(0, 0.5, (rows, 4))
    y = rng.poisson(np.exp(design @ np.full(4, 0.5))).astype(float)

    def density(beta):
        return np.sum(y * (design @ beta) - np.exp(design @ beta)) - beta @ beta / 2

    def batch(beta):
        return beta @ (y @ design) - np.exp(beta @ design.T).sum(axis=1) - (beta * beta).sum(axis=1) / 2

    return Race(
        lambda: quietly(eg.sample, density, {"beta": np.zeros(4)}, let={"first": "beta[0]"}),
        lambda: by_emcee(batch, np.full(4, 0.5), 150),
        "first",
        1 / rows**0.5,
    )


def by_hamiltonian(density_and_gradient, size, draws):
    """16 chains side by side, with a step that suits these models."""
    rng, step = np.random.default_rng(0), 0.6 / size**0.5
    x, kept = np.zeros((16, size)), np.empty((16, draws, size))
    level, slope = density_and_gradient(x)
    for draw in range(draws):
        momentum, trial, pull = rng.normal(size=x.shape), x, slope
        before = level - np.sum(momentum**2, axis=1) / 2
        for _ in range(rng.integers(1, int(2.5 / step))):
            momentum = momentum + step / 2 * pull
            new, pull = density_and_gradient(trial := trial + step * momentum)
            momentum += step / 2 * pull
        taken = new - np.sum(momentum**2, axis=1) / 2 - before > -rng.exponential(size=16)
        x[taken], level[taken], slope[taken] = trial[taken], new[taken], pull[taken]
        kept[:, draw] = x
    return kept[:, draws // 5 :]


@case("`sample`, binary outcomes in groups of 8", tiny=3, usual=25, unit="groups", rival="HMC in NumPy")
def groups(count):
    rng = np.random.default_rng(0)
    group = np.arange(8 * count) // 8
    y = 1.0 * (rng.logistic(rng.normal(size=count)[group]) > 0)

    def density(mu, spread, z):
        odds = mu + np.exp(spread) * z[group]
        return np.sum(y * odds - np.logaddexp(0, odds)) - (z @ z + mu * mu + 4 * spread * spread) / 2

    def by_hand(x):
        scale, precisions = np.exp(x[:, 1:2]), np.append([1, 4], np.ones(count))
        odds = x[:, :1] + scale * x[:, 2:][:, group]
        ratios = 1 + np.exp(odds)
        misses = (y - 1 + 1 / ratios).reshape(16, count, 8).sum(axis=2)
        slopes = np.column_stack(
            [misses.sum(axis=1), (scale * misses * x[:, 2:]).sum(axis=1), scale * misses]
        )
        return odds @ y - np.log(ratios).sum(axis=1) - (x * x) @ precisions / 2, slopes - precisions * x

    return Race(
        lambda: quietly(eg.sample, density, {"mu": 0, "spread": 0, "z": np.zeros(count)}),
        lambda: by_hamiltonian(by_hand, count + 2, 60),
        "mu",
        0.2,
    )


def by_tempering(density, size, steps):
    """128 ladders of 8 rungs, side by side."""
    rng, betas = np.random.default_rng(0), np.geomspace(1, 0.01, 8)[:, None]
    x, draws = np.ones((8, 128, size)), np.empty((128, steps, size))
    level, scales = density(x), 2.38 / np.sqrt(betas * size)[..., None]
    for step in range(steps):
        trial = x + scales * rng.normal(size=x.shape)
        taken = betas * ((new := density(trial)) - level) > -rng.exponential(size=level.shape)
        x[taken], level[taken] = trial[taken], new[taken]
        cold, hot = slice(step % 2, 7, 2), slice(step % 2 + 1, 8, 2)
        swaps = (betas[cold] - betas[hot]) * (level[hot] - level[cold]) > -rng.exponential(
            size=level[hot].shape
        )
        for each in (x, level):
            each[cold][swaps], each[hot][swaps] = each[hot][swaps], each[cold][swaps]
        draws[:, step] = x[0]
    return draws[:, steps // 4 :]


def two_modes(draws, method):
    def density(x):
        return np.logaddexp(-np.sum((x - 4) ** 2, axis=-1) / 2, -np.sum((x + 4) ** 2, axis=-1) / 2 + 1)

    return Race(
        lambda: quietly(eg.sample, density, {"x": np.ones(3)}, draws=draws, method=method),
        lambda: by_tempering(density, 3, 500),
        "x",
        1.0,
    )


@case("`sample`, two far modes", tiny=20, usual=2000, unit="draws", rival="tempering in NumPy")
def modes(draws):
    return two_modes(draws, None)


@case('... `method="tempering"`', tiny=20, usual=2000, unit="draws", rival="tempering in NumPy")
def tempering(draws):
    return two_modes(draws, "tempering")


@case('`sample`, `method="slice"`, Laplace tails', tiny=20, usual=2000, unit="draws", rival="emcee")
def slices(draws):
    return Race(
        lambda: quietly(eg.sample, "-sum(abs(x))", {"x": np.zeros(4)}, draws=draws, method="slice"),
        lambda: by_emcee(lambda x: -abs(x).sum(axis=1), np.zeros(4), 400),
        "x",
        0.5,
    )


def by_particles(likelihood, count):
    rng, total = np.random.default_rng(0), 0.0
    x = rng.normal(0, 5, (count, 3))
    level, betas = likelihood(x), np.append(0, np.geomspace(1e-3, 1, 10))
    for earlier, beta in itertools.pairwise(betas):
        weights = np.exp((beta - earlier) * level)
        total += math.log(weights.mean())
        parents = np.searchsorted(weights.cumsum(), (np.arange(count) + 0.5) / count * weights.sum())
        x, level = x[parents], level[parents]
        for scale in [1.3 * x.std(axis=0)] * 10:
            trial = x + scale * rng.normal(size=x.shape)
            gain = beta * ((new := likelihood(trial)) - level) - (trial**2 - x**2).sum(axis=1) / 50
            taken = gain > -rng.exponential(size=count)
            x[taken], level[taken] = trial[taken], new[taken]
    return total


@case('`sample`, `method="smc"`, the evidence', tiny=100, usual=2000, unit="particles", rival="NumPy")
def evidence(count):
    def likelihood(x):
        return -np.sum(np.log1p((x - 1) ** 2), axis=-1) * 5

    options = {"prior": {"x": eg.Normal(0, 5)}, "method": "smc", "draws": count, "chains": 1}
    return Job(
        lambda: quietly(eg.sample, likelihood, {"x": np.zeros(3)}, **options),
        lambda: by_particles(likelihood, count),
        lambda ours, theirs: agree("evidence", ours.attrs["log_evidence"], theirs, 20 / count**0.5),
    )


@case("`gibbs`, normal means, 16 chains of 250 sweeps", tiny=2, usual=100, unit="means", rival="NumPy")
def means(count):
    y = np.random.default_rng(0).normal(3, 2, count)
    conditionals = {
        "theta": "Normal((y + weight*mu) / (1 + weight), (1 + weight)^-0.5)",
        "mu": f"Normal(mean(theta), ({count}*weight)^-0.5)",
        "weight": f"Gamma({2 + count / 2}, 2 + sum((theta - mu)^2)/2)",
    }

    def by_numpy():
        rng, mu, weight = np.random.default_rng(0), np.zeros((16, 1)), np.ones((16, 1))
        draws = np.empty((250, 16, count + 2))
        for row in draws:
            theta = (y + weight * mu) / (1 + weight) + rng.normal(size=(16, count)) / np.sqrt(1 + weight)
            mu = theta.mean(axis=1, keepdims=True) + rng.normal(size=(16, 1)) / np.sqrt(count * weight)
            rate = 2 + np.sum((theta - mu) ** 2, axis=1, keepdims=True) / 2
            weight = rng.standard_gamma(2 + count / 2, (16, 1)) / rate
            row[:, :1], row[:, 1:2], row[:, 2:] = mu, weight, theta
        return draws[50:, :, 0]

    start = {"theta": y, "mu": 0, "weight": 1}
    return Job(
        lambda: quietly(eg.gibbs, conditionals, start, data={"y": y}, draws=200, warmup=50),
        by_numpy,
        means_agree("mu", 0.3),
    )


@case(
    "`anneal`, Styblinski and Tang's function", tiny=1, usual=4, unit="unknowns", rival="SciPy dual_annealing"
)
def annealing(size):
    def energy(x):
        return np.sum(x**4 - 16 * x * x + 5 * x) / 2

    def by_scipy():
        from scipy import optimize

        return optimize.dual_annealing(energy, [(-5, 5)] * size, maxiter=200, rng=0).fun

    return Job(
        lambda: quietly(eg.anneal, energy, {"x": np.full(size, 3.0)}, bounds={"x": (-5, 5)}, sweeps=1000),
        by_scipy,
        lambda ours, theirs: agree("energy", ours["energy"].item(), theirs, 1e-3),
    )


@case("`diagnostics.summary`, 4 chains of 1,000", tiny=1, usual=30, unit="entries", rival="arviz-stats")
def summary(entries):
    draws = np.random.default_rng(0).normal(size=(4, 1000, entries))

    def by_arviz():
        from arviz_stats.base import array_stats

        values = np.moveaxis(draws, -1, 0)
        array_stats.ess(values, method="tail", prob=(0.05, 0.95))
        return array_stats.rhat(values), array_stats.ess(values), array_stats.mcse(values)

    return Job(
        lambda: eg.diagnostics.summary(draws),
        by_arviz,
        lambda ours, theirs: agree("R-hat", ours.r_hat.max(), theirs[0].max(), 1e-4),
    )


def by_sobol(batch, size, rtol, first=256):
    """Doubling the points of 8 scramblings until their mean is good enough."""
    from scipy.stats import qmc

    engines, sums, count = [qmc.Sobol(size, rng=seed) for seed in range(8)], np.zeros(8), 0
    while not count or sums.std(ddof=1) / 8**0.5 > rtol * abs(sums.mean()):
        more = count or 2 ** max(math.ceil(math.log2(first)), 8)
        sums += [batch(engine.random(more)).sum() for engine in engines]
        count += more
    return sums.mean() / count


@case("`integrate`, Genz's corner peak, to 1e-4", tiny=1, usual=4, unit="dimensions", rival="SciPy Sobol")
def corner(size):
    weights = np.linspace(0.5, 1.5, size) / size

    def integrand(x):
        return (1 + x @ weights) ** -6.5

    return Job(
        lambda: quietly(eg.integrate, integrand, [(0, 1)] * size, rtol=1e-4),
        lambda: by_sobol(integrand, size, 1e-4),
        values_agree(2e-4),
    )


@case("`integrate`, a spike on a plateau, 2-d", tiny=1, usual=50, unit="1/width", rival="SciPy Sobol")
def spike(sharpness):
    def integrand(x):
        return 1 + sharpness**2 * np.exp(-np.sum((sharpness * (x - 0.3)) ** 2, axis=-1))

    return Job(
        lambda: quietly(eg.integrate, integrand, [(0, 1)] * 2),
        # Left to stop by itself, the rival would miss the spike.
        lambda: by_sobol(integrand, 2, 1e-3, first=sharpness**2),
        values_agree(0.03),
    )


@case("`rejection_sample`, a wavy density on a disc", tiny=10, usual=100_000, unit="draws", rival="NumPy")
def rejection(draws):
    def by_numpy():
        rng, kept, count = np.random.default_rng(0), [], 0
        while count < draws:
            x, y, u = rng.uniform(-1, 1, (3, min(4 * draws, 2**15)))
            taken = (x * x + y * y < 1) & (u < np.sin(3 * x + y))
            kept.append(np.array([x[taken], y[taken]]))
            count += kept[-1].shape[1]
        return np.hstack(kept)[:, :draws]

    options = {"where": "x^2 + y^2 < 1", "envelope": 2, "draws": draws}
    return Job(
        lambda: quietly(eg.rejection_sample, "1 + sin(3*x + y)", {"x": (-1, 1), "y": (-1, 1)}, **options),
        by_numpy,
        lambda ours, theirs: agree("mean", ours["x"].values.mean(), theirs[0].mean(), 4 / draws**0.5),
    )


@case("`expect`, noisy logistic growth", tiny=10, usual=300, unit="1/tolerance", rival="Euler in NumPy")
def growth(precision):
    model = eg.Process({"x": 0.5}, drift={"x": "x*(2 - x)"}, noise={"x": "0.6*x"})
    paths, steps = max(int(0.35 * precision**2), 32), max(precision // 6, 4)
    share = min(1, 2e6 / (paths * steps))

    def by_numpy():
        rng, x = np.random.default_rng(0), np.full(int(paths * share), 0.5)
        for _ in range(steps):
            x += x * ((2 - x) / steps + 0.6 / steps**0.5 * rng.standard_normal(len(x)))
        return x.mean()

    return Job(
        lambda: quietly(model.expect, "x", 1, atol=1 / precision),
        by_numpy,
        values_agree(5 / precision / share**0.5),
        share,
    )


@case("`expect` with `until`, in discrete time", tiny=100, usual=50_000, unit="paths", rival="NumPy")
def stopped(paths):
    model = eg.DiscreteProcess({"x": 0.0}, {"x": "0.9*x + Normal(0, 1)"})

    def by_numpy():
        rng, x, total = np.random.default_rng(0), np.zeros(paths), 0
        for _ in range(50):
            total += len(x)
            x = 0.9 * x + rng.standard_normal(len(x))
            x = x[x <= 4]
        return total / paths

    return Job(
        lambda: quietly(model.expect, "stop_time", 50, until="x > 4", paths=paths),
        by_numpy,
        values_agree(120 / paths**0.5),
    )
