"""One seed, one answer; summaries, sweeps and parameters."""

import multiprocessing
import os
import signal
import threading
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import cloudpickle
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from scipy import special

import ergode as eg
from ergode.engine.kernel import Kernel, compilations
from ergode.results import data_array, dataset

TIMES = np.linspace(0, 2, 9)
WELL = eg.Process({"x": -1.0}, {"sigma": 0.7}, {"x": lambda x: x - x**3}, {"x": "sigma"})
BUSY = eg.Process(
    {"x": eg.Uniform(-0.3, 0.3), "y": 1.0, "n": 0},
    {"k": 1.0, "push": eg.Table([0, 1.1, 2], [0, 1, 0])},
    drift={"x": "push - k*sin(x)", "y": "1 - y"},
    noise={"x": "exp(-y)", "y": {"x": "0.2*y", "w": "0.3*sqrt(y)"}},
    jumps=[eg.Jump("1 + x^2", {"x": "Gamma(2, 9)", "n": "Poisson(y + 20)"}), eg.Jump(1, {"x": -0.2})],
    events=[eg.Event({"y": "Uniform(0.5, 1)"}, when="y > 1.3"), eg.Event({"k": 2}, at=0.6)],
    domain={"y": eg.NonNegative(), "x": eg.Reflecting(-0.5, None)},
)
COUNTS = eg.Process({"n": 3}, jumps=[eg.Jump("n*(1 + sin(5*t))", {"n": 1}), eg.Jump("n", {"n": -1})])
CASES = [(WELL, {"dt": 0.03}), (BUSY, {"dt": 0.03, "method": "weak2", "until": "x > 1.2"}), (COUNTS, {})]


@pytest.mark.parametrize(("model", "options"), CASES)
def test_the_same_bits_on_any_threads_width_and_lane(model, options, monkeypatch):
    """Lanes take new paths as they finish, so each of these puts a path beside other neighbours."""
    reference = model.simulate(TIMES, 1000, rng=5, threads=1, **options)
    for threads in (2, 7):
        xr.testing.assert_identical(reference, model.simulate(TIMES, 1000, rng=5, threads=threads, **options))
    for width, paths in ((1, 1), (1, 40), (4, 77), (8, 333), (16, 999)):
        monkeypatch.setattr(Kernel, "width_for", lambda *_, width=width: width)
        xr.testing.assert_equal(
            reference.isel(path=slice(paths)), model.simulate(TIMES, paths, rng=5, **options)
        )
    assert not reference.equals(model.simulate(TIMES, 1000, rng=6, **options))


def test_no_two_paths_are_alike_and_the_recorded_seed_repeats_a_run():
    first = WELL.simulate(TIMES, 1000)
    assert len(np.unique(first.x[:, -1])) == 1000
    xr.testing.assert_identical(first, WELL.simulate(TIMES, 1000, rng=first.attrs["seed"]))
    generator = np.random.default_rng(1)
    assert not WELL.simulate(1, rng=generator).equals(WELL.simulate(1, rng=generator))


@pytest.mark.filterwarnings("ignore::ergode.errors.SpeedWarning")
def test_the_three_tiers_give_the_same_paths():
    def looping(x):
        while x > 1e300:
            x /= 2
        return x - x * x * x

    def uncompilable(x):
        return float(repr(float(x - x * x * x)))

    def on_arrays(x):
        return special.comb(1, 0 * x) * (x - x * x * x)

    results = [
        eg.Process({"x": 0.0}, {}, {"x": drift}, {"x": 1}).simulate(TIMES, 50, rng=1, dt=0.05, until="x > 1")
        for drift in ("x - x*x*x", looping, uncompilable, on_arrays)
    ]
    assert [each.attrs["tier"] for each in results] == ["lanes", "scalar", "interpreter", "interpreter"]
    for other in results[1:]:
        xr.testing.assert_equal(results[0], other)


def test_executors_give_the_same_bits():
    options = {"rng": 1, "dt": 0.05, "until": "x > 1.2"}
    with (
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as processes,
        ThreadPoolExecutor(3) as threads,
    ):
        for keep in ("paths", "summary", "events"):
            expected = BUSY.simulate(TIMES, 600, keep=keep, **options)
            for executor in (processes, threads):
                xr.testing.assert_identical(
                    expected, BUSY.simulate(TIMES, 600, keep=keep, executor=executor, **options)
                )


def test_a_summary_is_that_of_the_paths_on_any_number_of_threads():
    options = {"rng": 1, "dt": 0.05, "until": "x > 1.2"}
    paths, summary = (BUSY.simulate(TIMES, 5001, keep=keep, **options) for keep in ("paths", "summary"))
    for name in ("x", "n", "stop_time"):
        np.testing.assert_allclose(summary[f"{name}_mean"], paths[name].mean("path"), rtol=1e-12)
        np.testing.assert_allclose(summary[f"{name}_sd"], paths[name].std("path", ddof=1), rtol=1e-10)
    np.testing.assert_allclose(summary.x_stderr, summary.x_sd / 5001**0.5)
    np.testing.assert_allclose(summary.stopped, (paths.stop_time <= paths.time).mean("path"))
    xr.testing.assert_identical(summary, BUSY.simulate(TIMES, 5001, keep="summary", threads=7, **options))


