"""Separate modes and funnels under the default settings, and the coordinates that NUTS learns."""

import itertools
import sys
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal

import numpy as np
import pytest
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

import ergode as eg
from ergode.mcmc.patience import patiently


def assert_mean(values, exact):
    row = eg.diagnostics.summary(np.asarray(values, float)).iloc[0]
    assert abs(row["mean"] - exact) < 4.5 * row.mcse_mean


def twins(x, shape):
    distance, width, share = shape[0], shape[1], shape[2]
    far = np.log(share) - len(x) * np.log(width) - np.sum(((x + distance) / width) ** 2) / 2
    return np.logaddexp(np.log(1 - share) - np.sum((x - distance) ** 2) / 2, far)


def sample_twins(distance=10.0, width=0.5, share=0.3, start=None, **options):
    start = {"x": np.full(3, distance)} if start is None else start
    return eg.sample(twins, start, data={"shape": [distance, width, share]}, **{"rng": 1} | options)


@settings(derandomize=True, max_examples=4, deadline=None)
@given(st.floats(10, 1e4), st.floats(0.3, 3), st.floats(0.02, 0.98))
def test_modes_get_their_weights(distance, width, share):
    result = sample_twins(distance, width, share, draws=1000)
    far = result["posterior"]["x"].values[..., 0] < 0
    assert_mean(far, share)
    assert_mean(result["posterior"]["x"].var("x_dim_0", ddof=1), 1 - share + share * width**2)


def test_plain_metropolis_sees_one_mode():
    assert (sample_twins(method="metropolis", draws=1000)["posterior"]["x"] > 0).all()


def test_chains_leave_a_mode_that_does_not_matter():
    result = sample_twins(share=1 - 1e-15, draws=1000)
    assert (result["posterior"]["x"] < 0).all()


def test_a_jumping_run_continues_and_repeats_on_any_threads():
    whole, first = sample_twins(draws=1500), sample_twins(draws=1000)
    assert whole.attrs["method"] == "jumping" and set(np.unique(whole["sample_stats"]["mode"])) == {0, 1}
    xr.testing.assert_equal(sample_twins(start=first, draws=500), whole)
    with ThreadPoolExecutor(3) as pool:
        for result in pool.map(lambda threads: sample_twins(draws=1000, threads=threads), (1, 2, 2)):
            xr.testing.assert_equal(result, first)


def test_too_many_modes_are_reported():
    with pytest.warns(eg.AccuracyWarning) as caught:
        eg.sample("30*cos(x) - x^2/1e5", {"x": 0}, draws=200, rng=1)
    assert any("separate modes" in str(each.message) for each in caught)


def test_the_neck_of_a_funnel():
    result = eg.sample("-v^2/18 - 2*v - sum(x^2)*exp(-v)/2", {"v": 0, "x": np.ones(4)}, rng=1)
    assert_mean(result["posterior"]["v"] < -4, stats.norm.cdf(-4 / 3))


@pytest.mark.parametrize("size", [60, 240], ids=["a full matrix", "a few directions"])
def test_nuts_learns_a_narrow_direction(size):
    result = eg.sample(lambda x: -x @ x / 2 - 50 * x.sum() ** 2, {"x": np.zeros(size)}, rng=1)
    draws = result["posterior"]["x"].values
    assert_mean(draws.sum(axis=2) ** 2, size / (1 + 100 * size))
    assert_mean((draws[..., 0] - draws[..., 1]) ** 2, 2)
    # Paths that had to step across the narrow direction, or that missed their U-turn, would take hundreds.
    assert result["sample_stats"]["n_steps"].max() < 64


def mixture(mu, weight, y):
    first, second = (np.exp(-((y - centre) ** 2) / 2) for centre in mu)
    return np.sum(np.log(weight * first + (1 - weight) * second + 1e-300)) - mu @ mu / 200


def sample_mixture(start, **options):
    y = np.random.default_rng(0).normal(np.repeat([-4, 4], [30, 70]))
    first = {"mu": start, "weight": 0.5}
    return y, eg.sample(mixture, first, data={"y": y}, bounds={"weight": (0, 1)}, rng=1, **options)[
        "posterior"
    ]


