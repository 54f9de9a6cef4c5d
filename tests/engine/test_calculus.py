"""Derivatives of expressions against finite differences and closed forms."""

import numpy as np
import pytest
from scipy import special

from ergode.engine import functions, operations
from ergode.engine.calculus import derivative, derivatives
from ergode.engine.expression import apply, symbol, where
from ergode.engine.graph import evaluate
from ergode.engine.opaque import Opaque

X, Y = symbol("x"), symbol("y")
NOT_SMOOTH = {*operations.BITWISE, *operations.COMPARISONS, "to_bits", "from_bits", "snap"}


class Exponential(Opaque):
    def compute(self, inputs, buffers):
        return np.exp(inputs)


def at(expression, **values):
    return evaluate([expression], values)[0]


def assert_matches_difference(expression, x, y):
    """Along a direction that moves both symbols, so that every partial derivative counts."""
    step = 1e-6
    ahead, behind = (at(expression, x=x + move, y=y - 0.7 * move) for move in (step, -step))
    rate = at(derivatives([expression], {"x": 1.0, "y": -0.7})[0], x=x, y=y)
    assert np.isfinite(ahead).any()
    inside = np.isfinite(ahead)
    np.testing.assert_allclose(
        np.broadcast_to(rate, x.shape)[inside], (ahead - behind)[inside] / (2 * step), rtol=1e-6, atol=1e-8
    )


@pytest.mark.parametrize("name", sorted({*operations.NUMPY, *operations.SPECIAL} - NOT_SMOOTH))
def test_each_operation(name):
    arity = getattr(operations.numpy_function(name), "nin", 3)
    x, y = (grid.ravel() for grid in np.meshgrid([-2.3, -0.6, 0.35, 0.8, 1.9], [-1.7, 0.45, 2.2]))
    assert_matches_difference(apply(name, *(X, Y, X * Y)[:arity]), x, y)


def test_a_composition_with_shared_parts_and_branches():
    shared = functions.sin(X * Y) + X**3
    expression = where(X > Y, shared / (1 + Y * Y), functions.exp(-shared * shared)) + functions.maximum(X, Y)
    x, y = np.random.default_rng(1).normal(size=(2, 50))
    assert_matches_difference(expression, x, y)
    assert_matches_difference(derivative(expression, "y"), x, y)


def test_what_does_not_depend_on_the_symbol_gives_the_constant_zero():
    assert derivative(functions.exp(Y) + functions.floor(X) + (X > 0), "x").equals(0)
    assert derivative(3 * X + Y, "x").equals(3)


def test_powers_at_zero_and_below():
    assert at(derivative(X**Y, "y"), x=0.0, y=2.0) == 0
    assert at(derivative(X**Y, "x"), x=-2.0, y=3.0) == 12


def test_a_root_of_a_clipped_value_is_flat_where_it_is_clipped():
    slope = derivative(functions.sqrt(functions.maximum(X, 0.0)), "x")
    assert at(slope, x=np.array([-1.0, 4.0])).tolist() == [0, 0.25]


def test_a_differenced_function_is_not_called_across_zero():
    x = np.array([1e-9, 1e-3, 0.5, 30.0, 1e6])
    np.testing.assert_allclose(at(derivative(functions.gammaln(X), "x"), x=x), special.digamma(x), rtol=1e-8)


@pytest.mark.parametrize("x", [-3.0, 0.0, 1e-3, 2.0])
def test_an_opaque_function_is_differenced(x):
    slope = derivative(Exponential(1, ())(2 * X)[0], "x")
    assert at(slope, x=x) == pytest.approx(2 * np.exp(2 * x), rel=1e-5)


def test_a_difference_survives_beside_zero():
    slope = derivative(Exponential(1, ())(X)[0], "x")
    np.testing.assert_allclose(at(slope, x=np.array([1e-17, -1e-12, 1e-9])), 1, rtol=1e-4)


def test_a_node_equals_itself_as_a_field_of_a_cache_key_must():
    node, other = symbol("x") + 1, symbol("y")
    assert node == symbol("x") + 1
    with pytest.raises(TypeError, match="neither true nor false"):
        bool(node == other)
