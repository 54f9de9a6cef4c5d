import math

import numpy as np
import pytest
from scipy import stats

import ergode as eg


def leap(model, times, paths=10_000, **options):
    return model.simulate(times, paths, rng=1, method="tau-leap", **options)


def test_five_molecules_decay_exactly(follows):
    ends = leap(eg.reactions({"X -> 0": 1}, {"X": 5}), 1, 1_000_000).X
    assert ends.min() == 0
    assert follows(ends, stats.binom(5, math.exp(-1)))


@pytest.mark.parametrize("start", [1000, 10**6, 10**12])
def test_decay_is_binomial_from_any_count_down_to_the_last_few(start, follows):
    times = [0.01, 1, math.log(start)]
    result = leap(eg.reactions({"X -> 0": 1}, {"X": start}), times).X
    assert result.min() == 0
    assert all(follows(result.sel(time=time), stats.binom(start, math.exp(-time))) for time in times)
    assert not follows(result[:, 1], stats.binom(start, math.exp(-1 + 0.2 / math.sqrt(start))))


def test_the_bias_shrinks_with_the_sampling_error():
    result = leap(eg.reactions({"X -> 0": 1}, {"X": 10**4}), 3, 250_000, keep="summary")
    law = stats.binom(10**4, math.exp(-3))
    assert abs(result.X_mean.item() - law.mean()) < 4.5 * result.X_stderr.item()
    assert abs(result.X_sd.item() ** 2 / law.var() - 1) < 4.5 * math.sqrt(2 / 250_000)


MODELS = {
    "epidemic from a few cases": (eg.models.sir(4, 1, 10_000, 3), [1, 2, 5]),
    "oscillation": (
        eg.reactions({"X -> 2 X": 1, "X + Y -> 2 Y": 1e-3, "Y -> 0": 1}, {"X": 1500, "Y": 1000}),
        [2, 7],
    ),
    "a gene that its product switches off": (
        eg.reactions(
            {"G <-> H": (1, 0.5), "H -> H + P": 4000, "P -> 0": 1, "P + H -> P + G": 5e-4},
            {"G": 1, "H": 0, "P": 0},
        ),
        [0.5, 3],
    ),
    "amplified noise": (
        eg.reactions({"0 <-> M": (200, 1), "M -> M + P": 100, "P -> 0": 1}, {"M": 200, "P": 20_000}),
        [0.1, 0.4],
    ),
    "a threshold": (eg.reactions({"0 -> X": "5000*(X < 3000)", "X -> 0": 1}, {"X": 0}), [0.5, 0.93, 1.2]),
    "stairs": (eg.reactions({"0 -> X": "1000*(1 + floor(X/1000))"}, {"X": 0}), [1.1, 2]),
    "a steep switch": (eg.reactions({"0 -> X": "1e4/(1 + (X/3000)^40)"}, {"X": 0}), [0.3, 0.4, 1]),
    "catastrophes": (
        eg.reactions({"0 -> X": 5000}, {"X": 0}, jumps=[eg.Jump("X/5000", {"X": "-Binomial(X, 0.5)"})]),
        [1, 2],
    ),
    "a wall": (
        eg.Process(
            {"X": 0},
            jumps=[eg.Jump(3000, {"X": 1}), eg.Jump(1000, {"X": -1})],
            domain={"X": eg.Reflecting(0, 2000)},
        ),
        [0.5, 1, 2],
    ),
    "division": (
        eg.reactions(
            {"X -> 2 X": 1}, {"X": 2000}, events=[eg.Event({"X": "Binomial(X, 0.5)"}, when="X >= 4000")]
        ),
        [0.69, 2],
    ),
}


@pytest.mark.parametrize("name", MODELS)
def test_leaps_agree_with_exact_paths(name, alike):
    model, times = MODELS[name]
    leapt, exact = leap(model, times, 4000), model.simulate(times, 4000, rng=2)
    assert leapt.attrs["method"] == "tau-leap"
    assert all(alike(leapt[each], exact[each]) for each in model.variables)


@pytest.mark.parametrize(
    ("rate", "mean"),
    [
        ("2e8*t", 9e8),
        ("1e8*(t > 2.2)", 8e7),
        ("1e7*(1 + sin(2*pi*t))", 3e7),
        ("1e6 + 1e12*exp(-pi*((t - 1.7)*1e6)^2)", 4e6),
        (eg.Table([0, 1, 1.001, 1.002, 3], [0, 0, 4e10, 0, 0]), 4e7),
    ],
)
def test_leaps_follow_rates_that_vary_in_time(rate, mean, follows):
    assert follows(leap(eg.models.inhomogeneous_poisson(rate), 3, 4000).n, stats.poisson(mean))


