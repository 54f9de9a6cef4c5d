"""The samplers that loop. Parameters are valid, and may differ between lanes."""

import contextlib
import math
from collections.abc import Callable, Iterator

from ergode.distributions.special import stirling_series
from ergode.engine.expression import Expression, where
from ergode.engine.functions import exp, floor, log, log1p, minimum, multiply_add, sqrt
from ergode.engine.lanes import Variable, repeat, when
from ergode.engine.streams import Stream

# Below this mean, counting up through the probabilities is quicker than rejection.
_LEAST_REJECTED_MEAN = 24.0
_STEPS_BETWEEN_TESTS = 8
# Too small to move a sum near 1. Rounding can leave that sum short, and the count must then stop.
_NEGLIGIBLE_TERM = 1e-17

Trial = Callable[[], tuple[Expression, Expression]]


@contextlib.contextmanager
def _only(condition: Expression) -> Iterator[None]:
    """`when`, without its branch if the condition is known to hold."""
    with contextlib.nullcontext() if condition.equals(True) else when(condition):
        yield


def one_of(branches: list[tuple[Expression, Callable[[], Expression]]]) -> Expression:
    """Run in each lane only the branch whose condition holds there."""
    result = Variable(0.0)
    for taken, branch in branches:
        if not taken.equals(False):
            with _only(taken):
                result.value = branch()
    return result.value


def either(
    condition: Expression, chosen: Callable[[], Expression], otherwise: Callable[[], Expression]
) -> Expression:
    return one_of([(condition, chosen), (~condition, otherwise)])


def computed_now(*values: Expression) -> list[Expression]:
    """Work out values here, before a loop that would otherwise do so in every round."""
    return [Variable(value).value if value.varying else value for value in values]


def first_accepted(trial: Trial) -> Expression:
    """Repeat a trial, which gives a value and whether to reject it."""
    result, rejected = Variable(0.0), Variable(True)
    with repeat(lambda: rejected.value, interruptible=False):
        result.value, rejected.value = trial()
    return result.value


def gamma_parts(stream: Stream, shape: Expression) -> tuple[Expression, Expression]:
    """A standard gamma variate as `factor * exp(exponent)`, since for small shapes it can underflow.

    The method is Marsaglia and Tsang's. A shape under 1 is raised by 1, which the exponent undoes.
    """
    small = shape < 1
    centre = where(small, shape + 2 / 3, shape - 1 / 3)
    centre, step = computed_now(centre, 1 / sqrt(9 * centre))

    def judge(normal: Expression) -> tuple[Expression, Expression]:
        # The loss is 3 centre times the integral of t**3 / (1 + t) from 0 to w. Bounding it by a
        # quotient of polynomials settles nearly every trial without a logarithm.
        w, level = normal * step, stream.uniform()
        square = w * w
        rejected = Variable(0.75 * centre * square * square >= level * (1 + minimum(w, 0.0)))
        with when(rejected.value):
            loss = 3 * centre * (w - square * (0.5 - w / 3) - log1p(w))
            rejected.value = ~(loss < -log1p(-level))
        return w, rejected.value

    def trial() -> tuple[Expression, Expression]:
        first, second = stream.normal_pair()
        w, rejected = map(Variable, judge(first))
        with when(rejected.value):
            w.value, rejected.value = judge(second)
        return w.value, rejected.value

    root = 1 + first_accepted(trial)
    exponent = either(small, lambda: stream.exponential() * (-1 / shape), lambda: 0 * centre)
    return centre * (root * root * root), exponent


def gamma(stream: Stream, shape: Expression, scale: Expression) -> Expression:
    factor, exponent = gamma_parts(stream, shape)
    scaled = factor * scale
    return either(shape < 1, lambda: scaled * exp(exponent), lambda: scaled)


def _count_up(stream: Stream, first: Expression, ratio: Callable[[Expression], Expression]) -> Expression:
    """Inversion, from the probability of 0 and the ratio of that of k to the last, given 1 / k."""
    term, rest = Variable(first), Variable(stream.uniform() - first)
    count, k = Variable(0.0), Variable(0.0, uniform=True)
    with repeat(lambda: (rest.value > 0) & (term.value > _NEGLIGIBLE_TERM), interruptible=False):
        probability, left, counted = term.value, rest.value, count.value
        for step in range(1, _STEPS_BETWEEN_TESTS + 1):
            counted = where(left > 0, counted + 1, counted)
            probability = probability * ratio(1 / (k.value + step))
            left = left - probability
        term.value, rest.value, count.value = probability, left, counted
        k.value += _STEPS_BETWEEN_TESTS
    return count.value


