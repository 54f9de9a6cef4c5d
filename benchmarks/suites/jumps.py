"""Jump processes and reaction networks.

The rival is rebop, called through its inner binding, which skips xarray, in the faster of its dense and
sparse modes, on two warm processes (one for a single path). rebop returns one species and Ergode all of
them. The random networks have a quarter as many species as reactions: a ring of conversions, and
exchanges between random pairs. Tau-leaping, at its default accuracy, is set beside Ergode's own exact method.

The Discrete Stochastic Models Test Suite is read from `../shared/data/dsmts` and run with 10,000 paths. A
miss is a time at which a species' mean is over 3 standard errors out, or its variance over 5. By the suite's
rule one miss is allowed, and more call for a rerun; a case fails here if the rerun has more too.
"""

import multiprocessing
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import rebop

import ergode as eg
from benchmarks.harness import Row, agree, best_time


@dataclass(frozen=True)
class Workload:
    """Reactions are (reactants, products, constant), with no reactant twice: rebop omits the 1/2."""

    reactions: list
    state: dict
    end: float
    intervals: int
    watched: str

    @property
    def times(self):
        return np.linspace(0, self.end, self.intervals + 1)

    def model(self):
        pairs = [(f"{' + '.join(a.split())} -> {' + '.join(b.split())}", k) for a, b, k in self.reactions]
        return eg.reactions(pairs, self.state)


SIR = Workload([("S I", "I I", 1e-4), ("I", "R", 0.01)], {"S": 999, "I": 1, "R": 0}, 250, 250, "R")
VILAR = Workload(
    [
        ("Da A", "Dpa", 1),
        ("Dr A", "Dpr", 1),
        ("Dpa", "Da A", 50),
        ("Dpr", "Dr A", 100),
        ("Da", "Da Ma", 50),
        ("Dr", "Dr Mr", 0.01),
        ("Dpa", "Dpa Ma", 500),
        ("Dpr", "Dpr Mr", 50),
        ("Ma", "Ma A", 50),
        ("Mr", "Mr R", 5),
        ("A R", "C", 2),
        ("C", "R", 1),
        ("Ma", "", 10),
        ("Mr", "", 0.5),
        ("A", "", 1),
        ("R", "", 0.2),
    ],
    {"Da": 1, "Dr": 1, "Dpa": 0, "Dpr": 0, "Ma": 0, "Mr": 0, "A": 0, "R": 0, "C": 0},
    200,
    200,
    "R",
)
QUEUE = Workload([("", "X", 100), ("X", "", 1)], {"X": 100}, 20_000, 1000, "X")
EXTINCTIONS = Workload([("X", "X X", 1.1), ("X", "", 1)], {"X": 1}, 30, 30, "X")


def random_network(size, end):
    generator, species = np.random.default_rng(size), size // 4
    ring = [(f"X{i}", f"X{(i + 1) % species}", generator.uniform(0.5, 2)) for i in range(species)]
    chosen = (generator.choice(species, 4, replace=False) for _ in range(size - species))
    pairs = [(f"X{a} X{b}", f"X{c} X{d}", generator.uniform(0.001, 0.01)) for a, b, c, d in chosen]
    return Workload(ring + pairs, {f"X{i}": 50 for i in range(species)}, end, 10, "X0")


def run_rebop(workload, sparse, seeds):
    network = rebop.Gillespie()
    for used, made, constant in workload.reactions:
        network.add_reaction(constant, used.split(), made.split())
    network.gillespie.set_init(workload.state)
    options = {"params": {}, "sparse": sparse, "var_names": [workload.watched]}
    runs = (network.gillespie.run(workload.end, workload.intervals, seed=seed, **options) for seed in seeds)
    return np.array([run[1][workload.watched] for run in runs])


