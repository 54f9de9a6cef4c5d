"""The transition probabilities of a jump process on whole numbers, from its master equation.

Each move gets a box of states round its two ends, wide enough that paths which leave it and still arrive do
not count. Uniformization only adds positive numbers, so even a very unlikely move keeps its precision.
"""

import math
from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from ergode.distributions import distribution_of
from ergode.engine import graph
from ergode.engine.expression import Expression, cast, symbol, where
from ergode.engine.functions import exp, total
from ergode.engine.native import native, native_with
from ergode.engine.runner import Runner
from ergode.fitting.transitions import Leap, Moves, NoDensityError, Part, Route, Setting

# For one likelihood: rates held in memory, and multiplications.
_MOST_RATES, _MOST_WORK = 3e7, 4e9
_WORK_PER_CHUNK = 1e6
_MOST_OUTCOMES = 500
# So many jumps at a time keep exp(-jumps) far from underflow.
_JUMPS_AT_ONCE = 500.0


@native_with(fastmath={"contract"})
def _uniformized(
    law: np.ndarray, shares: np.ndarray, offsets: np.ndarray, jumps: float, target: int
) -> np.ndarray:
    """The law after a Poisson number of steps. The last row of `shares` stays. A `target` of -1 is none."""
    size, weight, count = len(law), math.exp(-jumps), 0
    result, moved = weight * law, np.empty(len(law))
    while count < jumps or weight > max(1e-12 * result[target] if target >= 0 else 1e-25, 1e-290):
        stays = shares[-1]
        for state in range(size):
            moved[state] = stays[state] * law[state]
        for kind, offset in enumerate(offsets):
            low, high = max(0, -offset), max(min(size, size - offset), 0)
            share, source, sink = shares[kind, low:high], law[low:high], moved[low + offset :]
            for state in range(len(source)):
                sink[state] += share[state] * source[state]
        count += 1
        weight *= jumps / count
        for state in range(size):
            result[state] += weight * moved[state]
        law, moved = moved, law
    return result


@native
def _log_probability(
    rates: np.ndarray, offsets: np.ndarray, start: int, end: int, length: float, fastest: float
) -> float:
    """`rates` is by piece of time, kind of jump and state. The last kind is the total of all."""
    pieces, _, size = rates.shape
    law, result = np.zeros(size), 0.0
    law[start] = 1.0
    rounds = int(fastest * length / pieces / _JUMPS_AT_ONCE) + 1
    shares = np.empty(rates.shape[1:])
    for piece in range(pieces):
        for state in range(size):
            for kind in range(len(offsets)):
                shares[kind, state] = rates[piece, kind, state] / fastest
            shares[-1, state] = 1 - rates[piece, -1, state] / fastest
        for index in range(rounds):
            target = end if piece == pieces - 1 and index == rounds - 1 else -1
            law = _uniformized(law, shares, offsets, fastest * length / pieces / rounds, target)
            mass = law.sum()
            if mass == 0:
                return -np.inf
            result += math.log(mass)
            for state in range(size):
                law[state] /= mass
    return result + np.log(law[end])


@native
def _solve(
    rates: np.ndarray,
    edges: np.ndarray,
    offsets: np.ndarray,
    ends: np.ndarray,
    spans: np.ndarray,
    logs: np.ndarray,
) -> None:
    for move in range(len(logs)):
        box = rates[:, :, edges[move] : edges[move + 1]]
        logs[move] = _log_probability(
            box, offsets[move], ends[move, 0], ends[move, 1], spans[move, 0], spans[move, 1]
        )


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


