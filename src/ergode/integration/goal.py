"""When to stop: a tolerance on the standard error, and a budget."""

import math
import numbers
from dataclasses import dataclass
from typing import Any

import numpy as np

from ergode.checks import whole_number


@dataclass(frozen=True)
class Goal:
    """With neither tolerance, the whole budget is to be spent.

    `near_zero` is the share of the mean magnitude below which a value counts as 0, for which no relative
    tolerance could be met. It applies only to the default tolerance.
    """

    atol: float
    rtol: float
    budget: int
    near_zero: float = 0.0
    # What the budget counts, which is also the name of its keyword.
    unit: str = "evaluations"
    # The logarithm of an error that is too small to matter, beside the other parts of a sum.
    harmless: float = -np.inf

    @classmethod
    def of(cls, atol: Any, rtol: Any, given_budget: Any, default: "Goal", fewest: int) -> "Goal":
        """From a call's keywords, each of which may be None."""
        if atol is None and rtol is None and given_budget is None:
            return default
        budget = default.budget if given_budget is None else whole_number(given_budget, default.unit, fewest)
        goal = cls(_tolerance(atol, "atol"), _tolerance(rtol, "rtol"), budget, unit=default.unit)
        if not goal.has_tolerance and given_budget is None:
            raise ValueError(f"A tolerance of 0 can never be met. Give one above 0, or `{default.unit}`.")
        return goal

    @property
    def has_tolerance(self) -> bool:
        return self.atol > 0 or self.rtol > 0

    def allowed(self, value: np.ndarray, size: np.ndarray) -> np.ndarray:
        """The largest standard error that will do, for a value whose terms have the mean magnitude `size`."""
        least = max(self.atol, math.exp(self.harmless))
        return np.maximum(least, self.rtol * np.maximum(abs(value), self.near_zero * size))

    def allowed_in_logarithm(self, value: np.ndarray) -> np.ndarray:
        """The same for a logarithm, whose error is the relative error of the integral."""
        with np.errstate(all="ignore"):
            return np.fmax(max(self.atol, self.rtol), np.exp(self.harmless - value))

    def met_by(self, error: np.ndarray) -> str:
        """The name of the tolerance that an error within the goal has met."""
        return "atol" if self.atol > 0 and (error <= self.atol).all() else "rtol"

    def missed(self, spent: int, shortfall: float, looks_zero: bool) -> str:
        remedy = (
            "The value may be 0, which no relative tolerance can reach: give atol."
            if looks_zero and not self.atol
            else f"Raise `{self.unit}`, or loosen the tolerance."
        )
        return (
            f"The budget ran out after {spent:,} {self.unit}, with an error "
            f"{shortfall:.3g} times the tolerance. {remedy}"
        )


def shortfall(error: np.ndarray, allowed: np.ndarray) -> float:
    """The worst ratio of an error to its allowance."""
    with np.errstate(all="ignore"):
        return float(np.fmin(error / allowed, np.inf).max(where=error > 0, initial=0.0))


def _tolerance(value: Any, name: str) -> float:
    if value is None:
        return 0.0
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not 0 <= float(value) < np.inf:
        raise ValueError(f"{name} must be a finite number of at least 0, not {value!r}.")
    return float(value)
