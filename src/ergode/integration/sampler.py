"""Launch the summing kernel: runs that can be extended, and the points behind them."""

import functools
import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np

from ergode.engine.kernel import INTERPRETED_LANES, Fault, Kernel
from ergode.engine.runner import Runner
from ergode.errors import SimulationError
from ergode.integration import ends, sobol
from ergode.integration.integrand import Integrand
from ergode.integration.kernel import NOTHING, POINTS_KEPT, REPLICATES, ROWS, summing_kernel
from ergode.integration.maps import Map
from ergode.integration.points import Design
from ergode.integration.tally import Tally

Result = TypeVar("Result")

_LANES = 256
# Chunks are sized in instructions: large enough to be worth a thread, and small enough to share.
_SMALLEST_CHUNK, _LARGEST_CHUNK, _LARGEST_KEPT_CHUNK = 2**25, 2**28, 2**24
_CHUNKS_WANTED = 8
# A round of fewer instructions is done here before other processes could have answered.
_LEAST_SENT_ROUND = 2**31
# A GPU has this many times the lanes, and takes chunks as many times larger.
_GPU_SCALE = 256


def floor_to_power_of_two(number: float) -> int:
    return 1 << max(int(number).bit_length() - 1, 0)


@dataclass(frozen=True)
class _Launch:
    """The work of one chunk. It holds no expressions, so it can travel to a worker."""

    kernel: Kernel
    arguments: dict[str, Any]
    components: int
    on_log_scale: bool
    first: int
    digest: Callable[[dict[str, Any]], Any] | None

    def __call__(self, start: int, stop: int) -> tuple[Tally, Any]:
        given, first = self.arguments, self.first + start
        blocks = min(given["lanes"] // REPLICATES, stop - start)
        length = floor_to_power_of_two(-(-(stop - start) // blocks))
        lanes = -(-(stop - start) // length) * REPLICATES
        room, axes = lanes * length * (given["keep"] != NOTHING), len(given["origins"])
        outputs = {
            "sums": np.empty((len(ROWS), self.components, lanes)),
            "kept": np.empty((self.components, room)),
            "bins": np.empty((axes, room), np.uint8),
            "points": np.empty((axes, room * (given["keep"] == POINTS_KEPT))),
            "inside": np.full(room, 2, np.uint8),  # Slots that a ragged round leaves out stay 2.
        }
        limit = min(given["limit"], (self.first + stop) * REPLICATES)
        sizes = {"first": first, "lanes": lanes, "limit": limit, "block_bits": length.bit_length() - 1}
        self.kernel.launch(
            given | outputs | sizes | {"index_bits": (first + stop - start).bit_length()}, lanes
        )
        tally = Tally.of_lanes(limit - first * REPLICATES, outputs["sums"], self.on_log_scale)
        return tally, self.digest and self.digest(outputs)


class Sampler:
    """Hands out independent runs, and counts what they all spend."""

    def __init__(self, integrand: Integrand, seed: int, runner: Runner) -> None:
        self.integrand, self.runner = integrand, runner
        self.generator = np.random.default_rng(seed)
        self.spent = 0
        self.horizon = np.inf
        self.margins = np.zeros((len(integrand.box), 2))

    def _run(self, design: Design, random: bool, directions: np.ndarray, **buffers: np.ndarray) -> "Run":
        box = self.integrand.box
        words = {"directions": directions, "shifts": sobol.random_words(self.generator, len(box), REPLICATES)}
        arguments = box.buffers | self.integrand.parameters.buffers | buffers
        return Run(
            self,
            functools.partial(summing_kernel, design, random),
            arguments | {name: each.view(np.int64) for name, each in words.items()},
        )

    def sobol(self, through: Map) -> "Run":
        design = Design(self.integrand, bool(through.tapered.any()))
        return self._run(
            design, False, sobol.scrambled(len(self.integrand.box), self.generator), **through.buffers
        )

    def random(self, strata: int = 1) -> "Run":
        """Independent points; each replicate's first `strata` lie one in each cell of a grid."""
        grid = sobol.halvings(len(self.integrand.box), strata.bit_length() - 1)
        loose = ~np.bitwise_or.reduce(grid, axis=1).view(np.int64)
        keys = sobol.random_words(self.generator, 1, 4).view(np.int64)
        return self._run(Design(self.integrand), True, grid, loose=loose, keys=keys)

    def runner_for(self, instructions: float) -> Runner:
        """Short rounds stay in this process. The cost of a call is unknown, and the GPU may be elsewhere."""
        runner = self.runner
        is_short = self.integrand.tier == "lanes" and instructions < _LEAST_SENT_ROUND
        if is_short and runner.is_remote and runner.device == "cpu":
            return replace(runner, executor=None)
        return runner

    def guarded(self, attempt: Callable[[], Result]) -> Result:
        """Make the attempt, again after overflow far out or rounding at an end. Explain any other NaN."""
        while True:
            try:
                return attempt()
            except Fault as fault:
                horizon = ends.overflow_horizon(self.integrand, fault.values)
                margins = ends.rounding_margins(self.integrand.box, fault.values)
                if horizon is not None and horizon < self.horizon:
                    self.horizon = horizon
                elif (margins > self.margins).any():
                    self.margins = np.maximum(margins, self.margins)
                else:
                    raise SimulationError(
                        f"{self.integrand.complaint(fault.values)} Narrow the bounds, leave such points out "
                        "with `where`, or, if it overflows, give its logarithm with log=True."
                    ) from None


class Run:
    """One randomisation of a sequence of points, and the totals over as many as have been taken."""

    tally: Tally

    def __init__(self, sampler: Sampler, kernel: Callable[[bool], Kernel], arguments: dict[str, Any]) -> None:
        self._sampler, self._kernel, self._arguments = sampler, kernel, arguments
        self.count = 0

    def extend(
        self, count: int, keep: int = NOTHING, digest: Callable[[dict[str, Any]], Any] | None = None
    ) -> list[Any]:
        """Go on to `count` points in all. Return what `digest` makes of each chunk's kept buffers."""
        tallies, digests = [self.tally] if self.count else [], []
        for tally, digested in self._sampler.guarded(lambda: list(self._chunks(count, keep, digest))):
            tallies.append(tally)
            digests.append(digested)
        self._sampler.spent += count - self.count
        with np.errstate(over="ignore", invalid="ignore"):
            self.tally, self.count = functools.reduce(operator.add, tallies), count
        if not np.isfinite(self.tally.magnitude).all():
            raise SimulationError("The sum of the integrand overflows. Give its logarithm, with log=True.")
        return digests

    def _chunks(self, count: int, keep: int, digest: Any) -> Iterator[tuple[Tally, Any]]:
        sampler, integrand = self._sampler, self._sampler.integrand
        first = self.count // REPLICATES
        rows = -(-count // REPLICATES) - first
        scale = _GPU_SCALE if sampler.runner.device == "cuda" else 1
        lanes = INTERPRETED_LANES if integrand.tier == "interpreter" else _LANES * scale
        settings: dict[str, Any] = {"keep": keep, "limit": count, "lanes": lanes, "horizon": sampler.horizon}
        if sampler.margins.any():
            box = integrand.box.buffers
            settings |= {
                "least": box["least"] + sampler.margins[:, 0],
                "greatest": box["greatest"] - sampler.margins[:, 1],
            }
        bare = keep == NOTHING and not np.any(self._arguments.get("mapped", 0))
        work = _Launch(
            self._kernel(bare).on(sampler.runner.device),
            self._arguments | settings,
            len(integrand.components),
            integrand.log,
            first,
            digest,
        )
        per_row = REPLICATES * integrand.cost
        largest = _LARGEST_CHUNK * scale if keep == NOTHING else _LARGEST_KEPT_CHUNK
        chunk = floor_to_power_of_two(
            min(max(rows / _CHUNKS_WANTED, _SMALLEST_CHUNK * scale / per_row), largest / per_row)
        )
        # A block of Sobol points must start at a multiple of its length.
        chunk = min(chunk, (first & -first) * (lanes // REPLICATES)) if first else chunk
        runner = sampler.runner_for(rows * per_row)
        if rows <= chunk and runner.executor is None:
            return iter([work(0, rows)])
        return runner.map(work, rows, chunk)
