"""Conditionals as textbooks write them."""

import itertools

import numpy as np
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
