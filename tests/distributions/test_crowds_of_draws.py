"""Many like draws in one step share a sampler, and must stay independent and keep their own parameters."""

import numpy as np
import pytest

import ergode as eg
from ergode.distributions import draws
from ergode.engine.kernel import Kernel

SIZE, PATHS = 32, 4000
NAMES = [f"x{number}" for number in range(SIZE)]
SCALES = 1.0 + 2 * np.arange(SIZE)


def after_a_step(formula, paths=PATHS):
    step = {name: formula.format(scale) for name, scale in zip(NAMES, SCALES, strict=True)}
    result = eg.DiscreteProcess(dict.fromkeys(NAMES, 0.0), step).simulate(1, paths, rng=2)
    return np.array([result[name].values[:, -1] for name in NAMES])


@pytest.mark.parametrize(
    ("formula", "mean", "variance"),
    [
        ("Binomial(Poisson({}), 0.25)", 0.25, 0.25),
        ("Gamma({0}, 2) - Poisson({0})", -0.5, 1.25),
        ("Mixture([0.5, 0.5], [Normal({0} + x0, sqrt({0} + x0)), Poisson({0} + x0)])", 1, 1),
    ],
)
def test_each_draw_has_its_own_law(formula, mean, variance):
    values = after_a_step(formula)
    scores = (values - mean * SCALES[:, None]) / np.sqrt(variance * SCALES[:, None])
    assert np.abs(scores.mean(axis=1)).max() < 4.5 / PATHS**0.5
    products = scores[:, None] * scores
    assert (np.abs(products.mean(axis=2) - np.eye(SIZE)) < 4.5 * products.std(axis=2) / PATHS**0.5).all()
    np.testing.assert_array_equal(after_a_step(formula, paths=1), values[:, :1])


def test_the_code_holds_one_sampler(monkeypatch):
    lengths = []
    launch = Kernel.launch
    monkeypatch.setattr(
        Kernel, "launch", lambda self, *given: lengths.append(len(self.program)) or launch(self, *given)
    )
    after_a_step("Poisson({} + x0)", paths=1)
    monkeypatch.setattr(draws, "_FEWEST_SHARING", SIZE + 1)
    after_a_step("Poisson({} + x0)", paths=1)
    assert lengths[0] < lengths[-1] / 2


def test_an_invalid_parameter_is_still_reported():
    with pytest.raises(ValueError, match="x0"):
        after_a_step("Poisson({} - 2 + x1)", paths=1)
