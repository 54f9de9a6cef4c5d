import math
import re

import libsbml
import numpy as np
import pandas as pd
import pytest
from scipy import stats

import ergode as eg

# The parts of a model, in the order that level 2 demands.
LISTS = "functionDefinitions compartments species parameters initialAssignments rules constraints".split()
LISTS += ["reactions", "events"]
CELL = '<compartment id="cell" size="2" constant="true"/>'


def mathml(text):
    settings = libsbml.L3ParserSettings()
    settings.setParseUnits(False)
    settings.setComparisonCaseSensitivity(True)
    written = libsbml.writeMathMLToString(libsbml.parseL3FormulaWithSettings(text, settings)).split("?>")[1]
    return re.sub(
        r"<ci> id_", "<ci> ", written
    )  # For identifiers that libSBML's parser would take as its own.


def species(name, start='initialAmount="0"', amounts=True, more=""):
    flags = f'hasOnlySubstanceUnits="{int(amounts)}" boundaryCondition="false" constant="false"'
    return f'<species id="{name}" compartment="cell" {start} {flags} {more}/>'


def parameter(name, value=None):
    given = "" if value is None else f'value="{value}"'
    return f'<parameter id="{name}" {given} constant="false"/>'


def function(name, text):
    return f'<functionDefinition id="{name}">{mathml(f"lambda({text})")}</functionDefinition>'


def assignment(kind, name, text):
    return (
        f'<{kind} {"symbol" if kind == "initialAssignment" else "variable"}="{name}">{mathml(text)}</{kind}>'
    )


def reaction(
    name, used, made, law, reversible="false", local="", reference='stoichiometry="1" constant="true"'
):
    sides = "".join(
        f"<listOf{side}>"
        + "".join(f'<speciesReference species="{each}" {reference}/>' for each in names.split())
        + f"</listOf{side}>"
        for side, names in (("Reactants", used), ("Products", made))
        if names
    )
    kinetics = f"<kineticLaw>{mathml(law)}{local}</kineticLaw>"
    return f'<reaction id="{name}" reversible="{reversible}">{sides}{kinetics}</reaction>'


def event(name, trigger, values, initial="false", persistent="true", early="true", more=""):
    assignments = "".join(assignment("eventAssignment", *pair) for pair in values.items())
    return (
        f'<event id="{name}" useValuesFromTriggerTime="{early}"><trigger initialValue="{initial}" '
        f'persistent="{persistent}">{mathml(trigger)}</trigger>{more}'
        f"<listOfEventAssignments>{assignments}</listOfEventAssignments></event>"
    )


def document(level=3, version=2, header="", **parts):
    parts = {"compartments": CELL, "species": species("X")} | parts
    tags = {name: f"listOf{name[0].upper()}{name[1:]}" for name in LISTS if name in parts}
    body = "".join(f"<{tag}>{parts[name]}</{tag}>" for name, tag in tags.items())
    space = f"http://www.sbml.org/sbml/level{level}/version{version}" + "/core" * (level == 3)
    return (
        f'<?xml version="1.0" encoding="UTF-8"?>\n<sbml xmlns="{space}" level="{level}" version="{version}" '
        f"{header}><model>{body}</model></sbml>"
    )


@pytest.fixture
def read(tmp_path):
    def read(text=None, **parts):
        (tmp_path / "model.xml").write_text(document(**parts) if text is None else text, encoding="utf-8")
        return eg.read_model(tmp_path / "model.xml")

    return read


def test_the_published_test_suite(shared_data):
    files = sorted(shared_data.glob("dsmts/*/*-sbml-l3v1.xml"))
    assert len(files) == 26
    for file in files:
        table = pd.read_csv(file.with_name(f"{file.parent.name}-results.csv"))
        paths = 100 if file.parent.name in ("00005", "00023") else 2000
        result = eg.read_model(file).simulate(table.time, paths, rng=1)
        for name in (column.removesuffix("-mean") for column in table if column.endswith("-mean")):
            gaps, spread = result[name].values - table[f"{name}-mean"].values, table[f"{name}-sd"].values
            # Limits for thousands of comparisons at once, and for counts that are far from normal.
            assert (abs(gaps.mean(0)) <= 5 * spread / math.sqrt(paths)).all(), file
            assert (abs((gaps**2).mean(0) - spread**2) <= 6 * stats.sem(gaps**2)).all(), file


