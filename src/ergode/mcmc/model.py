"""A user's unknowns, data and formulas, read into expressions."""

import functools
import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from ergode.distributions import Distribution
from ergode.engine import arrays, graph, lazy, sums
from ergode.engine.expression import FLOAT, Expression, cast, symbol, where
from ergode.errors import ModelError, capitalised
from ergode.formulas.examples import Examples, evaluate_typically, has_draws
from ergode.formulas.scope import Scope, Term, tier_of
from ergode.formulas.stored import FixedArray
from ergode.mcmc.frame import Entries
from ergode.mcmc.logistic import steadied
from ergode.mcmc.unknowns import Layout, Unknown, size_of, values_at

# A let value with more entries than this, and than there are unknowns, is most likely one for each datum.
_MOST_KEPT_ENTRIES = 100
# What a function that cannot be traced is taken to cost for each number in the data, in additions.
_COST_OF_A_DATUM = 40
_MOST_DATA_REMEMBERED, _MOST_READINGS = 1000, 64


@functools.lru_cache(maxsize=8)
def _readings(_unknowns_and_data: Hashable) -> dict[tuple[str, str], Term]:
    """The strings that have been read for one small model, where reading is much of a call's time."""
    return {}


def _contents(array: np.ndarray) -> tuple[Hashable, ...]:
    return array.dtype, array.shape, array.tobytes()


class Model:
    """`starts` is `(entry, chain)`. `bounds` holds the arrays "low" and "high", by entry."""

    def __init__(
        self,
        layout: Layout,
        starts: np.ndarray,
        bounds: Mapping[str, np.ndarray],
        data: Mapping[str, Any],
        let: Mapping[str, Any] | None = None,
        random_let: bool = False,
    ) -> None:
        self.layout, self.starts, self.data = layout, starts, data
        long = {name: value for name, value in data.items() if isinstance(value, np.ndarray)}
        self.buffers = {
            **bounds,
            **{f"{name}[]": value.astype(float).ravel() for name, value in long.items()},
        }
        names = {**data, **{name: FixedArray(name, f"{name}[]", value) for name, value in long.items()}}
        names |= {
            each.name: lazy.in_buffer(each.key, each.shape) if each.shape else symbol(each.name)
            for each in layout
        }
        whole = {name for name, value in data.items() if np.asarray(value).dtype.kind in "iu"}
        whole |= {each.name for each in layout if each.whole}
        examples = Examples(self.values_at(starts[:, 0]), [each.key for each in layout if not each.whole])
        with lazy.looping():
            self.scope = Scope(names, examples, whole).with_let(let, random_let)
        self.terms: dict[str, Term] = {}
        is_small = not let and sum(value.size for value in long.values()) <= _MOST_DATA_REMEMBERED
        contents = ((name, *_contents(np.asarray(value))) for name, value in data.items())
        self._known = _readings((layout, *contents)) if is_small else {}

    def values_at(self, point: np.ndarray) -> dict[str, Any]:
        return {**self.buffers, **values_at(self.layout, point)}

    def read(self, formula: Any, label: str) -> Term:
        """A formula of any kind, remembered under its label so that a fault in a kernel can be explained."""
        with lazy.looping():
            if not isinstance(formula, str):
                self.terms[label] = self.scope.read(formula, label)
            else:
                self.terms[label] = self._known.get((formula, label)) or self.scope.read(formula, label)
                if len(self._known) < _MOST_READINGS:
                    self._known[formula, label] = self.terms[label]
        return self.terms[label]

    def number(self, formula: Any, label: str) -> Expression:
        """A formula that gives one number and is not random."""
        term = self.read(formula, label)
        if isinstance(term.value, Distribution):
            raise ModelError(f"{capitalised(label)} must give a number, not a distribution. Use its logpdf.")
        if math.prod(shape := np.shape(term.value)) != 1:
            raise ModelError(f"{capitalised(label)} must be one number, but has the shape {shape}. Sum it.")
        value = arrays.plain(term.expression).flat[0]
        if has_draws([value]):
            raise ModelError(f"{capitalised(label)} cannot be random, but does arithmetic on a distribution.")
        return steadied(value)

    @functools.cached_property
    def derived(self) -> tuple[Layout, tuple[Entries, ...]]:
        """The let values that results keep, laid out after the unknowns, and how to compute them."""
        kept: list[Unknown] = []
        loops = []
        for name in self.scope.lets:
            value = self.scope.values[name]
            if np.size(value) <= max(_MOST_KEPT_ENTRIES, size_of(self.layout)):
                entries = entries_of([value], np.shape(value))
                if not has_draws(entries.arguments):
                    kept.append(Unknown(name, np.shape(value), size_of((*self.layout, *kept))))
                    loops.append(entries)
        return tuple(kept), tuple(loops)

    def effort(self, roots: Sequence[Expression]) -> tuple[str, int]:
        """The tier of these expressions, and their cost in additions."""
        tier = tier_of(roots)
        hidden = 0 if tier == "lanes" else _COST_OF_A_DATUM * sum(each.size for each in self.buffers.values())
        return tier, sums.cost(roots) + hidden

    def complaint(self, label: str, point: np.ndarray) -> str | None:
        """The cause of a NaN, if more can be said than that it is one."""
        if (term := self.terms.get(label)) is None:
            return None
        values = self.values_at(point)
        if (text := term.complaint(values)) and not text.startswith(label):
            return text.removeprefix(f"in {label}, ")
        try:
            if isinstance(term.value, Distribution):
                term.value.map(
                    lambda own: np.reshape(evaluate_typically(arrays.plain(own).flat, values), np.shape(own))
                )
        except ValueError as error:
            return str(error).rstrip(".")
        gaps = [name for name, value in self.data.items() if np.isnan(value).any()]
        return f"the data {gaps[0]!r} holds NaN, which may be the cause" if gaps else None

    def evaluate(self, root: Expression, point: np.ndarray) -> float:
        return float(graph.evaluate([root], self.values_at(point))[0])


def entries_of(values: Sequence[Any], shape: tuple[int, ...], failed: Any = False) -> Entries:
    """Arrays that broadcast to `shape`, entry by entry; NaN if `failed`."""
    rules: list[Callable[[Any], Any]] = [lazy.as_lazy(value).broadcast(shape).at_flat for value in values]
    return Entries(
        *sums.loop_over(
            math.prod(shape),
            lambda index: [where(failed, np.nan, cast(rule(index), FLOAT)) for rule in rules],
        )
    )
