import csv
import json

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st

import ergode as eg
from ergode.files import json_text, load, results_csv, save
from ergode.files.model_file import model_from_text

SEED = 2**63 - 1
LABELS = ["=1+1", "NA", "01", "'=x", "-2+3", "-1", 'a "b",\nc', "é/ü", "", "@x"]
formats = pytest.mark.parametrize("suffix", [".nc", ".csv", ".json"])


def again(result, path, **options):
    save(result, path, **options)
    loaded = load(path)
    assert loaded.attrs.pop("version") == eg.__version__
    return loaded


def mixed_dataset():
    rng = np.random.default_rng(0)
    return xr.Dataset(
        {
            "x": (("path", "time"), rng.normal(size=(3, 4)), {"units": "m"}),
            "count": (("time", "path"), 2**62 + np.arange(12).reshape(4, 3)),
            "stop_time": ("path", [np.nan, np.inf, 1e-310]),
            "stopped": ("path", [True, False, True]),
            "share": ("state", rng.random(len(LABELS))),
            "mean": -np.inf,
        },
        {"time": pd.date_range("2020-01-01", periods=4, freq="12h", unit="ns"), "state": LABELS},
        {"seed": SEED, "dt": 0.1, "jumps": ["a", "b"], "exact": True, "until": None, "huge": 2**100 + 1},
    )


@formats
def test_a_dataset_comes_back_exactly(tmp_path, suffix):
    loaded = again(mixed_dataset(), tmp_path / f"r{suffix}")
    xr.testing.assert_identical(loaded, mixed_dataset())
    assert loaded["count"].dtype == np.int64
    assert loaded["stopped"].dtype == bool
    assert type(loaded.attrs["seed"]) is int


@formats
@pytest.mark.parametrize("states", [[("a", 1), ("b", 2)], ["a", 1], [3, 5]])
def test_an_array_keeps_its_labels(tmp_path, suffix, states):
    law = eg.MarkovChain([[0.9, 0.1], [0.5, 0.5]], states).evolve([0, 1, 2])
    xr.testing.assert_identical(again(law, tmp_path / f"r{suffix}"), law)


@formats
def test_a_posterior_comes_back_as_a_tree(tmp_path, suffix):
    rng, coords = np.random.default_rng(0), {"chain": [0, 1], "draw": np.arange(5)}
    dims = ("chain", "draw")
    posterior = {"mu": (dims, rng.random((2, 5))), "z": ((*dims, "i", "j"), rng.random((2, 5, 3, 2)))}
    groups = {
        "/": xr.Dataset(attrs={"seed": 1}),
        "posterior": xr.Dataset(posterior, coords | {"i": list("abc")}),
        "sample_stats": xr.Dataset({"mu": (dims, rng.random((2, 5)) < 0.5)}, coords),
    }
    tree = xr.DataTree.from_dict(groups)
    xr.testing.assert_identical(again(tree, tmp_path / f"r{suffix}"), tree)
    if suffix == ".csv":
        assert pd.read_csv(tmp_path / "r.csv").shape == (10, 2 + 1 + 6 + 1)


@formats
def test_series_and_frames_come_back(tmp_path, suffix):
    scores = pd.Series(np.arange(len(LABELS)) / 7, pd.Index(LABELS, name="node"), name="pagerank")
    pd.testing.assert_series_equal(again(scores, tmp_path / f"s{suffix}"), scores)
    frame = eg.MarkovChain(np.eye(4), ["=1+1", "CCC/C", "from", "row"]).to_frame()
    pd.testing.assert_frame_equal(again(frame, tmp_path / f"f{suffix}"), frame)
    empty = pd.DataFrame({"x": np.zeros(0)}, np.arange(0))
    pd.testing.assert_frame_equal(again(empty, tmp_path / f"e{suffix}"), empty)


@formats
@pytest.mark.parametrize("order", [1, 2])
def test_a_fit_comes_back_with_its_model(tmp_path, suffix, order):
    fit = eg.MarkovChain.fit("abbabaabbbaaabab", order)
    loaded = again(fit, tmp_path / f"r{suffix}")
    assert loaded.params.index.tolist() == fit.params.index.tolist()
    np.testing.assert_array_equal(loaded.params, fit.params)
    np.testing.assert_array_equal(loaded.model.matrix, fit.model.matrix)
    assert (loaded.aic, loaded.bic) == (fit.aic, fit.bic)


@formats
def test_a_saved_run_can_be_repeated_from_the_file_alone(tmp_path, suffix):
    model = eg.Process({"x": 1.0}, {"s": 0.3}, {"x": "-x"}, {"x": "s"}).with_params(s=0.7)
    save(model.simulate([0.5, 1], 5, dt=0.1), tmp_path / f"r{suffix}", model=model)
    loaded = load(tmp_path / f"r{suffix}")
    attrs = loaded.attrs
    repeated = model_from_text(attrs["model"]).simulate(
        loaded.time, attrs["paths"], attrs["seed"], dt=attrs["dt"], method=attrs["method"]
    )
    xr.testing.assert_equal(repeated, loaded)


