"""The array solvers against closed forms, where ordinary linear algebra loses every digit."""

import mpmath
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import linalg, sparse, stats

from ergode.chains import evolution, iteration, krylov, linear, multilevel, passage, stationary, structure
from ergode.chains.elimination import Factors, eliminated_law, plan_for
from ergode.chains.ordering import sparse_plan


def double_well(shape, barrier=40):
    """Rates on a grid, in detailed balance with exp(-energy), and that law."""
    axes = np.meshgrid(*[np.linspace(-1.5, 1.5, cells) for cells in shape], indexing="ij")
    energy = (barrier * (axes[0] ** 2 - 1) ** 2 + sum(3 * axis**2 for axis in axes[1:])).ravel()
    numbers = [np.moveaxis(np.arange(energy.size).reshape(shape), axis, 0) for axis in range(len(shape))]
    low, high = (np.concatenate([each[cut].ravel() for each in numbers]) for cut in (np.s_[:-1], np.s_[1:]))
    rows, columns = np.append(low, high), np.append(high, low)
    rates = sparse.csr_array((np.exp((energy[rows] - energy[columns]) / 2), (rows, columns)))
    return rates, np.exp(-energy) / np.exp(-energy).sum()


def scrambled(size, seed):
    """A quickly mixing chain that is not reversible, and its law: flows are sums of permutations."""
    rng = np.random.default_rng(seed)
    law = 10 ** rng.uniform(-15, 0, size)
    flows = sum(
        sparse.csr_array((np.full(size, rng.uniform(1, 2)), (np.arange(size), rng.permutation(size))))
        for _ in range(5)
    )
    return sparse.csr_array(flows / law[:, None]), law / law.sum()


def birth_death(up, down):
    return sparse.diags_array([up, down], offsets=[1, -1], format="csr")


def only(state, size):
    return np.arange(size) == state


@pytest.mark.parametrize("shape", [(9,), (300,), (5000,), (70, 60), (16, 15, 14)])
def test_stationary_law_keeps_relative_accuracy_across_a_barrier(shape):
    rates, law = double_well(shape)
    np.testing.assert_allclose(stationary.stationary_law(rates), law, rtol=1e-11)


def test_dense_elimination_over_several_blocks():
    rates, law = scrambled(450, 1)
    dense = rates.toarray() + 1e-3 / law[:, None]
    np.testing.assert_allclose(eliminated_law(dense, plan_for(dense)), law, rtol=1e-12)
    np.testing.assert_allclose(iteration.iterated_law(dense + 1 / law[:, None]), law, rtol=1e-10)


def test_iteration_is_verified_and_not_fooled_by_a_weak_link():
    (left, left_law), (right, right_law) = scrambled(9000, 2), scrambled(9000, 3)
    np.testing.assert_allclose(iteration.iterated_law(left), left_law, rtol=5e-10)
    apart = sparse.csr_array(sparse.block_diag([left, right]))
    link = [3e-15 / left_law[0], 1e-15 / right_law[0]]
    joined = apart + sparse.csr_array((link, ([0, 9000], [9000, 0])), shape=apart.shape)
    assert iteration.iterated_law(joined) is None
    expected = np.append(left_law / 4, 3 * right_law / 4)
    np.testing.assert_allclose(stationary.stationary_law(joined), expected, rtol=1e-9)
    with pytest.raises(stationary.SeveralLawsError):
        stationary.stationary_law(apart)


def test_iteration_empties_states_that_nothing_leads_to():
    rates, law = scrambled(9000, 4)
    entries = sparse.eye_array(500, 9000), sparse.eye_array(500, k=200)
    fed = sparse.block_array([[rates, None], entries], format="csr")
    np.testing.assert_allclose(iteration.iterated_law(fed), np.pad(law, (0, 500)), rtol=5e-10)


def test_aggregation_crosses_a_barrier():
    rates, law = double_well((20, 16, 16))
    np.testing.assert_allclose(multilevel.aggregated_law(rates), law, rtol=1e-9)


def test_laws_whose_range_exceeds_floating_point():
    counts = np.arange(20_000)
    line = birth_death(np.full(19_999, 5000.0), counts[1:] * 1.0)
    np.testing.assert_allclose(
        stationary.stationary_law(line), stats.poisson.pmf(counts, 5000), rtol=1e-9, atol=1e-290
    )
    steep = birth_death(np.full(59, 1e-12), np.ones(59))
    law = stationary.stationary_law(sparse.csr_array(sparse.kronsum(steep, steep))).reshape(60, 60)
    np.testing.assert_allclose(law[:9, :9], 1e-12 ** np.add.outer(range(9), range(9)), rtol=1e-10)


