"""`ergode simulate`."""

from typing import Annotated, Any

import typer

from ergode.cli import common

_QUANTILES = (0.05, 0.5, 0.95)


def simulate(
    model: common.ModelFile,
    to: Annotated[float, typer.Option("--to", help="The last time.")],
    paths: Annotated[float, typer.Option(metavar="INTEGER", help="How many paths; 1e6 will do.")] = 1000,
    points: Annotated[int, typer.Option(min=1, help="How many evenly spaced times to record.")] = 101,
    until: Annotated[str | None, typer.Option(help="Stop each path when this holds.")] = None,
    dt: Annotated[float | None, typer.Option(help="The step; chosen for you if left out.")] = None,
    method: Annotated[str | None, typer.Option(help="The scheme; chosen for you if left out.")] = None,
    summary: Annotated[bool, typer.Option("--summary", help="Keep only means and spreads.")] = False,
    settings: common.Settings = None,
    seed: common.SeedOption = None,
    out: common.OutFile = None,
    plot: common.PlotFile = None,
    threads: common.Threads = None,
) -> None:
    """Simulate paths of a model, and summarise them."""
    import numpy as np

    import ergode

    common.check_destinations(out, plot)
    process = common.load_model(model, settings)
    if not 0 < to < np.inf:
        raise ValueError(f"--to must be a time after 0, not {to:g}.")
    times = np.linspace(0, to, points) if points > 1 else np.array([to])
    options: dict[str, Any] = {
        "dt": dt,
        "method": method,
        "until": until,
        "keep": "summary" if summary else None,
    }
    if not isinstance(getattr(process, "hidden", process), ergode.Process):  # Whole steps, then.
        times = np.union1d(np.floor(times), [to])
    given = {name: value for name, value in options.items() if value is not None}
    result = process.simulate(times, paths, seed, threads=threads, **given)
    _report(result, summary)
    if out is not None:
        from ergode.files.results import save

        save(result, out)
    if plot is not None:
        from ergode.plot.paths import fan_chart

        fan_chart(result)[0].figure.savefig(plot, dpi=130)


def _report(result: Any, summary: bool) -> None:
    import numpy as np

    last, attrs = result.isel(time=-1), result.attrs
    step = f", dt = {attrs['dt']:.3g}" if "dt" in attrs else ""
    title = f"{attrs['paths']:,} paths at t = {float(last.time):g} (method {attrs['method']}{step}, seed {attrs['seed']})"
    columns, rows = ["variable", "mean", "stderr", "sd"], []
    if summary:
        names = [name.removesuffix("_mean") for name in last if name.endswith("_mean")]
        rows = [[name, *(float(last[f"{name}_{column}"]) for column in columns[1:])] for name in names]
    else:
        columns += [f"{quantile:.0%}" for quantile in _QUANTILES]
        for name, variable in last.items():
            if len(values := variable.values[~np.isnan(variable.values)]):
                sd = values.std(ddof=1) if len(values) > 1 else np.nan
                rows.append(
                    [name, values.mean(), sd / len(values) ** 0.5, sd, *np.quantile(values, _QUANTILES)]
                )
    common.print_table(title, columns, rows)
    if "stop_time" in last or "stop_time_mean" in last:
        share = float(last["stopped"] if summary else last["stop_time"].notnull().mean())
        print(f"{share:.2%} of the paths stopped; stop_time describes those.")
