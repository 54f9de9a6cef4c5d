"""Rank-normalised split R-hat and effective sample sizes, for many quantities at once.

The definitions are those of Vehtari, Gelman, Simpson, Carpenter and Buerkner, Bayesian Analysis 16 (2021).
Arrays of draws are `(quantity, chain, draw)`.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from scipy import fft, special

_NUMBERS_AT_A_TIME = 2**15
_TAILS = (0.05, 0.95)
LEAST_DRAWS = 8
_BATCHES = 10


class Diagnosis(NamedTuple):
    """For each quantity. One that never changes has NaN for R-hat, and is worth one draw."""

    r_hat: np.ndarray
    bulk: np.ndarray
    tail: np.ndarray

    @property
    def least(self) -> np.ndarray:
        return np.minimum(self.bulk, self.tail)


def split(draws: np.ndarray) -> np.ndarray:
    """Each chain as two, so that a trend shows as disagreement."""
    half = draws.shape[-1] // 2
    return np.concatenate([draws[..., :half], draws[..., -half:]], axis=1, dtype=float)


@functools.lru_cache(maxsize=2)
def _scores(count: int) -> np.ndarray:
    """The normal score of each rank and half rank, by twice the rank from 0."""
    return special.ndtri((np.arange(2 * count - 1) / 2 + 0.625) / (count + 0.25)).astype(np.float32)


def _normalised(draws: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The normal scores of the ranks, ties sharing one, and each quantity's draws in order."""
    rows = np.ascontiguousarray(draws).reshape(len(draws), -1)
    count = rows.shape[1]
    order = rows.argsort(axis=1)
    order += np.arange(0, rows.size, count)[:, None]
    ordered, scores = rows.take(order), np.empty(rows.size, np.float32)
    fresh = np.ones(rows.shape, bool)
    np.not_equal(ordered[:, 1:], ordered[:, :-1], out=fresh[:, 1:])
    scores[order] = _scores(count)[::2]
    # Ties are the runs that begin with a fresh value and go on with others.
    changes = np.flatnonzero(np.diff(fresh.ravel(), append=True))
    firsts, lengths = changes[::2], changes[1::2] - changes[::2] + 1
    tied = ~fresh.ravel()
    tied[firsts] = True
    scores[order.ravel()[tied]] = _scores(count)[2 * (firsts % count) + lengths - 1].repeat(lengths)
    return scores.reshape(draws.shape), ordered


def _variances(draws: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The centred chains, their mean variance, and the variance that allows for their disagreement."""
    length, means = draws.shape[-1], draws.mean(axis=-1, keepdims=True)
    centred = draws - means
    within = np.einsum("qcd,qcd->qc", centred, centred).mean(axis=1, dtype=float) / (length - 1)
    return centred, within, within * (length - 1) / length + means[..., 0].var(axis=1, ddof=1, dtype=float)


def _r_hat(draws: np.ndarray) -> np.ndarray:
    _, within, pooled = _variances(draws)
    return np.sqrt(pooled / within)


def effective_size(draws: np.ndarray) -> np.ndarray:
    """By Geyer's initial monotone sequence, for chains that are split already. NaN for a constant."""
    _, chains, length = draws.shape
    centred, within, pooled = _variances(draws)
    padded = fft.next_fast_len(2 * length, real=True)
    spectra = fft.rfft(centred, padded).view(centred.dtype)
    power = np.einsum("qcf,qcf->qf", spectra, spectra).reshape(len(draws), -1, 2).sum(axis=-1, dtype=float)
    covariances = fft.irfft(power, padded)[:, : length - length % 2] / (chains * length)
    correlations = 1 - (within[:, None] - covariances) / pooled[:, None]
    correlations[:, 0] = 1.0
    pairs = np.minimum.accumulate(correlations[:, ::2] + correlations[:, 1::2], axis=1)
    time = np.maximum(2 * np.maximum(pairs, 0).sum(axis=1) - 1, 1 / np.log10(chains * length))
    return np.where(pooled > 0, chains * length / time, np.nan)


def _diagnose(draws: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    scores, ordered = _normalised(draws)
    count, constant = ordered.shape[1], ordered[:, 0] == ordered[:, -1]
    median = (ordered[:, (count - 1) // 2] + ordered[:, count // 2]) / 2
    r_hat = np.fmax(_r_hat(scores), _r_hat(_normalised(abs(draws - median[:, None, None]))[0]))
    low, high = (ordered[:, int(share * (count - 1)), None, None] for share in _TAILS)
    series = np.concatenate([scores, draws <= low, draws <= high], dtype=np.float32)
    bulk, *tails = effective_size(series).reshape(3, -1)
    tail = np.fmin(*tails)
    tail = np.where(np.isnan(tail), bulk, tail)  # A discrete quantity may have nothing beyond a quantile.
    return np.where(constant, np.nan, r_hat), np.where(constant, 1.0, bulk), np.where(constant, 1.0, tail)


def _in_blocks(compute: Callable[[np.ndarray], Any], draws: np.ndarray) -> np.ndarray:
    """On the split chains of as many quantities at a time as fit in the cache."""
    block = max(1, _NUMBERS_AT_A_TIME // draws[0].size)
    with np.errstate(all="ignore"):
        parts = [compute(split(draws[start : start + block])) for start in range(0, len(draws), block)]
    return np.concatenate(parts, axis=-1)


def diagnose(draws: np.ndarray) -> Diagnosis:
    """All NaN if the chains are too short to split."""
    if draws.shape[-1] < LEAST_DRAWS:
        return Diagnosis(*np.full((3, len(draws)), np.nan))
    return Diagnosis(*_in_blocks(_diagnose, draws))


def glance(trace: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Rough R-hats and effective sizes of a trace `(draw, quantity, chain)`, without ranks or spectra.

    They come from the means of batches, of the values and of their distances from the middle.
    """
    length = len(trace) // _BATCHES
    few = np.sort(trace[:: max(len(trace) // 16, 1)].transpose(1, 0, 2).reshape(trace.shape[1], -1))
    low, middle, high = few[:, (np.array([0.16, 0.5, 0.84]) * few.shape[1]).astype(int), None].swapaxes(0, 1)
    values = np.empty((_BATCHES * length, *trace.shape[1:]), np.float32)
    r_hats, sizes = [], []
    with np.errstate(all="ignore"):
        np.subtract(trace[: len(values)], middle, out=values, casting="unsafe")
        values *= (2 / (high - low)).astype(np.float32)
        for change in (lambda: np.clip(values, -3, 3, out=values), lambda: np.abs(values, out=values)):
            means = change().reshape(_BATCHES, length, *trace.shape[1:]).mean(axis=1)
            squares = np.einsum("dqc,dqc->q", values, values) / (len(values) * trace.shape[2])
            variance = squares - means.mean(axis=(0, 2)) ** 2
            between = means.reshape(2, -1, *trace.shape[1:]).mean(axis=1).var(axis=(0, 2), ddof=1)
            r_hats.append(np.sqrt(1 - 2 / len(values) + between / (variance - between)))
            sizes.append(_BATCHES * trace.shape[2] * variance / means.var(axis=(0, 2), ddof=1))
    return np.max(r_hats, axis=0), np.min(sizes, axis=0)


def size_for_mean(draws: np.ndarray) -> np.ndarray:
    """The effective size of the values themselves, which gives the error of their mean."""
    if draws.shape[-1] < LEAST_DRAWS:
        return np.full(len(draws), np.nan)
    return _in_blocks(effective_size, draws)
