import itertools
import json
import math
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import cloudpickle
import numpy as np
import pytest
from click.testing import CliRunner
from hypothesis import given
from hypothesis import strategies as st
from scipy import special, stats

import ergode as eg
from ergode.cli import app
from ergode.engine.kernel import compilations
from ergode.integration import sobol
from ergode.integration.tails import tail_index
from ergode.results import with_error

INF = math.inf
UNIT = {"x": (0, 1)}
SQUARE = {"x": (-1, 1), "y": (-1, 1)}


def assert_agrees(estimate, exact, rtol=1e-3):
    assert np.all(abs(estimate.value - np.array(exact)) <= 4.5 * estimate.stderr), repr(estimate)
    assert np.all(estimate.stderr <= 1.01 * rtol * abs(np.array(exact))), repr(estimate)
    assert estimate.converged and np.shape(estimate.value) == np.shape(exact)


@pytest.mark.parametrize("method", ["auto", "vegas", "sobol", "stratified", "plain"])
@pytest.mark.parametrize("radius", [1, 2])
def test_the_area_of_a_circle(method, radius):
    square = {"x": ("-r", "r"), "y": ("-r", "r")}
    area = eg.integrate(1, square, where="x^2 + y^2 < r^2", params={"r": radius}, method=method, rng=1)
    assert_agrees(area, math.pi * radius**2)
    assert abs(area.value - 1.02 * math.pi * radius**2) > 10 * area.stderr
    assert area.stopped == "rtol"


@pytest.mark.parametrize(
    ("formula", "bounds", "options", "exact"),
    [
        ("sqrt(1 - x^2)", UNIT, {"where": "0.2 < x < 0.8"}, 0.50498905889),
        ("sqrt(1 - x^2)", {"x": (0.2, 0.8)}, {"proposal": eg.Uniform(0, 1)}, 0.50498905889),
        ("[y + 1, y + 2]", SQUARE, {"where": "x^2 + y^2 < 1"}, [math.pi, 2 * math.pi]),
        (lambda x: np.array([0 * x, x, 1e50 * x]), UNIT, {}, [0, 0.5, 5e49]),
        ("[[1e-200*x, 1e200*x], [x^2, 1]]", UNIT, {}, [[5e-201, 5e199], [1 / 3, 1]]),
        ("sqrt(1 - x^2 - y^2)", SQUARE, {"where": "x^2 + y^2 < 1"}, 2 * math.pi / 3),
        (lambda rate: np.exp(-2 * rate) * rate**5 / 120, {"rate": (0, INF)}, {}, 1 / 64),
        ("exp(x)", {"x": (-INF, 1)}, {}, math.e),
        ("exp(-x/1e6)", {"x": (0, None)}, {}, 1e6),
        ("exp(-(x - 300)^2)", {"x": (-INF, INF)}, {}, math.sqrt(math.pi)),
        ("exp(x) / (1 + exp(x))^2", {"x": (-INF, INF)}, {}, 1),
        ("sqrt(x) / (exp(x) - 1)", {"x": (0, INF)}, {}, special.gamma(1.5) * special.zeta(1.5)),
        ("1/(1 - prod(cos(x)))", [(0, math.pi)] * 3, {}, 1.3932039297 * math.pi**3),
        (np.sin, [(0, math.pi)], {}, 2),
        ("x^-1.5", {"x": (1, INF)}, {}, 2),
        ("x^-0.75", UNIT, {}, 4),
        ("1 / sqrt(1 - x^2)", {"x": (-1, 1)}, {}, math.pi),
        ("1/x", {"x": (1e-20, 1)}, {}, 20 * math.log(10)),
        ("exp(-1e4*sum((x - 0.4)^2))", [(0, 1)] * 6, {}, (math.pi / 1e4) ** 3),
        ("sum(x)^2", [(0, 1)] * 100, {}, 2500 + 100 / 12),
        (
            "exp(-x^2/2)",
            {"x": (4, INF)},
            {"proposal": "Normal(4, 0.5)"},
            math.sqrt(2 * math.pi) * special.ndtr(-4),
        ),
        (
            "y * exp(-sum(x^2))",
            {"x": [(-INF, INF)] * 2, "y": (0, 2)},
            {"proposal": {"x": eg.Normal([0, 0], 1)}},
            2 * math.pi,
        ),
        (lambda u, v: u * v**2, [(0, 1), (0, 3)], {"where": lambda a, b: a < 0.5}, 9 / 8),
        (lambda x: x[:, 0] * np.sum(x, axis=1), [(0, 1)] * 2, {"where": lambda x: x[:, 0] < 2}, 7 / 12),
    ],
)
def test_known_integrals(formula, bounds, options, exact):
    assert_agrees(eg.integrate(formula, bounds, rng=2, **options), exact)


