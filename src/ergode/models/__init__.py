"""A catalogue of classical processes. Each function returns an ordinary model."""

from typing import Any

from ergode.models.diffusions import (
    brownian_bridge,
    cir,
    double_well,
    geometric_brownian,
    heston,
    merton,
    ornstein_uhlenbeck,
    wiener,
)
from ergode.models.jumps import (
    birth_death,
    compound_poisson,
    hawkes,
    inhomogeneous_poisson,
    mmc_queue,
    poisson,
    seir,
    sir,
    telegraph,
)
from ergode.models.state_spaces import gaussian_hmm, linear_gaussian, local_level, stochastic_volatility
from ergode.models.walks import (
    autoregressive,
    bernoulli_process,
    biased_walk,
    gaussian_walk,
    lattice_walk,
    persistent_walk,
)

__all__ = [
    "autoregressive",
    "bernoulli_process",
    "biased_walk",
    "birth_death",
    "brownian_bridge",
    "cir",
    "compound_poisson",
    "double_well",
    "gaussian_hmm",
    "gaussian_walk",
    "geometric_brownian",
    "hawkes",
    "heston",
    "inhomogeneous_poisson",
    "lattice_walk",
    "linear_gaussian",
    "local_level",
    "merton",
    "mmc_queue",
    "ornstein_uhlenbeck",
    "persistent_walk",
    "poisson",
    "seir",
    "sir",
    "stochastic_volatility",
    "telegraph",
    "wiener",
]

CATALOGUE: dict[str, Any] = {name: globals()[name] for name in __all__}
