"""Jumps that land on or beside a threshold, where little or no noise blurs which side they are on."""

import numpy as np
import pytest
from scipy import linalg, special, stats

import ergode as eg

COIN = "(Exponential(1) if Bernoulli(0.5) else 1)"
RESET = [eg.Event({"x": 0}, when="x >= 1")]


def jumping(*jumps, start=0.0, drift=None, **parts):
    moves = [eg.Jump(rate, {"x": size}) for rate, size in jumps]
    return eg.Process({"x": start}, drift=drift and {"x": drift}, jumps=moves, **parts)


def distance(law, cdf):
    edges = np.append(law["x"] - law["x_width"] / 2, law["x"][-1] + law["x_width"][-1] / 2)
    return np.abs(np.diff(cdf(edges)) - (law * law["x_width"]).values).sum()


@pytest.mark.parametrize("size", [0.5, 0.52, 0.25])
def test_a_sum_of_fixed_and_continuous_jumps_passes_a_level(size):
    # The mean count of jumps is the sum over n of the chance that n of them stay within the level.
    mean = 0.0
    for count in range(60):
        fixed = np.arange(count + 1)
        room = 1 / size - fixed
        within = np.where(fixed == count, room >= 0, special.gammainc(count - fixed, np.maximum(room, 0)))
        mean += stats.binom.pmf(fixed, count, 0.5) @ within
    model = jumping((1, f"{size}*{COIN}"))
    assert model.first_passage("x > 1")["mean"].item() == pytest.approx(mean, rel=2e-4)
    is_on_level = model.first_passage("x >= 1")["mean"].item() < 0.99 * mean
    assert is_on_level == (size != 0.52)


def test_a_coin_between_sizes_is_two_jumps():
    coin = jumping((8, f"0.1*{COIN}"), drift="-x").first_passage("x > 1")
    both = jumping((4, "0.1*Exponential(1)"), (4, 0.1), drift="-x").first_passage("x > 1", tolerance=2e-4)
    assert coin["mean"].item() == pytest.approx(both["mean"].item(), rel=5e-4)


def test_a_mirrored_lattice_is_not_held_at_its_wall():
    # From 0 a step down is mirrored up, so that this is the distance of a free walk from its start.
    model = jumping((1, 0.25), (1, -0.25), domain={"x": eg.Reflecting(0, None)})
    assert model.first_passage("x >= 1")["mean"].item() == pytest.approx(4**2 / 2)


def test_fixed_jumps_meet_a_reset_exactly():
    law = jumping((3, 0.25), events=RESET).evolve([0.7, 2])
    counts = np.arange(60)
    means = [stats.poisson.pmf(counts, 3 * time) @ (counts % 4) / 4 for time in (0.7, 2)]
    np.testing.assert_allclose(law.ergode.mean(), means, atol=1e-4)


def test_a_stock_that_is_renewed_at_a_level():
    # The renewal density of exponential jumps is flat, beside the atom at which each cycle starts.
    law = jumping((2, "Exponential(3)"), events=RESET).stationary()
    assert law.ergode.mean().item() == pytest.approx(3 / 4 / 2, abs=3e-4)
    assert law.ergode.expect(lambda x: x < 0.01).item() == pytest.approx(1.03 / 4, abs=2e-3)


def test_a_leaking_neuron_with_fixed_inputs_against_paths():
    model = jumping((1.5, 0.6), drift="-x", events=RESET)
    paths = model.simulate([1, 3], paths=2_000_000, keep="summary", rng=1)
    gaps = model.evolve([1, 3]).ergode.mean() - paths["x_mean"]
    assert (abs(gaps) < 4 * paths["x_stderr"]).all()
    assert (abs(gaps + 2e-3) > 4 * paths["x_stderr"]).all()


def test_weak_noise_beside_an_exit_that_jumps_approach():
    def by_differences(cells):
        points, width = np.linspace(-0.6, 1, cells + 1, retstep=True)
        rates = 2 * width * stats.norm.pdf(points - points[:, None], 0.08, 0.06)
        rates[:, -1] = rates[:, -1] / 2 + 2 * stats.norm.sf(1 - points, 0.08, 0.06)
        for step in (1, -1):
            speeds = 0.1**2 / 2 / width**2 - step * 1.4 * points / (2 * width)
            rates += np.diag(speeds[:-1] if step > 0 else speeds[1:], step)
        generator = (rates - np.diag(rates.sum(axis=1)))[:-1, :-1]
        return np.interp(0, points[:-1], linalg.solve(generator, -np.ones(cells)))

    mean = (4 * by_differences(1600) - by_differences(800)) / 3
    model = jumping((2, "Normal(0.08, 0.06)"), drift="-1.4*x", noise={"x": 0.1})
    assert model.first_passage("x > 1")["mean"].item() == pytest.approx(mean, rel=1e-3)


