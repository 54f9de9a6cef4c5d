"""`ergode evolve`, `ergode stationary` and `ergode passage`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from ergode.cli import common, printing

Grids = Annotated[
    list[str] | None,
    typer.Option(
        "--grid", metavar="NAME=LOW:HIGH:CELLS", help="A variable's grid; chosen for you if left out."
    ),
]
Tolerance = Annotated[float | None, typer.Option(help="The error allowed; 1e-3 if left out.")]
Variables = Annotated[
    list[str] | None,
    typer.Option("--variable", "--variables", metavar="NAME", help="Keep only these; may be repeated."),
]

_QUANTILES = (0.05, 0.5, 0.95)
_MEANS_DRAWN, _STATES_SHOWN = 4, 20


def evolve(
    model: common.ModelFile,
    to: Annotated[float, typer.Option("--to", help="The last time.")],
    points: common.Points = 11,
    grid: Grids = None,
    tolerance: Tolerance = None,
    variables: Variables = None,
    settings: common.Settings = None,
    *,
    output: common.Output,
) -> None:
    """Solve for a model's law over time, without sampling."""
    output.check(model)
    process = _process(model, settings)
    options = _given(process, grid=_grid(grid), tolerance=tolerance, variables=variables)
    law = process.evolve(common.even_times(process, to, points), **options)
    _deliver_law(law, f"The law at t = {float(law['time'][-1]):g}", process, output)


def stationary(
    model: common.ModelFile,
    grid: Grids = None,
    tolerance: Tolerance = None,
    variables: Variables = None,
    settings: common.Settings = None,
    *,
    output: common.Output,
) -> None:
    """Solve for the law that a model settles into."""
    output.check(model)
    process = _process(model, settings)
    law = process.stationary(**_given(process, grid=_grid(grid), tolerance=tolerance, variables=variables))
    _deliver_law(law, "The stationary law", process, output)


def passage(
    model: common.ModelFile,
    until: Annotated[str, typer.Option("--until", help="The condition, such as 'x >= 1'.")],
    to: Annotated[float | None, typer.Option("--to", help="Add the curves up to this time.")] = None,
    points: common.Points = 201,
    grid: Grids = None,
    tolerance: Tolerance = None,
    settings: common.Settings = None,
    *,
    output: common.Output,
) -> None:
    """Solve for whether and when a condition first holds."""
    output.check(model)
    process = _process(model, settings)
    options = _given(process, grid=_grid(grid), tolerance=tolerance)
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


def _process(path: Path, settings: list[str] | None) -> Any:
    """Of a model with observations, the hidden one."""
    model = common.load_model(path, settings)
    return getattr(model, "hidden", model)


def _given(process: Any, **options: Any) -> dict[str, Any]:
    given = common.without_none(**options)
    if given and common.is_chain(process):
        raise ValueError("A chain is solved exactly, and takes no --grid, --tolerance or --variable.")
    return given


def _grid(texts: list[str] | None) -> dict[str, tuple[float, ...]] | None:
    grid = {}
    for text in texts or ():
        name, _, numbers = text.partition("=")
        try:
            grid[name.strip()] = tuple(map(float, numbers.split(":")))
        except ValueError:
            raise ValueError(f"--grid takes NAME=LOW:HIGH:CELLS, such as x=-3:3:200, not {text!r}.") from None
    return grid or None


def _accuracy(result: Any) -> str:
    return f" (estimated error {result.attrs['error']:.1e})" if "error" in result.attrs else ""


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
