"""Polynomials that approximate a function to a dtype's precision, and exact sums and products."""

import functools
from collections.abc import Callable, Sequence

import numpy as np
from numpy.polynomial import Chebyshev, Polynomial, chebyshev

from jaxopt_lectures.compiler.ir.scalars import Expr, fma

_TERMS = 36


def horner(coefficients: Sequence[float], x: Expr) -> Expr:
    """Σ cₖxᵏ."""
    total = x.like(coefficients[-1])
    for coefficient in coefficients[-2::-1]:
        total = fma(total, x, coefficient)
    return total


def power_series(
    term: Callable[[int], float], low: float, high: float, weight: float = 1
) -> Callable[[Expr], Expr]:
    """Σ term(k)·xᵏ between `low` and `high`, shortened by Lanczos's economisation.

    An error in the sum counts for `weight` times as much in the function that it is part of.
    """

    @functools.cache
    def coefficients(dtype: np.dtype) -> Sequence[float]:
        taylor = Polynomial([term(k) for k in range(_TERMS)])
        series = taylor.convert(domain=[low, high], kind=Chebyshev)
        return list(series.trim(np.finfo(dtype).eps / 2 / weight).convert(kind=Polynomial).coef)

    return lambda x: horner(coefficients(x.dtype), x)


def two_sum(a: Expr, b: Expr) -> tuple[Expr, Expr]:
    """a + b and its rounding error, for |a| ≥ |b| or a = 0 (Dekker, 1971)."""
    total = a + b
    return total, b - (total - a)


def two_product(a: Expr, b: Expr | float) -> tuple[Expr, Expr]:
    """ab and its rounding error."""
    product = a * b
    return product, fma(a, b, -product)


def fitted(function: Callable[[np.ndarray], np.ndarray], degree: int) -> list[float]:
    """For `horner`, a function on [−1, 1], from so many values that their rounding cancels."""
    t = chebyshev.chebpts1(1024)
    basis = chebyshev.chebvander(t, degree)
    series, left = np.zeros(degree + 1), function(t)
    for _ in range(2):  # The second round removes the rounding of the first.
        step = left @ basis / np.sum(basis**2, axis=0)
        series, left = series + step, left - basis @ step
    return list(chebyshev.cheb2poly(series))
