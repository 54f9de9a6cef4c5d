"""Spectral gaps of chains too large for all their eigenvalues to be found."""

import numpy as np
import pytest
from scipy import sparse

import ergode as eg
from ergode.chains import gap


def shift(size, by):
    return sparse.csr_array((np.ones(size), (np.arange(size), (np.arange(size) + by) % size)))


def walk(size, up, down):
    moves = sparse.diags_array([np.full(size - 1, down), np.full(size - 1, up)], offsets=[-1, 1]).tocsr()
    return moves + sparse.diags_array(1 - moves.sum(axis=1))


def random_chain(size):
    rng = np.random.default_rng(0)
    links = (rng.random(4 * size), (np.repeat(np.arange(size), 4), rng.integers(size, size=4 * size)))
    return eg.MarkovChain(sparse.csr_array(links, (size, size)) + 0.1 * shift(size, 1), normalize=True).matrix


@pytest.mark.parametrize("length", [40, 700])
def test_a_cycle_that_outlasts_diffusion(length):
    clock = (1 - 1e-8) * shift(3, 1) + 1e-8 * shift(3, 0)
    chain = eg.MarkovChain(sparse.kron(walk(length, 1e-3, 1e-3), clock))
    assert chain.spectral_gap() == pytest.approx(1.5e-8, rel=1e-5)


def test_a_ring_whose_slowest_mode_turns_quickly():
    chain = eg.MarkovChain((shift(2101, 700) + shift(2101, 701)) / 2)
    assert chain.spectral_gap() == pytest.approx(1 - np.cos(np.pi / 2101), rel=1e-6)


def test_an_oscillator_in_continuous_time():
    rates = sparse.kronsum(10 * (shift(400, 1) - shift(400, 0)), 0.03 * (walk(6, 0.25, 0.25) - shift(6, 0)))
    assert eg.ContinuousChain(rates).spectral_gap() == pytest.approx(10 - 10 * np.cos(np.pi / 200), rel=1e-6)


def test_transient_classes():
    deaths = eg.ContinuousChain(sparse.diags_array([np.arange(2.0, 3001)], offsets=[-1]))
    assert deaths.spectral_gap() == 2
    fair, biased = (eg.MarkovChain(walk(3000, up, 0.3), absorbing=[0]) for up in (0.3, 0.2))
    assert fair.spectral_gap() == pytest.approx(0.6 * (1 - np.cos(np.pi / 5999)), rel=1e-6)
    assert biased.spectral_gap() == pytest.approx(0.5 - 2 * 0.06**0.5 * np.cos(np.pi / 3000), rel=1e-5)


def test_a_long_queue():
    exact = 0.5 - 2 * 0.06**0.5 * np.cos(np.pi / 5000)
    assert eg.MarkovChain(walk(5000, 0.2, 0.3)).spectral_gap() == pytest.approx(exact, rel=1e-5)


def test_random_chains_against_all_eigenvalues(monkeypatch):
    matrix, identity = random_chain(450), sparse.eye_array(450)
    speeds = sparse.diags_array(np.geomspace(1e-5, 1e3, 450))
    chains = [
        eg.MarkovChain(matrix),
        eg.MarkovChain(0.1 * matrix + 0.9 * identity),
        eg.MarkovChain(1e-9 * matrix + (1 - 1e-9) * identity),
        eg.ContinuousChain(matrix - identity),
        eg.ContinuousChain(speeds @ (matrix - identity)),
    ]
    exact = [chain.spectral_gap() for chain in chains]
    monkeypatch.setattr(gap, "MOST_DENSE", 100)
    np.testing.assert_allclose([chain.spectral_gap() for chain in chains], exact, rtol=1e-5)
    monkeypatch.setattr(gap, "_MOST_LINKS_FOLLOWED", 1)
    with pytest.warns(eg.AccuracyWarning, match="1% too large"):
        assert chains[0].spectral_gap() == pytest.approx(exact[0], rel=0.02)
