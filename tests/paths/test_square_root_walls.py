"""The default step beside a wall where the noise fades like a square root, against exact laws."""

import numpy as np
import pytest
from scipy import integrate, special, stats

import ergode as eg
from ergode.api.levels import form_for_levels
from ergode.api.payoffs import Payoff

WEEK = 1 / 52
POSITIVE = {"x": eg.NonNegative()}


def square_root_law(start, length, kappa, theta, sigma):
    scale = -(sigma**2) * np.expm1(-kappa * length) / (4 * kappa)
    return stats.ncx2(4 * kappa * theta / sigma**2, start * np.exp(-kappa * length) / scale + 1e-12, 0, scale)


def test_each_recorded_variance_has_its_transition_law():
    model = eg.models.heston(sigma=1.0)

    def fit_to_the_law(**options):
        v = model.simulate(np.arange(100) * WEEK, 200, rng=1, **options)["v"].values
        ranks = square_root_law(v[:, :-1], WEEK, 2, 0.04, 1).cdf(v[:, 1:])
        return stats.kstest(ranks.ravel(), "uniform").pvalue

    assert fit_to_the_law() > 1e-3
    assert fit_to_the_law(dt=WEEK / 4) < 1e-6


def test_a_put_on_a_price_whose_variance_is_often_near_0(near):
    def characteristic(u, kappa=0.5, theta=0.04, sigma=1.5, rho=-0.7):
        pull = kappa - 1j * rho * sigma * u
        root = np.sqrt(pull**2 + sigma**2 * (1j * u + u * u))
        ratio, kept = (pull - root) / (pull + root), np.exp(-root)
        level = kappa * (pull - root - 2 * np.log((1 - ratio * kept) / (1 - ratio)))
        return np.exp(theta / sigma**2 * (level + (pull - root) * (1 - kept) / (1 - ratio * kept)))

    area = integrate.quad(lambda u: characteristic(u - 0.5j).real / (u * u + 0.25), 0, 3000, limit=500)[0]
    price = eg.models.heston(mu=0, kappa=0.5, sigma=1.5).simulate(1, 20_000, rng=1)["s"]
    put = np.maximum(1 - price, 0)
    assert near(price, 1) and near(put, 1 - area / np.pi) and not near(put, 1.25 * (1 - area / np.pi))


def test_a_frequency_crowds_at_both_its_walls():
    model = eg.Process(
        {"x": 0.5},
        {},
        {"x": "0.1*(1 - x) - 0.2*x"},
        {"x": "sqrt(x*(1 - x))"},
        domain={"x": eg.Reflecting(0, 1)},
    )
    x = model.simulate(25, 4000, rng=1)["x"][:, 0]
    assert stats.kstest(x, stats.beta(0.2, 0.4).cdf).pvalue > 1e-3
    assert stats.kstest(x, stats.beta(0.25, 0.4).cdf).pvalue < 1e-6


def test_what_a_root_loses_another_variable_gains(near):
    model = eg.Process(
        {"a": 1.0, "b": 0.0},
        drift={"a": "-a", "b": "a"},
        noise={"a": {"w": "-sqrt(a)"}, "b": {"w": "sqrt(a)"}},
        domain={"a": eg.NonNegative()},
    )
    ends = model.simulate(1, 20_000, rng=1)
    np.testing.assert_allclose(ends.a + ends.b, 1, atol=1e-12)
    extinct = np.exp(-2 / np.expm1(1))
    assert near(ends.a == 0, extinct) and not near(ends.a == 0, 1.1 * extinct)


def test_correlated_roots_each_keep_their_law():
    drift, noise = {"x": "0.1 - x", "y": "0.05 - y"}, {"x": "sqrt(x)", "y": "sqrt(y)"}
    domain = dict.fromkeys("xy", eg.NonNegative())
    model = eg.Process({"x": 0.1, "y": 0.1}, {}, drift, noise, correlation={("x", "y"): 0.6}, domain=domain)
    ends = model.simulate(1, 5000, rng=1).isel(time=0)
    for name, theta in (("x", 0.1), ("y", 0.05)):
        assert stats.kstest(ends[name], square_root_law(0.1, 1, 1, theta, 1).cdf).pvalue > 1e-3
    assert np.corrcoef(ends.x, ends.y)[0, 1] > 0.2