@pytest.mark.parametrize("low", [0, 1])
def test_a_mixture_keeps_the_labelling_of_its_start(low):
    y, posterior = sample_mixture(np.roll([-1, 1], low))
    assert_mean(posterior["mu"][..., low], y[:30].sum() / 30.01)
    assert_mean(posterior["weight"], [31 / 102, 71 / 102][low])


def test_jumping_by_name_covers_every_labelling():
    assert_mean(sample_mixture([-1, 1], method="jumping")[1]["weight"], 0.5)


def test_swapped_modes_stay_where_they_are_no_mere_labels():
    y = np.random.default_rng(0).normal(9, 1, 60)

    def corners(a, b):
        return -np.sum(np.log1p((y - a * a) ** 2) + np.log1p((y - b * b) ** 2))

    posterior = eg.sample(corners, {"a": 3, "b": -3}, rng=1)["posterior"]
    assert_mean(posterior["a"] * posterior["b"] > 0, 0.5)
    shape = "log(exp(-(a - 5)^2 - (b + 5)^2) + exp(-(a + 5)^2 - (b - 5)^2))"
    assert_mean(eg.sample(shape, {"a": 5, "b": -5}, rng=1)["posterior"]["a"] > 0, 0.5)


def test_an_angle_stays_in_its_turn():
    with pytest.warns(eg.AccuracyWarning, match="only one"):
        assert_mean(eg.sample("50*cos(a - 1)", {"a": 1}, rng=1)["posterior"]["a"], 1)


def test_far_modes_get_jumps_among_many_unknowns():
    result = sample_twins(2.0, 1.0, start={"x": np.full(10, 2.0)})
    assert result.attrs["method"] == "jumping"
    assert_mean(result["posterior"]["x"].sum("x_dim_0") < 0, 0.3)


@pytest.mark.filterwarnings("ignore::ergode.SpeedWarning")
def test_scouts_give_up_where_a_solver_would_never_end():
    def density(x):
        steps = sum(1 for _ in range(int(Decimal(max(abs(x) - 300, 0)) * 10**15)))
        return steps - x * x / 2

    assert_mean(eg.sample(density, {"x": 0}, draws=500, rng=1)["posterior"]["x"] ** 2, 1)


@pytest.mark.filterwarnings("ignore::ergode.SpeedWarning")
def test_an_interpreted_density_gets_its_modes():
    result = eg.sample(lambda x: -((float(abs(Decimal(x))) - 9) ** 2), {"x": 9}, draws=500, rng=1)
    assert_mean(result["posterior"]["x"] > 0, 0.5)


def test_a_debugger_keeps_its_hook_while_calls_are_counted():
    seen, earlier = set(), sys.gettrace()

    def endless():
        return sum(1 for _ in itertools.count())

    sys.settrace(lambda frame, *_: seen.add(frame.f_code.co_name))
    try:
        assert patiently(lambda: None, endless) is None
    finally:
        sys.settrace(earlier)
    assert "endless" in seen and sys.getprofile() is None


@pytest.mark.parametrize(
    ("density", "start"),
    [
        ("logaddexp(log(0.3) + logpdf(Poisson(5), k), log(0.7) + logpdf(Poisson(500), k))", {"k": 5}),
        ("where(k < 100, log(0.3/100) - (x - 30)^2, log(0.7/900) - (x + 30)^2)", {"k": 5, "x": 30}),
    ],
)
def test_modes_of_a_discrete_unknown(density, start):
    result = eg.sample(density, start, discrete="k", bounds={"k": (0, 999)}, rng=1)
    assert_mean(result["posterior"]["k"] < 100, 0.3)


def test_a_short_warm_up_finds_the_far_mode():
    assert_mean(sample_twins(warmup=60)["posterior"]["x"][..., 0] < 0, 0.3)


def test_nuts_gives_way_to_jumps_between_modes_that_both_matter():
    result = sample_twins(5.0, 1.0, 0.9, start={"x": np.full(52, 5.0)}, draws=500)
    assert_mean(result["posterior"]["x"][..., 0] < 0, 0.9)


