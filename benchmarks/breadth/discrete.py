"""Discrete time.

Each rival is a NumPy loop over steps, with all paths in one array.
"""

import numpy as np

import ergode as eg
from benchmarks.breadth import Job, case
from benchmarks.harness import agree


def generator():
    return np.random.Generator(np.random.SFC64(1))


def means_agree(ours, theirs):
    stderr = np.sqrt((np.var(ours) + np.var(theirs)) / len(ours))
    agree("mean", np.mean(ours), np.mean(theirs), 6 * stderr)


def ricker():
    step = {"n": "n*exp(r*(1 - n/100) + Normal(0, 0.1))"}
    return eg.DiscreteProcess({"n": 20.0}, step, {"r": 1.5})


def ricker_steps(paths, steps, r=1.5):
    random, n = generator(), np.full(paths, 20.0)
    for _ in range(steps):
        n = n * np.exp(r * (1 - n / 100) + 0.1 * random.standard_normal(paths))
        yield n


@case("`simulate`, Ricker's map, 100 steps kept", 10, 10_000, "paths", "NumPy")
def kept(paths):
    model, times = ricker(), np.arange(1, 101)
    return Job(
        lambda: model.simulate(times, paths, rng=1)["n"].values[:, -1],
        lambda: np.stack(list(ricker_steps(paths, 100)))[-1],
        means_agree,
    )


@case('The same, `keep="summary"`', 10, 10_000, "paths", "NumPy")
def summary(paths):
    model, times = ricker(), np.arange(1, 101)

    def check(ours, theirs):
        agree("mean", ours["n_mean"].values[-1], theirs[-1][0], 9 * ours["n_stderr"].values[-1])

    return Job(
        lambda: model.simulate(times, paths, rng=1, keep="summary"),
        lambda: [(n.mean(), n.std()) for n in ricker_steps(paths, 100)],
        check,
    )


@case("The same, `sweep=`, 1,000 paths a set, the last step kept", 2, 20, "sets", "NumPy")
def sweep(sets):
    model, rates = ricker(), np.linspace(0.5, 1.8, sets)
    return Job(
        lambda: model.simulate(100, 1000, rng=1, sweep={"r": rates})["n"].values[-1, :, 0],
        lambda: [list(ricker_steps(1000, 100, r))[-1] for r in rates][-1],
        means_agree,
    )


@case("`simulate`, Wright-Fisher among 100, `until=` fixation", 10, 2000, "paths", "NumPy")
def fixation(paths):
    model = eg.DiscreteProcess({"k": 30}, {"k": lambda k: eg.Binomial(100, k / 100)})

    def by_hand():
        random, k, found, step = generator(), np.full(paths, 30), [], 0
        while len(k):
            step += 1
            k = random.binomial(100, k / 100)
            alive = (k > 0) & (k < 100)
            found += [step] * (len(k) - np.count_nonzero(alive))
            k = k[alive]
        return found

    return Job(
        lambda: model.simulate(10**6, paths, rng=1, until="k == 0 or k == 100")["stop_time"].values,
        by_hand,
        means_agree,
    )


@case("`simulate`, one path of an AR(2), all kept", 100, 100_000, "steps", "SciPy `lfilter`")
def one_path(steps):
    model, times = eg.models.autoregressive([0.5, 0.2]), np.arange(steps)

    def by_hand():
        from scipy.signal import lfilter

        return lfilter([1.0], [1.0, -0.5, -0.2], generator().standard_normal(steps))

    return Job(
        lambda: model.simulate(times, rng=1)["x"].values[0],
        by_hand,
        lambda ours, theirs: agree("sd", ours.std(), theirs.std(), 12 / steps**0.5),
    )
