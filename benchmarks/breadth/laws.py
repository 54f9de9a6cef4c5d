"""Laws and passage times from the equation.

Each rival but PyDDM is SciPy on a generator that is built by hand. Its box or grid is chosen with hindsight
to be just large and fine enough. Ergode's time includes finding its states and estimating its error.
"""

import functools

import numpy as np

import ergode as eg
from benchmarks.breadth import Job, case
from benchmarks.harness import agree


def last_mean(name, tolerance):
    return lambda law, mean: agree("mean", law.ergode.mean(name).values.ravel()[-1], mean, tolerance)


def mean_time(tolerance):
    return lambda passage, mean: agree("mean time", passage["mean"].item() / mean, 1, tolerance)


def box_generator(shape, moves):
    """Its columns add up to 0. `moves(*counts)` lists each step with its rate; the box's walls reflect."""
    from scipy import sparse

    counts, parts = np.indices(shape).reshape(len(shape), -1), []
    for step, rate in moves(*counts):
        landed = counts + np.array(step)[:, None]
        kept = np.flatnonzero(((landed >= 0) & (landed < np.array(shape)[:, None])).all(axis=0))
        rates = np.broadcast_to(rate, counts.shape[1])[kept].astype(float)
        parts.append((rates, np.ravel_multi_index(landed[:, kept], shape), kept))
    rates, targets, sources = map(np.concatenate, zip(*parts, strict=True))
    inflow = sparse.csr_array((rates, (targets, sources)), (counts.shape[1],) * 2)
    return inflow - sparse.diags_array(inflow.sum(axis=0)), counts


def grid_generator(axes, drifts, variances):
    """Central differences on even axes, with the points of the grid."""
    widths = [axis[1] - axis[0] for axis in axes]

    def moves(*cells):
        speeds = drifts(*(axis[cell] for axis, cell in zip(axes, cells, strict=True)))
        for step, width, speed, variance in zip(
            np.eye(len(axes), dtype=int), widths, speeds, variances, strict=True
        ):
            for sign in (1, -1):
                yield sign * step, variance / (2 * width**2) + sign * speed / (2 * width)

    generator, cells = box_generator(tuple(map(len, axes)), moves)
    return generator, [axis[cell] for axis, cell in zip(axes, cells, strict=True)]


def normal_start(points, means, sd):
    law = np.exp(-sum((each - mean) ** 2 for each, mean in zip(points, means, strict=True)) / (2 * sd**2))
    return law / law.sum()


def exponential(generator, law, end, times=2):
    from scipy.sparse.linalg import expm_multiply

    return expm_multiply(generator, law, 0, end, times)


def null_law(generator, held):
    """With the probability of one likely state held at 1, and then scaled."""
    from scipy.sparse.linalg import spsolve

    rest = np.delete(np.arange(generator.shape[0]), held)
    inner = generator[rest][:, rest].tocsc()
    law = np.insert(spsolve(inner, -generator[:, [held]].toarray()[rest, 0], "MMD_AT_PLUS_A"), held, 1.0)
    return law / law.sum()


def waiting_times(generator, inside):
    from scipy.sparse.linalg import spsolve

    waits = np.zeros(len(inside))
    waits[inside] = spsolve(-generator[inside][:, inside].T.tocsc(), np.ones(inside.sum()))
    return waits


def outbreak(people):
    reactions = {"S + I -> 2 I": 2 / people, "I -> 0": 0.7}
    start = np.ravel_multi_index((people - 2, 2), (people + 1,) * 2)
    moves = lambda s, i: [((-1, 1), 2 / people * s * i), ((0, -1), 0.7 * i)]  # noqa: E731
    model = eg.reactions(reactions, state={"S": people - 2, "I": 2})
    return model, start, functools.partial(box_generator, (people + 1,) * 2, moves)


@case("`evolve`, an epidemic's master equation", tiny=8, usual=20, unit="people", rival="expm_multiply")
def epidemic(people):
    model, start, build = outbreak(people)

    def rival():
        generator, (healthy, _) = build()
        return exponential(generator, np.eye(1, len(healthy), start)[0], 6, 7)[-1] @ healthy

    return Job(lambda: model.evolve(np.arange(7)), rival, last_mean("S", 1e-4))


@case("`first_passage`, the end of that epidemic", tiny=8, usual=30, unit="people", rival="spsolve")
def extinction(people):
    model, start, build = outbreak(people)

    def rival():
        generator, (healthy, ill) = build()
        return waiting_times(generator, (ill > 0) & (healthy + ill <= people))[start]

    return Job(lambda: model.first_passage("I == 0"), rival, mean_time(1e-6))


@case("`stationary`, two queues in tandem", tiny=3, usual=8, unit="customers each", rival="spsolve")
def tandem(customers):
    jumps = [eg.Jump(customers, {"a": 1}), eg.Jump("a", {"a": -1, "b": 1}), eg.Jump("b", {"b": -1})]
    model, side = eg.Process({"a": 0, "b": 0}, jumps=jumps), int(customers + 7 * customers**0.5 + 5)

    def rival():
        generator, (_, second) = box_generator(
            (side, side), lambda a, b: [((1, 0), customers), ((-1, 1), a), ((0, -1), b)]
        )
        return null_law(generator, customers * (side + 1)) @ second

    return Job(model.stationary, rival, last_mean("b", 1e-4))


