"""Symbolic draws: the nodes that stand for random values in a formula until a kernel has a stream."""

from collections.abc import Iterable

from ergode.distributions.base import Distribution
from ergode.distributions.continuous import FromNormal
from ergode.engine.expression import Expression
from ergode.engine.graph import rewrite
from ergode.engine.streams import Stream


def distribution_of(draw: Expression) -> Distribution:
    """The law of a draw node, with the node's present arguments as its parameters."""
    return draw.payload.recipe.assemble(iter(draw.arguments))


def realize(
    expressions: Iterable[Expression], stream: Stream, spare: list[Expression] | None = None
) -> list[Expression]:
    """In a kernel: replace each draw node by one sample, in the order of a walk from the leaves.

    `spare` carries the unused half of a pair of normals from one call to the next.
    """
    spare_normals = [] if spare is None else spare

    def sampled(each: Expression) -> Expression | None:
        if each.operation != "draw":
            return None
        law = distribution_of(each)
        if not isinstance(law, FromNormal):
            return law.draw(stream)
        if not spare_normals:
            spare_normals.extend(stream.normal_pair())
        return law.draw_from(spare_normals.pop(0))

    return rewrite(expressions, sampled)
