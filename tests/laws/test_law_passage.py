"""Passage times against closed forms."""

import numpy as np
import pytest
from scipy import integrate, special, stats

import ergode as eg

TIMES = np.linspace(0, 4, 201)


def brownian(drift=0.0, **options):
    return eg.Process({"x": 0.0}, drift={"x": drift}, noise={"x": 1}, **options)


def figures(passage):
    return [float(passage[name]) for name in ("probability", "mean", "conditional_mean")]


@pytest.mark.parametrize(
    "until", ["abs(x) >= 1", "x <= -1 or x >= 1", lambda x: x * x >= 1, {"a": "x <= -1", "b": "x > 1"}]
)
def test_leaving_an_interval(until):
    assert figures(brownian().first_passage(until)) == pytest.approx([1, 1, 1], rel=1e-5)
    passage = brownian(1).first_passage(until, TIMES)
    assert passage["exit_probability"].values == pytest.approx([0.119203, 0.880797], abs=1e-5)
    assert float(passage["mean"]) == pytest.approx(0.761594, abs=1e-5)
    assert passage["exit_density"].min() >= 0
    assert float(passage["density"].integrate("time") + passage["survival"][-1]) == pytest.approx(1, abs=1e-4)


@pytest.mark.parametrize(
    ("drift", "expected"), [(2, [1, 0.5, 0.5]), (0, [1, np.inf, np.inf]), (-1, [np.exp(-2), np.inf, 1])]
)
def test_one_level_on_the_whole_line(drift, expected):
    passage, times = brownian(drift).first_passage("x >= 1", TIMES), TIMES[1:]
    assert figures(passage) == pytest.approx(expected, rel=3e-4)
    density = stats.norm.pdf(1, drift * times, np.sqrt(times)) / times
    assert np.abs(passage["density"][1:] - density).sum() * 0.02 < 5e-4


def test_an_escape_far_too_long_to_simulate():
    well = eg.Process({"x": -1.0}, drift={"x": "x - x^3"}, noise={"x": "sqrt(0.5/40)"})
    points = np.linspace(-1.6, 1, 260_001)
    energy = 40 * (points**2 - 1) ** 2
    inner = integrate.cumulative_trapezoid(np.exp(-energy), points, initial=0)
    exact = 160 * np.trapezoid((np.exp(energy) * inner)[points >= -1], points[points >= -1])
    passage = well.first_passage("x >= 1", [exact])
    assert float(passage["mean"]) == pytest.approx(exact, rel=1e-3)
    assert float(passage["survival"][0]) == pytest.approx(1 / np.e, abs=1e-3)


def test_a_target_at_a_wall_and_a_start_in_the_target():
    assert float(
        brownian(domain={"x": eg.Reflecting(0, 2)}).first_passage("x >= 2")["mean"]
    ) == pytest.approx(4, rel=1e-4)
    passage = brownian().first_passage("x >= -1", [0, 1])
    assert figures(passage) == pytest.approx([1, 0, 0])
    assert not passage["survival"].any()


def test_a_martingale_that_may_fade_to_zero_instead():
    passage = eg.Process({"x": 1.0}, noise={"x": "x"}).first_passage("x >= 2")
    assert figures(passage) == pytest.approx([0.5, np.inf, 2 * np.log(2)], rel=1e-4)


def test_fixation_of_a_gene():
    passage = eg.Process({"x": 0.3}, noise={"x": "sqrt(x*(1 - x))"}).first_passage("x <= 0 or x >= 1")
    assert float(passage["exit_probability"].sel(exit="x >= 1")) == pytest.approx(0.3, rel=1e-4)
    assert float(passage["mean"]) == pytest.approx(2 * stats.entropy([0.3, 0.7]), rel=1e-4)


def test_a_moving_level():
    passage = brownian().first_passage("x >= 1 - t", TIMES)
    assert float(passage["mean"]) == pytest.approx(1, rel=1e-3)
    np.testing.assert_allclose(passage["survival"], stats.invgauss(1).sf(TIMES), atol=5e-4)


def test_leaving_a_disc():
    plane = eg.Process({"x": 0.5, "y": 0.0}, noise={"x": 1, "y": 1})
    assert float(plane.first_passage("x^2 + y^2 >= 1")["mean"]) == pytest.approx(0.375, rel=1e-3)


def test_the_first_jump_of_a_diffusion():
    model = eg.Process({"x": 0.0, "n": 0}, noise={"x": 1}, jumps=[eg.Jump(2, {"x": 1, "n": 1})])
    passage = model.first_passage("n >= 1", TIMES)
    assert float(passage["mean"]) == pytest.approx(0.5, rel=1e-4)
    np.testing.assert_allclose(passage["density"], 2 * np.exp(-2 * TIMES), atol=1e-4)