@case("`evolve`, calls that follow the time of day", tiny=2, usual=30, unit="lines busy", rival="LSODA")
def calls(busy):
    jumps = [eg.Jump(f"{busy}*(1 + 0.8*sin(t))", {"n": 1}), eg.Jump("n", {"n": -1})]
    model, times = eg.Process({"n": 0}, jumps=jumps), np.linspace(0, 12, 13)
    counts = np.arange(int(1.6 * busy + 8 * busy**0.5 + 8))

    def rise(time, law):
        flux = busy * (1 + 0.8 * np.sin(time)) * law[:-1] - counts[1:] * law[1:]
        return np.concatenate([-flux[:1], flux[:-1] - flux[1:], flux[-1:]])

    def rival():
        from scipy.integrate import solve_ivp

        control = {"rtol": 1e-8, "atol": 1e-9 / len(counts), "lband": 1, "uband": 1}
        return counts @ solve_ivp(rise, (0, 12), 1.0 * (counts == 0), "LSODA", times, **control).y[:, -1]

    return Job(lambda: model.evolve(times), rival, last_mean("n", 1e-4))


@case("`evolve`, a soft spring", tiny=1, usual=100, unit="times", rival="eigenvectors")
def spring(count):
    model = eg.Process({"x": eg.Normal(1, 0.4)}, drift={"x": "-x/sqrt(1 + x^2)"}, noise={"x": 1})
    times = np.linspace(2, 0, count, endpoint=False)[::-1]

    def rival():
        from scipy.linalg import eigh_tridiagonal

        generator, points = grid_generator([np.linspace(-6, 7, 300)], lambda x: [-x / np.hypot(1, x)], [1])
        down, up = generator.diagonal(1), generator.diagonal(-1)
        scale = np.append(1, np.cumprod(np.sqrt(up / down)))
        decays, modes = eigh_tridiagonal(generator.diagonal(), np.sqrt(up * down))
        amounts = normal_start(points, [1], 0.4) / scale @ modes
        return ((np.exp(np.outer(times, decays)) * amounts) @ modes.T * scale)[-1] @ points[0]

    return Job(lambda: model.evolve(times), rival, last_mean("x", 1e-3))


def swirl(drift, drifts, noise, limits, cells, count):
    """From N(1, 0.3) in the first variable and N(0, 0.3) in the others, to t = 1."""
    means = np.eye(len(drift))[0]
    state = {name: eg.Normal(mean, 0.3) for name, mean in zip(drift, means, strict=True)}
    model = eg.Process(state, drift=drift, noise=noise)

    def rival():
        variances = [noise.get(name, 0) ** 2 for name in drift]
        generator, points = grid_generator([np.linspace(*limits, cells)] * len(drift), drifts, variances)
        return exponential(generator, normal_start(points, means, 0.3), 1, count + 1)[-1] @ points[0]

    return Job(lambda: model.evolve(np.linspace(0, 1, count + 1)[1:]), rival, last_mean("x", 2e-3))


@case("`evolve`, a pendulum with noise in its speed", tiny=1, usual=3, unit="times", rival="expm_multiply")
def pendulum(count):
    drift = {"x": "v", "v": "-sin(x) - v/2"}
    return swirl(drift, lambda x, v: [v, -np.sin(x) - v / 2], {"v": 0.7}, (-3, 3), 260, count)


@case("`evolve`, three coupled variables", tiny=1, usual=1, unit="times", rival="expm_multiply")
def three_variables(count):
    drift = {"x": "y - x", "y": "z - y", "z": "-z - tanh(x)"}
    noise = dict.fromkeys("xyz", 0.5)
    return swirl(drift, lambda x, y, z: [y - x, z - y, -z - np.tanh(x)], noise, (-2.2, 2.2), 50, count)


@case("`stationary`, a noisy limit cycle", tiny=1, usual=2, unit="squared radii", rival="spsolve")
def limit_cycle(square):
    drift = {"x": f"x*(1 - (x^2 + y^2)/{square}) - y", "y": f"y*(1 - (x^2 + y^2)/{square}) + x"}
    model = eg.Process({"x": 1.0, "y": 0.0}, drift=drift, noise={"x": 1, "y": 1})
    reach = square**0.5 + 2.2

    def rival():
        axis = np.linspace(-reach, reach, int(40 * reach) | 1)

        def drifts(x, y):
            pull = 1 - (x**2 + y**2) / square
            return [x * pull - y, y * pull + x]

        generator, (x, y) = grid_generator([axis, axis], drifts, [1, 1])
        return null_law(generator, np.hypot(x - square**0.5, y).argmin()) @ x**2

    return Job(
        model.stationary, rival, lambda law, var: agree("variance", law.ergode.var("x") / var, 1, 2e-3)
    )


