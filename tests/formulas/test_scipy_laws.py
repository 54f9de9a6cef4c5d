import numpy as np
import pytest
from scipy import special, stats

import ergode as eg

FROZEN = [
    stats.norm(1, 2),
    stats.halfnorm(1, 2),
    stats.truncnorm(-1, 0.5, loc=3, scale=2),
    stats.t(4, 1, 2),
    stats.cauchy(scale=3),
    stats.uniform(1, 2),
    stats.expon(1, scale=2),
    stats.gamma(a=2, scale=3),
    stats.chi2(3, 0, 2),
    stats.rayleigh(scale=2),
    stats.lognorm(0.5, scale=2),
    stats.beta(2, 3, loc=-1, scale=4),
    stats.poisson(3, loc=2),
    stats.bernoulli(0.3),
    stats.binom(10, 0.3),
    stats.nbinom(3, 0.4),
    stats.geom(0.3),
]


def assert_follows(draws, law):
    cuts = np.unique(law.ppf([0.1, 0.3, 0.5, 0.7, 0.9]))
    shares, expected = (draws.ravel()[:, None] <= cuts).mean(axis=0), law.cdf(cuts)
    assert (abs(shares - expected) <= 4.5 * np.sqrt(expected * (1 - expected) / draws.size)).all()


def test_frozen_laws_are_drawn_from():
    model = eg.Process({f"x{number}": law for number, law in enumerate(FROZEN)})
    result = model.simulate(0, 20_000, rng=1)
    for number, law in enumerate(FROZEN):
        assert_follows(result[f"x{number}"].values, law)
    with pytest.raises(AssertionError):
        assert_follows(result["x0"].values, stats.norm(1, 2.2))


def test_a_function_may_return_one():
    def step(x, scale):
        return stats.norm(x / 2, scale) if x > 0 else stats.expon(x, scale)

    model = eg.DiscreteProcess({"x": "start"}, {"x": step}, {"scale": 2, "start": 4})
    assert_follows(model.simulate(1, 20_000, rng=1)["x"].values, stats.norm(2, 2))
    assert_follows(model.with_params(start=-1).simulate(1, 20_000, rng=1)["x"].values, stats.expon(-1, 2))


@pytest.mark.parametrize("formula", [stats.gumbel_r(), lambda x: stats.gumbel_r(x)])
def test_other_families_are_refused_by_name(formula):
    with pytest.raises(eg.ModelError, match=r"step of 'x'.*scipy.stats.gumbel_r has no counterpart"):
        eg.DiscreteProcess({"x": 0.0}, {"x": formula})


@pytest.mark.parametrize("paths", [1, 37])
def test_special_functions_run_in_a_kernel(paths):
    model = eg.DiscreteProcess(
        {"x": eg.Uniform(0, 5), "y": 0.0}, {"y": lambda x: special.j1(x) + special.hyp1f1(0.5, 2, x)}
    )
    result = model.simulate(1, paths, rng=1)
    np.testing.assert_allclose(result["y"], special.j1(result["x"]) + special.hyp1f1(0.5, 2, result["x"]))
    assert result.attrs["tier"] == "scalar"
