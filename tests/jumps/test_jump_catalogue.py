import math

import numpy as np
import pytest
from scipy import stats

import ergode as eg
from ergode import models


def near(values, mean):
    values = np.ravel(values)
    return abs(values.mean() - mean) < 4.5 * stats.sem(values)


def test_poisson_counts_and_arrival_times(follows):
    model = models.poisson().with_params(rate=2.5)
    assert follows(model.simulate(2, 10_000, rng=1).n, stats.poisson(5))
    gaps = np.diff(model.simulate(4000, rng=1, keep="events").time)
    assert stats.kstest(2.5 * gaps, "expon").pvalue > 1e-4


def test_compound_poisson_sums_and_marks():
    model = models.compound_poisson("2*t", eg.Exponential("k"), {"k": 0.5})
    ends = model.simulate(2, 20_000, rng=1).x
    assert near(ends, 8) and near((ends - 8) ** 2, 32)
    marks = np.diff(model.simulate(60, rng=1, keep="events").x)
    assert stats.kstest(0.5 * marks, "expon").pvalue > 1e-4


def test_birth_and_death_dies_out_as_often_as_it_should():
    growth = math.exp(0.5 * 2)
    assert near(
        models.birth_death(1.5, 1, start=1).simulate(2, 20_000, rng=1).n == 0,
        (growth - 1) / (1.5 * growth - 1),
    )


def test_the_queue_meets_erlangs_formula():
    result = models.mmc_queue(arrival=1, service=1, servers=2).simulate(60, 20_000, rng=1)
    assert near(result.n >= 2, 1 / 3) and near(result.waiting, 1 / 3)


def test_the_telegraph_relaxes_at_the_sum_of_its_rates():
    assert near(models.telegraph(1, 3).simulate(0.3, 20_000, rng=1).x, (1 - math.exp(-1.2)) / 4)


@pytest.mark.parametrize("epidemic", [models.sir, models.seir])
def test_outbreaks_have_the_classical_chance_and_size(epidemic):
    final = epidemic(beta=0.2, gamma=0.1).with_params(population=10_000).simulate(1e4, 2000, rng=1).R.values
    assert near(final < 1000, 0.5)
    assert near(final[final >= 1000], 7968.12)  # The root of z = 1 - exp(-2 z).


def test_hawkes_has_the_right_mean_and_its_compensator_makes_it_poisson():
    model = models.hawkes(mu=1, alpha=1, beta=2)
    assert near(model.simulate(3, 20_000, rng=1).n, 6 - (1 - math.exp(-3)))
    times = model.simulate(600, rng=1, keep="events").time.values
    ages = np.maximum(times[:, None] - times, 0)
    assert stats.kstest(np.diff(times + 0.5 * (1 - np.exp(-2 * ages)).sum(axis=1)), "expon").pvalue > 1e-4
