"""Stationary laws that rest on rare events: crossings between wells, and near extinction."""

import numpy as np
import pytest
from scipy import sparse, special, stats

import ergode as eg


def jumping(drift, change, rate, start, **options):
    return eg.Process({"x": start}, drift={"x": drift}, jumps=[eg.Jump(rate, {"x": change})], **options)


def right_of(law, divide):
    return law.ergode.expect(lambda x: x > divide).item()


@pytest.mark.parametrize("change", ["Normal(0, 0.08)", "Normal(0, 0.05)", "Uniform(-0.1, 0.1)"])
def test_runs_of_short_jumps_fill_both_wells(change):
    law = jumping("x - x^3", change, 2, -1.0).stationary()
    assert right_of(law, 0) == pytest.approx(0.5, abs=1e-3)


def test_wells_weigh_the_same_in_a_variable_that_hides_their_symmetry():
    law = jumping("x * (log(x) - 4*log(x)^3)", "x * (exp(Normal(0, 0.035)) - 1)", 2, 0.6).stationary()
    assert right_of(law, 1) == pytest.approx(0.5, abs=1e-3)


def test_rare_long_jumps_land_on_the_right_side_of_a_divide():
    law = jumping("x - x^3", "Normal(0, 0.5)", 0.01, -1.0).stationary()
    assert right_of(law, 0) == pytest.approx(0.5, abs=3e-4)


@pytest.mark.parametrize(
    ("change", "rate", "share"),
    [("-Uniform(0, 0.1)", 2, 0), ("Uniform(0, 0.1)", 2, 1), ("Uniform(-0.1, 0.1)", "2 * (x < -0.5)", 0)],
)
def test_a_well_that_is_never_left_holds_everything(change, rate, share):
    law = jumping("x - x^3", change, rate, -1.0).stationary()
    assert right_of(law, 0) == pytest.approx(share, abs=1e-6)


FIRING = "(0.1 + 2.4*x^4/(1 + x^4)) / 0.02"


@pytest.mark.parametrize("noise", [None, {"x": "0.001*sqrt(x)"}, {"x": 0.003}])
def test_a_well_that_the_jumps_make(noise):
    """A gene that activates itself, whose protein comes in exponential bursts. Such noise hardly shows."""
    burst, places = 0.02, np.linspace(1e-4, 6, 60_000)
    law = jumping("-x", f"{burst} * Exponential(1)", FIRING, 0.1, noise=noise).stationary()
    density = np.exp((0.1 * np.log(places) + 0.6 * np.log1p(places**4) - places) / burst) / places
    assert law.ergode.mean().item() == pytest.approx(np.average(places, weights=density), rel=1e-3)


def test_a_well_that_jumps_make_beside_noise_against_fine_lattices():
    def mean_on_lattice(cells):
        width = 0.02 / cells
        places = np.arange(-0.2, 4, width)
        slopes, hop = (places[:-1] + width / 2) * width / 2e-4, 2e-4 / width**2
        firing = (0.1 + 2.4 * places**4 / (1 + places**4))[:-cells] / 0.02
        links = [hop / special.exprel(slopes), hop / special.exprel(-slopes), firing]
        rates = sparse.diags_array(links, offsets=[1, -1, cells]).tocsr()
        return eg.ContinuousChain(rates).stationary().values @ places

    mean = jumping("-x", 0.02, FIRING, 0.1, noise={"x": 0.02}).stationary().ergode.mean().item()
    coarse, fine = mean_on_lattice(128), mean_on_lattice(256)
    assert mean == pytest.approx(fine + (fine - coarse) / 3, abs=2e-3)


def test_a_well_that_jumps_make_is_not_overlooked_beside_a_second_variable():
    drift, noise = {"x": "-x", "y": "x - y"}, {"x": 0.02, "y": 0.2}
    model = eg.Process({"x": 0.1, "y": 0.1}, drift=drift, noise=noise, jumps=[eg.Jump(FIRING, {"x": 0.02})])
    with pytest.raises(ValueError, match=r"'x' between its wells, at 0.1, 2.43, too rarely"):
        model.stationary()


def test_a_well_that_a_switch_opens():
    drift, switch = {"x": "s*(x - x^3 + 0.1) - (1 - s)*(x + 1)"}, eg.Jump("1 - s", {"s": 1})
    law = eg.Process({"x": -1.0, "s": 0}, drift=drift, noise={"x": 0.1}, jumps=[switch]).stationary()
    places = np.linspace(-2, 2, 4001)
    density = np.exp((places**2 / 2 - places**4 / 4 + places / 10) / 0.005)
    assert law.ergode.mean("x").item() == pytest.approx(np.average(places, weights=density), abs=1e-3)


