"""Exponentials, logarithms, powers and hyperbolic functions. Subnormal numbers count as zero.

Each takes out a power of two, and sums a series on what is left (Cody and Waite, 1980).
"""

import functools
import math
from collections.abc import Callable
from fractions import Fraction

import numpy as np

from jaxopt_lectures.compiler.functions.polynomials import power_series, two_product, two_sum
from jaxopt_lectures.compiler.ir.scalars import (
    FLOAT64,
    INT32,
    Expr,
    bitcast,
    bits_of,
    clamp,
    convert,
    copysign,
    equal,
    floor,
    fma,
    is_finite,
    minimum,
    rint,
    select,
    sqrt,
)

LN2 = math.log(2)
_EXACT_LN2 = sum((Fraction(2, k * 3**k) for k in range(1, 80, 2)), Fraction())  # 2 atanh ⅓.
_WIDEST_SQUARE = (3 - 2 * math.sqrt(2)) ** 2  # Of s = (m − 1) / (m + 1), for m in [√½, √2].

_exp_series = power_series(lambda k: 1 / math.factorial(k + 2), 0, LN2, weight=0.25)
_expm1_series = power_series(lambda k: 1 / math.factorial(k + 2), -LN2 / 2, LN2 / 2, weight=0.4)
_atanh_series = power_series(lambda k: 2 / (2 * k + 3), 0, _WIDEST_SQUARE, weight=0.02)
_atanh_tail = power_series(lambda k: 2 / (2 * k + 5), 0, _WIDEST_SQUARE, weight=0.5)


def split_constant(exact: Fraction, dtype: np.dtype, count: int) -> list[float]:
    """Numbers of `dtype`, largest first, whose sum is `exact` to `count` times the precision."""
    pieces: list[float] = []
    for _ in range(count):
        pieces.append(float(dtype.type(float(exact - sum(map(Fraction, pieces))))))
    return pieces


def in_float64(function: Callable[..., Expr]) -> Callable[..., Expr]:
    """For functions that would lose digits in float32."""

    @functools.wraps(function)
    def wide(*xs: Expr) -> Expr:
        return convert(function(*(convert(x, FLOAT64) for x in xs)), xs[0].dtype)

    return wide


def _power_of_two(k: Expr) -> Expr:
    """2ᵏ for a whole float k; zero just below the normal range, and infinite just above."""
    info = np.finfo(k.dtype)
    return bitcast(bits_of(k + (2.0**info.nmant + info.maxexp - 1)) << info.nmant, k.dtype)


def _less_ln2(x: Expr, k: Expr) -> Expr:
    high, low = split_constant(_EXACT_LN2, x.dtype, 2)
    return fma(k, -low, fma(k, -high, x))


def _exp_near_zero(r: Expr) -> Expr:
    return fma(fma(_exp_series(r), r, 1), r, 1)


def exp(x: Expr, correction: Expr | float = -0.0, halvings: int = 0) -> Expr:
    """e^(x + correction) / 2^halvings, for a correction within the rounding of x."""
    info = np.finfo(x.dtype)
    x = clamp((info.minexp + halvings - 0.5) * LN2, x, (info.maxexp + halvings + 0.5) * LN2)
    k = floor(x * ((1 - 2 * info.eps) / LN2))  # Rounded up, it could overflow too early.
    return _exp_near_zero(_less_ln2(x, k) + correction) * _power_of_two(k - halvings)


def exp2(x: Expr) -> Expr:
    info = np.finfo(x.dtype)
    x = clamp(info.minexp - 1, x, info.maxexp)
    return _exp_near_zero((x - floor(x)) * LN2) * _power_of_two(floor(x))


def expm1(x: Expr) -> Expr:
    bounded = clamp(-50, x, (np.finfo(x.dtype).maxexp + 0.25) * LN2)
    k = rint(bounded * (1 / LN2))
    r, half = _less_ln2(bounded, k), _power_of_two(k - 1)
    found = 2 * fma(half, fma(r * r, _expm1_series(r), r), half - 0.5)
    return select(abs(x) < np.finfo(x.dtype).eps / 2, x, found)


def _frexp(x: Expr) -> tuple[Expr, Expr]:
    """f and e with x = (1 + f)·2ᵉ, where 1 + f lies between √½ and √2."""
    digits = np.finfo(x.dtype).nmant
    e = (bits_of(x) - bits_of(x.like(math.sqrt(0.5)))) >> digits
    return bitcast(bits_of(x) - (e << digits), x.dtype) - 1, convert(convert(e, INT32), x.dtype)


def _log_near_one(f: Expr) -> Expr:
    """ln(1 + f) = 2 atanh s, with s = f / (2 + f)."""
    s = f / (2 + f)
    return fma(s, fma(s * s, _atanh_series(s * s), -f), f)


