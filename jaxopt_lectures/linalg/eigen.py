"""Eigenvalues and eigenvectors of a symmetric matrix."""

import jax
import jax.numpy as jnp

from jaxopt_lectures.linalg.jacobi import rotation, sweep
from jaxopt_lectures.linalg.lapack import SMALL_ORDER, library_call
from jaxopt_lectures.linalg.products import diagonal, max_norm


def eigh(matrix: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The eigenvalues, in no set order, and the eigenvectors as rows."""
    if len(matrix) <= SMALL_ORDER:
        return by_rotations(matrix)
    values, columns = library_call(lambda a: tuple(jnp.linalg.eigh(a)), matrix)
    return values, columns.T


def by_rotations(matrix: jax.Array) -> tuple[jax.Array, jax.Array]:
    """λ and V for a Hermitian A = VᴴΛV, by Jacobi's method."""
    order = len(matrix)
    half = (order + 1) // 2
    identity = jnp.eye(2 * half, dtype=matrix.dtype)
    negligible = jnp.finfo(matrix.dtype).eps * max_norm(matrix)

    def one_round(pair: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        a, vectors = pair
        rotate = rotation(diagonal(a).real, diagonal(a[:half, half:]))
        return rotate(rotate(a).conj().T), rotate(vectors)

    diagonalised, vectors = sweep(
        one_round,
        lambda pair: max_norm(pair[0] * (1 - identity)) > negligible,
        (jnp.pad(matrix, (0, 2 * half - order)), identity),
        2 * half,
    )
    return diagonal(diagonalised).real[:order], vectors[:order, :order]