def test_walks_on_the_integers():
    def walk(down):
        return eg.Process({"n": 0}, jumps=[eg.Jump(1, {"n": 1}), eg.Jump(down, {"n": -1})])

    ruin = walk(1).first_passage("n <= -2 or n >= 3")
    assert ruin["exit_probability"].values == pytest.approx([0.6, 0.4])
    assert float(ruin["mean"]) == pytest.approx(3)
    assert figures(walk(2).first_passage("n == 3")) == pytest.approx([1 / 8, np.inf, 3])
    assert figures(walk(0).first_passage("n >= 5000")) == pytest.approx([1, 5000, 5000])


def test_extinction_may_come_before_the_target():
    model = eg.Process({"n": 1}, jumps=[eg.Jump("n", {"n": 1}), eg.Jump("n", {"n": -1})])
    assert figures(model.first_passage("n >= 10"))[:2] == pytest.approx([0.1, np.inf])
    assert figures(model.first_passage("n < 0"))[:2] == [0, np.inf]


def test_a_rate_that_depends_on_time():
    passage = eg.Process({"n": 0}, jumps=[eg.Jump("2*t", {"n": 1})]).first_passage("n >= 1", [1.0])
    assert float(passage["mean"]) == pytest.approx(np.pi**0.5 / 2, rel=1e-5)
    assert float(passage["density"][0]) == pytest.approx(2 / np.e, rel=1e-5)


def test_boundaries_that_close_in():
    """By symmetry, the odds of the two exits at any time are exp(2 * drift * boundary)."""
    passage = brownian(1).first_passage("abs(x) >= 1 - t/2", [0.5, 1])
    lower, upper = passage["exit_density"].values.T
    assert upper / lower == pytest.approx(np.exp([1.5, 1]), rel=2e-3)


def test_the_ruin_of_an_insurer():
    insurer = eg.Process({"x": 2.0}, drift={"x": 1.5}, jumps=[eg.Jump(1, {"x": "-Exponential(1)"})])
    assert figures(insurer.first_passage("x < 0")) == pytest.approx(
        [np.exp(-2 / 3) / 1.5, np.inf, 14 / 3], rel=1e-3
    )


def test_a_square_root_process_that_cannot_reach_zero():
    cir = eg.Process({"x": 0.04}, drift={"x": "2*(0.04 - x)"}, noise={"x": "0.2*sqrt(x)"})
    assert figures(cir.first_passage("x <= 0"))[:2] == [0, np.inf]


def test_periodic_forcing_of_a_count():
    def rate(time):
        return 0.01 * (1 + 0.9 * np.sin(2 * time) * np.cos(3 * time))

    def survival(time):
        return np.exp(-integrate.quad(rate, 0, time)[0])

    model = eg.Process({"n": 0}, jumps=[eg.Jump("0.01*(1 + 0.9*sin(2*t)*cos(3*t))", {"n": 1})])
    exact = integrate.quad(survival, 0, 2 * np.pi)[0] / (1 - survival(2 * np.pi))
    assert model.first_passage("n >= 1")["mean"].item() == pytest.approx(exact, rel=1e-7)
    assert exact != pytest.approx(100, rel=1e-3)


def test_periodic_forcing_agrees_with_a_march():
    def mean(wave):
        model = eg.Process({"x": 0.0}, drift={"x": f"1 - x + 0.5*{wave}"}, noise={"x": 0.5})
        return model.first_passage("x >= 1", tolerance=2e-4)["mean"].item()

    assert mean("sin(3*t)") == pytest.approx(mean("sin(3*t + 1e-12*t^2)"), rel=2e-4)
    assert mean("sin(3*t)") != pytest.approx(mean("sin(-3*t)"), rel=1e-2)


def test_a_rare_escape_under_periodic_forcing():
    """The forcing and the boundary move together, so that this is a plain Ornstein-Uhlenbeck process."""
    model = eg.Process({"x": 0.0}, drift={"x": "0.2*(sin(t) + cos(t)) - x"}, noise={"x": 0.4})
    exact = integrate.quad(lambda u: np.sqrt(np.pi) * special.erfcx(-u), 0, 1.5 / 0.4)[0]
    assert model.first_passage("x >= 1.5 + 0.2*sin(t)")["mean"].item() == pytest.approx(exact, rel=1e-3)


def first_jump(rate, **params):
    return (
        eg.Process({"n": 0}, params, jumps=[eg.Jump(rate, {"n": 1})]).first_passage("n >= 1")["mean"].item()
    )


def mean_wait(rate):
    times = np.linspace(0, 100, 400_001)
    return np.trapezoid(np.exp(-integrate.cumulative_trapezoid(rate(times), times, initial=0)), times)


def test_forcing_that_only_looks_periodic():
    knots, phases = [0, 7, 9, 500], [0, 0, -3, -3]
    exact = mean_wait(lambda t: 0.2 * (1 + np.sin(t + np.interp(t, knots, phases))))
    assert first_jump("0.2*(1 + sin(t + p))", p=eg.Table(knots, phases)) == pytest.approx(exact, rel=1e-5)
    assert exact != pytest.approx(mean_wait(lambda t: 0.2 * (1 + np.sin(t))), rel=1e-3)


