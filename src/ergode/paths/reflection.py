"""Inside a kernel: push a noisy variable off its walls by as much as it would have passed them within a step.

The lowest point of a Brownian bridge can be drawn exactly, so with a constant drift and noise one wall is
exact at any step. See Lepingle, "Euler scheme for reflected stochastic differential equations" (1995).
"""

import math

from ergode.engine import graph
from ergode.engine.expression import Expression
from ergode.engine.functions import log, maximum, sqrt
from ergode.engine.lanes import Variable, when
from ergode.formulas.parts import Reflecting
from ergode.paths.crossings import REACH
from ergode.paths.path import DETAIL, Path, State


def pushed_off_walls(path: Path, reached: State, length: Expression) -> State:
    """`reached` is the end of a free step from the path's present state."""
    equations, result = path.equations, dict(reached)
    # The bridge of a watched variable has been looked at already. Such a one is mirrored instead.
    watched = graph.symbols_in(*path.form.watched)
    for name, walls in equations.walls.items():
        if (
            walls.kind is not Reflecting
            or name not in equations.noise.factors
            or name in {*watched, *path.form.clipped, *path.form.folded}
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
                end.value += inward * maximum((spread - before - after) / 2, 0.0)
        result[name] = end.value
    return result
