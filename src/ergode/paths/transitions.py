"""The kernel for processes whose transition laws are known: one draw takes a path to its next stop."""

from collections.abc import Sequence

from ergode.engine import graph
from ergode.engine.expression import Expression, cast, where
from ergode.engine.functions import all_of, exp, isfinite, multiply_add, sqrt, total
from ergode.engine.lanes import Variable, argument, repeat, when
from ergode.formulas.equations import Equations
from ergode.formulas.parts import NonNegative
from ergode.formulas.system import System
from ergode.paths.form import Form
from ergode.paths.lockstep import LockStep
from ergode.paths.path import CHANCE, DETAIL, WIENER, Path
from ergode.paths.rations import Normals
from ergode.paths.roots import accumulated, noncentral
from ergode.paths.solvable import Family, Solvable, UnsolvableError, recognise
from ergode.paths.wiener import Wiener

_MOST_JUMP_RULES = 16
_MOST_JUMPS = 1e13
# A time such as 3*0.1 is meant to be the end of a bridge that lasts 0.3.
_RELATIVE_ROUNDING = 1e-14


def _solvables(equations: Equations) -> dict[str, Solvable]:
    if Solvable not in equations.cache:
        equations.cache[Solvable] = recognise(equations)
    return equations.cache[Solvable]


def obstacle(form: Form) -> str | None:
    """Why the model cannot be sampled from its transition law, or None if it can."""
    if form.until is not None:
        return "until must be watched between the recorded times"
    if form.logs:
        return "its jumps are to be listed"
    if len(form.equations.jumps) > _MOST_JUMP_RULES:
        return f"it has more than {_MOST_JUMP_RULES} kinds of jump"
    try:
        _solvables(form.equations)
    except UnsolvableError as error:
        return str(error)
    return None


def suits(form: Form, systems: Sequence[System]) -> bool:
    """Whether these values of the parameters are sure to keep each square root's variable at or above 0."""
    equations = form.equations
    for name, each in _solvables(equations).items():
        if each.family is Family.ROOT:
            declared = name in equations.walls and equations.walls[name].kind is NonNegative
            for system in systems:
                if not graph.symbols_in(each.level) & {*equations.names} <= system.start.keys():
                    return False
                level = graph.evaluate([each.level], {**system.values(), **system.start})[0]
                if not (level >= 0 and (declared or system.start.get(name, -1.0) >= 0)):
                    return False
    return True


def _grown(value: Expression, slope: Expression, length: Expression) -> Expression:
    return value if slope.equals(0) else value * exp(slope * length)


class ExactTransitions(LockStep):
    """Jumps come at constant rates and commute with the flow, so each kind is made on its own, after it."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self._solvables = _solvables(self.equations)
        self._normals = Normals(len(self.equations.noise), path.streams[WIENER])
        self._arrivals = [Variable(0.0) for _ in self.equations.jumps]

    def begin(self) -> None:
        path = self.path
        self._normals.restart()
        for jump, arrival in zip(self.equations.jumps, self._arrivals, strict=True):
            (rate,) = path.bind([jump.rate.expression])
            path.fail(~((rate >= 0) & isfinite(rate)), "rate")
            arrival.value = path.time.value + path.streams[CHANCE].exponential() / abs(rate)

    def reach(self, end: Expression) -> None:
        path = self.path
        with when(end > path.time.value):
            drawn = path.steered(self._normals.next(), end - path.time.value)
            normals = Wiener(self.equations.noise).correlated(drawn, argument("wiener_sign"))
            state = {name: self._flowed(name, normals, end) for name in self.equations.flowing}
            self._check(state, end)
            path.write(state)
            path.time.value = end
            for number, arrival in enumerate(self._arrivals):
                self._jump_until_now(number, arrival)

    def _check(self, state: dict[str, Expression], end: Expression) -> None:
        with when(~all_of(map(isfinite, state.values()))):
            given = self.path.bind(term.expression for term in self.equations.flow_terms)
            self.path.fail(~all_of(map(isfinite, given)), "step", end - self.path.time.value)
            self.path.fail(True, "the process overflows before the next time. End the run earlier.")

    def _flowed(self, name: str, normals: list[Expression], end: Expression) -> Expression:
        path, each = self.path, self._solvables[name]
        level, slope, horizon, variance, *factors = path.bind(
            [
                each.level,
                each.slope,
                each.horizon,
                self.equations.noise.covariance(each.factors, each.factors),
                *each.factors.values(),
            ]
        )
        # Normal with the variance that the noise has over a unit of time.
        shock = total(factor * normals[source] for source, factor in zip(each.factors, factors, strict=True))
        value, length = path.read([name])[name], end - path.time.value
        if each.family is Family.GEOMETRIC:
            return value * exp(multiply_add(shock, sqrt(length), (slope - 0.5 * variance) * length))
        if each.family is Family.BRIDGE:
            left = where(abs(horizon - end) <= _RELATIVE_ROUNDING * end, 0.0, horizon - end)
            share = left / (horizon - path.time.value)
            path.fail(~(share >= 0), f"the bridge {name!r} ends before the next time. End the run with it.")
            return level + (value - level) * share + shock * sqrt(length * share)
        kept, reach = _grown(value, slope, length), accumulated(slope, length)
        if each.family is Family.LINEAR:
            return multiply_add(shock, sqrt(accumulated(2 * slope, length)), kept + level * reach)
        path.fail(
            (value < 0) | (level < 0),
            f"{name!r}, or its drift at 0, is negative, so its square root has no transition law. Give a dt.",
        )
        return noncentral(
            path.streams[DETAIL], kept, level * reach, variance * reach / 4, shock * sqrt(reach / 4)
        )

    def _jump_until_now(self, number: int, arrival: Variable) -> None:
        path, jump, now = self.path, self.equations.jumps[number], self.path.time.value
        (rate,) = path.bind([jump.rate.expression])
        path.fail(
            rate * now > _MOST_JUMPS, f"{jump.label} would come over {_MOST_JUMPS:.0e} times. Lower its rate."
        )
        with repeat(lambda: arrival.value <= now):
            sources = {name: [term.expression] for name, term in jump.change.items()}
            state = path.read(sources)
            for name, change in zip(sources, path.bind(each for (each,) in sources.values()), strict=True):
                each = self._solvables[name]
                slope = path.bind([each.slope])[0] if each.family is Family.LINEAR else cast(0.0)
                state[name] += _grown(change, slope, now - arrival.value)
            path.assign(state, sources, "jump", number)
            arrival.value += path.streams[CHANCE].exponential() / rate
