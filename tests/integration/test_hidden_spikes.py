"""Spikes that no sample would hit and no slope leads to, and peaks with heavy tails."""

import math
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import special

import ergode as eg

UNIT, LINE = (0, 1), (-math.inf, math.inf)
ROOT_PI = math.sqrt(math.pi)


def assert_found(found, exact):
    assert found.converged and abs(found.value - exact) < 4.5 * found.stderr < 0.01 * abs(exact)


@pytest.mark.parametrize(
    ("formula", "bounds", "exact"),
    [
        (
            "exp(-100*sum((x - 0.5)^2)) + 1e8*exp(-1e6*sum((x - 0.45)^2))",
            [UNIT] * 4,
            2 * (math.pi / 100) ** 2,
        ),
        (
            "exp(-x^2 - y^2) * (1 + 1e7*exp(-1e14*(x - 1)^2))",
            {"x": LINE, "y": LINE},
            math.pi + math.pi / math.e,
        ),
        ("exp(-1e8*sum((x - 0.3)^2))", [UNIT] * 4, (math.pi / 1e8) ** 2),
        ("1 + 1e-8/pi/(1e-16 + (x - 0.3)^2)", {"x": UNIT}, 2 - 1e-8 / math.pi / 0.21),
        ("1 + 1e10*(sum((x - 0.3)^2) < 1e-10)", [UNIT] * 2, 1 + math.pi),
        ("1e8 if 0.3 < x < 0.3 + 1e-8 else 1", {"x": UNIT}, 2),
        ("exp(-x^2) + 1e-8/pi/(1e-16 + (x - 1)^2)", {"x": LINE}, ROOT_PI + 1),
        ("1 + 1e8*(abs(x - 0.3) < 5e-5)*(abs(y - 0.8) < 5e-5)", {"x": UNIT, "y": UNIT}, 2),
        ("1 + 1e8*exp(-1e8*(x - 0.3)^2)*exp(-1e8*(y - 0.8)^2)", {"x": UNIT, "y": UNIT}, 1 + math.pi),
        ("1 + 1e9*exp(-1e9*x)", {"x": UNIT}, 2),
        ("1 - 1e7*exp(-1e14*(x - 0.3)^2)", {"x": UNIT}, 1 - ROOT_PI),
        ("(1 - exp(-1e8*x^2)) / x^2", {"x": LINE}, 2e4 * ROOT_PI),
        ("prod(1/(1 + (x - 20)^2)) + prod(1/(1 + (x + 20)^2))", [LINE] * 4, 2 * math.pi**4),
    ],
)
def test_the_spike_counts(formula, bounds, exact):
    assert_found(eg.integrate(formula, bounds, rng=1), exact)


def test_more_spikes_than_can_have_a_layer_each():
    formula, centres = "1 + sum(1e7*exp(-1e18*(x - c)^2))", np.linspace(0.1, 0.9, 70)
    assert_found(eg.integrate(formula, {"x": UNIT}, params={"c": centres}, rng=1), 1 + 0.7 * ROOT_PI)


def test_many_spikes_under_one_logarithm():
    formula, centres = "log(1 + sum(1e7*exp(-1e18*(x - c)^2)))", np.linspace(0.1, 0.9, 70)
    found = eg.integrate(formula, {"x": UNIT}, params={"c": centres}, log=True, rng=1)
    assert_found(found, math.log(1 + 0.7 * ROOT_PI))


def test_a_likelihood_that_is_flat_away_from_the_data():
    y = np.random.default_rng(0).normal(37, 1e-4, 70)

    def logarithm(m):
        return np.sum(np.log(1e-3 + np.exp(-(((y - m) / 1e-4) ** 2) / 2)))

    grid, step = np.linspace(37 - 1e-3, 37 + 1e-3, 1001, retstep=True)
    exact = special.logsumexp([logarithm(m) for m in grid]) + math.log(step)
    assert_found(eg.integrate(logarithm, {"m": (-100, 100)}, log=True, rng=1), exact)


def bell(x, centre, width):
    """Of integral 1, in a form that only Python can run."""
    return special.voigt_profile(x - centre, width, 0)


