"""Steps near a wall at which a noise fades out like a square root.

There a step's noise is as large as the distance to the wall, however short the step, so no scheme with a
normal increment has the right law. Such a step is drawn from the Cox-Ingersoll-Ross law that fits it.
If the noise fades like the power p of the distance, it is the distance to the power 2 - 2p that has this law,
unless a drift leads away from the wall. Above 1/2, a square root that is as large in mid-step then fits.
"""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from ergode.distributions import variates
from ergode.engine import graph
from ergode.engine.expression import INT, Expression, cast, where
from ergode.engine.functions import any_of, exp, expm1, maximum, minimum, sqrt, to_bits, total
from ergode.engine.lanes import Variable, argument, when
from ergode.engine.streams import Stream
from ergode.formulas.noise import Noise
from ergode.paths.path import DETAIL, State
from ergode.paths.schemes import Step, or_euler, plus, secant, shaken

# Past this, a gamma variate is its own mean, as far as rounding lets anyone tell.
_CERTAIN = 1e32
# The wall is near within 3 sds of a step's noise. A drift away from it counts as so many steps' distance.
_VARIANCES, _STEPS_OF_DRIFT = 9.0, 10.0
# Nearer than this to geometric noise, the power of the distance that has the law is lost in rounding.
_LEAST_EXPONENT = 1e-6
# A root with a smaller share of its variance to itself follows the others.
_LEAST_OWN_VARIANCE = 1e-9
# Large and odd, to spread the steps over the numbers of streams.
_STEP_SPACING = 0x369DEA0F31A53F85


def accumulated(slope: Expression, length: Expression) -> Expression:
    """The integral of exp(slope s) from 0 to `length`."""
    growth = slope * length
    return length if slope.equals(0) else length * where(growth == 0, 1.0, expm1(growth) / growth)


def noncentral(
    stream: Stream, kept: Expression, gained: Expression, scale: Expression, shock: Expression
) -> Expression:
    """`scale` times a chi-square of `gained / scale` degrees and the noncentrality `kept / scale`.

    It follows `shock`, a normal of the variance `scale`, so that runs with different steps stay coupled. With
    under one degree there is a square to shift only after the first arrival of the Poisson mixture, which
    adds two degrees and uses up some of the noncentrality.
    """
    square, rest = Variable((sqrt(kept) + shock) ** 2), Variable(gained - scale)
    with when(gained < scale):
        left = kept - 2 * scale * stream.exponential()
        square.value = where(left > 0, (sqrt(left) + shock) ** 2, 0.0)
        rest.value = where(left > 0, gained + scale, gained)
    with when((rest.value > 0) & (rest.value < _CERTAIN * scale)):
        rest.value = variates.gamma(stream, rest.value / (2 * scale), 2 * scale)
    return maximum(square.value + rest.value, 0.0)


def _absorbed(
    stream: Stream, kept: Expression, scale: Expression, shock: Expression, shape: Expression
) -> Expression:
    """As `noncentral`, for a squared Bessel process of `2 - 2 shape` degrees that stays at 0 once there.

    It gets there if a gamma variate uses up the noncentrality, and otherwise has two degrees and the rest.
    """
    left = kept - variates.gamma(stream, shape, 2 * scale)
    return where(left > 0, (sqrt(left) + shock) ** 2 + scale * stream.normal() ** 2, 0.0)


def _inverse_gaussian(stream: Stream, mean: Expression, dispersion: Expression) -> Expression:
    """By Michael, Schucany and Haas's method. `dispersion` is the variance over the mean."""
    half = stream.normal() ** 2 * dispersion * 0.5
    larger = mean + half + sqrt(half * (2 * mean + half))
    return where(stream.uniform() * (mean + larger) < mean, larger, mean * mean / larger)


class _Move(NamedTuple):
    """Where a root ends, and its average over the step."""

    end: Expression
    average: Expression


