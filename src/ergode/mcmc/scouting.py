"""Look for modes that the chains would never reach: scouts start far out, on every scale, and climb."""

import functools
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from ergode.engine.runner import Runner
from ergode.mcmc import convergence, stopping
from ergode.mcmc.driver import Chains
from ergode.mcmc.metropolis import SINGLE_SCALES
from ergode.mcmc.nuts import STEP_SIZE, NoUTurnSampler
from ergode.mcmc.patience import patiently
from ergode.mcmc.shaping import coordinates_of, whitened
from ergode.mcmc.target import factor_of

MOST_MODES = 32
_FEWEST_SCOUTS, _MOST_SCOUTS, _MOST_PARTIES = 16, 256, 24
_SWEEPS, _FIRST_ROUNDS, _MOST_ROUNDS = 15, 2, 20
FEWEST_LANES = 8
_GRADIENT_SCOUTS, _MOST_ASCENTS, _STALLS = 48, 60, 3
_UNKNOWNS_A_CHILL, _LEAST_CHILL = 3, 4
_PAIRS, _HALVINGS, _SWEEPS_TO_MINGLE = 12, 12, 200
_CLIMBERS, _GREEDY = 8, 1e12
_VISITS, _SWEEPS_A_VISIT = 16, 30
# How far scouts start, in standard deviations; and on the real line that bounds are mapped to.
_NEAREST, _FARTHEST, _FARTHEST_BOUNDED = 3.0, 1000.0, 4.0
# A scout that goes this many times further is running away, and has found no mode.
_RUNAWAY = 1e3
# Uneven, so that they cannot all fall on the crests of a periodic target.
_FRACTIONS = np.array([0.087, 0.293, 0.5, 0.733, 0.941])
# Differences of logarithms: a valley that chains are slow to cross, and a mode too light to look into.
_VALLEY, NEGLIGIBLE = 4.0, 25.0
_COMPANIONS, _TRIAL_DRAWS, _MINGLED = 3, 400, 1.1


def find_modes(chains: Chains, known: np.ndarray | None = None) -> np.ndarray | None:
    """A state `(row, mode)` in each mode, heaviest first; or None if no scout strays from the chains.

    The chains are Metropolis's, and know their scales. More scouts start at `known` `(entry, point)`.
    """
    if not chains.in_python:
        return _search(chains, known)
    alone = replace(chains, runner=Runner(progress=False))  # Only this thread is watched.
    return patiently(lambda: evaluated(alone, alone.state.copy()), lambda: _search(alone, known))


def _as_scouts(chains: Chains) -> np.ndarray:
    own = chains.state.copy()
    step_lengths(chains, own)[:] = 2.4  # As a scout's would be there, since they measure a mode's volume.
    return own


def home_of(chains: Chains) -> np.ndarray:
    """The highest of the chains, as a scout `(row, 1)`."""
    return _as_scouts(chains)[:, [levels(chains, chains.state).argmax()]]


def _search(chains: Chains, points: np.ndarray | None) -> np.ndarray | None:
    chains = replace(chains, fewest_lanes=FEWEST_LANES)
    generator = np.random.default_rng([chains.seed, chains.drawn])
    own, home = _as_scouts(chains), home_of(chains)
    count = _party_size(chains)
    scouts = np.hstack([home, own, _party(chains, _bases(chains, home), count, generator)])
    if points is not None:
        given = placed(chains, home.repeat(points.shape[1], axis=1), points)
        scouts = np.hstack([scouts, _climbed(chains, given, _FIRST_ROUNDS)])
    home, scouts = np.hsplit(_chilled(chains, np.hstack([scouts, _in_spikes(chains, own)])), [1])
    if not (strays := _are_apart(chains, scouts, home, _log_masses(chains, home)[0])).any():
        return None
    modes = _distinct(chains, np.hstack([home, _settled(chains, scouts[:, strays])]))
    fruitless = 0
    for _ in range(_MOST_PARTIES):
        # The more modes there are, the easier it is for one party to miss the last.
        if not 1 < (known := modes.shape[1]) <= MOST_MODES or fruitless > known // 6:
            break
        scouts = _settled(chains, _party(chains, modes, 2 * count, generator))
        modes = _distinct(chains, np.hstack([modes, scouts]))
        fruitless = 0 if modes.shape[1] > known else fruitless + 1
    # Among too many modes of one height, the chains' own may have been crowded out.
    is_crowded = modes.shape[1] > MOST_MODES and are_parted(chains, modes, home).all()
    return np.hstack([modes, home]) if is_crowded else modes