@pytest.mark.parametrize(("level", "version"), [(2, 1), (2, 4), (2, 5), (3, 1)])
def test_every_level_gives_the_same_paths(level, version, shared_data, read):
    for case in ("00011", "00022", "00026", "00032"):
        file = shared_data / "dsmts" / case / f"{case}-sbml-l3v1.xml"
        converted = libsbml.readSBMLFromFile(str(file))
        assert converted.setLevelAndVersion(level, version, False)
        paths = read(libsbml.writeSBMLToString(converted)).simulate([10, 30], 20, rng=1)
        assert paths.equals(eg.read_model(file).simulate([10, 30], 20, rng=1))


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("-a^2 + (-a)^2 - (a - 1) / (2 / a)", -3),
        ("(2^3)^2 + 1.5e-3 + exponentiale + pi", 64.0015 + math.e + math.pi),
        ("root(3, 9*a) + sqrt(3*a) + log(3, 27*a) + log10(100) + ln(exp(a))", 15),
        ("floor(a/2) + ceil(a/2) + abs(-a) + factorial(a)", 12),
        (
            "sec(a) + coth(a) + arccsc(a) + arcsinh(a)",
            1 / math.cos(3) + 1 / math.tanh(3) + math.asin(1 / 3) + math.asinh(3),
        ),
        ("piecewise(1, a < 2, 2, 2 < a < 4, 3) + piecewise(5, false, 7)", 9),
        (
            "xor(a>1, a>2, true) + 2*xor(a>1, a>2) + 4*implies(a<1, false) + 8*(!(a == 3) || a != 3)",
            5,
        ),
        ("min(a, 5, 4) + max(a) + rem(-7, a) + quotient(-7, a)", 3),
        ("plus() + times() + avogadro/6.02214179e23 + 1/inf + time", 4),
        (" + ".join(["a"] * 500), 1500),
        ("twice(twice(a + 1))", 16),
    ],
    ids=lambda each: str(each)[:20],
)
def test_mathematics(text, value, read):
    model = read(
        functionDefinitions=function("twice", "a, 2*a"),
        parameters=parameter("a", 3) + parameter("y"),
        rules=assignment("assignmentRule", "y", text),
    )
    assert model.simulate(2).y.item() == pytest.approx(value)


def test_concentrations_and_initial_assignments_follow_the_parameters(read, follows):
    model = read(
        species=species("X", "", amounts=False)
        + species("Y", 'initialConcentration="1.5"')
        + species("Z", "", False),
        parameters=parameter("base", 2) + parameter("derived") + parameter("ruled"),
        initialAssignments=assignment("initialAssignment", "X", "derived + Y")
        + assignment("initialAssignment", "derived", "ruled + time"),
        rules=assignment("assignmentRule", "ruled", "base^2") + assignment("assignmentRule", "Z", "X + 1"),
        reactions=reaction("decay", "X", "", "X*derived/4"),
    )
    result = model.simulate([0, 1], 5000, rng=1)
    assert (result.X[0, 0], result.Y[0, 0]) == (14, 3)
    assert follows(result.X[:, 1], stats.binom(14, math.exp(-0.5)))
    assert (result.Z == result.X + 2).all()
    assert model.with_params(base=3, cell=4).simulate(0).X.item() == 60


def test_reserved_and_clashing_names(read, follows):
    local = '<listOfLocalParameters><localParameter id="k" value="2"/></listOfLocalParameters>'
    model = read(
        species=species("t") + species("t_") + species("path") + species("lambda"),
        parameters="".join(parameter(name, 3) for name in ("time", "exp", "if", "pi", "k", "r_k", "gamma")),
        reactions=reaction(
            "r", "", "t t_ path lambda", "k*time*exp(id_exp - if)*id_time*id_pi/(r_k*gamma)", local=local
        ),
    )
    assert model.variables == ("t__", "t_", "path_", "lambda")
    assert (model.params["k"], model.params["r_k"], model.params["r_k_"]) == (3, 3, 2)
    assert follows(model.simulate(2, 5000, rng=1).t__, stats.poisson(4))


@pytest.mark.parametrize("law", ["A - 3*B", "cell*(A - 3*B)/2", "cell*net(A, B)/2"])
def test_a_net_rate_is_split_in_two(law, read, follows):
    model = read(
        functionDefinitions=function("net", "x, y, x - 3*y"),
        species=species("A", 'initialAmount="20"') + species("B"),
        reactions=reaction("swap", "A", "B", law, reversible="true"),
    )
    assert follows(model.simulate(5, 5000, rng=1).B, stats.binom(20, 0.25))


def test_level_2_defaults_and_stoichiometry_math(read):
    count = f"<stoichiometryMath>{mathml('n + 1')}</stoichiometryMath>"
    math_reference = f'<speciesReference species="Y">{count}</speciesReference>'
    pairing = reaction("pair", "X X", "Y", "X*(X - 1)/2", reference="").replace(' reversible="false"', "")
    model = read(
        level=2,
        version=4,
        species=species("X", 'initialAmount="5"') + species("Y"),
        parameters=parameter("n", 2),
        reactions=pairing.replace('<speciesReference species="Y" />', math_reference),
    )
    assert model.simulate(100, rng=1).to_dataarray().values.ravel().tolist() == [1, 6]


