"""A model's equations, for notebooks."""

import functools
import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from ergode.api import display_latex as latex
from ergode.api.display_latex import Piece, Printer
from ergode.chains.matrices import as_dense
from ergode.engine.expression import Expression
from ergode.formulas.parameters import Parameters, Table
from ergode.formulas.scope import Scope

_MOST_ROWS, _MOST_LISTED, _PER_ROW, _MOST_STATES = 30, 16, 4, 10


def of_process(model: Any) -> str:
    """For a `Process` or a `DiscreteProcess`."""
    return _aligned(itertools.chain(_process(model), _parameters(model.params)))


def of_state_space(space: Any) -> str:
    hidden = _chain(space.hidden) if hasattr(space.hidden, "states") else _process(space.hidden)
    write = _printer(space._observations.scope, space._parameters)
    seen = (
        rf"{latex.name(name)} &\sim {write(term.value).text}"
        for name, term in space._observations.terms.items()
    )
    resets = _listed("reset at each row", map(latex.name, space.reset))
    return _aligned(itertools.chain(hidden, seen, resets, _parameters(space.params)))


def _aligned(rows: Iterator[str]) -> str:
    shown = list(itertools.islice(rows, _MOST_ROWS + 1))
    shown[_MOST_ROWS:] = [r"&\vdots"] * (len(shown) > _MOST_ROWS)
    return r"$\displaystyle \begin{aligned} " + r" \\ ".join(shown) + r" \end{aligned}$"


def _printer(scope: Scope, parameters: Parameters) -> Printer:
    symbols = parameters.symbols()
    values = {name: symbols[name] for name in parameters.tables}
    values |= {name: scope.values[name] for name in scope.lets}
    named = {each: name for name, each in values.items() if isinstance(each, Expression) and each.arguments}
    return Printer(named, {name: array.shape for name, array in parameters.arrays.items()})


def _listed(title: str, items: Iterable[str]) -> Iterator[str]:
    shown = list(itertools.islice(items, _MOST_LISTED + 1))
    shown[_MOST_LISTED:] = [r"\ldots"] * (len(shown) > _MOST_LISTED)
    for first in range(0, len(shown), _PER_ROW):
        yield (
            (latex.text(title) if first == 0 else "")
            + r" &\quad "
            + r",\quad ".join(shown[first:][:_PER_ROW])
        )


def _process(model: Any) -> Iterator[str]:
    equations, description = model._system.equations, model._description
    write = _printer(equations.scope, model._system.parameters)
    if hasattr(equations, "step"):
        for name, term in equations.step.items():
            yield rf"\text{{next }}{latex.name(name)} &= {write(term.value).text}"
    yield from _flow(equations, description, write)
    for rule, jump in zip(equations.jumps, description.jumps, strict=True):
        changes = (
            rf"{latex.name(name)} \to {latex.total(Piece(latex.name(name)), write(term.value)).text}"
            for name, term in rule.change.items()
        )
        rate = rf" \quad\text{{rate: }} {write(rule.rate.value).text}"
        yield latex.text(jump.name or "jump") + r" &\quad " + r",\; ".join(changes) + rate
    for event in equations.events:
        when = write(event.condition.value).text if event.condition else _times(event.times, write)
        values = (rf"{latex.name(name)} \to {write(term.value).text}" for name, term in event.values.items())
        yield r"\text{event} &\quad " + r",\; ".join(values) + rf" \quad\text{{when }} {when}"
    for name, term in equations.scope.lets.items():
        yield f"{latex.name(name)} &= {write.definition(term.value).text}"
    yield from _listed("domain", itertools.starmap(_domain, description.domain.items()))
    starts = (f"{latex.name(name)} = {write(equations.start[name].value).text}" for name in equations.names)
    yield from _listed("start", starts)


def _times(times: Any, write: Printer) -> str:
    return f"t = {write(times[0] if len(times) == 1 else times).text}"


def _flow(equations: Any, description: Any, write: Printer) -> Iterator[str]:
    """As it was given: the equations' own drift is always in Ito's sense."""
    drifts, noise = dict(zip(description.drift, equations.flow_terms, strict=False)), equations.noise
    wieners = [rf"dW_{{{latex.name(str(source))}}}" for source in noise.sources]
    circle = r"\circ " * (description.calculus == "stratonovich")
    for name in equations.names:
        terms = [(drifts[name].value, "dt")] if name in drifts else []
        for source, factor in noise.factors.get(name, {}).items():
            terms.append((_without_failures(factor), circle + wieners[source]))
        if terms:
            parts = (_times_differential(write(factor), differential) for factor, differential in terms)
            gap = r"\," * latex.name(name).startswith(r"\text")
            yield rf"d{gap}{latex.name(name)} &= {functools.reduce(latex.total, parts).text}"
    pairs = (
        rf"{wieners[first]}\,{wieners[second]} = {latex.product(write(value), Piece('dt')).text}"
        for (first, second), value in noise.pairs.items()
        if first != second and ((second, first) not in noise.pairs or first < second)
    )
    yield from _listed("correlation", pairs)


def _without_failures(factor: Expression) -> Expression:
    """A term's expression is NaN where its formula fails."""
    if factor.operation == "where" and repr(factor.arguments[1].payload) == "nan":
        return factor.arguments[2]
    return factor


def _times_differential(factor: Piece, differential: str) -> Piece:
    is_bare = factor.text == "1" and differential.startswith("d")
    return Piece(differential) if is_bare else latex.product(factor, Piece(differential))


def _domain(name: str, domain: Any) -> str:
    low = r"(-\infty" if domain.low is None else f"[{latex.text(domain.low)}"
    high = r"\infty)" if domain.high is None else f"{latex.text(domain.high)}]"
    return rf"{latex.name(name)} \in {low}, {high}\;{latex.text(type(domain).__name__)}"


def _parameters(values: Mapping[str, Any]) -> Iterator[str]:
    write = Printer({}, {})

    def shown(value: Any) -> str:
        return latex.text("a table over time") if isinstance(value, Table) else write(value).text

    return _listed("parameters", (f"{latex.name(name)} = {shown(value)}" for name, value in values.items()))


def _chain(chain: Any) -> Iterator[str]:
    yield from _listed("states", map(latex.text, chain.states))
    if len(chain.states) <= _MOST_STATES:
        rows = (
            " & ".join(latex.number(each).text for each in row) for row in as_dense(chain.entries).tolist()
        )
        matrix = r"\begin{pmatrix} " + r" \\ ".join(rows) + r" \end{pmatrix}"
        yield rf"\text{{{'matrix' if chain.is_discrete else 'rates'}}} &= {matrix}"
