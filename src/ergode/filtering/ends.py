"""A variable on a scale without ends: its logit, the log of its distance from one end, or itself."""

import numpy as np


def opened(values: np.ndarray, low: float, high: float) -> np.ndarray:
    if np.isinf([low, high]).all():
        return values
    above, below = (np.log(np.maximum(gap, 1e-300)) for gap in (values - low, high - values))
    return np.where(np.isfinite(low), above, 0.0) - np.where(np.isfinite(high), below, 0.0)


def closed(points: np.ndarray, low: float, high: float) -> np.ndarray:
    """The inverse of `opened`."""
    with np.errstate(over="ignore"):
        if high - low < np.inf:
            return low + (high - low) / (1 + np.exp(-points))
        return low + np.exp(points) if low > -np.inf else high - np.exp(-points) if high < np.inf else points


def log_slope(points: np.ndarray, low: float, high: float) -> np.ndarray:
    """Of `closed`."""
    if high - low < np.inf:
        return np.log(high - low) - np.logaddexp(0, points) - np.logaddexp(0, -points)
    return points * (int(low > -np.inf) - int(high < np.inf))
