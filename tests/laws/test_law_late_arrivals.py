"""Passages that depend on time, and go on for far longer than anything at the start suggests."""

import numpy as np
import pytest
from scipy import integrate, linalg, special, stats

import ergode as eg

pytestmark = pytest.mark.filterwarnings("error")


def counting(rate):
    return eg.Process({"x": 0}, jumps=[eg.Jump(rate, {"x": 1})])


def trying(chance):
    return eg.DiscreteProcess({"x": 0}, {"x": f"x + Bernoulli({chance})"})


def test_a_long_count_under_a_rate_that_grows():
    exact = integrate.quad(lambda t: stats.poisson.cdf(999, 100 * t + 5 * t**2), 0, 10, points=[7])[0]
    assert counting("100 + 10*t").first_passage("x >= 1000")["mean"].item() == pytest.approx(exact, rel=1e-6)


def test_old_age_follows_the_lull_after_infancy():
    exact = integrate.quad(lambda t: np.exp(np.expm1(-t) - (t / 1e5) ** 8 * t / 9), 0, 1e5, points=[30, 3e4])
    passage = counting("exp(-t) + (t/1e5)^8").first_passage("x >= 1")
    assert passage["mean"].item() == pytest.approx(exact[0], rel=1e-5)


def test_a_slow_ramp_brings_back_the_paths_that_fell_away():
    model = eg.Process({"x": 0.9}, drift={"x": "t/300 - x"}, noise={"x": 0.15})
    mean = model.first_passage("x >= 1")["mean"].item()
    times = model.simulate(400, 4000, rng=1, until="x >= 1", dt=0.01)["stop_time"].values
    assert abs(times.mean() - mean) < 4 * stats.sem(times) < abs(times.mean() - 1.02 * mean)


@pytest.mark.parametrize(("power", "mean"), [(2, 1), (1.3, 1 / 0.3), (0.8, np.inf)])
def test_survival_that_falls_as_a_power_of_time(power, mean):
    passage = counting(f"{power}/(1 + t)").first_passage("x >= 1")
    assert passage["probability"] == 1
    assert passage["mean"].item() == pytest.approx(mean, rel=5e-5)


def test_brownian_motion_within_a_parabola():
    passage = eg.Process({"x": 0.0}, noise={"x": 1}).first_passage("abs(x) >= 0.9*sqrt(1 + t)")
    assert passage["mean"].item() == pytest.approx(0.81 / 0.19, rel=1e-3)  # x² - t is a martingale.


@pytest.mark.parametrize(
    ("model", "escape"),
    [(counting("exp(-t)"), np.exp(-1)), (trying("0.5^(t + 1)"), np.prod(1 - 0.5 ** np.arange(1, 60)))],
)
def test_a_hazard_that_dies_out_spares_some(model, escape):
    passage = model.first_passage("x >= 1")
    assert passage["probability"].item() == pytest.approx(1 - escape, abs=1e-7)
    assert passage["mean"] == np.inf


def test_a_lull_is_no_end_before_the_times_that_formulas_name():
    passage = trying("0.3 if t < 3 or t > 1000 else 0").first_passage("x >= 1")
    assert passage["mean"].item() == pytest.approx(1 + 0.7 + 0.7**2 + 0.7**3 * (998 + 1 / 0.3))
    passage = counting("exp(-t) + exp(-(t - 5000)^2/100)/10").first_passage("x >= 1")
    assert passage["probability"].item() == pytest.approx(-np.expm1(-1 - np.pi**0.5), abs=1e-7)


def test_arrivals_that_fade_as_a_power_of_time():
    assert counting("(1 + t)^-2").first_passage("x >= 1")["conditional_mean"] == np.inf
    waiting = integrate.quad(lambda log: np.exp(log) * np.expm1(np.exp(-1.2 * log) / 1.2), 0, 200)[0]
    with pytest.warns(eg.AccuracyWarning, match="estimated error"):  # An extrapolation cannot reach 1e-7.
        passage = counting("(1 + t)^-2.2").first_passage("x >= 1")
    assert passage["conditional_mean"].item() == pytest.approx(waiting / np.expm1(1 / 1.2), rel=1e-3)


def test_formulas_may_overflow_long_after_the_last_arrival():
    passage = counting("t * 2^t / 3^t / 5").first_passage("x >= 1")
    assert passage["probability"].item() == pytest.approx(-np.expm1(-0.2 / np.log(1.5) ** 2), abs=1e-7)


def test_noise_that_fades_away_in_a_double_well():
    model = eg.Process({"x": -1.0}, drift={"x": "x - x^3"}, noise={"x": "exp(-t/10)"})
    chance = model.first_passage("x >= 1")["probability"].item()
    arrived = np.isfinite(model.simulate(40, 50_000, rng=1, until="x >= 1", dt=0.005)["stop_time"].values)
    assert abs(arrived.mean() - chance) < 4 * stats.sem(arrived) < abs(arrived.mean() - 1.05 * chance)


def test_a_long_wait_in_discrete_time():
    exact = 1 + np.cumprod(1 - 0.001 - 1e-4 * np.arange(2000)).sum()
    assert trying("0.001 + 1e-4*t").first_passage("x >= 1")["mean"].item() == pytest.approx(exact, rel=1e-7)


