"""Reaction networks, written as chemists write them."""

import math
import numbers
import re
import sys
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from ergode.api.process import Process
from ergode.errors import ModelError, choices
from ergode.formulas.parameters import brief
from ergode.formulas.parts import Discrete, Jump, named
from ergode.formulas.scope import names_in

_ARROW = re.compile(r"(<-{1,9}>|<={1,9}>|⇌|⇄|↔|-{1,9}>|={1,9}>|→)")
_ONE_WAY = re.compile(r"-+>|=+>|→")
_TERM = re.compile(r"(?:([0-9]{1,15}+)\s*+\*?\s*+)?(\S+)")
_NOTHING = ("", "0", "∅")
_HIGHEST_ORDER = 50
_EXAMPLES = "Write it like 'A + 2 B -> C', '0 -> A' or 'A <-> B'."


@dataclass(frozen=True)
class Rate:
    """In `reactions`, a reaction's whole propensity, in place of a mass-action constant."""

    formula: Any


def reactions(
    reactions: Mapping[str, Any] | Iterable[tuple[str, Any]],
    state: Mapping[str, Any],
    params: Mapping[str, Any] | None = None,
    **others: Any,
) -> Process:
    """A reaction network as a `Process`, whose species are counts that may not fall below 0.

    Parameters
    ----------
    reactions
        A dict such as {"S + I -> 2 I": "beta", "I -> 0": "gamma"}, or a list of such pairs. A value is a
        formula for the mass-action constant k, with "2 X -> Y" at the rate k x (x - 1) / 2, or a `Rate`.
        "A <-> B" takes two values, forward and back.
    state, params
        The starting count of every species, and the parameters.
    **others
        Any other argument of `Process`, such as `events`, `let` or more `jumps`.
    """
    state = named(state, "state")
    jumps, species = [], {}
    varying = {*state, *named(others.get("let"), "let")}
    for text, rates in _pairs(reactions):
        for name, used, made, rate in _directions(text, rates):
            for each in (*used, *made):
                if each not in state:
                    raise ModelError(
                        f"The reaction {text!r} has the species {each!r}, which is not in state. "
                        f"Give it a starting count. {choices(each, state)}"
                    )
                species[each] = Discrete(low=0)
            jumps.append(_jump(name, used, made, rate, varying))
    more = others.pop("jumps", None) or []
    jumps += more if isinstance(more, Iterable) else [more]
    domain = species | named(others.pop("domain", None), "domain")
    return Process(state, params, jumps=jumps, domain=domain, **others)


def _pairs(given: Any) -> list[tuple[str, Any]]:
    listed = given.items() if hasattr(given, "items") else given
    pairs = list(listed) if isinstance(listed, Iterable) and not isinstance(listed, str) else [given]
    for pair in pairs:
        if not (isinstance(pair, tuple | list) and len(pair) == 2 and isinstance(pair[0], str)):
            raise ModelError(
                f"Reactions are a dict from text to rates, such as {{'A -> B': 'k'}}, but got {pair!r}."
            )
    return pairs


def _directions(text: str, rates: Any) -> Iterator[tuple[str, Counter[str], Counter[str], Any]]:
    """For each way that a reaction runs: its name, reactants, products and rate."""
    parts = [part.strip() for part in _ARROW.split(text)]
    if len(parts) != 3:
        raise ModelError(f"The reaction {brief(text)} must have exactly one arrow. {_EXAMPLES}")
    left, arrow, right = parts
    used, made = _side(left, text), _side(right, text)
    if not used and not made:
        raise ModelError(f"The reaction {text!r} has no species. {_EXAMPLES}")
    several = isinstance(rates, tuple | list)
    if _ONE_WAY.fullmatch(arrow):
        if several:
            raise ModelError(f"The reaction {text!r} takes one rate. For a reversible one, write '<->'.")
        yield text.strip(), used, made, rates
    elif several and len(rates) == 2:
        yield f"{left or 0} -> {right or 0}", used, made, rates[0]
        yield f"{right or 0} -> {left or 0}", made, used, rates[1]
    else:
        raise ModelError(f"The reaction {text!r} is reversible, and takes two rates: (forward, back).")


def _side(side: str, text: str) -> Counter[str]:
    counts: Counter[str] = Counter()
    for term in () if side in _NOTHING else side.split("+"):
        if not (match := _TERM.fullmatch(term.strip())) or not match[2].isidentifier():
            raise ModelError(
                f"In the reaction {brief(text)}, {brief(term.strip())} is not a species or a whole number "
                f"of one. {_EXAMPLES}"
            )
        counts[match[2]] += int(match[1] or 1)
    return counts


def _jump(name: str, used: Counter[str], made: Counter[str], rate: Any, varying: Collection[str]) -> Jump:
    change = {each: made[each] - used[each] for each in (*used, *made) if made[each] != used[each]}
    given = rate.formula if isinstance(rate, Rate) else rate
    number = given.item() if isinstance(given, np.generic) else given  # A float32 would overflow beside max.
    if isinstance(number, numbers.Real) and (number < 0 or not number <= sys.float_info.max):
        raise ModelError(
            f"The rate of the reaction {name!r} is {brief(given)}. It must be finite and not negative."
        )
    if isinstance(rate, Rate):
        return Jump(given, change, name=name)
    if used.total() > _HIGHEST_ORDER:
        raise ModelError(
            f"The reaction {name!r} has more than {_HIGHEST_ORDER} reactants. Give its rate as eg.Rate(...)."
        )
    let = {}
    if isinstance(rate, str):
        constant = rate if rate.isidentifier() else f"({rate})"
    elif isinstance(rate, numbers.Real):
        constant = repr(float(rate))
    else:  # A function cannot be spliced into a string.
        constant = "mass_action_constant"
        let[constant] = rate
    is_fixed = not used or all(each not in varying for each in names_in(rate))
    return Jump(_mass_action(constant, used, is_fixed), change, let, name)


def _mass_action(constant: str, used: Counter[str], is_fixed: bool) -> str:
    """The constants come first, so that they fold into one and similar reactions share a template."""
    orderings = math.prod(map(math.factorial, used.values()))
    factors = [f"({each} - {taken})" if taken else each for each in used for taken in range(used[each])]
    scaled, ways = constant if orderings == 1 else f"{constant}/{orderings}", "*".join(factors)
    if is_fixed:
        return "*".join([scaled, *factors])
    # Without its reactants a reaction stops, even if a constant such as beta/(S + I) has no value there.
    return f"0 if {ways} == 0 else {scaled}*({ways})"
