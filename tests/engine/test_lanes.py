"""The statements of kernels, each against plain Python and at every width."""

import pickle

import numpy as np
import pytest

from ergode.engine import functions
from ergode.engine.expression import FLOAT, INT, element, where
from ergode.engine.kernel import INTERPRETED_LANES, Fault, Kernel, compilations
from ergode.engine.lanes import (
    Buffer,
    Scratch,
    Variable,
    across,
    any_lane,
    argument,
    claim,
    fail,
    masked,
    repeat,
    span,
    when,
)
from ergode.engine.opaque import Opaque
from ergode.engine.streams import Stream, keys

WIDTHS = (1, 4, 8, 16)
COUNT = 37  # Leaves the last vector partly empty at every width.
INDICES = np.arange(COUNT)
UNTOUCHED = -77


class Interpreted(Opaque):
    def __init__(self, function, outputs=1, buffers=()):
        super().__init__(outputs, buffers)
        self.function, self.calls = function, []

    def compute(self, inputs, buffers):
        self.calls.append(inputs.copy())
        return np.reshape(self.function(*inputs, *buffers), (self.outputs, -1))


def launch_at_every_width(describe, count=COUNT, dtype=np.float64, **arguments):
    """The buffer "out", once it is known to be the same at every width and not to be overrun."""
    kernel, results = Kernel(describe), []
    for width in WIDTHS:
        out = np.full(count + 16, UNTOUCHED).astype(dtype)
        kernel.launch({"count": count, "out": out, "keys": keys(5), **arguments}, count, width)
        np.testing.assert_array_equal(out[count:], np.array(UNTOUCHED).astype(dtype))
        results.append(out[:count])
    for result in results[1:]:
        np.testing.assert_array_equal(result.view(np.uint8), results[0].view(np.uint8))
    return results[0]


def each_index(body, dtype=np.float64, **arguments):
    """`body(index)` for each index, computed in lanes."""

    def describe():
        with across(0, argument("count", INT)) as index:
            Buffer("out", dtype)[index] = body(index)

    return launch_at_every_width(describe, dtype=dtype, **arguments)


@pytest.mark.parametrize("block", [when, masked])
def test_lanes_that_sit_out_keep_their_variables(block):
    def body(index):
        value = Variable(0)
        with block(index % 2 == 0):
            value.value += 1
            with block(index % 3 == 0):
                value.value += 10
            with block(argument("off") > 0):
                value.value += 1000
        with block(index > 30):
            value.value += 100
        return value.value

    expected = (INDICES % 2 == 0) + 10 * (INDICES % 6 == 0) + 100 * (INDICES > 30)
    np.testing.assert_array_equal(each_index(body, off=0.0), expected)


@pytest.mark.parametrize("block", [when, masked])
@pytest.mark.parametrize("scattered", [False, True])
def test_lanes_that_sit_out_write_nothing(block, scattered):
    def describe():
        with across(0, argument("count", INT)) as index, block(index % 3 == 0):
            Buffer("out")[COUNT - 1 - index if scattered else index] = index

    expected = np.where(INDICES % 3 == 0, INDICES, UNTOUCHED)
    np.testing.assert_array_equal(launch_at_every_width(describe), expected[::-1] if scattered else expected)


@pytest.mark.parametrize("count", [0, 1, 16, 17])
def test_across_covers_exactly_its_range(count):
    np.testing.assert_array_equal(each_index(lambda index: index * 2, count=count), 2 * np.arange(count))


def test_a_value_is_a_snapshot():
    def body(index):
        first, second = Variable(index), Variable(-index)
        first.value, second.value = second.value, first.value
        return first.value * 100 + second.value

    np.testing.assert_array_equal(each_index(body), -99 * INDICES)