def _in_spikes(chains: Chains, own: np.ndarray) -> np.ndarray:
    """Scouts that climb to the very top of the chains' mode, if it is far higher than a normal law's."""
    size, climbers = chains.sampler.size, replace(chains, state=own[:, :_CLIMBERS].copy())
    climbers.advance(1, 2 * _SWEEPS * size, warming=True, single=1, rate=1.5, beta=_GREEDY, strict=0)
    tall = levels(chains, climbers.state) > np.median(levels(chains, own)) + size / 2 + _cliff(chains) / 2
    return _climbed(chains, _climbed(chains, climbers.state[:, tall], 1), 1) if tall.any() else own[:, :0]


def summits_from(warm: Chains) -> tuple[np.ndarray, bool]:
    """The tops `(entry, mode)` that warm NUTS chains and their scouts climb, and whether the chains' differ.

    The first chain's comes first.
    """
    warm, size = replace(warm, fewest_lanes=FEWEST_LANES), warm.sampler.size
    bases, generator = _bases(warm, warm.state[:, :1]), np.random.default_rng([warm.seed, warm.drawn])
    scouts = np.hstack(
        [evaluated(warm, warm.state.copy()), _spread(warm, bases, _GRADIENT_SCOUTS, generator)]
    )
    tops = _ascended(warm, scouts)
    apart = are_parted(warm, tops, tops[:, :1]) & (
        levels(warm, tops) > levels(warm, tops)[0] - NEGLIGIBLE - size
    )
    others = _heads(warm, tops[:, apart], are_parted)
    return np.hstack([tops[:, :1], others])[:size], bool(apart[: warm.count].any())


def _ascended(warm: Chains, state: np.ndarray) -> np.ndarray:
    """Up the gradient, by Barzilai and Borwein's steps."""
    size, slopes = warm.sampler.size, slice(warm.sampler.watched.start + warm.sampler.size, None)
    rates, stalls = np.ones(state.shape[1]), np.where(np.isfinite(levels(warm, state)), 0, _STALLS)
    for _ in range(_MOST_ASCENTS):
        if not len(active := np.flatnonzero(stalls < _STALLS)):
            break
        old, new = state[:, active], state[:, active]
        with np.errstate(all="ignore"):
            new[size : 2 * size] += (moves := rates[active] * old[slopes])
            new = evaluated(warm, new)
            gains, bends = (
                levels(warm, new) - levels(warm, old),
                (moves * (old[slopes] - new[slopes])).sum(axis=0),
            )
            best = np.where(bends > 0, (moves * moves).sum(axis=0) / bends, np.inf)
            rates[active] = np.where(
                gains >= 0, np.fmin(best, 8 * rates[active]), np.fmin(best, rates[active] / 4)
            )
        state[:, active[gains >= 0]] = new[:, gains >= 0]
        stalls[active] = np.where(abs(gains) < 0.1, stalls[active] + 1, 0)
    return state


def lie_apart(warm: Chains, first: np.ndarray, second: np.ndarray) -> bool:
    """Whether a valley parts two points."""
    warm = replace(warm, fewest_lanes=FEWEST_LANES)
    ends = placed(warm, warm.state[:, [0, 0]], np.column_stack([first, second]))
    return bool(are_parted(warm, ends[:, :1], ends[:, 1:])[0])


def log_volume(chains: Chains) -> float:
    """Of the unit cube of their coordinates."""
    factor, stretches = factor_of(chains.settings), chains.settings.get("stretches", np.empty(0))
    widths = np.append(factor.diagonal() if factor.ndim == 2 else factor, stretches[stretches > 0])
    return float(np.log(widths).sum())


def holds_all(chains: Chains, mode: np.ndarray) -> bool:
    """Whether every chain is in the mode `(row, 1)`."""
    return not _are_apart(chains, _as_scouts(chains), mode, -np.inf).any()


def best_for_staying(chains: Chains, modes: np.ndarray) -> np.ndarray:
    """The state of the highest chain, or that of the highest mode if it is clearly higher."""
    states = np.hstack([chains.state, modes])
    allowance = (_VALLEY + chains.sampler.size / 2) * (np.arange(states.shape[1]) < chains.count)
    return states[:, [(levels(chains, states) + allowance).argmax()]]


