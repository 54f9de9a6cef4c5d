"""`ergode filter` and `ergode fit`: a model file and a data file."""

import re
from pathlib import Path
from typing import Any

import click

import ergode
from ergode.cli import common, observations, printing

_model_and_data = common.together(
    common.model,
    click.argument("data", type=Path),
    common.count("--particles", help="How many; an exact method is used if there is one."),
    common.method,
    click.option("--dt", type=float, help="The step between observations of a hidden diffusion."),
    common.settings,
    common.seed,
    common.threads,
    observations.columns,
    common.output,
    common.style,
)

_ROWS_SHOWN = 12


@click.command()
@common.flag("--smooth", help="Use all the data at every time.")
@common.positive("--forecast", metavar="ROWS", help="Look this far ahead.")
@_model_and_data
def filter(
    model: Path,
    data: Path,
    smooth: bool,
    forecast: int | None,
    settings: common.Many,
    columns: observations.Columns,
    output: common.Output,
    style: common.TableOptions,
    **given: Any,
) -> None:
    """Estimate the hidden state behind noisy data."""
    output.check(model, data)
    space = common.load_model(model, settings)
    if not hasattr(space, "observed"):
        raise ValueError(
            f'{model.name} does not say what is observed. Add [observe], with y = "Normal(x, 1)" or the like.'
        )
    if smooth and forecast:
        raise ValueError("Choose either --smooth or --forecast.")
    table, clock = columns.series(space, data, style)
    options = common.only_given(**given) | clock
    if forecast:
        times, labels = observations.later_rows(space, table.index, forecast, clock)
        result = space.forecast(table, times, **options).assign_coords(time=labels.to_numpy())
    else:
        result = (space.smooth if smooth else space.filter)(table, **options)
    title = "Forecast" if forecast else "Smoothed state" if smooth else "Filtered state"
    # What only serves to continue the filter, such as its last particles, would clutter a table.
    course = result[[name for name, each in result.items() if "time" in each.dims or not each.ndim]]
    fields = course.attrs | {name: each.values for name, each in course.variables.items()}
    saved = result if output.out and output.out.suffix.lower() == ".nc" else course
    output.deliver(
        saved, fields, lambda: _show_states(title, course), space, result, data=table[list(space.observed)]
    )
    if result["log_likelihood"] == -float("inf"):
        raise common.Exit(common.DOUBTFUL)


def _settings(attrs: dict[str, Any]) -> str:
    shown = ", ".join(f"{name} {attrs[name]}" for name in ("method", "particles", "seed") if name in attrs)
    return f" ({shown})" if shown else ""


def _show_states(title: str, result: Any) -> None:
    import pandas as pd

    columns = {name: each.values for name, each in result.items() if each.dims == ("time",)}
    if "probability" in result:
        columns |= {f"P({state})": each for state, each in result["probability"].to_pandas().items()}
    table = pd.DataFrame(columns, result.get_index("time")).drop(
        columns="row_log_likelihood", errors="ignore"
    )
    if "particles" not in result.attrs:
        table = table.drop(columns="ess", errors="ignore")
    print(f"Log-likelihood {float(result['log_likelihood']):.7g}{_settings(result.attrs)}\n")
    printing.print_frame(title, table, most=_ROWS_SHOWN)


@click.command()
@common.many("--free", metavar="NAME,...", help="What to estimate; else all.")
@common.bounds
@common.many("--prior", "--priors", metavar="NAME=LAW", help="Such as 'sd=Exponential(1)', for a posterior.")
@common.column("--subject", help="For a chain: tells sequences apart.")
@common.many("--exact", metavar="STATE", help="For a chain: entry is timed exactly.")
@_model_and_data
def fit(
    model: Path,
    data: Path,
    settings: common.Many,
    rng: int | None,
    columns: observations.Columns,
    output: common.Output,
    style: common.TableOptions,
    **given: Any,
) -> None:
    """Estimate a model's parameters from data. With --out NAME.toml, save the fitted model."""
    output.check(model, data, model_file=True)
    start = common.load_model(model, settings)
    if common.is_chain(start) and common.is_discrete(start):
        raise ValueError("A chain in discrete time needs no model file. Use: ergode fit-chain")
    _refuse_unused(start, common.only_given(**given))
    if common.is_chain(start):
        table, names = columns.panel(start, data, style, given["subject"])
        exact = common.states_named(given["exact"], start.states)
        result = start.fit(table, **names, **common.only_given(exact=exact))
    else:
        table, clock = columns.series(start, data, style)
        given["free"], given["bounds"] = (
            common.states_named(given["free"], ()),
            common.ranges(given["bounds"]),
        )
        given["priors"] = _priors(given.pop("prior"))
        result = start.fit(table, **common.only_given(rng=rng, **given), **clock)
    measures = {name: getattr(result, name) for name in ("log_likelihood", "aic", "bic", "observations")}
    estimates = {_name(label): row for label, row in result.params.to_dict("index").items()}
    title = f"{result.observations:,} observations: log-likelihood {result.log_likelihood:.7g}, "
    title += f"AIC {result.aic:.7g}{_settings(result.attrs)}"
    fields = {**result.attrs, **measures, "params": estimates}
    output.deliver(result, fields, lambda: printing.print_frame(title, result.params), result.model)
    if not result.attrs.get("converged", True):
        raise common.Exit(common.DOUBTFUL)


def _refuse_unused(model: Any, given: dict[str, Any]) -> None:
    if common.is_chain(model):
        allowed = {"subject", "exact"}
    else:
        allowed = {"free", "bounds", "method"}
        allowed |= {"prior", "particles", "dt", "threads"} if hasattr(model, "observed") else set()
    for option in sorted(given.keys() - allowed):
        raise ValueError(f"--{option} does not apply to a {type(model).__name__}. Leave it out.")


def _name(label: Any) -> str:
    return " -> ".join(map(str, label)) if isinstance(label, tuple) else str(label)


def _priors(given: common.Many) -> dict[str, Any]:
    form, priors = "NAME=LAW, such as 'sd=Exponential(1)' or 'mu=Normal(0, 10)'", {}
    for name, text in common.assignments(given, "--prior", form).items():
        family, _, arguments = text.removesuffix(")").partition("(")
        law = getattr(ergode, family) if family in dir(ergode) and re.match("[A-Z]", family) else None
        try:
            numbers = [float(each) for each in arguments.split(",") if each.strip()]
            if not (isinstance(law, type) and issubclass(law, ergode.Distribution)):
                raise TypeError
            priors[name] = law(*numbers)
        except (TypeError, ValueError):
            raise ValueError(f"--prior takes {form}, with valid numbers, not '{name}={text}'.") from None
    return priors
