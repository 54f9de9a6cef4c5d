"""The two chain classes: known cases, closed forms, published tables and refusals."""

import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import linalg, sparse

import ergode as eg

COIN = [[0.6, 0.4], [0.7, 0.3]]
FORMS = pytest.mark.parametrize("form", [np.array, lambda rows: sparse.csr_array(np.array(rows))])


def ring(size, forward, backward):
    step = sparse.eye_array(size, k=1) + sparse.eye_array(size, k=1 - size)
    return forward * step + backward * step.T + (1 - forward - backward) * sparse.eye_array(size)


def test_magic_coins():
    coin = eg.MarkovChain(COIN, states=["heads", "tails"], start="heads")
    assert_allclose(100 * coin.evolve([1, 2, 10**18]), [[60, 40], [64, 36], [700 / 11, 400 / 11]], rtol=1e-14)
    assert coin.stationary().sel(state="heads") == pytest.approx(7 / 11, rel=1e-15)
    walker = coin.long_run({"heads": 1, "tails": -1})
    assert walker["mean"] == pytest.approx(3 / 11)
    assert walker["variance"] == pytest.approx(4 * 28 / 121 * 0.9 / 1.1)
    assert coin.spectral_gap() == pytest.approx(0.9)


@FORMS
def test_reducible_chains(form):
    identity = eg.MarkovChain(form(np.eye(3)))
    assert_allclose(identity.stationary_laws(), np.eye(3))
    with pytest.raises(ValueError, match="several stationary laws: 3 closed"):
        identity.stationary()
    chain = eg.MarkovChain(form([[0, 0.25, 0, 0.75], [0, 0, 1, 0], [0, 1, 0, 0], [0, 0, 0, 1]]))
    assert_allclose(chain.stationary_laws(), [[0, 0.5, 0.5, 0], [0, 0, 0, 1]])
    assert_allclose(chain.time_average(), [0, 1 / 8, 1 / 8, 3 / 4])
    assert (chain.classes(), chain.closed_classes()) == ([[0], [1, 2], [3]], [[1, 2], [3]])
    assert (chain.period(), chain.absorbing_states(), chain.spectral_gap()) == (2, [3], 0)
    assert_allclose(chain.passage_times(3), [np.inf, np.inf, np.inf, 0])
    leaky = eg.MarkovChain(form([[0, 1, 0], [0.9, 0, 0.1], [0, 0, 1]]))
    assert (leaky.transient_states(), leaky.recurrent_states()) == ([0, 1], [2])
    assert_allclose(leaky.stationary(), [0, 0, 1])


@FORMS
def test_leaks_of_1e_minus_15(form):
    chain = eg.MarkovChain(form([[1 - 4e-15, 1e-15, 3e-15], [0, 1, 0], [0, 0, 1]]))
    ends = chain.absorption().sel(state=0)
    assert_allclose([*ends["probability"], ends["mean_time"]], [0.25, 0.75, 2.5e14], rtol=1e-14)
    one = chain.first_passage(1, [10**14])
    assert_allclose([one["probability"], one["mean"], one["conditional_mean"]], [0.25, np.inf, 2.5e14])
    assert_allclose(one["survival"], 1 - 0.25 * (1 - np.exp(-0.4)), rtol=1e-12)
    assert chain.first_passage([1, 2])["mean"] == pytest.approx(2.5e14)


@FORMS
def test_walk_on_a_path(form):
    walk = eg.MarkovChain(form([[0, 1, 0], [0.5, 0, 0.5], [0, 1, 0]]))
    assert_allclose(walk.stationary(), [0.25, 0.5, 0.25])
    assert (walk.period(), walk.is_reversible(), walk.is_irreducible(), walk.mixing_time()) == (
        2,
        True,
        True,
        np.inf,
    )
    assert_allclose(walk.committor(0, 2), [0, 0.5, 1])
    passage = walk.first_passage(2, range(5))
    assert_allclose(passage["density"], [0, 0, 0.5, 0, 0.25])
    assert_allclose(passage["survival"], [1, 1, 0.5, 0.5, 0.25])
    assert walk.first_passage(0, 0)["density"] == 1


