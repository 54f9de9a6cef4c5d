"""Why a series often stands still: it only jumps, or it is a diffusion that is rounded, filled in or paused.

Reading a diffusion as jumps loses its drift and noise, while the reverse only widens an error bar. So jumps
need evidence. Moves are compared with their neighbours, which share their volatility.
"""

from enum import Enum, auto

import numpy as np
from scipy import special

from ergode.series.binning import Steps

_OFTEN, _OFTEN_ONE_WAY = 0.05, 0.001
_SURE = 3  # Standard errors.
_SLIGHT = 0.05  # A correlation that a rate which varies within a bin can cause.
_FAINT = 0.01  # A departure from normal moves that a diffusion with rare jumps can show.
_CAUGHT_UP = 0.12  # The mean of `_growths` if a move after a rest has twice the variance.
_FINE = 9  # The variance in squared units, beyond which unit jumps are as good as noise.
_FINE_GRID = 10  # The deviation in units, beyond which rounding seldom makes a rest.
_PEAKED = 0.2  # A kurtosis that noise which varies within a bin can cause.
_ORDINARY = 4  # The fourth moment of a jump over its squared second. A normal size has 3.
_STRETCHES = np.exp(np.linspace(-0.03, 0.03, 13))[:, None]  # Of a scale, about the one that the median gives.
_TIE = 4  # A difference of deviances that chance gives the wrong law in at most one series of forty.
_ROUGH = 2e-4  # The deviance of each move that a grid of laws leaves.
_SAMPLE, _MOST_UNITS, _FEWEST_COMPARED = 256, 1e6, 50


class Reading(Enum):
    DIFFUSION = auto()  # It hardly ever rests, and nothing suggests that its noise is made of jumps.
    COUNT = auto()  # Likewise, but it changes by whole numbers, which many jumps in a step would explain.
    RESTING = auto()  # A diffusion that often stands still.
    EITHER = auto()  # Jumps alone would look the same as heavy-tailed noise with pauses.
    JUMPS = auto()


def read(steps: Steps, bins: np.ndarray) -> Reading:
    if _often_rests(steps.change):
        return _read_resting(steps, bins)
    if (unit := unit_of(steps.change)) is None:
        return Reading.DIFFUSION
    if _is_many_unit_jumps(steps, unit):
        return Reading.JUMPS
    return Reading.COUNT if is_whole(steps.change) else Reading.DIFFUSION


def _read_resting(steps: Steps, bins: np.ndarray) -> Reading:
    change, chances = steps.change, shares(steps.change, bins)[bins]
    if _moves_where_it_never_rests(change, chances):
        return Reading.RESTING
    if _mostly_rests(change):
        return Reading.JUMPS
    if _remembers_rests(steps, chances) or _catches_up(steps):
        return Reading.RESTING
    unit = unit_of(change)
    if is_one_way(change):
        return Reading.JUMPS if _varies_as_jumps_do(change, unit) else Reading.RESTING
    if _sizes_cluster(steps, bins):
        return Reading.RESTING
    if unit is not None:
        is_jumps = _has_kurtosis_of_jumps(np.rint(change / unit)) or _is_many_unit_jumps(steps, unit)
        return Reading.JUMPS if is_jumps else Reading.RESTING
    if _surely_never_catches_up(steps) and _is_far_from_normal(steps):
        is_open = _has_tails_of_its_own(steps, bins, chances) or _may_be_student(steps, bins, chances)
        return Reading.EITHER if is_open else Reading.JUMPS
    return Reading.EITHER if _is_peaked(steps, bins) else Reading.RESTING


def without_filled_gaps(steps: Steps) -> Steps:
    """Where a gap was filled with the last value, the move after it took the time of the rests too."""
    if not _often_rests(steps.change) or _mostly_rests(steps.change) or not _catches_up(steps):
        return steps
    if steps.change.std() < _FINE_GRID * (unit_of(steps.change) or 0):  # Many of its rests are real.
        return steps
    ends = np.flatnonzero((steps.change != 0) | ~steps.chained)
    durations = np.add.reduceat(steps.duration, np.append(0, ends[:-1] + 1))
    has_moved = steps.change[ends] != 0  # A path may end in a gap.
    chained = steps.chained[ends] & np.roll(has_moved, -1)
    return Steps(*(each[has_moved] for each in (steps.start[ends], steps.change[ends], durations, chained)))


