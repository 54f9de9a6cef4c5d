"""Everything that a path kernel's code depends on, as opposed to the data that it is launched with."""

import functools
import math
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace

from ergode.engine import graph
from ergode.engine.expression import Expression, rebuild, symbol
from ergode.engine.functions import any_of, maximum
from ergode.formulas.decimals import Decimals
from ergode.formulas.equations import Equations
from ergode.formulas.examples import has_draws
from ergode.formulas.parts import NonNegative, Reflecting
from ergode.formulas.scope import TIERS, Term, tier_of
from ergode.formulas.timing import switches_in
from ergode.paths.fading import power_at, switches, vanishes

# A list of events holds the state after each only for this many variables.
_MOST_LOGGED_VARIABLES = 64
# Each circle in a condition triples its code.
_MOST_UNWRAPPED = 2
# A count that gets here may have been rounded, and adding 1 would leave it where it is.
FIRST_INEXACT_COUNT = 2.0**53


def _two_sided(each: Expression) -> Expression | None:
    """`abs(u) < c` as its two sides, so that a step right across the band meets one of them."""
    if each.operation not in ("less", "less_equal"):
        return None
    left, right = each.arguments
    if left.operation == "absolute":
        return rebuild(each, (left.arguments[0], right)) & rebuild(each, (-left.arguments[0], right))
    if right.operation == "absolute":
        return rebuild(each, (left, right.arguments[0])) | rebuild(each, (left, -right.arguments[0]))
    return None


def has_root(root: Expression, name: str) -> bool:
    roots = (each for each in graph.walk([root]) if each.operation in ("sqrt", "power", "call"))
    return name in graph.symbols_in(*roots)


def _unwrapped(condition: Expression, equations: Equations) -> Expression:
    """The condition for up to a turn beyond each circle's seam, where a step ends before it is wrapped."""
    waves = {each for each in graph.walk([condition]) if each.operation in ("sin", "cos")}
    plain = set(graph.walk([condition], waves))
    circles = [name for name in equations.flowing if name in equations.walls and equations.walls[name].wraps]
    for name in [name for name in circles if symbol(name) in plain][:_MOST_UNWRAPPED]:
        walls, value = equations.walls[name], symbol(name)
        period = walls.high - walls.low
        below, above = value + period < walls.high, value >= walls.high
        lower, higher = (
            graph.substitute([condition], {name: value + shift})[0] for shift in (period, -period)
        )
        condition = (below & lower) | (above & higher) | (~below & ~above & condition)
    return condition


