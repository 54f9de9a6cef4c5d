"""Formulas given as Python functions: bind their arguments, and find the fastest tier that is right."""

import contextlib
import functools
import inspect
import math
import re
from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np

from ergode.distributions import Distribution, Mixture
from ergode.distributions.base import one_call
from ergode.engine import arrays
from ergode.engine.expression import Expression, where
from ergode.engine.functions import any_of, isnan
from ergode.errors import ModelError, SpeedWarning, capitalised, choices, warn
from ergode.formulas import failures
from ergode.formulas.branches import entries_in
from ergode.formulas.cloning import OWN_RANDOMNESS, RANDOM_REMEDY, current_snapshot
from ergode.formulas.examples import Examples, has_draws
from ergode.formulas.interpreter import PythonFunction, flatten
from ergode.formulas.randomness import are_used_elsewhere, generators_near, states_of
from ergode.formulas.tracing import trace, unvectorized

# These are mistakes in the code wherever it is called, unlike a division by zero at one point.
_MISTAKES = (NameError, AttributeError, TypeError, ImportError)
# A loop is unrolled for a little longer than the examples need.
_MOST_UNROLLED_BRANCHES, _SPARE_BRANCHES = 12, 1


def _parameters(function: Callable[..., Any]) -> list[inspect.Parameter]:
    try:
        inner = function.pyfunc if isinstance(function, np.vectorize) else function
        listed = inspect.signature(getattr(inner, "py_func", inner)).parameters.values()
    except (TypeError, ValueError):
        raise ModelError("the function does not name its arguments. Wrap it: lambda x: f(x).") from None
    return [each for each in listed if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]


def names_in(function: Callable[..., Any]) -> list[str]:
    return [each.name for each in _parameters(function)]


def _bind(function: Callable[..., Any], values: Mapping[str, Any]) -> tuple[dict[str, Any], int]:
    """The arguments by name, and how many of them can go by position."""
    arguments, positional = {}, 0
    for position, parameter in enumerate(_parameters(function)):
        if parameter.name in values:
            arguments[parameter.name] = values[parameter.name]
            positional += positional == position and parameter.kind != parameter.KEYWORD_ONLY
        elif parameter.default is parameter.empty:
            raise ModelError(f"the argument {parameter.name!r} is unknown. {choices(parameter.name, values)}")
    return arguments, positional


def _are_alike(first: Any, second: Any) -> bool:
    if type(first) is type(second) is float and first == second:
        return True
    try:
        return np.array_equal(flatten(first), flatten(second), equal_nan=True)
    except (TypeError, ValueError, OverflowError):  # They are exceptions, or draws.
        return type(first) is type(second)


class _Choice:
    """Tries the tiers in turn. Each must agree with plain Python at the example points."""

    def __init__(self, plain: PythonFunction, examples: Examples) -> None:
        self.plain, self.examples = plain, examples
        self.buffers = [examples.values[name] for name in plain.buffers]
        self.points = [examples.of(plain.inputs, variant) for variant in range(examples.VARIANTS)]
        self.results: list[Any] = []

    def take_copy(self) -> None:
        """From now on, call a copy of the function that keeps what it captures at present."""

        def is_faithful(copy: Any) -> bool:
            expected = self._result_at(self.points[-1])
            self.plain.function = copy
            return _are_alike(self._result_at(self.points[-1]), expected)

        self.plain.function = current_snapshot().of(self.plain.function, is_faithful)

    def call_at_examples(self) -> None:
        self.results = [self._result_at(point) for point in self.points]

    def _result_at(self, point: list[float]) -> Any:
        try:
            with np.errstate(all="ignore"), one_call():
                return self.plain.call(point, self.buffers)
        except ModelError:
            raise
        except Exception as error:
            return error

    def agrees(self, compute: Callable[[int], Any], drawn: bool = False) -> bool:
        for variant, result in enumerate(self.results):
            if drawn and isinstance(result, Distribution):  # It has parameters, where the trace has a draw.
                continue
            try:
                expected = flatten(result)
            except (TypeError, ValueError, OverflowError):  # It raised here, or returned draws.
                continue
            found = np.ravel(compute(variant))
            # Sums are traced in another order, so a result near 0 may differ by far more than itself.
            slack = 1e-9 * max(map(abs, self.points[variant]), default=0.0)
            if found.shape != expected.shape:
                return False
            if not ((found == expected).all() or np.allclose(found, expected, 1e-7, slack, equal_nan=True)):
                return False
        return True

    def traced(self, arguments: Mapping[str, Any]) -> Any:
        with failures.collecting() as found:
            value = trace(self.plain.function, arguments, self.plain.positional)
        entries = entries_in(value)
        # Branches that return different families make a mixture, whose parameters are not theirs.
        merged = isinstance(value, Mixture) and not all(isinstance(each, Mixture) for each in self.results)
        drawn = not isinstance(value, Distribution)
        if not merged and not self.agrees(lambda variant: self.examples.of(entries, variant), drawn):
            raise TypeError("it gives another result on symbolic values")
        failures.report(found)
        return value

    def sample_result(self) -> Any:
        """A result that shows the shape of them all, once plain mistakes are ruled out."""
        for point, result in zip(self.points, self.results, strict=True):
            if isinstance(result, Exception):
                continue
            if has_draws(each for each in entries_in(result) if isinstance(each, Expression)):
                raise ModelError(
                    "the function does arithmetic on a distribution, but could not be traced. "
                    "Name the draw in let, and take it as an argument."
                )
            try:
                flatten(result)
            except (TypeError, ValueError, OverflowError):
                raise ModelError(f"the function returned {result!r}, not a number.") from None
            if not _are_alike(result, self._result_at(point)):
                raise ModelError(f"the function gave two results for the same arguments. {RANDOM_REMEDY}")
            return result
        if all(isinstance(result, _MISTAKES) for result in self.results):
            raise ModelError(f"the function raised {type(self.results[0]).__name__}: {self.results[0]}")
        return 0.0

    def compiled(self) -> PythonFunction:
        from ergode.formulas.scalar import ScalarFunction  # Numba is slow to import.

        scalar = ScalarFunction.__new__(ScalarFunction)
        vars(scalar).update(vars(self.plain))
        _ = scalar.address
        columns = np.array([[*point, 1.0] for point in self.points]).T
        if not self.agrees(lambda variant: scalar.compute(columns, self.buffers)[:, variant]):
            raise TypeError("Numba gives another result than Python")
        return scalar

    def unrolled(self, arguments: Mapping[str, Any]) -> Expression | None:
        """The function with the first rounds of its `while` loops traced, and NaN where more are needed."""
        function, positional = self.plain.function, self.plain.positional
        if arrays.deferring.get() or not all(type(each) in (int, float, np.float64) for each in self.results):
            return None
        with contextlib.suppress(Exception):  # As for a whole trace.
            for cut in range(1, _MOST_UNROLLED_BRANCHES):
                with failures.collecting():
                    value = trace(function, arguments, positional, cut)
                if self.agrees(functools.partial(self.examples.of, [value])):
                    with failures.collecting() as found:
                        value = trace(function, arguments, positional, cut + _SPARE_BRANCHES)
                    return where(any_of(each.condition for each in found), np.nan, value)
        return None


