"""The error functions and the logarithm of the gamma function."""

import math

from ergode.engine.expression import Expression, cast, where
from ergode.engine.functions import ceil, copysign, minimum, multiply_add, polynomial, rint
from ergode.engine.vector_math.coefficients import ERF, ERFC, LOG_GAMMA, STIRLING
from ergode.engine.vector_math.exponentials import exp_of_product
from ergode.engine.vector_math.logarithms import log_of_positive
from ergode.engine.vector_math.parts import library, unless

# From here on erfc is 0.
_ERFC_RANGE = 27.3
# Below this plus a quarter, gammaln steps to the neighbourhood of 2; above, it uses Stirling's series.
_LAST_STEPPED = 7


def _upper_tail(size: Expression) -> Expression:
    """erfc from 0 up. The square is kept exact, since exp would magnify its rounding 700 times."""
    size = minimum(size, _ERFC_RANGE)
    slowly_varying = 1 + polynomial((size - 4) / (size + 4), ERFC)
    return exp_of_product(size, (-size, cast(0.0)), -size * size) * (
        slowly_varying / multiply_add(size, 2.0, 1.0)
    )


def erfc(x: Expression) -> Expression:
    tail = _upper_tail(abs(x))
    return where(x < 0, 2 - tail, where(x == 0, 1.0, tail))


def erf(x: Expression) -> Expression:
    central = multiply_add(x, polynomial(x * x, ERF), x)
    return unless(abs(x) > 1, central, lambda: copysign(1 - _upper_tail(abs(x)), x))


def _steps_from_two(x: Expression) -> tuple[Expression, Expression]:
    """t in (-3/4, 1/4] and p, such that gamma(x) is gamma(2 + t) times p, or over p if x is under 5/4."""
    whole = ceil(x - 0.25)
    product = where(whole < 2, where(whole < 1, multiply_add(x, x, x), x), 1.0)
    for step in range(1, _LAST_STEPPED - 1):
        product = where(whole > step + 1, product * (x - step), product)
    return x - whole, product


def gammaln(x: Expression) -> Expression:
    """The zeros at 1 and 2 are factors of both terms, so the error stays relative beside them."""
    offset, product = _steps_from_two(x)
    large, inverse = x > _LAST_STEPPED + 0.25, 1 / x
    logarithm = log_of_positive(where(large, x, product))
    stepped = multiply_add(offset, polynomial(offset, LOG_GAMMA), where(x > 1.25, logarithm, 0 - logarithm))
    correction = multiply_add(inverse, polynomial(inverse * inverse, STIRLING), (math.log(math.tau) - 1) / 2)
    result = where(large, multiply_add(x - 0.5, logarithm - 1, correction), stepped)
    pole = (x <= 0) & (rint(x) == x)
    return unless((x < 0) & ~pole, where(pole, math.inf, result), lambda: library("lgamma", x))