def _with_edges_of_log(x: Expr, found: Expr) -> Expr:
    tiny = np.finfo(x.dtype).tiny
    below = select(x > -tiny, x.like(-math.inf), math.nan)
    return select(x >= tiny, select(x < math.inf, found, x), below)


def log(x: Expr, correction: Expr | float = -0.0) -> Expr:
    f, e = _frexp(x)
    high, low = split_constant(_EXACT_LN2, x.dtype, 2)
    return _with_edges_of_log(x, fma(e, high, _log_near_one(f) + fma(e, low, correction)))


def log2(x: Expr) -> Expr:
    f, e = _frexp(x)
    return _with_edges_of_log(x, fma(_log_near_one(f), 1 / LN2, e))


def log1p(x: Expr) -> Expr:
    u = 1 + x
    return select(equal(u, 1), x, log(u, (x - (u - 1)) / u))


def _long_log(x: Expr) -> tuple[Expr, Expr]:
    """ln x as the sum of two float64s, to about 65 bits."""
    f, e = _frexp(x)
    divisor, divisor_error = two_sum(f.like(2), f)
    inverse = 1 / divisor
    s = f * inverse
    s_error = fma(-s, divisor_error, fma(-s, divisor, f)) * inverse
    square, square_error = two_product(s, s)
    cube, cube_error = two_product(square, s)
    cube_error = fma(square_error, s, fma(3 * square, s_error, cube_error))
    high, low = split_constant(Fraction(2, 3), x.dtype, 2)
    third, third_error = two_product(cube, high)
    rest = fma(cube * square, _atanh_tail(square), fma(cube_error, high, cube * low))
    series, series_error = two_sum(2 * s, third)
    high, low = split_constant(_EXACT_LN2, x.dtype, 2)
    whole, whole_error = two_product(e, high)
    total, error = two_sum(whole, series)
    small = fma(e, low, whole_error) + (series_error + third_error) + fma(s_error, 2, rest)
    return two_sum(total, error + small)


def _power_of_size(x: Expr, y: Expr) -> Expr:
    if x.dtype != FLOAT64:
        return convert(exp(convert(y, FLOAT64) * log(convert(x, FLOAT64))), x.dtype)
    high, low = _long_log(x)
    product, error = two_product(_with_edges_of_log(x, high), y)
    return exp(product, select(abs(product) < 710, fma(low, y, error), 0))


def power(x: Expr, y: Expr) -> Expr:
    """With the special cases of IEEE 754."""
    found = select(equal(abs(x), 1) & equal(y, y), 1, _power_of_size(abs(x), y))
    is_whole = equal(floor(y), y)
    is_odd = is_whole & (floor(y / 2) < y / 2)
    found = select(is_odd, copysign(found, x), found)
    found = select((x < 0) & is_finite(x) & ~is_whole, math.nan, found)
    return select(equal(y, 0) | equal(x, 1), 1, found)


def cbrt(x: Expr) -> Expr:
    guess = exp(log(abs(x)) * (1 / 3))
    better = fma(abs(x) / (guess * guess) - guess, 1 / 3, guess)  # One step of Newton's method.
    return copysign(select(is_finite(better), better, guess), x)


def logistic(x: Expr) -> Expr:
    return 1 / (1 + exp(-x))


def tanh(x: Expr) -> Expr:
    grown = expm1(2 * minimum(abs(x), 20))
    return copysign(grown / (grown + 2), x)


def sinh(x: Expr) -> Expr:
    grown = expm1(abs(x))
    moderate = (grown + grown / (grown + 1)) / 2
    return copysign(select(abs(x) < 20, moderate, exp(abs(x), halvings=1)), x)


def cosh(x: Expr) -> Expr:
    half = exp(abs(x), halvings=1)
    return half + 0.25 / half


def _log1p_or_log_of_twice(x: Expr, moderate: Expr) -> Expr:
    """ln(1 + `moderate`); but ln 2x where x is so large that its square might overflow."""
    is_large = x > 2.0**54
    return log1p(select(is_large, x, moderate)) + select(is_large, x.like(LN2), 0)


def asinh(x: Expr) -> Expr:
    moderate = abs(x) + x * x / (1 + sqrt(fma(x, x, 1)))
    return copysign(_log1p_or_log_of_twice(abs(x), moderate), x)


def acosh(x: Expr) -> Expr:
    moderate = (x - 1) + sqrt((x - 1) * (x + 1))
    return select(x < 1, math.nan, _log1p_or_log_of_twice(x, moderate))


def atanh(x: Expr) -> Expr:
    return copysign(log1p(2 * abs(x) / (1 - abs(x))) / 2, x)
