"""Walking, rewriting and evaluating graphs of expressions. Nothing recurses, so depth is no limit."""

import functools
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from ergode.engine import operations
from ergode.engine.expression import DTYPES, Expression, cast, rebuild


def walk(roots: Iterable[Expression], known: Container[Expression] = ()) -> Iterator[Expression]:
    """Each node once, after its arguments, without entering those in `known`."""
    seen: set[Expression] = set()
    stack: list[tuple[Any, Iterator[Expression]]] = [(None, iter(list(roots)))]
    while stack:
        for each in stack[-1][1]:
            if each not in seen and each not in known:
                seen.add(each)
                if each.arguments:
                    stack.append((each, iter(each.arguments)))
                    break
                yield each
        else:
            finished, _ = stack.pop()
            if stack:
                yield finished


def symbols_in(*roots: Expression) -> set[str]:
    return {each.payload for each in walk(roots) if each.operation == "symbol"}


def rewrite(roots: Iterable[Expression], rule: Callable[[Expression], Expression | None]) -> list[Expression]:
    """Rebuild from the leaves up. `rule` sees each rebuilt node, and may return a replacement."""
    roots = list(roots)
    done: dict[Expression, Expression] = {}
    for original in walk(roots):
        rebuilt = rebuild(original, tuple(map(done.__getitem__, original.arguments)))
        replacement = rule(rebuilt)
        done[original] = rebuilt if replacement is None else replacement
    return [done[root] for root in roots]


def substitute(roots: Iterable[Expression], values: Mapping[str, Any]) -> list[Expression]:
    """Replace the named symbols, all at once, by numbers or expressions."""
    roots = list(roots)
    done: dict[Expression, Expression] = {}
    for original in walk(roots):
        if original.operation == "symbol" and original.payload in values:
            done[original] = cast(values[original.payload], original.kind)
        else:
            done[original] = rebuild(original, tuple(map(done.__getitem__, original.arguments)))
    return [done[root] for root in roots]


def evaluate(roots: Iterable[Expression], values: Mapping[str, Any]) -> list[Any]:
    """Compute with NumPy, broadcasting.

    `values` holds each symbol, each buffer as a flat array, and each draw under its payload.
    """
    roots, done = tuple(roots), dict[Expression, Any]()
    with np.errstate(all="ignore"):
        for each, spent in _order(roots):
            done[each] = _evaluate_node(each, [done[argument] for argument in each.arguments], values)
            for argument in spent:  # On large grids, keeping every temporary would fill memory.
                del done[argument]
    return [done[root] for root in roots]


@functools.lru_cache(maxsize=64)
def _order(roots: tuple[Expression, ...]) -> list[tuple[Expression, list[Expression]]]:
    """Each node, with the arguments that it is the last to use."""
    spent: dict[Expression, list[Expression]] = {each: [] for each in walk(roots)}
    last_use, kept = {argument: each for each in spent for argument in each.arguments}, set(roots)
    for argument, user in last_use.items():
        if argument not in kept:
            spent[user].append(argument)
    return list(spent.items())


def _evaluate_node(each: Expression, arguments: list[Any], values: Mapping[str, Any]) -> Any:
    match each.operation:
        case "constant":
            return DTYPES[each.kind](each.payload)
        case "symbol" | "draw":
            return np.asarray(values[each.payload], DTYPES[each.kind])[()]
        case "element":
            return values[each.payload][arguments[0]]
        case "cast":
            return arguments[0].astype(DTYPES[each.kind])
        case "where":
            return np.where(*arguments)[()]
        case "call" | "sum" | "captured":
            return each.payload.evaluate(arguments, values)
        case "output":
            return arguments[0][each.payload]
    return operations.numpy_function(each.operation)(*arguments)
