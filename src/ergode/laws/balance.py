"""The stationary law on fixed cells, on as many sites as it needs."""

import numpy as np
from scipy import sparse

from ergode.laws.basins import Basins
from ergode.laws.exploration import Explorer, Limits
from ergode.laws.generator import Generator
from ergode.laws.operator import Operator
from ergode.laws.sites import Sites
from ergode.laws.space import Scheme, Space
from ergode.laws.starts import Held

_FIRST_SITES = 600
_MOST_EXPLORED_FOR_WELLS, _MOST_BETWEEN_WELLS = 300_000, 1_500_000
_AHEAD = np.geomspace(0.02, 100, 60)
_DEVIATIONS, _LENIENCE = 4, 200
_LONG_STRIP, _FAR_TAIL = 300, 1e-7
NO_LAW = "This process has no stationary law"
_TOO_SLOW = (
    "This process has several stationary laws, or barriers too high to weigh with noise that is "
    "correlated or missing in some variables. Use evolve for the law at given times."
)


class SlowMixingError(ValueError):
    """A signed scheme cannot tell how probability divides between regions that hardly communicate."""


def balance(
    start: Held, scheme: Scheme, limits: Limits, loss: float, basins: Basins
) -> tuple[Generator, np.ndarray, np.ndarray]:
    """The generator, the law, and for each sink how much of that lies in states that lead to it."""
    space, model = start.space, start.space.model
    explorer, centre = Explorer(model, space.axes, [0.0], limits, is_thrifty=True), space.sites.centre
    sites = explorer.around(space.sites, 8 if space.axes else _FIRST_SITES)
    is_metastable, earlier = basins.counts is not None, None
    if basins.counts is not None:
        sites = as_far_as(basins.counts, Space(model, space.axes, sites), limits)
    while True:
        space = Space(model, space.axes, sites)
        generator = Generator(space, scheme, [0.0])
        operator, rim = generator.at(0.0), generator.rim.values
        initial = start.space.sites.spread(start.masses.reshape(start.space.shape), sites).ravel()
        is_covered = initial[operator.fates < 0].any()  # The law may live far from the start.
        initial = initial if is_covered else initial + 1 / space.size
        labels = space.flat(basins.of(space.axes)[..., None]) if len(basins.wells) else None
        masses, spilt = _solve(operator, initial, scheme.signed, labels, is_metastable)
        if _reaches_fault(operator, masses, spilt, 100 * loss)[model.faults].any():
            raise generator.fault(spilt, masses, np.inf)
        is_open = explorer.allows(rim)
        beyond = spilt[model.sinks :] * is_open
        if not is_open.any():
            return generator, masses, spilt
        is_few = not space.axes and space.size < 2 * _FIRST_SITES  # Each solution then costs about the same.
        wanted = len(sites) * (3 if explorer.is_line or is_few else 1)
        if beyond.sum() > loss:
            _refuse_escape(explorer, generator, centre, rim[:, beyond.argmax()], beyond.sum())
            is_open = beyond > 0.01 * loss / len(beyond)
        elif is_metastable and not _agrees(earlier, space, masses, _LENIENCE * loss):
            earlier, wanted = Held(space, masses, spilt), len(sites) // 4
        elif not _well_ahead(explorer, space, masses):
            return generator, masses, spilt
        sites = explorer.grow(sites, rim[:, is_open], wanted)


def as_far_as(wells: np.ndarray, space: Space, limits: Limits) -> Sites:
    """All that these sites lead to, within a box that holds them and the wells with their spread."""
    names, margins = space.model.counted, _DEVIATIONS * np.sqrt(np.abs(wells) + 1)
    corners = np.vstack([wells - margins, wells + margins, space.sites.centre])
    box = {name: (each.min(), each.max()) for name, each in zip(names, corners.T, strict=True)}
    box |= {name: tuple(np.clip(box[name], *ends)) for name, ends in limits.items()}
    is_solid = len(space.axes) + (np.ptp(wells, axis=0) > _DEVIATIONS).sum() > 2
    most = (_MOST_EXPLORED_FOR_WELLS if is_solid else _MOST_BETWEEN_WELLS) * len(space.sites) // space.size
    sites = Explorer(space.model, space.axes, [0.0], box).whole(space.sites, most)
    is_missed = (
        (wells + margins < sites.values.min(axis=1)) | (wells - margins > sites.values.max(axis=1))
    ).any()
    # Then only the far tail of a draw leads there, and that is left out.
    if len(sites) > most or (is_missed and any(jump.is_random for jump in space.model.jumps)):
        places = " and ".join(str(dict(zip(names, map(round, each), strict=True))) for each in wells[:4])
        raise ValueError(
            f"The counts have wells at {places}, which are too far apart for the solver to weigh. "
            "Use evolve for the law at given times, or give a grid around one well for the law within it."
        )
    return sites


