"""Find narrow spikes from the form of a traced formula, and peel them off the rest.

On a plateau or a broad peak, a spike has no slopes to climb. The part of the formula that makes it does: the
argument of an exponential, a denominator, or the margin by which a condition fails.
"""

import functools
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from ergode.engine import graph
from ergode.engine.expression import BOOL, FLOAT, Expression, cast, element, rebuild, symbol, where
from ergode.engine.functions import all_of, expm1, log, log1p, maximum, minimum, pick, total
from ergode.integration import needles, peaks
from ergode.integration.integrand import Integrand
from ergode.integration.logarithms import log_size
from ergode.integration.peaks import Peak

_FEW_SPIKES, _MANY_SPIKES, _HINTS = 4, 64, 16
_PROBES, _FINE_PROBES, _FAR_PROBES, _FAR = 512, 2**15, 16, 1e12
# A part of the formula is looked into if fewer probes than this carry its weight.
_FEW_PROBES = 12
# It is in plain view if it makes most of the integrand at this share of some probes.
_VISIBLE, _PROBES_FOR_SLOPES = 0.1, 64
_FADING = frozenset({"exp", "exp2", "erfc", "power", "divide"})
# What these make cannot be read from the formula.
_OBSCURE = frozenset({"call", "captured", "tanh", "erf"})
_FACTORS = frozenset({"multiply", "divide", "negative", "cast", "and"})
# Of the range of a condition's margin, the share that climbers resolve.
_FINEST_MARGIN = 1e-14


@dataclass(frozen=True, eq=False)
class _Bump:
    """Nodes with the values that they have nearly everywhere, and the peaks where they do not."""

    flats: dict[Expression, Expression]
    peaks: list[Peak]


@dataclass(frozen=True, eq=False)
class Layer:
    """Spikes and their peaks. The last layer is what remains, and has none."""

    integrand: Integrand
    peaks: list[Peak]
    # Whether the search found them all.
    is_listed: bool


def layers(integrand: Integrand) -> list[Layer]:
    """Integrands that add up to this one and share a kernel, or none if it has no narrow spike."""
    rest, levels = integrand, [integrand.components]
    found: list[tuple[list[Peak], bool, np.ndarray]] = []

    def peel(lowered: Integrand, own: list[Peak], is_listed: bool = True) -> None:
        nonlocal rest
        if own and (raised := _stands_out(rest, lowered, own)).any():
            # Cutting off, and not subtracting, keeps every layer as integrable as the whole.
            levels.append(tuple(map(functools.partial(_cut, integrand.log), levels[-1], lowered.components)))
            rest = lowered
            found.append((own, is_listed, ~raised))

    bumps, hints = _bumps(integrand)
    for bump in _bundled(sorted(bumps, key=lambda bump: np.log(bump.peaks[0].widths).sum())):
        lowered = rest.with_components(graph.rewrite(rest.components, bump.flats.get))
        peel(lowered, bump.peaks, all(len(each.peaks) <= peaks.MOST_PEAKS for each in bumps))
    if hints or _is_obscure(rest):
        peel(*needles.cut_out(rest, hints))
    if not found:
        return []
    levels.append((cast(-np.inf if integrand.log else 0.0),) * len(levels[0]))
    name = "_ergode_layer"
    index = element(f"{name}[]", 0)
    layered = rest.with_components(
        _less(integrand.log, pick(index, each[:-1]), pick(index, each[1:]))
        for each in zip(*levels, strict=True)
    )
    found += [] if rest.vanishes.all() else [([], False, rest.vanishes)]
    return [
        Layer(replace(layered.with_array(name, [at]), blank=blank), own, is_listed)
        for at, (own, is_listed, blank) in enumerate(found)
    ]


def _bundled(bumps: list[_Bump]) -> list[_Bump]:
    """Each layer holds a copy of the formula, so many bumps share one."""
    if len(bumps) <= peaks.FEW_PEAKS:
        return bumps
    flats = {node: flat for bump in bumps for node, flat in bump.flats.items()}
    return [_Bump(flats, [peak for bump in bumps for peak in bump.peaks])]


def _is_obscure(integrand: Integrand) -> bool:
    return any(
        each.operation in _OBSCURE or (each.operation == "element" and not each.arguments[0].is_constant)
        for each in graph.walk(integrand.components)
    )


def _cut(on_log_scale: bool, value: Expression, level: Expression) -> Expression:
    """The value, no larger in size than the level. A level that is NaN cuts nothing."""
    if on_log_scale:
        return where(level < value, level, value)
    return where(abs(level) < abs(value), where(value < 0, -abs(level), abs(level)), value)


def _less(on_log_scale: bool, upper: Expression, lower: Expression) -> Expression:
    return (
        where(upper == lower, -np.inf, upper + log(-expm1(lower - upper))) if on_log_scale else upper - lower
    )