@given(st.integers(0, 10**6), st.integers(2, 150), st.floats(0.5, 4))
def test_sparse_elimination_solves_any_pattern(seed, size, degree):
    rng = np.random.default_rng(seed)
    rates = sparse.random_array((size, size), density=min(degree / size, 1), rng=rng, format="csr")
    leak, known = rng.uniform(0.1, 1, size), rng.normal(size=size)
    matrix = np.diag(rates.sum(axis=1) + leak) - rates.toarray()
    factors = Factors(rates, leak, sparse_plan(rates))
    np.testing.assert_allclose(matrix @ factors.solve_right(known), known, atol=1e-12)
    np.testing.assert_allclose(factors.solve_left(known) @ matrix, known, atol=1e-12)


def test_systems_too_rich_to_eliminate():
    rng = np.random.default_rng(4)
    rates = sparse.random_array((5000, 5000), density=0.003, rng=rng, format="csr")
    leak, known = rng.uniform(0, 0.01, 5000), rng.normal(size=5000)
    matrix = sparse.diags_array(rates.sum(axis=1) + leak) - rates
    system = linear.LeakySystem(rates, leak)
    np.testing.assert_allclose(matrix @ system.solve_right(known), known, atol=1e-7)
    np.testing.assert_allclose(system.solve_left(known) @ matrix, known, atol=1e-7)


def test_passage_time_over_a_barrier_equals_its_sum():
    rates, law = double_well((1000,))
    exact = (law.cumsum()[:-1] / (law[:-1] * rates.diagonal(1)))[160:800].sum()
    found = passage.first_passage(rates, only(160, 1000) * 1.0, only(800, 1000))
    assert exact > 1e20
    assert (found.probability, found.mean) == (1, pytest.approx(exact, rel=1e-12))
    assert passage.mean_times(rates, only(800, 1000))[160] == pytest.approx(exact, rel=1e-12)


def test_ruin_probabilities_down_to_1e_minus_150():
    rates = birth_death(np.ones(500), np.full(500, 2.0))
    chances = passage.arrival_probability(rates, only(500, 501), avoid=only(0, 501))
    np.testing.assert_allclose(chances, (2.0 ** np.arange(501) - 1) / (2.0**500 - 1), rtol=1e-12)


@pytest.mark.parametrize("times", [np.linspace(0, 1000, 11), np.logspace(3, 22, 20), [1e8]])
def test_stiff_evolution_keeps_the_mass_beyond_a_barrier(times):
    rates, _ = double_well((120,))
    start, times = only(20, 120) * 1.0, np.array(times)
    clock = rates.sum(axis=1).max()
    matrix = rates.toarray() / clock + np.diag(1 - rates.sum(axis=1) / clock)
    exact = evolution._squared_laws(matrix, start, clock * times)
    found = np.array(list(krylov.krylov_laws(rates, start, times, plan_for(rates), [])))
    assert np.abs(found - exact).sum(axis=1).max() < 1e-9
    np.testing.assert_allclose(found[-1, 80:].sum(), exact[-1, 80:].sum(), rtol=1e-4)


def test_squaring_matches_sixty_digit_arithmetic():
    rates = np.array([[0, 1e6, 0], [2e6, 0, 1e-12], [0, 1e-15, 0]])
    with mpmath.workdps(60):
        generator = mpmath.matrix(rates.tolist())
        generator -= mpmath.diag(generator * mpmath.ones(3, 1))
        exact = [[float(p) for p in mpmath.expm(generator * t)[0, :]] for t in (1e-7, 1.0, 3e12)]
    found = evolution.evolve_continuous(rates, np.eye(3)[0], np.array([1e-7, 1.0, 3e12]))
    np.testing.assert_allclose(found, exact, rtol=1e-12)


@pytest.mark.parametrize("mean", [3, 900])
def test_pure_births_are_poisson_by_stepping_and_by_krylov(mean):
    rates, start = sparse.eye_array(1300, k=1, format="csr"), only(0, 1300) * 1.0
    times, exact = np.array([float(mean)]), stats.poisson.pmf(np.arange(1300), mean)
    np.testing.assert_allclose(evolution.evolve_continuous(rates, start, times)[0], exact, atol=1e-12)
    np.testing.assert_allclose(
        next(krylov.krylov_laws(rates, start, times, plan_for(rates), [])), exact, atol=1e-9
    )


