import bisect
import math

import numpy as np
import pytest
from numpy.polynomial import polynomial
from scipy import interpolate, special, stats

import ergode as eg
from ergode.engine import graph
from ergode.engine.expression import symbol
from ergode.formulas.examples import Examples
from ergode.formulas.scope import Scope, tier_of

RATES = np.array([3.0, 5.0, 7.0])
LISTED, NESTED, PAIR = [1, 4.5, 9], [[1, 2], [3, 4], [5, 6]], (2.0, 8.0)
MATRIX, OPEN = np.arange(9.0).reshape(3, 3), np.array([True, False, True])
SETTINGS = {"rates": RATES, "scale": 2.0}
CUBIC = np.poly1d([1, 0, -2, 3])
RAMP = np.vectorize(lambda x: x if x > 0 else 0.0)
POINTS, COUNTS = [-1.3, 0.0, 0.4, 0.7, 1.0, 2.5], [0, 1, 2, 2, 1, 0]
KNOTS, UNEVEN = np.linspace(-1, 2, 301), np.sort(np.sin(np.arange(500.0)))
SPLINES = [
    interpolate.CubicSpline(KNOTS, np.cos(KNOTS)),
    interpolate.PchipInterpolator(UNEVEN[::50], np.arange(10) ** 2),
    interpolate.CubicSpline([0, 0.3, 1], [1, 2, 1], bc_type="periodic"),
]
BY_COUNT = {0: 1.5, 1: 2.5, 2: -1.0}


class Clinic:
    hours = np.arange(100.0)

    def __init__(self):
        self.rates, self.response = [0.5, 2.0, 4.0], lambda x: math.exp(x)

    def rate(self, x, n):
        return self.rates[n] * self.wave(x) + self.hours[40 * n] + self.response(x)

    def wave(self, x):
        return math.sin(x)

    def unused(self):
        return np.random.default_rng().normal()


CLINIC = Clinic()


def local_lists(x, n):
    table, counts = [[x, 1], [2, 3], [4, x * x]], [0.0, 0.0, 0.0]
    counts[n] += x
    return table[n][n % 2] + (5, 6, 7, 8)[-n] + np.array([1.0, 2.0, 4.0])[n] + [1, 9][x > 0] + counts[1]


def read(function):
    scope = Scope({"x": symbol("x"), "n": symbol("n")}, Examples({"x": 0.0, "n": 0.0}, ["x"]), {"n"})
    return scope.scalar(function, "the formula")


def check(function, tier, counts=COUNTS):
    term, points = read(function), np.resize(POINTS, len(counts))
    (found,) = graph.evaluate([term.expression], {"x": points, "n": np.array(counts, float)})
    expected = [float(function(x=x, n=n)) for x, n in zip(points.tolist(), counts, strict=True)]
    np.testing.assert_allclose(found, expected, rtol=1e-12)
    assert tier_of([term.expression]) == tier


@pytest.mark.parametrize(
    "function",
    [
        lambda x, n: RATES[n] * x + RATES[-1] + RATES[n - 3] + RATES.sum() + (2 * RATES)[n],
        lambda x, n: LISTED[n] + NESTED[n][n % 2] + NESTED[1][n % 2] + PAIR[x > 0] + sum(LISTED),
        lambda x, n: MATRIX[n, 2 - n] + MATRIX[1][n] + MATRIX[n] @ RATES + MATRIX[:, n].sum() + MATRIX[0, n],
        lambda x, n: SETTINGS["rates"][n] * SETTINGS["scale"] if OPEN[n] else x,
        lambda x, n: np.sum(RATES * x) + np.interp(x, RATES - 4, LISTED) + np.dot(RATES, [x, n, 1]),
        lambda x, n: np.piecewise(x, [x < 0.7, x >= 0.7], [1, 2]),
        lambda x, n: np.piecewise(x, [x < 1, x < 0], [lambda y: y * y, np.exp, 5]),
        lambda x, n: np.piecewise(x, [x > 0.5], [lambda y, c: c * np.log(y)], 3),
        lambda x, n: np.select([x < 0, x < 1], [-x, 2.0], 7),
        lambda x, n: (
            np.polyval(LISTED, x) + np.polyval([x, 1], 2.0) + polynomial.polyval(x, RATES) + CUBIC(x)
        ),
        lambda x, n: RAMP(x) + RAMP(RATES * x).sum(),
        local_lists,
        *(lambda x, n, curve=curve: curve(x) for curve in SPLINES),
        CLINIC.rate,
        lambda x, n: CLINIC.rate(x, n) + CLINIC.hours[n],
        lambda x, n: BY_COUNT[n] + BY_COUNT.get(n + 1, x) + (n + 2 in BY_COUNT),
        lambda x, n: np.interp(x, KNOTS, np.cos(KNOTS)) + np.interp(x, UNEVEN, UNEVEN**2, left=7, right=-7),
        lambda x, n: np.searchsorted(UNEVEN, x) + np.searchsorted([0, 1], x, side="right"),
        lambda x, n: LISTED[bisect.bisect([0.0, 0.7], x)] + math.factorial(n + 3) + math.fsum([x, n]),
        np.vectorize(lambda x, n: -x if x > 0 else 1.0 * n),
    ],
)
def test_look_ups_and_numpy_helpers_are_traced(function):
    check(function, "lanes")


