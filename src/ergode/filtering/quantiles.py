"""Quantiles of weighted particles."""

import numpy as np

from ergode.engine.runner import Runner

# Threads would spend shorter sorts fighting for the interpreter.
_FEWEST_FOR_THREADS = 4096


def weighted_quantiles(values: np.ndarray, weights: np.ndarray, levels: np.ndarray) -> np.ndarray:
    """From `(quantity, particle)` to `(quantity, level)`: the least values whose share reaches each level."""
    result = np.empty((len(values), len(levels)))
    for quantity, each in enumerate(values):
        order = each.argsort()
        cumulative = weights[order].cumsum()
        result[quantity] = each[order[cumulative.searchsorted(levels * cumulative[-1])]]
    return result


def quantiles_by_row(
    values: np.ndarray, log_weights: np.ndarray, levels: np.ndarray, runner: Runner
) -> np.ndarray:
    """From `(row, quantity, particle)` and `(row, particle)` to `(quantity, row, level)`."""
    rows, quantities, particles = values.shape
    result = np.empty((quantities, rows, len(levels)))

    def fill(first: int, last: int) -> None:
        for row in range(first, last):
            result[:, row] = weighted_quantiles(
                values[row], np.exp(log_weights[row] - log_weights[row].max()), levels
            )

    threads = runner.threads if particles >= _FEWEST_FOR_THREADS else 1
    list(Runner(threads, progress=False).map(fill, rows, max(2**16 // particles, 1)))
    return result
