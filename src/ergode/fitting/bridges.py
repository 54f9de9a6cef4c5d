"""The transition density of any diffusion, with or without jumps, by importance sampling of bridges."""

import copy
import functools
import itertools
import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, Self

import numpy as np

from ergode.engine import graph
from ergode.engine.expression import symbol
from ergode.engine.functions import log
from ergode.engine.kernel import Kernel
from ergode.engine.runner import Runner
from ergode.engine.streams import keys
from ergode.fitting.coordinates import is_smooth, placed
from ergode.fitting.transitions import Formula, Moves, NoDensityError, Part, Route, Setting
from ergode.fitting.triangles import cholesky, determinant, dot, solve_lower

# In steps of one variable: what one likelihood should cost, what it may, and the last, made only once.
_USUAL_WORK, _MOST_WORK, _FINAL_WORK = 3e7, 6e8, 1e8
_WORK_PER_CHUNK = 50_000
# The Monte Carlo variance wanted of one move's log density, and of the reported log-likelihood.
_MOVE_VARIANCE, _TOTAL_VARIANCE = 4e-4, 0.01
_NEGLIGIBLE_SHARE, _PILOT_SAMPLES = 1e-5, 8
_MOST_TERMS, _USUAL_STEPS, _MOST_STEPS, _MOST_SAMPLES = 400, 8, 256, 10_000

_keys = functools.lru_cache(maxsize=256)(keys)


class Term(NamedTuple):
    """A share of the density: so many jumps of each kind, toward one image of the end beyond the walls."""

    counts: tuple[int, ...]
    image: tuple[tuple[int, int], ...]
    among: np.ndarray
    moves: Moves
    # How its samples compare in number with those of a term that is all of the density.
    effort: float = 1.0


