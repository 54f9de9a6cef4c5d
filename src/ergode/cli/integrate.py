"""`ergode integrate`."""

from collections.abc import Iterable
from typing import Annotated, Any

import typer

import ergode
from ergode.cli import common

_RANGE_FORM = "NAME=LOW:HIGH, such as x=0:1 or x=0:inf, or NAME[SIZE]=LOW:HIGH for a vector"


def integrate(
    formula: Annotated[str, typer.Argument(help="Such as 'exp(-x^2)'.")],
    over: Annotated[
        list[str],
        typer.Option("--over", "--bounds", metavar="RANGE", help=f"{_RANGE_FORM}; may be repeated."),
    ],
    output: common.Output,
    where: Annotated[str | None, typer.Option(help="Count only the points that meet this condition.")] = None,
    atol: Annotated[float | None, typer.Option(help="The absolute tolerance.")] = None,
    rtol: Annotated[float | None, typer.Option(help="The relative tolerance; 0.001 by default.")] = None,
    evaluations: Annotated[int | None, common.count_option("The budget; 1e6 will do.")] = None,
    method: Annotated[str, typer.Option(help="auto, vegas, sobol, stratified or plain.")] = "auto",
    proposal: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME=LAW", help="Importance sampling, as in 'x=Normal(4, 1)'."),
    ] = None,
    log: Annotated[bool, typer.Option("--log", help="The formula and the result are logarithms.")] = False,
    settings: common.Settings = None,
    seed: common.SeedOption = None,
    threads: common.Threads = None,
    scheduler: common.Scheduler = None,
    device: common.Device = "cpu",
) -> None:
    """Integrate a formula, to a tolerance."""
    output.check()
    with common.placement(scheduler, device) as placed:
        estimate = ergode.integrate(
            formula,
            _bounds(over),
            where=where,
            params=common.numbers(settings, "--set"),
            atol=atol,
            rtol=rtol,
            evaluations=evaluations,
            method=method,
            proposal=common.assignments(proposal, "--proposal", "NAME=LAW, such as 'x=Normal(4, 1)'") or None,
            log=log,
            rng=seed,
            threads=threads,
            **placed,
        )
    output.deliver(
        estimate,
        _fields(estimate) if output.as_json else {},
        lambda: print(f"{estimate}\n{estimate.account}, seed {estimate.seed}"),
    )
    if not estimate.converged:
        raise typer.Exit(common.DOUBTFUL)


def _bounds(over: Iterable[str]) -> dict[str, Any]:
    ranges = [_range(*each) for each in common.assignments(over, "--over", _RANGE_FORM).items()]
    if len(dict(ranges)) < len(ranges):
        raise ValueError("--over names one variable twice.")
    return dict(ranges)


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


def _fields(estimate: Any) -> dict[str, Any]:
    import numpy as np

    def finite(numbers: Any) -> Any:  # JSON has no infinity.
        return np.where(np.isfinite(numbers), np.asarray(numbers, object), None).tolist()  # type: ignore[call-overload]

    numbers = {"value": estimate.value, "stderr": estimate.stderr, "interval": estimate.interval()}
    names = ("evaluations", "method", "stopped", "converged", "seed", "notes")
    return {name: finite(each) for name, each in numbers.items()} | {
        name: getattr(estimate, name) for name in names
    }
