"""The conditions under which a formula would raise in plain Python, collected while it is traced."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from typing import NamedTuple

from ergode.engine.expression import Expression, cast


class Failure(NamedTuple):
    """When `condition` holds, the formula fails; `message.format(value)` says why."""

    condition: Expression
    message: str
    value: Expression


_found: ContextVar[list[Failure] | None] = ContextVar("failures", default=None)


@contextlib.contextmanager
def collecting() -> Iterator[list[Failure]]:
    found: list[Failure] = []
    token = _found.set(found)
    try:
        yield found
    finally:
        _found.reset(token)


def report(failures: list[Failure], only_if: Expression | bool = True) -> None:
    """Hand failures to whoever is collecting; those of a branch count only if it is taken."""
    found = _found.get()
    if found is not None:
        found.extend(each._replace(condition=each.condition & cast(only_if)) for each in failures)