def time_rebop(workload, paths, modes):
    halves = [range(paths // 2), range(paths // 2, paths)] if paths > 1 else [range(1)]
    with multiprocessing.get_context("fork").Pool(len(halves)) as pool:

        def run(sparse):
            return np.concatenate(pool.starmap(run_rebop, [(workload, sparse, half) for half in halves]))

        timings = [best_time(lambda sparse=sparse: run(sparse), 3, 1.0) for sparse in modes]
    return min(timings, key=lambda timing: timing[0])


def agreement(name, ours, theirs):
    """Compare the means over time: between paths if there are several, or else between stretches of one."""
    means = [each.mean(1) if len(each) > 1 else each[0, 1:].reshape(5, -1).mean(1) for each in (ours, theirs)]
    error = np.sqrt(sum(each.var(ddof=1) / len(each) for each in means))
    return agree(f"mean {name}", means[0].mean(), means[1].mean(), 5 * error)


def beside_rebop(job, workload, paths, target=None, modes=(True, False)):
    rival, theirs = time_rebop(workload, paths, modes)
    model, times = workload.model(), workload.times
    ours, result = best_time(lambda: model.simulate(times, paths, rng=1, progress=False))
    check = agreement(workload.watched, result[workload.watched].values, theirs)
    return Row(job, ours, "rebop", rival, target, check=check)


def job_sir():
    yield beside_rebop("SIR, 10,000 runs, 251 saved times", SIR, 10_000, 5)


def job_vilar():
    yield beside_rebop("Vilar oscillator, 20 runs", VILAR, 20, 4)


def job_one_path():
    yield beside_rebop("One path: Vilar oscillator", VILAR, 1, 1)
    yield beside_rebop("One path: immigration and death, 4e6 events", QUEUE, 1, 1)


def job_extinctions():
    yield beside_rebop("Birth and death, 90% dying out early, 20,000 runs", EXTINCTIONS, 20_000)


def job_networks():
    yield beside_rebop("200 reactions, 64 runs", random_network(200, 10), 64, modes=[True])
    yield beside_rebop("200 reactions, one path", random_network(200, 200), 1, 1, modes=[True])
    yield beside_rebop("2,000 reactions, 16 runs", random_network(2000, 0.5), 16, modes=[True])


def leap_beside_exact(job, model, times, paths, watched, exact_paths):
    ours, leapt = best_time(lambda: model.simulate(times, paths, rng=1, method="tau-leap", progress=False), 3)
    rival, exact = best_time(lambda: model.simulate(times, exact_paths, rng=2, progress=False), 1)
    check = agreement(watched, leapt[watched].values, exact[watched].values)
    return Row(
        job, ours, f"exact, scaled from {exact_paths:,} runs", rival * paths / exact_paths, check=check
    )


def job_tau_leap():
    times = np.linspace(0, 160, 17)
    for population, exact_paths in ((10**4, 2000), (10**6, 256), (10**7, 32)):
        model = eg.models.sir(population=population, infected=population // 1000)
        job = f"Tau-leaping: SIR of {population:,}, 2,000 runs"
        yield leap_beside_exact(job, model, times, 2000, "I", exact_paths)
    reactions = {"off <-> on": (1, 1), "on -> on + P": 1e5, "P -> 0": 1}
    gene = eg.reactions(reactions, {"off": 1, "on": 0, "P": 0})
    yield leap_beside_exact(
        "Tau-leaping: one gene, 5e4 proteins, 2,000 runs", gene, np.arange(11), 2000, "P", 256
    )


def misses(file, seed, paths=10_000):
    """The most misses of any one species."""
    table = pd.read_csv(file.with_name(f"{file.parent.name}-results.csv"))
    result, counts = eg.read_model(file).simulate(table.time, paths, rng=seed, progress=False), []
    for name in (column.removesuffix("-mean") for column in table if column.endswith("-mean")):
        gaps, spread = result[name].values - table[f"{name}-mean"].values, table[f"{name}-sd"].values
        if gaps[:, spread == 0].any():
            raise AssertionError(f"{file.name}: {name} differs where it is not random")
        wrong_mean = abs(gaps.mean(0)) > 3 * spread / np.sqrt(paths)
        wrong_variance = abs((gaps**2).mean(0) - spread**2) > 5 * spread**2 / np.sqrt(paths / 2)
        counts.append(wrong_mean.sum() + wrong_variance.sum())
    return max(counts)


def job_dsmts():
    files = sorted((Path(__file__).resolve().parents[3] / "shared/data/dsmts").glob("*/*-sbml-l3v1.xml"))
    if not files:
        return
    start = time.perf_counter()
    rerun = [file for file in files if misses(file, int(file.parent.name)) > 1]
    seconds = time.perf_counter() - start
    failed = [file for file in rerun if misses(file, 1000 + int(file.parent.name)) > 1]
    if failed:
        raise AssertionError(f"These cases failed twice: {[file.parent.name for file in failed]}")
    check = f"all pass, {len(rerun)} on a rerun"
    yield Row(f"DSMTS: {len(files)} SBML cases, with reading and compiling", seconds, check=check)