def _log_masses(chains: Chains, state: np.ndarray) -> np.ndarray:
    """Roughly, from each scout's height and the lengths of its steps."""
    return levels(chains, state) + np.log(step_lengths(chains, state)).sum(axis=0)


def step_lengths(chains: Chains, state: np.ndarray) -> np.ndarray:
    size = chains.sampler.size
    return state[2 * size + 2 + SINGLE_SCALES :][:size]


def levels(chains: Chains, state: np.ndarray) -> np.ndarray:
    return state[2 * chains.sampler.size] + state[2 * chains.sampler.size + 1]


def _party_size(chains: Chains) -> int:
    affordable = stopping.trivial_steps(chains) * chains.count / (600 * chains.sampler.size)
    return _FEWEST_SCOUTS * int(np.clip(affordable, _FEWEST_SCOUTS, _MOST_SCOUTS) / _FEWEST_SCOUTS)


def _is_bounded(chains: Chains) -> np.ndarray:
    return np.isfinite(chains.model.buffers["low"]) | np.isfinite(chains.model.buffers["high"])


def scales_of(chains: Chains) -> np.ndarray:
    factor = factor_of(chains.settings)
    return np.hypot.reduce(factor, axis=1) if factor.ndim == 2 else factor


def _reach(chains: Chains) -> np.ndarray:
    """How far scouts start along each coordinate."""
    scales = scales_of(chains)
    # A mode that differs in every entry lies the further off, the more there are.
    reach = np.maximum(
        _FARTHEST * max(1, len(scales) / 10) ** 0.5, 3 * abs(chains.settings["centre"]) / scales
    )
    return np.where(_is_bounded(chains), np.maximum(_FARTHEST_BOUNDED / scales, _NEAREST), reach)[:, None]


def _bases(chains: Chains, home: np.ndarray) -> np.ndarray:
    """Home twice, the origin, and home's mirror image in it, where symmetric models have a mode."""
    size, bases = chains.sampler.size, home.repeat(4, axis=1)
    way = np.where(_is_bounded(chains), 0.0, -home[:size, 0])
    bases[size : 2 * size] += whitened(chains, np.outer(way, [2, 1, 0, 0]))
    return bases


def evaluated(chains: Chains, state: np.ndarray) -> np.ndarray:
    probe, own = replace(chains, state=state), 2 * chains.sampler.size + 2
    if not isinstance(chains.sampler, NoUTurnSampler):
        probe.advance(1, warming=True, single=1, still=1, strict=0)
        return probe.state
    # A step of length 0 is taken wherever the density is finite.
    steps, state[own + STEP_SIZE], state[own - 1] = state[own + STEP_SIZE].copy(), 0.0, -np.inf
    probe.advance(1, warming=True, deepest=1, strict=0)
    probe.state[own + STEP_SIZE] = steps
    return probe.state


def placed(chains: Chains, state: np.ndarray, points: np.ndarray) -> np.ndarray:
    state[len(points) : 2 * len(points)] = coordinates_of(chains, points)
    return evaluated(chains, state)


