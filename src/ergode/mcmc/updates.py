"""Updates that draw from the user's distributions: exact conditionals, and Hastings's proposals."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ergode.distributions import Distribution, realize
from ergode.distributions.base import Recipe
from ergode.engine import sums
from ergode.engine.expression import FLOAT, Expression, cast, element
from ergode.engine.functions import isfinite
from ergode.engine.lanes import Variable, argument, fail, masked
from ergode.errors import ModelError, capitalised
from ergode.formulas.examples import has_draws
from ergode.mcmc import methods
from ergode.mcmc.driver import Chains, Trouble
from ergode.mcmc.frame import Entries, Frame, Rows, each, flag
from ergode.mcmc.metropolis import accept
from ergode.mcmc.model import Model, entries_of
from ergode.mcmc.sweeps import Update
from ergode.mcmc.target import Density
from ergode.mcmc.unknowns import Unknown, size_of

_COST_OF_A_DRAW = 200


def level_at(frame: Frame, label: str, density: Expression, point: Rows) -> Expression:
    """In a kernel: a log density at a point. NaN is a fault, except at the wild guesses of warm-up."""
    level = Variable(frame.at(point)(density))
    with masked(~(level.value < np.inf)):
        fail(flag("strict") & ~cast(frame.leaping), Trouble(label), point.scratch)
        level.value = -np.inf
    return level.value


@dataclass(frozen=True)
class Law:
    """For each entry of an unknown, the parameters of its distribution; without a recipe, its value."""

    unknown: Unknown
    label: str
    recipe: Recipe | None
    entries: Entries
    whole: bool

    @property
    def formulas(self) -> list[Expression]:
        return list(self.entries.arguments)

    def cost(self, model: Model) -> float:
        each_entry = sums.cost(self.entries.loop.terms) + _COST_OF_A_DRAW
        return model.effort(self.formulas)[1] + self.unknown.size * each_entry

    @property
    def coupled(self) -> bool:
        """Whether the entries' laws depend on one another's values, as those of spins on a lattice do."""
        own, entries = self.unknown, self.entries
        return own.size > 1 and sums.reads([*entries.arguments, *entries.loop.terms], own.key)

    def draw(self, frame: Frame, result: Rows, in_turn: bool = False) -> None:
        """Draw every entry given the state, into the unknown's rows of `result`."""
        trouble = Trouble(self.label, "cannot be drawn from", "Check its parameters there, and the start.")

        def one(index: Any, leaves: Sequence[Expression]) -> None:
            value = (
                leaves[0] if self.recipe is None else self.recipe.assemble(iter(leaves)).draw(frame.stream)
            )
            value = Variable(cast(value, FLOAT)).value
            fail(~isfinite(value), trouble, frame.state.scratch)
            result[self.unknown.offset + index] = value

        run = self.entries.run_in_turn if in_turn else self.entries.run
        run(frame.at(frame.state), one, lambda given: realize(given, frame.stream))

    def log_density(self, frame: Frame, given: Rows, point: Rows) -> Expression:
        total, recipe = Variable(0.0), self.recipe
        assert recipe is not None

        def one(index: Any, leaves: Sequence[Expression]) -> None:
            total.value += recipe.assemble(iter(leaves)).logpdf(point[self.unknown.offset + index])

        self.entries.run(frame.at(given), one)
        return total.value


def read_law(model: Model, unknown: Unknown, formula: Any, label: str) -> Law:
    term = model.read(formula, label)
    is_law = isinstance(term.value, Distribution)
    shape = term.value.shape if is_law else np.shape(term.value)
    # One distribution may serve all entries, each with a draw of its own. One draw may not.
    if shape != unknown.shape and not (is_law and shape == unknown.shape[len(unknown.shape) - len(shape) :]):
        raise ModelError(
            f"{capitalised(label)} has the shape {shape}, but {unknown.name!r} starts with "
            f"the shape {unknown.shape}. A sum may be missing, or the start may need to be an array."
        )
    recipe, leaves = term.value._parts if is_law else (None, [term.value])
    return Law(
        unknown, label, recipe, entries_of(leaves, unknown.shape, term.failed), is_law and term.value.is_whole
    )


