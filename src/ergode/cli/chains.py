"""`ergode fit-chain` and `ergode chain`."""

import dataclasses
import re
from pathlib import Path
from typing import Any

import click

import ergode
from ergode.cli import common, printing

_absorbing = common.many("--absorbing", metavar="STATE", help="A state that is never left; may be repeated.")

_MOST_STATES_IN_A_MATRIX = 14
_MOST_LISTED = 10
# Rows of a published table miss 1 by about this much. A misprint misses it by more.
_ROUNDING = 0.0021


@click.command()
@click.argument("file", type=Path)
@common.column("--column", "--state", help="The column of states.")
@common.column("--subject", help="Tells sequences apart.")
@common.column("--time", help="Puts the rows in order.")
@common.positive("--order", default=1, help="How many past states the next depends on.")
@click.option("--prior", default=0.0, help="Imaginary counts added to every transition.")
@_absorbing
@common.output
@common.style
def fit_chain(
    file: Path,
    column: str | None,
    subject: str | None,
    time: str | None,
    absorbing: common.Many,
    output: common.Output,
    style: common.TableOptions,
    **options: Any,
) -> None:
    """Fit a Markov chain to observed states.

    FILE has a row for each observation. With --out NAME.toml, save the chain as a model.
    """
    import pandas as pd

    output.check(file, model_file=True)
    sheet = style.open(file, [column, subject, time])
    column = column or _state_column(sheet, subject, time)
    table = pd.DataFrame({column: (observed := _states(sheet, column))}, sheet.rows)
    if subject:
        (table[subject],) = sheet.labels(subject)
    if time:
        table[time] = sheet.times(time)
    closed = common.states_named(absorbing, observed.categories) or None
    fit = ergode.MarkovChain.fit(table, absorbing=closed, subject=subject, time=time, state=column, **options)
    fields = _fit_fields(fit) if output.as_json else {}
    output.deliver(fit, fields, lambda: _show_fit(fit, column), fit.model)


def _state_column(sheet: Any, *taken: str | None) -> str:
    used = [sheet.place(name) for name in taken if name]
    others = [name for place, name in enumerate(sheet.names) if place not in used]
    if len(others) != 1 and "state" not in sheet:
        raise ValueError(f"Say with --column which holds the states in {sheet.source}: {', '.join(others)}.")
    return others[0] if len(others) == 1 else "state"


def _states(sheet: Any, column: str) -> Any:
    """Among names, NA is one more. Among numbers it is a gap, as in any other column."""
    from ergode.errors import warn
    from ergode.files.tables_values import GAPS

    (observed,) = sheet.labels(column)
    texts = observed.categories.astype(str)
    is_gap = texts.str.lower().isin(set(GAPS) - {"none"}) | texts.str.fullmatch(r"#[A-Z/0]+[!?]")
    if (
        not is_gap.any()
        or is_gap.all()
        or not texts[~is_gap].str.fullmatch(r"-?(0|[1-9]\d*)([.,]\d+)?").all()
    ):
        return observed
    warn(f"{texts[is_gap][0]!r} among numbers is taken for a gap. If it is a state, rename it.")
    style = dataclasses.replace(sheet.style, missing=[*sheet.style.missing, *texts[is_gap]])
    return dataclasses.replace(sheet, style=style).labels(column)[0]


def _fit_fields(fit: Any) -> dict[str, Any]:
    from ergode.chains.matrices import as_dense

    model = fit.model
    return {
        "states": model.states.tolist(),
        "matrix": model.to_frame().to_numpy(),
        "counts": as_dense(fit.counts).astype(int),
        "stationary": model.stationary().values if len(model.closed_classes()) == 1 else None,
        "order": fit.attrs["order"],
        "transitions": fit.observations,
        "log_likelihood": fit.log_likelihood,
        "aic": fit.aic,
        "estimates": fit.params.reset_index().to_dict("records"),
    }


def _show_fit(fit: Any, column: str) -> None:
    model = fit.model
    print(
        f"Column {column!r} has {len(model.states):,} states and {fit.observations:,} transitions: "
        f"log-likelihood {fit.log_likelihood:.7g}, AIC {fit.aic:.7g}\n"
    )
    if len(model.states) <= _MOST_STATES_IN_A_MATRIX:
        printing.print_frame("Transition matrix", model.to_frame(), "from \\ to")
    printing.print_frame("Estimates, with 95% intervals", fit.params)
    if len(model.closed_classes()) == 1:
        printing.print_frame("Stationary law", model.stationary().to_pandas().to_frame())