@dataclass(frozen=True)
class Form:
    """With `resumes`, each path starts from a state of its own. With `logs`, every jump is written down.

    The variables in `reset` return to 0 each time that they have been recorded.
    """

    equations: Equations
    discrete: frozenset[str]
    has_tables: bool
    until: Term | None = field(default=None, compare=False)
    resumes: bool = False
    logs: bool = False
    # In lock step only: add up the outputs, as `paths.summary.Totals` does, and keep none.
    sums: bool = False
    reset: tuple[str, ...] = ()
    # Whether some count starts more than halfway to the first inexact one.
    starts_huge: bool = False
    # In a filter: changes a step's normals, given the path and the step's length, and adds to `Path.tilt`.
    steering: Callable[..., None] | None = None
    # Whether to truncate steps at every wall, though `paths.roots` could draw some from their law.
    truncates: bool = False
    # Stands for `until` in comparisons: equal expressions are one object.
    _until_identity: int | None = field(init=False)

    def __post_init__(self) -> None:
        # The term keeps this expression alive, so no other can take over its id.
        identity = None if self.until is None else id(self.until.expression)
        object.__setattr__(self, "_until_identity", identity)

    @functools.cached_property
    def clipped(self) -> list[str]:
        """Variables that a scheme may take past a wall for a while, and that count as on it meanwhile.

        Their noise vanishes there, so mirroring an overshoot would add a push that the process does not have.
        """
        walls, noise = self.equations.walls, self.equations.noise.factors
        return [
            name
            for name in self.equations.flowing
            if name in walls
            and (
                walls[name].kind is NonNegative
                or (name in noise and walls[name].silence(name, noise[name].values()))
            )
        ]

    @functools.cached_property
    def roots(self) -> list[str]:
        """The clipped variables whose noise fades out like a root, and whose steps `paths.roots` can draw.

        A Langevin equation tapers the noises that its species share, which keeps them off their walls anyway.
        """
        noise = self.equations.noise.factors
        uses = Counter(source for name in self.fading for source in noise[name])
        return [
            name
            for name in self.fading
            if not self.truncates
            and not (any(uses[each] > 1 for each in noise[name]) and switches(noise[name].values(), name))
            and not any(self._is_lawless(name, *each).equals(True) for each in self.powers(name).items())
        ]

    def _leaves(self, name: str, wall: Expression) -> bool:
        drift = self.equations.drift.get(name)
        return drift is not None and not vanishes(drift, name, wall)

    def _is_lawless(self, name: str, wall: Expression, power: Expression) -> Expression:
        """From the power 1 up a noise is no root. Under 1/2, a wall that the drift leaves holds paths for a
        while, as truncation does.
        """
        return (power >= 1) | (power < 0.5 if self._leaves(name, wall) else False)

    def lies_on_a_wall(self, level: Expression) -> Expression:
        """Whether it is 0 on the wall of one of the `roots`. Their steps then tell if they have met it."""
        return any_of(
            (graph.substitute([level], {name: wall})[0] == 0) & ~self._is_lawless(name, wall, power)
            for name in self.roots
            if name in graph.symbols_in(level)
            for wall, power in self.powers(name).items()
        )

    @functools.cached_property
    def misfits(self) -> list[tuple[str, Expression]]:
        """The `roots` that a square root only fits, each with the share of its power that is left over."""
        return [
            (name, maximum(1 - 0.5 / power, 0.0))
            for name in self.roots
            for wall, power in self.powers(name).items()
            if self._leaves(name, wall) and not power.equals(0.5)
        ]

    @property
    def has_truncated_steps(self) -> bool:
        """Whether some variable overshoots its wall even under a scheme that draws the steps of `roots`."""
        return self.clipped != self.roots

    def powers(self, name: str) -> dict[Expression, Expression]:
        """For each finite wall, from the lower up, the power of the distance with which the noise fades."""
        walls, factors = self.equations.walls[name], self.equations.noise.factors[name].values()
        ends = (end for end in (walls.low, walls.high) if not (end.equals(math.inf) or end.equals(-math.inf)))
        return {end: power_at(factors, name, end) for end in ends}

    @functools.cached_property
    def fading(self) -> list[str]:
        """The clipped variables whose noise has a root or a power in it, and vanishes on their walls."""
        walls, noise = self.equations.walls, self.equations.noise.factors
        return [
            name
            for name in self.clipped
            if any(has_root(factor, name) for factor in noise.get(name, {}).values())
            and replace(walls[name], kind=Reflecting).silence(name, noise[name].values())
        ]

    @functools.cached_property
    def folded(self) -> set[str]:
        """Variables between two walls for which mirroring is exact at any step.

        They have no drift, a noise of their own, and no effect on anything else.
        """
        equations, noise = self.equations, self.equations.noise
        felt = graph.symbols_in(*equations.dynamics, *self.watched)
        uses = Counter([*noise.mixed, *(source for row in noise.factors.values() for source in row)])
        return {
            name
            for name, walls in equations.walls.items()
            if name in noise.factors.keys() - felt
            and not (walls.low.equals(-math.inf) or walls.high.equals(math.inf))
            and (name not in equations.drift or equations.drift[name].equals(0))
            and all(uses[source] == 1 for source in noise.factors[name])
        }

    @functools.cached_property
    def calm(self) -> list[str]:
        """In a model with noise or jumps, the drifting variables that neither ever reaches."""
        equations = self.equations
        reached = {*equations.noise.factors, *(name for jump in equations.jumps for name in jump.change)}
        causes = {name: [each] for name, each in equations.drift.items()}
        for event in equations.events:  # They pass on the chance in their times and values.
            timing = [] if event.condition is None else [event.condition.value]
            for name, term in event.values.items():
                causes.setdefault(name, []).extend([term.expression, *timing])
        uses = {name: graph.symbols_in(*each) for name, each in causes.items() if name not in reached}
        while spoilt := {name for name, used in uses.items() if not reached.isdisjoint(used)} - reached:
            reached |= spoilt
        return [name for name in equations.drift if reached and name not in reached]

    @functools.cached_property
    def decimals(self) -> Decimals:
        return Decimals(self.equations, self.discrete, [] if self.until is None else [self.until.value])

    @functools.cached_property
    def rates(self) -> list[Expression]:
        return self.decimals.comparable(jump.rate.expression for jump in self.equations.jumps)

    @property
    def harmless_change(self) -> float:
        """A count stays exact through 10^12 changes smaller than this."""
        return 0.0 if self.starts_huge else 2.0**12

    @functools.cached_property
    def counts(self) -> list[str]:
        """The rows of the integer output."""
        return [name for name in self.equations.names if name in self.discrete]

    @functools.cached_property
    def plain(self) -> list[str]:
        """The real variables that are recorded just as they are."""
        others = {*self.discrete, *self.clipped}
        return [name for name in self.equations.names if name not in others]

    @functools.cached_property
    def reals(self) -> list[str]:
        """The rows of the real output."""
        return [
            *self.plain,
            *self.clipped,
            *self.equations.variables[len(self.equations.names) :],
            *self.equations.lets,
        ]

    @functools.cached_property
    def cells(self) -> dict[str, int]:
        """The position of each variable in a path's state."""
        order = [*self.counts, *self.reals[: len(self.reals) - len(self.equations.lets)]]
        return {name: position for position, name in enumerate(order)}

    def rows_of(self, names: Iterable[str]) -> list[int]:
        """Where these real variables are in the real output."""
        return [self.cells[name] - len(self.counts) for name in names]

    @functools.cached_property
    def logged(self) -> list[str]:
        return self.equations.names if len(self.equations.names) <= _MOST_LOGGED_VARIABLES else []

    @functools.cached_property
    def log_columns(self) -> dict[str, type]:
        """The name and type of each column that a kernel writes in a list of events."""
        state = {name: int if name in self.discrete else float for name in self.logged}
        return {"time": float, "jump": int, **state}

    @functools.cached_property
    def random_starts(self) -> dict[str, Term]:
        starts = {} if self.resumes else self.equations.start
        return {name: term for name, term in starts.items() if has_draws([term.expression])}

    @functools.cached_property
    def conditions(self) -> list[Term]:
        """Those of the events, and then `until`."""
        return self.equations.conditions + ([] if self.until is None else [self.until])

    @functools.cached_property
    def watched(self) -> list[Expression]:
        found = graph.rewrite(self.decimals.comparable(term.value for term in self.conditions), _two_sided)
        return [_unwrapped(condition, self.equations) for condition in found]

    @functools.cached_property
    def tier(self) -> str:
        return max(self.equations.tier, tier_of(self.watched), key=TIERS.index)

    @functools.cached_property
    def has_breaks(self) -> bool:
        """Whether a schedule may have stops other than the output times."""
        equations = self.equations
        switches = switches_in([*equations.dynamics, *self.watched], equations.variables)
        return bool(self.has_tables or switches or any(event.times for event in equations.events))
