"""Scalar expressions: a graph of pure operations, with constants folded and repeats shared.

Every operation is rounded as written, so a result does not depend on the vector width.
"""

import functools
import itertools
import math
from collections.abc import Callable, Hashable
from typing import Any, TypeAlias

import numpy as np

BOOL, INT32, INT64 = np.dtype(bool), np.dtype("int32"), np.dtype("int64")
FLOAT32, FLOAT64 = np.dtype("float32"), np.dtype("float64")

Operand: TypeAlias = "Expr | float"

_numbers = itertools.count()


class Unsupported(Exception):
    """The program holds something that no kernel can run. The message names it."""


class Expr:
    """One operation. Python numbers among its operands take the dtype of the others.

    Attributes:
        detail: What else defines it, such as a constant's value or the buffer of a load.
        number: Larger than the numbers of its operands.
        ready: The time of the last statement that writes something which it reads.
    """

    __slots__ = ("args", "detail", "dtype", "number", "op", "ready", "users")

    def __init__(
        self, op: str, dtype: np.dtype, args: tuple["Expr", ...] = (), detail: Any = None
    ) -> None:
        self.op, self.dtype, self.args, self.detail = op, dtype, args, detail
        self.number = next(_numbers)
        self.ready: float = max([arg.ready for arg in args], default=0)
        self.users: dict[Hashable, Expr] = {}

    @property
    def is_constant(self) -> bool:
        return self.op == "constant"

    def holds(self, value: float) -> bool:
        return self.op == "constant" and self.detail == value

    def is_zero(self, negative: bool) -> bool:
        """Whether it is the constant 0, and if a float, has that sign."""
        return self.holds(0) and (self.dtype.kind != "f" or np.signbit(self.detail) == negative)

    def like(self, value: Operand) -> "Expr":
        return value if isinstance(value, Expr) else constant(value, self.dtype)

    def __add__(self, other: Operand) -> "Expr":
        other = self.like(other)
        if other.is_zero(negative=True):  # Adding +0 would turn −0 into +0.
            return self
        return other if self.is_zero(negative=True) else apply("add", self, other)

    def __sub__(self, other: Operand) -> "Expr":
        other = self.like(other)
        return self if other.is_zero(negative=False) else apply("sub", self, other)

    def __mul__(self, other: Operand) -> "Expr":
        other = self.like(other)
        return self if other.holds(1) else other if self.holds(1) else apply("mul", self, other)

    def __truediv__(self, other: Operand) -> "Expr":
        other = self.like(other)
        is_moderate = other.is_constant and 2**-100 < other.detail < 2**100
        if is_moderate and math.frexp(other.detail)[0] == 0.5:
            return self * (1 / other.detail)  # The reciprocal of a power of two is exact.
        return apply("div", self, other)

    def __and__(self, other: Operand) -> "Expr":
        return _logical("and", self, self.like(other), neutral=True)

    def __or__(self, other: Operand) -> "Expr":
        return _logical("or", self, self.like(other), neutral=False)

    def __xor__(self, other: Operand) -> "Expr":
        return apply("xor", self, self.like(other))

    def __lshift__(self, other: Operand) -> "Expr":
        return apply("shl", self, self.like(other))

    def __rshift__(self, other: Operand) -> "Expr":
        return apply("shr", self, self.like(other))

    def __lt__(self, other: Operand) -> "Expr":
        return apply("lt", self, self.like(other), dtype=BOOL)

    def __le__(self, other: Operand) -> "Expr":
        return apply("le", self, self.like(other), dtype=BOOL)

    def __gt__(self, other: Operand) -> "Expr":
        return self.like(other) < self

    def __ge__(self, other: Operand) -> "Expr":
        return self.like(other) <= self

    def __rsub__(self, other: float) -> "Expr":
        return self.like(other) - self

    def __rtruediv__(self, other: float) -> "Expr":
        return self.like(other) / self

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> "Expr":
        return apply("neg", self) if self.dtype.kind == "f" else 0 - self

    def __invert__(self) -> "Expr":
        return self ^ ~self.dtype.type(0)

    def __abs__(self) -> "Expr":
        if self.dtype.kind == "f":
            return self if self.op == "abs" else apply("abs", self)
        return select(self < 0, -self, self)

    def __bool__(self) -> bool:
        raise TypeError("An expression has no value until the kernel runs. Use `select`.")


