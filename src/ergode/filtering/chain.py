"""Exact inference for a hidden chain. Arrays are `(state, row)`, so that lanes run along the rows.

A dense chain with one matrix goes through a recursion in plain probabilities, unrolled if it is small. That
gives up if a state becomes so unlikely that underflow could matter, and `chain_logs` takes over.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy import sparse

from ergode.chains import evolution
from ergode.chains.matrices import Matrix
from ergode.engine import graph
from ergode.engine.expression import FLOAT, INT, cast, element, where
from ergode.engine.functions import exp, maximum, multiply_add, total
from ergode.engine.kernel import Fault, Kernel
from ergode.engine.lanes import Buffer, Variable, across, argument, fail, span, when
from ergode.engine.runner import Runner, require_memory
from ergode.filtering import chain_logs
from ergode.filtering.chain_logs import Links, Transitions
from ergode.filtering.observations import Observations, Rows, distinct_gaps
from ergode.filtering.structure import hoist
from ergode.formulas.parameters import Parameters
from ergode.paths.kernels import cached

_MOST_UNROLLED_STATES, _WIDE_LANES = 16, 32
# A matrix is treated as dense if at least one entry in so many is stored.
_SPARSEST = 16
# While every state keeps this much probability, whatever underflows is negligible.
_LEAST_SAFE = 1e-120
_VALUES_A_CHUNK, _VALUES_A_TILE, _SHORTEST_TILE = 2**18, 2**13, 256


def _transitions(matrix: Matrix, law: np.ndarray, rows: Rows, discrete: bool) -> Transitions:
    """`law` holds at `rows.origin`."""
    size, which = len(law), np.empty(0, np.int64)
    if rows.times[0] > rows.origin:
        evolve = evolution.evolve_discrete if discrete else evolution.evolve_continuous
        law = evolve(matrix, law, (rows.times[:1] - rows.origin).astype(int if discrete else float))[0]
    if discrete and sparse.issparse(matrix):
        links = sparse.csr_array(matrix)
        return Transitions(
            law, Links(links.indptr.astype(int), links.indices.astype(int), links.data[None], which)
        )
    if discrete:
        values = np.array(matrix, order="C")
    else:
        gaps, later = distinct_gaps(np.diff(rows.times) if len(rows) > 1 else np.ones(1), rows.times[-1])
        require_memory(24.0 * len(gaps) * size**2, "Round the times, so that fewer gaps differ.")
        values = np.stack(
            [evolution.evolve_continuous(matrix, start, gaps) for start in np.eye(size)], axis=1
        )
        which = np.append(0, later) if len(gaps) > 1 else which
    pattern = size * np.arange(size + 1), np.tile(np.arange(size), size)
    return Transitions(law, Links(*pattern, values.reshape(-1, size**2), which))


@dataclass(frozen=True)
class ChainModel:
    """A chain and how it is seen. `matrix` is stochastic if it is `discrete`, and otherwise a generator."""

    matrix: Matrix
    start: np.ndarray
    discrete: bool
    observations: Observations
    parameters: Parameters

    def given(self, rows: Rows, runner: Runner) -> "HiddenChain":
        transitions = _transitions(self.matrix, self.start, rows, self.discrete)
        return HiddenChain(transitions, self.observations, self.parameters, rows, runner)


def _describe_densities(observations: Observations, parameters: Parameters) -> None:
    """Log densities, or with "scaled" the densities over each row's greatest, whose log goes to "peaks"."""
    table, stride, states = Buffer("table"), argument("stride", INT), argument("states", INT)
    with span(argument("first", INT), argument("last", INT), argument("tile", INT)) as first:
        last = where(
            first + argument("tile", INT) < argument("last", INT),
            first + argument("tile", INT),
            argument("last", INT),
        )
        with span(0, states) as state:
            (density,) = graph.substitute(
                [observations.log_density], {**parameters.loads(), "state": cast(state, FLOAT)}
            )
            hoist(density)
            with across(first, last) as row:
                (value,) = graph.substitute([density], observations.load(parameters, row))
                fail(~(value < np.inf), "density", row, state)
                table[row + state * stride] = value + where(row == 0, element("first logs", state), 0.0)
        with when(argument("scaled", INT) != 0), across(first, last) as row:
            peak = Variable(-np.inf)
            with span(0, states) as state:
                peak.value = maximum(peak.value, table[row + state * stride])
            Buffer("peaks")[row] = peak.value
            with span(0, states) as state:
                table[row + state * stride] = exp(table[row + state * stride] - peak.value)