class Bridges(Route):
    """Euler steps err in proportion to their length, which two lengths extrapolate away."""

    name = "bridge"
    is_final = is_dear = False
    # Of the log-likelihood, with the few samples of the latest refinement's trial.
    pilot_variance = 0.0

    def __init__(self, part: Part, moves: Moves, kernel: Kernel, setting: Setting, seed: int) -> None:
        self.rows, self._part, self._moves, self._kernel, self._seed = moves.rows, part, moves, kernel, seed
        self._steps, self._samples, self._is_rough = 1, 2, not is_smooth(part.drift, part)
        others = [*itertools.chain(*part.covariance), *(leap.rate for leap in part.jumps)]
        self._is_abrupt = not is_smooth([*part.drift, *others], part, compares_branches=True)
        self.ripple = 1.5 if self._is_abrupt else 0.3
        self._terms = self._all_terms(setting)
        if len(self._terms) > _MOST_TERMS:
            raise NoDensityError("too many jumps come between two rows, at the rates that it starts from")
        if part.jumps:
            self._terms = self._pruned(setting, 1e-12)

    def _all_terms(self, setting: Setting) -> list[Term]:
        part, moves = self._part, placed(self._part, self._moves, setting)[0]
        rates = graph.evaluate([leap.rate for leap in part.jumps], setting.at(part.names, moves))
        expected = np.nan_to_num([np.max(rate * moves.length, initial=0) for rate in rates]).clip(
            0, _MOST_TERMS
        )
        most = [math.ceil(each + 4 * each**0.5 + 2) for each in (*expected, expected.sum())]
        counts = (
            each for each in itertools.product(*(range(n + 1) for n in most[:-1])) if sum(each) <= most[-1]
        )
        pairs = itertools.product(
            itertools.islice(counts, _MOST_TERMS + 1), itertools.product(*self._images())
        )
        return [Term(*pair, np.arange(len(moves.rows)), self._moves) for pair in pairs]

    def _images(self) -> Iterator[list[tuple[int, int]]]:
        """For each variable: whether the end is mirrored, as a sign, and by how many periods it is moved."""
        for name in self._part.names:
            walls = self._part.walls.get(name)
            if walls is None or not walls.confines:
                yield [(1, 0)]
            elif walls.wraps:
                yield [(1, turns) for turns in range(-3, 4)]
            else:
                is_open = walls.low.equals(-math.inf) or walls.high.equals(math.inf)
                yield list(itertools.product((1, -1), [0] if is_open else range(-2, 3)))

    def _mirror(self, end: np.ndarray, term: Term, setting: Setting) -> None:
        for row, name, (sign, turns) in zip(end, self._part.names, term.image, strict=True):
            if (sign, turns) != (1, 0):
                walls = self._part.walls[name]
                low, high = setting.numbers([walls.low, walls.high])
                row[:] = row if sign > 0 else 2 * (low if np.isfinite(low) else high) - row
                row += turns and turns * (high - low) * (1 if walls.wraps else 2)

    def _samples_of(self, term: Term) -> int:
        return math.ceil(self._samples * term.effort)

    def _cost(self, term: Term) -> int:
        """For one move."""
        return 6 * self._samples_of(term) * (self._steps + 1) * (1 + 3 * sum(term.counts)) * len(term.image)

    def _work(self) -> int:
        return sum(self._cost(term) * len(term.among) for term in self._terms)

    def _weigh(self, term: Term, setting: Setting, batch: int) -> np.ndarray:
        moves, jacobian = placed(self._part, term.moves, setting)
        self._mirror(moves.end, term, setting)
        return jacobian + self._launch(self._kernel, term._replace(moves=moves), setting.buffers, batch)

    def _launch(self, kernel: Kernel, term: Term, buffers: Mapping[str, Any], batch: int) -> np.ndarray:
        """The term's log densities by whole and by half steps."""
        count, jumps, moves = len(term.among), sum(term.counts), term.moves
        logs = np.empty((2, count))
        arguments: dict[str, Any] = {
            **buffers,
            **moves._asdict(),
            "counts": np.array(term.counts, float),
            "jumps": jumps,
            "count": count,
            "steps": self._steps,
            "samples": self._samples_of(term),
            "keys": _keys(self._seed + batch + 2 * jumps),
            "coarse": logs[0],
            "fine": logs[1],
        }

        def launch(first: int, last: int) -> None:
            kernel.launch(arguments | {"first": first, "last": last}, 4)

        runner, work = Runner(progress=False), count * self._cost(term)
        if work < 2 * _WORK_PER_CHUNK:
            launch(0, count)
        else:
            list(
                runner.map(
                    launch, count, 8 * math.ceil(count / 8 / min(2 * runner.workers, work // _WORK_PER_CHUNK))
                )
            )
        return logs + (jumps * np.log(moves.length) - sum(math.lgamma(n + 1) for n in term.counts))

    def _weighed_terms(self, setting: Setting, batch: int) -> list[np.ndarray]:
        return [self._weigh(term, setting, batch) for term in self._terms]

    def log_densities(self, setting: Setting, batch: int = 0) -> np.ndarray:
        logs = np.full((2, len(self.rows)), -np.inf)
        for term, weighed in zip(self._terms, self._weighed_terms(setting, batch), strict=True):
            logs[:, term.among] = (
                weighed if len(self._terms) == 1 else np.logaddexp(logs[:, term.among], weighed)
            )
        if (
            self._is_rough and self._steps == 1
        ):  # Half steps would put ripples in the way of the first search.
            return logs[0]
        # Without a limit, a search would seek out parameters at which the whole steps break down.
        return np.where(logs[1] == -np.inf, -np.inf, logs[1] + np.tanh(logs[1] - logs[0]))

    def _pruned(self, setting: Setting, negligible: float) -> list[Term]:
        """Each term only for the moves to which it adds something."""
        logs = np.array([self._weigh(term, setting, 0)[1] for term in self._terms])
        shares = np.nan_to_num(np.exp(logs - np.logaddexp.reduce(logs)), nan=1.0)
        terms = []
        for term, share in zip(self._terms, shares, strict=True):
            # A move gets samples in proportion to the share, so that the common case is the cheap one.
            for low, high, effort in ((negligible, 0.02, 0.05), (0.02, 2, 1.0)):
                if len(among := np.flatnonzero((share > low) & (share <= high))):
                    terms.append(term._replace(among=among, moves=self._moves.among(among), effort=effort))
        return terms

    def _variance(self, setting: Setting) -> float:
        """Of the log-likelihood, from two independent runs."""
        return np.nansum(np.square(self.log_densities(setting) - self.log_densities(setting, 1))) / 2

    def refined(self, setting: Setting) -> Self | None:
        finer = copy.copy(self)
        finer._steps, finer._samples = 2 * self._steps, _PILOT_SAMPLES
        finer._terms = self._all_terms(setting)
        if len(finer._terms) > _MOST_TERMS or finer._steps > _MOST_STEPS or finer._work() > 4 * _MOST_WORK:
            return None
        if len(finer._terms) > 1:
            finer._terms = finer._pruned(setting, _NEGLIGIBLE_SHARE)
        finer.pilot_variance = finer._variance(setting)
        wanted = finer._samples * finer.pilot_variance / (_MOVE_VARIANCE * len(self.rows))
        usual, most = (
            min(finer._samples * each / finer._work(), _MOST_SAMPLES) for each in (_USUAL_WORK, _MOST_WORK)
        )
        finer._samples = math.ceil(min(max(wanted, 4), max(usual, wanted / 8, 2), most))
        # Dearer than a grid, where one can serve.
        finer.is_dear = 4 * wanted > usual or finer._steps > _USUAL_STEPS or self._is_abrupt
        # Steps that are too long scatter the weights, so the first few must not end the search.
        return finer if most >= 2 and (most >= wanted / 8 or finer._steps <= _USUAL_STEPS) else None

    def quieten(self, variance: float, work: float) -> None:
        """Raise a refinement's samples until the log-likelihood has this variance, or takes this work."""
        wanted = _PILOT_SAMPLES * self.pilot_variance / variance
        self._samples = max(self._samples, int(min(wanted, self._samples * work / self._work())))

    def measured(self, setting: Setting) -> tuple[float, float]:
        variance, sharper = self._variance(setting), copy.copy(self)
        sharper._steps *= 2  # A bias too small to move the estimates still adds up over the moves.
        factor = max(
            min(variance / _TOTAL_VARIANCE, _FINAL_WORK / sharper._work(), _MOST_SAMPLES / self._samples), 1.0
        )
        sharper._samples = math.ceil(self._samples * factor)
        return sharper.log_likelihood(setting), variance / factor


class EulerStep(Formula):
    """One normal step for each move. It is biased unless the rows lie close together."""

    name = "euler"

    def __init__(self, part: Part, moves: Moves, setting: Setting) -> None:
        length, root = symbol("the length"), cholesky(part.covariance)
        pairs = zip(part.names, part.drift, strict=True)
        noise = solve_lower(
            root, [symbol(f"next {name}") - symbol(name) - drift * length for name, drift in pairs]
        )
        scale = len(noise) / 2 * log(2 * math.pi * length) + log(determinant(root))
        super().__init__(-dot(noise, noise) / (2 * length) - scale, part.names, moves, setting)
