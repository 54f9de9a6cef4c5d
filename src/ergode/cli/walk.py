"""`ergode walk`."""

from typing import Any

import click

import ergode
from ergode.cli import common, printing


@click.command()
@click.argument("steps", type=float)
@click.option("--dim", default=2, help="2 for the square lattice, 3 for the cubic.")
@common.count("--paths", default=1, help="How many independent walks.")
@common.flag("--count", help="Count all walks up to this length.")
@common.seed
@common.threads
@common.output
def walk(
    steps: float, dim: int, count: bool, threads: int | None, output: common.Output, **options: Any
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
    walks = ergode.self_avoiding_walk(length, dim, threads=threads, **options)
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