def test_stepping_stops_once_the_limit_is_reached():
    flows, law = scrambled(8000, 5)
    matrix = sparse.csr_array(flows * (law / (flows.sum(axis=1) * law))[:, None])
    found = evolution.evolve_discrete(matrix, only(0, 8000) * 1.0, np.array([10**15]))
    np.testing.assert_allclose(found[0], 1 / 8000, rtol=1e-9)


@given(st.integers(0, 10**6), st.integers(1, 70))
def test_long_run_law_of_any_chain_is_the_limit_of_evolution(seed, size):
    rng = np.random.default_rng(seed)
    rates = rng.uniform(0.5, 1, (size, size)) * (rng.random((size, size)) < 1.5 / size)
    start = rng.dirichlet(np.ones(size))
    limit = start @ linalg.expm((rates - np.diag(rates.sum(axis=1))) * 1e5)
    for form in (rates, sparse.csr_array(rates)):
        np.testing.assert_allclose(linear.long_run_law(form, start), limit, atol=1e-8)
        assert (structure.find_classes(form).recurrent == (limit > 1e-12)).all()


@pytest.mark.parametrize(("forward", "backward"), [(0.5, 0.5), (0.3, 0.28)])
def test_many_discrete_steps_on_a_large_ring_match_its_fourier_series(forward, backward):
    size, steps = 8000, np.array([0, 3, 5001, 10**6, 10**7 + 1, 10**12])
    turn = sparse.eye_array(size, k=1) + sparse.eye_array(size, k=1 - size)
    matrix = (forward * turn + backward * turn.T + (1 - forward - backward) * sparse.eye_array(size)).tocsr()
    angles = 2 * np.pi * np.arange(size) / size
    values = 1 - (forward + backward) * (1 - np.cos(angles)) - 1j * (forward - backward) * np.sin(angles)
    exact = np.fft.ifft(
        np.abs(values) ** steps[:, None] * np.exp(1j * np.angle(values) * steps[:, None])
    ).real
    found = evolution.evolve_discrete(matrix, only(0, size) * 1.0, steps)
    assert np.abs(found - exact).sum(axis=1).max() < 1e-7


def test_aggregation_with_conductances_over_fifteen_orders_of_magnitude():
    size, rng = 4000, np.random.default_rng(6)
    ends = np.tile(np.arange(size), 4), rng.integers(size, size=4 * size)
    links = sparse.csr_array((10 ** rng.uniform(-15, 0, 4 * size), ends), shape=(size, size))
    np.testing.assert_allclose(multilevel.aggregated_law(links + links.T), 1 / size, rtol=1e-8)


def test_aggregation_with_one_way_flows_over_fifteen_orders_of_magnitude():
    size, rng = 3000, np.random.default_rng(7)
    ends = np.tile(np.arange(size), 4), rng.integers(size, size=4 * size)
    rates = sparse.csr_array((10 ** rng.uniform(-15, 0, 4 * size), ends), shape=(size, size))
    rates = rates + 1e-9 * (sparse.eye_array(size, k=1) + sparse.eye_array(size, k=1 - size))
    exact = eliminated_law(rates, plan_for(rates))
    np.testing.assert_allclose(multilevel.aggregated_law(rates), exact, rtol=1e-8)


@pytest.mark.parametrize("shuffled", [False, True])
def test_a_law_that_falls_beyond_floating_point(shuffled):
    """Bursts of 3 at the rate 4, and deaths at the rate 1 a head: the mean is 12 and the variance 24."""
    counts = np.random.default_rng(0).permutation(3000) if shuffled else np.arange(3000)
    rates = sparse.diags_array([np.arange(1.0, 3000), np.full(2997, 4.0)], offsets=[-1, 3], format="csr")
    law = stationary.stationary_law(rates[counts][:, counts])
    assert (law @ counts, law @ (counts - 12) ** 2) == pytest.approx((12, 24), rel=1e-12)


def test_wells_separated_beyond_floating_point_are_solved_on_a_strip_and_otherwise_refused():
    rates, law = double_well((3000, 5), barrier=900)
    np.testing.assert_allclose(stationary.stationary_law(rates), law, rtol=1e-9, atol=1e-290)
    with pytest.raises(ValueError, match="left so rarely"):
        stationary.stationary_law(double_well((300, 50), barrier=900)[0])
