"""Loops that the decompositions share."""

import math
from collections.abc import Callable
from typing import Any

import jax
from jax import lax


def for_each(function: Callable[..., Any], rank: int, *xs: jax.Array) -> Any:
    """`function` of each problem in turn. One problem has the last `rank` axes of the first."""
    if not (batch := xs[0].shape[:-rank]):
        return function(*xs)
    rows = [x.reshape(math.prod(batch), *x.shape[len(batch) :]) for x in xs]
    found = lax.map(lambda row: function(*row), rows)
    return jax.tree.map(lambda y: y.reshape(*batch, *y.shape[1:]), found)


def part(x: jax.Array, corner: Any, shape: Any) -> jax.Array:
    return lax.dynamic_slice(x, corner, shape, allow_negative_indices=False)


def with_part(x: jax.Array, corner: Any, new: jax.Array) -> jax.Array:
    return lax.dynamic_update_slice(x, new, corner, allow_negative_indices=False)