def shares(change: np.ndarray, bins: np.ndarray) -> np.ndarray:
    """Of the steps in each bin that stand still."""
    return _means(change == 0, bins)


def is_one_way(change: np.ndarray) -> bool:
    return not change.min() < 0 < change.max()


def unit_of(change: np.ndarray) -> float | None:
    """The size of which all changes are whole multiples, if any. The least change may be many of them."""
    sample = change[:: len(change) // _SAMPLE + 1]
    if np.count_nonzero(sample) < len(sample) // 10:
        sample = change[change != 0]
    # The sample settles most series at little cost. A rare change may still show a finer unit.
    return _common_unit(change) if len(sample) and _common_unit(sample) else None


def _common_unit(change: np.ndarray) -> float | None:
    if is_whole(change) and abs(change).max() < 2**53:
        return float(np.gcd.reduce(change.astype(np.int64))) or None
    sizes = np.unique(np.append(0, abs(change)))
    gaps = np.diff(sizes)
    # Rounding errors split sizes that are equal, and make a gap a rough measure of the unit.
    unit = sizes[-1] / np.rint(sizes[-1] / gaps[gaps > sizes[-1] / _MOST_UNITS].min(initial=sizes[-1]))
    return float(unit) if abs(sizes / unit - np.rint(sizes / unit)).max() < 1e-6 else None


def are_explained(steps: Steps, is_calm: np.ndarray) -> bool:
    """Whether a diffusion's rests plainly come from filling or rounding. Whole numbers may be counts."""
    if is_whole(steps.change):
        return False
    unit, calm = unit_of(steps.change), steps.change[is_calm]
    return _catches_up(steps) or (
        unit is not None and len(calm) > 0 and _is_rounded_noise(np.rint(calm / unit))
    )


def _often_rests(change: np.ndarray) -> bool:
    """Whether a series stands still so often that it may do nothing but jump. Noise goes both ways."""
    share = np.count_nonzero(change == 0) / len(change)
    return bool(share > _OFTEN or (share > _OFTEN_ONE_WAY and is_one_way(change)))


def _mostly_rests(change: np.ndarray) -> bool:
    """Whole numbers are likely to be counts, so less is asked of them."""
    share = np.mean(change == 0)
    return bool(share > 0.5 or (share > 0.2 and is_whole(change)))


def _moves_where_it_never_rests(change: np.ndarray, chances: np.ndarray) -> bool:
    """Whether most moves start there, as those of an absorbed diffusion do."""
    return bool(np.count_nonzero(chances == 0) > np.count_nonzero(change) / 2)


def is_whole(change: np.ndarray) -> bool:
    return bool((change == np.rint(change)).all())


def _means(values: np.ndarray, bins: np.ndarray) -> np.ndarray:
    return np.bincount(bins, values) / np.bincount(bins).clip(1)


def _kurtosis(values: np.ndarray) -> tuple[float, float]:
    """The excess over a normal law's, and its error under that law."""
    squares = (values - values.mean()) ** 2
    return np.mean(squares**2) / (squares.mean() ** 2 or np.inf) - 3, np.sqrt(24 / len(values))


def _without_outliers(values: np.ndarray) -> np.ndarray:
    """A few large jumps would hide the shape of the noise."""
    return values[abs(values - values.mean()) <= 4 * values.std()]


def _is_positive(terms: np.ndarray) -> bool:
    """Whether their mean surely is."""
    return bool(terms.sum() > _SURE * np.linalg.norm(terms))


def _pairs_of_moves(steps: Steps) -> np.ndarray:
    """The first of each two moves in a row."""
    moved = steps.change != 0
    return np.flatnonzero(moved & np.roll(moved, -1) & steps.chained)


def _remembers_rests(steps: Steps, chances: np.ndarray) -> bool:
    """Whether rests come in runs or keep apart. A jump process is as likely to rest after one as ever."""
    rests = np.flatnonzero((steps.change == 0) & steps.chained)
    expected, doubt = chances[rests].sum(), _SURE * np.sqrt((1 - chances[rests]) @ chances[rests])
    excess = np.count_nonzero(steps.change[rests + 1] == 0) - expected
    return bool(excess > max(doubt, 0.15 * (len(rests) - expected)) or -excess > max(doubt, expected / 2))


def _catches_up(steps: Steps) -> bool:
    """Whether moves after rests are large, as they are when they span a filled gap."""
    return _is_positive(_growths(steps) - _CAUGHT_UP / 5)


def _surely_never_catches_up(steps: Steps) -> bool:
    return _is_positive(_CAUGHT_UP - _growths(steps))


def _growths(steps: Steps) -> np.ndarray:
    """The size of the move after each rest less that of the move before, over their sum."""
    moves, paths = np.flatnonzero(steps.change), np.cumsum(~steps.chained) - ~steps.chained
    is_across = (np.diff(moves) > 1) & (np.diff(paths[moves]) == 0)
    sizes = abs(steps.change[moves]) / np.sqrt(steps.duration[moves])
    return (np.diff(sizes) / (sizes[1:] + sizes[:-1]))[is_across]


def _sizes_cluster(steps: Steps, bins: np.ndarray) -> bool:
    """Whether large moves follow each other more than the state accounts for, as with a hidden volatility."""
    first = _pairs_of_moves(steps)
    sizes = [np.sqrt(abs(steps.change[each]) / np.sqrt(steps.duration[each])) for each in (first, first + 1)]
    before, after = (each - _means(each, bins[first])[bins[first]] for each in sizes)
    return _is_positive(before * after - _SLIGHT * before**2)


def _is_far_from_normal(steps: Steps) -> bool:
    """Whether moves are heavy-tailed or skewed. A pair of normal ones points in every direction alike."""
    first, moved = _pairs_of_moves(steps), steps.change != 0
    speed = steps.change.sum() / steps.duration[moved].sum()
    noise = (steps.change - speed * steps.duration) / np.sqrt(steps.duration)
    angles = np.arctan2(noise[first + 1], noise[first])
    tails, skew = np.cos(4 * angles), np.cos(3 * angles + np.pi / 4)
    return any(_is_positive(each - _FAINT) for each in (tails, skew, -skew))


def _scores(steps: Steps, bins: np.ndarray) -> np.ndarray:
    """The moves, on the scale of their bin. Roots give one that a few large jumps do not inflate."""
    moved = steps.change != 0
    moves, bins = steps.change[moved] / np.sqrt(steps.duration[moved]), bins[moved]
    noise = moves - _means(moves, bins)[bins]
    return noise / (_means(np.sqrt(abs(noise)), bins)[bins] ** 2).clip(1e-300)


def _is_peaked(steps: Steps, bins: np.ndarray) -> bool:
    """Whether the bulk of the moves has more kurtosis than a normal law, as sums of a few jumps have."""
    scores = _scores(steps, bins)
    kurtosis, error = _kurtosis(scores[abs(scores) <= 6 * np.median(abs(scores))])
    return bool(kurtosis > max(_SURE * error, _PEAKED))


def _has_tails_of_its_own(steps: Steps, bins: np.ndarray, chances: np.ndarray) -> bool:
    """Whether the moves have heavier tails than a varying number of ordinary jumps would give them.

    The rests tell how many jumps a step would hold, and the kurtosis of the steps is that of one jump over
    their number. Heavier tails are no evidence for jumps: Laplace noise with pauses has just the law of some.
    """
    lengths = steps.duration / _means(steps.duration, bins)[bins]
    squares = (steps.change - _means(steps.change, bins)[bins] * lengths) ** 2
    kurtoses = (squares / _means(squares, bins)[bins].clip(1e-300)) ** 2 - 3 * lengths**2
    return bool(np.mean(kurtoses[chances > 0] * -np.log(chances[chances > 0])) > _ORDINARY)


def _may_be_student(steps: Steps, bins: np.ndarray, chances: np.ndarray) -> bool:
    """Whether Student's t fits the moves, and about as well as sums of normal jumps, which it resembles."""
    scores = _scores(steps, bins)
    unit = np.median(abs(scores))
    inner = np.sinh(np.linspace(-2.5, 2.5, 25)) * unit
    counts = np.bincount(np.searchsorted(inner, scores), minlength=len(inner) + 1)
    edges = np.r_[-np.inf, inner, np.inf] / unit

    freedoms = 1 / np.linspace(0.01, 0.25, 25)[:, None, None]
    student = special.stdtr(freedoms, edges * _STRETCHES * special.stdtrit(freedoms, 0.75))
    numbers, mean = np.arange(1, 25), -np.log(chances[chances > 0].mean())
    weights = np.cumprod(mean / numbers)
    sizes = np.linspace(0, 4, 400)
    below = special.ndtr(sizes[:, None] / np.sqrt(numbers)) @ weights / weights.sum()
    sums = special.ndtr((edges * _STRETCHES * np.interp(0.75, below, sizes))[..., None] / np.sqrt(numbers))
    own, other = _deviance(counts, student), _deviance(counts, sums @ weights / weights.sum())
    return own < min(other + _TIE, 3 * len(counts) + _ROUGH * len(scores))


def _deviance(counts: np.ndarray, distributions: np.ndarray) -> float:
    """Of the best among these distribution functions, which are given at the edges of the cells."""
    expected = counts.sum() * np.diff(distributions).clip(1e-300)
    return float(2 * special.rel_entr(counts, expected).sum(axis=-1).min())


def _varies_as_jumps_do(change: np.ndarray, unit: float | None) -> bool:
    """Going one way, their variance is at least the mean times the unit, or its square over their number."""
    if unit is not None:
        return bool(change.var() > 0.5 * abs(change.mean()) * unit)
    return bool(change.var() > 0.75 * change.mean() ** 2 / -np.log(np.mean(change == 0)))


def _is_many_unit_jumps(steps: Steps, unit: float) -> bool:
    """Whether the third cumulant of a step equals its mean, as does the second if all go one way.

    Rounded noise has no reason to. Neighbouring steps are compared, since they share their rates.
    """
    first = np.flatnonzero(steps.chained[:-1] & steps.chained[1:])
    if len(first) < _FEWEST_COMPARED:
        return False
    units, times = (
        np.array([each[first + lag] for lag in range(3)]) for each in (steps.change / unit, steps.duration)
    )
    # Each column of weights takes nothing from a steady drift, however uneven the times.
    weights = np.array([-times[1], times[0] + times[2], -times[1]]) / times.sum(axis=0)
    bends, speeds = (weights * units).sum(axis=0), units.sum(axis=0) / times.sum(axis=0)
    power, speeds = (2, abs(speeds)) if is_one_way(steps.change) else (3, speeds)
    expected = speeds * (weights**power * times).sum(axis=0)
    excess = bends**power - expected
    doubt = _SURE * np.sqrt(2) * np.linalg.norm(excess)  # Each shares its steps with its neighbours.
    return bool(
        doubt < 0.6 * abs(expected.sum()) and abs(excess.sum()) < max(doubt, 0.1 * abs(expected.sum()))
    )


def _has_kurtosis_of_jumps(units: np.ndarray) -> bool:
    """The fourth over the second is at least 1 for jumps. Rounding adds next to nothing to it."""
    (kurtosis, error), (inner, _) = _kurtosis(units), _kurtosis(_without_outliers(units))
    is_from_outliers = inner < kurtosis / 2 - 0.05  # Trimming alone takes up to that much from a normal law.
    return bool(kurtosis > _SURE * error and 0.5 < kurtosis * units.var() < 4.5 and not is_from_outliers)


def _is_rounded_noise(units: np.ndarray) -> bool:
    """Whether rests are as common as a smooth density makes them, and a few unit jumps are ruled out."""
    if is_one_way(units):
        return False
    rests, beside = np.count_nonzero(units == 0), np.count_nonzero(abs(units) == 1) / 2
    if rests - 1.1 * beside * np.exp(min(0.5 / units.var(), 3)) > _SURE * np.sqrt(rests + beside / 2):
        return False
    kurtosis, error = _kurtosis(_without_outliers(units))
    return bool(units.var() > _FINE or (max(kurtosis, 0) + _SURE * error) * units.var() < 1)
