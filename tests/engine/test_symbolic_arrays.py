"""NumPy code gives the same numbers whether it runs on numbers or is traced on expressions."""

import numpy as np
import pytest
from scipy import special

from ergode.engine import arrays
from ergode.engine.expression import cast, symbol
from ergode.engine.graph import evaluate

MATRIX = np.array([[1.0, 0.0, -2.0, 0.5], [0.0, 3.0, 0.25, 0.0]])
AWKWARD = np.array([-np.inf, -30.0, -2.5, -1.0, -0.3, 0.0, 0.5, 1.0, 3.0, 800.0, np.inf, np.nan])
# These take conditions or integers, or are not NumPy's.
NOT_OF_REALS = {"bitwise_and", "bitwise_or", "bitwise_xor", "invert", "clip", "to_bits", "from_bits"}
NOT_OF_REALS |= {"multiply_add", "fused_multiply_add"}


def symbols(count):
    return arrays.wrap(np.array([symbol(f"x{at}") for at in range(count)], dtype=object))


def traced(function, point):
    result = np.asarray(function(symbols(len(point))), dtype=object)
    values = evaluate(map(cast, result.flat), {f"x{at}": value for at, value in enumerate(point)})
    return np.array(values, dtype=float).reshape(result.shape)


@pytest.mark.parametrize("name", sorted(set(arrays.ELEMENTWISE) - NOT_OF_REALS))
def test_each_ufunc_on_awkward_values(name):
    ufunc = getattr(np, name, None) or getattr(special, name)
    grids = np.meshgrid(*[AWKWARD] * ufunc.nin)
    (result,) = evaluate([ufunc(*symbols(ufunc.nin))], {f"x{at}": grid for at, grid in enumerate(grids)})
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(result, ufunc(*grids), rtol=1e-12)


def assign_and_update(x):
    result = np.zeros_like(x)
    result[1:] = x[:-1]
    result[0] = 2.0
    result += x * x
    return result


FORMULAS = {
    "broadcast": lambda x: x[:, None] * x - MATRIX[0] / (2 + x**2),
    "one entry with an array": lambda x: MATRIX * x[0] + x[1] * MATRIX,
    "sums": lambda x: np.sum(x * MATRIX, axis=1) + x.sum() + sum(x) + np.sum(x > 0),
    "kept axes": lambda x: (x * MATRIX).sum(axis=-1, keepdims=True) + np.mean(x * MATRIX, axis=0),
    "extremes": lambda x: np.max(x) - x.min() + np.prod(x) + x.mean(),
    "any and all": lambda x: np.where(np.any(x > 1) & ~np.all(x > 0), x, -x),
    "running": lambda x: np.cumsum(x) * np.cumprod(x) + np.maximum.accumulate(x),
    "outer": lambda x: np.outer(x, x) + np.subtract.outer(x, x),
    "products": lambda x: MATRIX @ x + x @ MATRIX.T + np.dot(MATRIX, x) + x.dot(x),
    "matrices": lambda x: x.reshape(2, 2) @ MATRIX,
    "norms": lambda x: np.linalg.norm(x) + np.linalg.norm(x * MATRIX, axis=1),
    "moves": lambda x: np.concatenate([np.roll(x, 1), np.diff(x), x[::-1], np.stack([x, -x]).ravel()]),
    "clip and round": lambda x: np.clip(x, -0.5, None) + np.clip(x, 0, x[0]) + np.round(x, 1),
    "conditions as numbers": lambda x: (x > 0) * x + (x < 0.5).astype(float),
    "spread": lambda x: np.var(x) + np.std(x),
    "in place": assign_and_update,
}


@pytest.mark.parametrize("name", FORMULAS)
def test_array_code(name):
    for point in np.random.default_rng(1).normal(size=(5, 4)):
        expected = FORMULAS[name](point)
        result = traced(FORMULAS[name], point)
        assert result.shape == np.shape(expected)
        np.testing.assert_allclose(result, expected, rtol=1e-12, atol=1e-14)


@pytest.mark.parametrize(
    "function",
    [
        np.sort,
        np.argmax,
        special.j0,
        lambda x: x.astype(np.float32),
        lambda x: np.linalg.norm(x, 1),
        lambda x: np.sum(x, where=np.array([True, False, True, True])),
        lambda x: x[0] * np.ones(arrays.MOST_TRACED_ENTRIES + 1),
    ],
)
def test_what_cannot_be_traced_is_refused(function):
    with pytest.raises(TypeError):
        function(symbols(4))
