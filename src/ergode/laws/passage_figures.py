"""The numbers that answer a passage on one grid, and the answer that they make in the end."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ergode.laws.arrival import LEAST, Arrival
from ergode.laws.exponential import Stretch
from ergode.laws.generator import Generator
from ergode.laws.marching import March
from ergode.laws.passage_ends import Verdict
from ergode.laws.timeline import timeline_of

_INSTANT = 1e-9


@dataclass(frozen=True)
class Passage:
    """`chances` and `means` are by exit, and `densities` by time and exit.

    `waiting` is the chance of having gone nowhere when the solver stopped, and `residual` is as in `Arrival`.
    """

    probability: float
    mean: float
    conditional_mean: float
    chances: np.ndarray
    means: np.ndarray
    survival: np.ndarray
    densities: np.ndarray
    lost: float
    waiting: float
    residual: float
    error: float


class Figures(NamedTuple):
    """By exit, the chances and the mean times, of which LEAST stands for 0.

    `curves` has a row for each time: the chance of having arrived, and the density at each exit.
    """

    chances: np.ndarray
    means: np.ndarray
    curves: np.ndarray

    @classmethod
    def of(cls, chances: np.ndarray, moments: np.ndarray, curves: np.ndarray, noise: float) -> "Figures":
        """A share of the arrivals that is under the `noise` is taken for none."""
        is_seen = chances > max(LEAST, noise * chances.sum())
        chances = np.where(is_seen, chances, LEAST)
        return cls(chances, np.maximum(moments * is_seen / chances, LEAST), curves)

    @property
    def mean(self) -> float:
        return float(self.chances / self.chances.sum() @ self.means)

    def beyond(self, coarse: "Figures", weight: float) -> "Figures":
        """In logarithms, for relative accuracy. What stands for 0 is no point to extrapolate from."""
        pairs = (self.chances, coarse.chances), (self.means, coarse.means)
        chances, means = (
            fine * np.exp(weight * (np.log(fine) - np.log(rough)) * (np.minimum(fine, rough) > 10 * LEAST))
            for fine, rough in pairs
        )
        return Figures(chances, means, self.curves + weight * (self.curves - coarse.curves))

    def distance(self, other: "Figures", times: np.ndarray, has_mean: bool) -> float:
        """The worst error: relative for the chances and the mean, and absolute for the curves."""
        gaps = [np.abs(self.chances - other.chances).sum() / self.chances.sum()]
        if has_mean:
            gaps.append(abs(1 - other.mean / self.mean))
        if len(times):
            differences = np.abs(self.curves - other.curves)
            gaps += [differences[:, 0].max(), np.diff(times, prepend=0.0) @ differences[:, 1:].sum(axis=1)]
        return float(max(gaps))

    def passage(self, arrival: Arrival, verdict: Verdict, lost: float, error: float) -> Passage:
        """Given the `arrival` on the finest grid."""
        is_possible, waiting = self.chances > 1e10 * LEAST, arrival.trapped + arrival.undecided
        means = self.means * (self.means > 10 * LEAST) if verdict.converges else np.inf
        chances, means = self.chances * is_possible, np.where(is_possible, means, np.nan)
        is_certain = verdict.returns and not waiting and is_possible.any()
        chances /= chances.sum() if is_certain else max(chances.sum(), 1.0)
        shares = chances[is_possible] / chances.sum()
        is_known = is_possible.any() and not arrival.undecided
        conditional = float(shares @ means[is_possible]) if is_known else np.nan
        return Passage(
            probability=1.0 if is_certain else float(chances.sum()),
            mean=conditional if is_certain or arrival.undecided else np.inf,
            conditional_mean=conditional,
            chances=chances,
            means=means,
            survival=np.minimum.accumulate(np.clip(1 - self.curves[:, 0], 0.0, 1.0).round(15)),
            densities=np.maximum(self.curves[:, 1:], 0.0),
            lost=lost,
            waiting=waiting,
            residual=arrival.residual,
            error=error + verdict.doubt + arrival.doubt + arrival.undecided,
        )


def curves_of(march: March, times: np.ndarray) -> np.ndarray:
    """At each time, the chance of having arrived and the density at each exit."""
    model, rows = march.held.space.model, []
    # Where an exit leaps onto the law, the density is infinite at first. So give that of just before.
    is_break = np.isin(times, timeline_of(model).breaks(0.0, times[-1])) & (times > 0) & bool(model.spatial)
    before = np.where(is_break, times * (1 - _INSTANT), times)
    every = np.union1d(times, before)
    for generator, stretch in march.through(every):
        arrived = stretch.basis[:, generator.space.size :][:, model.exit_sinks].sum(axis=1)
        densities = _outflows(generator, stretch)[:, model.exit_sinks]
        rows.append(np.column_stack([stretch.weights @ arrived, densities]))
    table = np.concatenate(rows)
    return np.hstack([table[every.searchsorted(times), :1], table[every.searchsorted(before), 1:]])


def _outflows(generator: Generator, stretch: Stretch) -> np.ndarray:
    """At each of its times, the rate at which each sink fills."""
    if generator.space.model.is_steady:
        return stretch.weights @ [*map(generator.at(stretch.times[0]).outflow, stretch.basis)]
    laws = zip(stretch.times, stretch.weights @ stretch.basis, strict=True)
    return np.array([generator.at(time).outflow(law) for time, law in laws])
