"""The transition probabilities of a jump process on whole numbers, from its master equation.

Moves with one start and length share a box of states round their ends, wide enough that paths which leave it
and still arrive do not count. Uniformization only adds positive numbers, so even a very unlikely move keeps
its precision.
"""

import contextlib
import copy
import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any, Self

import numpy as np

from ergode.distributions import distribution_of
from ergode.engine import graph
from ergode.engine.expression import INT, Expression, cast, element, symbol, where
from ergode.engine.functions import exp, log, maximum, minimum, multiply_add, total
from ergode.engine.kernel import Kernel
from ergode.engine.lanes import Buffer, Variable, across, argument, masked, repeat, span, when
from ergode.engine.runner import Runner
from ergode.filtering.structure import Prepared
from ergode.fitting.guess import Moments
from ergode.fitting.transitions import Leap, Moves, NoDensityError, Part, Route, Setting

# For one likelihood: rates held in memory, and multiplications.
_MOST_RATES, _MOST_WORK = 3e7, 4e9
_WORK_PER_CHUNK = 3e6
_MOST_OUTCOMES = 500
# Below this, a search is cheap enough without a sketch.
_WORK_WORTH_A_SKETCH = 2e6
# Vectors of states are padded to a multiple of this, since masks are dear without AVX-512.
_LANES = 16


@contextlib.contextmanager
def _padded(start: Any, stop: Expression) -> Iterator[Expression]:
    """`across`, up to the next multiple of `_LANES`."""
    with span(start, stop, _LANES) as first, across(0, _LANES) as lane:
        yield lane + first


def _describe_piece(move: Expression, piece: Expression, size: Expression) -> None:
    """Carry the law in "mixed" over one piece of time: a Poisson mixture of a stochastic matrix's powers.

    "laws" has two vectors, each with "padding" zeros round it. Row k of "shares" is the chance of arriving
    by jump k, and the last that of staying. The last piece mixes only the states that were seen.
    """
    laws, mixed, shares, kinds = Buffer("laws"), Buffer("mixed"), Buffer("shares"), argument("kinds", INT)
    padding, fastest, base = argument("padding", INT), element("fastest", move), element("edges", move, INT)
    lowest, highest = (element("ends", 3 * move + side, INT) for side in (1, 2))
    jumps, is_last = (
        fastest * element("lengths", move) / argument("pieces", INT),
        piece + 1 == argument("pieces", INT),
    )
    here, there = Variable(padding, uniform=True), Variable(2 * padding + size, uniform=True)
    count, log_weight, weight = (Variable(each, uniform=True) for each in (0.0, -jumps, exp(-jumps)))
    with _padded(0, size) as state:
        laws[state + padding] = start = mixed[state + base]
        mixed[state + base] = start * weight.value

    def goes_on() -> Expression:
        negligible = maximum(
            where(is_last, 1e-12 * minimum(mixed[base + lowest], mixed[base + highest]), 1e-25), 1e-290
        )
        return (count.value < jumps) | (weight.value > negligible)

    with repeat(goes_on):
        source, sink = here.value, there.value
        with _padded(0, size) as state:
            chance = Variable(shares[state + kinds * size] * laws[state + source])
            with span(0, kinds) as kind:
                before = laws[state + (source - element("offsets", move * kinds + kind, INT))]
                chance.value = multiply_add(shares[state + kind * size], before, chance.value)
            # Far smaller numbers would be denormal, and slow.
            laws[state + sink] = where(chance.value > 1e-290, chance.value, 0.0)
        count.value += 1
        here.value, there.value, weight.value = sink, source, weight.value * (jumps / count.value)
        with when((weight.value < 1e-280) & (count.value < jumps), rare=True):  # It has underflowed.
            log_weight.value += log(jumps / count.value)
            weight.value = exp(log_weight.value)
        with _padded(where(is_last, lowest & -_LANES, 0), where(is_last, highest + 1, size)) as state:
            mixed[state + base] = multiply_add(weight.value, laws[state + sink], mixed[state + base])


