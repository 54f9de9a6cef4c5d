"""Evolving and stationary laws against closed forms."""

import numpy as np
import pytest
import xarray as xr
from scipy import stats

import ergode as eg
from ergode.laws.axes import Axis, End
from ergode.laws.marching import Accuracy, March
from ergode.laws.model import Model
from ergode.laws.space import Scheme
from ergode.laws.starts import starting

OU = eg.Process(state={"x": 2.0}, drift={"x": "-x"}, noise={"x": 1})


def ou_at(time):
    return stats.norm(2 * np.exp(-time), np.sqrt((1 - np.exp(-2 * time)) / 2))


def error_of(law, cdf, name="x"):
    """The L1 distance between the probabilities of the cells and the true ones."""
    centres, widths = law[name].values, law[f"{name}_width"].values
    return np.abs(law.values * widths - cdf(centres + widths / 2) + cdf(centres - widths / 2)).sum()


def assert_matches(law, cdf, name="x"):
    assert law.values.min() >= 0
    assert error_of(law, cdf, name) < min(1e-3, 2 * law.attrs["error"] + 1e-5)


def test_wiener_process_from_a_later_origin():
    wiener = eg.Process(state={"x": 3.0}, noise={"x": 1})
    law = wiener.evolve([2.01, 3, 7], since=2)
    for time in law["time"].values:
        assert_matches(law.sel(time=time), stats.norm(3, np.sqrt(time - 2)).cdf)
    found = law.sel(time=3).ergode.expect(lambda x: np.exp(0.8j * x))
    assert complex(found) == pytest.approx(np.exp(2.4j - 0.32), abs=1e-3)
    assert error_of(law.sel(time=3), stats.norm(3, 1.01).cdf) > 5e-3


def test_ornstein_uhlenbeck_early_late_and_stationary():
    law = OU.evolve([0, 0.01, 1, 1000])
    assert law.dims == ("time", "x")
    assert float(law.ergode.mean()[0]) == pytest.approx(2, abs=1e-9)
    for time in (0.01, 1, 1000):
        assert_matches(law.sel(time=time), ou_at(time).cdf)
    assert float(law.ergode.var()[-1]) == pytest.approx(0.5, rel=1e-3)
    assert_matches(OU.stationary(), ou_at(np.inf).cdf)


@pytest.mark.parametrize(("centre", "scale", "time"), [(1e9, 0.1, 1e-6), (0, 1e-12, 1e9), (-5e3, 1e7, 1)])
def test_any_scale_and_offset(centre, scale, time):
    params = {"c": centre, "tau": time, "s": scale / time**0.5}
    model = eg.Process({"x": "c"}, params, drift={"x": "(c - x)/tau"}, noise={"x": "s"})
    assert_matches(model.evolve(time)[0], stats.norm(centre, scale * ou_at(1).std()).cdf)
    assert_matches(model.stationary(), stats.norm(centre, scale * 0.5**0.5).cdf)


def test_a_stationary_law_far_from_the_start():
    model = eg.Process({"x": 0.0}, drift={"x": "500 - x"}, noise={"x": 0.1})
    assert_matches(model.stationary(), stats.norm(500, 0.1 * 0.5**0.5).cdf)


@pytest.mark.parametrize(("calculus", "mean"), [("ito", 1.0), ("stratonovich", 1.648721)])
def test_geometric_brownian_motion(calculus, mean):
    law = eg.Process({"x": 1.0}, noise={"x": "x"}, calculus=calculus).evolve(1)[0]
    assert float(law.ergode.mean()) == pytest.approx(mean, rel=2e-4)
    assert_matches(law, stats.lognorm(1, scale=mean * np.exp(-0.5)).cdf)


def test_a_law_over_twenty_orders_of_magnitude_gets_uneven_cells():
    law = eg.Process({"x": 100.0}, noise={"x": "2*x"}).evolve(5)[0]
    assert_matches(law, stats.lognorm(2 * 5**0.5, scale=100 * np.exp(-10)).cdf)