_FOLDS: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "neg": np.negative,
    "abs": np.abs,
    "sqrt": np.sqrt,
    "floor": np.floor,
    "rint": np.rint,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "shl": np.left_shift,
    "shr": np.right_shift,
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "div": np.divide,
    "fmod": np.fmod,
    "quotient": lambda a, b: (a - np.fmod(a, b)) // b,
    "max": np.maximum,
    "min": np.minimum,
}
_COMMUTATIVE = frozenset(["add", "mul", "and", "or", "xor", "eq", "ne", "max", "min"])


def constant(value: Any, dtype: np.dtype) -> Expr:
    if dtype.kind == "c":
        part = np.finfo(dtype).dtype
        return make_complex(constant(np.real(value), part), constant(np.imag(value), part))
    return _constant(dtype.type(value).tobytes(), dtype)


@functools.lru_cache(maxsize=2**14)
def _constant(bits: bytes, dtype: np.dtype) -> Expr:
    return Expr("constant", dtype, detail=np.frombuffer(bits, dtype)[0])


def apply(op: str, *args: Expr, dtype: np.dtype | None = None, detail: Hashable = None) -> Expr:
    """The operation `op`, whose dtype is by default that of its last operand."""
    dtype = args[-1].dtype if dtype is None else dtype
    newest = None
    for arg in args:
        if arg.op != "constant" and (newest is None or arg.number > newest.number):
            newest = arg
    if newest is None:
        if op not in _FOLDS:
            return Expr(op, dtype, args, detail)
        with np.errstate(all="ignore"):
            return constant(_FOLDS[op](*(arg.detail for arg in args)), dtype)
    if op in _COMMUTATIVE and args[0].number > args[1].number:
        args = args[::-1]
    # The newest operand remembers the operation, so no table outlives the program.
    key = (op, dtype, detail, args)
    found = newest.users.get(key)
    if found is None:
        found = newest.users[key] = Expr(op, dtype, args, detail)
    return found


def _logical(op: str, a: Expr, b: Expr, neutral: bool) -> Expr:
    if a.dtype == BOOL:
        for known, other in ((a, b), (b, a)):
            if known.is_constant:
                return other if known.detail == neutral else known
    return a if a is b else apply(op, a, b)


def make_complex(real: Expr, imaginary: Expr) -> Expr:
    """A pair, which lowering takes apart again: no later stage sees a complex number."""
    return Expr("complex", np.result_type(real.dtype, np.complex64), (real, imaginary))


def parts(x: Expr) -> tuple[Expr, ...]:
    return x.args if x.op == "complex" else (x,)


def from_parts(*xs: Expr) -> Expr:
    return make_complex(*xs) if len(xs) == 2 else xs[0]


def equal(a: Expr, b: Operand) -> Expr:
    return apply("eq", a, a.like(b), dtype=BOOL)


def unequal(a: Expr, b: Operand) -> Expr:
    return apply("ne", a, a.like(b), dtype=BOOL)


def is_nan(x: Expr) -> Expr:
    return unequal(x, x)


def is_finite(x: Expr) -> Expr:
    return abs(x) < math.inf


