"""Vector math against NumPy and mpmath: accuracy, special values, and the same bits everywhere."""

import functools
import os
import platform
import subprocess
import sys
from pathlib import Path

import mpmath
import numpy as np
import pytest
from scipy import special

from ergode.engine import operations, vector_math
from ergode.engine.expression import INT, apply
from ergode.engine.kernel import Kernel
from ergode.engine.lanes import Buffer, across, argument

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

EXACT = ["fmod", "remainder", "floor_divide"]
ELEMENTARY = sorted(set(vector_math.ROUTINES) - operations.SPECIAL - {*EXACT, "snap"})
EDGES = [
    0,
    5e-324,
    1e-310,
    2.0**-1022,
    1e-200,
    1e-17,
    0.1,
    0.25,
    0.5,
    1 - 2.0**-53,
    1,
    1 + 2.0**-52,
    1.25,
    2,
    3,
]
EDGES += [7.25, 40, 709.7, 709.9, 710.4, 710.5, 745, 745.2, 1023.9, 1024, 1074, 1075, 2.0**40, 2.0**53 - 1]
EDGES += [2.0**53, 1e155, 1e300, np.finfo(float).max, np.inf, np.nan]
SIGNED_EDGES = np.array([*EDGES, *np.negative(EDGES)])


@functools.cache
def kernel_for(name, arity):
    def describe():
        with across(0, argument("count", INT)) as index:
            Buffer("out")[index] = apply(name, *(Buffer(f"x{at}")[index] for at in range(arity)))

    return Kernel(describe)


def in_lanes(name, *inputs, width=16):
    buffers = {f"x{at}": np.array(values, float) for at, values in enumerate(inputs)}
    out = np.empty_like(buffers["x0"])
    kernel_for(name, len(inputs)).launch({"count": len(out), "out": out, **buffers}, len(out), width)
    return out


def sample(rng, each):
    """Moderate numbers, the whole range of exp, all magnitudes near 1, and any pattern of bits."""
    scaled = rng.normal(size=each) * np.exp(rng.uniform(-40, 40, each))
    patterns = rng.integers(0, 2**64, each, np.uint64).view(float)
    patterns[np.isnan(patterns)] = np.nan  # The C library treats signalling NaN differently.
    return np.concatenate(
        [*(rng.uniform(-reach, reach, each) for reach in (1, 4, 30, 750)), scaled, patterns]
    )


def inputs_for(name, each=10_000):
    rng = np.random.default_rng(1)
    if getattr(operations.numpy_function(name), "nin", 2) == 1:
        return [np.concatenate([SIGNED_EDGES, sample(rng, each)])]
    first, second = (grid.ravel() for grid in np.meshgrid(SIGNED_EDGES, SIGNED_EDGES))
    return [
        np.concatenate([first, sample(rng, each), sample(rng, each)]),
        np.concatenate([second, sample(rng, each), rng.permutation(sample(rng, each))]),
    ]


def assert_within(ulps, result, expected):
    """NaN, infinities and the signs of zeros must match exactly."""
    finite = np.isfinite(expected)
    np.testing.assert_array_equal(result[~finite], expected[~finite])
    result, expected = result[finite], expected[finite]
    np.testing.assert_array_equal(np.signbit(result), np.signbit(expected))
    assert np.abs(result.view(np.int64) - expected.view(np.int64)).max() <= ulps


def precisely(function, points):
    with mpmath.workdps(40):
        return np.array([float(function(mpmath.mpf(point))) for point in points.tolist()])


def test_the_comparison_can_fail():
    for result, expected in [(1 + 3 * 2.0**-52, 1.0), (0.0, -0.0), (np.nan, 1.0), (1.0, np.nan)]:
        with pytest.raises(AssertionError):
            assert_within(2, np.array([result, 1.0]), np.array([expected, 1.0]))


@pytest.mark.parametrize("name", sorted({*ELEMENTARY, *EXACT, "arcsinh", "arccosh", "arctanh"} - {"cbrt"}))
def test_accuracy_against_numpy(name):
    inputs = inputs_for(name)
    assert_within(0 if name in EXACT else 2, in_lanes(name, *inputs), getattr(np, name)(*inputs))


def test_accuracy_of_the_cube_root():
    """Without AVX-512, NumPy takes it from the C library, where it can be three places out."""
    (points,) = inputs_for("cbrt")
    assert_within(1, in_lanes("cbrt", points), np.copysign(precisely(mpmath.cbrt, abs(points)), points))


@pytest.mark.parametrize("name", ["sin", "cos", "tan"])
def test_accuracy_beside_multiples_of_a_quarter_turn(name):
    turns = np.concatenate([np.arange(1, 300), np.rint(np.geomspace(300, 2.0**44, 300))])
    angles = precisely(lambda count: count * mpmath.pi / 2, turns)
    assert_within(2, in_lanes(name, angles), precisely(getattr(mpmath, name), angles))


