"""Large networks of jumps, run from tables at a cost per jump that grows with the logarithm of their size.

Rates of the same form share one piece of code, whatever their variables and constants, so compile time does
not grow with the network either. After a jump, only the rates that it can have changed are computed again.
"""

from collections import Counter
from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import numpy as np

from ergode.engine import graph
from ergode.engine.expression import FLOAT, INT, Expression, cast, element, rebuild, symbol, where
from ergode.engine.functions import pick
from ergode.engine.lanes import Scratch, Variable, span, when
from ergode.errors import ModelError, capitalised
from ergode.formulas.decimals import snapped
from ergode.formulas.equations import JumpRule
from ergode.formulas.system import System
from ergode.paths.form import FIRST_INEXACT_COUNT, Form
from ergode.paths.path import Path

_MOST_TEMPLATES = 32
_MOST_SLOTS = 12
# Up to here, computing every template costs less than a mispredicted branch.
_MOST_NODES_WITHOUT_BRANCHES = 40


class _Rate(NamedTuple):
    """The template has the symbols "variable 0", "constant 0" and so on in place of these."""

    template: Expression
    variables: list[str]
    constants: list[Expression]


def _abstracted(rate: Expression, cells: Mapping[str, int]) -> _Rate:
    variables: list[str] = []
    constants: list[Expression] = []
    moving: dict[Expression, Expression] = {}

    def slot(each: Expression) -> Expression:
        if each in moving:
            return moving[each]
        constants.append(cast(each, FLOAT))
        return cast(symbol(f"constant {len(constants) - 1}"), each.kind)

    for each in graph.walk([rate]):
        if each.operation == "symbol" and each.payload in cells:
            moving[each] = symbol(f"variable {len(variables)}")
            variables.append(each.payload)
        elif any(part in moving for part in each.arguments):
            moving[each] = rebuild(each, tuple(map(slot, each.arguments)))
    return _Rate(slot(rate), variables, constants)


def _fits_tables(jump: JumpRule, form: Form) -> bool:
    changes = list(graph.walk(term.expression for term in jump.change.values()))
    symbols = {each.payload for each in changes if each.operation == "symbol"}
    walls = form.equations.walls
    return not (
        "t" in symbols | graph.symbols_in(jump.rate.expression)
        or not symbols.isdisjoint(form.cells)
        or any(each.operation == "draw" for each in changes)
        or any(walls[name].confines for name in jump.change if name in walls)
    )


def _packed(rows: list[list[Any]], dtype: type) -> tuple[np.ndarray, np.ndarray]:
    """Rows of different lengths end to end, and where each starts."""
    starts = np.cumsum([0, *map(len, rows)], dtype=np.int64)
    return np.array([*(entry for row in rows for entry in row), 0], dtype), starts


def _row(table: str, row: Expression) -> AbstractContextManager[Expression]:
    """In a kernel: loop over the positions of one such row."""
    return span(element(f"{table} starts", row, INT), element(f"{table} starts", row + 1, INT))


class Network:
    """The jumps that tables can describe, as `members`; the others, as `direct`."""

    def __init__(self, form: Form) -> None:
        self._form, jumps = form, form.equations.jumps
        rates = {
            n: _abstracted(form.rates[n], form.cells)
            for n, jump in enumerate(jumps)
            if _fits_tables(jump, form)
        }
        rates = {
            n: rate for n, rate in rates.items() if len(rate.variables) + len(rate.constants) <= _MOST_SLOTS
        }
        self.templates = [
            each for each, _ in Counter(rate.template for rate in rates.values()).most_common(_MOST_TEMPLATES)
        ]
        self._kinds = {template: kind for kind, template in enumerate(self.templates)}
        self._rates = {number: rate for number, rate in rates.items() if rate.template in self._kinds}
        self.members = list(self._rates)
        self.direct = [number for number in range(len(jumps)) if number not in self._rates]
        self.variables = max((len(rate.variables) for rate in self._rates.values()), default=0)
        self.constants = max((len(rate.constants) for rate in self._rates.values()), default=0)
        self.depth = max(len(self.members) - 1, 1).bit_length()
        users = Counter(name for rate in self._rates.values() for name in rate.variables)
        affected = sum(users[name] for jump in jumps for name in jump.change) / len(jumps)
        # From this level up, it costs less to redo every sum once than some for each affected rate.
        self.climb = min(
            range(self.depth + 1), key=lambda level: affected * level + 2 ** (self.depth - level)
        )

    def _structure(self) -> dict[str, np.ndarray]:
        cells, jumps = self._form.cells, self._form.equations.jumps
        operands = np.zeros((len(self.members), 1 + self.variables), np.int64)
        users: dict[str, list[int]] = {}
        for leaf, rate in enumerate(self._rates.values()):
            operands[leaf, : 1 + len(rate.variables)] = (
                self._kinds[rate.template],
                *map(cells.__getitem__, rate.variables),
            )
            for name in rate.variables:
                users.setdefault(name, []).append(leaf)
        affected = [users.get(name, []) for name in cells]
        changed = [[cells[name] for name in jumps[number].change] for number in (*self.members, *self.direct)]
        return {
            "operands": operands,
            "rows": np.argsort([*self.members, *self.direct]).astype(np.int64),
            "members": np.array(self.members, np.int64),
            **dict(zip(("affected", "affected starts"), _packed(affected, np.int64), strict=True)),
            **dict(zip(("changed", "changed starts"), _packed(changed, np.int64), strict=True)),
        }

    def arguments(self, system: System) -> dict[str, np.ndarray]:
        """The tables, for these values of the parameters."""
        if self not in system.equations.cache:
            system.equations.cache[self] = self._structure()
        if self not in system.cache:
            system.cache[self] = {**system.equations.cache[self], **self._numbers(system)}
        return system.cache[self]

    def _numbers(self, system: System) -> dict[str, np.ndarray]:
        padding = [cast(0.0)] * self.constants
        constants = [
            each for rate in self._rates.values() for each in (rate.constants + padding)[: self.constants]
        ]
        changes = [pair for number in self.members for pair in system.equations.jumps[number].change.items()]
        numbers = graph.evaluate([*constants, *(term.expression for _, term in changes)], system.values())
        for (name, term), amount in zip(changes, numbers[len(constants) :], strict=True):
            if not np.isfinite(amount) or (name in system.discrete and amount != round(amount)):
                raise ModelError(f"{capitalised(term.label)} is {amount:g}, which {name!r} cannot take.")
        limits = np.array([system.ends.get(name, (-np.inf, np.inf)) for name in self._form.cells], float)
        counts = limits[: len(self._form.counts)]
        counts.clip(1 - FIRST_INEXACT_COUNT, FIRST_INEXACT_COUNT - 1, out=counts)
        return {
            "constants": np.array([*numbers[: len(constants)], 0.0], float),
            "amounts": np.array([*numbers[len(constants) :], 0.0], float),
            "limits": limits,
        }


