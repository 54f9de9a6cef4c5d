"""Distributions as expressions: traced densities, symbolic draws, and draws inside kernels."""

from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import ergode as eg
from ergode.distributions import BY_NAME, distribution_of, realize
from ergode.engine.calculus import derivatives
from ergode.engine.expression import INT, branch_decider, symbol
from ergode.engine.graph import evaluate, substitute, symbols_in, walk
from ergode.engine.kernel import Kernel
from ergode.engine.lanes import Buffer, across, argument, when
from ergode.engine.streams import Stream, keys

# Each is valid for s above 0, and invalid for s below 0.
FAMILIES = {
    "Normal": lambda s: eg.Normal(1, s),
    "LogNormal": lambda s: eg.LogNormal(0, s / 100),
    "Uniform": lambda s: eg.Uniform(0, s),
    "Exponential": eg.Exponential,
    "Rayleigh": eg.Rayleigh,
    "Gamma": lambda s: eg.Gamma(s, 2),
    "Beta": lambda s: eg.Beta(s, 2),
    "StudentT": lambda s: eg.StudentT(s, 1, 2),
    "Bernoulli": lambda s: eg.Bernoulli(s / 100),
    "Geometric": lambda s: eg.Geometric(s / 100),
    "Poisson": eg.Poisson,
    "Binomial": lambda s: eg.Binomial(200, s / 100),
    "NegativeBinomial": lambda s: eg.NegativeBinomial(20, s),
    "Categorical": lambda s: eg.Categorical([s / 100, 0.1, 0.9 - s / 100]),
    "Logits": lambda s: eg.Categorical(logits=[np.log(s), 0, 1]),
    "Mixture": lambda s: eg.Mixture([0.2, 0.3, 0.5], [eg.Normal(0, s), eg.Gamma(s), eg.Normal(3, 1)]),
    "Truncated": lambda s: eg.Truncated(eg.Normal(-30, s), 0, 5),
    "Truncated gamma": lambda s: eg.Truncated(eg.Gamma(s), 0.5, 4),
    "Truncated count": lambda s: eg.Truncated(eg.Poisson(s), 1),
    "Short count": lambda s: eg.Truncated(eg.Poisson(s), 1, 6),
    "Half t": lambda s: eg.Truncated(eg.StudentT(5, 0, s), 0),
    "Truncated mixture": lambda s: eg.Truncated(
        eg.Mixture([0.5, 0.5], [eg.Normal(0, s), eg.Exponential()]), 1
    ),
}
each_family = pytest.mark.parametrize("family", FAMILIES.values(), ids=FAMILIES)


def run(describe, values, width=None):
    """Two rows, which `describe(value, stream)` gives for each value."""

    def kernel():
        with across(0, argument("count", INT)) as index:
            for row, result in enumerate(describe(Buffer("values")[index], Stream(index))):
                Buffer("rows")[index + row * argument("count", INT)] = result

    rows = np.empty((2, len(values)))
    arguments = {"count": len(values), "values": values, "rows": rows, "keys": keys(1)}
    Kernel(kernel).launch(arguments, len(values), width)
    return rows


def test_every_family_is_covered():
    assert len(BY_NAME) == 16
    assert set(BY_NAME) <= set(FAMILIES)


@each_family
def test_draws_are_the_same_at_any_width_and_nan_if_invalid(family):
    values = np.resize([0.3, 80, -1, 2.5, np.nan, 30, 7], 2000)

    def describe(s, stream):
        return family(s).draw(stream), stream.uniform()

    wide = run(describe, values, 16)
    assert_array_equal(wide, run(describe, values, 1))
    assert_array_equal(np.isnan(wide[0]), ~(values > 0))
    for s in (2.5, 30):
        draws, law = wide[0, values == s], family(s)
        assert abs(draws.mean() - law.mean()) <= 4.5 * np.sqrt(law.var() / len(draws))


def test_a_lane_that_sits_out_keeps_its_stream():
    def describe(s, stream):
        with when(s > 0):
            eg.Binomial(1000, 0.3).draw(stream)
        return stream.uniform(), eg.Poisson(s).valid()

    values = np.resize([1.0, -1.0], 100)
    some, none = run(describe, values), run(describe, -abs(values))
    assert_array_equal(some[0] == none[0], values < 0)
    assert_array_equal(some[1], values > 0)


@each_family
def test_traced_formulas_match_the_numeric_ones(family):
    law, x = family(symbol("s")), np.array([-1, 0, 0.5, 1, 2, 3, 250, np.inf, np.nan])
    traced = [law.logpdf(symbol("x")), law.mean(), law.var()]
    for s in (0.7, 30.0):
        known = family(s)
        expected = [known.logpdf(x), known.mean(), known.var()]
        for found, wanted in zip(evaluate(traced, {"s": s, "x": x}), expected, strict=True):
            assert_allclose(found, wanted, rtol=1e-10)
        assert_allclose(evaluate([known.logpdf(symbol("x"))], {"x": x})[0], expected[0], rtol=1e-10)
    assert all(np.isnan(found).all() for found in evaluate(traced, {"s": -1.0, "x": x}))