def _agrees(earlier: Held | None, space: Space, masses: np.ndarray, tolerance: float) -> bool:
    """Crossings between wells may go by way of sites that hardly matter otherwise."""
    if earlier is None:
        return False
    before = earlier.space.sites.spread(earlier.masses.reshape(earlier.space.shape), space.sites)
    return bool(np.abs(before.ravel() - masses).sum() < tolerance)


def _reaches_fault(operator: Operator, masses: np.ndarray, spilt: np.ndarray, least: float) -> np.ndarray:
    """For each sink, whether enough probability leads to it, and not only by the far tail of a draw."""
    taken = operator.outflow(np.abs(masses) / np.maximum(np.abs(operator.exits), 1e-300))
    return (spilt > least) & ~(np.abs(taken) < _FAR_TAIL * spilt)


def _refuse_escape(
    explorer: Explorer, generator: Generator, centre: np.ndarray, edge: np.ndarray, spilt: float
) -> None:
    space = generator.space
    if (spilt > 1e-5 and explorer.escapes(space.size, centre, edge)) or _runs_along_strip(
        explorer, generator, centre, edge
    ):
        name = space.model.counted[np.abs(edge - centre).argmax()]
        raise ValueError(
            f"{NO_LAW}: nothing draws {name!r} back from far away, so it grows or spreads without limit. "
            "Use evolve for the law at given times."
        )


def _runs_along_strip(explorer: Explorer, generator: Generator, centre: np.ndarray, edge: np.ndarray) -> bool:
    """Whether the jumps stay the same however far one count goes, and on average do not bring it back.

    The other variables, such as a hidden state that drives it, are then a chain of their own.
    """
    from ergode.chains import stationary, structure  # They bring in Numba.

    space, operator, axis = generator.space, generator.at(0.0), int(np.abs(edge - centre).argmax())
    values, offset = space.sites.values, edge[axis] - centre[axis]
    inside = np.abs((values[axis] - centre[axis]) / offset - 0.5) < 0.1
    if abs(offset) < _LONG_STRIP or space.axes or not inside.any():
        return False
    others = np.delete(values, axis, axis=0)
    hidden = Sites.among(others[:, inside])
    if _LONG_STRIP * len(hidden) > 10 * inside.sum() or not explorer.is_uniform(
        values[:, inside], axis, offset
    ):
        return False
    labels, chosen = hidden.find(others), inside[operator.sources]
    sources, targets = operator.sources[chosen], operator.targets[chosen]
    if (targets >= space.size).any() or (labels[targets] < 0).any():
        return False
    rates = operator.rates[chosen] / np.bincount(labels[inside])[labels[sources]]
    moves = labels[sources] != labels[targets]
    chain = sparse.csr_array(
        (rates[moves], (labels[sources][moves], labels[targets][moves])), (len(hidden),) * 2
    )
    if structure.find_classes(chain).closed.sum() > 1:
        return False
    advances = np.sign(offset) * (values[axis, targets] - values[axis, sources])
    flux = stationary.stationary_law(chain)[labels[sources]] * rates * advances
    return bool(flux.sum() >= -1e-12 * np.abs(flux).sum())


def _well_ahead(explorer: Explorer, space: Space, masses: np.ndarray) -> bool:
    """Whether, along a line of sites, the counts are pushed outward somewhere beyond a negligible tail."""
    if space.axes or space.size > _MOST_EXPLORED_FOR_WELLS or not explorer.is_line:
        return False
    values = space.sites.values
    peak = values[:, masses.argmax()]
    ends = (end for end in (values[:, 0], values[:, -1]) if explorer.continues(end, end - peak))
    return any((explorer.outlook(peak, end, _AHEAD) > 0).any() for end in ends)


def _solve(
    operator: Operator, initial: np.ndarray, signed: bool, basins: np.ndarray | None, is_metastable: bool
) -> tuple[np.ndarray, np.ndarray]:
    """The law, and for each sink the probability of the states that lead into it."""
    alive = operator.fates < 0
    if operator.is_positive and not signed:
        masses, escaped = _eliminated(operator, np.abs(initial) * alive, is_metastable)
        if escaped is not None:
            return masses, escaped
    else:
        masses = _inverted(operator.closed(), initial * alive, alive, basins)
    leaving = operator.targets >= operator.size
    shares = np.abs(masses[operator.sources[leaving]])
    return masses, np.bincount(operator.targets[leaving] - operator.size, shares, operator.sinks)


