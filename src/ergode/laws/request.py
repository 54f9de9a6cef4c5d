"""What a user may specify about a solution."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from ergode.laws.exploration import Limits
from ergode.laws.law import Law
from ergode.laws.marching import Accuracy, March
from ergode.laws.model import Model

# Sample paths at the given times, as (paths, times) for each variable; NaN once a path has stopped.
Scout = Callable[[np.ndarray], Mapping[str, np.ndarray]]

_TOLERANCE, _TOLERANCE_FOR_COUNTS = 1e-3, 1e-7


@dataclass(frozen=True)
class Request:
    """`grid` holds (low, high, cells) for continuous variables, and `limits` (low, high) for counts.

    The result is the joint law of the `variables`. `start`, if any, replaces the model's own at time `since`.
    """

    model: Model
    variables: Sequence[str]
    scout: Scout
    grid: Mapping[str, tuple[float, float, int]] = field(default_factory=dict)
    limits: Limits = field(default_factory=dict)
    given_tolerance: float | None = None
    start: Law | None = None
    since: float = 0.0
    march: type[March] = March

    @property
    def tolerance(self) -> float:
        return self.given_tolerance or (_TOLERANCE if self.model.spatial else _TOLERANCE_FOR_COUNTS)

    @property
    def accuracy(self) -> Accuracy:
        if self.model.spatial:
            return Accuracy(step=self.tolerance / 200, loss=self.tolerance / 1000)
        return Accuracy(step=max(self.tolerance / 1000, 1e-13), loss=self.tolerance / 50)

    @property
    def counted(self) -> list[str]:
        return [name for name in self.model.counted if name in self.variables]