def genz(family, a, u):
    """One of Genz's six test families on the unit cube, with its integral."""
    if family == "oscillatory":
        exact = (np.exp(2j * np.pi * u[0]) * np.prod((np.exp(1j * a) - 1) / (1j * a))).real
        return (lambda x, a, u: np.cos(2 * np.pi * u[0] + a @ x)), exact
    if family == "product peak":
        exact = np.prod(a * (np.arctan(a * (1 - u)) + np.arctan(a * u)))
        return (lambda x, a, u: np.prod(1 / (a**-2 + (x - u) ** 2))), exact
    if family == "corner peak":
        corners = np.array(list(itertools.product((0, 1), repeat=len(a))))
        exact = (
            math.fsum((-1.0) ** corners.sum(axis=1) / (1 + corners @ a)) / math.factorial(len(a)) / a.prod()
        )
        return (lambda x, a: (1 + a @ x) ** -(len(x) + 1)), exact
    if family == "gaussian":
        exact = np.prod(math.sqrt(math.pi) / (2 * a) * (special.erf(a * (1 - u)) + special.erf(a * u)))
        return (lambda x, a, u: np.exp(-np.sum((a * (x - u)) ** 2))), exact
    if family == "continuous":
        exact = np.prod((2 - np.exp(-a * u) - np.exp(-a * (1 - u))) / a)
        return (lambda x, a, u: np.exp(-np.sum(a * np.abs(x - u)))), exact
    exact = np.prod(np.expm1(a * np.where(np.arange(len(a)) < 2, u, 1)) / a)
    return (lambda x, a, u: 0.0 if x[0] > u[0] or x[1] > u[1] else np.exp(a @ x)), exact


DIFFICULTY = {
    "oscillatory": 9,
    "product peak": 7.25,
    "corner peak": 1.85,
    "gaussian": 7.03,
    "continuous": 20.4,
    "step": 4.3,
}


@pytest.mark.parametrize("dimensions", [2, 5, 10])
@pytest.mark.parametrize("family", DIFFICULTY)
def test_genz_families(family, dimensions):
    a, u = np.random.default_rng(dimensions).uniform(0.2, 0.9, (2, dimensions))
    a *= DIFFICULTY[family] / a.sum()
    function, exact = genz(family, a, u)
    estimate = eg.integrate(function, [(0, 1)] * dimensions, params={"a": a, "u": u}, rtol=1e-4, rng=3)
    assert_agrees(estimate, exact, 1e-4)
    assert estimate.details["tier"] == "lanes"


@pytest.mark.parametrize(
    ("formula", "bounds", "exact"),
    [
        ("exp(sum(x))", [(0, 1)] * 4, (math.e - 1) ** 4),
        ("exp(-400*sum((x - 0.5)^2))", [(0, 1)] * 3, (math.pi / 400) ** 1.5),
        ("x^2 + y^2 < 1", SQUARE, math.pi),
        ("(x*y)^-0.4", {"x": (0, 1), "y": (0, 1)}, 1 / 0.36),
    ],
)
def test_intervals_cover(formula, bounds, exact):
    estimates = [eg.integrate(formula, bounds, rng=seed) for seed in range(80)]

    def covered(level):
        return sum(low <= exact <= high for low, high in (each.interval(level) for each in estimates))

    for level in (0.95, 0.5):  # The second would show error bars that are too wide.
        assert stats.binomtest(covered(level), 80, level).pvalue > 1e-3


