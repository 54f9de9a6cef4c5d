"""The error of a mean where correlations may decay as a power of the lag, so that no sum of them is complete.

The spectrum of such a series rises as a power of the frequency all the way down. That of a series with a slow
part rises too, but levels off. Whittle's likelihood weighs thousands of spectra of both kinds. The variance
of the mean is very sensitive to the exponent, so every exponent that fits has a say in it.
"""

import functools
import itertools
from typing import NamedTuple

import numpy as np
from scipy import fft, special

_FEWEST_POINTS, _MOST_POINTS = 100, 1 << 15
_BINS, _FEWEST_BINS = 30, 5
_BENT_BINS = 4  # The highest, where adding up blocks of points changes the shape of a spectrum.
_ROUGHNESS = 0.001  # The relative variance of a true spectrum about the nearest on the grid.
# A long series of fractional noise alone tells exponents apart that a mixture cannot.
_HURSTS, _MIXED = np.linspace(0.57, 0.98, 83), slice(2, None, 6)
# Most runs are a hundred times as long as their slowest decay. Mixtures with a slower one are less likely.
_USUAL_DECAYS = 100
_FILTERS = 1 - np.geomspace(1.1, 0.08, 50)  # Coefficients of an autoregression.
_FULL = 0.8  # From even odds up to these log odds, long memory counts ever more in an error bar.
_SURE = 2.0  # How far past those that are needed the log odds leave no room for short memory.
# The weight of cascades, and the log odds at which long memory sets the figure. A nonlinear function seldom
# has a normal law, and Whittle's likelihood is too sure of itself for any other.
_IF_NORMAL, _IF_NOT = (0.05, 1.0), (2.0, 2.0)
_MISFIT = 0.9  # In log-likelihood a bin, below a perfect fit. The true spectrum has about a half.
_NEGLIGIBLE = 1e-4
_COVERAGE, _REACH = 0.95, 1.96


class Steps(NamedTuple):
    """The number of points times the variance of their mean."""

    likely: float
    share: float  # Its relative error.
    covering: float  # The figure whose error bar holds the true mean as often as a normal one should.


class _Family(NamedTuple):
    shapes: np.ndarray  # Each row holds the steps of a candidate, and then its spectrum.
    log_priors: np.ndarray
    cautions: np.ndarray  # How many times over each counts in an error bar.


class _Spectra(NamedTuple):
    """The candidates, of which those with long memory come last."""

    edges: np.ndarray  # Of the bins of frequencies.
    weights: np.ndarray  # How many independent frequencies each bin is worth.
    inverses: np.ndarray  # (bins, candidates)
    logs: np.ndarray  # Weighted, and summed up to each bin.
    log_priors: np.ndarray
    steps: np.ndarray  # Of those with long memory, as are the cautions.
    cautions: np.ndarray
    cascades: int  # How many of those come just before them.


