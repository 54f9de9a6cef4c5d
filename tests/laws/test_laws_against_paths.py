"""Paths and the equation are independent answers, and test each other."""

import numpy as np
import pytest

import ergode as eg

KINDS = ("counts", "diffusion", "jump diffusion", "switching", "plane")


def random_model(kind, rng):
    def number(low, high):
        return round(float(rng.uniform(low, high)), 2)

    def pick(*options):
        return options[rng.integers(len(options))]

    if kind == "counts":
        reactions = {"0 -> A": number(1, 6), "A -> B": number(0.2, 2), "B -> 0": number(0.2, 2)}
        reactions |= {pick("2 A -> B", "A + B -> 2 B", "B -> A + B"): number(0.02, 0.3)}
        return eg.reactions(reactions, state={"A": pick(0, 7, eg.Poisson(3)), "B": 2})
    state = {"x": pick(number(-1, 1), eg.Uniform(-1, 1))}
    drift = {"x": f"{number(-1, 1)} + {pick('-x', 'x - x^3', 'sin(3*x)', '-sign(x)')}"}
    noise = {"x": pick(number(0.3, 1.5), f"{number(0.3, 1)}*sqrt(1 + x^2)")}
    walls = pick(None, eg.Reflecting(-1, 2), eg.Periodic(-2, 2))
    parts = {"domain": {"x": walls} if walls else {}}
    if kind == "diffusion":
        parts["events"] = [eg.Event({"x": pick("x/2", "x + Normal(0, 0.5)")}, at=number(0.2, 1.2))]
    if kind == "jump diffusion":
        change = pick(number(-1, 1), eg.Exponential(2), "-x*Uniform(0, 1)")
        parts["jumps"] = [eg.Jump(pick(number(0.5, 3), "1 + cos(x)"), {"x": change})]
    if kind == "switching":
        state["g"], drift["x"] = 0, drift["x"] + f" + {number(-2, 2)}*g"
        parts["jumps"] = [eg.Jump("2/(1 + x^2) if g == 0 else 1", {"g": "1 - 2*g"})]
    if kind == "plane":
        state["y"], drift["y"], noise["y"] = 0.0, f"{number(-1, 1)}*sin(x) - y", 1
        parts["correlation"] = {("x", "y"): number(-0.7, 0.7)}
    return eg.Process(state, drift=drift, noise=noise, calculus=pick("ito", "stratonovich"), **parts)


@pytest.mark.parametrize("seed", range(10))
def test_random_models_agree(seed):
    model = random_model(KINDS[seed % len(KINDS)], np.random.default_rng(seed))
    report = model.check([0.5, 1.5], paths=10_000, rng=seed)
    assert report["agree"], report
    assert (abs(report["law_mean"] - report["path_mean"]) < 6 * report["path_stderr"]).all()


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
