"""The kernel for models without noise or jumps, whose steps are set by an estimate of each one's error."""

from collections.abc import Callable

from ergode.engine.expression import BOOL, Expression, cast, element, where
from ergode.engine.functions import any_of, clip, isfinite, isnan, maximum, minimum, sqrt, total
from ergode.engine.lanes import Variable, argument, masked, repeat, when
from ergode.paths.allowance import Allowance, Tally
from ergode.paths.driver import Driver
from ergode.paths.flows import Attempt
from ergode.paths.form import Form
from ergode.paths.pace import fastest, pace_of
from ergode.paths.path import Path, State
from ergode.paths.schemes import Step, euler, or_euler
from ergode.paths.stepping import Segment, Stepper

Embedded = Callable[[Step], Attempt]

_LEAST_DENSITY, _TIGHTEST_TOLERANCE = 4.0, 1e-15
# Beside the largest value so far, a variable's error counts from this share of the tolerance, or of rounding.
_NEGLIGIBLE, _ROUNDING = 1e-9, 1e-17
_FIRST_SHARE, _MOST_FEATURES_PASSED = 1e-4, 4.0
_MOST_SHRINKING, _MOST_GROWTH, _SAFETY = 0.2, 5.0, 0.85
# Of the longest step, at a density of 1. A path that stays on a switch takes steps this short.
_SHARE_ON_A_SWITCH = 0.025


def may_interpolate(form: Form) -> bool:
    """Whether outputs are mere looks at paths that all run to the end."""
    return form.until is None and not (form.reset or form.resumes)


class ControlledStepping(Driver):
    """The tolerance is the argument "density" to the power -5, so that doubling that halves the steps.

    No step passes a switch or turns a condition true, except one of the shortest, which locates it.
    Output times in the buffer "passing" are no stops, and are recorded from within the steps.
    """

    takes_marks = True

    def __init__(self, path: Path, scheme: Embedded) -> None:
        super().__init__(path)
        self._stepper, self._segment = Stepper(path, lambda step: scheme(step).state), Segment(uniform=False)
        self._embedded, self._pace = scheme, pace_of(self.form)
        self._density = maximum(argument("density"), _LEAST_DENSITY)
        self._tolerance = maximum(self._density**-5, _TIGHTEST_TOLERANCE)
        self._allowance = Allowance(path, cast(1.0), least=1e-25)
        self._proposed, self._peak, self._tally = Variable(0.0), Variable(0.0), Tally(path)
        self._column = Variable(0)

    def begin(self) -> None:
        self._allowance.begin()
        self._tally.begin()
        self._proposed.value, self._peak.value, self._column.value = 0.0, 0.0, 0

    def enter(self, segment: Expression) -> None:
        self._segment.enter(segment)
        self.path.running.value = self._segment.left > 0

    def advance(self) -> None:
        path, start, longest = self.path, self.path.time.value, self._segment.length.value
        proposed = where(self._proposed.value > 0, self._proposed.value, longest * _FIRST_SHARE)
        speed = path.bind([fastest([self._pace.features, self._pace.approach])])[0]
        wanted = minimum(minimum(proposed, longest), 1 / speed)
        length, forced = self._allowance.allowed(wanted, longest, self._share_on_a_switch(longest))
        # Steps that rounding of the time would leave over are joined to the last.
        end = where(
            start + length * 1.0001 < self._segment.end.value, start + length, self._segment.end.value
        )
        step = Step(path, end - start, [])
        state, errors, within = self._embedded(step)
        ratio, passed = self._error_ratio(step.state, state, errors), self._passes(step, state)
        factor = where(ratio < float("inf"), _SAFETY / sqrt(sqrt(ratio)), 0.0)
        fitting = step.length * clip(
            where(passed, minimum(factor, 0.5), factor), _MOST_SHRINKING, _MOST_GROWTH
        )
        good = (ratio <= 1) & ~passed
        # A step that was cut short for another reason says nothing against the longer one.
        self._proposed.value = where(
            (good & (factor > 1)) | (forced & (ratio <= 1)), maximum(fitting, proposed), fitting
        )
        with masked(good | forced):
            state = self._rescued(state, step.length, isnan(ratio))
            self._stepper.check(step, state)
            if within is not None and may_interpolate(self.form):
                self._record_within(step, within, start, end)
            self._stepper.accept(state, end)
            path.running.value = end < self._segment.end.value
            self._allowance.settle(self.triggers)
        with masked(length < longest):
            self._tally.shortened.value += 1

    def _share_on_a_switch(self, longest: Expression) -> Expression:
        """Of the longest step. Close outputs shorten that, but are no reason for more steps on a switch."""
        usual = 2 * self._segment.end.value / self._density
        # Close breaks, though, may enclose something that matters.
        most = 0.5 / self._density if self.form.has_breaks else 1.0
        return minimum(_SHARE_ON_A_SWITCH / self._density * maximum(usual / longest, 1.0), most)

    def between_rounds(self) -> None:
        self._tally.report()

    def _error_ratio(self, start: State, state: State, errors: State) -> Expression:
        """The largest error, in units of what is allowed. It is NaN if the state is not finite."""
        self._peak.value = peak = fastest([self._peak.value, *map(abs, start.values())])
        slack = peak * maximum(self._tolerance * _NEGLIGIBLE, _ROUNDING) + 1e-300
        worst = fastest(
            abs(error) / (self._tolerance / 2 * (abs(start[name]) + abs(state[name])) + slack)
            for name, error in errors.items()
        )
        return where(isfinite(total([*state.values(), *errors.values()])), worst, float("nan"))

    def _passes(self, step: Step, state: State) -> Expression:
        """Whether the step went past a switch, a condition or a feature that its start did not foresee."""
        switches = [*(each for each in self._pace.levels if each.kind is BOOL), *self.form.watched]
        speed, *after = step.evaluate([self._pace.features, *switches], state)
        changes = (first ^ last for first, last in zip(self.path.bind(switches), after, strict=True))
        return (speed * step.length > _MOST_FEATURES_PASSED) | any_of(changes)

    def _rescued(self, state: State, length: Expression, broken: Expression) -> State:
        """The shortest step is taken by Euler's method if a stage lay where a formula is undefined."""
        result = {name: Variable(value) for name, value in state.items()}
        with when(broken):
            for name, value in euler(Step(self.path, length, [])).items():
                result[name].value = value
        return {name: each.value for name, each in result.items()}

    def _record_within(
        self, step: Step, within: Callable[[Expression], State], start: Expression, end: Expression
    ) -> None:
        """Put the path at each output time before `end`, and then back at the start."""
        path, column = self.path, self._column
        with when(element("passing", column.value) < end):
            with repeat(lambda: element("passing", column.value) < end, interruptible=False):
                path.time.value = time = element("passing", column.value)
                # Only one of the shortest steps has a stage that is undefined.
                path.write(path.confined(or_euler(within((time - start) / step.length), step.state)))
                self._record(column.value, None)
                column.value += 1
            path.write(step.state)
            path.time.value = start
