"""Whatever the text, a parser gives a model or a short ModelError."""

import copy
import random
import tomllib

import numpy as np
import pytest

import ergode as eg
from ergode.files.model_file import model_from_text
from ergode.files.model_writer import _value
from ergode.formulas.string_functions import FUNCTIONS

PARAMS = {"a": 2, "v": [1.0, 2.0, 3.0], "M": np.eye(3), "none": [], "u": eg.Table([0, 1], [1, 2])}
ATOMS = [*PARAMS, *"x x t 0 1 -1 0.5 1e999 9^9^9 True [] () (0/0) x̄ ٣".split()]
CALLED = [*FUNCTIONS, *list(eg.distributions.BY_NAME) * 2, *["sum", "min", "len", "where", "logpdf"] * 5]
SHAPES = [
    *(f"{{}} {operator} {{}}" for operator in "+ - * / // % ^ @ < == and or , : = if".split()),
    *("-{}", "not {}", "({})", "[{}, {}]", "[{}]", "{}[{}]", "{}[{}:]", "{}[:{}]", "{}[{}, {}]", "{}[::{}]"),
    *("{} if {} else {}", "{}[:, {}]", "{} {}", "{})", "f(sd={})", "f(logits={})", "f()", "f({}, {}, {})"),
    *["f({})", "f({}, {})"] * 6,
]


def text_from(chance, depth):
    if depth <= 0 or chance.random() < 0.2:
        return chance.choice(ATOMS)
    shape = chance.choice(SHAPES).replace("f(", f"{chance.choice(CALLED)}(")
    return shape.format(*(text_from(chance, depth - 1) for _ in range(3)))


def is_accepted(make, given):
    try:
        make(given)
    except eg.ModelError as error:
        assert len(str(error)) < 600, given
        return False
    except BaseException as error:
        error.add_note(f"Given: {given!s:.2000}")
        raise
    return True


def stepping(text, **others):
    return eg.DiscreteProcess({"x": 1.0}, {"x": text}, PARAMS, **others)


def test_random_formulas(seed=1, count=2500):
    chance = random.Random(seed)
    accepted = sum(is_accepted(stepping, text_from(chance, chance.randint(1, 3))) for _ in range(count))
    assert 0.05 < accepted / count < 0.95


def test_random_reactions(seed=2, count=500):
    def network(text):
        return eg.reactions(
            {text: chance.choice([1, "k", (1, 2), None, -1, "k +", 10**400])}, {"A": 1}, {"k": 1}
        )

    chance = random.Random(seed)
    parts = ["A", "A", "A", "B", "2", "0", "9" * 20, "+", " ", "*", "∅", "-", "->", "<->", "\n", "é"]
    texts = (
        "->".join("".join(chance.choices(parts, k=chance.randint(0, 3))) for _ in "lr") for _ in range(count)
    )
    assert sum(is_accepted(network, text) for text in texts) > 3


DOCUMENTS = [
    """
    format = 1
    calculus = "ito"
    reset = ["n"]
    covariates = ["c"]
    state = { x = 1.0, y = "Normal(0, 1)", n = 0 }
    params = { a = 1, v = [1, 2], u = { times = [0, 5], values = [1, 2], kind = "step" } }
    let = { s = "x + y" }
    domain = { x = "Reflecting(0, None)" }
    drift = { x = "-x*u" }
    noise = { x = { w = 1 }, y = "a" }
    correlation = { w = { y = 0.5 } }
    jumps = [{ rate = 1, change = { n = "m" }, let = { m = "Poisson(1)" }, name = "kick" }]
    events = [{ set = { a = 2 }, at = [1, 2] }, { set = { x = 0 }, when = "x > 2", at_start = false }]
    reactions = { "n <-> 0" = [1, { rate = "a" }] }
    observe = { z = "Normal(x + c, 1)" }
    """,
    'state = { x = 0 }\nstep = { x = "x + 1" }',
    """
    chain = { states = ["a", 2], matrix = [[1, 1], [0, 1]], start = "a", absorbing = [2], normalize = true }
    params = { mean = [1, 2] }
    observe = { z = "Poisson(mean[state])" }
    """,
    'chain = { states = ["a", "b"], rates = { a = { a = -1, b = 1 }, b = { b = 0 } }, start_law = [1, 0] }',
    "chain = { states = [0, 1], matrix = { rows = [0, 1], columns = [1, 0], values = [1, 1] } }",
]
WRONG = tomllib.loads("""values = [
    0, -1, 1.5, nan, inf, true, "", "x", "?", [], [[]], [1, "a"], [[1], [1, 2]], [{}], {}, { x = {} },
    { a = [] },
    1979-05-27, 07:32:00, 99999999999999999999999, [1979-05-27], { times = 1, values = 1 }, ["a", "a"],
]""")["values"]