@FORMS
def test_continuous_time_against_closed_forms(form):
    chain = eg.ContinuousChain(form([[-2, 2, 0], [0, -2, 2], [0, 0, 0]]), states="abc")
    times = np.array([0, 0.3, 4, 30])
    passage = chain.first_passage("c", times)
    assert passage["mean"] == pytest.approx(1)
    assert_allclose(passage["survival"], (1 + 2 * times) * np.exp(-2 * times), rtol=1e-12)
    assert_allclose(passage["density"], 4 * times * np.exp(-2 * times), rtol=1e-12)
    assert_allclose(chain.evolve(1.0, start=chain.evolve(0.5)), chain.evolve(1.5))
    assert_allclose(chain.sampled(0.7).matrix, linalg.expm(0.7 * chain.to_frame()), atol=1e-15)
    assert_allclose(chain.jump_chain().to_frame(), [[0, 1, 0], [0, 0, 1], [0, 0, 1]])
    switch = eg.ContinuousChain(form([[0, 1e-9], [3e-9, 0]]))
    assert switch.long_run([0, 1])["variance"] == pytest.approx(2 * (3 / 16) / 4e-9)
    assert switch.mixing_time() == pytest.approx(np.log(3) / 4e-9, rel=1e-6)
    assert switch.mixing_time(start=1) == pytest.approx(np.log(3) / 4e-9, rel=1e-6)


@pytest.mark.parametrize(
    ("size", "forward", "backward"),
    [(7, 0.5, 0.5), (40, 0.6, 0.1), (3001, 0.5, 0.5), (3000, 0.25, 0.25), (2500, 0.5, 0.1)],
)
def test_spectral_gap_of_a_ring(size, forward, backward):
    turns = np.exp(2j * np.pi * np.arange(1, size) / size)
    exact = 1 - np.abs(forward * turns + backward / turns + 1 - forward - backward).max()
    chain = eg.MarkovChain(ring(size, forward, backward))
    assert chain.spectral_gap() == pytest.approx(exact, rel=1e-6)
    assert chain.is_reversible() == (forward == backward)
    assert_allclose((chain.reversed().matrix - chain.matrix.T).data, 0, atol=1e-11)


def test_spectral_gap_keeps_its_digits():
    weak = eg.ContinuousChain([[0, 1, 0, 0], [1, 0, 1e-15, 0], [0, 1e-15, 0, 1], [0, 0, 1, 0]])
    assert weak.spectral_gap() == pytest.approx(1e-15, rel=1e-9, abs=0)
    drifting = eg.ContinuousChain(sparse.diags_array([np.ones(299), np.full(299, 9.0)], offsets=[1, -1]))
    assert drifting.spectral_gap() == pytest.approx(10 - 6 * np.cos(np.pi / 300))


def test_mixing_time_is_the_first_step_within_the_distance():
    chain = eg.MarkovChain(ring(30, 0.3, 0.2))
    distances = abs(chain.evolve(range(2000)) - 1 / 30).sum("state") / 2
    assert chain.mixing_time(0.01) == chain.mixing_time(0.01, start=4) == np.argmax(distances.values <= 0.01)


@pytest.mark.parametrize(
    ("name", "absorbing"), [("jlt_1997.csv", None), ("sp_1981_2016_one_year.csv", ["D", "NR"])]
)
def test_credit_tables_give_times_to_default(shared_data, name, absorbing):
    table = pd.read_csv(shared_data / "matrices" / name, index_col=0)
    with pytest.raises(ValueError, match=r"normalize=True.*absorbing="):
        eg.MarkovChain(table)
    as_read = pd.read_csv(shared_data / "matrices" / name)
    chain = eg.MarkovChain(as_read, start="BBB", absorbing=absorbing, normalize=True)
    rows = table.div(table.sum(axis=1), axis=0).iloc[:7]
    visits = np.linalg.inv(np.eye(7) - rows.iloc[:, :7].to_numpy())
    chances = visits @ rows["D"].to_numpy()
    default = chain.first_passage("D")
    assert default["probability"] == pytest.approx(chances[3])
    assert default["conditional_mean"] == pytest.approx((visits @ chances)[3] / chances[3])
    assert default["mean"] == (np.inf if absorbing else default["conditional_mean"])
    assert_allclose(chain.absorption()["mean_time"][:7], visits.sum(axis=1))


