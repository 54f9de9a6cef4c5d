"""Inside a kernel: fire events, and stop a path when `until` holds."""

from ergode.engine import graph
from ergode.engine.expression import INT, Expression, element
from ergode.engine.functions import any_of
from ergode.engine.lanes import Buffer, Variable, repeat, when
from ergode.paths.path import Path

MOST_CASCADING_ROUNDS = 1000


class Triggers:
    """An event with a condition is armed while that is false, and fires once each time it turns true."""

    def __init__(self, path: Path) -> None:
        self._path = path
        events = enumerate(path.equations.events)
        self._conditional = {number: event for number, event in events if event.condition is not None}
        # One for each of the form's conditions.
        self.armed = [Variable(True) for _ in path.form.conditions]

    def reset(self) -> None:
        for armed, event in zip(self.armed, self._conditional.values(), strict=False):
            armed.value = event.at_start and not self._path.form.resumes

    def fire_due(self, stop: Expression) -> None:
        for number, event in enumerate(self._path.equations.events):
            if event.times:
                with when(element(f"due {number}", stop, INT) != 0):
                    self._fire(number)

    def _fire(self, number: int) -> None:
        terms = self._path.equations.events[number].values
        values = self._path.bind(
            self._path.form.decimals.comparable(term.expression for term in terms.values())
        )
        sources = {name: [term.expression] for name, term in terms.items()}
        self._path.assign(dict(zip(terms, values, strict=True)), sources, "event", number)

    def _holds(self, position: int) -> Expression:
        term = self._path.form.conditions[position]
        formulas = self._path.form.decimals.comparable([term.value, term.failed])
        holds, undefined = graph.substitute(formulas, self._path.point(sorted(graph.symbols_in(*formulas))))
        self._path.fail(undefined, "condition", position)
        return holds

    def settle(self) -> Variable:
        """Act on every condition at the present state. The result says whether an event fired."""
        fired, again, rounds = Variable(False), Variable(True), Variable(0)
        if not self._conditional:
            self._stop_if_due()
            return fired
        with repeat(lambda: again.value, interruptible=False):  # One event can bring on another.
            self._stop_if_due()
            due = []
            for position, armed in enumerate(self.armed[: len(self._conditional)]):
                holds = self._holds(position)
                due.append(Variable(holds & armed.value & ~self._path.stopped.value))
                armed.value = ~holds
            for number, flag in zip(self._conditional, due, strict=True):
                with when(flag.value, rare=True):
                    self._fire(number)
            again.value = any_of(flag.value for flag in due)
            fired.value |= again.value
            rounds.value += 1
            self._path.fail(rounds.value > MOST_CASCADING_ROUNDS, "cascade")
        return fired

    def stop_is_due(self) -> Expression:
        return self._holds(len(self.armed) - 1)

    def stop(self) -> None:
        path = self._path
        path.stopped.value, path.running.value = True, False
        Buffer("stop_times")[path.number.value] = path.time.value

    def _stop_if_due(self) -> None:
        if self._path.form.until is not None:
            with when(self.stop_is_due(), rare=True):
                self.stop()
