"""What the form of a rate proves, so that a kernel need not check or bound it at every jump."""

import math
from collections import Counter
from collections.abc import Sequence

from ergode.engine import graph
from ergode.engine.expression import Expression, apply, cast, symbol
from ergode.engine.functions import total
from ergode.formulas.parts import Discrete
from ergode.paths.form import Form

_MOST_FACTORS = 64


def _factors(rate: Expression) -> Counter[Expression]:
    factors: Counter[Expression] = Counter()
    pending = [rate]
    while pending:
        each = pending.pop()
        if each.operation == "multiply" and factors.total() + len(pending) < _MOST_FACTORS:
            pending += each.arguments
        elif each.operation == "divide":
            pending.append(each.arguments[0])
            factors[1 / each.arguments[1]] += 1
        else:
            factors[each] += 1
    return factors


def _falling(factors: Counter[Expression], name: str) -> list[Expression]:
    """As many of x, x - 1, x - 2 and so on as are among the factors."""
    found: list[Expression] = []
    while (each := symbol(name) - len(found)) in factors:
        found.append(each)
    return found


def _is_count(name: str, form: Form) -> bool:
    walls = form.equations.walls.get(name)
    return walls is not None and walls.kind is Discrete and walls.low.equals(0)


def constant_of(rate: Expression, form: Form) -> Expression | None:
    """k, if the rate is k times a product such as x (x - 1) y of counts, and so has the sign of k."""
    factors = _factors(rate)
    for name in graph.symbols_in(rate):
        if _is_count(name, form):
            factors -= Counter(_falling(factors, name))
    rest = list(factors.elements())
    if not graph.symbols_in(*rest).isdisjoint(form.cells):
        return None
    return math.prod(rest, start=cast(1.0))


def safe_counts(form: Form) -> set[str]:
    """The counts that no jump can take out of their domain, since it has no rate while they are short."""
    walls = form.equations.walls
    safe = {name for name in walls if _is_count(name, form) and walls[name].high.equals(math.inf)}
    for jump in form.equations.jumps:
        factors = _factors(jump.rate.expression)
        for name in safe.intersection(jump.change):
            change = jump.change[name].expression
            whole = change.is_constant and float(change.payload).is_integer()
            if not (whole and -len(_falling(factors, name)) <= change.payload < form.harmless_change):
                safe.remove(name)
    return safe


def total_by_time_course(rates: Sequence[Expression]) -> Expression:
    """The sum, with each factor that depends on time taken out of all the rates that share it.

    It is then bounded once, however many rates follow the same season.
    """
    timed = {symbol("t")}
    for each in graph.walk(rates):
        if not timed.isdisjoint(each.arguments):
            timed.add(each)
    weights: dict[Expression, list[Expression]] = {}
    for rate in rates:
        course, weight = (rate, cast(1.0)) if rate in timed else (cast(1.0), rate)
        while course.operation in ("multiply", "divide"):
            left, right = course.arguments
            if right not in timed:
                course, weight = left, apply(course.operation, weight, right)
            elif left not in timed and course.operation == "multiply":
                course, weight = right, weight * left
            else:
                break
        weights.setdefault(course, []).append(weight)
    return total(course * total(each) for course, each in weights.items())
