"""The places of thresholds, against a search of every gap between the rows and against the truth."""

import numpy as np
import pandas as pd
import pytest

import ergode as eg


def stepping(mean, **params):
    return eg.DiscreteProcess({"x": 0.0}, {"x": f"Normal({mean}, s)"}, {**params, "s": 1.0})


STEP = stepping("a if x < c else b", a=1.0, b=-1.0, c=0.3)
CORNER = stepping("a*x + b*max(x - c, 0)", a=0.7, b=-1.2, c=0.3)


@pytest.mark.parametrize("start", [-0.5, 30.0])
def test_a_step_is_put_in_the_best_of_all_gaps(start):
    x = STEP.simulate(range(300), rng=1)["x"].values[0]
    ends = x[1:][x[:-1].argsort()]
    squares = np.array([cut * ends[:cut].var() + (299 - cut) * ends[cut:].var() for cut in range(10, 290)])
    exact = -299 / 2 * (np.log(2 * np.pi * squares / 299) + 1)
    assert STEP.with_params(c=start).fit({"x": x}).log_likelihood == pytest.approx(exact.max(), abs=1e-3)
    assert np.sort(exact)[-2] < exact.max() - 0.01


@pytest.mark.parametrize(("model", "free"), [(STEP, "c"), (CORNER, None)])
def test_intervals_cover_and_errors_match_the_scatter(model, free):
    count, paths = 40, model.simulate(range(300), paths=40, rng=1)
    fits = [model.with_params(c=-0.5).fit(paths.isel(path=path), free) for path in range(count)]
    found = pd.DataFrame([fit.params.loc["c"] for fit in fits])
    least = 0.95 - 3 * np.sqrt(0.95 * 0.05 / count)
    assert ((found.low <= 0.3) & (found.high >= 0.3)).mean() > least
    assert (abs(found.estimate - 0.3) < 2 * found.stderr).mean() > least
    assert (abs(found.estimate - 0.3) < found.stderr / 2).mean() < least


@pytest.mark.parametrize(("condition", "ends"), [("t < c", [59, 60]), ("t <= c", [60, 61])])
@pytest.mark.parametrize("start", [60.0, 41.3])
def test_an_interval_reaches_the_rows_on_both_sides_of_a_flat_step(condition, ends, start):
    model = stepping(f"a if {condition} else b", a=0.0, b=10.0, c=60.0)
    found = model.with_params(c=start).fit(model.simulate(range(200), rng=1)).params.loc["c"]
    assert [found.low, found.high] == ends


def test_the_interval_of_a_sharp_corner_stays_between_the_rows():
    model = stepping("b*max(t - c, 0)", b=5.0, c=60.5)
    found = model.fit(model.simulate(range(200), rng=1)).params.loc["c"]
    assert 60 < found.low < found.high < 61


def test_the_time_at_which_a_rate_changes():
    jumps = [eg.Jump("a if t < c else b", {"n": 1})]
    model = eg.Process({"n": 0}, {"a": 2.0, "b": 8.0, "c": 20.0}, jumps=jumps)
    found = model.with_params(c=41.3).fit(model.simulate(range(60), rng=1)).params
    assert (abs(found.estimate - [2, 8, 20]) < 4 * found.stderr).all()
    assert 41.3 - found.estimate["c"] > 10 * found.stderr["c"]


def test_a_corner_beyond_the_data_is_an_ordinary_parameter():
    model = stepping("max(c - x, 0)/2", c=30.0).with_params(s=0.5)
    x = model.simulate(range(210), rng=1)["x"].values[0, 10:]
    found, levels = model.with_params(c=10.0).fit({"x": x}).params.loc["c"], 2 * x[1:] + x[:-1]
    np.testing.assert_allclose([found.estimate, found.stderr], [levels.mean(), levels.std() / 199**0.5], 1e-3)


def test_no_row_between_a_start_and_its_negative_does_not_make_its_sign_immaterial():
    model = STEP.with_params(c=-0.5)
    x = model.simulate(range(300), rng=1)["x"].values[0]
    start = 0.75 * abs(x[1:-1]).min()
    found = model.with_params(c=start).fit({"x": np.append(1.5 * start, x[1:])}).params.loc["c"]
    assert abs(found.estimate + 0.5) < 4 * found.stderr < 0.5
