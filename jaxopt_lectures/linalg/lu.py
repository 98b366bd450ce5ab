"""Square systems, by Gaussian elimination with partial pivoting.

Sparse ones go to SuperLU (Li, 2005) on the host, and have no derivatives. As a symmetric system
they would have the square of their condition number, which for a fine grid leaves no digit.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy

from jaxopt_lectures.linalg.lapack import library_call
from jaxopt_lectures.linalg.products import diagonal, or_one
from jaxopt_lectures.linalg.sparse.fill import check_factor_fits
from jaxopt_lectures.linalg.sparse.matrix import (
    Matrix,
    Pattern,
    SparseMatrix,
    is_sparse,
    largest,
    rescaled,
)
from jaxopt_lectures.linalg.tolerances import eps_of
from jaxopt_lectures.pytrees.host import on_host


def solve_square(matrix: Matrix, rhs: jax.Array) -> jax.Array:
    """A⁻¹b, whatever the units of A's rows and columns. A pivot of zero is raised to rounding, so
    a singular A gives a finite answer: a huge one, unless the equations agree."""
    rows = 1 / or_one(largest(matrix, 1))
    columns = 1 / or_one(largest(rescaled(matrix, rows, None), 0))
    scaled, target = rescaled(matrix, rows, columns), rows * rhs
    if is_sparse(matrix):
        return columns * _solve_sparse(scaled, target)
    if len(rhs) == 1:
        return columns * target / (scaled[0] + _raise(scaled[0]))
    return columns * library_call(_eliminate, scaled, target)


def _raise(pivots: jax.Array) -> jax.Array:
    return (pivots == 0) * jnp.asarray(eps_of(pivots), pivots.dtype)


def _eliminate(matrix: jax.Array, rhs: jax.Array) -> jax.Array:
    from jax.scipy.linalg import lu_factor, lu_solve

    factors, pivots = lu_factor(matrix)
    factors += jnp.diag(_raise(diagonal(factors)))
    return lu_solve((factors, pivots), rhs)


def _solve_sparse(matrix: SparseMatrix, rhs: jax.Array) -> jax.Array:
    pattern = matrix.pattern
    check_factor_fits(pattern, f"{len(rhs):,} equations and {matrix.nnz:,} non-zeros")

    def solve(values: np.ndarray, rhs: np.ndarray) -> np.ndarray:
        factor = _sparse_factor(pattern, values.astype(float).tobytes())
        return np.full(rhs.shape, np.nan) if factor is None else factor.solve(rhs.astype(float))

    return on_host(solve, jax.ShapeDtypeStruct(rhs.shape, rhs.dtype), matrix.values, rhs)


@functools.lru_cache(maxsize=1)
def _sparse_factor(pattern: Pattern, values: bytes) -> Any:
    matrix = pattern.filled(np.frombuffer(values))
    for shift in (0, 16 * np.finfo(float).eps) if np.isfinite(matrix.data).all() else ():
        try:
            return scipy.sparse.linalg.splu(
                (matrix + shift * scipy.sparse.eye_array(matrix.shape[0])).tocsc()
            )
        except RuntimeError:  # It is singular.
            continue
    return None