def _party(chains: Chains, bases: np.ndarray, count: int, generator: np.random.Generator) -> np.ndarray:
    """Scouts from around the bases, after a first climb. Among many entries, the slowest holds them back."""
    rounds = _FIRST_ROUNDS + (0 if chains.in_python else min(chains.sampler.size // 4, _MOST_ROUNDS // 2))
    return _climbed(chains, _spread(chains, bases, count, generator), rounds)


def _spread(chains: Chains, bases: np.ndarray, count: int, generator: np.random.Generator) -> np.ndarray:
    """They leave in opposite pairs."""
    size, state = chains.sampler.size, bases[:, np.arange(count) // 2 % bases.shape[1]]
    spreads = _NEAREST * (_reach(chains) / _NEAREST) ** np.linspace(0, 1, count)
    directions = generator.normal(size=(size, count // 2, 1))
    directions[:, 2::3] = directions[:1, 2::3]  # By chance, many entries would never all shift together.
    moves = scales_of(chains)[:, None] * spreads * (directions * [1, -1]).reshape(size, count)
    moves[:, [0, 2]] = 0.0  # Among many, the least of the spreads is enough to miss a narrow mode at a base.
    state[size : 2 * size] += whitened(chains, moves)
    if not isinstance(chains.sampler, NoUTurnSampler):
        step_lengths(chains, state)[:] = spreads
    return evaluated(chains, state)


def _climbed(chains: Chains, state: np.ndarray, rounds: int) -> np.ndarray:
    """Until each scout stops rising. Those that run away, or find nothing possible, are left out."""
    size, limit = chains.sampler.size, _RUNAWAY * _reach(chains)
    active = np.arange(state.shape[1])
    for _ in range(rounds if len(active) else 0):
        scouts = replace(chains, state=state[:, active])
        before = levels(chains, scouts.state)
        scouts.advance(1, _SWEEPS * size, warming=True, single=1, rate=1.5, strict=0)
        state[:, active], chains.drawn = scouts.state, scouts.drawn
        rising = levels(chains, scouts.state) > before + 2 + size**0.5
        if not len(active := active[rising & (abs(scouts.state[size : 2 * size]) < limit).all(axis=0)]):
            break
    near = (abs(state[size : 2 * size]) < limit).all(axis=0)
    if rounds == _MOST_ROUNDS and not near.all():  # Those that still rise are likely on the same way out.
        near[active] = False
    return state[:, near & np.isfinite(levels(chains, state))]


def _settled(chains: Chains, state: np.ndarray) -> np.ndarray:
    """Among hundreds of scouts on an endless slope, one may pause by chance, but hardly twice."""
    return _chilled(chains, _climbed(chains, _climbed(chains, state, _MOST_ROUNDS), _MOST_ROUNDS))


def _chilled(chains: Chains, state: np.ndarray) -> np.ndarray:
    """Nearer their summits. Between typical points of many unknowns lie higher ones, which hide a valley."""
    if (beta := chains.sampler.size / _UNKNOWNS_A_CHILL) < _LEAST_CHILL or not state.size:
        return state
    cold = replace(chains, state=state.copy())
    step_lengths(chains, cold.state)[:] /= beta**0.5
    cold.advance(1, _SWEEPS * chains.sampler.size, warming=True, single=1, beta=beta, strict=0)
    step_lengths(chains, cold.state)[:] = step_lengths(chains, state)
    return cold.state


def are_left_quickly(warm: Chains, points: np.ndarray, thin: int) -> bool:
    """Whether warm chains that are put at the points `(entry, mode)` soon mingle with the others."""
    size, state = warm.sampler.size, warm.state[:, np.arange(_COMPANIONS + points.shape[1]) % warm.count]
    state[size : 2 * size, _COMPANIONS:] = coordinates_of(warm, points)
    trace = replace(warm, state=evaluated(warm, state)).advance(2 * _TRIAL_DRAWS, thin, strict=0)
    draws = trace[_TRIAL_DRAWS:, :size].transpose(1, 2, 0)
    groups = (draws[:, [*range(_COMPANIONS), own]] for own in range(_COMPANIONS, state.shape[1]))
    return all((convergence.diagnose(each).r_hat < _MINGLED).all() for each in groups)


def lie_on_a_ridge(chains: Chains, modes: np.ndarray) -> bool:
    """Whether these seem to be modes only because straight ways between them cut the bends of a ridge."""
    chains = replace(chains, fewest_lanes=FEWEST_LANES)
    joined = sum(_are_joined(chains, modes[:, [2 * at]], modes[:, [2 * at + 1]]) for at in range(_PAIRS))
    return joined > _PAIRS / 3  # Halving does not get round a hairpin bend.


def _are_joined(chains: Chains, first: np.ndarray, second: np.ndarray) -> bool:
    """Halve the way again and again. Between true modes, a scout from the middle climbs to one of them."""
    rows = slice(chains.sampler.size, 2 * chains.sampler.size)
    for _ in range(_HALVINGS):
        if not are_parted(chains, first, second)[0]:
            return True
        middle = first.copy()
        middle[rows] = (first[rows] + second[rows]) / 2
        if not (middle := _settled(chains, evaluated(chains, middle))).size:
            break
        first, second = (first, middle) if are_parted(chains, first, middle)[0] else (middle, second)
    return False


def trap_chains(chains: Chains) -> bool:
    """Whether the likelier of some scouts stay apart through a long walk, as spins do in a cold magnet.

    Every unknown is a whole number between two bounds.
    """
    size, generator = chains.sampler.size, np.random.default_rng([chains.seed, chains.drawn])
    state = _as_scouts(chains)[:, np.arange(_FEWEST_SCOUTS) % chains.count]
    fresh = generator.logistic(size=(size, _FEWEST_SCOUTS - 2)) - chains.settings["centre"][:, None]
    state[size : 2 * size, 2:] = whitened(chains, fresh)  # Even over the bounds.
    scouts = replace(chains, state=evaluated(chains, state))
    trace = scouts.advance(2 * _SWEEPS_TO_MINGLE, size, single=1, strict=0)[_SWEEPS_TO_MINGLE:]
    heights = trace[:, -2].mean(axis=0)
    draws = trace[:, :size, heights > heights.max() - _cliff(chains)].transpose(1, 2, 0)
    # An entry that seldom moves is still in some chains by chance, so the spread within them is no measure.
    return bool((np.ptp(draws.mean(axis=2), axis=1) > 0.98 * np.ptp(draws, axis=(1, 2))).any())


def roamed(chains: Chains, bases: np.ndarray) -> np.ndarray:
    """Places along long walks. Their steps keep adapting, so they get down the neck of a funnel too."""
    count, places = max(_party_size(chains), bases.shape[1]), []
    roamers = replace(chains, state=bases[:, np.arange(count) % bases.shape[1]])
    for _ in range(2 if chains.in_python else _VISITS):
        roamers.advance(1, _SWEEPS_A_VISIT * chains.sampler.size, warming=True, single=1, rate=0.5, strict=0)
        places.append(roamers.state.copy())
    chains.drawn = roamers.drawn
    return _climbed(chains, np.hstack(places), 0)


def are_parted(chains: Chains, state: np.ndarray, other: np.ndarray) -> np.ndarray:
    """Whether a valley lies on the straight way from each column to the matching or only one of `other`."""
    size, way = chains.sampler.size, state.repeat(len(_FRACTIONS), axis=1)
    ways = other[size : 2 * size] - state[size : 2 * size]
    way[size : 2 * size] += (ways[..., None] * _FRACTIONS).reshape(size, -1)
    floors = levels(chains, evaluated(chains, way)).reshape(-1, len(_FRACTIONS)).min(axis=1)
    return floors < np.minimum(levels(chains, state), levels(chains, other)) - _VALLEY


def _cliff(chains: Chains) -> float:
    """A difference in level that chains in one plain mode do not show."""
    return _VALLEY + 4 * chains.sampler.size**0.5


def _are_apart(chains: Chains, state: np.ndarray, other: np.ndarray, heaviest: float) -> np.ndarray:
    """Whether each scout is parted from `other`, or matters and is to it as a spike is to its slab.

    No valley lies between those, but one is so much smaller that chains hardly ever find or leave it.
    """
    masses = _log_masses(chains, state)
    rises, gains = levels(chains, state) - levels(chains, other), masses - _log_masses(chains, other)
    are_nested = (abs(rises) > _cliff(chains)) & (gains * np.sign(rises) < abs(rises) / 2)
    matter = masses > heaviest - _VALLEY - 1.5 * chains.sampler.size**0.5
    return are_parted(chains, state, other) | (are_nested & matter)


def _distinct(chains: Chains, state: np.ndarray) -> np.ndarray:
    """A scout in each mode, heaviest first, leaving out the light ones."""
    masses = _log_masses(chains, state)
    state = state[:, masses > masses.max() - NEGLIGIBLE - 3 * chains.sampler.size**0.5]
    modes = _heads(chains, state, functools.partial(_are_apart, heaviest=masses.max()))
    return modes[:, np.argsort(-_log_masses(chains, modes))]


def _heads(chains: Chains, state: np.ndarray, are_apart: Callable[..., np.ndarray]) -> np.ndarray:
    """The highest column of each group that lies apart from the rest."""
    state, heads = state[:, np.argsort(-levels(chains, state))], [state[:, :0]]
    while state.shape[1] and len(heads) <= MOST_MODES + 1:
        heads.append(state[:, :1])
        state = state[:, are_apart(chains, state, heads[-1])]
    return np.hstack(heads)