def test_a_pulse_between_the_phases():
    exact = mean_wait(lambda t: 0.5 + 20 * np.exp(-3000 * (1 - np.cos(t - 0.2))))
    assert first_jump("0.5 + 20*exp(-3000*(1 - cos(t - 0.2)))") == pytest.approx(exact, rel=1e-5)


def test_a_switch_just_after_a_round_time():
    exact = mean_wait(lambda t: 0.1 * (1 + np.sin(t)) * (1 + (t > 20)))
    assert first_jump("0.1*(1 + sin(t))*(1 + (t > 20))") == pytest.approx(exact, rel=1e-5)


def test_a_periodic_rate_that_is_briefly_negative():
    with pytest.raises(eg.SimulationError, match=r"By t = 3\.02.* is negative"):
        first_jump("0.1*(0.995 + cos(t + 0.02))")


def test_a_weak_drift_under_strong_forcing():
    """By Wald's identities, both figures depend only on where the unforced motion stops, near x = 1.58."""

    def passage(tilt):
        return eg.Process({"x": 0.0}, drift={"x": f"{tilt} + sin(t)"}, noise={"x": 1}).first_passage("x > 3")

    distance = 0.005 * passage(0.005)["mean"].item()
    assert 1 < distance < 3
    assert -np.log(passage(-0.005)["probability"].item()) / 0.01 == pytest.approx(distance, rel=5e-3)
    assert figures(passage(0))[:2] == [1, np.inf]


@pytest.mark.parametrize(("level", "noise"), [(1.2, 0.05), (0.8, 0.1)])
def test_forcing_that_outweighs_the_noise(level, noise):
    def passage(trend):
        drift = f"{level} - x + 0.5*sin(3*t) {trend}"
        return eg.Process({"x": 0.0}, drift={"x": drift}, noise={"x": noise}).first_passage("x > 1")

    periodic, marched = passage(""), passage("+ 1e-14*t")
    allowed = min(periodic.attrs["error"] + marched.attrs["error"], 1e-3)
    assert marched["mean"].item() == pytest.approx(periodic["mean"].item(), rel=allowed)


@pytest.mark.parametrize("excess", [0, 0.1, 0.37, 0.5, 0.83, 0.98])
def test_steins_neuron_against_its_closed_form(excess):
    neuron = eg.Process({"x": 0.0}, drift={"x": "-x"}, jumps=[eg.Jump(1, {"x": 1})])
    found, exact = neuron.first_passage(f"x > {1 + excess}"), 2 + excess / (1 - np.log1p(excess))
    assert found["mean"].item() == pytest.approx(exact, rel=min(2 * found.attrs["error"], 1e-3))


@pytest.mark.parametrize(
    ("rate", "size"),
    [
        (3, 0.6),
        (6, 0.3),
        ("1 + 0.2*t", 0.4),
        (1.5, "0.27*(1 + Bernoulli(0.3))"),
        (2, "0.45*(Binomial(4, 0.6) - 1)"),
        (3, "0.11*(" + "".join(f"Poisson({mean}) if Bernoulli(0.4) else " for mean in (2, 3, 4, 5)) + "1)"),
    ],
)
def test_fixed_jumps_over_a_threshold_against_paths(rate, size):
    neuron = eg.Process({"x": 0.0}, drift={"x": "-x"}, jumps=[eg.Jump(rate, {"x": size})])
    times = neuron.simulate([100], 2_000_000, 1, until="x > 1")["stop_time"].values
    allowed = 4 * times.std() / len(times) ** 0.5
    assert neuron.first_passage("x > 1")["mean"].item() == pytest.approx(times.mean(), abs=allowed)


@pytest.mark.parametrize("drift", ["pi - (x + pi) % (2*pi)", "ceil(x) - x - 0.5", "1 if sin(x) > 0 else -1"])
def test_a_level_drift_with_steps_takes_for_ever(drift):
    level = eg.Process({"x": 0.5}, drift={"x": drift}, noise={"x": 2})
    assert figures(level.first_passage("x > 5"))[:2] == [1, np.inf]


def test_a_tilted_sawtooth_drift():
    # Each tooth multiplies the scale density by the same factor, so the chance is a geometric series.
    tooth, part = (integrate.quad(lambda x: np.exp(x * x - 0.6 * x), 0, end)[0] for end in (1, 0.5))
    behind = tooth / np.expm1(0.4)
    tilted = eg.Process({"x": 0.5}, drift={"x": "0.3 - x % 1"}, noise={"x": 1}).first_passage("x > 2")
    assert tilted["probability"].item() == pytest.approx((behind + part) / behind / np.exp(0.8), rel=2e-4)
    assert np.isfinite(tilted["conditional_mean"])


def test_the_time_to_ruin_from_a_small_reserve():
    insurer = eg.Process({"x": 0.1}, drift={"x": 1.3}, jumps=[eg.Jump(1, {"x": -eg.Exponential(1)})])
    found = insurer.first_passage("x < 0")["conditional_mean"].item()
    assert found == pytest.approx((1 + 0.1 / 1.3) / 0.3, rel=1e-3)
