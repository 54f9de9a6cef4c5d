"""One step of a model without noise, by each Runge-Kutta method."""

import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from ergode.engine.calculus import derivatives
from ergode.engine.expression import Expression, cast
from ergode.engine.functions import multiply_add, pick
from ergode.engine.lanes import Scratch, span
from ergode.paths.linearised import Linearised, finite
from ergode.paths.path import State
from ergode.paths.schemes import Step, or_euler, plus

# With more variables, a copy of the drift for each stage would take too long to compile.
_MOST_UNROLLED = 24

_CLASSICAL = ((), (0.5,), (0, 0.5), (0, 0, 1))
_DORMAND_PRINCE = (
    (),
    (1 / 5,),
    (3 / 40, 9 / 40),
    (44 / 45, -56 / 15, 32 / 9),
    (19372 / 6561, -25360 / 2187, 64448 / 6561, -212 / 729),
    (9017 / 3168, -355 / 33, 46732 / 5247, 49 / 176, -5103 / 18656),
    (35 / 384, 0, 500 / 1113, 125 / 192, -2187 / 6784, 11 / 84),
)
_DORMAND_PRINCE_ERROR = (71 / 57600, 0, -71 / 16695, 71 / 1920, -17253 / 339200, 22 / 525, -1 / 40)
# For the continuous extension of order 4, from Hairer, Norsett and Wanner (1993), section II.6.
_DORMAND_PRINCE_BULGE = (
    -12715105075 / 11282082432,
    0,
    87487479700 / 32700410799,
    -10690763975 / 1880347072,
    701980252875 / 199316789632,
    -1453857185 / 822651844,
    69997945 / 29380423,
)

# RODAS, from Hairer and Wanner, Solving Ordinary Differential Equations II (1996). For each stage: its share
# of the step, the weight of the drift's slope in time, and those of earlier stages in its point and its side.
_DIAGONAL = 0.25
_FIFTH_POINT = (1.221224509226641, 6.019134481288629, 12.53708332932087, -0.6878860361058950)
_RODAS = (
    (0.0, 0.25, (), ()),
    (0.386, -0.1043, (1.544,), (-5.6688,)),
    (0.21, 0.1035, (0.9466785280815826, 0.2557011698983284), (-2.430093356833875, -0.2063599157091915)),
    (
        0.63,
        -0.0362,
        (3.314825187068521, 2.896124015972201, 0.9986419139977817),
        (-0.1073529058151375, -9.594562251023355, -20.47028614809616),
    ),
    (1.0, 0.0, _FIFTH_POINT, (7.496443313967647, -10.24680431464352, -33.99990352819905, 11.70890893206160)),
    (
        1.0,
        0.0,
        (*_FIFTH_POINT, 1.0),
        (8.083246795921522, -7.981132988064893, -31.52159432874371, 16.31930543123136, -6.058818238834054),
    ),
)


class Attempt(NamedTuple):
    """The state after a step, each variable's error and perhaps the state at any share of the step."""

    state: State
    errors: State
    within: Callable[[Expression], State] | None = None


def rk4(step: Step) -> State:
    """The classical method, of order 4."""
    slopes = _slopes(step, _CLASSICAL)
    result = step.drifted(step.state, _weighted((1 / 6, 1 / 3, 1 / 3, 1 / 6), slopes))
    return or_euler(result, step.drifted(step.state, slopes[0]))


def rk45(step: Step) -> Attempt:
    """Dormand and Prince's method of order 5 (1980), and its difference from one of order 4."""
    slopes = _slopes(step, _DORMAND_PRINCE)
    errors = {name: each * step.length for name, each in _weighted(_DORMAND_PRINCE_ERROR, slopes).items()}

    def within(share: Expression) -> State:
        weights, rest = [], 1 - share
        for stage, (whole, bulge) in enumerate(
            zip((*_DORMAND_PRINCE[-1], 0), _DORMAND_PRINCE_BULGE, strict=True)
        ):
            first, last = stage == 0, stage == len(slopes) - 1
            bend = first - whole + share * (2 * whole - first - last + rest * bulge)
            weights.append(share * (whole + rest * bend) if bulge else 0)
        return step.drifted(step.state, _weighted(weights, slopes))

    return Attempt(step.drifted(step.state, _weighted(_DORMAND_PRINCE[-1], slopes)), errors, within)


