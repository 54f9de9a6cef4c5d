"""Commands, files and figures.

Each command is a whole process, from start to exit, beside the short script that a user of the rival would
run, also as a whole process. Python keeps its bytecode, as it does for an installed package. The cold run
compiles the model, and later runs find its code on disk. Ergode loads pandas, xarray and LLVM, so a script
that needs only NumPy wins until the job outlasts those imports. The last cases are calls in Python. Ergode
flushes what it writes to the disk, which its rivals do not.
"""

import inspect
import io
import json
import os
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

import ergode as eg
from benchmarks.breadth import Job, case
from benchmarks.harness import agree

_scratch = tempfile.TemporaryDirectory()
FOLDER = Path(_scratch.name)
PREDATION = """
state = { prey = 100, hunters = 50 }
reactions = { "prey -> 2 prey" = 1.0, "prey + hunters -> 2 hunters" = 0.01, "hunters -> 0" = 0.8 }
"""
QUEUE = """
state = {{ n = 0 }}
jumps = [{{ rate = {arrivals}, change = {{ n = 1 }} }}, {{ rate = "n", change = {{ n = -1 }} }}]
"""
COUNTS = """
state = { x = "Normal(0, 1)" }
step = { x = "Normal(0.9*x, 0.3)" }
observe = { y = "Poisson(exp(1 + x))" }
"""
REGIMES = """
params = { mu = [-0.5, 1.5], sd = [1.0, 1.0] }
chain = { matrix = [[0.9, 0.1], [0.1, 0.9]], start_law = [0.5, 0.5] }
observe = { y = "Normal(mu[state], sd[state])" }
"""


def python(*arguments):
    installed = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
    installed["ERGODE_CACHE_DIR"] = str(FOLDER / "compiled")
    done = subprocess.run([sys.executable, *arguments], capture_output=True, env=installed, cwd=FOLDER)
    assert done.returncode == 0, done.stderr.decode()
    return json.loads(done.stdout.splitlines()[-1])


def processes(line, answer, tolerance, rival, *arguments):
    """A command beside a function that is run as a script. `answer` picks a number from our JSON."""
    script = f"{inspect.getsource(rival)}\nprint(float({rival.__name__}(*{arguments!r})))"
    return Job(
        lambda: python("-m", "ergode", *shlex.split(line), "--json"),
        lambda: python("-c", script),
        lambda ours, theirs: agree("answer", answer(ours), theirs, tolerance),
    )


def file(name, text):
    (FOLDER / name).write_text(text)
    return name


def table(name, **columns):
    rows = zip(*(map(str, each.tolist()) for each in columns.values()), strict=True)
    return file(f"{name}.csv", "\n".join(map(",".join, [columns, *rows])))


@case("`ergode models`", tiny=1, usual=5, unit="dimensions")
def models(dim):
    return Job(lambda: python("-m", "ergode", "models", "lattice_walk", "--set", f"dim={dim}", "--json"))


def predation_by_rebop(paths):
    import numpy as np
    import rebop

    model = rebop.Gillespie()
    model.add_reaction(1.0, ["prey"], ["prey", "prey"])
    model.add_reaction(0.01, ["prey", "hunters"], ["hunters", "hunters"])
    model.add_reaction(0.8, ["hunters"], [])
    model.gillespie.set_init({"prey": 100, "hunters": 50})
    runs = (model.gillespie.run(5, 100, params={}, seed=seed, sparse=False) for seed in range(paths))
    return np.mean([counts["prey"][-1] for _, counts in runs])


@case("`ergode simulate`, predation", tiny=10, usual=4000, unit="paths", rival="rebop")
def simulate(paths):
    line = f"simulate {file('predation.toml', PREDATION)} --to 5 --paths {paths} --seed 1"
    return processes(
        line, lambda ours: ours["variables"]["prey"]["mean"], 200 / paths**0.5, predation_by_rebop, paths
    )


def queue_by_scipy(arrivals, time):
    import numpy as np
    from scipy import sparse
    from scipy.sparse import linalg

    n = np.arange(int(arrivals + 10 * arrivals**0.5 + 10))
    up, down = np.full(len(n) - 1, float(arrivals)), n[1:].astype(float)
    flows = sparse.diags_array([up, -np.append(up, 0) - n, down], offsets=[-1, 0, 1], format="csc")
    if time:
        return linalg.expm_multiply(flows, 1.0 * (n == 0), start=0, stop=time, num=11)[-1] @ n
    law = np.abs(linalg.eigs(flows, 1, sigma=1e-9)[1][:, 0])
    return law @ n / law.sum()


