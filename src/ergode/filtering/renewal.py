"""Keep variables that no noise reaches, such as a constant with a random start, from running out of values.

Resampling only copies values. If few are left, these variables take a step that is normal given the others,
and shrunk so that the means and covariances of all stay as they are. This is the kernel of Liu and West,
applied to each cluster of particles apart.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping

import numpy as np

from ergode.distributions import distribution_of
from ergode.engine import graph
from ergode.engine.expression import Expression, cast, symbol
from ergode.filtering.ends import closed, opened
from ergode.filtering.observations import Hidden
from ergode.filtering.stages import starts_given
from ergode.filtering.structure import draws_in, linear_forms
from ergode.formulas.equations import Equations
from ergode.formulas.examples import has_draws
from ergode.paths.kernels import cached

# How often the values are counted, and how many suffice for each variable.
MOST_THINNING, _ENOUGH_VALUES = 6.0, 100
# Of Silverman's width. Each step makes the law a little more normal, and that adds up.
_NARROWING = 0.6
# In standard errors: how far skewness and kurtosis may stray in a law that counts as normal.
_NORMAL = 2.5
# A cluster is cut in two if that leaves under this share of a variable's variance. A flat law leaves 0.25.
_SPLIT_VARIANCE, _FEWEST_TO_SPLIT, _LOOKED_AT = 0.15, 40, 1000
_STRATA = 8


def _inputs(equations: Equations) -> dict[str, set[str]]:
    """For each variable that ever changes, the symbols that its changes depend on."""
    found = {name: graph.symbols_in(drift) for name, drift in equations.drift.items() if not drift.equals(0)}
    conditions = graph.symbols_in(*(term.expression for term in equations.conditions))
    for name, term in equations.updates:
        if term.expression.payload != name:
            found[name] = found.get(name, set()) | graph.symbols_in(term.expression) | conditions
    return found


def _reached(sources: Iterable[str], inputs: Mapping[str, set[str]]) -> set[str]:
    found = set(sources)
    while new := {name for name, own in inputs.items() if own & found} - found:
        found |= new
    return found


def noisy(equations: Equations) -> list[str]:
    """The variables that have a noise of their own."""
    drawn = (name for name, term in equations.updates if has_draws([term.expression]))
    return [*equations.noise.factors, *drawn, *(name for jump in equations.jumps for name in jump.change)]


def noiseless(hidden: Hidden) -> set[str]:
    """The variables that change, but that no noise reaches."""
    equations = hidden.system.equations
    inputs = cached(equations.cache, _inputs, lambda: _inputs(equations))
    return inputs.keys() - _reached(noisy(equations), inputs)


def _unreached(equations: Equations) -> dict[str, bool]:
    """The variables that are random only by way of the start, and whether each is constant."""
    inputs = _inputs(equations)
    reached = _reached(noisy(equations), inputs)
    unknown = _reached(
        (name for name, term in equations.start.items() if has_draws([term.expression])), inputs
    )
    return {name: name not in inputs for name in equations.variables if name in unknown - reached}


def _effective_values(values: np.ndarray, weights: np.ndarray) -> float:
    """How many equally weighted, different particles are as good as these. Copies always lie side by side."""
    firsts = np.flatnonzero((values[:, 1:] != values[:, :-1]).any(axis=0)) + 1
    masses = np.add.reduceat(weights, np.append(0, firsts))
    return masses.sum() ** 2 / np.square(masses).sum()


def _is_linear(equations: Equations, names: Collection[str]) -> bool:
    formulas = [each for name, each in equations.drift.items() if name in names]
    formulas += [term.expression for name, term in equations.updates if name in names]
    return linear_forms(formulas, {*map(symbol, names)}.__contains__) is not None


def _has_atoms(starts: list[Expression]) -> bool:
    """Whether single values may have a chance of their own."""
    return any(
        distribution_of(each).is_whole if each.operation == "draw" else has_draws([each])
        for each in graph.walk(starts)
        if each.operation in ("draw", "where", "floor", "ceil", "rint", "trunc", "floor_divide")
    )


def unreached(hidden: Hidden) -> dict[str, bool]:
    """The continuous variables that are random only by way of the start, and whether each is constant."""
    system = hidden.system
    found = cached(system.equations.cache, _unreached, lambda: _unreached(system.equations))
    return {name: each for name, each in found.items() if name not in {*system.discrete, *hidden.reset}}


def is_renewable(hidden: Hidden) -> bool:
    """A normal step would leave the curved surface of nonlinear dynamics, or a start's few values."""
    equations, names = hidden.system.equations, tuple(unreached(hidden))
    starts = [equations.start[name].expression for name in names]
    return bool(names) and cached(
        equations.cache,
        (is_renewable, names),
        lambda: _is_linear(equations, names) and not _has_atoms(starts),
    )


