import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import special, stats

import ergode as eg
from ergode.api import sampling_inputs
from ergode.engine import adjoints, graph
from ergode.engine.expression import cast
from ergode.engine.kernel import Kernel
from ergode.engine.lanes import Buffer, across
from ergode.formulas.scope import tier_of
from ergode.mcmc.frame import Frame, Rows

RANDOM = np.random.default_rng(0)
X, Y, GROUP = RANDOM.normal(size=(203, 41)), RANDOM.normal(size=203), RANDOM.integers(0, 41, 203)
COUNTS = RANDOM.poisson(3, 203)
POINT = {"a": 0.7, "b": RANDOM.normal(size=41) / 5, "c": np.array([0.3, 1.2, -0.4])}
FROZEN = stats.gamma(2, scale=3)


def read(formula, y=Y):
    model = sampling_inputs.model_of(sampling_inputs.starts_of(POINT), None, (), {"y": y, "g": GROUP}, None)
    return model, model.number(formula, "f")


def value_and_gradient(model, root):
    captured, out = {}, np.zeros(46)

    def describe():
        with across(0, 1):
            point, gradient = Rows.new(45), Rows.new(45)
            point.assign(Buffer("point").__getitem__)
            gradient.assign(lambda _: 0.0)
            lowering = Frame(model.layout, point, None, captured).at(point)
            offsets = {each.key: each.offset for each in model.layout}

            def deposit(key, index, amount):
                gradient[offsets[key] + index] += amount

            adjoints.propagate(lowering, root, cast(1.0), deposit)
            Buffer("out")[45] = lowering(root)
            for row in range(45):
                Buffer("out")[row] = gradient[row]

    kernel = Kernel(describe)
    buffers = {name: numbers.array for numbers, name in captured.items()}
    kernel.launch({"point": model.starts[:, 0].copy(), "out": out, **buffers}, 1)
    return out[45], out[:45], len(kernel.program)


def in_place(a, b, c, y, g):
    mean = X @ b
    before = mean * 2
    mean += a
    c[0] = 5.0
    return np.sum((y - mean) ** 2) + before.mean() + c.sum()


@pytest.mark.parametrize(
    "function",
    [
        lambda a, b, c, y, g: eg.Normal(X @ b + c[1], a).logpdf(y).sum() + b @ (X.T @ X) @ b,
        lambda a, b, c, y, g: np.sum((Y - a * b[g] - c[GROUP % 3]) ** 2) + np.array([a, a * a])[g % 2].sum(),
        lambda a, b, c, y, g: np.sum(np.diff(b) ** 2) + np.var(b[::-2] * a) + np.linalg.norm(b[5:] - c[0]),
        lambda a, b, c, y, g: np.sqrt(1 + (b[:, None] - b[None, :] * a) ** 2).sum() + np.outer(c, b).T[3, 1],
        lambda a, b, c, y, g: np.where(y > 0, np.log(y * a), b.max()).sum() + np.any(b > 5) + np.all(b < 5),
        lambda a, b, c, y, g: special.logsumexp(-((y[:, None] - c) ** 2) / a, axis=1).sum() + b.cumsum()[7],
        lambda a, b, c, y, g: (
            stats.norm.logpdf(y, c[0], scale=a).sum() + FROZEN.logpdf(a) + stats.t(3).logpdf(b).sum()
        ),
        lambda a, b, c, y, g: (
            stats.poisson.logpmf(COUNTS, np.exp(b[g])).sum() + stats.halfcauchy.logpdf(a, 0, 5)
        ),
        lambda a, b, c, y, g: np.sum((y[y > a] - c[0]) ** 2) + b[b < 0].mean() + special.softmax(b)[3],
        lambda a, b, c, y, g: stats.multivariate_normal.logpdf(c, [a, 0, 1], np.eye(3) + 0.5),
        in_place,
    ],
)
def test_loops_and_their_gradients_agree_with_numpy(function):
    def plainly(flat):
        with np.errstate(invalid="ignore"):
            return function(flat[0], flat[1:42].copy(), flat[42:].copy(), Y, GROUP)

    model, root = read(function)
    point = model.starts[:, 0]
    value, gradient, _ = value_and_gradient(model, root)
    differences = [(plainly(point + step) - plainly(point - step)) / 2e-6 for step in 1e-6 * np.eye(45)]
    assert tier_of([root]) == "lanes"
    assert value == pytest.approx(plainly(point), rel=1e-12)
    np.testing.assert_allclose(gradient, differences, rtol=1e-5, atol=1e-5)


def test_the_code_does_not_grow_with_the_data():
    formula = "sum(logpdf(Normal(c[0] + c[1]*y, a), y^2))"
    lengths = {value_and_gradient(*read(formula, np.linspace(0, 1, rows)))[2] for rows in (100, 200_000)}
    assert max(lengths) < min(lengths) + 3


ends = st.none() | st.integers(-45, 45)


@given(st.builds(slice, ends, ends, st.sampled_from([None, 1, 2, -1, -3])), st.integers(-50, 50))
def test_slices_and_rolls_match_numpy(part, shift):
    def function(b):
        moved = np.roll(b, shift)[part]
        return np.sum(moved * np.arange(len(moved))) + b[0]

    model, root = read(function)
    assert tier_of([root]) == "lanes"
    assert graph.evaluate([root], model.values_at(model.starts[:, 0]))[0] == pytest.approx(
        function(POINT["b"])
    )