@pytest.mark.filterwarnings("ignore::ergode.SpeedWarning")
@pytest.mark.parametrize(
    ("function", "bounds", "exact"),
    [
        (lambda x: 2 * x + bell(x, 0.31, 2e-5), {"x": UNIT}, 2),
        (lambda x: 2 * x + special.voigt_profile(x - 0.31, 0, 1e-10), {"x": UNIT}, 2),
        (lambda x: bell(x, 0, 1) + bell(x, 1.1, 2e-4), {"x": LINE}, 2),
        (lambda x, y: 1 + bell(x - y, -0.2, 5e-4) * bell(x + y, 0.8, 1e-2), [UNIT] * 2, 1.5),
        (lambda x: 1 + bell(30 * x % 1, 0.4, 6e-4), {"x": UNIT}, 2),
        ("1 + (1 - tanh((x - 0.3)/3e-6)) * (1 + tanh((x - 0.3)/3e-6)) / 6e-6", {"x": UNIT}, 2),
    ],
    ids=["on a slope", "heavy tails", "on a peak", "diagonal", "many", "traced"],
)
def test_a_spike_that_only_its_tails_reveal(function, bounds, exact):
    assert_found(eg.integrate(function, bounds, rng=1), exact)


@pytest.mark.filterwarnings("ignore::ergode.SpeedWarning")
def test_side_lobes_are_not_spikes():
    found = eg.integrate(lambda x: (np.sinc(x) + 0 * bell(x, 0, 1)) ** 2, {"x": LINE}, rng=1)
    assert_found(found, 1)
    assert "peaks" not in found.details


def test_even_points_do_miss_it():
    assert eg.integrate("1 + 1e9*exp(-1e18*(x - 0.3)^2)", {"x": UNIT}, method="sobol", rng=1).value < 1.01


@pytest.mark.parametrize(
    ("logarithm", "exact"),
    [
        (lambda x: np.log(np.exp(-x @ x) + 1e16 * np.exp(-1e8 * np.sum((x - 1) ** 2))), 2 * math.pi**2),
        (
            lambda x: np.logaddexp(-np.log1p((x - 20) ** 2).sum(), -np.log1p((x + 20) ** 2).sum()),
            2 * math.pi**4,
        ),
    ],
    ids=["a spike", "heavy tails"],
)
def test_on_the_log_scale(logarithm, exact):
    assert_found(eg.integrate(logarithm, [LINE] * 4, log=True, rng=1), math.log(exact))


def test_the_terms_of_a_likelihood_are_not_spikes():
    y = np.array([-21, -20.5, -19, 19.5, 20, 21.5])

    def logarithm(m):
        return np.sum(np.log(np.exp(-((y - m[0]) ** 2)) + np.exp(-((y - m[1]) ** 2)) + 1e-300))

    found = eg.integrate(logarithm, [(-25, 25)] * 2, log=True, rng=1)
    assert_found(found, math.log(2 * math.pi / 3) - 3 * y[:3].var() - 3 * y[3:].var())
    assert found.details.get("peaks", 0) <= 2


def spike_on_a_slope(centre, decades, seed=1):
    formula = "[2*x[0], 1] + [1, 0] * exp(-sum(((x - c)/w)^2)) / (pi * w^2)"
    return eg.integrate(formula, [UNIT] * 2, params={"c": centre, "w": 10.0**-decades}, rng=seed)


@settings(derandomize=True, max_examples=25, deadline=None)
@given(st.tuples(st.floats(0.1, 0.9), st.floats(0.1, 0.9)), st.floats(2, 9))
def test_a_spike_anywhere_of_any_width(centre, decades):
    found = spike_on_a_slope(centre, decades)
    assert (abs(found.value - [2, 1]) <= 5 * found.stderr + 1e-9).all() and found.converged


def test_threads_that_call_at_once_get_their_own_answers():
    def value(seed):
        return spike_on_a_slope((0.3, 0.6), 3 + seed, seed).value.tolist()

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(value, range(4))) == [value(seed) for seed in range(4)]
