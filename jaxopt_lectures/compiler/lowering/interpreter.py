"""Walks a jaxpr, and calls each primitive's rule. What has no rule is refused, never guessed."""

import collections
import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import jax
import numpy as np
from jax.extend.core import JaxprEqn, Literal

from jaxopt_lectures.compiler.ir.scalars import Unsupported, constant
from jaxopt_lectures.compiler.ir.statements import table_of
from jaxopt_lectures.compiler.lowering.builder import Array, Builder
from jaxopt_lectures.tracing.quirks import open_jaxpr

F = TypeVar("F", bound=Callable[..., Any])

# A rule takes the builder, the type of its result (a list if there may be several), its operands,
# and its parameters as keywords.
RULES: dict[str, Callable[..., Any]] = {}

# Parameters that are hints, or that the result's type repeats.
_HINTS = """accuracy precision preferred_element_type out_dtype new_dtype dtype index_dtype
    weak_type sharding out_sharding shape new_sizes unroll indices_are_sorted unique_indices"""
_IGNORED = frozenset(_HINTS.split())
_DTYPES = """bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float32 float64
    complex64 complex128"""
_LARGEST_CONSTANT = 2**20  # Bytes. A constant is written out in the kernel's text.
_MOST_COST = 48  # Of an array that is not stored: bounds the depth of Python's recursion.


def rule(*names: str) -> Callable[[F], F]:
    def register(function: F) -> F:
        RULES.update(dict.fromkeys(names, function))
        return function

    return register


@functools.cache
def checked_dtype(dtype: Any) -> np.dtype:
    if str(dtype) not in _DTYPES.split():
        raise Unsupported(f"it computes with the dtype {dtype}")
    return np.dtype(dtype)


@dataclasses.dataclass(frozen=True)
class ArrayType:
    shape: tuple[int, ...]
    dtype: np.dtype


def type_of(var: Any) -> ArrayType:
    shape = getattr(var.aval, "shape", None)
    if shape is None or not all(isinstance(length, int | np.integer) for length in shape):
        raise Unsupported(f"it computes with {var.aval}, which is no array of a fixed shape")
    return ArrayType(tuple(map(int, shape)), checked_dtype(var.aval.dtype))


def constant_array(b: Builder, value: Any, kind: ArrayType) -> Array:
    try:
        values = np.asarray(value, kind.dtype)
    except TypeError:
        raise Unsupported("an inner function closes over a traced value") from None
    if not values.ndim:
        return b.filled((), constant(values, kind.dtype))
    if values.nbytes > _LARGEST_CONSTANT:
        raise Unsupported(
            f"a jitted function inside it closes over an array of {values.size:,} entries, which "
            "should be passed as an argument"
        )
    return b.in_buffer(table_of(values), kind.shape, kind.dtype)


class Frame:
    """The values of one jaxpr's variables.

    Attributes:
        equations: Those that matter to its outputs.
        uses: How often they and the outputs read each variable.
    """

    def __init__(self, b: Builder, closed: Any) -> None:
        self._builder, self._values = b, dict[Any, Array]()
        self.jaxpr, consts = open_jaxpr(closed)
        self.uses = collections.Counter(variables(self.jaxpr.outvars))
        self.equations: list[JaxprEqn] = []
        for eqn in reversed(self.jaxpr.eqns):
            if eqn.effects or any(var in self.uses for var in eqn.outvars):
                self.uses.update(variables(eqn.invars))
                self.equations.append(eqn)
        self.equations.reverse()
        for var, value in zip(self.jaxpr.constvars, consts, strict=True):
            if var in self.uses:
                self._values[var] = constant_array(b, value, type_of(var))

    def read(self, atoms: Iterable[Any]) -> list[Array]:
        return [
            constant_array(self._builder, atom.val, type_of(atom))
            if isinstance(atom, Literal)
            else self._values[atom]
            for atom in atoms
        ]

    def bind(self, names: Iterable[Any], arrays: Iterable[Array]) -> None:
        for var, array in zip(names, arrays, strict=True):
            uses = self.uses[var]
            if uses > 1 and array.factors is not None:
                array = dataclasses.replace(array, factors=None)
            if uses > 1 or (uses and array.cost > _MOST_COST):
                array = self._builder.reusable(array)
            self._values[var] = array

    def run(self, equations: Iterable[JaxprEqn]) -> None:
        for eqn in equations:
            function, parameters = _rule_for(eqn)
            kinds, is_list = list(map(type_of, eqn.outvars)), eqn.primitive.multiple_results
            if all(0 in kind.shape for kind in kinds):
                found = [self._builder.listed(kind.shape, kind.dtype, []) for kind in kinds]
            elif is_list:
                found = function(self._builder, kinds, *self.read(eqn.invars), **parameters)
            else:
                found = [function(self._builder, kinds[0], *self.read(eqn.invars), **parameters)]
            self.bind(eqn.outvars, found)


def variables(atoms: Iterable[Any]) -> list[Any]:
    return [atom for atom in atoms if not isinstance(atom, Literal)]


def evaluate(b: Builder, closed: Any, arguments: Sequence[Array]) -> list[Array]:
    frame = Frame(b, closed)
    frame.bind(frame.jaxpr.invars, arguments)
    frame.run(frame.equations)
    return frame.read(frame.jaxpr.outvars)


def evaluate_function(
    b: Builder, function: Callable[..., Any], arguments: Sequence[Array]
) -> list[Array]:
    """As `evaluate`, for a function that is written in JAX."""
    shapes = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in arguments]
    with jax.enable_x64(True):
        closed = jax.make_jaxpr(function)(*shapes)
    return evaluate(b, closed, arguments)


def _rule_for(eqn: JaxprEqn) -> tuple[Callable[..., Any], dict[str, Any]]:
    name = eqn.primitive.name
    if name not in RULES:
        raise Unsupported(f"it uses the primitive `{name}`")
    parameters = {key: value for key, value in eqn.params.items() if key not in _IGNORED}
    known = _keywords(RULES[name])
    if known is not None and (unknown := parameters.keys() - known):
        raise Unsupported(f"it uses the primitive `{name}` with the parameter `{min(unknown)}`")
    return RULES[name], parameters


@functools.cache
def _keywords(function: Callable[..., Any]) -> frozenset[str] | None:
    """None if the rule takes any."""
    spec = inspect.getfullargspec(function)
    return None if spec.varkw else frozenset(spec.kwonlyargs)
