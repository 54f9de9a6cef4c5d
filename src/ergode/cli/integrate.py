"""`ergode integrate`."""

from typing import Any

import click

import ergode
from ergode.cli import common

_RANGE_FORM = "NAME=LOW:HIGH, such as x=0:1 or x=0:inf, or NAME[SIZE]=LOW:HIGH for a vector"


@click.command(context_settings=common.FORMULA_FIRST)
@click.argument("formula")
@common.many("--over", "--bounds", metavar="RANGE", required=True, help=f"{_RANGE_FORM}; may be repeated.")
@click.option("--where", help="Count only the points that meet this condition.")
@click.option("--atol", type=float, help="The absolute tolerance.")
@click.option("--rtol", type=float, help="The relative tolerance; 0.001 by default.")
@common.count("--evaluations", help="The budget; 1e6 will do.")
@click.option("--method", default="auto", help="auto, vegas, sobol, stratified or plain.")
@common.many("--proposal", metavar="NAME=LAW", help="Importance sampling, as in 'x=Normal(4, 1)'.")
@common.flag("--log", help="The formula and the result are logarithms.")
@common.settings
@common.seed
@common.threads
@common.scheduler
@common.device
@common.output
def integrate(
    formula: str,
    over: common.Many,
    proposal: common.Many,
    settings: common.Many,
    scheduler: str | None,
    output: common.Output,
    **options: Any,
) -> None:
    """Integrate a formula, such as 'exp(-x^2)', to a tolerance."""
    output.check()
    with common.cluster(scheduler) as executor:
        estimate = ergode.integrate(
            formula,
            _bounds(over),
            params=common.numbers(settings, "--set"),
            proposal=common.assignments(proposal, "--proposal", "NAME=LAW, such as 'x=Normal(4, 1)'") or None,
            executor=executor,
            **options,
        )
    output.deliver(
        estimate,
        _fields(estimate) if output.as_json else {},
        lambda: print(f"{estimate}\n{estimate.account}, seed {estimate.seed}"),
    )
    if not estimate.converged:
        raise common.Exit(common.DOUBTFUL)


def _bounds(over: common.Many) -> dict[str, Any]:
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
