"""Simulated paths against the equation."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse, stats

import ergode as eg
from ergode.chains.sampling import alias_table

COIN = eg.MarkovChain([[0.6, 0.4], [0.7, 0.3]], states=["heads", "tails"])


def random_chain(kind, size, density):
    rng = np.random.default_rng(size)
    weights = (
        rng.random((size, size)) ** 3 * (rng.random((size, size)) < density) + np.roll(np.eye(size), 1, 1) / 9
    )
    start = rng.dirichlet(np.ones(size))
    if kind is eg.MarkovChain:
        return kind(weights, start=start, normalize=True)
    return kind(weights * (1 - np.eye(size)), start=start)


def p_value(counts, law):
    assert not counts[law == 0].any()
    return stats.chisquare(counts[law > 0], law[law > 0] * counts.sum()).pvalue


@pytest.mark.parametrize("kind", [eg.MarkovChain, eg.ContinuousChain])
@pytest.mark.parametrize(("size", "density"), [(3, 1), (10, 0.5), (200, 0.04)])
def test_paths_follow_the_evolved_law(kind, size, density):
    chain, times = random_chain(kind, size, density), [0, 1, 4]
    paths, laws = chain.simulate(times, paths=100_000, rng=1)["state"].values, chain.evolve(times).values
    counts = np.array([np.bincount(column, minlength=size) for column in paths.T])
    assert min(map(p_value, counts, laws)) > 1e-4
    assert p_value(counts[1], laws[0]) < 1e-9
    summary = chain.simulate(times, paths=100_000, rng=1, keep="summary")
    np.testing.assert_allclose(summary["occupancy"], counts / 100_000)
    np.testing.assert_allclose(summary["state_stderr"], stats.sem(paths))
    assert paths.dtype == (np.int8 if size < 128 else np.int16)


@given(st.integers(0, 10**6), st.integers(1, 40))
def test_alias_tables_hold_their_row_and_nothing_else(seed, size):
    rng = np.random.default_rng(seed)
    row = 10 ** rng.uniform(-12, 0, size) * (rng.random(size) < 0.6) + (np.arange(size) == size // 2)
    table = alias_table(row[None])
    count = 1 << table.bits
    kept = (table.slots & -count) / 2.0**63
    law = (kept + np.bincount(table.slots & count - 1, 1 - kept, count)) / count
    np.testing.assert_allclose(law, np.pad(row / row.sum(), (0, count - size)), rtol=1e-5)


def test_one_seed_gives_one_answer():
    chain = random_chain(eg.MarkovChain, 200, 0.04)
    whole = chain.simulate(range(5001), paths=1000, rng=7, threads=1)
    with ThreadPoolExecutor(3) as pool:
        xr.testing.assert_equal(chain.simulate(np.arange(5001), 1000, 7, executor=pool), whole)
    as_sparse = eg.MarkovChain(sparse.csr_array(chain.matrix), start=chain.start)
    xr.testing.assert_equal(as_sparse.simulate([3, 10, 5000], 1, 7), whole.sel(time=[3, 10, 5000], path=[0]))
    xr.testing.assert_equal(
        chain.simulate(range(5, 900, 7), 3, 7), whole.isel(time=range(5, 900, 7), path=range(3))
    )
    assert len(np.unique(whole["state"].values, axis=0)) == 1000


def test_running_means_settle_within_the_error_bar():
    heads = (
        COIN.simulate(10_000, paths=4000, rng=2, keep="time_spent")["time_spent"].sel(state="heads") / 10_000
    )
    variance = float(COIN.long_run([1, 0])["variance"]) / 10_000
    assert abs(heads.mean() - 7 / 11) < 4.5 * np.sqrt(variance / 4000)
    assert abs(heads.var() / variance - 1) < 4.5 * np.sqrt(2 / 4000)
    assert abs(heads.var() / (28 / 121 / 10_000) - 1) > 4.5 * np.sqrt(
        2 / 4000
    )  # As if flips were independent.
    first = COIN.simulate(range(10_000), rng=2, labels=True)["state"]
    assert (first == "heads").mean() == heads[0]


def test_the_coin_s_walker_is_markov_only_with_its_last_flip():
    flips = COIN.simulate(range(30), paths=20_000, rng=3)["state"].values
    positions = np.cumsum(1 - 2 * flips.astype(int), axis=1)
    assert eg.MarkovChain.order_test(positions)["p_value"] < 1e-9
    assert eg.MarkovChain.order_test(2 * positions + flips)["p_value"] > 1e-3


@pytest.mark.parametrize("kind", [eg.MarkovChain, eg.ContinuousChain])
def test_stopped_paths_match_first_passage(kind):
    chain, count = random_chain(kind, 10, 0.5), 50_000
    paths = chain.simulate([3, 10**6], count, rng=4, until=[2, 7])
    exact = chain.first_passage([2, 7], 3)
    assert abs(paths["stop_time"].mean() - exact["mean"]) < 4.5 * stats.sem(paths["stop_time"])
    assert abs((paths["stop_time"] > 3).mean() - exact["survival"]) < 4.5 * 0.5 / count**0.5
    assert set(np.unique(paths["state"][:, 1])) == {2, 7}
    early = chain.simulate(3, count, rng=4, until=[2, 7], keep="time_spent")
    xr.testing.assert_equal(early["stop_time"], paths["stop_time"].where(paths["stop_time"] <= 3))
    np.testing.assert_allclose(early["time_spent"].sum("state"), 3)


def test_a_result_too_large_is_refused_at_once():
    with pytest.raises(ValueError, match="keep='summary'"):
        COIN.simulate(range(10**9), paths=10**6)


def test_a_chain_has_no_parameters_and_says_what_to_do():
    chain = eg.MarkovChain([[0.6, 0.4], [0.7, 0.3]])
    assert chain.with_params(**chain.params) is chain
    for call in (lambda: chain.with_params(p=0.5), lambda: chain.simulate(5, sweep={"p": [0.1, 0.2]})):
        with pytest.raises(eg.ModelError, match=r"no parameters.*Build a chain from each matrix"):
            call()
