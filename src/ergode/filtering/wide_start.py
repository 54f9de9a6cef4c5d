"""The first rows of a Kalman filter whose start is so wide that the noise would vanish beside it in rounding.

They are taken in square roots, `covariance = root @ root.T`, by reflections, which subtract no variances.
"""

import functools
import math
from collections.abc import Iterator

import numpy as np

from ergode.filtering.linear import Matrices

# Beside the noise of a series: the widest variance that leaves a covariance five digits.
_WIDEST = 1e11
_SINGULAR = 1e-14


def _entry(table: np.ndarray, number: int) -> np.ndarray:
    return table[min(number, len(table) - 1)]


def _root(covariance: np.ndarray) -> np.ndarray:
    sds = np.sqrt(abs(covariance.diagonal()))
    sizes, directions = np.linalg.eigh(covariance / np.outer(*[np.where(sds > 0, sds, 1.0)] * 2))
    return sds[:, None] * directions * np.sqrt(np.where(sizes > _SINGULAR, sizes, 0.0))


def _triangle(root: np.ndarray) -> np.ndarray:
    """A lower root of the same covariance. Short columns keep their digits if long ones come first."""
    return np.transpose(np.linalg.qr(root.T[np.argsort(-abs(root).max(axis=0))], mode="r"))


@np.errstate(all="ignore")
def is_wide(model: Matrices, covariance: np.ndarray) -> bool:
    """Whether a series sees too wide a variable, now or after a move. Joseph's form serves a lone one."""
    if len(covariance) == 1 or covariance.max() * abs(model.slopes).max() ** 2 < _WIDEST * model.noises.min():
        return False
    squares, move = np.square(model.slopes).max(axis=0), np.square(model.moves).max(axis=0)
    noise = np.einsum("tii->ti", model.spreads).max(axis=0)
    seen, floors = (squares @ (each + move @ each) for each in (covariance.diagonal(), noise))
    floors += model.noises.min(axis=0)
    is_swamped = ((seen > _WIDEST * floors) & (floors > 0)).any()
    return bool(is_swamped) and all(np.isfinite(each).all() for each in (covariance, *model))


def filtered(
    model: Matrices, observed: np.ndarray, mean: np.ndarray, covariance: np.ndarray
) -> Iterator[tuple[float, np.ndarray, np.ndarray]]:
    """Each row's term, mean and root, until the covariance is narrow or a value has no spread."""
    root, noise_of = _root(covariance), functools.cache(lambda move: _root(_entry(model.spreads, move)))
    for row, move in enumerate(model.which):
        if move >= 0:
            matrix = _entry(model.moves, move)
            mean = matrix @ mean + _entry(model.shifts, move)
            root = _triangle(np.hstack([matrix @ root, noise_of(move)]))
        term = 0.0
        for series in np.flatnonzero(~np.isnan(observed[row])):
            slopes, joint = _entry(model.slopes, row)[series], np.zeros((len(mean) + 1,) * 2)
            joint[0, 0], joint[0, 1:] = math.sqrt(_entry(model.noises, row)[series]), slopes @ root
            joint[1:, 1:] = root
            if not (joint := _triangle(joint))[0, 0]:
                return
            score = (observed[row, series] - _entry(model.offsets, row)[series] - slopes @ mean) / joint[0, 0]
            mean, root = mean + score * joint[1:, 0], joint[1:, 1:]
            term -= (score * score + math.log(2 * math.pi * joint[0, 0] ** 2)) / 2
        yield term, mean, root
        if not is_wide(model, root @ root.T):
            return


def smooth(model: Matrices, roots: list[np.ndarray], means: np.ndarray, covariances: np.ndarray) -> None:
    """The rows that have `roots`, in place, given that the later ones are smoothed."""
    for row in reversed(range(min(len(roots), len(means) - 1))):
        move, root = model.which[row + 1], roots[row]
        matrix, noise, size = _entry(model.moves, move), _root(_entry(model.spreads, move)), len(root)
        joint = _triangle(np.block([[matrix @ root, noise], [root, 0 * noise]]))
        ahead, shared = joint[:size, :size], joint[size:, :size]
        sds = np.maximum(np.linalg.norm(ahead, axis=1), 1e-300)
        gain = _solved(ahead / sds[:, None], shared) / sds
        rest = np.hstack([shared - gain @ ahead, joint[size:, size:]])
        means[row] += gain @ (means[row + 1] - matrix @ means[row] - _entry(model.shifts, move))
        covariances[row] = rest @ rest.T + gain @ covariances[row + 1] @ gain.T


def _solved(triangle: np.ndarray, sides: np.ndarray) -> np.ndarray:
    """`sides @ inverse(triangle)`, for one that may be singular."""
    if (abs(triangle.diagonal()) > _SINGULAR).all():
        return np.linalg.solve(triangle.T, sides.T).T
    return sides @ np.linalg.pinv(triangle, _SINGULAR)
