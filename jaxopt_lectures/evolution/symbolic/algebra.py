"""Tidies an expression: folds its constants, and collects like terms and like factors.

It works on sums of products, each a coefficient and some factors with whole powers. Products of
sums are not multiplied out.
"""

import functools
import math

import numpy as np

from jaxopt_lectures.evolution.genomes.terms import Term, compute

Factors = tuple[tuple[Term, int], ...]
Sum = dict[Factors, float]


def tidy(term: Term) -> Term:
    """An equal expression, wherever `term` is defined."""
    try:
        return _as_term(_as_sum(term))
    except ArithmeticError:  # Such as a division by a constant zero.
        return term


def _as_sum(term: Term) -> Sum:
    head, *parts = term
    if head in ("x", "c"):
        return _alone(term) if head == "x" else _number(parts[0])
    first, *others = map(_as_sum, parts)
    last = [first, *others][-1]
    if head in ("+", "-"):
        return _plus(first, _scaled(last, 1 if head == "+" else -1))
    if head in ("*", "/", "square"):
        return _times(first, _power(last, -1) if head == "/" else last)
    if head == "neg":
        return _scaled(first, -1)
    if head == "**" and _is_number(last) and (power := last.get((), 0.0)).is_integer():
        return _power(first, int(power))
    if all(map(_is_number, (first, last))):
        return _number(float(compute((head, *map(_as_term, (first, *others))), None, np)))
    scale, factors = _as_product(first)
    if head == "exp":
        return _exponential(first)
    if head in ("sqrt", "log", "abs") and abs(scale) != 1:
        inner = _alone((head, _as_term(_scaled(first, 1 / abs(scale)))))
        outside = _as_sum((head, ("c", abs(scale))))
        return _plus(inner, outside) if head == "log" else _times(inner, outside)
    if head == "log" and scale == 1 and len(factors) == 1 and factors[0][0][0] == "exp":
        return _scaled(_as_sum(factors[0][0][1]), factors[0][1])
    return _alone((head, *map(_as_term, (first, *others))))


def _exponential(exponent: Sum) -> Sum:
    """With numbers and whole multiples of logarithms taken out."""
    outside, inside = _number(math.exp(exponent.get((), 0))), {}
    for factors, c in exponent.items():
        if [(term[0], power) for term, power in factors] == [("log", 1)] and c.is_integer():
            outside = _times(outside, _power(_as_sum(factors[0][0][1]), int(c)))
        elif factors:
            inside[factors] = c
    return _times(outside, _alone(("exp", _as_term(inside)))) if inside else outside


def _number(value: float) -> Sum:
    if not math.isfinite(value):
        raise OverflowError(value)
    return {(): float(value)} if value else {}


def _is_number(total: Sum) -> bool:
    return not any(total)


def _alone(term: Term) -> Sum:
    return {((term, 1),): 1.0}


def _scaled(total: Sum, scale: float) -> Sum:
    return {factors: c * scale for factors, c in total.items() if c * scale}


def _plus(a: Sum, b: Sum) -> Sum:
    return _scaled({factors: a.get(factors, 0) + b.get(factors, 0) for factors in a | b}, 1)


def _as_product(total: Sum) -> tuple[float, Factors]:
    """A sum of several becomes one factor, whose commonest coefficient is one."""
    if not total:
        return 0.0, ()
    sizes = [abs(c) for c in total.values()]
    factors = min(
        total, key=lambda f: (-sum(math.isclose(abs(total[f]), s) for s in sizes), _order(f))
    )
    if len(total) == 1:
        return total[factors], factors
    return total[factors], ((_as_term({f: c / total[factors] for f, c in total.items()}), 1),)


def _power(total: Sum, power: int) -> Sum:
    scale, factors = _as_product(total)
    return _product(scale**power, tuple((term, own * power) for term, own in factors))


def _times(a: Sum, b: Sum) -> Sum:
    (first, left), (second, right) = _as_product(a), _as_product(b)
    return _product(first * second, left + right)


def _product(scale: float, factors: Factors) -> Sum:
    powers: dict[Term, int] = {}
    for term, power in factors:
        powers[term] = powers.get(term, 0) + power
    exponentials = {term: power for term, power in powers.items() if term[0] == "exp" and power}
    if list(exponentials.values()) not in ([], [1]):
        exponents = (_scaled(_as_sum(term[1]), power) for term, power in exponentials.items())
        rest = tuple(pair for pair in powers.items() if pair[0] not in exponentials)
        return _times(_product(scale, rest), _exponential(functools.reduce(_plus, exponents)))
    for term, power in powers.items():
        if term[0] == "sqrt" and power and power % 2 == 0:
            rest = tuple(pair for pair in powers.items() if pair[0] != term)
            return _times(_product(scale, rest), _power(_as_sum(term[1]), power // 2))
    kept = sorted(
        (pair for pair in powers.items() if pair[1]), key=lambda p: (p[0][0] != "x", str(p))
    )
    if len(kept) == 1 and kept[0][1] == 1 and kept[0][0][0] in ("+", "-"):
        return _scaled(_as_sum(kept[0][0]), scale)
    return _scaled({tuple(kept): 1.0}, scale)


def _order(factors: Factors) -> tuple[bool, str]:
    return not factors, str(factors)


def _as_term(total: Sum) -> Term:
    if not total:
        return ("c", 0.0)
    first, *rest = sorted(total, key=lambda factors: (total[factors] < 0, _order(factors)))
    term = _written_product(total[first], first)
    for factors in rest:
        sign = "+" if total[factors] > 0 else "-"
        term = (sign, term, _written_product(abs(total[factors]), factors))
    return term


def _written_product(scale: float, factors: Factors) -> Term:
    def side(sign: int) -> list[Term]:
        own = ((term, sign * power) for term, power in factors if sign * power > 0)
        return [t if p == 1 else ("square", t) if p == 2 else ("**", t, ("c", p)) for t, p in own]

    above, below = side(1), side(-1)
    if scale == -1 and above:
        above[0] = ("neg", above[0])
    elif scale != 1 or not above:
        above.insert(0, ("c", scale))
    top, *bottom = (functools.reduce(lambda a, b: ("*", a, b), s) for s in (above, below) if s)
    return ("/", top, *bottom) if bottom else top