def test_the_log_scale_holds_what_floats_cannot():
    estimate = eg.integrate("-sum(x^2)/2 - 5000", [(-INF, INF)] * 20, log=True, atol=0.01, rng=1)
    assert abs(estimate.value - (10 * math.log(2 * math.pi) - 5000)) < 4.5 * estimate.stderr < 0.045
    assert estimate.stopped == "atol"
    cut = eg.integrate("[900 + log(x), 0]", UNIT, where="x > 0.5", log=True, method="plain", rng=1)
    assert np.all(abs(cut.value - [900 + math.log(0.375), math.log(0.5)]) < 4.5 * cut.stderr)


@pytest.mark.parametrize(("dimensions", "reach", "log"), [(5, 8, False), (10, INF, True)])
def test_a_diagonal_ridge(dimensions, reach, log):
    covariance = 0.9 ** abs(np.subtract.outer(range(dimensions), range(dimensions)))
    formula = "-(x @ (A @ x))/2" if log else "exp(-(x @ (A @ x))/2)"
    params, exact = {"A": np.linalg.inv(covariance)}, math.sqrt(np.linalg.det(2 * math.pi * covariance))
    estimate = eg.integrate(formula, [(-reach, reach)] * dimensions, params=params, log=log, rng=1)
    assert_agrees(estimate, math.log(exact) if log else exact)
    assert estimate.evaluations < 3e7
    assert estimate.history["evaluations"][-1] == estimate.evaluations


def test_a_function_that_cannot_be_compiled():
    with pytest.warns(eg.SpeedWarning):
        estimate = eg.integrate(lambda x: stats.skewnorm.pdf(x, 0), {"x": (0, 2)}, rtol=1e-5, rng=1)
    assert_agrees(estimate, special.ndtr(2) - 0.5, 1e-5)


def test_kept_points_are_the_ones_behind_the_estimate():
    estimate = eg.integrate(
        "y + 1", SQUARE, where="x^2 + y^2 < 1", method="plain", evaluations=1001, keep="points", rng=1
    )
    points = estimate.points
    assert points.sizes["point"] == estimate.evaluations == 1001 == len(np.unique(points["x"]))
    np.testing.assert_array_equal(points["accepted"], points["x"] ** 2 + points["y"] ** 2 < 1)
    assert estimate.value == pytest.approx(4 * ((points["y"] + 1) * points["accepted"]).mean().item())
    assert (estimate.stopped, estimate.converged) == ("budget", True)


@pytest.mark.parametrize("method", ["sobol", "stratified"])
def test_points_fill_every_cell_evenly(method):
    points = eg.integrate("x + y", SQUARE, method=method, evaluations=2**13, keep="points", rng=1).points
    counts = np.histogram2d(points["x"], points["y"], 8, [(-1, 1)] * 2)[0]
    assert (counts == 2**13 / 64).all()


def test_directions_are_sobols():
    first = stats.qmc.Sobol(sobol.MOST_DIMENSIONS, scramble=False).random_base2(13)
    # In Gray's order, point 2**(k + 1) - 1 is direction k.
    np.testing.assert_array_equal(
        sobol.directions(sobol.MOST_DIMENSIONS)[:, :13].T / 2.0**64, first[2 ** np.arange(1, 14) - 1]
    )


class Shipping:
    """An executor that, like a cluster, can run only what it can pickle."""

    jobs = 0

    def submit(self, *job):
        self.jobs += 1
        function, *arguments = cloudpickle.loads(cloudpickle.dumps(job))
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(function, *arguments)


def test_one_seed_gives_one_answer(monkeypatch):
    monkeypatch.setattr("ergode.integration.sampler._LEAST_SENT_ROUND", 0)

    def value(**options):
        return eg.integrate(
            "exp(-9*sum(x^2)) * (x[0] < x[1])", [(-1, 1)] * 7, **{"rng": 5, "rtol": 4e-4, **options}
        ).value

    assert value(threads=1) == value(threads=3) == value(executor=Shipping()) != value(rng=6)


@pytest.mark.parametrize(("evaluations", "is_sent"), [(2**16, False), (2**27, True)])
def test_only_long_rounds_are_sent_to_other_processes(evaluations, is_sent):
    def value(**options):
        options |= {"method": "sobol", "evaluations": evaluations, "rng": 5}
        return eg.integrate("exp(-sum(x^2))", [(0, 1)] * 7, **options).value

    executor = Shipping()
    assert value(executor=executor) == value()
    assert bool(executor.jobs) == is_sent


