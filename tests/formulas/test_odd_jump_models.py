import math

import numpy as np
import pytest
from scipy import stats

import ergode as eg


@pytest.mark.parametrize("constant", ["3/(S + I)", "3/N", lambda S, I: 3 / (S + I)])  # noqa: E741
def test_a_reaction_without_reactants_stops_whatever_its_constant(constant):
    def ends(infection):
        network = {"S + I -> 2 I": infection, "I -> 0": 1, "S -> 0": 0.1}
        return eg.reactions(network, {"S": 20, "I": 3}, let={"N": "S + I"}).simulate([3, 300], 2000, rng=1)

    found, expected = ends(constant), ends(eg.Rate("3*S*I/max(S + I, 1)"))
    assert not found["N"].sel(time=300).any()
    assert stats.ttest_ind(found["I"].sel(time=3), expected["I"].sel(time=3)).pvalue > 1e-4


def test_the_mean_field_of_a_varying_constant_is_exact_below_one_molecule():
    left = eg.reactions({"S -> 0": "1/(1 + S)"}, {"S": 2}).mean_field().simulate(4)["S"].item()
    assert math.log(left / 2) + left - 2 == pytest.approx(-4, abs=1e-4)


def test_binomial_jumps_have_a_mean_field_and_a_diffusion():
    transfer = eg.Jump(1, {"a": "-n", "b": "n"}, let={"n": "Binomial(a, 0.1)"})
    urns, mean = eg.Process({"a": 100, "b": 0}, jumps=[transfer]), 100 * math.exp(-0.5)
    assert urns.mean_field().simulate(5)["a"].item() == pytest.approx(mean, rel=1e-5)
    smooth, exact = (each.simulate(5, 4000, rng=1)["a"].values.ravel() for each in (urns.langevin(), urns))
    assert abs(smooth.mean() - mean) < 4.5 * stats.sem(smooth)
    assert smooth.std() == pytest.approx(exact.std(), rel=4.5 / math.sqrt(4000))


@pytest.mark.parametrize(
    ("name", "options"), [("set", {"sweep": {"k": [1, 2]}}), ("event", {"keep": "events"})]
)
def test_a_variable_may_not_hide_a_dimension(name, options):
    model = eg.Process({name: 0}, {"k": 1.0}, jumps=[eg.Jump("k", {name: 1})])
    assert name in model.simulate(1, 2, rng=1).data_vars
    with pytest.raises(eg.ModelError, match=f"'{name}' is needed for a dimension"):
        model.simulate(1, 2, **options)


def test_masked_entries_are_refused():
    masked = np.ma.array([1.0, 999], mask=[0, 1])
    for value in (masked, [masked, masked], masked[1]):
        with pytest.raises(eg.ModelError, match="masked entries"):
            eg.Process({"x": 0.0}, {"a": value}, drift={"x": "mean(a)"})
    with pytest.raises(eg.ModelError, match="masked entries"):
        eg.Table([0, 1], masked)
    model = eg.Process({"x": 0.0}, {"a": np.ma.array([1.0, 3.0])}, drift={"x": "mean(a)"})
    assert model.simulate(1)["x"].item() == pytest.approx(2)


BIRTHS, DEATHS = [4.0, 3.0, 2.0, 1.0, 0.0], [0.0, 1.0, 2.0, 3.0, 4.0]


@pytest.mark.parametrize(
    ("birth", "death"),
    [("up[n]", "down[n]"), (lambda n: BIRTHS[n], "leaving"), ("up[n] if n < 4 else 0", "n")],
)
def test_rates_indexed_by_a_count_are_joined_by_straight_lines(birth, death):
    jumps = [eg.Jump(birth, {"n": 1}), eg.Jump(death, {"n": -1})]
    urn = eg.Process({"n": 0}, {"up": BIRTHS, "down": DEATHS}, jumps=jumps, let={"leaving": "down[n]"})
    times = np.array([0.3, 1.0])
    mean = 2 * (1 - np.exp(-2 * times))
    smooth = urn.mean_field().simulate(times)
    np.testing.assert_allclose([smooth["n"][0], smooth["leaving"][0]], [mean, mean], rtol=2e-3)
    if death != "n":
        ends = urn.langevin().simulate(3, 2000, rng=1, dt=0.01)["n"].values
        assert 0 <= ends.min() < ends.max() <= 4
        assert abs(ends.mean() - 2) < 4.5 * ends.std() / np.sqrt(ends.size)


@pytest.mark.parametrize(
    ("rate", "change", "stays"),
    [(1, "-Binomial(n, 0.6)", True), (1, "-min(n, m)", True), ("n > 0", "-m", False), (1, "m - 2", False)],
)
def test_a_wall_is_inferred_where_sizes_depend_on_the_state(rate, change, stays):
    others = [eg.Jump(1, {"m": 1, "n": 1}), eg.Jump("m", {"m": -1})]
    smooth = eg.Process({"m": 2, "n": 3}, jumps=[*others, eg.Jump(rate, {"n": change})]).langevin()
    assert (smooth.simulate([1, 2, 3], 500, rng=1, dt=0.01)["n"].min() >= 0) == stays
