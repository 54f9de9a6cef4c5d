import functools
import math
import random
from math import exp

import numba
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import special, stats

import ergode as eg
from ergode.engine import graph
from ergode.engine.expression import symbol
from ergode.formulas.examples import Examples
from ergode.formulas.parameters import Parameters
from ergode.formulas.scope import Scope, tier_of

VALUES = {
    "a": 0.7,
    "n": 3,
    "mu": np.array([1.0, -2.0, 4.0]),
    "M": np.arange(9.0).reshape(3, 3),
    "lambda": 2.0,
}
POINTS = np.array([-1.3, -0.2, 0.0, 0.4, 0.9, 1.0, 1.7, 2.0, 2.5])
CAPTURED = np.array([3.0, 5.0, 7.0])


def scope():
    parameters = Parameters(VALUES)
    examples = Examples({**parameters.at(), "x": 0.0, "k": 0.0}, ["x"])
    names = {**parameters.symbols(), "x": symbol("x"), "k": symbol("k")}
    return Scope(names, examples, parameters.integers | {"k"})


def values_of(formula, x=POINTS, k=1.0):
    term = scope().scalar(formula, "the formula")
    found = graph.evaluate([term.expression], {**Parameters(VALUES).at(), "x": x, "k": k})[0]
    return np.broadcast_to(found, np.shape(x)), tier_of([term.expression])


def plainly(function, x):
    names = {**VALUES, "x": x, "k": 1}
    wanted = function.__code__.co_varnames[: function.__code__.co_argcount]
    return function(**{name: names[name] for name in wanted if name in names})


@pytest.mark.parametrize(
    ("text", "function"),
    [
        ("-x^2 + 2^-1^2", lambda x: -(x**2) + 0.5),
        ("lambda*x if 0 < x <= 1 else abs(x) % a", lambda x, a: 2 * x if 0 < x <= 1 else abs(x) % a),
        ("(x > 0 and not x > 2) or x < -1", lambda x: 0 < x <= 2 or x < -1),
        ("mu[k] + mu[-1] + M[k, 2] + M[0][k] + [4, x][k]", lambda x: -2 + 4 + 5 + 1 + x),
        ("sum(mu * x) + max(mu) + min(x, 0, a) + len(mu)", lambda x: 3 * x + 4 + min(x, 0) + 3),
        ("sum((M @ mu)[1:]) + factorial(n) + ln(exp(x)) + pi", lambda x: 15 + 24 + 6 + x + math.pi),
        ("((x > 0) - 1) // 2 + 1e-3*x + .5", lambda x: ((x > 0) - 1) // 2 + 1e-3 * x + 0.5),
        ("+".join(["x"] * 900), lambda x: 900 * x),
    ],
)
def test_strings_mean_what_python_means(text, function):
    found, tier = values_of(text)
    np.testing.assert_allclose(found, [plainly(function, x) for x in POINTS.tolist()], atol=1e-12)
    assert tier == "lanes"


def helper(y):
    return exp(-y * y) if y > 0 else math.cos(y)


def filled(x, mu):
    out = np.zeros(3)
    for i in range(3):
        out[i] = mu[i] * x
    return np.max(np.exp(out)) + np.sum([x, 1.0]) + np.array([x, 2 * x], dtype=float).dot([1, 2])


def halved(x):
    while abs(x) > 0.1:
        x /= 2
    return x


def repeated(x, n):
    for _ in range(n):
        x = math.sin(x)
    return x


def guarded(x):
    try:
        return math.log(x)
    except ValueError:
        return -1.0


compiled_helper = numba.njit(lambda y: math.tanh(y))


@pytest.mark.filterwarnings("ignore::ergode.errors.SpeedWarning")
@pytest.mark.parametrize(
    ("function", "tier"),
    [
        (lambda x, a: helper(x) * a + max(x, 0.5) + int(x) + round(x) + float(x > 1), "lanes"),
        (lambda x, mu, k, scale=3: mu[k] * scale + np.where(x > 0, x, mu.sum()) + special.expit(x), "lanes"),
        (lambda x, M, mu: (mu * x) @ (M @ mu) + np.linalg.norm(mu - x) + compiled_helper(x), "lanes"),
        (lambda x: np.interp(x, [0, 1, 2], [5, 3, 4]) + np.clip(x, 0, 1), "lanes"),
        (filled, "lanes"),
        (lambda x, mu: (np.sum(mu * x) < 1).astype(float) + (mu * x).astype(int).sum(), "lanes"),
        (halved, "scalar"),
        (repeated, "scalar"),
        (lambda x, k: CAPTURED[k] * helper(x), "lanes"),
        (guarded, "interpreter"),
        (lambda x: stats.norm.cdf(x) + stats.gamma(2, scale=3).pdf(x), "lanes"),
        (lambda x, mu: special.j0(x) + special.iv(2, mu * x).sum() + special.gammainc(2, x * x), "scalar"),
        (lambda x: stats.gumbel_r.cdf(x), "interpreter"),
        (lambda x: special.comb(5, 2 + x - np.mean(x)), "interpreter"),
        (lambda x: 1.0 if isinstance(x, float) else 2.0, None),
    ],
)
def test_every_tier_agrees_with_plain_python(function, tier):
    found, used = values_of(function)
    np.testing.assert_allclose(found, [plainly(function, x) for x in POINTS.tolist()], atol=1e-12)
    assert used == (tier or used)


def test_partials_methods_and_callable_objects_are_traced():
    class Spring:
        stiffness = 2.0

        def __call__(self, x):
            return -self.stiffness * math.sin(x)

    for function in (Spring(), Spring().__call__, functools.partial(lambda c, x: -c * math.sin(x), 2.0)):
        found, tier = values_of(function)
        np.testing.assert_allclose(found, -2 * np.sin(POINTS))
        assert tier == "lanes"


def test_the_interpreter_is_announced_once_with_its_reason():
    with pytest.warns(eg.SpeedWarning, match="The formula runs in the Python interpreter") as caught:
        values_of(lambda x: stats.gumbel_r.cdf(x))
    assert len(caught) == 1


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("lamda*x", "'lamda' is unknown. Did you mean 'lambda'"),
        (lambda x, sigma: x, "'sigma' is unknown.*Known: a, n"),
        ("__import__('os').system('true')", "may hold only"),
        ("x a", "'a' is out of place after 'x'"),
        ("x.real", "may hold only"),
        ("[x for x in mu]", "not an arithmetic expression"),
        ("2x", "Write every"),
        ("a(x + 1)", "Is a \\* missing"),
        ("expp(x)", "Did you mean 'exp'"),
        ("exp(x, 2)", r"too many positional arguments. Write exp\(x\)"),
        ("mu[3]", "index 3 is out of range for mu"),
        ("mu * x", r"one number, but has the shape \(3,\)"),
        ("mu + [1, 2]", "shape"),
        ("Normal(0, 1)", "cannot be random"),
        ("Normal(0, -1)", "sd"),
        ("(" * 500 + "x" + ")" * 500, "nested"),
        ("x+" * 600_000 + "x", "longer than"),
        (None, "must be a number, a string"),
        (lambda x: None, "returned None"),
        (lambda x: x + undefined, "NameError"),  # noqa: F821
        (lambda x: x + np.random.default_rng().normal(), "random numbers of its own"),
        (lambda x: x + (random.random() < 1e-9), "random numbers of its own"),
    ],
    ids=lambda value: str(value)[:30] if isinstance(value, str) else "",
)
def test_mistakes_get_a_short_error(formula, message):
    with pytest.raises(eg.ModelError, match=message) as caught:
        values_of(formula)
    assert "the formula" in str(caught.value).lower()
    assert len(str(caught.value)) < 500


