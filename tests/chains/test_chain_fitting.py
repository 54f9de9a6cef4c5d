"""Fitting against published figures, and intervals and tests against their nominal rates."""

import itertools
import json

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import ergode as eg
from ergode.chains.counting import independence

TRUE = eg.MarkovChain([[0.7, 0.2, 0.1], [0.3, 0.3, 0.4], [0.2, 0.1, 0.7]])
fit = eg.MarkovChain.fit


@pytest.mark.parametrize(("name", "column"), [("alofi_rain", "rain"), ("preproglucacon", "base")])
def test_published_matrices(shared_data, name, column):
    published = json.loads((shared_data / "sequences/published.json").read_text())[name]
    chain = fit(pd.read_csv(shared_data / f"sequences/{name}.csv")[column]).model
    assert list(chain.states) == published["states"]
    assert_allclose(chain.matrix, published["P"], atol=6e-8)
    if "stationary" in published:
        assert_allclose(chain.stationary(), published["stationary"], atol=6e-8)


def test_onegin(shared_data):
    count = pd.read_csv(shared_data / "tables/onegin.csv", index_col=0)["count"]
    mixed = count["mixed_pairs"] / 2
    pairs = [[count["vowel_vowel"], mixed], [mixed, count["consonant_consonant"]]]
    chain = eg.MarkovChain(pairs, ["vowel", "consonant"], normalize=True)
    assert_allclose([*chain.matrix[:, 0], chain.stationary()[0]], [0.128, 0.663, 0.432], atol=5e-4)


def test_a_state_that_is_never_left():
    with pytest.warns(eg.AccuracyWarning, match="what follows 'z'"):
        result = fit("x y x z")
    assert_allclose(result.model.matrix, [[0, 0.5, 0.5], [1, 0, 0], [0, 0, 1]])
    assert result.unobserved == ["z"]
    assert result.log_likelihood == pytest.approx(2 * np.log(0.5))
    assert fit("x y x z", absorbing="z").unobserved == []
    assert_allclose(fit("x y x z", prior=1).model.matrix[[0, 2]], [[0.2, 0.4, 0.4], [1 / 3] * 3])
    with pytest.raises(ValueError, match="'y' is listed as absorbing"):
        fit("x y x z", absorbing="y")


def test_nothing_is_counted_across_sequences_or_gaps():
    days = pd.date_range("2024-01-01", periods=10, freq="MS")
    table = pd.DataFrame(
        {"who": list("ppppqqqq"), "when": days[[0, 1, 2, 3, 6, 7, 8, 9]], "what": list("ababcdcd")}
    )
    for result in (
        fit([list("abab"), list("cdcd")]),
        fit(["a b a b", "c d c d"]),
        fit(np.array([list("abab"), list("cdcd")])),
        fit([*"abab", None, *"cdcd"]),
        fit(pd.Series([*"abab", np.nan, *"cdcd"], dtype="category")),
        fit(table.sample(frac=1, random_state=0), subject="who", time="when", state="what"),
        fit(table.astype(str), time="when", state="what"),
    ):
        assert result.model.closed_classes() == [["a", "b"], ["c", "d"]]
        assert result.observations == 6


@pytest.mark.parametrize("labels", [[0, 2, 5], [-1, 0, 10**12], [1.0, 2.0, 3.5], ["1", "NA", "z"]])
def test_labels_of_any_kind_and_only_those_seen(labels):
    path = TRUE.simulate(range(500_000), rng=1)["state"].values[0].astype(int)
    result = fit(np.array(labels)[path])
    assert list(result.model.states) == labels
    assert (result.counts.ravel() == np.bincount(3 * path[:-1] + path[1:])).all()


def test_higher_orders():
    result = fit("aab" * 5 + "b", order=2)
    assert list(result.model.states) == [("a", "a"), ("a", "b"), ("b", "a"), ("b", "b")]
    assert result.unobserved == [("b", "b")]
    assert_allclose(result.model.matrix[[1, 3]], [[0, 0, 0.8, 0.2]] * 2)
    assert result.model.evolve(1).sel(time=1).to_series()[("a", "b")] == 1
    smoothed = fit("aab" * 5, order=2, prior=0.5)
    assert_allclose(smoothed.model.matrix[[0, 3]], [[0.5 / 6, 5.5 / 6, 0, 0], [0, 0, 0.5, 0.5]])
    assert_allclose(smoothed.params["low"].iloc[0], stats.beta.ppf(0.025, 0.5, 5.5))


def test_many_states_stay_sparse():
    result = fit(np.arange(30_000) % 10_000)
    assert (result.model.matrix.nnz, result.model.period(), len(result.params)) == (10_000,) * 3
    assert result.log_likelihood == 0


