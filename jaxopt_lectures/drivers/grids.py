"""A batch with several axes or a mask runs as one list of solves, and then gets its shape back.
One with `ragged` data runs as a few lists, each of about one length."""

import functools
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxopt_lectures.compiler.calls.rows import map_rows
from jaxopt_lectures.core.each import Each, EachOfGrid, at_rows, batch_size, is_each
from jaxopt_lectures.core.inputs.ragged import ragged_in
from jaxopt_lectures.core.result import Result
from jaxopt_lectures.core.status import Status
from jaxopt_lectures.drivers.lengths import at_length, groups_of
from jaxopt_lectures.pytrees.records import PyTree
from jaxopt_lectures.pytrees.trees import is_float, is_key, is_traced

T = TypeVar("T")


def batch_shape(arguments: dict[str, PyTree]) -> tuple[int, ...]:
    """That which all `each` in the named arguments share; for a single solve, ()."""
    if not (nodes := list(filter(is_each, jax.tree.leaves(arguments, is_leaf=is_each)))):
        return ()
    grids = {node.shape for node in nodes if isinstance(node, EachOfGrid)}
    if len(grids) > 1:
        raise ValueError(f"Every `each` must have the same leading axes, but they are {grids}.")
    size = batch_size(arguments)
    return () if size is None else next(iter(grids), (size,))


def over_grid(
    run: Callable[..., T], arguments: dict[str, PyTree], where: Any = None, is_whole: bool = False
) -> T:
    """`run(**arguments)` for the solves that `where` picks. It gives a row for each. If they must
    run as one batch, as for an observer, it `is_whole`."""
    shape = batch_shape(arguments)
    if shape and ragged_in(arguments):
        run = functools.partial(_over_lengths, run, is_whole)
    if where is None and len(shape) < 2:
        return run(**arguments)
    if where is None:
        return with_shape(run(**at_rows(arguments, slice(None))), shape)
    mask = _checked(where, shape).reshape(-1)
    if is_traced(mask):  # The number of solves must be known, so all of them run.
        found, places = run(**at_rows(arguments, slice(None))), jnp.arange(mask.size)
    else:
        rows = np.flatnonzero(mask) if mask.any() else slice(1)
        found, places = run(**at_rows(arguments, rows)), np.maximum(np.cumsum(mask) - 1, 0)
    found = jax.tree.map(lambda rows: _scattered(rows, places, mask), found)
    if isinstance(found, Result):
        found = replace(found, status=jnp.where(mask, found.status.T, Status.SKIPPED.value).T)
    return with_shape(found, shape)


def _over_lengths(run: Callable[..., T], is_whole: bool, **arguments: Any) -> T:
    groups = groups_of(arguments, is_whole)
    if len(groups) > 1 and not (arguments.get("key") is None or is_each(arguments["key"])):
        arguments["key"] = Each(jax.random.split(arguments["key"], batch_shape(arguments)[0]))
    parts = [run(**at_length(at_rows(arguments, rows), length)) for rows, length in groups]
    order = np.argsort(np.concatenate([rows for rows, _ in groups]))

    def joined(*columns: Any) -> Any:
        return (np if isinstance(columns[0], np.ndarray) else jnp).concatenate(columns)[order]

    return jax.tree.map(functools.partial(by_rows, joined), *parts) if parts[1:] else parts[0]


def with_shape(rows: T, shape: tuple[int, ...]) -> T:
    """`rows` with these axes in place of the first."""
    return jax.tree.map(lambda leaf: by_rows(lambda a: a.reshape(*shape, *a.shape[1:]), leaf), rows)


def map_grid(function: Callable[[PyTree], T], found: PyTree, shape: tuple[int, ...]) -> T:
    """`function` of each solve's part of what a batch of this `shape` has `found`."""
    if not shape:
        return function(found)
    rows = jax.tree.map(lambda a: a.reshape(math.prod(shape), *a.shape[len(shape) :]), found)
    return with_shape(map_rows(function, rows), shape)


def by_rows(move: Callable[..., Any], *leaves: Any) -> jax.Array:
    """`move` in NumPy if it can be, since JAX would compile it for every new shape."""
    if is_traced(leaves) or is_key(leaves[0]):
        return move(*map(jnp.asarray, leaves))
    return jax.device_put(move(*map(np.asarray, leaves)))


def _scattered(rows: jax.Array, places: Any, mask: Any) -> jax.Array:
    def scatter(rows: Any, places: Any, mask: Any) -> Any:
        if is_key(rows):
            return rows[places]
        blank = np.array(np.nan if is_float(rows) else 0, rows.dtype)
        library = np if isinstance(rows, np.ndarray) else jnp
        return library.where(mask.reshape(-1, *[1] * (rows.ndim - 1)), rows[places], blank)

    return by_rows(scatter, rows, places, mask)


def _checked(where: Any, shape: tuple[int, ...]) -> Any:
    mask = where if is_traced(where) else np.asarray(where)
    if not shape:
        raise ValueError("`where` picks solves from a batch, but nothing is wrapped in `each`.")
    if mask.shape != shape:
        hint = " For more axes, give `each` their number as `axes`." * (mask.ndim > len(shape))
        raise ValueError(f"`where` has the shape {mask.shape}, but the batch has {shape}.{hint}")
    if mask.dtype != bool and (is_traced(mask) or not np.isin(mask, (0, 1)).all()):
        raise TypeError(f"`where` must hold True and False, but has the dtype {mask.dtype}.")
    return mask != 0