def test_named_stoichiometries_conversion_factors_and_reaction_rates(read):
    model = read(
        species=species("X", more='conversionFactor="two"'),
        parameters=parameter("two", 2) + parameter("flux"),
        initialAssignments=assignment("initialAssignment", "batch", "two + 1"),
        rules=assignment("assignmentRule", "flux", "make"),
        reactions=reaction("make", "", "X", "7", reference='id="batch" constant="true"'),
    )
    assert set(np.diff(model.simulate(5, rng=1, keep="events").X)) == {6}
    assert model.simulate(1).flux.item() == 7


def test_rate_rules_give_a_drift(read, follows):
    model = read(
        parameters=parameter("k", 0),
        rules=assignment("rateRule", "k", "2"),
        reactions=reaction("make", "", "X", "k"),
    )
    assert follows(model.simulate(2, 5000, rng=1).X, stats.poisson(4))


@pytest.mark.parametrize(
    ("events", "expected"),
    [
        (event("e", "time >= 1", {"X": "5"}), [0, 5, 5]),
        (event("e", "1 < time", {"X": "5"}), [0, 0, 5]),
        (event("e", "time == 1.5", {"X": "5"}), [0, 0, 5]),
        (event("e", "time >= 0", {"X": "5"}), [5, 5, 5]),
        (event("e", "time >= 0", {"X": "5"}, initial="true"), [0, 0, 0]),
        (event("e", "sin(10*time) > 0.5", {"X": "X + 1"}), [0, 2, 4]),
        (event("e", "time >= k", {"X": "X + 1", "k": "k + 0.5"}), [0, 1, 3]),
        (event("a", "time >= 1", {"k": "4"}) + event("b", "k > 3", {"X": "k"}), [0, 4, 4]),
        (event("a", "time >= 1", {"k": "4"}) + event("b", "time >= 1", {"X": "k"}), [0, 1, 1]),
        (event("a", "time >= 1", {"k": "4"}) + event("b", "time >= 1", {"X": "k"}, early="false"), [0, 4, 4]),
        (event("a", "X == 0", {"X": "1"}) + event("b", "X == 0", {"X": "2"}, persistent="false"), [1, 1, 1]),
    ],
    ids=range(11),
)
def test_events(events, expected, read):
    model = read(parameters=parameter("k", 1), events=events)
    assert model.simulate([0, 1, 2.2]).X.values.ravel().tolist() == expected


def test_events_on_the_state_assign_concentrations_and_volumes(read):
    model = read(
        compartments='<compartment id="cell" size="100" constant="false"/>',
        species=species("X", amounts=False),
        reactions=reaction("make", "", "X", "50"),
        events=event("cap", "X > 0.195", {"X": "0.07"}) + event("grow", "time >= 10", {"cell": "200"}),
    )
    counts = model.simulate([9, 20], 500, rng=1).X
    assert (counts.min("path").values.tolist(), counts.max("path").values.tolist()) == ([7, 14], [19, 39])