class Renewal:
    """`names` are the variables to renew, and `cells` has the row of every variable among the values."""

    def __init__(self, hidden: Hidden, cells: Mapping[str, int], key: np.ndarray) -> None:
        self._hidden, self._cells, self._key = hidden, cells, key
        self._constant = unreached(hidden)
        self.names = list(self._constant)
        # At each renewal: the variables' variances, and how many different values they had in effect.
        self._renewals: list[tuple[np.ndarray, float]] = []

    @property
    def can_be_given(self) -> bool:
        """Whether all are constants, and the other starts can be drawn once those are known."""
        if not self.names or not all(self._constant[name] for name in self.names):
            return False
        equations = self._hidden.system.equations
        own = draws_in(*(equations.start[name].expression for name in self.names))
        return not own & draws_in(*starts_given(equations, self.names).values())

    def _rows(self, values: np.ndarray) -> np.ndarray:
        return values[[self._cells[name] for name in self.names]]

    def _ends(self, name: str, values: np.ndarray) -> tuple[float, float]:
        """Those of its domain or of a constant's law. One that changes keeps any sign that all agree on."""
        system = self._hidden.system
        low, high = system.ends.get(name, (-np.inf, np.inf))
        start = system.equations.start[name].expression
        if self._constant[name] and len(draws := draws_in(start)) == 1:
            (draw,) = draws
            support = np.array(graph.evaluate(map(cast, distribution_of(draw).support()), system.values()))
            ends = graph.evaluate([start], system.values() | {draw.payload: support})[0]
            if ends.min() <= values.min() and values.max() <= ends.max():  # Or the formula turns round.
                return max(low, ends.min()), min(high, ends.max())
        return max(low, 0.0) if values.min() > 0 else low, min(high, 0.0) if values.max() < 0 else high

    def renew(self, values: np.ndarray, row: int) -> None:
        """Move equally weighted particles, `(variable, particle)`, in place."""
        own = self._rows(values)
        distinct = _effective_values(own, np.ones(own.shape[1]))
        if distinct > min(_ENOUGH_VALUES * len(own), own.shape[1] / 4) or not np.isfinite(own).all():
            return
        ends = list(map(self._ends, self.names, own))
        self._renewals.append((own.var(axis=1), distinct))
        others = [at for name, at in self._cells.items() if name not in {*self.names, *self._hidden.reset}]
        cloud = np.vstack(
            [*(opened(each, *pair) for each, pair in zip(own, ends, strict=True)), values[others]]
        )
        generator, size = np.random.default_rng([*self._key, row]), len(own)
        for members in _clusters(cloud[:size], np.arange(cloud.shape[1])):
            width = _width(cloud[:size, members], max(distinct * len(members) / cloud.shape[1], 2))
            cloud[:size, members] = _stirred(cloud[:, members], size, width, generator)
        for name, each, before, pair in zip(self.names, cloud, own, ends, strict=False):
            values[self._cells[name]] = closed(each, *pair) if np.ptp(before) else before

    def _inherited(self, variances: np.ndarray, then: np.ndarray, distinct: float) -> np.ndarray:
        """What one renewal adds to the square of each error.

        Later data shrink its error in a mean as they do the variance. But they also move the means, by way of
        covariances that were in error too.
        """
        lasting = (then > 0) & [self._constant[name] for name in self.names]
        left = lasting * variances / np.where(lasting, then, 1.0)
        return left * (1 + (len(then) + 1) * (1 - left).clip(0)) / distinct

    def errors(self, values: np.ndarray, weights: np.ndarray, renewed: bool) -> np.ndarray:
        """The Monte Carlo error of each mean, in its sds."""
        own = self._rows(values)
        means = own @ weights
        variances = np.square(own - means[:, None]) @ weights
        # In spite of renewal these have no spread left, so the dynamics have forgotten their start.
        settled = (
            renewed & (variances <= (1e-12 * means) ** 2) & [not self._constant[name] for name in self.names]
        )
        inherited = sum(self._inherited(variances, *each) for each in self._renewals)
        return np.sqrt(inherited + 1 / _effective_values(own, weights)) * ~settled


