"""How short a step must be at a given state, read from the model's formulas.

Everything here is a speed: an expression of the state whose inverse is a time. Speeds look at the present
only, so a step that they shorten is chosen before its noise is drawn, and no path is favoured.
"""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from ergode.engine import graph, operations
from ergode.engine.calculus import derivative, derivatives
from ergode.engine.expression import BOOL, FLOAT, Expression, cast, symbol, where
from ergode.engine.functions import copysign, isfinite, maximum, minimum, rint, sqrt, total
from ergode.formulas.parts import NonNegative
from ergode.formulas.timing import clock_only
from ergode.formulas.walls import is_zero
from ergode.paths.form import Form, has_root

# Each changes within about 1 of 0, and is plain beyond.
_LEVELLING = frozenset({"exp", "exp2", "expm1", "tanh", "cosh", "arctan", "erf", "erfc"})
_STAIRS = frozenset({"floor", "ceil", "trunc", "rint", "cast"})
_KEEPING_THE_DEGREE = frozenset({"add", "subtract", "negative", "absolute", "where"})
_REMAINDERS = frozenset({"remainder", "fmod"})
# A step covers this share of the way to a level that no noise blurs. The rest allows for a bend.
_APPROACH = 0.999
# A level this many standard deviations away is out of a step's reach.
_DEVIATIONS = 4.0
# Slopes by each variable are taken only while they come to about this many operations.
_MOST_OPERATIONS = 30_000
_MOST_NOISY_SWITCHES = 100
_PER_CONTRAST, _MOST_CONTRAST = 100.0, 1e4
_MERE_GUARD = 1e-8  # A level this near to 0 only keeps a formula defined.
_CHAINS = 4
# A root that misfits by this much is followed in like any noise. Nearer to a square root, paths come so close
# to the wall that this would cost without limit, and the fitted law needs it less.
_FULL_MISFIT = 0.3


def fastest(speeds: Iterable[Any]) -> Expression:
    """The greatest, or 0. NaN counts for nothing."""
    speeds = list(speeds)
    if len(speeds) > 4 * _CHAINS:  # Several chains of comparisons do not wait for one another.
        speeds = [_fastest_in_turn(speeds[chain::_CHAINS]) for chain in range(_CHAINS)]
    return _fastest_in_turn(speeds)


def _fastest_in_turn(speeds: Sequence[Any]) -> Expression:
    return functools.reduce(lambda best, each: where(each > best, each, best), speeds, cast(0.0))


def _affordable(roots: Iterable[Expression], names: Iterable[str]) -> bool:
    work, symbols = 0, set(map(symbol, names))
    for root in roots:
        nodes = list(graph.walk([root]))
        if (work := work + len(nodes) * sum(each in symbols for each in nodes)) > _MOST_OPERATIONS:
            return False
    return True


def _second_fastest(speeds: Sequence[Expression], sides: Sequence[Expression]) -> Expression:
    """Equal speeds on the same side count as one: they are the same level, written twice."""
    signed = [copysign(speed, side) for speed, side in zip(speeds, sides, strict=True)]
    first = functools.reduce(lambda best, each: where(abs(each) > abs(best), each, best), signed, cast(0.0))
    return fastest(where(abs(each / first - 1) > 1e-6, abs(each), 0.0) for each in signed)


def _degree(root: Expression, name: str) -> float:
    """The power of a variable at which a formula grows, where its form shows one. An unknown one is 2."""
    degrees: dict[Expression, float] = {}
    for each in graph.walk([root]):
        parts = [degrees[part] for part in each.arguments]
        if each.operation in ("multiply", "divide"):
            degrees[each] = parts[0] + (parts[1] if each.operation == "multiply" else -parts[1])
        elif each.operation == "power":
            degrees[each] = parts[0] * (each.arguments[1].payload if each.arguments[1].is_constant else 2)
        else:
            share = 0.5 if each.operation == "sqrt" else float(each.operation in _KEEPING_THE_DEGREE)
            degrees[each] = share * max(parts) if parts else float(each is symbol(name))
    return degrees[root]


def _leaps(roots: Iterable[Expression], switches: Sequence[Expression]) -> list[Expression]:
    """The switches in these formulas, other than those of `abs`, `max` and `min`, which only bend them."""
    nodes = set(graph.walk(roots))
    choices = {frozenset(each.arguments[1:]) for each in nodes if each.operation == "where"}
    used = (each for each in switches if each in nodes and each.operation != "absolute")
    return [each for each in used if frozenset(each.arguments) not in choices]


