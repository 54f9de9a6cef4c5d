import math
import random
import types

import numpy as np
import pytest
from numpy.random import default_rng
from scipy import stats

import ergode as eg

PATHS = 20_000
SHARED = eg.Normal(0, 1)
HOLDER = types.SimpleNamespace(parts={"generators": [np.random.default_rng(1)]})
COIN = stats.bernoulli(1e-6).rvs


def jumping(change):
    return eg.Process({"x": 0.0}, jumps=[eg.Jump(1, {"x": change})])


def draws_of(function):
    model = eg.Process({"x": 0.0}, events=[eg.Event({"x": function}, at=0.5)])
    return model.simulate(1, PATHS, rng=1)["x"].values.ravel()


class Insurer:
    def __init__(self):
        self.rng, self.premium = np.random.default_rng(1), 2.0

    def claim(self):
        return self.rng.poisson(1e-6)

    def late_claim(self, x):
        return self.claim() if x > 5 else 1.0

    def income(self):
        return self.premium


def imports_random():
    import random

    return float(random.random() < 1e-6)


def samples_after_a_loop(x):
    while x > 1:
        x /= 2
    return eg.Bernoulli(1e-6).sample()


@pytest.mark.parametrize(
    "change",
    [
        lambda: stats.bernoulli.rvs(1e-6),
        lambda: stats.poisson(1e-6).rvs(),
        lambda: COIN(),
        lambda: stats.Binomial(n=1, p=1e-6).sample(),
        lambda: default_rng().poisson(1e-6),
        lambda: HOLDER.parts["generators"][0].poisson(1e-6),
        lambda: eg.Bernoulli(1e-6).sample(),
        lambda x: eg.Poisson(x).sample() if x > 5 else 0,
        Insurer().claim,
        Insurer().late_claim,
        imports_random,
        samples_after_a_loop,
    ],
)
def test_own_draws_are_refused_even_if_they_always_agree(change):
    with pytest.raises(eg.ModelError, match="random numbers of its own"):
        jumping(change)


def test_holding_a_generator_or_fixing_a_sample_is_no_fault():
    before = random.getstate()
    assert (draws_of(Insurer().income) == 2).all()
    assert (draws_of(lambda: SHARED.sample(rng=3)) == SHARED.sample(rng=3)).all()
    assert random.getstate() == before


def positive_part():
    z = eg.Normal(0, 1)
    return z if z > 0 else 0


def square():
    z = eg.Normal(0, 1)
    return z * z


def folded():
    z = eg.Normal(0, 1)
    if z < 0:
        return -z
    return z


def around_its_positive_part():
    centre = eg.Normal(0, 1)
    return eg.Normal(centre, 1) if centre > 0 else eg.Normal(0, 1)


@pytest.mark.parametrize(
    ("function", "mean"),
    [
        (positive_part, 1 / math.sqrt(2 * math.pi)),
        (square, 1),
        (folded, math.sqrt(2 / math.pi)),
        (around_its_positive_part, 1 / math.sqrt(2 * math.pi)),
        (lambda: eg.Normal(0, 1) * eg.Normal(0, 1), 0),
        (lambda: SHARED * SHARED, 0),
        (lambda x: eg.Normal(3, 1) if x < 1 else 0, 3),
    ],
)
def test_a_distribution_made_in_a_function_is_one_draw(function, mean):
    draws = draws_of(function)
    assert abs(draws.mean() - mean) < 4.5 * stats.sem(draws)