def test_wells_that_cannot_be_weighed():
    model = eg.Process(
        {"x": 0.6},
        drift={"x": "x * (log(x) - 4*log(x)^3)"},
        jumps=[eg.Jump(1, {"x": f"x * (exp({step}) - 1)"}) for step in (-0.005, 0.005)],
    )
    with pytest.raises(ValueError, match=r"between its wells, at 0.607, 1.65, too rarely.*Use evolve"):
        model.stationary()


@pytest.mark.parametrize(
    ("change", "rate", "mean_log_fraction"),
    [
        ("-0.3*x", 1, np.log(0.7)),
        ("-0.6*x", 1, np.log(0.4)),
        ("-Uniform(0, 1)*x", 0.5, -1),
        ("-Beta(1, 3)*x", 1, -1 / 3),
    ],
)
def test_logistic_growth_outlasts_catastrophes(change, rate, mean_log_fraction):
    law = jumping("x * (1 - x)", change, rate, 0.5).stationary()
    assert law.ergode.mean().item() == pytest.approx(1 + rate * mean_log_fraction, abs=2e-4)


def test_catastrophes_toward_an_upper_wall():
    law = jumping("x * (1 + x)", "-0.3*x", 1, -0.5).stationary()
    assert law.ergode.mean().item() == pytest.approx(-1 - np.log(0.7), abs=2e-4)


def switching(drift, start=0.5, jumps=()):
    flips = [eg.Jump("1 - s", {"s": 1}), eg.Jump("s", {"s": -1})]
    return eg.Process({"x": start, "s": 0}, drift={"x": drift}, jumps=[*flips, *jumps])


def weathered(drift, noise):
    return eg.Process({"x": 0.5, "y": 0.0}, drift={"x": drift, "y": "-y"}, noise={"y": noise})


@pytest.mark.parametrize(
    ("model", "mean"),
    [
        (switching("x * (1 - x)", jumps=[eg.Jump("2*s", {"x": "-0.55*x"})]), 1 + np.log(0.45)),
        (switching("x * (2*s - 0.85 - x)"), 0.15),
        (switching("x * (2*s - 0.85 - x)", start=1e6), 0.15),
        (weathered("x * (0.2 + y - x)", 1), 0.2),
        (weathered("x * (1 - x) * (y + 0.7 - x)", 0.7), 0.7),
        (
            eg.Process(
                {"x": 0.5, "y": 0.5}, drift={"x": "x*(1 - x - y)", "y": "y*(2*x - 1)"}, noise={"x": "x/5"}
            ),
            0.5,
        ),
    ],
)
def test_a_population_outlasts_bad_times(model, mean):
    """Its logarithm has no trend in the long run, which gives the mean."""
    assert model.stationary().ergode.mean("x").item() == pytest.approx(mean, abs=5e-4)


@pytest.mark.parametrize("model", [switching("x * (2*s - 1.2 - x)"), weathered("x * (y - 0.05 - x)", 1)])
def test_a_population_that_shrinks_on_average_dies_out(model):
    with pytest.raises(ValueError, match="all its probability ends at x = 0"):
        model.stationary()


def test_a_population_that_bad_weather_pushes_under_its_threshold_has_no_lasting_law():
    with pytest.raises(ValueError, match="Use evolve"):
        weathered("x * (4*(x - 0.2)*(1 - x) + y)", 0.3).stationary()


def test_immigrants_keep_up_a_population_that_shrinks():
    law = switching("x * (2*s - 1.3 - x)", jumps=[eg.Jump(0.1, {"x": 0.1})]).stationary()
    assert law.ergode.expect(lambda x, s: x * (2 * s - 1.3 - x)).item() == pytest.approx(-0.01, rel=0.01)


def test_rare_doses_are_not_taken_for_none():
    jumps = [eg.Jump(3, {"n": 1}), eg.Jump("n", {"n": -1}), eg.Jump("1.0 * (n >= 6)", {"x": 1})]
    law = eg.Process({"x": 0.5, "n": 0}, drift={"x": "-x * (1 + n/10)"}, jumps=jumps).stationary()
    cleared = law.ergode.expect(lambda x, n: x * (1 + n / 10)).item()
    assert cleared == pytest.approx(stats.poisson.sf(5, 3), abs=5e-4)


def test_a_grid_may_end_where_a_population_rests():
    law = switching("x * (2*s - 0.5 - x)").stationary(grid={"x": (0, 2, 100)})
    assert law.ergode.mean("x").item() == pytest.approx(0.5, abs=5e-4)


def test_a_law_on_the_brink_of_extinction_warns():
    with pytest.warns(eg.AccuracyWarning, match="estimated error"):
        jumping("x * (1 - x)", "-0.63*x", 1, 0.5).stationary()


@pytest.mark.parametrize(
    ("change", "start"), [("-0.64*x", 0.5), ("-x*Bernoulli(0.01)", 0.5), ("-0.3*x", 0.0)]
)
def test_real_extinction(change, start):
    with pytest.raises(ValueError, match="all its probability ends at x = 0"):
        jumping("x * (1 - x)", change, 1, start).stationary()