def test_every_form_of_one_matrix():
    table = pd.DataFrame([[0.9, 0.1], [0.5, 0.5]], ["a", "b"], ["a", "b"])
    for chain in (
        eg.MarkovChain(table.iloc[::-1]),
        eg.MarkovChain(table.iloc[::-1, ::-1], states=["a", "b"]),
        eg.MarkovChain(table.reset_index(drop=True)),
        eg.MarkovChain({"a": {"a": 9, "b": 1}, "b": {"b": 2, "a": 2}}, normalize=True),
        eg.MarkovChain(table.to_numpy(np.float32), "ab"),
        eg.MarkovChain(sparse.coo_matrix(table.to_numpy(np.float32)), "ab"),
        pickle.loads(pickle.dumps(eg.MarkovChain(table))),
    ):
        assert list(chain.states) == ["a", "b"]
        assert_allclose(chain.stationary(), [5 / 6, 1 / 6], rtol=1e-7)


def test_a_chain_does_not_change():
    matrix = np.array(COIN)
    chain = eg.MarkovChain(matrix)
    matrix[:] = chain.stationary().values[:] = 0
    with pytest.raises(ValueError, match="read-only"):
        chain.matrix[0, 0] = 1
    assert_allclose(chain.stationary() @ chain.evolve(1)[0], (7 * 0.6 + 4 * 0.4) / 11)