def test_accuracy_of_powers_that_magnify_the_logarithm():
    rng = np.random.default_rng(2)
    bases = np.concatenate([rng.uniform(0.5, 2, 50_000), 1 + rng.normal(size=5000) * 1e-9])
    exponents = rng.uniform(-745, 709, len(bases)) / np.log(bases)
    assert_within(2, in_lanes("power", bases, exponents), bases**exponents)
    assert_within(2, in_lanes("power", -bases, np.rint(exponents)), (-bases) ** np.rint(exponents))


def test_accuracy_of_remainders_beside_multiples():
    periods = np.random.default_rng(3).normal(size=20_000)
    multiples = periods * np.rint(np.geomspace(1, 2.0**56, len(periods)))
    for name in EXACT:
        assert_within(0, in_lanes(name, multiples, periods), getattr(np, name)(multiples, periods))


def test_accuracy_is_exact_where_the_answer_is_whole():
    whole, doublings = np.arange(1.0, 23), np.arange(-1074, 1024)
    np.testing.assert_array_equal(in_lanes("exp2", doublings), np.ldexp(1.0, doublings))
    np.testing.assert_array_equal(in_lanes("log2", np.ldexp(1.0, doublings)), doublings)
    np.testing.assert_array_equal(in_lanes("log10", [10**k for k in range(1, 23)]), whole)
    np.testing.assert_array_equal(in_lanes("cbrt", whole * whole * whole), whole)
    np.testing.assert_array_equal(in_lanes("hypot", 3 * whole, 4 * whole), 5 * whole)
    pairs = [(base, count) for base in range(2, 200) for count in range(53) if base**count < 2**53]
    np.testing.assert_array_equal(in_lanes("power", *np.transpose(pairs)), [b**count for b, count in pairs])
    assert in_lanes("gammaln", [1, 2]).tolist() == [0, 0]


@pytest.mark.parametrize(
    ("name", "function", "ranges", "ulps"),
    [
        ("erf", mpmath.erf, [(-1e-300, 1e-300), (-1e-5, 1e-5), (-1.5, 1.5), (-7, 7)], 2),
        ("erfc", mpmath.erfc, [(-7, 0), (-1e-5, 1e-5), (0, 2), (2, 26), (26, 28)], 4),
        (
            "gammaln",
            lambda x: mpmath.loggamma(x).real,
            [
                (0, 1e-308),
                (0, 3),
                (3, 12),
                (12, 1e4),
                (0, 1e300),
                (1 - 1e-9, 1 + 1e-9),
                (1.999, 2.001),
                (-9, 0),
            ],
            5,
        ),
    ],
)
def test_accuracy_of_special_functions(name, function, ranges, ulps):
    rng = np.random.default_rng(4)
    points = np.concatenate([rng.uniform(low, high, 200) for low, high in ranges])
    assert_within(ulps, in_lanes(name, points), precisely(function, points))


@pytest.mark.parametrize("name", sorted(operations.SPECIAL))
def test_accuracy_of_special_functions_at_their_edges(name):
    points = np.array([0.0, -0.0, 1, 2, 100, 1.7e308, np.inf, np.nan])
    if name != "gamma":
        points = np.append(points, [-1, -100, -1e300])
    assert_within(4, in_lanes(name, points), getattr(special, name)(points))


@pytest.mark.parametrize("name", sorted(vector_math.ROUTINES))
def test_bits_depend_on_neither_width_nor_neighbours(name):
    inputs = inputs_for(name, each=500)
    alone = in_lanes(name, *inputs, width=1)
    for width in (4, 8, 16):
        order = np.random.default_rng(width).permutation(len(alone))
        assert_within(0, in_lanes(name, *(values[order] for values in inputs), width=width), alone[order])


@pytest.mark.skipif(platform.machine() not in ("x86_64", "AMD64"), reason="names x86 processors")
@pytest.mark.parametrize("processor", ["haswell", "generic"])
def test_older_processors(processor):
    """The first has no AVX-512; the second has no fused multiply-add either."""
    from llvmlite import binding

    if processor == "haswell" and not binding.get_host_cpu_features().get("avx2"):
        pytest.skip("this processor cannot run code for Haswell")
    run = subprocess.run(
        [sys.executable, "-m", "pytest", __file__, "-q", "-k", "accuracy", "-p", "no:cacheprovider"],
        env={**os.environ, "NUMBA_CPU_NAME": processor, "NUMBA_CPU_FEATURES": ""},
        capture_output=True,
        text=True,
    )
    assert run.returncode == 0, run.stdout


def test_the_coefficients_are_those_that_the_script_derives():
    script = Path(__file__).parents[2] / "tools" / "derive_coefficients.py"
    derived = subprocess.run([sys.executable, script], capture_output=True, text=True, check=True).stdout
    assert derived == Path(vector_math.coefficients.__file__).read_text(encoding="utf-8")