def _stands_out(integrand: Integrand, lowered: Integrand, found: list[Peak]) -> np.ndarray:
    """Whether each component is the larger for the bump."""
    noise = np.random.default_rng(0).normal(size=(16, 1, len(integrand.box)))
    points = np.array([peak.centre for peak in found]) + noise * [peak.widths / 2 for peak in found]
    points = np.clip(points, integrand.box.buffers["least"], integrand.box.buffers["greatest"])
    high, low = (each.log_sizes(points.reshape(-1, points.shape[-1])) for each in (integrand, lowered))
    # A log likelihood is full of small ridges, such as those of logaddexp.
    return (high > low + (1.0 if integrand.log else 1e-9)).any(axis=1)


def _suspects(integrand: Integrand, roots: list[Expression]) -> dict[Expression, Expression]:
    """Among these nodes and those below: the conditions, the operations that can fade away, and products.

    Each maps to what decides where it matters: itself, or for a product of conditions, all of them.
    """
    moving, found = {symbol(name) for name in integrand.box.names}, dict[Expression, Expression]()
    factors: dict[Expression, list[Expression]] = {}
    for each in graph.walk(roots):
        if moving.isdisjoint(each.arguments):
            continue
        moving.add(each)
        first, operation = each.arguments[0], each.operation
        if operation in ("where", "cast") and first.kind is BOOL and first in moving:
            found[first], factors[each] = first, [first] * (operation == "cast")
        elif operation in _FADING and (operation != "divide" or each.arguments[1] in moving):
            found[each], factors[each] = each, [each]
        elif operation in ("multiply", "divide", "cast"):
            own = factors[each] = [factor for part in each.arguments for factor in factors.get(part, ())]
            # A factor for each axis makes a spike, where one alone makes a ridge or nothing.
            if len(own) > 1:
                for part in each.arguments:
                    found.pop(part, None)
                conditions = [factor for factor in own if factor.kind is BOOL]
                found[each] = cast(all_of(conditions)) if conditions[1:] else each
    return found


def _terms(roots: tuple[Expression, ...]) -> list[Expression]:
    """What lies below the outermost factors, whose own peaks are the whole integrand's and in plain view."""
    factors, below, stack = set(), list[Expression](), list(roots)
    while stack:
        if (each := stack.pop()) not in factors:
            factors.add(each)
            if each.operation in _FACTORS:
                stack += each.arguments
            else:
                below += [each] if each.operation == "where" else each.arguments
    return below


