"""The Langevin and mean-field versions of a model with jumps."""

from typing import Any, Self, SupportsIndex

from ergode.api.model import Model
from ergode.formulas.smoothing import smoothed


class Approximations(Model):
    # The model that this one approximates, and whether with noise. The formulas derived from it are
    # expressions, which hold only for parameters of the same shapes and cannot be pickled.
    _origin: tuple[Self, bool] | None = None

    def langevin(self) -> Self:
        """The diffusion with the same mean and covariance of change: each jump becomes a drift and a noise.

        It suits large counts. A jump's noise fades out just short of a count's limit, so counts stay
        in their domains. Parameters, starts, events and `let` values carry over.
        """
        return self._smoothed(noisy=True)

    def mean_field(self) -> Self:
        """The rate equations: each jump becomes the drift rate * mean change, and all noise is dropped."""
        return self._smoothed(noisy=False)

    def _smoothed(self, noisy: bool) -> Self:
        model = object.__new__(type(self))
        Model.__init__(model, smoothed(self._description, self._system, noisy), self.params)
        vars(model)["_origin"] = (self, noisy)
        return model

    def with_params(self, /, **values: Any) -> Self:
        """The same model with other values for some parameters. It shares the compiled code."""
        parameters = self._system.parameters
        if self._origin is None or parameters.updated(values).layout == parameters.layout:
            return super().with_params(**values)
        return _derived(*self._origin, {**self.params, **values})

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        if self._origin is None:
            return super().__reduce_ex__(protocol)
        return _derived, (*self._origin, dict(self.params))


def _derived(origin: Any, noisy: bool, params: dict[str, Any]) -> Any:
    return origin.with_params(**params)._smoothed(noisy)
