"""Ensembles streamed to disk, interrupted and resumed."""

import errno
import os
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest
import xarray as xr

import ergode as eg
from ergode.api import store
from ergode.paths import ensemble
from ergode.paths.faults import PathError

pytest.importorskip("zarr", reason="it needs the extra 'store'")

TIMES = np.linspace(0, 2, 9)
MODEL = """eg.Process(
    {"x": -1.0, "y": 0.0, "n": 0}, {"sigma": 0.7}, {"x": lambda x, y: x - x**3 + y, "y": "-y"},
    {"x": "sigma", "y": 0.1}, jumps=[eg.Jump(2, {"n": 1, "y": "Normal(0, 1)"})])"""
JUMPY = eval(MODEL)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.zarr"


@pytest.fixture
def launched(monkeypatch):
    """The first path of each block that is simulated."""
    starts, fill = [], ensemble._Work.fill
    monkeypatch.setattr(ensemble._Work, "fill", lambda *given: starts.append(given[1]) or fill(*given))
    return starts


@pytest.mark.parametrize(
    "options", [{}, {"until": "x > 0", "sweep": {"sigma": [0.2, 1.0]}}, {"paths": 1}, {"times": 1}]
)
def test_a_store_holds_what_memory_would(path, options):
    options = {"times": TIMES, "paths": 700, "rng": 3, "dt": 0.05, **options}
    expected, stored = JUMPY.simulate(**options), JUMPY.simulate(store=path, **options)
    xr.testing.assert_equal(stored, expected)
    xr.testing.assert_equal(xr.open_zarr(path, consolidated=False), expected)
    assert stored.attrs.items() >= expected.attrs.items() and stored["n"].dtype == np.int64
    assert os.listdir(path.parent) == [path.name]


@pytest.mark.parametrize("until", [None, "snow"])
def test_a_chain_is_stored_and_resumed(path, until, monkeypatch):
    chain = eg.MarkovChain([[0.9, 0.1], [0.5, 0.5]], ["sun", "snow"])
    options, flush = {"times": range(70), "paths": 700, "start": "sun", "until": until}, store._flush

    def interrupt(chunks):
        if chunks.name == "1":
            raise KeyboardInterrupt

    monkeypatch.setattr(store, "_flush", interrupt)
    with pytest.raises(KeyboardInterrupt):
        chain.simulate(store=path, **options)
    monkeypatch.setattr(store, "_flush", flush)
    stored = chain.simulate(store=path, **options)
    xr.testing.assert_equal(stored, chain.simulate(rng=stored.attrs["seed"], **options))
    assert stored.attrs["states"] == ["sun", "snow"]
    with pytest.raises(ValueError, match="holds another run"):
        chain.simulate(store=path, **options | {"start": "snow"})


def test_memory_does_not_grow_with_the_paths(path, monkeypatch):
    monkeypatch.setattr(store, "_VALUES_PER_BLOCK", 2**17)
    model, times = eg.models.wiener(), np.arange(1.0, 1001)
    model.simulate(times, 200, 1, store=path.with_name("warm.zarr"))
    tracemalloc.start()
    stored = model.simulate(times, 8000, 1, store=path, threads=1)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < stored["x"].nbytes / 4


def test_a_killed_run_resumes_in_another_process_with_its_own_seed(path, launched):
    code = f"""
import os, numpy as np, ergode as eg
from ergode.api import store
flush, store._SECONDS_BETWEEN_RECORDS = store._flush, 0
store._flush = lambda chunks: os._exit(9) if chunks.name == "2" else flush(chunks)
{MODEL}.simulate(np.linspace(0, 2, 9), 1000, dt=0.05, store={str(path)!r})"""
    assert subprocess.run([sys.executable, "-c", code]).returncode == 9
    assert not path.exists()
    resumed = JUMPY.simulate(TIMES, 1000, dt=0.05, store=path, threads=1)
    assert launched == [512, 768]
    xr.testing.assert_equal(JUMPY.simulate(TIMES, 1000, dt=0.05, store=path), resumed)
    assert len(launched) == 2
    xr.testing.assert_equal(resumed, JUMPY.simulate(TIMES, 1000, resumed.attrs["seed"], dt=0.05))


