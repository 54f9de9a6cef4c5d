"""When to stop: a tolerance on the standard error, and a budget."""

import numbers
from dataclasses import dataclass
from typing import Any

import numpy as np

from ergode.checks import whole_number

DEFAULT_RTOL = 1e-3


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

    @classmethod
    def of(cls, atol: Any, rtol: Any, evaluations: Any, budget: int, fewest: int, near_zero: float) -> "Goal":
        """From a call's keywords. `budget` applies if `evaluations` is None."""
        if evaluations is not None:
            budget = whole_number(evaluations, "evaluations", fewest)
        if atol is None and rtol is None:
            return cls(0.0, DEFAULT_RTOL if evaluations is None else 0.0, budget, near_zero)
        goal = cls(_tolerance(atol, "atol"), _tolerance(rtol, "rtol"), budget)
        if not goal.has_tolerance and evaluations is None:
            raise ValueError(
                "A tolerance of 0 can never be met. Give one above 0, or a number of evaluations."
            )
        return goal

    @property
    def has_tolerance(self) -> bool:
        return self.atol > 0 or self.rtol > 0

    def allowed(self, value: np.ndarray, size: np.ndarray) -> np.ndarray:
        """The largest standard error that will do, for a value whose terms have the mean magnitude `size`."""
        return np.maximum(self.atol, self.rtol * np.maximum(abs(value), self.near_zero * size))

    def met_by(self, error: np.ndarray) -> str:
        """The name of the tolerance that an error within the goal has met."""
        return "atol" if self.atol > 0 and (error <= self.atol).all() else "rtol"

    def missed(self, spent: int, shortfall: float, looks_zero: bool, unit: str = "evaluations") -> str:
        remedy = (
            "The value may be 0, which no relative tolerance can reach: give atol."
            if looks_zero and not self.atol
            else "Raise `evaluations`, or loosen the tolerance."
        )
        return (
            f"The budget of {self.budget:,} {unit} ran out after {spent:,}, with an error "
            f"{shortfall:.3g} times the tolerance. {remedy}"
        )


def shortfall(error: np.ndarray, allowed: np.ndarray) -> float:
    """The worst ratio of an error to its allowance."""
    with np.errstate(all="ignore"):
        return float(
            np.where(error > 0, np.nan_to_num(error / allowed, nan=np.inf, posinf=np.inf), 0.0).max()
        )


def _tolerance(value: Any, name: str) -> float:
    if value is None:
        return 0.0
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not 0 <= float(value) < np.inf:
        raise ValueError(f"{name} must be a finite number of at least 0, not {value!r}.")
    return float(value)
