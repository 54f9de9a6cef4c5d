"""Direction numbers. Point i is the exclusive or of the directions that the bits of i select."""

import functools
from pathlib import Path

import numpy as np

MOST_DIMENSIONS = 256
BITS = 32

_PLACES = np.arange(BITS, dtype=np.uint64)
_DIGITS = np.uint64(1) << (np.uint64(63) - _PLACES)


@functools.cache
def _table() -> list[str]:
    lines = Path(__file__).with_name("sobol.txt").read_text(encoding="ascii").splitlines()
    return [line for line in lines if not line.startswith("#")]


def _continued(line: str) -> list[int]:
    polynomial, *numbers = map(int, line.split())
    degree = len(numbers)
    while len(numbers) < BITS:
        following = numbers[-degree]
        for back in range(1, degree + 1):
            following ^= (polynomial >> (degree - back) & 1) * (numbers[-back] << back)
        numbers.append(following)
    return numbers


@functools.lru_cache(maxsize=16)
def directions(dimensions: int) -> np.ndarray:
    """(axis, bit): binary fractions, aligned with the top of a 64-bit word."""
    rows = [[1] * BITS, *map(_continued, _table()[: dimensions - 1])]
    return np.array(rows, np.uint64) * _DIGITS


def scrambled(dimensions: int, generator: np.random.Generator) -> np.ndarray:
    """Matousek's linear scramble: each digit also flips a random choice of the digits after it."""
    flips = _DIGITS | (random_words(generator, dimensions, BITS) >> (_PLACES + np.uint64(1)))
    present = (directions(dimensions)[:, None, :] & _DIGITS[:, None]) != 0
    return np.bitwise_xor.reduce(present * flips[:, :, None], axis=1)


def points(dimensions: int, bits: int, generator: np.random.Generator) -> np.ndarray:
    """The first 2**bits, as (point, axis), for use outside a kernel."""
    words = random_words(generator, 1, dimensions)
    for direction in scrambled(dimensions, generator).T[:bits]:
        words = np.concatenate([words, words ^ direction])
    return words * 2.0**-64


def halvings(dimensions: int, bits: int) -> np.ndarray:
    """Directions whose first 2**bits points are the corners of a grid, made by halving each axis in turn."""
    result, bit = np.zeros((dimensions, BITS), np.uint64), np.arange(bits)
    result[bit % dimensions, bit] = _DIGITS[bit // dimensions]
    return result


def random_words(generator: np.random.Generator, rows: int, columns: int) -> np.ndarray:
    return generator.bit_generator.random_raw((rows, columns))
