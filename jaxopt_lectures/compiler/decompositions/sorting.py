"""Sorts. All are stable, take −0 for +0, and put NaN last."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxopt_lectures.compiler.decompositions.loops import for_each
from jaxopt_lectures.compiler.lowering.interpreter import decomposition
from jaxopt_lectures.pytrees.trees import get_row, set_row

_SHORT = 24  # Up to this length it is faster to compare all pairs.


def _ordinal(x: jax.Array) -> jax.Array:
    """An integer that orders floats from −NaN to +NaN, with −0 below +0."""
    if x.dtype.kind != "f":
        return x
    bits = lax.bitcast_convert_type(x, f"int{8 * x.dtype.itemsize}")
    return jnp.where(bits < 0, bits ^ np.iinfo(bits.dtype).max, bits)


def _keys(x: jax.Array) -> list[jax.Array]:
    if x.dtype.kind == "c":
        return [*_keys(x.real), *_keys(x.imag)]
    if x.dtype.kind == "f":
        x = jnp.where(x == 0, 0, jnp.where(x != x, np.nan, x))
    return [_ordinal(x)]


def _precedes(first: Sequence[jax.Array], second: Sequence[jax.Array]) -> jax.Array:
    found = first[-1] < second[-1]
    for a, b in zip(first[-2::-1], second[-2::-1], strict=True):
        found = (a < b) | ((a == b) & found)
    return found


def _order(keys: Sequence[jax.Array]) -> jax.Array:
    """The places of the entries, from the least."""
    places = jnp.arange(len(keys[0]), dtype=np.int32)
    keys = [*keys, places]
    if len(places) > _SHORT:
        return _merge_exchange(keys)[-1]
    ranks = jnp.sum(_precedes([x[:, None] for x in keys], keys), axis=0, dtype=np.int32)
    return jnp.sum(jnp.where(ranks[:, None] == places, places[:, None], 0), axis=0, dtype=np.int32)


def _merge_exchange(keys: list[jax.Array]) -> list[jax.Array]:
    """Batcher's network, in which all lanes compare the same places: Knuth (1998), 5.2.2M."""
    length, rounds = len(keys[0]), []
    powers = [2**k for k in reversed(range((length - 1).bit_length()))]
    for p in powers:
        rounds += [(p, 0, p), *((p, p, q - p) for q in powers if q > p)]

    def one_round(keys: list[jax.Array], setting: Any) -> tuple[list[jax.Array], None]:
        p, r, d = setting

        def exchange(carry: Any) -> Any:
            i, keys = carry
            a, b = get_row(keys, i), get_row(keys, i + d)
            choose = functools.partial(lax.select, _precedes(b, a))
            keys = set_row(
                set_row(keys, i, list(map(choose, b, a))), i + d, list(map(choose, a, b))
            )
            return ((i | p) + 1) & ~p | r, keys  # The next i whose bit p is r.

        return lax.while_loop(lambda carry: carry[0] + d < length, exchange, (r, keys))[1], None

    return lax.scan(one_round, keys, np.array(rounds))[0]


def _taken(x: jax.Array, places: jax.Array) -> jax.Array:
    return x.at[places].get(mode="clip", wrap_negative_indices=False)


@decomposition("sort", ignores="is_stable")
def _sort(*xs: jax.Array, dimension: int, num_keys: int) -> Any:
    def sort(*rows: jax.Array) -> list[jax.Array]:
        order = _order([key for row in rows[:num_keys] for key in _keys(row)])
        return [_taken(row, order) for row in rows]

    found = for_each(sort, 1, *(jnp.moveaxis(x, dimension, -1) for x in xs))
    return [jnp.moveaxis(y, -1, dimension) for y in found]


@decomposition("top_k", ignores="is_stable")
def _top_k(x: jax.Array, *, k: int, axis: int) -> Any:
    """Unlike a sort, it heeds the signs of zero and of NaN."""

    def largest(row: jax.Array) -> tuple[jax.Array, jax.Array]:
        order = _order([~_ordinal(row)])[:k]
        return _taken(row, order), order

    return [jnp.moveaxis(y, -1, axis) for y in for_each(largest, 1, jnp.moveaxis(x, axis, -1))]