def rosenbrock(step: Step) -> Attempt:
    """A linearly implicit method of order 4, and its difference from one of order 3.

    That difference says nothing of a stiff variable between the ends of a step.
    """
    drift, reach = step.path.equations.drift, _DIAGONAL * step.length
    step.move_in_time(0.0)
    system = Linearised(step.path.equations)
    system.factorise(step, None, reach)
    in_time = step.evaluate(derivatives(drift.values(), {"t": 1.0}))
    trends = {name: finite(each) for name, each in zip(drift, in_time, strict=True) if not each.equals(0)}

    def stage(row: Sequence[Any], earlier: Sequence[State]) -> State:
        (share, trend), in_point, in_side = row
        step.move_in_time(share)
        rates = step.drifted(step.drift(plus(step.state, _weighted(in_point, earlier))), trends, trend)
        carried = _weighted([_DIAGONAL * each for each in in_side], earlier)
        return system.solve(
            {name: multiply_add(reach, rates[name], carried.get(name, 0.0)) for name in rates}
        )

    stages = _stages(step, [(row[:2], *row[2:]) for row in _RODAS], stage)
    return Attempt(plus(step.state, _weighted((*_FIFTH_POINT, 1.0, 1.0), stages)), stages[-1])


def _slopes(step: Step, tableau: Sequence[Sequence[float]]) -> list[State]:
    def slope(row: Sequence[Any], earlier: Sequence[State]) -> State:
        step.move_in_time(sum(row[0]))
        return step.drift(step.drifted(step.state, _weighted(row[0], earlier)))

    return _stages(step, [(row,) for row in tableau], slope)


def _stages(
    step: Step,
    table: Sequence[Sequence[Sequence[float]]],
    stage: Callable[[Sequence[Any], Sequence[State]], State],
) -> list[State]:
    """Each row of the table is a few lists of numbers, from which `stage` works out the next vector."""
    names, count = {name: at for at, name in enumerate(step.state)}, len(table)
    if len(names) <= _MOST_UNROLLED:
        found: list[State] = []
        for given in table:
            found.append(stage(given, found))
        return found
    store = Scratch(count * len(names))
    stored: list[State] = [_Stored(names, store, row * len(names)) for row in range(count)]
    with span(0, count * len(names)) as cell:
        store[cell] = 0.0
    with span(0, count) as number:
        columns = (itertools.zip_longest(*lists, fillvalue=0.0) for lists in zip(*table, strict=True))
        row = [[pick(number, list(map(float, column))) for column in each] for each in columns]
        for name, value in stage(row, stored).items():
            store[number * len(names) + names[name]] = value
    step.move_in_time(1.0)
    return stored


class _Stored(Mapping[str, Expression]):
    """A vector in memory, from `first` on."""

    def __init__(self, names: Mapping[str, int], scratch: Scratch, first: int = 0) -> None:
        self.names, self.scratch, self.first = names, scratch, first

    def __getitem__(self, name: str) -> Expression:
        return self.scratch[self.first + self.names[name]]

    def __iter__(self) -> Iterator[str]:
        return iter(self.names)

    def __len__(self) -> int:
        return len(self.names)


def _weighted(weights: Sequence[Any], vectors: Sequence[State]) -> State:
    terms = [
        (weight, each) for weight, each in zip(weights, vectors, strict=False) if not cast(weight).equals(0)
    ]
    stored = [(weight, each) for weight, each in terms if isinstance(each, _Stored)]
    if not stored:
        return (
            {name: _dot([(weight, each[name]) for weight, each in terms]) for name in terms[0][1]}
            if terms
            else {}
        )
    result = _Stored(stored[0][1].names, Scratch(len(stored[0][1])))
    with span(0, len(result)) as at:
        result.scratch[at] = _dot([(weight, each.scratch[each.first + at]) for weight, each in stored])
    return result


def _dot(terms: Sequence[tuple[Any, Expression]]) -> Expression:
    """The last comes last, since it is the one that has to be waited for."""
    return functools.reduce(
        lambda rest, term: multiply_add(*term, rest), terms[1:], terms[0][0] * terms[0][1]
    )