@functools.cache
def _recursion(size: int) -> Kernel:
    """Multiply each row's densities by the law predicted for it, and normalise. "carry" holds that law."""

    def describe() -> None:
        stride, matrix, carry = argument("stride", INT), Buffer("matrix"), Buffer("carry")
        predicted = [Variable(carry[state], uniform=True) for state in range(size)]
        # Dividing one row late keeps the division off the critical path.
        scale = Variable(carry[size], uniform=True)
        with span(0, argument("count", INT)) as step:
            row = argument("first", INT) + step * argument("direction", INT)
            places = [row + state * stride for state in range(size)]
            joint = [
                each.value * (Buffer("table")[at] * scale.value)
                for each, at in zip(predicted, places, strict=True)
            ]
            Buffer("sums")[row] = mass = total(joint)
            scale.value, least = 1 / mass, cast(np.inf)
            for state, at in enumerate(places):
                Buffer("laws")[at] = joint[state] * scale.value
                chance = joint[0] * matrix[state]
                for source in range(1, size):
                    chance = multiply_add(joint[source], matrix[source * size + state], chance)
                predicted[state].value, least = chance, where(least < chance, least, chance)
            fail(~(least * scale.value > _LEAST_SAFE), "underflow")
        for state, each in enumerate([*predicted, scale]):
            carry[state] = each.value

    return Kernel(describe)


@functools.cache
def _wide_recursion() -> Kernel:
    """The same for any size, with lanes running along the states."""

    def describe() -> None:
        size, stride = argument("states", INT), argument("stride", INT)
        carry, joint = Buffer("carry"), Buffer("joint")
        scale = Variable(carry[size], uniform=True)
        with span(0, argument("count", INT), interruptible=True) as step:
            row = argument("first", INT) + step * argument("direction", INT)
            with across(0, size) as state:
                joint[state] = carry[state] * (Buffer("table")[row + state * stride] * scale.value)
            mass = Variable(0.0, uniform=True)
            with span(0, size) as source:
                mass.value += joint[source]
            scale.value = 1 / mass.value
            with across(0, size) as state:
                Buffer("laws")[row + state * stride], chance = joint[state] * scale.value, Variable(0.0)
                with span(0, size) as source:
                    chance.value = multiply_add(
                        joint[source], Buffer("matrix")[state + source * size], chance.value
                    )
                carry[state] = chance.value
                fail(~(chance.value * scale.value > _LEAST_SAFE), "underflow")
                with when(state == 0):
                    Buffer("sums")[row] = mass.value
        carry[size] = scale.value

    return Kernel(describe)


@dataclass(frozen=True)
class Posterior:
    """`terms` of the log-likelihood, the `laws`, and after smoothing the expected `counts` of each link."""

    terms: np.ndarray
    laws: np.ndarray
    counts: np.ndarray | None = None


