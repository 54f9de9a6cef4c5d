import math

import numpy as np
import pytest
from scipy import stats

import ergode as eg

SIR = eg.reactions({"S + I -> 2 I": 0.003, "I -> R": 0.1}, {"S": 97, "I": 3, "R": 0})


def test_arrivals_and_deaths_settle_to_a_poisson_law(follows):
    ends = eg.reactions({"0 -> X": 4, "X -> 0": 1}, {"X": 0}).simulate(20, 20_000, rng=1).X
    assert follows(ends, stats.poisson(4))
    assert not follows(ends, stats.poisson(4.15))


def test_there_is_no_limit_on_the_number_of_events():
    assert abs(eg.models.poisson(1000).simulate(1000, rng=1).n.item() - 1e6) < 4500


def test_no_jump_within_a_short_time_has_the_chance_that_the_total_rate_gives():
    dt, paths, total = 0.01, 200_000, 0.003 * 97 * 3 + 0.3
    still = (SIR.simulate(dt, paths, rng=1).I == 3).mean()
    assert abs(still - (1 - dt * total)) < 4.5 * math.sqrt(dt * total / paths) + (dt * total) ** 2


def test_brownian_motion_with_unit_jumps():
    model = eg.Process({"x": 0.0, "n": 0}, noise={"x": 1}, jumps=[eg.Jump(2, {"x": 1, "n": 1})])
    ends = model.simulate(1, 40_000, rng=1).x.values.ravel()
    assert abs(ends.mean() - 2) < 4.5 * stats.sem(ends)
    assert abs(ends.var() - 3) < 4.5 * stats.sem((ends - 2) ** 2)
    first = model.simulate(20, 5000, rng=2, until="n >= 1").stop_time
    assert stats.kstest(2 * first, "expon").pvalue > 1e-4


def test_paths_depend_on_neither_threads_nor_neighbours_nor_output_times():
    times = np.linspace(0, 60, 31)
    runs = [SIR.simulate(times, 1000, rng=1, threads=threads).I.values for threads in (1, 2, 7)]
    assert all(np.array_equal(runs[0], other) for other in runs)
    outbreaks = runs[0][runs[0].max(axis=1) > 6]
    assert len(np.unique(outbreaks, axis=0)) == len(outbreaks) > 500
    for paths in (1, 3, 20):
        np.testing.assert_array_equal(SIR.simulate(times[::10], paths, rng=1).I, runs[0][:paths, ::10])


def test_a_rare_jump_is_chosen_at_its_rate_and_one_with_rate_zero_never(follows):
    jumps = [eg.Jump(rate, {name: 1}) for name, rate in zip("abcde", (0, 1000, 0.01, 0.0, 0), strict=True)]
    result = eg.Process(dict.fromkeys("abcde", 0), jumps=jumps).simulate(10, 2000, rng=1)
    assert follows(result.c, stats.poisson(0.1))
    assert not (result.a + result.d + result.e).any()


def test_the_list_of_events_is_the_path():
    times = np.linspace(0, 40, 9)
    events, grid = SIR.simulate(times, 30, rng=1, keep="events"), SIR.simulate(times, 30, rng=1)
    assert events.attrs["jumps"] == ["S + I -> 2 I", "I -> R"]
    for path, rows in events.to_dataframe().groupby("path"):
        assert (np.diff(rows.time) > 0).all() and rows.time.max() <= 40
        np.testing.assert_array_equal(rows.I, 3 + np.where(rows.jump == 0, 1, -1).cumsum())
        np.testing.assert_array_equal(np.append(3, rows.I)[np.searchsorted(rows.time, times)], grid.I[path])


def test_a_list_of_events_may_be_empty_or_end_at_a_condition():
    assert eg.models.poisson(0).simulate(1, 5, keep="events").sizes["event"] == 0
    events = eg.models.poisson(5).simulate(100, 4, rng=1, keep="events", until="n >= 3")
    assert events.n.values.tolist() == [1, 2, 3] * 4


