"""Draw the normals of each step of a diffusion given the data of the row that it is heading for.

The way there is foreseen by a linear model, which only has to be roughly right: the scheme takes the step as
ever, and the weight is that of the change in its normals.
"""

from collections.abc import Iterator, Mapping

from ergode.distributions import Poisson, distribution_of
from ergode.engine import graph
from ergode.engine.calculus import derivative
from ergode.engine.cells import Cells
from ergode.engine.expression import INT, Expression, cast, element, symbol, where
from ergode.engine.functions import exp, isfinite, log, maximum, minimum, sqrt, total
from ergode.engine.lanes import argument
from ergode.filtering.conditioning import miss_and_sd, update
from ergode.filtering.observations import Observations, seen
from ergode.formulas.equations import Equations
from ergode.formulas.parameters import Parameters
from ergode.paths.path import Path
from ergode.paths.roots import accumulated

# Beyond these, a step would take long to compile.
_MOST_NOISES, _MOST_SERIES = 8, 4
# The error that the linear model is allowed, as a share of what a step's noise does to a series.
_SLACK = 0.2
_LENGTH, _REST = symbol("the step"), symbol("the rest of the way")

Vector = list[Expression]


def _dot(first: Vector, second: Vector) -> Expression:
    return total(left * right for left, right in zip(first, second, strict=True))


def _loadings(equations: Equations, sizes: Mapping[str, Expression]) -> Vector:
    """On the independent normals, of the sum of each variable's noise times its size."""
    noise = equations.noise
    own = [
        total(size * noise.factors[name].get(source, 0.0) for name, size in sizes.items())
        for source in range(len(noise))
    ]
    count = len(noise.mixed)
    mixed = [
        total(own[noise.mixed[row]] * element("mixing", row * count + column) for row in range(column, count))
        for column in range(count)
    ]
    return [*mixed, *(each for source, each in enumerate(own) if source not in noise.mixed)]


def _as_normal(observations: Observations, name: str) -> tuple[Expression, Expression] | None:
    """A series' miss and sd. A count tells about as much as a normal value of its logarithm."""
    case, *others = observations.cases[name]
    if others or case.draw is None or not isinstance(distribution_of(case.draw), Poisson):
        return miss_and_sd(observations, name)
    count = (seen(name) - case.offset) / case.scale + 0.5
    return log(count) - log(case.draw.arguments[0]), 1 / sqrt(count)


def _series(equations: Equations, observations: Observations) -> list[tuple[Expression, Expression]]:
    """The miss and the sd of those that see a variable with a noise."""
    found = (_as_normal(observations, name) for name in observations.names)
    usable = [each for each in found if each and graph.symbols_in(each[0]) & equations.noise.factors.keys()]
    return [each for each in usable if all(node.operation != "call" for node in graph.walk(each))][
        :_MOST_SERIES
    ]


def can_steer(equations: Equations, observations: Observations) -> bool:
    """Jumps, events and walls that confine take a path where the linear model does not look."""
    noise = equations.noise
    walled = {name for name, walls in equations.walls.items() if walls.confines}
    is_plain = not (equations.jumps or equations.events or walled & noise.factors.keys())
    is_cheap = 0 < len(noise) <= _MOST_NOISES and equations.tier == "lanes"
    return is_plain and is_cheap and bool(_series(equations, observations))


class Steering:
    """A `Form.steering`. `carried` are the symbols that a particle has its own values of."""

    def __init__(
        self, equations: Equations, observations: Observations, parameters: Parameters, carried: set[str]
    ) -> None:
        self._equations, self._observations = equations, observations
        self._parameters, self._carried = parameters, carried
        self._normals = [symbol(f"normal {number}") for number in range(len(equations.noise))]
        # Growth seldom keeps up its rate, so only relaxation is followed.
        self._slopes = {
            name: minimum(derivative(equations.drift.get(name, cast(0.0)), name), 0.0)
            for name in equations.flowing
        }

    def _foreseen(self, row: Mapping[str, Expression]) -> Iterator[tuple[Expression, Vector]]:
        """For each series: its miss after this step's noise, and its loadings on what is still unknown."""
        equations, slopes, way = self._equations, self._slopes, _LENGTH + _REST
        ends = {
            name: symbol(name) + drift * accumulated(slopes[name], way)
            for name, drift in equations.drift.items()
        }
        series, noisy = _series(equations, self._observations), list(equations.noise.factors)
        for number, (miss, sd) in enumerate(series):
            miss, sd, *pulls = graph.substitute(
                [miss, sd, *(derivative(miss, name) for name in noisy)], {**row, **ends}
            )
            now, later = {}, {}
            for name, pull in zip(noisy, pulls, strict=True):
                now[name] = pull * exp(slopes[name] * _REST) * sqrt(accumulated(2 * slopes[name], _LENGTH))
                later[name] = pull * sqrt(accumulated(2 * slopes[name], _REST))
            step = _loadings(equations, now)
            sd = sqrt(sd * sd + _SLACK**2 * _dot(step, step))
            own = [sd if other == number else cast(0.0) for other in range(len(series))]
            yield miss + _dot(step, self._normals), [*_loadings(equations, later), *own]

    def _independent(self, row: Mapping[str, Expression]) -> Iterator[tuple[Expression, Expression]]:
        """Misses and sds, less what the earlier series tell. All share the noise that is still to come."""
        earlier: list[tuple[Expression, Vector, Expression]] = []
        for miss, unknown in self._foreseen(row):
            for told, direction, is_seen in earlier:
                share = _dot(unknown, direction) / _dot(direction, direction)
                miss = where(is_seen, miss - share * told, miss)
                pairs = zip(unknown, direction, strict=True)
                unknown = [where(is_seen, each - share * other, each) for each, other in pairs]
            (level,) = graph.substitute([miss], {each.payload: 0.0 for each in self._normals})
            earlier.append((miss, unknown, isfinite(level)))
            yield miss, sqrt(_dot(unknown, unknown))

    def __call__(self, path: Path, normals: Cells, length: Expression) -> None:
        loaded = self._observations.load(self._parameters, argument("row", INT))
        row = {name: value for name, value in loaded.items() if name not in self._carried}
        moved, ratio, names = self._normals, cast(0.0), [each.payload for each in self._normals]
        for series in self._independent(row):
            miss, sd = graph.substitute(series, dict(zip(names, moved, strict=True)))
            if (found := update(miss, sd, set(self._normals))) is not None:
                *moved, ratio = graph.rewrite([*moved, ratio], found[0].get)
                ratio += found[1]
        point = path.point() | {name: normals[number] for number, name in enumerate(names)}
        point[_LENGTH.payload] = length
        point[_REST.payload] = maximum(loaded["t"] - path.time.value - length, 0.0)
        *moved, ratio = graph.substitute([*moved, ratio], point)
        for number, value in enumerate(moved):
            normals[number] = value
        path.tilt.value += ratio
