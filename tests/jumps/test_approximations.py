import math
import pickle

import numpy as np
import pytest
from scipy import integrate, stats

import ergode as eg


def test_the_mean_field_solves_the_rate_equations():
    times = np.linspace(0, 160, 9)
    result = eg.models.sir().mean_field().simulate(times)
    truth = integrate.solve_ivp(
        lambda _, y: [-3e-4 * y[0] * y[1], 3e-4 * y[0] * y[1] - 0.1 * y[1]],
        (0, 160),
        [999, 1],
        t_eval=times,
        rtol=1e-11,
        atol=1e-11,
    )
    np.testing.assert_allclose([result.S[0], result.I[0]], truth.y, atol=2e-3)


def test_langevin_has_the_moments_of_a_linear_network_and_conserves_what_it_does(alike):
    model = eg.reactions({"A <-> B": (1, 2), "B -> C": 0.5}, {"A": 300, "B": 100, "C": 50})
    smooth, exact = (
        model.langevin().simulate([0.3, 2], 10_000, rng=1),
        model.simulate([0.3, 2], 10_000, rng=2),
    )
    assert all(alike(smooth[name], exact[name]) for name in "ABC")
    assert not alike(model.mean_field().simulate([0.3, 2], 2).A, exact.A)
    np.testing.assert_allclose(smooth.A + smooth.B + smooth.C, 450)


def with_deaths(jump, **params):
    return eg.Process({"n": 0}, params, jumps=[jump, eg.Jump("n", {"n": -1})])


@pytest.mark.parametrize(
    ("model", "time", "mean"),
    [
        (eg.reactions({"n -> 0": 1}, {"n": 5}), 3, 5 * math.exp(-3)),
        (eg.Process({"n": 5}, jumps=[eg.Jump(lambda n: n, {"n": -1})]), 3, 5 * math.exp(-3)),
        (eg.models.birth_death(0, 1, 2, start=0), 1, 2 * (1 - math.exp(-1))),
        (eg.models.birth_death(1, 1, start=1), 2, 1),
        (eg.models.telegraph(1, 3), 2, 0.25 * (1 - math.exp(-8))),
        (with_deaths(eg.Jump("n^k", {"n": 1}), k=0), 2, 1 - math.exp(-2)),
        (with_deaths(eg.Jump(0.5, {"n": "Poisson(k)"}), k=6), 3, 3 * (1 - math.exp(-3))),
        (with_deaths(eg.Jump(0.5, {"n": "k"}), k=6), 3, 3 * (1 - math.exp(-3))),
    ],
)
def test_near_zero_counts_stay_positive_and_keep_their_means(model, time, mean):
    name = model.variables[0]
    ends = model.langevin().simulate(time, 4000, rng=1)[name].values.ravel()
    assert ends.min() >= 0
    assert abs(ends.mean() - mean) < 4.5 * stats.sem(ends)
    assert model.mean_field().simulate(time)[name].item() == pytest.approx(mean, abs=2e-5)


@pytest.mark.parametrize(("change", "falls"), [("-Binomial(n, 0.5)", False), ("Poisson(1) - 1", True)])
def test_a_count_goes_below_zero_only_if_its_jumps_can_take_it_there(change, falls):
    jumps = [eg.Jump(1, {"n": change}), eg.Jump("1 + n^2/(1 + n^2)", {"n": 1})]
    assert (eg.Process({"n": 0}, jumps=jumps).langevin().simulate(1, 500, rng=1).n < 0).any() == falls


def test_noise_that_fades_at_both_ends_needs_few_steps_whatever_the_parameters():
    jumps = [eg.Jump("up*(n < 6)", {"n": 1}), eg.Jump("down*(n - 1)", {"n": -1})]
    ladder = eg.Process({"n": 1}, {"up": 1, "down": 2}, jumps=jumps, domain={"n": eg.Discrete(1, 6)})
    for model in (eg.models.telegraph(1, 3), ladder):
        assert model.langevin().simulate(2, rng=1).attrs["steps"] < 3000


def test_rates_that_mean_nothing_between_small_counts_still_work():
    pairs = eg.reactions({"2 A -> B": 1}, {"A": 6, "B": 0})
    assert pairs.langevin().simulate(10, 500, rng=1).to_dataarray().min() >= 0
    queue = eg.reactions({"0 -> n": 0.5, "n -> 0": eg.Rate("n > 0")}, {"n": 3})
    assert queue.mean_field().simulate(40).n.item() == pytest.approx(0.5, abs=1e-4)


def test_an_epidemic_can_still_die_out_early():
    final = eg.models.sir().langevin().simulate(200, 1000, rng=1).R
    # The diffusion dies with the chance exp(-2 (beta - gamma) / (beta + gamma)) = 0.37, the counts with 1/3.
    assert 0.28 < (final < 100).mean() < 0.44


def test_random_changes_and_other_noise_enter_by_their_moments():
    jump = eg.Jump(3, {"x": "size", "y": "1 - 2*size"}, let={"size": "Gamma(2, 1)"})
    model = eg.Process({"x": 0.0, "y": 0.0}, drift={"x": 1}, noise={"x": 2}, jumps=[jump])
    ends = model.langevin().simulate(1, 40_000, rng=1).to_dataarray().values[..., 0]
    np.testing.assert_allclose(np.cov(ends), [[22, -30], [-30, 51]], rtol=4.5 * math.sqrt(2.3 / 40_000))
    np.testing.assert_allclose(model.mean_field().simulate(1).to_dataarray().values.ravel(), [7, -9])


def test_parameters_events_and_pickling_carry_over():
    model = eg.reactions(
        {"0 -> X": "k"}, {"X": 0}, {"k": 1}, events=[eg.Event({"X": 0}, at=1)], let={"Y": "2*X"}
    )
    smooth = pickle.loads(pickle.dumps(model.mean_field().with_params(k=3)))
    assert isinstance(smooth, eg.Process) and not smooth.discrete
    assert smooth.simulate(2).Y.item() == pytest.approx(6)
    assert smooth.with_params(k=eg.Table([0, 2], [0, 2])).simulate(2).X.item() == pytest.approx(1.5, abs=1e-5)


def test_faults_are_not_smoothed_away():
    with pytest.raises(eg.SimulationError, match="'X' is NaN"):
        eg.reactions({"X -> 0": "k"}, {"X": 5}, {"k": -1}).mean_field().simulate(1)
    with pytest.raises(eg.ModelError, match="not linear in its draws"):
        eg.models.compound_poisson(size="exp(Normal(0, 1))").langevin()
