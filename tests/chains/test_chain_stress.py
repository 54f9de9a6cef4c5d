"""Generated chains against plain linear algebra, calls from several threads, and Ctrl-C."""

import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse
from scipy.sparse import csgraph

import ergode as eg
from ergode.chains import matrices, structure
from ergode.chains.elimination import Factors, plan_for
from ergode.chains.sweeps import Sweeps
from ergode.engine import runner
from ergode.engine.interrupts import interruptibly

generated = settings(derandomize=True, max_examples=40, deadline=None)
seeds = st.integers(0, 2**32)


def random_weights(size, links, seed):
    rng = np.random.default_rng(seed)
    weights = rng.uniform(0.2, 1, (size, size)) * (rng.random((size, size)) < links / size)
    return weights + np.diag(weights.sum(axis=1) == 0)


@generated
@given(st.integers(2, 130), st.sampled_from([3, 6, 200]), seeds, st.booleans())
def test_gaps_of_generated_chains(size, links, seed, is_sparse):
    matrix = eg.MarkovChain(random_weights(size, links, seed), normalize=True).matrix
    values, form = np.linalg.eigvals(matrix), sparse.csr_array if is_sparse else np.array
    assert eg.MarkovChain(form(matrix)).spectral_gap() == pytest.approx(
        1 - np.sort(abs(values))[-2], abs=1e-5
    )
    gap = eg.ContinuousChain(form(matrix - np.diag(matrix.diagonal()))).spectral_gap()
    assert gap == pytest.approx(1 - np.sort(values.real)[-2], abs=1e-5)


@generated
@given(st.integers(1, 120), st.sampled_from([1, 2, 30]), seeds)
def test_structure_of_generated_chains(size, links, seed):
    weights = random_weights(size, links, seed)
    reach, first = np.isfinite(csgraph.shortest_path(weights)), np.arange(size) == 0
    for rates in (weights, sparse.csr_array(weights)):
        classes = structure.find_classes(rates)
        np.testing.assert_array_equal(classes.labels == classes.labels[:, None], reach & reach.T)
        np.testing.assert_array_equal(classes.recurrent, (reach <= reach.T).all(axis=1))
        np.testing.assert_array_equal(structure.reachable(rates, first, backward=True), reach[:, 0])
        longer = matrices.with_extra_state(rates, weights[0], weights[-1], 0.5)
        expected = np.block([[weights, weights[:1].T], [weights[-1], 0.5]])
        np.testing.assert_array_equal(matrices.as_dense(longer), expected)


@generated
@given(st.integers(401, 440), st.integers(0, 40), seeds)
def test_systems_of_generated_bands(size, reach, seed):
    rates = np.triu(np.tril(random_weights(size, size / 2, seed), reach), -reach)
    leak, reward = np.random.default_rng(seed).uniform(0.01, 1, (2, size))
    factors = Factors(sparse.csr_array(rates), leak, plan_for(sparse.csr_array(rates)))
    system = np.diag(rates.sum(axis=1) + leak) - rates
    np.testing.assert_allclose(system @ factors.solve_right(reward), reward, rtol=1e-9)
    np.testing.assert_allclose(factors.solve_left(reward) @ system, reward, rtol=1e-9)


def test_sweeps_do_not_depend_on_the_number_of_cores(monkeypatch):
    links, results = sparse.random_array((60_000, 60_000), density=1.5e-4, rng=0, format="csr"), []
    for cores in (1, 2, 7):
        monkeypatch.setattr(runner, "available_cores", lambda cores=cores: cores)
        results.append(np.empty(60_000))
        Sweeps(links, 1, True).sweep(np.ones(60_000), results[-1], lambda states: 0)
        np.testing.assert_array_equal(results[-1], results[0])
    assert results[0].mean() == pytest.approx(1, abs=0.05)


def test_threads_share_a_chain():
    def ask(chain):
        paths = chain.simulate(range(50), 3, rng=1)["state"]
        found = chain.stationary(), chain.passage_times(0), chain.evolve(7), paths, eg.pagerank(chain.matrix)
        return np.concatenate([np.ravel(each) for each in found])

    alone, shared = (
        eg.MarkovChain(sparse.csr_array(random_weights(500, 12, 0)), normalize=True) for _ in "ab"
    )
    with ThreadPoolExecutor(4) as pool:
        for result in pool.map(ask, [shared] * 4):
            np.testing.assert_allclose(result, ask(alone), rtol=1e-12)


def test_ctrl_c_does_not_wait_for_a_long_call():
    release, finished = threading.Event(), threading.Event()

    def call():
        signal.raise_signal(signal.SIGINT)
        release.wait(30)
        finished.set()

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            interruptibly(call)
        assert not finished.is_set()
    finally:
        release.set()
        signal.signal(signal.SIGINT, previous)
    with pytest.raises(ZeroDivisionError):
        interruptibly(lambda: 1 / 0)
