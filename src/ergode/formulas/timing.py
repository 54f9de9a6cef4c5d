"""Where formulas change abruptly or quickly in time, so that no solver steps over it."""

from collections.abc import Iterable, Sequence

import numpy as np

from ergode.engine import graph, intervals, operations
from ergode.engine.expression import Expression, symbol
from ergode.engine.functions import floor
from ergode.errors import ModelError
from ergode.formulas.system import System

MOST_SWITCHES = 2_000_000
_SCAN_INTERVALS = 2**14
_UNRESOLVED_SHARE = 0.003
_STAIRS = frozenset({"floor", "ceil", "trunc", "rint", "floor_divide"})


def clock_only(roots: Iterable[Expression], variables: Iterable[str]) -> list[Expression]:
    """The nodes that depend on time, and on no variable and no draw."""
    variables, tainted = set(variables), set()
    timed: dict[Expression, None] = {}
    for each in graph.walk(roots):
        is_variable = each.operation == "symbol" and each.payload in variables
        if is_variable or each.operation == "draw" or any(part in tainted for part in each.arguments):
            tainted.add(each)
        elif each is symbol("t") or any(part in timed for part in each.arguments):
            timed[each] = None
    return list(timed)


def switches_in(roots: Iterable[Expression], variables: Iterable[str]) -> list[Expression]:
    """The comparisons and stairs that depend on time alone: each is constant between its switches."""
    found = []
    for each in clock_only(roots, variables):
        if each.operation in ("remainder", "fmod"):
            found.append(floor(each.arguments[0] / each.arguments[1]))
        elif each.operation in _STAIRS or (
            each.operation in operations.COMPARISONS and len({*each.arguments}) > 1
        ):
            found.append(each)
    return found


def switch_times(system: System, switches: Sequence[Expression], edges: np.ndarray) -> np.ndarray:
    """The first instant of each new value of these switches. Tables must be straight between the edges."""
    found = [np.empty(0)]
    for switch in switches:
        try:
            sure = intervals.bounds([switch], "t", symbol("low t"), symbol("high t"))[0]
            grid = edges
        except intervals.UnboundedError:  # Then only what a fine scan can see.
            sure = tuple(graph.substitute([switch], {"t": symbol(end)})[0] for end in ("low t", "high t"))  # type: ignore[assignment]
            grid = np.union1d(edges, np.linspace(edges[0], edges[-1], _SCAN_INTERVALS + 1))
        found.append(_bisect(system, switch, sure, grid))
    return np.concatenate(found)


def _bisect(
    system: System, switch: Expression, bounds: Sequence[Expression], edges: np.ndarray
) -> np.ndarray:
    low, high, found = edges[:-1], edges[1:], [np.empty(0)]
    floor_width, rounds = (edges[-1] - edges[0]) * 1e-17, 0
    while len(low):
        values = {**system.values(low), "low t": low, "high t": high}
        least, most = (np.broadcast_to(each, low.shape) for each in graph.evaluate(bounds, values))
        doubtful = (least != most) & (least == least)
        middle = low + (high - low) / 2
        last = (middle <= low) | (middle >= high) | (high - low <= floor_width)
        # Loose bounds can keep a stretch in doubt for ever, as where a curve only touches a level.
        crowded = (rounds := rounds + 1) > 16 and doubtful.sum() > _SCAN_INTERVALS
        if crowded or last.any():
            before, after = (graph.evaluate([switch], {**values, "t": end})[0] for end in (low, high))
            doubtful &= (before != after) | ~(last | (crowded and rounds > 22))
        found.append(high[doubtful & last])
        going = doubtful & ~last
        if going.sum() > MOST_SWITCHES and rounds > 22:
            raise ModelError(f"A formula switches more than {MOST_SWITCHES:,} times. Shorten the run.")
        low, high = np.concatenate([low[going], middle[going]]), np.concatenate([middle[going], high[going]])
    return np.concatenate(found)


def break_times(system: System, start: float, end: float, also: Sequence[Expression] = ()) -> np.ndarray:
    """Every time in [start, end] at which an event is due, a table has a row or a formula switches.

    `also` adds formulas that are not part of the model. An event at `start` counts only if that is 0.
    """
    equations, knots = system.equations, system.parameters.knots(start, end)
    events = np.concatenate([[], *system.event_times])
    found = [knots, events[((events > start) | (start == 0)) & (events <= end)]]
    key = ("switches", frozenset(also))
    if key not in equations.cache:
        conditions = [term.value for term in equations.conditions]
        equations.cache[key] = switches_in([*equations.dynamics, *conditions, *also], equations.variables)
    if equations.cache[key] and end > start:
        found.append(switch_times(system, equations.cache[key], np.union1d(knots, [start, end])))
    return np.unique(np.concatenate(found))


def resolving_step(
    system: System, breaks: np.ndarray, end: float, also: Sequence[Expression] = (), since: float = 0.0
) -> float:
    """A step short enough not to miss any feature in time of the drift, the noise, the rates or `also`."""
    equations, roots = system.equations, [*system.equations.dynamics, *also]
    timed = set(clock_only(roots, equations.variables))
    users = [each for each in graph.walk(roots) if each not in timed]
    signals = {part for each in users for part in each.arguments if part in timed} | (timed & {*roots})
    # An opaque function of both time and state can be scanned only at a few states.
    outputs = (each for each in graph.walk(equations.dynamics) if each.operation == "output")
    signals |= {each for each in outputs if each not in timed and "t" in graph.symbols_in(each)}
    signals = {each for each in signals if each.operation not in ("symbol", "call")}
    if not signals or end <= since:
        return np.inf
    grid = since + (np.arange(_SCAN_INTERVALS + 1) + 0.5) * ((end - since) / (_SCAN_INTERVALS + 1))
    scans = []
    for shift in (0, 1):  # A start at 0 would hide whatever it multiplies.
        state = {name: equations.scope.examples.values[name] + shift for name in equations.variables}
        found = graph.evaluate(signals, {**system.values(grid), **state})
        scans += [np.broadcast_to(each, grid.shape).astype(float) for each in found]
    beside_breaks = np.clip(np.searchsorted(grid, breaks)[:, None] + [-1, 0], 0, _SCAN_INTERVALS).ravel()
    return (end - since) / max(_intervals_needed(scan, beside_breaks) for scan in scans)


def _intervals_needed(scan: np.ndarray, anchors: np.ndarray) -> int:
    """How many straight pieces, cut also at the anchors, follow a signal closely."""
    scan, positions = np.where(np.abs(scan) < 1e300, scan, 0.0), np.arange(len(scan))
    allowed = _UNRESOLVED_SHARE * np.abs(scan - np.median(scan)).sum() + 1e-9 * np.abs(scan).sum()
    count = 1
    while count < _SCAN_INTERVALS:
        nodes = np.union1d(positions[:: _SCAN_INTERVALS // count], anchors)
        if np.abs(np.interp(positions, nodes, scan[nodes]) - scan).sum() <= allowed:
            break
        count *= 2
    return count
