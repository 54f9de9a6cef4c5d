"""Splitting the condition of a passage into its ways out."""

import ast
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from ergode.engine import graph
from ergode.engine.expression import Expression, symbol
from ergode.errors import ModelError
from ergode.formulas.scope import Term
from ergode.laws.landmarks import landmarks_of
from ergode.laws.law import Law
from ergode.laws.model import Model


def read(until: Any, condition: Callable[[Any], Term]) -> dict[str, Expression]:
    """Conditions by name: as given, or the parts of an `or`."""
    if isinstance(until, Mapping):
        exits = {str(name): condition(each).value for name, each in until.items()}
    else:
        whole = condition(until).value
        parts = _alternatives(until) if isinstance(until, str) else ["until"]
        exits = {part: condition(part).value for part in parts} if len(parts) > 1 else {parts[0]: whole}
    if not exits:
        raise ModelError("until must hold at least one condition, such as 'x >= 1'.")
    return exits


def _alternatives(text: str) -> list[str]:
    text = text.strip()
    try:
        tree = ast.parse(text, mode="eval").body
    except SyntaxError:
        return [text]
    if isinstance(tree, ast.BoolOp) and isinstance(tree.op, ast.Or):
        return [ast.get_source_segment(text, part) or text for part in tree.values]
    return [text]


def sides(model: Model, start: Law | None) -> dict[str, Expression]:
    """The two halves of a lone condition on one variable, if it holds both below and above the start."""
    whole = model.exits[0]
    names = graph.symbols_in(whole) & {*model.equations.variables}
    if len(names) != 1 or len(model.exits) != 1:
        return {}
    landmarks, name = landmarks_of(model, start), names.pop()
    offsets = np.geomspace(1e-9, min(landmarks.horizon, 1e12), 200)
    offsets = np.ceil(offsets) if name in model.counted else offsets
    centre = landmarks.centre[name]
    below, above = (landmarks.evaluate([whole], {name: centre + sign * offsets})[0] for sign in (-1, 1))
    if not (below.any() and above.any()) or landmarks.evaluate([whole], {})[0]:
        return {}
    return {"lower": whole & (symbol(name) < centre), "upper": whole & (symbol(name) >= centre)}