def queue(command, arrivals, time):
    line = f"{command} {file(f'queue{arrivals}.toml', QUEUE.format(arrivals=arrivals))}"
    return processes(
        line, lambda ours: ours["variables"]["n"]["mean"], arrivals / 1000, queue_by_scipy, arrivals, time
    )


@case("`ergode evolve`, a queue", tiny=5, usual=200, unit="arrivals", rival="SciPy")
def evolve(arrivals):
    return queue("evolve --to 2", arrivals, 2)


@case("`ergode stationary`, a queue", tiny=5, usual=5000, unit="arrivals", rival="SciPy")
def stationary(arrivals):
    return queue("stationary", arrivals, None)


def decision_by_pyddm(points):
    import pyddm

    model = pyddm.gddm(
        drift=lambda x: 0.5 - x, bound=1, mixture_coef=0, dx=0.005, dt=4 / (points - 1), T_dur=4
    )
    return model.solve().prob_undecided()


@case("`ergode passage`, leaky evidence", tiny=201, usual=801, unit="times", rival="PyDDM")
def passage(points):
    model = file("leak.toml", "state = { x = 0.0 }\ndrift = { x = '0.5 - x' }\nnoise = { x = 1 }")
    line = f"passage {model} --until 'abs(x) >= 1' --to 4 --points {points}"
    return processes(line, lambda ours: ours["survival"][-1], 3e-3, decision_by_pyddm, points)


def counts_by_numpy(name, particles):
    import math

    import numpy as np

    rng, total = np.random.default_rng(1), 0.0
    x = rng.normal(size=particles)
    for y in np.loadtxt(name, skiprows=1):
        weights = np.cumsum(np.exp(y * (1 + x) - np.exp(1 + x) - math.lgamma(y + 1)))
        total += math.log(weights[-1] / particles)
        chosen = np.searchsorted(weights, (np.arange(particles) + rng.random()) * weights[-1] / particles)
        x = 0.9 * x[chosen] + 0.3 * rng.normal(size=particles)
    return total


@case("`ergode filter`, 300 counts", tiny=100, usual=10_000, unit="particles", rival="NumPy")
def filter(particles):
    data = table("counts", y=np.random.default_rng(1).poisson(3, 300))
    line = f"filter {file('counts.toml', COUNTS)} {data} --particles {particles} --seed 1"
    return processes(
        line, lambda ours: ours["log_likelihood"], 100 / particles**0.5, counts_by_numpy, data, particles
    )


def regimes_by_hmmlearn(name):
    import numpy as np
    from hmmlearn import hmm

    model = hmm.GaussianHMM(2, init_params="", params="tmc", n_iter=500, tol=1e-3, implementation="scaling")
    model.startprob_, model.transmat_ = np.full(2, 0.5), np.array([[0.9, 0.1], [0.1, 0.9]])
    model.means_, model.covars_ = np.array([[-0.5], [1.5]]), np.ones((2, 1))
    y = np.loadtxt(name, skiprows=1)[:, None]
    return model.fit(y).score(y)


@case("`ergode fit`, two regimes", tiny=200, usual=10_000, unit="rows", rival="hmmlearn")
def fit(rows):
    rng = np.random.default_rng(1)
    data = table(f"regimes{rows}", y=rng.normal(2.0 * (np.cumsum(rng.random(rows) < 0.05) % 2)).round(3))
    line = f"fit {file('regimes.toml', REGIMES)} {data}"
    return processes(line, lambda ours: ours["log_likelihood"], 1, regimes_by_hmmlearn, data)


def transitions_by_pandas(name):
    import pandas as pd

    sky = pd.read_csv(name)["sky"]
    return pd.crosstab(sky, sky.shift(-1), normalize="index").iloc[0, 0]


