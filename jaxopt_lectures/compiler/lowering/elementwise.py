"""Rules that work entry by entry. Each is a function of scalars with XLA's meaning at the edges."""

import dataclasses
import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jaxopt_lectures.compiler.functions import complex as complex_
from jaxopt_lectures.compiler.functions import exponential, special, trigonometric
from jaxopt_lectures.compiler.ir import scalars
from jaxopt_lectures.compiler.ir.indices import Position
from jaxopt_lectures.compiler.ir.scalars import (
    Expr,
    Unsupported,
    apply,
    bitcast,
    bits_of,
    constant,
    convert,
    copysign,
    equal,
    floor,
    fma,
    is_nan,
    select,
)
from jaxopt_lectures.compiler.lowering.builder import Array, Builder, positions
from jaxopt_lectures.compiler.lowering.interpreter import RULES, ArrayType, rule
from jaxopt_lectures.compiler.lowering.views import broadcast

_LARGEST_FOLDED = 512  # Entries of a constant array that is computed while compiling.
_FEWEST_QUOTIENTS = 8  # A divisor of so many entries is inverted once.


def _divide(a: Expr, b: Expr) -> Expr:
    if a.dtype.kind == "f":
        return a / b
    return select(equal(b, 0), ~a.like(0), apply("quotient", a, _safe_divisor(a, b)))


def _remainder(a: Expr, b: Expr) -> Expr:
    if a.dtype.kind == "f":
        return apply("fmod", a, b)
    return select(equal(b, 0), a, apply("fmod", a, _safe_divisor(a, b)))


def _safe_divisor(a: Expr, b: Expr) -> Expr:
    """One where the division would trap."""
    traps = equal(b, 0)
    if a.dtype.kind == "i":
        traps |= equal(a, np.iinfo(a.dtype).min) & equal(b, -1)
    return select(traps, 1, b)


def _shift(shift: Callable[[Expr, Expr], Expr], kind: str, x: Expr, count: Expr) -> Expr:
    """Past the width, every bit is shifted out. `kind` is "i" if the sign is shifted in."""
    width, unsigned = 8 * x.dtype.itemsize, bitcast(count, np.dtype(f"u{x.dtype.itemsize}"))
    own = np.dtype(f"{kind}{x.dtype.itemsize}")
    found = shift(bitcast(x, own), bitcast(scalars.minimum(unsigned, width - 1), own))
    return bitcast(found if kind == "i" else select(unsigned < width, found, 0), x.dtype)


def _sign(x: Expr) -> Expr:
    return select(x > 0, 1, x if x.dtype.kind == "u" else select(x < 0, -1, x))


def _total_order(x: Expr) -> Expr:
    """An integer that orders floats from −NaN to +NaN, with −0 below +0."""
    if x.dtype.kind != "f":
        return x
    bits = bits_of(x)
    return select(bits < 0, bits ^ np.iinfo(bits.dtype).max, bits)


def _next_after(x: Expr, toward: Expr) -> Expr:
    bits, goal = bits_of(x), bits_of(toward)
    is_outward = ((bits ^ goal) >= 0) & (bits_of(abs(toward)) > bits_of(abs(x)))
    moved = bitcast(bits + select(is_outward, bits.like(1), -1), x.dtype)
    found = select(
        equal(bits_of(abs(x)), 0), copysign(bitcast(bits.like(1), x.dtype), toward), moved
    )
    return select(is_nan(x) | is_nan(toward), math.nan, select(equal(x, toward), toward, found))


