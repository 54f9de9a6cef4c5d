"""Jump processes and distributions.

Mass action is set beside rebop's inner binding on one process, which is credited with a second core. Other
rates are set beside a direct method written by hand in Numba, on two threads with NumPy's SFC64; it thins
under a known bound where the rate varies in time. The rivals of tau-leaping and of the Langevin equation are
NumPy with 200 fixed steps of the midpoint rule, which is of weak order 1 and does not check its bias.
"""

import itertools
import math
from concurrent.futures import ThreadPoolExecutor

import numpy as np

import ergode as eg
from benchmarks.breadth import Job, case
from benchmarks.harness import agree


def generator(seed=1):
    return np.random.Generator(np.random.SFC64(seed))


def means_agree(ours, theirs):
    ours, theirs = np.ravel(ours), np.ravel(theirs)
    if min(len(ours), len(theirs)) > 30:
        error = np.sqrt(ours.var() / len(ours) + theirs.var() / len(theirs))
        agree("mean", ours.mean(), theirs.mean(), 5 * error)


def values_agree(ours, theirs):
    np.testing.assert_allclose(ours, theirs, rtol=1e-8, atol=1e-12)


def last(model, name, times, paths, **options):
    return lambda: model.simulate(times, paths, rng=1, progress=False, **options)[name].values[:, -1]


def beside_rebop(reactions, state, watched, end, paths, most, sparse=False):
    """rebop runs at most `most` paths. It omits the factorial in `2 X`."""
    pairs = [
        (f"{' + '.join(used)} -> {' + '.join(made)}", rate * math.factorial(used.count(watched)))
        for used, made, rate in reactions
    ]
    count = min(paths, most)

    def rival():
        import rebop

        network = rebop.Gillespie()
        for used, made, rate in reactions:
            network.add_reaction(rate, used, made)
        network.gillespie.set_init(state)
        options = {"params": {}, "sparse": sparse, "var_names": [watched]}
        return [network.gillespie.run(end, 20, seed=seed, **options)[1][watched][-1] for seed in range(count)]

    ours = last(eg.reactions(pairs, state), watched, np.linspace(0, end, 21), paths)
    return Job(ours, rival, means_agree, share=count / paths * min(paths, 2))


_compiled = {}


