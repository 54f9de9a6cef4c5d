"""Which kernel serves a model and a method. Each is described once, and kept with the equations."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar

from ergode.engine.kernel import Kernel
from ergode.formulas.system import System
from ergode.paths.form import Form
from ergode.paths.gillespie import direct_method
from ergode.paths.methods import METHODS
from ergode.paths.network import Network
from ergode.paths.path import Path

Result = TypeVar("Result")

_MOST_CACHED = 128
# A walk through the tree costs about as much as this many rates; paths on lanes share that cost.
_RATES_PER_TREE_WALK_ALONE, _RATES_PER_TREE_WALK_IN_LANES = 40, 250


def cached(cache: dict[Any, Any], key: Any, make: Callable[[], Result]) -> Result:
    found = cache.get(key, cache)
    if found is cache:
        if len(cache) > _MOST_CACHED:  # A loop over many conditions or times must not fill memory.
            cache.clear()
        found = cache[key] = make()
    return found


def kernel_for(
    form: Form, method: str, system: System, paths: int, adapts: bool
) -> tuple[Kernel, dict[str, Any], int | None]:
    """The kernel for `paths` paths at a time, the arguments peculiar to it, and its width if it needs one."""
    if method == "gillespie" and len(form.equations.jumps) > _RATES_PER_TREE_WALK_ALONE:
        return _network_kernel(form, system, paths)

    def describe() -> None:
        driver = (adapts and METHODS[method].adaptive) or METHODS[method].driver
        own = form if METHODS[method].draws_roots else replace(form, truncates=True)
        driver(Path(own, system.parameters)).describe()

    return cached(form.equations.cache, (form, method, adapts, Kernel), lambda: Kernel(describe)), {}, None


def _network_kernel(form: Form, system: System, paths: int) -> tuple[Kernel, dict[str, Any], int | None]:
    network = cached(form.equations.cache, (form, Network), lambda: Network(form))
    in_tree = len(network.members) > min(_RATES_PER_TREE_WALK_ALONE * paths, _RATES_PER_TREE_WALK_IN_LANES)

    def describe() -> None:
        path = Path(form, system.parameters, stored=in_tree)
        # With the same order of jumps either way, a path does not depend on how many others there are.
        order = network.direct if in_tree else network.direct + network.members
        direct_method(path, order, network if in_tree else None).describe()

    kernel = cached(form.equations.cache, (form, network, in_tree), lambda: Kernel(describe))
    return (kernel, network.arguments(system), 1) if in_tree else (kernel, {}, None)
