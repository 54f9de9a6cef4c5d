"""`ergode walk`."""

from typing import Annotated

import typer

import ergode
from ergode.cli import common, printing


def walk(
    steps: Annotated[float, typer.Argument(metavar="STEPS", help="The length of a walk; 1e5 will do.")],
    dim: Annotated[int, typer.Option(help="2 for the square lattice, 3 for the cubic.")] = 2,
    paths: Annotated[int, common.count_option("How many independent walks.")] = 1,
    count: Annotated[bool, typer.Option("--count", help="Count all walks up to this length.")] = False,
    seed: common.SeedOption = None,
    threads: common.Threads = None,
    *,
    output: common.Output,
) -> None:
    """Sample self-avoiding walks, or count them exactly."""
    from ergode.checks import whole_number

    output.check()
    length = whole_number(steps, "STEPS", 0)
    if count:
        counted = ergode.count_self_avoiding_walks(length, dim, threads=threads)
        columns = {str(name): each.values for name, each in counted.variables.items()}
        title = f"Self-avoiding walks in {dim} dimensions"
        output.deliver(counted, columns, lambda: printing.print_frame(title, counted.to_dataframe()))
        return
    walks = ergode.self_avoiding_walk(length, dim, paths, seed, threads=threads)
    ends = walks["position"].values[:, -1]
    squares = (ends**2).sum(axis=1)
    stderr = squares.std(ddof=1) / len(ends) ** 0.5 if len(ends) > 1 else float("nan")
    fields = {**walks.attrs, "ends": ends, "mean_squared_distance": squares.mean(), "stderr": stderr}
    title = (
        f"{len(ends):,} self-avoiding walk{'s' * (len(ends) > 1)} of {length:,} steps (seed {fields['seed']})"
    )
    if len(ends) > 1:
        headings, row = ["from end to end", "mean", "stderr"], ["squared distance", squares.mean(), stderr]
    else:
        headings, row = ["end", "squared distance"], [tuple(ends[0].tolist()), squares[0]]
    output.deliver(walks, fields, lambda: printing.print_table(title, headings, [row]))