DECAY = reaction("decay", "X", "", "X")
PACKAGE = 'xmlns:{0}="http://www.sbml.org/sbml/level3/version1/{0}/version1" {0}:required="true"'


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        (
            {"events": event("late", "X > 1", {"X": "0"}, more=f"<delay>{mathml('2')}</delay>")},
            "'late' has a delay",
        ),
        (
            {
                "events": event("a", "X > 1", {"X": "0"}, more=f"<priority>{mathml('2')}</priority>")
                + event("b", "X > 1", {"X": "0"})
            },
            "'a' has a priority",
        ),
        ({"rules": f"<algebraicRule>{mathml('X - 1')}</algebraicRule>"}, "algebraic rule"),
        ({"constraints": f"<constraint>{mathml('X < 1')}</constraint>"}, "constraint"),
        ({"reactions": reaction("r", "X", "", "delay(X, 1)")}, "law of 'r'.*'delay'"),
        ({"reactions": reaction("r", "X", "", "rateOf(X)")}, "'rateOf'"),
        (
            {"version": 1, "reactions": DECAY.replace("reversible", 'fast="true" reversible')},
            "'decay' is marked fast",
        ),
        ({"version": 1, "header": PACKAGE.format("comp")}, "package 'comp'"),
        ({"version": 1, "header": PACKAGE.format("novel")}, "novel"),
        ({"reactions": reaction("r", "X", "", "X*(3 - X)", "true")}, "'r' is reversible"),
        (
            {"reactions": reaction("r", "X", "", "piecewise(X - 3*cell, X > 1, 0)", "true")},
            "'r' is reversible",
        ),
        (
            {
                "reactions": reaction("r", "X", "", "2*v", "true"),
                "parameters": parameter("v"),
                "rules": assignment("assignmentRule", "v", "X - cell"),
            },
            "'r' is reversible",
        ),
        ({"reactions": re.sub("(?s)<kineticLaw>.*</kineticLaw>", "", DECAY)}, "'decay' has no kinetic law"),
        ({"reactions": DECAY.replace('stoichiometry="1"', 'stoichiometry="0.5"')}, "stoichiometry of 'X'"),
        ({"reactions": DECAY.replace('stoichiometry="1"', "")}, "stoichiometry of 'X'"),
        ({"reactions": reaction("r", "Q", "", "1")}, "species 'Q'"),
        ({"reactions": reaction("r", "X", "", "k*X")}, "law of 'r': it uses 'k'"),
        ({"reactions": reaction("r", "X", "", "f(X)")}, "'f' is not defined"),
        ({"reactions": DECAY, "species": species("X", 'initialAmount="0.5"')}, "'X' is a count"),
        ({"species": species("X", "")}, "'X' has no initial value"),
        ({"species": species("X") * 2}, "'X' is defined twice"),
        (
            {
                "compartments": CELL.replace('size="2"', ""),
                "species": species("X", amounts=False),
                "reactions": DECAY,
            },
            "'cell' has no size",
        ),
        ({"initialAssignments": assignment("initialAssignment", "X", "X + 1")}, "circle"),
        (
            {
                "functionDefinitions": function("f", "x, f(x)"),
                "reactions": reaction("r", "X", "", "f(X)"),
            },
            "calls itself",
        ),
        ({"species": "<molecule/>"}, "not valid SBML"),
        ({"text": "<sbml"}, "not valid SBML"),
        ({"text": ""}, "not valid SBML"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_what_is_unsupported_or_invalid_is_refused_by_name(parts, message, read):
    with pytest.raises(eg.ModelError, match=f"model.xml: .*{message}"):
        read(**parts)


def with_law(content):
    return document(reactions=DECAY.replace(mathml("X"), mathml("X").replace("<ci> X </ci>", content)))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (with_law("<apply><minus/>" * 20_000 + "<ci>X</ci>" + "</apply>" * 20_000), "nested more than"),
        (with_law("<apply><plus/>" + "<ci>X</ci>" * 30_000 + "</apply>"), "more than 20,000 terms"),
        (
            document(
                functionDefinitions=function("f0", "x, x")
                + "".join(function(f"f{n + 1}", f"x, f{n}(x) + f{n}(x)") for n in range(60)),
                reactions=reaction("decay", "X", "", "f60(X)"),
            ),
            "expands to more than",
        ),
        (
            document(
                reactions=reaction("r0", "X", "", "X")
                + "".join(reaction(f"r{n + 1}", "X", "", f"r{n} + r{n}") for n in range(60))
            ),
            "expands to more than",
        ),
    ],
    ids=["deep", "wide", "functions", "laws"],
)
def test_formulas_beyond_the_limits_are_refused(text, message, read):
    with pytest.raises(eg.ModelError, match=message):
        read(text)


def test_a_long_difference_is_not_a_nested_one(read):
    model = read(document(initialAssignments=assignment("initialAssignment", "X", "1000" + " - 8/2/2" * 150)))
    assert model.simulate(0)["X"].item() == 700


def test_a_damaged_file_gives_a_model_or_a_model_error(read, count=300):
    whole = document(
        functionDefinitions=function("twice", "x, 2*x"),
        species=species("X", 'initialAmount="5"') + species("Y", 'initialConcentration="1"', amounts=False),
        parameters=parameter("k", 1) + parameter("total") + parameter("level", 0),
        initialAssignments=assignment("initialAssignment", "k", "root(3, 8) + log(2, 8)"),
        rules=assignment("assignmentRule", "total", "X + Y")
        + assignment("rateRule", "level", "piecewise(1, X > 2, 0)"),
        reactions=reaction("turn", "X", "Y", "k*X - twice(Y)", reversible="true"),
        events=event("refill", "time >= 1", {"X": "total", "Y": "1"}),
    )
    read(whole)
    chance, outcomes = np.random.default_rng(1), set()
    attributes, tags = r'(?<=\s)\w+="[^"]*"', r"<(\w+)[^<>]*(/>|>[^<>]*</\1>)"
    pieces = [
        match.span()
        for pattern in (attributes, tags, r'(?<=")[\w.]+(?=")')
        for match in re.finditer(pattern, whole)
    ]
    for (start, end), other in chance.choice(pieces, (count, 2)):
        try:
            read(whole[:start] + (whole[slice(*other)] if chance.random() < 0.7 else "") + whole[end:])
            outcomes.add("read")
        except eg.ModelError:
            outcomes.add("refused")
    assert outcomes == {"read", "refused"}
