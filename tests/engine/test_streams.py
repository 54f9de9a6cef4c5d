"""Random streams: the published algorithm, agreement between lanes and Numba, and the laws drawn."""

import mpmath
import numpy as np
import pytest
from scipy import stats

from ergode.engine import generator, native
from ergode.engine.expression import INT
from ergode.engine.functions import exp
from ergode.engine.kernel import Kernel
from ergode.engine.lanes import Buffer, Variable, across, argument, span, when
from ergode.engine.streams import EarlyNormals, EarlyWaits, Stream, keys

WORD = 2**64 - 1
DRAWS = 200_000


def xoshiro256_plus_plus(state, scrambled=True):
    """Blackman and Vigna's generator on Python's integers, step by step as in their paper."""

    def rotate_left(word, places):
        return (word << places & WORD) | word >> (64 - places)

    s = list(state)
    while True:
        plus = (s[0] + s[3]) & WORD
        yield (rotate_left(plus, 23) + s[0]) & WORD if scrambled else plus
        shifted = s[1] << 17 & WORD
        s[2] ^= s[0]
        s[3] ^= s[1]
        s[1] ^= s[2]
        s[0] ^= s[3]
        s[2] ^= shifted
        s[3] = rotate_left(s[3], 45)


def draw(values, paths, dtype=np.float64, seed=7, purpose=0, width=None):
    """One row for each of `values(stream)`, and one column for each path."""
    rows = []

    def describe():
        with across(0, argument("paths", INT)) as path:
            rows.extend(values(Stream(path, purpose)))
            for row, value in enumerate(rows):
                Buffer("out", dtype)[path + row * argument("paths", INT)] = value

    kernel = Kernel(describe)
    out = np.empty((len(rows), paths), dtype)
    kernel.launch({"paths": paths, "out": out, "keys": keys(seed, 2)}, paths, width)
    return out


def words(count, paths, **options):
    return draw(lambda stream: [stream.bits() for _ in range(count)], paths, np.int64, **options).view(
        np.uint64
    )


def start_of(path):
    return tuple(map(np.uint64, native.open_stream(generator.key_from(7), path)))


def test_the_reference_gives_the_known_first_outputs():
    outputs = xoshiro256_plus_plus([1, 2, 3, 4])
    assert [next(outputs) for _ in range(4)] == [41943041, 58720359, 3588806011781223, 3591011842654386]


@pytest.mark.parametrize("width", [1, 4, 8, 16])
def test_lanes_follow_the_published_algorithm(width):
    for path, drawn in enumerate(words(12, 19, width=width).T):
        outputs = xoshiro256_plus_plus(map(int, start_of(path)))
        assert drawn.tolist() == [next(outputs) for _ in drawn]


def test_numba_draws_the_same_stream():
    in_lanes = zip(words(3, 5)[2], draw(lambda stream: [stream.uniform()], 5)[0], strict=True)
    for path, (third_word, uniform) in enumerate(in_lanes):
        state = start_of(path)
        assert native.next_uniform(state)[0] == uniform
        for _ in range(3):
            third, state = native.next_uniform(tuple(map(np.uint64, state)))
        assert int(third * 2**52) == int(third_word) >> 12


def test_a_stream_waits_while_its_lane_sits_out():
    def skipping(stream):
        with when(stream.bits() < 0):
            stream.bits()
        return [stream.bits()]

    first, second, third = words(3, 50).view(np.int64)
    np.testing.assert_array_equal(draw(skipping, 50, np.int64)[0], np.where(first < 0, third, second))


def test_paths_seeds_and_purposes_are_unrelated():
    first = words(1, DRAWS)[0]
    for other in (np.roll(first, 1), words(1, DRAWS, seed=8)[0], words(1, DRAWS, purpose=1)[0]):
        differing = np.unpackbits((first ^ other).view(np.uint8)).reshape(DRAWS, 64).mean(axis=0)
        assert np.abs(differing - 0.5).max() < 4.5 * 0.5 / np.sqrt(DRAWS)


def uniform_and_survival(uniform, exponential):
    return [uniform, exp(-exponential)]


