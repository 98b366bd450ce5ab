"""Running totals, places of extremes, and reductions by any function."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import jaxpr_as_fun

from jaxopt_lectures.compiler.lowering.interpreter import decomposition

_LONGEST_PLAIN_SUM = 128


def _first_extreme(extreme: Callable[..., jax.Array], x: jax.Array, *, axes: Any) -> jax.Array:
    """NaN counts as the most extreme."""
    (axis,) = axes
    is_extreme = (x == extreme(x, axis, keepdims=True)) | (x != x)
    places = lax.broadcasted_iota(np.int32, x.shape, axis)
    return jnp.min(jnp.where(is_extreme, places, x.shape[axis] - 1), axis)


decomposition("argmax", ignores="index_dtype")(functools.partial(_first_extreme, jnp.max))
decomposition("argmin", ignores="index_dtype")(functools.partial(_first_extreme, jnp.min))


def _cumulative(combine: Callable[..., Any], x: jax.Array, *, axis: int, reverse: bool) -> Any:
    rows = jnp.moveaxis(jnp.flip(x, axis) if reverse else x, axis, 0)
    later = lax.scan(lambda total, row: (combine(total, row),) * 2, rows[0], rows[1:])[1]
    found = jnp.moveaxis(jnp.concatenate([rows[:1], later]), 0, axis)
    return jnp.flip(found, axis) if reverse else found


@decomposition("cumsum")
def _cumulative_sum(x: jax.Array, *, axis: int, reverse: bool) -> Any:
    if x.dtype in (np.float32, np.complex64) and x.shape[axis] > _LONGEST_PLAIN_SUM:
        x = x.astype(np.promote_types(x.dtype, np.float64))  # Or its rounding would pile up.
    x = jnp.where(x == 0, 0, x) if x.dtype.kind == "f" else x  # XLA's sums are never −0.
    return _cumulative(lax.add, x, axis=axis, reverse=reverse)


@decomposition("cumlogsumexp")
def _cumulative_log_sum(x: jax.Array, *, axis: int, reverse: bool) -> Any:
    return _cumulative(jnp.logaddexp, jnp.logaddexp(x, -np.inf), axis=axis, reverse=reverse)


_CUMULATIVE: dict[str, Callable[..., Any]] = {
    "cumprod": lax.mul,
    "cummax": lax.max,
    "cummin": lax.min,
}
for _name, _combine in _CUMULATIVE.items():
    decomposition(_name)(functools.partial(_cumulative, _combine))


@decomposition("reduce", ignores="computation")
def _reduce(*xs: jax.Array, jaxpr: Any, dimensions: Any) -> Any:
    operands, starts = xs[: len(xs) // 2], xs[len(xs) // 2 :]
    kept = [n for axis, n in enumerate(operands[0].shape) if axis not in dimensions]
    count = math.prod(operands[0].shape[axis] for axis in dimensions)
    rows = [
        jnp.moveaxis(x, dimensions, range(len(dimensions))).reshape(count, *kept) for x in operands
    ]
    combine = jaxpr_as_fun(jaxpr)
    for _ in kept:
        combine = jax.vmap(combine)
    first = [jnp.broadcast_to(start, kept) for start in starts]
    return lax.scan(lambda totals, row: (combine(*totals, *row), None), first, rows)[0]
