"""Ctrl-C during calls into libraries that never look for it, or that would lose it."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from typing import TypeVar

Result = TypeVar("Result")

# Compilations nest, and a second Ctrl-C must get through all of them.
_holding = threading.Lock()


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
    if not is_long:
        return call()
    future: Future[Result] = Future()

    def run() -> None:
        try:
            future.set_result(call())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    while not future.done():
        wait([future], timeout=0.1)  # Short waits let Ctrl-C through on every platform.
    return future.result()
