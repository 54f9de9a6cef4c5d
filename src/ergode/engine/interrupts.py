"""Ctrl-C during calls into libraries that never look for it, or that would lose it."""

import atexit
import contextlib
import queue
import signal
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from typing import Any, TypeVar

Result = TypeVar("Result")

# Compilations nest, and a second Ctrl-C must get through all of them.
_holding = threading.Lock()
# The threads of long calls, each with the queue by which it is told to let go of what it holds.
_threads: dict[threading.Thread, queue.SimpleQueue[None]] = {}
_SECONDS_OF_SILENCE = 0.5


@contextlib.contextmanager
def generating_code() -> Iterator[None]:
    """A first Ctrl-C waits for the end. Within Numba or LLVM it may be lost, or have memory freed twice."""
    usual, pressed = signal.getsignal(signal.SIGINT), []
    if threading.current_thread() is not threading.main_thread() or not callable(usual) or _holding.locked():
        yield
        return

    def note(number: int, _frame: object) -> None:
        pressed.append(number)
        signal.signal(number, usual)

    try:
        with _holding:
            signal.signal(signal.SIGINT, note)
            yield
    finally:
        signal.signal(signal.SIGINT, usual)
        if pressed:
            usual(signal.SIGINT, None)


def interruptibly(call: Callable[[], Result], is_long: bool = True) -> Result:
    """Run `call`, which must release the GIL, on a thread that is left to finish alone after Ctrl-C."""
    return _on_own_thread(call, queue.SimpleQueue(), lambda: None) if is_long else call()


def sparse_solver(factor: Callable[[], Any], is_long: bool = True) -> Callable[..., Any]:
    """The `solve` of what `factor`, a call of SciPy's `splu`, makes `interruptibly`.

    SuperLU frees factors only on the thread that made them, so that thread holds them until the solver goes.
    """
    if not is_long:
        return factor().solve
    factors: list[Any] = []
    dismissal: queue.SimpleQueue[None] = queue.SimpleQueue()

    def solve(*arguments: Any) -> Any:
        return factors[0].solve(*arguments)

    def hold() -> None:
        dismissal.get()
        factors.clear()

    weakref.finalize(solve, dismissal.put, None)
    _on_own_thread(lambda: factors.append(factor()), dismissal, hold)
    return solve


def _on_own_thread(
    call: Callable[[], Result], dismissal: queue.SimpleQueue[None], afterwards: Callable[[], None]
) -> Result:
    future: Future[Result] = Future()

    def run() -> None:
        try:
            future.set_result(call())
        except Exception as error:
            future.set_exception(error)
        else:
            afterwards()
        finally:
            del _threads[thread]

    thread = threading.Thread(target=run, daemon=True)
    _threads[thread] = dismissal
    thread.start()
    while not future.done():
        wait([future], timeout=0.1)  # Short waits let Ctrl-C through on every platform.
    return future.result()


@atexit.register
def finish_calls() -> None:
    """Python cannot be taken down around a library that is still at work: it complains, or crashes."""
    for thread, dismissal in _threads.copy().items():
        dismissal.put(None)
        try:
            _join(thread)
        except KeyboardInterrupt:
            signal.signal(signal.SIGINT, signal.SIG_DFL)
            signal.raise_signal(signal.SIGINT)


def _join(thread: threading.Thread) -> None:
    if thread.is_alive():
        thread.join(_SECONDS_OF_SILENCE)
    if thread.is_alive():
        with contextlib.suppress(OSError, ValueError, AttributeError):  # The streams may be closed.
            sys.stdout.flush()
            print("Waiting for an interrupted calculation to end. Ctrl-C quits at once.", file=sys.stderr)
    while thread.is_alive():
        thread.join(0.1)
