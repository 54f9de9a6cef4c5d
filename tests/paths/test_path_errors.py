"""Each mistake gives a short error that says what and where."""

import numpy as np
import pandas as pd
import pytest

import ergode as eg

TABLE = np.array([1.0, 2.0])
NOISY = {"state": {"a": 0, "b": 0, "c": 0}, "noise": {"a": 1, "b": 1, "c": 1}}


def fails_with(message, call, kind=ValueError):
    with pytest.raises(kind, match=message) as caught:
        call()
    assert len(str(caught.value)) < 400 and "numba" not in str(caught.value).lower()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"drift": {"y": 1}}, "drift names 'y', which is not a variable"),
        ({"drift": {"x": "sigm*x"}, "params": {"sigma": 1}}, "drift of 'x'.*Did you mean 'sigma'"),
        ({"noise": {"x": lambda X: X}}, "noise of 'x'.*'X' is unknown"),
        ({"drift": {"x": lambda x: np.array([x, x])}}, r"drift of 'x' must be one number.*\(2,\)"),
        ({"drift": lambda x: x}, "drift must be a dict"),
        ({"drift": {"x": "__import__('os')"}}, "'__import__' is unknown"),
        ({"drift": {"x": eg.Normal(0, 1)}}, "cannot be random"),
        ({"state": {"x": [1, 2]}}, "start of 'x' has the shape"),
        ({"state": {"t": 0}}, "'t' is reserved"),
        ({"state": {"x": "log(-1*k)"}, "params": {"k": 1}}, "start of 'x' is NaN"),
        ({"params": {"x": 1}}, "'x' is defined twice"),
        ({"params": {"k": "2"}}, "'k' must be a number"),
        ({"params": {"k": np.nan}}, "'k' is NaN"),
        ({"calculus": "other"}, "calculus must be"),
        ({"jumps": [(1, {"x": 1})]}, "list of eg.Jump"),
        ({"jumps": [eg.Jump(1, {"y": 1})]}, "changes 'y'"),
        ({"events": [eg.Event({"y": 1}, at=1)]}, "event sets 'y'"),
        ({"events": [eg.Event({"x": 1}, at=-1)]}, "time starts at 0"),
        ({"events": [eg.Event({"x": 1}, when="x + 1")]}, "must be a condition"),
        ({"domain": {"x": eg.Reflecting(1, 2)}}, "outside its domain"),
        ({"domain": {"x": eg.Reflecting(1, -1)}}, "low end must come first"),
        ({"domain": {"x": (0, 1)}}, "must be Reflecting"),
        ({"domain": {"x": eg.Discrete()}, "noise": {"x": 1}}, "declared Discrete"),
        ({**NOISY, "correlation": {("a", "b"): 1.2}}, "of 'a' and 'b' is 1.2"),
        ({**NOISY, "correlation": {("a", "d"): 0.2}}, "names 'd'"),
        (
            {**NOISY, "correlation": {("a", "b"): 0.9, ("b", "c"): 0.9, ("a", "c"): -0.9}},
            "negative eigenvalue",
        ),
        ({**NOISY, "correlation": pd.DataFrame([[1, 0.2], [0.3, 1]], [*"ab"], [*"ab"])}, "symmetric"),
        ({**NOISY, "correlation": pd.DataFrame([[0.5, 0], [0, 1]], [*"ab"], [*"ab"])}, "must be 1"),
        ({**NOISY, "correlation": np.eye(3)}, "labelled DataFrame"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_invalid_description(arguments, message):
    fails_with(message, lambda: eg.Process(**{"state": {"x": 0.0}, **arguments}), eg.ModelError)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"times": [0, 2, 1]}, r"times\[2\] = 1 follows 2"),
        ({"times": [-1, 2]}, "counted from 0"),
        ({"times": [1, np.nan]}, r"times\[1\] is nan"),
        ({"times": []}, "one time or a sequence"),
        ({"times": 11}, "table 'u' covers t = 0 to 10"),
        ({"paths": 0}, "paths must be"),
        ({"paths": 2.5}, "paths must be"),
        ({"paths": 10**12, "dt": 0.1}, "GB of memory.*keep='summary'"),
        ({"paths": 10**12}, "GB of memory.*keep='summary'"),
        ({"dt": 0}, "dt must be"),
        ({"dt": 1e-15}, "Raise dt"),
        ({"method": "milsten"}, "Did you mean 'milstein'"),
        ({"method": "gillespie"}, "'x' has a drift"),
        ({"keep": "all"}, "keep must be"),
        ({"until": "y > 1"}, "In until.*'y' is unknown"),
        ({"until": "x = 1"}, "In until"),
        ({"rng": -1}, "rng must be"),
        ({"sweep": {"j": [1, 2]}}, "no parameter 'j'"),
        ({"sweep": {"k": [1, np.nan]}}, "row 1 of the sweep.*NaN"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_invalid_request(arguments, message):
    model = eg.Process({"x": 0.0}, {"k": 1, "u": eg.Table([0, 10], [0, 1])}, {"x": "u - k*x"}, {"x": 1})
    fails_with(message, lambda: model.simulate(**{"times": 1, **arguments}))


def indexes_in_a_loop(x):
    position = 0
    while position + 1 <= x:
        position += 1
    return 1 + 0 * TABLE[position]


def raises_late(x):
    if x > 2.5:
        raise ValueError("too far")
    return 1.0


@pytest.mark.parametrize("dt", [None, 0.01])
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"drift": {"x": "x^2 + 1"}}, r"At t = 1\.[5-7].*x = .*overflows"),
        ({"drift": {"x": "1 + 0*log(2 - x)"}}, r"At t = (2|1\.99).*drift of 'x' is"),
        ({"noise": {"x": "sqrt(x + 1) + 0.5"}}, "noise of 'x' is NaN"),
        ({"drift": {"x": "1 + 0*mu[floor(x)]"}}, "drift of 'x', index 2 is out of range for mu"),
        ({"drift": {"x": lambda x: 1 + 0 * TABLE[int(x)]}}, "drift of 'x', index 2 is out of range"),
        ({"drift": {"x": indexes_in_a_loop}}, "drift of 'x', it raised IndexError: index 2"),
        ({"drift": {"x": raises_late}}, "raised ValueError: too far"),
        ({"drift": {"x": "1 + 0*a"}, "let": {"a": "sqrt(1 - t)"}}, "let value 'a' is NaN"),
        ({"drift": {"x": 1}, "let": {"a": "log(1 - x)"}}, "let value 'a' is NaN"),
        ({"drift": {"x": -1}, "domain": {"x": eg.NonNegative()}}, "declared NonNegative.*Reflecting"),
        ({"drift": {"x": 1}, "jumps": [eg.Jump("1 - x", {"x": 0.0})]}, r"rate of jump 0 \(of x\) is -"),
        (
            {"drift": {"x": 1}, "jumps": [eg.Jump(9, {"x": "Normal(0, 1 - t)"})]},
            "change of 'x' in jump 0.*sd",
        ),
        (
            {"drift": {"x": 1}, "events": [eg.Event({"x": "1/(t - 1)"}, at=1)]},
            "At t = 1,.*event 0 gives 'x' is inf",
        ),
        ({"drift": {"x": 1}, "events": [eg.Event({"x": 0}, when="sqrt(1 - x) > 5")]}, "condition of event 0"),
        ({"state": {"x": eg.Normal(0, 1)}, "domain": {"x": eg.NonNegative()}}, "At the start.*below 0"),
        (
            {"events": [eg.Event({"x": 1}, when="x < 1"), eg.Event({"x": 0}, when="x > 0")]},
            "set each other off",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_breakdown_in_mid_run(arguments, message, dt):
    model = eg.Process(**{"state": {"x": 0.0}, "params": {"mu": [1, 2]}, **arguments})
    fails_with(message, lambda: model.simulate(3, 200, rng=1, dt=dt), eg.SimulationError)


def test_a_breakdown_names_the_variable_among_many_and_the_row_of_a_sweep():
    names = [f"x{i}" for i in range(40)]
    model = eg.Process(dict.fromkeys(names, 1.0), {"k": 0}, dict.fromkeys(names, 1) | {"x17": "-k*sqrt(x17)"})
    fails_with(
        "row 1 of the sweep.*x17 = -.*drift of 'x17' is NaN",
        lambda: model.simulate(3, dt=0.1, sweep={"k": [0, 5]}),
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([0, 1], [1]), "one value for each time"),
        (([1, 0], [1, 2]), "must increase"),
        (([0, 1], [1, np.nan]), "Row 1"),
    ],
)
def test_an_invalid_table(arguments, message):
    fails_with(message, lambda: eg.Table(*arguments), eg.ModelError)


@pytest.mark.parametrize(
    ("rate", "message"),
    [("1/t", "explodes"), ("1 - 100*exp(-((t - 1)*1e3)^2)", "cannot be negative"), ("n^1.1", "explodes")],
)
def test_a_rate_that_cannot_be_followed(rate, message):
    fails_with(
        message,
        lambda: eg.Process({"n": 1}, jumps=[eg.Jump(rate, {"n": 1})]).simulate(3 if "t" in rate else 100),
    )


def test_a_huge_rate_that_switches_on_is_no_error():
    model = eg.Process({"n": 1000}, jumps=[eg.Jump("1e15*n*(t > 1e3)", {"n": -1})])
    assert model.simulate([1e3, 2e3], rng=1).n.values.tolist() == [[1000, 0]]