def test_new_parameters_and_bounds_compile_nothing():
    eg.integrate("a*x^2", UNIT, params={"a": 1}, rng=1)
    before = compilations()
    assert_agrees(eg.integrate("a*x^2", {"x": (0, 3)}, params={"a": 2.5}, rng=1), 22.5)
    assert compilations() == before


def test_an_integral_of_zero_ends():
    estimate = eg.integrate("sin(2*pi*sum(x))", [(0, 1)] * 3, rng=1)
    assert abs(estimate.value) < 4.5 * estimate.stderr < 2e-4


@pytest.mark.parametrize(
    ("formula", "bounds", "options", "message", "unbounded"),
    [
        (1, UNIT, {"where": "x > 2", "evaluations": 1e6}, "hit the region", True),
        ("sum((x - 0.5)^2) < 1e-3", [(0, 1)] * 9, {"rtol": 0.1, "evaluations": 1e6}, "other than 0", True),
        ("1/x", UNIT, {}, "diverge at x = 0", True),
        ("1/x", {"x": (1, INF)}, {}, "diverge at x = inf", True),
        ("x^-0.95", UNIT, {"evaluations": 1e6}, "variance seems infinite", False),
        ("x^-0.6", UNIT, {"method": "plain", "rtol": 0.1}, "variance seems infinite", False),
        ("abs(x - 0.3)^-0.75", UNIT, {"rtol": 0.01}, "variance seems infinite", False),
        ("100 + abs(x - 0.3)^-0.75", UNIT, {}, "variance seems infinite", False),
        ("1/(1 + x^2)", {"x": (-INF, INF)}, {"proposal": eg.Normal(0, 1), "rtol": 0.1}, "variance", False),
        ("(1 - x)^-0.8", UNIT, {"rtol": 1e-6}, "floating point", False),
        ("x^2 + y^2 < 1", SQUARE, {"rtol": 1e-9, "evaluations": 1e5}, "budget ran out", False),
        ("x^3 * cos(y)", SQUARE, {"rtol": 1e-3, "evaluations": 1e5}, "give atol", False),
    ],
)
def test_doubtful_results_are_reported(formula, bounds, options, message, unbounded):
    with pytest.warns(eg.AccuracyWarning, match=message):
        estimate = eg.integrate(formula, bounds, rng=1, **options)
    assert not estimate.converged
    assert (estimate.stderr == INF) == unbounded
    assert estimate.evaluations <= options.get("evaluations", INF)


@pytest.mark.parametrize(
    ("formula", "bounds", "options", "message"),
    [
        ("sqrt(x - 0.5)", UNIT, {}, r"At x = 0\.[0-4]\d*, the integrand is NaN"),
        ("log(x[8] - 0.1)", [(0, 1)] * 9, {}, r"x\[8\] = 0\.0"),
        ("sqrt(100 - x) / (1 + x^2)", {"x": (0, INF)}, {}, "is NaN"),
        ("x", {"x": (1, 0)}, {}, "lower must come first"),
        ("x", {"x": (0, 1, 2)}, {}, "must be a pair"),
        ("x", [], {}, "must be a pair"),
        ("x*y", {"x": (0, 1), "y": (0, "x")}, {}, "use `where`"),
        ("x*z", UNIT, {}, "'z'"),
        ("x*Normal(0, 1)", UNIT, {}, "cannot be random"),
        ("x", UNIT, {"params": {"x": 1}}, "both a variable and a parameter"),
        ("x", UNIT, {"where": "x + 1"}, "must be a condition"),
        ("x", UNIT, {"method": "sobel"}, "Did you mean 'sobol'"),
        ("x", UNIT, {"rtol": -1}, "rtol must be"),
        ("x", UNIT, {"atol": 0}, "never be met"),
        ("x", UNIT, {"method": "importance"}, "needs a law"),
        ("x", UNIT, {"proposal": eg.Uniform(0, 0.5)}, "covers only"),
        ("x", UNIT, {"proposal": eg.Poisson(1)}, "continuous"),
    ],
)
def test_bad_input_is_refused(formula, bounds, options, message):
    with pytest.raises(ValueError, match=message):
        eg.integrate(formula, bounds, rng=1, **options)


