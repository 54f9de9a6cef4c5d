"""Figures show the numbers of their results."""

import inspect
import io

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from matplotlib import pyplot
from matplotlib.axes import Axes
from scipy import sparse, stats

import ergode as eg

TIMES = np.linspace(0, 2, 21)
WIENER = eg.Process({"x": 0.0}, {"sigma": 1.0}, noise={"x": "sigma"})
COIN = eg.MarkovChain([[0.6, 0.4], [0.7, 0.3]], ["heads", "tails"])
SIR = eg.reactions({"S + I -> 2 I": 0.05, "I -> 0": 0.5}, {"S": 20, "I": 2})
LEVEL = eg.models.local_level(start_variance=4)
SEEN = pd.Series([0.3, 1.1, np.nan, 0.9, 2.0], name="y")
NOISE = np.random.default_rng(1).normal(size=(2, 2000))
REGIMES = eg.models.gaussian_hmm([[0.9, 0.1], [0.2, 0.8]], mu=[0, 2], sd=[1, 1])


def drawn(result, **options):
    """The panels, after they have been rendered: that is when Matplotlib parses text."""
    axes = np.ravel(eg.plot(result, **options))
    axes[0].figure.savefig(io.BytesIO(), format="png", dpi=20)
    return axes


def line(ax, label):
    return next(each for each in ax.lines if each.get_label() == label)


def band_at(ax, x, number=0):
    corners = ax.collections[number].get_paths()[0].vertices
    heights = corners[corners[:, 0] == x, 1]
    return heights.min(), heights.max()


def posterior():
    values = np.stack([NOISE, NOISE + 5], axis=-1)
    draws = xr.Dataset({"mu": (("chain", "draw"), NOISE), "theta": (("chain", "draw", "entry"), values)})
    return xr.DataTree.from_dict({"posterior": draws})


def circle():
    square = {"x": (-1, 1), "y": (-1, 1)}
    return eg.integrate(
        1, square, where="x^2 + y^2 < 1", method="plain", evaluations=2000, keep="points", rng=1
    )


RESULTS = {
    "summary": (lambda: WIENER.simulate(TIMES, 50, 1, keep="summary"), ["x"]),
    "one variable": (lambda: WIENER.simulate(TIMES, 3, 1)["x"][0], ["x"]),
    "series": (lambda: WIENER.simulate(TIMES, 1, 1)["x"][0].to_series(), ["x"]),
    "odd names": (lambda: eg.Process({"mean": 0.0, "stderr": 1.0}).simulate(TIMES), ["mean", "stderr"]),
    "sweep": (lambda: WIENER.simulate(TIMES, 50, 1, sweep={"sigma": [1, 2]}), ["mean of x"]),
    "events": (lambda: SIR.simulate(2, 2, 1, keep="events"), ["S", "I"]),
    "law": (lambda: WIENER.evolve(TIMES), ["x", "density"]),
    "joint law": (lambda: SIR.evolve([0, 1]), ["I", "probability", "probability"]),
    "chain paths": (lambda: COIN.simulate(range(9), 2, 1), ["state"]),
    "many chain paths": (lambda: COIN.simulate(range(9), 200, 1, labels=True), ["share of paths"]),
    "occupancy": (lambda: COIN.simulate(range(9), 9, 1, keep="summary"), ["occupancy"]),
    "time spent": (lambda: COIN.simulate(9, 2, 1, keep="time_spent"), [""]),
    "absorption": (lambda: eg.MarkovChain(np.eye(3)).absorption(), ["state", ""]),
    "large chain": (lambda: eg.MarkovChain(sparse.eye_array(100_000, format="csr")), ["from"]),
    "hidden chain": (lambda: REGIMES.smooth(SEEN), ["probability"]),
    "walks": (lambda: eg.self_avoiding_walk(20, paths=30, rng=1), ["y", "mean squared distance"]),
    "walk in space": (lambda: eg.self_avoiding_walk(20, dim=3, rng=1), ["y"]),
    "pivots": (lambda: eg.self_avoiding_walk(20, dim=3, draws=50, rng=1), ["y", "probability"]),
    "counts": (lambda: eg.count_self_avoiding_walks(4), ["self-avoiding walks", "mean squared distance"]),
    "traces": (posterior, ["mu", "density", "theta[0]", "density", "theta[1]", "density"]),
    "annealing": (lambda: eg.anneal("x^2", {"x": 1.0}, sweeps=500, rng=1), ["energy"]),
    "spectrum": (lambda: eg.statistics.power_spectrum(NOISE), ["power"]),
    "distribution": (lambda: eg.Poisson(3), ["probability"]),
    "constant": (lambda: np.full(9, 1e20), ["density"]),
}


