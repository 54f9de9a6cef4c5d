import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import ergode as eg
from ergode.api import statistics
from ergode.engine import runner
from ergode.engine.generator import key_from
from ergode.walks import ensemble

TABLES = {2: "saw_square.csv", 3: "saw_cubic.csv"}


@pytest.fixture(params=[2, 3])
def lattice(request, shared_data):
    return request.param, pd.read_csv(
        shared_data / "tables" / TABLES[request.param], dtype=str, nrows=25
    ).map(int)


def squared_distance(position, first=0, last=-1):
    return ((position[:, last] - position[:, first]) ** 2).sum(axis=1)


def assembled(steps, dim, paths, blocks):
    """Walks joined by pivots from blocks far smaller than usual, so that any fault in a joint shows."""
    rows = {
        "position": np.empty((paths, steps + 1, dim), np.int64),
        "squared_distance": np.empty((paths, 0), np.int64),
        "accepted": np.empty(paths, np.int64),
    }
    ensemble.fill_walks(key_from(1), blocks, 1, 0, paths, rows)
    return rows["position"]


def assert_self_avoiding(position):
    assert (position[:, 0] == 0).all()
    assert (abs(np.diff(position, axis=1)).sum(axis=2) == 1).all()
    codes = np.sort(position @ (1 << 20) ** np.arange(position.shape[2]), axis=1)
    assert (np.diff(codes, axis=1) != 0).all()


def frequencies(position):
    digits = np.diff(position, axis=1) @ np.arange(1, position.shape[2] + 1) + 3
    return np.unique(digits @ 7 ** np.arange(digits.shape[1]), return_counts=True)[1]


def test_counts_match_the_published_tables(lattice):
    dim, table = lattice
    for steps in (0, 1, 6, 7, 9, {2: 20, 3: 13}[dim]):
        counts = eg.count_self_avoiding_walks(steps, dim)
        np.testing.assert_array_equal(counts["walks"], table["walks"][: steps + 1])
        np.testing.assert_array_equal(counts["sum_squared_distance"], table["sum_r2"][: steps + 1])


def test_four_steps_give_the_uniform_answer_and_not_that_of_growing_a_walk():
    assert eg.count_self_avoiding_walks(4)["mean_squared_distance"][4] == 7.04
    squares = squared_distance(eg.self_avoiding_walk(4, paths=100_000, rng=1)["position"].values)
    assert abs(squares.mean() - 7.04) < 4.5 * stats.sem(squares)
    assert abs(squares.mean() - 6.7407) > 10 * stats.sem(squares)


@pytest.mark.parametrize("steps", [9, 17, 24])
def test_sampled_distances_match_the_tables(lattice, steps):
    dim, table = lattice
    exact = table["sum_r2"][steps] / table["walks"][steps]
    direct = squared_distance(eg.self_avoiding_walk(steps, dim, 100_000, rng=2)["position"].values)
    joined = squared_distance(assembled(steps, dim, 4000, blocks=4))
    chains = eg.self_avoiding_walk(steps, dim, 40, rng=3, draws=500)["squared_distance"].mean("draw").values
    for sample in (direct, joined, chains):
        assert abs(sample.mean() - exact) < 4.5 * stats.sem(sample)
    assert abs(direct.mean() - 1.02 * exact) > 4.5 * stats.sem(direct)


