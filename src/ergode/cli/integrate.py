"""`ergode integrate`."""

from collections.abc import Iterable
from typing import Annotated, Any

import typer

from ergode.cli import common

_RANGE_FORM = "NAME=LOW:HIGH, such as x=0:1 or x=0:inf, or NAME[SIZE]=LOW:HIGH for a vector"
# The exit status after a result that missed its tolerance, or whose error bar is in doubt.
_DOUBTFUL = 3


def integrate(
    formula: Annotated[
        str, typer.Argument(help="Such as 'exp(-x^2)'. Put -- before one that starts with -.")
    ],
    over: Annotated[list[str], typer.Option(metavar="RANGE", help=f"{_RANGE_FORM}; may be repeated.")],
    where: Annotated[str | None, typer.Option(help="Count only the points that meet this condition.")] = None,
    atol: Annotated[float | None, typer.Option(help="The absolute tolerance.")] = None,
    rtol: Annotated[float | None, typer.Option(help="The relative tolerance; 0.001 by default.")] = None,
    evaluations: Annotated[
        float | None, typer.Option(metavar="INTEGER", help="The budget; 1e6 will do.")
    ] = None,
    method: Annotated[str, typer.Option(help="auto, vegas, sobol, stratified or plain.")] = "auto",
    proposal: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME=LAW", help="Importance sampling, as in 'x=Normal(4, 1)'."),
    ] = None,
    log: Annotated[bool, typer.Option("--log", help="The formula and the result are logarithms.")] = False,
    settings: common.Settings = None,
    seed: common.SeedOption = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    threads: common.Threads = None,
    scheduler: common.Scheduler = None,
    device: common.Device = "cpu",
) -> None:
    """Integrate a formula, to a tolerance."""
    import ergode

    with common.placement(scheduler, device) as placed:
        estimate = ergode.integrate(
            formula,
            dict(_range(name, text) for name, text in _assignments(over, "--over", _RANGE_FORM).items()),
            where=where,
            params=_parameters(settings),
            atol=atol,
            rtol=rtol,
            evaluations=evaluations,  # type: ignore[arg-type]
            method=method,
            proposal=_assignments(proposal, "--proposal", "NAME=LAW, such as 'x=Normal(4, 1)'") or None,
            log=log,
            rng=seed,
            threads=threads,
            **placed,
        )
    print(_as_json(estimate) if as_json else f"{estimate}\n{estimate.account}, seed {estimate.seed}")
    if not estimate.converged:
        raise typer.Exit(_DOUBTFUL)


def _assignments(given: Iterable[str] | None, option: str, form: str) -> dict[str, str]:
    found: dict[str, str] = {}
    for each in given or ():
        name, _, text = (part.strip() for part in each.partition("="))
        if not (name and text):
            raise ValueError(f"{option} takes {form}, not {each!r}.")
        if any(name.partition("[")[0] == other.partition("[")[0] for other in found):
            raise ValueError(f"{option} names {name!r} twice.")
        found[name] = text
    return found


def _parameters(settings: Iterable[str] | None) -> dict[str, float]:
    given = _assignments(settings, "--set", "NAME=NUMBER, such as r=2")
    for name, text in given.items():
        if isinstance(_number(text), str):
            raise ValueError(f"--set takes NAME=NUMBER, such as r=2, not '{name}={text}'.")
    return {name: float(text) for name, text in given.items()}


def _number(text: str) -> float | str:
    """A number, or else the text, as a formula such as 2*pi."""
    try:
        return float(text)
    except ValueError:
        return text


def _range(given: str, text: str) -> tuple[str, Any]:
    name, bracket, size = given.removesuffix("]").partition("[")
    ends = tuple(map(_number, text.split(":")))
    if len(ends) != 2 or "" in ends or (bracket and not (size.isdecimal() and 0 < int(size) < 10**4)):
        raise ValueError(f"--over takes {_RANGE_FORM}, not '{given}={text}'.")
    return name, [ends] * int(size) if bracket else ends


def _as_json(estimate: Any) -> str:
    import json

    import numpy as np

    def finite(numbers: Any) -> Any:  # JSON has no infinity.
        return np.where(np.isfinite(numbers), np.asarray(numbers, object), None).tolist()  # type: ignore[call-overload]

    numbers = {"value": estimate.value, "stderr": estimate.stderr, "interval": estimate.interval()}
    names = ("evaluations", "method", "stopped", "converged", "seed", "notes")
    fields = {name: finite(each) for name, each in numbers.items()} | {
        name: getattr(estimate, name) for name in names
    }
    return json.dumps(fields, indent=2)
