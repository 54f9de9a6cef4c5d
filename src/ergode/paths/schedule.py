"""The times at which paths must stop: to be recorded, or because the model changes there."""

import functools
from typing import Any

import numpy as np

from ergode.formulas.system import System

MOST_STEPS = 10**12


def _snapped(values: np.ndarray, marks: np.ndarray) -> np.ndarray:
    """An event at 3*0.1 is meant for the output at 0.3, not for the instant after it."""
    nearest = marks[np.minimum(np.searchsorted(marks, values * (1 - 1e-14)), len(marks) - 1)]
    return np.where(np.abs(nearest - values) <= 1e-14 * nearest, nearest, values)


class Schedule:
    """`stops` are the output times, the breaks and the `marks` together. A segment leads up to each.

    At a mark only the length of the steps changes. With `passing`, only the last output is a stop, and the
    driver records the others as it passes them.
    """

    def __init__(
        self,
        system: System,
        times: np.ndarray,
        breaks: np.ndarray,
        origin: float = 0.0,
        marks: Any = (),
        passing: bool = False,
    ) -> None:
        due = [_snapped(each, np.append(origin, times)) for each in system.event_times]
        for each in due:
            breaks = np.union1d(breaks, each[(each > origin) & (each <= times[-1])])
        self.times, self.breaks = times, breaks
        passed, met = (times[:-1], times[-1:]) if passing else (times[:0], times)
        stops = np.union1d(met, np.append(breaks, marks)) if len(breaks) + len(marks) else met
        self.edges = np.concatenate([[origin], stops])
        self.stops, recorded = self.edges[1:], np.arange(len(passed), len(times) + 1)
        if len(stops) > len(met):
            recorded = recorded[np.append(np.searchsorted(met, stops), len(met))]
        self.arguments: dict[str, Any] = {
            "edges": self.edges,
            "stops": len(self.stops),
            "columns": len(times),
            # For each stop, and past the last, the column of the next output that is a stop.
            "recorded": recorded,
            "breaks": self._among(breaks),
            "passing": np.concatenate([passed, [np.inf]]),
        }
        for number, event_times in enumerate(due):
            self.arguments[f"due {number}"] = self._among(event_times) & self.arguments["breaks"]

    @functools.cached_property
    def lengths(self) -> np.ndarray:
        return self.edges[1:] - self.edges[:-1]

    def _among(self, times: np.ndarray) -> np.ndarray:
        return (
            np.isin(self.stops, times).astype(np.int64) if len(times) else np.zeros(len(self.stops), np.int64)
        )

    def steps_within(self, limit: Any) -> np.ndarray:
        """For each segment, the fewest equal steps that are no longer than the limit."""
        # A segment of 0.3 with a limit of 0.1 takes three steps, whatever rounding does to the ratio.
        steps = np.maximum(np.ceil(self.lengths / limit * (1 - 1e-9)), self.lengths > 0)
        if steps.sum() > MOST_STEPS:
            raise ValueError(f"Each path would take {steps.sum():.3g} steps. Raise dt or shorten the run.")
        return steps