@each_family
def test_traced_densities_can_be_differentiated(family):
    x = np.array([0.0, 1, 2])
    x = x[np.isfinite(family(3).logpdf(x))]
    slope = derivatives([family(symbol("s")).logpdf(symbol("x"))], {"s": 1})
    expected = (family(3.0001).logpdf(x) - family(2.9999).logpdf(x)) / 0.0002
    assert_allclose(evaluate(slope, {"s": 3.0, "x": x})[0], expected, atol=1e-6)


@pytest.mark.parametrize("name", ["Normal", "LogNormal", "Uniform", "Geometric", "Logits", "Truncated"])
def test_compiled_density_and_cdf(name):
    x, law = np.array([-1, 0, 0.01, 1, 2, 7.0]), FAMILIES[name](argument("count", INT) / 4)
    found = run(lambda x, _: (law.logpdf(x), law.cdf(x)), x)
    assert_allclose(found, [FAMILIES[name](1.5).logpdf(x), FAMILIES[name](1.5).cdf(x)], rtol=1e-10)


def test_a_cdf_without_closed_form_is_not_traced():
    with pytest.raises(TypeError, match="closed form"):
        eg.Gamma(2).cdf(symbol("x"))


@pytest.mark.parametrize("name", ["Truncated", "Truncated count", "Short count", "Half t"])
def test_common_truncations_never_call_python(name):
    density = FAMILIES[name](symbol("s")).logpdf(symbol("x"))
    assert all(each.operation != "call" for each in walk([density]))


def test_the_normal_density_does_little_for_each_datum():
    density = eg.Normal(symbol("mean"), symbol("sd")).logpdf(symbol("x"))
    for_each = [each.operation for each in walk([density]) if each.arguments and symbols_in(each) - {"sd"}]
    assert len(for_each) <= 5
    assert set(for_each) <= {"add", "subtract", "multiply"}


def test_arrays_of_expressions_broadcast():
    densities = eg.Normal([symbol("a"), 2.0], [[1], [3]]).logpdf(0.5)
    found = np.reshape(evaluate(densities.flat, {"a": -1.0}), (2, 2))
    assert_allclose(found, stats.norm([-1, 2], [[1], [3]]).logpdf(0.5))


def test_each_occurrence_is_a_new_draw_and_a_shared_node_is_one():
    noise = eg.Normal(0, 1)
    shared = noise.as_draw()
    rows = run(lambda _, stream: realize([noise - noise, shared - shared], stream), np.zeros(20_000))
    assert stats.kstest(rows[0], stats.norm(0, 2**0.5).cdf).pvalue > 1e-4
    assert not rows[1].any()
    assert len(set(eg.Normal([0, 0, 0]).as_draw())) == 3


def test_two_normal_draws_share_a_pair():
    pair = run(lambda _, stream: stream.normal_pair(), np.zeros(10))
    draws = [eg.Normal().as_draw(), eg.LogNormal().as_draw()]
    assert_allclose(run(lambda _, stream: realize(draws, stream), np.zeros(10)), [pair[0], np.exp(pair[1])])


def test_draws_in_arithmetic_and_in_parameters():
    def describe(s, stream):
        return realize(
            [s * (np.exp(eg.Normal(0.1, 0.5)) - 1), eg.Poisson(eg.Gamma(s, 0.5)).as_draw()], stream
        )

    jumps, counts = run(describe, np.full(50_000, 3.0))
    assert stats.kstest(np.log(jumps / 3 + 1), stats.norm(0.1, 0.5).cdf).pvalue > 1e-4
    assert abs(counts.var() - eg.NegativeBinomial(6, 3).var()) < 4.5 * stats.sem((counts - 6) ** 2)


@each_family
def test_a_draw_node_gives_back_its_law(family):
    (draw,) = substitute([family(symbol("s")).as_draw()], {"s": symbol("other")})
    expected = family(symbol("other")).logpdf(symbol("x"))
    assert distribution_of(draw).logpdf(symbol("x")) is expected


def test_a_traced_if_sees_a_draw():
    asked = []
    token = branch_decider.set(SimpleNamespace(decide=lambda condition: asked.append(condition) or False))
    try:
        assert not any([eg.Bernoulli(0.5), eg.Bernoulli(0.5) == 1, eg.Normal() > 0])
    finally:
        branch_decider.reset(token)
    assert [sum(each.operation == "draw" for each in walk([test])) for test in asked] == [1, 1, 1]