def select(condition: Expr, yes: Operand, no: Operand) -> Expr:
    """At least one of `yes` and `no` is an expression."""
    model = yes if isinstance(yes, Expr) else no
    assert isinstance(model, Expr)
    yes, no = model.like(yes), model.like(no)
    if condition.is_constant or yes is no:
        return yes if yes is no or condition.detail else no
    if model.op == "complex":
        return make_complex(*map(select, (condition, condition), yes.args, no.args))
    # Under the same condition, an inner choice is already made.
    yes = yes.args[1] if yes.op == "select" and yes.args[0] is condition else yes
    no = no.args[2] if no.op == "select" and no.args[0] is condition else no
    return apply("select", condition, yes, no)


def fma(a: Expr, b: Operand, c: Operand) -> Expr:
    """ab + c, rounded once."""
    b, c = a.like(b), a.like(c)
    if a.dtype.kind != "f" or a.holds(1) or b.holds(1) or c.is_zero(negative=True):
        return a * b + c
    return apply("fma", a, b, c)


def maximum(a: Expr, b: Operand) -> Expr:
    """NaN wins, and +0 is larger than −0."""
    return _extreme("max", a, a.like(b))


def minimum(a: Expr, b: Operand) -> Expr:
    return _extreme("min", a, a.like(b))


def _extreme(op: str, a: Expr, b: Expr) -> Expr:
    if a.dtype.kind != "f":
        return (a | b if op == "max" else a & b) if a.dtype == BOOL else apply(op, a, b)
    if op == "max" and is_magnitude(a) and is_magnitude(b):
        # Magnitudes are ordered like their bits, with NaN on top.
        return as_magnitude(apply(op, bits_of(a), bits_of(b)), a.dtype)
    for bound, x in ((a, b), (b, a)):
        if bound.is_constant and not np.isnan(bound.detail):
            beyond = bound > x if op == "max" else bound < x
            if bound.detail == 0 and np.signbit(bound.detail) == (op == "min"):
                beyond = bound >= x if op == "max" else bound <= x
            return select(beyond, bound, x)
    return apply(op, a, b)


def as_magnitude(bits: Expr, dtype: np.dtype) -> Expr:
    """The float with these bits, whose sign is known to be clear."""
    return apply("bitcast", bits, dtype=dtype, detail="size")


def is_magnitude(x: Expr) -> bool:
    return x.op == "abs" or (x.op == "bitcast" and x.detail == "size")


def clamp(low: Operand, x: Expr, high: Operand) -> Expr:
    return minimum(maximum(x, low), high)


def sqrt(x: Expr) -> Expr:
    return apply("sqrt", x)


def floor(x: Expr) -> Expr:
    return apply("floor", x)


def rint(x: Expr) -> Expr:
    """The nearest integer; of two, the even one."""
    return apply("rint", x)


def copysign(size: Expr, sign: Expr) -> Expr:
    return apply("copysign", size, sign)


def convert(x: Expr, dtype: np.dtype) -> Expr:
    """As C converts: a float that is out of an integer's range gives anything."""
    if x.dtype == dtype:
        return x
    if dtype == BOOL:
        return unequal(x, 0)
    if x.is_constant:
        with np.errstate(all="ignore"):
            return constant(x.detail.astype(dtype), dtype)
    return apply("convert", x, dtype=dtype)


def bitcast(x: Expr, dtype: np.dtype) -> Expr:
    x = x.args[0] if x.op == "bitcast" else x
    if x.dtype == dtype:
        return x
    if x.is_constant:
        return constant(x.detail.view(dtype), dtype)
    return apply("bitcast", x, dtype=dtype)


def bits_of(x: Expr) -> Expr:
    """The signed integer with the same bits."""
    return bitcast(x, np.dtype(f"int{8 * x.dtype.itemsize}"))


def rarely(condition: Expr, function: Callable[[Expr], Expr], x: Expr, otherwise: Expr) -> Expr:
    """`function(x)` where `condition` holds. It is kept out of line, and skipped if possible."""
    if condition.is_constant:
        return function(x) if condition.detail else otherwise
    return apply("rarely", condition, x, otherwise, detail=function)
