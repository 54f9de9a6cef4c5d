"""Steps that are cut off at a floor or a ceiling, as in a cumulative sum chart or a queue's waits."""

import numpy as np
import pytest
from scipy import stats

import ergode as eg


def process(step, start=0.0):
    return eg.DiscreteProcess({"x": start}, {"x": step})


def written_out(x):
    moved = x + eg.Normal(-0.5, 1)
    return moved if moved > 0 else 0.0


@pytest.mark.parametrize(
    ("model", "until", "length"),
    [
        (process("max(0, x + Normal(0, 1) - 0.5)"), "x > 4", 335.37),
        (process("max(0, x + Normal(0, 1) - 0.5)"), "x > 5", 930.89),
        (process("max(x + Normal(1, 1) - 0.5, 0)"), "x > 4", 8.383),
        (process("max(0, x + Normal(-0.5, 1))", 2.0), "x > 4", 316.38),
        (process("min(0, x + Normal(0.5, 1))"), "x < -4", 335.37),
        (process(written_out), "x > 4", 335.37),
    ],
)
def test_published_run_lengths_of_a_cumulative_sum_chart(model, until, length):
    assert model.first_passage(until)["mean"].item() == pytest.approx(length, rel=1e-4)


def spitzer_terms(fall):
    """The mean of the positive part of each partial sum, over its length."""
    counts = np.arange(1, 20_000)
    scores = fall * np.sqrt(counts)
    return (stats.norm.pdf(scores) - scores * stats.norm.sf(scores)) / np.sqrt(counts)


@pytest.mark.parametrize("fall", [0.1, 0.5])
@pytest.mark.parametrize("start", [0.0, -1.0])
def test_the_long_run_of_a_walk_held_at_zero(fall, start):
    law = process(f"max(0, x + Normal(-{fall}, 1))", start).stationary()
    assert law.ergode.mean().item() == pytest.approx(spitzer_terms(fall).sum(), rel=1e-3)


def test_the_first_steps_of_a_walk_held_at_zero():
    law = process("max(0, x + Normal(-0.5, 1))").evolve([1, 10])
    assert law.ergode.mean().values == pytest.approx(spitzer_terms(0.5).cumsum()[[0, 9]], abs=1e-3)


def test_the_wait_for_a_server_of_fixed_speed():
    law = process("max(0, x + 1 - Exponential(0.5))").stationary()
    assert law.ergode.mean().item() == pytest.approx(0.5, rel=1e-3)
    assert law.ergode.expect(lambda x: x < 0.02).item() == pytest.approx(0.5 * np.exp(0.01), abs=2e-3)


def test_a_reservoir_that_runs_dry_and_spills_agrees_with_its_paths():
    assert process("clip(x + Normal(0.1, 1), 0, 3)", 1.0).check([1, 6], rng=1)["agree"]
