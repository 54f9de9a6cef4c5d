"""Models on which a plain grid or a plain set of states goes wrong, against closed forms."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from scipy import integrate, linalg, stats
from threadpoolctl import threadpool_info

import ergode as eg


def cell_masses(law, cdf):
    centres, widths = law["x"].values, law["x_width"].values
    return law.values.ravel() * widths, cdf(centres + widths / 2) - cdf(centres - widths / 2)


@pytest.mark.parametrize(("reserve", "income"), [(10, 1.5), (40, 1.5)])
def test_ruin_is_within_its_reported_error(reserve, income):
    claims = eg.Jump(1, {"x": "-Exponential(1)"})
    found = eg.Process({"x": float(reserve)}, drift={"x": income}, jumps=[claims]).first_passage("x < 0")
    exact = np.exp(-(1 - 1 / income) * reserve) / income
    assert abs(found["probability"] / exact - 1) <= found.attrs["error"] < 1e-3


@pytest.mark.parametrize(
    ("start", "up", "down", "until"),
    [(1.0, "x", "-x/2", "x >= 4 or x <= 0.25"), (0.0, "pi", "-pi", "abs(x) >= 2*pi")],
)
def test_any_lattice_ends_on_its_threshold(start, up, down, until):
    walk = eg.Process({"x": start}, jumps=[eg.Jump(1, {"x": up}), eg.Jump(1, {"x": down})])
    assert walk.first_passage(until)["mean"].item() == pytest.approx(2)


def test_a_price_that_may_halve_for_ever():
    walk = eg.Process({"x": 1.0}, jumps=[eg.Jump(1, {"x": "x"}), eg.Jump(2, {"x": "-x/2"})])
    assert walk.first_passage("x >= 4")["probability"].item() == pytest.approx(0.25)


def test_an_atom_against_a_wall_over_time():
    jumps, domain = [eg.Jump(0.5, {"x": eg.Exponential(1)})], {"x": eg.Reflecting(0, None)}
    law = eg.Process({"x": 0.0}, drift={"x": -1}, jumps=jumps, domain=domain).evolve(100)
    assert law.attrs["blurred_error"] < 1e-3
    assert law.ergode.mean().item() == pytest.approx(1, abs=6e-3)


def test_shot_noise_reaches_its_gamma_law():
    law = eg.Process({"x": 0.0}, drift={"x": "-x"}, jumps=[eg.Jump(2, {"x": eg.Exponential(1)})]).evolve(
        [1, 20]
    )
    assert np.abs(np.subtract(*cell_masses(law[-1], stats.gamma(2).cdf))).sum() < 5e-3


def test_reflected_jumps_settle_evenly():
    jumps, domain = [eg.Jump(1, {"x": eg.Normal(0, 0.3)})], {"x": eg.Reflecting(0, 1)}
    np.testing.assert_allclose(eg.Process({"x": 0.5}, jumps=jumps, domain=domain).stationary(), 1, atol=1e-3)


def test_a_rate_that_would_be_negative_where_no_path_goes():
    law = eg.Process({"x": 1.0}, drift={"x": 1}, jumps=[eg.Jump("x", {"x": "-x/2"})]).stationary()
    assert law.ergode.expect(lambda x: x**2).item() == pytest.approx(2, rel=1e-3)


def test_jumps_cross_the_point_where_the_noise_dies():
    jumps = [eg.Jump(1, {"x": eg.Normal(0, 1)})]
    law = eg.Process({"x": 1.0}, drift={"x": "-x"}, noise={"x": "0.3*x"}, jumps=jumps).stationary()
    assert [law.ergode.mean().item(), law.ergode.var().item()] == pytest.approx([0, 1 / 1.91], abs=1e-3)


def test_a_washboard_that_tilts_away():
    found = eg.Process({"x": 0.0}, drift={"x": "sin(3*x) - 0.25"}, noise={"x": 1}).first_passage("x >= 1")
    places = np.linspace(-60, 1, 61_001)
    scale = integrate.cumulative_trapezoid(np.exp(places / 2 + 2 * np.cos(3 * places) / 3), places, initial=0)
    assert found["probability"].item() == pytest.approx(scale[60_000] / scale[-1], rel=1e-3)


def test_an_oscillator_early_and_late():
    model = eg.Process({"x": 1.0, "v": 0.0}, drift={"x": "v", "v": "-x - 0.2*v"}, noise={"v": 0.5})
    marginal, drift, noise = (
        model.evolve([1, 30]).ergode.marginal("x"),
        [[0, 1], [-1, -0.2]],
        np.diag([0, 0.25]),
    )
    for row in marginal:
        flow = linalg.expm(np.array(drift) * row["time"].item())
        variance = linalg.solve_continuous_lyapunov(drift, flow @ noise @ flow.T - noise)[0, 0]
        assert np.abs(np.subtract(*cell_masses(row, stats.norm(flow[0, 0], variance**0.5).cdf))).sum() < 1e-3


def test_a_short_pulse_in_a_long_run():
    law = eg.Process({"n": 0}, jumps=[eg.Jump("1 + 100*exp(-((t - 5)/0.01)^2)", {"n": 1})]).evolve(10)[0]
    assert np.abs(law - stats.poisson(10 + np.pi**0.5).pmf(law["n"])).sum() < 1e-7


def test_two_seasonal_counts():
    jumps = [
        eg.Jump(rate, {name: step}) for name in "ab" for rate, step in (("30*(1 + sin(t))", 1), (name, -1))
    ]
    law = eg.Process({"a": 0, "b": 0}, jumps=jumps).evolve(3, variables=["a", "b"])[0].ergode.marginal("a")
    exact = stats.poisson(30 * (1 - np.exp(-3)) + 15 * (np.sin(3) - np.cos(3) + np.exp(-3)))
    assert np.abs(law - exact.pmf(law["a"])).sum() < 1e-7


def test_one_threshold_on_two_draws():
    law = eg.DiscreteProcess({"n": 0}, {"n": "n + (Uniform(0, 1) + Uniform(0, 1) < 0.7)"}).evolve(1)
    assert law.ergode.mean().item() == pytest.approx(0.245, abs=1e-8)


def test_a_large_epidemic_in_steps_is_sure_to_end():
    cases = {"cases": "Binomial(S, 1 - 0.98^I)"}
    epidemic = eg.DiscreteProcess({"S": 109, "I": 1}, {"S": "S - cases", "I": "cases"}, let=cases)
    assert epidemic.first_passage("I == 0")["probability"] == 1


@pytest.mark.parametrize(("scale", "offset", "unit"), [(1e-12, 0, 1e12), (1e12, 0, 1e-12), (1, 1e9, 1)])
def test_extreme_scales(scale, offset, unit):
    drift, noise = {"x": f"({offset} - x)/{unit}"}, {"x": scale / unit**0.5}
    law = eg.Process({"x": offset + 2.0 * scale}, drift=drift, noise=noise).evolve(unit)
    exact = stats.norm(offset + 2 * scale / np.e, scale * np.sqrt((1 - np.exp(-2)) / 2))
    assert np.abs(np.subtract(*cell_masses(law, exact.cdf))).sum() < 1e-4


@pytest.mark.parametrize(
    "parts", [{"noise": {"x": 1, "x_width": 2}}, {"jumps": [eg.Jump(1, {"x": 1, "x_width": 2})]}]
)
def test_a_variable_named_like_the_widths_of_another(parts):
    moments = eg.Process({"x": 0, "x_width": 0}, **parts).evolve(1).ergode.moments()
    assert [moments["x_sd"].item(), moments["x_width_sd"].item()] == pytest.approx([1, 2], rel=1e-3)


def test_calls_from_several_threads():
    model = eg.Process({"x": 1.0}, drift={"x": "sin(t) - x"}, noise={"x": 1})
    alone, before = model.evolve(1), threadpool_info()
    with ThreadPoolExecutor(4) as pool:
        assert all(each.equals(alone) for each in pool.map(model.evolve, [1] * 6))
    assert threadpool_info() == before


def test_a_washboard_without_tilt_takes_for_ever():
    found = eg.Process({"x": 0.0}, drift={"x": "sin(3*x)"}, noise={"x": 1}).first_passage("x >= 1")
    assert [found["probability"], found["mean"]] == [1, np.inf]


def test_a_rare_escape_after_the_last_event():
    parts = {"drift": {"x": "x - x^3"}, "noise": {"x": 0.16}}
    plain = eg.Process({"x": -1.0}, **parts).first_passage("x >= 1")["mean"].item()
    kicked = eg.Process({"x": -1.0}, events=[eg.Event({"x": -1.1}, at=1)], **parts).first_passage("x >= 1")
    assert kicked["mean"].item() == pytest.approx(plain, rel=2e-3)


def relaxing(names, start):
    return eg.Process(
        dict.fromkeys(names, start), drift={each: f"-{each}" for each in names}, noise=dict.fromkeys(names, 1)
    )


@pytest.mark.parametrize("names", ["xy", "xyz"])
def test_a_point_start_is_shown_beside_much_later_laws(names):
    law = relaxing(names, 1.0).evolve([0, 0.5, 1])
    assert law.attrs["error"] < 1e-3
    np.testing.assert_allclose(law.ergode.total(), 1, atol=1e-4)
    np.testing.assert_allclose(law.ergode.mean("x"), np.exp(-law["time"]), atol=1e-3)


def test_a_start_with_edges_stays_sharp_beside_later_laws():
    law = relaxing("xy", eg.Uniform(0, 0.3)).evolve([0, 0.02, 2])
    first = law.ergode.marginal("x").isel(time=0)
    low, high = (np.clip(first["x"] + side * first["x_width"] / 2, 0, 0.3) for side in (-1, 1))
    np.testing.assert_allclose(first * first["x_width"], (high - low) / 0.3, atol=1e-9)


def test_many_short_steps_in_time_keep_the_total():
    law = relaxing("xy", eg.Normal(1, 0.05)).evolve([0, 1, 2])
    np.testing.assert_allclose(law.ergode.total(), 1, atol=1e-4)


@pytest.mark.parametrize(("turn", "noise", "goal"), [(0.3, 0.7, 2), (0.7, 0.5, 1.5), (1.1, 1.5, 3)])
def test_a_passage_across_a_jump_in_the_drift(turn, noise, goal):
    model = eg.Process({"x": 0.0}, drift={"x": f"-sign(x - {turn})"}, noise={"x": noise})
    exact = turn + noise**2 * np.expm1(2 * (goal - turn) / noise**2) - (goal - turn)
    passage = model.first_passage(f"x >= {goal}")
    assert passage["mean"].item() == pytest.approx(exact, rel=passage.attrs["error"])


def test_a_jump_in_the_drift_inside_a_given_cell():
    model = eg.Process({"x": 1.0}, drift={"x": "-sign(x - 0.33)"}, noise={"x": 1})
    distances = np.linspace(-8, 8, 51) - 0.33
    exact = np.diff(-np.sign(distances) * np.expm1(-2 * np.abs(distances))) / 2
    for law in (model.stationary(grid={"x": (-8, 8, 50)}), model.evolve(40, grid={"x": (-8, 8, 50)})):
        assert np.abs(law * law["x_width"] - exact).sum() < 1e-3


def distance(law, cdf):
    return np.abs(np.subtract(*cell_masses(law, cdf))).sum()


def wrapped_pull(x):
    while x > np.pi:
        x -= 2 * np.pi
    while x < -np.pi:
        x += 2 * np.pi
    return -x


def test_a_drift_that_loops_is_not_tried_far_away():
    model = eg.Process({"x": 0.5}, drift={"x": wrapped_pull}, noise={"x": 2})
    unlooped = eg.Process({"x": 0.5}, drift={"x": "pi - (x + pi) % (2*pi)"}, noise={"x": 2})
    assert model.evolve(2).ergode.var().item() == pytest.approx(unlooped.evolve(2).ergode.var().item(), 1e-3)
    # Up to the first wrap it is an Ornstein-Uhlenbeck process, whose mean time is a double integral.
    exact = integrate.dblquad(lambda z, y: np.exp((y**2 - z**2) / 4) / 2, 0.5, 3, 0, lambda y: y)[0]
    assert model.first_passage("abs(x) >= 3")["mean"].item() == pytest.approx(exact, 1e-3)
    with pytest.raises(ValueError, match="however wide the grid"):
        model.stationary()


@pytest.mark.parametrize(("start", "time"), [(1.0, 1e-5), (0.013, 1e-3)])
def test_a_law_narrower_than_the_given_cells(start, time):
    law = eg.Process({"x": start}, drift={"x": "-x"}, noise={"x": 1}).evolve(time, {"x": (-5, 5, 100)})
    exact = stats.norm(start * np.exp(-time), np.sqrt(-np.expm1(-2 * time) / 2))
    assert distance(law, exact.cdf) < law.attrs["error"] < 1e-4


@pytest.mark.parametrize("grid", [None, {"x": (-8, 8.3, 200)}])
@pytest.mark.parametrize("drift", ["-tanh(x/0.001)", "-tanh(x/1e-6)", "-x/sqrt(x^2 + 1e-8)"])
def test_a_drift_that_nearly_jumps(drift, grid):
    law = eg.Process({"x": 1.0}, drift={"x": drift}, noise={"x": 1}).evolve(40, grid)
    assert distance(law, stats.laplace(0, 0.5).cdf) < 2e-4


def test_a_target_that_is_a_narrow_band():
    walk, edge = eg.Process({"x": 0.0}, noise={"x": 1}), np.arcsin(0.9999)
    assert walk.first_passage("sin(x) > 0.9999")["mean"].item() == pytest.approx(edge * (np.pi + edge), 1e-5)
    assert walk.first_passage("(x - 3)^2 < 1e-4")["probability"] == 1


def test_a_periodic_drift_returns_unless_it_is_tilted():
    model = eg.Process({"x": 0.5}, {"tilt": 0.0}, drift={"x": "-sin(x) - tilt"}, noise={"x": 2})
    found = model.first_passage("x > 5")
    assert found["probability"] == 1 and found["mean"] == np.inf
    with pytest.warns(eg.AccuracyWarning):
        model.with_params(tilt=0.002).first_passage("x > 5")


def test_jumps_of_a_noiseless_variable_that_drives_a_noisy_one():
    state, jumps = {"x": 0.0, "y": eg.Normal(1, 0.3)}, [eg.Jump(3, {"y": eg.Exponential(3)})]
    model = eg.Process(state, drift={"x": "y - x", "y": "-y"}, noise={"x": 0.5}, jumps=jumps)
    law, fading = model.evolve(3, tolerance=3e-3), np.exp(-6)
    variance = (1 - fading) / 8 + 0.81 * fading + (1 - 25 * fading) / 6  # By Campbell's theorem.
    assert law.ergode.var("x").item() == pytest.approx(variance, rel=2e-3)
    assert law.ergode.mean("x").item() == pytest.approx(1 - np.exp(-3), rel=1e-3)


def test_a_start_narrower_than_the_given_cells():
    model = eg.Process({"x": eg.Normal(0.33, 0.01)}, drift={"x": "-x"}, noise={"x": 1})
    assert distance(model.evolve([0, 1], {"x": (-5, 5, 100)})[:1], stats.norm(0.33, 0.01).cdf) < 1e-9