def allowed_for(scores: np.ndarray, summed: Steps) -> Steps:
    """`summed`, from a sum of correlations, raised as far as `scores` (paths, points) show long memory."""
    (paths, points), block = scores.shape, -(-scores.shape[1] // _MOST_POINTS)
    if points < _FEWEST_POINTS:
        return summed
    count = points if block == 1 else fft.prev_fast_len(points // block, real=True)
    spectra, blocks = _spectra(count, paths), scores[:, : count * block].reshape(paths, count, block)
    periodogram = _periodogram(blocks, spectra.edges)[: -_BENT_BINS if block > 1 else None]
    chances, levels = _posterior(periodogram, spectra)
    short, long = np.split(chances, [-len(spectra.cautions)])
    wary = long * spectra.cautions
    against = short[: -spectra.cascades].sum()
    if wary.sum() < against:
        return summed
    cascades, needed = _IF_NORMAL if _is_normal(scores) else _IF_NOT
    against += cascades * short[-spectra.cascades :].sum()
    log_odds, doubt = (np.log((each.sum() + 1e-9) / (against + 1e-9)) for each in (long, wary))
    return _between(
        summed, _averaged(levels[len(short) :] * spectra.steps, long, wary), log_odds - needed, doubt
    )


def _is_normal(scores: np.ndarray) -> bool:
    """Whether standardised values have about the skew and the kurtosis of a normal law."""
    squares = scores * scores
    return bool(abs(np.mean(squares * scores)) < 0.3 and abs(np.mean(squares * squares) - 3) < 0.5)


def _periodogram(blocks: np.ndarray, edges: np.ndarray) -> np.ndarray:
    """Of the sums along the last axis, averaged over the paths and over each bin."""
    modes = fft.rfft(np.einsum("pcb->pc", blocks))
    power = (modes.real**2 + modes.imag**2).sum(axis=0)[: edges[-1]] / blocks.size
    # A periodic series has no power at all in most bins.
    return np.add.reduceat(power, edges[:-1]) / np.diff(edges) + 1e-20


def _posterior(periodogram: np.ndarray, spectra: _Spectra) -> tuple[np.ndarray, np.ndarray]:
    """The relative chance and best level of each candidate, from as wide a band as any of them fits.

    Seasons, oscillations and smoothing lie outside all the families, but leave the lowest frequencies be.
    """
    fits = [_fit(periodogram, spectra)]
    if fits[0][0] > 0:
        fits += [_fit(periodogram[:bins], spectra) for bins in range(len(periodogram) - 2, _FEWEST_BINS, -2)]
    _, likelihoods, levels = min(fits, key=lambda fit: fit[0])
    logs = likelihoods + spectra.log_priors
    return np.exp((logs - logs.max()).clip(-50)), levels


def _fit(periodogram: np.ndarray, spectra: _Spectra) -> tuple[float, np.ndarray, np.ndarray]:
    """The best candidate's misfit beyond what is allowed, then the log-likelihood and level of each."""
    bins = len(periodogram)
    weights = spectra.weights[:bins]
    total = float(weights.sum())
    levels = np.einsum("b,bc->c", (weights * periodogram / total).astype(np.float32), spectra.inverses[:bins])
    likelihoods = -spectra.logs[bins - 1] - total * np.log(levels)
    misfit = -weights @ np.log(periodogram) - likelihoods.max()
    return misfit - _MISFIT * bins, likelihoods, levels


def _averaged(steps: np.ndarray, chances: np.ndarray, wary: np.ndarray) -> Steps:
    """The error of the mean is a mixture of normal laws, whose quantile Newton's method finds."""
    kept = wary > _NEGLIGIBLE * wary.max()
    logs, deviations = np.log(steps[kept]), np.sqrt(2 * steps[kept])
    centre, chances = np.average(logs, weights=chances[kept]), wary[kept] / wary[kept].sum()
    reach = _REACH * np.exp(centre / 2)
    for _ in range(5):
        slope = chances @ (np.exp(-((reach / deviations) ** 2)) / deviations) * 2 / np.sqrt(np.pi)
        reach += (_COVERAGE - chances @ special.erf(reach / deviations)) / slope
    return Steps(np.exp(centre), np.sqrt(chances @ (logs - centre) ** 2), (reach / _REACH) ** 2)


def _between(short: Steps, long: Steps, lead: float, doubt: float) -> Steps:
    """The figure is one or the other, and never below `short`. Its errors leave room for both."""
    gap = max(np.log(long.likely / short.likely), 0)
    # Near a tie, all or nothing would make an error bar several times too large or too small.
    weight = np.clip(doubt / _FULL, 0, 1)
    covering = short.covering * max(long.covering / short.covering, 1) ** weight
    if lead < 0:
        room = weight * np.expm1(gap + long.share) / _REACH
        return Steps(short.likely, np.hypot(short.share, room), covering)
    room = -np.expm1(-gap) / _REACH * (lead < _SURE)
    return Steps(short.likely * np.exp(gap), np.hypot(np.expm1(long.share), room), covering)


@functools.lru_cache(maxsize=2)
def _spectra(points: int, paths: int) -> _Spectra:
    edges = np.unique(np.geomspace(1, (points + 1) // 2, _BINS).round().astype(int))
    weights = 1 / (1 / (paths * np.diff(edges)) + _ROUGHNESS)
    frequencies = np.sqrt(edges[:-1] * (edges[1:] - 1.0)) / points
    short, long = _families(frequencies, points)
    shapes = np.concatenate([family.shapes for family in short + long]).T.copy()
    logs = np.cumsum(weights[:, None] * np.log(shapes[1:]), axis=0)
    log_priors = np.concatenate([family.log_priors for family in short + long])
    # Single precision halves the time, and leaves a log-likelihood right to a hundredth or two.
    inverses, logs, log_priors = (each.astype(np.float32) for each in (1 / shapes[1:], logs, log_priors))
    cautions = np.concatenate([family.cautions for family in long])
    steps = shapes[0, -len(cautions) :].copy()
    return _Spectra(edges, weights, inverses, logs, log_priors, steps, cautions, len(short[-1].shapes))


def _families(frequencies: np.ndarray, points: int) -> tuple[list[_Family], list[_Family]]:
    """Those of short memory, and those of long. Their chances favour the decays of Markov processes."""
    times = np.append(0.01, np.exp(np.arange(np.log(0.4), np.log(points / 12), 0.25)))
    (noises, differenced), frequencies = _fractional_noises(frequencies, points), np.append(0, frequencies)
    decays = _decays(np.exp(-1 / times), frequencies)
    usual = np.minimum(points / _USUAL_DECAYS / times, 1)
    short = [
        _one_decay(times, frequencies),
        _two_decays(decays, times, 1.7 * usual),
        _three_decays(decays[1::2], 1.2 * usual[1::2]),
        _cascades(decays, times, 1.2 * usual),
    ]
    filtered = noises[_MIXED, None] * _decays(_FILTERS, frequencies)
    long = [_family(np.vstack([noises, differenced]), 1.0), _family(filtered, 0.2)]
    return short, [*long, _beneath(noises[_MIXED], decays, times[times < points / 200])]


def _family(shapes: np.ndarray, chances: np.ndarray | float, cautions: np.ndarray | float = 1.0) -> _Family:
    """The whole family has about the mean of `chances`, however many members it has."""
    each, cautions = (np.broadcast_to(field, shapes.shape[:-1]).ravel() for field in (chances, cautions))
    return _Family(shapes.reshape(-1, shapes.shape[-1]), np.log(each / len(each)), cautions)


def _beneath(noises: np.ndarray, decays: np.ndarray, times: np.ndarray) -> _Family:
    """Fractional noise plus a fast decay.

    Where the decay hides it, few frequencies speak for it, and missing it costs most of an error bar.
    """
    shares = np.geomspace(0.125, 5, 9)[:, None, None]
    is_hidden = (shares < 1.5) & (_HURSTS[_MIXED, None] > 0.69)
    cautions = np.where(is_hidden, np.where(times > 2, 14, 4), 1)
    return _family(shares[..., None] * noises[:, None] + decays[: len(times)], 0.3, cautions)


def _one_decay(times: np.ndarray, frequencies: np.ndarray) -> _Family:
    """Alone, or with errors of measurement. On a coarser grid, mixtures would fit these better."""
    decays = _decays(
        np.exp(-1 / np.append(times[0], np.geomspace(0.2, times[-1], 4 * len(times)))), frequencies
    )
    errors = np.append(0, np.geomspace(0.02, 0.3, 7))[:, None]
    return _family(decays + errors[..., None], np.where(errors, 3, 16))


def _two_decays(decays: np.ndarray, times: np.ndarray, chances: np.ndarray) -> _Family:
    slow, fast = np.nonzero(times[:, None] > 3 * times)
    return _family(np.geomspace(0.01, 10, 14)[:, None, None] * decays[slow] + decays[fast], chances[slow])


def _three_decays(decays: np.ndarray, chances: np.ndarray) -> _Family:
    """Of like variances and well apart, they pass for a power law over two or three decades."""
    triples = list(itertools.combinations(range(len(decays) - 4), 3))
    fast, middle, slow = np.array(triples, int).reshape(-1, 3).T
    shares = np.geomspace(0.1, 1, 5)[:, None, None]
    shapes = decays[fast] + shares[:, None] * (decays[middle + 2] + shares * decays[slow + 4])
    return _family(shapes, chances[slow + 4])


def _cascades(decays: np.ndarray, times: np.ndarray, chances: np.ndarray) -> _Family:
    """A slowest decay and a continuum of faster ones, as a nonlinear function of a Markov process has.

    The variance in decays faster than a given time grows as a power of it: the square root, for an indicator.
    """
    shares, powers = np.array([0.25, 0.45, 0.7, 1])[:, None, None, None], np.array([0.35, 0.5, 0.7, 1])
    ratios = np.append(times[1:], np.inf) / times[1:, None]
    faster = np.where(ratios <= 1, shares * ratios ** powers[:, None, None], 1)
    return _family(np.diff(faster, prepend=0) @ decays, chances[1:])


def _decays(coefficients: np.ndarray, frequencies: np.ndarray) -> np.ndarray:
    """The spectra of autoregressions of variance 1."""
    kept = coefficients[:, None]
    return (1 - kept**2) / ((1 - kept) ** 2 + 4 * kept * np.sin(np.pi * frequencies) ** 2)


def _fractional_noises(frequencies: np.ndarray, points: int) -> list[np.ndarray]:
    """The steps and spectra of fractional Gaussian noise, and then of fractionally differenced noise.

    They differ only at high frequencies. Hurwitz's zeta function adds up the aliases of a power law.
    """
    power, sines = 2 * _HURSTS[:, None] + 1, 2 * np.sin(np.pi * frequencies)
    aliases = (special.zeta(power, frequencies) + special.zeta(power, 1 - frequencies)) / (2 * np.pi) ** power
    scale = special.gamma(power) * np.sin(np.pi * _HURSTS[:, None]) * sines**2
    return [np.hstack([points ** (power - 2), scale * shape]) for shape in (aliases, sines**-power)]