class Counts(Route):
    """`level` widens the boxes, and shortens the pieces of time over which varying rates are held still."""

    name = "master equation"
    is_final = False

    def __init__(self, part: Part, moves: Moves, setting: Setting, level: int = 0) -> None:
        self.rows, self._part, self._moves, self._level = moves.rows, part, moves, level
        widest = abs(moves.end - moves.start).max(initial=0)
        outcomes = [each for leap in part.jumps for each in _outcomes(leap, part, setting, widest)]
        self._rates = [_within_walls(rate, change, part) for rate, change in outcomes]
        self._changes = np.array([change for _, change in outcomes])
        # Sizes too rare to be listed leave the box.
        self._total = total(
            self._rates if len(outcomes) == len(part.jumps) else (leap.rate for leap in part.jumps)
        )
        self._is_timed = "t" in graph.symbols_in(*self._rates)
        self._pieces = 2 ** (level + 1) if self._is_timed else 1
        table = np.vstack(
            [moves.start, moves.end, np.round(np.log(moves.length), 9), moves.time * self._is_timed]
        )
        _, firsts, self._copies = np.unique(table, axis=1, return_index=True, return_inverse=True)
        self._distinct = Moves(*(each.take(firsts, axis=-1) for each in moves))
        self._lay_out(setting)
        if np.nansum(self._costs(self._tabulated(setting))[1]) > _MOST_WORK:
            raise NoDensityError("too many jumps come between two rows to follow every way through them")

    def _evaluated(self, setting: Setting, states: np.ndarray, owners: np.ndarray, pieces: int) -> np.ndarray:
        """The rates, by piece of time, kind of jump and state."""
        time, moves = np.zeros(1), self._distinct
        if self._is_timed:
            time = moves.time[owners] + moves.length[owners] * ((np.arange(pieces) + 0.5) / pieces)[:, None]
        values = setting.values(time) | dict(zip(self._part.names, states, strict=True))
        rates = np.empty((len(time), len(self._rates) + 1, len(owners)))
        for kind, rate in enumerate(graph.evaluate([*self._rates, self._total], values)):
            rates[:, kind] = rate
        return rates

    def _lay_out(self, setting: Setting) -> None:
        moves, changes = self._distinct, self._changes
        everyone = np.arange(len(moves.rows))
        rates = np.fmax(
            *(self._evaluated(setting, each, everyone, 4).mean(axis=0) for each in (moves.start, moves.end))
        )
        spread = np.sqrt(np.square(changes).T @ np.nan_to_num(rates[:-1]).clip(0) * moves.length)
        turns = (changes.min(axis=0) < 0) & (changes.max(axis=0) > 0)
        margin = turns[:, None] * np.ceil(1.5**self._level * (2 * spread + 3 * abs(changes).clip(0, 2).max()))
        axes = _spanning(changes, np.argsort(turns, kind="stable").tolist())
        low = (np.minimum(moves.start, moves.end) - margin)[axes]
        widths = (np.maximum(moves.start, moves.end) + margin)[axes] - low + 1
        if not widths.prod(axis=0).sum() * (len(changes) + 1) * self._pieces < _MOST_RATES:
            raise NoDensityError("too many states lie between its rows")
        strides = np.cumprod(widths, axis=0) / widths
        self._edges = np.append(0, np.cumsum(widths.prod(axis=0))).astype(np.int64)
        self._offsets = np.ascontiguousarray((changes[:, axes] @ strides).T, np.int64)
        ends = [((each[axes] - low) * strides).sum(axis=0) for each in (moves.start, moves.end)]
        self._ends = np.ascontiguousarray(np.rint(ends).T, np.int64)
        self._explore(setting, axes, low, widths)

    def _explore(self, setting: Setting, axes: list[int], low: np.ndarray, widths: np.ndarray) -> None:
        """Find the states that each start leads to, since elsewhere a rate's formula may be negative."""
        moves, changes = self._distinct, self._changes
        self._states, owners = np.zeros((len(moves.start), self._edges[-1])), np.arange(len(moves.rows))
        self._open = np.zeros((len(changes) + 1, self._edges[-1]), bool)
        cells, states = self._edges[:-1] + self._ends[:, 0], moves.start
        while len(cells):
            self._states[:, cells], self._open[-1, cells] = states, True
            place = (states[axes] - low[:, owners]) + changes[:, axes, None]
            self._open[:-1, cells] = inside = ((place > -0.5) & (place < widths[:, owners] - 0.5)).all(axis=1)
            kinds, sources = np.nonzero(
                inside & (np.fmax.reduce(self._evaluated(setting, states, owners, 16))[:-1] > 0)
            )
            reached, firsts = np.unique(
                cells[sources] + self._offsets[owners[sources], kinds], return_index=True
            )
            new = firsts[fresh := ~self._open[-1, reached]]
            cells, owners = reached[fresh], owners[sources[new]]
            states = states[:, sources[new]] + changes[kinds[new]].T
        self._owners = np.repeat(np.arange(len(moves.rows)), np.diff(self._edges))
        last = self._edges[:-1] + self._ends[:, 1]
        self._arrives = self._open[-1, last] & (abs(self._states[:, last] - moves.end) < 1e-9).all(axis=0)

    def _tabulated(self, setting: Setting) -> np.ndarray:
        rates = self._evaluated(setting, self._states, self._owners, self._pieces)
        np.copyto(rates, 0.0, where=~self._open)
        return rates

    def _costs(self, rates: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For each move: the fastest rate, which is NaN if some rate is invalid, and the multiplications."""
        totals = np.where(rates.min(axis=(0, 1)) >= 0, rates[:, -1].max(axis=0), np.nan)
        fastest = np.maximum(np.maximum.reduceat(totals, self._edges[:-1]), 1e-200)
        steps = fastest * self._distinct.length + 20 * self._pieces
        return fastest, steps * np.diff(self._edges) * rates.shape[1]

    def log_densities(self, setting: Setting) -> np.ndarray:
        rates = self._tabulated(setting)
        fastest, costs = self._costs(rates)
        if not costs.sum() < 2 * _MOST_WORK:
            return np.where(np.isfinite(fastest), -np.inf if costs.sum() < np.inf else 0.0, np.nan)[
                self._copies
            ]
        spans, logs = np.column_stack([self._distinct.length, fastest]), np.empty(len(costs))

        def solve(first: int, last: int) -> Any:
            rest = (each[first:last] for each in (self._offsets, self._ends, spans, logs))
            _solve(rates, self._edges[first : last + 1], *rest)

        if costs.sum() < 2 * _WORK_PER_CHUNK:
            solve(0, len(logs))
        else:
            chunks = min(costs.sum() / _WORK_PER_CHUNK, 16)
            list(Runner(progress=False).map(solve, len(logs), math.ceil(len(logs) / chunks)))
        return np.where(self._arrives, logs, -np.inf)[self._copies]

    def refined(self, setting: Setting) -> Self | None:
        try:
            return type(self)(self._part, self._moves, setting, self._level + 1)
        except NoDensityError:
            return None
