"""Ctrl-C during one long call into LAPACK or SuperLU, which never look for it."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import TypeVar

Result = TypeVar("Result")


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
