"""Statistics of paths, with error bars.

Each function takes a result, a pandas object, a dict of arrays, or an array of shape (time,), (path, time)
or (path, time, axis), and returns a Dataset. Paths and chains are pooled, and NaN is a gap. Where the data
is a table of variables, each field has the variable's name in front: `x_mean`, `x_stderr`. `dt` replaces
the data's own clock by an even one.
"""

import dataclasses
import numbers
from typing import TYPE_CHECKING, Any

import numpy as np
import xarray as xr
from numpy.typing import ArrayLike

from ergode.api.observed import Series, analyse
from ergode.checks import positive_number, whole_number
from ergode.errors import warn
from ergode.results import dataset
from ergode.series import stationary, welch

if TYPE_CHECKING:
    from ergode.series.coefficients import Coefficients

__all__ = [
    "autocorrelation_time",
    "autocovariance",
    "coefficients",
    "mean",
    "mean_squared_displacement",
    "power_spectrum",
    "running_mean",
]

_RELIABLE_EFFECTIVE = 50
_MOST_UNDONE_SHARE = 0.11  # The diffusion then needs a correction of about a tenth.


def mean(data: Any) -> xr.Dataset:
    """The `mean` over times and paths, its `stderr` allowing for autocorrelation, and `effective_size`."""

    def compute(series: Series) -> xr.Dataset:
        _, means, deviations, (summed, sizes, covering, _) = _standardised(series)
        _judge(series, summed, sizes, "an error bar")
        stderr = deviations / np.sqrt(covering)
        return series.label({"mean": means, "stderr": stderr, "effective_size": sizes})

    return analyse(data, compute)


def running_mean(data: Any) -> xr.Dataset:
    """Each path's `mean` up to each time, and its `stderr` allowing for autocorrelation."""

    def compute(series: Series) -> xr.Dataset:
        scores, centres, deviations, (summed, sizes, covering, _) = _standardised(series)
        # A running mean is the way to look at a series that has not settled, so that is no error here.
        _warn_if_doubtful(series, sizes, "an error bar")
        covering[summed < stationary.FEWEST_EFFECTIVE] = np.nan
        means, errors = np.empty((2, *series.values.shape))
        for case, (mean, error) in enumerate(map(stationary.running_mean, scores, covering)):
            np.add(centres[case], deviations[case] * mean, out=means[case])
            np.multiply(deviations[case], error, out=errors[case])
        return series.label({"mean": means, "stderr": errors}, (*series.repeats, series.clock))

    return analyse(data, compute)


def autocorrelation_time(data: Any, *, dt: float | None = None) -> xr.Dataset:
    """The integrated `autocorrelation_time`, a rough `stderr` of it, and the `effective_size`.

    It is the spacing times 1 + 2 (sum of autocorrelations): the time that yields one independent point.
    """

    def compute(series: Series) -> xr.Dataset:
        series.require_points(stationary.FEWEST_POINTS, "an autocorrelation time")
        series.require_no_gaps("an autocorrelation time")
        scores = (stationary.standardised(values)[0] for values in series.values)
        summed, sizes, _, share = np.transpose([stationary.worth_within_paths(each) for each in scores])
        _judge(series, summed, sizes, "an autocorrelation time")
        points, steps = series.values.shape[-1], series.values[0].size / summed
        if (points < stationary.FEWEST_TIMES_A_PATH * steps).any():
            raise ValueError(
                f"{series.name} is too short for an autocorrelation time: each path has {points} points, and "
                f"stays correlated for {np.nanmax(steps):.0f} or more. Record longer paths."
            )
        time = series.values[0].size / sizes * series.step()
        return series.label({"autocorrelation_time": time, "stderr": share * time, "effective_size": sizes})

    return analyse(data, compute, dt)


def autocovariance(data: Any, max_lag: float | None = None, *, dt: float | None = None) -> xr.Dataset:
    """`autocovariance`, its `stderr` and `autocorrelation`, along `lag`, which is in units of time.

    Products of deviations from the overall mean are averaged over the pairs that exist at each lag.
    """
    from ergode.series import lags  # It imports Numba, which a mean or a spectrum does not need.

    def compute(series: Series) -> xr.Dataset:
        series.require_points(4, "an autocovariance")
        lag = _lags(series, max_lag)
        value, stderr = np.stack([lags.autocovariance(each, len(lag) - 1) for each in series.values], axis=1)
        correlation = value / np.where(value[:, :1] > 0, value[:, :1], np.nan)
        fields = {"autocovariance": value, "stderr": stderr, "autocorrelation": correlation}
        return series.label(fields, ("lag",), lag=lag)

    return analyse(data, compute, dt)


