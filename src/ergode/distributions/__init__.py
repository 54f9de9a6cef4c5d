"""Probability laws that work alone, in formulas and in kernels."""

from ergode.distributions.base import Distribution
from ergode.distributions.continuous import (
    Beta,
    Exponential,
    Gamma,
    LogNormal,
    Normal,
    Rayleigh,
    StudentT,
    Uniform,
)
from ergode.distributions.counts import Bernoulli, Binomial, Geometric, NegativeBinomial, Poisson
from ergode.distributions.draws import distribution_of, realize

__all__ = [
    "BY_NAME",
    "Bernoulli",
    "Beta",
    "Binomial",
    "Distribution",
    "Exponential",
    "Gamma",
    "Geometric",
    "LogNormal",
    "NegativeBinomial",
    "Normal",
    "Poisson",
    "Rayleigh",
    "StudentT",
    "Uniform",
    "distribution_of",
    "realize",
]

BY_NAME: dict[str, type[Distribution]] = {
    name: family
    for name in __all__
    if isinstance(family := globals().get(name), type) and family is not Distribution
}
