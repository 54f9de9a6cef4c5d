"""Random formulas, as strings and as functions in each tier, must give what plain Python gives."""

import itertools
import math
import random

import numpy as np
import pytest

from ergode.engine import graph
from ergode.engine.expression import symbol
from ergode.engine.kernel import Kernel
from ergode.engine.lanes import Buffer, across
from ergode.errors import ModelError
from ergode.formulas.examples import Examples
from ergode.formulas.parameters import Parameters
from ergode.formulas.scope import Scope, tier_of

VALUES = {"a": 0.75, "mu": np.array([1.0, -2.0, 4.5]), "M": np.arange(9.0).reshape(3, 3) - 2}
PARAMETERS = Parameters(VALUES)
X = np.array([-2.5, -1.0, -0.3, -0.0, 0.0, 1e-300, 0.5, 0.71, 1.0, 2.0, 3.7, 1e15])
K = np.array([0, 1, 2, -1, -3, 3, 2, 1, 0, -4, 2, 1], float)
MATH = "sin cos tanh atan exp sqrt log log1p floor ceil trunc erf cbrt asinh".split()
NAMESPACE = {name: getattr(math, name) for name in (*MATH, "copysign", "hypot", "atan2")}
LEAVES = ["x", "x", "x", "k", "a", "0.", "1.", "2.", "0.5", "3e2", "mu[k]", "mu[-1]", "M[k, 1]", "M[2][k]"]
NUMBERS = [
    *(f"{{n}} {operator} {{n}}" for operator in ["+", "-", "*", "/", "//", "%"] * 2),
    *("({n})", "({n})", "-{n}", "({n})**2", "({n})**-1", "abs({n})**a", "2.**-abs({n})", "abs({n})**0.5"),
    *(f"{name}({{n}})" for name in (*MATH, "abs", "round")),
    *(f"{name}({{n}}, {{n}})" for name in ("min", "max", "hypot")),
    *["({n} if {c} else {n})"] * 5,
    *("({n} if {c} else {n} if {c} else {n})", "({c})*{n}", "(1*({c}) + ({c}))", "[{n}, {n}, x][k]"),
    *("sum(mu*({n}))", "sum(mu[:k])", "sum(M[k][1:])", "(M @ mu)[k]", "len(mu)", "mu[1 if {c} else k]"),
]
CONDITIONS = [
    *(f"{{n}} {operator} {{n}}" for operator in ("<", "<=", ">", ">=", "==", "!=")),
    *("{n} < {n} <= {n}", "{c} and {c}", "{c} or {c}", "not {c}", "({c})"),
]


def generated(chance, depth, kind="n"):
    if depth <= 0:
        return chance.choice(LEAVES if kind == "n" else ["x > 0", "k == 1", "x <= a"])
    first, *parts = chance.choice(NUMBERS if kind == "n" else CONDITIONS).split("{")
    return first + "".join(
        generated(chance, depth - chance.randint(1, 2), each[0]) + each[2:] for each in parts
    )


def defined(source):
    namespace = dict(NAMESPACE)
    exec(source, namespace)
    return namespace["formula"]


def plainly(text):
    """NaN where Python raises, or where the last bit of x would change the result."""
    function = defined(f"formula = lambda x, k, a, mu, M: {text}")

    def at(x, k):
        try:
            with np.errstate(all="raise"):
                return float(function(x, int(k), **VALUES))
        except (ArithmeticError, ValueError, TypeError, IndexError, RuntimeWarning):
            return math.nan

    values = np.array(
        [[at(x * nudge, k) for x, k in zip(X.tolist(), K, strict=True)] for nudge in (1, 1 + 1e-14)]
    )
    is_steady = np.isclose(*values, rtol=1e-10, atol=1e-10) | (X % 1 == 0) & (abs(X) < 10)
    return np.where(is_steady, values[0], np.nan)


def read(formula):
    names = {**PARAMETERS.symbols(), "x": symbol("x"), "k": symbol("k")}
    scope = Scope(names, Examples({**PARAMETERS.at(), "x": 0.4, "k": 1.0}, ["x"]), {"k"})
    return scope.scalar(formula, "the formula").expression


def in_a_kernel(expressions):
    def describe():
        with across(0, len(X)) as point:
            values = {**PARAMETERS.loads(), "x": Buffer("x")[point], "k": Buffer("k")[point]}
            for row, value in enumerate(graph.substitute(expressions, values)):
                Buffer("results")[point + row * len(X)] = value

    results = np.empty((len(expressions), len(X)))
    Kernel(describe).launch({**PARAMETERS.buffers, "x": X, "k": K, "results": results}, len(X))
    return results


def assert_agree(texts, formulas, tier):
    expressions = list(map(read, formulas))
    assert tier_of(expressions) == tier
    by_numpy = graph.evaluate(expressions, {**PARAMETERS.at(), "x": X, "k": K})
    for text, *results in zip(texts, by_numpy, in_a_kernel(expressions), strict=True):
        expected = plainly(text)
        for found in results:
            found = np.where(np.isnan(expected), np.nan, found)
            np.testing.assert_allclose(found, expected, rtol=1e-9, atol=1e-9, err_msg=text)


def texts_from(seed, count):
    chance = random.Random(seed)
    texts = (generated(chance, 4) for _ in range(10 * count))
    return list(itertools.islice((each for each in texts if np.isfinite(plainly(each)).any()), count))


def test_strings(seed=1):
    texts = texts_from(seed, 100)
    assert_agree(texts, [text.replace("**", "^") for text in texts], "lanes")


def test_traced_functions(seed=2):
    texts = texts_from(seed, 60)
    assert_agree(texts, [defined(f"formula = lambda x, k, a, mu, M: {text}") for text in texts], "lanes")


def test_compiled_functions(seed=3):
    texts = [text for text in texts_from(seed, 12) if "x][k]" not in text][:5]
    source = "def formula(x, k, a, mu, M):\n while x > 1e300: x /= 2\n return {}"
    assert_agree(texts, [defined(source.format(text)) for text in texts], "scalar")


@pytest.mark.filterwarnings("ignore::ergode.errors.SpeedWarning")
def test_interpreted_functions(seed=4):
    texts = texts_from(seed, 30)
    source = "def formula(x, k, a, mu, M):\n try: return {}\n finally: pass"
    assert_agree(texts, [defined(source.format(text)) for text in texts], "interpreter")


def test_the_comparison_can_fail():
    with pytest.raises(AssertionError):
        assert_agree(["-x**2"], ["(-x)^2"], "lanes")
    with pytest.raises(ModelError):
        read("x +")