@pytest.mark.parametrize(
    "formula", ["mu[k] > 0", lambda mu, k: 1.0 if mu[k] > 0 else 0.0, lambda k: CAPTURED[k]]
)
def test_an_index_out_of_range_is_never_swallowed(formula):
    assert np.isnan(values_of(formula, k=3.0)[0]).all()
    complaint = scope().scalar(formula, "f").complaint({**Parameters(VALUES).at(), "x": 0.0, "k": 3.0})
    assert "index 3 is out of" in complaint


@pytest.mark.parametrize(
    "formula", ["mu[k] if k < 3 else 9", "9 * (k > 2 or mu[k] > 0)", lambda mu, k: mu[k] if k < 3 else 9]
)
def test_an_index_in_a_branch_not_taken_does_no_harm(formula):
    assert (values_of(formula, k=3.0)[0] == 9).all()


def test_let_values_come_in_any_order_but_not_in_a_circle():
    term = scope().with_let({"c": "b + 1", "b": lambda x: 2 * x}).scalar("c*b", "f")
    assert graph.evaluate([term.expression], {"x": 3.0}) == [42]
    with pytest.raises(eg.ModelError, match="circle"):
        scope().with_let({"b": "c", "c": "b"})


formulas = st.recursive(
    st.sampled_from(["x", "a", "mu[k]", "0.5", "2", "3"]),
    lambda inner: st.one_of(
        st.builds("({} {} {})".format, inner, st.sampled_from("+-*"), inner),
        st.builds("{}({})".format, st.sampled_from(["sin", "tanh", "abs", "floor", "-"]), inner),
        st.builds("({} if {} < {} else {})".format, inner, inner, inner, inner),
        st.builds("max({}, {})".format, inner, inner),
    ),
    max_leaves=10,
)


@given(formulas)
def test_generated_formulas_agree_as_strings_as_functions_and_in_python(text):
    function = eval(f"lambda x, a, mu, k: {text}", {"sin": math.sin, "tanh": math.tanh, "floor": math.floor})
    expected = [plainly(function, x) for x in POINTS.tolist()]
    for formula in (text, function):
        np.testing.assert_allclose(values_of(formula)[0], expected, atol=1e-12)


@given(st.text("xa1.e+-*/^()[],<=ifls :_'\\\n", max_size=20))
def test_any_text_gives_a_formula_or_a_model_error(text):
    try:
        assert scope().scalar(text, "f").expression.kind is not None
    except eg.ModelError as error:
        assert str(error).startswith(("In f", "F"))