@pytest.mark.parametrize("domain", [{"x": eg.NonNegative()}, None])
def test_cir_with_an_infinite_density_at_zero(domain):
    cir = eg.Process({"x": 0.04}, drift={"x": "0.5*(0.04 - x)"}, noise={"x": "0.4*sqrt(x)"}, domain=domain)
    law, scale = cir.evolve(1)[0], 0.08 * (1 - np.exp(-0.5))
    assert law["x"].min() > 0
    assert_matches(law, stats.ncx2(0.5, 0.04 * np.exp(-0.5) / scale, scale=scale).cdf)
    assert float(law.ergode.mean()) == pytest.approx(0.04, rel=1e-3)
    assert float(law.ergode.var()) == pytest.approx(0.00404557, rel=1e-3)
    assert_matches(cir.stationary(), stats.gamma(0.25, scale=0.16).cdf)


def poisson_mixture(rate, component):
    return lambda x: sum(stats.poisson.pmf(count, rate) * component(count).cdf(x) for count in range(30))


def test_merton():
    jump = eg.Jump(1, {"s": "s*(exp(Normal(-0.1, 0.15)) - 1)"})
    law = eg.Process({"s": 100.0}, drift={"s": "0.05*s"}, noise={"s": "0.2*s"}, jumps=[jump]).evolve(1)[0]
    exact = poisson_mixture(
        1, lambda n: stats.lognorm(np.sqrt(0.04 + n * 0.15**2), scale=100 * np.exp(0.03 - 0.1 * n))
    )
    assert_matches(law, exact, "s")


def test_brownian_motion_with_unit_jumps():
    law = eg.Process({"x": 0.0}, noise={"x": 1}, jumps=[eg.Jump(2, {"x": 1})]).evolve(1)[0]
    assert_matches(law, poisson_mixture(2, stats.norm))
    assert [float(law.ergode.mean()), float(law.ergode.var())] == pytest.approx([2, 3], rel=1e-3)


def test_compound_poisson_keeps_its_atom():
    law = eg.Process({"x": 0.0}, jumps=[eg.Jump(2, {"x": eg.Exponential(1)})]).evolve(0.5)[0]
    below = float((law * law["x_width"]).sel(x=slice(None, 0.5)).sum())
    exact = np.exp(-1) + sum(stats.poisson.pmf(n, 1) * stats.gamma.cdf(0.5, n) for n in range(1, 20))
    assert below == pytest.approx(exact, abs=3e-3)
    assert [float(law.ergode.mean()), float(law.ergode.var())] == pytest.approx([1, 2], rel=3e-3)


def test_a_telegraph_switch_drives_a_variable_to_a_beta_law():
    jumps = [eg.Jump("2*(1 - g)", {"g": 1}), eg.Jump("3*g", {"g": -1})]
    gene = eg.Process({"g": 0, "x": 0.0}, drift={"x": "g - x"}, jumps=jumps)
    assert_matches(gene.stationary().ergode.marginal("x"), stats.beta(2, 3).cdf)
    means = gene.evolve(2).ergode.moments()
    assert float(means["g_mean"][0]) == pytest.approx(0.4 * (1 - np.exp(-10)), rel=1e-4)
    assert float(means["x_mean"][0]) == pytest.approx(0.4 - 0.5 * np.exp(-2) + 0.1 * np.exp(-10), rel=1e-3)


def test_drift_and_noise_that_depend_on_time():
    law = eg.Process({"x": 0.0}, drift={"x": "3*cos(t)"}, noise={"x": "1 + t"}).evolve(1)[0]
    assert_matches(law, stats.norm(3 * np.sin(1), np.sqrt(7 / 3)).cdf)


def test_a_brief_pulse_and_a_table_are_not_stepped_over():
    params = {"push": eg.Table([0, 1], [0, 2], kind="step")}
    model = eg.Process({"x": 0.0}, params, drift={"x": "push + 1000*(0.5 < t < 0.501)"}, noise={"x": 1})
    assert_matches(model.evolve(2)[0], stats.norm(3, 2**0.5).cdf)


