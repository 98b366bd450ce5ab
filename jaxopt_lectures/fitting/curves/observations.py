"""Takes in the data of a fit, and lines them up with the observations y."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxopt_lectures.core.each import (
    Each,
    is_each,
    one_solve,
    tables_as_arrays,
    unmarked,
    varying,
)
from jaxopt_lectures.core.inputs.data import as_data
from jaxopt_lectures.pytrees.records import PyTree
from jaxopt_lectures.pytrees.trees import is_traced


def as_spread(spread: PyTree, data: PyTree) -> PyTree:
    """A list with a standard deviation for each of several data sets stays a list."""
    sets = unmarked(tables_as_arrays(data))
    if not all(isinstance(own, list | tuple) for own in (sets, spread)) or len(spread) != len(sets):
        return spread
    entries = [np.asarray(own, float) if isinstance(own, int | float) else own for own in spread]
    return jax.tree.unflatten(jax.tree.structure(sets, is_leaf=lambda n: n is not sets), entries)


def with_nan_masked(t: PyTree) -> PyTree:
    def masked(leaf: Any) -> Any:
        has_nan = not is_traced(leaf) and hasattr(leaf, "__array__") and np.isnan(leaf).any()
        return np.ma.masked_invalid(np.asarray(leaf)) if has_nan else leaf

    return jax.tree.map(masked, as_data("t", t))


def leave_out_masked(t: PyTree, y: PyTree, sigma: PyTree) -> tuple[PyTree, PyTree, PyTree]:
    """With an infinite `sigma` for each observation that is masked, or whose `t` or `sigma` is."""
    if not any(map(np.ma.is_masked, jax.tree.leaves((t, y, sigma)))):
        return t, y, sigma
    y, sigma = tables_as_arrays(y), tables_as_arrays(sigma)
    masked_t = [leaf for leaf in jax.tree.leaves(t) if np.ma.is_masked(leaf)]

    def widened(data: Any, own: Any) -> Any:
        is_masked = np.ma.isMaskedArray(data)
        mask = np.ma.getmaskarray(data) if is_masked else np.zeros(np.shape(data), bool)
        for other in (own, *masked_t):
            if np.ma.is_masked(other):
                mask = mask | _mask_like_y(other, mask)
        own = own.filled(1) if np.ma.isMaskedArray(own) else own
        return (jnp if is_traced(own) else np).where(mask, np.inf, own)

    marker = next(filter(is_each, jax.tree.leaves((t, y, sigma), is_leaf=is_each)), None)
    sigma = jax.tree.map(widened, unmarked(y), for_each_set(unmarked(sigma), unmarked(y)))
    has_rows = jax.tree.leaves(sigma)[0].ndim > jax.tree.leaves(one_solve(y))[0].ndim
    # A NaN in t would reach the derivatives, so a masked t takes a value that the others have.
    t = jax.tree.map(lambda a: a.filled(a.compressed()[:1].sum()) if np.ma.is_masked(a) else a, t)
    return t, y, marker.holding(sigma) if marker and has_rows else sigma


def with_gaps(sigma: PyTree, y: PyTree, lengths: np.ndarray) -> PyTree:
    """The `sigma` of a batch, infinite beyond the length of each of its curves `y`."""

    def of(y: Any, own: Any, is_own: bool) -> Any:
        library = jnp if is_traced(own) else np.ma if np.ma.isMaskedArray(own) else np
        if is_own:  # Its axes after the first line up with the last of `y`.
            own = own.reshape(len(own), *[1] * (y.ndim - own.ndim), *own.shape[1:])
        is_gap = np.arange(y.shape[1]) >= lengths[:, None]
        found = library.where(is_gap.reshape(*is_gap.shape, *[1] * (y.ndim - 2)), np.inf, own)
        return found.astype(jnp.result_type(y, own, 1.0)) if y.dtype.kind == "f" else found

    sigma = as_spread(sigma, y := unmarked(y))
    flags = jax.tree.unflatten(jax.tree.structure(unmarked(sigma)), varying(sigma))
    spreads = for_each_set(unmarked(sigma), y), for_each_set(flags or False, y)
    return Each(jax.tree.map(of, y, *spreads))


def _mask_like_y(array: Any, like: np.ndarray) -> np.ndarray:
    try:
        return np.ma.getmaskarray(array) | np.zeros_like(like)
    except ValueError:
        raise ValueError(
            f"A masked `t` or `sigma` of shape {array.shape} does not show which entries of `y`, "
            f"of shape {like.shape}, to leave out. Mask `y` instead."
        ) from None


def for_each_set(spread: PyTree, data: PyTree, name: str = "sigma") -> PyTree:
    """`spread`, a prefix of `data`, with a leaf for each of its leaves. None stands for one."""
    try:
        return jax.tree.broadcast(1.0 if spread is None else spread, data)
    except ValueError:
        raise ValueError(
            f"`{name}` must be one number or array, or have an entry for each data set in "
            f"{jax.tree.structure(data)}."
        ) from None


def shaped_like(name: str, array: Any, like: Any) -> jax.Array:
    try:
        return jnp.broadcast_to(array, jnp.shape(like))
    except ValueError:
        is_square = jnp.shape(array) == 2 * jnp.shape(like) and name == "`sigma`"
        hint = (
            "Pass a matrix as `covariance`."
            if is_square
            else "For a batch, `y` must be wrapped in `each`, with one curve in each row."
        )
        raise ValueError(
            f"{name} has shape {jnp.shape(array)}, which does not broadcast to the shape of `y`, "
            f"{jnp.shape(like)}. {hint}"
        ) from None