def test_nested_loops_of_different_lengths():
    def body(index):
        total = Variable(0)
        with span(1, index) as start:
            number = Variable(start + index)
            with repeat(lambda: number.value != 1):
                number.value = where(number.value % 2 == 0, number.value // 2, 3 * number.value + 1)
                total.value += 1
        return total.value

    def collatz_steps(number):
        return 0 if number == 1 else 1 + collatz_steps(3 * number + 1 if number % 2 else number // 2)

    expected = [sum(collatz_steps(start + index) for start in range(1, index)) for index in range(COUNT)]
    np.testing.assert_array_equal(each_index(body), expected)


def test_spans_with_steps():
    def body(index):
        total = Variable(0)
        with span(index, 3, -2) as falling, span(falling, 20, index % 3 + 1) as rising:
            total.value += falling * rising
        return total.value

    expected = [sum(a * b for a in range(i, 3, -2) for b in range(a, 20, i % 3 + 1)) for i in range(COUNT)]
    np.testing.assert_array_equal(each_index(body), expected)


def test_a_lane_that_left_a_loop_stays_out():
    def body(index):
        clock, rounds = Variable(0, uniform=True), Variable(0)
        with repeat(lambda: clock.value != index):
            clock.value += 1
            rounds.value += 1
        return rounds.value

    np.testing.assert_array_equal(each_index(body), INDICES)


def test_a_lane_that_left_a_loop_draws_no_more_in_its_condition():
    def body(index):
        stream = Stream(index)
        with repeat(lambda: stream.uniform() < 0.7):
            pass
        return stream.uniform()

    assert len(set(each_index(body))) == COUNT


def test_any_lane_sees_only_active_lanes():
    def body(index):
        seen = Variable(0.0)
        with masked(index % 2 == 0):
            seen.value = any_lane(index % 2 == 1) + 2 * any_lane(index % 2 == 0)
        return seen.value

    np.testing.assert_array_equal(each_index(body), 2 * (INDICES % 2 == 0))


@pytest.mark.parametrize("kind", [INT, FLOAT])
def test_scratch_belongs_to_its_lane_and_obeys_masks(kind):
    def body(index):
        table, other = Scratch(5, kind), Scratch(2, kind)
        with span(0, 5) as slot:
            table[slot] = index + slot
        other[0] = other[1] = 3
        with when(index % 2 == 0):
            table[index % 5] = 0
        with masked(index % 3 == 0):
            table[4] = -1
        return functions.total(table[slot] * 100**slot for slot in range(5)) + table[index % 4] / other[1]

    table = INDICES[:, None] + np.arange(5)
    table[INDICES[::2], INDICES[::2] % 5] = 0
    table[::3, 4] = -1
    expected = table @ 100 ** np.arange(5) + table[INDICES, INDICES % 4] / 3
    np.testing.assert_array_equal(each_index(body), expected)


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int16, np.uint16, np.int32, np.uint32, np.int64])
def test_narrow_buffers_keep_sign_and_size(dtype):
    limits = np.iinfo(dtype)
    given = np.random.default_rng(1).integers(limits.min, limits.max, COUNT, dtype, endpoint=True)

    def body(index):
        source = Buffer("given", dtype)
        return source[index] + source[COUNT - 1 - index] + source[3]

    wide = given.astype(np.int64)
    expected = wide + wide[::-1] + wide[3:4]
    np.testing.assert_array_equal(each_index(body, np.int64, given=given), expected)
    np.testing.assert_array_equal(each_index(body, dtype, given=given), expected.astype(dtype))


def test_elements_and_offset_reads():
    table = np.random.default_rng(2).normal(size=COUNT + 3)

    def body(index):
        return (
            element("table", index % 7) * element("table", 2) - Buffer("table")[index + argument("by", INT)]
        )

    np.testing.assert_array_equal(
        each_index(body, table=table, by=3), table[INDICES % 7] * table[2] - table[3:]
    )


