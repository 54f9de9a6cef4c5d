"""Inside a kernel: push a noisy variable off its walls by as much as it would have passed them within a step.

The lowest point of a Brownian bridge can be drawn exactly, so with a constant drift and noise one wall is
exact at any step. See Lepingle, "Euler scheme for reflected stochastic differential equations" (1995).
"""

import math
from collections.abc import Sequence

from ergode.engine import graph
from ergode.engine.expression import Expression, cast, where
from ergode.engine.functions import all_of, log, maximum, sqrt
from ergode.engine.lanes import Variable, when
from ergode.formulas.parts import Reflecting
from ergode.paths.crossings import REACH, boundaries
from ergode.paths.path import DETAIL, Path, State


def _keep_their_signs(
    path: Path, levels: Sequence[Expression], reached: State, name: str, values: Sequence[Expression]
) -> Expression:
    """Whether no boundary lies on the way. The bridge has been looked at for those, so it cannot be drawn
    afresh, and the variable is mirrored instead.
    """
    if not levels:
        return cast(True)
    start = path.point()
    ends = [{**start, **reached, name: value} for value in (reached[name], *values)]
    before = graph.substitute(levels, start)
    return all_of(
        a * b > 0 for end in ends for a, b in zip(before, graph.substitute(levels, end), strict=True)
    )


def pushed_off_walls(path: Path, reached: State, length: Expression) -> State:
    """`reached` is the end of a free step from the path's present state."""
    equations, result = path.equations, dict(reached)
    edges, are_smooth = boundaries(path.form)
    unreadable = set() if are_smooth else graph.symbols_in(*path.form.watched)
    for name, walls in equations.walls.items():
        if (
            walls.kind is not Reflecting
            or name not in equations.noise.factors
            or name in {*unreadable, *path.form.clipped, *path.form.folded}
        ):
            continue
        factors, walls = equations.noise.factors[name], walls.bound(path.constant)
        variance = path.bind([equations.noise.covariance(factors, factors)])[0] * length
        start, end = path.read([name])[name], Variable(reached[name])
        for wall, inward in ((walls.low, 1.0), (walls.high, -1.0)):
            if wall.equals(-inward * math.inf):
                continue
            before, after = inward * (start - wall), inward * (reached[name] - wall)
            # Drawn even if it goes unused, so that the rows of a sweep keep to the same numbers.
            uniform = path.streams[DETAIL].uniform()
            with when(2 * before * after < REACH * variance):
                spread = sqrt((before - after) ** 2 - 2 * variance * log(uniform))
                pushed = end.value + inward * maximum((spread - before - after) / 2, 0.0)
                levels = [edge.level for edge in edges if name in edge.slopes]
                free = {**reached, "t": path.time.value + length}
                is_clear = _keep_their_signs(path, levels, free, name, [wall, pushed])
                end.value = where(is_clear, pushed, end.value)
        result[name] = end.value
    return result
