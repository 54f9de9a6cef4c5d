"""Kernels for processors without AVX-512, and without AVX2 or fused multiply-add either."""

import os
import platform
import subprocess
import sys

import numpy as np
import pytest
from llvmlite import binding

pytestmark = pytest.mark.skipif(platform.machine() not in ("x86_64", "AMD64"), reason="names x86 processors")

PROGRAM = """
import sys
import numpy as np
import ergode as eg
from ergode.engine.cpu import machine

pendulum = eg.Process({"x": 1.0}, drift={"x": "-sin(x)"}, noise={"x": "(1 + x^2)^-0.3"})
epidemic = eg.reactions({"S + I -> 2 I": 0.02, "I -> 0": 1}, {"S": 100, "I": 5})
results = [
    pendulum.simulate(1, 70, rng=1, dt=0.01, method="euler").x,
    epidemic.simulate([1, 2], 70, rng=1).S,
    *(law.sample(300, rng=1) for law in (eg.Normal(), eg.Gamma(0.5), eg.Poisson(50))),
]
np.save(sys.argv[1], np.concatenate([*map(np.ravel, results), [machine.fuses()]]))
"""


def results_on(folder, **settings):
    subprocess.run([sys.executable, "-c", PROGRAM, folder / "out"], env=os.environ | settings, check=True)
    *results, fuses = np.load(folder / "out.npy")
    return results, fuses


def test_a_seed_gives_the_same_paths_and_draws(tmp_path):
    own, _ = results_on(tmp_path)
    oldest, fuses = results_on(tmp_path, NUMBA_CPU_NAME="x86-64", NUMBA_CPU_FEATURES="")
    assert not fuses
    np.testing.assert_allclose(oldest, own, rtol=1e-12, atol=1e-13)
    if binding.get_host_cpu_features().get("avx2") and "NUMBA_CPU_NAME" not in os.environ:
        narrow, fuses = results_on(tmp_path, NUMBA_CPU_NAME="haswell", NUMBA_CPU_FEATURES="")
        assert fuses
        np.testing.assert_array_equal(narrow, own)
