"""Compiles a user's function with its derivatives, for a solver that calls it as a link."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxopt_lectures.compiler.calls.direct import DirectCall
from jaxopt_lectures.compiler.footprint import footprint
from jaxopt_lectures.compiler.request import Request
from jaxopt_lectures.core.batch import Batch
from jaxopt_lectures.drivers.direct.compiled import Signature, compiled
from jaxopt_lectures.problems.external.links import Callee, padded
from jaxopt_lectures.pytrees.records import Static
from jaxopt_lectures.tracing.caches import MOST_PROGRAMS, bounded, without_collection
from jaxopt_lectures.tracing.lengths import with_length
from jaxopt_lectures.tracing.quirks import in_either_mode, with_constants_as_arguments
from jaxopt_lectures.tracing.staging import ComparableJaxpr

Arrays = list[jax.Array]

# A function with one of these runs long enough to be worth optimising in full.
_HEAVY = {"cholesky", "eigh", "fft", "lu", "qr", "scan", "svd", "triangular_solve", "while"}


@dataclasses.dataclass(frozen=True)
class CompiledCallee:
    """Its `call` takes x, the `constants` of the derivatives, and the function's other operands.

    Attributes:
        axes: For each of the latter, that which is padded to this `length`, if any.
    """

    call: DirectCall
    constants: Sequence[Any]
    axes: Sequence[int | None]
    length: int

    def bound(self, operands: Sequence[Any]) -> tuple[DirectCall, list[Any]]:
        pairs = zip([*self.constants, *operands], self.axes, strict=True)
        own = [x if axis is None else padded(x, self.length, axis=axis) for x, axis in pairs]
        return self.call, [0.0, *own]


@bounded
@functools.lru_cache(maxsize=MOST_PROGRAMS)
@without_collection()
def compiled_callee(callee: Callee, order: int, _: Any) -> CompiledCallee | None:
    """With derivatives up to this `order`, under the settings in the last argument. A function that
    treats its points one by one is compiled for the padded length, and so serves many."""
    kinds: list[Any] = [var.aval for var in callee.program.jaxpr.invars]
    others = kinds[: callee.places.start] + kinds[callee.places.stop :]
    like = callee.variables
    vector = jax.ShapeDtypeStruct((sum(own.size for own in like),), like[0].dtype)
    closed = jax.make_jaxpr(functools.partial(_derivatives, callee, order))(vector, *others)
    jaxpr: Any = with_constants_as_arguments(closed.jaxpr)
    count = len(closed.consts)
    axes: list[int | None] = [None] * (len(jaxpr.invars) - 1)
    if callee.length is not None:
        length = jax.tree.leaves(callee.program.output)[0].shape[0]
        if length != vector.size and (longer := with_length(jaxpr, length, callee.length)):
            shapes = [own.aval.shape for k, own in enumerate(jaxpr.invars) if k != count]
            jaxpr, axes = longer, [own.index(length) if length in own else None for own in shapes]
    kinds = [var.aval for var in jaxpr.invars]
    shapes = [jax.ShapeDtypeStruct(x.shape, x.dtype, weak_type=x.weak_type) for x in kinds]
    how = Static((ComparableJaxpr.plain(jaxpr), count, order, callee.length))
    batch = Batch.of((shapes.pop(count), shapes, how))
    is_light = _HEAVY.isdisjoint(footprint(closed).primitives)
    request = Request(is_compact=is_light, is_awaited=True, is_link=True)
    found = compiled(Signature.of(_end_to_end, batch, request))
    if found is None or found.with_prelude or found.tables:
        return None
    return CompiledCallee(found.call, closed.consts, axes, callee.length or 0)


def _derivatives(callee: Callee, order: int, vector: jax.Array, *others: Any) -> list[Arrays]:
    """The function's outputs, and each of their derivatives with the axes of x first."""
    like, first = callee.variables, callee.places.start

    def function(vector: jax.Array) -> Arrays:
        parts = lax.split(vector, [own.size for own in like]) if like[1:] else [vector]
        x = [part.reshape(own.shape) for part, own in zip(parts, like, strict=True)]
        return callee.program(*others[:first], *x, *others[first:])

    def with_slopes(vector: jax.Array) -> list[Arrays]:
        is_wide = vector.size > sum(own.size for own in jax.tree.leaves(callee.program.output))
        forward, reverse = (
            functools.partial(own, function, vector) for own in (_forward, _reverse)
        )
        return list(in_either_mode(forward, reverse, callee.autodiff, forward_first=not is_wide))

    if order == 1:
        return with_slopes(vector)
    (values, slopes), (_, curvatures) = _forward(with_slopes, vector)
    return [values, slopes, curvatures]


def _forward(function: Callable[[jax.Array], Any], vector: jax.Array) -> tuple[Any, Any]:
    along = jax.vmap(lambda change: jax.jvp(function, (vector,), (change,)), out_axes=(None, 0))
    return along(_identity(vector.size, vector.dtype))


def _reverse(function: Callable[[jax.Array], Arrays], vector: jax.Array) -> tuple[Arrays, Arrays]:
    values, pull_back = jax.vjp(function, vector)
    if [own.shape for own in values] == [()]:
        return values, list(pull_back([np.ones((), vector.dtype)]))

    def shaped(table: jax.Array) -> Arrays:
        parts = lax.split(table, [own.size for own in values], axis=1)
        return [x.reshape(len(x), *own.shape) for x, own in zip(parts, values, strict=True)]

    rows = jax.vmap(pull_back)(shaped(_identity(sum(own.size for own in values), vector.dtype)))
    return values, shaped(rows[0].T)


def _identity(size: int, dtype: Any) -> jax.Array:
    rows, columns = (lax.broadcasted_iota(np.int32, (size, size), axis) for axis in (0, 1))
    return lax.convert_element_type(lax.eq(rows, columns), dtype)


@jax.jit
def _end_to_end(inputs: tuple[jax.Array, Arrays, Static]) -> jax.Array:
    """The derivatives in one vector, as `tracing.links` reads them. Padding is zero, unless the
    program has computed it."""
    vector, operands, how = inputs
    program, count, order, length = how.value
    found = jax.core.eval_jaxpr(program.jaxpr, (), *operands[:count], vector, *operands[count:])
    parts, leaves = [], len(found) // (order + 1)
    for k in range(order + 1):
        own = found[k * leaves : (k + 1) * leaves]
        if length is not None and own[0].shape[k] < length:
            edges = [(0, (length - n) * (axis == k)) for axis, n in enumerate(own[0].shape)]
            own = [jnp.pad(own[0], edges)]
        tables = [lax.reshape(x, (vector.size**k, math.prod(x.shape[k:]))) for x in own]
        parts.append(lax.concatenate(tables, 1).ravel())
    return lax.concatenate(parts, 0)