def _shaped_like(sample: Any, outputs: list[Expression]) -> Any:
    remaining = iter(outputs)

    def take(piece: Any) -> Any:
        entries = [next(remaining) for _ in range(math.prod(np.shape(piece)))]
        return arrays.wrap(arrays.plain(entries).reshape(np.shape(piece)))

    return sample.map(take) if isinstance(sample, Distribution) else take(sample)


def _reason(error: Exception) -> str:
    text = re.sub(r"\x1b\[[0-9;]*m", "", str(error))  # Numba colours its messages.
    lines = [line.strip() for line in text.splitlines() if line.strip() and "pipeline" not in line]
    return (lines[0] if lines else type(error).__name__)[:160].rstrip(". ")


def _tried(choice: _Choice, arguments: Mapping[str, Any]) -> Any:
    """Call the function at the examples, and trace it. The value is None if it cannot be traced."""
    generators = generators_near(choice.plain.function)
    for _ in range(3):  # One change could be from an import, or from another thread.
        before = states_of(generators)
        choice.call_at_examples()
        try:
            value = choice.traced(arguments)
        except ModelError:
            raise
        except Exception:  # Code that was not written for expressions can refuse them in any way.
            value = None
        if states_of(generators) == before or are_used_elsewhere(generators):
            return value
    raise ModelError(OWN_RANDOMNESS)


def read(
    function: Callable[..., Any],
    values: Mapping[str, Any],
    whole: Collection[str],
    examples: Examples,
    label: str,
) -> Any:
    """The function's value: an expression, an array of them or a distribution."""
    arguments, positional = _bind(function, values)
    chosen = PythonFunction(unvectorized(function), arguments, positional, whole)
    choice = _Choice(chosen, examples)
    choice.take_copy()
    if (value := _tried(choice, arguments)) is not None:
        return value
    sample = choice.sample_result()
    chosen.outputs = flatten(sample).size
    chosen.family = type(sample) if isinstance(sample, Distribution) else None
    try:
        if chosen.family is not None:
            raise TypeError("it returns a distribution, and could not be traced")
        compiled = choice.compiled()
    except Exception as error:
        warn(
            f"{capitalised(label)} runs in the Python interpreter, which is slower: "
            f"{_reason(error)}. Functions that use only math, NumPy and plain Python are compiled.",
            SpeedWarning,
        )
        return _shaped_like(sample, chosen(*chosen.inputs))
    # A round in all lanes costs a fraction of a round in each, so only paths that need more rounds call it.
    if (quick := choice.unrolled(arguments)) is not None:
        return where(isnan(quick), compiled(*compiled.inputs, isnan(quick))[0], quick)
    return _shaped_like(sample, compiled(*compiled.inputs, True))
