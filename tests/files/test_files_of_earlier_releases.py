"""Version 0.1.0 wrote the files in release_0_1_0, and gave the numbers here. Never write them again."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import xarray as xr

import ergode as eg

OLD = Path(__file__).with_name("release_0_1_0")
PATHS = xr.Dataset(
    {
        "x": (
            ("path", "time"),
            [
                [0.7603604015695355, 0.7603604015695355],
                [0.42011136132698196, 0.32618660503443725],
                [0.694370779222886, 0.10504928245792795],
            ],
        ),
        "n": (("path", "time"), [[2, 2], [1, 2], [1, 2]]),
    },
    {"time": [0.5, 1.0]},
)
SETTINGS = {"method": "weak2", "dt": 0.032721119669968365, "paths": 3, "seed": 1, "version": "0.1.0"}


def contents(folder):
    return {each: each.read_bytes() for each in folder.rglob("*") if each.is_file()}


@pytest.mark.parametrize("name", ["paths.nc", "paths.csv", "paths.json", "finished.zarr"])
def test_paths(name):
    paths = eg.load(OLD / name)
    xr.testing.assert_equal(paths[["x", "n"]], PATHS)
    np.testing.assert_allclose(paths["stop_time"], [0.2227, 0.6936, 0.8348], atol=5e-5)
    assert paths.attrs.items() >= SETTINGS.items() and paths["n"].dtype == np.int64
    assert name.endswith("zarr") or paths.attrs["model"] == (OLD / "model.toml").read_text("utf-8")


def test_a_model_file():
    last = eg.read_model(OLD / "model.toml").simulate(1, 10_000, rng=1, keep="summary").isel(time=0)
    for name, mean in {"x": np.exp(-1), "n": 2}.items():
        assert abs(last[f"{name}_mean"] - mean) < 4.5 * last[f"{name}_stderr"]


@pytest.mark.parametrize("name", ["law.json", "law.csv"])
def test_a_law(name):
    law = eg.load(OLD / name)
    assert (law.dims, law.name, law.attrs["error"]) == (("time", "x"), "density", 0.0004489993484073077)
    assert law.sel(time=1, x=[-0.5, 1.5]).values.tolist() == [0.43585348358347425, 0.06297033428115713]
    assert abs(law.ergode.mean("x").item()) < 1e-9


@pytest.mark.parametrize("name", ["draws.nc", "draws.csv"])
def test_draws(name):
    draws = eg.load(OLD / name)
    x = draws["posterior"]["x"]
    assert x.values[:, 0].tolist() == [-2.36311216946823, 1.1159901510342078]
    np.testing.assert_allclose(draws["sample_stats"]["lp"], -(x**2) / 2)
    assert (draws.attrs["method"], draws["sample_stats"].attrs["drawn"]) == ("metropolis", 41)


def test_an_estimate():
    area = eg.load(OLD / "integral.json")
    assert (area.value, area.stderr) == (0.33333333333333337, 2.96059473233375e-16)
    assert area.account == "32,768 evaluations by sobol, met rtol"
    assert area.history["value"][-1] == area.value


@pytest.mark.parametrize("name", ["fit.json", "fit.csv"])
def test_a_fit(name):
    fit = eg.load(OLD / name)
    np.testing.assert_allclose(fit.params["estimate"], [1 / 3, 2 / 3, 0.6, 0.4])
    np.testing.assert_allclose(fit.model.matrix.ravel(), fit.params["estimate"])
    assert (fit.log_likelihood, fit.model.states.tolist()) == (-7.184143344815159, ["a", "b"])


def test_an_unfinished_store_is_neither_continued_nor_lost(tmp_path, monkeypatch):
    monkeypatch.setattr(eg, "__version__", "0.2.0")
    partial = shutil.copytree(OLD / "unfinished.zarr.partial", tmp_path / "run.zarr.partial")
    before, chain = contents(tmp_path), eg.MarkovChain([[0.9, 0.1], [0.5, 0.5]], ["sun", "snow"])
    with pytest.raises(ValueError, match="Ergode 0.1.0 made it.*only that version can finish it.*eg.load"):
        chain.simulate([1, 2], 600, rng=1, store=tmp_path / "run.zarr")
    assert contents(tmp_path) == before
    with pytest.warns(eg.AccuracyWarning, match="unfinished"):
        paths = eg.load(partial)
    assert (paths["state"].shape, paths.attrs["states"]) == ((256, 2), ["sun", "snow"])


def test_a_finished_store_is_not_taken_for_a_new_run(tmp_path, monkeypatch):
    monkeypatch.setattr(eg, "__version__", "0.2.0")
    store = shutil.copytree(OLD / "finished.zarr", tmp_path / "run.zarr")
    before = contents(tmp_path)
    with pytest.raises(ValueError, match="Ergode 0.1.0 made it.*eg.load"):
        eg.read_model(OLD / "model.toml").simulate([0.5, 1], 3, rng=1, until="n >= 2", store=store)
    assert contents(tmp_path) == before