@case("`ergode fit-chain`", tiny=100, usual=100_000, unit="rows", rival="pandas")
def fit_chain(rows):
    data = table(f"sky{rows}", sky=np.random.default_rng(1).choice(["fog", "rain", "snow", "sun"], rows))
    return processes(
        f"fit-chain {data}", lambda ours: ours["matrix"][0][0], 1e-9, transitions_by_pandas, data
    )


def law_by_quantecon(name):
    import numpy as np
    import quantecon

    counts = np.loadtxt(name, delimiter=",", skiprows=1)
    return quantecon.MarkovChain(counts / counts.sum(1, keepdims=True)).stationary_distributions[0, 0]


@case("`ergode chain`", tiny=3, usual=50, unit="states", rival="QuantEcon")
def chain(states):
    counts = np.random.default_rng(1).integers(1, 99, (states, states))
    data = table(f"matrix{states}", **{f"s{place}": each for place, each in enumerate(counts)})
    return processes(
        f"chain {data} --normalize", lambda ours: ours["stationary"][0], 1e-9, law_by_quantecon, data
    )


def ranks_by_networkx(name):
    import networkx
    import pandas as pd

    graph = networkx.from_pandas_edgelist(pd.read_csv(name), create_using=networkx.DiGraph)
    return max(networkx.pagerank(graph, tol=1e-6 / len(graph)).values())


@case("`ergode rank`", tiny=100, usual=30_000, unit="links", rival="NetworkX")
def rank(links):
    nodes = links // 5
    source, target = np.divmod(np.random.default_rng(1).choice(nodes**2, links, replace=False), nodes)
    data = table(f"links{links}", source=source, target=target)
    return processes(f"rank {data}", lambda ours: ours["scores"][0], 1e-5, ranks_by_networkx, data)


def text_by_python(name):
    import collections
    import random

    with open(name) as source:
        words, followers = source.read().split(), collections.defaultdict(list)
    for first, second, third in zip(words, words[1:] + words[:1], words[2:] + words[:2], strict=True):
        followers[first, second].append(third)
    written = words[:2]
    while len(written) < 100:
        written.append(random.choice(followers[tuple(written[-2:])]))
    return len(written)


@case("`ergode text`", tiny=1000, usual=100_000, unit="words", rival="a dict")
def text(words):
    story = file(f"story{words}.txt", " ".join(map("w{}".format, np.random.default_rng(1).zipf(1.3, words))))
    return processes(f"text {story}", lambda ours: len(ours["text"].split()), 0, text_by_python, story)


@case("`ergode walk`", tiny=10, usual=1000, unit="steps")
def walk(steps):
    return Job(lambda: python("-m", "ergode", "walk", str(steps), "--seed", "1", "--json"))


def banana_by_emcee(draws):
    import emcee
    import numpy as np

    def density(points):
        return -(points[:, 0] ** 2) / 2 - (points[:, 1] - points[:, 0] ** 2 / 2) ** 2

    sampler = emcee.EnsembleSampler(16, 2, density, vectorize=True)
    sampler.run_mcmc(np.random.default_rng(1).normal(size=(16, 2)), draws + 200)
    return sampler.get_chain(discard=200)[..., 1].mean()


@case("`ergode sample`, 16 chains", tiny=400, usual=1000, unit="draws", rival="emcee")
def sample(draws):
    line = f"sample '-x^2/2 - (y - x^2/2)^2' --start x=0 --start y=0 --chains 16 --draws {draws} --seed 1"
    return processes(line, lambda ours: ours["summary"]["y"]["mean"], 12 / draws**0.5, banana_by_emcee, draws)