def _eliminated(
    operator: Operator, initial: np.ndarray, is_metastable: bool
) -> tuple[np.ndarray, np.ndarray | None]:
    """Without subtraction. Where the law sits in a trap, also the chance of each sink instead of the trap."""
    from ergode.chains import linear, matrices, stationary, structure  # They bring in Numba.

    everything = operator.closed().chain
    classes = structure.find_classes(everything)
    if len(classes.closed) == 1:
        return stationary.stationary_law(everything), None
    kept = structure.reachable(everything, initial > 0)
    if is_metastable:  # The least leak through a cut would outrun the crossings between wells.
        kept &= structure.reachable(everything, _is_inner(operator, classes.labels), backward=True)
    rates, leaks = matrices.restricted(everything, kept)[0], operator.leaks[kept]
    classes, masses = structure.find_classes(rates), np.zeros(operator.size)
    traps = classes.closed & (np.bincount(classes.labels, leaks) == 0)
    if traps.sum() > 1:
        raise ValueError(
            f"This process has several stationary laws: it can be trapped in {traps.sum():,} or more "
            "separate sets of states, by chance. Use evolve to a late time, or first_passage."
        )
    is_dead_end = not traps.any() and (leaks[classes.recurrent] > 0).all()
    if classes.closed.sum() == 1 and not is_dead_end:
        masses[kept] = stationary.stationary_law(rates)
        if not traps.any() and masses[kept][leaks > 0].sum() < 0.5:
            return masses, None
    # A cut can make dead ends of states that are none, so let probability leave through it instead.
    passing = ~traps[classes.labels]
    inner, into_trap = matrices.restricted(rates, passing)
    times = np.zeros(operator.size)
    if passing.any():
        system = linear.LeakySystem(inner, into_trap + leaks[passing])
        times[np.flatnonzero(kept)[passing]] = system.solve_left(initial[kept][passing])
    if not traps.any():
        return times / times.sum(), None
    masses[kept] = stationary.class_laws(rates, classes) * ~passing
    return masses, operator.outflow(times)


def _is_inner(operator: Operator, classes: np.ndarray) -> np.ndarray:
    """Whether all links from a state stay within its class. No state in a dead end at the cut is."""
    leaves = classes[operator.sources] != np.append(classes, np.full(operator.sinks, -1))[operator.targets]
    return np.bincount(operator.sources, leaves, operator.size) == 0


def _inverted(
    operator: Operator, initial: np.ndarray, alive: np.ndarray, basins: np.ndarray | None
) -> np.ndarray:
    """By inverse iteration from two starts, which must agree, or by correcting the law of a coarser grid."""
    if operator.pattern.is_hard and np.count_nonzero(initial) > operator.size / 4:
        masses = initial + operator.inverse(1e-14 * operator.fastest, iterate_to=1e-8)(
            operator.forward @ initial
        )
        return masses / masses.sum()
    solve, laws = operator.inverse(1e-11 * operator.fastest or 1.0), []
    for masses in (initial, alive.astype(float)):
        for _ in range(3):
            masses = solve(masses)
            masses /= masses.sum()
        laws.append(masses)
    if np.abs(laws[0] - laws[1]).sum() < 1e-5:
        return laws[0]
    if basins is None:
        raise SlowMixingError(_TOO_SLOW)
    peaks = [np.where(basins == each, laws[1], -np.inf).argmax() for each in np.unique(basins)]
    return _by_excursions(operator, np.array(peaks))


def _by_excursions(operator: Operator, peaks: np.ndarray) -> np.ndarray:
    """From the paths between visits to one state in each well, which are short however rare a crossing is."""
    from ergode.chains import stationary, structure  # They bring in Numba.

    leads_to, starts = np.arange(operator.size), np.arange(operator.size) == peaks[:, None]
    leads_to[peaks] = operator.size + np.arange(len(peaks))
    links = operator.sources, leads_to[operator.targets], operator.rates
    stopped = Operator(operator.size, len(peaks), links, operator.fates)
    solve = stopped.inverse(0.0)
    times = np.array([solve(start) for start in starts.astype(float)])
    crossings = np.array([stopped.outflow(each) for each in times]) * (1 - np.eye(len(peaks)))
    chain = sparse.csr_array(np.fmax(crossings, 0.0))
    if len(structure.find_classes(chain).closed) > 1:
        raise SlowMixingError(_TOO_SLOW)
    masses = stationary.stationary_law(chain) @ times
    return masses / masses.sum()
