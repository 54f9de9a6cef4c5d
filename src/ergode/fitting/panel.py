"""Maximum likelihood rates of a continuous-time chain from panel data."""

from collections.abc import Callable, Sequence

import numpy as np

from ergode.errors import warn
from ergode.fitting.free import Free
from ergode.fitting.likelihood import Optimum, invert_information
from ergode.fitting.panel_likelihood import Links, PanelLikelihood, Visits

_EM_STEPS, _MOST_ITERATIONS = 4, 3000
# No rate is sought beyond so many jumps in the shortest gap, nor beyond what the longest leaves room for.
_MOST_JUMPS_IN_SHORTEST, _MOST_POWERS = 1e4, 1e7
# In units of log-likelihood.
_TOLERANCE, _SETTLED, _NEGLIGIBLE = 1e-11, 1e-7, 1e-4
# In median gaps.
_LONG_GAP = 100.0


_DOUBTS = (
    "The best rate is 0 for {}, which leaves no standard error. Set it to 0 in the chain, to leave it out.",
    "The data put no upper limit on the rate of {}: the visits are too far apart. Merge the two states.",
    "The data do not determine the rate of {}, so there is no standard error. Allow fewer jumps.",
)


def distinct_visits(
    start: np.ndarray, end: np.ndarray, exact: np.ndarray, length: np.ndarray, size: int
) -> Visits:
    """`exact` is by state. Equal moves are merged."""
    lengths, ranks = np.unique(length, return_inverse=True)
    keys, counts = np.unique((start * size + end) * len(lengths) + ranks, return_counts=True)
    start, end = np.divmod(keys // len(lengths), size)
    return Visits(start, end, exact[end] & (start != end), lengths[keys % len(lengths)], counts.astype(float))


def _crude_rates(visits: Visits, links: Links) -> np.ndarray:
    """As if each change were one jump. The halves keep every link open."""
    size, time = links.size, visits.copies * visits.length
    pairs, wanted = visits.start * size + visits.end, links.source * size + links.target
    below = np.append(0, np.cumsum(visits.copies))
    seen = below[np.searchsorted(pairs, wanted, "right")] - below[np.searchsorted(pairs, wanted)]
    changes = visits.copies @ (visits.start != visits.end) + 0.5
    return (seen + 0.5) / (np.bincount(visits.start, time, size)[links.source] + time.sum() / changes)


def _climb(likelihood: PanelLikelihood, rates: np.ndarray, highest: np.ndarray) -> tuple[float, np.ndarray]:
    """The search is over square roots, in which a rate of 0 is an ordinary peak and all scales are alike."""
    for _ in range(_EM_STEPS):
        expected = likelihood(rates)
        exposure = np.maximum(expected.exposure, 1e-3 / rates)
        rates = np.minimum(rates * np.fmax(expected.flow / exposure, 0.1), highest / 2)
    scale = 1 / (4 * exposure)

    def at(roots: np.ndarray) -> tuple[float, np.ndarray]:
        expected = likelihood(np.minimum(scale * roots**2, highest))
        return expected.log_likelihood, 2 * scale * roots * expected.gradient * (scale * roots**2 < highest)

    value, roots = _ascend(at, np.sqrt(rates / scale))
    return value, np.minimum(scale * roots**2, highest)


def _ascend(
    function: Callable[[np.ndarray], tuple[float, np.ndarray]], point: np.ndarray
) -> tuple[float, np.ndarray]:
    """BFGS, for a function that gives its own gradient and has a curvature of about 1."""
    (value, gradient), inverse = function(point), np.eye(len(point))
    for _ in range(_MOST_ITERATIONS):
        step = inverse @ gradient
        step *= min(1.0, 1 / np.max(abs(step) / (abs(point) + 1)))
        while (rise := step @ gradient) > _TOLERANCE:
            reached, slopes = function(point + step)
            if reached >= value + 1e-4 * rise:
                break
            step /= 3
        else:
            break
        change = gradient - slopes
        if (along := step @ change) > 0:
            image = inverse @ change / along
            half = np.outer(step, step * (1 + change @ image) / (2 * along) - image)
            inverse += half + half.T
        else:  # The curvature is too slight to show.
            inverse *= 2
        point, value, gradient = point + step, reached, slopes
    return value, point


def _information(likelihood: PanelLikelihood, rates: np.ndarray, among: np.ndarray) -> np.ndarray:
    """In the logarithms of the rates."""
    matrix = np.zeros((len(rates), len(rates)))
    for link in np.flatnonzero(among):
        down, up = (rates * (1 + sign * 1e-4 * (np.arange(len(rates)) == link)) for sign in (-1, 1))
        matrix[link] = rates * (likelihood(down).gradient - likelihood(up).gradient) / 2e-4
    return (matrix + matrix.T) / 2


def _named(labels: Sequence[str], mask: np.ndarray) -> str:
    links = np.flatnonzero(mask)
    return ", ".join(labels[link] for link in links[:8]) + " and others" * (len(links) > 8)


def _search(visits: Visits, links: Links, given: np.ndarray) -> tuple[float, np.ndarray, np.ndarray]:
    """The log-likelihood, the rates and their limits. Good `given` rates are a second start."""
    likelihood = PanelLikelihood(visits, links)
    room = _MOST_POWERS / max(links.size, 20) / np.bincount(links.source)[links.source] / visits.length.max()
    highest = np.minimum(_MOST_JUMPS_IN_SHORTEST / visits.length.min(), room)
    guess = np.minimum(_crude_rates(visits, links), highest)
    value, rates = _climb(likelihood, guess, highest)
    if (given < highest).all() and likelihood(given).log_likelihood > likelihood(guess).log_likelihood:
        value, rates = max((value, rates), _climb(likelihood, given, highest), key=lambda each: each[0])
    return value, rates, highest


def _shortened(visits: Visits, longest: float) -> Visits:
    return visits._replace(length=np.minimum(visits.length, longest))


def fit_rates(visits: Visits, links: Links, given: np.ndarray, labels: list[str]) -> Optimum:
    """A gap in which the chain settles is like any longer one, so rare long gaps are cut as short as that."""
    longest = _LONG_GAP * np.quantile(visits.length, 0.5, weights=visits.copies, method="inverted_cdf")
    while True:
        value, rates, highest = _search(_shortened(visits, longest), links, given)
        if longest >= visits.length.max():
            break
        if abs(PanelLikelihood(_shortened(visits, 2.1 * longest), links)(rates)[0] - value) < _SETTLED:
            break
        longest *= _LONG_GAP**0.5
    likelihood = PanelLikelihood(_shortened(visits, longest), links)
    expected = likelihood(rates)
    is_zero = (rates * expected.exposure < 1e-5) & (expected.flow < 0.999 * expected.exposure)
    rates = np.where(expected.exposure > 0, rates * ~is_zero, given)
    information = _information(likelihood, rates, ~is_zero)
    is_endless = rates > 0.99 * highest
    for link in np.flatnonzero(~is_zero & (np.diag(information) < 0.1) & (expected.exposure > 0)):
        faster = np.where(np.arange(len(rates)) == link, np.minimum(3 * rates, highest), rates)
        is_endless[link] |= likelihood(faster).log_likelihood > value - _NEGLIGIBLE
    covariance = invert_information(information, ~is_zero & ~is_endless)
    is_loose = np.isnan(np.diag(covariance)) & ~is_zero & ~is_endless
    for mask, message in zip((is_zero, is_endless, is_loose), _DOUBTS, strict=True):
        if mask.any():
            warn(message.format(_named(labels, mask)))
    slopes = rates * expected.gradient
    left = slopes * (np.nan_to_num(covariance) @ slopes) / 2
    if not (converged := bool(left.sum() < 100 * _NEGLIGIBLE and np.isfinite(value))):
        warn(
            f"The fit did not converge: the log-likelihood still rises along {labels[left.argmax()]}. "
            "Start from other rates, or allow fewer jumps."
        )
    free = Free({"rates": rates}, "rates", {"rates": (0, None)})
    return Optimum(free, rates, covariance * np.outer(rates, rates), value, converged)