def power_spectrum(data: Any, segment: int | None = None, *, dt: float | None = None) -> xr.Dataset:
    """The one-sided spectral density `power` and its `stderr`, along `frequency` in cycles per unit time.

    Its integral is the variance. Welch's method averages over overlapping stretches of `segment` points:
    longer ones resolve finer detail and give more noise.
    """

    def compute(series: Series) -> xr.Dataset:
        length = welch.default_segment(*series.values.shape[1:]) if segment is None else segment
        length = whole_number(length, "segment", 1 if segment is None else 4)
        series.require_points(max(length, stationary.FEWEST_POINTS), "this spectrum")
        series.require_no_gaps("a spectrum")
        step = series.step()
        frequency, power, stderr = np.stack([welch.spectrum(each, step, length) for each in series.values], 1)
        return series.label({"power": power, "stderr": stderr}, ("frequency",), frequency=frequency[0])

    return analyse(data, compute, dt)


def mean_squared_displacement(
    data: Any, max_lag: float | None = None, *, from_start: bool = False, dt: float | None = None
) -> xr.Dataset:
    """The mean squared displacement `msd` and its `stderr`, along `lag`, summed over any dimension `axis`.

    It averages over paths and over starting times. With `from_start`, displacements are measured from each
    path's first point only, which suits a process whose steps change in law as it goes.
    """
    from ergode.series import lags

    def compute(series: Series) -> xr.Dataset:
        series.require_points(2, "a displacement")
        axes = series.array.sizes["axis"] if "axis" in series.cases else 1
        vectors = series.values.reshape(-1, axes, *series.values.shape[1:]).swapaxes(1, 2)
        if from_start:
            lag = series.times()
            lag = lag if max_lag is None else lag[lag <= positive_number(max_lag, "max_lag") * (1 + 1e-9)]
            results = [lags.squared_distance_from_start(each[..., : len(lag)]) for each in vectors]
        else:
            lag = _lags(series, max_lag)
            results = [lags.squared_displacement(each, len(lag) - 1) for each in vectors]
        value, stderr = np.stack(results, axis=1)
        summed = dataclasses.replace(series, cases=tuple(dim for dim in series.cases if dim != "axis"))
        return summed.label({"msd": value, "stderr": stderr}, ("lag",), lag=lag)

    return analyse(data, compute, dt)


def coefficients(
    data: Any, bins: int | ArrayLike | None = None, *, threshold: float | None = None, dt: float | None = None
) -> xr.Dataset:
    """Estimate the `drift` A(x), `diffusion` B(x) and `jump_rate` of a continuous-time process.

    Each has a `..._stderr` and lies along the variable's own name (`x` if it has none), at the mean state in
    each of the `bins`, a number or a list of edges. `jump_from` and `jump_size` list the jumps seen.

    A step is a jump if the local noise cannot account for it, or else if it is larger than `threshold`;
    `threshold=np.inf` declares that there are no jumps. Times need not be evenly spaced. Errors of
    measurement are allowed for if they show, and `measurement_sd` is then their size.
    """
    if threshold is not None and not (isinstance(threshold, numbers.Real) and threshold >= 0):
        raise ValueError(
            f"threshold must be a size of at least 0, or np.inf for no jumps, not {threshold!r}."
        )

    def compute(series: Series) -> xr.Dataset:
        if len(series.values) > 1:
            raise ValueError(
                f"{series.name} varies along {series.cases[0]!r}, and coefficients takes one process at a "
                f"time. Select one, as in data.isel({series.cases[0]}=0)."
            )
        found = _estimate(series, bins, threshold)
        state = "x" if series.array.name is None else str(series.array.name)
        fields: dict[str, Any] = {"count": (state, found.count)}
        for name in ("drift", "diffusion", "jump_rate"):
            fields[name], fields[f"{name}_stderr"] = ((state, each) for each in getattr(found, name))
        fields |= {"jump_from": ("jump", found.jump_from), "jump_size": ("jump", found.jump_size)}
        fields["measurement_sd"] = (), np.array(found.measurement_sd)
        return dataset(fields, {state: found.state}, {})

    return analyse(data, compute, dt, until_stopped=True)


