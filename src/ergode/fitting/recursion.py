"""Unobserved variables of a discrete-time process that follow from the past, as GARCH's variance does."""

import functools
from collections.abc import Mapping, Sequence

import numpy as np

from ergode.engine import graph
from ergode.engine.expression import INT, Expression, where
from ergode.engine.kernel import Kernel
from ergode.engine.lanes import Buffer, Variable, argument, span
from ergode.fitting.transitions import NoDensityError, Record, Setting
from ergode.formulas.examples import has_draws
from ergode.formulas.parameters import Parameters
from ergode.paths.kernels import cached


def _describe(steps: Mapping[str, Expression], observed: Sequence[str], parameters: Parameters) -> None:
    count, state = argument("count", INT), {name: Variable(0.0) for name in steps}
    with span(0, count, interruptible=True) as row:
        time = Buffer("times")[row]
        values = {**parameters.loads(), **parameters.load_pieces(time), "t": time}
        values |= {name: Buffer("observed")[row + axis * count] for axis, name in enumerate(observed)}
        for axis, (name, variable) in enumerate(state.items()):
            values[name] = where(time == 0, Buffer("starts")[axis], variable.value)
            Buffer("found")[row + axis * count] = values[name]
        for variable, value in zip(state.values(), graph.substitute(steps.values(), values), strict=True):
            variable.value = value


class Recursion:
    """`steps` has their formulas, without draws. Each series takes them from the model's own start."""

    def __init__(
        self, steps: Mapping[str, Expression], observed: Sequence[str], record: Record, setting: Setting
    ) -> None:
        self._names, self._record = list(steps), record
        self._starts = [setting.equations.start[name].expression for name in steps]
        if has_draws(self._starts) or len(record.complete) < len(record.times):
            raise NoDensityError(
                f"{self._names[0]!r} has no column, and a gap or a random start hides its value"
            )
        describe = functools.partial(_describe, steps, observed, setting.parameters)
        self._kernel = cached(setting.equations.cache, (Recursion, *observed), lambda: Kernel(describe))

    def __call__(self, setting: Setting) -> dict[str, np.ndarray]:
        """Their values in each row."""
        times, found = self._record.times, np.empty((len(self._names), len(self._record.times)))
        arguments = {"times": times, "observed": self._record.values, "count": len(times), "found": found}
        self._kernel.launch(setting.buffers | arguments | {"starts": setting.numbers(self._starts)}, 1)
        return dict(zip(self._names, found, strict=True))
