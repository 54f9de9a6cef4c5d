"""`ergode sample`."""

import re
from collections.abc import Collection
from pathlib import Path
from typing import Annotated, Any

import typer

import ergode
from ergode.cli import common, printing


def sample(
    log_density: Annotated[
        str, typer.Argument(metavar="LOG_DENSITY", help="Such as '-x^2/2'; any constant may be left out.")
    ],
    start: Annotated[
        list[str],
        typer.Option(metavar="NAME=VALUE", help="An unknown, such as x=0 or z[8]=0; may be repeated."),
    ],
    bounds: common.Bounds = None,
    data: Annotated[
        Path | None, typer.Option(help="A table or a JSON object, whose names it may use.")
    ] = None,
    let: Annotated[list[str] | None, typer.Option(metavar="NAME=FORMULA", help="A named value.")] = None,
    discrete: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="A whole-number unknown.")
    ] = None,
    method: Annotated[
        str | None, typer.Option(help="metropolis, jumping, slice, nuts or tempering; chosen if left out.")
    ] = None,
    draws: Annotated[int | None, common.count_option("For each chain; until converged if left out.")] = None,
    warmup: Annotated[int | None, common.count_option("Sweeps for tuning; as needed if left out.")] = None,
    chains: Annotated[int | None, common.count_option("How many chains.")] = None,
    settings: common.Settings = None,
    seed: common.SeedOption = None,
    threads: common.Threads = None,
    scheduler: common.Scheduler = None,
    *,
    output: common.Output,
    style: common.TableOptions,
) -> None:
    """Draw from a log density by Markov chain Monte Carlo."""
    output.check(data)
    starts, named = _starts(start), common.assignments(let, "--let", "NAME=FORMULA, such as 'sd=exp(s)'")
    constants = common.numbers(settings, "--set")
    # A name before a bracket is a function, and one after a point is a method.
    words = re.findall(r"(?<![\w.])[^\W\d]\w*\b(?!\s*\()", " ".join([log_density, *named.values()]))
    wanted = set(words) - {*starts, *named, *constants}
    with common.placement(scheduler) as placed:
        result = ergode.sample(
            log_density,
            starts,
            data=(_data(data, wanted, style) if data else {}) | constants,
            bounds=common.ranges(bounds),
            let=named,
            discrete=discrete or (),
            method=method,
            draws=draws,
            warmup=warmup,
            chains=chains,
            rng=seed,
            threads=threads,
            **placed,
        )
    summary, sizes = ergode.diagnostics.summary(result), dict(result["posterior"].sizes)
    fields: dict[Any, Any] = {
        **result.attrs,
        "chains": sizes["chain"],
        "draws": sizes["draw"],
        "summary": summary.to_dict("index"),
    }
    how = f"method {result.attrs['method']}, seed {result.attrs['seed']}"
    title = f"{sizes['chain']} chains of {sizes['draw']:,} draws ({how})"
    output.deliver(result, fields, lambda: printing.print_frame(title, summary))
    if not result.attrs.get("converged", True):
        raise typer.Exit(common.DOUBTFUL)


def _starts(given: list[str]) -> dict[str, Any]:
    import numpy as np

    starts: dict[str, Any] = {}
    for name, value in common.numbers(given, "--start").items():
        sized = re.fullmatch(r"(\w+)\[([1-9]\d{0,6})\]", name)
        starts |= {sized[1]: np.full(int(sized[2]), value)} if sized else {name: value}
    return starts


def _data(path: Path, wanted: Collection[str], style: common.TableOptions) -> dict[str, Any]:
    import json

    from ergode.files.text import read_text

    if path.suffix.lower() != ".json":
        sheet = style.open(path, wanted)
        return {name: sheet.numbers(name, gaps=False) for name in sorted(wanted) if name in sheet}
    try:
        given = json.loads(read_text(path, style.encoding))
    except ValueError as error:
        raise ValueError(f"{path.name} is not JSON: {error}") from None
    if not isinstance(given, dict):
        raise ValueError(f'{path.name} must map names to numbers and lists, as in {{"y": [1, 2]}}.')
    return {name: value for name, value in given.items() if name in wanted}
