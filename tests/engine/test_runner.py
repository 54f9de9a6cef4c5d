"""The runner: order, workers, errors, progress and cancellation."""

import _thread
import itertools
import multiprocessing
import os
import signal
import threading
from concurrent.futures import CancelledError, ProcessPoolExecutor, ThreadPoolExecutor

import numpy as np
import pytest
from numba.extending import overload

from ergode.engine.expression import INT
from ergode.engine.interrupts import generating_code
from ergode.engine.kernel import Fault, Kernel
from ergode.engine.lanes import Buffer, Variable, across, argument, fail, repeat
from ergode.engine.native import native
from ergode.engine.opaque import Opaque
from ergode.engine.runner import Runner, cancel_flag, require_memory
from ergode.engine.streams import Stream, keys

# How long to wait for something that should happen at once, before calling the test failed.
PATIENCE = 120


@pytest.fixture(scope="module")
def processes():
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as executor:
        yield executor


def bounds(start, stop):
    return start, stop


def fill_normals(runner, chunk, first_bad=1000):
    def describe():
        with across(0, argument("count", INT)) as row:
            path = row + argument("start", INT)
            fail(path >= argument("first_bad", INT), "bad path", path)
            Buffer("out")[row] = Stream(path).normal()

    kernel, out, fixed = Kernel(describe), np.zeros(1000), {"keys": keys(3), "first_bad": first_bad}
    runner.fill(
        lambda start, stop, rows: kernel.launch(
            {"start": start, "count": stop - start, **fixed, **rows}, stop - start
        ),
        {"out": out},
        chunk,
    )
    return out


@pytest.mark.parametrize(("total", "chunk"), [(0, 3), (1, 3), (6, 3), (7, 3), (100, 1)])
def test_chunks_tile_the_range(total, chunk):
    chunks = list(Runner(threads=2).map(bounds, total, chunk))
    assert chunks == [(start, min(start + chunk, total)) for start in range(0, total, chunk)]


def test_results_come_in_order_though_chunks_finish_out_of_order():
    last_done = threading.Event()

    def work(start, _stop):
        if start == 3:
            last_done.set()
        return start, start > 0 or last_done.wait(PATIENCE)

    assert list(Runner(threads=2).map(work, 4, 1)) == [(start, True) for start in range(4)]


@pytest.mark.parametrize("threads", [1, 3])
def test_exactly_so_many_threads_work_at_once(threads):
    everyone = threading.Barrier(threads, timeout=PATIENCE)

    def work(_start, _stop):
        everyone.wait()
        return threading.get_ident()

    assert len(set(Runner(threads=threads).map(work, 4 * threads, 1))) == threads


def test_only_a_few_chunks_run_ahead_of_the_reader():
    started = []
    results = Runner(threads=2).map(lambda start, _: started.append(start), 10**12, 1)
    assert len(list(itertools.islice(results, 5))) == 5
    results.close()
    assert len(started) < 50


def test_a_run_inside_a_run_does_not_wait_for_itself():
    runner = Runner(threads=1)
    assert list(runner.map(lambda _, stop: len(list(runner.map(bounds, stop, 1))), 3, 1)) == [1, 2, 3]


def test_the_answer_depends_on_neither_workers_nor_chunks(processes):
    expected = fill_normals(Runner(threads=1), 1000)
    assert len(set(expected)) == 1000
    with ThreadPoolExecutor(2) as threads:
        for runner, chunk in [
            (Runner(3), 1),
            (Runner(executor=threads), 7),
            (Runner(executor=processes), 300),
        ]:
            np.testing.assert_array_equal(fill_normals(runner, chunk), expected)


def test_an_executor_runs_lambdas_in_its_processes(processes):
    assert os.getpid() not in list(Runner(executor=processes).map(lambda *_: os.getpid(), 4, 1))


def test_the_earliest_fault_reaches_the_caller(processes):
    for runner in (Runner(threads=2), Runner(executor=processes)):
        with pytest.raises(Fault) as caught:
            fill_normals(runner, 100, first_bad=437)
        assert (caught.value.reason, caught.value.values.tolist()) == ("bad path", [437])