def test_a_captured_schedule_is_followed_exactly():
    schedule = np.zeros(365)
    schedule[100] = 5
    model = eg.Process({"x": 0.0}, drift={"x": lambda t: schedule[min(int(t), 364)]})
    schedule[100] = 9
    result = model.simulate(365)
    assert (result["x"].item(), result.attrs["tier"]) == (pytest.approx(5), "lanes")


def test_a_captured_table_in_a_kernel_keeps_counts_whole_and_checks_bounds():
    steps = [1, 10, 100]
    model = eg.Process({"n": 0, "y": 0}, jumps=[eg.Jump(1, {"n": 1, "y": lambda n: steps[n % 3]})])
    result = model.simulate(3, 100, rng=1)
    assert result["y"].dtype == np.int64
    assert (result["y"].values == np.cumsum([0, *steps * 20])[result["n"].values]).all()
    unbounded = eg.Process({"n": 0}, jumps=[eg.Jump(lambda n: RATES[n], {"n": 1})])
    with pytest.raises(ValueError, match="index 3 is out of range for the captured array"):
        unbounded.simulate(10, 10, rng=1)


def test_a_captured_list_serves_a_diffusion():
    centres = [-1.0, 3.0]
    result = eg.Process({"x": 0.0, "k": 1}, drift={"x": lambda x, k: centres[k] - x}, noise={"x": 1})
    ends = result.simulate(20, 2000, rng=1)["x"].values.ravel()
    assert abs(ends.mean() - 3) < 4.5 * stats.sem(ends)


def hill(x, n):
    total = 0.0
    for i in range(n % 3 + 1):
        total += MATRIX[i, n % 2] + 2**-i + RATES[: n % 2 + 1].sum()
    return total * n**4 / (1e20 + n**4) + 2 ** (-n) + int(n) * int(n) * int(n) * int(n) / 1e20


def on_bits(x, n):
    return (n & 1) + n**4 + (1 << n % 100) + 1.0


def test_compiled_counts_do_not_wrap():
    check(hill, "scalar", [0, 2, 235, 100_000, 10**9 + 1])


def test_code_that_needs_integers_reports_their_overflow():
    check(on_bits, "scalar", [0, 3, 50_000])
    term = read(on_bits)
    for count in (70.0, 1e5):
        assert "does not fit a 64-bit integer" in term.complaint({"x": 0.0, "n": count})


def test_a_loop_may_need_any_number_of_rounds():
    def halvings(x):
        rounds = 0.0
        while x > 0.05:
            x, rounds = x / 2, rounds + 1
        return rounds + x

    model = eg.DiscreteProcess(
        {"x": "exp(Normal(-3, 2)) - 7", "y": 0.0}, {"y": "z"}, let={"w": "x + 7", "z": lambda w: halvings(w)}
    )
    result = model.simulate(1, 300, rng=1)
    np.testing.assert_allclose(result["y"][:, 0], [halvings(w) for w in result["w"].values.ravel()])
    assert result["y"].min() < 1 < 7 < result["y"].max()


def fibonacci(x, n):
    last, latest = 0, 1
    for _ in range(n):
        last, latest = latest, last + latest
    return last


def test_a_sum_of_integers_does_not_wrap():
    term = read(fibonacci)
    (found,) = graph.evaluate([term.expression], {"x": 0.0, "n": np.array([10.0, 90.0, 100.0])})
    np.testing.assert_array_equal(found, [55, float(fibonacci(0, 90)), np.nan])
    assert "does not fit a 64-bit integer" in term.complaint({"x": 0.0, "n": 100.0})


@pytest.mark.parametrize(
    ("function", "message"),
    [(lambda x, n: [x, 1][n], "index 7 is out of range for the list"), (lambda n: BY_COUNT[n], "no key 7")],
)
def test_a_look_up_that_misses_is_reported(function, message):
    assert message in read(function).complaint({"x": 0.0, "n": 7.0})


@pytest.mark.filterwarnings("ignore::ergode.errors.SpeedWarning")
def test_interpreted_counts_do_not_wrap():
    check(
        lambda n, x: special.comb(1, 0 * x) * n**4,
        "interpreter",
        [1, 2, 3, 100_000, 4, 5, 6, 7, 8, 9, 10, 11],
    )