@FORMS
@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([[0.5, 0.5], [1.2, -0.2]], "row 'b', column 'b'.*negative"),
        ([[0.5, np.nan], [0.5, 0.5]], "row 'a', column 'b'.*NaN"),
        ([[0.5, 0.499995]] * 2, "Row 'a'.*0.999995"),
        (np.float32([[0.5, 0.499995]] * 2), "Row 'a'.*0.99999"),
        ([[0.9, 0.5], [0.1, 0.5]], "Row 'a'.*columns sum to 1"),
        ([[0.5, 0.5]], "square.*'b' has no row"),
    ],
)
def test_bad_matrices_are_refused(form, rows, message):
    with pytest.raises(eg.ModelError, match=message):
        eg.MarkovChain(form(rows), states=["a", "b"])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: eg.MarkovChain(COIN, ["a", "a"]), "'a' appears twice"),
        (lambda: eg.MarkovChain(COIN, ["heads", "tails"], start="head"), "unknown state 'head'.*'heads'"),
        (lambda: eg.MarkovChain(COIN).first_passage([1, 2]), "unknown state 2"),
        (lambda: eg.MarkovChain(COIN, start=[0.5, 0.6]), "sums to 1.1"),
        (lambda: eg.MarkovChain([[1], [0.5, 0.5]]), "Row 1 .* 2 entries"),
        (lambda: eg.MarkovChain([[1, 1], [0, 0]], normalize=True), "Row 1 .* sums to 0"),
        (lambda: eg.MarkovChain(COIN).evolve(1.5), "whole steps"),
        (lambda: eg.ContinuousChain([[-1, 2], [1, -2]]), "Row 0 .*transposed"),
        (lambda: eg.MarkovChain([[1e308] * 2, [1, 1]], normalize=True), "Row 0 sums to inf"),
        (lambda: eg.ContinuousChain([[0, 1e200], [1, 0]]).evolve(1e200), "1e300 jumps"),
        (lambda: eg.ContinuousChain(COIN), "use MarkovChain"),
        (lambda: eg.ContinuousChain([[1, -1], [1, -1]]), "row 0, column 1.*negative"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_a_large_sparse_chain_is_screened_and_solved_in_mixed_precision():
    size, rng = 250_000, np.random.default_rng(0)
    stay = rng.uniform(0, 0.9, size)
    moves = sum(sparse.csr_array((1 - stay, rng.permutation(size), np.arange(size + 1))) for _ in range(9))
    matrix = sparse.csr_array(moves / 9 + sparse.diags_array(stay)).sorted_indices()
    assert_allclose(eg.MarkovChain(matrix).stationary(), 1 / (1 - stay) / (1 / (1 - stay)).sum(), rtol=5e-10)
    matrix.data[-1] = np.nan
    with pytest.raises(eg.ModelError, match="row 249999"):
        eg.MarkovChain(matrix)


def test_a_chance_of_arrival_that_underflows_is_not_divided_by():
    def ruin(size):
        moves = sparse.diags_array([0.6, 0.4], offsets=[-1, 1], shape=(size, size))
        return eg.MarkovChain(moves, absorbing=[0, size - 1]).first_passage(size - 1, start=1)

    assert ruin(1000)["conditional_mean"] == pytest.approx(5 * 999 - 25)
    with pytest.warns(eg.AccuracyWarning, match="under 1e-290"):
        assert np.isnan(ruin(5000)["conditional_mean"])


@pytest.mark.parametrize("first", [0, 0.3])
def test_many_evenly_spaced_times(first):
    times = np.linspace(first, 9, 100_001)
    law = eg.ContinuousChain([[0, 1], [2, 0]]).evolve(times)
    np.testing.assert_allclose(law[:, 1], -np.expm1(-3 * times) / 3, rtol=1e-11)


@pytest.mark.parametrize("way_back", [0.25, 1e-3, 1e-12])
def test_long_run_is_right_where_the_busiest_state_is_rare(way_back):
    # All of a cluster feeds state 1, which soon falls into state 0: in effect a chain of two states.
    matrix = np.zeros((6, 6))
    matrix[0, :3], matrix[1:, :2] = [1 - way_back, 0, way_back], 0.5
    matrix[1:, 1:] = np.outer(np.ones(5), [0.4, 0.025, 0.025, 0.025, 0.025])
    away = way_back / (way_back + 0.5)
    found = eg.MarkovChain(matrix).long_run(np.arange(6) > 0)
    assert found["mean"] == pytest.approx(away, 1e-12, 0)
    assert found["variance"] == pytest.approx(away * (1 - away) * (2 / (way_back + 0.5) - 1), 1e-11, 0)


def test_a_periodic_chain_comes_as_near_as_its_phases_allow():
    ring = np.roll(np.eye(4), 1, axis=1)
    walk = eg.MarkovChain((ring + ring.T) / 2)
    assert walk.mixing_time(0.49) == walk.mixing_time(0.49, start=0) == np.inf
    assert walk.mixing_time(0.5) == walk.mixing_time(0.5, start=0) == 1
    assert walk.mixing_time(1e-6, start=[0.5, 0.5, 0, 0]) == 1
    entry = eg.MarkovChain([[0.5, 0.5, 0], [0, 0, 1], [0, 1, 0]])  # Its phases end with 2/3 and 1/3.
    distances = abs(entry.evolve(range(50)) - entry.stationary()).sum("state").values / 2
    assert entry.mixing_time(0.17, start=0) == np.argmax(distances <= 0.17) > 0
    assert entry.mixing_time(0.16, start=0) == np.inf


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [(-0.01, 0.03, "negative"), (np.nan, 0.01, "NaN"), (np.inf, 0.01, "inf"), (0.02, 0.01, "sums to 1.01")],
)
def test_a_large_dense_matrix_is_checked_to_its_last_entry(first, second, message):
    matrix = np.full((100, 100), 0.01)
    chain = eg.MarkovChain(matrix, absorbing=[3, 7])
    matrix[-1, -2:] = first, second
    with pytest.raises(eg.ModelError, match=message):
        eg.MarkovChain(matrix)
    assert chain.absorbing_states() == [3, 7]
    np.testing.assert_allclose(chain.absorption()["mean_time"][-1], 50)


@pytest.mark.parametrize("kind", [np.array, sparse.csr_array])
def test_absorbing_states_leave_a_large_given_matrix_alone(kind):
    given = kind(np.full((1024, 1024), 2.0**-10))
    entries = eg.MarkovChain(given, range(1, 1025), absorbing=[4, 8]).to_frame()
    assert given[3, 3] == entries.loc[1, 4] == 2.0**-10
    assert entries.loc[4, 4] == entries.loc[8].sum() == entries.loc[8, 8] == 1
