"""Conditionals as textbooks write them."""

import itertools

import numpy as np
import pandas as pd
import pytest

import ergode as eg


def assert_mean(result, name, exact):
    row = eg.diagnostics.summary(result).loc[name]
    assert abs(row["mean"] - exact) < 4.5 * row.mcse_mean


def test_a_function_may_do_arithmetic_on_a_distribution():
    conditionals = {"v": lambda: 1 / eg.Gamma(5, 8), "k": lambda v: 1 + eg.Poisson(v)}
    result = eg.gibbs(conditionals, {"v": 1, "k": 1}, rng=1)
    assert_mean(result, "v", 2)
    assert_mean(result, "k", 3)


@pytest.mark.parametrize("mean", ["0.9*x[::-1]", "0.9*(sum(x) - x)"])
def test_entries_that_depend_on_one_another_keep_their_correlation(mean):
    result = eg.gibbs({"x": f"Normal({mean}, sqrt(0.19))"}, {"x": [0, 0]}, let={"xy": "x[0]*x[1]"}, rng=1)
    assert_mean(result, "xy", 0.9)


def test_spins_on_a_lattice_against_all_their_states():
    def field(up):
        return sum(np.roll(2 * up - 1, shift, axis) for shift in (1, -1) for axis in (-1, -2))

    def bonds(up):
        return np.sum((2 * up - 1) * field(up), axis=(-1, -2)) / 2

    def spins(up):
        return eg.Bernoulli(1 / (1 + np.exp(-0.6 * field(up))))

    result = eg.gibbs({"up": spins}, {"up": np.zeros((3, 3))}, let={"bonds": bonds}, rng=1)
    every = bonds(np.reshape(list(itertools.product((0, 1), repeat=9)), (-1, 3, 3)))
    assert_mean(result, "bonds", np.average(every, weights=np.exp(0.3 * every)))


def test_coupled_entries_need_a_distribution():
    with pytest.raises(ValueError, match="depends on 'x' itself"):
        eg.gibbs({"x": "0.9*x[::-1] + Normal([0, 0], 1)"}, {"x": [0, 0]})


def test_captured_tables_and_arrays_are_traced_as_data_are():
    table = pd.DataFrame({"x": np.linspace(0, 1, 50), "y": np.arange(50) % 3}, index=range(7, 57))
    counts = table["y"].to_numpy()
    captured = {
        "k": eg.Binomial(50, 0.5),
        "rate": lambda k: eg.Gamma(1 + counts[:k].sum(), 1 + k),
        "b": eg.Slice(lambda b: -((table.y - b * table["x"].values) ** 2).sum() / 2),
    }
    passed = {
        "k": "Binomial(50, 0.5)",
        "rate": lambda k, y: eg.Gamma(1 + y[:k].sum(), 1 + k),
        "b": eg.Slice("-sum((y - b*x)^2)/2"),
    }
    start = {"k": 1, "rate": 1, "b": 0}
    found, expected = eg.gibbs(captured, start, rng=1), eg.gibbs(passed, start, data=table, rng=1)
    assert found.attrs["tier"] == "lanes"
    assert_mean(found, "b", table.x @ table.y / (table.x @ table.x))
    assert_mean(found, "rate", expected["posterior"]["rate"].mean().item())


@pytest.mark.filterwarnings("ignore::ergode.errors.SpeedWarning")
def test_a_captured_column_keeps_the_rules_of_pandas():
    y = pd.Series([1, np.nan, 3])
    assert_mean(eg.sample(lambda m: -((y - m) ** 2).sum() / 2, {"m": 0}, draws=300, rng=1), "m", 2)
