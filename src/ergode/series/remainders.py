"""What extrapolation from one step and two leaves in the coefficients, beyond the errors of chance.

Each function mends the limits where the bias is known, and widens the errors by what is not.
"""

from typing import NamedTuple

import numpy as np

from ergode.series.binning import Steps

TRUSTED_HIDDEN_SHARE = 0.4  # Beyond it, the extrapolation of the sizes of jumps reads low.


class Measured(NamedTuple):
    """In each bin. From `limit` on, each has a row for the drift, the diffusion and the jump rate."""

    state: np.ndarray
    steps: np.ndarray
    limit: np.ndarray
    error: np.ndarray
    once: np.ndarray  # The rates over one step.
    lever: np.ndarray  # One row: the multiple of their lead over two steps that was added to them.
    time: np.ndarray


def allow_for_measurement(found: Measured, steps: Steps, measurement_sd: float) -> None:
    """With errors of measurement the limits rest on the second step, which leaves a bias of first order.

    By its middle the mean has relaxed for a step and a half, and the variance twice as far. The errors also
    blur the state on which all is conditioned.
    """
    spread = steps.start.var()
    relaxed = np.average(found.limit[1], weights=found.steps) * steps.duration.mean() / (2 * spread)
    shares = np.expm1(np.array([[1.5], [3.0]]) * np.clip(relaxed, 0, 1) + min(measurement_sd**2 / spread, 1))
    found.error[:2] = np.hypot(found.error[:2], shares * found.limit[:2])


def allow_for_hidden_jumps(found: Measured, share: float, totals: np.ndarray) -> None:
    """`share` of the jumps are inferred and not seen. `totals` are their sizes, squares and doubtful number.

    They pass for drift and diffusion. And the more there are, the further their law is extrapolated.
    """
    found.error[:] = np.hypot(found.error, totals / found.time)
    found.error[2] = np.hypot(found.error[2], 4 * max(share - TRUSTED_HIDDEN_SHARE, 0) * found.limit[2])


def allow_for_other_reading(found: Measured, other: Measured) -> None:
    """Where the data leave open which steps are jumps, the errors span both answers."""
    found.error[:] = np.hypot(np.maximum(found.error, other.error), found.limit - other.limit)