def _describe_moves() -> None:
    """The laws in some boxes. "rates" is by piece of time, kind of jump and state, the total last."""
    kinds, states = argument("kinds", INT), argument("states", INT)
    with span(argument("first", INT), argument("last", INT)) as move:
        base = element("edges", move, INT)
        size, scale = element("edges", move + 1, INT) - base, 1 / element("fastest", move)
        with across(0, 2 * size + 3 * argument("padding", INT)) as place:
            Buffer("laws")[place] = 0.0
        with _padded(0, size) as state:
            Buffer("mixed")[state + base] = where(state == element("ends", 3 * move, INT), 1.0, 0.0)
        with span(0, argument("pieces", INT)) as piece:
            first = base + piece * (kinds + 1) * states
            with _padded(0, size) as state:
                Buffer("shares")[state + kinds * size] = (
                    1 - Buffer("rates")[state + (first + kinds * states)] * scale
                )
                with span(0, kinds) as kind:
                    offset, rate = element("offsets", move * kinds + kind, INT), Variable(0.0)
                    with masked((state >= offset) & (state < size + offset)):
                        rate.value = Buffer("rates")[state + (first + kind * states - offset)]
                    Buffer("shares")[state + kind * size] = rate.value * scale
            _describe_piece(move, piece, size)


@functools.cache
def _kernel() -> Kernel:
    return Kernel(_describe_moves)


def _outcomes(leap: Leap, part: Part, setting: Setting, widest: float) -> list[tuple[Expression, np.ndarray]]:
    """Each change that the jump can make, with its rate."""
    draws = [each for each in graph.walk(leap.changes) if each.operation == "draw"]
    if graph.symbols_in(*leap.changes) & {*part.names, "t"} or len(draws) > 1:
        raise NoDensityError(f"the size of {leap.label} depends on the state, the time or several draws")
    found = [(leap.rate, leap.changes)]
    if draws:
        law = distribution_of(draws[0])
        numeric = draws[0].payload.recipe.assemble(iter(setting.numbers(draws[0].arguments)))
        low, high = numeric.ppf(1e-12), min(max(numeric.ppf(1 - 1e-9), widest), numeric.support()[1])
        if not (law.is_whole and high - low < _MOST_OUTCOMES):
            raise NoDensityError(f"{leap.label} has too many sizes, and no noise blurs them")
        found = [
            (
                leap.rate * exp(law.logpdf(cast(value))),
                graph.rewrite(leap.changes, {draws[0]: cast(value)}.get),
            )
            for value in np.arange(low, high + 1)
        ]
    outcomes = [(rate, setting.numbers(changes)) for rate, changes in found]
    if any((change % 1).any() for _, change in outcomes):
        raise NoDensityError(f"{leap.label} is not by whole numbers", "Count in units of its size.")
    return outcomes


def _within_walls(rate: Expression, change: np.ndarray, part: Part) -> Expression:
    for name, step in zip(part.names, change, strict=True):
        if step and name in part.walls and (walls := part.walls[name]).confines:
            if walls.wraps or abs(change).sum() > 1:
                raise NoDensityError(f"jumps of {name!r} wrap round, or are cut short by a wall")
            rate = where(walls.excludes(symbol(name) + step), 0.0, rate)
    return rate


def _spanning(changes: np.ndarray, order: Sequence[int]) -> list[int]:
    """Variables whose changes tell those of all the others."""
    chosen: list[int] = []
    for axis in order:
        chosen += [axis] * int(np.linalg.matrix_rank(changes[:, [*chosen, axis]]) > len(chosen))
    return chosen


@functools.cache
def _middles(pieces: int) -> np.ndarray:
    return (np.arange(pieces) + 0.5) / pieces


