"""Rates of a continuous-time chain from visits."""

import json

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import linalg, sparse

import ergode as eg
from ergode.fitting.panel import distinct_visits
from ergode.fitting.panel_likelihood import Links, PanelLikelihood

CAV = [[0, 0.25, 0, 0.25], [0.166, 0, 0.166, 0.166], [0, 0.25, 0, 0.25], [0, 0, 0, 0]]
MORTAL = eg.ContinuousChain([[0, 1], [0, 0]], states=["alive", "dead"])


def two_visits(dead, time=1.0):
    states = ["alive", "dead"] * dead + ["alive", "alive"] * (100 - dead)
    return pd.DataFrame({"subject": np.repeat(range(100), 2), "time": [0, time] * 100, "state": states})


@pytest.mark.parametrize("scale", [1, 1e-5, 1e5])
def test_cav_matches_the_published_fit_from_any_start(shared_data, scale):
    published = json.loads((shared_data / "sequences/published.json").read_text())["cav"]["fit_exact_death"]
    cav = pd.read_csv(shared_data / "sequences/cav.csv")
    chain = eg.ContinuousChain(scale * np.array(CAV), states=[1, 2, 3, 4])
    fit = chain.fit(cav, subject="PTNUM", time="years", state="state", exact=4)
    assert -2 * fit.log_likelihood == pytest.approx(3968.798, abs=5e-4)
    np.testing.assert_allclose(fit.model.rates, published["Q"], atol=1e-4)
    np.testing.assert_allclose(fit.params[["low", "high"]], list(published["ci95"].values()), atol=2e-4)
    shuffled = chain.fit(cav.sample(frac=1, random_state=0), "PTNUM", "years", "state")
    assert -2 * shuffled.log_likelihood == pytest.approx(3986.0871, abs=5e-4)


@pytest.mark.parametrize("time", [1, 1e6, 1e-6])
def test_half_dead_gives_the_half_life(time):
    fit = MORTAL.fit(two_visits(50, time), subject="subject", time="time", state="state")
    assert fit.params.loc[("alive", "dead"), "estimate"] == pytest.approx(np.log(2) / time, rel=1e-6)
    assert fit.params.loc[("alive", "dead"), "stderr"] == pytest.approx(0.1 / time, rel=1e-5)


def test_exact_deaths_give_deaths_over_time_at_risk():
    assert MORTAL.fit(two_visits(30), exact="dead").model.rates[0, 1] == pytest.approx(0.3, rel=1e-6)


@given(st.integers(0, 10_000), st.sampled_from([0.01, 1, 300]))
def test_the_likelihood_and_its_gradient_match_the_matrix_exponential(seed, scale):
    rng = np.random.default_rng(seed)
    links = Links(*map(np.ascontiguousarray, np.nonzero(1 - np.eye(4))), 4)
    rates, (start, end), length = scale * rng.random(12), rng.integers(4, size=(2, 8)), rng.random(8)
    exact = np.arange(4) == 3

    def direct(rates):
        jumps = sparse.coo_array((rates, links[:2])).toarray()
        laws = linalg.expm((jumps - np.diag(jumps.sum(axis=1))) * length[:, None, None])[np.arange(8), start]
        return np.log(
            np.where(exact[end] & (start != end), laws @ jumps[:, 3], laws[np.arange(8), end])
        ).sum()

    found = PanelLikelihood(distinct_visits(start, end, exact, length, 4), links)(rates)
    direction = 1e-5 * rates * rng.normal(size=12)
    assert found.log_likelihood == pytest.approx(direct(rates), abs=1e-8)
    rise = (direct(rates + direction) - direct(rates - direction)) / 2
    assert found.gradient @ direction == pytest.approx(rise, rel=1e-4, abs=1e-10)


def test_intervals_cover_with_blank_visits():
    rates = np.array([[0, 0.5, 0], [0.3, 0, 0.5], [0.2, 0, 0]])
    chain, times, covered = eg.ContinuousChain(sparse.csr_array(rates)), [0, 0.7, 2, 2.4, 4], []
    for seed in range(100):
        states = chain.simulate(times, paths=300, rng=seed)["state"].values.ravel().astype(float)
        states[::7] = np.nan
        panel = pd.DataFrame({"subject": np.repeat(range(300), 5), "time": times * 300, "state": states})
        params = chain.fit(panel).params
        covered.append((params.low < rates[rates > 0]) & (rates[rates > 0] < params.high))
    assert abs(np.mean(covered) - 0.95) < 4 * np.sqrt(0.95 * 0.05 / np.size(covered))


@pytest.mark.parametrize(
    ("dead", "message"), [(0, "best rate is 0 for"), (100, "no upper limit on the rate of")]
)
def test_a_rate_without_a_peak_is_named(dead, message):
    with pytest.warns(eg.AccuracyWarning, match=f"{message} alive -> dead"):
        fit = MORTAL.fit(two_visits(dead))
    assert fit.params.stderr.isna().all()
    assert fit.log_likelihood == pytest.approx(0, abs=1e-4)


@pytest.mark.parametrize(
    ("row", "column", "value", "message"),
    [
        (198, "state", "dead", "Row 199 shows state 'alive' after 'dead'"),
        (5, "time", 0, "Row 5 repeats the time"),
        (5, "time", np.nan, "Row 5 has no 'time'"),
        (5, "state", "ill", "unknown state 'ill'"),
    ],
)
def test_a_bad_row_is_named(row, column, value, message):
    panel = two_visits(50)
    panel.loc[row, column] = value
    with pytest.raises(ValueError, match=message):
        MORTAL.fit(panel)


def test_bad_arguments_are_refused():
    with pytest.raises(ValueError, match="time='years' is not a column"):
        MORTAL.fit(two_visits(50), time="years")
    with pytest.raises(ValueError, match="fit_paths"):
        MORTAL.fit(two_visits(50), exact=True)
    with pytest.raises(ValueError, match="No subject has two visits"):
        MORTAL.fit(two_visits(50)[::2])