def test_a_condition_stops_a_path_at_the_jump_that_meets_it():
    result = eg.models.poisson(2).simulate([1, 100], 5000, rng=1, until="n >= 4")
    assert stats.kstest(result.stop_time, stats.gamma(4, scale=0.5).cdf).pvalue > 1e-4
    assert (result.n[:, 1] == 4).all()


def test_an_event_restarts_a_process_that_had_come_to_rest(follows):
    model = eg.reactions({"X -> 0": 1}, {"X": 0}, events=[eg.Event({"X": 10}, at=2.5)])
    result = model.simulate([2, 2.5, 3.5], 10_000, rng=1)
    assert (result.X[:, :2] == [0, 10]).all()
    assert follows(result.X[:, 2], stats.binom(10, math.exp(-1)))


def test_an_event_on_the_state_fires_every_time(follows):
    reset = eg.Event({"X": 0, "laps": "laps + 1"}, when="X >= 5")
    result = eg.reactions({"0 -> X": 20}, {"X": 0, "laps": 0}, events=[reset]).simulate(2, 10_000, rng=1)
    assert result.X.max() == 4
    assert follows(5 * result.laps + result.X, stats.poisson(40))


@pytest.mark.parametrize("method", [None, "tau-leap"])
@pytest.mark.parametrize("paths", [1, 100])
@pytest.mark.parametrize(
    ("reactions", "message"),
    [
        ({"0 -> X": eg.Rate("4.5 - X")}, r"At t = .*X = 5.*'0 -> X' is -0.5. A rate cannot be negative"),
        ({"0 -> X": eg.Rate("5 - X/1000.5 + 2000*(X < 6000)")}, r"At t = .*X = 6000.*'0 -> X' is -0.99"),
        ({"0 -> X": eg.Rate("sqrt(4.5 - X)")}, r"At t = .*'0 -> X' is NaN"),
        ({"X -> 0": "k"}, r"At t = 0.*'X -> 0' is -2"),
        ({"0 -> X": 5, "X -> 0": eg.Rate("k")}, r"At t = 0.*'X -> 0' is -1"),
        ({"X -> 0": eg.Rate(3)}, r"At t = .*'X -> 0' takes 'X' to -1, below 0"),
        ({"0 -> X": eg.Rate("X^2")}, "explodes"),
        ({"2 X -> 3 X": 1}, "explodes"),
        ({"0 -> X": eg.Rate("exp(X)")}, "explodes|is infinite"),
    ],
)
def test_a_model_that_breaks_down_says_where(reactions, message, paths, method):
    with pytest.raises(eg.SimulationError, match=message):
        eg.reactions(reactions, {"X": 2}, {"k": -1}).simulate(100, paths, rng=1, method=method)


def test_exponential_growth_is_no_explosion():
    assert eg.reactions({"X -> 2 X": 1}, {"X": 100}).simulate(11, rng=1).X.item() > 3e6


@pytest.mark.parametrize("room", [40, 2**20])
def test_one_path_lists_the_same_events_whether_or_not_they_fit_at_first(monkeypatch, room):
    monkeypatch.setattr("ergode.paths.ensemble._VALUES_LOGGED_ON_TRUST", room)
    queue = eg.models.mmc_queue(arrival=1, service=0.4, servers=3)
    alone, among_others = (queue.simulate(200, paths, rng=1, keep="events") for paths in (1, 600))
    assert alone.sizes["event"] > 300
    assert alone.equals(among_others.isel(event=among_others["path"] == 0))
    np.testing.assert_array_equal(np.unique(among_others["path"]), np.arange(600))


@pytest.mark.parametrize("idle", [0, 300])
def test_a_count_may_not_pass_the_limit_and_return(idle):
    there_and_back = [
        eg.Jump("stage == 0", {"n": 2**53, "stage": 1}),
        eg.Jump("stage == 1", {"n": -(2**53), "stage": 1}),
    ]
    jumps = there_and_back + [eg.Jump("0*other", {"other": 1})] * idle
    with pytest.raises(eg.SimulationError, match="a count has passed"):
        eg.Process({"n": 1, "stage": 0, "other": 0}, jumps=jumps).simulate(100, rng=1)