@dataclass(frozen=True)
class Exact(Update):
    """Coupled entries are drawn in turn: drawn together, they would lose their dependence."""

    law: Law

    def __post_init__(self) -> None:
        if self.law.coupled and self.law.recipe is None:
            name = self.law.unknown.name
            raise ModelError(
                f"The conditional of {name!r} depends on {name!r} itself, so its entries must be drawn one "
                "at a time, each from a distribution. Return Normal(mean, sd), say, in place of "
                f"mean + sd*noise. For a draw of the whole array, do not take {name!r} as an argument."
            )

    @property
    def whole(self) -> list[str]:
        return [self.law.unknown.name] * self.law.whole

    @property
    def formulas(self) -> list[Expression]:
        return self.law.formulas

    def cost(self, model: Model) -> float:
        repeats = (self.law.unknown.size - 1) * self.law.coupled
        return self.law.cost(model) + repeats * model.effort(self.formulas)[1]

    def apply(self, frame: Frame) -> None:
        self.law.draw(frame, frame.state, in_turn=self.law.coupled)


@dataclass(frozen=True)
class Hastings(Update):
    """Proposes new values for some unknowns together. `alone` says that they are all there are."""

    density: Density
    laws: tuple[Law, ...]
    alone: bool

    @property
    def whole(self) -> list[str]:
        return [law.unknown.name for law in self.laws if law.whole]

    @property
    def formulas(self) -> list[Expression]:
        return [self.density.value, *(formula for law in self.laws for formula in law.formulas)]

    def cost(self, model: Model) -> float:
        return 2 * (model.effort([self.density.value])[1] + sum(law.cost(model) for law in self.laws))

    def check(self, chains: Chains) -> None:
        point = chains.state[: chains.sampler.size, 0]
        if self.alone and not np.isfinite(chains.model.evaluate(self.density.value, point)):
            methods.refuse_start(chains, self.density, point)

    def apply(self, frame: Frame) -> Expression:
        size, label = size_of(frame.layout), self.density.label
        here, there, inside = frame.state.part(0, size), Rows.new(size), Variable(True)
        there.copy(here)
        for law in self.laws:
            law.draw(frame, there)
            _check_bounds(law.unknown, there, inside)
        gain = Variable(-np.inf)
        with masked(inside.value):
            rise = level_at(frame, label, self.density.value, there) - level_at(
                frame, label, self.density.value, here
            )
            gain.value = argument("beta") * rise
            for law in self.laws:
                gain.value += law.log_density(frame, there, here) - law.log_density(frame, here, there)
        accepted = accept(frame, gain.value)
        with masked(accepted):
            here.copy(there)
        return cast(accepted, FLOAT)


def _check_bounds(unknown: Unknown, point: Rows, inside: Variable) -> None:
    def one(index: Any) -> None:
        row = unknown.offset + index
        middle = point[row] + unknown.whole / 2
        inside.value &= (middle > element("low", row)) & (middle < element("high", row))

    if unknown.below or unknown.above or unknown.mixed:
        each(unknown.size, one)


def hastings(model: Model, density: Density, proposal: Mapping[str, Any], names: Sequence[str]) -> Hastings:
    """The update of the unknowns with these names."""
    if not isinstance(proposal, Mapping) or set(proposal) != set(names):
        raise ModelError(
            f"proposal must map each of {', '.join(names)}, and nothing else, to a formula. "
            "To mix proposals of your own with other steps, use eg.gibbs."
        )
    unknowns = [unknown for unknown in model.layout if unknown.name in names]
    laws = tuple(
        read_law(model, own, proposal[own.name], f"the proposal for {own.name!r}") for own in unknowns
    )
    for law in laws:
        if law.recipe is None or has_draws(law.formulas):
            raise ModelError(
                f"The proposal for {law.unknown.name!r} must give a distribution, whose density "
                "Hastings's rule needs: LogNormal(log(x), 0.5), say, and not x*LogNormal(0, 0.5). For a walk "
                "on the whole numbers, leave the proposal out and list the unknown in discrete."
            )
    return Hastings(density, laws, len(unknowns) == len(model.layout))
