"""A log density that is a random estimate, such as a particle filter's."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from ergode.engine.opaque import Opaque
from ergode.errors import ModelError, choices
from ergode.mcmc.unknowns import Layout


class NoisyFunction(Opaque):
    """The inputs are a seed and then the unknowns. A function that names `rng` gets a generator from it.

    What it raises reaches the user unchanged.
    """

    tier = "noisy"

    def __init__(self, function: Callable[..., Any], layout: Layout, data: Mapping[str, Any]) -> None:
        super().__init__(1, ())
        if not callable(function):
            raise ModelError(f"A noisy log density must be a Python function, not {function!r}.")
        parameters = inspect.signature(function).parameters
        known = [*(unknown.name for unknown in layout), *data, "rng"]
        for name, parameter in parameters.items():
            if (
                name not in known
                and parameter.default is parameter.empty
                and parameter.kind != parameter.VAR_KEYWORD
            ):
                raise ModelError(
                    f"In the log density: the argument {name!r} is unknown. {choices(name, known)}"
                )
        takes_all = any(parameter.kind == parameter.VAR_KEYWORD for parameter in parameters.values())
        self._function, self._seeded = function, "rng" in parameters
        self._layout = [unknown for unknown in layout if takes_all or unknown.name in parameters]
        self._data = {name: value for name, value in data.items() if name in parameters}

    def _estimate(self, seed: float, point: np.ndarray) -> float:
        arguments = {**self._data, **({"rng": np.random.default_rng(int(seed))} if self._seeded else {})}
        for unknown in self._layout:
            value = point[unknown.rows].astype(int if unknown.whole else float).reshape(unknown.shape)
            arguments[unknown.name] = value if unknown.shape else value.item()
        return float(self._function(**arguments))

    def compute(self, inputs: np.ndarray, buffers: Sequence[np.ndarray]) -> np.ndarray:
        return np.array([[self._estimate(column[0], column[1:]) for column in inputs.T]])