def test_an_event_sets_variables_and_parameters_and_results_come_after_it():
    event = eg.Event({"x": "x + 3", "k": 0.5}, at=1)
    law = eg.Process({"x": 2.0}, {"k": 1}, drift={"x": "-k*x"}, noise={"x": 1}, events=[event]).evolve([1, 2])
    mean, variance = ou_at(1).mean() + 3, ou_at(1).var()
    assert_matches(law[0], stats.norm(mean, variance**0.5).cdf)
    assert_matches(law[1], stats.norm(mean * np.exp(-0.5), np.sqrt(1 + (variance - 1) / np.e)).cdf)


def test_chapman_kolmogorov():
    well = eg.Process({"x": -1.0}, drift={"x": "x - x^3"}, noise={"x": 0.7}, jumps=[eg.Jump(0.5, {"x": 0.4})])
    grid = {"x": (-3.5, 4, 300)}
    whole, halves = well.evolve(1.5, grid), well.evolve(1, grid, start=well.evolve(0.5))
    assert np.abs(whole.values - halves.values).sum() * 0.025 < 1e-3
    assert np.abs(whole.values - well.evolve(1, grid).values).sum() * 0.025 > 0.05


def test_starts_from_a_distribution_and_from_a_density():
    wiener = eg.Process({"x": eg.Normal(1, 2)}, noise={"x": 1})
    assert_matches(wiener.evolve([0, 5])[0], stats.norm(1, 2).cdf)
    points = np.linspace(-4, 6, 1001)
    start = xr.DataArray(stats.norm.pdf(points, 1, 0.5), {"x": points})
    assert_matches(wiener.evolve(0.75, start=start)[0], stats.norm(1, 1).cdf)


def test_second_order_in_the_cells():
    def pointwise_error(cells):
        law = OU.evolve(1, {"x": (-4, 5, cells)})[0]
        return np.abs(law - ou_at(1).pdf(law["x"])).sum() * 9 / cells

    cells = np.array([128, 256, 512])
    assert np.polyfit(np.log(cells), np.log([pointwise_error(each) for each in cells]), 1)[
        0
    ] == pytest.approx(-2, abs=0.1)


@pytest.mark.parametrize("signed", [True, False])
def test_each_scheme_converges_at_second_order_before_extrapolation(signed):
    def error(cells):
        axis, scheme = Axis.between(np.linspace(-4, 5, cells + 1), (End.OPEN, End.OPEN)), Scheme(signed)
        start = starting(Model(OU._system, ["x"]), [axis], Scheme(signed=True), None)
        march = March(start, 0.0, scheme, Accuracy(1e-9, 1e-9), {})
        list(march.through(np.array([1.0])))
        return np.abs(march.held.masses - np.diff(ou_at(1).cdf(axis.edges))).sum()

    assert np.log2(error(200) / error(400)) == pytest.approx(2, abs=0.1)


def test_the_tolerance_is_met():
    law = OU.evolve(1, tolerance=1e-6)[0]
    assert error_of(law, ou_at(1).cdf) < law.attrs["error"] < 2e-6


def test_drift_into_a_wall_on_twenty_cells():
    model = eg.Process({"x": 0.5}, drift={"x": -1}, noise={"x": 0.02**0.5}, domain={"x": eg.Reflecting(0, 1)})
    law = model.stationary({"x": (0, 1, 20)})
    assert law.min() >= 0
    assert float(law[0]) / 20 == pytest.approx(0.993262, abs=1e-6)
    assert model.evolve([0.3, 5], {"x": (0, 1, 20)}).min() >= 0