def test_jumps_towards_a_level_never_pass_it():
    assert jumping((2, "0.4*(1 - x)"), drift="-x").first_passage("x > 1")["probability"] == 0


def test_a_tank_that_empties_in_finite_time_still_does():
    tank = eg.Process({"x": 1.0}, drift={"x": "-sqrt(max(x, 0))"})
    assert tank.first_passage("x <= 0")["mean"].item() == pytest.approx(2, rel=2e-3)


@pytest.mark.parametrize("rate", [0.7, 3, 300])
def test_shot_noise_settles_into_a_gamma_law(rate):
    law = jumping((rate, "Exponential(1)"), drift="-x").stationary()
    assert distance(law, stats.gamma(rate).cdf) < 1e-3 < distance(law, stats.gamma(1.01 * rate).cdf)


def test_a_rare_long_jump_is_not_cut_off():
    model = jumping((1, "Exponential(1)"), (0.01, 200), drift="-x")
    assert model.stationary().ergode.mean().item() == pytest.approx(3, rel=2e-3)


def test_jumps_that_shrink_everything_to_a_point():
    with pytest.raises(ValueError, match="all its probability ends at x = 0"):
        jumping((2, "-x/2"), start=0.2, events=RESET).stationary()


def test_the_far_tail_of_a_normal_reset_is_no_fault():
    def neuron(reset):
        spike = eg.Event({"x": reset}, when="x >= 0.55")
        return eg.Process({"x": 0.0}, drift={"x": "0.4 - x"}, noise={"x": 0.4}, events=[spike])

    law, sample = neuron("Normal(0, 0.1)").stationary(), neuron("Normal(0, 0.1)").simulate(8, 20_000, rng=1).x
    assert abs(law.ergode.mean() - sample.mean()) < 4 * sample.std() / sample.size**0.5
    with pytest.raises(eg.SimulationError, match="leaves its own condition"):
        neuron("Normal(0, 0.3)").stationary()


def shot_noise(rate):
    return eg.Process({"x": 1.0}, drift={"x": "-x"}, jumps=[eg.Jump(rate, {"x": "Exponential(1)"})])


@pytest.mark.parametrize(
    ("solve", "exact", "most"),
    [
        (lambda: shot_noise(0.2).stationary(), stats.gamma(0.2), 2e-4),
        (lambda: shot_noise(0.7).evolve(25), stats.gamma(0.7), 0.02),
        (lambda: eg.Process({"x": eg.Exponential(1)}, drift={"x": 1}).evolve(1), stats.expon(1), 0.02),
    ],
)
def test_the_stated_error_counts_sharp_spikes_and_edges(solve, exact, most):
    law = solve().squeeze()
    middles, widths = law["x"].values, law["x_width"].values
    chances = exact.cdf(middles + widths / 2) - exact.cdf(middles - widths / 2)
    error = np.abs(law.values * widths - chances).sum()
    assert error < most and error < law.attrs["error"] < 4 * error and law.attrs["blurred_error"] < 1e-3


def test_ripples_beside_an_atom_do_not_drain_the_law_behind_it():
    """Goldstein and Kac's telegraph process, of whose paths three in four have yet to turn."""
    model = eg.Process(
        {"x": 0.0, "speed": 1}, drift={"x": "speed"}, jumps=[eg.Jump(0.3, {"speed": "-2*speed"})]
    )
    law = model.evolve(1, variables="x").isel(time=0).sel(x=slice(-0.9, 0.8))
    roots = np.sqrt(1 - law["x"].values ** 2)
    exact = (
        0.15
        * np.exp(-0.3)
        * (special.i0(0.3 * roots) + (1 + law["x"].values) * special.i1(0.3 * roots) / roots)
    )
    assert np.abs(np.cumsum((law.values - exact) * law["x_width"].values)).max() < 3e-3
