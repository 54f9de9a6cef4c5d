"""Data that drive the state far into the tail of its law, and starts that dwarf the noise."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from scipy import stats

import ergode as eg

SHIFTED = np.random.default_rng(0).normal(3.0 * (np.arange(80) >= 40), 0.5)


def twins(hidden):
    """A linear model, and the same in a form that is not recognised."""
    return [eg.StateSpace(hidden, {"y": f"Normal(x{more}, 0.5)"}) for more in ("", " + 1e-12*x^2")]


@pytest.mark.parametrize(
    ("hidden", "y"),
    [
        (eg.DiscreteProcess({"x": eg.Normal(0, 1)}, {"x": "Normal(x + sin(t)/20, 0.06)"}), SHIFTED),
        (eg.Process({"x": 0.0}, {}, {"x": "-x/50"}, {"x": 0.06}), pd.Series(SHIFTED, np.arange(80) + 0.5)),
    ],
)
def test_a_shift_in_the_level_against_the_kalman_filter(hidden, y):
    linear, model = twins(hidden)
    for question in ("smooth", "filter"):
        exact, found = (getattr(each, question)(y, rng=1, quantiles=0.1) for each in (linear, model))
        assert found.attrs["method"] == "grid"
        assert found["log_likelihood"] == pytest.approx(float(exact["log_likelihood"]), abs=0.01)
        for name, limit in (("x_mean", 0.01), ("x_sd", 0.01), ("x_quantile", 0.1)):
            assert (abs(found[name] - exact[name]) < limit * exact["x_sd"]).all()
    blind = model.filter(y, 10_000, 1)
    assert blind["ess"].min() > 100 and blind["log_likelihood"] < exact["log_likelihood"] - 5


def test_particles_continue_from_a_grid():
    linear, model = twins(eg.DiscreteProcess({"x": eg.Normal(0, 1)}, {"x": "Normal(x, 0.06)"}))
    first, exact = model.filter(SHIFTED[:-1], rng=1), linear.filter(SHIFTED).isel(time=-1)
    xr.testing.assert_allclose(
        first["x_mean"], model.filter(SHIFTED[:-1], method="grid")["x_mean"], atol=1e-3
    )
    later = model.filter(SHIFTED[-1:], rng=1, after=first).isel(time=-1)
    assert abs(later["x_mean"] - exact["x_mean"]) < 4.5 * exact["x_sd"] / later["ess"] ** 0.5
    ahead, known = (each.forecast(SHIFTED, [90], rng=1) for each in (model, linear))
    assert abs(ahead["x_mean"] - known["x_mean"]) < 4.5 * known["x_sd"] / 100


def test_a_collapse_that_more_particles_mend_needs_no_grid():
    hidden = eg.DiscreteProcess({"x": eg.Normal(0, 1)}, {"x": "Normal(0, 1)"})
    model, y = eg.StateSpace(hidden, {"y": "Normal(x + 1e-12*x^2, 0.02)"}), [0.0, 3.0]
    with pytest.warns(eg.AccuracyWarning, match="collapsed"):
        model.filter(y, 10_000, 1)
    found = model.filter(y, rng=1)
    assert found.attrs["method"] == "bootstrap" and np.isfinite(found["ess"]).all()
    assert found["log_likelihood"] == pytest.approx(
        stats.norm.logpdf(y).sum(), abs=4.5 / found["ess"].min().item() ** 0.5
    )


def test_a_lag_that_no_grid_can_mend_is_flagged():
    steps = {"x": "Normal(x + z, 0.05)", "z": "Normal(0, 0.01)"}
    model = twins(eg.DiscreteProcess({"x": eg.Normal(0, 1), "z": 0.0}, steps))[1]
    with pytest.warns(eg.AccuracyWarning, match="From row 40 on, the data move faster"):
        model.log_likelihood(SHIFTED[:55], rng=1)
    assert model.filter(SHIFTED[:40], rng=1).attrs["particles"] == 10_000
    with pytest.raises(ValueError, match="No grid serves"):
        model.filter(SHIFTED, method="grid")


@pytest.mark.parametrize("sd", [1.0, 1e-2, 1e-5])
def test_a_trend_with_a_very_wide_start_against_least_squares(sd):
    hidden = eg.DiscreteProcess({"x": eg.Normal(0, 1e7), "slope": eg.Normal(0, 1e7)}, {"x": "x + slope"})
    model, times = eg.StateSpace(hidden, {"y": f"Normal(x, {sd})"}), np.arange(20)
    y = np.where(times == 1, np.nan, sd * SHIFTED[:20])
    design = np.column_stack([np.ones(20), times])
    seen = design[times != 1]
    line, covariance = np.linalg.lstsq(seen, y[times != 1])[0], sd**2 * np.linalg.inv(seen.T @ seen)
    found = model.smooth(y)
    np.testing.assert_allclose(found["x_mean"], design @ line, atol=1e-6 * sd)
    np.testing.assert_allclose(found["x_sd"] ** 2, np.diag(design @ covariance @ design.T), rtol=1e-6)
    np.testing.assert_allclose(model.filter(y)["covariance"][1, 1], covariance[1, 1], rtol=1e-6)


def test_a_square_root_with_an_unknown_rate_is_steered():
    state, domain = {"x": 2.0, "k": eg.Uniform(0.1, 3)}, {"x": eg.NonNegative()}
    hidden = eg.Process(state, {}, {"x": "k*(1 - x)"}, {"x": "0.5*sqrt(x)"}, domain=domain)
    model, y = eg.StateSpace(hidden, {"y": "Normal(x, 0.02)"}), pd.Series([1.3], [0.5])
    rates, ends = np.linspace(0.1, 3, 300)[:, None], np.linspace(1.2, 1.4, 41)
    scale = -(0.5**2) * np.expm1(-rates / 2) / (4 * rates)
    densities = stats.ncx2.pdf(ends, 4 * rates / 0.5**2, 2 * np.exp(-rates / 2) / scale, scale=scale)
    exact = np.log(np.trapezoid(densities.mean(axis=0) * stats.norm.pdf(1.3, ends, 0.02), ends))
    found, blind = (model.filter(y, rng=1, method=method) for method in (None, "bootstrap"))
    assert found["log_likelihood"] == pytest.approx(exact, abs=4.5 / found["ess"].item() ** 0.5)
    assert found["ess"].item() > 3 * blind["ess"].item()
