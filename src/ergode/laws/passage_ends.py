"""Whether the far ends of a passage's states are far enough.

On an unbounded domain some probability leaves through them. They are moved out until it is clear whether that
share vanishes, so that arrival is certain, and whether the mean time converges.
"""

from dataclasses import dataclass

import numpy as np

from ergode.laws.arrival import LEAST, Arrival
from ergode.laws.domain import Domain

NEGLIGIBLE, SMALL, FEW_LOST = 1e-14, 1e-8, 1e-5


@dataclass(frozen=True)
class Verdict:
    """Whether what leaves by the far ends would return, and whether the mean over arrivals is finite."""

    returns: bool = True
    converges: bool = True
    doubt: float = 0.0


class Ends:
    """They are `far` once that many times further out than at first. `growth` is that of the last move."""

    def __init__(self, domain: Domain, is_costly: bool, far: float) -> None:
        self._domain, self._model, self._far = domain, domain.model, far
        self._allowed_loss = FEW_LOST if is_costly else SMALL
        self.verdict, self.growth = Verdict(), 1.0

    def lost(self, arrival: Arrival) -> float:
        before, after = arrival.chances[: self._model.faults.start], arrival.chances[self._model.sinks :]
        return float(np.abs(before).sum() + after.sum())

    def mean(self, arrival: Arrival) -> float:
        exits = self._model.exit_sinks
        return float(arrival.moments[exits].sum() / max(arrival.chances[exits].sum(), LEAST))

    def lose_little(self, arrival: Arrival) -> bool:
        return self.lost(arrival) < self._allowed_loss and self._is_brief(arrival)

    def _is_brief(self, arrival: Arrival) -> bool:
        """The paths that leave by the ends may be few, and yet so long that they would dominate the mean."""
        times, share = np.abs(arrival.moments), min(1e-4, self._domain.request.tolerance / 10)
        arrived = times[self._model.exit_sinks].sum()
        return bool(times.sum() - arrived <= share * arrived)

    def suffice(self, before: Arrival | None, after: Arrival, is_last: bool) -> bool:
        """Judging by how the answer changed when they were last moved. If they do, the verdict is set."""
        if self.lose_little(after):
            return True
        if before is None:
            return is_last
        lost, earlier = self.lost(after), self.lost(before)
        is_steady = abs(lost - earlier) < 0.02 * lost and self._domain.has_spread(self._far)
        if not (is_last or lost < NEGLIGIBLE or is_steady):
            return False
        returns, mean, earlier_mean = lost < 0.9 * earlier or not lost, self.mean(after), self.mean(before)
        converges = self._is_brief(after) or abs(mean - earlier_mean) <= 0.02 * earlier_mean
        is_levelling = not (returns or converges) and mean < 1.5 * earlier_mean
        if is_levelling and not (is_last or self._domain.has_spread(1e8)):
            return False  # The chance of escape settles sooner than the mean of the others.
        self.verdict = Verdict(returns, converges, self._doubt(lost, abs(lost - earlier), returns))
        return True

    def _doubt(self, lost: float, change: float, returns: bool) -> float:
        if not returns:
            return change**2 / lost
        if len(self._model.exits) > 1:
            return lost
        doubt = lost if lost > 2e-3 else 0.0
        # If paths only just return, the loss is inverse to the distance. Escape adds half its chance.
        return min(doubt, 2 * abs(lost - change / (self.growth - 1))) if self.growth > 1 else doubt