@click.command()
@click.argument("matrix", type=Path)
@common.flag("--rates", help="The entries are rates, in continuous time.")
@common.flag("--normalize", help="Rescale each row to sum to 1.")
@common.flag("--transpose", help="Columns are where a step starts.")
@_absorbing
@common.many("--where", metavar="COLUMN=VALUE", help="Choose one of several matrices.")
@common.output
@common.style
def chain(
    matrix: Path,
    rates: bool,
    normalize: bool,
    transpose: bool,
    absorbing: common.Many,
    where: common.Many,
    output: common.Output,
    style: common.TableOptions,
) -> None:
    """A chain's classes, stationary laws and absorption.

    MATRIX is a table with a row for each state, or a model file. With --out NAME.toml, save it as a model.
    """
    from ergode.files.tables_matrix import matrix_of, split_matrix

    output.check(matrix, model_file=True)
    if matrix.suffix.lower() == ".toml":
        model = common.load_model(matrix)
        if not hasattr(model, "classes") or rates or normalize or transpose or absorbing or where:
            raise ValueError(f"{matrix.name} must hold a [chain], and takes none of the options for a table.")
    else:
        sheet = style.open(matrix, split=split_matrix)
        for name, value in common.assignments(where, "--where", "COLUMN=VALUE, such as years=5").items():
            sheet = sheet.where(name, value)
        table = matrix_of(sheet)
        model = _chain_from(table.T if transpose else table, rates, normalize, absorbing)
    result = model.stationary_laws().to_dataset(name="stationary")
    if model.transient_states():
        result = result.assign(model.absorption())
    fields = _chain_fields(model, result) if output.as_json else {}
    output.deliver(result, fields, lambda: _show_chain(model, result), model, drawn=model)


def _chain_from(table: Any, rates: bool, normalize: bool, absorbing: common.Many) -> Any:
    import numpy as np

    from ergode.errors import warn

    closed, values = common.states_named(absorbing, table.columns), table.to_numpy()
    negative_diagonal = values.diagonal().min() < 0 and values.diagonal().max() <= 0
    try:
        if rates or negative_diagonal:
            if normalize:
                raise ValueError("Rates cannot be rescaled. Leave out --normalize.")
            kept = table.drop(closed, errors="ignore")
            return ergode.ContinuousChain(kept.reindex([*kept.index, *closed], fill_value=0.0))
        sums = values[~table.index.isin(closed)].sum(axis=1)
        near = {whole: np.abs(sums / whole - 1).max(initial=0) for whole in (1, 100)}
        rescaled = not normalize and (1e-6 < near[1] < _ROUNDING or near[100] < _ROUNDING < near[1])
        model = ergode.MarkovChain(table, absorbing=closed or None, normalize=normalize or rescaled)
    except ergode.ModelError as error:
        message = re.sub(r"Pass (matrix|rates)\.T", "Give --transpose", str(error))
        raise ergode.ModelError(message.replace("use MarkovChain", "leave out --rates")) from None
    if rescaled:
        warn(f"The rows sum to between {sums.min():.6g} and {sums.max():.6g}, and were rescaled to sum to 1.")
    return model


def _chain_fields(model: Any, result: Any) -> dict[str, Any]:
    laws, discrete = result["stationary"].values, isinstance(model, ergode.MarkovChain)
    absorption = {name: result[name].values for name in ("end", "probability", "mean_time") if name in result}
    return {
        "states": model.states.tolist(),
        "matrix" if discrete else "rates": model.to_frame().to_numpy(),
        "classes": model.classes(),
        "closed_classes": model.closed_classes(),
        "absorbing": model.absorbing_states(),
        "period": model.period() if discrete else None,
        "stationary": laws[0] if len(laws) == 1 else None,
        "stationary_laws": laws,
        "absorption": absorption or None,
    }


def _show_chain(model: Any, result: Any) -> None:
    import pandas as pd

    closed, transient = {each[0] for each in model.closed_classes()}, model.transient_states()
    discrete = isinstance(model, ergode.MarkovChain)
    title = f"{len(model.states):,} states in " + (
        f"discrete time, period {model.period()}" if discrete else "continuous time"
    )
    classes = [
        (
            "transient" if members[0] not in closed else "closed" if len(members) > 1 else "absorbing",
            ", ".join(map(str, members[:_MOST_LISTED]))
            + f", ... ({len(members):,})" * (len(members) > _MOST_LISTED),
        )
        for members in model.classes()
    ]
    printing.print_frame(
        title, pd.DataFrame(classes, pd.RangeIndex(1, len(classes) + 1), ["kind", "states"]), "class"
    )
    laws = result["stationary"].sum("law").to_pandas().to_frame("probability").drop(transient)
    title = (
        "Stationary law"
        if len(closed) == 1
        else f"Stationary laws, one within each of {len(closed):,} closed classes"
    )
    printing.print_frame(title, laws, "state")
    if transient:
        ends = (
            result["probability"]
            .to_pandas()
            .iloc[:, :_MOST_STATES_IN_A_MATRIX]
            .rename(columns="ends in {}".format)
        )
        ends["mean steps" if discrete else "mean time"] = result["mean_time"].values
        printing.print_frame(
            "Absorption; a class is named by its first state", ends[ends.index.isin(transient)], "from"
        )
