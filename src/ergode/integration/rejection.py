"""Rejection sampling. Each lane makes a fixed block of the draws from a stream of its own."""

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np

from ergode.engine.expression import INT
from ergode.engine.functions import exp
from ergode.engine.kernel import Fault, Kernel
from ergode.engine.lanes import Buffer, Variable, across, argument, masked, repeat
from ergode.engine.runner import Runner, require_memory
from ergode.engine.streams import Stream, keys
from ergode.errors import SimulationError
from ergode.integration.integrand import Integrand
from ergode.integration.points import Design, Point

_BLOCK = 64
_BLOCKS_IN_A_CHUNK = 1024
# However few draws are asked for, the envelope is put to the test for this many.
_FEWEST_BLOCKS = 16
_MOST_MISSES = 2**24
# A density that touches its envelope may pass it by rounding.
_SLACK = 1 + 1e-9


def _describe(design: Design) -> None:
    integrand = design.integrand
    with across(0, argument("blocks", INT)) as lane:
        stream, point = Stream(lane + argument("first", INT)), Point(design)
        made, tries = Variable(0), Variable(0)
        with repeat(lambda: made.value < argument("block", INT)):
            point.move(lambda _: stream.bits(), stream)
            _, [density] = point.values()
            [height] = point.weights([density]) if integrand.proposals else [density]
            ratio = (
                exp(height - argument("envelope")) if integrand.log else height * (1 / argument("envelope"))
            )
            point.fail(~((ratio >= 0) & (ratio <= _SLACK)), "height", height)
            accepted = stream.uniform() < ratio
            tries.value += 1
            with masked(accepted):
                row = (lane * _BLOCK + made.value) * len(integrand.box)
                point.coordinates.each(
                    lambda axis: Buffer("draws").__setitem__(row + axis, point.coordinates[axis])
                )
                made.value += 1
            point.fail((made.value == 0) & (tries.value > argument("patience", INT)), "patience")
        Buffer("tries", np.int64)[lane] = tries.value


@functools.lru_cache(maxsize=64)
def _kernel(design: Design) -> Kernel:
    return Kernel(functools.partial(_describe, design))


def _fill(
    kernel: Kernel, arguments: dict[str, Any], start: int, stop: int, rows: Mapping[str, np.ndarray]
) -> None:
    kernel.launch({**arguments, **rows, "first": start, "blocks": stop - start}, stop - start)


def sample(
    integrand: Integrand, envelope: float, draws: int, seed: int, runner: Runner
) -> tuple[np.ndarray, int, float]:
    """The draws as (draw, axis), the number of proposals made, and the share of them that was accepted."""
    blocks, axes = max(-(-draws // _BLOCK), _FEWEST_BLOCKS), len(integrand.box)
    require_memory(8.0 * draws * axes, "Ask for fewer draws at a time.")
    outputs = {"draws": np.empty((blocks, _BLOCK, axes)), "tries": np.empty(blocks, np.int64)}
    patience, block = int(_MOST_MISSES * integrand.effort**2), min(draws, _BLOCK)
    settings = {
        "keys": keys(seed),
        "envelope": envelope,
        "patience": patience,
        "block": block,
        "horizon": np.inf,
    }
    work = functools.partial(
        _fill, _kernel(Design(integrand)), integrand.box.buffers | integrand.parameters.buffers | settings
    )
    try:
        runner.fill(work, outputs, _BLOCKS_IN_A_CHUNK)
    except Fault as fault:
        raise SimulationError(_explain(fault, integrand, envelope, patience)) from None
    proposals = int(outputs["tries"].sum())
    return outputs["draws"].reshape(-1, axes)[:draws], proposals, blocks * block / proposals


def _explain(fault: Fault, integrand: Integrand, envelope: float, patience: int) -> str:
    if fault.reason == "patience":
        return (
            f"None of {patience:,} proposals in a row was accepted. Tighten the bounds or the envelope, "
            "check that the region is not empty, or use eg.sample, which needs no envelope."
        )
    if fault.reason == "not finite":
        return integrand.complaint(fault.values)
    height, point = fault.values[0], fault.values[1:]
    if not np.isfinite(height):
        return integrand.complaint(point)
    if height < 0 and not integrand.log:
        return (
            f"At {integrand.box.show(point)}, the density is negative. If it is a logarithm, pass log=True."
        )
    what = "the density over the proposal's" if integrand.proposals else "the density"
    what = f"the logarithm of {what}" if integrand.log else what
    remedy = ", or use a proposal with heavier tails" if integrand.proposals else ""
    return (
        f"The envelope is violated: at {integrand.box.show(point)}, {what} is {height:.8g}, above "
        f"{envelope:.8g}. The draws would be biased. Raise `envelope`{remedy}."
    )