def test_a_rare_overflow_under_a_daily_schedule():
    def over(hours, rate):
        """The moves among the 15 counts in this time, and the time that each start spends among them."""
        rates = np.diag([rate] * 14, 1) + np.diag(np.arange(1, 15), -1) - np.diag(rate + np.arange(15))
        both = linalg.expm(hours * np.block([[rates, np.ones((15, 1))], [np.zeros(16)]]))
        return both[:15, :15], both[:15, 15]

    (day, by_day), (night, by_night) = over(8, 3), over(16, 1)
    exact = np.linalg.solve(np.eye(15) - day @ night, by_day + day @ by_night)[0]
    queue = eg.Process({"x": 0}, jumps=[eg.Jump("3 if t % 24 < 8 else 1", {"x": 1}), eg.Jump("x", {"x": -1})])
    assert queue.first_passage("x >= 15")["mean"].item() == pytest.approx(exact, rel=1e-6)


def test_a_rare_success_in_a_weekly_round():
    survival = np.cumprod([1, *(1 - 1e-5 * np.array([3, 3, 1, 1, 1, 1, 1]))])
    mean = trying("3e-5 if t % 7 < 2 else 1e-5").first_passage("x >= 1")["mean"].item()
    assert mean == pytest.approx(survival[:-1].sum() / (1 - survival[-1]), rel=1e-7)


def test_a_slow_escape_is_not_hidden_by_periods_that_look_alike():
    jumps = [eg.Jump("2e-3 * (1 - s) * (t % 40 < 20)", {"x": 1}), eg.Jump("2e-3 * (1 - s)", {"s": 1})]
    passage = eg.Process({"x": 0, "s": 0}, jumps=jumps).first_passage("x >= 1")
    assert passage["probability"].item() == pytest.approx(np.expm1(-0.08) / np.expm1(-0.12) / 2, abs=1e-6)


def test_a_passage_that_outlasts_its_table_warns_of_that_and_of_a_narrow_grid():
    rate = eg.Table([0, 2], [1, 2], kind="linear")
    model = eg.Process({"x": 0.0}, params={"sigma": rate}, noise={"x": "sigma"})
    with pytest.warns(eg.AccuracyWarning) as caught:
        passage = model.first_passage("x >= 1", grid={"x": (-3, 1, 64)})
    assert np.isnan(passage["mean"])
    assert "the mean is NaN" in str(caught[0].message) and "leaves the given grid" in str(caught[1].message)


def test_a_lull_is_no_end_before_a_switch_that_names_no_time():
    passage = counting("exp(-t) + 1e-3 * (log(1 + t) > 10)").first_passage("x >= 1")
    early = integrate.quad(lambda time: np.exp(np.exp(-time) - 1) - np.exp(-1), 0, 50)[0]
    assert passage["mean"].item() == pytest.approx(early + (np.exp(10) - 1 + 1000) / np.e, rel=1e-6)


def test_arrivals_that_fade_too_slowly_to_be_seen_out():
    passage = counting("(1 + t)^-1.5").first_passage("x >= 1")
    assert passage["probability"].item() == pytest.approx(1 - np.exp(-2), rel=1e-7)
    assert passage["conditional_mean"] == np.inf


def test_steps_under_a_wave_whose_period_is_not_whole():
    survival = np.cumprod(1 - 0.002 * (1 + np.sin(np.arange(20_000))))
    passage = trying("0.002 * (1 + sin(t))").first_passage("x >= 1", tolerance=1e-4)
    assert passage["mean"].item() == pytest.approx(1 + survival.sum(), rel=1e-4)


@pytest.mark.parametrize("level", ["1 + cos(t)", "3 - (t > 2) - t / 10", "2 / (1 + t)"])
def test_independent_draws_against_thresholds_that_move(level):
    times = np.arange(1, 400)
    levels = {"1": 1 + np.cos(times), "3": 3 - (times > 2) - times / 10, "2": 2 / (1 + times)}[level[0]]
    model = eg.DiscreteProcess({"x": 0.0}, {"x": "Normal(0, 1)"})
    above = model.first_passage(f"x > {level}")["mean"].item()
    assert above == pytest.approx(1 + np.cumprod(special.ndtr(levels)).sum(), rel=3e-4)


def test_a_sequential_test_with_bounds_that_close_in():
    model = eg.DiscreteProcess({"x": 0.0}, {"x": "x + Normal(0.3, 1)"})
    passage, count = model.first_passage("abs(x) >= 4 * exp(-t / 8)", [3]), 400_000
    sums = np.random.default_rng(1).normal(0.3, 1, (60, count)).cumsum(axis=0)
    stops = (np.abs(sums) >= 4 * np.exp(-np.arange(1, 61) / 8)[:, None]).argmax(axis=0)
    upper = (sums[stops, np.arange(count)] > 0).mean()
    assert passage["mean"].item() == pytest.approx(1 + stops.mean(), abs=4 * stops.std() / count**0.5)
    assert passage["exit_probability"].sel(exit="upper").item() == pytest.approx(upper, abs=2 / count**0.5)
    assert passage["survival"].item() == pytest.approx((stops >= 3).mean(), abs=2 / count**0.5)
