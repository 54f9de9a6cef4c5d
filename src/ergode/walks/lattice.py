"""Directions, symmetries and short walks of the square and cubic lattices.

Direction 2a points along axis a and direction 2a + 1 against it. The square lattice is the plane z = 0
of the cubic one, and its 8 symmetries come first among the 48, so both share every table.
"""

import functools
import itertools
from typing import Any

import numpy as np
from numba.extending import register_jitable

# A site of a short walk is one integer, x + SPAN y + SPAN² z. Walks under SPAN / 2 steps unpack exactly.
SPAN = 1024
PACKED_STEP = np.array([1, -1, SPAN, -SPAN, SPAN**2, -(SPAN**2)], np.int32)


def _images() -> np.ndarray:
    images = [
        [2 * axes[axis] + (flips[axis] ^ against) for axis in range(3) for against in range(2)]
        for axes in itertools.permutations(range(3))
        for flips in itertools.product(range(2), repeat=3)
    ]
    return np.array(sorted(images, key=lambda image: image[4] != 4), np.uint8)


def _numbers(images: np.ndarray) -> np.ndarray:
    """The number of each symmetry in an array of their images."""
    return (images[..., None, :] == IMAGE).all(axis=-1).argmax(axis=-1).astype(np.uint8)


IMAGE = _images()  # IMAGE[g, d] is where symmetry g sends direction d. Symmetry 0 is the identity.
SOURCE = np.argsort(IMAGE, axis=1).astype(np.uint8)  # SOURCE[g, d] is the direction that g sends to d.
INVERSE = _numbers(SOURCE)
PRODUCT = _numbers(IMAGE[:, IMAGE])  # PRODUCT[g, h] is h followed by g.
FACING = (IMAGE[:, :1] == np.arange(6)).argmax(axis=0).astype(np.uint8)  # Sends direction 0 to d.


@functools.cache
def all_walks(steps: int, dim: int) -> np.ndarray:
    """Every self-avoiding walk of a few steps: a row of packed sites each, starting with the origin."""
    if steps == 0:
        return np.zeros((1, 1), np.int32)
    shorter = all_walks(steps - 1, dim)
    ends = shorter[:, -1:] + PACKED_STEP[: 2 * dim]
    row, direction = np.nonzero((ends[:, :, None] != shorter[:, None, :]).all(axis=2))
    return np.column_stack([shorter[row], ends[row, direction]])


@register_jitable
def unpack(site: Any) -> tuple[Any, Any, Any]:
    """The coordinates of a packed site, or of an array of them."""
    half = SPAN // 2
    site = site + half * (1 + SPAN + SPAN * SPAN)
    return site % SPAN - half, site // SPAN % SPAN - half, site // (SPAN * SPAN) - half