def by_hand(one_path, paths, most):
    """`one_path(generator)` gives a number. It is compiled, and run on two threads."""
    count = min(paths, most)

    def rival():
        import numba

        if one_path not in _compiled:
            inner = numba.njit(one_path, fastmath=True)
            many = numba.njit(lambda source, n: np.array([inner(source) for _ in range(n)]), nogil=True)
            _compiled[one_path] = many
            many(generator(), 1)
        if count < 100:
            return _compiled[one_path](generator(), count)
        with ThreadPoolExecutor(2) as pool:
            return np.concatenate(
                [*pool.map(lambda k: _compiled[one_path](generator(k), count // 2), (0, 1))]
            )

    return {"rival": rival, "check": means_agree, "share": count / paths}


@case("`simulate`, Schlögl's bistable network, third order", tiny=1, usual=200, unit="paths", rival="rebop")
def schloegl(paths):
    reactions = [(["X"] * 2, ["X"] * 3, 0.015), (["X"] * 3, ["X"] * 2, 1e-4 / 6), ([], ["X"], 200.0)]
    return beside_rebop([*reactions, (["X"], [], 3.5)], {"X": 250}, "X", 3.0, paths, most=200)


@case("`simulate`, a reaction front on 100 sites, 398 reactions", 1, 16, "paths", rival="rebop")
def front(paths):
    sites = [f"X{i}" for i in range(100)]
    hops = [([a], [b], 1.0) for pair in itertools.pairwise(sites) for a, b in (pair, pair[::-1])]
    growth = [([site], [site, site], 1.0) for site in sites] + [([site], [], 0.9) for site in sites]
    state = {site: 40 * (position < 30) for position, site in enumerate(sites)}
    return beside_rebop(hops + growth, state, "X30", 4.0, paths, most=40, sparse=True)


def toggle_path(source):
    u, v, time = 20, 20, 0.0
    while True:
        first, second = 50 / (1 + (v / 15) ** 2.5), 50 / (1 + (u / 15) ** 2.5)
        total = first + second + u + v
        time += source.standard_exponential() / total
        if time > 10:
            return u
        target = source.random() * total
        if target < first + u:
            u += 1 if target < first else -1
        else:
            v += 1 if target < first + u + second else -1


@case("`simulate`, a toggle switch with Hill rates", tiny=1, usual=1000, unit="paths", rival="Numba")
def toggle(paths):
    made = {f"0 -> {a}": eg.Rate(f"50/(1 + ({b}/15)^n)") for a, b in ("uv", "vu")}
    model = eg.reactions(made | {"u -> 0": 1, "v -> 0": 1}, {"u": 20, "v": 20}, {"n": 2.5})
    return Job(last(model, "u", 10, paths), **by_hand(toggle_path, paths, 2000))


def seasonal_path(source):
    infected, time = 20, 0.0
    while infected:
        contacts = infected * (300 - infected) / 300
        bound = 2.6 * contacts + infected
        time += source.standard_exponential() / bound
        if time > 10:
            break
        target = source.random() * bound - infected
        if target < 0:
            infected -= 1
        elif target < 2 * (1 + 0.3 * np.cos(2 * np.pi * time)) * contacts:
            infected += 1
    return infected


@case("`simulate`, an epidemic with a seasonal rate", tiny=1, usual=500, unit="paths", rival="Numba")
def seasonal(paths):
    model = eg.reactions({"S + I -> 2 I": "2*(1 + 0.3*cos(2*pi*t))/300", "I -> S": 1}, {"S": 280, "I": 20})
    return Job(last(model, "I", 10, paths), **by_hand(seasonal_path, paths, 1000))


def bursty_path(source):
    proteins, time = 0, 0.0
    while True:
        time += source.standard_exponential() / (5 + proteins)
        if time > 20:
            return proteins
        proteins += source.geometric(0.1) if source.random() * (5 + proteins) < 5 else -1


@case("`simulate`, bursts of random size", tiny=1, usual=2000, unit="paths", rival="Numba")
def bursts(paths):
    model = eg.reactions({"P -> 0": 1}, {"P": 0}, jumps=[eg.Jump(5, {"P": "Geometric(0.1)"})])
    return Job(last(model, "P", 20, paths), **by_hand(bursty_path, paths, 4000))


def fixation_path(source):
    mutants, time = 30, 0.0
    while 0 < mutants < 100:
        time += source.standard_exponential() / (2.02 * mutants * (100 - mutants) / 100)
        mutants += 1 if source.random() * 2.02 < 1.02 else -1
    return time


@case("`simulate(until=)`, fixation in Moran's model", tiny=1, usual=1000, unit="paths", rival="Numba")
def fixation(paths):
    model = eg.reactions({"A + B -> 2 A": 0.0102, "A + B -> 2 B": 0.01}, {"A": 30, "B": 70})
    return Job(
        lambda: model.simulate(1e5, paths, rng=1, until="A == 0 or B == 0", progress=False).stop_time.values,
        **by_hand(fixation_path, paths, 2000),
    )


def queue_events(source, end):
    length, time, count = 0, 0.0, 0
    times, kinds, lengths = np.empty((3, 3 * end + 50))
    while True:
        total = 1 + 0.4 * min(length, 3)
        time += source.standard_exponential() / total
        if time > end:
            return times[:count]
        leaves = source.random() * total >= 1
        length += 1 - 2 * leaves
        times[count], kinds[count], lengths[count] = time, leaves, length
        count += 1


@case("`simulate(keep='events')`, one M/M/3 queue", tiny=100, usual=200_000, unit="arrivals", rival="Numba")
def events(end):
    model = eg.models.mmc_queue(arrival=1, service=0.4, servers=3)

    def rival():
        import numba

        return _compiled.setdefault(queue_events, numba.njit(queue_events, fastmath=True))(generator(), end)

    return Job(
        lambda: model.simulate(end, rng=1, keep="events", progress=False).time.values,
        rival,
        lambda ours, theirs: agree("events", len(ours), len(theirs), 15 * end**0.5),
    )


ENZYME = {"S + E <-> C": (1e-6, 0.5), "C -> E + P": 0.5}, {"S": 10**6, "E": 2 * 10**5, "C": 0, "P": 0}
ENZYME_CHANGES = np.array([[-1, 1, 0], [-1, 1, 1], [1, -1, -1], [0, 0, 1]], float)


def enzyme_rates(state):
    return np.array([1e-6 * state[0] * state[1], 0.5 * state[2], 0.5 * state[2]])


def enzyme_by_steps(counts, paths, steps):
    """`counts(generator, means)` gives the jumps in a step, from the rates at its predicted middle."""
    source, length = generator(), 5 / steps
    state = np.array([*ENZYME[1].values()], float)[:, None].repeat(paths, 1)
    for _ in range(steps):
        middle = state + ENZYME_CHANGES @ enzyme_rates(state) * (length / 2)
        state += ENZYME_CHANGES @ counts(source, enzyme_rates(middle) * length)
    return state[3]


@case("`simulate(method='tau-leap')`, an enzyme", tiny=1, usual=1000, unit="paths", rival="NumPy")
def leaps(paths):
    count = min(paths, 1000)
    return Job(
        last(eg.reactions(*ENZYME), "P", 5, paths, method="tau-leap"),
        lambda: enzyme_by_steps(np.random.Generator.poisson, count, 200),
        means_agree,
        share=count / paths,
    )


@case("`langevin().simulate`, the same", tiny=1, usual=1000, unit="paths", rival="NumPy")
def langevin(paths):
    def counts(source, means):
        return means + np.sqrt(means) * source.standard_normal(means.shape)

    ours = last(eg.reactions(*ENZYME).langevin(), "P", 5, paths)
    return Job(ours, lambda: enzyme_by_steps(counts, paths, 200), means_agree)


@case("`mean_field().simulate`, the same", tiny=10, usual=1000, unit="times", rival="SciPy odeint")
def mean_field(count):
    model, times = eg.reactions(*ENZYME).mean_field(), np.linspace(0, 20, count)

    def rival():
        from scipy.integrate import odeint

        return odeint(lambda state, _: ENZYME_CHANGES @ enzyme_rates(state), [*ENZYME[1].values()], times)

    return Job(
        lambda: model.simulate(times, progress=False).P.values[0],
        rival,
        lambda ours, theirs: np.testing.assert_allclose(ours, theirs[:, 3], atol=10),
    )


@case("`reactions`, building a chain of conversions", tiny=2, usual=200, unit="reactions")
def building(size):
    steps, state = {f"X{i} -> X{i + 1}": "k" for i in range(size)}, {f"X{i}": 5 for i in range(size + 1)}
    return Job(lambda: eg.reactions(steps, state, {"k": 1}))


@case("`sample`, a mixture of a normal and a truncated one", 10, 200_000, "draws", rival="NumPy, SciPy")
def mixture(size):
    law = eg.Mixture([0.7, 0.3], [eg.Normal(-1, 0.5), eg.Truncated(eg.Normal(2, 1), low=1.5)])

    def rival():
        from scipy import special

        source = generator()
        draws, second = source.normal(-1, 0.5, size), source.random(size) < 0.3
        draws[second] = 2 - special.ndtri(source.random(second.sum()) * special.ndtr(0.5))
        return draws

    return Job(lambda: law.sample(size, rng=1), rival, means_agree)


def beside_scipy(method, families, points):
    """`families` holds our laws, each with the name and the arguments of SciPy's."""

    def rival():
        from scipy import stats

        results = []
        for law, name, arguments in families:
            own = "logpmf" if method == "logpdf" and law.is_whole else method
            results.append(getattr(getattr(stats, name), own)(points, *arguments))
        return results

    return Job(lambda: [getattr(law, method)(points) for law, _, _ in families], rival, values_agree)


def densities():
    return [
        (eg.Gamma(3.5, 2), "gamma", (3.5, 0, 0.5)),
        (eg.LogNormal(0.2, 0.7), "lognorm", (0.7, 0, np.exp(0.2))),
        (eg.StudentT(4, 1, 2), "t", (4, 1, 2)),
    ]


def counts():
    return [
        (eg.Poisson(12), "poisson", (12,)),
        (eg.Binomial(40, 0.3), "binom", (40, 0.3)),
        (eg.NegativeBinomial(12, 3), "nbinom", (3, 0.2)),
    ]


@case("`logpdf` of six families", tiny=10, usual=30_000, unit="points", rival="scipy.stats")
def logpdf(size):
    return beside_scipy("logpdf", densities() + counts(), generator().integers(1, 40, size))


@case("`cdf` of six families", tiny=10, usual=20_000, unit="points", rival="scipy.stats")
def cdf(size):
    return beside_scipy("cdf", densities() + counts(), generator().uniform(0, 20, size))


@case("`ppf` of six families", tiny=10, usual=5000, unit="points", rival="scipy.stats")
def ppf(size):
    return beside_scipy("ppf", densities() + counts(), generator().random(size))