@pytest.mark.parametrize(
    ("rate", "integral"),
    [
        ("1e5 + 1e4*exp(-pi*((t - 1.3)/0.1)^2)", 3e5 + 1e3),
        ("1e6*(1 + 0.05*sin(40*t))", 3e6 + 5e4 * (1 - math.cos(120)) / 40),
        ("1e5*(10 + abs(sin(pi*(t + 0.2))))", 3e6 + 6e5 / math.pi),
        ("levels[floor(t)]", 6e5),
    ],
)
def test_leaps_follow_small_features_on_a_large_rate(rate, integral):
    model = eg.reactions({"0 -> n": rate}, {"n": 0}, {"levels": np.array([1e5, 3e5, 2e5, 0])})
    assert abs(leap(model, 3, 2000).n.mean() - integral) < 4.5 * math.sqrt(integral / 2000)


@pytest.mark.parametrize(
    "feature",
    [
        lambda n: np.exp(-(((n - 1.5e6) / 2e4) ** 2)),
        lambda n: 0.5 * np.sin(n / 2e4),
        lambda n: np.maximum(1 - abs(n - 1.5e6) / 1e4, 0),
        lambda n: np.exp(-(((n - 1.5e6) / 2e4) ** 2)) > 0.5,
    ],
    ids=["bell", "ripple", "tent", "window"],
)
def test_leaps_follow_small_features_in_a_count(feature):
    model = eg.reactions({"0 -> n": lambda n: 1e5 + 1e4 * feature(n)}, {"n": 0})
    times = leap(model, 30, 2000, until="n >= 2e6").stop_time
    waits = 1 / (1e5 + 1e4 * feature(np.arange(2e6)))
    error = math.sqrt(waits @ waits / 2000)
    assert abs(times.mean() - waits.sum()) < 4.5 * error < abs(times.mean() - 20) / 2
    assert abs(times.var() / (waits @ waits) - 1) < 4.5 * math.sqrt(2 / 2000)


def test_a_condition_that_holds_on_a_narrow_bump_is_met():
    result = leap(eg.models.poisson(1e5), 20, 100, until="exp(-((n - 1.5e6)/2e3)^2) > 0.5")
    assert (result.n == math.ceil(1.5e6 - 2e3 * math.sqrt(math.log(2)))).all()


def test_a_pulse_on_a_baseline_keeps_the_mean_of_a_population():
    model = eg.reactions({"0 -> n": "1e5*exp(-(t - 50)^2/0.1) + 1e4", "n -> 0": 0.01}, {"n": 10**6})
    ends = leap(model, 100, dt=50).n
    mean = 1e6 + 1e5 * math.sqrt(0.1 * math.pi) * math.exp(-0.5 + 0.1 * 0.01**2 / 4)
    assert abs(ends.mean() - mean) < 4.5 * ends.std() / 100
    np.testing.assert_array_equal(ends[:40], leap(model, 100, 40, dt=50).n)


def test_a_rare_jump_feels_a_leapt_count(follows):
    model = eg.reactions({"X -> 0": 1, "X -> X + Y": 3e-9}, {"X": 10**9, "Y": 0})
    assert follows(leap(model, 2, 40_000).Y, stats.poisson(3 * (1 - math.exp(-2))))


def test_a_condition_is_met_at_the_very_jump():
    result = leap(eg.models.poisson(1e8), 2, 4000, until="n >= 1e8")
    assert (result.n == 10**8).all()
    assert stats.kstest(result.stop_time, stats.gamma(1e8, scale=1e-8).cdf).pvalue > 1e-4


def test_a_path_depends_only_on_its_seed_and_number():
    model = eg.models.sir(population=10**6, infected=5)
    many = leap(model, [20, 80], 300, dt=1, threads=2).to_dataarray()
    assert many.equals(leap(model, [20, 80], 300, dt=1, threads=1).to_dataarray())
    np.testing.assert_array_equal(many[:, :1], leap(model, [20, 80], 1, dt=1).to_dataarray())
    assert (many.sum("variable") == 10**6).all()


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (eg.models.hawkes(), {}, "drift or a noise"),
        (eg.models.poisson(), {"keep": "events"}, "passes over the events"),
        (eg.reactions({"X -> 2 X": 1}, {"X": 1}), {}, r"2\*\*53"),
        (eg.reactions({"X -> 0": eg.Rate(1e9)}, {"X": 10**9}), {}, "'X -> 0' takes 'X' to -1"),
        (eg.reactions([("X -> 0", 1)] * 501, {"X": 1}), {}, "more than 500 jumps"),
    ],
)
def test_what_cannot_be_leapt_is_an_error(model, options, message):
    with pytest.raises(ValueError, match=message):
        leap(model, 1000, 1, **options)
