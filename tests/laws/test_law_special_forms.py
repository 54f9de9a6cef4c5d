"""Thresholds on draws, lattices, hidden drivers and laws that travel far, against closed forms."""

import numpy as np
import pytest
import xarray as xr
from scipy import stats

import ergode as eg

SWITCH = eg.Jump(1, {"s": "1 - 2*s"})


def distance(law, exact):
    centres, widths = law["x"].values, law["x_width"].values
    return np.abs(
        law.values * widths - exact.cdf(centres + widths / 2) + exact.cdf(centres - widths / 2)
    ).sum()


def test_a_jump_chosen_by_a_continuous_draw():
    law = eg.Process({"n": 0}, jumps=[eg.Jump(1, {"n": "1 if Uniform(0, 1) < 0.3 else -1"})]).evolve(1)[0]
    assert np.abs(law.values - stats.skellam(0.3, 0.7).pmf(law["n"])).sum() < 1e-7


def test_rounded_draws_in_a_jump_a_start_and_an_event():
    model = eg.Process(
        {"n": "100 if Uniform(0, 1) < 0.3 else 0"},
        jumps=[eg.Jump(1, {"n": "floor(Exponential(0.5))"})],
        events=[eg.Event(set={"n": "round(n*Uniform(0, 1))"}, at=0)],
    )
    assert model.evolve(1).ergode.mean().item() == pytest.approx(15 + 1 / np.expm1(0.5), rel=1e-7)


def test_two_sided_exponential_jumps():
    change = "Exponential(10) if Uniform(0, 1) < 0.3 else -Exponential(5)"
    law = eg.Process({"x": 0.0}, noise={"x": 0.2}, jumps=[eg.Jump(1, {"x": change})]).evolve(1)
    assert [law.ergode.mean().item(), law.ergode.var().item()] == pytest.approx([-0.11, 0.102], rel=1e-3)


@pytest.mark.parametrize("condition", ["abs(u - 0.37) < 0.005", "(u - 0.37)^2 < 0.005^2"])
def test_a_narrow_range_of_a_draw(condition):
    model = eg.DiscreteProcess({"n": 0}, {"n": f"n + (1 if {condition} else 0)"}, let={"u": eg.Uniform(0, 1)})
    assert model.evolve(1).ergode.mean().item() == pytest.approx(0.01, rel=1e-9)


def test_short_jumps_leave_a_given_grid():
    model = eg.Process({"x": 0.0}, jumps=[eg.Jump(1e6, {"x": "0.001 if Bernoulli(0.5) else -0.001"})])
    with pytest.warns(eg.AccuracyWarning, match="leaves the given grid"):
        law = model.evolve(1, grid={"x": (-1, 1, 10)})
    assert law.attrs["lost_mass"] == pytest.approx(1 - 4 / np.pi * np.exp(-(np.pi**2) / 8), abs=0.02)


@pytest.mark.parametrize("tick", [0.1, 0.25, 1.5])
def test_a_passage_on_a_lattice_ends_on_the_threshold(tick):
    walk = eg.Process({"x": 0.0}, jumps=[eg.Jump(1, {"x": tick}), eg.Jump(1, {"x": -tick})])
    assert walk.first_passage(f"abs(x) >= {3 * tick:g}")["mean"].item() == pytest.approx(4.5)
    on_grid = walk.first_passage(f"abs(x) >= {3 * tick:g}", grid={"x": (-5, 5, 50)})
    assert on_grid["mean"].item() == pytest.approx(4.5)


def test_a_start_inside_the_target_takes_no_time():
    assert eg.Process({"x": 1.0}, noise={"x": 1}).first_passage("x >= 1")["mean"] == 0


@pytest.mark.parametrize(("up", "down"), [("s", "1 - s"), ("3*s", "n > 0")])
def test_a_hidden_state_drives_a_count_away(up, down):
    model = eg.Process({"n": 0, "s": 0}, jumps=[SWITCH, eg.Jump(up, {"n": 1}), eg.Jump(down, {"n": -1})])
    with pytest.raises(ValueError, match="nothing draws 'n' back"):
        model.stationary()


def test_a_nearly_full_queue_with_bursts_still_settles():
    jumps = [SWITCH, eg.Jump("1.98*s", {"n": 1}), eg.Jump("n > 0", {"n": -1})]
    law = eg.Process({"n": 0, "s": 0}, jumps=jumps).stationary()
    assert law.sel(n=0).sum().item() == pytest.approx(0.01, rel=1e-6)


def test_the_work_in_a_queue_has_an_atom():
    jumps, domain = [eg.Jump(0.5, {"x": eg.Exponential(1)})], {"x": eg.Reflecting(0, None)}
    law = eg.Process({"x": 0.0}, drift={"x": -1}, jumps=jumps, domain=domain).stationary()
    assert law.ergode.expect(lambda x: x > 1).item() == pytest.approx(np.exp(-0.5) / 2, abs=2e-3)