VARIANCE = eg.Process(
    {"x": 0.04}, {"sigma": 1.0}, {"x": "2*(0.04 - x)"}, {"x": "sigma*sqrt(x)"}, domain=POSITIVE
)


def test_a_watched_root_keeps_its_law_beside_the_wall(near):
    x = VARIANCE.simulate(1, 10_000, rng=1, until="x >= 9")["x"]
    exact = square_root_law(0.04, 1, 2, 0.04, 1).cdf(1e-8)
    assert near(x < 1e-8, exact) and not near(x < 1e-8, 1.3 * exact)


@pytest.mark.parametrize("level", [0, 1e-6])
def test_the_time_at_which_a_root_meets_its_wall(near, level):
    below = special.hyperu(5, 0.16, 4 * level) if level else special.gamma(0.84) / special.gamma(5.84)
    exact = special.hyperu(5, 0.16, 0.16) / below
    ends = VARIANCE.simulate(1, 50_000, rng=1, until=f"x <= {level}")
    discount = np.exp(-10 * ends.stop_time.fillna(np.inf))
    assert near(discount, exact) and not near(discount, 1.04 * exact)


def test_a_wall_is_met_only_if_fellers_condition_fails():
    def share_stopped(sigma):
        ends = VARIANCE.with_params(sigma=sigma).simulate(10, 2000, rng=1, until="x <= 0")
        return ends.stop_time.notnull().mean()

    assert share_stopped(0.39) == 0 and share_stopped(0.45) > 0.5


def test_frequencies_that_share_their_noises_crowd_at_the_walls():
    noise = {
        "x": {"xy": "sqrt(x*y)", "xz": "sqrt(x*z)"},
        "y": {"xy": "-sqrt(x*y)", "yz": "sqrt(y*z)"},
        "z": {"xz": "-sqrt(x*z)", "yz": "-sqrt(y*z)"},
    }
    drift = {name: f"0.2 - 0.6*{name}" for name in noise}
    model = eg.Process(
        dict.fromkeys(noise, 1 / 3), {}, drift, noise, domain=dict.fromkeys(noise, eg.NonNegative())
    )
    ends = model.simulate(6, 4000, rng=1).isel(time=0)
    assert np.quantile(abs(ends.x + ends.y + ends.z - 1), 0.5) < 1e-12
    for name in noise:
        assert ends[name].min() > 0
        assert stats.kstest(ends[name], stats.beta(0.4, 0.8).cdf).pvalue > 1e-3
    assert stats.kstest(ends.x, stats.beta(0.48, 0.8).cdf).pvalue < 1e-6


@pytest.mark.parametrize(("power", "sigma"), [(0.5, 1), (0.75, 2)])
def test_a_power_whose_wall_the_drift_leaves(near, power, sigma):
    def density(x):
        pull = np.log(x) if power == 0.5 else x ** (1 - 2 * power) / (1 - 2 * power)
        return x ** (-2 * power) * np.exp(
            4 / sigma**2 * (0.04 * pull - x ** (2 - 2 * power) / (2 - 2 * power))
        )

    parts = (-100, np.log(1e-3)), (np.log(1e-3), 8)
    below, above = (integrate.quad(lambda u: density(np.exp(u)) * np.exp(u), *ends)[0] for ends in parts)
    params = {"power": power, "sigma": sigma}
    model = eg.Process({"x": 0.04}, params, {"x": "2*(0.04 - x)"}, {"x": "sigma*x^power"}, domain=POSITIVE)
    x, exact = model.simulate(4, 10_000, rng=1)["x"], below / (below + above)
    assert x.min() > 0 and near(x < 1e-3, exact) and not near(x < 1e-3, 1.3 * exact)


def test_a_drift_through_the_wall_is_still_an_error():
    model = eg.Process({"x": 0.1}, {}, {"x": "-0.1 - x^2"}, {"x": "sqrt(x)"}, domain={"x": eg.NonNegative()})
    with pytest.raises(eg.SimulationError, match="declared NonNegative"):
        model.simulate(2, 100, rng=1)


ELASTIC = eg.Process({"x": 1.0}, {"power": 0.5}, {"x": "-0.2*x"}, {"x": "x^power"}, domain=POSITIVE)


