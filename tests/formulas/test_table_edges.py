"""Traced look-ups agree with plain Python at knots, at ties and beyond the ends."""

import numpy as np
import pytest
from scipy import interpolate

import ergode as eg
from ergode.engine import graph
from ergode.engine.expression import symbol
from ergode.formulas.tracing import trace

KNOTS = np.linspace(0, 1, 100)
LEVELS = np.sin(7 * KNOTS)
STAIRS = interpolate.PPoly(LEVELS[None, :-1], KNOTS)
SMOOTH = interpolate.CubicSpline(KNOTS, LEVELS)
RATES = {(0, 1): 2.0, (1, 1): 3.0, "other": 4.0}


class Clamped(interpolate.CubicSpline):
    def __call__(self, x):
        return super().__call__(np.clip(x, 0, 1))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: STAIRS(x),
        lambda x: SMOOTH(x),
        lambda x: np.interp(x, 0 * KNOTS, LEVELS),
        lambda x: np.interp(np.log(abs(x)), [-1, 0], [3, 4]),
        lambda x: RATES.get((x, 1), 0.0) + 10 * ((x, 1) in RATES),
    ],
)
def test_a_trace_agrees_at_knots_and_beyond(function):
    points = np.array([*KNOTS, -1.5, 2.5, 0.123])
    with np.errstate(divide="ignore"):
        expected = [float(function(point)) for point in points.tolist()]
    (found,) = graph.evaluate([trace(function, {"x": symbol("x")}, 1)], {"x": points})
    np.testing.assert_allclose(found, expected, atol=1e-9)


@pytest.mark.filterwarnings("ignore::ergode.errors.SpeedWarning")
@pytest.mark.parametrize("kind", ["subclass", "gap"])
def test_a_table_that_cannot_be_traced_is_called(kind):
    clamped, levels = Clamped(KNOTS, LEVELS), np.array([0, 1, 2, 3, 4, 5, np.nan])
    step = (lambda t: clamped(t / 4)) if kind == "subclass" else lambda t: np.interp(t, np.arange(7), levels)
    assert eg.DiscreteProcess({"x": 0.0}, {"x": step}).simulate(6)["x"].item() == pytest.approx(step(5))