def _hat(
    stream: Stream, a: Expression, b: Expression
) -> tuple[Expression, Expression, Expression, Expression]:
    """A point under Hörmann's hat: its offset, whether it is central, and its level, raw and as a height."""
    place, level = stream.uniform_pair()
    centred = place - 0.5
    edge = 0.5 - abs(centred)
    inverse = 1 / edge
    offset = multiply_add(2 * a, inverse, b) * centred
    return offset, edge >= 0.07, level, level / multiply_add(a * inverse, inverse, b)


def poisson(stream: Stream, mean: Expression) -> Expression:
    return either(
        mean < _LEAST_REJECTED_MEAN,
        lambda: _count_up(stream, exp(-mean), lambda inverse: mean * inverse),
        lambda: _poisson_by_rejection(stream, mean),
    )


def _poisson_by_rejection(stream: Stream, mean: Expression) -> Expression:
    """Hörmann's PTRS, working in offsets from the mean so that nothing large cancels."""
    b = 0.931 + 2.53 * sqrt(mean)
    whole = floor(mean)
    a, area, sure, fraction, inverse = computed_now(
        0.02483 * b - 0.059,
        (1.1239 + 1.1328 / (b - 3.4)) * math.sqrt(2 * math.pi) * sqrt(mean),
        0.9277 - 3.6224 / (b - 2),
        mean - whole,
        1 / mean,
    )

    def trial() -> tuple[Expression, Expression]:
        offset, central, level, height = _hat(stream, a, b)
        offset = floor(offset + (fraction + 0.43))
        count = whole + offset
        rejected = Variable(~(central & (level <= sure)))
        with when(rejected.value):
            gap = offset + (1 - fraction)
            loss = (count + 0.5) * log1p(gap * inverse) - gap + stirling_series(count + 1)
            rejected.value = (count < 0) | (log(height * area) + loss > 0)
        return count, rejected.value

    return first_accepted(trial)


def binomial(stream: Stream, trials: Expression, p: Expression) -> Expression:
    rarer = minimum(p, 1 - p)
    (odds,) = computed_now(rarer / (1 - rarer))

    def by_counting() -> Expression:
        first, reach = exp(trials * log1p(-rarer)), (trials + 1) * odds
        return minimum(_count_up(stream, first, lambda inverse: multiply_add(reach, inverse, -odds)), trials)

    count = either(
        trials * rarer < _LEAST_REJECTED_MEAN,
        by_counting,
        lambda: _binomial_by_rejection(stream, trials, rarer, odds),
    )
    return where(p > 0.5, trials - count, count)


def _binomial_by_rejection(stream: Stream, trials: Expression, p: Expression, odds: Expression) -> Expression:
    """Hörmann's BTRS for p up to 1/2, working in offsets from the mode."""
    spread = sqrt(trials * p * (1 - p))
    b = 1.15 + 2.53 * spread
    mode = floor((trials + 1) * p)
    below, above = mode + 1, trials - mode + 1
    a, area, sure, shift, slope, at_mode, per_below, per_above = computed_now(
        0.0248 * b - 0.0873 + 0.01 * p,
        (2.83 + 5.1 * (1 / b)) * spread,
        0.92 - 4.2 * (1 / b),
        trials * p - mode + 0.5,
        log(odds * above * (1 / below)),
        stirling_series(below) + stirling_series(above),
        1 / below,
        1 / above,
    )

    def trial() -> tuple[Expression, Expression]:
        offset, central, level, height = _hat(stream, a, b)
        offset = floor(offset + shift)
        rejected = Variable(~(central & (level <= sure)))
        with when(rejected.value):
            hits, misses = below + offset, above - offset
            loss = (hits - 0.5) * log1p(offset * per_below) + (misses - 0.5) * log1p(-offset * per_above)
            loss += stirling_series(hits) + stirling_series(misses) - at_mode - offset * slope
            rejected.value = (hits < 1) | (misses < 1) | (log(height * area) + loss > 0)
        return mode + offset, rejected.value

    return first_accepted(trial)