def _taken(switch: Expression, side: bool) -> dict[Expression, Expression]:
    """The truth on one side of a switch of every test of its level, such as `x <= 0` beside `x > 0`."""
    low, high = switch.arguments if side else reversed(switch.arguments)
    true, false = [low < high, low <= high, low != high], [high < low, high <= low, low == high]
    return dict.fromkeys(true, cast(True)) | dict.fromkeys(false, cast(False)) | {switch: cast(side)}


class Pace:
    """`rooms` holds how far each argument may move unwatched, and `levels` what is 0 at each switch."""

    def __init__(self, form: Form) -> None:
        self._form, self._equations, self._noise = form, form.equations, form.equations.noise
        roots = [*form.equations.dynamics, *form.watched]
        self._moving = set(map(symbol, [*form.equations.flowing, "t"]))
        self._noisy = set(map(symbol, self._noise.factors))
        self._scheduled = set(clock_only(roots, form.equations.variables))
        self.rooms: list[tuple[Expression, Expression]] = []
        self.levels: dict[Expression, Expression] = {}
        self.is_opaque = False
        # Otherwise the speeds here see all that formulas do in time.
        self.hides_in_time = any(each.operation in ("sin", "cos", "tan", "call") for each in self._scheduled)
        for each in graph.walk(roots):
            if any(part in self._noisy for part in each.arguments):
                self._noisy.add(each)
            if any(part in self._moving for part in each.arguments):
                self._moving.add(each)
                self._read(each)
        self._drop_still_levels()
        self._read_walls()
        # The pilot scans waves in time. Inside a peak or a switch, though, only the crest may matter.
        inside = set(graph.walk([*(inner for inner, _ in self.rooms), *self.levels.values()]))
        for each in graph.walk(roots):
            is_wave = each.operation in ("sin", "cos") and each in self._moving
            if is_wave and (each in inside or each not in self._scheduled):
                self.rooms.append((each.arguments[0], cast(0.5 if each in inside else 1.5)))
        blurred = [
            each for each in (*(u for u, _ in self.rooms), *self.levels.values()) if each in self._noisy
        ]
        self._follows_noise = _affordable(blurred, self._noise.factors)

    def _read(self, each: Expression) -> None:
        operation, first, last = each.operation, each.arguments[0], each.arguments[-1]
        self.is_opaque |= operation == "call"
        self.hides_in_time |= operation == "call" and "t" in graph.symbols_in(each)
        if operation in _LEVELLING:
            self.rooms.append((first, maximum(abs(first) * 0.5, 1.0)))
        elif operation == "divide" and last in self._moving:
            if not any(part.operation in _LEVELLING for part in graph.walk([last])):
                self.rooms.append((last, abs(last) * 0.5))
        elif operation == "power" and first in self._moving and not (last.is_constant and last.payload > 0):
            self.rooms.append((first, where(last < 0, abs(first) * 0.5, float("inf"))))
        elif each not in self._scheduled and first.kind is not BOOL:
            self._read_switch(each, first, last)

    def _read_walls(self) -> None:
        """Steps that cross the whole of a domain all end evenly spread over it, whatever their length."""
        used = graph.symbols_in(*self._equations.dynamics)
        for name, walls in self._equations.walls.items():
            bounded = not (walls.low.equals(-float("inf")) or walls.high.equals(float("inf")))
            exact = name in self._form.folded or (walls.wraps and name not in used)
            if bounded and name in self._noise.factors and not exact:
                self.rooms.append((symbol(name), (walls.high - walls.low) * 0.25))

    def _read_switch(self, each: Expression, first: Expression, last: Expression) -> None:
        if each.operation in _STAIRS and first.kind is FLOAT:
            self.rooms.append((first, maximum(abs(first) * 1e-3, 0.25)))
        elif each.operation in _REMAINDERS and first.kind is FLOAT:
            self.rooms.append((first, abs(last) * 0.25))
            self.levels[each] = first - last * rint(first / last)
        elif each.operation == "absolute":
            self.levels[each] = first
        elif each.operation in operations.COMPARISONS and first is not last:
            self.levels[each] = cast(last, FLOAT) - first

    def _drop_still_levels(self) -> None:
        """In one walk, since levels may share a long chain of formulas."""
        rates = derivatives(self.levels.values(), dict.fromkeys([*self._equations.flowing, "t"], symbol("t")))
        pairs = zip(self.levels.items(), rates, strict=True)
        self.levels = {each: level for (each, level), rate in pairs if not rate.equals(0)}
        self._noisy |= {level for each, level in self.levels.items() if each in self._noisy}

    @functools.cached_property
    def _velocity(self) -> dict[str, Any]:
        velocity: dict[str, Any] = {**self._equations.drift, "t": 1.0}
        for name, walls in self._equations.walls.items():
            if name in velocity and name not in self._noise.factors and not walls.wraps:
                held = where(velocity[name] < 0, symbol(name) <= walls.low, symbol(name) >= walls.high)
                velocity[name] = where(held, 0.0, velocity[name])
        return velocity

    @functools.cached_property
    def _rates(self) -> dict[Expression, Expression]:
        followed = [*(inner for inner, _ in self.rooms), *self.levels.values()]
        return dict(zip(followed, derivatives(followed, self._velocity), strict=True))

    def _spread(self, value: Expression) -> tuple[Expression, Expression]:
        """The variance that the noise gives a value in unit time, and the part that its curvature adds."""
        factors, loadings, bends = self._noise.factors, dict[int, Expression](), []
        for name in sorted(graph.symbols_in(value) & factors.keys()) if self._follows_noise else ():
            slope = derivative(value, name)
            if not (second := derivative(slope, name)).equals(0):
                bends.append(abs(second) * self._noise.covariance(factors[name], factors[name]))
            for source, factor in factors[name].items():
                loadings[source] = loadings.get(source, 0.0) + slope * factor
        return self._noise.covariance(loadings, loadings), total(bends)

    @functools.cached_property
    def features(self) -> Expression:
        """The speed at which the path passes peaks, poles and stairs. It rises before they can be felt."""
        speeds, curvatures = [], []
        for (inner, room), curvature in zip(self.rooms, self._curvatures(), strict=True):
            (variance, bend), inverse = self._spread(inner), 1 / room
            speed = abs(self._rates[inner]) + (0.0 if bend.equals(0) else bend * 0.5)
            speeds.append((speed if variance.equals(0) else speed + variance * inverse) * inverse)
            curvatures += [] if curvature.equals(0) else [abs(curvature) * inverse]
        return fastest([*speeds, sqrt(fastest(curvatures))] if curvatures else speeds)

    def _curvatures(self) -> list[Expression]:
        """How each argument bends along a straight path. On the crest of a peak, its rate alone is 0."""
        frozen = {name: symbol(f"rate of {name}") for name in self._velocity}
        second = derivatives(derivatives((inner for inner, _ in self.rooms), frozen), frozen)
        return graph.substitute(second, {frozen[name].payload: each for name, each in self._velocity.items()})

    @functools.cached_property
    def sharp_levels(self) -> dict[Expression, tuple[Expression, Expression]]:
        """For each switch that no noise blurs, its level and the rate of that."""
        return {
            each: (level, self._rates[level])
            for each, level in self.levels.items()
            if level not in self._noisy
        }

    @functools.cached_property
    def approach(self) -> Expression:
        """Steps that keep to this close in on the next sharp level, along a tangent or a parabola."""
        speeds, bends = [], derivatives((rate for _, rate in self.sharp_levels.values()), self._velocity)
        for (each, (level, rate)), bend in zip(self.sharp_levels.items(), bends, strict=True):
            speed = -rate / level
            if not bend.equals(0):
                speed = fastest([speed, (speed + sqrt(speed * speed - 2 * bend / level)) * 0.5])
            # Right on its level, a comparison has still to switch if it moves in one direction only.
            ahead = {"less": rate > 0, "less_equal": rate < 0}.get(each.operation, cast(False))
            speeds.append(where(level == 0, where(ahead, float("inf"), 0.0), speed))
        return fastest(speeds) * (1 / _APPROACH)

    @functools.cached_property
    def _blurred(self) -> dict[Expression, tuple[Expression, Expression | None]]:
        """For each noisy level, the speed of reaching it and, unless it is flat, of feeling its curve."""
        found = {}
        for each, level in self.levels.items():
            if level in self._noisy:
                (variance, bend), rate, distance = self._spread(level), abs(self._rates[level]), abs(level)
                reach = (_DEVIATIONS**2 * variance / distance + 2 * rate + 4 * bend) / distance
                found[each] = reach, None if bend.equals(0) else bend * (bend + rate) / variance
        return found

    def _flip(self, condition: Expression, inside: bool = False) -> Expression:
        """The speed at which noise can change a condition. With `inside`, levels on walls do not count."""
        speeds: dict[Expression, Expression] = {}
        for each in graph.walk([condition]):
            parts = [speeds.get(part, cast(0.0)) for part in each.arguments]
            if each in self._blurred:
                is_left_out = inside and self._form.lies_on_a_wall(self.levels[each])
                speeds[each] = where(is_left_out, 0.0, self._reach(each))
            elif each.kind is BOOL and each.operation in ("and", "or"):
                first, second = (part if each.operation == "or" else ~part for part in each.arguments)
                alone = where(first, parts[0], where(second, parts[1], fastest(parts)))
                speeds[each] = where(first & second, minimum(*parts), alone)
            elif each.kind is BOOL:
                speeds[each] = fastest(parts)
        return speeds[condition]

    @functools.cached_property
    def targets(self) -> list[tuple[Expression, Expression]]:
        """Where a flat level would not do: the speed of getting there, and of feeling a bend or a corner."""
        switches = [each for each in graph.walk(self._equations.dynamics) if each in self._blurred]
        switches = switches if len(switches) <= _MOST_NOISY_SWITCHES else []
        found = [*self._targets(self._form.watched, self._flip), *self._targets(switches, self._reach)]
        # A drift that leaps at a switch can hold paths within a layer around it.
        for each in _leaps(self._equations.drift.values(), switches):
            level = self.levels[each]
            found.append((self._reach(each), self._rates[level] ** 2 / self._spread(level)[0]))
        # Walls have their own rules, and the switches beside them are mostly the tapers of a noise.
        inner = [each for each in switches if graph.symbols_in(each).isdisjoint(self._form.clipped)]
        for name, factors in self._noise.factors.items():
            own = [each for each in inner if name in graph.symbols_in(each)]
            for each in _leaps(factors.values(), own):
                if each.kind is BOOL and not (contrast := self._contrast(name, each)).equals(0):
                    found.append((self._reach(each), contrast / symbol("t")))
        if self._form.until is not None:
            # Trials cannot tell long steps apart if paths stop within the first. So steps grow with the time.
            rates = total(jump.rate.expression for jump in self._equations.jumps)
            if not (reach := fastest([self._flip(self._form.watched[-1]), _DEVIATIONS * rates])).equals(0):
                found.append((reach, 1 / symbol("t")))
        return found

    def _contrast(self, name: str, switch: Expression) -> Expression:
        """How much shorter steps must be where a noise leaps, since the louder side throws paths far into the
        quieter one. It is judged right at the switch, where `sqrt(x) if x > 0 else 0` does not leap.
        """
        factors = self._noise.factors[name]
        variance = self._noise.covariance(factors, factors)
        fixed, moving = sorted(switch.arguments, key=lambda each: name in graph.symbols_in(each))
        if fixed.is_constant and abs(fixed.payload) <= _MERE_GUARD:
            fixed = cast(0.0)
        sides = [graph.rewrite([variance], _taken(switch, side).get)[0] for side in (True, False)]
        first, second = graph.rewrite(sides, {moving: fixed}.get)
        if is_zero(both := first + second):
            return cast(0.0)
        contrast = minimum(_PER_CONTRAST * (both / sqrt(first * second) - 2), _MOST_CONTRAST)
        return where(both > 0, contrast, 0.0)

    def _reach(self, switch: Expression) -> Expression:
        return self._blurred[switch][0]

    def _targets(
        self, roots: Sequence[Expression], reach: Callable[[Expression], Expression]
    ) -> Iterator[tuple[Expression, Expression]]:
        groups: dict[frozenset[str], list[Expression]] = {}
        for root in roots:
            groups.setdefault(frozenset(graph.symbols_in(root) & self._noise.factors.keys()), []).append(root)
        for group in groups.values():
            parts = [each for each in graph.walk(group) if each in self._blurred]
            shapes = [curve for each in parts if (curve := self._blurred[each][1]) is not None]
            if len(parts) > 1:
                squares = (self.levels[each] ** 2 for each in parts)
                sides = derivatives(squares, dict.fromkeys(self._noise.factors, 1.0))
                shapes.append(_second_fastest(list(map(self._reach, parts)), sides) * (1 / _DEVIATIONS))
            if shapes:
                yield fastest(map(reach, group)), fastest(shapes)

    @functools.cached_property
    def relaxations(self) -> list[Expression]:
        """For each variable, the rate at which it relaxes, grows or swings with another."""
        drift = self._equations.drift
        uses = {name: graph.symbols_in(each) & drift.keys() for name, each in drift.items()}
        pairs = _affordable(drift.values(), drift)
        return [
            abs(derivative(each, name))
            + total(
                sqrt(abs(derivative(each, other) * derivative(drift[other], name)))
                for other in sorted(uses[name] - {name})
                if pairs and name in uses[other]
            )
            for name, each in drift.items()
        ]

    @functools.cached_property
    def bursts(self) -> list[Expression]:
        """What even an implicit scheme must follow: growth, and changes in the rate of relaxation."""
        drift = self._equations.drift
        slopes = [derivative(each, name) for name, each in drift.items()]
        changes = map(abs, derivatives(slopes, {**drift, "t": 1.0}))
        return slopes + [
            each / (abs(slope) + sqrt(each)) for slope, each in zip(slopes, changes, strict=True)
        ]

    @functools.cached_property
    def noise_changes(self) -> list[Expression]:
        """The rate at which each noise changes its own factor."""
        speeds, watched = [], self._form.watched
        for name, factors in self._noise.factors.items():
            slopes = {source: derivative(each, name) for source, each in factors.items()}
            speed = self._noise.covariance(slopes, slopes)
            if name not in self._form.clipped:
                speeds.append(speed)
                continue
            # A root fades out at the wall, where it is clipped. It is followed in only toward a boundary.
            for condition in (each for each in watched if name in graph.symbols_in(each)):
                is_blind = self._flip(condition).equals(0)
                speeds.append(speed if is_blind else minimum(speed, self._flip(condition, inside=True)))
            misfits = (share for each, share in self._form.misfits if each == name)
            speeds += [speed * (share / _FULL_MISFIT) ** 4 for share in misfits]
            if self._equations.walls[name].kind is NonNegative:
                grows = speed * symbol(name) ** 2 >= self._noise.covariance(factors, factors)
                speeds.append(where(grows, speed, 0.0))
        return speeds

    def speed(self, density: Expression, implicit: bool) -> Expression:
        """The steps to take in unit time, with `density` of them to each time scale, targets aside."""
        own = [*(self.bursts if implicit else self.relaxations), *self.noise_changes]
        scales = fastest([self.features, *(where(isfinite(each), each, 0.0) for each in own)])
        return fastest([scales * density, self.approach])

    def speed_at_targets(self, density: Expression) -> Expression:
        return fastest(minimum(reach, shape * density) for reach, shape in self.targets)

    @functools.cached_property
    def is_needed(self) -> bool:
        """Whether equal steps could go wrong in a way that trials of them do not show."""
        return bool(self.guards_rare_paths or self.rooms or self.sharp_levels or self.targets)

    @functools.cached_property
    def guards_rare_paths(self) -> bool:
        """Whether it is needed even if no trial path comes near anything."""
        equations, watched = self._equations, graph.symbols_in(*self._form.watched)
        switched = {name for name, _ in equations.updates} - {*equations.flowing}
        uses = [graph.symbols_in(each) for each in equations.drift.values()]
        if self._form.misfits:
            return True
        # A rare jump may switch to a faster regime, and a rare path may go where a power outgrows the step.
        if any(each & switched for each in uses) and graph.symbols_in(*self.relaxations) & switched:
            return True
        for name, factors in self._noise.factors.items():
            # The bridge takes the noise as constant, which a root is not where it fades out.
            degrees = [_degree(each, name) for each in factors.values()]
            if max(degrees) > 1 or (
                name in watched and any(has_root(each, name) for each in factors.values())
            ):
                return True
        return False


def pace_of(form: Form) -> Pace:
    cache = form.equations.cache
    return cache.get((form, Pace)) or cache.setdefault((form, Pace), Pace(form))
