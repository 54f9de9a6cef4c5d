"""Probability laws that work alone, in formulas and in kernels."""

from ergode.distributions.base import Distribution
from ergode.distributions.choices import Categorical, Mixture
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
from ergode.distributions.truncated import Truncated

__all__ = [
    "BY_NAME",
    "Bernoulli",
    "Beta",
    "Binomial",
    "Categorical",
    "Distribution",
    "Exponential",
    "Gamma",
    "Geometric",
    "LogNormal",
    "Mixture",
    "NegativeBinomial",
    "Normal",
    "Poisson",
    "Rayleigh",
    "StudentT",
    "Truncated",
    "Uniform",
    "distribution_of",
    "realize",
]

BY_NAME: dict[str, type[Distribution]] = {
    name: family
    for name in __all__
    if isinstance(family := globals().get(name), type) and family is not Distribution
}
