"""What particles say of the hidden state, now, in hindsight and ahead, and whether it can be trusted."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ergode.filtering import smoothing
from ergode.filtering.observations import Rows
from ergode.filtering.particles import ParticleFilter
from ergode.filtering.quantiles import weighted_quantiles
from ergode.filtering.renewal import unreached

# Weights have collapsed if fewer than this many particles count, and they are under a tenth of all.
_FEWEST_EFFECTIVE = 10
# In sds: the Monte Carlo error allowed in the mean of a variable that no noise reaches.
_MOST_ERROR = 0.3
_VALUES_A_CHUNK = 2**16


class Summary(NamedTuple):
    """Each runs over quantities, then rows, and the last over levels too."""

    means: np.ndarray
    sds: np.ndarray
    quantiles: np.ndarray

    def of(self, quantities: list[int]) -> "Summary":
        return Summary(*(each[quantities] for each in self))


def filtered(run: ParticleFilter, levels: np.ndarray) -> Summary:
    quantiles = np.full((*run.moments.shape[1:], len(levels)), np.nan)
    if not len(levels):
        run.run()
    for first, values, weights in run.batches() if len(levels) else ():
        quantiles[:, first : first + len(values)] = weighted_quantiles(
            values, weights, levels, run.settings.runner
        )
    return Summary(run.moments[0], run.moments[1], quantiles)


def _summary(run: ParticleFilter, values: np.ndarray, weights: np.ndarray, levels: np.ndarray) -> Summary:
    # einsum keeps to one thread, so its sums do not depend on how many there are.
    means, length = np.einsum("rqp,rp->rq", values, weights), max(_VALUES_A_CHUNK // values[0].size, 1)
    variances = np.empty_like(means)
    for first in range(0, len(values), length):
        part = slice(first, first + length)
        squares = np.square(values[part] - means[part, :, None])
        variances[part] = np.einsum("rqp,rp->rq", squares, weights[part])
    return Summary(
        means.T, np.sqrt(variances).T, weighted_quantiles(values, weights, levels, run.settings.runner)
    )


def smoothed(run: ParticleFilter, levels: np.ndarray) -> tuple[str, Summary] | None:
    """The method and its findings, or None after an impossible row.

    The run's `ess` becomes the smoother's, unless it had collapsed.
    """
    given = run.renewal.can_be_given and run.settings.threshold > 0
    run.settings = replace(run.settings, renews=given)
    record = run.run(keep=not given)
    if not np.isfinite(run.terms[-1]):
        return None
    history = smoothing.smooth_given_constants(run) if given else smoothing.smooth(run, record)
    np.copyto(run.ess, 1 / np.einsum("rp,rp->r", history.weights, history.weights), where=~collapsed(run))
    summary = _summary(run, history.values, history.weights, levels)
    # A constant has its last filtered law at every row.
    for name in (name for name, is_constant in unreached(run.hidden).items() if is_constant):
        last = _summary(run, np.array([[run.particles[name]]]), run.weights[None], levels)
        for whole, own in zip(summary, last, strict=True):
            whole[run.stages.quantities.index(name)] = own[0]
    return history.method, summary


def forecast(run: ParticleFilter, future: Rows, wanted: np.ndarray, levels: np.ndarray) -> Summary:
    """Of the quantities and then the series, at the `wanted` rows of a finished run's future."""
    hidden, parts = run.hidden, []
    settings = replace(run.settings, threshold=1.0, guide=({}, {}), moments=False, renews=False)
    ahead = ParticleFilter(hidden, future, settings, run.particles, run.swarm.log_weights)
    for first, values, weights in ahead.batches():
        if len(here := wanted[(wanted >= first) & (wanted < first + len(values))]):
            values, places = values[here - first], (here[:, None], np.arange(settings.particles))
            states = dict(zip(ahead.stages.quantities, values.swapaxes(0, 1), strict=True))
            drawn = hidden.observations.draw(
                hidden.parameters, future, states, places, settings.seed, settings.runner
            )
            both = np.stack([*states.values(), *drawn.values()], axis=1)
            parts.append(_summary(ahead, both, weights[here - first], levels))
    return Summary(*(np.concatenate(each, axis=1) for each in zip(*parts, strict=True)))


def collapsed(run: ParticleFilter) -> np.ndarray:
    """A mask of rows."""
    return run.ess < min(_FEWEST_EFFECTIVE, run.settings.particles / 10)


def fewest(run: ParticleFilter) -> float:
    """The effective particles in a finished run's thinnest row, which are none in an impossible one."""
    return float(np.nan_to_num(run.ess).min())


def waste(run: ParticleFilter) -> float:
    """How many particles it took in a finished run to count as one, on average over the rows."""
    return float(np.mean(run.settings.particles / np.nan_to_num(run.ess, nan=1.0)))


def needs_aim(run: ParticleFilter) -> bool:
    """Whether a finished run's starts were spread too thinly, in a way that no renewal has made up for."""
    if not run.renewal.names:  # Noise reaches all, so only the first rows that tell are the start's fault.
        ess = np.nan_to_num(run.ess)
        return (
            ess[: (ess < run.settings.particles / 2).argmax() + len(run.particles)].min() < _FEWEST_EFFECTIVE
        )
    return fewest(run) < _FEWEST_EFFECTIVE or bool(not run.is_renewed and doubt(run, _MOST_ERROR / 3))


def is_rough(run: ParticleFilter) -> bool:
    """Whether more particles are worth their cost. An estimate of the error can be half the true one."""
    return doubt(run, _MOST_ERROR / 2) is not None


def doubt(run: ParticleFilter, most_error: float = _MOST_ERROR) -> str | None:
    """What the user must be told of a run that has reached its last row."""
    count = run.settings.particles
    if (few := collapsed(run)).any():
        row, others = int(run.ess.argmin()), int(few.sum()) - 1
        return (
            f"The weights collapsed in {run.rows.name(row)}{f' and {others} more' * (others > 0)}: of "
            f"{count:,} particles, effectively {run.ess[row]:.1f} are left, so the result is unreliable. "
            "Check the row and the parameters, or use more particles or a proposal."
        )
    if not run.renewal.names or count < _FEWEST_EFFECTIVE**2:
        return None
    errors = run.renewal.errors(np.array(list(run.particles.values())), run.weights, run.is_renewed)
    if errors.max() > most_error:
        name = run.renewal.names[errors.argmax()]
        return (
            f"No noise reaches {name!r}, so {count:,} particles leave its mean in error by about "
            f"{errors.max():.1f} of its sd. Use more, or make its start a parameter and fit with priors=."
        )
    return None