@given(
    st.floats(-1e3, 1e3),
    st.floats(1e-3, 1e3),
    st.integers(64, 50_000),
    st.sampled_from(["auto", "plain", "stratified"]),
)
def test_any_range_and_budget(low, width, budget, method):
    bounds, params = {"x": (low, low + width)}, {"low": low}
    estimate = eg.integrate("(x - low)^2", bounds, params=params, evaluations=budget, method=method, rng=1)
    assert abs(estimate.value - width**3 / 3) < 6 * estimate.stderr + 1e-9 * width**3
    assert budget / 4 < estimate.evaluations <= budget
    assert estimate.history["value"][-1] == estimate.value


@pytest.mark.parametrize("index", [-0.5, 0.25, 0.75])
def test_tail_indices_are_recovered(index):
    sample = 7 + stats.genpareto(index).rvs(2000, random_state=1)
    assert abs(tail_index(np.sort(sample)) - index) < 4.5 * (1 + abs(index)) / math.sqrt(2000)


@pytest.mark.parametrize(
    ("value", "error", "text"),
    [
        (3.14159265, 0.00123, "3.1416 ± 0.0012"),
        (-1234.56, 99.7, "(-1.23 ± 0.10)e+03"),
        (5.00012e49, 3.4e44, "(5.000120 ± 0.000034)e+49"),
        (-1e-9, 0.02, "0.000 ± 0.020"),
        (0.25, 0.0, "0.25 ± 0"),
        (0.0, INF, "0 ± inf"),
    ],
)
def test_estimates_print_sensible_digits(value, error, text):
    assert with_error(value, error) == text


def test_the_command():
    words = [
        "integrate",
        "y + a",
        "--over",
        "x=-1:1",
        "--over",
        "y=-1:1",
        "--where",
        "x^2+y^2<1",
        "--set",
        "a=2",
        "--seed",
        "1",
    ]
    found = json.loads(CliRunner().invoke(app, [*words, "--json"]).stdout)
    assert abs(found["value"] - 2 * math.pi) < 4.5 * found["stderr"] < 0.03
    assert CliRunner().invoke(app, words).stdout.startswith(with_error(found["value"], found["stderr"]))
    vector = CliRunner().invoke(
        app,
        [
            "integrate",
            "exp(-sum(x))*y",
            "--over",
            "x[3]=0:inf",
            "--over",
            "y=0:2*pi",
            "--json",
            "--seed",
            "1",
        ],
    )
    assert json.loads(vector.stdout)["value"] == pytest.approx(2 * math.pi**2, rel=5e-3)


@pytest.mark.parametrize(
    ("over", "status", "start"), [("x=0-1", 1, "error: --over takes"), ("x=0:1", 3, "warning: ")]
)
def test_the_commands_exit_status(over, status, start):
    program = [
        sys.executable,
        "-c",
        "from ergode.cli import main; main()",
        "integrate",
        "1/x",
        "--over",
        over,
    ]
    done = subprocess.run(program, capture_output=True, text=True, check=False)
    assert done.returncode == status
    assert done.stderr.startswith(start) and done.stderr.count("\n") == 1


def test_the_command_saves_and_draws(tmp_path):
    out, figure = tmp_path / "area.nc", tmp_path / "area.png"
    words = ["integrate", "x^2", "--over", "x=0:3", "--out", str(out), "--plot", str(figure), "--seed", "1"]
    assert CliRunner().invoke(app, words).exit_code == 0
    assert eg.load(out).value == pytest.approx(9, rel=1e-4) and figure.read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("level", [0.95, 0.9])
def test_the_interval_is_students(level):
    estimate = eg.integrate("x^2", {"x": (0, 1)}, method="plain", evaluations=1000, rng=1)
    exact = stats.t.interval(level, estimate.degrees_of_freedom, estimate.value, estimate.stderr)
    assert estimate.interval(level) == pytest.approx(exact, rel=1e-13)
