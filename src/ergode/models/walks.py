"""Random walks and other classical processes in discrete time."""

from typing import Any, Self

import numpy as np

from ergode.api.discrete import DiscreteProcess
from ergode.checks import whole_number
from ergode.errors import ModelError

__all__ = [
    "autoregressive",
    "bernoulli_process",
    "biased_walk",
    "gaussian_walk",
    "lattice_walk",
    "persistent_walk",
]


def _axes(dim: int) -> list[str]:
    dim = whole_number(dim, "dim")
    return list("xyz"[:dim]) if dim <= 3 else [f"x{axis}" for axis in range(1, dim + 1)]


def _lattice_steps(axes: list[str]) -> dict[str, str]:
    step = "{} + (1 if move == {} else -1 if move == {} else 0)"
    return {name: step.format(name, 2 * axis, 2 * axis + 1) for axis, name in enumerate(axes)}


def lattice_walk(dim: int = 1) -> DiscreteProcess:
    """The simple walk from the origin: each step goes to one of the 2 `dim` neighbours, all equally likely.

    The variables are `x`, `y` and `z`, or `x1`, `x2`, ... beyond three dimensions.
    """
    axes = _axes(dim)
    if len(axes) == 1:
        return DiscreteProcess({"x": 0}, {"x": "x + (2*Bernoulli(0.5) - 1)"})
    return DiscreteProcess(
        dict.fromkeys(axes, 0), _lattice_steps(axes), let={"move": f"floor(Uniform(0, {2 * len(axes)}))"}
    )


def biased_walk(p: Any = 0.6) -> DiscreteProcess:
    """A walk on a line that steps up with probability `p`, and otherwise down.

    For a lattice, give the probabilities of the moves +x, -x, +y, -y, ..., which sum to 1.
    """
    if np.ndim(p) == 0:
        return DiscreteProcess({"x": 0}, {"x": "x + (2*Bernoulli(p) - 1)"}, {"p": p})
    if np.ndim(p) > 1 or len(p) % 2 or not len(p):
        raise ModelError("p must be one probability, or two for each axis: those of +x, -x, +y, -y, ...")
    axes = _axes(len(p) // 2)
    return DiscreteProcess(dict.fromkeys(axes, 0), _lattice_steps(axes), {"p": p}, {"move": "Categorical(p)"})


def _settled(matrix: Any) -> np.ndarray:
    from ergode.api.chain import MarkovChain

    chain = MarkovChain(matrix)
    try:
        return np.asarray(chain.stationary())
    except ValueError:
        raise ModelError("The chain has several stationary laws. Give start, its first state.") from None


class _PersistentWalk(DiscreteProcess):
    def with_params(self, /, **values: Any) -> Self:
        """The law of the first state follows the matrix, unless it is given too."""
        if "matrix" in values and "first" in self.params and "first" not in values:
            values["first"] = _settled(values["matrix"])
        return super().with_params(**values)


def persistent_walk(
    matrix: Any = ((0.75, 0.25), (0.25, 0.75)), moves: Any = (1, -1), start: int | None = None
) -> DiscreteProcess:
    """A walk driven by a Markov chain. At each step the chain moves on, and the walker by `moves[state]`.

    `matrix` is a transition matrix or a `MarkovChain`. `moves` has a number or a vector for each state.
    `start` is the position of the chain's first state; left out, it is drawn from the stationary law.
    """
    from ergode.api.chain import MarkovChain

    chain = matrix if isinstance(matrix, MarkovChain) else MarkovChain(matrix)
    is_even = np.iterable(moves) and len({np.shape(each) for each in moves}) == 1
    rows, moves = chain.matrix, np.asarray(moves if is_even else 0)
    rows = rows.toarray() if hasattr(rows, "toarray") else np.asarray(rows)
    if moves.ndim not in (1, 2) or len(moves) != len(rows):
        raise ModelError(
            f"moves needs a number for each of the {len(rows)} states, or vectors of one length."
        )
    if start is not None and whole_number(start, "start", least=0) >= len(rows):
        raise ModelError(f"start is {start}, but the chain's states count from 0 to {len(rows) - 1}.")
    axes = _axes(moves.shape[1] if moves.ndim == 2 else 1)
    columns = [f", {k}" for k in range(len(axes))] if moves.ndim == 2 else [""]
    steps = {name: f"{name} + moves[following{k}]" for name, k in zip(axes, columns, strict=True)}
    first = {"first": _settled(rows)} if start is None else {}
    return _PersistentWalk(
        state={**dict.fromkeys(axes, 0), "state": "Categorical(first)" if start is None else start},
        step={**steps, "state": "following"},
        params={"matrix": rows, "moves": moves, **first},
        let={"following": "Categorical(matrix[state])"},
    )


def gaussian_walk(dim: int = 1, mu: float = 0.0, sigma: float = 1.0) -> DiscreteProcess:
    """A walk from the origin whose steps along each axis are independent `Normal(mu, sigma)`."""
    axes = _axes(dim)
    steps = {name: f"{name} + Normal(mu, sigma)" for name in axes}
    return DiscreteProcess(dict.fromkeys(axes, 0.0), steps, {"mu": mu, "sigma": sigma})


def bernoulli_process(p: float = 0.5) -> DiscreteProcess:
    """Independent trials: `x` is the latest, 1 with probability `p`, and `n` counts the successes."""
    return DiscreteProcess(
        {"x": 0, "n": 0}, {"x": "trial", "n": "n + trial"}, {"p": p}, let={"trial": "Bernoulli(p)"}
    )


def autoregressive(phi: Any = 0.9, sigma: float = 1.0, mu: float = 0.0, start: Any = "mu") -> DiscreteProcess:
    """AR(p): `x - mu` is `phi` times its last p values, the latest first, plus `Normal(0, sigma)`.

    The earlier values are the variables `x_lag1`, `x_lag2`, ... All begin at `start`, or at its entries.
    For several coefficients the parameters are `phi1`, `phi2`, ..., so that each can be swept or fitted.
    """
    if np.ndim(phi) > 1 or not np.size(phi):
        raise ModelError("phi must be one coefficient or a list of them.")
    weights = {"phi": phi} if np.ndim(phi) == 0 else {f"phi{k}": each for k, each in enumerate(phi, start=1)}
    names = ["x", *(f"x_lag{lag}" for lag in range(1, len(weights)))]
    starts = list(start) if isinstance(start, list | tuple | np.ndarray) else [start] * len(names)
    if len(starts) != len(names):
        raise ModelError(f"start must be one value, or one for each of the {len(names)} coefficients.")
    memory = " + ".join(f"{weight}*({name} - mu)" for weight, name in zip(weights, names, strict=True))
    return DiscreteProcess(
        state=dict(zip(names, starts, strict=True)),
        step={"x": f"Normal(mu + {memory}, sigma)", **dict(zip(names[1:], names, strict=False))},
        params={**weights, "sigma": sigma, "mu": mu},
    )
