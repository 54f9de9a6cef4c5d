"""Masks and conversions against NumPy, as they are compiled with AVX-512 and without."""

import numpy as np
import pytest

from ergode.engine import graph, kernel
from ergode.engine.cpu import machine
from ergode.engine.expression import FLOAT, INT, cast, symbol, where
from ergode.engine.functions import SMALL_WHOLE, small_to_int
from ergode.engine.lanes import Buffer, Variable, across, argument, when


@pytest.fixture(autouse=True, params=[False, True], ids=["plain", "avx512"])
def either_form(request, monkeypatch):
    """LLVM compiles both forms for any processor."""
    monkeypatch.setattr(machine, "has_avx512", lambda: request.param)
    monkeypatch.setattr(kernel, "_compile", kernel._compile.__wrapped__)


def assert_lanes_give(expected, function, **inputs):
    def describe():
        with across(0, len(expected)) as index:
            values = {name: Buffer(name, each.dtype)[index] for name, each in inputs.items()}
            Buffer("out", expected.dtype)[index] = function(**values)

    for width in (1, 4, 16):
        out = np.empty_like(expected)
        kernel.Kernel(describe).launch({**inputs, "out": out, "level": 0.5}, len(out), width)
        np.testing.assert_array_equal(out.view(np.int64), expected.view(np.int64))


def integers_of_every_size():
    rng = np.random.default_rng(1)
    powers = 2 ** np.arange(63)
    beside = np.concatenate([powers - 1, powers, powers + 1, powers + powers // 2])
    scattered = rng.integers(-(2**63), 2**63, 3000) >> rng.integers(64, size=3000)
    return np.concatenate([beside, -beside, scattered, [-(2**63), 2**63 - 1]])


def test_integers_become_the_nearest_reals():
    whole = integers_of_every_size()
    assert_lanes_give(whole.astype(float), lambda n: cast(n, FLOAT), n=whole)


def test_reals_are_rounded_toward_zero():
    reals = np.concatenate([integers_of_every_size() / divisor for divisor in (1, 2, 3, 1000)])
    reals = reals[abs(reals) < 2.0**63]
    assert_lanes_give(reals.astype(np.int64), lambda x: cast(x, INT), x=reals)
    small = np.trunc(reals[abs(reals) < SMALL_WHOLE])
    assert_lanes_give(small.astype(np.int64), lambda x: small_to_int(x), x=small)


def random_condition(rng, depth):
    x, y, level = map(symbol, ("x", "y", "level"))
    if not depth:
        return [x < y, x >= 0, y == 0, x != y, level < 0, level > 0, y <= level][rng.integers(7)]
    a, b, c = (random_condition(rng, depth - 1) for _ in range(3))
    return [a & b, a | b, a ^ b, ~a, where(a, b, c), a == b, where(a, x, 0.0) < where(b, 0.0, y)][
        rng.integers(7)
    ]


@pytest.mark.parametrize("seed", range(6))
def test_conditions_survive_variables_and_branches(seed):
    rng = np.random.default_rng(seed)
    first, second, third = conditions = [random_condition(rng, 3) for _ in range(3)]
    inputs = {name: rng.choice([-np.inf, -1.5, -0.0, 0.0, 0.25, 2.0, np.nan], 203) for name in "xy"}

    def outcome(flag, x, y):
        return where(flag, x, 0.0) + where(flag, 0.0, y) * 3 + cast(flag, INT) * 8 + cast(flag, FLOAT)

    def function(x, y):
        initial, enters, changed = graph.substitute(conditions, {"x": x, "y": y, "level": argument("level")})
        flag = Variable(initial)
        with when(enters, rare=bool(seed % 2)):
            flag.value = changed
        return outcome(flag.value, where(x == x, x, 7.0), where(y == y, y, 9.0))

    x, y = symbol("x"), symbol("y")
    formula = outcome(where(second, third, first), where(x == x, x, 7.0), where(y == y, y, 9.0))
    assert_lanes_give(graph.evaluate([formula], {**inputs, "level": 0.5})[0], function, **inputs)