def test_a_million_jumps():
    law = eg.Process({"n": 0}, jumps=[eg.Jump(1000, {"n": 1})]).evolve([0, 0.001, 1000])
    for row in law:
        assert np.abs(row.values - stats.poisson(1000 * row["time"].item()).pmf(row["n"])).sum() < 1e-7
    assert law.sum("n").values == pytest.approx(1)
    both = eg.Process({"n": 1}, jumps=[eg.Jump(1000, {"n": 2}), eg.Jump(3000, {"n": -2})]).evolve(10)
    assert [both.ergode.mean().item(), both.ergode.var().item()] == pytest.approx([-39_999, 160_000])


def test_a_count_that_travels_too_far_is_refused():
    with pytest.raises(ValueError, match="too far to follow"):
        eg.reactions({"0 -> n": 1e9, "n -> 0": 1}, state={"n": 0}).evolve(1)


@pytest.mark.parametrize(
    ("start", "drift", "noise", "exact"),
    [
        (0.0, 300, 1, stats.norm(300, 1)),
        (0.0, "200*t", 1, stats.norm(100, 1)),
        (100.0, "-x", 0.3, stats.norm(100 / np.e, 0.3 * np.sqrt((1 - np.exp(-2)) / 2))),
        (1.0, "x", "0.01*x", stats.lognorm(0.01, scale=np.exp(1 - 0.01**2 / 2))),
    ],
)
def test_a_narrow_law_that_travels_far(start, drift, noise, exact):
    law = eg.Process({"x": start}, drift={"x": drift}, noise={"x": noise}).evolve([0, 0.5, 1])
    assert distance(law[-1], exact) < 1e-3
    assert law.ergode.total().values == pytest.approx(1, abs=1e-4)


def test_a_travelling_law_still_meets_its_wall():
    model = eg.Process({"x": 0.0}, drift={"x": 25}, noise={"x": 1}, domain={"x": eg.Reflecting(None, 20)})
    assert model.evolve(2).ergode.mean().item() == pytest.approx(20 - 1 / 50, abs=1e-3)


def test_a_travelling_law_with_jumps():
    jumps = [eg.Jump(1, {"x": eg.Normal(1, 1)})]
    law = eg.Process({"x": 0.0}, drift={"x": 100}, noise={"x": 1}, jumps=jumps).evolve(1)
    assert [law.ergode.mean().item(), law.ergode.var().item()] == pytest.approx([101, 3], abs=3e-3)


@pytest.mark.parametrize("drift", [0, 1])
def test_a_law_is_shown_at_times_of_every_scale(drift):
    times = np.geomspace(0.01, 1e6, 5)
    law = eg.Process({"x": 0.0}, drift={"x": drift}, noise={"x": 1}).evolve(times)
    assert law.ergode.var().values == pytest.approx(times, rel=5e-3)


def test_a_long_run_from_where_the_drift_has_no_slope():
    law = eg.Process({"x": 0.0}, drift={"x": "4 - x^2"}, noise={"x": 0.3}).evolve(1e4)
    places = np.linspace(1, 3, 2001)
    weights = np.exp(2 * (4 * places - places**3 / 3) / 0.09)
    assert law.ergode.mean().item() == pytest.approx(np.average(places, weights=weights), abs=1e-4)


@pytest.mark.parametrize(("mean", "sd"), [(0, 0.03), (0.01, 0.002)])
def test_many_jumps_that_are_much_shorter_than_a_cell(mean, sd):
    law = eg.Process({"x": 0.0}, jumps=[eg.Jump(1000, {"x": eg.Normal(mean, sd)})]).evolve(1)
    assert law.ergode.mean().item() == pytest.approx(1000 * mean, abs=1e-3)
    assert law.ergode.var().item() == pytest.approx(1000 * (mean**2 + sd**2), rel=2e-3)


def test_labels_are_those_of_the_public_constructor():
    times, jumps = np.array([1.0, 2.0]), [eg.Jump("1 - n", {"n": 1})]
    law = eg.Process({"x": 0.0, "n": 0}, drift={"x": "n - x"}, noise={"x": 1}, jumps=jumps).evolve(times)
    times[0] = 0.0
    coordinates = {
        "time": [1.0, 2.0],
        "x": law["x"].values,
        "n": [0, 1],
        "x_width": ("x", law["x_width"].values),
    }
    public = xr.DataArray(law.values, coordinates, ("time", "x", "n"), "density", law.attrs)
    xr.testing.assert_identical(law, public)
    xr.testing.assert_identical(law.sel(time=2, n=1), public.sel(time=2, n=1))
    assert law.xindexes.keys() == public.xindexes.keys()
