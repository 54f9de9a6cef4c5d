"""`ergode evolve`, `ergode stationary` and `ergode passage`."""

from pathlib import Path
from typing import Any

import click

from ergode.cli import common, printing

_grids = common.many("--grid", metavar="NAME=LOW:HIGH:CELLS", help="A variable's grid; chosen if left out.")
_tolerance = click.option("--tolerance", type=float, help="The error allowed; 1e-3 if left out.")
_variables = common.many(
    "--variable", "--variables", "variables", metavar="NAME", help="Keep only these; may be repeated."
)

_QUANTILES = (0.05, 0.5, 0.95)
_MEANS_DRAWN, _STATES_SHOWN = 4, 20


@click.command()
@common.model
@common.to
@common.points(default=11)
@_grids
@_tolerance
@_variables
@common.settings
@common.output
def evolve(model: Path, to: float, points: int, output: common.Output, **given: Any) -> None:
    """Solve for a model's law over time, without sampling."""
    output.check(model)
    process, options = _problem(model, **given)
    law = process.evolve(common.even_times(process, to, points), **options)
    _deliver_law(law, f"The law at t = {float(law['time'][-1]):g}", process, output)


@click.command()
@common.model
@_grids
@_tolerance
@_variables
@common.settings
@common.output
def stationary(model: Path, output: common.Output, **given: Any) -> None:
    """Solve for the law that a model settles into."""
    output.check(model)
    process, options = _problem(model, **given)
    _deliver_law(process.stationary(**options), "The stationary law", process, output)


@click.command()
@common.model
@click.option("--until", required=True, help="The condition, such as 'x >= 1'.")
@click.option("--to", type=float, help="Add the curves up to this time.")
@common.points(default=201)
@_grids
@_tolerance
@common.settings
@common.output
def passage(
    model: Path, until: str, to: float | None, points: int, output: common.Output, **given: Any
) -> None:
    """Solve for whether and when a condition first holds."""
    output.check(model)
    process, options = _problem(model, **given)
    target = common.states_named([until], process.states) if common.is_chain(process) else until
    if to is None and output.plot is not None:
        to = _MEANS_DRAWN * float(process.first_passage(target, **options)["conditional_mean"])
        if not 0 < to < float("inf"):
            raise ValueError("The passage has no finite mean time to scale a figure by. Give --to.")
    result = process.first_passage(
        target, None if to is None else common.even_times(process, to, points), **options
    )
    rows = [
        [name.replace("_", " "), float(result[name])] for name in ("probability", "mean", "conditional_mean")
    ]
    if result.sizes.get("exit", 0) > 1:
        chances = zip(result["exit"].values, result["exit_probability"].values, strict=True)
        rows += [[f"probability of exit {name}", float(chance)] for name, chance in chances]
    if to is not None:
        rows.append([f"survival at t = {float(result['time'][-1]):g}", float(result["survival"][-1])])
    fields = {**result.attrs, **{str(name): each.values for name, each in result.variables.items()}}
    title = f"First passage to {until}{_accuracy(result)}"
    output.deliver(result, fields, lambda: printing.print_table(title, ["quantity", "value"], rows), process)


def _problem(
    path: Path, settings: common.Many, grid: common.Many, **given: Any
) -> tuple[Any, dict[str, Any]]:
    """The model, or the hidden one if it has observations, and the keywords for its solver."""
    model = common.load_model(path, settings)
    process, options = getattr(model, "hidden", model), common.only_given(grid=_grid(grid), **given)
    if options and common.is_chain(process):
        raise ValueError("A chain is solved exactly, and takes no --grid, --tolerance or --variable.")
    return process, options


def _grid(texts: common.Many) -> dict[str, tuple[float, ...]]:
    grid = {}
    for text in texts:
        name, _, numbers = text.partition("=")
        try:
            grid[name.strip()] = tuple(map(float, numbers.split(":")))
        except ValueError:
            raise ValueError(f"--grid takes NAME=LOW:HIGH:CELLS, such as x=-3:3:200, not {text!r}.") from None
    return grid


def _accuracy(result: Any) -> str:
    if (error := result.attrs.get("error")) is None:
        return ""
    blurred = result.attrs.get("blurred_error", error)
    note = f", or {blurred:.1e} apart from sharp spikes and edges" if error > 10 * blurred else ""
    return f" (estimated error {error:.1e}{note})"


def _deliver_law(law: Any, title: str, process: Any, output: common.Output) -> None:
    from ergode.api.law_summary import LawSummary

    last = law.isel(time=-1) if "time" in law.dims else law
    if common.is_chain(process):
        series = last.to_series()
        fields = {"state": series.index.to_numpy(), "probability": series.to_numpy()}
        columns, rows = list(fields), [list(pair) for pair in series.nlargest(_STATES_SHOWN).items()]
    else:
        summary, columns = (
            LawSummary(last),
            ["variable", "mean", "sd", *(f"{share:.0%}" for share in _QUANTILES)],
        )
        rows = [[name, float(summary.mean(name)), float(summary.sd(name))] for name in summary.variables]
        rows = [row + [float(summary.quantile(share, str(row[0]))) for share in _QUANTILES] for row in rows]
        fields = {
            **law.attrs,
            "variables": {row[0]: dict(zip(columns[1:], row[1:], strict=True)) for row in rows},
        }
    output.deliver(law, fields, lambda: printing.print_table(title + _accuracy(law), columns, rows), process)
