"""Long calls on threads of their own: what they hold, and how a process ends while one is at work."""

import queue
import signal
import subprocess
import sys
import threading

import pytest

from ergode.engine.interrupts import sparse_solver

FACTORING = """
import signal
from scipy import sparse
from scipy.sparse.linalg import splu
from ergode.engine.interrupts import interruptibly, sparse_solver

line = sparse.diags_array([-1.0, 2, -1], offsets=[-1, 0, 1], shape=(250, 250))
matrix = sparse.kronsum(line, line).tocsc()

def interrupted():
    signal.raise_signal(signal.SIGINT)
    return splu(matrix)
"""
ENDLESS = """
import signal, time
from ergode.engine.interrupts import interruptibly

def endless():
    signal.raise_signal(signal.SIGINT)
    time.sleep(600)
"""


def python(script, *arguments):
    prelude = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)\n"
    command = [sys.executable, "-c", prelude + script, *arguments]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def test_factors_are_freed_by_the_thread_that_made_them():
    threads = queue.SimpleQueue()

    class Factors:
        def __init__(self):
            threads.put(threading.current_thread())

        def solve(self, vector):
            return 2 * vector

        def __del__(self):
            threads.put(threading.current_thread())

    solve = sparse_solver(Factors)
    maker = threads.get()
    assert solve(2) == 4 and threads.empty()
    del solve
    assert threads.get(timeout=30) is maker is not threading.current_thread()
    with pytest.raises(ZeroDivisionError):
        sparse_solver(lambda: 1 / 0)


def test_a_script_ends_cleanly_after_cutting_a_factoring_short():
    script = "kept = sparse_solver(lambda: splu(line.tocsc()))\n"
    script += "try: interruptibly(interrupted)\nexcept KeyboardInterrupt: print('cut')"
    with python(FACTORING + script) as process:
        output, errors = process.communicate(timeout=60)
    assert (process.returncode, output) == (0, "cut\n") and "Error" not in errors


@pytest.mark.skipif(sys.platform == "win32", reason="It sends a signal.")
def test_a_second_ctrl_c_ends_the_wait():
    with python(ENDLESS + "try: interruptibly(endless)\nexcept KeyboardInterrupt: pass") as process:
        assert process.stderr.readline().startswith("Waiting for an interrupted calculation")
        process.send_signal(signal.SIGINT)
        assert process.communicate(timeout=60)[1] == ""
    assert process.returncode == -signal.SIGINT


def test_a_command_does_not_wait():
    script = (
        "import ergode\nergode.integrate = lambda *_, **__: interruptibly(endless)\nimport ergode.__main__"
    )
    with python(ENDLESS + script, "integrate", "x", "--over", "x=0:1") as process:
        assert process.communicate(timeout=60) == ("", "")
    assert process.returncode == 130
