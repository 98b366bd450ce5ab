"""A random permutation whose entries are computed as they are needed.

`jax.random.permutation` sorts, which on a CPU can cost as much as the epoch that it serves, and
every solve of a batch would have to store one.
"""

import jax
import jax.numpy as jnp
from jax import lax

_ROUNDS = 24  # An entry escapes every swap with a chance of 2⁻²⁴.


def shuffled(places: jax.Array, count: int, seed: jax.Array, epoch: jax.Array) -> jax.Array:
    """The entries at `places` of a permutation of 0 … `count` − 1 that `seed` and `epoch` choose.

    Each round pairs i with (k − i) mod `count` for a random k, and a coin decides whether the two
    swap (Hoang, Morris and Rogaway, 2012). `seed` holds two random uint32.
    """
    size = jnp.uint32(count)
    stream = _mix(_mix(seed[0] + epoch.astype(jnp.uint32)) ^ seed[1])

    def swap(round_: jax.Array, own: jax.Array) -> jax.Array:
        salt = _mix(stream + round_ * jnp.uint32(0x9E3779B9))
        k = salt % size
        partner = jnp.where(own > k, k + size - own, k - own)
        heads = _mix(jnp.maximum(own, partner) ^ salt) >> 31
        return jnp.where(heads == 1, partner, own)

    rounds = jnp.uint32(0), jnp.uint32(_ROUNDS)
    return lax.fori_loop(*rounds, swap, places.astype(jnp.uint32)).astype(jnp.int32)


def _mix(bits: jax.Array) -> jax.Array:
    """Every bit of the output depends on every bit of the input (MurmurHash3's constants)."""
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):
        bits = (bits ^ (bits >> shift)) * jnp.uint32(factor)
    return bits ^ (bits >> 16)