@pytest.mark.parametrize("power", [0.25, 0.5, 0.75, 0.9])
def test_a_constant_elasticity_has_its_law_at_the_wall_and_beside_it(near, power):
    exponent = 2 - 2 * power
    scale = exponent * np.expm1(0.6 * exponent) / 0.8
    x = ELASTIC.with_params(power=power).simulate(3, 50_000, rng=1)["x"]
    absorbed = stats.gamma(1 / exponent).sf(0.5 / scale)
    low = stats.ncx2(2 / exponent, (0.3 * np.exp(0.6)) ** exponent / scale).sf(1 / scale)
    assert near(x == 0, absorbed) and near(x < 0.3, low) and not near(x < 0.3, 1.03 * low)


def test_a_power_that_is_set_to_1_never_absorbs(near):
    x = ELASTIC.with_params(power=1.0).simulate(3, 20_000, rng=1)["x"]
    assert x.min() > 0 and near(np.log(x), -2.1)


def test_another_power_at_an_upper_wall(near):
    model = eg.Process({"x": 0.0}, noise={"x": "(1 - x)^0.75"}, domain={"x": eg.Reflecting(-np.inf, 1)})
    absorbed, exact = model.simulate(3, 100_000, rng=1)["x"] == 1, stats.gamma(2).sf(8 / 3)
    assert near(absorbed, exact) and not near(absorbed, 1.055 * exact)


@pytest.mark.parametrize(
    ("drift", "noise", "is_drawn"),
    [
        ("1 - x", "sqrt(max(x, 0))", True),
        ("1 - x", "sqrt(x + x^2)/(1 + x)", True),
        ("1 - x", "x^0.5", True),
        ("x*(1 - x)", "sqrt(x*sqrt(x))", True),
        ("1 - x", "x^0.75", True),
        ("1 - x", "x^0.25", False),
        ("-x", "sqrt(x^2)", False),
        ("-x", "x*sqrt(1 + x)", False),
        ("-x", "x^1.5", False),
    ],
)
def test_steps_are_drawn_only_where_their_law_is_known(drift, noise, is_drawn):
    model = eg.Process({"x": 1.0}, drift={"x": drift}, noise={"x": noise}, domain=POSITIVE)
    assert bool(model._form([model._system], None).roots) == is_drawn


def short_rate(accrual="x"):
    drift = {"x": "0.3*(0.04 - x)", "i": accrual}
    return eg.Process({"x": 0.03, "i": 0.0}, {}, drift, {"x": "0.3*sqrt(x)"}, domain=POSITIVE)


@pytest.mark.parametrize(
    ("formula", "accrual", "truncates"),
    [
        ("exp(-i)", "x", True),
        ("i > 0.3", "x/2", True),
        ("[max(x - 0.04, 0), min(0.1, x), x^2]", "x", True),
        ("x < 1e-5", "x", False),
        ("max(log(x), -20)", "x", False),
        ("1/(x + 1e-5)", "x", False),
        ("i", "1 if x < 1e-5 else 0", False),
    ],
)
def test_levels_truncate_unless_the_formula_looks_at_the_wall(formula, accrual, truncates):
    model = short_rate(accrual)
    equations = model._system.equations
    payoff = Payoff(formula, None, equations.scope, equations.variables)
    assert form_for_levels(model._form([model._system], None), payoff).truncates == truncates


def test_the_price_of_a_bond():
    root = np.sqrt(0.3**2 + 2 * 0.3**2)
    divisor = (root + 0.3) * np.expm1(10 * root) + 2 * root
    level = (2 * root * np.exp(5 * (0.3 + root)) / divisor) ** (2 * 0.04 / 0.3)
    found = short_rate().expect("exp(-i)", 10, atol=1e-3, rng=1)
    assert abs(found.value - level * np.exp(-0.06 * np.expm1(10 * root) / divisor)) < 4 * found.stderr


def test_the_chance_of_ending_beside_the_wall():
    found = short_rate().expect("x < 1e-5", 10, atol=2e-3, rng=1)
    assert abs(found.value - square_root_law(0.03, 10, 0.3, 0.04, 0.3).cdf(1e-5)) < 4 * found.stderr
