"""`ergode sample`."""

import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

import click

import ergode
from ergode.cli import common, printing


@click.command(context_settings=common.FORMULA_FIRST)
@click.argument("log_density")
@common.many(
    "--start", metavar="NAME=VALUE", required=True, help="An unknown, such as x=0 or z[8]=0; may be repeated."
)
@common.bounds
@click.option("--data", type=Path, help="A table or a JSON object, whose names it may use.")
@common.many("--let", metavar="NAME=FORMULA", help="A named value.")
@common.many("--discrete", metavar="NAME", help="A whole-number unknown.")
@click.option("--method", help="metropolis, jumping, slice, nuts or tempering; chosen if left out.")
@common.count("--draws", help="For each chain; until converged if left out.")
@common.count("--warmup", help="Sweeps for tuning; as needed if left out.")
@common.count("--chains", help="How many chains.")
@common.settings
@common.seed
@common.threads
@common.scheduler
@common.output
@common.style
def sample(
    log_density: str,
    start: common.Many,
    bounds: common.Many,
    data: Path | None,
    let: common.Many,
    settings: common.Many,
    scheduler: str | None,
    output: common.Output,
    style: common.TableOptions,
    **options: Any,
) -> None:
    """Draw from a log density, such as '-x^2/2', by MCMC."""
    output.check(data)
    starts, named = _starts(start), common.assignments(let, "--let", "NAME=FORMULA, such as 'sd=exp(s)'")
    constants = common.numbers(settings, "--set")
    # A name before a bracket is a function, and one after a point is a method.
    words = re.findall(r"(?<![\w.])[^\W\d]\w*\b(?!\s*\()", " ".join([log_density, *named.values()]))
    wanted = set(words) - {*starts, *named, *constants}
    with common.cluster(scheduler) as executor:
        result = ergode.sample(
            log_density,
            starts,
            data=(_data(data, wanted, style) if data else {}) | constants,
            bounds=common.ranges(bounds),
            let=named,
            executor=executor,
            **options,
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
        raise common.Exit(common.DOUBTFUL)


def _starts(given: common.Many) -> dict[str, Any]:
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
