"""Paths and the equation are independent answers, and test each other on models made at random."""

import numpy as np
import pytest

import ergode as eg


class Dice:
    def __init__(self, seed):
        self._rng = np.random.default_rng(seed)

    def number(self, low, high):
        return round(float(self._rng.uniform(low, high)), 2)

    def pick(self, *options):
        return options[self._rng.integers(len(options))]


def network(dice):
    number, pick = dice.number, dice.pick
    supply = pick(number(1, 6), eg.Rate("3 + 2*sin(3*t)"), eg.Rate("6/(1 + B)"))
    reactions = {pick("0 -> A", "0 -> 2 A"): supply, "A -> B": number(0.2, 2), "B -> 0": number(0.2, 2)}
    reactions |= {pick("2 A -> B", "A + B -> 2 B", "B -> A + B"): number(0.02, 0.3)}
    return eg.reactions(reactions, state={"A": pick(0, 7, eg.Poisson(3)), "B": 2}), "B >= 5"


def stock(dice):
    number, pick = dice.number, dice.pick
    demand = eg.Jump(pick(number(1, 4), "1 + n/5"), {"n": pick(-1, "-Geometric(0.6)", "-Binomial(n, 0.3)")})
    order = eg.Event({"n": pick(9, "n + 8", "6 + Poisson(2)"), "orders": "orders + 1"}, when="n <= 2")
    return eg.Process({"n": pick(1, 6), "orders": 0}, jumps=[demand], events=[order]), "orders >= 2"


def flow(dice):
    number, pick = dice.number, dice.pick
    walls = pick(None, None, eg.Reflecting(-1, 2), eg.Periodic(-2, 2))
    force = pick("-x", "x - x^3", "sin(3*x)", "-sign(x)", "cos(2*t) - x")
    return {
        "state": {"x": pick(number(-1, 0.8), eg.Uniform(-1, 0.8))},
        "drift": {"x": f"{number(-1, 1)} + {force}"},
        "noise": {"x": pick(number(0.3, 1.5), f"{number(0.3, 1)}*sqrt(1 + x^2)")},
        "domain": {"x": walls} if walls else {},
        "calculus": pick("ito", "stratonovich"),
    }


def diffusion(dice):
    event = eg.Event({"x": dice.pick("x/2", "x + Normal(0, 0.5)")}, at=dice.number(0.2, 1.2))
    return eg.Process(**flow(dice), events=dice.pick([], [event])), "x >= 1"


def reset(dice):
    event = eg.Event({"x": dice.pick(0, "x - 1.5", "Uniform(-0.5, 0.5)")}, when="x >= 1")
    return eg.Process(**flow(dice), events=[event]), "x <= -0.9"


def jump_diffusion(dice):
    change = dice.pick(dice.number(-1, 1), eg.Exponential(2), "-x*Uniform(0, 1)")
    jump = eg.Jump(dice.pick(dice.number(0.5, 3), "1 + cos(x)"), {"x": change})
    return eg.Process(**flow(dice), jumps=[jump]), "x >= 1"


def noiseless(dice):
    number, pick = dice.number, dice.pick
    change = pick(eg.Exponential(2), eg.Normal(0.3, 0.6), eg.Uniform(0, 1))
    parts = {"drift": pick({}, {"x": "-x"}, {"x": -0.5}), "domain": pick({}, {"x": eg.Reflecting(0, None)})}
    return eg.Process({"x": number(0, 1)}, jumps=[eg.Jump(number(1, 3), {"x": change})], **parts), "x >= 1.5"


def switching(dice):
    parts = flow(dice)
    parts["state"]["g"] = 0
    parts["drift"]["x"] += f" + {dice.number(-2, 2)}*g"
    return eg.Process(**parts, jumps=[eg.Jump("2/(1 + x^2) if g == 0 else 1", {"g": "1 - 2*g"})]), "x >= 1"


def plane(dice):
    number, pick = dice.number, dice.pick
    drift = {"x": f"y - {pick('x', 'x^3', 'tanh(x)')}", "y": f"{number(-1, 1)}*sin(x) - y"}
    both = {"noise": {"x": number(0.5, 1), "y": 1}, "correlation": {("x", "y"): pick(0, number(-0.7, 0.7))}}
    return eg.Process({"x": number(-1, 0.5), "y": 0.0}, drift=drift, **pick(both, {"noise": {"y": 1}})), None


def stepwise(dice):
    number, pick = dice.number, dice.pick
    count = {"n": pick("Binomial(n, 0.7) + Poisson(2)", "n + round(Normal(0.3, 1))", "Poisson(1 + n/2)")}
    level = {"x": f"{number(-0.9, 0.9)}*x + {pick('Normal(0, 1)', 'Exponential(1)', 'Uniform(-1, 2)')}"}
    step, start, until = pick((count, {"n": 1}, "n >= 4"), (level, {"x": 0.5}, "x >= 1.5"))
    return eg.DiscreteProcess(start, step), until


KINDS = (network, stock, diffusion, reset, jump_diffusion, noiseless, switching, plane, stepwise)
PATHS = 10_000


@pytest.mark.parametrize("seed", range(2 * len(KINDS)))
def test_random_models_agree(seed):
    model, until = KINDS[seed % len(KINDS)](Dice(seed))
    report = model.check([1, 2], paths=PATHS, rng=seed)
    assert report["agree"], report
    assert (abs(report["law_mean"] - report["path_mean"]) <= 6 * report["path_stderr"] + 1e-6).all()
    if until and seed >= len(KINDS):
        stopped = model.simulate(2, PATHS, rng=seed, until=until)["stop_time"].notnull().mean()
        arrived = 1 - model.first_passage(until, 2)["survival"].item()
        assert abs(stopped - arrived) < 4.5 * 0.5 / PATHS**0.5


def test_a_step_that_is_too_long_is_found_out():
    model = eg.Process({"x": 2.0}, drift={"x": "-x"}, noise={"x": 1})
    assert model.check([0, 1], rng=1)["agree"]
    assert not model.check([0, 1], rng=1, dt=0.25, method="euler")["agree"]


def test_passage_with_jumps_against_paths():
    jump = eg.Jump(0.5, {"x": eg.Normal(0, 0.3)})
    well = eg.Process({"x": -1.0}, drift={"x": "x - x^3"}, noise={"x": 0.7}, jumps=[jump])
    stopped = well.simulate(5, 20_000, rng=2, until="x >= 1")["stop_time"].notnull()
    arrived = 1 - float(well.first_passage("x >= 1", 5)["survival"][0])
    assert abs(float(stopped.mean()) - arrived) < 4.5 * float(stopped.std()) / 20_000**0.5