@pytest.mark.parametrize("kind", RESULTS)
def test_each_result_has_its_panels(kind):
    make, labels = RESULTS[kind]
    axes = drawn(make())
    assert [ax.get_ylabel() for ax in axes] == labels
    assert all(ax.has_data() for ax in axes)
    assert pyplot.gcf() is axes[0].figure


def test_a_fan_chart_has_the_quantiles_of_the_paths():
    paths = WIENER.simulate(TIMES, 1000, rng=1)
    (ax,) = drawn(paths)
    np.testing.assert_allclose(line(ax, "median").get_ydata(), paths["x"].median("path"))
    np.testing.assert_allclose(band_at(ax, 2), paths["x"][:, -1].quantile([0.05, 0.95]))
    np.testing.assert_allclose(band_at(ax, 2, 1), paths["x"][:, -1].quantile([0.25, 0.75]))


@pytest.mark.parametrize(
    "exact",
    [lambda: eg.Normal(0, 1), stats.norm, lambda: stats.norm.pdf, lambda: WIENER.evolve([0.5, 1, 2])],
    ids=["ours", "scipy", "function", "evolved"],
)
def test_a_histogram_lies_under_its_exact_law(exact):
    (ax,) = drawn(WIENER.simulate(1, 20_000, rng=1), exact=exact())
    x, y = line(ax, "exact").get_data()
    np.testing.assert_allclose(y, stats.norm.pdf(x), atol=2e-3)
    heights, edges, _ = ax.patches[0].get_data()
    expected = 20_000 * np.diff(stats.norm.cdf(edges))
    assert (abs(20_000 * heights * np.diff(edges) - expected) < 5 * np.sqrt(expected + 1)).all()


def test_times_that_are_all_even_give_no_false_sawtooth():
    (ax,) = drawn(np.repeat(np.arange(0.0, 300, 2), 20))
    heights = ax.patches[0].get_data()[0][1:-2]
    assert len(heights) > 20
    np.testing.assert_allclose(heights, 1 / 300)


def test_heights_count_the_values_that_are_not_shown():
    (ax,) = drawn(np.concatenate([NOISE[0], np.full(1999, np.nan), [1e9]]))
    heights, edges, _ = ax.patches[0].get_data()
    assert heights @ np.diff(edges) == pytest.approx(0.5)
    assert edges[-1] < 100


def test_a_distant_mode_is_not_cut_off():
    (ax,) = drawn(np.concatenate([NOISE[0], 1000 + NOISE[1, :100]]))
    assert ax.patches[0].get_data().edges[-1] > 1000


def test_a_diagram_has_an_arrow_for_each_transition():
    (ax,) = drawn(COIN)
    places = {text.get_text(): text.get_position() for text in ax.texts}
    assert places.keys() == {"heads", "tails", "0.6", "0.4", "0.7", "0.3"}
    assert places["0.6"][0] < places["heads"][0] < places["tails"][0] < places["0.3"][0]
    tail_x, tail_y = ax.patches[3].get_path().vertices[0]  # After two states and a loop: heads to tails.
    assert tail_x < 0 < tail_y * places["0.4"][1]


def test_accepted_points_are_those_inside():
    ax, course = drawn(estimate := circle())
    assert (
        np.hypot(*line(ax, "accepted").get_data()).max()
        < 1
        < np.hypot(*line(ax, "rejected").get_data()).min()
    )
    assert course.get_title() == str(estimate)


def test_a_running_mean_ends_at_the_mean():
    (ax,) = drawn(eg.statistics.running_mean(NOISE[0]))
    assert ax.lines[0].get_xydata()[-1] == pytest.approx([2000, NOISE[0].mean()])