def _estimate(series: Series, bins: Any, threshold: float | None) -> "Coefficients":
    from ergode.series import coefficients as limits
    from ergode.series.remainders import TRUSTED_HIDDEN_SHARE

    steps = limits.steps_of(series.values[0], series.times())
    if len(steps.start) < limits.FEWEST_STEPS:
        raise ValueError(
            f"{series.name} is too short for drift and diffusion: it has {len(steps.start)} steps, and needs "
            f"at least {limits.FEWEST_STEPS}. Record a longer series."
        )
    if np.ndim(bins) == 0:
        edges = limits.default_edges(steps.start, None if bins is None else whole_number(bins, "bins"))
    else:
        edges = np.asarray(bins, float)
        if edges.ndim != 1 or len(edges) < 2 or not (edges[1:] > edges[:-1]).all():
            raise ValueError("bins must be a number of bins, or two or more increasing edges.")
    found = limits.estimate(steps, edges, threshold)
    if found.has_wall and not len(found.state):
        raise ValueError(
            f"{series.name} has no bin with {limits.FEWEST_STEPS} steps out of reach of its walls. "
            "Sample it more often, use bins further from the walls, or fit a model with a domain."
        )
    if not len(found.state):
        raise ValueError(
            f"{series.name} is too short for these bins: none holds {limits.FEWEST_STEPS} steps. Use fewer "
            f"or wider bins, between {steps.start.min():g} and {steps.start.max():g}."
        )
    if found.hidden_share > TRUSTED_HIDDEN_SHARE:
        warn(
            f"{series.name} has jumps that are hard to tell from its noise, so its jump rate and diffusion "
            "are rough. Sample it more often, or give a threshold (np.inf if it has no jumps)."
        )
    if found.undone_share > _MOST_UNDONE_SHARE:
        warn(
            f"{series.name} undoes much of each step in the next, so it is sampled too seldom or too roughly "
            "for precise drift and diffusion. Sample it more often, or fit a model to it."
        )
    return found


def _standardised(series: Series) -> tuple[tuple, np.ndarray, np.ndarray, np.ndarray]:
    """For each case: its standardised values, mean and deviation. Then each field of their worths."""
    if series.values.shape[1] < stationary.ENOUGH_PATHS:
        series.require_points(stationary.FEWEST_POINTS, "an error bar")
    elif np.count_nonzero(~np.isnan(series.values), axis=(1, 2)).min() < stationary.FEWEST_POINTS:
        raise ValueError(f"{series.name} is too short for an error bar: nearly all of it is NaN.")
    scores, means, deviations = zip(*map(stationary.standardised, series.values), strict=True)
    worths = [stationary.worth_of_mean(each) for each in scores]
    return scores, np.array(means), np.array(deviations), np.transpose(worths)


def _judge(series: Series, summed: np.ndarray, sizes: np.ndarray, purpose: str) -> None:
    """Refuse, or warn about, sizes too small to be estimated. Long memory is too uncertain for a refusal."""
    least = np.fmin.reduce(summed)
    if least < stationary.FEWEST_EFFECTIVE:
        raise ValueError(
            f"{series.name} is too short for {purpose}: it is worth about {least:.1f} independent points, "
            f"and needs {stationary.FEWEST_EFFECTIVE}. Record a longer series; if it has a trend, "
            "drop its start or take differences."
        )
    _warn_if_doubtful(series, sizes, purpose)


def _warn_if_doubtful(series: Series, sizes: np.ndarray, purpose: str) -> None:
    least = np.fmin.reduce(sizes)
    if least < _RELIABLE_EFFECTIVE:
        warn(
            f"{series.name} is worth about {least:.0f} independent points, too few to trust {purpose}. "
            f"Record enough for {_RELIABLE_EFFECTIVE}."
        )
    if np.isnan(sizes).any():
        warn(f"{series.name} never changes, so {purpose} cannot be estimated and is NaN. Is it stuck?")


def _lags(series: Series, max_lag: float | None) -> np.ndarray:
    step, (_, paths, points) = series.step(), series.values.shape
    if max_lag is None:
        # Beyond a tenth of all the data, too few independent pairs remain for an error bar.
        return step * np.arange(min(max(paths * points // 10, 1), points - 1) + 1)
    count = int(positive_number(max_lag, "max_lag") / step + 1e-6)
    if count >= points:  # Gaps do not shorten the span.
        series.require_points(count + 1, f"a lag of {max_lag:g}")
    return step * np.arange(count + 1)
