"""`eg.rejection_sample`."""

import math
import numbers
from collections.abc import Mapping
from typing import Any

import xarray as xr

from ergode.api import integrands
from ergode.checks import whole_number
from ergode.engine.expression import BOOL
from ergode.engine.generator import Seed, resolve_seed
from ergode.engine.runner import Runner
from ergode.integration import rejection
from ergode.integration.integrand import Integrand


def rejection_sample(
    density: Any = None,
    bounds: Any = None,
    *,
    where: Any = None,
    envelope: float | None = None,
    proposal: Any = None,
    draws: int = 1000,
    params: Any = None,
    log: bool = False,
    rng: Seed = None,
    threads: int | None = None,
    executor: Any = None,
    progress: bool | None = None,
    device: str = "cpu",
) -> xr.Dataset:
    """Independent, exact draws from an unnormalised density, or evenly from the region `where`.

    Proposals are even over `bounds`, and `envelope` is a number that the density never exceeds. With a
    `proposal` (a distribution, or one for each name), it bounds the density divided by the proposal's.
    With `log`, the density and the envelope are both logarithms. A proposal that shows the envelope to be
    too low raises an error.

    The result has each variable along `draw`, and `acceptance_rate` and `proposals` in `attrs`.
    """
    runner, draws, seed = (
        Runner(threads, executor, progress, device),
        whole_number(draws, "draws"),
        resolve_seed(rng),
    )
    if bounds is None:
        if not isinstance(proposal, Mapping):
            raise ValueError(
                "Give bounds such as {'x': (0, 1)}, or a proposal such as {'x': eg.Normal(0, 1)}."
            )
        bounds = {name: _support(law) for name, law in proposal.items()}
    formula = True if density is None else density
    integrand, layout = integrands.read(
        formula, "the density", bounds, where, params, proposal, log and density is not None
    )
    _check(integrand)
    if "draw" in layout:
        raise ValueError("'draw' names the dimension of the result. Rename that variable.")
    points, proposals, rate = rejection.sample(integrand, _envelope(envelope, integrand), draws, seed, runner)
    settings = {"acceptance_rate": rate, "proposals": proposals, "seed": seed, "tier": integrand.tier}
    return xr.Dataset(integrands.labelled(points, layout, "draw"), attrs=settings)


def _support(law: Any) -> Any:
    ends = law.support() if hasattr(law, "support") else (None, None)
    return [ends] * law.shape[0] if getattr(law, "shape", ()) else ends


def _check(integrand: Integrand) -> None:
    box = integrand.box
    if integrand.shape:
        raise ValueError(
            f"The density must be one number, but has the shape {integrand.shape}. Index it or sum it."
        )
    for axis, name in enumerate(box.names):
        if integrand.proposals and axis not in integrand.proposals:
            raise ValueError(
                f"There is no proposal for {name}. Give one for every variable; eg.Uniform will do."
            )
        if box.open_ends[axis] and not integrand.proposals:
            raise ValueError(
                f"The range of {name} is infinite, so it needs a proposal such as eg.StudentT(3, 0, 1)."
            )


def _envelope(envelope: Any, integrand: Integrand) -> float:
    if envelope is None and integrand.term.value.kind is BOOL and not (integrand.proposals or integrand.log):
        return 1.0
    least = -math.inf if integrand.log else 0
    if (
        isinstance(envelope, bool)
        or not isinstance(envelope, numbers.Real)
        or not least < float(envelope) < math.inf
    ):
        bounded = "the density over the proposal's" if integrand.proposals else "the density"
        raise ValueError(f"envelope must be a finite number that {bounded} never exceeds, not {envelope!r}.")
    return float(envelope)
