"""Fit a hidden chain: climb from its start, and then from others that promise a higher peak."""

import contextlib
import functools
from typing import Any, NamedTuple

import numpy as np

from ergode.errors import warn
from ergode.filtering.chain import ChainModel, HiddenChain
from ergode.filtering.expectation import ClosedForm, Expectation
from ergode.filtering.observations import total_of
from ergode.fitting.chain_em import run_em
from ergode.fitting.chain_layout import ChainProblem, Coordinates, Layout, Values
from ergode.fitting.chain_peak import Peak, assessed_table, examined
from ergode.fitting.likelihood import improve, maximize
from ergode.fitting.partitions import matched, partitions

_MOST_STEPS_ALONE, _MOST_STEPS_FIRST = 2000, 100
# Other starts are tried on so many rows, for at most so many steps, and must gain this much log-likelihood.
_TRIAL_ROWS, _TRIAL_STEPS, _MARGIN = 3000, 30, 1.0
# The share of each row that all states get at a fresh start, since EM never leaves a probability of 0.
_BLUR = 1e-4

# Fits that were pickled by 0.4.0 look for these here.
_Layout, _Coordinates, _Peak, _assessed_table = Layout, Coordinates, Peak, assessed_table


class ChainFit(NamedTuple):
    """`table` and `log_likelihood` may be functions, as `Fit` allows."""

    model: ChainModel
    table: Any
    log_likelihood: Any
    free_parameters: int
    attrs: dict[str, Any]


def _fitted_to(layout: Layout, closed: ClosedForm, chain: HiddenChain, shares: np.ndarray) -> Values:
    """The start, with each state's law fitted to the share of the rows that suits its starting law best."""
    seen = Expectation(chain, matched(shares, chain.log_densities()) + _BLUR)
    if closed.exists:
        return layout.start | closed.maximum(seen.tallies, chain.parameters, layout.limits)
    near = Coordinates(layout, layout.start, layout.seen)
    return near.values(
        improve(lambda vector: seen(layout.parameters(near.values(vector))), near.free, near.free.start)
    )


def _better_start(layout: Layout, closed: ClosedForm, values: Values, margin: float) -> Values | None:
    """Values that beat these on the first rows."""
    layout = layout.on_first(_TRIAL_ROWS)
    chain, reached = layout.given(layout.model(layout.start)), layout.given(layout.model(values)).smooth()
    series = np.array([chain.rows.columns[name] for name in chain.observations.names])
    goal, best = total_of(reached.terms) + margin, None
    for shares in partitions(series, reached.laws):
        with contextlib.suppress(ValueError):  # A state may shrink onto one value.
            found, _, history = run_em(
                layout, closed, _fitted_to(layout, closed, chain, shares), _TRIAL_STEPS, goal
            )
            if history[-1] > goal:
                goal, best = history[-1], found
    return best


def _highest(layout: Layout, closed: ClosedForm, most: int) -> tuple[Peak, list[float]]:
    """The peak above the start, or a higher one that other starts find, and the history of its EM."""

    def climbed(start: Values) -> tuple[Peak, list[float]]:
        values, _, history = run_em(layout, closed, start, most)
        return examined(layout, values, maximize), history

    try:
        peak, history = climbed(layout.start)
    except ValueError:
        if not layout.seen or (start := _better_start(layout, closed, layout.start, _MARGIN)) is None:
            raise
        peak, history = climbed(start)
    # On a part of the rows, each free value gains about a half by chance.
    margin = _MARGIN + len(peak.optimum.free) * (len(layout.problem.rows) > _TRIAL_ROWS)
    with contextlib.suppress(ValueError):
        while layout.seen and (start := _better_start(layout, closed, peak.values, margin)):
            other, steps = climbed(start)
            if other.optimum.log_likelihood < peak.optimum.log_likelihood + _MARGIN:
                break
            peak, history = other, steps
    return peak, history


def fit_chain(problem: ChainProblem, alone: bool, iterations: int | None, level: float) -> ChainFit:
    """By EM `alone`, or with quasi-Newton steps after it."""
    layout, model = Layout(problem), problem.model
    closed = ClosedForm(model.observations, model.parameters, layout.seen, len(problem.states))
    is_quick = closed.exists and (layout.discrete or layout.own not in layout.names)
    most = iterations or (_MOST_STEPS_ALONE if alone else _MOST_STEPS_FIRST * is_quick)
    count = sum(map(np.size, layout.start.values())) - sum(
        len(np.unique(groups)) + np.count_nonzero(layout.start[name] == 0)
        for name, groups in layout.groups.items()
    )

    def attrs(method: str, history: list[float], converged: bool) -> dict[str, Any]:
        steps = {"iterations": len(history), "history": history}
        return {"method": method, "level": level, **steps, "converged": converged}

    if not alone:
        peak, history = _highest(layout, closed, most)
        table, optimum = functools.partial(peak.table, level), peak.optimum.announced()
        found = attrs("exact", history, optimum.converged)
        return ChainFit(layout.model(peak.values), table, optimum.log_likelihood, int(count), found)
    values, moving, history = run_em(layout, closed, layout.start, most)
    if moving is not None:
        warn(
            f"EM did not converge in {most} step{'s' * (most > 1)}: {moving!r} was still moving. Allow more "
            "iterations, or leave method out to finish by quasi-Newton steps."
        )
    lazy_table = functools.partial(assessed_table, layout, values, level)
    log_likelihood = history[-1] if moving is None else functools.partial(layout.log_likelihood, values)
    return ChainFit(
        layout.model(values), lazy_table, log_likelihood, int(count), attrs("em", history, moving is None)
    )
