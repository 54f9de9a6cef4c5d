"""Ctrl-C during calls into libraries that never look for it, or that would lose it."""

import _thread
import contextlib
import signal
import threading
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from types import FrameType
from typing import TypeVar

Result = TypeVar("Result")

_SECONDS_BEFORE_ANOTHER_TRY = 0.01


def _would_lose_an_exception(frame: FrameType | None) -> bool:
    return any(
        each.f_code.co_name == "__del__" or each.f_globals.get("__name__", "").startswith("llvmlite.binding")
        for each, _ in traceback.walk_stack(frame)
    )


@contextlib.contextmanager
def generating_code() -> Iterator[None]:
    """Ctrl-C waits until LLVM has returned. Inside, it would be ignored or leave a lock held."""
    usual = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(usual):
        yield
        return

    def handle(number: int, frame: FrameType | None) -> None:
        if _would_lose_an_exception(frame):
            threading.Timer(_SECONDS_BEFORE_ANOTHER_TRY, _thread.interrupt_main).start()
        else:
            usual(number, frame)

    try:
        signal.signal(signal.SIGINT, handle)
        yield
    finally:
        signal.signal(signal.SIGINT, usual)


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
