"""Sliding windows with any function, and the derivatives of those that take an extreme."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxopt_lectures.compiler.lowering.interpreter import decomposition
from jaxopt_lectures.compiler.lowering.rules import refuse_unless


def _places(
    shape: Any, window: Any, strides: Any, padding: Any, base_dilation: Any, dilation: Any
) -> np.ndarray:
    """The flat index of each window's entries, which run along a last axis. Padding has −1."""
    found, is_inside, rank = np.zeros((), np.int32), np.True_, len(shape)
    for axis, (n, (low, high), gap) in enumerate(zip(shape, padding, base_dilation, strict=True)):
        offsets = np.arange(window[axis]) * dilation[axis]
        room = low + max((n - 1) * gap + 1, 0) + high - offsets[-1]
        at = np.add.outer(np.arange(0, room, strides[axis]), offsets) - low
        at = np.expand_dims(at, [a for a in range(2 * rank) if a % rank != axis])
        found, is_inside = (
            found * n + at // gap,
            is_inside & (at % gap == 0) & (at >= 0) & (at < n * gap),
        )
    return np.where(is_inside, found, -1).astype(np.int32).reshape(*found.shape[:rank], -1)


def _entries(x: jax.Array, fill: Any, places: np.ndarray) -> jax.Array:
    return jnp.append(x, jnp.asarray(fill, x.dtype))[places]


@decomposition("reduce_window")
def _reduce_window(
    *xs: jax.Array,
    jaxpr: Any,
    consts: Any,
    window_dimensions: Any,
    window_strides: Any,
    padding: Any,
    base_dilation: Any,
    window_dilation: Any,
) -> Any:
    refuse_unless(not consts, "`reduce_window` with a function that closes over an array")
    operands, starts = xs[: len(xs) // 2], xs[len(xs) // 2 :]
    places = _places(
        xs[0].shape, window_dimensions, window_strides, padding, base_dilation, window_dilation
    )

    def combine(a: Any, b: Any) -> Any:
        return tuple(jax.core.eval_jaxpr(jaxpr, (), *a, *b))

    entries = tuple(map(functools.partial(_entries, places=places), operands, starts))
    return lax.reduce(entries, starts, combine, [places.ndim - 1])


def _chosen(x: jax.Array, places: np.ndarray, keeps: Any) -> jax.Array:
    """In each window, the place that is left when the one so far `keeps` against each next."""
    worst = -np.inf if keeps is lax.ge_p else np.inf

    def choose(old: Any, new: Any) -> Any:
        return tuple(map(functools.partial(lax.select, keeps.bind(old[0], new[0])), old, new))

    starts = np.asarray(worst, x.dtype), np.int32(-1)
    return lax.reduce((_entries(x, worst, places), places), starts, choose, [places.ndim - 1])[1]


@decomposition("select_and_gather_add")
def _select_and_gather(
    tangents: jax.Array,
    x: jax.Array,
    *,
    select_prim: Any,
    window_dimensions: Any,
    window_strides: Any,
    padding: Any,
    base_dilation: Any,
    window_dilation: Any,
) -> jax.Array:
    places = _places(
        x.shape, window_dimensions, window_strides, padding, base_dilation, window_dilation
    )
    return jnp.append(tangents, 0)[_chosen(x, places, select_prim)]


@decomposition("select_and_scatter_add")
def _select_and_scatter(
    source: jax.Array,
    x: jax.Array,
    *,
    select_prim: Any,
    window_dimensions: Any,
    window_strides: Any,
    padding: Any,
) -> jax.Array:
    ones = [1] * x.ndim
    places = _places(x.shape, window_dimensions, window_strides, padding, ones, ones)
    chosen = _chosen(x, places, select_prim)
    chosen = jnp.where(chosen < 0, places[..., 0], chosen)  # Here the first entry needs no win.
    return jnp.zeros(x.size + 1, x.dtype).at[chosen].add(source)[:-1].reshape(x.shape)
