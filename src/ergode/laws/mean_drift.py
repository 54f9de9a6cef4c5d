"""The drift of all the variables together, jumps included, if each draw took its mean."""

from typing import NamedTuple

from ergode.distributions import distribution_of
from ergode.engine import graph
from ergode.engine.calculus import derivative
from ergode.engine.expression import Expression, cast, symbol
from ergode.engine.functions import total
from ergode.laws.model import ARITHMETIC, Model


class MeanDrift(NamedTuple):
    spatial: tuple[Expression, ...]
    counted: tuple[Expression, ...]


def mean_drift(model: Model) -> MeanDrift:
    return model.derived(_averaged)


def jacobian(model: Model) -> list[Expression]:
    """By rows, over the spatial variables and then the counts."""
    return model.derived(_differentiated)


def is_linear(model: Model) -> bool:
    spatial, counted = mean_drift(model)
    used = {each.operation for each in graph.walk([*spatial, *counted]) if model.involves_state(each)}
    return used <= ARITHMETIC and not model.involves_state(*jacobian(model))


def _averaged(model: Model) -> MeanDrift:
    def mean_of(each: Expression) -> Expression | None:
        return cast(distribution_of(each).mean()) if each.operation == "draw" else None

    def pushed(name: str) -> Expression:
        jumps = (jump for jump in model.jumps if name in jump.results)
        return total(jump.rate * (jump.results[name] - symbol(name)) for jump in jumps)

    flowing = [drift + pushed(name) for name, drift in zip(model.spatial, model.drift, strict=True)]
    parts = flowing, map(model.rise_of_count, model.counted)
    return MeanDrift(*(tuple(graph.rewrite(each, mean_of)) for each in parts))


def _differentiated(model: Model) -> list[Expression]:
    spatial, counted = mean_drift(model)
    return [
        derivative(each, name) for each in (*spatial, *counted) for name in (*model.spatial, *model.counted)
    ]
