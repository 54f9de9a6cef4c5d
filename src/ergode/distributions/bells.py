"""Each law in a coordinate where it has one peak, and two things that this allows on any interval.

Steps that double in width, going out from the highest point of the interval, cover the law however far
in its tail the interval lies. Rejection under those steps draws from it, and a Gauss rule on each
integrates it.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ergode.distributions.base import Distribution
from ergode.distributions.continuous import Beta, FromExponential, FromNormal, Gamma, StudentT
from ergode.distributions.counts import Bernoulli, Binomial, NegativeBinomial, Poisson
from ergode.distributions.special import LOG_ROOT_TWO_PI, stirling_error, where
from ergode.distributions.variates import either, first_accepted
from ergode.engine.expression import FLOAT, Expression, cast
from ergode.engine.lanes import Scratch, Variable, any_lane, repeat, span
from ergode.engine.streams import Stream

# The share of the whole at which the steps stop.
_NEGLIGIBLE = 1e-19
_MOST_STEPS_DRAWN = 128
_MOST_STEPS_INTEGRATED = 1100
_NODES = 32


def _same(x: Any) -> Any:
    return x


class Bell(NamedTuple):
    """The law of y = forward(x) has the logarithm `height(y) + level`, and falls away from `peak`."""

    height: Callable[[Any], Any]
    width: Any
    level: Any = 0.0
    peak: Any = 0.0
    forward: Callable[[Any], Any] = _same
    backward: Callable[[Any], Any] = _same


def bell_of(law: Distribution) -> Bell:
    if law.is_whole:
        width = np.maximum(np.sqrt(law._var()), 1.0)
        if isinstance(law, NegativeBinomial):  # Under shape 1, it falls fastest at 0 and has a long tail.
            width = where(law.parameters["shape"] < 1, 1.0, width)
        return Bell(law._careful_log_density, width, peak=_mode(law))
    match law:
        case FromNormal():
            return Bell(lambda y: -0.5 * y * y, 1.0, -LOG_ROOT_TWO_PI, 0.0, law._standardise, law._transform)
        case FromExponential():
            return _gamma_bell(1.0, law._hazard, law._transform)
        case Gamma():
            shape, rate = law._values
            return _gamma_bell(shape, lambda x: x * (rate / shape), lambda ratio: ratio * (shape / rate))
        case Beta():
            return _beta_bell(*law._values)
    assert isinstance(law, StudentT)
    return _student_bell(law)


def _mode(law: Distribution) -> Any:
    match law:
        case Poisson():
            return np.floor(law._mean())
        case Bernoulli():
            return np.rint(law._mean())
        case Binomial():
            n, p = law._values
            return np.floor((n + 1) * p)
        case NegativeBinomial():
            mean, shape = law._values
            return np.floor(mean - mean / shape)
    return 1.0


def _log_gamma_peak(shape: Any) -> Any:
    return 0.5 * np.log(shape) - LOG_ROOT_TWO_PI - stirling_error(shape)


def _gamma_bell(shape: Any, to_ratio: Callable[[Any], Any], from_ratio: Callable[[Any], Any]) -> Bell:
    """In the logarithm of a gamma variate's ratio to its mean."""
    return Bell(
        lambda y: shape * (y - np.expm1(y)),
        1 / np.sqrt(np.maximum(shape, 1.0)),
        _log_gamma_peak(shape),
        forward=lambda x: np.log(to_ratio(x)),
        backward=lambda y: from_ratio(np.exp(y)),
    )


def _beta_bell(a: Any, b: Any) -> Bell:
    """In the logarithm of the odds, relative to a / b."""
    p, q, centre = a / (a + b), b / (a + b), np.log(a / b)

    def height(y: Any) -> Any:
        # By symmetry, take y below 0, where nothing overflows.
        left, shrink = y < 0, np.expm1(-abs(y))
        own, share, rest = where(left, a, b), where(left, p, q), where(left, q, p)
        other = where(left, b, a)
        falling = where(
            share * shrink > -0.5, np.log1p(share * shrink), np.log(rest + share * np.exp(-abs(y)))
        )
        rising = where(abs(y) < 30, np.log1p(rest * np.expm1(abs(y))), falling + abs(y))
        return -own * rising - other * falling

    return Bell(
        height,
        1 / np.sqrt(np.maximum(a * q, 1.0)),
        _log_gamma_peak(a) + _log_gamma_peak(b) - _log_gamma_peak(a + b),
        forward=lambda x: np.log(x / (1 - x)) - centre,
        backward=lambda y: 1 / (1 + np.exp(-(y + centre))),
    )


def _student_bell(law: StudentT) -> Bell:
    """In the inverse hyperbolic sine of the variate, where the density is a power of cosh."""
    df, loc, scale = law._values
    unit = scale * np.sqrt(df)
    return Bell(
        lambda y: -df * where(abs(y) < 30, 0.5 * np.log1p(np.sinh(y) ** 2), abs(y) - math.log(2)),
        1 / np.sqrt(np.maximum(df, 1.0)),
        law._log_peak() + np.log(unit),
        forward=lambda x: np.arcsinh((x - loc) / unit),
        backward=lambda y: loc + unit * np.sinh(y),
    )


