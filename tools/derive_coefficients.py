"""Print src/ergode/engine/vector_math/coefficients.py, which holds nothing that is not derived here."""

from collections.abc import Callable, Iterable, Iterator

import mpmath
from mpmath import asin, atan, atanh, cbrt, cos, erf, erfc, exp, log, loggamma, mpf, pi, sin, sqrt

mpmath.mp.dps = 80

HEADER = '''"""Constants of the vector math. Written by tools/derive_coefficients.py: edit that, not this.

Each polynomial interpolates the stated function at the Chebyshev points of the stated interval, in
80-digit arithmetic (mpmath.chebyfit), and is then rounded. The constant term comes first.
"""

# fmt: off'''


def in_square(function: Callable[[mpf], mpf]) -> Callable[[mpf], mpf]:
    return lambda z: function(sqrt(z))


def scaled_erfc(t: mpf) -> mpf:
    x = 4 * (1 + t) / (1 - t)
    return (1 + 2 * x) * exp(x * x) * erfc(x) - 1


def stirling_rest(w: mpf) -> mpf:
    x = 1 / w
    return x * (loggamma(x) - (x - 0.5) * log(x) + x - log(2 * pi) / 2)


# Name, meaning, value, and the significant bits of each part. A part of 40 bits times an exponent is exact.
SUMS = [
    ("LOG_OF_2", "log(2)", log(2), (40, 53)),
    ("LOG10_OF_2", "log10(2)", log(2, 10), (40, 53)),
    ("LOG2_OF_E", "1/log(2)", 1 / log(2), (53, 53)),
    ("LOG10_OF_E", "1/log(10)", 1 / log(10), (53, 53)),
    ("TWELFTH", "1/12", mpf(1) / 12, (53, 53)),
    ("QUARTER_TURN", "pi/2", pi / 2, (53, 53, 53)),
    ("EIGHTH_TURN", "pi/4", pi / 4, (50, 53)),
]

# Name, meaning, function, interval and number of terms. Intervals are lopsided so that no point falls on 0/0.
POLYNOMIALS = [
    ("EXP", "(exp(r) - 1 - r)/r^2", lambda r: (exp(r) - 1 - r) / r**2, (-0.3495, 0.3496), 10),
    ("EXPM1", "(exp(r) - 1 - r)/r^2", lambda r: (exp(r) - 1 - r) / r**2, (-0.3466, 0.3467), 11),
    ("SINH", "(sinh(r) - r)/r^3 in r^2", in_square(lambda r: (mpmath.sinh(r) - r) / r**3), (0, 0.1202), 5),
    ("COSH", "(cosh(r) - 1)/r^2 in r^2", in_square(lambda r: (mpmath.cosh(r) - 1) / r**2), (0, 0.1202), 6),
    ("LOG", "(2 atanh(s) - 2s)/s^3 in s^2", in_square(lambda s: 2 * (atanh(s) - s) / s**3), (0, 0.02944), 7),
    (
        "PRECISE_LOG",
        "(2 atanh(u/2) - u - u^3/12)/u^5 in u^2",
        in_square(lambda u: (2 * atanh(u / 2) - u - u**3 / 12) / u**5),
        (0, 0.1178),
        8,
    ),
    ("CUBE_ROOT", "cbrt(m)", cbrt, (0.707, 1.415), 7),
    ("SIN", "(sin(r) - r)/r^3 in r^2", in_square(lambda r: (sin(r) - r) / r**3), (0, 0.6172), 6),
    (
        "COS",
        "(cos(r) - 1 + r^2/2)/r^4 in r^2",
        in_square(lambda r: (cos(r) - 1 + r**2 / 2) / r**4),
        (0, 0.6172),
        6,
    ),
    ("ARCTAN", "(arctan(t) - t)/t^3 in t^2", in_square(lambda t: (atan(t) - t) / t**3), (0, 0.25), 13),
    ("ARCSIN", "(arcsin(s) - s)/s^3 in s^2", in_square(lambda s: (asin(s) - s) / s**3), (0, 0.25), 13),
    ("ERF", "erf(x)/x - 1 in x^2", in_square(lambda x: erf(x) / x - 1), (0, 1), 12),
    ("ERFC", "(1 + 2x) exp(x^2) erfc(x) - 1 in (x - 4)/(x + 4)", scaled_erfc, (-1, 0.75), 23),
    ("LOG_GAMMA", "log(gamma(2 + t))/t", lambda t: loggamma(2 + t) / t, (-0.75, 0.25), 20),
    (
        "STIRLING",
        "x (log(gamma(x)) - (x - 1/2) log(x) + x - log(2 pi)/2) in 1/x^2",
        in_square(stirling_rest),
        (0, 0.0191),
        6,
    ),
]


def parts(value: mpf, lengths: Iterable[int]) -> Iterator[mpf]:
    for bits in lengths:
        with mpmath.workprec(bits):
            part = +value
        yield part
        value -= part


def show(name: str, comment: str, numbers: Iterable[mpf]) -> None:
    texts = [f"{float(number)!r}," for number in numbers]
    rows = ("    " + " ".join(texts[at : at + 4]) for at in range(0, len(texts), 4))
    print(f"# {comment}", f"{name} = (", *rows, ")", sep="\n")


if __name__ == "__main__":
    print(HEADER)
    for name, meaning, value, lengths in SUMS:
        show(name, f"{meaning} as a sum, with parts of {lengths} bits", parts(value, lengths))
    for name, meaning, function, interval, terms in POLYNOMIALS:
        highest_first, error = mpmath.chebyfit(function, interval, terms, error=True)
        show(name, f"{meaning} on {interval}, within {float(error):.0e}", highest_first[::-1])
