import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import optimize, stats

import ergode as eg
from ergode import models


def process(start, step, **more):
    return eg.DiscreteProcess({"x": start}, {"x": step}, **more)


def distance(law, exact):
    """The L1 distance of a density from a SciPy law, over its cells."""
    centres, widths = law["x"].values, law["x_width"].values
    return abs(law.values * widths - exact.cdf(centres + widths / 2) + exact.cdf(centres - widths / 2)).sum()


def figures(passage):
    return [passage[name].item() for name in ("probability", "mean", "conditional_mean")]


def test_a_walk_is_binomial_at_every_step_with_true_zeros_between():
    law = models.biased_walk(0.3).evolve([0, 1, 10, 5000])
    assert law["time"].dtype == np.int64
    for row in law:
        ups = (row["x"] + row["time"]) / 2
        np.testing.assert_allclose(row, stats.binom(row["time"].item(), 0.3).pmf(ups), atol=1e-9)
        assert not row[ups % 1 != 0].any()


def test_a_walk_in_the_plane_returns_as_polya_counted():
    law = models.lattice_walk(2).evolve([4, 20]).sel(x=0, y=0)
    np.testing.assert_allclose(law, [(math.comb(n, n // 2) / 2**n) ** 2 for n in (4, 20)], rtol=1e-12)


def test_the_magic_coin_walker_drifts_by_three_elevenths_a_step():
    law = models.persistent_walk([[0.6, 0.4], [0.7, 0.3]]).evolve([1, 110])
    np.testing.assert_allclose(law.ergode.mean("x"), [3 / 11, 30], rtol=1e-7)


@given(st.floats(0.001, 0.999), st.floats(-3, 3))
def test_thresholds_on_continuous_draws_are_exact(p, level):
    law = process(0, "(Uniform(0, 1) < p) + 2*(Normal(1, 2) > c)", params={"p": p, "c": level}).evolve(1)
    above = stats.norm(1, 2).sf(level)
    np.testing.assert_allclose(
        law.sel(x=range(4))[0], np.outer([1 - above, above], [1 - p, p]).ravel(), atol=1e-12
    )


@pytest.mark.parametrize(
    ("step", "chances"),
    [
        ("Poisson(Gamma(2, 0.5))", stats.nbinom(2, 1 / 3).pmf),
        ("floor(x + Exponential(0.1))", lambda k: stats.geom(1 - math.exp(-0.1)).pmf(k + 1)),
    ],
)
def test_counts_made_from_continuous_draws(step, chances):
    law = process(0, step).evolve(1)[0]
    np.testing.assert_allclose(law, chances(law["x"]), atol=1e-8)


def test_polyas_urn_depends_on_time_and_is_uniform():
    law = process(0, "x + Bernoulli((x + 1)/(t + 2))").evolve([0, 10])
    np.testing.assert_allclose(law[1], 1 / 11, rtol=1e-12)


def test_evolving_twice_is_evolving_for_the_sum():
    for model in (
        models.biased_walk(),
        process(0, "x + Bernoulli(1/(t + 1))"),
        models.autoregressive(start=3.0),
    ):
        later = model.evolve(7, start=model.evolve(3), since=3).ergode
        direct = model.evolve(7).ergode
        np.testing.assert_allclose([later.mean(), later.var()], [direct.mean(), direct.var()], rtol=1e-3)


def test_stationary_laws_of_counts():
    thinned = process(0, "Binomial(x, 0.5) + Poisson(2)").stationary()
    np.testing.assert_allclose(thinned, stats.poisson(4).pmf(thinned["x"]), atol=1e-10)
    urn = process(0, "x + 1 - 2*Bernoulli(x/20)").stationary()  # It has the period 2.
    np.testing.assert_allclose(urn, stats.binom(20, 0.5).pmf(range(21)), rtol=1e-10)


def test_a_variable_can_settle_while_another_wanders():
    law = models.persistent_walk([[0.6, 0.4], [0.7, 0.3]]).stationary(variables="state")
    np.testing.assert_allclose(law, [7 / 11, 4 / 11])


@pytest.mark.parametrize(
    ("model", "until", "exact"),
    [
        (models.lattice_walk(), "x <= -3 or x >= 7", [1, 21, 21]),
        (models.lattice_walk(), "x >= 1", [1, np.inf, np.inf]),
        (models.lattice_walk(), "x >= 0", [1, 0, 0]),
        (models.biased_walk(0.6), "x >= 2", [1, 10, 10]),
        (models.biased_walk(0.4), "x >= 2", [4 / 9, np.inf, 10]),
        (models.bernoulli_process(1e-6), "n >= 3", [1, 3e6, 3e6]),
        (models.bernoulli_process(0.5), "n >= 2 or t >= 3", [1, 2.75, 2.75]),
        (process(0.0, "x + Uniform(0, 1)"), "x >= 1", [1, math.e, math.e]),
        (process(0.0, "x + Exponential(1)"), "x >= 3", [1, 4, 4]),
        (models.autoregressive(0.0), "x >= 4", [1, *[1 / stats.norm.sf(4)] * 2]),
    ],
)
def test_passages_with_known_answers(model, until, exact):
    found = figures(model.first_passage(until))
    np.testing.assert_allclose(found, exact, rtol=1e-9 if model.discrete else 1e-3, atol=1e-200)


def test_the_two_ways_out_are_told_apart():
    found = models.biased_walk(0.6).first_passage("abs(x) >= 2", range(5))
    np.testing.assert_allclose(found["exit_probability"].sel(exit=["lower", "upper"]), [4 / 13, 9 / 13])
    np.testing.assert_allclose(found["density"], [0, 0, 0.52, 0, 0.48 * 0.52], atol=1e-14)


def test_a_branching_process_dies_out_with_the_least_root():
    root = optimize.brentq(lambda q: math.exp(1.5 * (q - 1)) - q, 0, 0.9)
    found = process(1, "Poisson(1.5*x)").first_passage("x == 0", [0, 1, 2])
    assert figures(found)[:2] == [pytest.approx(root, rel=1e-9), np.inf]
    first = math.exp(-1.5)
    np.testing.assert_allclose(found["density"], [0, first, math.exp(1.5 * (first - 1)) - first], atol=1e-9)


def test_a_far_wall_makes_a_return_certain_and_an_open_question_is_flagged():
    walled = process(1, "x + 2*Bernoulli(0.501) - 1", domain={"x": eg.Reflecting(0, 100_000)})
    assert walled.first_passage("x <= 0")["probability"] == 1
    with pytest.warns(eg.AccuracyWarning):
        found = models.lattice_walk(2).first_passage("x == 1 and y == 0")
    assert found["probability"] + found.attrs["error"] == pytest.approx(1)


def test_a_symmetric_walk_survives_as_sparre_andersen_found():
    found = models.gaussian_walk().first_passage("x > 0", range(8))
    assert figures(found) == [1, np.inf, np.inf]
    np.testing.assert_allclose(found["survival"], [math.comb(2 * n, n) / 4**n for n in range(8)], atol=1e-3)


def test_a_walk_that_drifts_away_arrives_as_often_as_lundberg_says():
    root = optimize.brentq(lambda theta: math.exp(-2 * theta) - 1 + theta, 0.1, 1)
    found = process(0.0, "x + Exponential(1) - 2").first_passage("x > 1")
    assert figures(found)[:2] == [pytest.approx((1 - root) * math.exp(-root), rel=2e-3), np.inf]


@pytest.mark.parametrize(
    ("model", "steps", "exact"),
    [
        (models.autoregressive(0.9, start=2.0), 1, stats.norm(1.8, 1)),
        (models.autoregressive(0.9, start=2.0), 10, stats.norm(2 * 0.9**10, ((1 - 0.81**10) / 0.19) ** 0.5)),
        (models.autoregressive(-0.9, mu=100), None, stats.norm(100, 0.19**-0.5)),
        (models.gaussian_walk(), 2500, stats.norm(0, 50)),
        (process(0.0, "x + Uniform(0, 1)"), 2, stats.triang(0.5, 0, 2)),
        (process(1.0, "x*LogNormal(0, 0.2)"), 9, stats.lognorm(0.6)),
        (process(0.0, "x + Normal(t, 1)"), 4, stats.norm(6, 2)),
        (process(0.0, "x/2 + Normal(0, 0.6) + Normal(0, 0.8)"), None, stats.norm(0, 0.75**-0.5)),
        (process(0.0, "x + Normal(0.1, 0.3)", domain={"x": eg.Periodic(0, 1)}), None, stats.uniform()),
    ],
)
def test_densities_meet_the_tolerance(model, steps, exact):
    law = model.stationary() if steps is None else model.evolve(steps)[0]
    assert distance(law, exact) < 1e-3
    assert distance(law.assign_coords(x=law["x"] + 0.01 * exact.std()), exact) > 2e-3


def test_both_wells_of_a_bistable_map_are_found():
    law = process(-3.0, "3*tanh(x) + Normal(0, 0.35)").stationary()
    assert law.ergode.expect(lambda x: x > 0) == pytest.approx(0.5, abs=1e-3)


def test_paths_and_the_equation_agree_on_a_switching_autoregression():
    model = eg.DiscreteProcess(
        state={"x": eg.Normal(0, 1), "calm": 1},
        step={
            "x": "Normal(x/2, 1) if calm else Normal(x/2 + 3, 2)",
            "calm": "Bernoulli(0.9 if x < 1 else 0.4)",
        },
    )
    assert model.check([1, 6], rng=1)["agree"]


@pytest.mark.parametrize(
    ("ask", "message"),
    [
        (lambda: models.lattice_walk().evolve(2.5), "whole number of steps"),
        (lambda: models.lattice_walk().first_passage("x > 1", [0.5]), "whole number of steps"),
        (lambda: models.lattice_walk().stationary(), "no stationary law"),
        (lambda: models.persistent_walk().stationary(), "nothing depends on 'x'"),
        (lambda: models.gaussian_walk().stationary(), "no stationary law"),
        (lambda: process(0, "Poisson(1 + t)").stationary(), "depends on time"),
        (lambda: process(5, "Binomial(10, x/10)").stationary(), "several stationary laws"),
        (lambda: models.autoregressive([0.5, 0.2]).evolve(3), "one continuous variable"),
        (lambda: process(0.0, "Bernoulli(0.5) * floor(x + Normal(0, 1)) / 2").stationary(), "no density"),
        (lambda: process(0, "x + Bernoulli(0.5)/2").evolve(3), "no density"),
        (lambda: process(3, "x - 1 + Poisson(x - 3)").evolve(3), "x = 2.*Poisson's mean"),
    ],
)
def test_what_cannot_be_answered_is_refused(ask, message):
    with pytest.raises(ValueError, match=message):
        ask()


def test_wealth_that_is_multiplied_spreads_over_ten_decades():
    law = eg.DiscreteProcess({"wealth": 1.0}, {"wealth": "wealth*LogNormal(0, 0.5)"}).evolve(60)
    for share in (0.01, 0.5, 0.99):
        found = np.log(law.ergode.quantile(share).item())
        assert found == pytest.approx(stats.norm.ppf(share, scale=0.5 * np.sqrt(60)), abs=0.05)