def test_other_programs_read_the_files(tmp_path):
    result = mixed_dataset()[["x", "stop_time"]]
    for suffix in (".nc", ".csv", ".json"):
        save(result, tmp_path / f"r{suffix}")
    with xr.open_dataset(tmp_path / "r.nc") as opened:
        xr.testing.assert_equal(opened, result)
        assert opened.attrs["seed"] == SEED
    table = pd.read_csv(tmp_path / "r.csv")
    assert list(table) == ["path", "time", "x", "stop_time"]
    np.testing.assert_allclose(table["x"], result["x"].values.ravel(), rtol=1e-13)
    strict = json.loads((tmp_path / "r.json").read_text(), parse_constant=pytest.fail)
    assert strict["data_vars"]["stop_time"]["data"] == [None, "Infinity", 1e-310]


@given(st.lists(st.text("=+-@'\t\r 1a,\"", max_size=4), min_size=1, max_size=5, unique=True))
def test_no_label_is_a_formula_in_a_spreadsheet(tmp_path_factory, labels):
    path = tmp_path_factory.mktemp("labels") / "r.csv"
    frame = pd.DataFrame(1.5, pd.Index(labels, name="=name"), labels)
    pd.testing.assert_frame_equal(again(frame, path), frame)
    with path.open(newline="") as file:
        for cell in (cell for row in csv.reader(file) for cell in row):
            assert not cell.lstrip().startswith(tuple("=+-@")) or cell[1:].isdigit()


@formats
def test_large_arrays_are_written_in_pieces(tmp_path, suffix, monkeypatch):
    monkeypatch.setattr(json_text, "_VALUES_A_PIECE", 50)
    monkeypatch.setattr(results_csv, "_CELLS_A_BATCH", 50)
    values = np.random.default_rng(0).random((3, 20, 7, 2))
    result = xr.Dataset({"x": (("set", "path", "time"), values[..., 0])})
    xr.testing.assert_identical(again(result, tmp_path / f"r{suffix}"), result)


@formats
def test_an_interrupted_write_leaves_the_old_file(tmp_path, suffix, monkeypatch):
    path = tmp_path / f"r{suffix}"
    save(pd.Series([1.0]), path)
    before = {each.name: each.read_bytes() for each in tmp_path.iterdir()}

    def interrupt(_):
        raise KeyboardInterrupt

    monkeypatch.setattr("os.fsync", interrupt)
    with pytest.raises(KeyboardInterrupt):
        save(pd.Series([2.0]), path)
    assert {each.name: each.read_bytes() for each in tmp_path.iterdir()} == before


@formats
def test_a_later_format_is_refused(tmp_path, suffix, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("ergode.files.stored.FORMAT", 2)
        save(pd.Series([1.0]), tmp_path / f"r{suffix}")
    with pytest.raises(ValueError, match=r"format 2.*Upgrade"):
        load(tmp_path / f"r{suffix}")


def test_bad_requests_name_their_cause(tmp_path):
    series = pd.Series([1.0])
    with pytest.raises(ValueError, match="must end in"):
        save(series, tmp_path / "r.txt")
    with pytest.raises(ValueError, match="no folder"):
        save(series, tmp_path / "none" / "r.nc")
    with pytest.raises(ValueError, match="Cannot save a dict"):
        save({}, tmp_path / "r.nc")
    save(series, tmp_path / "r.csv")
    for name, cause in {
        "r.csv": "has changed",
        "x.csv": "no x.csv.json",
        "x.nc": "damaged",
        "x.json": "not a",
    }.items():
        (tmp_path / name).write_text("[1]")
        with pytest.raises(ValueError, match=cause):
            load(tmp_path / name)


@formats
@pytest.mark.parametrize("value", [0.5, np.array([0.5, 2.0])])
def test_an_estimate_comes_back(tmp_path, suffix, value):
    points = xr.Dataset({"x": ("point", [0.1, 0.2, 0.3]), "value": ("point", [1.0, 2.0, 3.0])})
    rounds = [(10, value, value / 5), (40, value, value / 10)]
    estimate = eg.Estimate(value, value / 10, 40, "plain", "atol", seed=SEED, points=points, rounds=rounds)
    save(estimate, tmp_path / f"r{suffix}")
    loaded = load(tmp_path / f"r{suffix}")
    assert (repr(loaded), loaded.seed, loaded.details) == (repr(estimate), SEED, {"version": eg.__version__})
    np.testing.assert_array_equal(loaded.interval(), estimate.interval())
    xr.testing.assert_identical(loaded.history, estimate.history)
    xr.testing.assert_identical(loaded.points, points)