@pytest.mark.parametrize(("calculus", "mean"), [("ito", 0.442695), ("stratonovich", 0.471405)])
def test_noise_that_varies_between_walls(calculus, mean):
    walls = {"x": eg.Reflecting(0, 1)}
    law = eg.Process({"x": 0.5}, noise={"x": "sqrt(1 + x)"}, domain=walls, calculus=calculus).stationary()
    assert float(law.ergode.mean()) == pytest.approx(mean, abs=1e-5)


def test_a_circle():
    model = eg.Process(
        {"x": 3.0}, drift={"x": "-sin(x)"}, noise={"x": 1}, domain={"x": eg.Periodic("-pi", "pi")}
    )
    assert_matches(model.stationary(), stats.vonmises(2).cdf)
    assert_matches(model.evolve(60)[0], stats.vonmises(2).cdf)


def test_heavy_tails():
    assert_matches(
        eg.Process({"x": 0.0}, drift={"x": "-x/(1 + x^2)"}, noise={"x": 1}).stationary(), stats.cauchy.cdf
    )


@pytest.mark.parametrize("extra", [{}, {"y": "-y"}])
def test_both_wells_across_forty_kt(extra):
    state, noise = {"x": -1.0, **dict.fromkeys(extra, 0.0)}, {"x": "sqrt(0.5/40)", **dict.fromkeys(extra, 1)}
    law = eg.Process(state, drift={"x": "x - x^3", **extra}, noise=noise).stationary()
    assert float(law.ergode.expect(lambda x: x > 0)) == pytest.approx(0.5, abs=1e-3)


def covariance_of(law):
    return np.array([[float(law.ergode.cov(first, second)) for first in law.dims] for second in law.dims])


def test_two_independent_noises():
    law = eg.Process({"x": 0.0, "y": 0.0}, noise={"x": 1, "y": 2}).evolve(1)[0]
    np.testing.assert_allclose(covariance_of(law), np.diag([1, 4]), rtol=3e-3, atol=1e-4)


def test_strongly_correlated_noise_over_a_short_time():
    drift, noise = {"x": "1 - x*y", "y": "sin(x)"}, {"x": "1 + y^2", "y": 0.5}
    model = eg.Process({"x": 1.0, "y": 2.0}, drift=drift, noise=noise, correlation={("x", "y"): -0.95})
    law, step = model.evolve(1e-6)[0], 1e-6
    assert law.min() >= 0
    shift = [float(law.ergode.mean("x")) - 1, float(law.ergode.mean("y")) - 2]
    np.testing.assert_allclose(np.array(shift) / step, [-1, np.sin(1)], rtol=0.2)
    np.testing.assert_allclose(covariance_of(law) / step, [[25, -2.375], [-2.375, 0.25]], rtol=3e-3)


@pytest.mark.parametrize("grid", [None, {"x": (-6, 6, 100), "v": (-6, 6, 100)}])
def test_a_weakly_damped_oscillator(grid):
    model = eg.Process({"x": 0.0, "v": 0.0}, drift={"x": "v", "v": "-x - 0.1*v"}, noise={"v": "sqrt(0.2)"})
    np.testing.assert_allclose(covariance_of(model.stationary(grid)), np.eye(2), atol=3e-3)


def test_three_dimensions():
    model = eg.Process(
        dict.fromkeys("xyz", 2.0), drift={each: f"-{each}" for each in "xyz"}, noise=dict.fromkeys("xyz", 1)
    )
    assert error_of(model.evolve(1, tolerance=0.02).ergode.marginal("z")[0], ou_at(1).cdf, "z") < 5e-3


def test_a_drift_that_is_steep_or_has_a_pole():
    steep = eg.Process({"x": 0.0}, drift={"x": "-sinh(x)"}, noise={"x": 1}).stationary()
    assert_matches(steep, lambda x: stats.geninvgauss(0, 2).cdf(np.exp(x)))
    radius = eg.Process({"x": 1.0}, drift={"x": "1/x - x"}, noise={"x": 1}).stationary()
    assert_matches(radius, stats.maxwell(scale=0.5**0.5).cdf)