def test_every_walk_is_equally_likely(lattice):
    dim, table = lattice
    steps = {2: 10, 3: 7}[dim]  # Long enough to be made of two pieces.
    direct = eg.self_avoiding_walk(steps, dim, 20 * table["walks"][steps] // 2, rng=4)["position"].values
    short = {2: 5, 3: 3}[dim]
    for position, walks in [
        (direct, table["walks"][steps]),
        (assembled(short, dim, 20_000, 2), table["walks"][short]),
    ]:
        seen = frequencies(position)
        assert stats.chisquare(np.pad(seen, (0, walks - len(seen)))).pvalue > 1e-4


@pytest.mark.parametrize("dim", [2, 3])
def test_a_burnt_in_joint_matches_exact_walks_on_every_scale(dim):
    exact = eg.self_avoiding_walk(63, dim, 100_000, rng=5)["position"].values
    joined = assembled(63, dim, 15_000, blocks=2)
    for reach in (2, 4, 8, 16, 32):
        ours, theirs = (squared_distance(each, 32 - reach, 31 + reach) for each in (joined, exact))
        assert stats.ttest_ind(ours, theirs).pvalue > 1e-4
    # A joint that is not burnt in is about 5% too tight.
    assert stats.ttest_ind(0.95 * ours, theirs).pvalue < 1e-6


def test_long_walks_spread_as_the_three_halves_power_and_are_independent():
    short, long = (
        squared_distance(eg.self_avoiding_walk(n, paths=800, rng=n)["position"].values) for n in (200, 1600)
    )
    power = np.log(long.mean() / short.mean()) / np.log(8)
    stderr = np.hypot(stats.sem(long) / long.mean(), stats.sem(short) / short.mean()) / np.log(8)
    assert abs(power - 1.5) < 4.5 * stderr < 0.1
    assert abs(np.corrcoef(long[1:], long[:-1])[0, 1]) < 4.5 / np.sqrt(800)


@given(st.integers(0, 3000) | st.sampled_from([255, 256, 257, 511, 512, 1023, 1024]), st.sampled_from([2, 3]))
def test_walks_of_any_length_avoid_themselves(steps, dim):
    position = eg.self_avoiding_walk(steps, dim, paths=3, rng=steps)["position"]
    assert position.dims == ("path", "time", "axis")
    assert position.shape == (3, steps + 1, dim)
    assert_self_avoiding(position.values)


@pytest.mark.parametrize(("dim", "acceptance"), [(2, 0.105), (3, 0.275)])
def test_a_hundred_thousand_steps(dim, acceptance):
    walk = eg.self_avoiding_walk(1e5, dim, rng=6, draws=1000)
    assert_self_avoiding(walk["position"].values)
    assert walk["acceptance"].item() == pytest.approx(acceptance, abs=0.01)
    assert statistics.mean(walk["squared_distance"])["effective_size"] > 300


@pytest.mark.parametrize("steps", [40, 700])
def test_a_path_depends_only_on_the_seed_and_its_number(steps):
    paths = 140_000 // steps
    many = eg.self_avoiding_walk(steps, paths=paths, rng=7, threads=1)
    with ThreadPoolExecutor(3) as pool:
        xr.testing.assert_identical(many, eg.self_avoiding_walk(steps, paths=paths, rng=7, executor=pool))
    few = eg.self_avoiding_walk(steps, paths=2, rng=many.attrs["seed"], draws=3)
    xr.testing.assert_equal(few["position"], many["position"][:2])


def test_an_interrupt_stops_the_worker(monkeypatch):
    eg.self_avoiding_walk(10, draws=1)

    def interrupt(future, progress):
        time.sleep(0.05)
        raise KeyboardInterrupt

    monkeypatch.setattr(runner, "_wait", interrupt)
    with ThreadPoolExecutor(1) as pool:
        with pytest.raises(KeyboardInterrupt):
            eg.self_avoiding_walk(1000, draws=1, thin=10**9, executor=pool)
        assert pool.submit(int, 1).result(timeout=100) == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"steps": 10.5}, "steps must be a whole number"),
        ({"steps": -1}, "steps must be a whole number"),
        ({"steps": 10**9}, "at most"),
        ({"steps": 10**6, "paths": 10**7}, "GB of memory"),
        ({"steps": 5, "dim": 4}, "dim must be 2"),
        ({"steps": 5, "paths": 0}, "paths must be"),
        ({"steps": 5, "thin": 3}, "needs draws"),
        ({"steps": 0, "draws": 3}, "nowhere to pivot"),
    ],
)
def test_bad_arguments_are_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        eg.self_avoiding_walk(**arguments)


@pytest.mark.parametrize(("steps", "message"), [(2.5, "whole number"), (40, "up to 30 steps")])
def test_counts_that_cannot_be_made_are_refused(steps, message):
    with pytest.raises(ValueError, match=message):
        eg.count_self_avoiding_walks(steps)


@pytest.mark.parametrize("dim", [2, 3])
def test_the_longest_walks_on_a_grid_agree_with_the_shortest_on_a_tree(dim):
    most = {2: 510, 3: 254}[dim]
    grid, tree = (eg.self_avoiding_walk(steps, dim, 32, rng=steps, draws=300) for steps in (most, most + 1))
    for name, growth in (("squared_distance", (1 + 1 / most) ** 1.3), ("acceptance", 1)):
        short, long = (each[name].values.reshape(32, -1).mean(axis=1) for each in (grid, tree))
        assert abs(stats.ttest_ind(growth * short, long).statistic) < 4.5
