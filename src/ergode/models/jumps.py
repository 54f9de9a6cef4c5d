"""The classical jump processes. `simulate(..., keep="events")` gives the time of every arrival."""

from collections.abc import Mapping
from typing import Any

from ergode.api.process import Process
from ergode.api.reactions import Rate, reactions
from ergode.checks import whole_number
from ergode.formulas.parameters import Table
from ergode.formulas.parts import Discrete, Jump

__all__ = [
    "birth_death",
    "compound_poisson",
    "hawkes",
    "inhomogeneous_poisson",
    "mmc_queue",
    "poisson",
    "seir",
    "sir",
    "telegraph",
]


def _arrivals(
    rate: Any, params: Mapping[str, Any] | None, state: dict[str, Any], change: dict[str, Any]
) -> Process:
    """A rate that is a number or a table becomes the parameter `rate`, so that it can be varied or fitted."""
    if isinstance(rate, Table) or not (isinstance(rate, str) or callable(rate)):
        rate, params = "rate", {**(params or {}), "rate": rate}
    return Process(state, params, jumps=[Jump(rate, change, name="arrival")])


def poisson(rate: float = 1.0) -> Process:
    """The count `n` of arrivals at a constant rate: Poisson, with mean and variance rate * t."""
    return _arrivals(rate, None, {"n": 0}, {"n": 1})


def inhomogeneous_poisson(rate: Any = "1 + sin(t)", params: Mapping[str, Any] | None = None) -> Process:
    """The count `n` of arrivals at a rate that is a `Table`, or a formula of `t` and the parameters."""
    return _arrivals(rate, params, {"n": 0}, {"n": 1})


def compound_poisson(
    rate: Any = 1.0, size: Any = "Normal(0, 1)", params: Mapping[str, Any] | None = None
) -> Process:
    """The sum `x` of independent sizes, one for each of `n` arrivals. The rate may vary in time."""
    return _arrivals(rate, params, {"x": 0, "n": 0}, {"x": size, "n": 1})


def birth_death(birth: float = 1.0, death: float = 1.0, immigration: float = 0.0, start: Any = 10) -> Process:
    """A population `n` with these rates of birth and death a head, and of immigration in all."""
    params = {"birth": birth, "death": death, "immigration": immigration}
    return reactions({"n -> 2 n": "birth", "n -> 0": "death", "0 -> n": "immigration"}, {"n": start}, params)


def mmc_queue(arrival: float = 0.8, service: float = 1.0, servers: int = 1, start: Any = 0) -> Process:
    """The M/M/c queue: `n` customers in all, of whom `waiting` are not yet being served."""
    return reactions(
        {"0 -> n": "arrival", "n -> 0": Rate("service*min(n, servers)")},
        state={"n": start},
        params={"arrival": arrival, "service": service, "servers": whole_number(servers, "servers")},
        let={"waiting": "max(n - servers, 0)"},
    )


def telegraph(up: float = 1.0, down: float = 1.0, start: Any = 0) -> Process:
    """A switch `x` that goes from 0 to 1 at the rate `up`, and back at the rate `down`."""
    jumps = [Jump("up*(1 - x)", {"x": 1}, name="up"), Jump("down*x", {"x": -1}, name="down")]
    return Process({"x": start}, {"up": up, "down": down}, jumps=jumps, domain={"x": Discrete(0, 1)})


def sir(beta: float = 0.3, gamma: float = 0.1, population: int = 1000, infected: int = 1) -> Process:
    """An epidemic with infections at the rate beta S I / population, and recoveries at gamma I."""
    return reactions(
        {"S + I -> 2 I": "beta/population", "I -> R": "gamma"},
        state={"S": "population - infected", "I": "infected", "R": 0},
        params={"beta": beta, "gamma": gamma, "population": population, "infected": infected},
    )


def seir(
    beta: float = 0.3, sigma: float = 0.2, gamma: float = 0.1, population: int = 1000, infected: int = 1
) -> Process:
    """As `sir`, but the newly infected are exposed, E, and turn infectious at the rate sigma E."""
    return reactions(
        {"S + I -> E + I": "beta/population", "E -> I": "sigma", "I -> R": "gamma"},
        state={"S": "population - infected", "E": 0, "I": "infected", "R": 0},
        params={"beta": beta, "sigma": sigma, "gamma": gamma, "population": population, "infected": infected},
    )


def hawkes(mu: float = 1.0, alpha: float = 0.5, beta: float = 1.0) -> Process:
    """Arrivals `n` that excite more: each adds alpha to the `intensity`, which decays to mu at the rate beta.

    It is stationary if alpha < beta, with the mean intensity mu beta / (beta - alpha).
    """
    return Process(
        state={"n": 0, "intensity": "mu"},
        params={"mu": mu, "alpha": alpha, "beta": beta},
        drift={"intensity": "beta*(mu - intensity)"},
        jumps=[Jump("intensity", {"n": 1, "intensity": "alpha"}, name="arrival")],
    )
