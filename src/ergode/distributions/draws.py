"""Symbolic draws: the nodes that stand for random values in a formula until a kernel has a stream."""

from collections.abc import Hashable, Iterable

from ergode.distributions.base import Distribution
from ergode.distributions.continuous import FromNormal
from ergode.engine.expression import Expression
from ergode.engine.graph import rewrite, walk
from ergode.engine.lanes import Scratch, span
from ergode.engine.streams import Stream

# A sampler can be hundreds of instructions long. From this many draws on, they share one copy of it.
_FEWEST_SHARING = 32


def distribution_of(draw: Expression) -> Distribution:
    """The law of a draw node, with the node's present arguments as its parameters."""
    return draw.payload.recipe.assemble(iter(draw.arguments))


def realize(
    expressions: Iterable[Expression], stream: Stream, spare: list[Expression] | None = None
) -> list[Expression]:
    """In a kernel: replace each draw node by one sample.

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

    return rewrite(realize_crowds(expressions, stream), sampled)


def realize_crowds(expressions: Iterable[Expression], stream: Stream) -> list[Expression]:
    """`realize` for those draws alone that are many and alike, each kind in a loop."""
    expressions = list(expressions)
    while crowds := _crowds(expressions):
        samples = {draw: sample for crowd in crowds for draw, sample in _in_a_loop(crowd, stream).items()}
        expressions = rewrite(expressions, samples.get)
    return expressions


def _crowds(expressions: list[Expression]) -> list[list[Expression]]:
    """Only draws whose parameters wait for no other draw can be made together."""
    random: set[Expression] = set()
    alike: dict[Hashable, list[Expression]] = {}
    for each in walk(expressions):
        waits = not random.isdisjoint(each.arguments)
        if waits or each.operation == "draw":
            random.add(each)
            if not waits and not issubclass(each.payload.recipe.family, FromNormal):
                alike.setdefault(_likeness(each), []).append(each)
    return [crowd for crowd in alike.values() if len(crowd) >= _FEWEST_SHARING]


def _likeness(draw: Expression) -> Hashable:
    """Fixed parameters can spare a sampler most of its work, as with a truncated law, so they must agree.

    The plain families that loop are cheap to set up, and share code whatever their parameters.
    """
    recipe = draw.payload.recipe
    return recipe, *(each.varying or id(each) for each in draw.arguments if not recipe.family.loops)


def _in_a_loop(draws: list[Expression], stream: Stream) -> dict[Expression, Expression]:
    columns = [_column(values) for values in zip(*(draw.arguments for draw in draws), strict=True)]
    samples = Scratch(len(draws))
    with span(0, len(draws)) as row:
        leaves = (column[row] if isinstance(column, Scratch) else column for column in columns)
        samples[row] = draws[0].payload.recipe.assemble(leaves).draw(stream)
    return {draw: samples[row] for row, draw in enumerate(draws)}


def _column(values: tuple[Expression, ...]) -> Scratch | Expression:
    """A parameter that all share stays as it is, since a constant shortens the sampler."""
    if len(set(values)) == 1:
        return values[0]
    column = Scratch(len(values))
    for row, value in enumerate(values):
        column[row] = value
    return column
