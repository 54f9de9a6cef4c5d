"""The xoshiro256++ generator and its seeding, written once for lanes and for Numba.

The functions use only wrapping 64-bit operators and logical shifts, so they run unchanged on the
engine's integer expressions and on Numba's uint64. See Blackman and Vigna, "Scrambled linear
pseudorandom number generators" (2021).
"""

import secrets
from typing import Any

import numpy as np

State = tuple[Any, Any, Any, Any]
Seed = int | np.integer | np.random.Generator | np.random.SeedSequence | np.random.BitGenerator | None

# Numba turns a mix of uint64 and Python int into int64 or float, hence the typed constants.
_word = np.uint64


def rotate(word: Any, places: int) -> Any:
    return (word << _word(places)) | (word >> _word(64 - places))


def advance(state: State) -> tuple[Any, State]:
    """Return 64 random bits and the next state."""
    a, b, c, d = state
    bits = rotate(a + d, 23) + a
    c, d = c ^ a, d ^ b
    return bits, (a ^ d, b ^ c, c ^ (b << _word(17)), rotate(d, 45))


def scramble(word: Any) -> Any:
    """The finaliser of SplitMix64: a bijection in which each input bit flips half the output."""
    word = (word ^ (word >> _word(30))) * _word(0xBF58476D1CE4E5B9)
    word = (word ^ (word >> _word(27))) * _word(0x94D049BB133111EB)
    return word ^ (word >> _word(31))


def first_state(key: State, index: Any) -> State:
    """The state of stream `index`. Each word is a keyed bijection of it, so no two streams share one."""
    a, b, c, d = key
    return (
        scramble(scramble(index + a) ^ b),
        scramble(scramble(index + b) ^ c),
        scramble(scramble(index + c) ^ d),
        scramble(scramble(index + d) ^ a),
    )


def resolve_seed(rng: Seed) -> int:
    """Reduce any `rng` argument to one integer that repeats the run when passed as `rng`."""
    if isinstance(rng, int | np.integer) and not isinstance(rng, bool) and rng >= 0:
        return int(rng)
    if rng is None:
        return secrets.randbits(63)
    try:
        generator = np.random.default_rng(rng)
    except (TypeError, ValueError):
        raise ValueError(
            f"rng must be None, an integer of at least 0 or a numpy Generator, not {rng!r}."
        ) from None
    return int(generator.integers(2**63))


def key_from(seed: int, purpose: int = 0) -> np.ndarray:
    """The four words that, with an index, fix a stream. Different purposes give unrelated streams."""
    return np.random.SeedSequence(seed, spawn_key=(purpose,)).generate_state(4, np.uint64)
