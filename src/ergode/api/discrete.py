"""A Markov process in discrete time: each step is a formula of the state before."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from ergode.api.discrete_laws import DiscreteLaws
from ergode.api.expectation import Expectations
from ergode.api.process_fit import Fitting
from ergode.checks import increasing_times
from ergode.formulas.discrete import DiscreteDescription, DiscreteEquations
from ergode.formulas.parts import Domain, named
from ergode.paths.schedule import MOST_STEPS


def _are_steps(times: Any) -> bool:
    """One long path has as many times as steps, and checking them as reals would take as long as the run."""
    if not (isinstance(times, np.ndarray) and times.dtype.kind in "iu" and times.ndim == 1 and times.size):
        return False
    return bool(times[0] >= 0 and times[-1] <= MOST_STEPS and (times[1:] > times[:-1]).all())


class DiscreteProcess(DiscreteLaws, Fitting, Expectations):
    """A process that moves in whole steps, described once, to be asked anything.

    Parameters
    ----------
    state
        Each variable's value at step 0.
    step
        Each variable's next value: a formula of the state at step `t`, such as "Normal(rho*x, sigma)". All
        change at once, and a variable that is left out keeps its value.
    params
        Numbers, arrays and `Table`s, by name.
    let
        Named intermediate values. A random one is drawn once a step, for all the formulas that use it. The
        others appear in results too.
    domain
        `Reflecting`, `Periodic`, `NonNegative` or `Discrete`, by variable.
    """

    _equations_type = DiscreteEquations

    def __init__(
        self,
        state: Mapping[str, Any],
        step: Mapping[str, Any],
        params: Mapping[str, Any] | None = None,
        let: Mapping[str, Any] | None = None,
        domain: Mapping[str, Domain] | None = None,
    ) -> None:
        description = DiscreteDescription(
            state=named(state, "state"),
            step=named(step, "step"),
            let=named(let, "let"),
            domain=named(domain, "domain"),
        )
        super().__init__(description, named(params, "params"))

    def _times(self, times: Any) -> np.ndarray:
        if isinstance(times, range):  # NumPy would read it number by number.
            times = np.arange(times.start, times.stop, times.step)
        if _are_steps(times):
            return np.array(times, np.int64)
        given = increasing_times(times)
        steps = np.rint(given)
        # numpy.linspace can miss a whole number by rounding.
        if len(odd := np.flatnonzero((np.abs(given - steps) > 1e-13 * steps) | (steps > MOST_STEPS))):
            raise ValueError(
                f"times[{odd[0]}] is {given[odd[0]]:.15g}, but a DiscreteProcess takes a whole number of "
                f"steps, up to {MOST_STEPS:.0e}. Use whole numbers, such as range(101)."
            )
        return increasing_times(steps).astype(np.int64)

    def __repr__(self) -> str:
        return f"<DiscreteProcess of {', '.join(self.variables[:8])}{', ...' * (len(self.variables) > 8)}>"