def _bumps(integrand: Integrand) -> tuple[list[_Bump], list[Peak]]:
    """Those that can be peeled off, or the peaks of a few of a likelihood's terms, which multiply."""
    suspects = _suspects(integrand, _terms(integrand.components))
    if not suspects and _is_hidden(integrand):
        suspects = _suspects(integrand, list(integrand.components))
    if not suspects:
        return [], []
    guides = {node: _margin(each) if each.kind is BOOL else log_size(each) for node, each in suspects.items()}
    rare = dict(_rare(integrand, suspects, guides, _PROBES))
    is_likelihood = len(rare) > _MANY_SPIKES and integrand.log and _sums_logarithms(integrand)
    if is_likelihood:
        rare = dict(list(rare.items())[:: len(rare) // _HINTS])
    if is_likelihood or len(rare) > _MANY_SPIKES:
        # Only those that the integration's own points would miss are worth a search.
        rare = dict(_rare(integrand, suspects, {n: guides[n] for n in rare}, _FINE_PROBES))
    flats = {
        node: cast(bool((heights > 0).sum() > (heights < 0).sum()) if node.kind is BOOL else 0.0)
        for node, heights in rare.items()
    }
    bumps = []
    # Many such parts are likely the terms of a mixture's likelihood, which overlap and make poor layers.
    for node in _without_slopes(integrand, flats) if len(flats) > _FEW_SPIKES else flats:
        if suspects[node].kind is BOOL:
            found = _small_region(
                integrand, -guides[node] if flats[node].payload else guides[node], rare[node]
            )
        else:
            found = _peaks_of(integrand, guides[node])
        if any(peaks.is_narrow(integrand.box, peak, peaks.WORTH_A_LAYER) for peak in found):
            bumps.append(_Bump({node: flats[node]}, found))
    return ([], [bump.peaks[0] for bump in bumps]) if is_likelihood else (bumps, [])


def _sums_logarithms(integrand: Integrand) -> bool:
    return sum(each.operation in ("log", "log1p") for each in graph.walk(integrand.components)) > _HINTS


def _rare(
    integrand: Integrand,
    suspects: dict[Expression, Expression],
    guides: dict[Expression, Expression],
    probes: int,
) -> Iterator[tuple[Expression, np.ndarray]]:
    """The nodes that matter at few of so many probes, each with its guide's heights at some."""
    box, nodes, step = integrand.box, list(guides), 2**22 // probes
    points, stretches = box.place(_probe_shares(len(box), probes))
    far = np.where(box.open_ends > 0, box.origins + _FAR * (points - box.origins), points)[:_FAR_PROBES]
    for some in (nodes[first : first + step] for first in range(0, len(nodes), step)):
        table = integrand.evaluate(map(guides.__getitem__, some), np.concatenate([points, far]))
        for node, heights in zip(some, table, strict=True):
            if _is_rare(suspects[node], heights, stretches):
                yield node, heights[:_PROBES].copy()


def _without_slopes(integrand: Integrand, flats: dict[Expression, Expression]) -> list[Expression]:
    """The nodes that hardly any probe would miss. Climbers on the integrand find the others.

    Many nodes are tried in groups, and then those in a group that shows are tried again.
    """
    groups = min(len(flats), _MANY_SPIKES)
    numbers, done = {node: at % groups for at, node in enumerate(flats)}, dict[Expression, Expression]()
    for each in graph.walk(integrand.components):
        done[each] = rebuild(each, tuple(done[argument] for argument in each.arguments))
        if each in flats:
            done[each] = where(symbol("_ergode_flat") == numbers[each], flats[each], done[each])
    switched = integrand.with_components(done[each] for each in integrand.components)
    points = integrand.box.place(_probe_shares(len(integrand.box))[:_PROBES_FOR_SLOPES])[0]
    which = np.arange(groups + 1).repeat(len(points))
    sizes = switched.log_sizes(np.tile(points, (groups + 1, 1)), _ergode_flat=which)
    sizes = sizes.reshape(len(sizes), -1, len(points))
    # Climbers follow the largest component, so it must show in all.
    shares = (sizes[:, :-1] < sizes[:, -1:] - 1).mean(axis=2).min(axis=0)
    shown = {node: flat for node, flat in flats.items() if shares[numbers[node]] >= _VISIBLE}
    again = (
        _without_slopes(integrand, shown) if groups < len(flats) and 0 < 2 * len(shown) < len(flats) else []
    )
    return [node for node in flats if node not in shown] + again


def _is_hidden(integrand: Integrand) -> bool:
    """Whether the integrand underflows nearly everywhere, which leaves even a lone peak no slopes."""
    if integrand.tier != "lanes" or not integrand.inside.is_constant or integrand.has_steps:
        return False
    return integrand.log_size(integrand.box.place(_probe_shares(len(integrand.box))[:32])[0]).max() == -np.inf


@functools.lru_cache(maxsize=16)
def _probe_shares(axes: int, count: int = _PROBES) -> np.ndarray:
    return np.random.default_rng(0).random((count, axes))


def _is_rare(node: Expression, heights: np.ndarray, stretches: np.ndarray) -> bool:
    """Whether the node matters at few of the probes, and does not merely grow without end."""
    near, far = np.fmax(heights[:-_FAR_PROBES], -np.inf), heights[-_FAR_PROBES:]
    if node.kind is BOOL:
        return min((near > 0).sum(), (near < 0).sum()) < 2 and bool(np.isfinite(near).any())
    if not np.isfinite(near.max()) or (far > near.max()).any():
        return False
    return any(np.exp(each - each.max()).sum() < _FEW_PROBES for each in (near, near + stretches))


def _margin(condition: Expression) -> Expression:
    """Above 0 where the condition holds, and rising toward such places."""
    margins: dict[Expression, Expression] = {}
    for each in graph.walk([condition]):
        if each.operation in ("less", "less_equal"):
            margins[each] = cast(each.arguments[1] - each.arguments[0], FLOAT)
        elif each.kind is BOOL and each.operation in ("and", "or"):
            margins[each] = (minimum if each.operation == "and" else maximum)(
                *map(margins.get, each.arguments)
            )
        elif each.kind is BOOL:
            margins[each] = (
                -margins[each.arguments[0]] if each.operation == "not" else where(each, np.inf, -np.inf)
            )
    return margins[condition]


def _small_region(integrand: Integrand, margin: Expression, heights: np.ndarray) -> list[Peak]:
    """Peaks that fill the region in which the margin is above 0, if there is one."""
    unit = _FINEST_MARGIN * np.median(abs(heights[np.isfinite(heights)]))
    top = peaks.summit(_guided(integrand, margin / unit)) * unit
    return _peaks_of(integrand, margin / top) if 0 < top < np.inf else []


def _guided(integrand: Integrand, guide: Expression) -> Integrand:
    """The guide as a log integrand, which also falls gently along the infinite axes that it ignores."""
    box, used = integrand.box, graph.symbols_in(guide)
    idle = [axis for axis, name in enumerate(box.names) if box.open_ends[axis] and name not in used]
    fall = total(log1p((symbol(box.names[axis]) - box.origins[axis]) ** 2) for axis in idle)
    return replace(
        integrand, term=replace(integrand.term, value=guide - fall, failures=()), region=None, log=True
    )


def _peaks_of(integrand: Integrand, guide: Expression) -> list[Peak]:
    return peaks.find(_guided(integrand, guide), peaks.MOST_PEAKS, lone=True)
