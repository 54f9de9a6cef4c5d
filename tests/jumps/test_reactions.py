import math
import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import ergode as eg


def first_waits(model, paths=4000):
    start = " or ".join(f"{name} != {model.simulate(0)[name].item()}" for name in model.variables)
    return model.simulate(1e6, paths, rng=1, until=start).stop_time.values


@pytest.mark.parametrize(
    ("reaction", "ways"),
    [
        ("2 X -> Y", 10),
        ("X + X -> Y", 10),
        ("3X + Y -> 0", 30),
        ("2*X + 2 Y -> X", 30),
        ("-> X", 1),
        ("∅ → Y", 1),
    ],
)
def test_mass_action_counts_the_ways_to_choose_reactants(reaction, ways):
    waits = first_waits(eg.reactions({reaction: 0.5}, {"X": 5, "Y": 3}))
    assert stats.kstest(waits * 0.5 * ways, "expon").pvalue > 1e-4
    assert stats.kstest(waits * ways, "expon").pvalue < 1e-9


@pytest.mark.parametrize(
    "rate", [1.5, np.float32(1.5), "a + b", lambda a, b: a + b, eg.Rate("1.5*X"), eg.Rate(lambda X: 1.5 * X)]
)
def test_every_form_of_rate_gives_the_same_paths(rate):
    def run(rate):
        return eg.reactions({"X -> 0": rate}, {"X": 30}, {"a": 1, "b": 0.5}).simulate([0.2, 1], 50, rng=1).X

    assert run(rate).equals(run("1.5"))


def test_a_reversible_reaction_is_two_jumps(follows):
    model = eg.reactions({"A <-> B": (1, "k")}, {"A": 20, "B": 0}, {"k": 3})
    assert model.simulate(0.1, keep="events").attrs["jumps"] == ["A -> B", "B -> A"]
    assert follows(model.simulate(10, 10_000, rng=1).B, stats.binom(20, 0.25))


def test_pairs_may_repeat_a_reaction_and_other_arguments_reach_the_process(follows):
    model = eg.reactions(
        [("0 -> X", "k"), ("0 -> X", 1)],
        {"X": 0},
        {"k": 2},
        events=[eg.Event({"k": 0}, at=1)],
        let={"double": "2*X"},
        jumps=[eg.Jump(1, {"X": 1})],
    )
    result = pickle.loads(pickle.dumps(model)).simulate(2, 10_000, rng=1)
    assert follows(result.X, stats.poisson(6))
    assert (result.double == 2 * result.X).all()


@given(st.lists(st.tuples(*[st.integers(0, 3)] * 4).filter(any), min_size=1, max_size=3))
def test_each_jump_makes_its_stoichiometric_change(rows):
    pairs = [(f"{a} A + {b} B -> {c} A + {d} B", 1e-3) for a, b, c, d in rows]
    model = eg.reactions(pairs, {"A": 6, "B": 6})
    events = model.simulate(50, rng=1, keep="events", until="A + B > 40")
    changes = np.array([(c - a, d - b) for a, b, c, d in rows])[events.jump.values]
    np.testing.assert_array_equal(np.column_stack([events.A, events.B]), 6 + changes.cumsum(axis=0))


@pytest.mark.parametrize(
    ("reactions", "message"),
    [
        ({"A B": 1}, "exactly one arrow"),
        ({"A -> B -> A": 1}, "exactly one arrow"),
        ({"A + -> B": 1}, "'' is not a species"),
        ({"A B -> 0": 1}, "'A B' is not a species"),
        ({"0.5 A -> B": 1}, "'0.5 A' is not a species or a whole number"),
        ({"-1 A -> B": 1}, "'-1 A' is not"),
        ({"0 -> 0": 1}, "no species"),
        ({"A -> C": 1}, "'C', which is not in state.*Known: A, B"),
        ({"A <-> B": 1}, "two rates"),
        ({"A -> B": (1, 2)}, "one rate"),
        ({"A -> B": -1}, "'A -> B' is -1"),
        ({"A -> B": math.nan}, "is nan"),
        ({"A -> B": eg.Rate(-2)}, "is -2"),
        ({"A -> B": "kk"}, "'A -> B'.*'kk' is unknown"),
        ({"A -> B": "Normal(1, 1)"}, "cannot be random"),
        ({"99 A -> B": 1}, "more than 50 reactants"),
        ("A -> B", "dict from text to rates"),
        (["A -> B"], "dict from text to rates"),
    ],
)
def test_bad_reactions_are_refused(reactions, message):
    with pytest.raises(eg.ModelError, match=message):
        eg.reactions(reactions, {"A": 1, "B": 0})


@pytest.mark.parametrize(("start", "message"), [(2.5, "'A' is a count.*2.5"), (-1, "'A' starts at -1")])
def test_bad_counts_are_refused(start, message):
    with pytest.raises(eg.ModelError, match=message):
        eg.reactions({"A -> 0": 1}, {"A": start})


def test_a_count_that_is_whole_but_for_rounding_is_rounded():
    result = eg.reactions({"A -> 0": 1}, {"A": 0.3 / 0.1}).simulate([0, 50], 100, rng=1)
    assert (result.A == [3, 0]).all()
