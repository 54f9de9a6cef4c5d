import math

import numpy as np
import pytest
from scipy import stats

import ergode as eg
from ergode import models

MAGIC_COIN = [[0.6, 0.4], [0.7, 0.3]]


def score(values, exact):
    return abs(np.mean(values) - exact) / stats.sem(values, axis=None)


@pytest.mark.parametrize("dim", [1, 2, 3, 5])
def test_a_lattice_walk_has_mean_squared_distance_n(dim):
    position = models.lattice_walk(dim).simulate(range(51), 20_000, rng=dim).to_dataarray().values
    moves = np.diff(position)
    assert position.dtype == np.int64
    assert (abs(moves).sum(axis=0) == 1).all()
    assert stats.chisquare([*(moves == 1).sum(axis=(1, 2)), *(moves == -1).sum(axis=(1, 2))]).pvalue > 1e-4
    for steps in (4, 50):
        squared = (position[:, :, steps] ** 2).sum(axis=0)
        assert score(squared, steps) < 4.5 < score(squared, 1.1 * steps)


def test_a_biased_walk_ruins_the_gambler_as_often_as_it_should():
    paths = models.biased_walk(0.45).simulate(10**6, 40_000, rng=1, until="x <= -4 or x >= 6")
    odds = 0.55 / 0.45
    wins = (1 - odds**4) / (1 - odds**10)
    assert score(paths["x"] == 6, wins) < 4.5 < score(paths["x"] == 6, 0.4)
    assert score(paths["stop_time"], (4 - 10 * wins) / 0.1) < 4.5


def test_a_biased_walk_on_a_lattice_drifts_along_each_axis():
    ends = models.biased_walk([0.4, 0.1, 0.2, 0.3]).simulate(100, 10_000, rng=2)
    assert score(ends["x"], 30) < 4.5
    assert score(ends["y"], -10) < 4.5


def test_a_walker_driven_by_the_magic_coin_drifts_and_is_markov_only_with_its_last_flip():
    paths = models.persistent_walk(MAGIC_COIN).simulate(range(101), 20_000, rng=3)
    assert score(paths["x"][:, 1], 3 / 11) < 4.5
    assert score(paths["x"][:, -1] / 100, 3 / 11) < 4.5 < score(paths["x"][:, -1] / 100, 0.26)
    up = paths["x"].diff("time").values == 1
    np.testing.assert_array_equal(up, paths["state"][:, 1:] == 0)
    # At one and the same position, the next step still depends on the last one, but on none before it.
    here = up[paths["x"][:, 4] == 0]
    assert score(here[here[:, 3], 4], 0.6) < 4.5 < score(here[~here[:, 3], 4], 0.6)
    for earlier in (True, False):
        assert score(up[:, 2:][(up[:, :-2] == earlier) & ~up[:, 1:-1]], 0.7) < 4.5


def test_a_persistent_walk_spreads_faster_by_its_correlation_time():
    ends = models.persistent_walk().simulate(200, 20_000, rng=4)["x"]
    assert score(ends**2, 3 * 200 - 4) < 4.5


def test_a_persistent_walk_takes_its_first_state_from_a_new_matrix():
    first = models.persistent_walk().with_params(matrix=MAGIC_COIN).simulate(0, 20_000, rng=3)["state"]
    assert score(first, 4 / 11) < 4.5 < score(first, 0.5)


def test_a_persistent_walk_takes_a_chain_and_vectors():
    turning = eg.MarkovChain(np.roll(np.eye(4), 1, axis=1), states=list("ENWS"))
    paths = models.persistent_walk(turning, [[1, 0], [0, 1], [-1, 0], [0, -1]], start=3).simulate(range(5))
    assert paths["x"].values.tolist() == [[0, 1, 1, 0, 0]]
    assert paths["y"].values.tolist() == [[0, 0, 1, 1, 0]]


def test_the_distance_of_a_gaussian_walk_in_the_plane_is_rayleigh():
    ends = models.gaussian_walk(2, sigma=0.5).simulate(9, 20_000, rng=5).isel(time=0)
    assert stats.kstest(np.hypot(ends["x"], ends["y"]), stats.rayleigh(scale=1.5).cdf).pvalue > 1e-4


def test_the_bernoulli_process_has_binomial_counts_and_geometric_waits():
    model = models.bernoulli_process(0.3)
    paths = model.simulate(range(9), 30_000, rng=6)
    np.testing.assert_array_equal(paths["x"].cumsum("time"), paths["n"])
    counts = np.bincount(np.minimum(paths["n"][:, -1], 6))
    expected = np.append(stats.binom(8, 0.3).pmf(range(6)), stats.binom(8, 0.3).sf(5))
    assert stats.chisquare(counts, 30_000 * expected).pvalue > 1e-4
    assert score(model.simulate(1000, 30_000, rng=7, until="n == 1")["stop_time"], 1 / 0.3) < 4.5


def test_an_autoregression_of_order_two_obeys_yule_and_walker():
    x = (
        models.autoregressive([0.5, 0.3], sigma=2, mu=10).simulate([200, 201, 202], 50_000, rng=8)["x"].values
        - 10
    )
    first = 0.5 / 0.7
    second = 0.5 * first + 0.3
    variance = 4 / (1 - 0.5 * first - 0.3 * second)
    for lag, correlation in enumerate([1, first, second]):
        assert score(x[:, 0] * x[:, lag], variance * correlation) < 4.5
    assert models.autoregressive([1, 1], sigma=0, start=[2, 1]).simulate(3)["x"] == 8


def test_heston_keeps_its_variance_positive_and_its_means():
    ends = models.heston(sigma=0.6, variance=0.09).simulate(1, 20_000, rng=9, dt=0.005)
    assert ends["v"].min() >= 0
    assert score(ends["v"], 0.04 + 0.05 * math.exp(-2)) < 4.5
    assert score(ends["s"], math.exp(0.05)) < 4.5
    assert np.corrcoef(ends["s"][:, 0], ends["v"][:, 0])[0, 1] < -0.3


def test_the_double_well_settles_to_its_boltzmann_law():
    x = models.double_well(barrier=0.5, sigma=1).simulate(30, 10_000, rng=10, dt=0.005)["x"][:, 0]
    grid = np.linspace(-3, 3, 2001)
    cumulative = np.exp(-((grid**2 - 1) ** 2)).cumsum()
    assert stats.kstest(x, lambda at: np.interp(at, grid, cumulative / cumulative[-1])).pvalue > 1e-4


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: models.lattice_walk(0), "dim must be"),
        (lambda: models.biased_walk([0.5, 0.3, 0.2]), "two for each axis"),
        (lambda: models.biased_walk(1.5).simulate(1), "Bernoulli's p"),
        (lambda: models.persistent_walk(moves=[1, 0, -1]), "each of the 2 states"),
        (lambda: models.persistent_walk(moves=[[1, 0], [1]]), "vectors of one length"),
        (lambda: models.persistent_walk(start=2), "count from 0 to 1"),
        (lambda: models.persistent_walk(np.eye(2)), "Give start"),
        (lambda: models.autoregressive([]), "one coefficient or a list"),
        (lambda: models.autoregressive([0.5, 0.2], start=[1]), "one for each of the 2"),
    ],
)
def test_bad_arguments_are_refused(make, message):
    with pytest.raises(ValueError, match=message):
        make()
