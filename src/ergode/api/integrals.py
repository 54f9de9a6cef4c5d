"""`eg.integrate`."""

import dataclasses
from typing import TYPE_CHECKING, Any

import numpy as np

from ergode.api import integrands
from ergode.engine.expression import BOOL
from ergode.engine.generator import Seed, resolve_seed
from ergode.engine.runner import Runner, require_memory
from ergode.errors import choices, warn
from ergode.integration import parts
from ergode.integration.goal import Goal
from ergode.integration.integrand import Integrand
from ergode.integration.solve import FEWEST_EVALUATIONS, METHODS, Integration, default_budget
from ergode.results import Estimate, component_dimensions

if TYPE_CHECKING:
    import xarray as xr

_DEFAULT_RTOL = 1e-3
_BUDGET_WITH_POINTS = 2**22
# By default, an integral that cancels to under this share of its magnitude counts as 0.
_NEAR_ZERO = 0.05


def integrate(
    formula: Any,
    bounds: Any,
    *,
    where: Any = None,
    params: Any = None,
    atol: float | None = None,
    rtol: float | None = None,
    evaluations: int | None = None,
    method: str = "auto",
    proposal: Any = None,
    log: bool = False,
    keep: str | None = None,
    rng: Seed = None,
    threads: int | None = None,
    executor: Any = None,
    progress: bool | None = None,
    device: str = "cpu",
) -> Estimate:
    """Integrate a formula, which gives a number or an array, until its standard error meets a tolerance.

    Parameters
    ----------
    bounds
        `{"x": (0, 1), "y": (0, np.inf)}`, or a list of pairs for a vector.
    where
        A condition. Only points that meet it count.
    atol, rtol
        The work stops when `stderr <= max(atol, rtol * abs(value))` for every component. The default is
        `rtol=1e-3`.
    evaluations
        The most evaluations to spend. Given without a tolerance, it sets the amount of work.
    method
        "auto", "vegas", "sobol", "stratified", "plain" or "importance".
    proposal
        For importance sampling: a distribution, or one for each name.
    log
        The formula is the logarithm of the integrand, and the result that of the integral. Either tolerance
        then bounds the error of the logarithm.
    keep
        "points" puts the points behind the estimate in its `points`.
    """
    runner, method = Runner(threads, executor, progress, device, gpu_ready=True), _method(method, proposal)
    if keep not in (None, "points"):
        raise ValueError(f"keep must be 'points' or None, not {keep!r}.")
    integrand, layout = integrands.read(formula, "the integrand", bounds, where, params, proposal, log)
    budget = min(default_budget(integrand), _BUDGET_WITH_POINTS if keep else np.inf)
    goal = Goal.of(
        atol, rtol, evaluations, Goal(0.0, _DEFAULT_RTOL, int(budget), _NEAR_ZERO), FEWEST_EVALUATIONS
    )
    if keep:
        columns = len(integrand.box) + len(integrand.components)
        require_memory(24.0 * goal.budget * columns, "Lower `evaluations`, or leave out keep='points'.")
    if method in ("auto", "vegas") and not keep:
        estimate = parts.integrate(integrand, goal, method, resolve_seed(rng), runner)
    else:
        integration = Integration(integrand, goal, method, resolve_seed(rng), runner, keep is not None)
        estimate = integration.solve()
        if keep:
            estimate = dataclasses.replace(estimate, points=_points(integration.kept, integrand, layout))
    if not estimate.converged:
        warn(estimate.notes[0])
    return estimate


def _method(method: str, proposal: Any) -> str:
    if method not in METHODS:
        raise ValueError(f"There is no method {method!r}. {choices(method, METHODS)}")
    if proposal is None and method == "importance":
        raise ValueError("Importance sampling needs a law to draw from, such as proposal=eg.Normal(0, 1).")
    if proposal is not None and method not in ("auto", "importance"):
        raise ValueError(
            f"A proposal is for importance sampling. Leave out method={method!r}, or the proposal."
        )
    return method if proposal is None else "importance"


def _points(chunks: list[dict[str, Any]], integrand: Integrand, layout: integrands.Layout) -> "xr.Dataset":
    import xarray as xr  # Slow to import.

    points, values, inside = (
        np.concatenate([each[name] for each in chunks], axis=-1) for name in ("points", "kept", "inside")
    )
    used = inside < 2
    for name in layout.keys() & {"point", "accepted", "integrand"}:
        raise ValueError(f"keep='points' uses the name {name!r} for its own result. Rename that variable.")
    dimensions = ("point", *component_dimensions(len(integrand.shape)))
    variables = integrands.labelled(points.T[used], layout, "point")
    variables["integrand"] = (dimensions, values.T[used].reshape(-1, *integrand.shape))
    # An indicator may be the integrand itself, as well as the region.
    is_indicator = not integrand.shape and integrand.term.value.kind is BOOL
    variables["accepted"] = ("point", values[0, used] != 0 if is_indicator else inside[used] == 1)
    return xr.Dataset(variables)
