"""Integrands with several narrow peaks, of which a trained map alone would find one."""

import math

import numpy as np
import pytest

import ergode as eg

UNIT, LINE = (0, 1), (-math.inf, math.inf)
TWINS = "exp(-sum((x - 5)^2)/2) + share*exp(-sum((x + 5)^2)/2)"
ONE = (2 * math.pi) ** 2


@pytest.mark.parametrize(
    ("formula", "bounds", "exact"),
    [
        ("exp(-100*sum((x - 1/3)^2)) + exp(-100*sum((x - 2/3)^2))", [UNIT] * 9, 2 * (math.pi / 100) ** 4.5),
        ("exp(-sum(x^2)/2) + exp(-sum((x - 30)^2)/2)", [LINE] * 2, 4 * math.pi),
        ("exp(-x^2) + exp(-(x - 1000)^2)", {"x": LINE}, 2 * math.pi**0.5),
        ("exp(-100*sum(x)) + exp(-100*sum(1 - x))", [UNIT] * 6, 2e-12),
    ],
)
def test_both_peaks_count(formula, bounds, exact):
    found = eg.integrate(formula, bounds, rng=1)
    assert abs(found.value - exact) < 4.5 * found.stderr <= 4.5e-3 * found.value
    assert found.converged and found.details["peaks"] >= 1 and found.stopped == "rtol"


@pytest.mark.parametrize("lines", [10, 13, 23, 50])
def test_every_line_of_a_grating_counts(lines):
    formula, params = "1e5*exp(-1e10*sin(lines*pi*x)^2)", {"lines": lines}
    found = eg.integrate(formula, {"x": (0.0031, 1.0031)}, params=params, rng=1)
    assert abs(found.value - math.pi**-0.5) < 4.5 * found.stderr < found.value / lines / 2


@pytest.mark.parametrize("share", [1.0, 1e-3, -0.9])
def test_the_tolerance_is_of_the_sum(share):
    found = eg.integrate(TWINS, [LINE] * 4, params={"share": share}, rtol=2e-4, rng=1)
    assert abs(found.value - (1 + share) * ONE) < 4.5 * found.stderr <= 9e-4 * found.value


def by_transfer_matrix(axes, ends, tilt):
    x, step = np.linspace(*np.clip(ends, -3, 3), 301, retstep=True)
    site, link = step * np.exp(tilt * x - 5 * (x**2 - 1) ** 2), np.exp(-10 * (x - x[:, None]) ** 2)
    return (np.linalg.matrix_power(site[:, None] * link, axes - 1) @ site).sum()


@pytest.mark.parametrize(
    ("ends", "tilt", "log"),
    [
        ((-3, 3), 0.0, False),
        ((-3, 3), 0.1, False),
        (LINE, 0.0, True),
        pytest.param((-30, 30), 0.0, False, id="every start underflows"),
        pytest.param((-1.8, 9), 0.0, False, id="every start climbs the same peak"),
    ],
)
def test_peaks_count_when_even_points_lie_far_below_the_saddle(ends, tilt, log):
    energy = "tilt*sum(x) - sum(5*(x^2 - 1)^2) - 10*sum((x[1:] - x[:-1])^2)"
    formula = energy if log else f"exp({energy})"
    found = eg.integrate(formula, [ends] * 6, params={"tilt": tilt}, log=log, rtol=5e-3, rng=1)
    exact = by_transfer_matrix(6, ends, tilt)
    assert abs(found.value - (math.log(exact) if log else exact)) < 4.5 * found.stderr
    assert found.converged and found.details["peaks"] == 2


def test_logarithms_regions_and_budgets():
    def mixture(x):
        return np.logaddexp(-np.sum((x - 50) ** 2) / 2, -np.sum((x + 5) ** 2) / 2) - 1e4

    found = eg.integrate(
        mixture, [LINE] * 4, where="x[0] > 50 or x[1] < -5", log=True, evaluations=10**6, rng=1
    )
    assert abs(found.value - (math.log(ONE) - 1e4)) < 4.5 * found.stderr < 0.01
    assert found.evaluations <= 10**6


def test_many_peaks_count():
    centres = np.random.default_rng(0).uniform(0.1, 0.9, (70, 6))

    def peaks(x):
        return np.sum(np.exp(-3000 * np.sum((x - centres) ** 2, axis=1)))

    found = eg.integrate(peaks, [UNIT] * 6, rtol=0.02, rng=1)
    assert abs(found.value - 70 * (math.pi / 3000) ** 3) < 4.5 * found.stderr < 0.1 * found.value
    found = eg.integrate(lambda x: np.log(peaks(x)), [UNIT] * 6, log=True, rng=1)
    assert abs(found.value - math.log(70 * (math.pi / 3000) ** 3)) < 4.5 * found.stderr < 0.005


def test_an_integral_that_converges_only_by_cancelling():
    with pytest.warns(eg.AccuracyWarning, match="integral of the magnitude"):
        assert eg.integrate("sin(x)/x", {"x": (0, math.inf)}, rng=1).stderr == math.inf


def test_a_function_of_a_number_over_a_list_of_one_range():
    assert eg.integrate(lambda x: math.exp(x), [UNIT], rng=1).value == pytest.approx(math.e - 1, rel=1e-4)


def test_an_exhausted_budget_is_reported_for_the_whole():
    with pytest.warns(eg.AccuracyWarning, match="budget ran out"):
        found = eg.integrate(TWINS, [LINE] * 4, params={"share": 1.0}, rtol=1e-9, evaluations=10**6, rng=1)
    assert f"{found.evaluations:,}" in found.notes[0] and found.stopped == "budget"