@case("`stationary`, neurons that reset at a threshold", tiny=1, usual=3, unit="inputs", rival="spsolve")
def neuron(current):
    reset = eg.Event({"v": 0}, when="v >= 1")
    model = eg.Process({"v": 0.0}, drift={"v": f"{current}/3 - v"}, noise={"v": 0.6}, events=[reset])

    def rival():
        from scipy import sparse

        generator, (points,) = grid_generator([np.linspace(-2, 1, 601)], lambda v: [current / 3 - v], [0.36])
        firing = generator[600, 599]
        inner = generator[:600, :600] + sparse.coo_array(([firing], ([400], [599])), (600, 600))
        return null_law(inner, 400) @ points[:600]

    return Job(model.stationary, rival, last_mean("v", 1e-3))


@case("`first_passage`, ruin by claims", tiny=1, usual=3, unit="claims in reserve", rival="renewal equation")
def ruin(reserve):
    claims = eg.Jump(1, {"x": "-Gamma(2, 2)"})
    model = eg.Process({"x": float(reserve)}, drift={"x": 1.2}, jumps=[claims])

    def rival():
        """Pollaczek and Khinchine's, by the trapezoid rule."""
        from scipy.linalg import solve_triangular, toeplitz

        points, width = np.linspace(0, reserve, 40 * reserve + 1, retstep=True)
        tail = (1 + 2 * points) * np.exp(-2 * points) * width / 1.2
        matrix = toeplitz(tail, np.zeros(len(tail))) - np.diag(np.full(len(tail), tail[0] / 2))
        matrix[:, 0] -= tail / 2
        beyond = (1 + points) * np.exp(-2 * points) / 1.2
        return solve_triangular(np.eye(len(tail)) - matrix, beyond, lower=True)[-1]

    def check(passage, chance):
        return agree("chance", passage["probability"].item() / chance, 1, 5e-3)

    return Job(lambda: model.first_passage("x < 0"), rival, check)


@case("`first_passage`, a decision with collapsing bounds", tiny=10, usual=100, unit="times", rival="PyDDM")
def collapse(count):
    model = eg.Process({"x": 0.0}, drift={"x": 1}, noise={"x": 1})
    times = np.linspace(0, 3, count + 1)

    def rival():
        import pyddm

        bound = pyddm.BoundCollapsingExponential(B=1.2, tau=1 / 3)
        parts = {"drift": pyddm.DriftConstant(drift=1), "bound": bound, "overlay": pyddm.OverlayNone()}
        solved = pyddm.Model(**parts, dx=0.01, dt=0.0008, T_dur=4).solve()
        return (solved.pdf("correct") + solved.pdf("error")) @ solved.t_domain * 0.0008

    return Job(lambda: model.first_passage("abs(x) >= 1.2*exp(-t/3)", times), rival, mean_time(1e-3))


@case("`DiscreteProcess.evolve`, genetic drift", tiny=10, usual=100, unit="genes", rival="NumPy")
def genes(count):
    model = eg.DiscreteProcess({"n": count // 2}, {"n": f"Binomial({count}, 0.01 + 0.97*n/{count})"})

    def rival():
        from scipy.stats import binom

        counts = np.arange(count + 1)
        matrix, law = (
            binom.pmf(counts, count, 0.01 + 0.97 * counts[:, None] / count),
            1.0 * (counts == count // 2),
        )
        for _ in range(50):
            law = law @ matrix
        return law @ counts

    return Job(lambda: model.evolve(50), rival, last_mean("n", 1e-4))


@case("`check`, a birth-death process", tiny=100, usual=20_000, unit="paths")
def check(paths):
    model = eg.reactions({"0 -> A": 3, "2 A -> A": 0.2}, state={"A": 0})
    return Job(lambda: model.check([1, 2], paths, rng=1))


@case("`law.ergode`: `mean`, `cov`, `quantile`, `marginal`", tiny=1, usual=30, unit="times", rival="xarray")
def summaries(count):
    model = eg.Process({"x": 0.0, "y": 1.0}, drift={"x": "y", "y": "-y"}, noise={"x": 1, "y": 1})
    law = model.evolve(1, {"x": (-6, 7, 120), "y": (-4, 4, 100)}).isel(time=[0] * count)

    def ours():
        summary = law.ergode
        return summary.mean("x"), summary.cov("x", "y"), summary.quantile(0.5, "x"), summary.marginal("y")

    def rival():
        masses = law * law["x_width"] * law["y_width"]
        means = [(masses * law[name]).sum(["x", "y"]) for name in "xy"]
        covariance = (masses * (law["x"] - means[0]) * (law["y"] - means[1])).sum(["x", "y"])
        return means[0], covariance, abs(masses.sum("y").cumsum("x") - 0.5).idxmin("x"), masses.sum("x")

    return Job(ours, rival, lambda first, second: agree("covariance", first[1][0], second[1][0], 1e-4))