class Counts(Route):
    """Refining widens the boxes, and shortens the pieces of time over which varying rates are held."""

    name = "master equation"
    is_final = False

    def __init__(self, part: Part, moves: Moves, setting: Setting) -> None:
        self.rows, self._part, self._moves, self._level = moves.rows, part, moves, 0
        widest = abs(moves.end - moves.start).max(initial=0)
        outcomes = [each for leap in part.jumps for each in _outcomes(leap, part, setting, widest)]
        self._rates = [_within_walls(rate, change, part) for rate, change in outcomes]
        self._changes = np.array([change for _, change in outcomes])
        # Sizes too rare to be listed leave the box.
        everything = total(
            self._rates if len(outcomes) == len(part.jumps) else (leap.rate for leap in part.jumps)
        )
        self._formulas = Prepared([*self._rates, everything])
        self._is_timed = "t" in graph.symbols_in(*self._rates)
        keys = np.vstack([moves.start, np.round(np.log(moves.length), 9), moves.time * self._is_timed])
        self._order, self._boxes = np.lexsort(keys), np.empty(len(moves.rows), np.int64)
        is_new = np.diff(keys[:, self._order], prepend=np.nan).any(axis=0)
        self._firsts, self._boxes[self._order] = np.flatnonzero(is_new), is_new.cumsum() - 1
        self._distinct = moves.among(self._order[self._firsts])
        self.sketch = (
            Moments(part, moves, halfway=True) if self._prepare(setting) > _WORK_WORTH_A_SKETCH else None
        )

    def _prepare(self, setting: Setting) -> float:
        """Gives the work of one likelihood."""
        self._pieces = 2 ** (self._level + 1) if self._is_timed else 1
        self._lay_out(setting)
        if (work := np.nansum(self._costs(self._tabulated(setting))[1])) > _MOST_WORK:
            raise NoDensityError("too many jumps come between two rows to follow every way through them")
        return work

    def _evaluated(
        self, setting: Setting, states: np.ndarray, owners: np.ndarray, shares: np.ndarray
    ) -> np.ndarray:
        """The rates, by share of the move's time, kind of jump and state."""
        time, moves = np.zeros(1), self._distinct
        if self._is_timed:
            time = moves.time[owners] + moves.length[owners] * shares[:, None]
        values = setting.values(time) | dict(zip(self._part.names, states, strict=True))
        rates = np.empty((len(time), len(self._rates) + 1, len(owners)))
        for kind, rate in enumerate(self._formulas(values)):
            rates[:, kind] = rate
        return rates

    def _extremes(self, values: np.ndarray) -> list[np.ndarray]:
        """From a value for each move to the least and the greatest in each box."""
        return [
            each.reduceat(values[..., self._order], self._firsts, axis=-1)
            for each in (np.minimum, np.maximum)
        ]

    def _lay_out(self, setting: Setting) -> None:
        moves, changes = self._distinct, self._changes
        everyone, corners = np.arange(len(moves.rows)), [moves.start, *self._extremes(self._moves.end)]
        rates = np.fmax.reduce(
            [self._evaluated(setting, each, everyone, _middles(4)).mean(axis=0) for each in corners]
        )
        spread = np.sqrt(np.square(changes).T @ np.nan_to_num(rates[:-1]).clip(0) * moves.length)
        turns = (changes.min(axis=0) < 0) & (changes.max(axis=0) > 0)
        margin = turns[:, None] * np.ceil(1.5**self._level * (2 * spread + 3 * abs(changes).clip(0, 2).max()))
        axes = _spanning(changes, np.argsort(turns, kind="stable").tolist())
        low = (np.min(corners, axis=0) - margin)[axes]
        widths = (np.max(corners, axis=0) + margin)[axes] - low + 1
        if not widths.prod(axis=0).sum() * (len(changes) + 1) * self._pieces < _MOST_RATES:
            raise NoDensityError("too many states lie between its rows")
        strides = np.cumprod(widths, axis=0) / widths
        self._edges = np.append(0, np.cumsum(np.ceil(widths.prod(axis=0) / _LANES) * _LANES)).astype(np.int64)
        self._offsets = np.ascontiguousarray((changes[:, axes] @ strides).T, np.int64)
        self._sizes, self._padding = np.diff(self._edges), int(abs(self._offsets).max(initial=0))
        starts = ((moves.start[axes] - low) * strides).sum(axis=0)
        ends = ((self._moves.end[axes] - low[:, self._boxes]) * strides[:, self._boxes]).sum(axis=0)
        self._ends = np.rint(np.column_stack([starts, *self._extremes(ends)])).astype(np.int64)
        self._targets = self._edges[self._boxes] + np.rint(ends).astype(np.int64)
        self._explore(setting, self._fill(axes, low, widths, strides))

    def _fill(self, axes: list[int], low: np.ndarray, widths: np.ndarray, strides: np.ndarray) -> np.ndarray:
        """Give each cell its state. The result says which jumps from each stay within its box."""
        start, changes = self._distinct.start, self._changes
        self._owners = owners = np.repeat(np.arange(start.shape[1]), self._sizes)
        numbers, widths = np.arange(len(owners)) - self._edges[owners], widths[:, owners]
        place, is_used = numbers // strides[:, owners] % widths, numbers < widths.prod(axis=0)
        all_axes = np.linalg.lstsq(changes[:, axes], changes)[0].T
        self._states = start[:, owners] + np.rint(all_axes @ (place + (low - start[axes])[:, owners]))
        landings = (place + change[axes, None] for change in changes)
        return np.array([((each >= 0) & (each < widths)).all(axis=0) & is_used for each in landings])

    def _explore(self, setting: Setting, inside: np.ndarray) -> None:
        """Find the states that each start leads to, since elsewhere a rate's formula may be negative."""
        ways, reached = np.zeros_like(inside), np.zeros(len(self._owners), bool)
        for share in _middles(16 if self._is_timed else 1)[:, None]:
            ways |= inside & (self._evaluated(setting, self._states, self._owners, share)[0, :-1] > 0)
        cells, places = self._edges[:-1] + self._ends[:, 0], np.empty(len(reached), np.int64)
        while len(cells):
            reached[cells] = True
            cells = (cells + ways[:, cells] * self._offsets[self._owners[cells]].T).ravel()
            places[cells] = order = np.arange(len(cells))  # One place survives for each cell, with no sort.
            cells = cells[(places[cells] == order) & ~reached[cells]]
        self._closed = ~np.vstack([inside & reached, reached])
        misses = abs(self._states[:, self._targets] - self._moves.end)
        self._arrives = reached[self._targets] & (misses < 1e-9).all(axis=0)

    def _tabulated(self, setting: Setting) -> np.ndarray:
        rates = self._evaluated(setting, self._states, self._owners, _middles(self._pieces))
        np.copyto(rates, 0.0, where=self._closed)
        return rates

    def _costs(self, rates: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For each box: the fastest rate, which is NaN if some rate is invalid, and the multiplications."""
        totals = np.where(rates.min(axis=(0, 1)) >= 0, rates[:, -1].max(axis=0), np.nan)
        fastest = np.maximum(np.maximum.reduceat(totals, self._edges[:-1]), 1e-200)
        steps = fastest * self._distinct.length + 20 * self._pieces
        return fastest, steps * self._sizes * rates.shape[1]

    def log_densities(self, setting: Setting) -> np.ndarray:
        rates = self._tabulated(setting)
        fastest, costs = self._costs(rates)
        if not (work := costs.sum()) < 2 * _MOST_WORK:
            return np.where(np.isfinite(fastest), -np.inf if work < np.inf else 0.0, np.nan)[self._boxes]
        mixed, sizes, padding = np.empty(self._edges[-1]), self._sizes, self._padding
        arguments: dict[str, Any] = {"rates": rates, "fastest": fastest, "mixed": mixed}
        arguments |= {"lengths": self._distinct.length}
        arguments |= {"edges": self._edges, "offsets": self._offsets, "ends": self._ends, "padding": padding}
        arguments |= {"pieces": len(rates), "kinds": len(self._changes), "states": rates.shape[2]}

        def solve(first: int, last: int) -> None:
            size = sizes[first:last].max()
            room = {"laws": 2 * size + 3 * padding, "shares": size * rates.shape[1]}
            own = {name: np.empty(length) for name, length in room.items()} | {"first": first, "last": last}
            _kernel().launch(arguments | own, size, _LANES)

        if work < 2 * _WORK_PER_CHUNK:
            solve(0, len(sizes))
        else:
            chunks = min(work / _WORK_PER_CHUNK, 16)
            list(Runner(progress=False).map(solve, len(sizes), math.ceil(len(sizes) / chunks)))
        return np.where(self._arrives, np.log(mixed[self._targets]), -np.inf)

    def refined(self, setting: Setting) -> Self | None:
        finer = copy.copy(self)
        finer._level += 1
        try:
            finer._prepare(setting)
        except NoDensityError:
            return None
        return finer
