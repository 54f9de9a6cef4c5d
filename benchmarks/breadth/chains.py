"""Finite chains.

Ergode's times include building and checking the chain. The dense chain is a reversible network of five
clusters, the queue takes batches and so is not reversible, and the web has links whose targets follow a power
law. Simulating rivals search cumulative rows in Numba, on every core.
"""

import functools
import itertools
import os
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor

import numpy as np

import ergode as eg
from benchmarks.breadth import Job, case
from benchmarks.harness import agree


def clusters(size):
    rng = np.random.default_rng(0)
    weights, group = rng.random((size, size)), np.arange(size) % 5
    weights = (weights + weights.T) * np.where(
        group == group[:, None], 1, 0.002 * (1 + group * group[:, None])
    )
    return weights / weights.sum(axis=1, keepdims=True)


def queue(size):
    """A generator. Customers come alone or in pairs, and the queue is only just stable."""
    from scipy import sparse

    rates = sparse.diags_array([3 + 10 / size, 1.0, 1.0], offsets=[-1, 1, 2], shape=(size, size))
    return (rates - sparse.diags_array(rates.sum(axis=1))).tocsr()


def tandem(size):
    """The generator of two queues, one after the other."""
    from scipy import sparse

    side = round(size**0.5)
    up, same = sparse.eye_array(side, k=1), sparse.eye_array(side)
    rates = sparse.kron(up, same) + 1.1 * sparse.kron(up.T, up) + 1.2 * sparse.kron(same, up.T)
    rates = (rates - sparse.diags_array(rates.sum(axis=1))).tocsr()
    rates.eliminate_zeros()
    return rates


def close(tolerance):
    def check(ours, theirs):
        agree("difference", np.abs(np.asarray(ours) - theirs).max() / np.abs(theirs).max(), 0, tolerance)

    return check


def sparse_solve(matrix, known):
    from scipy.sparse.linalg import splu

    return splu(matrix.tocsc(), "MMD_AT_PLUS_A", diag_pivot_thresh=0, options={"SymmetricMode": True}).solve(
        known
    )


@case("`stationary`, dense clusters", tiny=5, usual=150, unit="states", rival="QuantEcon (GTH)")
def dense_law(size):
    def rival():
        import quantecon

        return quantecon.MarkovChain(matrix).stationary_distributions[0]

    matrix = clusters(size)
    return Job(lambda: eg.MarkovChain(matrix).stationary(), rival, close(1e-12))


@case("`stationary`, two queues", tiny=9, usual=10_000, unit="states", rival="SciPy sparse LU")
def sparse_law(size):
    def rival():
        law = np.append(1, sparse_solve(rates[1:, 1:].T, -rates[[0], 1:].toarray()[0]))
        return law / law.sum()

    rates = tandem(size)
    return Job(lambda: eg.ContinuousChain(rates).stationary(), rival, close(1e-8))


