"""Gradients by a backward pass, which costs a few evaluations however many unknowns there are."""

from collections.abc import Callable
from typing import Any

from ergode.engine import graph
from ergode.engine.calculus import derivatives
from ergode.engine.expression import FLOAT, Expression, cast, rebuild, symbol, where
from ergode.engine.functions import total
from ergode.engine.lanes import Variable
from ergode.engine.sums import Lowering

_LEAVES = ("symbol", "element")
Deposit = Callable[[str, Any, Expression], None]


def _partials(each: Expression, weight: Expression) -> list[Expression]:
    """For each argument, what `weight` on the node passes on to it."""
    if each.operation == "where":
        return [cast(0.0), where(each.arguments[0], weight, 0.0), where(each.arguments[0], 0.0, weight)]
    names = [f"argument {at}" for at in range(len(each.arguments))]
    blanks = (
        own if own.is_constant else symbol(name, own.kind)
        for name, own in zip(names, each.arguments, strict=True)
    )
    blank = rebuild(each, tuple(blanks))
    slopes = [derivatives([blank], {name: 1.0})[0] for name in names]
    slopes = graph.substitute(slopes, dict(zip(names, each.arguments, strict=True)))
    # The side of a choice that was not taken has weight 0, and its slope may be NaN.
    return [
        slope
        if slope.equals(0)
        else weight * slope
        if slope.is_constant
        else where(weight == 0, 0.0, weight * slope)
        for slope in slopes
    ]


def propagate(lowering: Lowering, root: Expression, weight: Expression, deposit: Deposit) -> None:
    """In a kernel: call `deposit(name, index, amount)` for each share of the gradient, times `weight`."""
    shares: dict[Expression, list[Expression]] = {root: [weight]}
    for each in reversed(list(graph.walk([root]))):
        if each not in shares or each.kind is not FLOAT or each.is_constant or each.operation == "captured":
            continue
        own = total(shares.pop(each))
        if each.operation in _LEAVES:
            deposit(each.payload, lowering(each.arguments[0]) if each.arguments else 0, lowering(own))
            continue
        passed = (
            _through_sum(lowering, each, own, deposit) if each.operation == "sum" else _partials(each, own)
        )
        for argument, share in zip(each.arguments, passed, strict=True):
            if not share.equals(0):
                shares.setdefault(argument, []).append(share)


def _through_sum(
    lowering: Lowering, each: Expression, weight: Expression, deposit: Deposit
) -> list[Expression]:
    totals = {f"#{at}": Variable(0.0) for at in range(len(each.arguments))}
    outer_weight = Variable(lowering(weight)).value

    def gather(name: str, index: Any, amount: Expression) -> None:
        if name in totals:
            totals[name].value += amount
        else:
            deposit(name, index, amount)

    arguments = [lowering(argument) for argument in each.arguments]
    lowering.run(
        each.payload,
        arguments,
        lambda inner, _: propagate(inner, each.payload.terms[0], outer_weight, gather),
    )
    return [variable.value for variable in totals.values()]
