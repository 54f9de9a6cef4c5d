"""Break off a user's Python function that takes far longer than usual, as a solver may at a wild point.

Work is counted in calls and not in seconds, so that a seed always gives the same draws. They are counted
through the hook for profilers, which leaves debuggers and coverage alone.
"""

import math
import sys
from collections.abc import Callable
from pathlib import Path
from types import FrameType
from typing import Any, TypeVar

Result = TypeVar("Result")

_PACKAGE = str(Path(__file__).parents[1])
_TIMES_THE_USUAL, _SPARE_CALLS = 30, 20_000


class _TooLong(BaseException):
    """Not an Exception, which would be taken for the function's own failure at one point."""


def patiently(usual: Callable[[], object], work: Callable[[], Result]) -> Result | None:
    """The result of `work`, or None if code outside Ergode runs on much longer than it does in `usual`."""
    if sys.getprofile() is not None:  # A profiler could not be given its hook back.
        return work()
    calls, longest, limit = 0, 0, math.inf

    def count(frame: FrameType, event: str, _argument: Any) -> None:
        nonlocal calls, longest
        if event != "call":
            return
        if (frame.f_back or frame).f_code.co_filename.startswith(_PACKAGE):  # An evaluation may begin here.
            calls, longest = 0, max(longest, calls)
        elif (calls := calls + 1) > limit:
            raise _TooLong

    sys.setprofile(count)
    try:
        usual()
        limit = _TIMES_THE_USUAL * longest + _SPARE_CALLS
        return work()
    except _TooLong:
        return None
    finally:
        sys.setprofile(None)
