import math

import numpy as np
import pytest
from scipy import stats

import ergode as eg


def conveyor(size, extra=(), **others):
    """Each molecule moves on at rate 1, so those in place i at time t are Binomial(n, Poisson(t) at i)."""
    steps = [(f"X{i} -> X{i + 1}", "k") for i in range(size)]
    state = {"X0": 30} | {f"X{i + 1}": 0 for i in range(size)} | {"Y": 0}
    return eg.reactions([*steps, *extra], state, {"k": 1}, **others)


def test_thousands_of_reactions_give_the_exact_law(follows):
    model = conveyor(2000)
    result = model.simulate(4, 1000, rng=1)
    assert all(follows(result[f"X{i}"], stats.binom(30, stats.poisson(4).pmf(i))) for i in (0, 3, 7))
    assert not follows(
        model.with_params(k=1.3).simulate(4, 1000, rng=1).X7, stats.binom(30, stats.poisson(4).pmf(7))
    )


def test_one_path_by_the_tree_is_the_same_as_among_many_on_lanes():
    generator = np.random.default_rng(0)
    forms = ["X{} -> X{}", "X{} + X{} -> X{} + X{}", "2 X{} -> X{} + X{}"]
    pairs = [
        (forms[n % 3].format(*generator.choice(20, 4, replace=False)), generator.random()) for n in range(90)
    ]
    model = eg.reactions(pairs, {f"X{i}": 5 for i in range(20)})
    alone, together = (model.simulate([0.1, 1], paths, rng=1).to_dataarray() for paths in (1, 200))
    np.testing.assert_array_equal(alone[:, 0], together[:, 0])
    assert (together.sum("variable") == 100).all()


def test_jumps_that_tables_cannot_hold_and_events_work_beside_the_tree(follows):
    model = conveyor(
        600,
        extra=[("0 -> Y", "2*t")],
        jumps=[eg.Jump(1, {"X300": "Bernoulli(0.5)"})],
        events=[eg.Event({"X500": 10}, at=1), eg.Event({"X400": 10}, when="t >= 1 and X600 == 0")],
    )
    result = model.simulate(2, 2000, rng=1)
    assert follows(result.Y, stats.poisson(4))
    assert follows(result.X300, stats.poisson(0.5 * (1 - math.exp(-2))))
    assert all(follows(result[name], stats.binom(10, math.exp(-1))) for name in ("X400", "X500"))


def test_the_list_of_events_numbers_the_jumps_as_given():
    model = conveyor(500, extra=[("0 -> Y", "t")])
    events, ends = model.simulate(3, rng=1, keep="events"), model.simulate(3, rng=1)
    counts = np.bincount(events.jump, minlength=501)
    assert (counts[500], 30 - counts[0], counts[1] - counts[2]) == (
        ends.Y.item(),
        ends.X0.item(),
        ends.X2.item(),
    )


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        (("0 -> Y", eg.Rate("2.5 - Y")), "'0 -> Y' is -0.5"),
        (("0 -> Y", eg.Rate("1/Y")), "'0 -> Y' is infinite"),
        (("Y -> 0", eg.Rate(1)), "'Y -> 0' takes 'Y' to -1"),
        (("0 -> Y", eg.Rate("1 + Y^2")), "explodes"),
    ],
)
def test_faults_in_a_large_network_name_the_reaction(extra, message):
    with pytest.raises(eg.SimulationError, match=message):
        conveyor(100, [extra]).simulate(50, rng=1)
