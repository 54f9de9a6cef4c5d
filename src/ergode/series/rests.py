"""Why a series often stands still: it only jumps, or it is a diffusion that is rounded, filled in or paused.

Reading a diffusion as jumps loses its drift and noise, while the reverse only widens an error bar. So jumps
need evidence. Moves are compared with their neighbours, which share their volatility.
"""

import numpy as np

from ergode.series.binning import Steps

_OFTEN, _OFTEN_ONE_WAY = 0.05, 0.001
_SURE = 3  # Standard errors.
_SLIGHT = 0.05  # A correlation that a rate which varies within a bin can cause.
_FAINT = 0.01  # A departure from normal moves that a diffusion with rare jumps can show.
_CAUGHT_UP = 0.12  # The mean of `_growths` if a move after a rest has twice the variance.
_FINE = 9  # The variance in squared units, beyond which unit jumps are as good as noise.


def is_often(change: np.ndarray) -> bool:
    """Whether a series stands still so often that it may do nothing but jump. Noise goes both ways."""
    share = np.count_nonzero(change == 0) / len(change)
    return bool(share > _OFTEN or (share > _OFTEN_ONE_WAY and is_one_way(change)))


def shares(change: np.ndarray, bins: np.ndarray) -> np.ndarray:
    """Of the steps in each bin that stand still."""
    return _means(change == 0, bins)


def is_one_way(change: np.ndarray) -> bool:
    return not change.min() < 0 < change.max()


def units_of(change: np.ndarray) -> np.ndarray | None:
    """The changes as whole multiples of the least. None if they are not."""
    sizes = abs(change)
    if not 0 < sizes.max() < 1e9 * (least := sizes.min(where=sizes > 0, initial=np.inf)):
        return None
    whole = np.rint(units := change / least)
    return whole if abs(units - whole).max() < 1e-6 else None


def only_jumps(steps: Steps, bins: np.ndarray) -> bool:
    """Whether one that often stands still is no diffusion that is rounded, filled in, paused or absorbed."""
    change, still = steps.change, steps.change == 0
    chances = shares(change, bins)[bins]
    if (chances == 0).sum() > (~still).sum() / 2:  # Most moves start where it never rests.
        return False
    if still.mean() > 0.5 or (still.mean() > 0.2 and (change % 1 == 0).all()):
        return True
    if _remembers_rests(steps, chances) or _catches_up(steps):
        return False
    units = units_of(change)
    if is_one_way(change):
        # The variance of jumps is at least the mean times the least size, and its square over their number.
        least = change.mean() ** 2 * 0.75 / -np.log(still.mean())
        return bool(change.var() > least if units is None else units.var() > 0.5 * abs(units.mean()))
    if _sizes_cluster(steps, bins):
        return False
    if units is None:
        return _is_positive(_CAUGHT_UP - _growths(steps)) and _is_far_from_normal(steps)
    return _has_cumulants_of_jumps(units)


def are_explained(steps: Steps, is_calm: np.ndarray) -> bool:
    """Whether a diffusion's rests plainly come from filling or rounding. Whole numbers may be counts."""
    if (steps.change % 1 == 0).all():
        return False
    units = units_of(steps.change)
    return _catches_up(steps) or (
        units is not None and bool(is_calm.any()) and _is_rounded_noise(units[is_calm])
    )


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


def _has_cumulants_of_jumps(units: np.ndarray) -> bool:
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
