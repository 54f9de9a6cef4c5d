"""`ergode evolve`, `ergode stationary` and `ergode passage`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from ergode.cli import common

Grids = Annotated[
    list[str] | None,
    typer.Option(
        "--grid", metavar="NAME=LOW:HIGH:CELLS", help="A variable's grid; chosen for you if left out."
    ),
]
Tolerance = Annotated[float | None, typer.Option(help="The error allowed; 1e-3 if left out.")]
Variables = Annotated[
    list[str] | None, typer.Option("--variable", metavar="NAME", help="Keep only these; may be repeated.")
]
Points = Annotated[int, typer.Option(min=1, help="How many evenly spaced times to record.")]

_QUANTILES = (0.05, 0.5, 0.95)
_MEANS_DRAWN = 4


def evolve(
    model: common.ModelFile,
    to: Annotated[float, typer.Option("--to", help="The last time.")],
    points: Points = 11,
    grid: Grids = None,
    tolerance: Tolerance = None,
    variables: Variables = None,
    settings: common.Settings = None,
    out: common.OutFile = None,
    plot: common.PlotFile = None,
) -> None:
    """Solve for a model's law over time, without sampling."""
    common.check_destinations(out, plot)
    process = common.load_model(model, settings)
    options = _given(grid=_grid(grid), tolerance=tolerance, variables=variables)
    law = process.evolve(_times(process, to, points), **options)
    _report_law(law.isel(time=-1), f"The law at t = {to:g}")
    _deliver(law, process, out, plot)


def stationary(
    model: common.ModelFile,
    grid: Grids = None,
    tolerance: Tolerance = None,
    variables: Variables = None,
    settings: common.Settings = None,
    out: common.OutFile = None,
    plot: common.PlotFile = None,
) -> None:
    """Solve for the law that a model settles into."""
    common.check_destinations(out, plot)
    process = common.load_model(model, settings)
    law = process.stationary(**_given(grid=_grid(grid), tolerance=tolerance, variables=variables))
    _report_law(law, "The stationary law")
    _deliver(law, process, out, plot)


def passage(
    model: common.ModelFile,
    until: Annotated[str, typer.Option("--until", help="The condition, such as 'x >= 1'.")],
    to: Annotated[float | None, typer.Option("--to", help="Add the curves up to this time.")] = None,
    points: Points = 201,
    grid: Grids = None,
    tolerance: Tolerance = None,
    settings: common.Settings = None,
    out: common.OutFile = None,
    plot: common.PlotFile = None,
) -> None:
    """Solve for whether and when a condition first holds."""
    common.check_destinations(out, plot)
    process, options = common.load_model(model, settings), _given(grid=_grid(grid), tolerance=tolerance)
    if to is None and plot is not None:
        to = _MEANS_DRAWN * float(process.first_passage(until, **options)["conditional_mean"])
        if not 0 < to < float("inf"):
            raise ValueError("The passage has no finite mean time to scale a figure by. Give --to.")
    result = process.first_passage(until, None if to is None else _times(process, to, points), **options)
    rows = [
        [name.replace("_", " "), float(result[name])] for name in ("probability", "mean", "conditional_mean")
    ]
    if result.sizes.get("exit", 0) > 1:
        chances = zip(result["exit"].values, result["exit_probability"].values, strict=True)
        rows += [[f"probability of exit {name}", float(chance)] for name, chance in chances]
    if to is not None:
        rows.append([f"survival at t = {float(result['time'][-1]):g}", float(result["survival"][-1])])
    common.print_table(f"First passage to {until}{_accuracy(result)}", ["quantity", "value"], rows)
    _deliver(result, process, out, plot)


def _given(**options: Any) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}


def _grid(texts: list[str] | None) -> dict[str, tuple[float, ...]] | None:
    grid = {}
    for text in texts or ():
        name, _, numbers = text.partition("=")
        try:
            grid[name.strip()] = tuple(map(float, numbers.split(":")))
        except ValueError:
            raise ValueError(f"--grid takes NAME=LOW:HIGH:CELLS, such as x=-3:3:200, not {text!r}.") from None
    return grid or None


def _times(process: Any, to: float, points: int) -> Any:
    import numpy as np

    import ergode

    if not 0 < to < np.inf:
        raise ValueError(f"--to must be a time after 0, not {to:g}.")
    times = np.linspace(0, to, points) if points > 1 else np.array([to])
    is_continuous = isinstance(process, ergode.Process | ergode.ContinuousChain)
    return times if is_continuous else np.unique(np.floor(times))


def _accuracy(result: Any) -> str:
    return f" (estimated error {result.attrs['error']:.1e})" if "error" in result.attrs else ""


def _report_law(law: Any, title: str) -> None:
    from ergode.api.law_summary import LawSummary

    if law.dims == ("state",):
        likeliest = law.to_series().nlargest(20)
        common.print_table(title, ["state", "probability"], likeliest.items())
        return
    summary = LawSummary(law)
    rows = [
        [
            name,
            *map(
                float,
                (summary.mean(name), summary.sd(name), *(summary.quantile(q, name) for q in _QUANTILES)),
            ),
        ]
        for name in summary.variables
    ]
    columns = ["variable", "mean", "sd", *(f"{share:.0%}" for share in _QUANTILES)]
    common.print_table(title + _accuracy(law), columns, rows)


def _deliver(result: Any, process: Any, out: Path | None, plot: Path | None) -> None:
    if out is not None:
        from ergode.files.results import save

        save(result, out)
    if plot is not None:
        from ergode.plot.laws import law_chart, passage_chart

        chart = passage_chart if "probability" in getattr(result, "data_vars", ()) else law_chart
        chart(result)[0].figure.savefig(plot, dpi=130)  # type: ignore[union-attr]
