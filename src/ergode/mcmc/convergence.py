"""Rank-normalised split R-hat and effective sample sizes, for many quantities at once.

The definitions are those of Vehtari, Gelman, Simpson, Carpenter and Buerkner, Bayesian Analysis 16 (2021).
Arrays of draws are `(quantity, chain, draw)`.
"""

import functools
from typing import NamedTuple

import numpy as np
from scipy import fft, special

_NUMBERS_AT_A_TIME = 2**18
_TAILS = (0.05, 0.95)
LEAST_DRAWS = 8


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
    order = (rows.argsort(axis=1) + np.arange(0, rows.size, count)[:, None]).ravel()
    ordered = rows.ravel()[order]
    fresh = np.ones(rows.size + 1, bool)
    np.not_equal(ordered[1:], ordered[:-1], out=fresh[1:-1])
    fresh[::count] = True
    edges = np.flatnonzero(fresh)
    lengths = np.diff(edges)
    scores = np.empty(rows.size, np.float32)
    scores[order] = np.repeat(_scores(count)[2 * (edges[:-1] % count) + lengths - 1], lengths)
    return scores.reshape(draws.shape), ordered.reshape(rows.shape)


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
    bulk = effective_size(scores)
    tail = np.fmin(*(effective_size((draws <= edge).astype(np.float32)) for edge in (low, high)))
    tail = np.where(np.isnan(tail), bulk, tail)  # A discrete quantity may have nothing beyond a quantile.
    return np.where(constant, np.nan, r_hat), np.where(constant, 1.0, bulk), np.where(constant, 1.0, tail)


def diagnose(draws: np.ndarray) -> Diagnosis:
    """All NaN if the chains are too short to split."""
    if draws.shape[-1] < LEAST_DRAWS:
        return Diagnosis(*np.full((3, len(draws)), np.nan))
    block = max(1, _NUMBERS_AT_A_TIME // draws[0].size)
    with np.errstate(all="ignore"):
        parts = [_diagnose(split(draws[start : start + block])) for start in range(0, len(draws), block)]
    return Diagnosis(*np.concatenate(parts, axis=1))


def size_for_mean(draws: np.ndarray) -> np.ndarray:
    """The effective size of the values themselves, which gives the error of their mean."""
    if draws.shape[-1] < LEAST_DRAWS:
        return np.full(len(draws), np.nan)
    with np.errstate(all="ignore"):
        return np.concatenate([effective_size(split(each[None])) for each in draws])
