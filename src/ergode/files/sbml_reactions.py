"""SBML reactions as jumps: the kinetic law is the propensity."""

import math
from typing import Any

import libsbml

from ergode.errors import ModelError
from ergode.files.sbml_math import Formula, has_difference, joined, number, two_way
from ergode.files.sbml_symbols import Symbols, references
from ergode.formulas.parts import Jump


def read_reaction(reaction: Any, symbols: Symbols) -> list[Jump]:
    """One jump, or two for a reversible reaction whose law is a net rate."""
    name = reaction.getId()
    if reaction.isSetFast() and reaction.getFast():
        raise ModelError(f"The reaction {name!r} is marked fast, which is not supported.")
    rate, change = symbols.value(name), _changes(reaction, symbols)
    forward = {
        species: amount.text if amount.value is None else amount.value for species, amount in change.items()
    }
    if not reaction.getReversible():
        return [Jump(rate.text, forward, name=name)]
    net = {species: amount.value or 0 for species, amount in change.items()}
    rates = two_way(rate, (each for each in net if net[each] < 0), (each for each in net if net[each] > 0))
    if rates:
        backward = {species: f"-{amount.text}" for species, amount in change.items()}
        return [
            Jump(rates[0].text, forward, name=name),
            Jump(rates[1].text, backward, name=f"{name} reversed"),
        ]
    if any(map(has_difference, [rate, *symbols.rules_behind(rate)])):
        raise ModelError(
            f"The reaction {name!r} is reversible, and its net rate cannot be split into a forward and a "
            "backward one. Write it as two reactions, or set reversible='false' if it runs one way."
        )
    return [Jump(rate.text, forward, name=name)]


def _changes(reaction: Any, symbols: Symbols) -> dict[str, Formula]:
    terms: dict[str, list[Formula]] = {}
    for reference, sign in references(reaction):
        target = reference.getSpecies()
        species = symbols.element(target, f"The reaction {reaction.getId()!r} has the species")
        if not isinstance(species, libsbml.Species):
            raise ModelError(f"The reaction {reaction.getId()!r} changes {target!r}, which is not a species.")
        if species.getBoundaryCondition():
            continue
        if species.getConstant() or target in symbols.rules or target in symbols.rates:
            raise ModelError(
                f"The reaction {reaction.getId()!r} changes {target!r}, which is constant or has a rule. "
                "Make it a boundary species."
            )
        conversion = species.getConversionFactor() or reaction.getModel().getConversionFactor()
        factors = [number(sign), _stoichiometry(reference, reaction, symbols)]
        factors += [symbols.value(conversion)] if conversion else []
        terms.setdefault(symbols.names[target], []).append(_folded("*", factors))
    change = {name: _folded("+", each) for name, each in terms.items()}
    for name, amount in change.items():
        if amount.value is not None and not amount.value.is_integer():
            raise ModelError(
                f"The stoichiometry of {name!r} in the reaction {reaction.getId()!r} is missing or not whole."
            )
    return {name: amount for name, amount in change.items() if amount.value != 0}


def _stoichiometry(reference: Any, reaction: Any, symbols: Symbols) -> Formula:
    if reference.isSetStoichiometryMath():
        return symbols.read(
            reference.getStoichiometryMath().getMath(), f"a stoichiometry of {reaction.getId()!r}"
        )
    if reference.getLevel() > 2 and reference.isSetId():
        return symbols.value(reference.getId())
    # libSBML reads a rational stoichiometryMath into these two.
    return number(reference.getStoichiometry() / reference.getDenominator())


def _folded(operator: str, parts: list[Formula]) -> Formula:
    values = [part.value for part in parts if part.value is not None]
    if len(values) < len(parts):
        return joined(operator, parts)
    return number(sum(values) if operator == "+" else math.prod(values))
