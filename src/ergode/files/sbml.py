"""Read an SBML file, of level 2 or 3, as a jump process. Whatever is not supported is refused by name."""

import contextlib
from os import PathLike
from pathlib import Path
from typing import Any
from xml.parsers import expat

from ergode.api.process import Process
from ergode.errors import ModelError
from ergode.formulas.parts import Discrete

try:
    import libsbml
except ImportError:
    raise ImportError("Reading SBML needs python-libsbml: pip install 'ergode[sbml]'.") from None

from ergode.files.sbml_events import read_events
from ergode.files.sbml_reactions import read_reaction
from ergode.files.sbml_symbols import Symbols

DEEPEST_ELEMENT, MOST_OPERANDS = 1000, 20_000
_OPERANDS = frozenset("apply ci cn csymbol piece piecewise true false pi exponentiale".split())


def read_sbml(path: str | PathLike[str]) -> Process:
    """The model in an SBML file. Species are amounts, and each kinetic law is a propensity."""
    try:
        _check_size(Path(path))
        document = libsbml.readSBMLFromFile(str(path))  # It owns the model, and must outlive every use of it.
        _check(document)
        return _process(document.getModel())
    except (ModelError, RecursionError) as error:
        problem = error if isinstance(error, ModelError) else "Its formulas are nested too deeply."
        raise ModelError(f"{Path(path).name}: {problem}") from None


def _check_size(path: Path) -> None:
    """libSBML recurses through elements, and through the terms of a sum, until the process crashes."""
    parser, children = expat.ParserCreate(), [0]

    def opened(tag: str, _attributes: Any) -> None:
        children[-1] += tag.rpartition(":")[2] in _OPERANDS
        children.append(0)
        if len(children) > DEEPEST_ELEMENT or children[-2] > MOST_OPERANDS:
            raise ModelError(
                f"Line {parser.CurrentLineNumber} is nested more than {DEEPEST_ELEMENT:,} deep, or has more "
                f"than {MOST_OPERANDS:,} terms. Split the formula with assignment rules."
            )

    parser.StartElementHandler, parser.EndElementHandler = opened, lambda _: children.pop()
    with path.open("rb") as file, contextlib.suppress(expat.ExpatError, LookupError):  # libSBML says more.
        parser.ParseFile(file)


def _check(document: Any) -> None:
    for position in range(document.getNumPlugins() if document.getLevel() > 2 else 0):
        package = document.getPlugin(position).getPackageName()
        if package != "l3v2extendedmath" and document.getPackageRequired(package):
            raise ModelError(f"The SBML package {package!r} is not supported.")
    for error in map(document.getError, range(document.getNumErrors())):
        if error.getSeverity() >= libsbml.LIBSBML_SEV_ERROR:
            detail = error.getMessage().strip().splitlines()[-1].strip()
            raise ModelError(f"Line {error.getLine()} is not valid SBML: {error.getShortMessage()}. {detail}")
    if document.getLevel() < 2:
        raise ModelError("SBML level 1 is not supported. Convert the file to level 2 or 3.")
    model = document.getModel()
    if model is None:
        raise ModelError("The file holds no model.")
    for rule in model.getListOfRules():
        if rule.isAlgebraic():
            raise ModelError(
                f"Line {rule.getLine()} has an algebraic rule (algebraicRule), which is not supported."
            )
    for constraint in model.getListOfConstraints():
        raise ModelError(f"Line {constraint.getLine()} has a constraint, which is not supported. Use until=.")


def _process(model: Any) -> Process:
    symbols = Symbols(model)
    names = symbols.names
    state = {names[each]: symbols.start(each) for each in symbols.variables}
    jumps = [jump for reaction in model.getListOfReactions() for jump in read_reaction(reaction, symbols)]
    events = read_events(model, symbols)
    return Process(
        state={name: start.text if start.value is None else start.value for name, start in state.items()},
        params=symbols.params,
        drift={names[each]: _drift(each, symbols) for each in symbols.rates},
        jumps=jumps,
        events=events,
        let={name: formula.text for name, formula in symbols.definitions.items()},
        domain={name: Discrete(low=0) for jump in jumps for name in jump.change},
    )


def _drift(identifier: str, symbols: Symbols) -> str:
    if symbols.size(identifier) and symbols.elements[identifier].getCompartment() in {
        *symbols.rules,
        *symbols.rates,
    }:
        raise ModelError(
            f"The concentration {identifier!r} has a rate rule, and its compartment has a rule too, "
            "which is not supported."
        )
    return symbols.amount(identifier, symbols.rates[identifier], "rate rule").text