def test_a_mode_into_which_warm_up_flings_a_few_chains_gets_its_weight():
    def density(a, x):
        modes = np.logaddexp(np.log(0.25) - (a - 8) ** 2 / 2, np.log(1.5) - 2 * (a + 8) ** 2)
        return modes - np.sum(x**2) / 2

    result = eg.sample(density, {"a": 8.0, "x": np.ones(55)}, draws=300, rng=1)
    assert result.attrs["method"] == "jumping"
    assert_mean(result["posterior"]["a"] < 0, 0.75)


def test_among_hundreds_of_unknowns_a_light_mode_is_left():
    def density(x, handicap):
        return np.logaddexp(-np.sum((x - 5) ** 2) / 2 - handicap, -np.sum((x - 25) ** 2) / 2)

    start = {"x": np.full(210, 5.0)}
    assert_mean(eg.sample(density, start, data={"handicap": 60}, rng=1)["posterior"]["x"][..., 0], 25)
    assert_mean(eg.sample(density, start, data={"handicap": -60}, rng=1)["posterior"]["x"][..., 0], 5)


def triplets(x, centres, shares):
    first, second, third = (np.log(shares[at]) - np.sum((x - centres[at]) ** 2) / 2 for at in range(3))
    return np.logaddexp(np.logaddexp(first, second), third)


def sample_triplets(size, distance, start=None, **options):
    centres = np.random.default_rng(0).normal(0, distance / (2 * size) ** 0.5, (3, size))
    data = {"centres": centres, "shares": [0.2, 0.3, 0.5]}
    result = eg.sample(triplets, {"x": centres[0]} if start is None else start, data=data, rng=1, **options)
    gaps = np.square(result["posterior"]["x"].values[..., None, :] - centres).sum(axis=-1)
    return result, gaps.argmin(axis=-1), gaps.min(axis=-1)


@pytest.mark.parametrize(("size", "distance"), [(30, 11), (210, 11), (210, 1000)])
def test_near_and_far_modes_among_many_unknowns(size, distance):
    _, nearest, squares = sample_triplets(size, distance)
    assert_mean(nearest == 0, 0.2)
    assert_mean(nearest == 1, 0.3)
    assert_mean(squares, size)


@pytest.mark.filterwarnings("ignore::ergode.AccuracyWarning")
def test_a_run_that_jumps_among_hundreds_of_unknowns_continues(tmp_path):
    whole, first = (sample_triplets(210, 50, draws=draws)[0] for draws in (30, 20))
    eg.save(first, tmp_path / "first.nc")
    xr.testing.assert_equal(sample_triplets(210, 50, eg.load(tmp_path / "first.nc"), draws=10)[0], whole)


def test_modes_of_unlike_widths_behind_a_wall():
    def density(x):
        return np.where(abs(x[0]) < 6, twins(x, [5, 0.7, 0.6]), -np.inf)

    result = eg.sample(density, {"x": np.full(102, 5.0)}, draws=200, rng=1)
    masses = 0.4 * stats.norm.cdf(1), 0.6 * stats.norm.cdf(1 / 0.7)
    assert_mean(result["posterior"]["x"][..., 0] < 0, masses[1] / sum(masses))


def test_a_mode_that_chains_cannot_jump_to_is_reported():
    def density(x):
        corner = np.sum(np.log(0.5) + np.where(x < 9, 8 * (x - 9), 0) - np.logaddexp(0, 8 * (x - 11)))
        return np.logaddexp(corner, -np.sum(np.logaddexp(x + 30, -x - 30)) - len(x) * np.log(np.pi / 2))

    with pytest.warns(eg.AccuracyWarning, match="another mode"):
        eg.sample(density, {"x": np.full(120, 10.0)}, draws=300, rng=1)


def test_a_mixture_of_many_unknowns_keeps_its_labelling():
    y = np.random.default_rng(0).normal(np.repeat([-1, 1], [15, 25])[:, None], 1, (40, 52))

    def density(a, b, w):
        first, second = (-np.sum((y - each) ** 2, axis=1) / 2 for each in (a, b))
        return np.sum(np.logaddexp(np.log(w) + first, np.log(1 - w) + second)) - (a @ a + b @ b) / 8

    start = {"a": -np.ones(52), "b": np.ones(52), "w": 0.5}
    assert_mean(eg.sample(density, start, bounds={"w": (0, 1)}, rng=1)["posterior"]["w"], 16 / 42)