def ridge_by_vegas(evaluations):
    import numpy as np
    import vegas

    integrand = vegas.lbatchintegrand(lambda x: np.exp(-3 * x.sum(1) ** 2 / 5) + np.sqrt(x[:, 0]))
    return vegas.Integrator([(0, 1)] * 5)(integrand, nitn=10, neval=evaluations // 10).mean


@case("`ergode integrate`, 5-d", tiny=10_000, usual=10**6, unit="evaluations", rival="vegas")
def integrate(evaluations):
    line = f"integrate 'exp(-3*sum(x)^2/5) + sqrt(x[0])' --over 'x[5]=0:1' --evaluations {evaluations}"
    return processes(f"{line} --seed 1", lambda ours: ours["value"], 0.01, ridge_by_vegas, evaluations)


@case("`read_table`, a title, accents and decimal commas", tiny=10, usual=30_000, unit="rows", rival="pandas")
def read_table(rows):
    import pandas as pd

    rng, path = np.random.default_rng(1), FOLDER / f"gauge{rows}.csv"
    days = pd.date_range("1990-01-01", periods=rows, freq="h")
    columns = {"date": days, "site": rng.choice(["Zürich", "Genève"], rows), "rain": rng.gamma(2, 3, rows)}
    path.write_text("Gauges\n\n" + pd.DataFrame(columns).to_csv(sep=";", decimal=",", index=False), "utf-8")
    return Job(
        lambda: eg.read_table(path),
        lambda: pd.read_csv(path, sep=";", decimal=",", skiprows=2, parse_dates=["date"]),
        lambda ours, theirs: agree("sum", ours["rain"].sum(), theirs["rain"].sum(), 1e-6),
    )


def paths_of(count):
    import xarray as xr

    values = np.random.default_rng(1).normal(size=(count, 21)).cumsum(axis=1)
    return xr.Dataset({"x": (("path", "time"), values)}, {"time": np.arange(21.0)}, {"seed": 1})


def same_paths(ours, theirs):
    return agree("sum", float(ours["x"].sum()), float(theirs["x"].sum()), 1e-6)


@case("`save` and `load`, netCDF", tiny=10, usual=20_000, unit="paths", rival="xarray")
def netcdf(count):
    import xarray as xr

    paths, ours, theirs = paths_of(count), FOLDER / "ours.nc", FOLDER / "theirs.nc"
    return Job(
        lambda: eg.save(paths, ours) or eg.load(ours),
        lambda: paths.to_netcdf(theirs, engine="h5netcdf") or xr.load_dataset(theirs, engine="h5netcdf"),
        same_paths,
    )


@case("`save` and `load`, CSV", tiny=10, usual=1000, unit="paths", rival="pandas")
def csv(count):
    import pandas as pd

    paths, ours, theirs = paths_of(count), FOLDER / "ours.csv", FOLDER / "theirs.csv"
    return Job(
        lambda: eg.save(paths, ours) or eg.load(ours),
        lambda: paths.to_dataframe().to_csv(theirs) or pd.read_csv(theirs, index_col=[0, 1]).to_xarray(),
        same_paths,
    )


@case("`simulate(store=)`", tiny=10, usual=20_000, unit="paths", rival="NumPy and `to_zarr`")
def store(count):
    import xarray as xr

    model = eg.Process({"x": 0.0}, noise={"x": 1})

    def by_xarray():
        paths_of(count).to_zarr(path := f"{tempfile.mkdtemp(dir=FOLDER)}/paths.zarr", consolidated=False)
        return xr.open_zarr(path, consolidated=False)

    return Job(
        lambda: model.simulate(
            np.arange(1, 22), count, 1, store=f"{tempfile.mkdtemp(dir=FOLDER)}/paths.zarr"
        ),
        by_xarray,
        lambda *both: agree("sd", *(float(each["x"][:, -1].std()) for each in both), 25 / count**0.5),
    )


@case("`plot`, a fan chart as PNG", tiny=30, usual=100_000, unit="paths", rival="Matplotlib")
def plot(count):
    from matplotlib.figure import Figure

    paths = paths_of(count)

    def by_hand(ax):
        levels = np.quantile(paths["x"].values, [0.05, 0.25, 0.5, 0.75, 0.95], axis=0)
        ax.fill_between(paths["time"], levels[0], levels[4], alpha=0.2, label="90%")
        ax.fill_between(paths["time"], levels[1], levels[3], alpha=0.4, label="50%")
        ax.plot(paths["time"], levels[2], label="median")
        ax.plot(paths["time"], paths["x"][:3].T)
        ax.set(xlabel="time", ylabel="x")
        ax.legend(loc="upper left")

    def drawn(draw):
        draw(ax := Figure().subplots())
        ax.figure.savefig(io.BytesIO(), format="png")
        return ax.lines[0].get_ydata()[-1]

    return Job(
        lambda: drawn(lambda ax: eg.plot(paths, ax)),
        lambda: drawn(by_hand),
        lambda ours, theirs: agree("median", ours, theirs, 0.2),
    )