@pytest.mark.parametrize(
    ("values", "law"),
    [
        (lambda stream: [stream.uniform(), stream.uniform()], stats.uniform),
        (lambda stream: [stream.exponential(), stream.exponential()], stats.expon),
        (lambda stream: stream.normal_pair(), stats.norm),
        (lambda stream: uniform_and_survival(*stream.uniform_and_exponential()), stats.uniform),
    ],
)
def test_laws(values, law):
    pair = draw(values, DRAWS)
    for row in pair:
        assert stats.kstest(row, law.cdf).pvalue > 1e-4
        assert stats.binomtest(int((row > law.isf(1e-3)).sum()), DRAWS, 1e-3).pvalue > 1e-4
    assert stats.kstest(1.05 * pair[0], law.cdf).pvalue < 1e-6
    cells = np.histogram2d(*law.cdf(pair), bins=12, range=[(0, 1)] * 2)[0]
    assert stats.chisquare(cells.ravel()).pvalue > 1e-4


def test_uniforms_and_exponentials_are_precise():
    uniforms = draw(lambda stream: [stream.uniform()], DRAWS)[0]
    np.testing.assert_array_equal(uniforms, ((words(1, DRAWS)[0] >> np.uint64(12)) + 0.5) / 2**52)
    np.testing.assert_allclose(
        draw(lambda stream: [stream.exponential()], DRAWS)[0], -np.log(uniforms), rtol=1e-15
    )


def test_two_words_follow_xoshiro256_plus():
    drawn = draw(lambda stream: [*stream.two_words(), *stream.two_words()], 19, np.int64).view(np.uint64)
    for path, own in enumerate(drawn.T):
        outputs = xoshiro256_plus_plus(map(int, start_of(path)), scrambled=False)
        assert own.tolist() == [next(outputs) for _ in own]


def test_normals_are_precise_out_to_the_last_one():
    """The pair must lie on the circle and at the angle that the two words stand for."""
    source = np.random.default_rng(1)
    angular = source.integers(-(2**63), 2**63, 400)
    small = source.integers(2**52, size=200) >> source.integers(53, size=200)
    radial = np.concatenate([small, 2**52 - 1 - small])
    assert {0, 2**52 - 1} <= set(radial)

    def describe():
        with across(0, len(radial)) as row:
            stream = Stream(row)
            stream.two_words = lambda: [Buffer(name, np.int64)[row] for name in ("radial", "angular")]
            Buffer("out").write(2 * row, stream.normal_pair())

    pairs = np.empty((len(radial), 2))
    Kernel(describe).launch({"radial": radial, "angular": angular, "out": pairs, "keys": keys(1)}, 8)
    with mpmath.workdps(40):
        for first, second, pair in zip(radial.tolist(), angular.tolist(), pairs, strict=True):
            radius = mpmath.sqrt(-2 * mpmath.log((first + mpmath.mpf(0.5)) / 2**52))
            angle = mpmath.pi / 2 * (second % 2**52) / 2**52
            expected = [float(radius * mpmath.sin(angle)), float(radius * mpmath.cos(angle))]
            np.testing.assert_allclose(np.abs(pair), expected, rtol=0, atol=1e-15 * float(radius))


def test_early_draws_are_the_same_numbers():
    def three(source, method):
        if not isinstance(source, Stream):
            source.begin()
        return [each for _ in range(3) for each in getattr(source, method)()]

    plain = draw(lambda stream: three(stream, "normal_pair"), 50)
    np.testing.assert_array_equal(draw(lambda stream: three(EarlyNormals(stream), "normal_pair"), 50), plain)
    plain = draw(lambda stream: three(stream, "uniform_and_exponential"), 50)
    early = draw(lambda stream: three(EarlyWaits(stream), "uniform_and_exponential"), 50)
    np.testing.assert_array_equal(early[1::2], plain[1::2])
    np.testing.assert_array_equal(early[0], plain[4])


def test_a_loop_leaves_alone_the_lanes_that_sit_it_out():
    def skipping(stream):
        count = Variable(0)
        with when(stream.bits() < 0), span(0, 2):
            stream.bits()
            count.value += 1
        return [stream.bits(), count.value]

    first, second, _, fourth = words(4, 50).view(np.int64)
    expected = [np.where(first < 0, fourth, second), 2 * (first < 0)]
    np.testing.assert_array_equal(draw(skipping, 50, np.int64), expected)


def test_any_rng_resolves_to_a_seed_that_repeats_it():
    assert generator.resolve_seed(np.int32(5)) == 5
    assert generator.resolve_seed(None) != generator.resolve_seed(None)
    source = np.random.default_rng(1)
    seed = generator.resolve_seed(source)
    assert seed == generator.resolve_seed(seed) == generator.resolve_seed(np.random.default_rng(1))
    assert seed != generator.resolve_seed(source)
    for unfit in (-1, 0.5, "seed"):
        with pytest.raises(ValueError, match="rng must be"):
            generator.resolve_seed(unfit)