def test_a_passage_has_its_density_and_survival():
    density, survival = drawn(COIN.first_passage("tails", range(5)))
    np.testing.assert_allclose(survival.lines[0].get_ydata(), 0.6 ** np.arange(5))
    assert line(density, "mean 2.5").get_xdata()[0] == pytest.approx(2.5)


@pytest.mark.parametrize(
    "index",
    [
        range(5),
        pd.date_range("2024", periods=5, tz="UTC"),
        pd.period_range("2024", periods=5, freq="Q"),
        [*"abcde"],
    ],
    ids=["steps", "dates", "periods", "words"],
)
def test_data_lie_on_a_smoothers_band(index):
    smoothed = LEVEL.smooth(SEEN.set_axis(index))
    (ax,) = drawn(smoothed, data=SEEN.set_axis(index))
    np.testing.assert_array_equal(line(ax, "y").get_xdata(), line(ax, "mean").get_xdata())
    np.testing.assert_array_equal(line(ax, "y").get_ydata(), SEEN)
    np.testing.assert_array_equal(line(ax, "mean").get_ydata(), smoothed["x_mean"])


def test_a_forecast_shows_its_own_interval():
    ahead = LEVEL.forecast(SEEN, [5, 6], level=0.5)
    (ax,) = drawn(ahead, variables="y", data=SEEN)
    assert band_at(ax, 6) == pytest.approx((ahead["y_low"].values[-1], ahead["y_high"].values[-1]))


def test_a_fit_shows_each_interval():
    fit = eg.MarkovChain.fit("a b a a b b a")
    ends = np.array(drawn(fit)[1].collections[0].get_segments())[:, :, 0]
    np.testing.assert_allclose(ends, fit.params[["low", "high"]])


def test_an_endless_interval_runs_to_the_edge():
    model = eg.Process({"x": 0.0}, {"kappa": 0.3, "theta": 0.0}, {"x": "kappa*(theta - x)"}, {"x": 0.2})
    fit = model.fit(model.simulate(np.arange(100) / 20, rng=0))
    ax = drawn(fit)[0]
    assert fit.params.loc["theta", "high"] == np.inf
    assert ax.collections[0].get_segments()[1][1, 0] == ax.get_xlim()[1]


def test_a_long_label_does_not_hide_where_a_transition_leads():
    fit = eg.MarkovChain.fit(["long " * 10, "b", "b", "long " * 10, "long " * 10, "b"])
    assert len({each.get_text() for each in drawn(fit)[1].get_yticklabels()}) == 4


def test_the_room_for_a_legend_is_not_marked_as_probability():
    (ax,) = drawn(
        eg.MarkovChain(np.full((6, 6), 1 / 6), [f"state {n}" * 3 for n in range(6)]).evolve(range(4))
    )
    assert max(ax.get_yticks()) == pytest.approx(1)
    assert ax.get_ylim()[1] > 1.2


def test_a_ranking_has_the_best_on_top():
    (ax,) = drawn(pd.Series(np.arange(50.0), name="pagerank"))
    assert [each.get_text() for each in ax.get_yticklabels()[:2]] == ["49", "48"]
    assert ax.yaxis_inverted()
    assert "20 of 50" in ax.get_title()


def test_labels_stay_text():
    labels = [r"$\broken{$", "_quiet", r"$x^$ \$"]
    chain = eg.MarkovChain(np.full((3, 3), 1 / 3), labels)
    fit = eg.MarkovChain.fit(pd.Series(labels * 3))
    for result in (chain, fit, chain.stationary(), chain.simulate(range(5), rng=1)):
        ax = drawn(result)[0]
        assert {*labels} <= {each.get_text() for each in (*ax.texts, *ax.get_yticklabels())}
    shown = drawn(chain.evolve(range(5)))[0].get_legend().get_texts()
    assert [each.get_text().strip() for each in shown] == labels


def test_given_axes_take_the_first_panels_and_no_figure_is_made():
    _, panels = pyplot.subplots(2, 2)
    assert eg.plot(posterior(), ax=panels[0, 0]) is panels[0, 0]
    assert eg.plot(posterior(), ax=panels[1], variables="theta")[0].get_ylabel() == "theta[0]"
    assert len(pyplot.get_fignums()) == 1
    assert not panels[0, 1].has_data()


