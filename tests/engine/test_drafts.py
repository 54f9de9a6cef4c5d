"""Long kernels start as a quickly made draft, which must never change a result."""

import functools
import threading
from concurrent.futures import CancelledError

import numpy as np
import pytest

from ergode.engine import kernel as kernels
from ergode.engine.cancellation import run_cancellably
from ergode.engine.expression import INT
from ergode.engine.functions import exp, multiply_add, sin
from ergode.engine.kernel import Fault, Kernel, compilations
from ergode.engine.lanes import Buffer, Variable, across, argument, fail, span
from ergode.engine.streams import Stream, keys

COUNT = 19


@pytest.fixture
def drafts(monkeypatch):
    """Call it to make every kernel begin as a draft, with so many seconds for each instruction."""

    def enable(seconds):
        kernels._draft.cache_clear()
        monkeypatch.setattr(kernels, "_LONGEST_PROGRAM_WITHOUT_DRAFT", 0)
        monkeypatch.setattr(kernels, "_DRAFT_SECONDS_PER_INSTRUCTION", seconds)

    return enable


def wander():
    with across(0, argument("count", INT)) as index:
        stream, place = Stream(index), Variable(Buffer("start")[index])
        with span(0, argument("steps", INT), interruptible=True):
            place.value = multiply_add(sin(place.value), 0.9, exp(-abs(place.value)) * stream.normal())
        fail(place.value != place.value, "lost", index)
        Buffer("end")[index] = place.value


def ends(kernel, steps, width=8, count=COUNT, in_place=False, start=1.0):
    start = np.full(count, start)
    end = start if in_place else np.zeros(count)
    kernel.launch({"count": count, "steps": steps, "start": start, "end": end, "keys": keys(3)}, count, width)
    return end


@pytest.mark.parametrize("width", [1, 4, 8])
def test_a_draft_gives_the_same_bits_and_faults(drafts, width):
    expected = ends(Kernel(wander), 200)
    drafts(1.0)
    kernel = Kernel(wander)
    np.testing.assert_array_equal(ends(kernel, 200, width), expected)
    before = compilations()
    assert ends(kernel, 200, width=1, count=1) == expected[0]
    assert compilations() == before
    with pytest.raises(Fault, match="lost"):
        ends(kernel, 2, width, start=np.nan)
    assert not kernel._compiled


@pytest.mark.parametrize("in_place", [False, True])
def test_a_long_launch_starts_again_unless_it_has_changed_its_input(drafts, in_place):
    # The first lanes have written their results by the time that the draft is due to give up.
    expected = ends(Kernel(wander), 300, count=100_000)
    drafts(1e-5)
    kernel = Kernel(wander)
    np.testing.assert_array_equal(ends(kernel, 300, count=100_000, in_place=in_place), expected)
    assert bool(kernel._compiled) != in_place
    ends(kernel, 1)
    assert kernel._compiled


def test_a_draft_can_be_cancelled(drafts):
    drafts(1.0)
    kernel, cancel = Kernel(wander), np.zeros(1, np.int64)
    ends(kernel, 1)
    threading.Timer(0.02, cancel.fill, [1]).start()
    with pytest.raises(CancelledError):
        run_cancellably(lambda *_: ends(kernel, 10**12), cancel, 0, 1)
    assert not kernel._compiled


@pytest.mark.parametrize("width", [1, 8])
def test_thousands_of_constants_keep_their_values(width):
    weights = np.random.default_rng(1).normal(size=4200).tolist()

    def describe():
        with across(0, argument("count", INT)) as index:
            start = Buffer("start")[index]
            Buffer("end")[index] = functools.reduce(
                lambda so_far, each: so_far + each * start, weights, start
            )

    expected = functools.reduce(lambda so_far, each: so_far + each * 0.3, weights, 0.3)
    np.testing.assert_array_equal(ends(Kernel(describe), 0, width, start=0.3), expected)
