"""The error that `evolve` reports, and laws that travel as a sharp front."""

import numpy as np
import pytest
from scipy import sparse, stats

import ergode as eg
from ergode.chains import krylov


@pytest.mark.parametrize(("size", "time", "most"), [(40, 100, 1e-12), (3000, 20, 1e-12), (3000, 1e6, 1e-9)])
def test_the_error_is_an_estimate(size, time, most):
    step = sparse.eye_array(size, k=1) + sparse.eye_array(size, k=1 - size)
    law = eg.ContinuousChain((step + step.T) / 4).evolve(time)
    exact = np.fft.ifft(np.exp(-time * np.sin(np.pi * np.fft.fftfreq(size)) ** 2)).real
    assert abs(law.values[0] - exact).sum() < 3 * law.attrs["error"] < 3 * most


def test_a_travelling_front_is_stepped(monkeypatch):
    windows, project = [], krylov._project
    monkeypatch.setattr(krylov, "_project", lambda *given: windows.append(1) or project(*given))
    size, arrivals = 4000, 3000.0
    rates = sparse.diags_array([np.arange(1.0, size), np.full(size - 1, arrivals)], offsets=[-1, 1])
    times = np.array([0.5, 2.0, 1e4])
    exact = stats.poisson.pmf(np.arange(size), -arrivals * np.expm1(-times)[:, None])
    assert abs(eg.ContinuousChain(rates).evolve(times).values - exact).sum(axis=1).max() < 1e-9
    assert 0 < len(windows) < 20
