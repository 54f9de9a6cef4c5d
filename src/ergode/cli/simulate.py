"""`ergode simulate`."""

from pathlib import Path
from typing import Any

import click

from ergode.cli import common, printing

_QUANTILES = {"5%": 0.05, "50%": 0.5, "95%": 0.95}


@click.command()
@common.model
@common.to
@common.count("--paths", default=1000, help="How many paths; 1e6 will do.")
@common.points(default=101)
@click.option("--until", help="Stop a path when this holds, or at this state.")
@click.option("--dt", type=float, help="The step; chosen for you if left out.")
@common.method
@common.flag("--summary", help="Keep only means and spreads.")
@click.option("--store", type=Path, metavar="FOLDER", help="Stream the paths to Zarr; resumable.")
@common.settings
@common.seed
@common.threads
@common.scheduler
@common.device
@common.output
def simulate(
    model: Path,
    to: float,
    points: int,
    summary: bool,
    settings: common.Many,
    scheduler: str | None,
    output: common.Output,
    **given: Any,
) -> None:
    """Simulate paths of a model, and summarise them."""
    output.check(model)
    process = common.load_model(model, settings)
    hidden = getattr(process, "hidden", process)
    states = getattr(hidden, "states", None)
    options = common.only_given(keep="summary" if summary else None, **given)
    if states is not None and options.keys() & {"dt", "method"}:
        raise ValueError("A chain is simulated exactly. Leave out --dt and --method.")
    if hidden is not process and options.keys() & {"until", "keep"}:
        raise ValueError("A model with [observe] is simulated in full. Leave out --until and --summary.")
    if states is not None and "until" in options:
        options["until"] = common.states_named([options["until"]], states)
    with common.cluster(scheduler) as executor:
        result = process.simulate(common.even_times(hidden, to, points), executor=executor, **options)
    fields = _described(result.isel(time=-1).load(), states, summary)
    output.deliver(result, fields, lambda: _show(fields), process)


def _described(last: Any, states: Any, summary: bool) -> dict[str, Any]:
    """The settings, and the law at the last time."""
    import numpy as np

    if summary:
        names = [name.removesuffix("_mean") for name in last if name.endswith("_mean")]
        found = {
            name: {each: float(last[f"{name}_{each}"]) for each in ("mean", "stderr", "sd")} for name in names
        }
    else:
        known = {name: each.values[~np.isnan(each.values)] for name, each in last.items()}
        found = {name: _moments(values) for name, values in known.items() if len(values)}
    fields = {**last.attrs, "time": float(last.time), "variables": found}
    if states is not None:  # The mean of positions says nothing about labels.
        del found["state"]
        shares = (
            last["occupancy"].values
            if summary
            else np.bincount(last["state"], None, len(states)) / last["state"].size
        )
        fields |= {"states": states.tolist(), "shares": shares}
    if summary and "stopped" in last:
        fields["stopped"] = float(last["stopped"])
    elif "stop_time" in last:
        fields["stopped"] = float(last["stop_time"].notnull().mean())
    return fields


def _moments(values: Any) -> dict[str, float]:
    import numpy as np

    sd = values.std(ddof=1) if len(values) > 1 else np.nan
    quantiles = zip(_QUANTILES, np.quantile(values, list(_QUANTILES.values())), strict=True)
    return {"mean": values.mean(), "stderr": sd / len(values) ** 0.5, "sd": sd, **dict(quantiles)}


def _show(fields: dict[str, Any]) -> None:
    import pandas as pd

    step = f", dt = {fields['dt']:.3g}" if "dt" in fields else ""
    title = f"{fields['paths']:,} path{'s' * (fields['paths'] > 1)} at t = {fields['time']:g} "
    title += f"(method {fields['method']}{step}, seed {fields['seed']})"
    if "shares" in fields:
        shares = pd.DataFrame({"share": fields["shares"]}, pd.Index(fields["states"], tupleize_cols=False))
        printing.print_frame(title, shares, "state")
        title = "Over the same paths"
    if fields["variables"]:
        printing.print_frame(title, pd.DataFrame(fields["variables"]).T, "variable")
    if "stopped" in fields:
        print(f"{fields['stopped']:.2%} of the paths stopped; stop_time describes those.")