def test_a_summary_keeps_a_small_spread_about_a_large_mean():
    summary = eg.Process({"x": 1e12}, noise={"x": 1}).simulate([0, 1], 100_000, rng=1, keep="summary")
    assert summary.x_sd[0] == 0 and abs(summary.x_sd[1] - 1) < 4.5 / 200_000**0.5


@pytest.mark.parametrize("keep", ["paths", "summary"])
def test_a_sweep_runs_each_row_on_common_streams(keep):
    table = pd.DataFrame({"sigma": [0.2, 0.9, 0.5]}, index=["calm", "wild", "mild"])
    swept = WELL.simulate(TIMES, 300, rng=1, dt=0.01, sweep=table, keep=keep)
    for label, sigma in table.sigma.items():
        alone = WELL.with_params(sigma=sigma).simulate(TIMES, 300, rng=1, dt=0.01, keep=keep)
        assert swept.sigma.sel(set=label) == sigma
        xr.testing.assert_equal(alone, swept.sel(set=label, drop=True))


def test_a_sweep_takes_the_step_that_its_hardest_row_needs(near):
    model = eg.Process({"x": 0.0}, {"k": 1.0}, {"x": "-k*x"}, {"x": "sqrt(2*k)"})
    swept = model.simulate(5, 20_000, rng=1, sweep={"k": [2, 200, 20]}, method="weak2")
    assert all(near(swept.x[row] ** 2, 1) for row in range(3))


def test_new_parameters_compile_nothing():
    model = eg.Process(
        {"x": "a"}, {"a": 1, "w": [1, 2]}, {"x": lambda x, w, a: -w[1] * x**3 + a}, {"x": "w[0]"}
    )
    model.simulate(1, 100)
    before = compilations()
    changed = model.with_params(a=0.5, w=[0.1, 3]).simulate([0, 1], 100)
    assert compilations() == before
    assert (changed.x[:, 0] == 0.5).all() and model.params["a"] == 1
    assert model.with_params(w=[1, 2, 3]).simulate(1).x.shape == (1, 1)


def test_captured_values_are_those_at_the_time_of_description():
    models, speeds = [], np.zeros(1)
    for speed in (1.0, 2.0):
        speeds[0] = speed
        models.append(eg.Process({"x": 0.0}, drift={"x": lambda: speed + speeds[0]}))  # noqa: B023
    assert [model.simulate(1).x.item() for model in models] == [2, 4]


def test_a_model_is_immutable_and_travels():
    state = {"x": 1.0}
    model = eg.Process(state, drift={"x": lambda x: -x})
    state["x"] = 5.0
    with pytest.raises(AttributeError, match="with_params"):
        model.drift = {}
    xr.testing.assert_identical(
        cloudpickle.loads(cloudpickle.dumps(model)).simulate(1, rng=1), model.simulate(1, rng=1)
    )
    assert model.simulate(0).x.item() == 1


def test_many_variables_of_every_kind(near):
    names = [f"x{i}" for i in range(30)]
    model = eg.Process(
        {**dict.fromkeys(names, 1.0), "v": 1.0, "n": 0},
        drift={name: f"-{i}/30*{name}" for i, name in enumerate(names)},
        noise={**dict.fromkeys(names, 0.5), "v": "sqrt(v)"},
        jumps=[eg.Jump("v", {"n": 1})],
        domain={"v": eg.NonNegative()},
        let={"twice": "2*x29"},
    )
    result = model.simulate([0, 1], 10_000, rng=1).isel(time=1)
    assert all(near(result[name], np.exp(-i / 30)) for i, name in enumerate(names))
    assert near(result.n, 1) and result.v.min() >= 0 and (result.twice == 2 * result.x29).all()


@pytest.mark.skipif(os.name != "posix", reason="sends itself a signal")
def test_ctrl_c_ends_even_one_endless_path_and_frees_the_threads():
    WELL.simulate(1, dt=0.1)
    threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt):
        WELL.simulate(1e9, dt=0.01, threads=1)
        time.sleep(1)
    assert WELL.simulate(1, dt=0.1, threads=1).x.size == 1


@pytest.mark.parametrize(
    "times",
    [np.array([0.5, 1.0]), np.array([0, 3]), np.array(["a", "bc"]), pd.Index(["a", 1]), pd.RangeIndex(2)],
)
def test_quick_labels_match_the_public_constructor(times):
    variables = {"x": (("path", "time"), np.ones((3, 2))), "stop_time": (("path",), np.zeros(3))}
    coordinates = {"time": times, "width": ("time", np.ones(2))}
    quick, public = (make(variables, coordinates, {"seed": 1}) for make in (dataset, xr.Dataset))
    xr.testing.assert_identical(data_array("x", variables["x"], coordinates, {}), public["x"])
    assert quick.indexes["time"].dtype == public.indexes["time"].dtype
    xr.testing.assert_identical(quick, public)
    xr.testing.assert_identical(quick.sel(time=times[1]), public.sel(time=times[1]))
    assert repr(quick) == repr(public)
