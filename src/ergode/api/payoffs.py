"""The formula of an expectation, evaluated on the ends of paths, less any control variates."""

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from ergode.engine import arrays, graph
from ergode.engine.expression import BOOL, INT, Expression, cast, element, symbol
from ergode.engine.functions import all_of, isfinite
from ergode.engine.kernel import Fault, Kernel
from ergode.engine.lanes import Buffer, across, argument, fail
from ergode.errors import ModelError, SimulationError
from ergode.formulas.examples import Examples
from ergode.formulas.scope import Scope

# Each variable over the paths, and the parameters, by the names of their symbols and buffers.
Ends = dict[str, Any]

_MOST_VARIABLES_SHOWN = 8


def with_stopping(scope: Scope) -> Scope:
    """A scope in which formulas may also take `stopped` and `stop_time`."""
    for name in {"stopped", "stop_time"} & scope.values.keys():
        raise ModelError(f"With until, the name {name!r} is needed for the formula. Rename the model's own.")
    names = {**scope.values, "stopped": symbol("stopped") != 0, "stop_time": symbol("stop_time")}
    values = {**scope.examples.values, "stopped": 0.0, "stop_time": 1.0}
    examples = Examples(values, [name for name in scope.values if name in values and name not in scope.whole])
    extended = Scope(names, examples, scope.whole)
    extended.lets = scope.lets
    return extended


def stopping(stop_times: np.ndarray, time: float) -> Ends:
    """A path that has not stopped is cut off at `time`, so that no NaN spoils `stopped * stop_time`."""
    clocks = np.fmin(stop_times, time)
    return {"stopped": ~np.isnan(stop_times), "stop_time": clocks, "t": clocks}


class _Formulas(NamedTuple):
    """The symbols in `varying` have a value for each path. As a key, it compares expressions by identity."""

    roots: tuple[Expression, ...]
    varying: frozenset[str]


@functools.lru_cache(maxsize=64)
def _kernel(formulas: _Formulas) -> Kernel:
    def describe() -> None:
        count = argument("all paths", INT)
        with across(0, count) as path:
            known = {
                name: Buffer(f"symbol {name}")[path]
                if name in formulas.varying
                else element(f"symbol {name}", 0)
                for name in sorted(graph.symbols_in(*formulas.roots))
            }
            values = graph.substitute(formulas.roots, known)
            fail(~all_of(map(isfinite, values)), "not finite", path)
            for row, value in enumerate(values):
                Buffer("all values")[path + row * count] = value

    return Kernel(describe)


class Payoff:
    """`controls` maps formulas to their known means, which may be formulas of the parameters."""

    def __init__(self, formula: Any, controls: Any, scope: Scope, variables: list[str]) -> None:
        self._variables = variables
        self._terms = [scope.drawn(formula, "the formula", random=False)]
        self.shape: tuple[int, ...] = getattr(self._terms[0].value, "shape", ())
        self.roots = list(arrays.plain(self._terms[0].expression).flat)
        self._size = len(self.roots)
        if not self._size:
            raise ModelError("The formula is an empty array.")
        if controls is not None and not isinstance(controls, Mapping):
            raise ValueError(
                f"controls must map formulas to their known means, as {{'x': 0.0}} does, not {controls!r}."
            )
        for control, mean in (controls or {}).items():
            term, known = scope.scalar(control, "a control"), scope.scalar(mean, "a control's mean")
            if moving := graph.symbols_in(known.expression) & {*variables, "stopped", "stop_time"}:
                raise ModelError(f"A control's mean must be a constant, but uses {min(moving)!r}.")
            self._terms.append(term)
            self.roots.append(term.expression - known.expression)
        self.has_controls = len(self.roots) > self._size
        self._weights: np.ndarray | None = None
        self._kernels: dict[frozenset[str], Kernel] = {}
        self.names = graph.symbols_in(*self.roots)
        is_condition = all(cast(each).kind is BOOL for each in arrays.plain(self._terms[0].value).flat)
        self.reach = float(is_condition and not self.has_controls)

    def fit_controls(self, ends: Ends, count: int) -> None:
        """Regress on the controls. These paths must not be used again, or the estimate would be biased."""
        columns = self._columns(ends, count)
        columns -= columns.mean(axis=1, keepdims=True)
        controls = columns[self._size :]
        scales = np.where(controls.any(axis=1), abs(controls).max(axis=1), 1.0)[:, None]
        self._weights = (np.linalg.lstsq((controls / scales).T, columns[: self._size].T)[0] / scales).T

    def __call__(self, ends: Ends, count: int) -> np.ndarray:
        """(component, path)."""
        columns = self._columns(ends, count)
        if self._weights is None:
            return columns
        return columns[: self._size] - np.einsum("ij,jk->ik", self._weights, columns[self._size :])

    def _columns(self, ends: Ends, count: int) -> np.ndarray:
        columns = np.empty((len(self.roots), count))
        varying = frozenset(name for name in self.names if np.ndim(ends[name]))
        if varying not in self._kernels:
            self._kernels[varying] = _kernel(_Formulas(tuple(self.roots), varying))
        given = {f"symbol {name}": np.ascontiguousarray(ends[name], float) for name in self.names}
        try:
            self._kernels[varying].launch(
                ends | given | {"all paths": count, "all values": columns}, max(count, 16)
            )
        except Fault as fault:
            raise SimulationError(self._complaint(ends, varying, int(fault.values[0]))) from None
        return columns

    def _complaint(self, ends: Ends, varying: frozenset[str], path: int) -> str:
        point = {name: each[path] if name in varying else each for name, each in ends.items()}
        shown = [
            f"{name} = {point[name]:.8g}"
            for name in ("t", *self._variables)
            if name in self.names and name in point
        ]
        cause = next(
            filter(None, (term.complaint(point) for term in self._terms)), "a control's mean is not finite"
        )
        return f"On a path that ends with {', '.join(shown[:_MOST_VARIABLES_SHOWN]) or 'any state'}, {cause}."
