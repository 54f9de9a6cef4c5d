"""Draw a step's normal noises given the row's data, where a series is normal and linear in them.

Blind draws mostly miss precise data. The luck of the few that hit is passed on to an unknown constant, which
never forgets it. Each series moves the noises by Potter's square-root update, and weights make up for it.
"""

from collections.abc import Mapping

import numpy as np

from ergode.distributions import Normal, distribution_of
from ergode.engine import graph
from ergode.engine.expression import Expression, cast, where
from ergode.engine.functions import log, sqrt, total
from ergode.filtering.observations import Observations, seen
from ergode.filtering.structure import linear_forms
from ergode.formulas.equations import Equations
from ergode.formulas.examples import has_draws

# Further series are only weighed, lest the step take long to compile.
_MOST_NODES = 1000

Formulas = Mapping[str, Expression]


def conditioned(
    equations: Equations, observations: Observations, row: Formulas
) -> tuple[Formulas, Expression] | None:
    """The steps and their log weight, if any series serves. `row` has the symbols that the row settles."""
    steps = {name: term.expression for name, term in equations.updates}
    if any(has_draws([steps[name]]) for name in equations.walls.keys() & steps):
        return None
    noises, formulas = _standardised([*steps.values()])
    ratio = cast(0.0)
    for name in observations.names:
        series = miss_and_sd(observations, name)
        if series is None or len(list(graph.walk(formulas))) > _MOST_NODES:
            continue
        miss, sd = graph.substitute(series, {**row, **dict(zip(steps, formulas, strict=True))})
        if (found := update(miss, sd, noises)) is not None:
            *formulas, ratio = graph.rewrite([*formulas, ratio], found[0].get)
            ratio += found[1]
    return None if ratio.equals(0) else (dict(zip(steps, formulas, strict=True)), ratio)


def _standardised(formulas: list[Expression]) -> tuple[set[Expression], list[Expression]]:
    """Standard normal noises, and the formulas with these in place of their normal draws."""
    noises: set[Expression] = set()

    def rule(each: Expression) -> Expression | None:
        if each.operation != "draw" or not isinstance(law := distribution_of(each), Normal):
            return None
        noises.add(noise := Normal(0, 1).as_draw())
        return law.draw_from(noise)

    return noises, graph.rewrite(formulas, rule)


def miss_and_sd(observations: Observations, name: str) -> tuple[Expression, Expression] | None:
    """Of a normal series: its value less its mean, and its sd."""
    case, *others = observations.cases[name]
    if others or case.draw is None or not isinstance(distribution_of(case.draw), Normal):
        return None
    mean, sd = case.draw.arguments
    return seen(name) - (case.offset + case.scale * mean), abs(case.scale) * sd


def update(
    miss: Expression, sd: Expression, noises: set[Expression]
) -> tuple[dict[Expression, Expression], Expression] | None:
    """What each noise becomes, and the log weight of that change of variables."""
    forms = linear_forms([miss], (noises - {*graph.walk([sd])}).__contains__)
    if not forms or not (slopes := {noise: each for noise, each in forms[0].items() if noise is not None}):
        return None
    rest, spread = forms[0].get(None, 0.0), sqrt(sd * sd + total(each * each for each in slopes.values()))
    own = total(slope * noise for noise, slope in slopes.items())
    pull = rest * (1 / (spread * spread)) + own * (1 / (spread * (spread + sd)))
    # A gap moves nothing. Nor does an invalid law, which is reported where it is drawn or weighed.
    is_usable = (abs(pull) < np.inf) & (sd > 0)
    moved = {noise: where(is_usable, noise - slope * pull, noise) for noise, slope in slopes.items()}
    gain = total((noise - each) * (noise + each) for noise, each in moved.items()) / 2
    return moved, where(is_usable, gain + log(sd / spread), 0.0)