def places_in(value, trail=()):
    keys = value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
    for key in keys:
        yield (*trail, key)
        yield from places_in(value[key], (*trail, key))


def spelled(value):
    if isinstance(value, dict):
        return "{" + ", ".join(f'"{key}" = {spelled(each)}' for key, each in value.items()) + "}"
    if isinstance(value, list):
        return f"[{', '.join(map(spelled, value))}]"
    return value.isoformat() if hasattr(value, "isoformat") else _value(value)


def with_wrong_types(text):
    document = tomllib.loads(text)
    for *trail, last in places_in(document):
        for wrong in WRONG:
            part = changed = copy.deepcopy(document)
            for key in trail:
                part = part[key]
            part[last] = wrong
            yield "\n".join(f"{key} = {spelled(value)}" for key, value in changed.items())


@pytest.mark.parametrize("text", DOCUMENTS, ids=range(len(DOCUMENTS)))
def test_a_wrong_type_anywhere_in_a_model_file(text):
    assert is_accepted(model_from_text, text)
    assert not all([is_accepted(model_from_text, each) for each in with_wrong_types(text)])  # noqa: C419


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("(" * 100_000 + "x", "nested more than 100 deep"),
        ("[" * 99 + "x" + "]" * 99, "at most 16 axes"),
        ("Truncated(" * 50 + "Normal(0, 1)" + ", 0, 1)" * 50, "nested more than 10 deep"),
        ("sum([" + "grid," * 1000 + "])", "more than 300,000 entries"),
        ("y" * 500_000, "is unknown"),
        ("sum(wide)", "at most 50,000 entries"),
    ],
    ids=lambda value: value[:12],
)
def test_formulas_beyond_the_limits(text, message):
    doubling = {f"w{n + 1}": f"[w{n}, w{n}]" for n in range(40)} | {"w0": "[x, x]", "wide": "w40"}
    with pytest.raises(eg.ModelError, match=message):
        eg.Process(
            {"x": 0.0}, {"grid": np.ones((99, 99))}, {"x": text}, let=doubling if "wide" in text else {}
        )


@pytest.mark.parametrize(
    "text",
    ["x = " + "[" * 100_000, "a." * 20_000 + "b = 1", "x = " + "9" * 5000, "x = [" + "1," * 60_000 + "]"],
    ids=lambda value: value[:9],
)
def test_files_beyond_the_limits(text):
    assert not is_accepted(model_from_text, f"[state]\n{text}")


def test_long_formulas_are_not_nested_ones():
    count = 10_000
    formulas = {
        "total": "+".join(f"{n}*x" for n in range(count)),
        "stairs": "".join(f"{n} if x < {n} - 700 else " for n in range(1000)) + "0",
        "sign": "-" * count + "x",
    }
    chain = {f"c{n + 1}": f"c{n}/2 + c{n}/2" for n in range(2000)} | {"c0": "x"}
    starts = eg.Process({"x": 3.0, **formulas, **chain})._system.start
    assert [starts[name] for name in (*formulas, "c2000")] == [3 * count * (count - 1) / 2, 704, 3, 3]