def _clusters(cloud: np.ndarray, members: np.ndarray) -> Iterator[np.ndarray]:
    for values in cloud[:, members] if len(members) >= _FEWEST_TO_SPLIT else ():
        ordered = np.sort(values[:: len(values) // _LOOKED_AT + 1])
        offsets, left = ordered - ordered.mean(), np.arange(1, len(ordered))
        between = offsets.cumsum()[:-1] ** 2 * len(ordered) / (left * left[::-1])
        cut = between.argmax()
        # Copies of a few values are no cluster.
        sides = (len(np.unique(side)) for side in np.split(ordered, [cut + 1]))
        if between[cut] > (1 - _SPLIT_VARIANCE) * (offsets @ offsets) and min(sides) > _FEWEST_TO_SPLIT / 8:
            lower = values < (ordered[cut] + ordered[cut + 1]) / 2
            yield from _clusters(cloud, members[lower])
            yield from _clusters(cloud, members[~lower])
            return
    yield members


def _standardised(cloud: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each row's scores and its sd, which may be 0."""
    offsets = cloud - cloud.mean(axis=1, keepdims=True)
    sds = offsets.std(axis=1, keepdims=True)
    return offsets / np.where(sds > 0, sds, np.inf), sds


def whitened(cloud: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Uncorrelated scores of variance 1, for as many directions as the particles differ in."""
    offsets = cloud - cloud[:, [weights.argmax()]]  # Exactly 0 for a variable in which all particles agree.
    offsets -= np.einsum("ip,p->i", offsets, weights)[:, None]
    products = np.einsum("ip,jp->ij", offsets * weights, offsets)
    sds = np.where(products.diagonal() > 1e-200, np.sqrt(products.diagonal()), np.inf)
    variances, axes = np.linalg.eigh(products / sds / sds[:, None])
    kept = variances > 1e-10
    return np.einsum("ij,ip->jp", axes[:, kept] / np.sqrt(variances[kept]) / sds[:, None], offsets)


def _width(cloud: np.ndarray, distinct: float) -> float:
    """A short step leaves clumps, so a law that is normal by Mardia's two tests is drawn wholly afresh."""
    scores = whitened(cloud, np.full(cloud.shape[1], 1 / cloud.shape[1]))
    size, count = scores.shape
    skewness = np.square(np.einsum("ip,jp,kp->ijk", scores, scores, scores) / count).sum() * distinct / 6
    kurtosis = np.square(np.square(scores).sum(axis=0)).mean() - size * (size + 2)
    freedom = size * (size + 1) * (size + 2) / 6
    is_even = skewness < freedom + _NORMAL * np.sqrt(2 * freedom)
    if is_even and kurtosis**2 * distinct < _NORMAL**2 * 8 * size * (size + 2):
        return 1.0
    return _NARROWING * (4 / (len(cloud) + 2) / distinct) ** (1 / (len(cloud) + 4))


def _stirred(cloud: np.ndarray, size: int, width: float, generator: np.random.Generator) -> np.ndarray:
    """New values for the first `size` rows: what the others do not explain of them is partly drawn afresh."""
    scores, sds = _standardised(cloud)
    # einsum keeps to one thread, so its sums do not depend on how many there are.
    products = np.einsum("ip,jp->ij", scores, scores) / cloud.shape[1]
    slopes = products[:size, size:] @ np.linalg.pinv(products[size:, size:], 1e-10, hermitian=True)
    residuals = scores[:size] - np.einsum("ij,jp->ip", slopes, scores[size:])
    variances, axes = np.linalg.eigh(products[:size, :size] - slopes @ products[size:, :size])
    noise = np.einsum(
        "ij,jp->ip", axes * np.sqrt(variances.clip(0)), generator.standard_normal(residuals.shape)
    )
    return cloud[:size] + sds[:size] * (width * noise - (1 - np.sqrt(1 - width**2)) * residuals)


def representatives(cloud: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A few of these equally weighted particles, with shares that keep the means, covariances and octiles."""
    from scipy.optimize import nnls

    scores = _standardised(cloud)[0]
    rows, columns = np.triu_indices(len(cloud))
    edges = np.quantile(scores, np.arange(1, _STRATA + 1) / _STRATA, axis=1)
    features = np.vstack([scores, scores[rows] * scores[columns], *(scores <= edges[..., None])])
    # Left to itself, the search would pick the most extreme particles.
    usual = np.flatnonzero(abs(scores).max(axis=0) < max(3.0, np.quantile(abs(scores).max(axis=0), 0.98)))
    candidates = usual[:: len(usual) // (8 * len(features)) + 1] if len(usual) else np.arange(1)
    shares = nnls(features[:, candidates], features.mean(axis=1))[0]
    return cloud[:, candidates[shares > 0]], shares[shares > 0] / shares.sum()
