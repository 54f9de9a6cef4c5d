"""What `sample` makes of bounds and of many unknowns, and its results in ArviZ."""

import numpy as np
import pytest
from scipy import stats

import ergode as eg

PAIRS = [(None, None), (0, None), (None, 1), (-1, 2)]


def normal(x):
    return -x @ x / 2


def assert_truncated_means(result, pairs):
    table = eg.diagnostics.summary(result)
    low, high = np.array(pairs, float).T
    exact = stats.truncnorm.mean(np.nan_to_num(low, nan=-50), np.nan_to_num(high, nan=50))
    assert (abs(table["mean"] - exact) < 4.5 * table.mcse_mean).all()


@pytest.mark.parametrize("method", ["metropolis", "nuts", "gibbs"])
def test_each_entry_may_have_its_own_kind_of_bound(method):
    start = {"x": np.full(4, 0.5)}
    if method == "gibbs":
        result = eg.gibbs({"x": eg.Slice(normal, PAIRS)}, start, rng=1)
    else:
        result = eg.sample(normal, start, bounds={"x": PAIRS}, method=method, rng=1)
    assert_truncated_means(result, PAIRS)


@pytest.mark.parametrize("bounds", [[(0, 1), (2, 3)], ([0, 2], [1, 3])], ids=str)
def test_two_pairs_are_not_taken_for_two_sides(bounds):
    result = eg.sample(normal, {"x": [0.5, 2.5]}, bounds={"x": bounds}, rng=1)
    assert_truncated_means(result, [(0, 1), (2, 3)])


def test_bounds_that_can_be_read_in_two_ways_are_refused():
    with pytest.raises(ValueError, match="two ways"):
        eg.sample(normal, {"x": [0.5, 2.5]}, bounds={"x": [[0, 1], [2, 3]]})


def test_many_unknowns_go_to_nuts_and_stay_with_it():
    result = eg.sample(normal, {"x": np.zeros(60)}, draws=600, rng=1)
    assert result.attrs["method"] == "nuts"
    assert_truncated_means(result, [(None, None)] * 60)
    assert eg.sample(normal, result, draws=10)["posterior"].sizes["draw"] == 610


@pytest.mark.filterwarnings("ignore::ergode.errors.AccuracyWarning")
@pytest.mark.parametrize(
    "density",
    [
        lambda x: normal(x) if x[0] > 0 else -np.inf,
        lambda x: normal(x) + np.sqrt(x[0] - abs(x[0]) * np.sign(x[0])),
    ],
    ids=["a wall", "no gradient"],
)
def test_many_unknowns_stay_with_metropolis_if_nuts_would_fail(density):
    result = eg.sample(density, {"x": np.ones(60)}, draws=10, warmup=60, rng=1)
    assert result.attrs["method"] == "metropolis"


def test_one_bad_entry_among_many_good_ones_is_named():
    conditionals = {"x": "Normal(0*y, 1)", "y": "Normal(0.999*y, 1)"}
    with pytest.warns(eg.AccuracyWarning, match="y has an R-hat"):
        eg.gibbs(conditionals, {"x": np.zeros(40), "y": 0}, draws=300, warmup=10, rng=1)


def test_a_nan_that_warm_up_met_among_the_likely_points_is_reported():
    with pytest.raises(ValueError, match="NaN"):
        eg.sample("-x^2/2 + 0*sqrt(3 - x)", {"x": 0}, draws=1, chains=1, warmup=5000, rng=1)


@pytest.mark.parametrize("library", ["arviz", "arviz_stats"])
def test_arviz_opens_a_result(library):
    pytest.importorskip("arviz_base")
    arviz = pytest.importorskip(library)
    result = eg.sample(normal, {"x": [0, 0]}, method="nuts", draws=500, rng=1)
    # Before 1.0, which needs Python 3.12, ArviZ had a container of its own.
    opened = arviz.from_datatree(result) if library == "arviz" and arviz.__version__ < "1" else result
    theirs, ours = arviz.summary(opened, round_to="none"), eg.diagnostics.summary(result)
    columns = ["mean", "sd", "r_hat", "ess_bulk"]
    np.testing.assert_allclose(theirs[columns], ours[columns], rtol=0.03)