@dataclass(frozen=True)
class HiddenChain:
    transitions: Transitions
    observations: Observations
    parameters: Parameters
    rows: Rows
    runner: Runner

    def filter(self) -> Posterior:
        if self._matrix is not None:
            with contextlib.suppress(Fault):
                table, peaks, sums = self._table(), np.empty(len(self.rows)), np.empty(len(self.rows))
                advance = self._recursion(self._matrix, table, table, sums, 1)
                # The others work ahead of this thread, which must keep its core.
                others = replace(self, runner=replace(self.runner, threads=max(self.runner.workers - 1, 1)))
                for first, last in others._fill(table, peaks):
                    advance(first, last)
                    peaks[first:last] += np.log(sums[first:last])
                return Posterior(peaks, table)
        logs = self.log_densities().T.copy()
        terms = chain_logs.forward(self.transitions, logs)
        return Posterior(terms, np.exp(logs, out=logs).T)

    def smooth(self) -> Posterior:
        """If a row is impossible, only the terms mean anything."""
        if self._matrix is not None:
            with contextlib.suppress(Fault):
                return self._smooth_quickly(self._matrix)
        densities = self.log_densities().T.copy()
        laws = densities.copy()
        terms = chain_logs.forward(self.transitions, laws)
        counts = chain_logs.backward(self.transitions, densities, laws) if np.isfinite(terms[-1]) else None
        return Posterior(terms, laws.T, counts)

    def most_likely(self) -> np.ndarray:
        return chain_logs.most_likely(self.transitions, self.log_densities().T.copy())

    def log_densities(self) -> np.ndarray:
        """Of each row in each state. The first row's include the logarithm of its law."""
        table = self._table()
        list(self._fill(table, None))
        return table

    def summed(self, work: Callable[[int, int], Any], count: int) -> Any:
        """Add `work` up over stretches of rows that stay in cache."""
        size = len(self.transitions.first)
        tile = _VALUES_A_CHUNK // max(size, 4) ** 2  # Too short for BLAS to start threads of its own.
        if tile < _SHORTEST_TILE:  # Such matrices are worth BLAS's threads, which ours would only disturb.
            tile = max(_VALUES_A_CHUNK // size, _SHORTEST_TILE)
            return sum(work(first, min(first + tile, count)) for first in range(0, count, tile))

        def tiles(first: int, last: int) -> Any:
            return sum(work(start, min(start + tile, last)) for start in range(first, last, tile))

        return sum(self._map(tiles, count))

    @functools.cached_property
    def _matrix(self) -> np.ndarray | None:
        size, links = len(self.transitions.first), self.transitions.links
        if size**2 > _SPARSEST * len(links.targets) or len(links.which):
            return None
        matrix = np.zeros((size, size))
        matrix[self.transitions.sources, links.targets] = links.values[0]
        return matrix

    def _table(self) -> np.ndarray:
        shape = len(self.transitions.first), len(self.rows)
        require_memory(16.0 * shape[0] * shape[1], "Filter the rows in parts, with after=.")
        return np.empty(shape)

    def _map(self, work: Callable[[int, int], object], count: int, chunk: int = 0) -> Iterator:
        size = len(self.transitions.first)
        if size * len(self.rows) > _VALUES_A_CHUNK and self.observations.tier != "interpreter":
            return self.runner.map(work, count, chunk or max(_VALUES_A_CHUNK // size, 16))
        return iter([work(0, count)])

    def _fill(self, table: np.ndarray, peaks: np.ndarray | None) -> Iterator[tuple[int, int]]:
        """Compute the densities, and yield each stretch of rows when it is ready."""
        observations, parameters, size = self.observations, self.parameters, len(table)
        kernel = cached(
            observations.cache,
            "densities",
            lambda: Kernel(lambda: _describe_densities(observations, parameters)),
        )
        tile = 2**13 if observations.tier == "interpreter" else max(_VALUES_A_TILE // size // 16, 4) * 16
        arguments = {**parameters.buffers, **self.rows.buffers, "table": table, "tile": tile, "states": size}
        arguments |= {
            "stride": len(self.rows),
            "scaled": peaks is not None,
            "peaks": table if peaks is None else peaks,
        }
        with np.errstate(divide="ignore"):
            arguments["first logs"] = np.log(self.transitions.first)

        def fill(first: int, last: int) -> tuple[int, int]:
            try:
                kernel.launch({**arguments, "first": first, "last": last}, max(last - first, 16))
            except Fault as fault:
                raise observations.error(
                    parameters, self.rows, int(fault.values[0]), {"state": fault.values[1]}
                ) from None
            return first, last

        return self._map(fill, len(self.rows))

    def _recursion(
        self, matrix: np.ndarray, table: np.ndarray, laws: np.ndarray, sums: np.ndarray, direction: int
    ) -> Callable[[int, int], None]:
        size = len(matrix)
        arguments = {"matrix": matrix, "table": table, "laws": laws, "sums": sums, "direction": direction}
        arguments |= {
            "stride": len(self.rows),
            "carry": np.ones(size + 1),
            "joint": np.empty(size),
            "states": size,
        }
        kernel, width = (
            (_recursion(size), 1) if size <= _MOST_UNROLLED_STATES else (_wide_recursion(), _WIDE_LANES)
        )

        def advance(first: int, last: int) -> None:
            start = first if direction > 0 else len(self.rows) - 1 - first
            kernel.launch({**arguments, "first": start, "count": last - first}, size, width)

        return advance

    def _smooth_quickly(self, matrix: np.ndarray) -> Posterior:
        count = len(self.rows)
        table, laws, futures = self._table(), self._table(), self._table()
        peaks, sums = np.empty(count), np.empty((2, count))
        list(self._fill(table, peaks))
        passes = [
            (self._recursion(matrix, table, laws, sums[0], 1), count),
            (self._recursion(matrix.T.copy(), table, futures, sums[1], -1), count - 1),
        ]
        list(self._map(lambda first, last: [advance(0, rows) for advance, rows in passes[first:last]], 2, 1))

        def combine(first: int, last: int) -> np.ndarray:
            now, later = laws[:, first:last], futures[:, first + 1 : last + 1]
            ahead = matrix @ later
            now *= 1 / np.einsum("st,st->t", now, ahead)
            pairs = now @ later.T
            now *= ahead
            return pairs

        counts = matrix * self.summed(combine, count - 1)
        used = counts[self.transitions.sources, self.transitions.links.targets]
        return Posterior(np.add(peaks, np.log(sums[0]), out=peaks), laws, used[None])
