"""Continuous variables that keep to a lattice, such as a price that moves in ticks of 0.25."""

import math
from fractions import Fraction

import numpy as np

from ergode.engine import graph
from ergode.formulas.system import System
from ergode.laws.outcomes import outcomes

_MOST_PARTS = 10_000


def lattice_of(system: System, name: str) -> int | None:
    """The number of parts into which the lattice divides 1, if only fixed fractions are ever added."""
    equations = system.equations
    changes = [jump.change[name].expression for jump in equations.jumps if name in jump.change]
    is_moved_otherwise = (
        name in equations.flowing
        or name in equations.walls
        or any(name in event.values for event in equations.events)
        or graph.symbols_in(*changes) & {*equations.variables, "t"}
    )
    if not changes or is_moved_otherwise or name not in system.start:
        return None
    sizes = np.concatenate([outcomes([each], system.values(), {}, 1, 8).values[0] for each in changes])
    parts = 1
    for size in np.unique(np.append(sizes, system.start[name])).tolist():
        fraction = Fraction(size if math.isfinite(size) else 0).limit_denominator(_MOST_PARTS)
        parts = math.lcm(parts, fraction.denominator)
        if parts > _MOST_PARTS or not math.isclose(fraction, size, rel_tol=1e-13):
            return None
    return parts
