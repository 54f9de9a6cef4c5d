"""The classical diffusions. Each `start` is a number, a distribution or a formula of the parameters."""

from typing import Any

from ergode.api.process import Process
from ergode.formulas.parts import Jump, NonNegative

__all__ = [
    "brownian_bridge",
    "cir",
    "double_well",
    "geometric_brownian",
    "heston",
    "merton",
    "ornstein_uhlenbeck",
    "wiener",
]


def wiener(mu: float = 0.0, sigma: float = 1.0, start: Any = 0.0) -> Process:
    """Brownian motion: dx = mu dt + sigma dW."""
    return Process({"x": start}, {"mu": mu, "sigma": sigma}, drift={"x": "mu"}, noise={"x": "sigma"})


def brownian_bridge(end: float = 0.0, duration: float = 1.0, sigma: float = 1.0, start: Any = 0.0) -> Process:
    """Brownian motion that is known to be at `end` at the time `duration`, where it ends."""
    params = {"end": end, "duration": duration, "sigma": sigma}
    return Process({"x": start}, params, drift={"x": "(end - x)/(duration - t)"}, noise={"x": "sigma"})


def ornstein_uhlenbeck(
    kappa: float = 1.0, theta: float = 0.0, sigma: float = 1.0, start: Any = 0.0
) -> Process:
    """dx = kappa (theta - x) dt + sigma dW. The stationary variance is sigma^2 / (2 kappa)."""
    params = {"kappa": kappa, "theta": theta, "sigma": sigma}
    return Process({"x": start}, params, drift={"x": "kappa*(theta - x)"}, noise={"x": "sigma"})


def geometric_brownian(mu: float = 0.05, sigma: float = 0.2, start: Any = 1.0) -> Process:
    """ds = mu s dt + sigma s dW."""
    return Process({"s": start}, {"mu": mu, "sigma": sigma}, drift={"s": "mu*s"}, noise={"s": "sigma*s"})


def cir(kappa: float = 0.5, theta: float = 0.04, sigma: float = 0.1, start: Any = "theta") -> Process:
    """Cox, Ingersoll and Ross's process: dx = kappa (theta - x) dt + sigma sqrt(x) dW."""
    return Process(
        state={"x": start},
        params={"kappa": kappa, "theta": theta, "sigma": sigma},
        drift={"x": "kappa*(theta - x)"},
        noise={"x": "sigma*sqrt(x)"},
        domain={"x": NonNegative()},
    )


def heston(
    mu: float = 0.05,
    kappa: float = 2.0,
    theta: float = 0.04,
    sigma: float = 0.3,
    rho: float = -0.7,
    start: Any = 1.0,
    variance: Any = "theta",
) -> Process:
    """A price ds = mu s dt + sqrt(v) s dW whose variance `v` is a CIR process, starting at `variance`.

    `rho` is the correlation of the two noises.
    """
    return Process(
        state={"s": start, "v": variance},
        params={"mu": mu, "kappa": kappa, "theta": theta, "sigma": sigma, "rho": rho},
        drift={"s": "mu*s", "v": "kappa*(theta - v)"},
        noise={"s": "sqrt(v)*s", "v": "sigma*sqrt(v)"},
        correlation={("s", "v"): "rho"},
        domain={"v": NonNegative()},
    )


def merton(
    mu: float = 0.05,
    sigma: float = 0.2,
    rate: float = 1.0,
    jump_mean: float = -0.1,
    jump_sd: float = 0.15,
    start: Any = 1.0,
) -> Process:
    """Geometric Brownian motion `s` whose logarithm jumps by `Normal(jump_mean, jump_sd)` at `rate`.

    The drift makes up for the jumps, so that the mean grows at the rate `mu`.
    """
    return Process(
        state={"s": start},
        params={"mu": mu, "sigma": sigma, "rate": rate, "jump_mean": jump_mean, "jump_sd": jump_sd},
        drift={"s": "(mu - rate*(exp(jump_mean + jump_sd^2/2) - 1))*s"},
        noise={"s": "sigma*s"},
        jumps=[Jump("rate", {"s": "s*(exp(Normal(jump_mean, jump_sd)) - 1)"})],
    )


def double_well(barrier: float = 0.25, sigma: float = 0.7, start: Any = -1.0) -> Process:
    """Motion in the potential barrier (x^2 - 1)^2. With the default barrier, the drift is x - x^3."""
    params = {"barrier": barrier, "sigma": sigma}
    return Process({"x": start}, params, drift={"x": "4*barrier*(x - x^3)"}, noise={"x": "sigma"})
