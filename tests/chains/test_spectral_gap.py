"""Spectral gaps of chains that are large, or whose eigenvalues rounding would move."""

import numpy as np
import pytest
from scipy import linalg, sparse

import ergode as eg
from ergode.chains import gap, modes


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
    monkeypatch.setattr(modes, "_MOST_LINKS_FOLLOWED", 1)
    with pytest.warns(eg.AccuracyWarning, match="1% too large"):
        assert chains[0].spectral_gap() == pytest.approx(exact[0], rel=0.02)


def success_runs(size, chance):
    """The length of the present run of successes, up to a cap."""
    matrix = sparse.lil_array((size, size))
    matrix[:, 0] = 1 - chance
    matrix[np.arange(size), np.minimum(np.arange(size) + 1, size - 1)] = chance
    return matrix.tocsr()


@pytest.mark.parametrize("size", [30, 300, 3000])
def test_a_long_one_way_run_forgets_its_start_entirely(size):
    runs, stay = success_runs(size, 0.7), sparse.eye_array(size)
    assert eg.MarkovChain(runs).spectral_gap() == pytest.approx(1)
    assert eg.MarkovChain(0.2 * runs + 0.8 * stay).spectral_gap() == pytest.approx(0.2)
    assert eg.ContinuousChain(5 * (runs - stay)).spectral_gap() == pytest.approx(5)


def test_a_long_countdown():
    assert eg.MarkovChain(success_runs(300, 0.7).toarray()).spectral_gap() == pytest.approx(1)
    backward = eg.MarkovChain(success_runs(300, 0.7)).reversed()
    assert backward.spectral_gap() == pytest.approx(1)
    assert eg.ContinuousChain(backward.matrix - sparse.eye_array(300)).spectral_gap() == pytest.approx(1)


def test_a_chain_that_remembers_only_its_last_draws():
    pattern = "HTHHTHTHHTHHTHTHHTHTHHTHHTHTHHTHHT"
    matrix = np.zeros((len(pattern) + 1,) * 2)
    for matched in range(len(matrix)):
        for side, chance in (("H", 0.3), ("T", 0.7)):
            seen = pattern[:matched] + side
            matrix[matched, max(n for n in range(len(matrix)) if seen.endswith(pattern[:n]))] += chance
    assert eg.MarkovChain(matrix).spectral_gap() == pytest.approx(1)


def batch_queue(size):
    """Pairs arrive at the rate 1, and single customers leave at the rate 6."""
    return sparse.diags_array([np.full(size - 1, 6.0), np.ones(size - 2)], offsets=[-1, 2]).tocsr()


@pytest.mark.parametrize("size", [300, 3000])
def test_a_drift_that_is_not_reversible(size):
    """Without end, the gap is 7 - min(z² + 6/z). The ends add a multiple of 1 / size²."""
    endless, rates = 7 - 3 * 3 ** (2 / 3), batch_queue(size)
    steps = rates / 10 + sparse.diags_array(1 - rates.sum(axis=1) / 10)
    for found in (eg.ContinuousChain(rates).spectral_gap(), 10 * eg.MarkovChain(steps).spectral_gap()):
        assert 0 < found - endless < 100 / size**2
    assert 0 < 10 * eg.MarkovChain(steps, absorbing=[0]).spectral_gap() - endless < 100 / size**2


def test_a_gap_that_hangs_on_rounding_warns():
    """Similar to a run of successes, but with nothing in its entries to show it."""
    runs = success_runs(60, 0.7).toarray()
    mixer = linalg.expm(1e-4 * np.diff(np.random.default_rng(0).random((60, 60))[:, [*range(60), 0]]))
    blurred = 0.5 * mixer @ runs @ np.linalg.inv(mixer) + 0.5 * np.full(60, 1 / 60)
    with pytest.warns(eg.AccuracyWarning, match="as small as rounding"):
        eg.MarkovChain(blurred).spectral_gap()


@pytest.mark.parametrize("period", [2, 3, 7])
def test_a_cycle_that_is_very_rarely_broken(period):
    """Staying put with chance p takes p (1 - cos(2 pi / period)) from the modulus."""
    chain = eg.MarkovChain(np.roll(np.eye(period), 1, axis=1) + 1e-20 * np.eye(period))
    assert chain.spectral_gap() / 1e-20 == pytest.approx(1 - np.cos(2 * np.pi / period))
