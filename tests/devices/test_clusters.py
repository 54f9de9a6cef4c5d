"""Executors in other processes give the bits of one thread, even if a worker dies."""

import multiprocessing
import os
import signal
import threading
import time
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pytest
import xarray as xr

import ergode as eg
from ergode import cli
from ergode.engine.kernel import Kernel, compilations
from ergode.engine.runner import Runner, cancel_flag
from ergode.mcmc import driver

TIMES = np.linspace(0, 2, 9)
WELL = eg.Process({"x": -1.0}, {"sigma": 0.7}, {"x": lambda x: x - x**3}, {"x": "sigma"})
PATIENCE = 120


@pytest.fixture(scope="module")
def processes():
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
        yield pool


@pytest.fixture(params=["client", "processes"])
def executor(request):
    return request.getfixturevalue(request.param)


@pytest.mark.parametrize("keep", ["paths", "summary"])
def test_ensembles_and_sweeps(executor, keep):
    options = {"dt": 0.02, "keep": keep, "until": "x > 0.5", "sweep": {"sigma": [0.3, 0.9]}}
    xr.testing.assert_identical(
        WELL.simulate(TIMES, 20_001, 5, executor=executor, **options),
        WELL.simulate(TIMES, 20_001, 5, threads=1, **options),
    )


def test_integrals_and_expectations(client, monkeypatch):
    monkeypatch.setattr("ergode.integration.sampler._LEAST_SENT_ROUND", 0)

    def values(**options):
        integral = eg.integrate(lambda x: np.exp(-np.sum(x**2)), [(0, 1)] * 3, rtol=1e-6, rng=2, **options)
        return integral.value, WELL.expect("x^2", 1, atol=2e-3, rng=2, **options).value

    assert values(executor=client) == values(threads=1)


@pytest.mark.parametrize("method", ["metropolis", "nuts"])
def test_markov_chain_monte_carlo(client, method, monkeypatch):
    monkeypatch.setattr(driver, "_WORK_IN_A_PART", 3e6)
    options = {"method": method, "chains": 20, "draws": 600, "rng": 1, "let": {"y": "2*x"}}
    here = eg.sample(lambda x: -(x**2), {"x": 0.1}, threads=1, **options)
    monkeypatch.setattr(Kernel, "launch", only_while_warming(Kernel.launch))
    xr.testing.assert_identical(here, eg.sample(lambda x: -(x**2), {"x": 0.1}, executor=client, **options))


def only_while_warming(launch):
    def checked(kernel, arguments, *sizes):
        assert arguments.get("warming", True)
        launch(kernel, arguments, *sizes)

    return checked


def test_the_command_line_takes_a_scheduler(client, tmp_path, capsys):
    model = tmp_path / "well.toml"
    model.write_text(eg.model_text(eg.models.double_well()))
    for command in (
        ["simulate", str(model), "--to", "1", "--summary"],
        ["integrate", "sin(x)", "--over", "x=0:1", "--evaluations", "3e8"],
        ["sample", "-x^2", "--start", "x=0"],
    ):
        printed, tasks = [], client.run(lambda dask_worker: dask_worker.state.executed_count)
        for extra in ([], ["--scheduler", client.scheduler.address]):
            assert cli.run([*command, "--seed", "1", "--json", *extra]) == 0
            printed.append(capsys.readouterr().out)
        assert printed[0] == printed[1]
        assert tasks != client.run(lambda dask_worker: dask_worker.state.executed_count)


def test_gibbs(client):
    conditionals, options = {"x": "Normal(y/2, 1)", "y": "Normal(x/2, 1)"}, {"draws": 2000, "rng": 1}
    here, there = (eg.gibbs(conditionals, {"x": 0, "y": 0}, **options, executor=on) for on in (None, client))
    xr.testing.assert_identical(here, there)


def test_each_worker_compiles_once(client):
    client.run(lambda: WELL.simulate(1, 50_000, 1, dt=0.01, keep="summary"))  # What all summaries share.
    model, before = eg.Process({"x": 0.0}, {"k": 1.0}, {"x": "-k*x^5"}, {"x": 0.37}), client.run(compilations)
    for k in (1.0, 2.0):
        model.with_params(k=k).simulate(1, 50_000, 1, dt=0.01, keep="summary", executor=client)
    assert max(count - before[worker] for worker, count in client.run(compilations).items()) == 1


def test_a_fault_on_a_worker_is_explained(executor):
    model = eg.Process({"x": 1.0}, {"a": 9.0}, {"x": "sqrt(a - x) + 1"})
    with pytest.raises(ValueError, match="In row 1 of the sweep.*drift"):
        model.simulate(1, 9, dt=0.01, sweep={"a": [9.0, 1.5]}, executor=executor)


def test_short_chunks_travel_together_and_keep_their_order(executor, monkeypatch):
    tasks, submit = [], executor.submit
    monkeypatch.setattr(executor, "submit", lambda *job, **named: tasks.append(0) or submit(*job, **named))
    found = list(Runner(executor=executor).map(lambda start, stop: (start, stop), 10_000, 3))
    assert found == [(start, min(start + 3, 10_000)) for start in range(0, 10_000, 3)]
    assert len(tasks) < 300


def test_an_error_stops_the_chunks_that_are_running(executor, tmp_path):
    started, stopped = tmp_path / "started", tmp_path / "stopped"

    def wait_for(condition):
        deadline = time.monotonic() + PATIENCE
        while not condition() and time.monotonic() < deadline:
            time.sleep(0.01)
        return condition()

    def work(start, _stop):
        if start == 0:
            raise KeyError("first chunk")
        started.touch()
        if wait_for(lambda: cancel_flag()[0]):
            stopped.touch()

    with pytest.raises(KeyError, match="first chunk"):
        list(Runner(executor=executor).map(work, 2, 1))
    assert not started.exists() or wait_for(stopped.exists)


def test_what_cannot_travel_is_named(client):
    lock = threading.Lock()
    with pytest.raises(ValueError, match="cannot be sent to another process"):
        list(Runner(executor=client).map(lambda *_: lock.locked(), 2, 1))


def test_a_closed_client_is_named(client):
    with type(client)(client.scheduler.address, set_as_default=False) as closed:
        pass
    with pytest.raises(ValueError, match="Dask client that is closed"):
        WELL.simulate(1, dt=0.1, executor=closed)


def test_a_worker_killed_in_mid_run_changes_nothing(client, monkeypatch):
    options = {"dt": 0.002, "keep": "summary"}
    expected = WELL.simulate(TIMES, 100_000, 5, threads=1, **options)
    monkeypatch.setattr("ergode.engine.workers._LARGEST_REPEATED_PARCEL", 0)
    monkeypatch.setattr("ergode.engine.workers._SECONDS_PER_TASK", 0)  # So that there is a ninth task.
    workers, submit, tasks = client.run(os.getpid), client.submit, []

    def submit_then_kill(*job, **named):
        tasks.append(submit(*job, **named))
        if len(tasks) == 9:  # Some results are in, and others under way. This worker holds the model.
            holder = client.who_has(tasks[:1])[tasks[0].key][0]
            os.kill(workers[holder], getattr(signal, "SIGKILL", signal.SIGTERM))
        return tasks[-1]

    monkeypatch.setattr(client, "submit", submit_then_kill)
    xr.testing.assert_identical(WELL.simulate(TIMES, 100_000, 5, executor=client, **options), expected)
    client.wait_for_workers(2, PATIENCE)
    assert len(set(client.run(os.getpid).values()) & set(workers.values())) == 1
