"""Laws of counts against closed forms and the published stochastic test suite."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import ergode as eg
from ergode.api import law_labels

QUEUE = eg.Process({"n": 0}, jumps=[eg.Jump(4, {"n": 1}), eg.Jump("n", {"n": -1})])


def assert_matches(law, exact, name="n"):
    error = np.abs(law.values - exact.pmf(law[name].values)).sum() + 1 - exact.pmf(law[name].values).sum()
    assert error < 1e-6
    assert law.attrs["lost_mass"] < 1e-6


def test_poisson_process_grows_its_own_states():
    law = eg.Process({"n": 0}, jumps=[eg.Jump(3, {"n": 1})]).evolve([1e-6, 1, 1000])
    assert law["n"].dtype.kind == "i"
    assert float(1 - law[0, 0]) == pytest.approx(3e-6, rel=1e-4)
    for time in law["time"].values:
        assert_matches(law.sel(time=time), stats.poisson(3 * time))


@pytest.mark.parametrize("times", [[3], [0.5, 2.9, 3]])
def test_births_at_a_rate_that_grows_with_time(times):
    assert_matches(eg.Process({"n": 0}, jumps=[eg.Jump("2*t", {"n": 1})]).evolve(times)[-1], stats.poisson(9))


def test_arrivals_and_deaths():
    assert_matches(QUEUE.evolve(0.7)[0], stats.poisson(4 * (1 - np.exp(-0.7))))
    assert_matches(QUEUE.stationary(), stats.poisson(4))


def test_decay_and_telegraph():
    assert_matches(eg.reactions({"n -> 0": 1}, state={"n": 5}).evolve(1)[0], stats.binom(5, 1 / np.e))
    telegraph = eg.Process({"n": 0}, jumps=[eg.Jump("2 if n == 0 else 3", {"n": "1 - 2*n"})])
    assert_matches(telegraph.evolve(0.3)[0], stats.bernoulli(0.4 * (1 - np.exp(-1.5))))


def test_linear_births_and_deaths_from_a_random_start():
    model = eg.Process({"n": eg.Poisson(3)}, jumps=[eg.Jump("n", {"n": 1}), eg.Jump("n", {"n": -1})])
    law = model.evolve(2)[0]
    assert float(law.sel(n=0)) == pytest.approx(np.exp(-1), rel=1e-6)
    assert float(law.ergode.var()) == pytest.approx(15, rel=1e-5)


def test_bursts_of_random_size():
    model = eg.Process({"n": 0}, jumps=[eg.Jump(2, {"n": "Geometric(0.1) - 1"}), eg.Jump("n", {"n": -1})])
    assert_matches(model.stationary(), stats.nbinom(2, 0.1))


def test_a_count_stops_at_a_reflecting_wall():
    jumps = [eg.Jump(1, {"n": 1}), eg.Jump(2, {"n": -1})]
    law = eg.Process({"n": 0}, jumps=jumps, domain={"n": eg.Reflecting(0, None)}).stationary()
    assert_matches(law, stats.geom(0.5, loc=-1))


def test_a_second_mode_beyond_a_deep_valley_is_found():
    births = "5 if n < 1500 else 5000"
    law = eg.Process(
        {"n": 0}, jumps=[eg.Jump(births, {"n": 1}), eg.Jump("min(n, 6) if n < 1500 else n", {"n": -1})]
    )
    assert float(law.stationary().ergode.mean()) == pytest.approx(5000, rel=1e-6)


def test_conserved_counts_become_coordinates_when_the_array_would_be_huge(monkeypatch):
    model = eg.reactions({"A -> B": 1, "B -> C": 2}, state={"A": 20, "B": 0, "C": 0})
    full = model.evolve([0.5, 1])
    assert full.dims == ("time", "A", "B", "C")
    assert_matches(full.ergode.marginal("A")[1], stats.binom(20, 1 / np.e), "A")
    monkeypatch.setattr(law_labels, "_ROOMY_ENTRIES", 100)
    compact = model.evolve([0.5, 1])
    assert compact.dims == ("time", "A", "B")
    np.testing.assert_allclose(compact.ergode.marginal("C"), full.ergode.marginal("C"), atol=1e-12)
    np.testing.assert_allclose(compact.ergode.sd("C"), full.ergode.sd("C"))
    np.testing.assert_allclose(model.evolve(0.5, start=compact[0]).ergode.mean("C"), full.ergode.mean("C")[1])


def test_a_large_set_of_states_follows_the_law():
    law = eg.Process({"a": 0, "b": 0}, jumps=[eg.Jump(200, {"a": 1}), eg.Jump(150, {"b": 1})]).evolve(1)
    assert_matches(law.ergode.marginal("b")[0], stats.poisson(150), "b")


def test_the_published_suite(shared_data):
    pytest.importorskip("libsbml")
    folders = sorted(each for each in (shared_data / "dsmts").iterdir() if each.is_dir())
    assert len(folders) == 26
    for folder in folders:
        model = eg.read_model(folder / f"{folder.name}-sbml-l3v1.xml")
        table = pd.read_csv(folder / f"{folder.name}-results.csv")
        for name in (name for name in model.variables if f"{name}-mean" in table and name != "Sink"):
            moments = model.evolve(table["time"], variables=name).ergode.moments()
            for statistic, tolerance in (("mean", 1e-5), ("sd", 1e-4)):
                found, published = moments[f"{name}_{statistic}"], table[f"{name}-{statistic}"]
                np.testing.assert_allclose(found, published, tolerance, 1e-4, err_msg=folder.name)


def test_a_marginal_ignores_what_cannot_affect_it():
    jumps = [eg.Jump(4, {"n": 1, "served": 1}), eg.Jump("n", {"n": -1})]
    model = eg.Process(
        {"n": 0, "served": 0, **dict.fromkeys("wxyz", 0)}, noise=dict.fromkeys("wxyz", 1), jumps=jumps
    )
    assert_matches(model.stationary(variables="n"), stats.poisson(4))
    assert float(model.first_passage("abs(z) >= 2")["mean"]) == pytest.approx(4, rel=1e-4)


def test_bursts_do_not_carry_the_sites_far_beyond_the_law():
    jumps = [eg.Jump(2, {"x": "Geometric(0.5)"}), eg.Jump("x", {"x": -1, "y": 1}), eg.Jump("y", {"y": -1})]
    law = eg.Process({"x": 0, "y": 0}, jumps=jumps).evolve(2)
    assert law.ergode.mean("y").item() == pytest.approx(4 * (1 - 3 * np.exp(-2)), abs=1e-6)
    assert law.sizes["x"] < 200


def test_a_yule_process_is_followed_while_its_tail_is_in_reach():
    model = eg.Process({"n": 1}, jumps=[eg.Jump("n", {"n": 1})])
    assert model.evolve(8).ergode.mean().item() == pytest.approx(np.exp(8), rel=1e-5)
    with pytest.raises(ValueError, match="too far to follow"):
        model.evolve(20)