def test_whole_numbers_wrap_and_shift_logically():
    def body(index):
        return ((index * 0x9E3779B97F4A7C15) >> 7) ^ (-index << 3) ^ (100 // index)

    expected = [(i * 0x9E3779B97F4A7C15 % 2**64 >> 7) ^ (-i << 3) ^ (100 // i) for i in range(1, COUNT)]
    assert each_index(body, np.int64)[1:].tolist() == expected


def arrivals(index, stream, wait):
    count, clock = Variable(0), Variable(0.0)
    with repeat(lambda: clock.value < index % 5):
        clock.value += wait(stream.exponential())
        with when(stream.uniform() < 0.5):
            count.value += 1
            clock.value += wait(clock.value) / 8
    return count.value + clock.value


@pytest.mark.parametrize("interpreted", [False, True])
def test_claiming_and_interpreting_change_no_bit(interpreted):
    root = Interpreted(np.sqrt)
    wait = (lambda value: root(value)[0]) if interpreted else functions.sqrt

    def claiming():
        index, stream = Variable(claim()), Stream()
        with repeat(lambda: index.value < argument("count", INT)):
            stream.restart(index.value)
            Buffer("out")[index.value] = arrivals(index.value, stream, wait)
            index.value = claim()

    expected = each_index(lambda index: arrivals(index, Stream(index), functions.sqrt))
    np.testing.assert_array_equal(launch_at_every_width(claiming), expected)
    np.testing.assert_array_equal(each_index(lambda index: arrivals(index, Stream(index), wait)), expected)


def test_an_interpreted_function_gets_active_lanes_in_few_calls():
    function = Interpreted(lambda x, y, table: (x + y, x * table[1]), outputs=2, buffers=["table"])
    count = 2 * INTERPRETED_LANES + 5

    def body(index):
        kept, result = Scratch(1), Variable(0.0)
        kept[0] = index
        with when(index % 3 == 0):
            total, product = function(index, argument("shift"))
            result.value = total - product
        return result.value + kept[0]

    indices = np.arange(count)
    result = each_index(body, count=count, shift=0.5, table=np.array([0.0, 4.0]))
    np.testing.assert_array_equal(result, np.where(indices % 3 == 0, 0.5 - 3 * indices, 0) + indices)
    assert len(function.calls) <= 3 * len(WIDTHS)
    seen = np.concatenate([inputs[0] for inputs in function.calls])
    np.testing.assert_array_equal(np.sort(seen), np.repeat(indices[::3], len(WIDTHS)))


def test_an_offset_index_outlives_an_interpreted_call():
    double = Interpreted(lambda x: 2 * x)

    def describe():
        with across(0, argument("count", INT) - 1) as index:
            Buffer("out")[index + 1] = double(Buffer("given")[index + 1])[0]

    np.testing.assert_array_equal(launch_at_every_width(describe, given=INDICES / 2)[1:], INDICES[1:])


@pytest.mark.parametrize("width", WIDTHS)
@pytest.mark.parametrize("interpreted", [False, True])
def test_fail_reports_the_first_active_lane(width, interpreted):
    def describe():
        with across(0, COUNT) as index, masked(index % 2 == 1):
            half = Interpreted(lambda x: x / 2)(index)[0] if interpreted else index / 2
            fail(index >= argument("limit"), "too far", index, half)

    kernel = Kernel(describe)
    kernel.launch({"limit": COUNT - 1.0}, COUNT, width)
    with pytest.raises(Fault) as caught:
        kernel.launch({"limit": 20.0}, COUNT, width)
    assert (caught.value.reason, caught.value.values.tolist()) == ("too far", [21, 10.5])


def test_fail_needs_an_active_lane_even_if_its_condition_is_uniform():
    def body(index):
        with masked(index < 0):
            fail(argument("rate") < 0, "negative", index)
        return index

    np.testing.assert_array_equal(each_index(body, rate=-1.0), INDICES)


def test_code_is_shared_only_between_equal_programs():
    def scaled(factor):
        return each_index(lambda index: 1 / ((index + 1) * factor))

    assert (scaled(0.0) == np.inf).all()
    before = compilations()
    scaled(0.0)
    assert compilations() == before
    assert (scaled(-0.0) == -np.inf).all()


def write_indices():
    with across(0, 3) as index:
        Buffer("out")[index] = index


def test_a_compiled_kernel_can_be_pickled():
    kernel, out = Kernel(write_indices), np.zeros(3)
    kernel.compile(4)
    pickle.loads(pickle.dumps(kernel)).launch({"out": out}, 3)
    assert out.tolist() == [0, 1, 2]


@pytest.mark.parametrize("out", [np.zeros(3, np.int64), np.zeros(6)[::2]])
def test_an_unfit_buffer_is_refused(out):
    with pytest.raises(TypeError, match="contiguous array of float64"):
        Kernel(write_indices).launch({"out": out}, 3)


def test_misuse_is_refused_while_describing():
    def leak(index):
        with when(index > 0):
            return Variable(1).value

    def assign(variable, value):
        variable.value = value

    with pytest.raises(TypeError, match="finished block"):
        each_index(leak)
    with pytest.raises(TypeError, match="does not fit"):
        each_index(lambda index: assign(Variable(0), 0.5))
    with pytest.raises(TypeError, match="differs between lanes"):
        each_index(lambda index: assign(Variable(0, uniform=True), index))
    with pytest.raises(TypeError, match="neither true nor false"):
        each_index(lambda index: 1 if index > 0 else 0)
