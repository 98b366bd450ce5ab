"""Products and norms for the solvers' own algebra, at full precision on every backend."""

import jax
import jax.numpy as jnp
from jax import lax

# Below this many entries a broadcast and sum, which fuses with its neighbours, beats a `dot`.
_SMALL_MATRIX = 4096


def dot(a: jax.Array, b: jax.Array) -> jax.Array:
    return jnp.sum(a * b)


def max_norm(vector: jax.Array) -> jax.Array:
    return jnp.max(jnp.abs(vector))


def outer(a: jax.Array, b: jax.Array) -> jax.Array:
    return a[:, None] * b[None, :]


def vecmat(vector: jax.Array, matrix: jax.Array) -> jax.Array:
    """vᵀM. On small matrices it is faster than `matvec`, so symmetric ones use it."""
    if matrix.size < _SMALL_MATRIX:
        return jnp.sum(vector[:, None] * matrix, axis=0)
    return jnp.matmul(vector, matrix, precision=lax.Precision.HIGHEST)


def matvec(matrix: jax.Array, vector: jax.Array) -> jax.Array:
    """Mv."""
    if matrix.size < _SMALL_MATRIX:
        return jnp.sum(matrix * vector[None, :], axis=1)
    return jnp.matmul(matrix, vector, precision=lax.Precision.HIGHEST)


def diagonal(matrix: jax.Array) -> jax.Array:
    """The diagonal of a square matrix, without a gather."""
    return matrix.reshape(-1)[:: len(matrix) + 1]


def generic_vector(like: jax.Array) -> jax.Array:
    """A fixed vector with entries in [0, 1) and no symmetry that a problem is likely to share."""
    index = jnp.arange(1, like.size + 1, dtype=jnp.uint32)
    mixed = index * jnp.uint32(0x9E3779B1)  # 2³²/φ: Fibonacci hashing, applied twice.
    mixed = (mixed ^ (mixed >> 15)) * jnp.uint32(0x9E3779B1)
    return (mixed >> 8).astype(like.dtype) / 2**24
