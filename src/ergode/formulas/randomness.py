"""Notice a function's own random draws, which tracing would freeze and which ignore the seed."""

import collections
import functools
import gc
import itertools
import pickle
import random
import threading
import time
import types
from collections.abc import Iterable
from typing import Any

import numpy as np

from ergode.formulas.cloning import GENERATORS, global_names, is_library

_MOST_OBJECTS = 2000
_MOST_ITEMS = 100
_LEAVES = (int, float, str, np.ndarray, types.ModuleType, type(None))


def _held_by(value: Any) -> Iterable[Any]:
    if isinstance(value, types.FunctionType):
        if is_library(value.__globals__.get("__name__")):
            return ()
        named = map(value.__globals__.get, global_names(value.__code__))
        return [*named, value.__closure__, value.__defaults__, value.__kwdefaults__]
    if isinstance(value, types.CellType):
        return [] if value == types.CellType() else [value.cell_contents]
    if isinstance(value, types.MethodType):
        return value.__func__, value.__self__
    if isinstance(value, types.BuiltinMethodType):
        return [value.__self__]
    if isinstance(value, functools.partial):
        return value.func, value.args, value.keywords
    if isinstance(value, dict | list | tuple):
        return itertools.islice(value.values() if isinstance(value, dict) else value, _MOST_ITEMS)
    if isinstance(value, type):
        return () if is_library(value.__module__) else [*vars(value).values(), *value.__bases__]
    owner = type(value).__module__
    if is_library(owner) and not owner.startswith(("scipy.stats", "types")):
        return ()
    return gc.get_referents(value)  # Attributes, slots and class, without running any code of the object's.


def generators_near(function: Any) -> list[Any]:
    """The generators that the function can reach, nearest first. To hold one is no fault; to use it is."""
    seen: dict[int, Any] = {}
    found, waiting = [], collections.deque([function])
    while waiting and len(seen) < _MOST_OBJECTS:
        value = waiting.popleft()
        if isinstance(value, _LEAVES) or id(value) in seen:
            continue
        seen[id(value)] = value
        if not isinstance(value, GENERATORS):
            waiting.extend(_held_by(value))
        elif not isinstance(value, random.SystemRandom):  # That one has no state.
            found.append(value)
    return found


def states_of(generators: Iterable[Any]) -> bytes:
    """It changes with every draw from these generators, or from NumPy's and Python's global ones."""
    return pickle.dumps([_state_of(each) for each in (np.random, random, *generators)])


def are_used_elsewhere(generators: list[Any]) -> bool:
    """Whether other threads keep drawing, so that a change of state says nothing about this one."""
    before = states_of(generators)
    time.sleep(0.02 * (threading.active_count() > 1))
    return states_of(generators) != before


def _state_of(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.get_state(legacy=False) if hasattr(generator, "get_state") else generator.getstate()