class RateTree:
    """Inside a kernel: the members' rates, as the leaves of a binary tree of sums.

    Each sum is taken afresh from its two halves, so rounding errors do not build up over a run.
    """

    def __init__(self, path: Path, network: Network) -> None:
        self._path, self._network, self._leaves = path, network, 2**network.depth
        self._sums = Scratch(2 * self._leaves)
        with span(0, 2 * self._leaves) as position:
            self._sums[position] = 0.0

    def total(self) -> Expression:
        return self._sums[1]

    def _rate(self, leaf: Expression) -> Expression:
        network, row = self._network, leaf * (1 + self._network.variables)
        slots = {
            f"constant {n}": element("constants", leaf * network.constants + n)
            for n in range(network.constants)
        }
        for n in range(network.variables):
            slots[f"variable {n}"] = self._path.cells[element("operands", row + 1 + n, INT)]
        kind, options = element("operands", row, INT), graph.substitute(network.templates, slots)
        nodes = [each.operation for each in graph.walk(network.templates) if each.arguments]
        if len(nodes) <= _MOST_NODES_WITHOUT_BRANCHES and "call" not in nodes:
            rate = Variable(pick(kind, options))
        else:
            rate = Variable(0.0)
            for position, option in enumerate(options):
                with when(kind == position):
                    rate.value = option
        self._path.fail(~(rate.value >= 0), "rate")
        return rate.value

    def rebuild(self) -> None:
        with span(0, len(self._network.members)) as leaf:
            self._sums[self._leaves + leaf] = self._rate(leaf)
        self._sum_above(0)

    def _sum_above(self, level: int) -> None:
        with span((self._leaves >> level) - 1, 0, -1) as position:
            self._sums[position] = self._sums[2 * position] + self._sums[2 * position + 1]

    def update_after(self, jump: Expression) -> None:
        row = element("rows", jump, INT)
        with _row("changed", row) as change, _row("affected", element("changed", change, INT)) as entry:
            leaf = element("affected", entry, INT)
            position, value = leaf + self._leaves, self._rate(leaf)
            for _ in range(self._network.climb):
                self._sums[position] = value
                position, value = position >> 1, value + self._sums[position ^ 1]
            self._sums[position] = value
        self._sum_above(self._network.climb)

    def fire(self, target: Expression) -> Expression:
        """Make the jump whose share of the total holds the target, and return its number."""
        path, position = self._path, cast(1)
        for _ in range(self._network.depth):
            left, right = self._sums[2 * position], self._sums[2 * position + 1]
            beyond = (target >= left) & (right > 0)  # Rounding must never lead to a rate of 0.
            position, target = 2 * position + cast(beyond, INT), where(beyond, target - left, target)
        leaf = position - self._leaves
        number = cast(element("members", leaf, INT), FLOAT)
        with _row("changed", leaf) as entry:
            cell = element("changed", entry, INT)
            value = path.cells[cell] + element("amounts", entry)
            path.cells[cell] = value = snapped(value) if path.form.decimals.names else value
            path.fail(
                (value < element("limits", 2 * cell)) | (value > element("limits", 2 * cell + 1)),
                "outside after jump",
                number,
            )
        return number