def test_a_timeout_in_the_work_is_an_error_like_any_other():
    def work(_start, _stop):
        raise TimeoutError("from the work")

    with pytest.raises(TimeoutError, match="from the work"):
        list(Runner().map(work, 3, 1))


class Identity(Opaque):
    def compute(self, inputs, buffers):
        return inputs


class Endless:
    """Work that only cancellation ends."""

    def __init__(self, interpreted=False):
        def describe():
            level = Variable(1.0)
            with repeat(lambda: level.value > 0):
                level.value = Identity(1, ())(level.value)[0] if interpreted else level.value + 1

        self.kernel = Kernel(describe)
        self.started, self.cancelled = threading.Event(), threading.Event()

    def __call__(self, _start, _stop):
        self.started.set()
        try:
            self.kernel.launch({}, 40)
        except CancelledError:
            self.cancelled.set()


@pytest.mark.parametrize("interpreted", [False, True])
def test_an_error_cancels_the_other_chunks(interpreted):
    endless = Endless(interpreted)

    def work(start, stop):
        if start > 0:
            return endless(start, stop)
        endless.started.wait(PATIENCE)
        raise KeyError("first chunk")

    with pytest.raises(KeyError, match="first chunk"):
        list(Runner(threads=2).map(work, 2, 1))
    assert endless.cancelled.wait(PATIENCE)


def test_ctrl_c_stops_a_kernel_and_leaves_the_runner_usable():
    endless, runner = Endless(), Runner(threads=1)
    threading.Thread(target=lambda: endless.started.wait(PATIENCE) and _thread.interrupt_main()).start()
    with pytest.raises(KeyboardInterrupt):
        list(runner.map(endless, 100, 1))
    assert endless.cancelled.wait(PATIENCE)
    assert list(runner.map(lambda *_: cancel_flag()[0], 2, 1)) == [0, 0]


@pytest.mark.parametrize("progress", [True, False, None])
def test_progress_goes_to_stderr_and_only_if_wanted(progress, capsys):
    list(Runner(progress=progress).map(bounds, 10, 3))
    printed = capsys.readouterr()
    assert printed.out == ""
    assert "100%" in printed.err if progress else printed.err == ""


@pytest.mark.parametrize("options", [{"threads": 0}, {"threads": 1.5}, {"executor": 4}, {"device": "tpu"}])
def test_bad_options_are_named(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        Runner(**options)


def test_a_result_too_large_for_memory_is_refused():
    require_memory(1e6, "Ask for less.")
    with pytest.raises(ValueError, match=r"GB of memory.*Ask for less"):
        require_memory(1e18, "Ask for less.")


def test_ctrl_c_waits_for_a_native_function_to_compile():
    def slow_to_compile():
        pass

    @overload(slow_to_compile)
    def _interrupt():
        if not pressed:
            pressed.append(True)
            signal.raise_signal(signal.SIGINT)
        return lambda: 1

    pressed, namespace = [], {"slow_to_compile": slow_to_compile}
    compiled = native(eval("lambda: slow_to_compile()", namespace))  # Without a file, it is never cached.
    with pytest.raises(KeyboardInterrupt):
        compiled()
    assert compiled.signatures and compiled() == 1


def test_a_second_ctrl_c_gets_through_nested_compilations():
    presses = 0
    with pytest.raises(KeyboardInterrupt), generating_code(), generating_code():
        while presses < 5:
            presses += 1
            signal.raise_signal(signal.SIGINT)
    assert presses == 2


def test_ctrl_c_in_a_finaliser_is_not_lost_while_code_is_generated():
    class Interrupted:
        def __del__(self):
            signal.raise_signal(signal.SIGINT)

    usual = signal.getsignal(signal.SIGINT)
    with pytest.raises(KeyboardInterrupt), generating_code():
        Interrupted()
    assert signal.getsignal(signal.SIGINT) is usual