class _Root:
    """A variable seen from its nearer wall, with the drift and the noise that it has in mid-step."""

    def __init__(self, step: Step, name: str, middle: State) -> None:
        self._step, self._name, self._middle = step, name, middle
        walls, value = step.path.equations.walls[name].bound(step.path.constant), step.state[name]
        is_low = cast(True) if walls.high.equals(float("inf")) else value - walls.low < walls.high - value
        self._wall, self._side = where(is_low, walls.low, walls.high), where(is_low, 1.0, -1.0)
        self._start, self._distance = (self._side * (each - self._wall) for each in (value, middle[name]))
        powers = step.evaluate(step.path.form.powers(name).values())
        self._exponent = 2 - 2 * (powers[0] if powers[0] is powers[-1] else where(is_low, *powers))
        self._level = self._drift({**middle, name: self._wall})
        self.factors = step.factors(middle)[name]
        self.variance = step.noise.covariance(self.factors, self.factors)
        self._shock = shaken({}, {name: self.factors}, step.increments)[name]

    def _drift(self, state: State) -> Expression:
        return self._side * self._step.drift(state).get(self._name, cast(0.0))

    @property
    def has_law(self) -> Expression:
        """Otherwise the drift leads through the wall, the variable rests on it, or no root fits."""
        is_root = (self._exponent > _LEAST_EXPONENT) & (self._exponent < 2)
        is_root &= (self._exponent <= 1) | (self._level == 0)
        is_inside = (self._start >= 0) & (self._distance > 0)
        return is_root & is_inside & (self._level >= 0) & (self.variance > 0)

    @property
    def may_be_near(self) -> Expression:
        """A cheaper test, from the noise at the start, which the step has worked out anyway."""
        factors = self._step.factors()[self._name]
        variance = self._step.noise.covariance(factors, factors)
        return self._start * self._start <= 2 * _VARIANCES * variance * self._step.length

    @property
    def is_near(self) -> Expression:
        """A drift away from the wall keeps most normal steps off it, but a condition would see the rest."""
        length = self._step.length
        away = self._distance + (0.0 if self._conditions else _STEPS_OF_DRIFT * self._level * length)
        return away * self._distance < _VARIANCES * self.variance * length

    @property
    def _conditions(self) -> list[Expression]:
        return [each for each in self._step.path.form.watched if self._name in graph.symbols_in(each)]

    @property
    def _awaits_the_wall(self) -> Expression:
        """Whether a condition turns true right on the wall, so that a step that meets it must end there."""
        beside = self._wall + self._side * maximum(abs(self._wall) * 2.0**-52, 1e-300)
        on, off = (self._step.evaluate(self._conditions, {self._name: each}) for each in (self._wall, beside))
        return any_of(there & ~here for there, here in zip(on, off, strict=True)) & (self._start > 0)

    @property
    def _sets_other_noises(self) -> bool:
        feedback = self._step.noise.feedback
        return any(name != self._name and self._name in movers for (name, _), movers in feedback.items())

    def move(self, stream: Stream, is_drawn: Expression) -> _Move:
        length, inverse = self._step.length, 1 / self._distance
        slope = (self._drift(self._middle) - self._level) * inverse
        reach = accumulated(slope, length)
        kept, gained = self._start * maximum(1 + slope * reach, 0.0), self._level * reach
        shock = self._side * self._shock * sqrt(reach * inverse / (4 * length))
        scale = self.variance * inverse * reach / 4
        end, average = Variable(self._start), Variable(self._distance)
        with when(is_drawn):
            end.value = variates.either(
                (self._exponent == 1) | (self._level > 0),
                lambda: variates.either(
                    self._awaits_the_wall & (gained < 2 * scale) & (self._exponent == 1),
                    lambda: _absorbed(stream, kept, scale, shock, 1 - gained / (2 * scale)),
                    lambda: noncentral(stream, kept, gained, scale, shock),
                ),
                lambda: self._end_under_another_power(stream, slope),
            )
            if self._sets_other_noises:
                average.value = self._average(stream, kept, gained, scale, end.value)
        return _Move(*(self._wall + self._side * each.value for each in (end, average)))

    def _end_under_another_power(self, stream: Stream, slope: Expression) -> Expression:
        """Exact for a constant elasticity of variance."""
        exponent, length = self._exponent, self._step.length
        reach = accumulated(exponent * slope, length)
        kept = self._start**exponent * exp(exponent * slope * length)
        scale = self.variance / self._distance ** (2 - exponent) * exponent**2 * reach / 4
        shock = self._side * self._shock / sqrt(self.variance) * sqrt(scale / length)
        return _absorbed(stream, kept, scale, shock, 1 / exponent) ** (1 / exponent)

    def _average(
        self, stream: Stream, kept: Expression, gained: Expression, scale: Expression, end: Expression
    ) -> Expression:
        """Between two ends at the wall it is mostly far under its mean, and so are the noises that it sets.

        The inverse Gaussian law has that shape. The moments are exact at the wall and far from it.
        """
        share = (3 * kept + gained) / (6 * kept + 3 * gained)
        mean = maximum(self._distance + share * (end - kept - gained), self._distance * 1e-3)
        dispersion = scale * (1 / 3 - minimum(gained / mean, 6.0) / 30)
        return _inverse_gaussian(stream, mean, dispersion)


class _Leader:
    """A root whose noise is passed on to the other variables, as far as no earlier leader accounts for it.

    That keeps what the noises conserve, and leaves the ends of the earlier leaders where they are.
    """

    def __init__(
        self, noise: Noise, root: _Root, earlier: Iterable["_Leader"], is_wanted: Expression
    ) -> None:
        self._noise, self._row = noise, dict(root.factors)
        for leader in earlier:
            share = leader.share_in(root.factors)
            for source, factor in {} if share.equals(0) else leader._row.items():
                self._row[source] = self._row.get(source, 0.0) - share * factor
        self._variance = noise.covariance(self._row, self._row)
        self.is_drawn = is_wanted & (self._variance > _LEAST_OWN_VARIANCE * root.variance)

    def share_in(self, row: Mapping[int, Expression]) -> Expression:
        """How far a variable with these factors moves for each unit of the leader's own noise."""
        covariance = self._noise.covariance(row, self._row)
        return covariance if covariance.equals(0) else where(self.is_drawn, covariance / self._variance, 0.0)

    def without_own_noise(self, increments: list[Expression]) -> list[Expression]:
        shock = total(factor * increments[source] for source, factor in self._row.items())
        own, covariation = where(self.is_drawn, shock / self._variance, 0.0), self._noise.covariation
        return [each - own * covariation(self._row, source) for source, each in enumerate(increments)]