def test_a_saved_result_has_the_same_figure(tmp_path):
    eg.save(COIN.simulate(range(9), 2, 1), tmp_path / "paths.nc")
    (ax,) = drawn(eg.load(tmp_path / "paths.nc"))
    assert [each.get_text() for each in ax.get_yticklabels()] == ["heads", "tails"]


def test_plot_is_still_a_function_after_its_modules_are_imported():
    import ergode.plot.paths

    assert isinstance(ergode.plot(COIN), Axes)
    assert list(inspect.signature(ergode.plot).parameters)[:2] == ["result", "ax"]
    assert callable(ergode.plot.paths.simulation)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: eg.plot(WIENER), "Ask it a question"),
        (lambda: eg.plot("paths.nc"), "A str has no figure"),
        (lambda: eg.plot(COIN, ax=3), "must be a Matplotlib Axes"),
        (lambda: eg.plot(COIN, exact=eg.Normal(0, 1)), "exact= has no meaning"),
        (lambda: eg.plot(posterior(), variables="nu"), "no variable 'nu'"),
        (lambda: eg.plot(posterior(), exact=eg.Normal(0, 1)), "whose law"),
        (lambda: eg.plot(COIN.first_passage("tails")), "some times"),
        (lambda: eg.plot(WIENER.simulate(1, 9, 1), exact=WIENER.evolve(2)), "no law at the time"),
        (lambda: eg.plot(LEVEL.forecast(SEEN, [5]), data=SEEN.set_axis(range(1900, 1905))), "share no axis"),
    ],
)
def test_refusals_leave_no_figure(call, message):
    with pytest.raises(ValueError, match=message):
        call()
    assert not pyplot.get_fignums()


def test_a_long_line_keeps_its_ends_and_every_spike():
    values = np.random.default_rng(1).normal(size=(1, 300_007))
    values[0, [4, 5, 150_001, 300_005]] = np.nan, 50, -60, 70
    (ax,) = drawn(xr.Dataset({"x": (("path", "time"), values)}, {"time": np.arange(values.size)}))
    x, y = ax.lines[0].get_data()
    assert len(x) < 5000 and (x[0], x[-1]) == (0, 300_006) and {50, -60, 70} <= {*y}
    np.testing.assert_array_equal(y, values[0, x])


def test_bands_are_those_of_the_paths_that_have_a_value():
    paths = WIENER.simulate(TIMES, 200, 1)
    masked = paths.where(paths["x"] < 1)
    median = line(drawn(masked)[0], "median").get_ydata()
    np.testing.assert_allclose(median, masked["x"].median("path"), atol=1e-15)


def test_paths_that_are_not_drawn_are_not_read():
    values = pytest.importorskip("dask.array").broadcast_to(TIMES, (10**12, len(TIMES)), (10**9, len(TIMES)))
    paths = xr.Dataset({"x": (("path", "time"), values)}, {"time": TIMES})
    np.testing.assert_allclose(line(drawn(paths)[0], "median").get_ydata(), TIMES)


def test_an_atom_at_a_wall_does_not_flatten_the_density():
    waits = eg.DiscreteProcess({"x": 0.0}, {"x": "max(0, x + 1 - Exponential(0.5))"}).stationary()
    _, ax = pyplot.subplots()
    eg.plot(waits, ax=ax)
    assert ax.get_ylim()[1] < 1 and float(ax.texts[0].get_text().split("%")[0]) == pytest.approx(50, abs=0.5)


def test_a_law_over_many_decades_gets_a_logarithmic_axis():
    wealth = eg.DiscreteProcess({"x": 1.0}, {"x": "x*LogNormal(0, 0.5)"})
    (ax,) = drawn(wealth.evolve(60))
    peak = stats.norm.pdf(0, scale=0.5 * np.sqrt(60) / np.log(10))
    assert ax.get_xscale() == "log" and ax.lines[0].get_ydata().max() == pytest.approx(peak, rel=0.01)
    assert drawn(wealth.evolve(4))[0].get_xscale() == "linear"