@case("`passage_times`, `committor`, a queue", tiny=6, usual=20_000, unit="states", rival="SciPy sparse LU")
def passage(size):
    def ours():
        chain = eg.ContinuousChain(rates)
        return [chain.passage_times(0)[size // 2].item(), chain.committor(0, size - 1)[size // 2].item()]

    def rival():
        times = sparse_solve(rates[1:, 1:], -np.ones(size - 1))
        chances = sparse_solve(rates[1:-1, 1:-1], -rates[1:-1, [-1]].toarray()[:, 0])
        return [times[size // 2 - 1], chances[size // 2 - 1]]

    rates = queue(size)
    return Job(ours, rival, lambda ours, theirs: close(1e-4)(np.divide(ours, theirs), 1))


@case("`absorption`, `long_run`, dense clusters", tiny=5, usual=150, unit="states", rival="NumPy's LU")
def rewards(size):
    def ours():
        ends = eg.MarkovChain(matrix, absorbing=[0, 1]).absorption()["probability"].values[-1, 0]
        return [ends, eg.MarkovChain(matrix).long_run(reward)["variance"].item()]

    def rival():
        generator = np.eye(size) - matrix
        ends = np.linalg.solve(generator[2:, 2:], np.column_stack([matrix[2:, :2], np.ones(size - 2)]))
        law = np.linalg.solve(generator.T + 1, np.ones(size))
        centred = reward - law @ reward
        return [ends[-1, 0], law @ (centred * (2 * np.linalg.solve(generator + law, centred) - centred))]

    matrix, reward = clusters(size), np.arange(size) % 5
    return Job(ours, rival, close(1e-9))


@case("`evolve`, two queues, 21 times", tiny=9, usual=2500, unit="states", rival="SciPy `expm_multiply`")
def evolve(size):
    def rival():
        from scipy.sparse.linalg import expm_multiply

        return expm_multiply(rates.T, np.eye(1, rates.shape[0])[0], 0, 200, 21)

    rates = tandem(size)
    return Job(lambda: eg.ContinuousChain(rates).evolve(np.linspace(0, 200, 21)), rival, close(1e-8))


@case("`first_passage`, 200 steps of dense clusters", tiny=5, usual=150, unit="states", rival="NumPy")
def survival(size):
    def rival():
        inner, laws = np.ascontiguousarray(matrix[:-1, :-1]), np.eye(201, size - 1)
        for step in range(200):
            laws[step + 1] = laws[step] @ inner
        return np.append(laws.sum(axis=1), np.linalg.solve(np.eye(size - 1) - inner, np.ones(size - 1))[0])

    def ours():
        found = eg.MarkovChain(matrix).first_passage(size - 1, range(201))
        return np.append(found["survival"], found["mean"])

    matrix = clusters(size)
    return Job(ours, rival, close(1e-10))


@case("`spectral_gap`, dense clusters", tiny=5, usual=150, unit="states", rival="SciPy `eigs`")
def gap(size):
    def rival():
        from scipy.sparse.linalg import eigs

        return 1 - np.abs(eigs(matrix, 2, return_eigenvectors=False)).min()

    matrix = clusters(size)
    return Job(lambda: eg.MarkovChain(matrix).spectral_gap(), rival, close(1e-7))


@case("`mixing_time`, `sampled`, a queue", tiny=5, usual=50, unit="states", rival="SciPy `expm`, squaring")
def mixing(size):
    def rival():
        from scipy.linalg import expm

        powers, reached, steps = [expm(rates)], np.eye(size), 1
        law = np.linalg.solve(rates.T + 1, np.ones(size))
        while np.abs(powers[-1] - law).sum(axis=1).max() > 0.5:
            powers.append(powers[-1] @ powers[-1])
        for doublings in reversed(range(len(powers) - 1)):
            if np.abs((further := reached @ powers[doublings]) - law).sum(axis=1).max() > 0.5:
                reached, steps = further, steps + 2**doublings
        return steps

    rates = queue(size).toarray()
    return Job(lambda: eg.ContinuousChain(rates).sampled(1).mixing_time(), rival, close(1e-9))


@case("`classes`, `period`, a web", tiny=10, usual=20_000, unit="states", rival="QuantEcon")
def structure(size):
    def ours():
        chain = eg.MarkovChain(matrix)
        return [len(chain.classes()), chain.period()]

    def rival():
        import quantecon

        chain = quantecon.MarkovChain(matrix)
        return [len(chain.communication_classes), chain.period]

    matrix = eg.MarkovChain(web(size, fewest=1), normalize=True).matrix
    return Job(ours, rival, close(0))


@functools.cache
def compiled_paths():
    import numba

    @numba.njit(nogil=True)
    def fill(states, pointers, columns, cumulative, waits, times, rng):
        for path in states:
            state, due = 0, rng.standard_exponential() * waits[0]
            for index, time in enumerate(times):
                while due <= time:
                    link, uniform = pointers[state], rng.random()
                    while link < pointers[state + 1] - 1 and cumulative[link] < uniform:
                        link += 1
                    state = columns[link]
                    due += rng.standard_exponential() * waits[state]
                path[index] = state

    return fill


@case("`simulate`, a continuous queue of 200", tiny=2, usual=5000, unit="paths", rival="Numba")
def jumps(paths):
    def rival():
        moves = rates.multiply(rates > 0).tocsr()
        waits, states = -1 / rates.diagonal(), np.empty((paths, len(times)), np.int16)
        shares = np.cumsum(moves.toarray() * waits[:, None], axis=1)[moves.nonzero()]

        def fill(part, seed):
            rng = np.random.Generator(np.random.SFC64(seed))
            compiled_paths()(part, moves.indptr, moves.indices, shares, waits, times, rng)

        with ThreadPoolExecutor() as pool:
            list(pool.map(fill, np.array_split(states, os.cpu_count()), itertools.count()))
        return states

    def check(ours, theirs):
        agree("mean", ours["state"].values[:, -1].mean(), theirs[:, -1].mean(), 120 / paths**0.5)

    rates, times = queue(200), np.linspace(0, 100, 51)
    return Job(lambda: eg.ContinuousChain(rates).simulate(times, paths, rng=1), rival, check)


@case("`fit`, a long table of labels", tiny=40, usual=100_000, unit="rows", rival="pandas")
def table_fit(rows):
    import pandas as pd

    def rival():
        ordered = table.sort_values(["subject", "time"])
        following = ordered.groupby("subject")["state"].shift(-1)
        return ordered.groupby(["state", following]).size().unstack(fill_value=0).to_numpy()

    labels = np.random.default_rng(0).choice(["hired", "idle", "retired"], rows)
    table = pd.DataFrame({"subject": np.arange(rows) // 20, "time": np.arange(rows) % 20, "state": labels})
    return Job(lambda: eg.MarkovChain.fit(table).counts, rival, close(0))


@case("`fit` of order 3, `order_test`", tiny=200, usual=300_000, unit="letters", rival="NumPy and SciPy")
def higher_order(length):
    def ours():
        fit = eg.MarkovChain.fit(letters, order=3)
        return [fit.counts.max(), eg.MarkovChain.order_test(letters)["statistic"].item()]

    def rival():
        from scipy.stats import chi2_contingency

        codes = np.unique(np.frombuffer(letters.encode(), np.uint8), return_inverse=True)[1]
        triples = (codes[:-2] * 3 + codes[1:-1]) * 3 + codes[2:]
        tables = np.bincount(triples, minlength=27).reshape(3, 3, 3).swapaxes(0, 1)
        statistic = sum(chi2_contingency(table).statistic for table in tables)
        return [np.bincount(triples[:-1] * 3 + codes[3:]).max(), statistic]

    letters = "".join(np.random.default_rng(0).choice(list("RPS"), length))
    return Job(ours, rival, close(1e-9))


def web(size, fewest=0):
    from scipy import sparse

    rng = np.random.default_rng(0)
    sources = np.repeat(np.arange(size, dtype=np.int32), rng.geometric(0.12, size) - 1 + fewest)
    targets = rng.permutation(size).astype(np.int32)[(size * rng.random(len(sources)) ** 4).astype(int)]
    return sparse.csr_array((np.ones(len(sources)), (sources, targets)), shape=(size, size))


@case("`pagerank`, a web with dead ends", tiny=10, usual=50_000, unit="nodes", rival="SciPy power iteration")
def ranking(size):
    def rival():
        shares, backward = 0.85 / np.maximum(links.sum(axis=1), 1), links.T
        scores, change = np.full(size, 1 / size), 1
        while change > 0.15 * 5e-10:
            before, scores = scores, backward @ (scores * shares)
            scores += (1 - scores.sum()) / size
            change = np.abs(scores - before).sum()
        return scores

    links = web(size)
    return Job(lambda: eg.pagerank(links), rival, close(1e-7))


@case("`TextModel`, learn and generate", tiny=30, usual=50_000, unit="words", rival="Python dictionaries")
def text(length):
    def ours():
        model = eg.TextModel(source)
        model.generate(length // 10, rng=1)
        return model.probabilities(" ".join(words[:2])).iloc[0]

    def rival():
        import random

        following, tokens = defaultdict(list), source.split()
        for first, second, third in zip(tokens, tokens[1:], tokens[2:], strict=False):
            following[first, second].append(third)
        made = tokens[:2]
        for _ in range(length // 10):
            made.append(random.choice(following.get((made[-2], made[-1]), tokens)))
        counts = Counter(following[tokens[0], tokens[1]])
        return max(counts.values()) / counts.total()

    words = [f"w{rank}" for rank in np.random.default_rng(0).zipf(1.3, length) % 20_000]
    source = " ".join(words)
    return Job(ours, rival, close(1e-12))