def _are_tied(noise: Noise, first: str, second: str) -> bool:
    """Whether a noise may move an amount from one to the other. It then fades at the walls of both."""
    shared = noise.factors[first].keys() & noise.factors[second].keys()
    is_the_only_one = len(noise.factors[first]) == len(noise.factors[second]) == len(shared) == 1
    return is_the_only_one or any(
        {first, second} <= graph.symbols_in(noise.factors[first][k]) for k in shared
    )


def _leaders(noise: Noise, roots: Mapping[str, _Root]) -> dict[str, _Leader]:
    """Roots that are merely correlated pass nothing on. Their ends are less correlated than their noises, and
    the difference would inflate the noise of a third variable.
    """
    leaders: dict[str, _Leader] = {}
    for name, root in roots.items():
        others = (other for other in roots if other != name)
        linked = [
            other for other in others if not noise.covariance(root.factors, roots[other].factors).equals(0)
        ]
        if not linked or any(_are_tied(noise, name, other) for other in linked):
            # One that is far from its wall must leave the noise that they share to one that is near.
            is_wanted = root.has_law & root.is_near if linked else root.has_law
            leaders[name] = _Leader(noise, root, leaders.values(), is_wanted)
    return leaders


def _feedback(step: Step, kicks: State, spared: Mapping[str, Expression]) -> State:
    """Milstein's terms, for the variables that their noise has moved by `kicks`, unless they are `spared`."""
    noise, factors, result = step.noise, step.factors(), dict[str, Expression]()
    for (name, source), movers in noise.feedback.items():
        for mover in (each for each in movers if each in kicks):
            row = factors[mover]
            variance = noise.covariance(row, row)
            counts = (variance > 0) & ~spared.get(mover, cast(False))
            excess = where(counts, kicks[mover] ** 2 / variance - step.length, 0.0)
            slope = secant(step, noise.factors[name][source], mover, row)
            result[name] = result.get(name, 0.0) + slope * noise.covariation(row, source) * excess * 0.5
    return result


def _step_with_laws(step: Step, roots: Mapping[str, _Root], middle: State) -> State:
    """Other variables take Heun's step, with the noise that each root must have had to end where it did."""
    # With a stream for each step, one more draw leaves later steps alone, so the rows of a sweep stay close.
    place = step.path.number.value + argument("first_path", INT) + to_bits(step.point["t"]) * _STEP_SPACING
    stream = Stream(place, DETAIL)
    leaders, rows = _leaders(step.noise, roots), step.factors(middle)
    drawn = {
        name: leaders[name].is_drawn if name in leaders else root.has_law for name, root in roots.items()
    }
    moves = {name: root.move(stream, drawn[name]) for name, root in roots.items()}
    inside = step.seen_from({**middle, **{name: move.average for name, move in moves.items()}})
    increments = list(step.increments)
    for leader in leaders.values():
        increments = leader.without_own_noise(increments)
    apart = shaken(step.state, inside.factors(), increments)

    def ended(state: State) -> State:
        for name, leader in leaders.items():
            kick = moves[name].end - state[name]
            state = plus(state, {other: leader.share_in(row) * kick for other, row in rows.items()})
        return {**state, **{name: where(drawn[name], moves[name].end, state[name]) for name in roots}}

    first = step.drift()
    predicted, calm = ended(step.drifted(apart, first)), step.drifted(step.state, first)
    # A lone root is always drawn here.
    kicks = {name: predicted[name] - calm[name] for name in step.state if [name] != [*roots]}
    # One that is near its wall and not drawn has all its move from those that are.
    spared = {name: drawn[name] | root.is_near for name, root in roots.items()}
    second = step.drift(predicted)
    drift = {name: (rate + second[name]) * 0.5 for name, rate in first.items()}
    return ended(plus(step.drifted(apart, drift), _feedback(inside, kicks, spared)))


def mended_near_walls(step: Step, reached: State) -> State:
    """`reached` is the end of the step by a scheme that serves away from the walls."""
    if not step.path.form.roots:
        return reached
    middle = step.drifted(step.state, step.drift(), 0.5)
    roots = {name: _Root(step, name, middle) for name in step.path.form.roots}
    result = {name: Variable(value) for name, value in reached.items()}
    is_near = any_of(root.is_near & root.has_law for root in roots.values())
    with when(any_of(root.may_be_near for root in roots.values())), when(is_near):
        for name, value in or_euler(_step_with_laws(step, roots, middle), reached).items():
            result[name].value = value
    return {name: variable.value for name, variable in result.items()}
