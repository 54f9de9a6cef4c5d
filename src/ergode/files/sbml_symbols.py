"""What each identifier of an SBML model means: at the start, during the run, and as a name in Ergode."""

import functools
import math
from collections.abc import Iterator, Mapping
from typing import Any

import libsbml

from ergode.errors import ModelError
from ergode.files import sbml_math
from ergode.files.sbml_math import Formula, Translator, joined, number
from ergode.formulas.parameters import RESERVED

# Words of formulas, and the dimensions and extra variables of results.
_TAKEN = {*RESERVED, *sbml_math.FUNCTIONS_USED, "and", "or", "not", "if", "else"}
_TAKEN |= {"jump", "event", "set", "stop_time"}


class _Located(ModelError):
    """An error that already says which part of the file it is about."""


def references(reaction: Any) -> Iterator[tuple[Any, int]]:
    """Each reactant and product, with the sign of its change."""
    yield from ((each, -1) for each in reaction.getListOfReactants())
    yield from ((each, 1) for each in reaction.getListOfProducts())


def _elements(model: Any) -> dict[str, Any]:
    reactions = list(model.getListOfReactions())
    listed = [*model.getListOfSpecies(), *model.getListOfCompartments(), *model.getListOfParameters()]
    if model.getLevel() > 2:
        listed += [each for reaction in reactions for each, _ in references(reaction) if each.isSetId()]
    elements = {}
    for each in listed + reactions:
        if each.getId() in elements:
            raise ModelError(f"The identifier {each.getId()!r} is defined twice.")
        elements[each.getId()] = each
    return elements


def _given_value(element: Any) -> float:
    """A compartment's, parameter's or stoichiometry's own value, or NaN if it has none."""
    if isinstance(element, libsbml.Compartment):
        return element.getSize() if element.isSetSize() else math.nan
    if isinstance(element, libsbml.SpeciesReference):
        return element.getStoichiometry()
    return element.getValue() if element.isSetValue() else math.nan


