"""Which kernel serves a model and a method. Each is described once, and kept with the equations."""

from collections.abc import Callable
from typing import Any, TypeVar

from ergode.engine import graph
from ergode.engine.kernel import Kernel
from ergode.formulas.system import System
from ergode.paths.driver import Driver
from ergode.paths.form import Form
from ergode.paths.gillespie import Gillespie, Thinning
from ergode.paths.network import Network
from ergode.paths.path import Path
from ergode.paths.stepping import InterruptedStepping, Stepping

Result = TypeVar("Result")

_MOST_CACHED = 128
# A rate costs a lane about this share of a walk through the tree; one path alone cannot share the cost.
_RATES_PER_TREE_WALK_ALONE, _RATES_PER_TREE_WALK_IN_LANES = 40, 400


def cached(cache: dict[Any, Any], key: Any, make: Callable[[], Result]) -> Result:
    found = cache.get(key, cache)
    if found is cache:
        if len(cache) > _MOST_CACHED:  # A loop over many conditions or times must not fill memory.
            cache.clear()
        found = cache[key] = make()
    return found


def kernel_for(
    form: Form, method: str, system: System, paths: int
) -> tuple[Kernel, dict[str, Any], int | None]:
    """The kernel for `paths` paths at a time, the arguments peculiar to it, and its width if it needs one."""
    cache, jumps = form.equations.cache, len(form.equations.jumps)
    if method != "gillespie":
        return (
            cached(cache, (form, method), lambda: _kernel(lambda: _stepping(form, method, system))),
            {},
            None,
        )
    order, tree = list(range(jumps)), None
    if jumps > _RATES_PER_TREE_WALK_ALONE:
        network = cached(cache, (form, Network), lambda: Network(form))
        # With the same order of jumps either way, a path does not depend on how many others there are.
        order = network.direct + network.members
        if len(network.members) > min(_RATES_PER_TREE_WALK_ALONE * paths, _RATES_PER_TREE_WALK_IN_LANES):
            order, tree = network.direct, network

    def driver() -> Driver:
        timed = "t" in graph.symbols_in(*form.equations.dynamics)
        return (Thinning if timed else Gillespie)(
            Path(form, system.parameters, stored=bool(tree)), order, tree
        )

    kernel = cached(cache, (form, method, tree), lambda: _kernel(driver))
    return (kernel, tree.arguments(system), 1) if tree else (kernel, {}, None)


def _stepping(form: Form, method: str, system: System) -> Driver:
    interrupted = form.equations.jumps or form.conditions
    return (InterruptedStepping if interrupted else Stepping)(Path(form, system.parameters), method)


def _kernel(driver: Callable[[], Driver]) -> Kernel:
    return Kernel(lambda: driver().describe())
