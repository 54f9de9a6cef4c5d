"""Distributions as values: construction, mapping, and the shapes and seeds of samples."""

import pickle
import subprocess
import sys

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import ergode as eg
from ergode.engine.kernel import compilations


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: eg.Normal(0, -1), "Normal's sd must be finite and at least 0, not -1"),
        (lambda: eg.Normal(np.nan), "finite"),
        (lambda: eg.Normal(None), "a number, an array or a formula"),
        (lambda: eg.Normal([1, 2], [1, 2, 3]), "do not broadcast"),
        (lambda: eg.Normal([[1, 2], [3]]), "different lengths"),
        (lambda: eg.Gamma([1, 0]), "above 0, not 0 at index 1"),
        (lambda: eg.Uniform(2, 1), "at or above low"),
        (lambda: eg.Binomial(2.5, 0.5), "whole number"),
        (lambda: eg.Bernoulli(1.5), "from 0 to 1"),
        (lambda: eg.Poisson(1e19), "1e18"),
        (lambda: eg.Categorical([1, 2]), "Divide by the sum"),
        (lambda: eg.Categorical([1.5, -0.5]), "at least 0"),
        (lambda: eg.Categorical(0.5), "must be a list"),
        (lambda: eg.Categorical(), "either probs or logits"),
        (lambda: eg.Categorical(logits=[-np.inf, -np.inf]), "largest"),
        (lambda: eg.Mixture([1], [eg.Normal(), eg.Normal()]), "1 weights for 2 components"),
        (lambda: eg.Mixture([1], [3]), "list of distributions"),
        (lambda: eg.Truncated(3, 0, 1), "takes a distribution"),
        (lambda: eg.Normal(0, "sigma").sample(), "only a model can evaluate"),
        (lambda: eg.Categorical(["p", "1 - p"]).mean(), "only a model can evaluate"),
        (lambda: eg.Truncated(eg.Normal(), lambda x: x).cdf(0), "only a model can evaluate"),
        (lambda: eg.Normal([1, 2]).sample(5), r"size=\(n, 2\)"),
        (lambda: eg.Normal().sample(-1), "size must be"),
        (lambda: eg.Normal().sample(2.5), "size must be"),
        (lambda: eg.Normal().sample(10**14), "memory"),
        (lambda: eg.Normal().ppf(1.5), "from 0 to 1"),
        (lambda: eg.Geometric(1e-30).sample(), "too large"),
    ],
)
def test_bad_input_says_what_is_wrong(make, message):
    with pytest.raises(ValueError, match=message):
        make()


def test_laws_are_values():
    law = eg.Truncated(eg.Mixture([0.5, 0.5], [eg.Normal([1, 2], "s"), eg.Poisson(2)]), low=0)
    for copy in (pickle.loads(pickle.dumps(law)), eval(repr(law), dict(eg.distributions.BY_NAME))):
        assert copy == law
        assert hash(copy) == hash(law)
    assert eg.Normal(0, 1) == eg.Normal(0.0, 1.0) != eg.Uniform(0, 1)
    assert eg.Truncated(eg.Normal(), low=0) != eg.Truncated(eg.Normal(), high=0)
    with pytest.raises(AttributeError, match="cannot be changed"):
        law.low = 1


def test_a_law_keeps_its_own_copy_of_an_array():
    means = np.zeros(2)
    law = eg.Normal(means)
    means[0] = law.mean()[1] = 5
    assert_array_equal(law.mean(), [0, 0])


def test_map_reaches_every_parameter():
    values = {"w": 0.25, "s": 2, "end": 1}
    law = eg.Truncated(eg.Mixture(["w", 0.75], [eg.Normal(0, "s"), eg.Gamma(2, "s")]), high="end")
    expected = eg.Truncated(eg.Mixture([0.25, 0.75], [eg.Normal(0, 2), eg.Gamma(2, 2)]), high=1)
    assert law.map(lambda value: values.get(value, value)) == expected


def test_shapes_and_types_of_samples():
    assert type(eg.Normal().sample()) is float
    assert type(eg.Poisson(3).sample()) is int
    assert eg.Normal().sample(0).shape == (0,)
    assert eg.Normal().sample(1e3).shape == (1000,)
    grid = eg.Normal([[0], [100]], [0, 0, 0])
    assert_array_equal(grid.sample(), [[0] * 3, [100] * 3])
    assert_array_equal(grid.sample((4, 2, 3)), np.broadcast_to(grid.mean(), (4, 2, 3)))
    assert_array_equal(eg.Categorical(np.eye(30)).sample(), range(30))


@pytest.mark.parametrize("law", [eg.Normal(), eg.Poisson(50)], ids=repr)
def test_one_seed_gives_one_sample(law):
    draws = law.sample(600_001, rng=1, threads=1)
    assert_array_equal(draws, law.sample(600_001, rng=1, threads=3))
    assert_array_equal(draws[:37], law.sample(37, rng=1))
    assert (draws[:37] != law.sample(37, rng=2)).any()
    generator = np.random.default_rng(1)
    assert (law.sample(37, generator) != law.sample(37, generator)).any()


def test_draws_at_the_strides_of_streams_and_blocks_are_unrelated():
    draws = eg.Normal().sample(600_000, rng=1)
    assert len(np.unique(draws)) == len(draws)
    for lag in (1, 16, 32, 4096):
        for values in (draws, draws**2):
            assert abs(np.corrcoef(values[lag:], values[:-lag])[0, 1]) < 4.5 / np.sqrt(len(draws))


def test_new_parameters_compile_nothing():
    eg.Gamma(2, 3).sample(5)
    before = compilations()
    eg.Gamma(0.1, 7).sample(500)
    assert compilations() == before


def test_importing_and_sampling_need_neither_scipy_nor_numba():
    code = "import sys, ergode; ergode.Poisson(50).sample(); assert not {'scipy', 'numba'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
