"""Fill an array with draws, by the same code that draws inside models.

The array is cut into blocks, and each block is dealt among a fixed number of streams like cards. Starting
a stream costs as much as several draws, and neighbours in memory can still be written as one vector.
"""

from __future__ import annotations

import functools
import math
from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from ergode.checks import whole_number
from ergode.engine.expression import INT, Expression, element, where
from ergode.engine.functions import isnan
from ergode.engine.generator import Seed, resolve_seed
from ergode.engine.kernel import Fault, Kernel
from ergode.engine.lanes import Buffer, Variable, across, argument, fail, span
from ergode.engine.runner import Runner, require_memory
from ergode.engine.streams import EarlyNormals, Stream, keys

if TYPE_CHECKING:
    from ergode.distributions.base import Distribution, Recipe

_STREAMS = 16
_BLOCK = 256 * _STREAMS
_CHUNK = 64 * _BLOCK
# The last round of a block may reach this far past the end of a parameter or of the result.
_PADDING = 2 * _STREAMS


def sample(law: Distribution, size: Any, rng: Seed, threads: int | None, **buffers: np.ndarray) -> Any:
    shape, runner = result_shape(law.shape, size), Runner(threads, progress=False)
    recipe, leaves = law._parts
    count, is_array = math.prod(shape), tuple(np.size(leaf) != 1 for leaf in leaves)
    require_memory(8.0 * count * (1 + sum(is_array)), "Draw fewer at a time.")
    padded = np.empty(count + _PADDING, np.int64 if law.is_whole else np.float64)
    result = padded[:count].reshape(shape)
    arguments = {"result": padded, "keys": keys(resolve_seed(rng)), **buffers}
    for position, leaf in enumerate(leaves):
        arguments[f"leaf {position}"] = _spread(leaf, shape) if is_array[position] else leaf.item()
    kernel = _kernel(recipe, is_array, law.is_whole)

    def fill(start: int, stop: int) -> None:
        kernel.launch({**arguments, "start": start, "stop": stop}, _STREAMS)

    try:
        if count <= _CHUNK or runner.workers == 1:
            for start in range(0, count, _CHUNK):
                fill(start, min(start + _CHUNK, count))
        else:
            deque(runner.map(fill, count, _CHUNK), maxlen=0)
    except Fault:
        raise ValueError(f"A draw from {law!r} is too large or too small for {result.dtype}.") from None
    return result if shape or size is not None else result.item()


def result_shape(batch: tuple[int, ...], size: Any) -> tuple[int, ...]:
    if size is None:
        return batch
    lengths = size if np.iterable(size) and not isinstance(size, str) else (size,)
    shape = tuple(whole_number(length, "size", least=0) for length in lengths)
    ends = zip(batch[::-1], shape[::-1], strict=False)
    if len(batch) > len(shape) or any(own not in (1, asked) for own, asked in ends):
        raise ValueError(
            f"size must be a shape that ends with that of the parameters, {batch}, not {size!r}. "
            f"For n draws of each, use size=(n, {', '.join(map(str, batch))})."
        )
    return shape


def _spread(leaf: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    flat = np.empty(math.prod(shape) + _PADDING)
    flat[:-_PADDING].reshape(shape)[...] = leaf
    flat[-_PADDING:] = leaf.flat[0] if leaf.size else 0
    return flat


@functools.lru_cache(maxsize=128)
def _kernel(recipe: Recipe, is_array: tuple[bool, ...], whole: bool) -> Kernel:
    def law_at(index: Expression) -> Distribution:
        return recipe.assemble(
            element(f"leaf {position}", index) if varies else argument(f"leaf {position}")
            for position, varies in enumerate(is_array)
        )

    return Kernel(functools.partial(_describe, law_at, recipe.family.early, whole))


def _describe(law_at: Callable[[Expression], Any], early: type | None, whole: bool) -> None:
    stop, result = argument("stop", INT), Buffer("result", np.int64 if whole else np.float64)
    lost, paired = Variable(0.0), early is EarlyNormals

    def keep(index: Expression, value: Expression) -> None:
        lost.value += (index < stop) & (~(value < 2.0**63) if whole else isnan(value))
        result[index] = value

    with span(argument("start", INT), stop, _BLOCK) as block, across(0, _STREAMS) as lane:
        stream: Any = Stream(lane + block)
        if early:
            stream = early(stream)
            stream.begin()
        end = where(block + _BLOCK < stop, block + _BLOCK, stop)
        with span(block, end, _STREAMS * (1 + paired)) as row:
            if paired:
                for place, normal in enumerate(stream.normal_pair()):
                    index = lane + (row + place * _STREAMS)
                    keep(index, law_at(index).draw_from(normal))
            else:
                keep(lane + row, law_at(lane + row).draw(stream))
    fail(lost.value > 0, "out of range")