def test_a_cluster_fills_a_store(path, client):
    stored = JUMPY.simulate(TIMES, 3000, 1, dt=0.05, store=path, executor=client)
    xr.testing.assert_equal(stored, JUMPY.simulate(TIMES, 3000, 1, dt=0.05))


def test_a_run_that_shortens_its_step_starts_afresh_and_is_found_again(path, monkeypatch):
    model, flush = eg.models.double_well(), store._flush
    first = model.simulate(1, 600, 1).attrs["dt"]

    def unstable_once(chunks):
        if chunks.name == "1":
            monkeypatch.setattr(store, "_flush", flush)
            error = PathError.__new__(PathError)
            error.unstable = True
            raise error

    monkeypatch.setattr(store, "_flush", unstable_once)
    stored = model.simulate(1, 600, 1, store=path)
    assert stored.attrs["dt"] == first / 4
    xr.testing.assert_identical(model.simulate(1, 600, 1, store=path), stored)


@pytest.mark.filterwarnings("ignore::ergode.errors.SpeedWarning")
def test_another_run_is_never_mixed_in_or_written_over(path):
    def pulled(strength):
        return eg.Process({"x": 1.0}, {"a": 1.0}, {"x": lambda x: -strength * float(str(x))}, {"x": "a"})

    model = eg.Process({"x": 1.0}, {"a": 1.0}, {"x": "-x"}, {"x": "a"})
    usual = {"times": 1, "paths": 9, "rng": 1, "dt": 0.1, "store": path}
    opaque = {"store": path.with_name("opaque.zarr")}
    stored = model.simulate(**usual).load()
    xr.testing.assert_equal(pulled(1).simulate(**usual | opaque), pulled(1).simulate(**usual | opaque))
    for other, changes in [
        (model.with_params(a=2.0), {}),
        (eg.Process({"x": 1.0}, {"a": 1.0}, {"x": "-x + (x > 99)"}, {"x": "a"}), {}),
        (eg.Process({"y": 1.0}, {"a": 1.0}, {"y": "-y"}, {"y": "a"}), {}),
        (pulled(2), opaque),
        *((model, change) for change in ({"rng": 2}, {"paths": 10}, {"times": 2}, {"dt": 0.05})),
    ]:
        with pytest.raises(ValueError, match="holds another run"):
            other.simulate(**usual | changes)
    xr.testing.assert_equal(model.simulate(**usual), stored)


@pytest.mark.parametrize(("blocks", "sizes"), [(0, (1, 0)), (2, (1, 512)), (3, (1, 700)), (4, (1, 700))])
def test_an_unfinished_store_gives_its_complete_paths_and_no_gaps(path, monkeypatch, blocks, sizes):
    options = {"times": TIMES, "paths": 700, "rng": 3, "dt": 0.05, "sweep": {"sigma": [0.2, 1.0]}}

    def fill_the_disk(chunks):
        if 3 * int(chunks.parent.name) + int(chunks.name) == blocks:
            raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patched, pytest.raises(OSError, match="No space.*goes on.*zarr.partial"):
        patched.setattr(store, "_flush", fill_the_disk)
        JUMPY.simulate(store=path, **options)
    with pytest.warns(eg.AccuracyWarning, match="unfinished"):
        part = eg.load(f"{path}.partial")
    whole = JUMPY.simulate(**options)
    xr.testing.assert_equal(part, whole.isel(set=slice(sizes[0]), path=slice(sizes[1])))
    JUMPY.simulate(store=path, **options)
    xr.testing.assert_equal(eg.load(path), whole)


def test_bad_stores_are_named(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    for options, message in [
        ({"store": tmp_path}, "not one of Ergode's stores"),
        ({"store": tmp_path / "notes.txt"}, "not one of Ergode's stores"),
        ({"store": tmp_path / "no" / "run.zarr"}, "there is no folder"),
        ({"store": 3}, "name of a folder"),
        ({"store": tmp_path / "run.zarr", "keep": "summary"}, "whole paths"),
        ({"store": tmp_path / "run.zarr", "paths": 10**15}, "GB of disk"),
    ]:
        with pytest.raises(ValueError, match=message):
            JUMPY.simulate(1, dt=0.5, **options)
    assert os.listdir(tmp_path) == ["notes.txt"]
