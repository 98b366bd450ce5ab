"""Arithmetic and elementary functions of complex numbers, from those of their parts."""

import math

from jaxopt_lectures.compiler.functions import exponential, trigonometric
from jaxopt_lectures.compiler.ir import scalars
from jaxopt_lectures.compiler.ir.scalars import Expr, copysign, make_complex, select


def add(z: Expr, w: Expr) -> Expr:
    return make_complex(z.args[0] + w.args[0], z.args[1] + w.args[1])


def subtract(z: Expr, w: Expr) -> Expr:
    return make_complex(z.args[0] - w.args[0], z.args[1] - w.args[1])


def negate(z: Expr) -> Expr:
    return make_complex(-z.args[0], -z.args[1])


def conjugate(z: Expr) -> Expr:
    return make_complex(z.args[0], -z.args[1])


def multiply(z: Expr, w: Expr) -> Expr:
    (a, b), (c, d) = z.args, w.args
    return make_complex(a * c - b * d, a * d + b * c)


def divide(z: Expr, w: Expr) -> Expr:
    """Smith's (1962) method, which squares nothing."""
    (a, b), (c, d) = z.args, w.args
    is_wide = abs(c) >= abs(d)
    large, small = select(is_wide, c, d), select(is_wide, d, c)
    ratio = select(scalars.equal(large, 0), 0, small / large)
    divisor = large + small * ratio
    real = select(is_wide, a + b * ratio, a * ratio + b)
    imaginary = select(is_wide, b - a * ratio, b * ratio - a)
    return make_complex(real / divisor, imaginary / divisor)


def equal(z: Expr, w: Expr) -> Expr:
    return scalars.equal(z.args[0], w.args[0]) & scalars.equal(z.args[1], w.args[1])


def modulus(z: Expr) -> Expr:
    a, b = map(abs, z.args)
    large, small = scalars.maximum(a, b), scalars.minimum(a, b)
    ratio = select(scalars.equal(large, small), 1, small / large)
    return large * scalars.sqrt(scalars.fma(ratio, ratio, 1))


def exp(z: Expr) -> Expr:
    size, angle = exponential.exp(z.args[0]), z.args[1]
    imaginary = select(scalars.equal(angle, 0), angle, size * trigonometric.sin(angle))
    return make_complex(size * trigonometric.cos(angle), imaginary)


def log(z: Expr) -> Expr:
    return make_complex(exponential.log(modulus(z)), trigonometric.atan2(z.args[1], z.args[0]))


def exp2(z: Expr) -> Expr:
    return exp(make_complex(*(part * exponential.LN2 for part in z.args)))


def expm1(z: Expr) -> Expr:
    a, b = z.args
    half = trigonometric.sin(b / 2)
    real = exponential.expm1(a) * trigonometric.cos(b) - 2 * (half * half)
    return make_complex(real, exp(z).args[1])


def log1p(z: Expr) -> Expr:
    a, b = z.args
    far = log(make_complex(a + 1, b))
    near = exponential.log1p(scalars.fma(a, a + 2, b * b)) / 2
    return make_complex(select(abs(a) + abs(b) < 0.5, near, far.args[0]), far.args[1])


def logistic(z: Expr) -> Expr:
    return divide(z.like(1), add(z.like(1), exp(negate(z))))


def sign(z: Expr) -> Expr:
    size = modulus(z)
    return select(scalars.equal(size, 0), z.like(0), make_complex(*(x / size for x in z.args)))


def power(z: Expr, w: Expr) -> Expr:
    zero = z.like(0)
    found = select(equal(z, zero) & (w.args[0] > 0), zero, exp(multiply(w, log(z))))
    return select(equal(w, zero), z.like(1), found)


def sqrt(z: Expr) -> Expr:
    a, b = z.args
    large = scalars.sqrt(modulus(z) / 2 + abs(a) / 2)
    small = select(scalars.equal(large, 0), 0, abs(b) / large / 2)
    imaginary = select(a < 0, large, small)
    return make_complex(select(a < 0, small, large), select(b < 0, -imaginary, imaginary))


def sin(z: Expr) -> Expr:
    a, b = z.args
    return make_complex(
        trigonometric.sin(a) * exponential.cosh(b), trigonometric.cos(a) * exponential.sinh(b)
    )


def cos(z: Expr) -> Expr:
    a, b = z.args
    return make_complex(
        trigonometric.cos(a) * exponential.cosh(b), -trigonometric.sin(a) * exponential.sinh(b)
    )


def tanh(z: Expr) -> Expr:
    a, b = z.args
    sinh, cos = exponential.sinh(a), trigonometric.cos(b)
    divisor = sinh * sinh + cos * cos
    real = select(divisor < math.inf, sinh * exponential.cosh(a) / divisor, copysign(a.like(1), a))
    real = select(scalars.is_nan(divisor), divisor, real)
    return make_complex(real, trigonometric.sin(b) * cos / divisor)


def _times_i(z: Expr) -> Expr:
    return make_complex(-z.args[1], z.args[0])


def _over_i(z: Expr) -> Expr:
    return make_complex(z.args[1], -z.args[0])


def sinh(z: Expr) -> Expr:
    return _over_i(sin(_times_i(z)))


def cosh(z: Expr) -> Expr:
    return cos(_times_i(z))


def tan(z: Expr) -> Expr:
    return _over_i(tanh(_times_i(z)))


# The inverses follow Kahan (1987). On a branch cut, XLA takes an imaginary part of −0 for +0.


def _roots(z: Expr) -> tuple[Expr, Expr, Expr, Expr]:
    """The parts of √(1 − z) and of √(1 + z), for z moved into the upper half-plane."""
    a, b = z.args[0], abs(z.args[1])
    less, more = sqrt(make_complex(1 - a, b)), sqrt(make_complex(1 + a, b))
    return less.args[0], -less.args[1], more.args[0], more.args[1]


def _with_side(size: Expr, z: Expr) -> Expr:
    return select(z.args[1] < 0, -size, size)


def asin(z: Expr) -> Expr:
    p, q, r, s = _roots(z)
    real = trigonometric.atan2(z.args[0], p * r - q * s)
    return make_complex(real, _with_side(exponential.asinh(p * s - q * r), z))


def acos(z: Expr) -> Expr:
    p, q, r, s = _roots(z)
    real = 2 * trigonometric.atan2(p, r)
    return make_complex(real, -_with_side(exponential.asinh(p * s - q * r), z))


def asinh(z: Expr) -> Expr:
    return _over_i(asin(_times_i(z)))


def acosh(z: Expr) -> Expr:
    angle, size = acos(z).args
    return make_complex(abs(size), _with_side(angle, z))


def atanh(z: Expr) -> Expr:
    a, b = abs(z.args[0]), z.args[1]
    distance = modulus(make_complex(1 - a, b))
    real = exponential.log1p(4 * (a / distance) / distance) / 4
    scale = 1 / scalars.maximum(modulus(z), 1)  # So that no square overflows.
    beside = ((1 - a) * scale) * ((1 + a) * scale) - (b * scale) * (b * scale)
    angle = trigonometric.atan2(2 * (b * scale) * scale, beside) / 2
    return make_complex(copysign(real, z.args[0]), angle)


def atan(z: Expr) -> Expr:
    return _over_i(atanh(_times_i(z)))
