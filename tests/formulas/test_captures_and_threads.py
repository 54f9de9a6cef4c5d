"""A model keeps the values that its functions captured, and can be described from many threads at once."""

import math
import pickle
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from scipy import special

import ergode as eg

pytestmark = pytest.mark.filterwarnings("ignore::ergode.errors.SpeedWarning")
GAIN = 1.0


def traced(value):
    return value


def compiled(value):
    while value > 1e9:
        value /= 2
    return value


def interpreted(value):
    return value * special.comb(1, 0 * value)


def end_of(model):
    return model.simulate(1)["x"].item()


def stepping(function):
    return eg.DiscreteProcess({"x": 0.0}, {"x": function}, {"spare": [1.0]})


@pytest.mark.parametrize("tier", [traced, compiled, interpreted])
def test_later_changes_reach_only_later_models(tier, monkeypatch):
    weights, offset = np.array([10.0]), 100.0

    def step(x):
        return tier(x + GAIN + weights[0] + offset)

    first = stepping(step)
    monkeypatch.setitem(globals(), "GAIN", 2.0)
    weights[0], offset = 20.0, 200.0
    assert (end_of(first), end_of(stepping(step))) == (111, 222)
    assert end_of(first.with_params(spare=[1, 2])) == 111  # A new shape has the formulas read again.


class Settings:
    def __init__(self, tier):
        self.tier, self.gain, self.tables = tier, 1.0, {"weights": np.array([10.0])}

    def __call__(self, x):
        return self.tier(x + self.gain + self.tables["weights"][0])


@pytest.mark.parametrize("tier", [traced, interpreted])
def test_an_objects_attributes_are_kept_too(tier):
    settings = Settings(tier)
    models = [stepping(each) for each in (settings, settings.__call__, lambda x: settings(x))]
    settings.gain, settings.tables["weights"][0] = 2.0, 20.0
    assert list(map(end_of, models)) == [11, 11, 11]
    assert end_of(pickle.loads(pickle.dumps(stepping(settings)))) == 22


def test_a_function_that_tests_identity_keeps_its_meaning():
    first, second = Settings(traced), Settings(traced)
    gains, helpers = {first: 3.0, second: 4.0}, [compiled, traced]
    assert end_of(stepping(lambda x: x + gains.get(second, 0))) == 4
    assert end_of(stepping(lambda x: x + (helpers[1] is traced))) == 1


def test_models_are_described_and_run_from_many_threads():
    def run(number):
        days, tier = {1, 2}, [traced, traced, interpreted, compiled][number % 4 if number < 4 else number % 3]
        steps = {
            "x": lambda x: tier(math.cos(x) if x < number else x / 2),
            "y": f"y + {number}*x",
            "n": (lambda n, t: n + (t in days)) if number % 3 == 2 else "n + (t == 1 or t == 2)",
        }
        result = eg.DiscreteProcess({"x": 1.0, "y": 0.0, "n": 0.0}, steps).simulate(5, 9)
        x, y = 1.0, 0.0
        for _ in range(5):
            x, y = steps["x"](x), y + number * x
        np.testing.assert_allclose([result[name][-1, -1] for name in "xyn"], [x, y, 2])

    def draw():
        while not finished.is_set():
            np.random.random()  # noqa: NPY002
            finished.wait(0.001)

    import ergode.formulas.scalar  # noqa: F401 - Importing Numba adds filters of its own.

    finished, filters, interval = threading.Event(), list(warnings.filters), sys.getswitchinterval()
    sys.setswitchinterval(1e-4)
    try:
        with ThreadPoolExecutor(7) as pool:
            pool.submit(draw)
            try:
                list(pool.map(run, range(12)))
            finally:
                finished.set()
    finally:
        sys.setswitchinterval(interval)
    assert [each for each in warnings.filters if each[2] is Warning and each not in filters] == []