class _Stairs:
    """The steps under which a law lies from `low` to `high`, both within its support."""

    def __init__(self, law: Distribution, low: Any, high: Any) -> None:
        self.bell, self.whole = bell_of(law), law.is_whole
        start, stop = self.bell.forward(low), self.bell.forward(high)
        self.top = np.minimum(np.maximum(self.bell.peak, start), stop)
        self.top_height = self.bell.height(self.top)
        self._rooms = (stop - self.top + self.whole, self.top - start)
        # The logarithm is concave, so it falls by at most 1 over this fraction of a probe.
        probe = np.minimum(self.bell.width, np.maximum(stop - self.top, self.top - start))
        probe = np.floor(probe) if self.whole else probe
        fall = -self.drop(self.top + where(stop - self.top < self.top - start, -probe, probe))
        first = np.maximum(0.7 * probe / np.maximum(fall, 1.0), abs(self.top) * 2.0**-52)
        self._first = where(first > 1, np.floor(first), 1.0) if self.whole else first

    def drop(self, y: Any) -> Any:
        return self.bell.height(y) - self.top_height

    def step(self, leftward: Any, covered: Any) -> tuple[Any, Any]:
        """The highest point and the width of the step that follows those which cover this distance."""
        room = where(leftward, self._rooms[1], self._rooms[0]) - covered
        edge = self.top + where(leftward, -covered - self.whole, covered)
        return edge, np.maximum(np.minimum(np.maximum(covered, self._first), room), 0.0)


def draw_between(law: Distribution, stream: Stream, low: Expression, high: Expression) -> Expression:
    """A draw by rejection under the stairs. They fall, so about half of the trials succeed at worst."""
    stairs = _Stairs(law, low, high)
    sums, edges, widths, drops = (Scratch(_MOST_STEPS_DRAWN) for _ in range(4))
    total, steps = Variable(0.0), Variable(0, uniform=True)
    with span(0, 2) as side:
        covered, going, end = Variable(0.0), Variable(True), steps.value + _MOST_STEPS_DRAWN // 2
        going.value = stairs.step(side == 1, 0.0)[1] > 0
        # A lane that has finished adds steps of no area, which leaves its draw the same at any width.
        with repeat(lambda: any_lane(going.value) & (steps.value < end), interruptible=False):
            edge, width = stairs.step(side == 1, covered.value)
            drop, place = stairs.drop(edge), steps.value
            area = where(going.value & (width > 0), width * np.exp(drop), 0.0)
            total.value += area
            sums[place], edges[place], drops[place] = total.value, edge, drop
            widths[place] = where(side == 1, -width, width)
            going.value = area > total.value * _NEGLIGIBLE
            covered.value += width
            steps.value = place + 1
        total.value = where(going.value, np.nan, total.value)

    def trial() -> tuple[Expression, Expression]:
        level, chosen = stream.uniform() * total.value, Variable(0)
        with span(0, steps.value - 1) as place:
            chosen.value = where(sums[place] <= level, place + 1, chosen.value)
        offset = widths[chosen.value] * stream.uniform()
        y = edges[chosen.value] + (np.trunc(offset) if stairs.whole else offset)
        return y, stream.exponential() < drops[chosen.value] - stairs.drop(y)

    usable = (total.value > 0) & (total.value < np.inf)
    return either(usable, lambda: stairs.bell.backward(first_accepted(trial)), lambda: cast(np.nan, FLOAT))


@functools.lru_cache(maxsize=1024)
def _gauss_rule(points: float) -> np.ndarray:
    """Nodes in (0, 1) and weights for the average over so many equal cells, each taken at its centre.

    Infinitely many give Legendre's rule. The nodes are the eigenvalues of the Jacobi matrix.
    """
    order = np.arange(1.0, _NODES)
    coupling = order * np.sqrt(np.maximum(1 - (order / points) ** 2, 0) / (4 * order**2 - 1)) / 2
    nodes, vectors = np.linalg.eigh(np.diag(coupling, -1))
    return np.array([nodes + 0.5, vectors[0] ** 2])


def _nodes_on(widths: np.ndarray, whole: bool) -> tuple[np.ndarray, np.ndarray]:
    """Offsets and weights, of the shape (nodes, laws), that sum or integrate over steps of these widths."""
    if not whole:
        nodes, weights = _gauss_rule(np.inf)[..., None]
        return nodes * widths, weights * widths
    distinct, which = np.unique(np.fmax(widths, 1), return_inverse=True)
    nodes, weights = np.stack([_gauss_rule(width) for width in distinct], axis=-1)[..., which]
    offsets = nodes * widths - 0.5
    return np.where(widths <= _NODES, np.rint(offsets), offsets), weights * widths


def integrate(law: Distribution, low: np.ndarray, high: np.ndarray) -> np.ndarray:
    """The log probability, mean and variance from `low` to `high`. All arrays have one axis."""
    stairs = _Stairs(law, low, high)
    centre, sums = stairs.bell.backward(stairs.top), np.zeros((3, len(low)))
    for leftward in (np.False_, np.True_):
        covered = np.zeros(len(low))
        for _ in range(_MOST_STEPS_INTEGRATED):
            edge, widths = stairs.step(leftward, covered)
            offsets, weights = _nodes_on(widths, stairs.whole)
            y = edge + (-offsets if leftward else offsets)
            drops = np.where(weights > 0, stairs.drop(y), -np.inf)
            # Half of the density goes with each factor of the gap, which may be huge where that is tiny.
            root = np.exp(drops / 2)
            gaps = np.where(root > 0, (stairs.bell.backward(y) - centre) * root, 0.0)
            parts = (weights * np.array([root * root, root * gaps, gaps * gaps])).sum(axis=1)
            sums += parts
            covered += widths
            if not (parts[::2] > _NEGLIGIBLE * sums[::2]).any():
                break
    shift = sums[1] / sums[0]
    log_mass = np.where(sums[0] > 0, np.log(sums[0]) + stairs.top_height + stairs.bell.level, -np.inf)
    return np.array([log_mass, centre + shift, sums[2] / sums[0] - shift * shift])