class Symbols:
    """Species are held as amounts. `params` collects the numbers that a user may change afterwards."""

    def __init__(self, model: Any) -> None:
        self.elements = _elements(model)
        for each in model.getListOfSpecies():
            place = self.element(each.getCompartment(), f"The species {each.getId()!r} is in")
            if not isinstance(place, libsbml.Compartment):
                raise ModelError(
                    f"The species {each.getId()!r} is in {place.getId()!r}, which is no compartment."
                )
        self._functions = {each.getId(): each for each in model.getListOfFunctionDefinitions()}
        self._used = _TAKEN | self.elements.keys()
        self.names = {each: self.fresh(each) if each in _TAKEN else each for each in self.elements}
        rules = [(each.getVariable(), each) for each in model.getListOfRules()]
        self.rules = self._by_target([pair for pair in rules if pair[1].isAssignment()], "assignment rule")
        self.rates = self._by_target([pair for pair in rules if pair[1].isRate()], "rate rule")
        starts = [(each.getSymbol(), each) for each in model.getListOfInitialAssignments()]
        self._starts = self._by_target(starts, "initial assignment")
        for each in self.rules.keys() & {*self.rates, *self._starts}:
            raise ModelError(f"{each!r} has an assignment rule, and also another rule or initial assignment.")
        assignments = (
            each for event in model.getListOfEvents() for each in event.getListOfEventAssignments()
        )
        self.assigned = {each.getVariable() for each in assignments}
        self.params: dict[str, float] = {}
        self.variables = [each for each in self.elements if self._place(each)]
        self._in_state = {*self.variables}
        self._locals = {each.getId(): self._local_parameters(each) for each in model.getListOfReactions()}
        self._initial: dict[str, Formula] = {}
        self._laws: dict[tuple[str, bool], Formula] = {}
        self._open: list[str] = []

    def fresh(self, wanted: str) -> str:
        while wanted in self._used:
            wanted += "_"
        self._used.add(wanted)
        return wanted

    def element(self, identifier: str, user: str) -> Any:
        if identifier not in self.elements:
            raise ModelError(f"{user} {identifier!r}, which the model does not define.")
        return self.elements[identifier]

    def _by_target(self, pairs: list[tuple[str, Any]], kind: str) -> dict[str, Any]:
        found = {}
        for target, each in pairs:
            if isinstance(self.element(target, f"There is a {kind} for"), libsbml.Reaction):
                raise ModelError(f"The reaction {target!r} cannot have a {kind}.")
            if target in found:
                raise ModelError(f"{target!r} has more than one {kind}.")
            if each.isSetMath():  # Without math it has no effect, by the specification.
                found[target] = each.getMath()
        return found

    def _place(self, identifier: str) -> bool:
        """Note a parameter's value, and say whether the identifier belongs to the state instead."""
        element = self.elements[identifier]
        if identifier in self.rules or isinstance(element, libsbml.Reaction):
            return False
        if isinstance(element, libsbml.Species) or identifier in self.rates:
            return True
        if identifier in self._starts or math.isnan(_given_value(element)):
            return identifier in self.assigned
        self.params[self.names[identifier]] = _given_value(element)
        return False

    def _local_parameters(self, reaction: Any) -> dict[str, Formula]:
        if not reaction.isSetKineticLaw() or not reaction.getKineticLaw().isSetMath():
            raise ModelError(f"The reaction {reaction.getId()!r} has no kinetic law. Give it one.")
        law, found = reaction.getKineticLaw(), {}
        for each in law.getListOfLocalParameters() if law.getLevel() > 2 else law.getListOfParameters():
            if not each.isSetValue():
                raise ModelError(
                    f"The local parameter {each.getId()!r} of {reaction.getId()!r} has no value."
                )
            name = self.fresh(f"{reaction.getId()}_{each.getId()}")
            self.params[name], found[each.getId()] = each.getValue(), sbml_math.name(name)
        return found

    def read(
        self, node: Any, label: str, at_start: bool = False, local: Mapping[str, Formula] | None = None
    ) -> Formula:
        """MathML as a formula. One `at_start` mentions nothing but parameters."""
        if label in self._open:
            raise _Located(f"These depend on each other in a circle: {', '.join(self._open)}.")
        time = number(0) if at_start else sbml_math.name("t")
        translator = Translator(self._functions, lambda each: self.value(each, at_start), time)
        self._open.append(label)
        try:
            return translator.read(node, local or {})
        except _Located:
            raise
        except ModelError as error:
            raise _Located(f"In {label}: {str(error).rstrip('.')}.") from None
        except RecursionError:
            raise _Located(f"In {label}: it is nested too deeply, or a function calls itself.") from None
        finally:
            self._open.pop()

    def size(self, identifier: str, at_start: bool = False) -> list[Formula]:
        """The size of its compartment if the identifier stands for a concentration, or else nothing."""
        element = self.elements[identifier]
        if not isinstance(element, libsbml.Species) or element.getHasOnlySubstanceUnits():
            return []
        compartment = self.elements[element.getCompartment()]
        if compartment.getSpatialDimensionsAsDouble() == 0 and math.isnan(_given_value(compartment)):
            return []
        return [self.value(compartment.getId(), at_start)]

    def value(self, identifier: str, at_start: bool = False) -> Formula:
        """What the identifier means inside MathML."""
        element = self.element(identifier, "it uses")
        if isinstance(element, libsbml.Reaction):
            label = f"the kinetic law of {identifier!r}"
            if (identifier, at_start) not in self._laws:  # Laws that use each other would be read endlessly.
                law, local = element.getKineticLaw().getMath(), self._locals[identifier]
                self._laws[identifier, at_start] = self.read(law, label, at_start, local)
            return self._laws[identifier, at_start]
        name = self.names[identifier]
        is_named = name in self.params or identifier in self._in_state or identifier in self.rules
        held = sbml_math.name(name) if is_named and not at_start else self.start(identifier)
        return joined("/", [held, *self.size(identifier, at_start)])

    def amount(self, identifier: str, node: Any, kind: str, at_start: bool = False) -> Formula:
        """MathML that gives the identifier a value, as what Ergode holds for it."""
        value = self.read(node, f"the {kind} for {identifier!r}", at_start)
        return joined("*", [value, *self.size(identifier, at_start)])

    @functools.cached_property
    def definitions(self) -> dict[str, Formula]:
        """What the assignment rules give, by Ergode's names."""
        return {
            self.names[each]: self.amount(each, rule, "assignment rule") for each, rule in self.rules.items()
        }

    def rules_behind(self, formula: Formula) -> list[Formula]:
        """The definitions that a formula uses, directly or not."""
        found: dict[str, Formula] = {}
        pending = [*formula.names]
        while pending:
            if (name := pending.pop()) in self.definitions and name not in found:
                found[name] = self.definitions[name]
                pending += found[name].names
        return list(found.values())

    def start(self, identifier: str) -> Formula:
        if identifier not in self._initial:
            self._initial[identifier] = self._start(identifier)
        return self._initial[identifier]

    def _start(self, identifier: str) -> Formula:
        element = self.elements[identifier]
        for kind, formulas in (("assignment rule", self.rules), ("initial assignment", self._starts)):
            if identifier in formulas:
                return self.amount(identifier, formulas[identifier], kind, at_start=True)
        if self.names[identifier] in self.params:
            return sbml_math.name(self.names[identifier])
        if not isinstance(element, libsbml.Species):
            if not math.isnan(_given_value(element)):
                return number(_given_value(element))
        elif element.isSetInitialAmount():
            return number(element.getInitialAmount())
        elif element.isSetInitialConcentration():
            size = self.value(element.getCompartment(), at_start=True)
            return joined("*", [number(element.getInitialConcentration()), size])
        lacking = "size" if isinstance(element, libsbml.Compartment) else "initial value"
        raise ModelError(f"The {element.getElementName()} {identifier!r} has no {lacking}. Give it one.")
