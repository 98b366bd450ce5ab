"""Eigenvalues and eigenvectors of a symmetric matrix."""

import jax
import jax.numpy as jnp
from jax import lax

from jaxopt_lectures.linalg.lapack import SMALL_ORDER, library_call
from jaxopt_lectures.linalg.products import diagonal, max_norm

_MAX_SWEEPS = 16  # Jacobi's method converges quadratically; order 16 takes about 7.


def eigh(matrix: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The eigenvalues, in no set order, and the eigenvectors as rows."""
    if len(matrix) <= SMALL_ORDER:
        return _jacobi(matrix)
    values, columns = library_call(lambda a: tuple(jnp.linalg.eigh(a)), matrix)
    return values, columns.T


def _jacobi(matrix: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Jacobi's method in round-robin order: row i of the top half meets row i of the bottom."""
    order = len(matrix)
    half = (order + 1) // 2
    identity = jnp.eye(2 * half, dtype=matrix.dtype)
    negligible = jnp.finfo(matrix.dtype).eps * max_norm(matrix)

    def one_round(_: jax.Array, pair: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        a, vectors = pair
        coupling, entries = diagonal(a[:half, half:]), diagonal(a)
        gap = (entries[half:] - entries[:half]) / (2 * coupling)
        tangent = jnp.where(gap < 0, -1, 1) / (jnp.abs(gap) + jnp.sqrt(1 + gap**2))
        tangent = jnp.where(coupling == 0, 0, tangent)[:, None]
        cosine = 1 / jnp.sqrt(1 + tangent**2)

        def rotate(rows: jax.Array) -> jax.Array:
            top = cosine * (rows[:half] - tangent * rows[half:])
            bottom = cosine * (tangent * rows[:half] + rows[half:])
            if half == 1:
                return jnp.concatenate([top, bottom])
            # All rows but the first move round one place, and are home again after a sweep.
            return jnp.concatenate([top[:1], bottom[:1], top[1:-1], bottom[1:], top[-1:]])

        return rotate(rotate(a).T), rotate(vectors)

    def unfinished(carry: tuple[jax.Array, tuple[jax.Array, jax.Array]]) -> jax.Array:
        sweeps, (a, _) = carry
        return (sweeps < _MAX_SWEEPS) & (max_norm(a * (1 - identity)) > negligible)

    _, (diagonalised, vectors) = lax.while_loop(
        unfinished,
        lambda carry: (carry[0] + 1, lax.fori_loop(0, 2 * half - 1, one_round, carry[1])),
        (jnp.int32(0), (jnp.pad(matrix, (0, 2 * half - order)), identity)),
    )
    return diagonal(diagonalised)[:order], vectors[:order, :order]