def test_intervals_cover_and_tests_keep_their_level():
    paths = TRUE.simulate(range(400), paths=300, rng=2)["state"].values
    tables, truth = [fit(path).params for path in paths], TRUE.matrix.ravel()
    covered = np.mean([(table["low"] <= truth) & (truth <= table["high"]) for table in tables])
    assert abs(covered - 0.95) < 4.5 * np.sqrt(0.95 * 0.05 / (300 * 6))
    for test in (eg.MarkovChain.order_test, eg.MarkovChain.homogeneity_test):
        assert stats.kstest([float(test(path)["p_value"]) for path in paths], "uniform").pvalue > 1e-3
    assert eg.MarkovChain.order_test(paths[0], order=0)["p_value"] < 1e-9
    assert eg.MarkovChain.order_test(paths)["degrees_of_freedom"] == 12
    assert eg.MarkovChain.homogeneity_test([paths[0], (paths[1] + 1) % 3])["p_value"] < 1e-6


def test_many_short_sequences_of_one_chain_do_not_seem_to_differ():
    """Against chi-squared, nearly all of these p-values would be under 0.01."""
    mortal = eg.MarkovChain([[0.8, 0.15, 0.05], [0.2, 0.6, 0.2], [0, 0, 1]])
    test = eg.MarkovChain.homogeneity_test
    samples = [TRUE.simulate(range(12), 60, rng=seed)["state"].values for seed in range(20)]
    for paths in mortal.simulate(range(60), 1200, rng=1)["state"].values.reshape(20, 60, -1):
        samples.append([path[: (path < 2).sum() + 1].tolist() for path in paths])
    assert stats.kstest([float(test(each)["p_value"]) for each in samples], "uniform").pvalue > 1e-3
    assert (
        test(np.vstack([samples[0], np.random.default_rng(0).integers(3, size=(60, 12))]))["p_value"] < 0.01
    )


def test_moments_of_the_statistic_are_those_of_all_shuffles():
    rows, columns, strata = np.array([0, 0, 0, 1, 1, 2]), (0, 0, 1, 1, 1, 2), np.zeros(6, int)
    results = np.array(
        [independence(strata, rows, np.array(each)) for each in set(itertools.permutations(columns))]
    )
    assert_allclose(results[0, 2:4], [results[:, 0].mean(), results[:, 0].var()])


def test_rates_from_observed_paths():
    table = pd.DataFrame({"id": [1, 1, 1, 1, 2, 2], "time": [0, 2, 3, 7, 0, 4], "state": list("ababaa")})
    result = eg.ContinuousChain.fit_paths(table, subject="id")
    assert_allclose(result.model.rates, [[-0.2, 0.2], [1, -1]])
    assert result.log_likelihood == pytest.approx(2 * np.log(0.2) - 3)
    assert_allclose(
        result.params.loc[("a", "b"), ["low", "high"]], stats.chi2.ppf([0.025, 0.975], [4, 6]) / 20
    )


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: fit([]), "no observations"),
        (lambda: fit(["a", None, "b"]), "no 2 observations in a row"),
        (lambda: fit("abab", order=9), "no 10 observations in a row"),
        (lambda: fit("abc", states=["a", "b"]), "unknown state 'c'"),
        (lambda: fit("abab", prior=-1), "prior must be"),
        (lambda: fit(pd.DataFrame({"a": [1, 1], "b": [1, 2]})), "state="),
        (lambda: fit(pd.DataFrame({"a": [1, 1], "b": [1, 2]}), time="a"), "Row 1 repeats the time 1"),
    ],
)
def test_bad_data_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize(
    ("given", "states", "transitions"),
    [
        (["a b a b", "a b a b"], ["a", "b"], 6),
        (["ACGTACGTTTGA", "ACGGTTAC", "TTGACA"], list("ACGT"), 23),
        ("ACGTACGT\nACGTTGCA\n", list("ACGT"), 14),
        (["employed", "inactive", "employed"], ["employed", "inactive"], 2),
        (["very light rain", "a clear sky", "very light rain"], ["a clear sky", "very light rain"], 2),
    ],
)
def test_strings_are_told_apart_as_labels_or_sequences(given, states, transitions):
    fit = eg.MarkovChain.fit(given)
    assert (fit.model.states.tolist(), fit.counts.sum()) == (states, transitions)


def test_no_transition_joins_two_subjects_that_the_table_names():
    paths = eg.MarkovChain([[0.6, 0.4], [0.7, 0.3]]).simulate(range(5), paths=30, rng=1)
    table = paths.to_dataframe()
    named = table.reset_index().rename(columns={"path": "subject"}).sample(frac=1, random_state=0)
    for given in (table, table["state"], table.reset_index(), named):
        assert (eg.MarkovChain.fit(given).counts == eg.MarkovChain.fit(paths).counts).all()


def test_a_weekend_is_no_gap_in_working_days():
    table = pd.DataFrame({"day": pd.bdate_range("2024-01-03", periods=60), "state": list("abb") * 20})
    assert eg.MarkovChain.fit(table, time="day").counts.sum() == 59
    assert eg.MarkovChain.fit(table.drop(30), time="day").counts.sum() == 57
