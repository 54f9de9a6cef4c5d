"""SBML events as Ergode's, which fire one after another when several are due at once."""

from dataclasses import dataclass
from typing import Any

import libsbml

from ergode.errors import ModelError
from ergode.files import sbml_math
from ergode.files.sbml_math import Formula, filled
from ergode.files.sbml_symbols import Symbols
from ergode.formulas.parts import Event

# A concentration times a size, such as 0.07 * 100, is meant to be whole.
_NEARLY_WHOLE = "(round({0}) if abs({0} - round({0})) <= 1e-12*abs({0}) else {0})"


@dataclass(frozen=True)
class _Read:
    event: Any
    label: str
    trigger: Formula
    values: dict[str, Formula]

    @property
    def time(self) -> float | None:
        """When it fires, if the trigger says no more than that."""
        sides = self.trigger.parts[:: {">=": 1, "<=": -1}.get(self.trigger.operator, 1)]
        is_plain = self.trigger.operator in (">=", "<=") and len(sides) == 2 and sides[0].text == "t"
        return sides[1].value if is_plain and (sides[1].value or 0) > 0 else None


def _read(event: Any, label: str, symbols: Symbols, alone: bool) -> _Read:
    delay = event.getDelay().getMath() if event.isSetDelay() else None
    if delay is not None and symbols.read(delay, f"the delay of {label}").value != 0:
        raise ModelError(f"The {label} has a delay, which is not supported.")
    if event.isSetPriority() and event.getPriority().isSetMath() and not alone:
        raise ModelError(f"The {label} has a priority, which is not supported.")
    formulas = {each.getVariable(): each for each in event.getListOfEventAssignments() if each.isSetMath()}
    values = {}
    for target, assignment in formulas.items():
        element = symbols.element(target, f"The {label} assigns")
        if target in symbols.rules or isinstance(element, libsbml.Reaction):
            raise ModelError(f"The {label} assigns {target!r}, which a rule or a kinetic law determines.")
        value = symbols.amount(target, assignment.getMath(), f"assignment of {label}")
        if symbols.size(target):
            if element.getCompartment() in formulas:
                raise ModelError(
                    f"The {label} assigns both the concentration {target!r} and its compartment, "
                    "which is not supported."
                )
            value = filled(_NEARLY_WHOLE, [value])
        values[symbols.names[target]] = value
    return _Read(event, label, symbols.read(event.getTrigger().getMath(), f"the trigger of {label}"), values)


def _reads(formula: Formula, names: set[str], symbols: Symbols) -> bool:
    return any(each.names & names for each in (formula, *symbols.rules_behind(formula)))


def read_events(model: Any, symbols: Symbols) -> list[Event]:
    """This may add to `symbols.params`, to hold values between an event's triggering and its turn."""
    live = [each for each in model.getListOfEvents() if each.isSetTrigger() and each.getTrigger().isSetMath()]
    found = [
        _read(event, f"event {event.getId() or position!r}", symbols, len(live) == 1)
        for position, event in enumerate(live)
    ]
    # Timed events go before conditional ones in Ergode, so the two kinds must not be mixed here.
    timed = all(each.time for each in found)
    holding, assigning = [], []
    written: set[str] = set()
    for each in found:
        at_start = each.event.getLevel() > 2 and not each.event.getTrigger().getInitialValue()
        moment: dict[str, Any] = (
            {"at": each.time} if timed else {"when": each.trigger.text, "at_start": at_start}
        )
        values = dict(each.values)
        if each.event.getUseValuesFromTriggerTime():
            stale = [name for name in values if _reads(values[name], written, symbols)]
            held = {name: symbols.fresh(f"next_{name}") for name in stale}
            if held:
                holding.append(Event({held[name]: values[name].text for name in held}, **moment))
                symbols.params |= dict.fromkeys(held.values(), 0.0)
                values |= {name: sbml_math.name(holder) for name, holder in held.items()}
        if not each.event.getTrigger().getPersistent() and _reads(each.trigger, written, symbols):
            pattern = "({} if {} else {})"
            values = {name: filled(pattern, [values[name], each.trigger, Formula(name)]) for name in values}
        assigning.append(Event({name: value.text for name, value in values.items()}, **moment))
        written |= values.keys()
    return holding + assigning