def _integer_power(x: Expr, n: int) -> Expr:
    if n < 0:
        return scalar_rule("div", x.dtype)(x.like(1), _integer_power(x, -n))
    if n < 2:
        return x if n else x.like(1)
    multiply = scalar_rule("mul", x.dtype)
    even = _integer_power(multiply(x, x), n // 2)
    return multiply(x, even) if n % 2 else even


def _power(x: Expr, y: Expr) -> Expr:
    y = _cast(y, x.dtype)
    if y.is_constant and y.detail in (-1, 0, 1, 2, 3):
        return _integer_power(x, int(y.detail))
    if y.holds(0.5):
        return select(equal(x, -math.inf), math.inf, scalars.sqrt(select(equal(x, 0), 0, x)))
    return exponential.power(x, y)


def _polygamma(order: Expr, x: Expr) -> Expr:
    if not (order.holds(0) or order.holds(1)):
        raise Unsupported("it uses the primitive `polygamma` with an order other than 0 or 1")
    return special.trigamma(x) if order.holds(1) else special.digamma(x)


def _polynomial(x: Expr, *coefficients: Expr) -> Expr:
    step = fma
    if x.dtype.kind == "c":
        step = lambda a, b, c: complex_.add(complex_.multiply(a, b), c)  # type: ignore[arg-type] # noqa: E731
    return functools.reduce(lambda total, c: step(total, x, c), reversed(coefficients))


def _select_n(which: Expr, *cases: Expr) -> Expr:
    if which.dtype == scalars.BOOL:
        return select(which, cases[-1], cases[0])
    found = cases[0]
    for k, case in enumerate(cases[1:], 1):
        found = select(which >= k, case, found)
    return found


def _cast(x: Expr, dtype: np.dtype) -> Expr:
    """A float saturates at an integer's limits, and NaN becomes zero."""
    if dtype.kind == "c":
        part = np.finfo(dtype).dtype
        real, imaginary, *_ = *scalars.parts(x), constant(0, part)
        return scalars.make_complex(convert(real, part), convert(imaginary, part))
    if x.dtype.kind == "c":
        return ~complex_.equal(x, x.like(0)) if dtype.kind == "b" else _cast(x.args[0], dtype)
    if x.dtype.kind != "f" or dtype.kind not in "iu":
        return convert(x, dtype)
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    inside = select((x > low) & (x < float(high + 1)), x, 0)
    return select(x <= low, low, select(x >= float(high + 1), high, convert(inside, dtype)))


def _of_modules(module: Any, names: str) -> dict[str, Callable[..., Expr]]:
    return {name: getattr(module, name) for name in names.split()}


_OF_REALS: dict[str, Callable[..., Expr]] = {
    **_of_modules(operator, "add sub mul neg abs xor lt le gt ge"),
    **_of_modules(scalars, "sqrt floor clamp is_finite fma"),
    **_of_modules(exponential, "exp exp2 expm1 log log2 log1p logistic cbrt"),
    **_of_modules(exponential, "sinh cosh tanh asinh acosh atanh"),
    **_of_modules(trigonometric, "sin cos tan asin acos atan atan2"),
    **_of_modules(special, "erf erfc erf_inv lgamma digamma"),
    "add_any": operator.add,
    "fmuladd": fma,
    "and": operator.and_,
    "or": operator.or_,
    "not": operator.invert,
    "eq": equal,
    "ne": scalars.unequal,
    "eq_to": lambda a, b: equal(_total_order(a), _total_order(b)),
    "lt_to": lambda a, b: _total_order(a) < _total_order(b),
    "le_to": lambda a, b: _total_order(a) <= _total_order(b),
    "max": scalars.maximum,
    "min": scalars.minimum,
    "div": _divide,
    "rem": _remainder,
    "pow": _power,
    "sign": _sign,
    "ceil": lambda x: -floor(-x),
    "square": lambda x: x * x,
    "one_minus_square": lambda x: (1 + x) * (1 - x),
    "rsqrt": lambda x: 1 / scalars.sqrt(x),
    "nextafter": _next_after,
    "polygamma": _polygamma,
    "polynomial": _polynomial,
    "select_n": _select_n,
    "shift_left": functools.partial(_shift, operator.lshift, "u"),
    "shift_right_logical": functools.partial(_shift, operator.rshift, "u"),
    "shift_right_arithmetic": functools.partial(_shift, operator.rshift, "i"),
    "population_count": functools.partial(apply, "ctpop"),
    "complex": scalars.make_complex,
    "conj": lambda x: scalars.make_complex(x, x.like(-0.0)),
}
_OF_COMPLEX: dict[str, Callable[..., Expr]] = {
    **_of_modules(complex_, "add exp log sqrt sin cos tanh"),
    "add_any": complex_.add,
    "sub": complex_.subtract,
    "mul": complex_.multiply,
    "div": complex_.divide,
    "neg": complex_.negate,
    "abs": complex_.modulus,
    "conj": complex_.conjugate,
    "pow": lambda z, w: complex_.power(z, _cast(w, z.dtype)),
    "square": lambda z: complex_.multiply(z, z),
    "one_minus_square": lambda z: complex_.subtract(z.like(1), complex_.multiply(z, z)),
    "rsqrt": lambda z: complex_.divide(z.like(1), complex_.sqrt(z)),
    "eq": complex_.equal,
    "ne": lambda z, w: ~complex_.equal(z, w),
    "real": lambda z: z.args[0],
    "imag": lambda z: z.args[1],
    "polynomial": _polynomial,
}


def scalar_rule(name: str, dtype: np.dtype) -> Callable[..., Expr]:
    """The primitive `name`, for a first operand of `dtype`."""
    table = _OF_COMPLEX if dtype.kind == "c" else _OF_REALS
    if name not in table:
        raise Unsupported(f"it uses the primitive `{name}` on {dtype}")
    return table[name]


def map_entries(
    b: Builder, out: ArrayType, function: Callable[..., Expr], xs: Sequence[Array]
) -> Array:
    """`function` of the entries of `xs`, which broadcast to the result's shape."""
    fills = [x.fill for x in xs]
    if all(fill is not None for fill in fills):
        return b.filled(out.shape, function(*fills))
    xs = [broadcast(b, x, out.shape) for x in xs]
    if not b.looped(out.shape) and all(x.entries is not None for x in xs):
        entries = list(map(function, *(x.entries or () for x in xs)))
        return b.listed(out.shape, out.dtype, entries)
    if (same := _unchanged_operand(function, xs)) is not None:
        return same
    readers = [x.at for x in xs]

    def at(position: Position) -> Expr:
        return function(*[read(position) for read in readers])

    if all(x.is_constant for x in xs) and math.prod(out.shape) <= _LARGEST_FOLDED:
        return b.listed(out.shape, out.dtype, list(map(at, positions(out.shape))))
    return b.array(out.shape, out.dtype, at, 1 + sum(x.cost for x in xs))


def _unchanged_operand(function: Callable[..., Expr], xs: Sequence[Array]) -> Array | None:
    """The operand that is also the result, as in x · 1, if there is one."""
    if len(xs) == 1 or all(x.fill is None for x in xs) or any(x.dtype.kind == "c" for x in xs):
        return None
    samples = [Expr("unknown", x.dtype) if x.fill is None else x.fill for x in xs]
    found = function(*samples)
    return next((x for x, sample in zip(xs, samples, strict=True) if sample is found), None)


def _entrywise(name: str) -> Callable[..., Array]:
    def lower(b: Builder, out: ArrayType, *xs: Array, input_dtype: Any = None) -> Array:
        return map_entries(b, out, scalar_rule(name, xs[0].dtype), xs)

    return lower


RULES.update({name: _entrywise(name) for name in _OF_REALS | _OF_COMPLEX})


@rule("mul")
def _multiply(b: Builder, out: ArrayType, x: Array, y: Array) -> Array:
    for mask, other in ((x, y), (y, x)):
        if mask.flags is not None and mask.shape == out.shape:  # In XLA, False · NaN is 0.
            operands = mask.flags, convert_array(b, other, out.dtype)
            return map_entries(b, out, lambda flag, v: select(flag, v, 0), operands)
    x, y = (broadcast(b, convert_array(b, z, out.dtype), out.shape) for z in (x, y))
    product = map_entries(b, out, scalar_rule("mul", out.dtype), (x, y))
    if out.dtype.kind != "f" or product is x or product is y:
        return product
    return dataclasses.replace(product, factors=(x, y))


@rule("add", "add_any")
def _add(b: Builder, out: ArrayType, x: Array, y: Array) -> Array:
    for zero, other in ((y, x), (x, y)):
        if zero.fill is not None and zero.fill.holds(0):  # XLA drops such a term too.
            return broadcast(b, other, out.shape)
    for product, other in ((y, x), (x, y)):
        if product.factors is not None and product.shape == out.shape:
            return map_entries(b, out, fma, (*product.factors, other))
    return map_entries(b, out, scalar_rule("add", out.dtype), (x, y))


@rule("sub")
def _subtract(b: Builder, out: ArrayType, x: Array, y: Array) -> Array:
    if y.factors is not None and y.shape == out.shape and x.factors is None:
        return map_entries(b, out, lambda u, v, w: fma(-u, v, w), (*y.factors, x))
    if x.factors is not None and x.shape == out.shape and y.factors is None:
        return map_entries(b, out, lambda u, v, w: fma(u, v, -w), (*x.factors, y))
    # Of two products neither is fused, so that ab − ab is zero.
    return map_entries(b, out, scalar_rule("sub", out.dtype), (x, y))


@rule("div")
def _divide_arrays(b: Builder, out: ArrayType, x: Array, y: Array) -> Array:
    is_shared = y.fill is not None or math.prod(out.shape) >= _FEWEST_QUOTIENTS * y.size
    if out.dtype.kind == "f" and is_shared and b.looped(out.shape):
        inverse = map_entries(b, ArrayType(y.shape, y.dtype), lambda v: 1 / v, [y])
        return map_entries(b, out, operator.mul, (x, inverse))
    return map_entries(b, out, scalar_rule("div", out.dtype), (x, y))


@rule("integer_pow")
def _integer_pow(b: Builder, out: ArrayType, x: Array, *, y: int) -> Array:
    found = map_entries(b, out, functools.partial(_integer_power, n=int(y)), [x])
    return dataclasses.replace(found, factors=(x, x)) if y == 2 and x.dtype.kind == "f" else found


@rule("round")
def _round(b: Builder, out: ArrayType, x: Array, *, rounding_method: Any) -> Array:
    def away_from_zero(v: Expr) -> Expr:
        whole = floor(abs(v))
        return copysign(select(abs(v) - whole >= 0.5, whole + 1, whole), v)

    return map_entries(b, out, scalars.rint if int(rounding_method) else away_from_zero, [x])


def convert_array(b: Builder, x: Array, dtype: np.dtype) -> Array:
    if x.dtype == dtype:
        return x
    return map_entries(b, ArrayType(x.shape, dtype), functools.partial(_cast, dtype=dtype), [x])


@rule("convert_element_type")
def _convert_element_type(b: Builder, out: ArrayType, x: Array) -> Array:
    found = convert_array(b, x, out.dtype)
    return dataclasses.replace(found, flags=x) if x.dtype.kind == "b" != out.dtype.kind else found


@rule("bitcast_convert_type")
def _bitcast_convert_type(b: Builder, out: ArrayType, x: Array) -> Array:
    if x.dtype.itemsize != out.dtype.itemsize or {x.dtype.kind, out.dtype.kind} & {"b", "c"}:
        raise Unsupported(f"it uses `bitcast_convert_type` from {x.dtype} to {out.dtype}")
    return map_entries(b, out, functools.partial(bitcast, dtype=out.dtype), [x])
